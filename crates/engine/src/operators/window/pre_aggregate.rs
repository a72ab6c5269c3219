//! Aggregates a tick's rows where they were read, so that only partials cross the exchange.

use std::sync::Arc;

use arrow::array::{AsArray, Int64Array};
use arrow::datatypes::TimestampMicrosecondType;
use freshet_core::Result;
use freshet_eval::Rows;

use super::{Groups, WindowPlan, panes};
use crate::operators::{Context, Operator};

/// Past this many groups the table leaves the cache, and sending them on is cheaper.
const MAX_GROUPS: usize = 16 * 1024;

pub(crate) struct PreAggregate {
    id: usize,
    plan: Arc<WindowPlan>,
    groups: Groups,
    is_due: bool,
}

impl PreAggregate {
    pub fn new(id: usize, plan: Arc<WindowPlan>) -> Result<Self> {
        Ok(Self { id, groups: Groups::new(&plan)?, plan, is_due: false })
    }
}

impl Operator for PreAggregate {
    fn push(&mut self, rows: Rows, _: &mut Context) -> Result<()> {
        let mut columns = rows.batch.into_parts().1;
        let edges = columns[0].as_primitive::<TimestampMicrosecondType>();
        let panes: Int64Array = edges.unary(|edge| edge - self.plan.pane_offset);
        columns[0] = Arc::new(panes);
        self.groups.update(&self.plan, &columns)?;
        self.is_due = self.groups.len() >= MAX_GROUPS;
        Ok(())
    }

    fn end_tick(&mut self, _: &mut Context) -> Result<()> {
        self.is_due = self.groups.len() > 0;
        Ok(())
    }

    fn pull(&mut self, context: &mut Context) -> Result<Option<Rows>> {
        if !std::mem::take(&mut self.is_due) {
            return Ok(None);
        }
        let partials = self.groups.drain_partials()?;
        let latest = &mut context.latest[self.id];
        *latest = panes::starts(&partials).iter().fold(*latest, |latest, pane| latest.max(*pane));
        Ok(Some(partials.into()))
    }
}
