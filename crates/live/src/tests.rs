//! The trees, indexes, filters and pages against a model.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{AsArray, Decimal128Array, Float64Array, Int32Array, RecordBatch, StringArray};
use arrow::datatypes::Int32Type;
use itertools::Itertools;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::table::Table;
use crate::{Delta, Filter, IndexDefinition, Layout, Position, Scan, Snapshot};

type Row = (Option<i32>, Option<String>, i8);

fn batch(rows: &[Row]) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable([
        ("n", Arc::new(Int32Array::from_iter(rows.iter().map(|it| it.0))) as _, true),
        ("s", Arc::new(StringArray::from_iter(rows.iter().map(|it| it.1.clone()))) as _, true),
        (
            "f",
            Arc::new(Float64Array::from_iter_values(rows.iter().map(|it| f64::from(it.2) / 2.0)))
                as _,
            true,
        ),
        (
            "d",
            Arc::new(Decimal128Array::from_iter_values(
                rows.iter().map(|it| i128::from(it.2) * 10_i128.pow(10)),
            )) as _,
            true,
        ),
    ])
    .unwrap()
}

fn row() -> impl Strategy<Value = Row> {
    let text = prop_oneof![20 => "[ab]{0,2}", 5 => "c{120,140}", 1 => "d{3000}"];
    (prop::option::weighted(0.95, -300..300), prop::option::weighted(0.9, text), -3..3_i8)
}

/// Page by page, each from a scan of its own.
fn read(table: &Table, pairs: &[(&str, String)], page: usize) -> Vec<Row> {
    let snapshot =
        Arc::new(Snapshot { table: table.clone(), position: Position::default(), reaches: None });
    let (mut all, mut bookmark) = (Vec::new(), None::<String>);
    loop {
        let mut scan = Scan::new(snapshot.clone(), Filter::parse(&table.layout, pairs).unwrap());
        bookmark.iter().for_each(|it| scan.resume(it).unwrap());
        let rows = table.layout.decode(scan.rows(page).iter()).unwrap();
        let halves = rows
            .column(2)
            .as_primitive::<arrow::datatypes::Float64Type>()
            .values()
            .iter()
            .map(|it| (it * 2.0) as i8);
        let texts = rows.column(1).as_string::<i32>().iter().map(|it| it.map(String::from));
        all.extend(itertools::izip!(rows.column(0).as_primitive::<Int32Type>(), texts, halves));
        bookmark = scan.bookmark();
        if bookmark.is_none() {
            return all;
        }
    }
}

fn index(columns: &[&str], is_unique: bool) -> IndexDefinition {
    IndexDefinition {
        name: columns.concat(),
        columns: columns.iter().map(|it| it.to_string()).collect(),
        is_unique,
    }
}

/// Each step adds some rows, and takes so many in a hundred away.
fn compare_scans(
    steps: Vec<(Vec<(Row, i64)>, usize)>,
    (low, high, half): (i32, i32, i8),
    page: usize,
) {
    let layout = Layout::new(&batch(&[]).schema(), None).unwrap();
    let (mut table, mut model, mut earlier) =
        (Table::new(layout.clone()), BTreeMap::<Row, i64>::new(), Vec::<(Table, Vec<Row>)>::new());
    table.indexes = vec![
        table.build(&index(&["f", "n"], false)).unwrap(),
        table.build(&index(&["s", "n"], true)).unwrap(),
    ];
    for (mut changes, share) in steps {
        changes.extend(
            model
                .iter()
                .enumerate()
                .filter(|it| it.0 / 7 % 100 < share)
                .map(|(_, it)| (it.0.clone(), -it.1)),
        );
        let (rows, mut delta) = (
            layout.encode(&batch(&changes.iter().map(|it| it.0.clone()).collect_vec())).unwrap(),
            Delta::default(),
        );
        for (bytes, (row, weight)) in rows.iter().zip(changes) {
            delta.push(&[bytes], weight);
            *model.entry(row).or_default() += weight;
        }
        model.retain(|_, it| *it > 0);
        table = table.with(&layout.net([&delta])).unwrap();
        earlier.push((
            table.clone(),
            model.iter().flat_map(|it| vec![it.0.clone(); *it.1 as usize]).collect_vec(),
        ));
    }
    table.indexes.push(table.build(&index(&["d"], false)).unwrap());
    for (table, rows) in &earlier {
        assert_eq!(&read(table, &[], page), rows);
        assert_eq!(table.rows.rows, rows.len() as u64);
        let named = rows.iter().filter_map(|it: &Row| it.0.zip(it.1.as_ref()));
        assert_eq!(table.violation().is_some(), named.duplicates().next().is_some());
    }
    let (low_text, high_text, f) =
        (low.to_string(), high.to_string(), (f64::from(half) / 2.0).to_string());
    type Test<'a> = &'a dyn Fn(&Row) -> bool;
    let cases: [(&[(&str, String)], Test); 6] = [
        (&[("n.gt", low_text.clone()), ("n.lte", high_text.clone())], &|it| {
            it.0.is_some_and(|it| it > low && it <= high)
        }),
        (&[("n", low_text.clone()), ("n", high_text.clone()), ("s.ne", "a".into())], &|it| {
            [Some(low), Some(high)].contains(&it.0) && it.1.as_ref().is_some_and(|it| it != "a")
        }),
        (&[("f", f.clone()), ("n.lt", low_text.clone())], &|it| {
            it.2 == half && it.0.is_some_and(|it| it < low)
        }),
        (&[("f.gte", f.clone())], &|it| it.2 >= half),
        (&[("d.lt", half.to_string())], &|it| it.2 < half),
        (&[("s.is", "null".into()), ("n.is", "not_null".into())], &|it| {
            it.1.is_none() && it.0.is_some()
        }),
    ];
    for (pairs, holds) in cases {
        let expected =
            earlier[earlier.len() - 1].1.iter().filter(|it| holds(it)).cloned().collect_vec();
        assert_eq!(read(&table, pairs, page).into_iter().sorted().collect_vec(), expected);
    }
}

fn resume_anywhere(rows: &[Row], tails: Vec<Vec<u8>>) {
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
    let (layout, mut delta) =
        (Layout::new(&batch(&[]).schema(), Some(vec![1, 2, 0])).unwrap(), Delta::default());
    layout.encode(&batch(rows)).unwrap().iter().for_each(|it| delta.push(&[it], 1));
    let table = Table::new(layout.clone()).with(&layout.net([&delta])).unwrap();
    let snapshot = Arc::new(Snapshot { table, position: Position::default(), reaches: None });
    for tail in tails {
        let mut scan = Scan::new(snapshot.clone(), Filter::default());
        let head = BASE64.decode(scan.bookmark().unwrap()).unwrap();
        scan.resume(&BASE64.encode([head, tail].concat())).unwrap();
        assert!(scan.map(|it| it.unwrap().num_rows()).sum::<usize>() <= 200);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_scan_gives_what_the_model_has(
        steps in prop::collection::vec((prop::collection::vec((row(), 1..3_i64), 0..900), 0..100_usize), 1..8),
        (low, high, half, page) in (-300..300, -300..300, -3..3_i8, 1..700_usize),
    ) {
        compare_scans(steps, (low, high, half), page);
    }

    #[test]
    fn no_bookmark_makes_a_scan_panic(rows in prop::collection::vec(row(), 200), tails in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 200)) {
        resume_anywhere(&rows, tails);
    }
}
