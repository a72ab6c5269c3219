//! Stopping, starting and otherwise changing a deployed pipeline, one change at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use freshet_core::{Cause, Error, Result};
use freshet_meta::{Deployment, Start, State};
use freshet_sql::command::PipelineAction;

use super::supervisor::{follow, settle};
use super::{reset, versions};
use crate::batch::Batch;
use crate::locks::{CHANGES, Lock};
use crate::pipeline::{self, Live, check_name};
use crate::{Freshet, Reply, usage};

/// How long a change waits to see its pipeline run, so that its tables are there when it returns.
const START_PATIENCE: Duration = Duration::from_secs(3);
/// How long one that has been abandoned is given to end.
const END_PATIENCE: Duration = Duration::from_secs(5);

/// A pipeline that nobody else can change meanwhile.
pub(super) struct Held<'a> {
    pub freshet: &'a Arc<Freshet>,
    pub name: &'a str,
    pub live: &'a Live,
}

pub(super) fn hold<T>(
    freshet: &Arc<Freshet>,
    name: &str,
    change: impl FnOnce(&Held) -> Result<T>,
) -> Result<T> {
    freshet.service()?;
    check_name("pipeline", name)?;
    let live = freshet.live.get(name);
    let (_alone, _no_backup) =
        (live.changing.lock(), Lock::shared(&freshet.config.settings().data_dir, CHANGES)?);
    change(&Held { freshet, name, live: &live })
}

impl Held<'_> {
    pub fn deployment(&self) -> Result<Deployment> {
        self.freshet.one(self.name)?.ok_or_else(|| {
            let found = pipeline::find(self.freshet, self.name)
                .and_then(|it| pipeline::script_of(self.freshet, &it));
            found.err().unwrap_or_else(|| pipeline::missing(self.freshet, self.name))
        })
    }

    /// Lets it take a last checkpoint, does the work, and then makes it be as its deployment says,
    /// whether or not the work went well.
    pub fn at_rest<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.freshet.one::<Deployment>(self.name)?;
        self.halt()?;
        let done = work();
        // If the database has gone meanwhile, the pipeline waits for it, and then reads what it says.
        let after = self
            .freshet
            .one::<Deployment>(self.name)
            .or_else(|error| before.map(Some).ok_or(error));
        let followed = after.and_then(|found| match found {
            Some(deployment) => {
                versions::prune(self.freshet, &deployment);
                let registered = self.freshet.register_view(&deployment);
                follow(self.freshet, &deployment).and(registered)
            }
            None => {
                self.live.forget();
                Ok(())
            }
        });
        let (deadline, is_starting) = (Instant::now() + START_PATIENCE, || {
            self.live
                .observe(self.name, self.freshet)
                .is_some_and(|it| it.state == State::Starting && it.error.is_none())
        });
        while is_starting() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        done.and_then(|it| followed.map(|()| it))
    }

    fn halt(&self) -> Result<()> {
        self.live.monitor.stop();
        if !self.live.wait_for_end(self.freshet.config.settings().drain_timeout.0) {
            self.live.monitor.abandon();
        }
        if !self.live.wait_for_end(END_PATIENCE) {
            return Err(Error::unavailable(format!(
                "{} is stopping, but still waits for a source or a sink",
                self.name
            ))
            .with_help("try again once it has stopped, or start it then")
            .because(Cause::Conflict));
        }
        self.live.monitor.renew();
        Ok(())
    }

    /// Makes `next` count. One that had failed or finished runs again; one that was stopped stays so.
    pub fn switch(&self, next: Deployment) -> Result<()> {
        let state = if next.state == State::Stopped { State::Stopped } else { State::Running };
        let next = Deployment { state, error: None, ..next };
        self.freshet.put(&next)?;
        settle(self.freshet, next, None).map(|_| ()).map_err(|it| {
            it.context("the change is stored, and is finished when the pipeline next starts")
        })
    }

    /// Its deployment, with the beginning done that it still owed.
    pub fn settled(&self) -> Result<Deployment> {
        settle(self.freshet, self.deployment()?, None)
    }

    pub fn rescale(&self, parallelism: Option<u64>) -> Result<()> {
        self.freshet.config_with(parallelism)?;
        self.at_rest(|| self.freshet.put(&Deployment { parallelism, ..self.deployment()? }))
    }

    fn set_state(&self, state: State) -> Result<()> {
        self.freshet.put(&Deployment { state, error: None, ..self.deployment()? })
    }
}

/// One whose drop is cut short must not run again. One whose drop is refused goes on.
pub(super) fn drop(held: &Held, force: bool) -> Result<()> {
    held.at_rest(|| {
        let before = held.deployment()?;
        held.set_state(State::Stopped)?;
        pipeline::drop(held.freshet, held.name, force).or_else(|error| {
            held.freshet
                .one::<Deployment>(held.name)?
                .iter()
                .try_for_each(|_| held.freshet.put(&before))?;
            Err(error)
        })
    })
}

/// Does one of the actions that change a deployed pipeline.
pub(crate) fn act(
    batch: &Batch,
    name: &str,
    action: &PipelineAction,
    reply: &mut dyn Reply,
) -> Result<()> {
    use PipelineAction as P;
    let freshet = batch.freshet;
    hold(freshet, name, |held| {
        let deployment = held.deployment()?;
        match action {
            P::Start if held.live.is_going() && !held.live.monitor.is_stopping() => Ok(()),
            P::Start | P::Restart => held.at_rest(|| held.set_state(State::Running)),
            // It is noted first too, in case the server ends before the pipeline does.
            P::Stop => held
                .set_state(State::Stopped)
                .and_then(|()| held.at_rest(|| held.set_state(State::Stopped))),
            P::Rescale(workers) => held.rescale(Some(*workers)),
            P::Reset(how) => {
                reset(held, &deployment, how, (batch.call.user, batch.call.actor), reply)
            }
            P::Savepoint(name) => versions::save(held, name),
            P::DropSavepoint(name) => versions::drop_savepoint(held, name),
            P::Rollback(to) => versions::roll_back(held, deployment, to, reply),
            P::Replay(query) => {
                let mended = pipeline::mended(batch, query.as_ref())?;
                held.at_rest(|| {
                    let deployment = held.settled()?;
                    let pipeline =
                        freshet.bind_version(&deployment, deployment.version, Start::Resume)?;
                    // Records of one's own reach all that the pipeline writes.
                    let mut rights =
                        pipeline.actor().used().into_iter().filter(|_| query.is_some());
                    rights.try_for_each(|it| batch.call.actor.check(it.privilege, &it.on))?;
                    pipeline.replay(name, mended, batch, reply)?;
                    held.switch(deployment)
                })
            }
            P::Drop { force, .. } => {
                if freshet.stored_view(name)?.is_some() {
                    usage::refuse(
                        &usage::of_pinned(freshet, crate::scope::RELATION, name)?,
                        usage::MATERIALIZED,
                    )?;
                }
                drop(held, *force)
            }
            _ => Err(Error::internal("this action changes no pipeline")),
        }
    })
}
