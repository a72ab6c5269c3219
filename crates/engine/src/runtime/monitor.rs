//! What a run's threads share, and the handle by which others watch and stop it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use freshet_core::sink::{Backlog, Sink};
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_state::{Totals, Work};
use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Job;
use super::journals::SharedJournal;
use super::metrics::{CheckpointTaken, Metrics, OperatorMetrics, Usage, VertexMetrics};
use super::pool::Share;
use super::samples::Samples;
use crate::Vertex;
use crate::plan::{Node, OperatorPlan, Part};
use crate::sources::SharedSource;

const KEPT_CHECKPOINTS: usize = 20;

pub(super) struct Shared {
    pub sources: Vec<SharedSource>,
    /// The sinks that send in the background, by name.
    senders: Vec<(String, Arc<dyn Sink>)>,
    /// Set before any worker starts.
    pub journals: OnceLock<Vec<SharedJournal>>,
    /// A checkpoint is due, so no journal is read past a place at which it can be taken.
    pub wants_place: AtomicBool,
    /// The next checkpoint doesn't wait for its interval.
    pub is_urgent: AtomicBool,
    threads: Arc<[OnceLock<Thread>]>,
    totals: Vec<Mutex<Totals>>,
    earlier_runs: Totals,
    pub committed: Mutex<Totals>,
    operator_names: Vec<(String, bool)>,
    /// For each worker, of each node.
    pub operators: Vec<Mutex<Vec<Usage>>>,
    vertices: Vec<Vertex>,
    /// For each node that is a sink, that one.
    sinks: Vec<Option<Arc<dyn Sink>>>,
    pub samples: Arc<Samples>,
    pub checkpointing_since: Mutex<Option<Micros>>,
    pub share: Option<Arc<Share>>,
    wakes: Vec<Mutex<Option<Micros>>>,
    /// The first failure. Those after it are mostly its echoes.
    failure: OnceLock<Error>,
    pub is_stopping: AtomicBool,
    /// Something was read or emitted since the ticker last looked.
    pub has_changed: AtomicBool,
    pub is_checkpointing: AtomicBool,
}

impl Shared {
    pub fn new(sources: Vec<SharedSource>, job: &Job) -> Self {
        let workers = job.parallelism;
        let sink_of = |it: &Node| match it.operator {
            OperatorPlan::Sink(write) => job.outputs.get(write).map(|it| it.sink.clone()),
            _ => None,
        };
        let threads: Arc<[_]> = (0..workers).map(|_| OnceLock::new()).collect();
        Self {
            share: job.pool.as_ref().map(|it| it.join(waker(threads.clone()))),
            earlier_runs: job.manifest.totals,
            committed: job.manifest.totals.into(),
            operator_names: job.plan.operator_names(),
            operators: (0..workers).map(|_| Mutex::default()).collect(),
            checkpointing_since: Mutex::default(),
            vertices: job.plan.vertices(),
            sinks: job.plan.nodes.iter().map(sink_of).collect(),
            samples: Samples::new(job.plan.nodes.len() + sources.len()).into(),
            sources,
            senders: job.sinks.clone().into_iter().filter(|it| it.1.backlog().is_some()).collect(),
            journals: OnceLock::new(),
            wants_place: false.into(),
            is_urgent: false.into(),
            threads,
            totals: (0..workers).map(|_| Mutex::default()).collect(),
            wakes: (0..workers).map(|_| Mutex::default()).collect(),
            failure: OnceLock::new(),
            is_stopping: false.into(),
            has_changed: false.into(),
            is_checkpointing: false.into(),
        }
    }

    pub fn workers(&self) -> usize {
        self.threads.len()
    }

    /// Makes the calling thread the worker of this index.
    pub fn enlist(&self, index: usize) {
        self.threads[index].get_or_init(std::thread::current);
    }

    pub fn wake_ticker(&self) {
        self.threads[0].get().inspect(|thread| thread.unpark());
    }

    /// Does the same, and keeps nothing else alive.
    pub fn waker(&self) -> Box<dyn Fn() + Send + Sync> {
        waker(self.threads.clone())
    }

    pub fn journals(&self) -> &[SharedJournal] {
        self.journals.get().map_or(&[], Vec::as_slice)
    }

    /// Of all sinks together, if any has one. A sink that has given up fails the run.
    pub fn backlog(&self) -> Option<Backlog> {
        let of = |(name, sink): &(String, Arc<dyn Sink>)| {
            sink.backlog()?.map_err(|it| self.fail(it.context(name))).ok()
        };
        self.senders.iter().filter_map(of).reduce(Backlog::and)
    }

