//! Decides, on worker 0, when the next tick starts and what it is for.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Ending;
use super::monitor::Shared;
use crate::sources::{Mark, SharedSource};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Tick {
    pub reads: bool,
    pub checkpoints: bool,
    /// All input that this run was to read has been read.
    pub is_at_end: bool,
}

pub(super) enum Next {
    Tick(Tick),
    /// The tick after which the run ends.
    Last(Tick, Ending),
    /// Until woken, or at most this long.
    Wait(Option<Duration>),
}

pub(super) struct Ticker {
    interval: Duration,
    /// How the run ends once its sources are drained, if it does.
    when_drained: Option<Ending>,
    last_checkpoint: Instant,
    is_dirty: bool,
    /// As they were before the last tick. The workers have agreed on no less than these.
    marks: Vec<Mark>,
}

impl Ticker {
    pub fn new(interval: Duration, until_caught_up: bool, is_bounded: bool) -> Self {
        let when_drained = if until_caught_up {
            Some(Ending::CaughtUp)
        } else {
            is_bounded.then_some(Ending::Finished)
        };
        Self {
            interval,
            when_drained,
            last_checkpoint: Instant::now(),
            is_dirty: false,
            marks: Vec::new(),
        }
    }

    /// Only between ticks.
    pub fn next(&mut self, shared: &Shared) -> Next {
        let is_drained = shared.sources.iter().all(SharedSource::is_drained);
        let ending = self.when_drained.filter(|_| is_drained);
        let may_checkpoint = !shared.is_checkpointing.load(SeqCst);
        if let Some(ending) = ending.or(shared.is_stopping.load(SeqCst).then_some(Ending::Stopped))
        {
            let tick =
                Tick { reads: false, checkpoints: true, is_at_end: ending != Ending::Stopped };
            return if may_checkpoint { Next::Last(tick, ending) } else { Next::Wait(None) };
        }
        self.is_dirty |= shared.has_changed.swap(false, SeqCst);
        let until_due = (self.is_dirty && may_checkpoint)
            .then(|| self.interval.saturating_sub(self.last_checkpoint.elapsed()));
        let checkpoints = until_due == Some(Duration::ZERO);
        let marks: Vec<_> = shared.sources.iter().map(SharedSource::mark).collect();
        if is_drained && !checkpoints && marks == self.marks {
            return Next::Wait(
                shared.sources.iter().filter_map(SharedSource::next_change).chain(until_due).min(),
            );
        }
        if checkpoints {
            shared.is_checkpointing.store(true, SeqCst);
            (self.is_dirty, self.last_checkpoint) = (false, Instant::now());
        }
        self.marks = marks;
        Next::Tick(Tick { reads: true, checkpoints, is_at_end: false })
    }
}
