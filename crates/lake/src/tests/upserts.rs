use std::collections::HashMap;

use arrow::array::{
    BinaryArray, BooleanArray, Date32Array, Decimal128Array, Float32Array, Float64Array,
    Int32Array, ListArray, MapArray, StringArray, StructArray, Time64MicrosecondArray,
    TimestampMicrosecondArray, UInt32Array,
};
use arrow::compute::{cast, take, take_record_batch};
use iceberg::spec::{DataContentType, DataFileFormat, Operation};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::updating::{Updating, pairs};
use super::*;

#[test]
fn a_data_file_has_one_delete_file_and_is_dropped_with_its_last_row() {
    for (version, format) in [(2, DataFileFormat::Parquet), (3, DataFileFormat::Puffin)] {
        let world = World::new();
        let mut table = Updating::of_pairs(&world, version);
        table.change(&pairs((0..10).map(|key| (key, 0))), 1);
        table.commit_and_check();
        table.update([1, 2], 0, 1);
        table.commit_and_check();
        table.update([7], 0, 1);
        table.commit_and_check();
        assert_eq!(world.file_rows(), (vec![1, 2, 10], vec![3]));
        let deletes = world.data_files().into_iter().find(|it| it.record_count() == 3).unwrap();
        assert_eq!(deletes.content_type(), DataContentType::PositionDeletes);
        assert_eq!(deletes.file_format(), format);
        assert_eq!(world.summary("total-position-deletes"), "3");

        table.change(&pairs([0, 3, 4, 5, 6, 8, 9].map(|key| (key, 0))), -1);
        table.commit_and_check();
        assert_eq!(world.file_rows(), (vec![1, 2], vec![]));
        let snapshot = world.version().metadata.current_snapshot().unwrap().clone();
        assert_eq!(snapshot.summary().operation, Operation::Delete);
        assert_eq!(
            [world.summary("total-records"), world.summary("total-delete-files")],
            ["3", "0"]
        );
        assert_eq!(world.files_in(crate::write::PREPARED).len(), 0);
    }
}

#[test]
fn only_the_last_state_of_a_key_is_written() {
    let world = World::new();
    let mut table = Updating::of_pairs(&world, 2);
    table.change(&pairs([(1, 0), (2, 0)]), 1);
    (0..3000).for_each(|value| table.update([1, 2], value, value + 1));
    table.change(&pairs([(2, 3000)]), -1);
    table.commit_and_check();
    assert_eq!(world.file_rows(), (vec![1], vec![]));

    table.update([1], 3000, 7);
    table.update([1], 7, 3000);
    assert_eq!(table.prepare().work, []);
}

#[test]
fn changes_beyond_memory_cancel_on_disk_and_keep_their_order() {
    let world = World::new();
    let mut table = Updating::of_pairs(&world, 3);
    let slices = || (0..40_000).step_by(1000).map(|start| start..start + 1000);
    slices().for_each(|keys| table.change(&pairs(keys.map(|key| (key, 0))), 1));
    slices().for_each(|keys| table.update(keys, 0, 1));
    table.commit_and_check();
    assert_eq!(world.file_rows(), (vec![40_000], vec![]));
    let rows = world.rows();
    assert!(rows.iter().flat_map(|it| it.column(0).as_primitive::<Int64Type>()).is_sorted());

    slices().skip(1).for_each(|keys| table.update(keys, 1, 2));
    slices().skip(2).for_each(|keys| table.change(&pairs(keys.map(|key| (key, 2))), -1));
    let commit = table.prepare();
    assert!(
        world.files_in(crate::write::PREPARED).len() > 5,
        "the keys are in files of a bounded size"
    );
    assert!(serde_json::to_string(&commit).unwrap().len() < 5000);
    world.wait(table.sink.commit(&commit)).unwrap();
    table.check();
    assert_eq!(world.file_rows(), (vec![1000, 1000], vec![]));
}

#[test]
fn without_a_key_as_many_copies_go_as_were_asked() {
    for version in [2, 3] {
        let (world, options) = (World::new(), json!({"format_version": version}));
        let mut table = Updating::new(&world, pairs([]), &[], options, Changes::Unkeyed);
        let rows = pairs([(1, 1), (1, 2), (3, 3)]);
        for weights in [[3, 1, 20_000], [2, 1, -1], [-4, -1, -19_000], [-1, 5, -999]] {
            table.change_at(0, &rows, &weights);
            table.commit_and_check();
        }
    }
}

