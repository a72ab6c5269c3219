//! Compares a view that holds a database's table with that table, now and then, beside its run.
//!
//! It is done as for a mirror. A version of the view knows its position in the database's log, so the changes from there to
//! the database's snapshot are known, and can be allowed for. That takes rows which are the table's own, one for one.

use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use datafusion::logical_expr::{Expr, LogicalPlan};
use freshet_core::batch::assemble;
use freshet_core::database::Subscription;
use freshet_core::journal::Reach;
use freshet_core::{Error, ErrorKind, Result};
use freshet_engine::JournalPlan;
use freshet_live::{Filter, Scan, Snapshot, Verdict, View};
use freshet_sql::SourceTable;
use freshet_state::Checkpoints;
use itertools::Itertools;
use tokio_util::sync::CancellationToken;

use crate::Freshet;
use crate::mirror::{Comparison, InFlight, MAX_IN_FLIGHT};

/// While the view isn't current.
const GLANCE: Duration = Duration::from_secs(1);
/// After a comparison that could not be made. It doubles with each further one, up to the interval.
const SECOND_THOUGHT: Duration = Duration::from_secs(15);

pub(crate) struct Verifier {
    every: Duration,
    /// The table's column for each of the view's.
    columns: Vec<String>,
    /// Columns of the view. Without any, the table has no key.
    key: Vec<usize>,
}

/// The pauses between comparisons.
struct Pace {
    every: Duration,
    retry: Duration,
}

impl Pace {
    fn new(every: Duration) -> Self {
        Self { every, retry: SECOND_THOUGHT }
    }

    fn after_verdict(&mut self) -> Duration {
        self.retry = SECOND_THOUGHT;
        self.every
    }

    fn after_failure(&mut self) -> Duration {
        let pause = self.retry.min(self.every);
        self.retry = pause.saturating_mul(2);
        pause
    }
}

/// What a comparison needs of the run that it is beside.
pub(super) struct Beside<'a> {
    pub freshet: &'a Freshet,
    pub view: &'a View,
    pub journal: &'a JournalPlan,
    pub checkpoints: &'a Checkpoints,
    pub stop: &'a CancellationToken,
}

fn bare(expr: &Expr) -> Option<&datafusion::common::Column> {
    match expr {
        Expr::Alias(it) => bare(&it.expr),
        Expr::Column(it) => Some(it),
        _ => None,
    }
}

/// The name of the column that this one of `plan` is, and those of its table's key, if `plan` only picks a table's columns.
fn origin(plan: &LogicalPlan, at: usize) -> Option<(String, Vec<String>)> {
    match plan {
        LogicalPlan::SubqueryAlias(it) => origin(&it.input, at),
        LogicalPlan::Projection(it) => {
            origin(&it.input, it.input.schema().index_of_column(bare(&it.expr[at])?).ok()?)
        }
        LogicalPlan::TableScan(scan) if scan.filters.is_empty() && scan.fetch.is_none() => {
            let table = SourceTable::of(scan)?;
            // Views and archives are followed too, in whole copies, and have no log to compare by.
            let followed =
                table.source.followed()?.ok().filter(|it| !it.database.has_whole_copies())?;
            let own = table.schema.index_of(scan.projected_schema.field(at).name()).ok()?;
            let column = table.inputs.index_of_column(bare(&table.values[own])?).ok()?;
            let given = table.source.schema();
            let name = |column: usize| given.field(column).name().clone();
            Some((name(column), followed.key.iter().map(|it| name(*it)).collect()))
        }
        _ => None,
    }
}

impl Verifier {
    pub fn new(query: &LogicalPlan, every: Duration) -> Result<Self> {
        let origins = (0..query.schema().fields().len()).map(|it| origin(query, it));
        let (columns, mut keys): (Vec<_>, Vec<_>) = origins
            .collect::<Option<Vec<_>>>()
            .ok_or_else(|| {
                Error::invalid(
                    "option `verify_every`: the query must only pick columns of one Postgres table",
                )
                .with_help("verify a view that does, and compute this one from that")
            })?
            .into_iter()
            .unzip();
        let place = |name: String| {
            columns.iter().position(|it| *it == name).ok_or_else(|| {
                Error::invalid(format!(
                    "option `verify_every`: the view needs `{name}`, which is of its table's key"
                ))
            })
        };
        let key = keys.pop().into_iter().flatten().map(place).collect::<Result<Vec<_>>>()?;
        Ok(Self { every, columns, key })
    }

