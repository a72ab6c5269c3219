//! Memory that the states of several pipelines share. When they take too much, the largest spills,
//! and is woken for that if it is idle.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub struct MemoryPool {
    limit: usize,
    used: AtomicUsize,
    shares: Mutex<Vec<Weak<Share>>>,
}

/// One run's part.
pub(super) struct Share {
    pool: Arc<MemoryPool>,
    used: AtomicUsize,
    /// It should take a tick, to spill.
    pub is_asked: AtomicBool,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl MemoryPool {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: 0.into(), shares: Mutex::default() })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(super) fn join(self: &Arc<Self>, wake: Box<dyn Fn() + Send + Sync>) -> Arc<Share> {
        let share =
            Arc::new(Share { pool: self.clone(), used: 0.into(), is_asked: false.into(), wake });
        let mut shares = self.shares.lock();
        shares.retain(|it| it.strong_count() > 0);
        shares.push(Arc::downgrade(&share));
        share
    }
}

impl Share {
    /// One worker's state has changed in size.
    pub fn resize(&self, old: usize, new: usize) {
        for used in [&self.used, &self.pool.used] {
            used.fetch_add(new.wrapping_sub(old), Relaxed);
        }
    }

    /// If another should spill instead, that one is asked to.
    pub fn must_spill(&self) -> bool {
        if self.pool.used() <= self.pool.limit {
            return false;
        }
        let shares = self.pool.shares.lock();
        let largest =
            shares.iter().filter_map(Weak::upgrade).max_by_key(|it| it.used.load(Relaxed));
        let Some(other) = largest.filter(|it| !std::ptr::eq(&**it, self)) else { return true };
        if !other.is_asked.swap(true, Relaxed) {
            (other.wake)();
        }
        // The other may be stuck, so this one can't grow without end meanwhile.
        self.used.load(Relaxed) > self.pool.limit / shares.len()
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.pool.used.fetch_sub(*self.used.get_mut(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_the_largest_is_asked_to_spill() {
        let pool = MemoryPool::new(100);
        let [idle, busy] = [(); 2].map(|()| pool.join(Box::new(|| ())));
        idle.resize(0, 90);
        busy.resize(0, 10);
        assert!(!busy.must_spill() && !idle.is_asked.load(Relaxed));
        busy.resize(10, 20);
        assert!(!busy.must_spill() && idle.is_asked.load(Relaxed) && idle.must_spill());
        busy.resize(20, 60);
        assert!(busy.must_spill());
        drop(idle);
        assert_eq!(pool.used(), 60);
    }
}
