//! Looks after tables by itself, on a thread of its own: a server's, or those that one pipeline writes.
//!
//! It does one chore at a time, and then rests for long enough to keep within its share of the time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::DateTime;
use freshet_config::Config;
use freshet_core::time::{Micros, micros};
use freshet_core::{Cause, Error, Result};
use freshet_engine::Monitor;
use freshet_lake::{Extent, LAKE, Lake, Table, TableName, Upkeep, VacuumOptions};
use freshet_meta::MaintenanceRun;
use freshet_query::Resources;
use tokio_util::sync::CancellationToken;

use super::health::{MANY_SNAPSHOTS, look};
use super::{Chore, OPTIMIZE, VACUUM, runs_of};
use crate::{Freshet, batch};

/// After a chore has failed.
const RETRY: Micros = 300_000_000;

struct Keeper<'a> {
    freshet: &'a Freshet,
    config: &'a Config,
    cancel: CancellationToken,
    /// The tables that it has written, and a server's own, with their catalogs.
    tables: BTreeMap<TableName, Lake>,
    /// Those that may have come to need something.
    due: BTreeSet<TableName>,
    surveyed: Option<Instant>,
}

/// For as long as the server runs.
pub(crate) fn start(freshet: &Arc<Freshet>) -> Result<()> {
    let freshet = freshet.clone();
    let keep = move || {
        Keeper::new(&freshet, &freshet.config, CancellationToken::new())
            .keep(&CancellationToken::new())
    };
    std::thread::Builder::new().name("maintenance".into()).spawn(keep)?;
    Ok(())
}

