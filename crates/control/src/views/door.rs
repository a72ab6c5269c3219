//! How a client reaches a view's rows. As with a stream's records, this takes no thread and leaves no history, but has a
//! principal.

use std::sync::Arc;
use std::time::Duration;

use freshet_access::Privilege;
use freshet_core::{Cause, Error, Result};
use freshet_live::{Goal, Snapshot, View};
use freshet_meta::State;

use super::ViewRow;
use crate::{Freshet, Session};

impl Session {
    pub fn view(&self, name: &str) -> Result<Arc<View>> {
        self.check_directly(Privilege::Select, name)?;
        let (actor, views) = (self.actor()?, &self.freshet().views);
        // A guess at what was meant might name one that it may not know of.
        views.find(name).map_err(|it| {
            if actor.is_admin() { it } else { Error::invalid(it).because(Cause::Missing) }
        })
    }

    /// Its first snapshot that has these places in its sources, and whether that is stale. It doesn't block.
    pub async fn read_view(
        &self,
        view: &View,
        goals: &[Goal],
        patience: Option<Duration>,
    ) -> Result<(Arc<Snapshot>, bool)> {
        let (freshet, may_wait) = (self.freshet(), !goals.is_empty() || view.snapshot().is_none());
        // Asked before too, so that rows are never called current that were read before they were.
        let was_stale = view.is_stale() && view.snapshot().is_some() && goals.is_empty();
        let shown = freshet
            .read_view(view, goals, patience.unwrap_or(freshet.config.settings().views.wait.0))
            .await;
        if may_wait {
            self.check_directly(Privilege::Select, &view.name)?;
        }
        Ok((shown?, was_stale || view.is_stale()))
    }

    pub fn view_status(&self, name: &str) -> Result<ViewRow> {
        Ok(self.freshet().view_row(&*self.view(name)?))
    }
}

impl Freshet {
    pub(crate) async fn read_view(
        &self,
        view: &View,
        goals: &[Goal],
        patience: Duration,
    ) -> Result<Arc<Snapshot>> {
        if let Some(shown) = view.snapshot().filter(|_| goals.is_empty()) {
            return Ok(shown);
        }
        let pipeline = || self.live.get(&view.name).observe(&view.name, self);
        let has_failed = pipeline().is_some_and(|it| it.state == State::Failed);
        let read = view.read(goals, if has_failed { Duration::ZERO } else { patience }).await;
        read.map_err(|error: Error| {
            match pipeline().filter(|it| it.state != State::Running && error.help().is_none()) {
                Some(it) => error.with_help(format!(
                    "its pipeline's state is `{}`{}",
                    it.state,
                    it.error.map(|it| format!(": {it}")).unwrap_or_default()
                )),
                None => error.or_help(view.status().violation),
            }
        })
    }
}
