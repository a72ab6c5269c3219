//! The leader's side of a run: it chooses the members, starts it there or adopts it, and follows it to its end.

use std::time::{Duration, Instant};

use freshet_cluster::{Launcher, choose, shapes};
use freshet_config::Scheduler;
use freshet_core::{Cause, Error, Result};
use freshet_engine::{LOST_PEER, Monitor, Reflection};
use freshet_meta::{Deployment, Member, Placement, Role, State};
use futures::future::join_all;
use uuid::Uuid;

use super::Cluster;
use super::calls::{Call, Caller, Order};
use crate::Freshet;
use crate::pipeline::{self, Pipeline};

const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// In looks.
const GRAPH_INTERVAL: u64 = 10;

/// A run that is under way.
struct Followed {
    placement: Placement,
    callers: Vec<Caller>,
    is_adopted: bool,
}

enum End {
    /// As its first process has told.
    Ended(State),
    /// It goes on, for the next leader.
    LetGo,
    /// It may still be going somewhere.
    Broken(Error),
}

impl Cluster {
    /// Does for a pipeline what running it here would. One that has stopped for a member that drains goes on elsewhere.
    pub fn run(
        &self,
        freshet: &Freshet,
        pipeline: &Pipeline,
        deployment: &Deployment,
        monitor: &Monitor,
    ) -> Result<State> {
        let (name, parallelism) =
            (&deployment.name, pipeline.config().settings().pipeline.parallelism as u64);
        let wanted = Placement {
            pipeline: name.clone(),
            id: Uuid::nil(),
            version: deployment.version,
            parallelism,
            threads: 0,
            hosts: Vec::new(),
        };
        pipeline.ensure_streams()?;
        pipeline.release_streams(name)?;
        let mut adopted = freshet.one::<Placement>(name)?.and_then(|it| self.adopt(it, &wanted));
        let mut run = || loop {
            monitor.reflect(Reflection::default())?;
            let placed = adopted.take().map_or_else(
                || self.place(freshet, &wanted, pipeline.plan.can_span(), monitor),
                |it| Ok(Some(it)),
            )?;
            let Some(mut run) = placed else { return Ok(State::Stopped) };
            let end = freshet.wait(self.follow(freshet, &mut run, monitor));
            _ = monitor.reflect(Reflection::default());
            let ended = match end {
                End::LetGo => return Ok(State::Stopped),
                End::Ended(state) => Ok(state),
                End::Broken(error) => Err(error),
            };
            self.retire(freshet, &mut run, ended.is_err());
            let (state, error) = (
                ended.as_ref().map_or(State::Failed, |it| *it),
                ended.as_ref().err().map(Error::to_string),
            );
            freshet.announce("pipeline", name, &state.to_string(), error.as_deref());
            match ended {
                Ok(State::Stopped) if !monitor.is_stopping() => {}
                // What the last leader did to it meanwhile is no failure of this one's.
                Err(_) if run.is_adopted && !monitor.is_stopping() => {}
                ended => return ended,
            }
        };
        let ended = run();
        monitor.forget_reflection();
        ended
    }

    fn adopt(&self, found: Placement, wanted: &Placement) -> Option<Followed> {
        let roster = self.membership.roster();
        let callers = found
            .hosts
            .iter()
            .map(|it| roster.member(*it).cloned().map(Caller::new))
            .collect::<Option<Vec<_>>>()?;
        let fits = (found.version, found.parallelism) == (wanted.version, wanted.parallelism)
            && !callers.is_empty();
        fits.then_some(Followed { placement: found, callers, is_adopted: true })
    }

    /// Each that can take a run, with its free slots. A server has as many as it likes, and the emptiest comes first.
    fn room(&self, placed: &[Placement], except: &str) -> Vec<(Member, u64)> {
        let used = |member: &Member| {
            placed
                .iter()
                .filter(|it| it.pipeline != except && it.hosts.contains(&member.id))
                .map(|it| it.threads)
                .sum::<u64>()
        };
        let role = if self.scheduler == Scheduler::Embedded { Role::Server } else { Role::Worker };
        let free = |it: &Member| match role {
            Role::Server => {
                u64::from(u32::MAX) - 2 * used(it) - u64::from(it.id == self.membership.own.id)
            }
            Role::Worker => it.slots.saturating_sub(used(it)),
        };
        self.membership
            .available(role)
            .into_iter()
            .filter(|it| it.placement.is_none())
            .map(|it| (it.clone(), free(&it)))
            .collect()
    }

