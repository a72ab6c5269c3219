//! A server or a worker as a member of a cluster.
//!
//! One server *leads*. It does all that a single node's server does, and the other servers pass their clients on to it. It
//! looks after every pipeline as ever, but *places* each run on some members, and follows it from afar. A run outlasts its
//! leader, and the next one adopts it. No process stops leading: it ends, or starts anew.

mod calls;
mod host;
mod import;
mod placing;
mod rows;

use std::collections::HashMap;
use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use freshet_cluster::wire::{Client, Line, Port, Purpose};
use freshet_cluster::{Launcher, Membership, VERSION};
use freshet_core::{Error, Result};
use freshet_meta::{Flag, Member, Placement, Role};
use freshet_query::{Connection, Fleet};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use self::host::Host;
pub(crate) use self::host::Shift;
pub use self::import::import;
pub(crate) use self::import::refuse_imported;
pub(crate) use self::rows::{WorkerRow, workers};
use crate::{Freshet, STACK_BYTES, batch};

/// How often the leader looks for what is left of ended runs.
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

/// Takes a client whom another server has passed on.
pub type Clients = Box<dyn Fn(Client) -> Result<Box<dyn FnOnce(Line) + Send>> + Send + Sync>;

pub(crate) struct Cluster {
    pub membership: Arc<Membership>,
    pub host: Host,
    scheduler: freshet_config::Scheduler,
    launcher: Option<Box<dyn Launcher>>,
    /// Set once it leads, and has resumed.
    is_in_office: AtomicBool,
    /// The members that have failed to answer, and when. It is held while a run is placed.
    suspects: Mutex<HashMap<Uuid, Instant>>,
}

/// What a process is to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Office {
    /// Run what it is given and, if it is a server, pass its clients on.
    Member,
    /// Also that of a single node.
    Leader,
    /// It has been taken for dead, and must start anew.
    Expelled,
    /// The run that it was started for has ended.
    Done,
}

impl Freshet {
    /// Does nothing for a single node. `flags` are those that gave this process its settings.
    pub fn join(
        self: &Arc<Self>,
        role: Role,
        flags: Vec<OsString>,
        clients: Clients,
    ) -> Result<()> {
        if !self.config.is_cluster() {
            return Ok(());
        }
        if self.one::<Flag>(import::IMPORTING)?.is_some_and(|it| it.is_on) {
            return Err(Error::failed("an import into this cluster has not ended")
                .with_help("run `freshet cluster import` again"));
        }
        let (settings, is_server) = (self.config.settings(), role == Role::Server);
        let placement = settings
            .worker
            .placement
            .as_ref()
            .filter(|_| !is_server)
            .map(|it| it.parse())
            .transpose();
        let placement = placement
            .map_err(|_| Error::invalid("`worker.placement` is set only by a scheduler"))?;
        self.wait(self.stores.open(&settings.checkpoint_url)?.check_conditional_create())?;
        let launcher =
            if is_server { self.wait(freshet_cluster::launcher(settings, flags))? } else { None };
        let port = self.wait(Port::bind(settings, role))?;
        let has_tls = settings.api.tls.enabled.or(settings.tls.enabled) == Some(true);
        let own = Member {
            id: Uuid::new_v4(),
            name: settings
                .worker
                .name
                .clone()
                .filter(|_| !is_server)
                .unwrap_or(port.address.clone()),
            role,
            address: port.address.clone(),
            token: Uuid::new_v4(),
            version: VERSION.into(),
            doors: format!(
                "`api.auth-mode = {}` {} TLS",
                settings.api.auth_mode.name(),
                if has_tls { "with" } else { "without" }
            ),
            shares: format!(
                "checkpoint-url = {}\nlake.warehouse = {}\ncontroller.tls.enabled = {}",
                settings.checkpoint_url.trim_end_matches('/'),
                settings.lake.warehouse.trim_end_matches('/'),
                port.wire().has_tls()
            ),
            slots: if is_server { 0 } else { settings.worker.task_slots as u64 },
            placement,
            is_draining: false,
            started_at: self.clock.now(),
            beat_at: 0,
        };
        let membership = self.wait(Membership::join(&self.meta, settings, own, port.wire()))?;
        let (host, is_in_office, suspects) = Default::default();
        let cluster = self.cluster.get_or_init(|| Cluster {
            membership,
            host,
            scheduler: settings.controller.scheduler,
            launcher,
            is_in_office,
            suspects,
        });
        let resources = batch::resources(self, &self.config, &CancellationToken::new());
        let (freshet, queries) = (
            self.clone(),
            freshet_query::Worker::new(&self.planner, &self.lake, &self.functions, &resources)?,
        );
        self.around.runtime.spawn(port.serve(cluster.membership.own.token, move |purpose| {
            let (own, queries, runtime) =
                (freshet.clone(), queries.clone(), resources.runtime.clone());
            match purpose {
                Purpose::Client(client) if freshet.is_in_office() => clients(client),
                Purpose::Client(_) => Err(Error::unavailable("it doesn't lead yet")),
                Purpose::Calls => {
                    Ok(Box::new(move |line| _ = tokio::spawn(calls::answer(own, line))))
                }
                Purpose::Crew { placement, from, is_line } => {
                    freshet.cluster()?.host.admit(placement, (from, is_line))
                }
                Purpose::Queries => {
                    Ok(Box::new(move |line| _ = runtime.spawn(queries.serve(Box::new(line)))))
                }
            }
        }));
        self.around.runtime.spawn(host::keep_to_placements(self.clone()));
        self.around.runtime.spawn(host::keep_keys_current(self.clone()));
        tracing::info!(member = cluster.membership.own.name, "joined the cluster");
        Ok(())
    }

