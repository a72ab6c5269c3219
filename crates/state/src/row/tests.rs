use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, Field, Int32Type, IntervalMonthDayNano};

use super::*;

fn columns() -> Vec<ArrayRef> {
    let ints = || Arc::new(Int32Array::from(vec![Some(0), None, Some(-7), Some(300), Some(-7)]));
    let long = "z".repeat(200);
    let text = StringArray::from(vec![Some("a"), Some("a\0"), None, Some(""), Some(&long)]);
    let lists = [Some(vec![Some(1), None]), None, Some(vec![]), Some(vec![Some(1)]), None];
    let field = Arc::new(Field::new("n", DataType::Int32, true));
    let present = Some(vec![true, true, false, true, true].into());
    let intervals = [(1, 0, 0), (0, 40, 0), (0, 40, -1), (-1, 0, 5), (0, 0, 0)];
    vec![
        ints(),
        cast(ints().as_ref(), &DataType::Decimal128(20, 2)).unwrap(),
        Arc::new(UInt8Array::from(vec![0, 200, 3, 128, 127])),
        Arc::new(Float64Array::from(vec![-0.0, f64::NAN, -1.5, 0.0, f64::NEG_INFINITY])),
        Arc::new(BooleanArray::from(vec![Some(true), None, Some(false), None, Some(true)])),
        cast(&text, &DataType::Utf8View).unwrap(),
        Arc::new(text),
        Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists)),
        Arc::new(StructArray::new(vec![field].into(), vec![ints()], present)),
        Arc::new(IntervalMonthDayNanoArray::from_iter_values(
            intervals.map(|(months, days, nanos)| IntervalMonthDayNano::new(months, days, nanos)),
        )),
    ]
}

#[test]
fn rows_come_back_as_they_were() {
    let mut columns = columns();
    let keys = ["a", "b", "c"].into_iter();
    let maps =
        MapArray::new_from_strings(keys, &Int32Array::from(vec![1, 2, 3]), &[0, 1, 1, 3, 3, 3]);
    columns.extend([Arc::new(maps.unwrap()), new_null_array(&DataType::Null, 5)]);
    for first in 0..5 {
        let columns: Vec<_> = columns.iter().map(|it| it.slice(first, 5 - first)).collect();
        let types: Vec<_> = columns.iter().map(|it| it.data_type().clone()).collect();
        let rows = ByteRows::encode(&columns, 5 - first).unwrap();
        assert_eq!(decode(&types, &mut rows.iter().collect::<Vec<_>>()).unwrap(), columns);
    }
}

#[test]
fn sort_keys_compare_as_arrow_does() {
    for column in columns() {
        for (descending, nulls_first) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            let options = SortOptions { descending, nulls_first };
            let keys = ByteRows::sort_keys(&[(column.clone(), options)], 5).unwrap();
            let compare = make_comparator(&column, &column, options).unwrap();
            for (a, b) in (0..25).map(|pair| (pair / 5, pair % 5)) {
                assert_eq!(keys.get(a).cmp(keys.get(b)), compare(a, b), "{column:?} {a} {b}");
            }
        }
    }
}

#[test]
fn the_bytes_are_frozen() {
    let columns = columns();
    let row = [&columns[0], &columns[4], &columns[6], &columns[7]].map(|it| it.slice(0, 1));
    let rows = ByteRows::encode(&row, 1).unwrap();
    assert_eq!(rows.get(0), [1, 0, 0, 0, 0, 2, 2, b'a', 9, 5, 1, 1, 0, 0, 0, 1, 0]);
    let keys = ByteRows::sort_keys(&row.map(|it| (it, SortOptions::default())), 1).unwrap();
    assert_eq!(keys.get(0), [1, 128, 0, 0, 0, 1, 1, 1, b'a', 0, 0, 1, 1, 1, 128, 0, 0, 1, 1, 0, 0]);
}

#[test]
fn a_sort_key_doesnt_depend_on_the_other_rows_of_its_batch() {
    let values = [Some(i64::MIN), Some(-1), Some(0), Some(77), Some(i64::MAX), None];
    let column: ArrayRef = Arc::new(Int64Array::from(values.to_vec()));
    let by = |column: ArrayRef| {
        let order = |descending| (column.clone(), SortOptions { descending, nulls_first: false });
        ByteRows::sort_keys(&[order(true), order(false)], column.len()).unwrap()
    };
    assert!(by(column.slice(1, 4)).iter().eq(by(column).iter().skip(1).take(4)));
}
