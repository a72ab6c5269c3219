//! The handle by which others watch and stop a run, in this process or in another.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_state::Totals;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::metrics::{CheckpointTaken, Metrics, VertexMetrics};
use super::shared::Shared;

const KEPT_CHECKPOINTS: usize = 20;

/// What one process's monitor shows, for another's to show too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reflection {
    metrics: Option<Metrics>,
    graph: Option<Vec<VertexMetrics>>,
    checkpoints: Vec<CheckpointTaken>,
}

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub totals: Totals,
    pub bytes_read: u64,
    pub bytes_known: u64,
}

/// Watches and stops the runs that it is given to, from any thread.
#[derive(Clone, Default)]
pub struct Monitor(Arc<Mutex<Watched>>);

#[derive(Default)]
struct Watched {
    run: Option<Arc<Shared>>,
    /// Or else one in another process, and what that is to be failed with.
    elsewhere: Option<(Reflection, Option<Error>)>,
    last: Progress,
    is_stopping: bool,
    abandoned: CancellationToken,
    /// The last few, and how many there have been and how long they took.
    checkpoints: VecDeque<CheckpointTaken>,
    checkpoint_sums: (u64, Micros),
}

pub(super) struct Attached<'a>(&'a Monitor);

impl Monitor {
    /// Asks for a last checkpoint and an end, leaving windows open.
    pub fn stop(&self) {
        let mut watched = self.0.lock();
        watched.is_stopping = true;
        if let Some(run) = &watched.run {
            run.is_stopping.store(true, SeqCst);
            run.wake_ticker();
        }
    }

    /// Ends the current run with `error`, and without a last checkpoint.
    pub fn fail(&self, error: Error) {
        match &mut *self.0.lock() {
            Watched { run: Some(run), .. } => run.fail(error),
            Watched { elsewhere: Some((_, failure)), .. } => _ = failure.get_or_insert(error),
            _ => {}
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.0.lock().is_stopping
    }

    /// Of the current run, or else of the last.
    pub fn progress(&self) -> Progress {
        let watched = self.0.lock();
        watched.run.as_ref().map_or(watched.last, |run| run.progress())
    }

    /// Lets later runs go on, after a stop.
    pub fn renew(&self) {
        let mut watched = self.0.lock();
        (watched.is_stopping, watched.abandoned) = (false, CancellationToken::new());
    }

    /// Gives up on a run that doesn't stop: it ends without waiting for its sinks, as in a crash.
    pub fn abandon(&self) {
        self.0.lock().abandoned.cancel();
    }

    /// Does `work`, unless the run is abandoned first.
    pub async fn watching<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let abandoned = self.0.lock().abandoned.clone();
        let done = abandoned.run_until_cancelled(work).await;
        done.unwrap_or_else(|| Err(abandonment()))
    }

    /// `None` unless a run has restored its state, and is going.
    pub fn metrics(&self) -> Option<Metrics> {
        let run = self.0.lock().run.clone();
        run.map(|it| it.metrics()).or_else(|| self.0.lock().elsewhere.as_ref()?.0.metrics.clone())
    }

    /// Of the run that is going, if one is.
    pub fn graph(&self, now: Micros) -> Vec<VertexMetrics> {
        let run = self.0.lock().run.clone();
        let reflected = || self.0.lock().elsewhere.as_ref()?.0.graph.clone();
        run.map(|it| it.graph(now)).or_else(reflected).unwrap_or_default()
    }

    /// With the graph as it is at a time, if one is given.
    pub fn reflection(&self, graph_at: Option<Micros>) -> Reflection {
        Reflection {
            metrics: self.metrics(),
            graph: graph_at.map(|it| self.graph(it)),
            checkpoints: self.checkpoints(),
        }
    }

    /// Shows a run of another process until [`Self::forget_reflection`]. It fails if that run is to be given up.
    pub fn reflect(&self, Reflection { metrics, graph, checkpoints }: Reflection) -> Result<()> {
        let last = self.0.lock().checkpoints.back().map(|it| it.started_at);
        checkpoints
            .into_iter()
            .filter(|it| Some(it.started_at) > last)
            .for_each(|it| self.note(it));
        let Watched { elsewhere, abandoned, .. } = &mut *self.0.lock();
        let (shown, failure) = elsewhere.get_or_insert_default();
        (shown.metrics, shown.graph) = (metrics, graph.or(shown.graph.take()));
        failure.clone().or(abandoned.is_cancelled().then(abandonment)).map_or(Ok(()), Err)
    }

    pub fn forget_reflection(&self) {
        self.0.lock().elsewhere = None;
    }

    /// The last few, oldest first.
    pub fn checkpoints(&self) -> Vec<CheckpointTaken> {
        self.0.lock().checkpoints.iter().copied().collect()
    }

    /// How many checkpoints it has seen, and their time together.
    pub fn checkpoint_sums(&self) -> (u64, Micros) {
        self.0.lock().checkpoint_sums
    }

    pub(super) fn note(&self, taken: CheckpointTaken) {
        let Watched { checkpoints, checkpoint_sums: (count, micros), .. } = &mut *self.0.lock();
        (*count, *micros) = (*count + 1, *micros + taken.micros);
        checkpoints.push_back(taken);
        checkpoints.drain(..checkpoints.len().saturating_sub(KEPT_CHECKPOINTS));
    }

    pub(super) fn attach(&self, run: Arc<Shared>) -> Attached<'_> {
        let mut watched = self.0.lock();
        run.is_stopping.store(watched.is_stopping, SeqCst);
        watched.run = Some(run);
        Attached(self)
    }
}

impl Drop for Attached<'_> {
    fn drop(&mut self) {
        let mut watched = self.0.0.lock();
        watched.last = watched.run.take().map_or(watched.last, |run| run.progress());
    }
}

fn abandonment() -> Error {
    Error::failed("it was stopped without a last checkpoint")
}
