//! The runs that the leader has placed on this member. Each goes on until it ends, is abandoned, or is no longer placed.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use freshet_cluster::wire::{self, Line, Purpose};
use freshet_core::{Error, Result};
use freshet_engine::{Crew, Monitor, lost_peer};
use freshet_meta::{Start, State};
use parking_lot::Mutex;
use socket2::Socket;
use tokio::sync::mpsc;
use uuid::Uuid;

use super::calls::Order;
use crate::deploy::Outcome;
use crate::{Freshet, Run, STACK_BYTES, Script};

/// How long a member that drains waits for the leader to hear how a run has ended.
const LAST_REPORT: Duration = Duration::from_secs(2);

/// The other process, and whether it is for a line rather than a link.
type Whose = (usize, bool);

/// What a pipeline has that runs on the leader's order.
pub(crate) struct Shift {
    pub placement: Uuid,
    /// Until its run takes it.
    pub crew: Mutex<Option<Crew>>,
}

#[derive(Default)]
pub(crate) struct Host(Mutex<HashMap<Uuid, Arc<Task>>>);

pub(super) struct Task {
    pub monitor: Monitor,
    since: Instant,
    arrivals: mpsc::UnboundedSender<(Whose, Line)>,
    sockets: Mutex<Vec<Socket>>,
    ended: OnceLock<(Result<State>, Instant)>,
}

impl Task {
    pub fn ended(&self) -> Option<Result<State>> {
        self.ended.get().map(|it| it.0.clone())
    }

    pub fn abandon(&self) {
        self.monitor.abandon();
        self.hang_up();
    }

    fn hang_up(&self) {
        self.sockets.lock().drain(..).for_each(|it| _ = it.shutdown(std::net::Shutdown::Both));
    }

    fn run(
        &self,
        freshet: &Freshet,
        order: &Order,
        arrivals: mpsc::UnboundedReceiver<(Whose, Line)>,
    ) -> Result<State> {
        let Order { placement, hosts, has_users } = order;
        let crew = (hosts.len() > 1)
            .then(|| freshet.wait(self.monitor.watching(meet(freshet, order, arrivals))))
            .transpose()?;
        *self.sockets.lock() = crew.as_ref().map_or(Ok(Vec::new()), Crew::sockets)?;
        // The others bind it only once the first has the pipeline, and so see what that has seen.
        let briefing = crew.as_ref().filter(|it| it.process > 0).map(Crew::briefing).transpose()?;
        freshet.stores.cipher().reload()?;
        freshet.refresh_secrets()?;
        let mut pipeline = freshet.bind_placed(placement, *has_users)?;
        crew.is_some().then(|| pipeline.gather());
        pipeline.shift = Some(Shift { placement: placement.id, crew: crew.into() });
        let (script, name, monitor) =
            (&Script::default(), placement.pipeline.clone(), self.monitor.clone());
        let (run, mut outcome) = (
            Run { script, name, start: Start::Resume, until_caught_up: false, monitor },
            Outcome(State::Stopped),
        );
        match briefing {
            Some(briefing) => pipeline.assist(&run, briefing),
            None => pipeline.run(&run, &mut outcome),
        }
        .map(|()| outcome.0)
    }
}

/// Each process calls those before it, and waits for those after it.
async fn meet(
    freshet: &Freshet,
    order: &Order,
    mut arrivals: mpsc::UnboundedReceiver<(Whose, Line)>,
) -> Result<Crew> {
    let (membership, patience) =
        (&freshet.cluster()?.membership, freshet.config.settings().cluster.heartbeat_timeout.0);
    let process = order
        .hosts
        .iter()
        .position(|it| it.id == membership.own.id)
        .ok_or_else(|| Error::internal("the order is another's"))?;
    let mut crew =
        Crew { process, links: order.hosts.iter().map(|_| None).collect(), lines: Vec::new() };
    let mut take = |(other, is_line): Whose, line| {
        let socket = wire::into_blocking(line, patience)?;
        match crew.links.get_mut(other).filter(|_| !is_line) {
            Some(link) => *link = Some(socket),
            None => crew.lines.push(socket),
        }
        Ok::<_, Error>(())
    };
    let all = async {
        for whose @ (other, is_line) in
            (0..process).map(|it| (it, false)).chain((process > 0).then_some((0, true)))
        {
            let purpose = Purpose::Crew { placement: order.placement.id, from: process, is_line };
            take(
                whose,
                membership.wire.dial(&order.hosts[other], purpose).await.map_err(lost_peer)?,
            )?;
        }
        for _ in 0..(order.hosts.len() - 1 - process) * if process == 0 { 2 } else { 1 } {
            let (whose, line) =
                arrivals.recv().await.ok_or_else(|| Error::internal("a run has been forgotten"))?;
            take(whose, line)?;
        }
        Ok(())
    };
    tokio::time::timeout(patience * 2, all)
        .await
        .unwrap_or_else(|_| Err(lost_peer("it hasn't called")))?;
    Ok(crew)
}

