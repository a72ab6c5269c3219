//! The processes of all functions. One serves a single function, and a single caller at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use freshet_core::{Error, Result};
use parking_lot::{Condvar, Mutex};

use crate::process::{Outcome, Process};

/// A process ends by itself after five idle minutes, so none is asked that may be about to.
const MAX_IDLE: Duration = Duration::from_secs(240);

pub struct Pool {
    state: Mutex<State>,
    freed: Condvar,
    size: usize,
}

#[derive(Default)]
struct State {
    /// The last to be used comes last.
    idle: Vec<(Arc<str>, Process, Instant)>,
    busy: usize,
}

pub struct Lease<'a> {
    pool: &'a Pool,
    digest: Arc<str>,
    process: Option<Process>,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        Self { state: Mutex::default(), freed: Condvar::new(), size }
    }

    pub fn lease(
        &self,
        digest: &Arc<str>,
        patience: Duration,
        start: impl FnOnce() -> Result<Process>,
    ) -> Result<Lease<'_>> {
        let mut state = self.state.lock();
        if self
            .freed
            .wait_while_for(&mut state, |it| it.busy >= self.size, patience * 2)
            .timed_out()
        {
            return Err(Error::unavailable(format!(
                "all {} processes for functions are busy",
                self.size
            ))
            .with_help("raise `functions.max-processes`"));
        }
        state.busy += 1;
        let own = state.idle.iter().rposition(|it| it.0 == *digest).map(|at| state.idle.remove(at));
        let excess = (state.busy + state.idle.len()).saturating_sub(self.size);
        let old = state.idle.partition_point(|it| it.2.elapsed() > MAX_IDLE);
        let ended = Vec::from_iter(state.idle.drain(..old.max(excess)));
        drop(state);
        drop(ended);
        let mut lease = Lease { pool: self, digest: digest.clone(), process: None };
        let own = own
            .and_then(|(_, it, since)| (since.elapsed() < MAX_IDLE && it.is_sound()).then_some(it));
        lease.process = Some(own.map_or_else(start, Ok)?);
        Ok(lease)
    }
}

impl Lease<'_> {
    pub fn ask(&mut self, request: &[u8]) -> Outcome {
        self.process.as_mut().map_or(Outcome::Hung, |it| it.ask(request))
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let sound = self.process.take().filter(Process::is_sound);
        let mut state = self.pool.state.lock();
        state.busy -= 1;
        state.idle.extend(sound.map(|it| (self.digest.clone(), it, Instant::now())));
        self.pool.freed.notify_one();
    }
}