/// While a pipeline runs. One that ends by itself has what is due done first, since it may never run for long.
pub(crate) fn beside(
    freshet: &Freshet,
    config: &Config,
    monitor: &Monitor,
    run: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (ended, cancel) = (CancellationToken::new(), CancellationToken::new());
    std::thread::scope(|scope| {
        let mut keeper = Keeper::new(freshet, config, cancel.clone());
        let keeping = scope.spawn(|| {
            keeper.keep(&ended);
            keeper.round(&ended);
            drop(keeper);
        });
        let (_cancels, ends) = (cancel.clone().drop_guard(), ended.clone().drop_guard());
        run()?;
        if !monitor.is_stopping() {
            drop(ends);
        }
        while !keeping.is_finished() && !monitor.is_stopping() {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    })
}

impl<'a> Keeper<'a> {
    fn new(freshet: &'a Freshet, config: &'a Config, cancel: CancellationToken) -> Self {
        Self {
            freshet,
            config,
            cancel,
            tables: BTreeMap::new(),
            due: BTreeSet::new(),
            surveyed: None,
        }
    }

    /// False if it has `ended` meanwhile.
    fn rest(&self, time: Duration, ended: &CancellationToken) -> bool {
        self.freshet
            .wait(ended.run_until_cancelled(async { tokio::time::sleep(time).await }))
            .is_some()
    }

    fn keep(&mut self, ended: &CancellationToken) {
        let settings = &self.config.settings().maintenance;
        while self.rest(settings.interval.0.min(settings.health_interval.0), ended) {
            let round = std::panic::AssertUnwindSafe(|| {
                self.round(ended);
                if self.surveyed.is_none_or(|it| it.elapsed() >= settings.health_interval.0) {
                    self.survey();
                }
            });
            if let Err(panic) = std::panic::catch_unwind(round) {
                tracing::error!(error = %Error::panicked(&*panic), "maintenance met a bug in Freshet");
            }
        }
    }

    /// Looks at the health of all tables, and notes those that nobody has to write for them to need something.
    fn survey(&mut self) {
        let freshet = self.freshet;
        if freshet.is_server()
            && let Ok(own) = freshet.wait(freshet.lake.probe())
        {
            freshet.health.retain(|it| it.catalog != LAKE || own.binary_search(it).is_ok());
            self.tables.extend(own.into_iter().map(|it| (it, freshet.lake.clone())));
        }
        self.tables.retain(|name, lake| {
            let Some((health, table)) = look(freshet, lake, name, false) else { return false };
            let last = |at: Option<crate::rows::At>| at.map(|it| it.0);
            let is_due = |table: &Table| match table.options().upkeep() {
                Some(Upkeep::ByNeed) => {
                    health.status != "healthy"
                        || is_vacuum_due(freshet, self.config, table, last(health.last_vacuumed_at))
                }
                other => matches!(other, Some(Upkeep::Scheduled(_))),
            };
            self.due.extend(
                table.filter(|it| it.is_looked_after() && is_due(it)).map(|_| name.clone()),
            );
            true
        });
        self.surveyed = Some(Instant::now());
    }

    fn round(&mut self, ended: &CancellationToken) {
        let (freshet, settings) = (self.freshet, &self.config.settings().maintenance);
        for lake in [freshet.lake.clone()].into_iter().chain(freshet.catalogs.connected()) {
            for name in lake.take_written() {
                self.tables.insert(name.clone(), lake.clone());
                self.due.insert(name);
            }
        }
        for name in std::mem::take(&mut self.due) {
            let is_stopping = self.cancel.is_cancelled()
                || freshet.service.as_ref().is_some_and(|it| it.is_draining());
            let Some(lake) = self.tables.get(&name).filter(|_| settings.enabled && !is_stopping)
            else {
                continue;
            };
            let began = Instant::now();
            match self.tend(lake, &name) {
                Ok(true) => _ = look(freshet, lake, &name, true),
                Err(error) if error.cause() != Some(Cause::Cancelled) => {
                    tracing::warn!(table = %name, %error, "its maintenance has failed")
                }
                _ => {}
            }
            self.rest(began.elapsed() * (100 - settings.max_percent) / settings.max_percent, ended);
        }
    }

    /// Whether there was anything to do.
    fn tend(&self, lake: &Lake, name: &TableName) -> Result<bool> {
        let (freshet, now) = (self.freshet, self.freshet.clock.now());
        let Some(table) = freshet.wait(lake.table(name))? else { return Ok(false) };
        let runs = runs_of(freshet, &table)?;
        let last = |action| runs.iter().rfind(|it| it.action == action);
        let is_resting = |action| {
            last(action)
                .is_some_and(|it: &MaintenanceRun| it.error.is_some() && now - it.ended_at < RETRY)
        };
        let (extent, vacuums) = match table.options().upkeep() {
            None | Some(Upkeep::Off) => return Ok(false),
            Some(Upkeep::ByNeed) => {
                let health = freshet.wait(table.health(now))?;
                // What one run couldn't improve, the next can't, until the table has changed.
                let was_in_vain = last(OPTIMIZE).is_some_and(|it| {
                    let (before, after) = (&it.state_before, &it.state_after);
                    it.error.is_none()
                        && after.data_files >= before.data_files
                        && health
                            .last_commit
                            .is_some_and(|own| (it.started_at..=it.ended_at).contains(&own))
                        && health.delete_files == 0
                });
                let may_need = !was_in_vain && (health.delete_files > 0 || health.data_files > 1);
                let vacuumed = last(VACUUM).filter(|it| it.error.is_none()).map(|it| it.ended_at);
                (
                    (may_need && freshet.wait(table.sizes())?.due_files > 0).then_some(Extent::Due),
                    is_vacuum_due(freshet, self.config, &table, vacuumed)
                        || lake.overdue_snapshots(&table) >= 2 * MANY_SNAPSHOTS,
                )
            }
            Some(Upkeep::Scheduled(cron)) => {
                let is_time = |action| {
                    let done = runs
                        .iter()
                        .rfind(|it| it.action == action && it.is_automatic && it.error.is_none());
                    let since = DateTime::from_timestamp_micros(
                        done.map_or(table.created_at(), |it| it.started_at),
                    );
                    since
                        .and_then(|it| cron.find_next_occurrence(&it, false).ok())
                        .is_some_and(|it| it.timestamp_micros() <= now)
                };
                (is_time(OPTIMIZE).then_some(Extent::Untidy), is_time(VACUUM))
            }
        };
        let extent = extent.filter(|_| *name != TableName::rejects() && !is_resting(OPTIMIZE));
        let vacuums = vacuums && table.can_be_vacuumed() && !is_resting(VACUUM);
        let mut optimized = Ok(());
        if let Some(extent) = extent {
            let resources = Resources {
                parallelism: 1,
                ..batch::resources(freshet, self.config, &self.cancel)
            };
            let (chore, limit) = (
                Chore { freshet, lake, table: &table, is_automatic: true },
                self.config.settings().maintenance.max_size,
            );
            optimized = chore.optimize(extent, limit.0, &resources).map(|run| {
                tracing::info!(table = %name, before = run.data_files_before, after = run.data_files_after, "optimized its files");
            });
        }
        if vacuums
            && !self.cancel.is_cancelled()
            && let Some(table) = &freshet.wait(lake.table(name))?
        {
            let options = VacuumOptions { is_automatic: true, ..VacuumOptions::default() };
            let (_, notice) =
                Chore { freshet, lake, table, is_automatic: true }.vacuum(&options)?;
            notice.inspect(|it| tracing::warn!(table = %name, "{it}"));
        }
        optimized.map(|()| extent.is_some() || vacuums)
    }
}

fn is_vacuum_due(freshet: &Freshet, config: &Config, table: &Table, last: Option<Micros>) -> bool {
    let since = last.unwrap_or(0).max(table.created_at());
    freshet.clock.now() - since >= micros(config.settings().maintenance.vacuum_interval.0)
}