    fn cluster(&self) -> Result<&Cluster> {
        self.cluster.get().ok_or_else(|| Error::internal("this is no member of a cluster"))
    }

    pub fn office(&self) -> Office {
        let Some(Cluster { membership, .. }) = self.cluster.get() else { return Office::Leader };
        let roster = membership.roster();
        match membership.own.placement {
            Some(own)
                if membership.is_expelled()
                    || roster.census.placements.iter().all(|it| it.id != own) =>
            {
                Office::Done
            }
            _ if membership.is_expelled() => Office::Expelled,
            _ if membership.leads() => Office::Leader,
            _ => Office::Member,
        }
    }

    /// For a server that has just got the lease. The leader before it may have changed the keys and the secrets.
    pub fn take_office(&self) -> Result<()> {
        if self.cluster.get().is_some() {
            tracing::info!("leads the cluster");
            self.stores.cipher().reload()?;
        }
        self.refresh_secrets()
    }

    /// Whether it answers clients itself.
    pub fn is_in_office(&self) -> bool {
        self.cluster.get().is_none_or(|it| it.is_in_office.load(SeqCst))
    }

    /// Refuses to go by the rights that it knows, if another leader may have changed them.
    pub(crate) fn check_rights_are_current(&self) -> Result<()> {
        match self.cluster.get().is_some_and(|it| it.membership.is_in_doubt()) {
            true => Err(Error::unavailable(
                "this server can't reach the database, and so lets no user in",
            )),
            false => Ok(()),
        }
    }

    /// Passes a client on to the leader. The future resolves once that no longer leads.
    pub async fn reach_leader(
        &self,
        client: Client,
    ) -> Result<(Line, impl Future<Output = ()> + use<>)> {
        let membership = &self.cluster()?.membership;
        let leader = membership.roster().leader().filter(|it| it.id != membership.own.id).cloned();
        let leader = leader.ok_or_else(|| Error::unavailable("the cluster has no leader"))?;
        let (line, mut roster) = (
            membership.wire.dial(&leader, Purpose::Client(client)).await?,
            membership.roster.subscribe(),
        );
        Ok((line, async move { _ = roster.wait_for(|it| it.member(leader.id).is_none()).await }))
    }

    /// For a process that has drained.
    pub fn leave(&self) {
        self.cluster.get().inspect(|it| self.wait(it.membership.leave()));
    }

    /// Refuses to take a pipeline over for a member that has been expelled, or whose run has been placed anew.
    pub(crate) fn confirm_office(&self, pipeline: &str, shift: Option<&Shift>) -> Result<()> {
        let Some(cluster) = self.cluster.get() else { return Ok(()) };
        let is_placed = shift.map_or(Ok(true), |own| {
            self.one::<Placement>(pipeline).map(|it| it.is_some_and(|it| it.id == own.placement))
        })?;
        match self.one::<Member>(&cluster.membership.own.id.to_string())? {
            Some(_) if is_placed => Ok(()),
            _ => Err(freshet_meta::expelled()),
        }
    }
}

/// For a server that has resumed. From now on it answers clients, and cleans away the runs that no pipeline wants.
pub(crate) fn lead(freshet: &Arc<Freshet>) -> Result<()> {
    let Some(cluster) = freshet.cluster.get() else { return Ok(()) };
    cluster.is_in_office.store(true, SeqCst);
    let freshet = freshet.clone();
    let sweep = move || {
        let Ok(cluster) = freshet.cluster() else { return };
        loop {
            let census = cluster.membership.roster().census;
            let is_wanted = |it: &&Placement| {
                freshet.live.get(&it.pipeline).is_going()
                    && freshet.views.get(&it.pipeline).is_none()
            };
            let unwanted = Vec::from_iter(census.placements.iter().filter(|it| !is_wanted(it)));
            // Those that a draining leader has let go of are the next one's.
            if cluster.membership.is_draining() {
                return;
            }
            let swept =
                unwanted.iter().try_for_each(|it| freshet.wait(freshet.meta.unplace(it.id)));
            let swept = swept.and_then(|()| {
                cluster.launcher.iter().try_for_each(|it| freshet.wait(it.sweep(&freshet.meta)))
            });
            swept.unwrap_or_else(|error| tracing::warn!(%error, "could not clean away ended runs"));
            std::thread::sleep(SWEEP_INTERVAL);
        }
    };
    Ok(std::thread::Builder::new()
        .name("sweep".into())
        .stack_size(STACK_BYTES)
        .spawn(sweep)
        .map(drop)?)
}

impl Cluster {
    pub fn fleet(&self) -> Arc<dyn Fleet> {
        Arc::new(Workers(self.membership.clone()))
    }

    pub fn drain(&self) {
        self.membership.drain();
        self.host.stop_all();
    }
}

struct Workers(Arc<Membership>);

#[async_trait]
impl Fleet for Workers {
    fn ids(&self) -> Vec<String> {
        self.0
            .available(Role::Worker)
            .iter()
            .filter(|it| it.placement.is_none())
            .map(|it| format!("w{}", it.id))
            .collect()
    }

    async fn connect(&self, id: &str) -> Result<Box<dyn Connection>> {
        let (mut roster, id) =
            (self.0.roster.subscribe(), id[1..].parse().map_err(Error::internal)?);
        // The server may know of it before this worker does.
        self.0.roster().member(id).is_none().then(|| self.0.hurry());
        _ = tokio::time::timeout(
            Duration::from_secs(1),
            roster.wait_for(|it| it.member(id).is_some()),
        )
        .await
        .map(drop);
        let member = self
            .0
            .roster()
            .member(id)
            .cloned()
            .ok_or_else(|| Error::unavailable("a worker has left"))?;
        Ok(Box::new(self.0.wire.dial(&member, Purpose::Queries).await?))
    }
}
