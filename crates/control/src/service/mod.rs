//! What a data directory has only while a server runs on it: pipelines and jobs that are looked after,
//! limits on queries, and their history.

mod admission;
mod history;
mod visit;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use freshet_core::connector::Surroundings;
use freshet_core::options::Options;
use freshet_core::{Cause, Confinement, Error, Result, Secrets};
use freshet_engine::MemoryPool;
use freshet_meta::{Claim, Flag};
use freshet_query::{Budget, Results};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use self::admission::Admission;
use self::history::History;
pub use self::history::{PlanRow, QueryRow};
pub(crate) use self::visit::Visit;
use crate::jobs::Scheduler;
use crate::locks::Lock;
use crate::{Freshet, deploy, jobs, maintenance, server_of};

const MAINTENANCE: &str = "maintenance";

pub(crate) struct Service {
    /// A worker has neither.
    lock: Option<Lock>,
    claim: Option<Mutex<Claim>>,
    admission: Admission,
    pub history: History,
    pub scheduler: Scheduler,
    /// Held while files are applied.
    pub applying: Mutex<()>,
    /// Queries compute here, so that they can't hold up pipelines' I/O.
    pub runtime: Handle,
    pub budget: Budget,
    pub results: Results,
    pub resident: freshet_query::Resident,
    pub pool: Arc<MemoryPool>,
    is_in_maintenance: AtomicBool,
    is_draining: AtomicBool,
    pub started_at: freshet_core::time::Micros,
}

/// How busy a server is.
#[derive(Clone, Debug, Default)]
pub struct Load {
    pub running_queries: usize,
    pub queued_queries: usize,
    /// For each door and outcome, how many statements have ended, and their seconds together.
    pub ended: Vec<(&'static str, &'static str, u64, f64)>,
    pub query_memory: usize,
    pub state_memory: usize,
    pub is_in_maintenance: bool,
    /// Each job that has run, and whether its last run failed.
    pub jobs: Vec<(String, bool)>,
}

impl Service {
    pub fn is_in_maintenance(&self) -> bool {
        self.is_in_maintenance.load(SeqCst)
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(SeqCst)
    }
}

impl Freshet {
    /// Takes the data directory and the database for a server, whose queries compute on `runtime`.
    /// Nothing runs until [`Self::resume`].
    pub fn into_server(self, runtime: Handle) -> Result<Self> {
        let settings = self.config.settings();
        if settings.controller.scheduler != freshet_config::Scheduler::Embedded {
            self.config.as_cluster().map_err(|it| it.context("`controller.scheduler`"))?;
        }
        if self.config.is_shared() && !self.config.is_cluster() {
            tracing::warn!(
                "the data directory has a catalog or streams, so this stays a single node; `freshet cluster import` moves them"
            );
        } else if self.config.is_set("database.postgres.host") && !self.config.is_shared() {
            tracing::info!(
                "this is a single node; a cluster needs `database.type = postgres`, `checkpoint-url` and `lake.warehouse`"
            );
        }
        let lock = Lock::of_server(&settings.data_dir)?.ok_or_else(|| {
            let at =
                server_of(&settings.data_dir).map(|it| format!(", at {it}")).unwrap_or_default();
            Error::failed(format!(
                "a server is running on {} already{at}",
                settings.data_dir.display()
            ))
        })?;
        let claim = self.wait(self.meta.claim())?;
        self.into_service(runtime, Some(lock), Some(claim))
    }

    /// The same for a worker of a cluster, which needs neither to itself.
    pub fn into_worker(self, runtime: Handle) -> Result<Self> {
        self.into_service(runtime, None, None)
    }

    fn into_service(
        mut self,
        runtime: Handle,
        lock: Option<Lock>,
        claim: Option<Claim>,
    ) -> Result<Self> {
        let (settings, files) = (self.config.settings(), self.files_dir());
        let own = (!self.config.is_cluster()).then(|| files.clone());
        own.iter().try_for_each(|it| freshet_store::create_dir_all(it))?;
        let roots = settings.files.roots.0.iter().map(Into::into).chain(own);
        let warehouse =
            self.stores.open(&settings.lake.warehouse).ok().filter(|it| it.bucket().is_none());
        let tables = warehouse
            .map(|it| it.location().into())
            .into_iter()
            .chain([settings.data_dir.join("lake")]);
        self.lake = self.lake.confined(Confinement::to(roots.clone().chain(tables)));
        self.around = Surroundings {
            working_dir: files,
            confinement: Confinement::to(roots),
            secrets: self.vault.for_server(&self.process.secrets),
            runtime: self.process.runtime.clone(),
        };
        self.open_vault()?;
        self.functions.serve();
        self.service = Some(Service {
            started_at: self.clock.now(),
            lock,
            claim: claim.map(Mutex::new),
            admission: Admission::new(&settings.query),
            history: History::new(settings.query.history_size),
            scheduler: Scheduler::default(),
            applying: Mutex::default(),
            runtime,
            budget: Budget::new(settings.query.max_memory.bytes()),
            results: Results::new(settings.cache.result_size.bytes()),
            resident: freshet_query::Resident::new(settings.retrievers.cache_size.bytes()),
            // The rest is for sinks' buffers, and for batches on their way.
            pool: MemoryPool::new(settings.pipeline.max_memory.bytes() / 2),
            is_in_maintenance: false.into(),
            is_draining: false.into(),
        });
        Ok(self)
    }

    /// Local commands reach the server at `url` from now on.
    pub fn announce_url(&self, url: &str) -> Result<()> {
        self.service()?.lock.iter().try_for_each(|it| it.announce(url))
    }