#[test]
fn a_key_without_columns_is_one_row() {
    let world = World::new();
    let mut table = Updating::new(&world, pairs([]), &[], json!({}), Changes::Keyed(vec![]));
    table.change(&pairs([(0, 0)]), 1);
    for value in 0..3 {
        table.commit_and_check();
        table.update([0], value, value + 1);
    }
    assert_eq!(world.file_rows(), (vec![1], vec![]));
}

/// Three values of each type.
fn every_type() -> Vec<ArrayRef> {
    let long = "é".repeat(40);
    let lists = [vec![], vec![None], vec![Some(1), Some(2)]].map(Some);
    let numbers = ids([i64::MIN, 0, i64::MAX]).column(0).clone();
    let map = MapArray::new_from_strings(["a", "a", "b"].into_iter(), &numbers, &[0, 0, 1, 3]);
    let floats = Arc::new(Float64Array::from(vec![f64::NAN, 0.0, -0.0]));
    let decimals = Decimal128Array::from(vec![-129, 0, 99_999]);
    let times = TimestampMicrosecondArray::from(vec![-1, 0, 1 << 50]);
    vec![
        numbers,
        Arc::new(Int32Array::from(vec![-1, 0, 1])),
        Arc::new(BooleanArray::from(vec![true, false])),
        Arc::new(Float32Array::from(vec![f32::NAN, f32::INFINITY, -0.0])),
        floats.clone(),
        Arc::new(decimals.clone().with_precision_and_scale(5, 2).unwrap()),
        Arc::new(decimals.with_precision_and_scale(38, 10).unwrap()),
        Arc::new(StringArray::from(vec!["a/b#c".into(), format!("{long}a"), format!("{long}b")])),
        Arc::new(BinaryArray::from_iter_values([&[][..], &[0], &[255; 40]])),
        Arc::new(Date32Array::from(vec![-1, 0, 1])),
        Arc::new(Time64MicrosecondArray::from(vec![0, 1, 2])),
        Arc::new(times.clone()),
        Arc::new(times.with_timezone_utc()),
        Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists)),
        Arc::new(StructArray::from(batch([("x", floats)]))),
        Arc::new(StructArray::from(pairs([(1, 2), (2, 1), (2, 2)]))),
        Arc::new(map.unwrap()),
    ]
}

#[test]
fn keys_may_be_null_and_of_any_type() {
    for values in every_type() {
        let rows = UInt32Array::from_iter((0..values.len() as u32).map(Some).chain([None]));
        let keys = take(&values, &rows, None).unwrap();
        let like =
            batch([("key", keys.clone()), ("n", ids(vec![0; keys.len()]).column(0).clone())]);
        let partitioned = [by("identity", "key", None)];
        let by = if shape(&like, &partitioned, json!({})).is_ok() { &partitioned[..] } else { &[] };
        let world = World::new();
        let mut table = Updating::new(&world, like, by, json!({}), Changes::Keyed(vec![0]));
        let keys = cast(&keys, table.sink.schema().field(0).data_type()).unwrap();
        let with =
            |n| batch([("key", keys.clone()), ("n", ids(vec![n; keys.len()]).column(0).clone())]);
        table.change(&with(0), 1);
        table.commit();
        for row in 0..keys.len() {
            table.restart();
            table.change(&with(0).slice(row, 1), -1);
            table.change(&with(1).slice(row, 1), 1);
            table.commit_and_check();
        }
    }
}

#[test]
fn rows_of_every_type_survive_a_merge() {
    let columns = every_type().into_iter().zip('a'..);
    let columns = columns.map(|(values, name)| (name.to_string(), values.slice(0, 2), true));
    let rows = RecordBatch::try_from_iter_with_nullable(columns).unwrap();
    let world = World::new();
    let mut table = Updating::new(&world, rows.clone(), &[], json!({}), Changes::Unkeyed);
    let rows = crate::read::conform(&rows, &table.sink.schema()).unwrap();
    for _ in 0..9 {
        table.change(&rows, 1);
        table.commit();
    }
    assert_eq!(world.file_rows(), (vec![2, 16], vec![]));
    table.change(&take_record_batch(&rows, &UInt32Array::from(vec![1])).unwrap(), -8);
    table.commit_and_check();
}

