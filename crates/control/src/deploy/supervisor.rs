//! The thread that looks after one pipeline: it binds it, runs it, and does both again after a failure.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use freshet_config::PipelineSettings;
use freshet_core::{Cause, Error, Result};
use freshet_engine::{Ending, Monitor};
use freshet_meta::{Deployment, Start, State};
use freshet_state::Totals;

use super::{Held, hold};
use crate::pipeline::{Live, Restarts, missing};
use crate::{Freshet, Reply, Run, STACK_BYTES, Script};

/// Starts those that were running when the server last was, and finishes the others' changes.
pub(crate) fn resume(freshet: &Arc<Freshet>) -> Result<()> {
    let deployments = freshet.all::<Deployment>(&[])?;
    // Those that read a view must find it.
    deployments.iter().try_for_each(|it| freshet.register_view(it))?;
    for deployment in deployments {
        if deployment.state != State::Running && freshet.views.get(&deployment.name).is_some() {
            let (freshet, name) = (freshet.clone(), deployment.name.clone());
            thread().spawn(move || {
                let restore =
                    |held: &Held| Ok((!held.live.is_going()).then(|| freshet.first_restore(&name)));
                hold(&freshet, &name, restore)
            })?;
        }
        follow(freshet, &deployment)?;
        if deployment.state == State::Stopped && deployment.beginning.is_some() {
            let (freshet, name) = (freshet.clone(), deployment.name);
            thread().spawn(move || {
                let finish = |held: &Held| if held.live.is_going() { Ok(()) } else { held.settled().map(drop) };
                hold(&freshet, &name, finish).unwrap_or_else(
                    |error| tracing::warn!(pipeline = name, %error, "could not finish its last change"),
                );
            })?;
        }
    }
    Ok(())
}

/// In the background. One that the workers have no room for stays as it is.
pub(crate) fn rescale_by_itself(freshet: &Arc<Freshet>, name: &str, workers: u64) {
    let (freshet, name) = (freshet.clone(), name.to_owned());
    let rescale = move || {
        let change = |held: &Held| {
            let has_room = freshet.cluster.get().is_none_or(|it| it.has_room(&name, workers));
            if !has_room
                || held.deployment()?.parallelism == Some(workers)
                || freshet.allow_writes(true).is_err()
            {
                return Ok(());
            }
            tracing::info!(pipeline = name, workers, "is rescaled to follow its lag");
            held.rescale(Some(workers))
        };
        hold(&freshet, &name, change).unwrap_or_else(
            |error| tracing::warn!(pipeline = name, %error, "could not be rescaled"),
        );
    };
    _ = thread().spawn(rescale);
}

fn thread() -> std::thread::Builder {
    std::thread::Builder::new().name("pipeline".into()).stack_size(STACK_BYTES)
}

/// Makes a pipeline that is at rest be as `deployment` says.
pub(super) fn follow(freshet: &Arc<Freshet>, deployment: &Deployment) -> Result<()> {
    let (name, live) = (deployment.name.clone(), freshet.live.get(&deployment.name));
    let follows = freshet.version(&name, deployment.version).is_ok_and(|it| it.uses.follows);
    if deployment.state != State::Running {
        live.set(deployment.state, deployment.error.clone(), follows);
        return Ok(());
    }
    live.monitor.renew();
    live.set(State::Starting, None, follows);
    let (freshet, own) = (freshet.clone(), live.clone());
    let look_after = move || {
        let _span = tracing::error_span!("server", pipeline = name).entered();
        freshet.first_restore(&name);
        let (state, error) = keep_running(&freshet, &name, &own);
        let error = error.map(|it| it.to_string().replace('\0', " "));
        // One that was told to stop has been noted by whoever told it, or is to resume.
        if state != State::Stopped {
            let noted = freshet.one::<Deployment>(&name).and_then(|found| match found {
                Some(it) if it.state == State::Running => {
                    freshet.put(&Deployment { state, error: error.clone(), ..it })
                }
                _ => Ok(()),
            });
            noted.unwrap_or_else(
                |error| tracing::warn!(%error, "could not record that it has {state}"),
            );
        }
        own.set(state, error, follows);
    };
    let failed = |error: &std::io::Error| live.set(State::Failed, Some(error.to_string()), follows);
    Ok(thread().spawn(look_after).map(drop).inspect_err(failed)?)
}