    /// Starts the pipelines that were running, and the jobs' schedules. In a cluster, only the leader does.
    pub fn resume(self: &Arc<Self>) -> Result<()> {
        let is_in_maintenance = self.one::<Flag>(MAINTENANCE)?.is_some_and(|it| it.is_on);
        self.service()?.is_in_maintenance.store(is_in_maintenance, SeqCst);
        if let Err(error) = self.open_streams() {
            tracing::error!(%error, help = error.help(), "the server goes on without streams");
        }
        jobs::resume(self)?;
        deploy::resume(self)?;
        maintenance::start(self)?;
        crate::cluster::lead(self)?;
        self.watch()
    }

    /// Takes no more requests. Waits for those under way and for each pipeline's last checkpoint, and
    /// gives up on what is left after `drain-timeout`. True if nothing was.
    pub fn drain(&self) -> Result<bool> {
        let (service, deadline) =
            (self.service()?, Instant::now() + self.config.settings().drain_timeout.0);
        service.is_draining.store(true, SeqCst);
        let cluster = self.cluster.get().inspect(|it| it.drain());
        let is_idle = || {
            // A request that is under way may yet start one.
            self.live.all().iter().for_each(|(_, it)| it.monitor.stop());
            service.history.is_idle()
                && self.live.all().iter().all(|(_, it)| !it.is_going())
                && service.scheduler.is_idle()
                && cluster.is_none_or(|it| it.host.is_idle())
        };
        let wait_until = |deadline| {
            while !is_idle() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(10));
            }
            is_idle()
        };
        if wait_until(deadline) {
            return Ok(true);
        }
        service.history.cancel_all();
        self.live.all().iter().for_each(|(_, it)| it.monitor.abandon());
        wait_until(deadline + Duration::from_secs(1));
        Ok(false)
    }

    /// Takes the database again, if it has let go of this server.
    pub(crate) fn renew_claim(&self) {
        let Some(mut claim) = self.service.as_ref().and_then(|it| Some(it.claim.as_ref()?.lock()))
        else {
            return;
        };
        if !self.wait(claim.is_held()) {
            match self.wait(self.meta.claim()) {
                Ok(new) => *claim = new,
                Err(error) if error.cause() == Some(Cause::Conflict) => {
                    tracing::error!(%error, "stop one of the two")
                }
                Err(_) => {}
            }
        }
    }

    pub fn is_server(&self) -> bool {
        self.service.is_some()
    }

    /// `None` unless this is a server.
    pub fn load(&self) -> Option<Load> {
        let service = self.service.as_ref()?;
        let (running_queries, queued_queries) = service.admission.counts();
        Some(Load {
            running_queries,
            queued_queries,
            ended: service.history.sums(),
            query_memory: service.budget.used(),
            state_memory: service.pool.used(),
            is_in_maintenance: service.is_in_maintenance(),
            jobs: service.scheduler.outcomes(),
        })
    }

    /// Where a server's built-in connection `local` is rooted.
    pub(crate) fn files_dir(&self) -> std::path::PathBuf {
        let settings = self.config.settings();
        // A path must mean the same on every member.
        let shared = settings.files.roots.0.first().filter(|_| self.config.is_cluster());
        shared
            .map_or_else(|| settings.data_dir.join("files"), |it| self.process.working_dir.join(it))
    }

    pub(crate) fn service(&self) -> Result<&Service> {
        self.service.as_ref().ok_or_else(|| {
            let help = match server_of(&self.config.settings().data_dir) {
                Some(url) => format!("add `--url {url}`"),
                None if self.config.is_cluster() => "name one of the cluster's with `--url`".into(),
                None => "start one with `freshet serve`, or name one with `--url`".into(),
            };
            Error::invalid("this needs a server").with_help(help)
        })
    }

    /// For a connection of the settings. The operator wrote it, so its secrets are the environment's,
    /// and its own files are in reach; but tables can't climb out of its root.
    pub(crate) fn operators_surroundings(&self, options: &Options) -> Surroundings {
        let environment = self.process.secrets.clone();
        let root = options.get("root").and_then(|it| environment.expand(it.as_str()?).ok());
        let secrets = environment.clone().with_vault(move |name| {
            environment.value(name).inspect(|value| Secrets::guard(name, value))
        });
        let confinement = root.map(|it| Confinement::to([self.process.working_dir.join(it)]));
        Surroundings {
            secrets,
            confinement: confinement.unwrap_or_default(),
            ..self.process.clone()
        }
    }

    /// Refuses a request that `writes` while the server takes none, and any while it drains.
    pub(crate) fn allow_writes(&self, writes: bool) -> Result<()> {
        match &self.service {
            Some(service) if service.is_draining() => Err(paused("the server is shutting down")),
            Some(service) if writes && service.is_in_maintenance() => {
                Err(paused("the server is in maintenance mode, and takes no writes")
                    .with_help("try again later; `ALTER SYSTEM MAINTENANCE OFF` ends it"))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn set_maintenance(&self, is_on: bool) -> Result<()> {
        let service = self.service()?;
        self.put(&Flag { name: MAINTENANCE.into(), is_on })?;
        service.is_in_maintenance.store(is_on, SeqCst);
        service.scheduler.wake();
        tracing::info!("maintenance mode is {}", if is_on { "on" } else { "off" });
        Ok(())
    }
}

pub(crate) fn paused(why: &str) -> Error {
    Error::unavailable(why).because(Cause::Paused)
}
