//! One run's lanes, and the tasks that keep them connected.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use backon::BackoffBuilder;
use freshet_core::retry::{backoff, retry};
use freshet_core::sink::Shelf;
use freshet_core::source::{Partition, Watcher};
use freshet_core::{Error, ErrorKind, Result};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::queue::{Place, Queue};
use super::spool::Spool;
use super::{Feed, Intake, Keeping, Lane};

/// For all of a source's lanes together.
const MEMORY: u64 = 64 << 20;
/// A lane that is not caught up is offered this often, so that an outage never makes it idle.
const HEARTBEAT: Duration = Duration::from_millis(100);
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(10);
/// For a feed to acknowledge what it has spooled, once its run has ended.
const FAREWELL: Duration = Duration::from_secs(2);
/// After so many failures in a row, a read that doesn't follow gives up.
const ATTEMPTS: usize = 5;

pub struct Run {
    pub feed: Arc<dyn Feed>,
    pub runtime: Handle,
    pub life: Option<uuid::Uuid>,
    pub shelf: Option<Arc<dyn Shelf>>,
    pub follows: bool,
    /// What a run before it has spooled is read even if this one spools nothing.
    pub kept: OnceLock<Spool>,
    pub spools: bool,
    pub max_spool_bytes: u64,
    pub lanes: Mutex<BTreeMap<Arc<str>, Arc<Queue>>>,
    pub watcher: Mutex<Option<Watcher>>,
    /// It may have children.
    pub has_lane_ended: Notify,
    pub stop: CancellationToken,
    pub tasks: TaskTracker,
}

/// Dropping it ends a run's tasks. It blocks.
pub struct Ending(pub Arc<Run>);

impl Drop for Ending {
    fn drop(&mut self) {
        let run = &self.0;
        run.watcher.lock().take();
        run.stop.cancel();
        run.tasks.close();
        if run.life.is_some() && Handle::try_current().is_err() {
            run.runtime.block_on(run.tasks.wait());
        }
    }
}

impl Run {
    pub fn spool(&self) -> Option<&Spool> {
        self.kept.get().filter(|_| self.spools)
    }

    pub fn lane_memory(&self) -> u64 {
        MEMORY / self.lanes.lock().len().max(1) as u64
    }

    pub fn tell(&self, news: Result<Partition>) {
        self.watcher.lock().as_ref().inspect(|it| it(news));
    }

    pub fn queues(&self) -> Vec<Arc<Queue>> {
        self.lanes.lock().values().cloned().collect()
    }

    /// Begins to read a lane.
    pub async fn add(self: &Arc<Self>, name: &str, mut place: Place) -> Result<Arc<Queue>> {
        place.origin = self.feed.origin();
        let (mut cursor, mut unread) = (place.cursor.clone(), Vec::new());
        if let Some(shelf) =
            self.shelf.clone().filter(|_| !matches!(self.feed.keeping(), Keeping::Replays { .. }))
        {
            let (spool, parts) = Spool::open(shelf, &mut place).await?;
            cursor = match parts.last() {
                _ if self.feed.keeping() == Keeping::AwaitsAcknowledgement => {
                    spool.cursor().await?
                }
                Some(last) => spool.get(last).await?.cursor.or(cursor),
                None => cursor,
            };
            unread = parts;
            self.kept.get_or_init(|| spool);
        }
        let (has_ended, queue) = (place.has_ended, Arc::new(Queue::new(name, place)));
        self.lanes.lock().insert(queue.name.clone(), queue.clone());
        queue.change(|state| {
            unread.into_iter().for_each(|it| state.push(it.into()));
            state.outcome = has_ended.then_some(Ok(()));
        });
        if !has_ended {
            self.tasks.spawn_on(
                keep_reading(Intake::new(self.clone(), queue.clone(), cursor)).in_current_span(),
                &self.runtime,
            );
        }
        Ok(queue)
    }

