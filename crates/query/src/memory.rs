//! The memory of queries: a limit for each, and on a server one budget for all.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::memory_pool::{
    FairSpillPool, GreedyMemoryPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};

/// Room for what a sort sets aside to merge in, 10 MiB, or for the batches of two spill files.
const MERGE_BYTES: usize = 16 << 20;

/// Whether it can do nothing with less, and needs only a batch or two, while others may have taken all
/// there is. Such are the merges of a sort, and an operator that has spilled all it had.
fn is_never_refused(reservation: &MemoryReservation, more: usize) -> bool {
    let consumer = reservation.consumer();
    more == 0
        || consumer.name().starts_with("SortPreservingMergeExec")
        || (consumer.name().starts_with("ExternalSorterMerge")
            && reservation.size() + more <= MERGE_BYTES)
        || (consumer.can_spill() && reservation.size() == 0)
}

/// Each operator that can spill gets an equal part, so that no query starves the others.
#[derive(Clone, Debug)]
pub struct Budget(Arc<FairSpillPool>);

impl Budget {
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(FairSpillPool::new(bytes)))
    }

    pub fn used(&self) -> usize {
        self.0.reserved()
    }
}

/// The pool of one query.
#[derive(Debug)]
pub(crate) struct Limited {
    all: Option<Arc<FairSpillPool>>,
    own: GreedyMemoryPool,
}

impl Limited {
    pub fn new(bytes: usize, budget: Option<&Budget>) -> Self {
        Self { all: budget.map(|it| it.0.clone()), own: GreedyMemoryPool::new(bytes) }
    }
}

impl fmt::Display for Limited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.own.fmt(f)
    }
}

impl MemoryPool for Limited {
    fn name(&self) -> &str {
        self.own.name()
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.all.iter().for_each(|all| all.register(consumer));
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.all.iter().for_each(|all| all.unregister(consumer));
    }

    fn grow(&self, reservation: &MemoryReservation, more: usize) {
        self.own.grow(reservation, more);
        self.all.iter().for_each(|all| all.grow(reservation, more));
    }

    fn shrink(&self, reservation: &MemoryReservation, less: usize) {
        self.own.shrink(reservation, less);
        self.all.iter().for_each(|all| all.shrink(reservation, less));
    }

    fn try_grow(&self, reservation: &MemoryReservation, more: usize) -> Result<()> {
        if is_never_refused(reservation, more) {
            self.grow(reservation, more);
            return Ok(());
        }
        self.own.try_grow(reservation, more)?;
        let shared = self.all.iter().try_for_each(|all| all.try_grow(reservation, more));
        shared.inspect_err(|_| self.own.shrink(reservation, more))
    }

    fn reserved(&self) -> usize {
        self.own.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.own.memory_limit()
    }
}
