//! One group. This does no I/O and reads no clock.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::{Buf, Bytes};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{
    JoinGroupRequest, JoinGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;
use tokio::sync::oneshot::{self, Receiver, Sender};
use tokio::time::Instant;

use crate::{millis, text};

const MAX_MEMBERS: usize = 10_000;
const MAX_PROTOCOLS: usize = 32;
const MAX_SUBSCRIPTION_BYTES: usize = 1 << 20;
const SESSION_MILLIS: RangeInclusive<i32> = 1_000..=3_600_000;
/// How long a new group waits for more members. kafka-python relies on it, to learn the partitions first.
pub const GATHERING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    /// It waits until then for its members to join again.
    Joining(Instant),
    /// It waits until then for its leader's assignment.
    Syncing(Instant),
    #[default]
    Stable,
}

#[derive(Default)]
pub struct Group {
    phase: Phase,
    gathers_until: Option<Instant>,
    generation: i32,
    kind: StrBytes,
    protocol: StrBytes,
    leader: StrBytes,
    members: BTreeMap<StrBytes, Member>,
    /// The ids that have been given out, and until when each can be used to join.
    invited: BTreeMap<StrBytes, Instant>,
}

pub struct Joiner {
    pub asked: JoinGroupRequest,
    pub version: i16,
    pub client_id: StrBytes,
    pub host: StrBytes,
}

struct Member {
    /// Its last request to join.
    joiner: Joiner,
    assignment: Bytes,
    heard_at: Instant,
    joining: Option<Sender<JoinGroupResponse>>,
    syncing: Option<Sender<SyncGroupResponse>>,
}

pub fn refused(code: Code) -> JoinGroupResponse {
    JoinGroupResponse::default().with_error_code(code.code())
}

fn ready<T>(answer: T) -> Receiver<T> {
    let (sender, receiver) = oneshot::channel();
    _ = sender.send(answer);
    receiver
}

/// A protocol's name, and the part of a consumer's subscription that lists its topics; or all of any other's.
fn topics_of(protocol: &JoinGroupRequestProtocol) -> (&StrBytes, &[u8]) {
    let (all, mut rest) = (&protocol.metadata[..], &protocol.metadata[..]);
    let listed = rest.try_get_i16().and_then(|_| rest.try_get_u32()).ok().and_then(|count| {
        (0..count).try_for_each(|_| {
            let length = rest.try_get_u16().ok()?;
            rest.split_off(..usize::from(length)).map(drop)
        })
    });
    (&protocol.name, listed.map_or(all, |()| &all[..all.len() - rest.len()]))
}

impl Member {
    fn protocols(&self) -> &[JoinGroupRequestProtocol] {
        &self.joiner.asked.protocols
    }

    fn subscription(&self, protocol: &StrBytes) -> Option<Bytes> {
        self.protocols().iter().find(|it| it.name == *protocol).map(|it| it.metadata.clone())
    }

    /// Set if it is a static member, whose place a restart takes over.
    fn instance(&self) -> Option<&StrBytes> {
        self.joiner.asked.group_instance_id.as_ref()
    }

    fn is_joining(&self) -> bool {
        self.joining.as_ref().is_some_and(|it| !it.is_closed())
    }

    fn is_waiting(&self) -> bool {
        self.is_joining() || self.syncing.as_ref().is_some_and(|it| !it.is_closed())
    }

    /// Ends its waits.
    fn tell(&mut self, code: Code) {
        self.joining.take().into_iter().for_each(|it| _ = it.send(refused(code)));
        self.syncing
            .take()
            .into_iter()
            .for_each(|it| _ = it.send(SyncGroupResponse::default().with_error_code(code.code())));
    }
}

