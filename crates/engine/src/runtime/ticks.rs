//! Decides, on worker 0, when the next tick starts and what it is for.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::checkpoint::Handover;
use freshet_core::Error;
use freshet_core::sink::Backlog;
use freshet_core::time::{Clock, Micros};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::Ending;
use super::journals::SharedJournal;
use super::publisher::Publisher;
use super::shared::Shared;
use crate::sources::{Mark, SharedSource};

/// How long a run that is told to stop goes on for the end of a transaction. After that it ends
/// without a last checkpoint, and the next run reads again what came since the one before.
const STOP_GRACE: Duration = Duration::from_secs(3);
/// How often sinks that have a backlog are asked about it.
const BACKLOG_POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tick {
    /// The clock, the same for every worker.
    pub now: Micros,
    pub reads: bool,
    pub checkpoints: bool,
    /// The number of that checkpoint.
    pub sequence: u64,
    /// All input that this run was to read has been read.
    pub is_at_end: bool,
    /// The run ends after it.
    pub is_last: bool,
    /// No tick follows it, not even one for what sinks refuse.
    pub is_final: bool,
    /// In a further round: the level to go on from.
    pub resumes: Option<usize>,
}

pub(super) enum Next {
    Tick(Tick),
    /// The tick after which the run ends.
    Last(Tick, Ending),
    /// Until woken, or at most this long.
    Wait(Option<Duration>),
}

pub(super) struct Ticker<'a> {
    publisher: Option<Publisher<'a>>,
    handovers: mpsc::UnboundedSender<Handover>,
    clock: Clock,
    interval: Duration,
    /// An empty input has results too, such as a count of 0.
    has_ticked: bool,
    /// How the run ends once its sources are drained, if it does.
    when_drained: Option<Ending>,
    last_checkpoint: Instant,
    stopping_since: Option<Instant>,
    /// The tick that would have been the last, but for sinks that send in the background.
    closing: Option<(Tick, Ending)>,
    is_dirty: bool,
    /// As they were before the last tick. The workers have agreed on no less than these.
    marks: Vec<Mark>,
    began: Instant,
    /// How many ticks this run has had, and how long they took.
    total: Cell<(u64, Duration)>,
}

impl<'a> Ticker<'a> {
    pub fn new(
        clock: Clock,
        interval: Duration,
        until_caught_up: bool,
        is_bounded: bool,
        publisher: Option<Publisher<'a>>,
        handovers: mpsc::UnboundedSender<Handover>,
    ) -> Self {
        let when_drained = if until_caught_up {
            Some(Ending::CaughtUp)
        } else {
            is_bounded.then_some(Ending::Finished)
        };
        Self {
            publisher,
            handovers,
            clock,
            interval,
            has_ticked: false,
            when_drained,
            last_checkpoint: Instant::now(),
            stopping_since: None,
            closing: None,
            is_dirty: false,
            marks: Vec::new(),
            began: Instant::now(),
            total: Cell::default(),
        }
    }

    /// Once every worker has finished the tick. A view and the sources hand over only now, when all have read.
    pub fn ticked(&self, tick: Tick, shared: &Shared) {
        self.total.update(|(ticks, spent)| (ticks + 1, spent + self.began.elapsed()));
        if tick.checkpoints {
            let (ticks, spent) = self.total.get();
            tracing::debug!(ticks, seconds = spent.as_secs_f64(), "has ticked");
        }
        let hand_over = || {
            let view = self.publisher.as_ref().map_or(Ok(None), |it| it.ticked(tick, shared))?;
            let mut handover = Handover { view, ..Handover::default() };
            if tick.checkpoints {
                shared.sources.iter().try_for_each(|it| it.save(&mut handover))?;
                self.handovers
                    .send(handover)
                    .map_err(|_| Error::failed("checkpoints have stopped"))?;
            }
            Ok(())
        };
        if !shared.has_failed() {
            hand_over().unwrap_or_else(|it| shared.fail(it));
        }
    }

