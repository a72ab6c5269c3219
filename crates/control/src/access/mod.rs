//! Users and their rights, under `api.auth-mode = iam`.
//!
//! Each request has an [`Actor`]. What a statement does to an object that it names is checked in [`needs`]. What it reads
//! and writes is checked where a name is bound (`scope/guard.rs`), so that no view or declaration gets around it.

mod audit;
mod listings;
mod needs;
mod providers;
mod sign_in;
mod statements;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use freshet_access::{ADMIN, Actor, Identity, Registry, random_secret};
use freshet_config::AuthMode;
use freshet_core::{Error, Result};
use freshet_meta::Job;

use self::audit::Trail;
pub(crate) use self::audit::{AuditRow, Deed, KEY as AUDIT_KEY, PLAIN, hot_entries};
pub(crate) use self::listings::{
    GrantRow, KeyRow, PolicyRow, UserRow, grants, keys, policies, users, visible,
};
pub(crate) use self::needs::{of_catalog, to_put};
pub use self::providers::provider_options;
pub(crate) use self::providers::{ProviderRow, providers};
pub(crate) use self::statements::columns;
use crate::Freshet;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// In looks.
const SWEEP_INTERVAL: u64 = 60;

#[derive(Default)]
pub(crate) struct Governance {
    registry: OnceLock<Arc<Registry>>,
    /// Only in a server that has users.
    trail: OnceLock<Trail>,
    clients: providers::Clients,
    visits: freshet_sso::Visits,
}

impl Freshet {
    /// Whether it is a server whose clients are users.
    pub fn has_users(&self) -> bool {
        self.governance.trail.get().is_some()
    }

    /// In a server that has users, it doesn't block.
    pub(crate) fn registry(&self) -> Result<&Arc<Registry>> {
        if let Some(open) = self.governance.registry.get() {
            return Ok(open);
        }
        let (meta, runtime) = (self.meta.clone(), self.process.runtime.clone());
        let open = Registry::open(meta, runtime, self.clock.clone(), &self.config.settings().iam)?;
        Ok(self.governance.registry.get_or_init(|| open))
    }

    /// For a statement that changes them. A local command may, once a server has made the first user.
    fn users(&self) -> Result<&Arc<Registry>> {
        match self.registry()? {
            open if self.has_users()
                || (!self.is_server() && open.directory().subjects.contains_key(ADMIN)) =>
            {
                Ok(open)
            }
            _ => Err(Error::invalid("there are no users, and whoever is let in may do everything")
                .with_help("start the server with `api.auth-mode = iam`")),
        }
    }

    /// Whom a pipeline runs as.
    pub(crate) fn owner(&self, name: Option<&str>) -> Result<Actor> {
        match self.has_users() {
            true => self
                .registry()?
                .actor(&Identity::owner(name.unwrap_or(ADMIN)))
                .map_err(|it| it.context("its owner")),
            false => Ok(Actor::UNCHECKED),
        }
    }

    /// The same for a member of a cluster, which reads the users anew, and keeps nothing of them.
    pub(crate) fn owner_now(&self, name: Option<&str>) -> Result<Actor> {
        let registry = Registry::open(
            self.meta.clone(),
            self.process.runtime.clone(),
            self.clock.clone(),
            &self.config.settings().iam,
        )?;
        registry
            .actor(&Identity::owner(name.unwrap_or(ADMIN)))
            .map_err(|it| it.context("its owner"))
    }

    /// For a server that starts. Gives the first user's password, if it has just been made up.
    pub fn open_users(self: &Arc<Self>) -> Result<Option<String>> {
        let settings = self.config.settings();
        let given = settings.iam.admin_password.as_ref();
        if settings.api.auth_mode != AuthMode::Iam {
            let unused = Error::invalid("`iam.admin-password` needs `api.auth-mode = iam`");
            return given.map_or(Ok(None), |_| Err(unused));
        }
        let password = given.map_or_else(
            || Ok(random_secret()),
            |it| self.config.reveal("iam.admin-password", it),
        )?;
        if !self.registry()?.directory().subjects.contains_key(ADMIN) {
            // Until now a job's owner was whatever its creator claimed.
            self.all::<Job>(&[])?
                .into_iter()
                .try_for_each(|it| self.put(&Job { owner: ADMIN.into(), ..it }))?;
        }
        let trail = Trail::open(self)?;
        let is_new =
            self.registry()?.found(&password).map_err(|it| it.context("`iam.admin-password`"))?;
        self.governance.trail.get_or_init(|| trail);
        self.every_second("access", Self::look_after_users)?;
        self.every_second("audit", |freshet, round| {
            if round % SWEEP_INTERVAL == 1 { freshet.tier_audit() } else { Ok(()) }
        })?;
        Ok((is_new && given.is_none()).then_some(password))
    }

    fn every_second(
        self: &Arc<Self>,
        name: &'static str,
        work: fn(&Arc<Self>, u64) -> Result<()>,
    ) -> Result<()> {
        let freshet = self.clone();
        let go_on = move || {
            for round in 1.. {
                std::thread::sleep(LOOK_INTERVAL);
                work(&freshet, round).unwrap_or_else(
                    |error| tracing::error!(%error, "the upkeep of {name} has failed"),
                );
            }
        };
        Ok(std::thread::Builder::new()
            .name(name.into())
            .stack_size(crate::STACK_BYTES)
            .spawn(go_on)
            .map(drop)?)
    }

    fn look_after_users(self: &Arc<Self>, round: u64) -> Result<()> {
        let sweeps = round.is_multiple_of(SWEEP_INTERVAL);
        self.governance.trail.get().filter(|_| sweeps).inspect(|it| it.forget_repeats());
        self.registry()?.look(sweeps).and(self.store_audit())
    }

    /// For a local command. Gives the new password.
    pub fn reset_admin_password(&self) -> Result<String> {
        let password = random_secret();
        self.users()?.set_password(ADMIN, &password).map(|()| password)
    }
}
