use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use freshet_core::ErrorKind;
use freshet_core::time::{TIMESTAMP, timestamptz};

use super::*;

fn of(columns: &[(&str, DataType)], by: &[PartitionBy], options: Value) -> Result<Shape> {
    let fields = columns.iter().map(|(name, it)| Field::new(*name, it.clone(), true));
    Shape::new(&Schema::new(Vec::from_iter(fields)), by, options.as_object().unwrap())
}

#[test]
fn columns_take_their_storable_form() {
    use DataType::*;
    for (given, stored) in [
        (UInt16, Int32),
        (UInt32, Int64),
        (UInt64, Decimal128(20, 0)),
        (Decimal256(10, -2), Decimal128(12, 0)),
        (Dictionary(Int8.into(), Utf8View.into()), Utf8),
        (FixedSizeBinary(4), Binary),
        (Timestamp(TimeUnit::Nanosecond, None), TIMESTAMP),
        (Timestamp(TimeUnit::Second, Some("Europe/Berlin".into())), timestamptz()),
        (DataType::new_large_list(Int8, false), DataType::new_list(Int32, true)),
    ] {
        assert_eq!(
            of(&[("c", given)], &[], json!({})).unwrap().schema().field(0).data_type(),
            &stored
        );
    }
}

#[test]
fn mistakes_are_refused_by_name() {
    let deep = (0..40).fold(DataType::Int32, |inner, _| DataType::new_list(inner, true));
    let columns = [("id", DataType::Int64), ("ts", TIMESTAMP), ("x", DataType::Float64)];
    let partitioned = |by: &[PartitionBy]| of(&columns, by, json!({}));
    for (shape, expected) in [
        (of(&[("n", DataType::Null)], &[], json!({})), "column `n`: Iceberg can't store"),
        (of(&[("d", deep)], &[], json!({})), "column `d`: it is nested more than 32"),
        (of(&[("a", TIMESTAMP), ("a", TIMESTAMP)], &[], json!({})), "two columns are named `a`"),
        (of(&columns, &[], json!({"format_version": 1})), "`format_version` must be 2 or 3"),
        (of(&columns, &[], json!({"level": 1})), "unknown option `level`"),
        (partitioned(&[by("day", "id", None)]), "can't partition by day(id)"),
        (partitioned(&[by("identity", "x", None)]), "a column of type Float64"),
        (partitioned(&[by("day", "tz", None)]), "no column `tz`"),
        (partitioned(&[by("bucket", "id", 0)]), "`bucket` needs a number"),
        (partitioned(&[by("week", "ts", None)]), "unknown partition transform `week`"),
        (partitioned(&[by("Days", "ts", None), by("hours", "ts", None)]), "already partitioned"),
    ] {
        let error = shape.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Invalid && error.to_string().contains(expected),
            "{error}"
        );
    }
}

#[test]
fn a_table_comes_back_with_the_shape_it_was_given() {
    let world = World::new();
    let pair = DataType::Struct(vec![Field::new("n", DataType::Binary, true)].into());
    let columns =
        [("é 1", DataType::new_list(pair, true)), ("ts", TIMESTAMP), ("ts_day", DataType::Utf8)];
    let shape =
        of(&columns, &[by("day", "ts", None), by("truncate", "ts_day", 2)], json!({})).unwrap();
    let name = TableName::new("../..", "a/b");
    world.wait(world.lake().create(&name, &shape)).unwrap();
    let again = world.wait(world.lake().create(&name, &shape)).unwrap_err();
    assert_eq!(again.to_string(), "lake.../...a/b already exists");
    let table = world.wait(world.lake().table(&name)).unwrap().unwrap();
    assert_eq!(table.schema(), shape.schema());
    assert_eq!(table.describe_partitioning(), ["day(ts)", "truncate(2, ts_day)"]);
    assert!(world.folder.path().join("lake/%2E.%2F../a%2Fb/metadata").is_dir());
    assert_eq!(world.wait(world.lake().tables()).unwrap(), [name]);
}
