//! The pipelines of this process, as they are right now. Looking at them waits for nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use freshet_core::Result;
use freshet_core::database::Health;
use freshet_core::time::Micros;
use freshet_engine::{CheckpointTaken, Metrics, Monitor};
use freshet_meta::State;
use parking_lot::{Condvar, Mutex};

use super::health;
use super::scaling::{Look, Scaling};
use super::trend::{Trend, TrendRow};
use crate::Freshet;

/// How often the databases that pipelines follow are asked how far behind those are.
const HEALTH_INTERVAL: Duration = Duration::from_secs(5);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct Registry(Mutex<BTreeMap<String, Arc<Live>>>);

#[derive(Default)]
pub(crate) struct Live {
    pub monitor: Monitor,
    /// Held by whoever deploys, stops or otherwise changes it.
    pub changing: Mutex<()>,
    status: Mutex<Status>,
    ended: Condvar,
    trend: Mutex<Trend>,
    /// Its script's settings, once that is bound.
    pub settings: Mutex<Option<freshet_config::PipelineSettings>>,
    scaling: Mutex<Scaling>,
}

#[derive(Default)]
struct Status {
    /// `None` until it is deployed. It is `Starting` for as long as a thread looks after it.
    state: Option<State>,
    error: Option<(String, Micros)>,
    restarts: u64,
    follows: bool,
    health: Vec<(String, Health)>,
}

/// One pipeline at one moment.
#[derive(Clone, Debug)]
pub struct Observed {
    pub name: String,
    pub state: State,
    /// Why it failed, or last restarted, unless it has got on since; or a sink that is down.
    pub error: Option<String>,
    pub restarts: u64,
    /// Only while it runs.
    pub metrics: Option<Metrics>,
    pub checkpoints: Vec<CheckpointTaken>,
    /// How many there have been, and their time together.
    pub checkpoint_sums: (u64, Micros),
    /// By connection, as of a few seconds ago.
    pub health: Vec<(String, Health)>,
}

impl Observed {
    /// That of the source which is furthest behind, in seconds and in bytes.
    pub(super) fn lag(&self) -> (f64, u64) {
        let sources = self
            .metrics
            .iter()
            .flat_map(|it| &it.sources)
            .map(|it| (it.lag as f64 / 1e6, it.lag_bytes));
        let databases = self
            .health
            .iter()
            .map(|it| (it.1.lag_seconds.unwrap_or(0.0), it.1.lag_bytes.unwrap_or(0)));
        sources.chain(databases).fold((0.0, 0), |a, b| (b.0.max(a.0), b.1.max(a.1)))
    }
}

impl Registry {
    pub fn get(&self, name: &str) -> Arc<Live> {
        let mut all = self.0.lock();
        all.retain(|_, it| Arc::strong_count(it) > 1 || it.status.lock().state.is_some());
        all.entry(name.into()).or_default().clone()
    }

    pub fn add(&self, name: &str, monitor: Monitor) -> Arc<Live> {
        let live = Arc::new(Live { monitor, ..Live::default() });
        self.0.lock().insert(name.into(), live.clone());
        live
    }

    pub fn all(&self) -> Vec<(String, Arc<Live>)> {
        self.0.lock().iter().map(|(name, it)| (name.clone(), it.clone())).collect()
    }
}

impl Live {
    pub fn set(&self, state: State, error: Option<String>, follows: bool) {
        let mut status = self.status.lock();
        (status.state, status.error, status.follows) =
            (Some(state), error.map(|it| (it, Micros::MAX)), follows);
        self.ended.notify_all();
    }

    pub fn forget(&self) {
        (*self.status.lock(), *self.trend.lock()) = Default::default();
    }

    pub fn trend(&self, name: &str) -> Vec<TrendRow> {
        self.trend.lock().rows(name)
    }

    /// The number of workers that it should have, if that is another.
    fn wanted_workers(&self, seen: &Observed, at: Micros) -> Option<usize> {
        let (metrics, (lag_seconds, lag_bytes)) = (seen.metrics.as_ref()?, seen.lag());
        let look = Look {
            at,
            workers: metrics.workers,
            lag: (lag_seconds * 1e6) as Micros,
            lag_bytes,
            rows_read: metrics.totals.read,
        };
        self.scaling.lock().next(look, self.settings.lock().as_ref()?)
    }

    pub fn note_restart(&self, error: String, now: Micros) {
        let mut status = self.status.lock();
        (status.error, status.restarts) = (Some((error, now)), status.restarts + 1);
    }

    pub fn is_going(&self) -> bool {
        self.status.lock().state == Some(State::Starting)
    }

    /// False if it is still going after so long.
    pub fn wait_for_end(&self, patience: Duration) -> bool {
        let is_going = |it: &mut Status| it.state == Some(State::Starting);
        !self.ended.wait_while_for(&mut self.status.lock(), is_going, patience).timed_out()
    }

    pub fn observe(&self, name: &str, freshet: &Freshet) -> Option<Observed> {
        let (metrics, checkpoints) = (self.monitor.metrics(), self.monitor.checkpoints());
        let status = self.status.lock();
        let healthy =
            freshet_core::time::micros(freshet.config.settings().pipeline.healthy_duration.0);
        let has_got_on = |failed_at: Micros| {
            let is_quiet = metrics.as_ref().is_some_and(|it| it.checkpointing_since.is_none());
            checkpoints.last().is_some_and(|it| it.started_at > failed_at)
                || (is_quiet && freshet.clock.now().saturating_sub(failed_at) > healthy)
        };
        let down = metrics.iter().flat_map(|it| &it.backlogs).find(|it| it.1.is_down);
        let outage = down.map(|(sink, it)| {
            format!("the sink {sink} is down, and has {} bytes to send", it.bytes)
        });
        Some(Observed {
            name: name.into(),
            state: if metrics.is_some() { State::Running } else { status.state? },
            error: status.error.clone().filter(|it| !has_got_on(it.1)).map(|it| it.0).or(outage),
            restarts: status.restarts,
            checkpoint_sums: self.monitor.checkpoint_sums(),
            health: status.health.clone(),
            metrics,
            checkpoints,
        })
    }
}

impl Freshet {
    pub fn observe(&self) -> Vec<Observed> {
        self.live.all().iter().filter_map(|(name, it)| it.observe(name, self)).collect()
    }

    /// Keeps the health of followed databases current for [`Self::observe`], expires old logs, and keeps a
    /// server's hold on its database.
    pub fn watch(self: &Arc<Self>) -> Result<()> {
        let (freshet, mut expired_at) = (self.clone(), None::<Instant>);
        let look = move || loop {
            for (name, live) in freshet.live.all() {
                let follows = live.status.lock().follows;
                let health =
                    if follows { health::of_journals(&freshet, &name) } else { Vec::new() };
                live.status.lock().health = health;
                let Some(seen) = live.observe(&name, &freshet) else { continue };
                live.trend.lock().add(&seen, freshet.clock.now());
                if let Some(workers) = live.wanted_workers(&seen, freshet.clock.now()) {
                    crate::deploy::rescale_by_itself(&freshet, &name, workers as u64);
                }
            }
            if expired_at.is_none_or(|it| it.elapsed() > EXPIRY_INTERVAL) {
                expired_at = Some(Instant::now());
                freshet.expire_logs();
                freshet.tend_calls();
            }
            freshet.renew_claim();
            // A command may have had them when the server started.
            _ = freshet.is_server().then(|| freshet.mend_streams());
            std::thread::sleep(HEALTH_INTERVAL);
        };
        std::thread::Builder::new().name("watch".into()).spawn(look).map(drop).map_err(Into::into)
    }
}
