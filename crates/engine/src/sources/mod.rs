//! Reads a source on all workers at once.
//!
//! Workers take turns cutting blocks from a partition, and decode them side by side. Lateness must
//! not depend on that, so each block waits for the greatest time in the blocks before it.

pub(crate) mod constant;
mod event_time;
mod partitions;
mod saved;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use event_time::Mark;
use freshet_core::source::{Block, Partition, ReadRequest, Source};
use freshet_core::time::{Clock, Micros};
use freshet_core::{Error, Result};
use freshet_eval::{Feed, Rejects, Rows};
use freshet_state::KeyGroups;
use parking_lot::Mutex;

use self::event_time::Judged;
use self::partitions::{Lease, Partitions, Policy, Turn};
use crate::checkpoint::{Restored, RunLog, StateChange};
use crate::plan::SourcePlan;

pub(crate) struct SharedSource {
    feed: Arc<Feed>,
    time: Option<usize>,
    /// A window depends on its event time.
    is_timed: bool,
    clock: Clock,
    partitions: Mutex<Partitions>,
    log: Mutex<RunLog>,
}

pub(crate) enum Reading {
    /// A block's rows, and which of them are late.
    Rows(Rows, Vec<usize>),
    /// Something was done that gave no rows.
    Progress,
    /// There is more, but other workers hold it.
    Busy {
        for_long: bool,
    },
    Drained,
}

impl SharedSource {
    /// Lists the source. `may_end` is false if later runs are to bring more input.
    pub fn new(
        plan: &SourcePlan,
        restored: Option<&Restored>,
        may_end: bool,
        clock: Clock,
    ) -> Result<(Self, Vec<Partition>)> {
        let (feed, is_timed) = (plan.feed.clone(), plan.is_timed());
        let source = &feed.table.source;
        let listed = source.list()?;
        let mut partitions = Partitions::new(Policy {
            watermark: feed.table.watermark.filter(|_| is_timed),
            is_bounded: source.is_bounded(),
            may_end,
            read_ahead: source.read_ahead(),
            started: clock.now(),
        });
        let mut log = RunLog::new(plan.name.clone(), KeyGroups::ALL, restored);
        if let Some(restored) = restored {
            let header: saved::Header = restored.header()?;
            feed.restore_decoded(header.has_decoded);
            log.is_outdated |= header.anchor != source.anchor();
            saved::read(restored, source.as_ref(), |key, position, max_time| {
                partitions.restore(key, position, max_time)
            })?;
        }
        for partition in &listed {
            partitions.offer(partition.clone());
        }
        let log = Mutex::new(log);
        Ok((
            Self {
                feed,
                time: plan.time,
                is_timed,
                clock,
                partitions: Mutex::new(partitions),
                log,
            },
            listed,
        ))
    }

    /// Tells it that a partition is new or has changed.
    pub fn offer(&self, partition: Partition) {
        self.partitions.lock().offer(partition);
    }

    pub fn mark(&self) -> Mark {
        self.partitions.lock().mark(self.clock.now())
    }

    /// How long until the clock alone changes the mark.
    pub fn next_change(&self) -> Option<Duration> {
        let now = self.clock.now();
        let at = self.partitions.lock().next_change(now)?;
        Some(Duration::from_micros(at.saturating_sub(now).max(0).unsigned_abs()))
    }

    pub fn is_drained(&self) -> bool {
        self.partitions.lock().is_drained()
    }

    /// The bytes read, and all that are known of.
    pub fn bytes(&self) -> (u64, u64) {
        self.partitions.lock().bytes()
    }

    /// Reads one block of the partition that is furthest behind. `is_aborted` ends a wait for a
    /// worker that has failed.
    pub fn read(&self, rejects: &mut Rejects, is_aborted: impl Fn() -> bool) -> Result<Reading> {
        let open = |partition: &Partition, from, peek| {
            let request = ReadRequest { columns: self.feed.inputs.clone(), from, peek };
            self.feed.table.source.open(partition, &request)
        };
        let turn = self.partitions.lock().lease(open);
        let mut lease = match turn {
            Turn::Lease(lease) => lease,
            Turn::Busy { for_long } => return Ok(Reading::Busy { for_long }),
            Turn::Drained => return Ok(Reading::Drained),
        };
        let started = Instant::now();
        let block = lease.reader.next()?;
        if lease.is_peek {
            return self.peek(lease, block, rejects);
        }
        let Some(Block { end, decode }) = block else {
            // The reader is dropped outside the lock: closing a file takes time.
            let _reader = self.partitions.lock().caught_up(lease, self.clock.now());
            return Ok(Reading::Progress);
        };
        let ticket = self.partitions.lock().cut(lease, end, started.elapsed());
        let rows = self.feed.rows(decode()?, rejects)?;
        let Some((time, watermark)) = self.time.zip(self.feed.table.watermark) else {
            return Ok(Reading::Rows(rows, Vec::new()));
        };
        let horizon = self.clock.now().saturating_add(watermark.max_future);
        let judged = Judged::new(rows, time, horizon, rejects)?;
        let before =
            ticket.wait(is_aborted).ok_or_else(|| Error::failed("another worker has failed"))?;
        self.partitions.lock().settle(ticket, before.max(judged.max_time));
        let late =
            if self.is_timed { judged.late(before, watermark.delay, rejects)? } else { Vec::new() };
        Ok(Reading::Rows(judged.rows, late))
    }

    fn peek(&self, lease: Lease, block: Option<Block>, rejects: &Rejects) -> Result<Reading> {
        let mut first = None;
        if let (Some(block), Some(time), Some(watermark)) =
            (block, self.time, self.feed.table.watermark)
        {
            let rows = self.feed.peek((block.decode)()?, &mut rejects.scratch())?;
            let horizon = self.clock.now().saturating_add(watermark.max_future);
            first = event_time::times(&rows, time).iter().flatten().find(|it| *it <= horizon);
        }
        let _reader = self.partitions.lock().peeked(lease, first.unwrap_or(Micros::MIN));
        Ok(Reading::Progress)
    }

    /// Only between ticks, when every block that was cut has been processed.
    pub fn save(&self) -> Result<StateChange> {
        let mut partitions = self.partitions.lock();
        let changed = saved::batch(partitions.take_changed())?;
        let header = saved::Header {
            has_decoded: self.feed.has_decoded(),
            anchor: self.feed.table.source.anchor(),
        };
        let all = || Ok(saved::batch(partitions.positions())?.into_iter().collect());
        self.log.lock().save(&header, changed, partitions.position_count(), all)
    }
}

/// The partitions that a saved source has read from.
pub(crate) fn saved_keys(restored: &Restored, source: &dyn Source) -> Result<Vec<Arc<str>>> {
    let mut keys = Vec::new();
    saved::read(restored, source, |key, _, _| keys.push(key))?;
    Ok(keys)
}
