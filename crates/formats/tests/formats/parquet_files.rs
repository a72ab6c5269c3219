use std::ops::Range;
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use bytes::Bytes;
use freshet_core::{Error, ErrorKind, Result};
use freshet_formats::Ranges;
use freshet_formats::parquet::{ParquetReader, infer};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;

use crate::table::{Outcome, Table, assert_has, columns};

struct File {
    bytes: Bytes,
    /// Reads that start before this fail.
    outage: u64,
}

impl Ranges for File {
    fn len(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let read = |it: &Range<u64>| match it.start < self.outage {
            true => Err(Error::unavailable("the store is down")),
            false => Ok(self.bytes.slice(it.start as usize..it.end as usize)),
        };
        ranges.iter().map(read).collect()
    }
}

fn file(bytes: impl Into<Bytes>) -> Arc<File> {
    Arc::new(File { bytes: bytes.into(), outage: 0 })
}

fn write(rows: &RecordBatch, group_rows: usize) -> Arc<File> {
    let properties =
        WriterProperties::builder().set_max_row_group_row_count(Some(group_rows)).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), rows.schema(), Some(properties)).unwrap();
    writer.write(rows).unwrap();
    file(writer.into_inner().unwrap())
}

fn from_json(declaration: &str, lines: &str) -> Arc<File> {
    let chunk = Table::json(declaration).open(lines.as_bytes(), None, false).unwrap().next(1 << 20);
    write(&chunk.unwrap().unwrap().decode().unwrap().0.rows, 1000)
}

fn read(file: &Arc<File>, declaration: &str, wanted: &[usize]) -> Result<Outcome> {
    let mut reader =
        ParquetReader::open("f".into(), file.clone(), columns(declaration), wanted, 0)?;
    let mut outcome = Outcome::default();
    while let Some(chunk) = reader.next(100)? {
        let (decoded, places) = chunk.decode()?;
        outcome.add(decoded, &places);
    }
    Ok(outcome)
}

fn numbers(rows: i64, group_rows: usize) -> Arc<File> {
    let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(0..rows));
    let texts = cast(&numbers, &DataType::Utf8View).unwrap();
    write(&RecordBatch::try_from_iter([("n", numbers), ("t", texts)]).unwrap(), group_rows)
}

