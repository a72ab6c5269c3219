//! Which partition to read next, and how far event time has come. This does no I/O and reads no
//! clock.
//!
//! A partition is *waiting* while it may have unread records, *open* while it has a reader, *silent*
//! once it is caught up, and *idle* when it has been silent for long enough, or can't grow. All but
//! the idle ones hold the watermark back.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use freshet_core::source::{Partition, PartitionReader, Position};
use freshet_core::time::Micros;
use freshet_sql::Watermark;
use itertools::Itertools;

use super::event_time::{Mark, Ticket};
use super::lag::PartitionMetrics;
use super::replay::is_replay;

/// Each reader holds a file and its buffers.
const MAX_OPEN: usize = 32;
/// A reader that cuts a block faster than this is worth waiting for. Turning to another would only
/// run ahead in event time.
const QUICK: Duration = Duration::from_millis(1);
/// How often the clock moves the watermark, under `idle_advance`.
const ADVANCE_STEP: Micros = 200_000;

const MAX_SHOWN: usize = 100;

pub(super) struct Policy {
    /// Only if partitions are read in its order.
    pub watermark: Option<Watermark>,
    /// Something waits for the watermark.
    pub is_timed: bool,
    pub is_bounded: bool,
    pub may_end: bool,
    pub read_ahead: usize,
    pub started: Micros,
}

pub(super) struct Partitions {
    policy: Policy,
    all: Vec<Entry>,
    by_key: HashMap<Arc<str>, usize>,
    /// By watermark, then by turn.
    waiting: BTreeSet<(Micros, u64, usize)>,
    open: Vec<Open>,
    /// By watermark.
    silent: BTreeSet<(Micros, usize)>,
    /// The same partitions, by when they become idle.
    idle_at: BTreeSet<(Micros, usize)>,
    /// The greatest time in any partition.
    max_time: Micros,
    changed: BTreeSet<usize>,
    positions: usize,
    turns: u64,
    bytes: (u64, u64),
}

struct Entry {
    partition: Partition,
    status: Status,
    turn: u64,
    position: Option<Position>,
    max_time: Micros,
    /// The time of its first row, once it has been peeked at.
    first_time: Option<Micros>,
    /// The greatest time up to the last block cut, while that block is being decoded.
    in_flight: Option<Arc<OnceLock<Micros>>>,
    bytes_done: u64,
    /// This run has read from it.
    was_read: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Waiting,
    /// It may change again while it is being read.
    Open {
        is_stale: bool,
    },
    Silent {
        idle_at: Micros,
    },
    Idle,
}

struct Open {
    id: usize,
    /// `None` while a worker has it.
    reader: Option<Box<dyn PartitionReader>>,
    is_peek: bool,
    is_quick: bool,
}

/// A reader, on loan to one worker.
pub(super) struct Lease {
    id: usize,
    pub reader: Box<dyn PartitionReader>,
    pub is_peek: bool,
}

pub(super) enum Turn {
    Lease(Lease),
    Busy { for_long: bool },
    Drained,
}

