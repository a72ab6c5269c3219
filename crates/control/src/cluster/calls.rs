//! What the leader asks of a member about a run, and the answers. Any call may be repeated.

use std::sync::Arc;
use std::time::Duration;

use freshet_cluster::Membership;
use freshet_cluster::wire::{self, Line, Purpose};
use freshet_core::{Error, Result};
use freshet_engine::Reflection;
use freshet_meta::{Member, Placement, State};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Freshet;

const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    Start(Box<Order>),
    Look {
        placement: Uuid,
        stops: bool,
        wants_graph: bool,
    },
    /// Without a last checkpoint.
    Abandon(Uuid),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub placement: Placement,
    /// In the order of their processes.
    pub hosts: Vec<Member>,
    pub has_users: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub reflection: Reflection,
    pub is_draining: bool,
    pub ended: Option<Result<State>>,
}

/// The leader's connection to one member.
pub struct Caller {
    pub member: Member,
    line: Option<Line>,
}

impl Caller {
    pub fn new(member: Member) -> Self {
        Self { member, line: None }
    }

    /// `None` if that member doesn't have the run.
    pub async fn call(&mut self, own: &Membership, call: &Call) -> Result<Option<Report>> {
        let mut line = match self.line.take() {
            Some(line) => line,
            None => own.wire.dial(&self.member, Purpose::Calls).await?,
        };
        let exchange = async {
            wire::send(&mut line, call).await?;
            wire::receive(&mut line).await
        };
        let report = tokio::time::timeout(PATIENCE, exchange)
            .await
            .unwrap_or_else(|_| Err(Error::unavailable("it gave no answer in time")));
        report
            .inspect(|_| self.line = Some(line))
            .map_err(|it| it.context(format!("the member {}", self.member.name)))
    }
}

pub async fn answer(freshet: Arc<Freshet>, mut line: Line) -> Result<()> {
    let cluster = freshet.cluster()?;
    loop {
        let (placement, wants_graph) = match wire::receive(&mut line).await? {
            Call::Start(order) => (cluster.host.start(&freshet, *order), false),
            Call::Look { placement, stops, wants_graph } => {
                cluster.host.task(placement).filter(|_| stops).inspect(|it| it.monitor.stop());
                (placement, wants_graph)
            }
            Call::Abandon(placement) => {
                cluster.host.task(placement).inspect(|it| it.abandon());
                (placement, false)
            }
        };
        let report = cluster.host.task(placement).map(|task| {
            // This takes locks that a source may hold while it waits for the runtime.
            let reflect = || task.monitor.reflection(wants_graph.then(|| freshet.clock.now()));
            let (ended, reflection) = (task.ended(), tokio::task::block_in_place(reflect));
            Report { reflection, is_draining: cluster.membership.is_draining(), ended }
        });
        wire::send(&mut line, &report).await?;
    }
}
