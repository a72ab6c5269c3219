//! One worker's operators, and what it does with them in a tick. A batch goes depth first through
//! all that it feeds, while it is still in the cache, until it meets a sink or an exchange.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_eval::{Feed, RejectPolicy, Rejects, Rows};
use freshet_state::{KeyGroups, Totals};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::dataflow::Shipped;
use super::monitor::Shared;
use super::ticks::Tick;
use crate::Plan;
use crate::checkpoint::{Handover, Restored};
use crate::operators::window::{Gate, Merge, PreAggregate};
use crate::operators::{Context, Exchange, Operator, SinkOperator, StepOperator};
use crate::plan::{NodeId, OperatorPlan, Reader};
use crate::sources::{Mark, Reading};

/// How long a worker reads in one tick. It bounds the latency under load, and what an exchange holds.
const READ_BUDGET: Duration = Duration::from_millis(40);

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Parcel {
    Tick(Tick),
    Rows(NodeId, Shipped),
    /// Its sender's view of each source's mark, and of each window's latest pane.
    Marks(Vec<Mark>, Vec<Micros>),
}

pub(super) struct Setup {
    pub index: usize,
    /// One for each write.
    pub writers: Vec<SinkOperator>,
    pub rejects: Option<SinkOperator>,
    pub policy: RejectPolicy,
    pub restored: Arc<HashMap<String, Restored>>,
    /// For each stateful operator.
    pub state_memory: usize,
    pub handovers: mpsc::UnboundedSender<Handover>,
}

struct Node {
    operator: Box<dyn Operator>,
    next: Option<NodeId>,
    level: usize,
}

pub(super) struct Worker {
    index: usize,
    shared: Arc<Shared>,
    sources: Vec<(Arc<Feed>, Arc<[Reader]>)>,
    nodes: Vec<Node>,
    rejects: Option<SinkOperator>,
    context: Context,
    tick: Tick,
    /// For each level: what is to leave it, and the marks that have come in.
    outboxes: Vec<Vec<(usize, Parcel)>>,
    agreed: Vec<Option<Vec<Mark>>>,
    handovers: mpsc::UnboundedSender<Handover>,
}

impl Worker {
    pub fn new(plan: &Plan, setup: Setup, shared: Arc<Shared>) -> Result<Self> {
        let mut context = Context {
            workers: shared.workers(),
            rejects: Rejects::new(setup.policy),
            written: 0,
            marks: Vec::new(),
            closed: vec![Micros::MIN; plan.windows.len()],
            latest: vec![Micros::MIN; plan.windows.len()],
            outgoing: Vec::new(),
        };
        let mut writers: Vec<_> = setup.writers.into_iter().map(Some).collect();
        let mut nodes = Vec::new();
        for node in &plan.nodes {
            let operator: Box<dyn Operator> = match &node.operator {
                OperatorPlan::Step(step) => Box::new(StepOperator::new(step.clone())),
                OperatorPlan::Gate { window } => Box::new(Gate::new(*window)),
                OperatorPlan::PreAggregate { window } => {
                    Box::new(PreAggregate::new(*window, plan.windows[*window].clone())?)
                }
                OperatorPlan::Exchange { keys } => Box::new(Exchange { keys: keys.clone() }),
                OperatorPlan::Merge { window } => {
                    let (id, window) = (*window, plan.windows[*window].clone());
                    let owned = KeyGroups::of_worker(setup.index, context.workers);
                    let restored = setup.restored.get(&window.name);
                    Box::new(Merge::new(
                        id,
                        window,
                        owned,
                        setup.state_memory,
                        restored,
                        &mut context,
                    )?)
                }
                OperatorPlan::Sink(write) => Box::new(
                    writers[*write]
                        .take()
                        .ok_or_else(|| Error::internal("a sink has no writer"))?,
                ),
            };
            nodes.push(Node { operator, next: node.next, level: node.level });
        }
        // Sources are saved at a level after the first, where every worker is known to have read.
        let levels = plan.depth.max(1) + 1;
        Ok(Self {
            index: setup.index,
            shared,
            sources: plan
                .sources
                .iter()
                .map(|it| (it.feed.clone(), it.readers.as_slice().into()))
                .collect(),
            nodes,
            rejects: setup.rejects,
            context,
            tick: Tick::default(),
            outboxes: vec![Vec::new(); levels],
            agreed: vec![None; levels],
            handovers: setup.handovers,
        })
    }

    pub fn levels(&self) -> usize {
        self.outboxes.len()
    }

    pub fn receive(&mut self, level: usize, parcel: Parcel) {
        match parcel {
            Parcel::Tick(tick) => self.tick = tick,
            Parcel::Rows(node, Shipped(batch)) => {
                self.attempt(|worker| worker.push(node, batch.into()))
            }
            Parcel::Marks(marks, latest) => {
                let agreed = self.agreed[level].get_or_insert_with(|| marks.clone());
                agreed.iter_mut().zip(marks).for_each(|(all, one)| *all = all.meet(one));
                self.context
                    .latest
                    .iter_mut()
                    .zip(latest)
                    .for_each(|(all, one)| *all = one.max(*all));
            }
        }
    }

