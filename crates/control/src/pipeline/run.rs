//! Runs a pipeline, and restarts it from its last checkpoint after a failure that may pass.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use freshet_config::OnError;
use freshet_core::options::Size;
use freshet_core::sink::WriteRequest;

use freshet_core::time::Micros;
use freshet_core::{Cause, Error, ErrorKind, Result};
use freshet_engine::{Briefing, Ending, Job, Monitor, Output};
use freshet_eval::RejectPolicy;
use freshet_meta::{Deployment, PipelineRecord, Start, State};
use freshet_state::Manifest;
use freshet_state::recovery::Role;
use itertools::Itertools;

use super::journals::Running;
use super::start::Claim;
use super::{Pipeline, Restarts, writer_memory};
use crate::locks::Lock;
use crate::mirror::Schedule;
use crate::target::{REJECTS, Target};
use crate::{Reply, Script, maintenance};

const MIN_SHARE: Size = Size::mib(32);

pub struct Run<'a> {
    pub script: &'a Script,
    pub name: String,
    pub start: Start,
    /// Stop once all that existed at the start is committed.
    pub until_caught_up: bool,
    pub monitor: Monitor,
}

/// Runs a command's pipeline.
pub(crate) fn run_here(pipeline: Pipeline, run: &Run, reply: &mut dyn Reply) -> Result<()> {
    let (freshet, name) = (pipeline.freshet, run.name.as_str());
    if let Some(view) = &pipeline.view {
        return Err(Error::invalid(format!("only a server keeps a materialized view, and nothing here reads {}", view.name))
            .with_help("start `freshet serve`, and apply the file with `freshet apply`; or add a SELECT from the view")
            .at(view.located.span));
    } else if freshet.one::<Deployment>(name)?.is_some() {
        return Err(Error::invalid(format!("{name} is deployed on this data directory's server"))
            .with_help("give this one another `--name`")
            .because(Cause::Conflict));
    }
    let _span = tracing::error_span!("run", pipeline = name).entered();
    let live = freshet.live.add(name, run.monitor.clone());
    live.set(State::Starting, None, pipeline.uses().follows);
    maintenance::beside(freshet, &pipeline.config, &run.monitor, || pipeline.run(run, reply))
}

