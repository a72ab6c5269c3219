//! How the first process of a run shares a source's partitions with the others. It alone lists and watches the source,
//! and saves all positions. A partition stays with the process that it was first lent to, until the run ends.

use std::collections::HashMap;
use std::sync::Arc;

use freshet_core::Result;
use freshet_core::source::{Partition, Position};
use freshet_core::time::Micros;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::replay::is_replay;
use super::{Mark, PartitionMetrics, SharedSource};

pub(super) struct Lending {
    /// They wait for the next tick, so that no process reads a later partition before another knows of an earlier one.
    pub offers: IndexMap<Arc<str>, Partition>,
    /// Each partition's process.
    owners: HashMap<Arc<str>, usize>,
    /// For each process, the bytes and the partitions that it was given.
    loads: Vec<(u64, usize)>,
    /// For each process but the first, as of the last tick.
    pub others: Vec<Option<Standing>>,
}

/// For one process, before one round.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Loans {
    pub round: u64,
    /// Each after its source.
    pub partitions: Vec<(usize, Loan)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Loan {
    partition: Partition,
    is_first: bool,
    /// With the first, where it stands and its greatest time.
    saved: Option<(Position, Micros)>,
}

/// Where a source stands in one process.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Standing {
    pub(super) mark: Mark,
    pub(super) is_drained: bool,
    pub(super) next_change: Option<Micros>,
    pub(super) bytes: (u64, u64),
    pub(super) records: u64,
    has_decoded: bool,
    /// Only for a checkpoint: the positions that have changed since the last, and the partitions that are furthest behind.
    positions: Vec<(Arc<str>, Position, Micros)>,
    pub(super) partitions: Vec<PartitionMetrics>,
}

impl Lending {
    pub fn new(processes: usize) -> Self {
        Self {
            offers: IndexMap::new(),
            owners: HashMap::new(),
            loads: vec![(0, 0); processes],
            others: vec![None; processes - 1],
        }
    }

    /// A new partition goes to whichever has had the least. Also says whether it is new.
    fn owner(&mut self, partition: &Partition, is_read: bool) -> (usize, bool) {
        if let Some(owner) = self.owners.get(&partition.key) {
            return (*owner, false);
        }
        let least = (0..self.loads.len()).min_by_key(|it| self.loads[*it]);
        let owner = least.filter(|_| !is_replay(&partition.key)).unwrap_or(0);
        // One that an earlier run has been at may have nothing left, or be a stream that never ends.
        self.loads[owner].0 += if is_read { 1 } else { partition.bytes.max(1) };
        self.loads[owner].1 += 1;
        self.owners.insert(partition.key.clone(), owner);
        (owner, true)
    }
}

impl SharedSource {
    /// Only between ticks. Takes its own share of the offers, and gives the others', each after its process.
    pub fn lend(&self) -> Vec<(usize, Loan)> {
        let Some(mut lending) = self.lending.as_ref().map(|it| it.lock()) else {
            return Vec::new();
        };
        let (mut partitions, mut loans) = (self.partitions.lock(), Vec::new());
        for partition in std::mem::take(&mut lending.offers).into_values() {
            let saved = partitions.saved(&partition.key);
            match lending.owner(&partition, saved.is_some()) {
                (0, _) => partitions.offer(partition),
                (process, is_first) => loans.push((
                    process,
                    Loan { partition, is_first, saved: saved.filter(|_| is_first) },
                )),
            }
        }
        loans
    }

    pub fn borrow_partition(&self, Loan { partition, is_first, saved }: Loan) -> Result<()> {
        if is_first {
            self.feed.table.source.check_reach(&partition)?;
        }
        let mut partitions = self.partitions.lock();
        saved.into_iter().for_each(|(position, max_time)| {
            partitions.restore(partition.key.clone(), position, max_time)
        });
        partitions.offer(partition);
        Ok(())
    }

    /// Only once all workers of this process have read.
    pub fn standing(&self, checkpoints: bool) -> Standing {
        let (mut partitions, now) = (self.partitions.lock(), self.clock.now());
        let mut own = Standing {
            mark: partitions.mark(now),
            is_drained: partitions.is_drained(),
            next_change: partitions.next_change(now),
            bytes: partitions.bytes(),
            records: self.backlog.as_ref().map_or(0, |it| it.lock().records),
            has_decoded: self.feed.has_decoded(),
            positions: Vec::new(),
            partitions: Vec::new(),
        };
        if checkpoints {
            own.positions
                .extend(partitions.take_changed().map(|it| (it.0.into(), it.1.clone(), it.2)));
            own.partitions = partitions.furthest_behind(now);
        }
        own
    }

    pub fn absorb(&self, process: usize, mut standing: Standing) {
        let Some(mut lending) = self.lending.as_ref().map(|it| it.lock()) else { return };
        for (key, position, max_time) in standing.positions.drain(..) {
            self.partitions.lock().note_elsewhere(key, position, max_time);
        }
        if standing.has_decoded {
            self.feed.restore_decoded(true);
        }
        let last = &mut lending.others[process - 1];
        if standing.partitions.is_empty() {
            standing.partitions = last.take().map(|it| it.partitions).unwrap_or_default();
        }
        *last = Some(standing);
    }

    /// What each of the other processes has last said.
    pub(super) fn of_others<T>(&self, get: impl Fn(&Standing) -> T) -> Vec<T> {
        self.lending
            .as_ref()
            .map_or(Vec::new(), |it| it.lock().others.iter().flatten().map(get).collect())
    }
}