#[test]
fn chunks_decode_in_any_order_from_any_row() {
    let file = numbers(1000, 300);
    assert_eq!(infer("f", &*file).unwrap(), columns("n Int64; t Utf8"));
    let mut reader = ParquetReader::open(
        "f".into(),
        file.clone(),
        columns("T Utf8; x Int64; n Int32"),
        &[0, 1, 2],
        250,
    )
    .unwrap();
    let mut sizes = [70, 70, 70, 9, 500].into_iter().cycle();
    let chunks: Vec<_> = std::iter::from_fn(|| reader.next(sizes.next()?).unwrap()).collect();
    let threads: Vec<_> =
        chunks.into_iter().rev().map(|it| std::thread::spawn(|| it.decode().unwrap())).collect();
    let mut outcome = Outcome::default();
    threads
        .into_iter()
        .rev()
        .map(|it| it.join().unwrap())
        .for_each(|(decoded, places)| outcome.add(decoded, &places));
    assert_eq!(
        outcome.rows,
        (250..1000).map(|n| format!(r#"{{"T":"{n}","x":null,"n":{n}}}"#)).collect::<Vec<_>>()
    );
    assert_eq!(outcome.offsets, (250..1000).collect::<Vec<_>>());
    assert_eq!((reader.position(), reader.rows()), (1000, 1000));
    assert_eq!(read(&file, "n Int64", &[]).unwrap().rows.len(), 1000);
}

#[test]
fn a_value_that_does_not_fit_exactly_rejects_its_row() {
    let lines = r#"{"i":1,"f":-0.0,"d":1.50,"s":"2024-03-10"}
{"i":300}
{"i":1,"f":1.5}
{"i":1,"d":1.55}
{"i":1,"s":"soon"}
{"f":2}
{"i":2}"#;
    let file = from_json("i Int64; f Float64; d Decimal128(9, 2); s Utf8", lines);
    let declaration = "i! Int8; f Int64; d Decimal128(5, 1); s Date32";
    let outcome = read(&file, declaration, &[0, 1, 2, 3]).unwrap();
    outcome.is(
        &[r#"{"i":1,"f":0,"d":1.5,"s":"2024-03-10"}"#, r#"{"i":2,"f":null,"d":null,"s":null}"#],
        &[(2, "`i`"), (3, "`f`"), (4, "`d`"), (5, "`s`"), (6, "NOT NULL")],
    );
    assert_eq!(outcome.bad[0].record.payload, r#"{"i":300,"f":null,"d":null,"s":null}"#);
    read(&file, declaration, &[]).unwrap().is(&["{}"; 6], &[(6, "NOT NULL")]);
    assert_has(&read(&file, "j! Int64", &[]).unwrap_err().to_string(), &["f: ", "`j`"]);
}

#[test]
fn nested_values_convert_by_name() {
    let lines = r#"{"l":[{"A":1},null],"m":{"k":1}}
{"l":[{"A":1},{"A":999}]}
{"l":[{}]}
{"l":null}"#;
    let file = from_json(r#"l List(Struct("x": Utf8, "A": Int64)); m Map"#, lines);
    read(&file, r#"l List(Struct("a": non-null Int8)); m Utf8"#, &[0, 1]).unwrap().is(
        &[r#"{"l":[{"a":1},null],"m":"{\"k\":1}"}"#, r#"{"l":null,"m":null}"#],
        &[(2, "TINYINT"), (3, "NOT NULL")],
    );
    assert_eq!(
        infer("f", &*file).unwrap(),
        columns(r#"l List(Struct("x": Utf8, "A": Int64)); m Map"#)
    );
}

#[test]
fn digits_below_a_microsecond_are_cut() {
    let nanos: ArrayRef =
        Arc::new(TimestampNanosecondArray::from(vec![-1]).with_timezone("Asia/Tokyo"));
    let file = write(&RecordBatch::try_from_iter([("t", nanos)]).unwrap(), 10);
    assert_eq!(infer("f", &*file).unwrap(), columns("t Timestamptz"));
    read(&file, "t Timestamptz", &[0])
        .unwrap()
        .is(&[r#"{"t":"1969-12-31T23:59:59.999999Z"}"#], &[]);
}

#[test]
fn damage_is_an_error_that_names_the_file() {
    let sound = numbers(20, 10).bytes.to_vec();
    let mut errors = 0;
    for (at, flip) in (0..sound.len()).flat_map(|at| [(at, 1), (at, 0x7f), (at, 0xff)]) {
        let mut bytes = sound.clone();
        bytes[at] ^= flip;
        if let Err(error) = read(&file(bytes), "n Int64; t Utf8", &[0, 1]) {
            assert!(
                error.to_string().starts_with("f: ") && error.kind() == ErrorKind::Data,
                "{error:?}"
            );
            errors += 1;
        }
    }
    assert!(errors > 100);
    assert_has(
        &read(&file(sound[..200].to_vec()), "n Int64", &[0]).unwrap_err().to_string(),
        &["f: ", "truncated"],
    );
    read(&file(Vec::new()), "n! Int64", &[0]).unwrap().is(&[], &[]);
}

#[test]
fn a_footer_cannot_exhaust_the_stack_or_the_memory() {
    // Version 1, then a schema: 100,000 groups named `g` within each other, or 2^31 - 1 promised.
    let deep =
        [&b"\x15\x02\x19\xfc\xa0\x8d\x06"[..], &b"\x35\x00\x18\x01g\x15\x02\x00".repeat(100_000)]
            .concat();
    let promised = b"\x15\x02\x19\xfc\xff\xff\xff\xff\x07\x00";
    // As many pairs of metadata, under the head of a number. Then 2^21 of them, which are empty.
    let disguised = b"\x55\xfc\xff\xff\xff\xff\x07\x00";
    let empty = [&b"\x59\xfc\x80\x80\x80\x01"[..], &vec![0; (1 << 21) + 1]].concat();
    // A group with a name of 2^16 letters, and 2^14 columns within it.
    let long = [
        &b"\x29\xfc\x81\x80\x01\x48\x80\x80\x04"[..],
        &vec![b'g'; 1 << 16],
        b"\x15\x80\x80\x02\x00",
        &b"\x15\x02\x25\x00\x18\x01c\x00".repeat(1 << 14),
        b"\x00",
    ]
    .concat();
    for footer in [&deep[..], promised, disguised, &empty, &long] {
        let bytes = [b"PAR1", footer, &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat();
        assert_has(
            &infer("f", &*file(bytes)).unwrap_err().to_string(),
            &["f: ", "footer is malformed"],
        );
    }
}

#[test]
fn a_page_header_cannot_exhaust_the_memory() {
    // A dictionary of 2^31 - 1 bytes, and one of as many values.
    let bytes = b"\x15\x04\x15\xfe\xff\xff\xff\x0f\x15\x10\x4c\x15\x02\x15\x00\x00\x00";
    let values = b"\x15\x04\x15\x10\x15\x10\x4c\x15\xfe\xff\xff\xff\x0f\x15\x00\x00\x00";
    for header in [bytes, values] {
        let mut damaged = numbers(20, 20).bytes.to_vec();
        damaged[4..4 + header.len()].copy_from_slice(header);
        let error = read(&file(damaged), "n Int64", &[0]).unwrap_err();
        assert_has(&error.to_string(), &["f: ", "larger than its column"]);
    }
}

#[test]
fn an_outage_is_not_taken_for_damage() {
    let file = Arc::new(File { bytes: numbers(20_000, 20_000).bytes.clone(), outage: 100 });
    assert_eq!(read(&file, "n Int64", &[0]).unwrap_err().kind(), ErrorKind::Unavailable);
}
