//! Hands rows to a sink's writer, and its prepared work to the checkpoint.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use freshet_core::Result;
use freshet_core::batch::relabel;
use freshet_core::sink::SinkWriter;
use freshet_eval::Rows;

use super::{Context, Operator};
use crate::checkpoint::Handover;

pub(crate) struct SinkOperator {
    pub name: String,
    pub schema: SchemaRef,
    pub writer: Box<dyn SinkWriter>,
}

impl SinkOperator {
    pub fn write(&mut self, rows: RecordBatch) -> Result<()> {
        self.writer.write(&relabel(rows, &self.schema)?)
    }
}

impl Operator for SinkOperator {
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()> {
        context.written += (0..rows.len()).map(|row| rows.weight(row).unsigned_abs()).sum::<u64>();
        match &rows.weights {
            Some(weights) => self.writer.change(&relabel(rows.batch, &self.schema)?, weights),
            None => self.write(rows.batch),
        }
    }

    fn end_tick(&mut self, context: &mut Context) -> Result<()> {
        match self.writer.keep_time(context.tick.now, context.tick.is_last) {
            Some(due) if due <= context.tick.now => context.wants_checkpoint = true,
            Some(due) => context.wake_by(due),
            None => {}
        }
        self.writer.end_tick()?;
        self.writer.refused().into_iter().try_for_each(|it| context.rejects.refused(it))
    }

    fn save(&mut self, handover: &mut Handover, _: &Context) -> Result<()> {
        handover.prepared.extend(self.writer.prepare()?.map(|work| (self.name.clone(), work)));
        Ok(())
    }
}
