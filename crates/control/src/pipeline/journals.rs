//! A pipeline's subscriptions to databases: checking new ones, and letting go of old ones.
//!
//! A server holds a place for each, and keeps its log from there on. So a subscription is in a
//! manifest before anything is created for it, and stays in one until that has been dropped.

use freshet_core::Result;
use freshet_core::database::{Owner, Subscriber, Subscription, Wish, Wishes};
use freshet_meta::Meta;
use freshet_state::{Checkpoints, Manifest};
use itertools::Itertools;
use serde_json::Value;
use uuid::Uuid;

use super::Pipeline;
use crate::scope::Scope;

impl Pipeline<'_> {
    /// Puts the script's subscriptions into `manifest`, and retires the others that were `saved`.
    pub(super) fn subscribe(&self, name: &str, saved: Option<&Manifest>, manifest: &mut Manifest) {
        let own = self
            .plan
            .journals()
            .iter()
            .map(|it| manifest.subscriber(name, &it.connection))
            .collect_vec();
        manifest.retired = saved.map(|it| it.subscribers(name)).unwrap_or_default();
        manifest.retired.retain(|it| !own.contains(&it.0));
        manifest.journals.retain(|connection, _| own.iter().any(|it| it.connection == *connection));
        for journal in self.plan.journals() {
            manifest.journals.entry(journal.connection.clone()).or_default().columns =
                journal.columns();
        }
    }

    /// Refuses the subscriptions that are new in `manifest`, if anything is missing for them. Gives
    /// what to warn of.
    pub(super) fn check_subscriptions(
        &self,
        name: &str,
        manifest: &Manifest,
    ) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for journal in self.plan.journals() {
            let (connection, selections) = (&journal.connection, journal.selections.clone());
            if manifest.journals.get(connection).is_some_and(|it| !it.place.is_null()) {
                continue;
            }
            let subscription =
                Subscription { subscriber: manifest.subscriber(name, connection), selections };
            let outlook =
                journal.database.check(&subscription).map_err(|it| it.context(connection))?;
            warnings.extend(outlook.warnings.iter().map(|it| format!("{connection}: {it}")));
            for (selection, tables) in journal.selections.iter().zip(&outlook.tables) {
                let Some(mirror) = self.mirrors.iter().find(|it| it.name() == selection.name)
                else {
                    continue;
                };
                self.freshet.wait(mirror.lake.check(name, tables))?;
            }
        }
        Ok(warnings)
    }

    /// Lets go of what it can, and leaves the rest in `manifest` for the next run.
    pub(super) fn release_retired(&self, manifest: &mut Manifest) {
        manifest.retired.retain(|retired| {
            let released = release(&self.scope, retired);
            released
                .inspect_err(|error| tracing::warn!(%error, "a server goes on keeping its log"))
                .is_err()
        });
    }
}

pub(super) fn release(scope: &Scope, (subscriber, place): &(Subscriber, Value)) -> Result<()> {
    let (_, database) = scope.database(&subscriber.connection)?;
    database.release(subscriber, place).map_err(|it| it.context(&subscriber.connection))
}

/// One run of a pipeline, as its journals know it.
pub(super) struct Running {
    pub name: String,
    pub writer: Uuid,
    pub checkpoints: Checkpoints,
    pub meta: Meta,
    pub runtime: tokio::runtime::Handle,
}

impl Owner for Running {
    fn confirm(&self) -> Result<()> {
        match self.runtime.block_on(self.checkpoints.latest())? {
            Some(latest) if latest.writer == self.writer => Ok(()),
            _ => Err(freshet_engine::fenced(&self.name)),
        }
    }

    fn wishes(&self) -> Result<Wishes> {
        let tables = self.runtime.block_on(self.meta.tables(&self.name))?.into_iter();
        Ok(tables
            .map(|it| {
                ((it.mirror, it.name), Wish { is_paused: it.is_paused, copies: it.copies_asked })
            })
            .collect())
    }
}