impl Host {
    pub(super) fn task(&self, placement: Uuid) -> Option<Arc<Task>> {
        self.0.lock().get(&placement).cloned()
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    pub fn is_idle(&self) -> bool {
        self.0
            .lock()
            .values()
            .all(|it| it.ended.get().is_some_and(|it| it.1.elapsed() > LAST_REPORT))
    }

    pub(super) fn stop_all(&self) {
        self.0.lock().values().for_each(|it| it.monitor.stop());
    }

    /// The leader starts a run's processes in their order, so the one that is called has it already.
    pub(super) fn admit(
        &self,
        placement: Uuid,
        whose: Whose,
    ) -> Result<Box<dyn FnOnce(Line) + Send>> {
        let task = self
            .task(placement)
            .filter(|it| it.ended.get().is_none())
            .ok_or_else(|| Error::unavailable("its run has ended"))?;
        Ok(Box::new(move |line| _ = task.arrivals.send((whose, line))))
    }

    /// Unless it has already.
    pub(super) fn start(&self, freshet: &Arc<Freshet>, order: Order) -> Uuid {
        let (id, (arrivals, arrived), mut all) =
            (order.placement.id, mpsc::unbounded_channel(), self.0.lock());
        if all.contains_key(&id) {
            return id;
        }
        let task = Arc::new(Task {
            monitor: Monitor::default(),
            since: Instant::now(),
            arrivals,
            sockets: Mutex::default(),
            ended: OnceLock::new(),
        });
        all.insert(id, task.clone());
        freshet.service.as_ref().filter(|it| it.is_draining()).inspect(|_| task.monitor.stop());
        let (freshet, own) = (freshet.clone(), task.clone());
        let run = move || {
            let _span =
                tracing::error_span!("member", pipeline = order.placement.pipeline).entered();
            let ended = catch_unwind(AssertUnwindSafe(|| own.run(&freshet, &order, arrived)))
                .unwrap_or_else(|it| Err(Error::panicked(&*it)));
            own.ended.get_or_init(|| (ended, Instant::now()));
            own.hang_up();
        };
        if let Err(error) =
            std::thread::Builder::new().name("pipeline".into()).stack_size(STACK_BYTES).spawn(run)
        {
            task.ended.get_or_init(|| (Err(Error::unavailable(error)), Instant::now()));
        }
        id
    }
}

/// Abandons and forgets each run that a census from after its start doesn't have.
pub(super) async fn keep_to_placements(freshet: Arc<Freshet>) -> Result<()> {
    let cluster = freshet.cluster()?;
    let mut changes = cluster.membership.roster.subscribe();
    while changes.changed().await.is_ok() {
        let roster = cluster.membership.roster();
        let is_placed = |id: &Uuid| roster.census.placements.iter().any(|it| it.id == *id);
        let mut all = cluster.host.0.lock();
        all.extract_if(|id, task| task.since < roster.asked_at && !is_placed(id))
            .for_each(|it| it.1.abandon());
    }
    Ok(())
}

/// The leader may rotate the data key while a run goes on here.
pub(super) async fn keep_keys_current(freshet: Arc<Freshet>) {
    loop {
        tokio::time::sleep(freshet.config.settings().cluster.heartbeat_timeout.0).await;
        if let Err(error) = freshet.stores.cipher().reload() {
            tracing::debug!(%error, "could not look for a new data key");
        }
    }
}