    /// Finds new lanes, and offers those that are behind, until the run ends.
    pub async fn look_after(self: Arc<Self>) {
        let beat = async {
            // Each is offered once more when it has caught up, since a view waits to hear of that.
            let mut were_behind = BTreeSet::from_iter(self.lanes.lock().keys().cloned());
            loop {
                for queue in self.queues() {
                    let state = queue.state.lock();
                    let (is_behind, failure) = (
                        !state.is_caught_up && state.outcome.is_none(),
                        state.outcome.clone().and_then(Result::err),
                    );
                    let has_news = state.dropped > 0 || !state.parts.is_empty();
                    drop(state);
                    let was_behind = were_behind.remove(&queue.name);
                    were_behind.extend(is_behind.then(|| queue.name.clone()));
                    match failure {
                        Some(error) if !has_news => self.tell(Err(error)),
                        _ if is_behind || was_behind || has_news => {
                            self.tell(Ok(queue.partition()))
                        }
                        _ => {}
                    }
                }
                tokio::time::sleep(HEARTBEAT).await;
            }
        };
        let discover = async {
            while self.feed.is_sharded() {
                _ = tokio::time::timeout(DISCOVERY_INTERVAL, self.has_lane_ended.notified()).await;
                match self.discover().await {
                    Err(error) if error.kind() != ErrorKind::Unavailable => self.tell(Err(error)),
                    _ => {}
                }
            }
        };
        self.stop.run_until_cancelled(async { tokio::join!(beat, discover, self.adopt()) }).await;
    }

    /// A run that this one has fenced goes on spooling for a moment.
    async fn adopt(&self) {
        let Some((spool, queue)) = self.kept.get().zip(self.queues().pop()) else { return };
        tokio::time::sleep(FAREWELL).await;
        match spool.adopt(|| queue.state.lock().place.clone()).await {
            Ok(parts) => {
                queue.change(|state| parts.into_iter().for_each(|it| state.push(it.into())))
            }
            Err(error) => self.tell(Err(error)),
        }
    }

    async fn discover(self: &Arc<Self>) -> Result<()> {
        for Lane { name, cursor } in retry("look for new shards", || self.feed.lanes(false)).await?
        {
            if !self.lanes.lock().contains_key(name.as_str()) {
                self.tell(Ok(self.add(&name, Place::at(cursor)).await?.partition()));
            }
        }
        Ok(())
    }
}

async fn keep_reading(mut intake: Intake) {
    let (run, queue) = (intake.run.clone(), intake.queue.clone());
    let farewell = if run.feed.keeping() == Keeping::AwaitsAcknowledgement {
        FAREWELL
    } else {
        Duration::ZERO
    };
    let outcome = tokio::select! {
        outcome = AssertUnwindSafe(reconnecting(&mut intake)).catch_unwind() => outcome.unwrap_or_else(|it| Err(Error::panicked(&*it))),
        () = run.stop.cancelled().then(|()| tokio::time::sleep(farewell)) => Ok(()),
    };
    queue.change(|it| it.outcome = Some(outcome.map_err(|it| it.context(run.feed.describe()))));
    run.has_lane_ended.notify_one();
}

async fn reconnecting(intake: &mut Intake) -> Result<()> {
    let (run, mut failures) = (intake.run.clone(), 0);
    loop {
        let error = match run.feed.read(intake).await {
            Ok(()) => return intake.end().await,
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
            Err(error) => error,
        };
        intake.flush().await?;
        intake.is_connected = false;
        intake.queue.change(|it| it.is_caught_up = false);
        failures = if std::mem::take(&mut intake.has_got_on) { 0 } else { failures + 1 };
        let is_patient =
            intake.queue.state.lock().has_connected && (run.follows || failures < ATTEMPTS);
        if error.kind() != ErrorKind::Unavailable || !is_patient {
            return Err(error);
        }
        let delay = backoff(usize::MAX).build().nth(failures.min(5)).unwrap_or_default();
        tracing::warn!(%error, ?delay, "could not read {}; connecting again", run.feed.describe());
        if run.stop.run_until_cancelled(tokio::time::sleep(delay)).await.is_none() {
            return Ok(());
        } else if let Some(spool) = run.kept.get() {
            spool.tenure.check().await?;
        }
    }
}