    pub fn note_change(&self) {
        self.has_changed.store(true, SeqCst);
    }

    /// Asks for a checkpoint now.
    pub fn hasten(&self) {
        self.is_urgent.store(true, SeqCst);
        self.note_change();
        self.wake_ticker();
    }

    pub fn checkpoint_done(&self) {
        self.is_checkpointing.store(false, SeqCst);
        self.wake_ticker();
    }

    /// What a worker has done by the end of a tick, and when it wants the next.
    pub fn report(&self, worker: usize, totals: Totals, wake: Option<Micros>) {
        if std::mem::replace(&mut *self.totals[worker].lock(), totals) != totals {
            self.note_change();
        }
        *self.wakes[worker].lock() = wake;
    }

    pub fn next_wake(&self) -> Option<Micros> {
        self.wakes.iter().filter_map(|it| *it.lock()).min()
    }

    pub fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
        self.threads.iter().filter_map(OnceLock::get).for_each(Thread::unpark);
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    pub fn outcome(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn progress(&self) -> Progress {
        let bytes = self.sources.iter().map(SharedSource::bytes);
        let (bytes_read, bytes_known) = bytes.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        let totals = self.totals.iter().fold(Totals::default(), |sum, it| sum + *it.lock());
        Progress { totals, bytes_read, bytes_known }
    }

    fn vertex(&self, vertex: &Vertex, now: Micros) -> VertexMetrics {
        let (work, memory, stalls, watermark, backlog, source, sample) = Default::default();
        let mut own = VertexMetrics {
            vertex: vertex.clone(),
            work,
            memory,
            stalls,
            watermark,
            backlog,
            source,
            sample,
        };
        match &vertex.part {
            Part::Node(id, parts) => {
                let work = own.work.insert(Work::default());
                for nodes in self.operators.iter().map(Mutex::lock) {
                    for (part, usage) in parts.iter().filter_map(|it| Some((it, nodes.get(*it)?))) {
                        work.add(usage.work, part == id);
                        (own.memory, own.stalls) =
                            (own.memory + usage.memory, own.stalls + usage.stalls);
                        own.watermark = own.watermark.max(usage.horizon);
                    }
                }
                own.backlog = self.sinks[*id].as_ref().and_then(|it| it.backlog()?.ok());
                own.sample = self.samples.get(*id, now);
            }
            Part::Source(nth) => {
                own.source =
                    self.sources[*nth].metrics().map(|it| (it, self.sources[*nth].partitions()));
                own.work = own.source.as_ref().map(|it| Work { rows: it.0.records, micros: 0 });
                own.watermark = own.source.as_ref().and_then(|it| it.0.watermark);
                own.sample = self.samples.get(self.sinks.len() + nth, now);
            }
            Part::Mirror => {}
        }
        own
    }

    fn metrics(&self) -> Metrics {
        let mut operators = IndexMap::<&str, OperatorMetrics>::new();
        for nodes in &self.operators {
            for ((name, has_its_rows), Usage { work, memory, .. }) in
                self.operator_names.iter().zip(&*nodes.lock())
            {
                let new = || OperatorMetrics { name: name.clone(), ..Default::default() };
                let all = operators.entry(name).or_insert_with(new);
                all.work.add(*work, *has_its_rows);
                all.memory += memory;
            }
        }
        Metrics {
            totals: self.earlier_runs + self.progress().totals,
            committed: *self.committed.lock(),
            workers: self.workers(),
            sources: self.sources.iter().filter_map(SharedSource::metrics).collect(),
            operators: operators.into_values().collect(),
            backlogs: (self.senders.iter())
                .filter_map(|(name, sink)| Some((name.clone(), sink.backlog()?.ok()?)))
                .collect(),
            checkpointing_since: *self.checkpointing_since.lock(),
        }
    }
}

fn waker(threads: Arc<[OnceLock<Thread>]>) -> Box<dyn Fn() + Send + Sync> {
    Box::new(move || _ = threads[0].get().inspect(|thread| thread.unpark()))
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
        self.0.lock().run.as_ref().inspect(|run| run.fail(error));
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
        done.unwrap_or_else(|| Err(Error::failed("it was stopped without a last checkpoint")))
    }

    /// `None` unless a run has restored its state, and is going.
    pub fn metrics(&self) -> Option<Metrics> {
        let run = self.0.lock().run.clone();
        run.map(|it| it.metrics())
    }

    /// Of the run that is going, if one is.
    pub fn graph(&self, now: Micros) -> Vec<VertexMetrics> {
        let run = self.0.lock().run.clone();
        run.iter().flat_map(|run| run.vertices.iter().map(|it| run.vertex(it, now))).collect()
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
