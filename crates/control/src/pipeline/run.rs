//! Runs a pipeline, and restarts it from its last checkpoint after a failure that may pass.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::BackoffBuilder;
use freshet_core::retry::backoff;
use freshet_core::sink::WriteRequest;
use freshet_core::time::Micros;
use freshet_core::{ErrorKind, Result};
use freshet_engine::{Ending, Job, Monitor, Output};
use freshet_eval::RejectPolicy;
use freshet_meta::PipelineRecord;
use freshet_state::Manifest;
use freshet_state::recovery::Role;
use itertools::Itertools;
use uuid::Uuid;

use super::journals::Running;
use super::records::{self, Lock};
use super::start::{Claim, Start};
use super::{Pipeline, writer_memory};
use crate::mirror::Schedule;
use crate::target::{REJECTS, Target};
use crate::{Reply, Script};

pub struct Run<'a> {
    pub script: &'a Script,
    pub name: String,
    pub start: Start,
    /// Stop once all that existed at the start is committed.
    pub until_caught_up: bool,
    pub monitor: Monitor,
}

impl Pipeline<'_> {
    pub fn run(&self, run: &Run, reply: &mut dyn Reply) -> Result<()> {
        let (freshet, url) = (self.freshet, &self.config.settings().checkpoint_url);
        let claim = Claim {
            name: &run.name,
            checkpoints: records::checkpoints(freshet, url, &run.name)?,
            writer: Uuid::new_v4(),
        };
        let _lock = Lock::shared(freshet, &run.name)?;
        let manifest = self.take_over(&claim, run.start, false)?;
        let mut record = PipelineRecord {
            name: run.name.clone(),
            run: claim.writer.to_string(),
            script: self.path.clone(),
            working_dir: freshet.around.working_dir.display().to_string(),
            checkpoint_url: url.clone(),
            state: records::RUNNING.into(),
            error: None,
            started_at: freshet.clock.now(),
            ended_at: None,
        };
        freshet.wait(freshet.meta.record(&record))?;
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

        let result = self.verified(run, &claim, manifest, record.started_at);
        reply.summary(run.monitor.progress().totals, result.as_ref().ok().copied());
        let state = match &result {
            Ok(Ending::Finished) => records::FINISHED,
            Ok(_) => records::STOPPED,
            Err(error) if error.kind() == ErrorKind::Closed => records::STOPPED,
            Err(_) => records::FAILED,
        };
        record.error =
            result.as_ref().err().filter(|_| state == records::FAILED).map(ToString::to_string);
        (record.state, record.ended_at) = (state.into(), Some(freshet.clock.now()));
        let recorded = freshet.wait(freshet.meta.record(&record));
        result.and(recorded)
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
        let budget = || backoff(settings.allowed_restarts.try_into().unwrap_or(usize::MAX)).build();
        let (mut delays, mut first) = (budget(), Some(manifest));
        loop {
            let began = Instant::now();
            let manifest =
                first.take().map_or_else(|| self.take_over(claim, Start::Resume, true), Ok);
            let error = match manifest.and_then(|manifest| self.attempt(run, claim, manifest)) {
                Err(error) if error.kind() == ErrorKind::Unavailable => error,
                result => return result,
            };
            if began.elapsed() >= settings.healthy_duration.0 {
                delays = budget();
            }
            let Some(delay) = delays.next() else { return Err(error) };
            tracing::warn!(pipeline = run.name, %error, ?delay, "restarting from the last checkpoint");
            let resume = Instant::now() + delay;
            while Instant::now() < resume && !run.monitor.is_stopping() {
                std::thread::sleep(Duration::from_millis(10));
            }
            if run.monitor.is_stopping() {
                return Err(error);
            }
        }
    }

    fn attempt(&self, run: &Run, claim: &Claim, manifest: Manifest) -> Result<Ending> {
        let (freshet, settings) = (self.freshet, self.config.settings());
        for (name, shape) in &self.to_create {
            if freshet.wait(freshet.lake.table(name))?.is_none() {
                freshet.wait(freshet.lake.create(name, shape))?;
            }
        }
        let mut targets = self.targets.clone();
        if self.plan.keeps_rejects(self.on_error) {
            targets.push(Target {
                name: REJECTS.into(),
                role: Role::Rejects,
                sink: freshet.lake.rejects_sink(),
                table: None,
                shape: None,
            });
        }
        let memory = writer_memory(settings.pipeline.max_memory);
        let mut outputs = self.open(&targets, run, &manifest, memory)?;
        let job = Job {
            plan: &self.plan,
            rejects: outputs.split_off(self.targets.len()).pop(),
            outputs,
            sinks: self.committers(),
            policy: RejectPolicy {
                pipeline: run.name.as_str().into(),
                on_error: self.on_error,
                clock: freshet.clock.clone(),
                seen: None,
            },
            checkpoints: claim.checkpoints.clone(),
            manifest,
            parallelism: settings.pipeline.parallelism,
            checkpoint_interval: settings.default_checkpoint_interval.0,
            state_memory: settings.pipeline.max_memory.bytes() - memory,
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
            runtime: freshet.around.runtime.clone(),
        };
        freshet_engine::run(job, &run.monitor)
    }

    /// Opens each target. Writes that share a table share one opening, and so one commit.
    fn open(
        &self,
        targets: &[Target],
        run: &Run,
        manifest: &Manifest,
        memory: usize,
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
            let mut writers: Vec<_> = spare.remove(&name).unwrap_or_default();
            if writers.is_empty() {
                let writes = stored.get(&name).copied().unwrap_or(1);
                let request = WriteRequest {
                    pipeline: Some(run.name.clone()),
                    changes: self.plan.changes().get(index).cloned().unwrap_or_default(),
                    replace: manifest.sinks.get(&name).is_some_and(|it| it.replace),
                    writers: workers * writes,
                    memory: if role == Role::Rejects { memory / 8 } else { share * writes },
                };
                writers = self.freshet.wait(sink.open(&request))?;
            }
            spare.insert(name.clone(), writers.split_off(workers));
            Ok(Output { name, sink, writers })
        };
        targets.iter().enumerate().map(open).collect()
    }
}