    /// Only between ticks.
    pub fn next(&mut self, shared: &Shared) -> Next {
        self.began = Instant::now();
        self.publisher.iter().for_each(|it| it.look(shared));
        let may_checkpoint = !shared.is_checkpointing.load(SeqCst);
        // After that, so that it includes what the last checkpoint has committed.
        let backlog = shared.backlog();
        if shared.has_failed() {
            return Next::Wait(Some(Duration::ZERO));
        } else if let Some(closing) = self.closing {
            return match may_checkpoint {
                true => self.close(closing, backlog.unwrap_or_default(), shared),
                false => Next::Wait(None),
            };
        }
        let journals = || shared.journals().iter();
        let is_whole = journals().all(SharedJournal::is_at_place);
        let is_read = shared.sources.iter().all(SharedSource::is_drained);
        let now = self.clock.now();
        let ending =
            self.when_drained.filter(|_| is_read && journals().all(SharedJournal::has_ended));
        let mut until_stop = None;
        if let Some(ending) = ending.or(shared.is_stopping.load(SeqCst).then_some(Ending::Stopped))
        {
            let waited = self.stopping_since.get_or_insert_with(Instant::now).elapsed();
            until_stop = STOP_GRACE.checked_sub(waited).filter(|_| !is_whole);
            let tick = Tick {
                now,
                checkpoints: is_whole,
                is_at_end: ending != Ending::Stopped,
                is_last: true,
                ..Tick::default()
            };
            match until_stop {
                Some(_) => {}
                None if !may_checkpoint => return Next::Wait(None),
                None if backlog.is_none() || !is_whole => return Next::Last(tick, ending),
                None => {
                    (self.closing, self.stopping_since) = (Some((tick, ending)), None);
                    shared.is_checkpointing.store(true, SeqCst);
                    return Next::Tick(tick);
                }
            }
        }
        let Backlog { is_busy, is_full, has_refused, .. } = backlog.unwrap_or_default();
        self.is_dirty |= shared.has_changed.swap(false, SeqCst);
        let interval = if shared.is_urgent.load(SeqCst) { Duration::ZERO } else { self.interval };
        let until_due = (self.is_dirty && may_checkpoint)
            .then(|| interval.saturating_sub(self.last_checkpoint.elapsed()));
        let is_due = until_due == Some(Duration::ZERO);
        let is_awaited = until_stop.is_some() || (self.publisher.is_some() && !is_whole);
        let (checkpoints, wants_place) = (is_due && is_whole, is_due || is_awaited);
        shared.wants_place.store(wants_place, SeqCst);
        let is_drained = is_full || (is_read && !journals().any(|it| it.has_more(wants_place)));
        let marks: Vec<_> = shared.sources.iter().flat_map(SharedSource::marks).collect();
        let until_wake =
            shared.next_wake().map(|it| Duration::from_micros((it - now).max(0) as u64));
        let must_spill = shared.share.as_ref().is_some_and(|it| it.is_asked.swap(false, SeqCst));
        // A source may catch up without giving a record, and a view that loads waits for that.
        let has_caught_up = self.publisher.is_some()
            && shared.sources.iter().any(|it| !it.has_caught_up() && !it.is_behind());
        let is_woken =
            has_caught_up || must_spill || has_refused || until_wake == Some(Duration::ZERO);
        let is_quiet = is_drained && marks == self.marks && !is_woken;
        if is_quiet && !checkpoints && self.has_ticked {
            return Next::Wait(
                shared
                    .sources
                    .iter()
                    .filter_map(SharedSource::next_change)
                    .chain(until_due.filter(|_| !is_due))
                    .chain(until_stop)
                    .chain(until_wake)
                    .chain(is_busy.then_some(BACKLOG_POLL))
                    .min(),
            );
        }
        if checkpoints {
            shared.is_checkpointing.store(true, SeqCst);
            shared.is_urgent.store(false, SeqCst);
            (self.is_dirty, self.last_checkpoint) = (false, Instant::now());
        }
        (self.marks, self.has_ticked) = (marks, true);
        Next::Tick(Tick { now, reads: !is_full, checkpoints, ..Tick::default() })
    }

    /// Waits for the sinks to send all that is committed, and takes in what their targets refuse.
    fn close(&mut self, (tick, ending): (Tick, Ending), backlog: Backlog, shared: &Shared) -> Next {
        let is_out_of_time = shared.is_stopping.load(SeqCst)
            && (backlog.is_down
                || self.stopping_since.get_or_insert_with(Instant::now).elapsed() > STOP_GRACE);
        if !backlog.is_busy {
            Next::Last(tick, ending)
        } else if is_out_of_time {
            tracing::warn!("{} bytes are unsent, and wait for the next run", backlog.bytes);
            Next::Last(tick, Ending::Stopped)
        } else if backlog.has_refused {
            shared.is_checkpointing.store(true, SeqCst);
            Next::Tick(tick)
        } else {
            Next::Wait(Some(BACKLOG_POLL))
        }
    }
}
