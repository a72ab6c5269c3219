//! Operators are plain synchronous objects, one of each for every worker. They know nothing of
//! timely, threads or each other: a worker pushes rows in, and pulls bounded batches out.

mod exchange;
mod sink;
mod step;
pub(crate) mod window;

use arrow::array::RecordBatch;
pub(crate) use exchange::Exchange;
use freshet_core::Result;
use freshet_core::time::Micros;
use freshet_eval::{Rejects, Rows};
pub(crate) use sink::SinkOperator;
pub(crate) use step::StepOperator;

use crate::checkpoint::Handover;
use crate::sources::Mark;

pub(crate) trait Operator {
    /// Takes a batch. All earlier output has been pulled.
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()>;

    /// All of this tick's input has been pushed, on every worker.
    fn end_tick(&mut self, _: &mut Context) -> Result<()> {
        Ok(())
    }

    /// The next batch of output, while there is more.
    fn pull(&mut self, _: &mut Context) -> Result<Option<Rows>> {
        Ok(None)
    }

    /// Adds what has changed since the last call. Comes between ticks.
    fn save(&mut self, _: &mut Handover, _: &Context) -> Result<()> {
        Ok(())
    }
}

/// What one worker's operators share.
pub(crate) struct Context {
    pub workers: usize,
    pub rejects: Rejects,
    pub written: u64,
    /// How far each source has come, as all workers agree at the end of a tick.
    pub marks: Vec<Mark>,
    /// For each window: the end of the last one that has closed. Equal on all workers.
    pub closed: Vec<Micros>,
    /// For each window: the start of the latest pane that any worker has seen.
    pub latest: Vec<Micros>,
    /// Rows for other workers, which the worker takes from an exchange after each push.
    pub outgoing: Vec<(usize, RecordBatch)>,
}
