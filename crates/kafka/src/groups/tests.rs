use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::protocol::StrBytes;

use super::*;

fn joiner(id: &StrBytes, instance: Option<&'static str>) -> Joiner {
    let asked = JoinGroupRequest::default()
        .with_member_id(id.clone())
        .with_group_instance_id(instance.map(Into::into))
        .with_session_timeout_ms(10_000)
        .with_rebalance_timeout_ms(60_000)
        .with_protocols(vec![JoinGroupRequestProtocol::default().with_name("range".into())]);
    Joiner { asked, version: 3, client_id: "c".into(), host: "h".into() }
}

/// A group whose one member has its assignment.
fn stable(instance: Option<&'static str>, now: Instant) -> (Group, StrBytes) {
    let mut group = Group::default();
    let mut welcome = group.join(joiner(&"".into(), instance), now - group::GATHERING);
    assert!(welcome.try_recv().is_err());
    group.tick(now);
    let id = welcome.try_recv().unwrap().member_id;
    let share = SyncGroupRequestAssignment::default()
        .with_member_id(id.clone())
        .with_assignment("all".into());
    let asked = SyncGroupRequest::default()
        .with_member_id(id.clone())
        .with_generation_id(1)
        .with_assignments(vec![share]);
    assert_eq!(group.sync(&asked, now).try_recv().unwrap().assignment, "all");
    (group, id)
}

#[test]
fn a_newcomer_waits_for_the_others_who_may_still_commit() {
    let now = Instant::now();
    let (mut group, first) = stable(None, now);
    let mut second = group.join(joiner(&"".into(), None), now);
    assert!(second.try_recv().is_err());
    assert_eq!(group.heartbeat(&first, None, 1, now), Err(Code::RebalanceInProgress));
    assert_eq!(group.check_commit(&first, None, 1, now), Ok(()));
    let leader = group.join(joiner(&first, None), now).try_recv().unwrap();
    assert_eq!((leader.generation_id, leader.members.len()), (2, 2));
    assert_eq!(second.try_recv().unwrap().members, []);
    assert_eq!(group.check_commit(&first, None, 1, now), Err(Code::IllegalGeneration));
    assert_eq!(group.check_commit(&"".into(), None, -1, now), Err(Code::UnknownMemberId));
}

#[test]
fn a_silent_member_and_one_that_never_joins_again_are_left_behind() {
    for (has_heartbeats, seconds) in [(false, 10), (true, 60)] {
        let began = Instant::now();
        let (mut group, first) = stable(None, began);
        let mut second = group.join(joiner(&"".into(), None), began);
        for now in (1..=seconds).map(|it| began + Duration::from_secs(it)) {
            assert!(second.try_recv().is_err());
            _ = has_heartbeats.then(|| group.heartbeat(&first, None, 1, now));
            group.tick(now);
        }
        assert_eq!(second.try_recv().unwrap().members.len(), 1);
    }
}

#[test]
fn a_static_member_takes_over_its_own_place() {
    let now = Instant::now();
    let (mut group, old) = stable(Some("a"), now);
    let new = group.join(joiner(&"".into(), Some("a")), now).try_recv().unwrap();
    assert_eq!((new.generation_id, &new.leader), (1, &old));
    assert_eq!(group.heartbeat(&old, Some(&"a".into()), 1, now), Err(Code::FencedInstanceId));
    let asked = SyncGroupRequest::default().with_member_id(new.member_id).with_generation_id(1);
    assert_eq!(group.sync(&asked, now).try_recv().unwrap().assignment, "all");
}
