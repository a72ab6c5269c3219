//! The statements that take rows out of a lake table. One that is overtaken is computed again.

use std::time::Duration;

use arrow::datatypes::SchemaRef;
use backon::{BackoffBuilder, ExponentialBuilder};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use freshet_core::sink::SinkWriter;
use freshet_core::{Cause, Result};
use freshet_lake::RowChange;
use freshet_query::cancelled;
use freshet_sql::error::planning;
use freshet_sql::parse::{Action, Modify, Name, Query, Word};

use super::Batch;

const MAX_RERUNS: usize = 20;

impl Batch<'_> {
    pub(super) fn modify(
        &mut self,
        modify: &Modify,
        check: impl Fn(&Batch) -> Result<()>,
    ) -> Result<()> {
        let may_repeat = matches!(modify.actions.as_slice(), [Action::Delete]) && !modify.is_merge;
        self.until_landed(|batch| {
            let (freshet, table) = (batch.freshet, batch.scope.modify(&modify.table)?);
            check(batch)?;
            let plan = freshet.planner.modify(modify, &table.schema(), &batch.scope)?;
            let flow = batch.scope.flow_of_change(&table.name().to_string(), table.schema(), &plan);
            let change = RowChange::modifying(table)
                .known_as(batch.commit_id.unwrap_or_else(uuid::Uuid::new_v4));
            let writers = change.writers(&batch.request(true, false), may_repeat)?;
            batch.traced(flow, |it| it.land(&modify.table, plan, None, writers, change))
        })
    }

    /// An insert that depends on the table's rows, and so is overtaken as a `MERGE` is.
    pub(super) fn insert_if(
        &mut self,
        name: &Name,
        columns: &[Word],
        query: &Query,
        check: impl Fn(&Batch) -> Result<()>,
    ) -> Result<()> {
        self.until_landed(|batch| {
            let table = batch.scope.modify(name)?;
            check(batch)?;
            let rows = batch.scope.insert(name, columns, query, &Default::default())?.query;
            let flow = batch.scope.flow(&table.name().to_string(), table.schema(), &rows);
            let no_old_row = [lit(ScalarValue::Utf8View(None)), lit(0_u64), lit(true)];
            let values =
                no_old_row.into_iter().chain(rows.schema().columns().into_iter().map(Expr::Column));
            let plan = LogicalPlanBuilder::new(rows)
                .project(values)
                .and_then(|it| it.build())
                .map_err(planning)?;
            let change = RowChange::modifying(table)
                .known_as(batch.commit_id.unwrap_or_else(uuid::Uuid::new_v4));
            let writers = change.writers(&batch.request(true, false), false)?;
            batch.traced(flow, |it| it.land(name, plan, None, writers, change))
        })
    }

    pub(super) fn overwrite(
        &mut self,
        name: &Name,
        columns: &[Word],
        query: Option<&Query>,
    ) -> Result<()> {
        self.until_landed(|batch| {
            let (freshet, table) = (batch.freshet, batch.scope.modify(name)?);
            let (schema, change) =
                (table.schema(), |has_read_it| RowChange::replacing(table, has_read_it));
            let Some(query) = query else {
                return freshet.wait(change(false).commit(&batch.scope.lake_of(name)?.0, &[]));
            };
            let plan = freshet.planner.conform(
                freshet.planner.query(query, &batch.scope)?,
                &schema,
                columns,
            )?;
            let change = change(batch.scope.has_read_modified());
            let writers = change.writers(&batch.request(true, false), false)?;
            let flow =
                batch.scope.flow(&batch.scope.lake_name(name)?.to_string(), schema.clone(), &plan);
            batch.traced(flow, |it| it.land(name, plan, Some(schema), writers, change))
        })
    }

    /// Its rejects are kept only if it lands.
    fn land(
        &mut self,
        table: &Name,
        plan: LogicalPlan,
        columns: Option<SchemaRef>,
        writers: Vec<Box<dyn SinkWriter>>,
        change: RowChange,
    ) -> Result<u64> {
        let (freshet, cancel, (lake, _)) =
            (self.freshet, self.call.cancel.clone(), self.scope.lake_of(table)?);
        self.answer(plan, |answer| {
            let columns = columns.unwrap_or_else(|| answer.schema());
            let (work, _) = answer.write(&columns, writers)?;
            match cancel.is_cancelled() {
                true => Err(cancelled()),
                false => freshet.wait(change.commit(&lake, &work)),
            }
        })
    }

    fn until_landed(&mut self, attempt: impl Fn(&mut Self) -> Result<u64>) -> Result<()> {
        let delays = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(10))
            .with_max_delay(Duration::from_millis(500));
        let mut delays = delays.with_max_times(MAX_RERUNS).with_jitter().build();
        loop {
            match attempt(self) {
                Err(error) if error.cause() == Some(Cause::Conflict) => {
                    let spent = || {
                        error.with_help(format!(
                            "it was tried {MAX_RERUNS} more times; stop what else writes the table"
                        ))
                    };
                    std::thread::sleep(delays.next().ok_or_else(spent)?);
                }
                changed => return changed.map(|rows| self.totals.written += rows),
            }
        }
    }
}
