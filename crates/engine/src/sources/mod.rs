//! Reads a source on all workers at once.
//!
//! Workers take turns cutting blocks from a partition, and decode them side by side. Lateness must
//! not depend on that, so each block waits for the greatest time in the blocks before it.

pub(crate) mod constant;
mod event_time;
mod lag;
mod lending;
mod partitions;
mod replay;
mod saved;

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

pub(crate) use event_time::Mark;
use freshet_core::journal::Reach;
use freshet_core::source::{Appetite, Block, Order, Partition, Position, ReadRequest, Source};
use freshet_core::time::{Clock, Micros};
use freshet_core::{Error, Result};
use freshet_eval::{Feed, Rejects, Rows};
use freshet_state::{KeyGroups, StateKind};
use parking_lot::Mutex;

use self::event_time::Judged;
use self::lag::Backlog;
pub use self::lag::{PartitionMetrics, SourceMetrics};
use self::lending::Lending;
pub(crate) use self::lending::{Loans, Standing};
use self::partitions::{Lease, Partitions, Policy, Turn};
pub use self::replay::Replay;
use crate::Job;
use crate::checkpoint::{Handover, Restored, RunLog};
use crate::plan::SourcePlan;

pub(crate) struct SharedSource {
    feed: Arc<Feed>,
    time: Option<usize>,
    /// A window depends on its event time.
    is_timed: bool,
    appetite: Appetite,
    /// Rows before this time are left out.
    from: Option<Micros>,
    clock: Clock,
    partitions: Mutex<Partitions>,
    /// Only in the first of several processes, and if the source is divisible. It is locked before `partitions`.
    lending: Option<Mutex<Lending>>,
    /// As in [`saved::Header`].
    pending: Mutex<Option<Micros>>,
    /// As in [`saved::Header`].
    shelf: Option<String>,
    /// By their partitions' keys.
    replays: BTreeMap<Arc<str>, Replay>,
    /// A constant has none.
    backlog: Option<Mutex<Backlog>>,
    log: Mutex<RunLog>,
    /// What has been read ends within a transaction.
    is_amid: AtomicBool,
    has_caught_up: AtomicBool,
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
    /// Lists the source, if this is the first process.
    pub fn new(
        plan: &SourcePlan,
        restored: Option<&Restored>,
        shelf: String,
        job: &Job,
    ) -> Result<(Self, Vec<Partition>)> {
        let (may_end, clock) = (!job.until_caught_up, job.policy.clock.clone());
        let (feed, is_timed) = (plan.feed.clone(), plan.is_timed());
        let source = &feed.table.source;
        // A key's rows tend to be close in time. Read in that order, they change its state while it is at hand, and before it is stored.
        // A lone worker keeps the partitions' own order, on which its results may rely.
        let has_keys = job.plan.nodes.iter().any(|it| it.state.as_ref().is_some_and(|it| it.grows));
        let is_aligned = has_keys && source.is_bounded() && job.parallelism > 1;
        let mut partitions = Partitions::new(Policy {
            watermark: feed.table.watermark.filter(|_| is_timed || is_aligned),
            is_timed,
            is_bounded: source.is_bounded(),
            may_end,
            read_ahead: source.read_ahead(),
            started: clock.now(),
        });
        let mut log = RunLog::new(plan.name.clone(), KeyGroups::ALL, restored);
        let (mut pending, is_first) = (None, job.process() == 0);
        let mut lending = (is_first && job.processes() > 1 && source.is_divisible())
            .then(|| Lending::new(job.processes()));
        if let Some(restored) = restored {
            let header: saved::Header = restored.header()?;
            feed.restore_decoded(header.has_decoded);
            pending = header.pending;
            log.is_outdated |= header.anchor != source.anchor();
        }
        if let Some(restored) = restored.filter(|_| is_first) {
            saved::read(restored, source.as_ref(), |key, position, max_time| {
                partitions.restore(key, position, max_time)
            })?;
        }
        let (pipeline, life) = (&job.policy.pipeline, job.manifest.uuid);
        let mut saved =
            partitions.positions().filter(|it| !replay::is_replay(it.0)).map(|it| (it.0, it.1));
        if !job.is_preview && (is_first || source.is_divisible()) {
            source.attach(job.checkpoints.shelf(&shelf), may_end && !source.is_bounded());
            source.subscribe(pipeline, life, restored.map(|_| &mut saved as _))?;
        }
        drop(saved);
        let listed = if is_first { source.list()? } else { Vec::new() };
        // A crash may have come between the last checkpoint and its acknowledgement.
        let owed = (!job.is_preview && is_first)
            .then(|| source.acknowledge(&mut partitions.positions().map(|it| (it.0, it.1))))
            .flatten();
        owed.map_or(Ok(()), |it| job.runtime.block_on(it))?;
        for partition in &listed {
            source
                .start_of(&partition.key)
                .into_iter()
                .for_each(|it| partitions.begin(partition.key.clone(), it));
            match &mut lending {
                Some(it) => _ = it.offers.insert(partition.key.clone(), partition.clone()),
                None => partitions.offer(partition.clone()),
            }
        }
        let replays = job.replays.iter().filter(|it| is_first && it.source == feed.table.name);
        let replays = replays.inspect(|it| partitions.offer(it.partition()));
        let replays = replays.map(|it| (it.partition().key, it.clone())).collect();
        let mut backlog = Backlog::default();
        backlog.note(clock.now(), partitions.bytes());
        let (log, shelf) = (Mutex::new(log), source.may_have_gaps().then_some(shelf));
        Ok((
            Self {
                feed,
                time: plan.time,
                is_timed,
                appetite: if job.plan.calls_code { Appetite::Bulk } else { Appetite::Usual },
                from: job.manifest.from,
                replays,
                backlog: (plan.kind == StateKind::Source).then(|| backlog.into()),
                clock,
                partitions: Mutex::new(partitions),
                lending: lending.map(Mutex::new),
                pending: Mutex::new(pending),
                shelf,
                log,
                is_amid: false.into(),
                has_caught_up: false.into(),
            },
            listed,
        ))
    }

