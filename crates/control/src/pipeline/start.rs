//! Takes a pipeline over: reads its last checkpoint and its targets, decides what to go on from,
//! and publishes that, which fences any earlier run. A run that is refused has fenced no one.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_core::sink::Sink;
use freshet_core::{Error, ErrorKind, Result};
use freshet_state::recovery::{self, Outline, Role};
use freshet_state::{Checkpoints, Manifest, SavedSink};
use uuid::Uuid;

use super::Pipeline;
use crate::target::REJECTS;

/// A run that is still going may take the next checkpoint first, again and again.
const MAX_ATTEMPTS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Resume,
    /// Start over. Unless rows are kept, the pipeline's own tables are replaced by its first commit.
    Reset {
        keep_rows: bool,
    },
}

pub(super) struct Claim<'a> {
    pub name: &'a str,
    pub checkpoints: Checkpoints,
    /// This run.
    pub writer: Uuid,
}

impl Pipeline<'_> {
    /// Every sink with its role, by name. Rejects are among them even if this script keeps none,
    /// since the last one may have.
    fn sinks(&self) -> BTreeMap<String, (Role, Arc<dyn Sink>)> {
        let targets = self.targets.iter().map(|it| (it.name.clone(), (it.role, it.sink.clone())));
        targets
            .chain([(REJECTS.to_owned(), (Role::Rejects, self.freshet.lake.rejects_sink()))])
            .collect()
    }

    pub(super) fn committers(&self) -> BTreeMap<String, Arc<dyn Sink>> {
        self.sinks().into_iter().map(|(name, (_, sink))| (name, sink)).collect()
    }

    /// Refuses to go on writing a table whose columns can't be made to fit the query's.
    fn check_columns(&self, manifest: Manifest) -> Result<Manifest> {
        let is_replaced =
            |it: &SavedSink| it.replace || it.pending.as_ref().is_some_and(|it| it.replace);
        let own = self.targets.iter().filter(|it| it.role == Role::Create);
        for target in own.filter(|it| !manifest.sinks.get(&it.name).is_some_and(is_replaced)) {
            let Some(name) = &target.table else { continue };
            let Some(table) = self.freshet.wait(self.freshet.lake.table(name))? else { continue };
            target
                .shape
                .iter()
                .try_for_each(|it| it.check_evolution(&table))
                .map_err(|it| it.context(name))?;
        }
        Ok(manifest)
    }

    /// Gives the manifest that this run has published. A run that `has_begun` never takes the
    /// pipeline back from a successor.
    pub(super) fn take_over(
        &self,
        claim: &Claim,
        start: Start,
        has_begun: bool,
    ) -> Result<Manifest> {
        let (freshet, checkpoints) = (self.freshet, &claim.checkpoints);
        freshet.wait(checkpoints.check_store())?;
        for _ in 0..MAX_ATTEMPTS {
            let (saved, last) = match freshet.wait(checkpoints.latest()) {
                Ok(saved) => (saved.clone(), saved.map(|it| it.sequence)),
                Err(error) if error.kind() == ErrorKind::Data && start != Start::Resume => {
                    (None, freshet.wait(checkpoints.last_sequence())?)
                }
                Err(error) => return Err(error),
            };
            if has_begun && saved.as_ref().is_none_or(|it| it.writer != claim.writer) {
                return Err(freshet_engine::fenced(claim.name));
            }
            let decided =
                self.decide(claim, saved.as_ref(), start).and_then(|it| self.check_columns(it));
            let checked = decided.and_then(|mut manifest| {
                self.subscribe(claim.name, saved.as_ref(), &mut manifest);
                let warnings = if has_begun {
                    Vec::new()
                } else {
                    self.check_subscriptions(claim.name, &manifest)?
                };
                warnings.iter().for_each(|it| tracing::warn!(pipeline = claim.name, "{it}"));
                Ok(manifest)
            });
            let mut manifest = match checked {
                Ok(manifest) => {
                    Manifest { sequence: last.unwrap_or(0) + 1, writer: claim.writer, ..manifest }
                }
                // The targets may only have seemed ahead because a run is still going.
                Err(_) if freshet.wait(checkpoints.last_sequence())? != last => continue,
                Err(error) => return Err(error),
            };
            if freshet.wait(checkpoints.publish(&manifest))? {
                freshet.wait(freshet_engine::commit_pending(&manifest, &self.committers()))?;
                freshet.wait(freshet_engine::commit_mirrors(
                    claim.name,
                    &manifest,
                    &self.plan.mirrors(),
                    true,
                ))?;
                self.release_retired(&mut manifest);
                if start != Start::Resume {
                    freshet.wait(freshet.meta.forget_tables(claim.name))?;
                }
                return Ok(manifest);
            }
        }
        Err(Error::failed(format!(
            "another run of {} is going, and could not be taken over",
            claim.name
        ))
        .with_help("stop it first"))
    }

    fn decide(&self, claim: &Claim, saved: Option<&Manifest>, start: Start) -> Result<Manifest> {
        let mut outline =
            Outline { script: self.path.clone(), states: self.plan.states(), ..Outline::default() };
        for (name, (role, sink)) in self.sinks() {
            let found =
                self.freshet.wait(sink.inspect(claim.name)).map_err(|it| it.context(&name))?;
            outline.sinks.extend(found.map(|target| (name, (role, target))));
        }
        let Start::Reset { keep_rows } = start else {
            return recovery::resume(saved, &outline, Uuid::new_v4());
        };
        let manifest = recovery::reset(&outline, keep_rows, Uuid::new_v4())?;
        let replaced = outline
            .sinks
            .iter()
            .find(|(_, (role, target))| *role == Role::Create && target.has_rows);
        let (Some(saved), Some((table, _)), false) = (saved, replaced, keep_rows) else {
            return Ok(manifest);
        };
        match self.plan.lost_partition(saved, &claim.checkpoints, &self.freshet.around.runtime) {
            Ok(Some(lost)) => Err(Error::invalid(format!(
                "starting over would replace the rows of {table}, but their source can no longer give them all: {lost} is gone"
            ))
            .with_help("add `--keep-rows` to leave the table as it is, or drop it first")),
            // Damaged state is a reason to start over, and must not stand in the way of it.
            Err(error) if error.kind() != ErrorKind::Data => Err(error),
            _ => Ok(manifest),
        }
    }
}
