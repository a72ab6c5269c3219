use freshet_core::Cause;
use freshet_core::sink::{Commit, Stamp};
use freshet_log::{Append, Appended, Log, Policy, Read};
use futures::StreamExt;
use serde_json::json;

use crate::bench::{Bench, batch, files};

#[test]
fn a_write_to_a_missing_partition_stores_nothing_in_the_others() {
    let bench = Bench::new(json!({"partitions": 2}));
    let batches =
        [0, 2].into_iter().flat_map(|it| batch(it, 0, &[("a", Some("1"))]).batches).collect();
    assert_eq!(
        bench.append(Append { batches, ..batch(0, 0, &[]) }).unwrap_err().cause(),
        Some(Cause::Missing)
    );
    assert_eq!(bench.append(batch(0, 0, &[("a", Some("1"))])).unwrap(), Appended::Stored(vec![0]));
}

#[test]
fn of_writers_that_expect_one_offset_one_wins() {
    let bench = Bench::new(json!({}));
    let append = || Append { expected_offset: Some(0), ..batch(0, 0, &[("a", Some("1"))]) };
    let all = futures::future::join_all(
        (0..50).map(|_| async { bench.stream.append(append()).await?.await }),
    );
    assert_eq!(bench.runtime.block_on(all).iter().flatten().count(), 1);
}

#[test]
fn an_idempotency_key_lasts_a_day_through_flushes_and_crashes() {
    let keyed = |key: &str| Append {
        idempotency_key: Some(key.into()),
        ..batch(0, 0, &[("a", Some("1"))])
    };
    let bench = Bench::new(json!({}));
    bench.append(keyed("flushed")).unwrap();
    bench.pass(24);
    bench.append(keyed("in the WAL")).unwrap();
    let bench = bench.crashed(|_| {}).unwrap();
    assert_eq!(
        ["flushed", "in the WAL"].map(|it| bench.append(keyed(it)).unwrap()),
        [const { Appended::Repeated(None) }; 2]
    );
    bench.append(keyed("third")).unwrap();
    assert_eq!(bench.append(keyed("too many")).unwrap_err().cause(), Some(Cause::Overloaded));
    bench.pass(1);
    assert_eq!(bench.append(keyed("flushed")).unwrap(), Appended::Stored(vec![3]));
}

#[test]
fn a_commit_of_any_size_lands_once() {
    for records in [10, 12_000] {
        let (bench, value) =
            (Bench::new(json!({"partitions": 2, "segment_bytes": "1MiB"})), "x".repeat(1000));
        bench.write(&[("before", None)]);
        let stamp = Stamp { uuid: uuid::Uuid::nil(), checkpoint: 1 };
        let commit = Commit {
            pipeline: Some("p".into()),
            stamp,
            previous: None,
            replace: false,
            work: Vec::new(),
        };
        let batches = Vec::from_iter(
            [0, 1]
                .into_iter()
                .flat_map(|it| batch(it, 0, &vec![("k", Some(value.as_str())); records]).batches),
        );
        let load = |bench: &Bench| {
            bench.runtime.block_on(
                bench
                    .stream
                    .commit(&commit, futures::stream::iter(batches.clone()).map(Ok).boxed()),
            )
        };
        let broken = futures::stream::iter(batches.clone())
            .map(Ok)
            .chain(futures::stream::iter([Err(freshet_core::Error::data("gone"))]));
        assert!(bench.runtime.block_on(bench.stream.commit(&commit, broken.boxed())).is_err());
        assert!(files(bench.dir.path(), ".log").len() <= 1);
        load(&bench).unwrap();
        bench.write(&[("after", None)]);
        bench.pass(0);
        let bench = bench.crashed(|_| {}).unwrap();
        load(&bench).unwrap();
        assert_eq!(bench.offsets(), Vec::from_iter(0..records as i64 + 2));
        assert_eq!(bench.read_from(1, None).unwrap().len(), records);
    }
}

#[test]
fn times_find_their_records_in_any_order_in_the_tail_and_in_segments() {
    let (bench, value) = (Bench::new(json!({"segment_bytes": "256KiB"})), "x".repeat(10_000));
    let times = Vec::from_iter((0..100).map(|it| if it == 20 { 70 } else { it }));
    for (offset, time) in times.iter().enumerate() {
        bench.append(batch(0, *time, &[("", Some(&value))])).unwrap();
        (offset == 90).then(|| bench.pass(0));
    }
    for time in 0..=100 {
        let expected = times.iter().position(|it| *it >= time).map(|it| (it as i64, times[it]));
        assert_eq!(bench.runtime.block_on(bench.stream.offset_at(0, time)).unwrap(), expected);
    }
    let page = bench.runtime.block_on(bench.stream.read(Read {
        from: Some(30),
        times: 70..=70,
        ..Read::new(0, 1 << 20)
    }));
    assert_eq!(Vec::from_iter(page.unwrap().batches.iter().map(|it| it.first())), [70]);
}

#[test]
fn a_removed_stream_leaves_no_file() {
    let bench = Bench::new(json!({"segment_bytes": "4KiB", "tier_bytes": "8KiB"}));
    bench.fill(30);
    bench.pass(0);
    bench.runtime.block_on(bench.log.remove("s")).unwrap();
    bench.pass(0);
    assert_eq!(files(bench.dir.path(), ".log"), [""; 0].map(std::path::PathBuf::from));
    assert_eq!(bench.stream.extent(0).unwrap_err().cause(), Some(Cause::Missing));
}

#[test]
fn partitions_are_counted_through_growth_removal_and_crashes() {
    let declare = |bench: &Bench, name: &str, partitions: u32| {
        let policy =
            Policy { partitions: Some(partitions), ..Policy::clone(&bench.stream.policy()) };
        bench.runtime.block_on(bench.log.declare(name, policy)).map(|it| it.id())
    };
    let bench = Bench::new(json!({"partitions": 10_000}));
    declare(&bench, "__own", 5).unwrap();
    let flushed = declare(&bench, "flushed", 5).unwrap();
    bench.pass(0);
    for name in ["flushed", "a", "b", "c", "d", "e", "f", "g", "h"] {
        declare(&bench, name, 10_000).unwrap();
    }
    for bench in [&bench.crashed(|_| {}).unwrap(), &bench] {
        let refusal = declare(bench, "more", 1).unwrap_err().to_string();
        assert!(refusal.contains("100000 partitions together"), "{refusal}");
        assert_eq!(declare(bench, "flushed", 10_000).unwrap(), flushed);
        bench.runtime.block_on(bench.log.remove("flushed")).unwrap();
        assert_ne!(declare(bench, "flushed", 10_000).unwrap(), flushed);
    }
}
