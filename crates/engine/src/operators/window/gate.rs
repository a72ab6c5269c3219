//! Keeps out of a window the rows that can't count in it: those that their source found late, those
//! whose window has been emitted, and those without a time.

use arrow::array::{Array, AsArray};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::TimestampMicrosecondType;
use freshet_core::Result;
use freshet_core::time::{Micros, display};
use freshet_eval::{Reason, Rows};

use crate::operators::{Context, Operator};

pub(crate) struct Gate {
    /// Without an aggregate, no window is ever emitted, and no row is late for one.
    window: Option<usize>,
    output: Option<Rows>,
}

impl Gate {
    pub fn new(window: Option<usize>) -> Self {
        Self { window, output: None }
    }
}

impl Operator for Gate {
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()> {
        let mut rows = if self.window.is_some() { rows.on_time()? } else { rows };
        let closed = self.window.map_or(Micros::MIN, |window| context.closed[window]);
        let mut batch = rows.batch.clone();
        let times = batch.remove_column(batch.num_columns() - 1);
        let times = times.as_primitive::<TimestampMicrosecondType>();
        let mut keep = BooleanBuffer::collect_bool(times.len(), |row| times.value(row) >= closed);
        if let Some(present) = times.nulls() {
            keep = &keep & present.inner();
        }
        for row in (!&keep).set_indices() {
            if times.is_null(row) {
                context.rejects.row(
                    &rows,
                    row,
                    Reason::NoTime,
                    "its time is NULL, so it is in no window",
                )?;
            } else {
                let (time, closed) = (display(times.value(row)), display(closed));
                let error =
                    format!("its time is {time}, and the windows up to {closed} have closed");
                context.rejects.row(&rows, row, Reason::Late, error)?;
            }
        }
        rows = rows.with_columns(batch);
        self.output = Some(rows.filter(keep)?);
        Ok(())
    }

    fn pull(&mut self, _: &mut Context) -> Result<Option<Rows>> {
        Ok(self.output.take())
    }
}