impl Group {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty() && self.invited.is_empty()
    }

    pub fn tick(&mut self, now: Instant) {
        self.invited.retain(|_, until| *until > now);
        let is_overdue =
            matches!(self.phase, Phase::Joining(until) | Phase::Syncing(until) if until <= now);
        let before = self.members.len();
        self.members.retain(|_, it| {
            it.heard_at = if it.is_waiting() { now } else { it.heard_at };
            it.is_waiting()
                || (!is_overdue && now < it.heard_at + millis(it.joiner.asked.session_timeout_ms))
        });
        if self.gathers_until.take_if(|it| *it <= now).is_some() || self.members.len() < before {
            self.rebalance(now);
        }
    }

    /// Makes all the members join again, and goes on once they have.
    fn rebalance(&mut self, now: Instant) {
        let timeout = |Member { joiner, .. }: &Member| match joiner.version {
            0 => joiner.asked.session_timeout_ms,
            _ => joiner.asked.rebalance_timeout_ms,
        };
        let until = now + self.members.values().map(timeout).max().map_or(Duration::ZERO, millis);
        if !matches!(self.phase, Phase::Joining(_)) {
            self.phase = Phase::Joining(until);
            self.members
                .values_mut()
                .filter(|it| it.joining.is_none())
                .for_each(|it| it.tell(Code::RebalanceInProgress));
        }
        let Some(first) = self.members.keys().next() else { return self.phase = Phase::Stable };
        if self.gathers_until.is_some() || !self.members.values().all(Member::is_joining) {
            return;
        }
        if !self.members.contains_key(&self.leader) {
            self.leader = first.clone();
        }
        // Each votes for the first of its protocols that all have.
        let all = Vec::from_iter(
            self.members[&self.leader]
                .protocols()
                .iter()
                .map(|it| &it.name)
                .filter(|it| self.is_shared(it, None)),
        );
        let votes =
            Vec::from_iter(self.members.values().filter_map(|it| {
                it.protocols().iter().map(|it| &it.name).find(|it| all.contains(it))
            }));
        let winner =
            all.iter().rev().max_by_key(|it| votes.iter().filter(|vote| vote == it).count());
        self.protocol = winner.map(|it| (*it).clone()).unwrap_or_default();
        (self.generation, self.phase) =
            (self.generation.checked_add(1).unwrap_or(1), Phase::Syncing(until));
        let waiting = Vec::from_iter(
            self.members.iter_mut().filter_map(|(id, it)| Some((id.clone(), it.joining.take()?))),
        );
        waiting.into_iter().for_each(|(id, it)| _ = it.send(self.welcome(&id)));
    }

    fn is_shared(&self, protocol: &StrBytes, except: Option<&StrBytes>) -> bool {
        self.members
            .iter()
            .all(|(id, it)| Some(id) == except || it.subscription(protocol).is_some())
    }

    fn welcome(&self, id: &StrBytes) -> JoinGroupResponse {
        let members = self.members.iter().filter(|_| *id == self.leader).map(|(id, it)| {
            let own = JoinGroupResponseMember::default()
                .with_member_id(id.clone())
                .with_group_instance_id(it.instance().cloned());
            own.with_metadata(it.subscription(&self.protocol).unwrap_or_default())
        });
        JoinGroupResponse::default()
            .with_generation_id(self.generation)
            .with_protocol_type(Some(self.kind.clone()))
            .with_protocol_name(Some(self.protocol.clone()))
            .with_leader(self.leader.clone())
            .with_member_id(id.clone())
            .with_members(members.collect())
    }

    /// The member that holds a static member's place.
    fn holder(&self, instance: Option<&StrBytes>) -> Option<StrBytes> {
        self.members
            .iter()
            .find(|it| instance.is_some() && it.1.instance() == instance)
            .map(|it| it.0.clone())
    }

    pub fn join(&mut self, joiner: Joiner, now: Instant) -> Receiver<JoinGroupResponse> {
        let asked = &joiner.asked;
        let (holder, is_new) =
            (self.holder(asked.group_instance_id.as_ref()), asked.member_id.is_empty());
        let own = holder.clone().unwrap_or(asked.member_id.clone());
        let is_alone = self.members.keys().all(|it| *it == own);
        let is_fit = (is_alone || asked.protocol_type == self.kind)
            && asked.protocols.len() <= MAX_PROTOCOLS
            && asked.protocols.iter().map(|it| it.metadata.len()).sum::<usize>()
                <= MAX_SUBSCRIPTION_BYTES
            && asked.protocols.iter().any(|it| self.is_shared(&it.name, Some(&own)));
        let refusal = match () {
            () if !SESSION_MILLIS.contains(&asked.session_timeout_ms) => {
                Some(Code::InvalidSessionTimeout)
            }
            () if !is_fit => Some(Code::InconsistentGroupProtocol),
            () if is_new => (holder.is_none()
                && self.members.len() + self.invited.len() >= MAX_MEMBERS)
                .then_some(Code::GroupMaxSizeReached),
            () if own != asked.member_id => Some(Code::FencedInstanceId),
            () => (!self.members.contains_key(&own) && self.invited.remove(&own).is_none())
                .then_some(Code::UnknownMemberId),
        };
        if let Some(code) = refusal {
            return ready(refused(code).with_member_id(asked.member_id.clone()));
        }
        let prefix = &joiner.client_id[..joiner.client_id.floor_char_boundary(200)];
        let id =
            if is_new { text(format!("{prefix}-{}", uuid::Uuid::new_v4())) } else { own.clone() };
        // It learns its id first, so that a retry of its first request leaves no member behind.
        if is_new && joiner.version >= 4 && asked.group_instance_id.is_none() {
            self.invited.insert(id.clone(), now + millis(asked.session_timeout_ms));
            return ready(refused(Code::MemberIdRequired).with_member_id(id));
        }
        if self.members.is_empty() {
            self.gathers_until = Some(now + GATHERING);
        }
        let mut old = self.members.remove(&own);
        old.iter_mut().for_each(|it| {
            it.tell(if is_new { Code::FencedInstanceId } else { Code::RebalanceInProgress })
        });
        // A static member that has restarted no longer says that it owns anything.
        let is_same = old.as_ref().is_some_and(|it| match is_new {
            true => it.protocols().iter().map(topics_of).eq(asked.protocols.iter().map(topics_of)),
            false => it.protocols() == asked.protocols,
        });
        let changes_nothing = match self.phase {
            Phase::Joining(_) => false,
            Phase::Syncing(_) => is_same && !is_new,
            // A leader joins again when it has seen the topics change.
            Phase::Stable => is_same && id != self.leader,
        };
        self.kind = asked.protocol_type.clone();
        let ((sender, answer), assignment) =
            (oneshot::channel(), old.map(|it| it.assignment).unwrap_or_default());
        let member = Member {
            joiner,
            assignment,
            heard_at: now,
            joining: Some(sender).filter(|_| !changes_nothing),
            syncing: None,
        };
        self.members.insert(id.clone(), member);
        if changes_nothing {
            let welcome = self.welcome(&id);
            // A static leader that has restarted is told its old id as the leader's, so that it assigns nothing.
            self.leader = if self.leader == own { id } else { self.leader.clone() };
            return ready(welcome);
        }
        self.rebalance(now);
        answer
    }

    fn hear(
        &mut self,
        id: &StrBytes,
        instance: Option<&StrBytes>,
        generation: i32,
        now: Instant,
    ) -> Result<(), Code> {
        if self.holder(instance).is_some_and(|it| it != *id) {
            return Err(Code::FencedInstanceId);
        }
        let member = self.members.get_mut(id).ok_or(Code::UnknownMemberId)?;
        (generation == self.generation)
            .then(|| member.heard_at = now)
            .ok_or(Code::IllegalGeneration)
    }

    pub fn heartbeat(
        &mut self,
        id: &StrBytes,
        instance: Option<&StrBytes>,
        generation: i32,
        now: Instant,
    ) -> Result<(), Code> {
        self.hear(id, instance, generation, now)?;
        if matches!(self.phase, Phase::Joining(_)) {
            Err(Code::RebalanceInProgress)
        } else {
            Ok(())
        }
    }

    /// Without members, a group's offsets are anyone's to set.
    pub fn check_commit(
        &mut self,
        id: &StrBytes,
        instance: Option<&StrBytes>,
        generation: i32,
        now: Instant,
    ) -> Result<(), Code> {
        if generation < 0 && self.members.is_empty() {
            return Ok(());
        }
        self.hear(id, instance, generation, now)?;
        if matches!(self.phase, Phase::Syncing(_)) {
            Err(Code::RebalanceInProgress)
        } else {
            Ok(())
        }
    }

    pub fn sync(&mut self, asked: &SyncGroupRequest, now: Instant) -> Receiver<SyncGroupResponse> {
        let is_ours = asked.protocol_type.iter().all(|it| *it == self.kind)
            && asked.protocol_name.iter().all(|it| *it == self.protocol);
        let heard = self.heartbeat(
            &asked.member_id,
            asked.group_instance_id.as_ref(),
            asked.generation_id,
            now,
        );
        if let Err(code) = heard.and(is_ours.then_some(()).ok_or(Code::InconsistentGroupProtocol)) {
            return ready(SyncGroupResponse::default().with_error_code(code.code()));
        }
        let (sender, answer) = oneshot::channel();
        self.members.entry(asked.member_id.clone()).and_modify(|it| it.syncing = Some(sender));
        if self.phase != Phase::Stable && asked.member_id == self.leader {
            let shares = BTreeMap::from_iter(
                asked.assignments.iter().map(|it| (&it.member_id, &it.assignment)),
            );
            self.members.iter_mut().for_each(|(id, it)| {
                it.assignment = shares.get(id).map_or(Bytes::new(), |it| Bytes::copy_from_slice(it))
            });
            self.phase = Phase::Stable;
        }
        let response = SyncGroupResponse::default()
            .with_protocol_type(Some(self.kind.clone()))
            .with_protocol_name(Some(self.protocol.clone()));
        for member in self.members.values_mut().filter(|_| self.phase == Phase::Stable) {
            member.syncing.take().into_iter().for_each(|it| {
                _ = it.send(response.clone().with_assignment(member.assignment.clone()))
            });
        }
        answer
    }

    pub fn leave(
        &mut self,
        id: &StrBytes,
        instance: Option<&StrBytes>,
        now: Instant,
    ) -> Result<(), Code> {
        let own = self.holder(instance).unwrap_or(id.clone());
        if !id.is_empty() && own != *id {
            return Err(Code::FencedInstanceId);
        } else if self.invited.remove(&own).is_none() {
            self.members.remove(&own).ok_or(Code::UnknownMemberId)?.tell(Code::UnknownMemberId);
            self.rebalance(now);
        }
        Ok(())
    }

    /// `None` if it has no members.
    pub fn describe(&self) -> Option<DescribedGroup> {
        let (state, is_stable) = match self.phase {
            Phase::Joining(_) => ("PreparingRebalance", false),
            Phase::Syncing(_) => ("CompletingRebalance", false),
            Phase::Stable => ("Stable", true),
        };
        let protocol = if is_stable { self.protocol.clone() } else { StrBytes::default() };
        let members = self.members.iter().map(|(id, it)| {
            DescribedGroupMember::default()
                .with_member_id(id.clone())
                .with_group_instance_id(it.instance().cloned())
                .with_client_id(it.joiner.client_id.clone())
                .with_client_host(it.joiner.host.clone())
                .with_member_metadata(it.subscription(&protocol).unwrap_or_default())
                .with_member_assignment(if is_stable {
                    it.assignment.clone()
                } else {
                    Bytes::new()
                })
        });
        let group = DescribedGroup::default()
            .with_group_state(state.into())
            .with_protocol_type(self.kind.clone())
            .with_members(members.collect());
        Some(group.with_protocol_data(protocol)).filter(|it| !it.members.is_empty())
    }
}
