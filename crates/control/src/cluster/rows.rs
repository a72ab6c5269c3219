//! The cluster's members, as rows.

use freshet_core::Result;
use freshet_meta::{Member, Placement, Role};
use itertools::Itertools;

use crate::Freshet;
use crate::rows::{At, rows};

rows! {
    /// A server or a worker of the cluster. A single node has none.
    pub struct WorkerRow {
        name: String,
        /// `leader`, `server` or `worker`.
        role: &'static str,
        /// `alive`, `draining`, or `silent` once it has missed three heartbeats.
        state: &'static str,
        /// Where other members reach it.
        address: String,
        version: String,
        /// NULL for a server, which has no limit.
        slots: Option<u64>,
        slots_used: u64,
        /// Those that run on it, or of which a part does, with commas between.
        pipelines: String,
        started_at: At,
        heartbeat_at: At,
    }
}

pub(crate) fn workers(freshet: &Freshet) -> Result<Vec<WorkerRow>> {
    if !freshet.config.is_cluster() {
        return Ok(Vec::new());
    }
    let settings = &freshet.config.settings().cluster;
    let now = freshet.wait(freshet.meta.pulse().beat(
        uuid::Uuid::nil(),
        false,
        settings.heartbeat_timeout.0,
    ));
    // While the database is away, a member knows what it last heard.
    let census = now.or_else(|error| {
        freshet.cluster.get().map(|it| (*it.membership.roster().census).clone()).ok_or(error)
    })?;
    let unplaced = freshet
        .observe()
        .into_iter()
        .filter(|own| census.placements.iter().all(|it| it.pipeline != own.name));
    let unplaced =
        unplaced.filter_map(|it| Some((it.name, it.metrics?.workers as u64))).collect_vec();
    let row = |member: &Member| {
        let (leads, is_on) =
            (census.leader == Some(member.id), |it: &&Placement| it.hosts.contains(&member.id));
        let placed =
            census.placements.iter().filter(is_on).map(|it| (it.pipeline.clone(), it.threads));
        let all = placed.chain(unplaced.iter().filter(|_| leads).cloned()).sorted().collect_vec();
        WorkerRow {
            name: member.name.clone(),
            role: match member.role {
                Role::Server if leads => "leader",
                Role::Server => "server",
                Role::Worker => "worker",
            },
            state: match member.is_draining {
                _ if census.now - member.beat_at
                    > freshet_core::time::micros(settings.heartbeat_interval.0 * 3) =>
                {
                    "silent"
                }
                true => "draining",
                false => "alive",
            },
            address: member.address.clone(),
            version: member.version.clone(),
            slots: (member.role == Role::Worker).then_some(member.slots),
            slots_used: all.iter().map(|it| it.1).sum(),
            pipelines: all.iter().map(|it| &it.0).join(", "),
            started_at: At(member.started_at),
            heartbeat_at: At(member.beat_at),
        }
    };
    Ok(census.members.iter().map(row).collect())
}
