//! A filter that compares a time with a *bound* that moves with the clock, as in
//! `ts > now() - INTERVAL '1 hour'`. Rows that the bound has yet to pass are kept, by their time.
//! When it does, they leave the result, or enter it. The bound never moves back.

use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{SchemaRef, TimestampMicrosecondType};
use freshet_core::Result;
use freshet_core::time::Micros;
use freshet_eval::Rows;
use freshet_state::{ByteRows, Keyed, Keys};

use super::changes::{Outlet, leading_time};
use super::timers::Timers;
use super::{Context, Operator, Site};

/// While rows wait, the bound is looked at this often.
const POLL: Micros = 100_000;

pub(crate) struct ClockFilterPlan {
    /// The input has one more column, the time.
    pub schema: SchemaRef,
    /// The least time that the bound hasn't passed, given the clock.
    pub bound: Box<dyn Fn(Micros) -> Result<Micros> + Send + Sync>,
    /// Rows are in the result until they are passed, and not from then on.
    pub rows_leave: bool,
    pub only_appends: bool,
    /// Where the bound is kept.
    pub horizon: usize,
}

pub(crate) struct ClockFilter {
    plan: Arc<ClockFilterPlan>,
    waiting: Keyed,
    timers: Timers,
    /// It is judged once the rows that the bound has passed are out.
    input: Option<Rows>,
    outlet: Outlet,
}

impl ClockFilter {
    pub fn new(plan: Arc<ClockFilterPlan>, site: &Site) -> Result<Self> {
        let (waiting, mut timers) = (site.table("waiting rows")?, Timers::default());
        timers.set_by_key(&waiting)?;
        let outlet = Outlet::new(&plan.schema, plan.only_appends);
        Ok(Self { plan, waiting, timers, input: None, outlet })
    }

    fn move_bound(&self, context: &mut Context) -> Result<()> {
        let bound = &mut context.closed[self.plan.horizon];
        *bound = (self.plan.bound)(context.tick.now)?.max(*bound);
        Ok(())
    }

    fn judge(&mut self, mut rows: Rows, bound: Micros) -> Result<Rows> {
        let column = rows.batch.remove_column(rows.batch.num_columns() - 1);
        let times = column.as_primitive::<TimestampMicrosecondType>();
        let is_ahead = |row| times.is_valid(row) && times.value(row) >= bound;
        let keys = Keys::new(std::slice::from_ref(&column), rows.len())?;
        let items = ByteRows::encode(rows.batch.columns(), rows.len())?;
        for row in (0..rows.len()).filter(|row| is_ahead(*row)) {
            self.waiting.add(keys.get(row), items.get(row), rows.weight(row))?;
            self.timers.set(keys.get(row), leading_time(keys.get(row).bytes));
        }
        let is_in = |row| times.is_valid(row) && is_ahead(row) == self.plan.rows_leave;
        rows.filter(BooleanBuffer::collect_bool(times.len(), is_in))
    }
}

impl Operator for ClockFilter {
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()> {
        self.input = Some(rows);
        self.move_bound(context)
    }

    fn end_tick(&mut self, context: &mut Context) -> Result<()> {
        if self.timers.first().is_some() {
            context.wake_by(context.tick.now + POLL);
        }
        self.move_bound(context)
    }

    fn pull(&mut self, context: &mut Context) -> Result<Option<Rows>> {
        if let Some(rows) = self.outlet.pull()? {
            return Ok(Some(rows));
        }
        let bound = context.closed[self.plan.horizon];
        let due = self.timers.take_before(bound, 1024);
        if due.is_empty() {
            return self.input.take().map(|rows| self.judge(rows, bound)).transpose();
        }
        for key in due.iter() {
            let handle = self.waiting.open(key)?;
            for (row, weight) in self.waiting.items(handle) {
                self.outlet.push(&[row], if self.plan.rows_leave { -weight } else { weight });
            }
            self.waiting.put(handle, &[])?;
        }
        self.outlet.pull_or_none().map(Some)
    }

    fn tables(&mut self) -> Vec<&mut Keyed> {
        vec![&mut self.waiting]
    }

    fn other_memory(&self) -> usize {
        self.timers.memory()
    }
}
