//! The memory of a server's queries: one budget for all, and perhaps a lower limit for one.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::memory_pool::{
    FairSpillPool, GreedyMemoryPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};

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

    pub(crate) fn limited_to(&self, bytes: usize) -> Arc<dyn MemoryPool> {
        Arc::new(Limited { all: self.0.clone(), own: GreedyMemoryPool::new(bytes) })
    }
}

#[derive(Debug)]
struct Limited {
    all: Arc<FairSpillPool>,
    own: GreedyMemoryPool,
}

impl fmt::Display for Limited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.all.fmt(f)
    }
}

impl MemoryPool for Limited {
    fn name(&self) -> &str {
        self.all.name()
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.all.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.all.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, more: usize) {
        self.own.grow(reservation, more);
        self.all.grow(reservation, more);
    }

    fn shrink(&self, reservation: &MemoryReservation, less: usize) {
        self.own.shrink(reservation, less);
        self.all.shrink(reservation, less);
    }

    fn try_grow(&self, reservation: &MemoryReservation, more: usize) -> Result<()> {
        self.own.try_grow(reservation, more)?;
        self.all.try_grow(reservation, more).inspect_err(|_| self.own.shrink(reservation, more))
    }

    fn reserved(&self) -> usize {
        self.own.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.own.memory_limit()
    }
}
