//! `OPTIMIZE` and `VACUUM`, whoever starts them, and the record of what each did.

mod health;
mod keeper;

use freshet_core::{Cause, Result};
use freshet_lake::{Extent, Lake, Optimizing, Table, VacuumOptions};
use freshet_meta::{MaintenanceRun, TableState};
use freshet_query::{Resources, Sorting};
use serde_json::json;

pub use self::health::HealthRow;
pub(crate) use self::health::{Board, all as health, recent};
pub(crate) use self::keeper::{beside, start};
use crate::Freshet;
use crate::pipeline::writer_memory;
use crate::rows::{At, rows};

const OPTIMIZE: &str = "optimize";
const VACUUM: &str = "vacuum";

rows! {
    pub struct MaintenanceRow {
        table_name: String,
        /// `optimize` or `vacuum`.
        action: String,
        is_automatic: bool,
        started_at: At,
        seconds: f64,
        data_files_before: u64,
        data_files_after: u64,
        delete_files_before: u64,
        delete_files_after: u64,
        bytes_before: Option<u64>,
        bytes_after: Option<u64>,
        manifests_before: u64,
        manifests_after: u64,
        snapshots_before: u64,
        snapshots_after: u64,
        /// By a `VACUUM`, from storage.
        files_deleted: u64,
        error: Option<String>,
    }
}

impl From<MaintenanceRun> for MaintenanceRow {
    fn from(run: MaintenanceRun) -> Self {
        let MaintenanceRun {
            table_name,
            action,
            is_automatic,
            error,
            files_deleted,
            state_before: before,
            state_after: after,
            ..
        } = run;
        Self {
            table_name,
            action,
            is_automatic,
            started_at: At(run.started_at),
            seconds: (run.ended_at - run.started_at) as f64 / 1e6,
            data_files_before: before.data_files,
            data_files_after: after.data_files,
            delete_files_before: before.delete_files,
            delete_files_after: after.delete_files,
            bytes_before: before.bytes,
            bytes_after: after.bytes,
            manifests_before: before.manifests,
            manifests_after: after.manifests,
            snapshots_before: before.snapshots,
            snapshots_after: after.snapshots,
            files_deleted,
            error,
        }
    }
}

pub(crate) fn runs(freshet: &Freshet) -> Result<Vec<MaintenanceRow>> {
    Ok(freshet.all::<MaintenanceRun>(&[])?.into_iter().map(Into::into).collect())
}

/// Oldest first.
fn runs_of(freshet: &Freshet, table: &Table) -> Result<Vec<MaintenanceRun>> {
    freshet.all(&[json!(table.name().to_string())])
}

pub(crate) struct Chore<'a> {
    pub freshet: &'a Freshet,
    pub lake: &'a Lake,
    /// As it is before.
    pub table: &'a Table,
    pub is_automatic: bool,
}

impl Chore<'_> {
    pub fn optimize(
        &self,
        extent: Extent,
        max_bytes: u64,
        resources: &Resources,
    ) -> Result<MaintenanceRow> {
        let how = Optimizing {
            extent,
            max_bytes,
            threads: resources.parallelism,
            memory: writer_memory(freshet_core::options::Size(resources.memory as u64)),
            sorter: &Sorting(&self.freshet.planner, resources),
            cancel: resources.cancel.clone(),
        };
        self.record(OPTIMIZE, || self.lake.optimize(self.table.name(), &how).map(|()| 0))
    }

    /// With what there is to know of it.
    pub fn vacuum(&self, options: &VacuumOptions) -> Result<(MaintenanceRow, Option<String>)> {
        let mut notice = None;
        let run = self.record(VACUUM, || {
            let swept = self.freshet.wait(self.lake.vacuum(self.table.name(), options, false))?;
            notice = swept.notice;
            Ok((swept.files.len() + swept.orphans.len()) as u64)
        })?;
        Ok((run, notice))
    }

    /// `work` gives the number of files that it has deleted.
    fn record(&self, action: &str, work: impl FnOnce() -> Result<u64>) -> Result<MaintenanceRow> {
        let (freshet, name, started_at) =
            (self.freshet, self.table.name(), self.freshet.clock.now());
        let state = |table: &Table| {
            let it = freshet.wait(table.health(started_at))?;
            Ok(TableState {
                data_files: it.data_files,
                delete_files: it.delete_files,
                bytes: it.bytes,
                manifests: it.manifests,
                snapshots: it.snapshots,
            })
        };
        // A table whose snapshot has expired under it is looked at again.
        let now = || {
            freshet.wait(self.lake.table(name))?.as_ref().map_or(Ok(TableState::default()), state)
        };
        let (state_before, done): (Result<_>, _) = (state(self.table).or_else(|_| now()), work());
        let run = MaintenanceRun {
            table_name: name.to_string(),
            started_at,
            action: action.into(),
            is_automatic: self.is_automatic,
            ended_at: freshet.clock.now(),
            error: done.as_ref().err().map(|it| it.to_string().replace('\0', " ")),
            state_before: state_before.unwrap_or_default(),
            state_after: now().unwrap_or_default(),
            files_deleted: *done.as_ref().unwrap_or(&0),
        };
        // One that is cut short by a stop says nothing of the table.
        if !self.is_automatic
            || !done.as_ref().is_err_and(|it| it.cause() == Some(Cause::Cancelled))
        {
            self.keep(&run).unwrap_or_else(
                |error| tracing::warn!(%error, table = %name, "could not record its maintenance"),
            );
        }
        done.map(|_| run.into())
    }

    /// The last run of each kind stays, however many of the other follow.
    fn keep(&self, run: &MaintenanceRun) -> Result<()> {
        self.freshet.put(run)?;
        let all = runs_of(self.freshet, self.table)?;
        let spare =
            all.iter().filter(|it| all.iter().rfind(|last| last.action == it.action) != Some(*it));
        for old in spare
            .take(all.len().saturating_sub(self.freshet.config.settings().maintenance.history_size))
        {
            let key = [json!(old.table_name), json!(old.started_at), json!(old.action)];
            self.freshet.wait(self.freshet.meta.delete::<MaintenanceRun>(&key))?;
        }
        Ok(())
    }
}