impl Pipeline<'_> {
    pub fn run(&self, run: &Run, reply: &mut dyn Reply) -> Result<()> {
        let (freshet, url) = (self.freshet, &self.config.settings().checkpoint_url);
        let claim = Claim { monitor: run.monitor.clone(), ..self.claim(&run.name)? };
        let _lock = Lock::shared(&self.config.settings().data_dir, &run.name)?;
        // The leader sees to the streams of one that it places.
        let is_placed = self.shift.is_some();
        (!is_placed).then(|| self.ensure_streams()).transpose()?;
        let manifest = self.take_over(&claim, run.start, false)?;
        (!is_placed).then(|| self.release_streams(&run.name)).transpose()?;
        self.consequences(&run.name, run.start).iter().for_each(|it| reply.notice(it));
        let mut record = PipelineRecord {
            name: run.name.clone(),
            run: claim.writer.to_string(),
            script: self.path.clone(),
            working_dir: freshet.around.working_dir.display().to_string(),
            checkpoint_url: url.clone(),
            state: State::Running,
            error: None,
            started_at: freshet.clock.now(),
            ended_at: None,
        };
        freshet.wait(freshet.meta.record(&record))?;
        (!is_placed).then(|| freshet.announce("pipeline", &run.name, "started", None));
        let (is_resumed, workers) =
            (!manifest.states.is_empty(), self.config.settings().pipeline.parallelism);
        tracing::info!(
            pipeline = run.name,
            workers,
            "{}",
            if is_resumed { "resuming" } else { "starting" }
        );
        self.plan.warnings().iter().for_each(|it| tracing::warn!(pipeline = run.name, "{it}"));
        reply.starting(is_resumed, self.targets.iter().any(|it| !it.is_stored()));

        let result =
            self.traced(&claim, || self.verified(run, &claim, manifest, record.started_at));
        reply.summary(run.monitor.progress().totals, result.as_ref().ok().copied());
        let state = match &result {
            Ok(Ending::Finished) => State::Finished,
            Ok(_) => State::Stopped,
            Err(error) if error.kind() == ErrorKind::Closed => State::Stopped,
            Err(_) => State::Failed,
        };
        record.error = result
            .as_ref()
            .err()
            .filter(|_| state == State::Failed)
            .map(|it| it.to_string().replace('\0', " "));
        (record.state, record.ended_at) = (state, Some(freshet.clock.now()));
        let recorded = freshet.wait(freshet.meta.record(&record));
        (!is_placed).then(|| {
            freshet.announce("pipeline", &run.name, &state.to_string(), record.error.as_deref())
        });
        result.and(recorded)
    }

    pub fn ensure_streams(&self) -> Result<()> {
        if self.streams_read().next().is_some() || self.streams_written().next().is_some() {
            self.freshet.open_streams()?;
        }
        self.new_streams.iter().try_for_each(|it| self.freshet.ensure_stream(it))
    }

    /// Frees what it holds of streams that it no longer reads.
    pub fn release_streams(&self, name: &str) -> Result<()> {
        self.freshet.release_streams(name, &self.cursors(name))
    }

    /// Takes part in a run that another process has taken over.
    pub fn assist(&self, run: &Run, Briefing { manifest, plan }: Briefing) -> Result<()> {
        if plan != self.plan.fingerprint() {
            return Err(Error::unavailable("its workers have planned it differently")
                .with_help("give all members the same settings and files"));
        }
        self.attempt(
            run,
            &Claim { monitor: run.monitor.clone(), ..self.claim(&run.name)? },
            manifest,
        )
        .map(drop)
    }

    /// Runs, with the comparisons that its mirrors ask for.
    fn verified(
        &self,
        run: &Run,
        claim: &Claim,
        manifest: Manifest,
        started: Micros,
    ) -> Result<Ending> {
        let (freshet, checkpoints) = (self.freshet, &claim.checkpoints);
        let schedule = &Schedule {
            freshet,
            pipeline: claim.name,
            mirrors: &self.mirrors,
            checkpoints,
            started,
        };
        if schedule.is_empty() {
            return self.supervise(run, claim, manifest);
        }
        let ending = std::thread::scope(|scope| {
            let ((_running, ended), monitor) = (std::sync::mpsc::channel(), &run.monitor);
            scope.spawn(move || schedule.keep(&ended, monitor));
            self.supervise(run, claim, manifest)
        })?;
        match ending == Ending::CaughtUp && schedule.finish()? {
            true => self.supervise(run, claim, self.take_over(claim, Start::Resume, true)?),
            false => Ok(ending),
        }
    }

    fn supervise(&self, run: &Run, claim: &Claim, manifest: Manifest) -> Result<Ending> {
        let settings = &self.config.settings().pipeline;
        let (mut restarts, mut first) = (Restarts::default(), Some(manifest));
        loop {
            let began = Instant::now();
            let manifest =
                first.take().map_or_else(|| self.take_over(claim, Start::Resume, true), Ok);
            let error = match manifest.and_then(|manifest| self.attempt(run, claim, manifest)) {
                // A server restarts it from further out, where it is bound anew.
                Err(error) if self.freshet.service.is_none() => error,
                result => return result,
            };
            let delay = restarts.after(&error, began.elapsed(), settings);
            if !delay.is_some_and(|it| Restarts::wait(&run.name, &error, it, &run.monitor)) {
                return Err(error);
            }
            self.freshet
                .live
                .get(&run.name)
                .note_restart(error.to_string(), self.freshet.clock.now());
        }
    }

    pub(super) fn keeps_rejects(&self) -> bool {
        let may_refuse = self.targets.iter().any(|it| it.sink.may_refuse());
        self.plan.keeps_rejects(self.on_error)
            || (may_refuse && self.on_error == OnError::Quarantine)
    }

    fn attempt(&self, run: &Run, claim: &Claim, manifest: Manifest) -> Result<Ending> {
        let (freshet, settings) = (self.freshet, self.config.settings());
        for ((lake, name), shape) in &self.to_create {
            if freshet.wait(lake.table(name))?.is_none() {
                freshet.wait(lake.create(name, shape))?;
            }
        }
        let mut targets = self.targets.clone();
        if self.keeps_rejects() {
            targets.push(Target {
                dataset: None,
                name: REJECTS.into(),
                role: Role::Rejects,
                sink: freshet.lake.rejects_sink(),
                table: None,
                shape: None,
            });
        }
        // A server's pipelines share the memory, so the more there are, the less each may buffer.
        let limit = settings.pipeline.max_memory;
        let neighbours =
            freshet.cluster.get().map_or(0, |it| it.host.count()).max(freshet.live.all().len());
        let share = Size(limit.0 / neighbours.max(1) as u64).max(MIN_SHARE).min(limit);
        let memory = writer_memory(share);
        self.view.iter().try_for_each(|it| it.prepare(freshet, &claim.checkpoints, &manifest))?;
        let state_memory = settings.pipeline.max_memory.bytes() - memory;
        let intervals = self.targets.iter().filter_map(|it| it.sink.transaction_interval());
        let crew = self.shift.as_ref().and_then(|it| it.crew.lock().take());
        let is_first = crew.as_ref().is_none_or(|it| it.process == 0);
        let mut outputs = self.open(&targets, claim, &manifest, (memory, is_first))?;
        let job = Job {
            plan: &self.plan,
            rejects: outputs.split_off(self.targets.len()).pop(),
            outputs,
            view: self.view.as_ref().map(|it| it.feeder.clone()),
            sinks: if is_first { self.committers() } else { Default::default() },
            crew,
            may_owe: freshet.cluster.get().is_some(),
            policy: RejectPolicy {
                pipeline: run.name.as_str().into(),
                on_error: self.on_error,
                clock: freshet.clock.clone(),
                seen: None,
            },
            checkpoints: claim.checkpoints.clone(),
            replays: self.replays(&run.name, &manifest)?,
            manifest,
            checkpoint_timeout: settings.pipeline.checkpoint_timeout,
            pool: freshet.service.as_ref().map(|it| it.pool.clone()),
            parallelism: settings.pipeline.parallelism,
            checkpoint_interval: intervals.fold(settings.default_checkpoint_interval.0, Ord::min),
            state_memory: self
                .view
                .as_ref()
                .map_or(state_memory, |it| state_memory.min(it.state_memory.bytes())),
            spill_folder: settings.data_dir.join("spill"),
            mirror_memory: memory,
            owner: Arc::new(Running {
                name: run.name.clone(),
                writer: claim.writer,
                checkpoints: claim.checkpoints.clone(),
                meta: freshet.meta.clone(),
                runtime: freshet.around.runtime.clone(),
            }),
            until_caught_up: run.until_caught_up,
            is_preview: false,
            runtime: freshet.around.runtime.clone(),
        };
        match &self.view {
            Some(view) => view.run(freshet, job, &run.monitor),
            None => freshet_engine::run(job, &run.monitor),
        }
    }

    /// Opens each target. Writes that share a table share one opening, and so one commit.
    fn open(
        &self,
        targets: &[Target],
        claim: &Claim,
        manifest: &Manifest,
        (memory, is_first): (usize, bool),
    ) -> Result<Vec<Output>> {
        let workers = self.config.settings().pipeline.parallelism;
        let stored = targets
            .iter()
            .filter(|it| it.is_stored() && it.role != Role::Rejects)
            .counts_by(|it| &it.name);
        let share = memory / stored.values().sum::<usize>().max(1);
        let mut spare = HashMap::new();
        let open = |(index, target): (usize, &Target)| {
            let Target { name, sink, role, .. } = target.clone();
            if !is_first && !sink.is_divisible() {
                return Ok(Output { name, sink, writers: Vec::new() });
            }
            let mut writers: Vec<_> = spare.remove(&name).unwrap_or_default();
            if writers.is_empty() {
                let writes = stored.get(&name).copied().unwrap_or(1);
                let request = WriteRequest {
                    pipeline: Some(claim.name.into()),
                    changes: self.plan.changes().get(index).cloned().unwrap_or_default(),
                    replace: manifest.sinks.get(&name).is_some_and(|it| it.replace),
                    is_first: manifest.states.is_empty(),
                    writers: workers * writes,
                    memory: if role == Role::Rejects { memory / 8 } else { share * writes },
                };
                writers = self.ask(claim, &name, sink.open(&request))?;
            }
            spare.insert(name.clone(), writers.split_off(workers));
            Ok(Output { name, sink, writers })
        };
        targets.iter().enumerate().map(open).collect()
    }
}
