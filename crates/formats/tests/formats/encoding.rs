use std::sync::Arc;

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::*;
use freshet_formats::encode;

use crate::table::json_lines;

fn batch(column: impl Array + 'static) -> RecordBatch {
    RecordBatch::try_from_iter([("v", make_array(column.to_data()))]).unwrap()
}

#[track_caller]
fn check(column: impl Array + 'static, expected: &[&str]) {
    let expected: Vec<_> = expected.iter().map(|it| format!("{{\"v\":{it}}}")).collect();
    let rows = batch(column);
    assert_eq!(json_lines(&rows), expected);
    assert_eq!(json_lines(&rows.slice(1, expected.len() - 1)), expected[1..]);
}

fn csv(rows: &RecordBatch) -> String {
    let mut out = Vec::new();
    encode::csv(rows, true, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn numbers_are_exact() {
    check(Int64Array::from(vec![Some(i64::MIN), None]), &["-9223372036854775808", "null"]);
    check(
        Float64Array::from(vec![0.1, f64::NAN, f64::NEG_INFINITY]),
        &["0.1", "\"NaN\"", "\"-Infinity\""],
    );
    let decimals = |scale| {
        Decimal128Array::from(vec![-5, 0, 1234]).with_precision_and_scale(9, scale).unwrap()
    };
    check(decimals(2), &["-0.05", "0.00", "12.34"]);
    check(decimals(-2), &["-500", "0", "123400"]);
}

#[test]
fn times_are_iso_8601_in_any_unit_and_year() {
    let micros = TimestampMicrosecondArray::from(vec![-1, 253_402_300_799_000_000, i64::MAX]);
    check(
        micros,
        &[
            "\"1969-12-31T23:59:59.999999\"",
            "\"9999-12-31T23:59:59\"",
            "\"+294247-01-10T04:00:54.775807\"",
        ],
    );
    check(
        TimestampNanosecondArray::from(vec![1]).with_timezone("Asia/Tokyo"),
        &["\"1970-01-01T00:00:00.000000001Z\""],
    );
    check(Date32Array::from(vec![19_782, -719_529]), &["\"2024-02-29\"", "\"-0001-12-31\""]);
    check(Time32MillisecondArray::from(vec![3_723_500]), &["\"01:02:03.500\""]);
    check(IntervalYearMonthArray::from(vec![14]), &["\"1 years 2 mons\""]);
}

#[test]
fn every_kind_of_text_is_escaped() {
    let text = StringArray::from(vec![Some("a\"\\\n\u{1}é"), None, Some("")]);
    let dictionary = DataType::Dictionary(Box::new(DataType::Int8), Box::new(DataType::Utf8));
    for data_type in [DataType::Utf8View, DataType::LargeUtf8, dictionary] {
        check(cast(&text, &data_type).unwrap(), &[r#""a\"\\\n\u0001é""#, "null", r#""""#]);
    }
    check(
        RunArray::<Int32Type>::from_iter([Some("a"), Some("a"), None]),
        &["\"a\"", "\"a\"", "null"],
    );
    check(BinaryArray::from(vec![&b"\x00\xfe"[..]]), &["\"00fe\""]);
    check(NullArray::new(1), &["null"]);
}

#[test]
fn nested_values_are_json_everywhere() {
    let lists = [Some(vec![Some(1), None]), None, Some(vec![Some(2), Some(3)])];
    check(
        FixedSizeListArray::from_iter_primitive::<Int32Type, _, _>(lists.clone(), 2),
        &["[1,null]", "null", "[2,3]"],
    );
    let list = ListArray::from_iter_primitive::<Int32Type, _, _>(lists);
    assert_eq!(
        encode::cells(&list).unwrap(),
        [Some("[1,null]".into()), None, Some("[2,3]".into())]
    );
    assert_eq!(csv(&batch(list)), "v\n\"[1,null]\"\n\n\"[2,3]\"\n");
}

#[test]
fn the_json_functions_union_is_its_value() {
    let json = [("is_json".to_owned(), "true".to_owned())];
    let fields = [
        Field::new("null", DataType::Null, true),
        Field::new("int", DataType::Int64, false),
        Field::new("str", DataType::Utf8, false),
        Field::new("object", DataType::Utf8, false).with_metadata(json.into()),
    ];
    let children: Vec<ArrayRef> = vec![
        Arc::new(NullArray::new(4)),
        Arc::new(Int64Array::from(vec![7; 4])),
        Arc::new(StringArray::from(vec!["{}"; 4])),
        Arc::new(StringArray::from(vec!["{\n}"; 4])),
    ];
    let union = UnionArray::try_new(
        UnionFields::try_new(0..4, fields).unwrap(),
        vec![0, 1, 2, 3].into(),
        None,
        children,
    );
    check(union.unwrap(), &["null", "7", "\"{}\"", "{ }"]);
}

#[test]
fn csv_tells_null_from_empty_and_guards_formulas() {
    let texts = [
        None,
        Some(""),
        Some("a \"b\""),
        Some("=1+1"),
        Some("-5.5"),
        Some("-A1,"),
        Some("@x"),
        Some("-"),
    ];
    let rows = RecordBatch::try_from_iter([
        ("=t", Arc::new(StringArray::from(texts.to_vec())) as ArrayRef),
        ("n", Arc::new(Int64Array::from(vec![-1; 8]))),
    ]);
    assert_eq!(
        csv(&rows.unwrap()),
        "'=t,n\n,-1\n\"\",-1\n\"a \"\"b\"\"\",-1\n'=1+1,-1\n-5.5,-1\n\"'-A1,\",-1\n'@x,-1\n-,-1\n"
    );
}
