//! How each lake table is doing, and what to do about it.

use std::collections::BTreeMap;

use freshet_core::Result;
use freshet_core::time::{Micros, micros};
use freshet_lake::{Lake, Sizes, Table, TableName, Upkeep};
use freshet_meta::MaintenanceRun;
use itertools::Itertools;
use parking_lot::Mutex;

use super::{OPTIMIZE, VACUUM, runs_of};
use crate::rows::{At, rows};
use crate::scope::Scope;
use crate::{Freshet, catalogs};

const MANY_MANIFESTS: u64 = 100;
/// Past their retention.
pub(super) const MANY_SNAPSHOTS: usize = 200;
/// So many partitions, if their files are small however well they are merged.
const MANY_PARTITIONS: u64 = 1000;
const MOMENT: std::time::Duration = std::time::Duration::from_millis(300);

rows! {
    pub struct HealthRow {
        table_name: String,
        /// `healthy`, `needs maintenance` or `unavailable`.
        status: &'static str,
        advice: Option<String>,
        /// In its data files, deleted ones included.
        rows: u64,
        deleted_rows: u64,
        bytes: Option<u64>,
        data_files: u64,
        /// Those under a quarter of `target_file_bytes`.
        small_files: u64,
        median_file_bytes: u64,
        largest_file_bytes: u64,
        target_file_bytes: u64,
        /// How many data files `OPTIMIZE` would rewrite.
        untidy_files: u64,
        delete_files: u64,
        partitions: u64,
        manifests: u64,
        snapshots: u64,
        oldest_snapshot_at: Option<At>,
        last_commit_at: Option<At>,
        commits_last_hour: u64,
        files_gained_last_hour: Option<i64>,
        bytes_gained_last_hour: Option<i64>,
        /// `auto`, `off`, or a schedule.
        maintenance: String,
        last_optimized_at: Option<At>,
        last_vacuumed_at: Option<At>,
        /// Of its last `OPTIMIZE` or `VACUUM`.
        maintenance_error: Option<String>,
        checked_at: At,
    }
}

/// A deep look, with the state that it was of and its time.
type Deep = (Sizes, String, Micros);

/// The last look at each table, for the metrics.
#[derive(Default)]
pub(crate) struct Board(Mutex<BTreeMap<TableName, (HealthRow, Option<Deep>)>>);

impl Freshet {
    /// As it was last seen. This reads nothing.
    pub fn table_health(&self) -> Vec<HealthRow> {
        self.health.0.lock().values().map(|it| it.0.clone()).collect()
    }
}

/// A fresh and deep look at every table of every catalog that answers.
pub(crate) fn all(scope: &Scope) -> Vec<HealthRow> {
    let of = |(lake, tables): (Lake, Vec<TableName>)| {
        tables
            .into_iter()
            .filter(|it| scope.wants("table_name", &it.to_string()))
            .filter_map(move |it| look(scope.freshet, &lake, &it, true))
            .map(|it| it.0)
    };
    catalogs::survey(scope).into_iter().flat_map(|it| it.1).flat_map(of).collect()
}

/// Every table, however many: those seen longest ago are looked at for a moment, and the others are as last seen.
pub(crate) fn recent(scope: &Scope) -> Vec<HealthRow> {
    let (freshet, lakes) =
        (scope.freshet, Vec::from_iter(catalogs::survey(scope).into_iter().flat_map(|it| it.1)));
    let tables = lakes.iter().flat_map(|(lake, all)| all.iter().map(move |it| (lake, it)));
    let known = |name: &TableName| freshet.health.0.lock().get(name).map(|it| it.0.clone());
    let mut tables = Vec::from_iter(tables.map(|(lake, name)| (known(name), lake, name)));
    tables.sort_by_key(|it| it.0.as_ref().map(|own| own.checked_at.0));
    let began = std::time::Instant::now();
    let rows = tables.into_iter().filter_map(|(known, lake, name)| {
        known
            .filter(|_| began.elapsed() > MOMENT)
            .or_else(|| Some(look(freshet, lake, name, true)?.0))
    });
    let mut rows = Vec::from_iter(rows);
    rows.sort_by(|a, b| a.table_name.cmp(&b.table_name));
    rows
}