    /// Tells it that a partition is new or has changed.
    pub fn offer(&self, partition: Partition) {
        match &self.lending {
            Some(it) => _ = it.lock().offers.insert(partition.key.clone(), partition),
            None => self.partitions.lock().offer(partition),
        }
        let bytes = self.bytes();
        self.backlog.as_ref().inspect(|it| it.lock().note(self.clock.now(), bytes));
    }

    pub fn metrics(&self) -> Option<SourceMetrics> {
        let (bytes, mark) = (self.bytes(), self.marks().into_iter().reduce(Mark::meet)?.time());
        // What is left of a source that is drained is no record: an unfinished line, or a footer.
        let bytes = if self.is_drained() { (bytes.1, bytes.1) } else { bytes };
        let metrics = self.backlog.as_ref()?.lock().metrics(self.clock.now(), bytes);
        let watermark = (self.is_timed && mark > Micros::MIN && mark < Micros::MAX).then_some(mark);
        let records = metrics.records + self.of_others(|it| it.records).iter().sum::<u64>();
        Some(SourceMetrics { name: self.feed.table.name.clone(), watermark, records, ..metrics })
    }

    pub fn partitions(&self) -> Vec<PartitionMetrics> {
        let (mut all, others) = (
            self.partitions.lock().furthest_behind(self.clock.now()),
            self.of_others(|it| it.partitions.clone()).concat(),
        );
        all.retain(|own| others.iter().all(|it| it.key != own.key));
        all.extend(others);
        all
    }

    /// That of each process.
    pub fn marks(&self) -> Vec<Mark> {
        [vec![self.mark()], self.of_others(|it| it.mark)].concat()
    }

    /// Of this process.
    pub fn mark(&self) -> Mark {
        self.partitions.lock().mark(self.clock.now())
    }

    /// How long until the clock alone changes the mark.
    pub fn next_change(&self) -> Option<Duration> {
        let now = self.clock.now();
        let own = self.partitions.lock().next_change(now);
        let at = self.of_others(|it| it.next_change).into_iter().chain([own]).flatten().min()?;
        Some(Duration::from_micros(at.saturating_sub(now).max(0).unsigned_abs()))
    }

    /// Whether it has positions that no checkpoint has.
    pub fn has_unsaved(&self) -> bool {
        self.partitions.lock().has_changed()
    }

    /// In all processes.
    pub fn is_drained(&self) -> bool {
        let is_due = |at: Option<Micros>| at.is_some_and(|it| it <= self.clock.now());
        // Another's mark moves with the clock too, but is only told after a tick.
        let others = self.of_others(|it| it.is_drained && !is_due(it.next_change));
        self.lending.as_ref().is_none_or(|it| it.lock().offers.is_empty())
            && !others.contains(&false)
            && self.partitions.lock().is_drained()
    }

    pub fn is_behind(&self) -> bool {
        self.feed.table.source.is_behind() || !self.is_drained()
    }

    /// Whether it has, at some time in this run, read all that there was.
    pub fn has_caught_up(&self) -> bool {
        self.has_caught_up.load(SeqCst)
    }

    pub fn is_amid(&self) -> bool {
        self.is_amid.load(SeqCst)
    }

    /// Only between ticks.
    pub fn reaches(&self) -> Vec<(Arc<str>, Reach)> {
        self.feed
            .table
            .source
            .reaches(&mut self.partitions.lock().positions().map(|it| (it.0, it.1)))
    }

    /// The bytes read, and all that are known of.
    pub fn bytes(&self) -> (u64, u64) {
        let own = self.partitions.lock().bytes();
        self.of_others(|it| it.bytes).into_iter().fold(own, |all, it| (all.0 + it.0, all.1 + it.1))
    }

