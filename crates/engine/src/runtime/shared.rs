//! What a run's threads share.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use freshet_core::sink::{Backlog, Sink};
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_state::{Totals, Work};
use indexmap::IndexMap;
use parking_lot::Mutex;

use super::crew::{Account, Crew};
use super::journals::SharedJournal;
use super::metrics::{Metrics, OperatorMetrics, Usage, VertexMetrics};
use super::pool::Share;
use super::samples::Samples;
use super::{Job, Progress};
use crate::Vertex;
use crate::plan::{Node, OperatorPlan, Part};
use crate::sources::{Loans, SharedSource};

pub(super) struct Shared {
    /// Which of the run's processes this is.
    pub process: usize,
    /// Those to the others, which a failure shuts.
    sockets: Vec<socket2::Socket>,
    /// The round whose loans this process has last taken.
    borrowed_in: Mutex<Option<u64>>,
    /// The number of the last checkpoint.
    pub sequence: std::sync::atomic::AtomicU64,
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
    pub fn new(sources: Vec<SharedSource>, job: &Job) -> Result<Self> {
        let workers = job.parallelism * job.processes();
        let sink_of = |it: &Node| match it.operator {
            OperatorPlan::Sink(write) => job.outputs.get(write).map(|it| it.sink.clone()),
            _ => None,
        };
        let threads: Arc<[_]> = (0..job.parallelism).map(|_| OnceLock::new()).collect();
        Ok(Self {
            process: job.process(),
            sockets: job.crew.as_ref().map_or(Ok(Vec::new()), Crew::sockets)?,
            borrowed_in: Mutex::default(),
            sequence: job.manifest.sequence.into(),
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
        })
    }

    /// Of all processes together.
    pub fn workers(&self) -> usize {
        self.totals.len()
    }

    /// The workers of each process.
    pub fn threads(&self) -> usize {
        self.threads.len()
    }

    /// Only between ticks, while no checkpoint is under way.
    pub fn next_sequence(&self) -> u64 {
        self.sequence.load(SeqCst) + 1
    }

    /// Shares out the partitions that have come or changed since the last tick. Gives each worker's loans.
    pub fn lend(&self, round: u64) -> Vec<(usize, Loans)> {
        let mut all =
            vec![Loans { round, partitions: Vec::new() }; self.workers() / self.threads()];
        for (source, it) in self.sources.iter().enumerate() {
            it.lend()
                .into_iter()
                .for_each(|(process, loan)| all[process].partitions.push((source, loan)));
        }
        let each = (0..self.workers()).map(|it| (it, &all[it / self.threads()]));
        each.filter(|it| !it.1.partitions.is_empty()).map(|it| (it.0, it.1.clone())).collect()
    }

    /// Whichever worker gets them first takes them for all.
    pub fn borrow_partitions(&self, loans: Loans) -> Result<()> {
        let mut last = self.borrowed_in.lock();
        if last.replace(loans.round) == Some(loans.round) {
            return Ok(());
        }
        loans
            .partitions
            .into_iter()
            .try_for_each(|(source, it)| self.sources[source].borrow_partition(it))
    }

    /// Makes the calling thread this process's worker of this index.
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

    /// In the first process: takes note of what a worker has done by the end of a tick.
    pub fn absorb(&self, account: Account) {
        let Account { worker, totals, wake, usage, has_changed, wants_checkpoint, sources } =
            account;
        if std::mem::replace(&mut *self.totals[worker].lock(), totals) != totals || has_changed {
            self.note_change();
        }
        (*self.wakes[worker].lock(), *self.operators[worker].lock()) = (wake, usage);
        self.sources
            .iter()
            .zip(sources)
            .for_each(|(source, it)| source.absorb(worker / self.threads(), it));
        if wants_checkpoint {
            self.hasten();
        }
    }

    pub fn next_wake(&self) -> Option<Micros> {
        self.wakes.iter().filter_map(|it| *it.lock()).min()
    }

    pub fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
        self.sockets.iter().for_each(|it| _ = it.shutdown(std::net::Shutdown::Both));
        self.threads.iter().filter_map(OnceLock::get).for_each(Thread::unpark);
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    pub fn outcome(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub fn progress(&self) -> Progress {
        let bytes = self.sources.iter().map(SharedSource::bytes);
        let (bytes_read, bytes_known) = bytes.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        let totals = self.totals.iter().fold(Totals::default(), |sum, it| sum + *it.lock());
        Progress { totals, bytes_read, bytes_known }
    }

    pub fn graph(&self, now: Micros) -> Vec<VertexMetrics> {
        self.vertices.iter().map(|it| self.vertex(it, now)).collect()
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

    pub fn metrics(&self) -> Metrics {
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