    /// Compares as soon as the view is current, and then at each interval, until it is stopped.
    pub(super) fn keep(&self, beside: &Beside) {
        let Beside { freshet, view, stop, .. } = *beside;
        let (mut pause, mut pace) = (GLANCE.min(self.every), Pace::new(self.every));
        while freshet
            .wait(stop.run_until_cancelled(async move { tokio::time::sleep(pause).await }))
            .is_some()
        {
            pause = match self.compare(beside) {
                Ok(None) => GLANCE.min(self.every),
                Ok(Some(verdict)) => {
                    view.note_verdict(Some(verdict));
                    pace.after_verdict()
                }
                Err(_) if stop.is_cancelled() => return,
                Err(error) => {
                    tracing::warn!(%error, "could not verify the view {}", view.name);
                    view.note_unverified(error.to_string());
                    pace.after_failure()
                }
            };
        }
    }

    /// `None` unless the view is current.
    fn compare(&self, beside: &Beside) -> Result<Option<Verdict>> {
        let Beside { freshet, view, journal, checkpoints, stop } = *beside;
        let (connection, selection) = (&journal.connection, &journal.selections[0]);
        let goes_on = || match stop.is_cancelled() {
            true => Err(Error::new(ErrorKind::Closed, "the run has ended")),
            false => Ok(()),
        };
        let current = || if view.is_stale() { None } else { view.snapshot() };
        // The audit knows the table from a checkpoint, and a new one leaves it less to replay.
        let Some(position) = current().map(|it| it.position) else { return Ok(None) };
        let settled = freshet.wait(stop.run_until_cancelled(view.settle(position, Duration::ZERO)));
        if settled.transpose()? != Some(true) {
            return Ok(None);
        }
        let manifest = freshet.wait(checkpoints.latest())?.unwrap_or_default();
        let Some(saved) = manifest.journals.get(connection) else { return Ok(None) };
        let subscription = Subscription {
            subscriber: manifest.subscriber(&view.name, connection),
            selections: journal.selections.clone(),
        };
        let mut audit = journal.database.audit(&subscription, &saved.place, &goes_on)?;
        let Some(snapshot) = current() else { return Ok(None) };
        let reach = snapshot.reaches.as_ref().and_then(|it| it.get(connection.as_str()).copied());
        let Some(Reach::Log(position)) = reach else { return Ok(None) };

        let given = selection.fixed.as_ref().ok_or_else(|| Error::internal("it is a mirror"))?;
        let places = self.columns.iter().map(|it| given.columns.index_of(it));
        let places: Vec<usize> = places.try_collect()?;
        let of_source = |rows: &RecordBatch| as_held(&snapshot, &rows.project(&places)?);
        let (mut in_flight, table) = (InFlight::default(), selection.table.clone());
        audit.catch_up(&[(0, table.unwrap_or_default(), position)], &mut |_, _, change| {
            in_flight.take(change, of_source, &self.key)?;
            if in_flight.rows.len() > MAX_IN_FLIGHT {
                return Err(Error::failed(format!("it is more than {MAX_IN_FLIGHT} rows behind")));
            }
            Ok(())
        })?;
        audit.layout(0).map_err(Error::failed)?;
        let mut source = |visit: &mut dyn FnMut(RecordBatch) -> Result<()>| {
            audit.scan(0, &mut |rows| visit(of_source(&rows)?))
        };
        let mut mirror = |visit: &mut dyn FnMut(RecordBatch) -> Result<()>| {
            Scan::new(snapshot.clone(), Filter::default())
                .try_for_each(|rows| goes_on().and_then(|()| visit(rows?)))
        };
        let comparison = Comparison {
            noun: "view",
            key: &self.key,
            in_flight: &in_flight,
            keeps_history: false,
            source: &mut source,
            mirror: &mut mirror,
        };
        let found = comparison.run()?;
        let difference = found.detail();
        if difference.is_some() {
            tracing::warn!("the view {} differs from its table in {}", view.name, found.extent());
        }
        Ok(Some(Verdict { at: freshet.clock.now(), difference }))
    }
}

/// The rows as the view would give them back.
fn as_held(snapshot: &Snapshot, rows: &RecordBatch) -> Result<RecordBatch> {
    let layout = snapshot.layout();
    let columns = rows.columns().iter().zip(layout.schema.fields());
    let columns = columns.map(|(column, field)| cast(column, field.data_type())).try_collect()?;
    let held = layout.encode(&assemble(&layout.schema, columns, rows.num_rows())?)?;
    layout.decode(held.iter())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_after_failures_doubles_up_to_the_interval_until_a_verdict() {
        let mut pace = Pace::new(Duration::from_secs(100));
        assert_eq!([(); 5].map(|()| pace.after_failure().as_secs()), [15, 30, 60, 100, 100]);
        assert_eq!(pace.after_verdict().as_secs(), 100);
        assert_eq!(pace.after_failure().as_secs(), 15);
        assert_eq!(Pace::new(Duration::from_secs(2)).after_failure().as_secs(), 2);
    }
}
