//! Passages on their way to the pipeline, and acknowledgements on their way back.

use std::collections::VecDeque;

use freshet_core::journal::{Change, Currency, Passage};
use freshet_core::{Error, Result};
use parking_lot::{Condvar, Mutex};

use super::lsn::Lsn;
use super::state::State;
use crate::client::{GLANCE, Stop};

/// The journal waits while this much is ready.
const MAX_BYTES: usize = 16 << 20;
/// What a passage counts for besides its rows.
const PASSAGE_BYTES: usize = 128 << 10;

pub(super) struct Outbox {
    queue: Mutex<Queue>,
    has_room: Condvar,
    wake: Box<dyn Fn() + Send + Sync>,
    /// The last checkpoint's count of losses, and its floor.
    kept: Mutex<(u32, Lsn)>,
    pub stop: Stop,
    /// The pipeline wants each transaction at once.
    pub is_eager: bool,
    pub currency: Mutex<Currency>,
}

#[derive(Default)]
struct Queue {
    passages: VecDeque<(Passage, usize)>,
    bytes: usize,
    /// It comes after the passages.
    failure: Option<Error>,
}

impl Outbox {
    pub fn new(wake: Box<dyn Fn() + Send + Sync>, is_eager: bool) -> Self {
        let (queue, has_room, kept, stop) = Default::default();
        Self { queue, has_room, wake, kept, stop, is_eager, currency: Currency::Behind.into() }
    }

    pub fn note(&self, currency: Currency) {
        if std::mem::replace(&mut *self.currency.lock(), currency) != currency && self.is_eager {
            (self.wake)();
        }
    }

    /// Waits a moment at most.
    pub fn has_room(&self) -> bool {
        let mut queue = self.queue.lock();
        if queue.bytes >= MAX_BYTES {
            self.has_room.wait_for(&mut queue, GLANCE);
        }
        queue.bytes < MAX_BYTES
    }

    pub fn push(&self, passage: Passage) {
        let rows = passage.events.iter().map(|it| match &it.change {
            Change::Edits(edits) => edits.rows.get_array_memory_size(),
            _ => 0,
        });
        let bytes = PASSAGE_BYTES + rows.sum::<usize>();
        let mut queue = self.queue.lock();
        queue.bytes += bytes;
        queue.passages.push_back((passage, bytes));
        drop(queue);
        (self.wake)();
    }

    pub fn fail(&self, error: Error) {
        self.queue.lock().failure = Some(error);
        (self.wake)();
    }

    pub fn is_ready(&self) -> bool {
        let queue = self.queue.lock();
        !queue.passages.is_empty() || queue.failure.is_some()
    }

    pub fn take(&self) -> Result<Option<Passage>> {
        let mut queue = self.queue.lock();
        let Some((passage, bytes)) = queue.passages.pop_front() else {
            return queue.failure.clone().map_or(Ok(None), Err);
        };
        queue.bytes -= bytes;
        self.has_room.notify_one();
        Ok(Some(passage))
    }

    pub fn acknowledge(&self, state: &State) {
        *self.kept.lock() = (state.losses, state.floor());
    }

    /// What the slot that `state` follows may forget.
    pub fn kept(&self, state: &State) -> Lsn {
        let (losses, floor) = *self.kept.lock();
        if losses == state.losses { floor } else { Lsn::default() }
    }
}