fn keep_running(freshet: &Freshet, name: &str, live: &Live) -> (State, Option<Error>) {
    let (mut restarts, mut settings) =
        (Restarts::on_server(), freshet.config.settings().pipeline.clone());
    loop {
        let began = Instant::now();
        let ended = catch_unwind(AssertUnwindSafe(|| attempt(freshet, name, live, &mut settings)));
        let error = match ended.unwrap_or_else(|panic| Err(Error::panicked(&*panic))) {
            Ok(state) => {
                tracing::info!("{state}");
                return (state, None);
            }
            Err(error)
                if freshet.views.get(name).is_some()
                    && error.help().is_some_and(|it| it.contains("--reset")) =>
            {
                Error::new(
                    error.kind(),
                    format!("{error}; `ALTER PIPELINE {name} RESET` computes the view anew"),
                )
            }
            Err(error) => crate::explain_denial(error, &freshet.config.settings().data_dir),
        };
        if live.monitor.is_stopping() {
            tracing::warn!(%error, "stopped without a last checkpoint");
            return (State::Stopped, None);
        }
        // No restart gives its owner a right back.
        let is_denied = freshet.has_users() && error.cause() == Some(Cause::Denied);
        let Some(delay) = restarts.after(&error, began.elapsed(), &settings).filter(|_| !is_denied)
        else {
            tracing::error!(%error, help = error.help(), "failed");
            return (State::Failed, Some(error));
        };
        live.note_restart(error.to_string(), freshet.clock.now());
        if !Restarts::wait(name, &error, delay, &live.monitor) {
            return (State::Stopped, None);
        }
    }
}

/// Leaves the script's own `settings`, once it is bound.
fn attempt(
    freshet: &Freshet,
    name: &str,
    live: &Live,
    settings: &mut PipelineSettings,
) -> Result<State> {
    let deployment = freshet.one::<Deployment>(name)?.ok_or_else(|| missing(freshet, name))?;
    if deployment.state == State::Stopped {
        return Ok(State::Stopped);
    }
    let deployment = settle(freshet, deployment, Some(&live.monitor))?;
    let pipeline = freshet.bind_version(&deployment, deployment.version, Start::Resume)?;
    settings.clone_from(&pipeline.config().settings().pipeline);
    *live.settings.lock() = Some(settings.clone());
    let (script, monitor) = (&Script::default(), live.monitor.clone());
    let run =
        Run { script, name: name.into(), start: Start::Resume, until_caught_up: false, monitor };
    let (mut outcome, monitor) = (Outcome(State::Stopped), live.monitor.clone());
    let _watch = pipeline.actor().watch(move |error| monitor.fail(error.context("its owner")));
    match freshet.cluster.get() {
        Some(cluster) if !pipeline.needs_leader() => {
            cluster.run(freshet, &pipeline, &deployment, &live.monitor)
        }
        _ => pipeline.run(&run, &mut outcome).map(|()| outcome.0),
    }
}

/// Carries out the beginning that has been decided for it, if there is one.
pub(super) fn settle(
    freshet: &Freshet,
    deployment: Deployment,
    monitor: Option<&Monitor>,
) -> Result<Deployment> {
    let Some(beginning) = deployment.beginning else { return Ok(deployment) };
    let pipeline = freshet.bind_version(&deployment, deployment.version, beginning.start)?;
    pipeline.begin(&deployment.name, beginning, monitor)?;
    // It may have been told to stop meanwhile.
    let latest = freshet.one::<Deployment>(&deployment.name)?.unwrap_or(deployment);
    let settled = Deployment { beginning: None, ..latest };
    freshet.put(&settled).map(|()| settled)
}

/// How a run has ended.
pub(crate) struct Outcome(pub State);

impl Reply for Outcome {
    fn rows(
        &mut self,
        _: SchemaRef,
        _: &mut dyn Iterator<Item = Result<RecordBatch>>,
    ) -> Result<()> {
        Err(Error::internal("a pipeline gave an answer"))
    }

    fn summary(&mut self, _: Totals, ending: Option<Ending>) {
        if ending == Some(Ending::Finished) {
            self.0 = State::Finished;
        }
    }
}