    /// Ends the current tick at one level, and gives what that level sends to the next.
    pub fn end_tick(&mut self, level: usize) -> Vec<(usize, Parcel)> {
        self.attempt(|worker| worker.try_end_tick(level));
        std::mem::take(&mut self.outboxes[level])
    }

    /// After a failure, on any worker, nothing more is done. In particular nothing is handed over.
    fn attempt(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) {
        if !self.shared.has_failed()
            && let Err(error) = work(self)
        {
            self.shared.fail(error);
        }
    }

    fn try_end_tick(&mut self, level: usize) -> Result<()> {
        let before = self.totals();
        if level == 0 && self.tick.reads {
            self.read()?;
        }
        let own = || self.shared.sources.iter().map(|it| it.mark()).collect();
        self.context.marks = self.agreed[level].take().unwrap_or_else(own);
        for id in (0..self.nodes.len()).rev() {
            if self.nodes[id].level == level {
                self.nodes[id].operator.end_tick(&mut self.context)?;
                self.drain(id)?;
            }
        }
        self.keep_rejects()?;
        if self.totals() != before {
            self.shared.note_change();
        }
        if level + 1 == self.levels() {
            return self.finish_tick();
        }
        let marks = Parcel::Marks(self.context.marks.clone(), self.context.latest.clone());
        self.outboxes[level].extend((0..self.context.workers).map(|to| (to, marks.clone())));
        Ok(())
    }

    /// Gives each source a turn, and then reads whichever is furthest behind in event time.
    fn read(&mut self) -> Result<()> {
        let (shared, deadline) = (self.shared.clone(), Instant::now() + READ_BUDGET);
        let mut ready: Vec<usize> = (0..shared.sources.len()).collect();
        let mut owed = ready.clone();
        while !shared.has_failed() {
            let behind = || match ready.as_slice() {
                _ if Instant::now() >= deadline => None,
                [only] => Some(*only),
                many => many.iter().copied().min_by_key(|it| shared.sources[*it].mark().time()),
            };
            let Some(source) = owed.pop().or_else(behind) else { break };
            match shared.sources[source].read(&mut self.context.rejects, || shared.has_failed())? {
                Reading::Rows(rows, late) => self.distribute(source, &rows, &late)?,
                Reading::Progress => {}
                Reading::Busy { for_long: false } => std::thread::yield_now(),
                Reading::Busy { for_long: true } => std::thread::sleep(Duration::from_micros(100)),
                Reading::Drained => ready.retain(|it| *it != source),
            }
        }
        Ok(())
    }

    fn distribute(&mut self, source: usize, rows: &Rows, late: &[usize]) -> Result<()> {
        // Even a block without rows has moved a position.
        self.shared.note_change();
        for reader in self.sources[source].1.clone().iter() {
            let own = rows.with_columns(rows.batch.project(&reader.columns)?);
            self.push(reader.next, if reader.is_timed { own.with_late(late) } else { own })?;
        }
        self.keep_rejects()
    }

    fn push(&mut self, id: NodeId, rows: Rows) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let Node { operator, next, level } = &mut self.nodes[id];
        operator.push(rows, &mut self.context)?;
        if let Some(next) = next {
            let parcels = self
                .context
                .outgoing
                .drain(..)
                .map(|(to, it)| (to, Parcel::Rows(*next, Shipped(it))));
            self.outboxes[*level].extend(parcels);
        }
        self.drain(id)
    }

    fn drain(&mut self, id: NodeId) -> Result<()> {
        while let Some(next) = self.nodes[id].next
            && let Some(rows) = self.nodes[id].operator.pull(&mut self.context)?
        {
            self.push(next, rows)?;
        }
        Ok(())
    }

    fn keep_rejects(&mut self) -> Result<()> {
        let Some(sink) = &mut self.rejects else { return Ok(()) };
        self.context.rejects.take(|| sink.schema.clone())?.map_or(Ok(()), |rows| sink.write(rows))
    }

    fn totals(&self) -> Totals {
        let Rejects { read, rejected, late, .. } = self.context.rejects;
        Totals { read, written: self.context.written, rejected, late }
    }

    fn finish_tick(&mut self) -> Result<()> {
        self.shared.report(self.index, self.totals());
        if self.index == 0 {
            self.sources
                .iter()
                .try_for_each(|(feed, _)| feed.check_quality(self.tick.is_at_end))?;
        }
        if !self.tick.checkpoints {
            return Ok(());
        }
        let mut handover = Handover { totals: self.totals(), ..Handover::default() };
        for node in &mut self.nodes {
            node.operator.save(&mut handover, &self.context)?;
        }
        if let Some(rejects) = &mut self.rejects {
            rejects.save(&mut handover, &self.context)?;
        }
        for source in self.shared.sources.iter().filter(|_| self.index == 0) {
            handover.states.push(source.save()?);
        }
        self.handovers.send(handover).map_err(|_| Error::failed("checkpoints have stopped"))
    }
}
