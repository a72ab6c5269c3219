//! Keeps out of an event-time operator the rows that can't count in it: those that their source
//! found late, and those from before its horizon, for which results may have been emitted.

use arrow::array::{Array, AsArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::max;
use arrow::datatypes::TimestampMicrosecondType;
use freshet_core::Result;
use freshet_core::time::{Micros, display};
use freshet_eval::{Reason, Rows};

use super::{Context, Operator};

pub(crate) struct TimeGate {
    pub horizon: usize,
    pub column: usize,
    /// The operator has a place for rows without a time.
    pub admits_null: bool,
    pub output: Option<Rows>,
}

impl Operator for TimeGate {
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()> {
        let (rows, closed) = (rows.on_time()?, context.closed[self.horizon]);
        let times = rows.batch.column(self.column).as_primitive::<TimestampMicrosecondType>();
        let keep = BooleanBuffer::collect_bool(times.len(), |row| match times.is_valid(row) {
            true => times.value(row) >= closed,
            false => self.admits_null,
        });
        for row in (!&keep).set_indices() {
            if times.is_null(row) {
                context.rejects.row(&rows, row, Reason::NoTime, "its time is NULL")?;
            } else {
                let (time, closed) = (display(times.value(row)), display(closed));
                let error = format!("it belongs at {time}, and the results up to {closed} are out");
                context.rejects.row(&rows, row, Reason::Late, error)?;
            }
        }
        let latest = &mut context.latest[self.horizon];
        *latest = max(times).unwrap_or(Micros::MIN).max(*latest);
        self.output = Some(rows.filter(keep)?);
        Ok(())
    }

    fn pull(&mut self, _: &mut Context) -> Result<Option<Rows>> {
        Ok(self.output.take())
    }
}
