//! Operators are plain synchronous objects, one of each for every worker. They know nothing of
//! timely, threads or each other: a worker pushes rows in, and pulls bounded batches out.

pub(crate) mod accumulator;
pub(crate) mod aggregate;
mod changes;
mod changes_as_rows;
pub(crate) mod clock_filter;
mod combine;
pub(crate) mod consolidate;
pub(crate) mod current_rows;
mod exchange;
mod expand;
pub(crate) mod groups;
pub(crate) mod join;
mod limit;
pub(crate) mod partition;
mod ranked;
mod replace;
mod shortlist;
mod sink;
mod site;
mod step;
mod time_gate;
mod timers;
pub(crate) mod top;
pub(crate) mod window;

pub(crate) use changes_as_rows::ChangesAsRows;
pub(crate) use combine::Combine;
pub(crate) use exchange::{Absent, Exchange, Gather};
pub(crate) use expand::Expand;
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_eval::{Rejects, Rows};
use freshet_state::Keyed;
pub(crate) use limit::Limit;
pub(crate) use replace::Replace;
pub(crate) use shortlist::Shortlist;
pub(crate) use sink::SinkOperator;
pub(crate) use site::Site;
pub(crate) use step::StepOperator;
pub(crate) use time_gate::TimeGate;

use crate::checkpoint::Handover;
use crate::runtime::Tick;
use crate::sources::Mark;

pub(crate) trait Operator {
    /// Takes a batch. All earlier output has been pulled.
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()>;

    /// The same, from a join's right side.
    fn push_right(&mut self, _: Rows, _: &mut Context) -> Result<()> {
        Err(Error::internal("an operator has no right side"))
    }

    /// All of this tick's input has been pushed, on every worker.
    fn end_tick(&mut self, _: &mut Context) -> Result<()> {
        Ok(())
    }

    /// The next batch of output, while there is more to do. It may have no rows.
    fn pull(&mut self, _: &mut Context) -> Result<Option<Rows>> {
        Ok(None)
    }

    /// Its keyed states, which the worker tidies, spills and saves between calls.
    fn tables(&mut self) -> Vec<&mut Keyed> {
        Vec::new()
    }

    /// It holds a handle into one of its tables, so they must be left alone.
    fn is_amid_a_key(&self) -> bool {
        false
    }

    /// It has saved rows which it must still emit, whatever becomes of the script.
    fn owes_rows(&self) -> bool {
        false
    }

    /// What it keeps in memory besides its tables.
    fn other_memory(&self) -> usize {
        0
    }

    /// Adds what has changed outside its tables since the last call. Comes between ticks.
    fn save(&mut self, _: &mut Handover, _: &Context) -> Result<()> {
        Ok(())
    }
}

/// What one worker's operators share.
pub(crate) struct Context {
    pub workers: usize,
    pub tick: Tick,
    pub rejects: Rejects,
    pub written: u64,
    /// How much input an operator may hold until the end of a tick.
    pub buffer_bytes: usize,
    /// How far each source has come, as all workers agree at the end of a tick.
    pub marks: Vec<Mark>,
    /// For each horizon: the time before which its operator takes no more rows. For a window, it is
    /// the end of the last one that has closed. Equal on all workers.
    pub closed: Vec<Micros>,
    /// For each horizon: the latest time, or pane, that any worker has seen.
    pub latest: Vec<Micros>,
    /// Rows for other workers, which the worker takes from an exchange after each push.
    pub outgoing: Vec<(usize, Rows)>,
    /// When an operator wants a tick, even without input.
    pub wake: Option<Micros>,
    /// Before its time.
    pub wants_checkpoint: bool,
}

impl Context {
    pub fn wake_by(&mut self, time: Micros) {
        self.wake = Some(self.wake.map_or(time, |it| it.min(time)));
    }
}