    pub fn has_room(&self, pipeline: &str, parallelism: u64) -> bool {
        self.launcher.is_some()
            || choose(
                &self.room(&self.membership.roster().census.placements, pipeline),
                parallelism,
                true,
            )
            .is_some()
    }

    /// `None` if it is told to stop meanwhile.
    fn place(
        &self,
        freshet: &Freshet,
        wanted: &Placement,
        can_span: bool,
        monitor: &Monitor,
    ) -> Result<Option<Followed>> {
        let mut placement = Placement { id: Uuid::new_v4(), ..wanted.clone() };
        let hosts = match &self.launcher {
            _ if monitor.is_stopping() => None,
            Some(launcher) => {
                self.launch(freshet, &**launcher, &mut placement, can_span, monitor)?
            }
            None => Some(self.assign(freshet, &mut placement, can_span)?),
        };
        let Some(hosts) = hosts else { return Ok(None) };
        tracing::info!(
            members = itertools::join(hosts.iter().map(|it| &it.name), ", "),
            threads = placement.threads,
            "placed"
        );
        let start = Call::Start(
            Order {
                placement: placement.clone(),
                hosts: hosts.clone(),
                has_users: freshet.has_users(),
            }
            .into(),
        );
        let mut run = Followed {
            placement,
            callers: hosts.into_iter().map(Caller::new).collect(),
            is_adopted: false,
        };
        for nth in 0..run.callers.len() {
            if let Err(error) = freshet.wait(run.callers[nth].call(&self.membership, &start)) {
                self.suspects.lock().insert(run.callers[nth].member.id, Instant::now());
                self.retire(freshet, &mut run, true);
                return Err(error);
            }
        }
        freshet.announce("pipeline", &wanted.pipeline, "started", None);
        Ok(Some(run))
    }

    /// Chooses among the members that there are, and stores the placement.
    fn assign(
        &self,
        freshet: &Freshet,
        placement: &mut Placement,
        can_span: bool,
    ) -> Result<Vec<Member>> {
        freshet.wait(self.membership.refresh());
        let (mut suspects, patience) =
            (self.suspects.lock(), freshet.config.settings().cluster.heartbeat_timeout.0);
        suspects.retain(|_, it| it.elapsed() < patience);
        let mut room = self.room(&freshet.all(&[])?, &placement.pipeline);
        room.retain(|it| !suspects.contains_key(&it.0.id));
        let (hosts, threads) = choose(&room, placement.parallelism, can_span).ok_or_else(|| {
            let free = room.iter().map(|it| it.1).sum::<u64>();
            Error::unavailable(format!(
                "it waits for {} slots, in equal shares, and the members that answer have {free} free",
                placement.parallelism
            ))
            .with_help("start another `freshet worker`, or rescale it")
        })?;
        (placement.hosts, placement.threads) = (hosts.iter().map(|it| it.id).collect(), threads);
        freshet.put(placement).map(|()| hosts)
    }

    /// Starts workers for it, and waits for them to join.
    fn launch(
        &self,
        freshet: &Freshet,
        launcher: &dyn Launcher,
        placement: &mut Placement,
        can_span: bool,
        monitor: &Monitor,
    ) -> Result<Option<Vec<Member>>> {
        let parallelism = if can_span {
            placement.parallelism
        } else {
            placement.parallelism.min(launcher.slots())
        };
        let shape = shapes(parallelism)
            .find(|it| it.threads <= launcher.slots())
            .ok_or_else(|| Error::internal("a run has no shape"))?;
        placement.threads = shape.threads;
        freshet.put(placement)?;
        freshet.wait(launcher.launch(placement, shape.processes))?;
        let (began, patience, mut hindrance) =
            (Instant::now(), freshet.config.settings().controller.startup_timeout, None);
        for look in (0..).take_while(|_| !monitor.is_stopping()) {
            let mut hosts = self.membership.roster().census.members.clone();
            hosts.retain(|it| it.placement == Some(placement.id));
            if let Some(other) = hosts.iter().find(|it| it.version != hosts[0].version) {
                return Err(Error::failed(format!(
                    "its workers run Freshet {} and {}",
                    hosts[0].version, other.version
                )));
            } else if hosts.len() >= shape.processes {
                placement.hosts = hosts.iter().map(|it| it.id).collect();
                return freshet.put(placement).map(|()| Some(hosts));
            } else if began.elapsed() > patience.0 {
                _ = freshet.wait(freshet.meta.unplace(placement.id));
                let why = hindrance.map(|it| format!(": {it}")).unwrap_or_default();
                return Err(Error::unavailable(format!(
                    "{} of its {} workers have joined within {patience}{why}",
                    hosts.len(),
                    shape.processes
                ))
                .with_help("if they only need longer, raise `controller.startup-timeout`"));
            } else if look % GRAPH_INTERVAL == 0 {
                hindrance = freshet.wait(launcher.look(placement))?;
            }
            self.membership.hurry();
            std::thread::sleep(LOOK_INTERVAL);
        }
        Ok(None)
    }

