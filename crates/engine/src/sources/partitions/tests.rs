use freshet_core::Result;
use freshet_core::source::Block;

use super::*;

const IDLE_TIMEOUT: Micros = 1_000;

struct Unread;

impl PartitionReader for Unread {
    fn next(&mut self) -> Result<Option<Block>> {
        Ok(None)
    }

    fn bytes_done(&self) -> u64 {
        0
    }

    fn is_cheap_to_reopen(&self) -> bool {
        true
    }
}

fn followed(idle_advance: bool, keys: &[&str]) -> Partitions {
    let watermark =
        Watermark { column: 0, delay: 0, idle_timeout: IDLE_TIMEOUT, idle_advance, max_future: 0 };
    let policy = Policy {
        watermark: Some(watermark),
        is_timed: true,
        is_bounded: false,
        may_end: true,
        read_ahead: 0,
        started: 0,
    };
    let mut partitions = Partitions::new(policy);
    keys.iter().for_each(|key| offer(&mut partitions, key));
    partitions
}

fn offer(partitions: &mut Partitions, key: &str) {
    partitions.offer(Partition { key: key.into(), version: "".into(), bytes: 1, modified: 0 });
}

fn lease(partitions: &mut Partitions) -> Lease {
    match partitions.lease(|_, _, _| Box::new(Unread)) {
        Turn::Lease(lease) => lease,
        _ => panic!("nothing to read"),
    }
}

/// Reads a new partition, whose only row has `time`, to its end.
fn read(partitions: &mut Partitions, key: &str, time: Micros, now: Micros) {
    offer(partitions, key);
    let mut leased = lease(partitions);
    if leased.is_peek {
        partitions.peeked(leased, time);
        leased = lease(partitions);
    }
    let ticket = partitions.cut(leased, Position([].into()), Duration::ZERO);
    partitions.settle(ticket, time);
    let leased = lease(partitions);
    partitions.caught_up(leased, now);
}

#[test]
fn partitions_that_go_idle_leave_the_greatest_watermark_in_either_order() {
    for (first, second) in [(5, 4), (4, 5)] {
        let mut partitions = followed(false, &[]);
        read(&mut partitions, "a", first, 0);
        read(&mut partitions, "b", second, 500);
        assert_eq!(partitions.mark(999), Mark::Active(4));
        assert_eq!(partitions.next_change(999), Some(IDLE_TIMEOUT));
        assert_eq!(partitions.mark(1_000), Mark::Active(second));
        assert_eq!(partitions.mark(1_500), Mark::Idle(5));
        assert_eq!(partitions.next_change(1_500), None);
    }
}

#[test]
fn a_partition_with_unread_records_never_goes_idle_however_long_a_sink_blocks() {
    let mut partitions = followed(true, &[]);
    read(&mut partitions, "a", 5, 0);
    read(&mut partitions, "b", 900, 0);
    offer(&mut partitions, "a");
    assert_eq!(partitions.mark(100 * IDLE_TIMEOUT), Mark::Active(5));
}

#[test]
fn the_clock_moves_the_watermark_only_when_asked_and_all_are_idle() {
    let mut partitions = followed(true, &[]);
    assert_eq!(partitions.mark(1), Mark::Idle(Micros::MIN));
    read(&mut partitions, "a", 5, 500);
    assert_eq!(partitions.mark(1_200), Mark::Active(5));
    assert_eq!(partitions.mark(7_000_001), Mark::Idle(7_000_000));
}

#[test]
fn unread_files_hold_the_watermark_at_their_first_rows_and_are_read_in_that_order() {
    let mut partitions = followed(false, &["a", "b"]);
    for first_time in [70, 30] {
        assert_eq!(partitions.mark(0), Mark::Active(Micros::MIN));
        let peek = lease(&mut partitions);
        assert!(peek.is_peek);
        partitions.peeked(peek, first_time);
    }
    assert_eq!(partitions.mark(0), Mark::Active(30));
    assert_eq!(lease(&mut partitions).id, 1);
}

#[test]
fn a_block_learns_the_greatest_time_before_it_whichever_is_decoded_first() {
    let mut partitions = followed(false, &["a"]);
    let mut cut = || {
        let leased = lease(&mut partitions);
        partitions.cut(leased, Position([].into()), Duration::ZERO)
    };
    let (first, second) = (cut(), cut());
    assert_eq!(second.wait(|| true), None);
    partitions.settle(first, 9);
    assert_eq!(second.wait(|| true), Some(9));
}

#[test]
fn more_files_than_can_be_open_advance_together() {
    let mut partitions = followed(false, &[]);
    (0..3 * MAX_OPEN).for_each(|file| offer(&mut partitions, &file.to_string()));
    let mut times = [0; 3 * MAX_OPEN];
    while times.iter().all(|time| *time < 10) {
        let leased = lease(&mut partitions);
        if leased.is_peek {
            partitions.peeked(leased, 0);
            continue;
        }
        times[leased.id] += 1;
        let time = times[leased.id];
        let ticket = partitions.cut(leased, Position([].into()), Duration::ZERO);
        partitions.settle(ticket, time);
    }
    assert_eq!(partitions.mark(0), Mark::Active(9));
}

#[test]
fn a_change_during_a_read_is_read_afterwards() {
    let mut partitions = followed(false, &["a"]);
    let leased = lease(&mut partitions);
    offer(&mut partitions, "a");
    partitions.caught_up(leased, 0);
    assert!(!partitions.is_drained());
}