#[test]
fn random_changes_leave_the_right_rows_in_few_files() {
    let layouts = [vec![], vec![by("truncate", "value", 2)]];
    for (seed, (version, changes)) in
        (0..).zip(itertools::iproduct!([2, 3], [Changes::Keyed(vec![0]), Changes::Unkeyed]))
    {
        let (world, mut random) = (World::new(), StdRng::seed_from_u64(seed));
        let options =
            json!({"format_version": version, "keep_snapshots": 2, "keep_snapshots_for": "0s"});
        // Rows move between partitions as their values change.
        let by = &layouts[usize::from(seed % 3 == 0)];
        let most_copies = if changes == Changes::Unkeyed { 3 } else { 1 };
        let mut table = Updating::new(&world, pairs([]), by, options, changes);
        let mut present = HashMap::new();
        for turn in 0..30 {
            for _ in 0..random.random_range(1..80) {
                let key = random.random_range(0..300);
                let writer = (key + turn / 7) as usize % 2;
                if let Some((value, copies)) = present.remove(&key) {
                    table.change_at(writer, &pairs([(key, value)]), &[0 - copies]);
                }
                if random.random_bool(0.8) {
                    let new = (random.random_range(0..4), random.random_range(1..=most_copies));
                    table.change_at(writer, &pairs([(key, new.0)]), &[new.1]);
                    present.insert(key, new);
                }
            }
            world.pass(60_000_000);
            table.commit_and_check();
            let (data, deletes) = world.file_rows();
            assert!(data.len() <= 20 && deletes.len() < data.len(), "{data:?} {deletes:?}");
            if turn % 7 == 6 {
                table.restart();
            }
        }
        assert!(world.files_in("data").len() < 70, "replaced files are deleted in time");
    }
}

#[test]
fn a_long_list_of_positions_is_not_rewritten_for_a_few_more() {
    let world = World::new();
    let mut table = Updating::of_pairs(&world, 2);
    table.change(&pairs((0..30_000).map(|key| (key, 0))), 1);
    table.commit();
    let mut delete = |keys: std::ops::Range<i64>| {
        table.change(&pairs(keys.map(|key| (key, 0))), -1);
        table.commit_and_check();
        world.file_rows()
    };
    delete(0..9000);
    delete(9000..9010);
    assert_eq!(delete(9010..9020), (vec![30_000], vec![20, 9000]));
    assert_eq!(delete(9020..12_000), (vec![30_000], vec![12_000]));
    assert_eq!(delete(12_000..16_000), (vec![14_000], vec![]));
}

#[test]
fn files_outside_the_keys_bounds_and_files_in_the_index_are_not_opened() {
    let world = World::new();
    let mut table = Updating::of_pairs(&world, 2);
    for start in [0, 100, 200] {
        table.change(&pairs((start..start + 10).map(|key| (key, 0))), 1);
        table.commit();
    }
    let mut files = world.files_in("data");
    files.sort();
    let hide = |file: &PathBuf| std::fs::rename(file, file.with_extension("hidden")).unwrap();
    hide(&files[1]);
    table.update([3, 203], 0, 1);
    table.commit();
    files.iter().step_by(2).for_each(hide);
    table.update([4, 204], 0, 1);
    table.commit();
    files.iter().for_each(|it| std::fs::rename(it.with_extension("hidden"), it).unwrap());
    table.check();
}

#[test]
fn a_reset_removes_the_delete_files_too() {
    for version in [2, 3] {
        let world = World::new();
        let mut table = Updating::of_pairs(&world, version);
        table.change(&pairs([(1, 0), (2, 0)]), 1);
        table.commit();
        table.update([1], 0, 1);
        table.commit();
        table.reset();
        table.change(&pairs([(1, 5), (3, 5)]), 1);
        table.update([1], 5, 6);
        table.commit_and_check();
        assert_eq!(world.file_rows(), (vec![2], vec![]));
        table.update([3], 5, 6);
        table.commit_and_check();
    }
}

#[test]
fn damaged_keys_are_refused_and_a_commit_is_repeated_without_them() {
    let world = World::new();
    let mut table = Updating::of_pairs(&world, 2);
    table.change(&pairs([(1, 0), (2, 0)]), 1);
    table.commit();
    table.update([1], 0, 1);
    let commit = table.prepare();
    let mut files = world.files_in(crate::write::PREPARED).into_iter();
    let keys = files.find(|it| it.extension().unwrap() == "parquet").unwrap();
    let bytes = std::fs::read(&keys).unwrap();
    std::fs::write(&keys, &bytes[1..]).unwrap();
    let refusal = world.wait(table.sink.commit(&commit)).unwrap_err().to_string();
    assert!(refusal.contains(".parquet") && refusal.contains("damaged"), "{refusal}");
    std::fs::write(&keys, bytes).unwrap();
    for _ in 0..2 {
        table.restart();
        world.wait(table.sink.commit(&commit)).unwrap();
        table.check();
    }
}