    async fn follow(&self, freshet: &Freshet, run: &mut Followed, monitor: &Monitor) -> End {
        let (placement, patience) =
            (run.placement.id, freshet.config.settings().cluster.heartbeat_timeout.0);
        let (mut heard, mut is_moving, mut echo) =
            (vec![Instant::now(); run.callers.len()], false, None::<(Error, Instant)>);
        let (mut look, own) = (0, self.membership.own.id);
        loop {
            let is_ours =
                self.scheduler == Scheduler::Process || run.placement.hosts.contains(&own);
            if self.membership.is_draining() && !is_ours {
                return End::LetGo;
            }
            let call = Call::Look {
                placement,
                stops: is_moving || monitor.is_stopping(),
                wants_graph: look % GRAPH_INTERVAL == 0,
            };
            let reports =
                join_all(run.callers.iter_mut().map(|it| it.call(&self.membership, &call))).await;
            let roster = self.membership.roster();
            for (nth, report) in reports.into_iter().enumerate() {
                let member = &run.callers[nth].member;
                let report = match report {
                    Ok(Some(report)) => report,
                    Ok(None) => {
                        return End::Broken(Error::unavailable(format!(
                            "the member {} no longer has it",
                            member.name
                        )));
                    }
                    Err(error)
                        if error.cause() == Some(Cause::Missing)
                            || heard[nth].elapsed() > patience
                            || roster.member(member.id).is_none() =>
                    {
                        tokio::task::block_in_place(|| {
                            self.suspects.lock().insert(member.id, Instant::now())
                        });
                        return End::Broken(Error::unavailable(error));
                    }
                    Err(_) => continue,
                };
                heard[nth] = Instant::now();
                if report.is_draining && !std::mem::replace(&mut is_moving, true) {
                    self.membership.hurry();
                }
                if nth == 0
                    && let Err(error) = monitor.reflect(report.reflection)
                {
                    return End::Broken(error);
                }
                match report.ended {
                    Some(Ok(state)) if nth == 0 => return End::Ended(state),
                    // The process that has the cause may tell of it a moment later.
                    Some(Err(error)) if error.to_string().contains(LOST_PEER) => {
                        _ = echo.get_or_insert((error, Instant::now()))
                    }
                    Some(Err(error)) => return End::Broken(error),
                    _ => {}
                }
            }
            if let Some((error, _)) = echo.take_if(|it| it.1.elapsed() > LOOK_INTERVAL * 10) {
                return End::Broken(error);
            }
            look += 1;
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
    }

    /// Ends what is left of a run. If a step fails, the next run's placement and its first checkpoint do the same.
    fn retire(&self, freshet: &Freshet, run: &mut Followed, may_go_on: bool) {
        let (name, call) = (&run.placement.pipeline, Call::Abandon(run.placement.id));
        let brief = LOOK_INTERVAL * 5;
        let calls = run.callers.iter_mut().map(|it| async {
            tokio::time::timeout(brief, it.call(&self.membership, &call)).await
        });
        let is_told = matches!(freshet.wait(join_all(calls)).first(), Some(Ok(Ok(_))));
        let retire = || {
            freshet.wait(freshet.meta.unplace(run.placement.id))?;
            if may_go_on && !is_told {
                let checkpoints = pipeline::checkpoints(
                    freshet,
                    &freshet.config.settings().checkpoint_url,
                    name,
                )?;
                let key = [self.membership.own.id.to_string().into()];
                let confirm = async || {
                    freshet
                        .meta
                        .get::<Member>(&key)
                        .await?
                        .map(drop)
                        .ok_or_else(freshet_meta::expelled)
                };
                freshet.wait(checkpoints.fence(confirm))?;
            }
            Ok(())
        };
        retire().unwrap_or_else(
            |error: Error| tracing::warn!(%error, "could not end what is left of its run"),
        );
    }
}
