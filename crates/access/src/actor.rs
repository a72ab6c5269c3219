//! Someone at work: their rights when it began, and those of them that it has used.

use std::collections::BTreeSet;
use std::sync::Arc;

use freshet_core::{Error, Result};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::directory::ADMINISTRATORS;
use crate::rights::{Rights, Verdict};
use crate::{Grant, Identity, Object, Policy, Privilege, Registry, denied};

#[derive(Clone)]
pub struct Actor(Option<Arc<Acting>>);

struct Acting {
    registry: Arc<Registry>,
    identity: Identity,
    standing: Standing,
    /// Each with the policies that were applied.
    used: Mutex<BTreeSet<(Grant, Vec<Policy>)>>,
}

/// A user's rights, and what a credential narrows them to.
pub(crate) struct Standing {
    pub rights: Arc<Rights>,
    /// Each must allow it.
    pub only: Vec<Vec<Grant>>,
}

/// Tells of lost rights for as long as it lives.
pub struct Watch(
    #[expect(dead_code, reason = "the registry holds it weakly")] Option<Arc<Watcher>>,
);

pub(crate) struct Watcher {
    actor: Actor,
    tell: Box<dyn Fn(Error) + Send + Sync>,
}

impl Standing {
    fn decide(&self, privilege: Privilege, object: &Object, is_filtered: bool) -> Verdict<'_> {
        let allows = |it: &Grant| it.privilege == privilege && it.on.covers(object);
        match self.rights.decide(privilege, object, is_filtered) {
            it if it.allows() && !self.only.iter().all(|all| all.iter().any(allows)) => {
                Verdict::Narrowed
            }
            it => it,
        }
    }

    fn check(&self, user: &str, grant: &Grant, is_filtered: bool) -> Result<Vec<Policy>> {
        match self.decide(grant.privilege, &grant.on, is_filtered) {
            it if it.allows() => {
                Ok(self.rights.policies(&grant.on).filter(|_| is_filtered).cloned().collect())
            }
            why => Err(denied(format!("{user} lacks {grant}: {why}"))),
        }
    }
}

impl Actor {
    /// Freshet itself, whoever runs a command on its machine, and anyone where there are no users.
    pub const UNCHECKED: Self = Self(None);

    pub(crate) fn new(registry: Arc<Registry>, identity: Identity, standing: Standing) -> Self {
        Self(Some(Arc::new(Acting { registry, identity, standing, used: Mutex::default() })))
    }

    /// `None` if it is unchecked.
    pub fn identity(&self) -> Option<&Identity> {
        self.0.as_ref().map(|it| &it.identity)
    }

    pub fn user(&self) -> Option<&str> {
        self.identity().map(|it| it.user.as_str())
    }

    pub fn is_narrowed(&self) -> bool {
        self.0.as_ref().is_some_and(|it| !it.standing.only.is_empty())
    }

    pub fn is_admin(&self) -> bool {
        self.0.as_ref().is_none_or(|it| it.standing.rights.is_admin && !self.is_narrowed())
    }

    pub fn check_admin(&self) -> Result<()> {
        match self.is_admin() {
            true => Ok(()),
            false => {
                Err(denied(format!("only the {ADMINISTRATORS} may do this, with all their rights")))
            }
        }
    }

    /// Refuses one for whom a part of the object is hidden, unless it only inserts.
    pub fn check(&self, privilege: Privilege, object: &Object) -> Result<()> {
        self.take(privilege, object, false).map(drop)
    }

    /// Allows a read, on condition that these policies are applied to it.
    pub fn check_filtered(&self, table: &Object) -> Result<Vec<Policy>> {
        self.take(Privilege::Select, table, true)
    }

    fn take(&self, privilege: Privilege, on: &Object, is_filtered: bool) -> Result<Vec<Policy>> {
        let Some(own) = &self.0 else { return Ok(Vec::new()) };
        let grant = Grant { on: on.clone(), privilege };
        let policies = own.standing.check(&own.identity.user, &grant, is_filtered)?;
        own.used.lock().insert((grant, policies.clone()));
        Ok(policies)
    }

    /// Only asks, so nothing comes to depend on it.
    pub fn may(&self, privilege: Privilege, object: &Object) -> bool {
        self.0.as_ref().is_none_or(|it| it.standing.decide(privilege, object, false).allows())
    }

    /// Refuses one for whom a part of a table is hidden, whether or not it may read the rest.
    pub fn check_nothing_is_hidden(&self, table: &Object) -> Result<()> {
        match self.0.as_ref().and_then(|it| it.standing.rights.policies(table).next()) {
            Some(policy) => Err(denied(Verdict::Hidden(policy).to_string())),
            None => Ok(()),
        }
    }

    /// Whether it may do anything with the object, and so know of it.
    pub fn sees(&self, object: &Object) -> bool {
        let allows =
            |own: &Acting, it| own.standing.decide(it, object, it == Privilege::Select).allows();
        self.0.as_ref().is_none_or(|own| object.kind.privileges().iter().any(|it| allows(own, *it)))
    }

    /// Whether it may, and why.
    pub fn explain(&self, privilege: Privilege, object: &Object) -> (bool, String) {
        let Some(own) = &self.0 else { return (true, "a local command may do everything".into()) };
        let is_read = privilege == Privilege::Select;
        let verdict = own.standing.decide(privilege, object, is_read);
        let policies = own.standing.rights.policies(object).filter(|_| is_read && verdict.allows());
        let under = policies.map(|it| format!(", under the {} {}", it.noun(), it.name)).join("");
        (verdict.allows(), format!("{verdict}{under}"))
    }

    /// The rights that it has used so far.
    pub fn used(&self) -> Vec<Grant> {
        self.0
            .iter()
            .flat_map(|it| it.used.lock().iter().map(|it| it.0.clone()).collect_vec())
            .collect()
    }

    /// Fails if it has lost one of those since, or its credential has ended.
    pub fn check_still(&self) -> Result<()> {
        let Some(own) = &self.0 else { return Ok(()) };
        let now = own.registry.standing(&own.identity)?;
        if Arc::ptr_eq(&now.rights, &own.standing.rights) {
            return Ok(());
        }
        for (grant, policies) in own.used.lock().iter() {
            if now
                .check(&own.identity.user, grant, !policies.is_empty())?
                .iter()
                .any(|it| !policies.contains(it))
            {
                return Err(denied(format!("the policies on {} have changed", grant.on)));
            }
        }
        Ok(())
    }

    /// `tell` is called once [`Self::check_still`] would fail, and again now and then. It must not block.
    pub fn watch(&self, tell: impl Fn(Error) + Send + Sync + 'static) -> Watch {
        Watch(self.0.as_ref().map(|own| {
            let watcher = Arc::new(Watcher { actor: self.clone(), tell: Box::new(tell) });
            own.registry.watchers.lock().push(Arc::downgrade(&watcher));
            watcher.look();
            watcher
        }))
    }
}

impl Watcher {
    pub fn look(&self) {
        self.actor.check_still().unwrap_or_else(&self.tell);
    }
}
