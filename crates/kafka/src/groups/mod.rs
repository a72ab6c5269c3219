//! Consumer groups, by the classic protocol: members join, one of them assigns, and all fetch their shares.
//!
//! Nothing runs in the background. A group's clock is looked at by each request, and by those that wait.

mod group;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::time::Duration;

use freshet_core::{Error, ErrorKind, Result};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::*;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use self::group::{Group, Joiner};
use crate::{Call, NO_TRANSACTIONS, NODE, text};

const MAX_GROUPS: usize = 10_000;
/// How often a request that waits looks at its group's clock.
const TICK: Duration = Duration::from_millis(100);

/// Those that have members.
#[derive(Default)]
pub struct Groups(Mutex<HashMap<String, Group>>);

impl Groups {
    pub fn with<T>(&self, name: &str, work: impl FnOnce(&mut Group, Instant) -> T) -> T {
        let (mut all, now) = (self.0.lock(), Instant::now());
        let group = all.entry(name.into()).or_default();
        group.tick(now);
        let outcome = work(group, now);
        if group.is_empty() {
            all.remove(name);
        }
        outcome
    }

    pub fn names(&self) -> Vec<String> {
        let mut all = self.0.lock();
        all.retain(|_, group| {
            group.tick(Instant::now());
            !group.is_empty()
        });
        all.keys().cloned().collect()
    }

    pub fn describe(&self, name: &str) -> Option<DescribedGroup> {
        self.with(name, |group, _| group.describe()).map(|it| it.with_group_id(text(name).into()))
    }

    fn has_room(&self, name: &str) -> bool {
        let is_there =
            |all: &HashMap<String, Group>| all.len() < MAX_GROUPS || all.contains_key(name);
        let has_room = is_there(&self.0.lock());
        has_room || self.names().len() < MAX_GROUPS
    }
}

impl Call {
    async fn wait<T>(&self, group: &str, mut answer: oneshot::Receiver<T>) -> Result<T> {
        let ended = || Error::new(ErrorKind::Closed, "the connection has ended");
        loop {
            match timeout(TICK, &mut answer).await {
                Ok(answer) => return answer.map_err(|_| ended()),
                Err(_) if self.ending.is_cancelled() => return Err(ended()),
                Err(_) => self.kafka.groups.with(group, |_, _| {}),
            }
        }
    }
}

pub async fn find_coordinator(
    call: Call,
    asked: FindCoordinatorRequest,
) -> Result<FindCoordinatorResponse> {
    let (host, port) = &call.client.advertised;
    let own = match asked.key_type {
        0 => Coordinator::default()
            .with_node_id(NODE)
            .with_host(text(host))
            .with_port((*port).into())
            .with_error_message(None),
        kind => {
            // Clients give up at once on this code, and show the message.
            let (code, why) = if kind == 1 {
                (Code::TransactionalIdAuthorizationFailed, NO_TRANSACTIONS)
            } else {
                (Code::InvalidRequest, "only groups have a coordinator")
            };
            Coordinator::default()
                .with_node_id(BrokerId(-1))
                .with_port(-1)
                .with_error_code(code.code())
                .with_error_message(Some(why.into()))
        }
    };
    let response = FindCoordinatorResponse::default();
    Ok(match call.version {
        4.. => response.with_coordinators(
            asked.coordinator_keys.into_iter().map(|it| own.clone().with_key(it)).collect(),
        ),
        _ => response
            .with_node_id(own.node_id)
            .with_host(own.host)
            .with_port(own.port)
            .with_error_code(own.error_code)
            .with_error_message(own.error_message),
    })
}

pub async fn join(call: Call, asked: JoinGroupRequest) -> Result<JoinGroupResponse> {
    let (name, groups) = (asked.group_id.clone(), &call.kafka.groups);
    if name.is_empty() || !groups.has_room(&name) {
        return Ok(group::refused(if name.is_empty() {
            Code::InvalidGroupId
        } else {
            Code::GroupMaxSizeReached
        }));
    }
    // What is kept is copied, so that it doesn't keep the whole request in memory.
    let protocols = asked.protocols.iter().map(|it| {
        JoinGroupRequestProtocol::default()
            .with_name(text(&it.name))
            .with_metadata(it.metadata.to_vec().into())
    });
    let asked = JoinGroupRequest::default()
        .with_session_timeout_ms(asked.session_timeout_ms)
        .with_rebalance_timeout_ms(asked.rebalance_timeout_ms)
        .with_member_id(text(&asked.member_id))
        .with_group_instance_id(asked.group_instance_id.as_ref().map(text))
        .with_protocol_type(text(&asked.protocol_type))
        .with_protocols(protocols.collect());
    let joiner = Joiner {
        asked,
        version: call.version,
        client_id: text(&call.client_id),
        host: text(&call.client.host),
    };
    call.wait(&name, groups.with(&name, |group, now| group.join(joiner, now))).await
}

pub async fn sync(call: Call, asked: SyncGroupRequest) -> Result<SyncGroupResponse> {
    call.wait(
        &asked.group_id,
        call.kafka.groups.with(&asked.group_id, |group, now| group.sync(&asked, now)),
    )
    .await
}

fn code(outcome: Result<(), Code>) -> i16 {
    outcome.err().map_or(0, |it| it.code())
}

pub async fn heartbeat(call: Call, asked: HeartbeatRequest) -> Result<HeartbeatResponse> {
    let beat = |group: &mut Group, now| {
        group.heartbeat(
            &asked.member_id,
            asked.group_instance_id.as_ref(),
            asked.generation_id,
            now,
        )
    };
    Ok(HeartbeatResponse::default()
        .with_error_code(code(call.kafka.groups.with(&asked.group_id, beat))))
}

pub async fn leave(call: Call, asked: LeaveGroupRequest) -> Result<LeaveGroupResponse> {
    Ok(call.kafka.groups.with(&asked.group_id, |group, now| {
        if call.version < 3 {
            return LeaveGroupResponse::default().with_error_code(code(group.leave(
                &asked.member_id,
                None,
                now,
            )));
        }
        let members = asked.members.iter().map(|it| {
            let own = MemberResponse::default().with_error_code(code(group.leave(
                &it.member_id,
                it.group_instance_id.as_ref(),
                now,
            )));
            own.with_member_id(it.member_id.clone())
                .with_group_instance_id(it.group_instance_id.clone())
        });
        LeaveGroupResponse::default().with_members(members.collect())
    }))
}