    /// Reads one block of the partition that is furthest behind. `is_aborted` ends a wait for a
    /// worker that has failed.
    pub fn read(&self, rejects: &mut Rejects, is_aborted: impl Fn() -> bool) -> Result<Reading> {
        let is_fresh = Cell::new(false);
        let open = |partition: &Partition, from: Option<Position>, peek| {
            is_fresh.set(from.is_none());
            let request = ReadRequest {
                columns: self.feed.inputs.clone(),
                from,
                appetite: if peek { Appetite::Peek } else { self.appetite },
            };
            match self.replays.get(&partition.key) {
                Some(replay) => replay.open(self.feed.table.source.clone(), request),
                None => self.feed.table.source.open(partition, &request),
            }
        };
        let turn = self.partitions.lock().lease(open);
        let mut lease = match turn {
            Turn::Lease(lease) => lease,
            Turn::Busy { for_long } => return Ok(Reading::Busy { for_long }),
            Turn::Drained => {
                if !self.has_caught_up() && !self.is_behind() {
                    self.has_caught_up.store(true, SeqCst);
                }
                return Ok(Reading::Drained);
            }
        };
        let started = Instant::now();
        let before = lease.reader.bytes_done();
        let block = lease.reader.next()?;
        // Unless a reader began at the start, its first block comes after what others have read.
        let is_sample = before > 0 || is_fresh.get();
        let bytes = is_sample.then(|| lease.reader.bytes_done().saturating_sub(before));
        if lease.is_peek {
            return self.peek(lease, block, rejects);
        }
        lease.reader.gaps().into_iter().for_each(|it| rejects.gap(&self.feed.table.name, it));
        let Some(Block { end, decode }) = block else {
            self.is_amid.store(false, SeqCst);
            // The reader is dropped outside the lock: closing a file takes time.
            let _reader = self.partitions.lock().caught_up(lease, self.clock.now());
            return Ok(Reading::Progress);
        };
        let order = lease.reader.order();
        self.is_amid.store(order == Order::AtOnce { is_last: false }, SeqCst);
        let ticket = self.partitions.lock().cut(lease, end, started.elapsed());
        let decoded = decode()?;
        let records = (decoded.rows.num_rows() + decoded.bad.len()) as u64;
        self.backlog.as_ref().inspect(|it| it.lock().count(records, bytes));
        let rows = self.feed.rows(decoded, rejects)?;
        let Some((time, watermark)) = self.time.zip(self.feed.table.watermark) else {
            return Ok(Reading::Rows(rows, Vec::new()));
        };
        let horizon = self.clock.now().saturating_add(watermark.max_future);
        let rows = event_time::since(rows, time, self.from)?;
        let judged = Judged::new(rows, time, horizon, rejects)?;
        let before =
            ticket.wait(is_aborted).ok_or_else(|| Error::failed("another worker has failed"))?;
        let reached = self.reached(judged.max_time, order);
        self.partitions.lock().settle(ticket, before.max(reached));
        let late = if self.is_timed {
            judged.late(before, watermark.delay, order, rejects)?
        } else {
            Vec::new()
        };
        Ok(Reading::Rows(judged.rows, late))
    }

    /// How far a block moves event time. Blocks come here in order.
    fn reached(&self, max_time: Micros, order: Order) -> Micros {
        let Order::AtOnce { is_last } = order else { return max_time };
        let mut pending = self.pending.lock();
        *pending = pending.max(Some(max_time));
        pending.take_if(|_| is_last).unwrap_or(Micros::MIN)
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
    pub fn save(&self, handover: &mut Handover) -> Result<()> {
        let mut partitions = self.partitions.lock();
        let changed = Vec::from_iter(partitions.take_changed());
        let source = &self.feed.table.source;
        handover
            .acknowledgements
            .extend(source.acknowledge(&mut changed.iter().map(|it| (it.0, it.1))));
        let changed = saved::batch(changed.into_iter())?;
        let header = saved::Header {
            has_decoded: self.feed.has_decoded(),
            anchor: source.anchor(),
            pending: *self.pending.lock(),
            shelf: self.shelf.clone(),
        };
        let all = || Ok(saved::batch(partitions.positions())?.into_iter().collect());
        handover.states.push(self.log.lock().save(
            &header,
            changed,
            partitions.position_count(),
            all,
        )?);
        Ok(())
    }
}

/// The name of each source's shelf: the one that it has had, or else one that no other has.
pub(crate) fn shelves(plans: &[SourcePlan], restored: &HashMap<String, Restored>) -> Vec<String> {
    let saved = |plan: &SourcePlan| restored.get(&plan.name)?.header::<saved::Header>().ok()?.shelf;
    let taken = Vec::from_iter(plans.iter().filter_map(saved));
    let free = |plan: &SourcePlan| {
        let mut names =
            std::iter::successors(Some(format!(".source {}", plan.feed.table.name)), |it| {
                Some(format!("{it}+"))
            });
        names.find(|it| !taken.contains(it))
    };
    plans.iter().map(|it| saved(it).or_else(|| free(it)).unwrap_or_default()).collect()
}

/// How far a saved source has read each of its own partitions.
pub(crate) fn saved_positions(
    restored: &Restored,
    source: &dyn Source,
) -> Result<BTreeMap<Arc<str>, Position>> {
    let mut positions = BTreeMap::new();
    saved::read(restored, source, |key, position, _| _ = positions.insert(key, position))?;
    positions.retain(|key, _| !replay::is_replay(key));
    Ok(positions)
}