/// `None` if the table is gone. Unless it `is_deep`, an earlier look at its manifests may do.
pub(super) fn look(
    freshet: &Freshet,
    lake: &Lake,
    name: &TableName,
    is_deep: bool,
) -> Option<(HealthRow, Option<Table>)> {
    let (now, mut deep) =
        (freshet.clock.now(), freshet.health.0.lock().get(name).and_then(|it| it.1.clone()));
    let interval = if is_deep {
        0
    } else {
        micros(freshet.config.settings().maintenance.deep_health_interval.0)
    };
    let mut examine = || {
        let Some(table) = freshet.wait(lake.table(name))? else { return Ok(None) };
        let state = format!(
            "{} {:?}",
            table.identity(),
            (table.options(), table.describe_order(), table.describe_partitioning())
        );
        let own = match deep.take().filter(|it| it.1 == state || now - it.2 < interval) {
            Some(known) => known,
            None => (freshet.wait(table.sizes())?, state, now),
        };
        Ok(Some((row(freshet, lake, &table, &deep.insert(own).0)?, Some(table))))
    };
    let unavailable = |error: freshet_core::Error| {
        let row = HealthRow {
            table_name: name.to_string(),
            status: "unavailable",
            advice: Some(error.to_string()),
            checked_at: At(now),
            ..HealthRow::default()
        };
        Some((row, None))
    };
    // Its snapshot may have expired while it was read.
    let seen = examine().or_else(|_: freshet_core::Error| examine()).unwrap_or_else(unavailable);
    match &seen {
        Some((row, _)) => freshet.health.0.lock().insert(name.clone(), (row.clone(), deep)),
        None => freshet.health.0.lock().remove(name),
    };
    seen
}

impl Board {
    pub(super) fn retain(&self, mut is_there: impl FnMut(&TableName) -> bool) {
        self.0.lock().retain(|name, _| is_there(name));
    }
}

fn row(freshet: &Freshet, lake: &Lake, table: &Table, sizes: &Sizes) -> Result<HealthRow> {
    let (now, options, runs) = (freshet.clock.now(), table.options(), runs_of(freshet, table)?);
    let (health, name) = (freshet.wait(table.health(now))?, table.name());
    let last = |action| runs.iter().rfind(|it| it.action == action);
    let succeeded = |action| {
        runs.iter().rfind(|it| it.action == action && it.error.is_none()).map(|it| At(it.ended_at))
    };
    let (overdue, can_optimize) = (lake.overdue_snapshots(table), *name != TableName::rejects());
    let needs = [
        (can_optimize && sizes.due_files > 0).then(|| {
            format!(
                "OPTIMIZE {name}: {} files are small, or have many deleted rows",
                sizes.untidy_files
            )
        }),
        (can_optimize && health.manifests > MANY_MANIFESTS.max(health.data_files / 100))
            .then(|| format!("OPTIMIZE {name}: it has {} manifests", health.manifests)),
        (overdue >= MANY_SNAPSHOTS)
            .then(|| format!("VACUUM {name}: {overdue} snapshots are past their retention")),
    ];
    let is_splintered = sizes.partitions >= MANY_PARTITIONS
        && sizes.largest_file_bytes < options.target_file_size().0 / 32;
    let hint = is_splintered.then(|| {
        format!(
            "partition it more coarsely: its {} partitions are too small for files of a good size",
            sizes.partitions
        )
    });
    let is_kept = freshet.config.settings().maintenance.enabled
        && table.is_looked_after()
        && !matches!(options.upkeep(), None | Some(Upkeep::Off));
    Ok(HealthRow {
        table_name: name.to_string(),
        status: if needs.iter().all(Option::is_none) { "healthy" } else { "needs maintenance" },
        advice: Some(needs.into_iter().chain([hint]).flatten().join("; "))
            .filter(|it| !it.is_empty()),
        rows: health.rows,
        deleted_rows: health.deleted_rows,
        bytes: health.bytes,
        data_files: health.data_files,
        small_files: sizes.small_files,
        median_file_bytes: sizes.median_file_bytes,
        largest_file_bytes: sizes.largest_file_bytes,
        target_file_bytes: options.target_file_size().0,
        untidy_files: sizes.untidy_files,
        delete_files: health.delete_files,
        partitions: sizes.partitions,
        manifests: health.manifests,
        snapshots: health.snapshots,
        oldest_snapshot_at: health.oldest_snapshot.map(At),
        last_commit_at: health.last_commit.map(At),
        commits_last_hour: health.commits_last_hour,
        files_gained_last_hour: health.files_gained_last_hour,
        bytes_gained_last_hour: health.bytes_gained_last_hour,
        maintenance: if is_kept {
            options.maintenance.unwrap_or("auto".into())
        } else {
            "off".into()
        },
        last_optimized_at: succeeded(OPTIMIZE),
        last_vacuumed_at: succeeded(VACUUM),
        maintenance_error: [OPTIMIZE, VACUUM]
            .into_iter()
            .filter_map(last)
            .find_map(|it: &MaintenanceRun| it.error.clone()),
        checked_at: At(now),
    })
}
