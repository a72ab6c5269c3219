//! Aggregates a tick's rows where they were read, so that only partials cross the exchange, and one
//! key with most of the rows is still every worker's work.

use freshet_core::Result;
use freshet_eval::Rows;

use super::groups::Groups;
use super::window::starts;
use super::{Context, Operator};

pub(crate) struct Combine {
    groups: Groups,
    /// The first key is a pane, and this horizon is told of the latest.
    horizon: Option<usize>,
    is_due: bool,
}

impl Combine {
    pub fn new(groups: Groups, horizon: Option<usize>) -> Self {
        Self { groups, horizon, is_due: false }
    }
}

impl Operator for Combine {
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()> {
        self.groups.update(&rows)?;
        self.is_due = self.groups.memory() > context.buffer_bytes;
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
        if let Some(latest) = self.horizon.map(|it| &mut context.latest[it]) {
            *latest = starts(&partials).iter().fold(*latest, |latest, pane| latest.max(*pane));
        }
        Ok(Some(partials.into()))
    }
}
