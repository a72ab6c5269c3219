use std::time::{Duration, Instant};

use arrow::array::{BinaryArray, Decimal128Array, Float64Array, StringArray};
use iceberg::spec::Datum;
use itertools::Itertools;

use super::*;

/// Rows of 1 KiB that don't compress.
fn noise(values: std::ops::Range<i64>) -> RecordBatch {
    let random = |id| {
        (0..128).flat_map(move |it| {
            xxhash_rust::xxh3::xxh3_64(&i64::to_le_bytes(id * 128 + it)).to_le_bytes()
        })
    };
    let bytes = BinaryArray::from_iter_values(values.clone().map(|id| Vec::from_iter(random(id))));
    batch([("id", ids(values).column(0).clone()), ("noise", Arc::new(bytes))])
}

#[test]
fn scattered_rows_beyond_memory_make_one_file_for_each_partition() {
    let world = World::new();
    let sink = world.sink(&ids([]), &[by("bucket", "id", 300)], json!({}));
    let rows: Vec<_> = (0..30).map(|it| ids(it * 4000..(it + 1) * 4000)).collect();
    let commit = world.prepare(&*sink, "p", false, &rows).unwrap();
    assert!(serde_json::to_string(&commit).unwrap().len() < 500);
    world.wait(sink.commit(&commit)).unwrap();
    assert_eq!(world.data_files().len(), 300);
    assert_eq!(world.ids(), Vec::from_iter(0..120_000));
}

#[test]
fn rows_in_the_order_of_their_partitions_make_few_files() {
    let world = World::new();
    let sink = world.sink(&ids([]), &[by("truncate", "id", 70_000)], json!({}));
    let rows: Vec<_> = (0..50).map(|it| ids(it * 4096..(it + 1) * 4096)).collect();
    world.wait(sink.commit(&world.prepare(&*sink, "p", false, &rows).unwrap())).unwrap();
    assert_eq!(world.ids(), Vec::from_iter(0..50 * 4096));
    let files = world.data_files();
    assert!(files.len() <= 6, "{} files", files.len());
    let number = |bound: &Datum| bound.to_string().parse::<i64>().unwrap() / 70_000;
    assert!(
        files.iter().all(|it| number(&it.lower_bounds()[&1]) == number(&it.upper_bounds()[&1]))
    );
}

#[test]
fn too_many_partitions_are_refused() {
    let world = World::new();
    let sink = world.sink(&ids([]), &[by("identity", "id", None)], json!({}));
    let refusal = world.prepare(&*sink, "p", false, &[ids(0..10_001)]).unwrap_err();
    assert!(refusal.to_string().contains("more than 10000 partitions"));
}

#[test]
fn files_are_rolled_at_their_target_size_and_large_ones_go_in_parts() {
    let world = World::new();
    let sink = world.sink(&noise(0..0), &[], json!({"target_file_size": "11MiB"}));
    let rows: Vec<_> = (0..30).map(|it| noise(it * 500..(it + 1) * 500)).collect();
    world.wait(sink.commit(&world.prepare(&*sink, "p", false, &rows).unwrap())).unwrap();
    let sizes = world.data_files().iter().map(|it| it.file_size_in_bytes() >> 20).collect_vec();
    assert_eq!(sizes, [11, 3]);
    assert_eq!(world.ids(), Vec::from_iter(0..15_000));
}

#[test]
fn a_dropped_writer_leaves_no_file() {
    let world = World::new();
    let sink = world.sink(&noise(0..0), &[], json!({"target_file_size": "7MiB"}));
    let request = WriteRequest {
        pipeline: None,
        changes: Changes::Appends,
        replace: false,
        writers: 1,
        is_first: true,
        memory: 0,
    };
    let mut writer = world.wait(sink.open(&request)).unwrap().remove(0);
    (0..27).for_each(|it| writer.write(&noise(it * 500..(it + 1) * 500)).unwrap());
    let wait_for = |count| {
        let deadline = Instant::now() + Duration::from_secs(60);
        while world.files_in("data").len() != count {
            assert!(Instant::now() < deadline, "{:?}", world.files_in("data"));
            std::thread::yield_now();
        }
    };
    wait_for(2);
    drop(writer);
    wait_for(0);
}

#[test]
fn the_manifest_describes_awkward_values_truly() {
    let world = World::new();
    let long = |last: &str| "y".repeat(100) + last;
    let prices = Decimal128Array::from(vec![Some(-300), Some(70_000), None]);
    let rows = batch([
        ("key", Arc::new(StringArray::from(vec!["a/b#c"; 3]))),
        ("text", Arc::new(StringArray::from(vec![long("a"), long("z"), long("b")]))),
        ("ratio", Arc::new(Float64Array::from(vec![Some(f64::NAN), None, Some(1.5)]))),
        ("price", Arc::new(prices.with_precision_and_scale(9, 2).unwrap())),
    ]);
    world.append(&*world.sink(&rows, &[by("identity", "key", None)], json!({})), "p", rows);
    let [file] = world.data_files().try_into().unwrap();
    assert!(file.file_path().contains("/data/key=a%2Fb%23c/"));
    assert_eq!(world.files_in("data/key=a%2Fb%23c").len(), 1);
    let bounds =
        |id| [file.lower_bounds(), file.upper_bounds()].map(|it| it[&id].to_human_string());
    assert_eq!(bounds(2), ["y".repeat(32), "y".repeat(31) + "z"]);
    assert_eq!(bounds(3), ["1.5", "1.5"]);
    assert_eq!(bounds(4), ["-3.00", "700.00"]);
    let counts = [file.value_counts(), file.null_value_counts(), file.nan_value_counts()];
    assert_eq!(counts.map(|it| it[&3]), [3, 1, 1]);
}