impl Partitions {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            all: Vec::new(),
            by_key: HashMap::new(),
            waiting: BTreeSet::new(),
            open: Vec::new(),
            silent: BTreeSet::new(),
            idle_at: BTreeSet::new(),
            max_time: Micros::MIN,
            changed: BTreeSet::new(),
            positions: 0,
            turns: 0,
            bytes: (0, 0),
        }
    }

    pub fn restore(&mut self, key: Arc<str>, position: Position, max_time: Micros) {
        let id = self.id_of(key);
        self.positions += usize::from(self.all[id].position.replace(position).is_none());
        self.all[id].max_time = max_time;
        self.max_time = self.max_time.max(max_time);
    }

    /// Takes the position to which another process has read a partition, to be saved.
    pub fn note_elsewhere(&mut self, key: Arc<str>, position: Position, max_time: Micros) {
        let id = self.id_of(key.clone());
        self.changed.insert(id);
        self.restore(key, position, max_time);
    }

    pub fn saved(&self, key: &str) -> Option<(Position, Micros)> {
        self.all[*self.by_key.get(key)?].saved().map(|it| (it.1.clone(), it.2))
    }

    /// Gives a partition a position to be saved, unless it has one.
    pub fn begin(&mut self, key: Arc<str>, position: Position) {
        let id = self.id_of(key);
        if self.all[id].position.is_none() {
            (self.all[id].position, self.positions) = (Some(position), self.positions + 1);
            self.changed.insert(id);
        }
    }

    /// The partition exists, and may hold more than has been read.
    pub fn offer(&mut self, partition: Partition) {
        let id = self.id_of(partition.key.clone());
        self.bytes.1 = self.bytes.1 - self.all[id].partition.bytes + partition.bytes;
        self.all[id].partition = partition;
        match self.all[id].status {
            Status::Waiting => {}
            Status::Open { .. } => self.all[id].status = Status::Open { is_stale: true },
            Status::Silent { .. } | Status::Idle => self.enqueue(id),
        }
    }

    /// Lends out the reader that is furthest behind, opening partitions as they come due.
    pub fn lease(
        &mut self,
        open: impl Fn(&Partition, Option<Position>, bool) -> Box<dyn PartitionReader>,
    ) -> Turn {
        self.make_room();
        let best = loop {
            let eligible =
                self.open.iter().enumerate().filter(|(_, it)| it.reader.is_some() || it.is_quick);
            let best = eligible.map(|(index, it)| (self.rank(it.id), index)).min();
            let Some(&next) = self.waiting.first().filter(|_| self.open.len() < MAX_OPEN) else {
                break best;
            };
            if self.open.len() >= self.policy.read_ahead
                && best.is_some_and(|(rank, _)| rank < next)
            {
                break best;
            }
            let id = next.2;
            let entry = &self.all[id];
            let is_unknown = entry.position.is_none() && entry.first_time.is_none();
            let is_peek = is_unknown && self.policy.watermark.is_some() && self.all.len() > 1;
            let reader = Some(open(&entry.partition, entry.position.clone(), is_peek));
            self.open.push(Open { id, reader, is_peek, is_quick: false });
            self.update(id, |entry| entry.status = Status::Open { is_stale: false });
        };
        let is_drained = self.open.is_empty();
        match best.and_then(|(_, index)| self.open.get_mut(index)) {
            Some(Open { id, reader, is_peek, .. }) => match reader.take() {
                Some(reader) => Turn::Lease(Lease { id: *id, reader, is_peek: *is_peek }),
                None => Turn::Busy { for_long: false },
            },
            None if is_drained => Turn::Drained,
            None => Turn::Busy { for_long: true },
        }
    }

    /// Takes a reader back that has cut a block.
    pub fn cut(&mut self, lease: Lease, end: Position, took: Duration) -> Ticket {
        let id = lease.id;
        self.advance(id, lease.reader.bytes_done());
        if let Some(open) = self.open.iter_mut().find(|it| it.id == id) {
            (open.reader, open.is_quick) = (Some(lease.reader), took < QUICK);
        }
        let entry = &mut self.all[id];
        entry.was_read = true;
        self.positions += usize::from(entry.position.replace(end).is_none());
        self.changed.insert(id);
        let own = Arc::new(OnceLock::new());
        let before =
            entry.in_flight.replace(own.clone()).unwrap_or_else(|| Arc::new(entry.max_time.into()));
        Ticket { partition: id, before, own }
    }

    /// Records the greatest time up to and including a block.
    pub fn settle(&mut self, ticket: Ticket, max_time: Micros) {
        ticket.own.get_or_init(|| max_time);
        self.max_time = self.max_time.max(max_time);
        self.update(ticket.partition, |entry| {
            entry.max_time = entry.max_time.max(max_time);
            entry.in_flight.take_if(|last| Arc::ptr_eq(last, &ticket.own));
        });
    }

    pub fn peeked(&mut self, lease: Lease, first_time: Micros) -> Box<dyn PartitionReader> {
        self.open.retain(|it| it.id != lease.id);
        self.update(lease.id, |entry| {
            (entry.first_time, entry.status) = (Some(first_time), Status::Waiting)
        });
        lease.reader
    }

    pub fn caught_up(&mut self, lease: Lease, now: Micros) -> Box<dyn PartitionReader> {
        let id = lease.id;
        self.open.retain(|it| it.id != id);
        let entry = &self.all[id];
        if entry.status == (Status::Open { is_stale: true }) {
            self.enqueue(id);
            return lease.reader;
        }
        // A file that an earlier run finished has been silent since it was last written.
        let since = if entry.was_read { now } else { entry.partition.modified.min(now) };
        let may_grow = !self.policy.is_bounded && !is_replay(&entry.partition.key);
        let status = match self.policy.watermark.filter(|_| may_grow) {
            Some(watermark) => {
                Status::Silent { idle_at: since.saturating_add(watermark.idle_timeout) }
            }
            None => Status::Idle,
        };
        self.advance(id, entry.partition.bytes);
        self.update(id, |entry| entry.status = status);
        lease.reader
    }

    pub fn is_drained(&self) -> bool {
        self.waiting.is_empty() && self.open.is_empty()
    }

    pub fn mark(&mut self, now: Micros) -> Mark {
        while let Some(&(_, id)) = self.idle_at.first().filter(|(at, _)| *at <= now) {
            self.update(id, |entry| entry.status = Status::Idle);
        }
        let held = (self.open.iter().map(|it| self.rank(it.id).0))
            .chain(self.waiting.first().map(|it| it.0))
            .chain(self.silent.first().map(|it| it.0));
        match held.min() {
            Some(watermark) => Mark::Active(watermark),
            None if self.policy.is_bounded && self.policy.may_end => {
                Mark::Ended(self.behind(self.max_time))
            }
            None if self.advances_from().is_some_and(|from| from <= now) => {
                Mark::Idle(self.behind(self.max_time.max(now - now % ADVANCE_STEP)))
            }
            None => Mark::Idle(self.behind(self.max_time)),
        }
    }

    /// Those that count for the watermark come first.
    pub fn furthest_behind(&mut self, now: Micros) -> Vec<PartitionMetrics> {
        let mark = Some(self.mark(now)).filter(|_| self.policy.watermark.is_some());
        let ranks = self
            .all
            .iter()
            .enumerate()
            .map(|(id, it)| (it.status == Status::Idle, self.rank(id).0, id));
        let of = |(is_idle, watermark, id): (bool, Micros, usize)| {
            let entry = &self.all[id];
            let (status, idle_at) = match entry.status {
                Status::Waiting => ("waiting", None),
                Status::Open { .. } => ("reading", None),
                Status::Silent { idle_at } => ("silent", Some(idle_at)),
                Status::Idle => ("idle", None),
            };
            PartitionMetrics {
                key: entry.partition.key.to_string(),
                status: status.into(),
                latest: Some(entry.max_time).filter(|it| *it > Micros::MIN && mark.is_some()),
                holds_watermark: self.policy.is_timed
                    && !is_idle
                    && mark == Some(Mark::Active(watermark)),
                idle_at,
                lag_bytes: entry.partition.bytes.saturating_sub(entry.bytes_done),
            }
        };
        ranks.k_smallest(MAX_SHOWN).map(of).collect()
    }

    /// When the passing of time next changes the mark.
    pub fn next_change(&self, now: Micros) -> Option<Micros> {
        let advance = || Some(self.advances_from()?.max(now - now % ADVANCE_STEP + ADVANCE_STEP));
        self.idle_at.first().map(|(at, _)| *at).or_else(advance)
    }

    pub fn bytes(&self) -> (u64, u64) {
        self.bytes
    }

    pub fn position_count(&self) -> usize {
        self.positions
    }

    pub fn positions(&self) -> impl Iterator<Item = (&str, &Position, Micros)> {
        self.all.iter().filter_map(Entry::saved)
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn take_changed(&mut self) -> impl Iterator<Item = (&str, &Position, Micros)> {
        std::mem::take(&mut self.changed).into_iter().filter_map(|id| self.all[id].saved())
    }

    /// With more files over the same time than can be open, those that wait would hold every window
    /// open. So the reader furthest ahead gives way, if it can return cheaply.
    fn make_room(&mut self) {
        let Some(&(behind, ..)) = self.waiting.first().filter(|_| self.open.len() >= MAX_OPEN)
        else {
            return;
        };
        let movable = self
            .open
            .iter()
            .filter(|it| it.reader.as_ref().is_some_and(|it| it.is_cheap_to_reopen()));
        if let Some((_, _, id)) =
            movable.map(|it| self.rank(it.id)).max().filter(|it| it.0 > behind)
        {
            self.open.retain(|it| it.id != id);
            self.update(id, |entry| entry.status = Status::Waiting);
        }
    }

    fn advances_from(&self) -> Option<Micros> {
        let watermark =
            self.policy.watermark.filter(|it| it.idle_advance && !self.policy.is_bounded)?;
        Some(self.policy.started.saturating_add(watermark.idle_timeout))
    }

    fn behind(&self, time: Micros) -> Micros {
        self.policy.watermark.map_or(Micros::MIN, |it| time.saturating_sub(it.delay))
    }

    fn rank(&self, id: usize) -> (Micros, u64, usize) {
        let entry = &self.all[id];
        (self.behind(entry.max_time.max(entry.first_time.unwrap_or(Micros::MIN))), entry.turn, id)
    }

    fn id_of(&mut self, key: Arc<str>) -> usize {
        *self.by_key.entry(key).or_insert_with_key(|key| {
            self.all.push(Entry {
                partition: Partition {
                    key: key.clone(),
                    version: Arc::default(),
                    bytes: 0,
                    modified: 0,
                },
                status: Status::Idle,
                turn: 0,
                position: None,
                max_time: Micros::MIN,
                first_time: None,
                in_flight: None,
                bytes_done: 0,
                was_read: false,
            });
            self.all.len() - 1
        })
    }

    fn enqueue(&mut self, id: usize) {
        self.turns += 1;
        let turn = self.turns;
        self.update(id, |entry| (entry.status, entry.turn) = (Status::Waiting, turn));
    }

    fn advance(&mut self, id: usize, bytes_done: u64) {
        self.bytes.0 =
            self.bytes.0 - std::mem::replace(&mut self.all[id].bytes_done, bytes_done) + bytes_done;
    }

    /// Changes an entry, and keeps the ordered sets in step with it.
    fn update(&mut self, id: usize, change: impl FnOnce(&mut Entry)) {
        let rank = self.rank(id);
        self.waiting.remove(&rank);
        if let Status::Silent { idle_at } = self.all[id].status {
            self.silent.remove(&(rank.0, id));
            self.idle_at.remove(&(idle_at, id));
        }
        change(&mut self.all[id]);
        let rank = self.rank(id);
        match self.all[id].status {
            Status::Waiting => drop(self.waiting.insert(rank)),
            Status::Silent { idle_at } => {
                self.silent.insert((rank.0, id));
                self.idle_at.insert((idle_at, id));
            }
            Status::Open { .. } | Status::Idle => {}
        }
    }
}

impl Entry {
    fn saved(&self) -> Option<(&str, &Position, Micros)> {
        Some((&self.partition.key, self.position.as_ref()?, self.max_time))
    }
}

#[cfg(test)]
mod tests;
