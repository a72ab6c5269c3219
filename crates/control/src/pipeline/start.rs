//! Takes a pipeline over: reads its last checkpoint and its targets, decides what to go on from,
//! and publishes that, which fences any earlier run. A run that is refused has fenced no one.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_core::options::Period;
use freshet_core::retry::within;
use freshet_core::sink::Sink;
use freshet_core::{Cause, Error, ErrorKind, Result};
use freshet_engine::Monitor;
use freshet_meta::{Beginning, Start};
use freshet_state::recovery::{self, Outline, Role};
use freshet_state::{Checkpoints, Manifest, SavedSink};
use futures::FutureExt;
use uuid::Uuid;

use super::{Pipeline, records};
use crate::target::REJECTS;

/// A run that is still going may take the next checkpoint first, again and again.
const MAX_ATTEMPTS: usize = 100;

pub(super) struct Claim<'a> {
    pub name: &'a str,
    pub checkpoints: Checkpoints,
    /// This run.
    pub writer: Uuid,
    /// The pipeline's identity, if this run gives it a new one.
    pub life: Uuid,
    pub monitor: Monitor,
    /// For each call to a sink.
    pub patience: Option<Period>,
}

impl Pipeline<'_> {
    pub(super) fn claim<'a>(&self, name: &'a str) -> Result<Claim<'a>> {
        let url = &self.config.settings().checkpoint_url;
        Ok(self.claim_in(name, records::checkpoints(self.freshet, url, name)?))
    }

    pub(super) fn claim_in<'a>(&self, name: &'a str, checkpoints: Checkpoints) -> Claim<'a> {
        for (name, sink) in self.targets.iter().map(|it| (&it.name, &it.sink)) {
            sink.attach(name, checkpoints.shelf(name));
        }
        Claim {
            name,
            checkpoints,
            writer: Uuid::new_v4(),
            life: Uuid::new_v4(),
            monitor: Monitor::default(),
            patience: self.config.settings().pipeline.checkpoint_timeout,
        }
    }

    /// For a change that someone waits for, and that holds up others.
    pub(super) fn brief_claim<'a>(&self, name: &'a str) -> Result<Claim<'a>> {
        let (claim, limit) = (self.claim(name)?, self.config.settings().drain_timeout);
        Ok(Claim { patience: claim.patience.into_iter().chain([limit]).min(), ..claim })
    }

    /// Waits for a sink, but no longer than its timeout, nor once the run is abandoned.
    pub(super) fn ask<T>(
        &self,
        claim: &Claim,
        sink: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let answer = within(claim.patience, work.map(Ok));
        self.freshet.wait(claim.monitor.watching(answer)).map_err(|it| it.context(sink))?
    }

    /// Refuses what [`Self::take_over`] would, and changes nothing. A run that is going is taken to
    /// end well first. Gives what to warn of.
    pub fn check(&self, name: &str, start: Start, is_going: bool) -> Result<Vec<String>> {
        let claim = self.brief_claim(name)?;
        self.attempts(&claim, start, |saved, _| {
            let mut saved = saved.cloned();
            let left_out = saved
                .iter_mut()
                .flat_map(|it| &mut it.sinks)
                .filter(|it| is_going && !self.sinks().contains_key(it.0));
            left_out.for_each(|it| it.1.settle());
            let manifest = self.next_manifest(&claim, saved.as_ref(), start)?;
            self.check_subscriptions(name, &manifest).map(Some)
        })
    }

    /// Begins a life as it was decided, or does what is left of that. Only a run has a `monitor`, and
    /// its patience.
    pub fn begin(
        &self,
        name: &str,
        Beginning { life, start }: Beginning,
        monitor: Option<&Monitor>,
    ) -> Result<()> {
        let claim = match monitor {
            Some(it) => Claim { life, monitor: it.clone(), ..self.claim(name)? },
            None => Claim { life, ..self.brief_claim(name)? },
        };
        match self.freshet.wait(claim.checkpoints.latest()) {
            Ok(Some(begun)) if begun.uuid == life => self.land(&claim, begun, start),
            _ => self.take_over(&claim, start, false),
        }
        .map(drop)
    }

    /// Every sink with its role, by name. Rejects are among them even if this script keeps none,
    /// since the last one may have.
    pub(super) fn sinks(&self) -> BTreeMap<String, (Role, Arc<dyn Sink>)> {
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
        let is_replaced = |it: &SavedSink| it.replace || it.commits().any(|it| it.replace);
        let own = self.targets.iter().filter(|it| it.role == Role::Create);
        for target in own.filter(|it| !manifest.sinks.get(&it.name).is_some_and(is_replaced)) {
            let Some((lake, name)) = &target.table else { continue };
            let Some(table) = self.freshet.wait(lake.table(name))? else { continue };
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
        let manifest = self.attempts(claim, start, |saved, last| {
            if has_begun && saved.is_none_or(|it| it.writer != claim.writer) {
                return Err(freshet_engine::fenced(claim.name));
            }
            // Asked after `saved` was read, so one that is put out of office from here on loses the next number.
            freshet.confirm_office(claim.name, self.shift.as_ref())?;
            let manifest = self.next_manifest(claim, saved, start)?;
            if !has_begun {
                let warnings = self.check_subscriptions(claim.name, &manifest)?;
                warnings.iter().for_each(|it| tracing::warn!(pipeline = claim.name, "{it}"));
            }
            let manifest = Manifest { sequence: last + 1, writer: claim.writer, ..manifest };
            if let Start::Savepoint(id) = start {
                self.restore_files(claim, id)?;
            }
            Ok(freshet
                .wait(checkpoints.publish(&manifest))
                .map(|it| it.then_some(manifest))
                .transpose())
        })??;
        self.land(claim, manifest, start)
    }

    /// Makes the commits that a published manifest owes.
    fn land(&self, claim: &Claim, mut manifest: Manifest, start: Start) -> Result<Manifest> {
        let (freshet, timeout) = (self.freshet, claim.patience);
        let (sinks, mirrors) = (self.committers(), self.plan.mirrors());
        freshet.wait(claim.monitor.watching(async {
            freshet_engine::commit_pending(&manifest, &sinks, timeout).await?;
            freshet_engine::commit_mirrors(claim.name, &manifest, &mirrors, true, timeout).await
        }))?;
        self.release_retired(&mut manifest);
        if start != Start::Resume {
            freshet.wait(freshet.meta.forget_tables(claim.name))?;
        }
        Ok(manifest)
    }

    /// Gives `attempt` the latest checkpoint and its number, until it gets somewhere.
    fn attempts<T>(
        &self,
        claim: &Claim,
        start: Start,
        attempt: impl Fn(Option<&Manifest>, u64) -> Result<Option<T>>,
    ) -> Result<T> {
        let (freshet, checkpoints) = (self.freshet, &claim.checkpoints);
        for _ in 0..MAX_ATTEMPTS {
            let (saved, last) = match freshet.wait(checkpoints.latest()) {
                Ok(saved) => (saved.clone(), saved.map(|it| it.sequence)),
                Err(error) if error.kind() == ErrorKind::Data && start != Start::Resume => {
                    (None, freshet.wait(checkpoints.last_sequence())?)
                }
                Err(error) => return Err(error),
            };
            match attempt(saved.as_ref(), last.unwrap_or(0)) {
                Ok(Some(outcome)) => return Ok(outcome),
                Ok(None) => {}
                Err(error) if error.cause() == Some(Cause::Fenced) => return Err(error),
                // The targets may only have seemed ahead because a run is still going.
                Err(_) if freshet.wait(checkpoints.last_sequence())? != last => {}
                Err(error) => return Err(error),
            }
        }
        Err(Error::failed(format!(
            "another run of {} is going, and could not be taken over",
            claim.name
        ))
        .with_help("stop it first"))
    }

    fn next_manifest(
        &self,
        claim: &Claim,
        saved: Option<&Manifest>,
        start: Start,
    ) -> Result<Manifest> {
        let mut manifest = self.decide(claim, saved, start)?;
        if !matches!(start, Start::Savepoint(_)) {
            manifest = self.check_columns(manifest)?;
        }
        self.subscribe(claim.name, saved, &mut manifest);
        self.note_forks(&mut manifest);
        Ok(manifest)
    }

    fn decide(&self, claim: &Claim, saved: Option<&Manifest>, start: Start) -> Result<Manifest> {
        let mut outline =
            Outline { script: self.path.clone(), states: self.plan.states(), ..Outline::default() };
        for (name, (role, sink)) in self.sinks() {
            let found = self
                .ask(claim, &name, sink.inspect(claim.name).map(Ok))?
                .map_err(|it| it.context(&name))?;
            outline.sinks.extend(found.map(|target| (name, (role, target))));
        }
        let (keep_rows, from) = match start {
            Start::Resume => return recovery::resume(saved, &outline, claim.life),
            Start::Savepoint(id) => return self.rewind(claim, id, saved, &outline),
            Start::Reset { keep_rows, from } => (keep_rows, from),
        };
        if from.is_some() && !self.plan.untimed_sources().1 {
            return Err(Error::invalid(
                "no source has a `WATERMARK`, so none can start from a time",
            ));
        }
        let reset_at = keep_rows.then(|| self.freshet.clock.now());
        let manifest =
            Manifest { from, reset_at, ..recovery::reset(&outline, keep_rows, claim.life)? };
        let replaced = outline
            .sinks
            .iter()
            .find(|(_, (role, target))| *role == Role::Create && target.has_rows);
        let (Some(saved), Some((table, _)), false) = (saved, replaced, keep_rows) else {
            return Ok(manifest);
        };
        match self.plan.lost_partition((saved, &claim.checkpoints), None, &self.freshet.around.runtime) {
            Ok(Some(lost)) => Err(Error::invalid(format!(
                "starting over would replace the rows of {table}, but their source can no longer give them all: it has not kept `{lost}`"
            ))
            .with_help(format!(
                "to keep those rows and add to them, reset with `--keep-rows`, and a `--from` after the last one's time; to give them up, drop the table {table}, and reset again"
            ))),
            // Damaged state is a reason to start over, and must not stand in the way of it.
            Err(error) if error.kind() != ErrorKind::Data => Err(error),
            _ => Ok(manifest),
        }
    }
}
