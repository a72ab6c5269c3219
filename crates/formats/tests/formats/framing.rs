//! Chunks, positions, growing files, compression and limits.

use std::io::Write;

use freshet_formats::TextPosition;
use proptest::prelude::*;
use serde_json::json;

use crate::table::{Outcome, Table, assert_has, drain, seeded};

fn gzip(text: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(text).unwrap();
    encoder.finish().unwrap()
}

fn zstd(text: &[u8]) -> Vec<u8> {
    zstd::encode_all(text, 1).unwrap()
}

fn utf16(text: &str) -> Vec<u8> {
    "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect()
}

fn numbered(rows: usize) -> String {
    (0..rows).map(|row| format!("{{\"a\":{row}}}\n")).collect()
}

/// A table, and a file for it that is made of sound and broken pieces.
fn messy_file() -> impl Strategy<Value = (bool, String)> {
    let file = |heads: &'static [&str], pieces: &'static [&str], tails: &'static [&str]| {
        let pieces = prop::collection::vec(prop::sample::select(pieces), 0..40);
        (prop::sample::select(heads), pieces, prop::sample::select(tails))
            .prop_map(|(head, pieces, tail)| format!("{head}{}{tail}", pieces.concat()))
    };
    let json = file(
        &["", "[", "{\n\"a\":0}", "{\"a\":0}\n"],
        &[
            "{\"a\":1}",
            "{\"a\":2,\"b\":\"é\\\"}\"}\n",
            "{\"a\":3}\r\n",
            "\n",
            ",",
            " ",
            "{",
            "}",
            "[",
            "]",
            "\"",
            "\\",
            "\"b\":",
        ],
        &["", "\n]"],
    );
    let csv = file(
        &["a,b\n", "title\r\na, b\r\n", "a,b\r"],
        &["1,x\n", "2,\"é\n\"\"\"\r\n", "3", ",", "\"", "\n", "\r", " ", "y"],
        &[""],
    );
    prop_oneof![json.prop_map(|it| (false, it)), csv.prop_map(|it| (true, it))]
}

fn table(is_csv: bool, limit: usize) -> Table {
    let table = if is_csv { Table::csv } else { Table::json };
    table("a Int64; b Utf8").with(json!({"max_record_size": limit}))
}

/// Reads with a new reader for each chunk, from a position that was stored as text.
fn read_resuming(table: &Table, file: &[u8], target_bytes: usize) -> freshet_core::Result<Outcome> {
    let (mut outcome, mut stored) = (Outcome::default(), "null".to_owned());
    loop {
        let mut reader = table.open(file, serde_json::from_str(&stored).unwrap(), false)?;
        let Some(chunk) = reader.next(target_bytes)? else { return Ok(outcome) };
        let (decoded, places) = chunk.decode()?;
        outcome.add(decoded, &places.unwrap());
        stored = serde_json::to_string(&reader.position()).unwrap();
    }
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn neither_chunk_size_nor_resuming_changes_the_result(
        (is_csv, text) in messy_file(),
        target in 1..80_usize,
        limit in prop::sample::select(&[30, 1000][..]),
        wrapping in 0..8,
    ) {
        let table = table(is_csv, limit);
        let (first, second) = text.as_bytes().split_at(text.len() / 2);
        let file = match wrapping {
            0 => [gzip(first), gzip(second)].concat(),
            1 => [zstd(first), zstd(second)].concat(),
            2 => utf16(&text),
            _ => text.clone().into_bytes(),
        };
        let comparable = |it: freshet_core::Result<Outcome>| it.map_err(|error| error.to_string());
        let expected = comparable(table.read_in(text.as_bytes(), 1 << 20));
        prop_assert_eq!(&comparable(table.read_in(&file, target)), &expected);
        prop_assert_eq!(&comparable(read_resuming(&table, &file, target)), &expected);
    }

    #[test]
    fn a_file_read_as_it_grows_gives_the_same((is_csv, text) in messy_file(), step in 1..30_usize) {
        let (table, file) = (table(is_csv, 1000), text.as_bytes());
        if let Ok(expected) = table.read_in(file, 1 << 20) {
            let (mut outcome, mut position) = (Outcome::default(), None);
            let growth = (0..file.len()).step_by(step).map(|length| (length, true));
            for (length, growing) in growth.chain([(file.len(), false)]) {
                let mut reader = table.open(&file[..length], position, growing).unwrap();
                drain(&mut reader, 64, &mut outcome).unwrap();
                position = Some(reader.position());
            }
            prop_assert_eq!(outcome, expected);
        }
    }
}

#[test]
fn large_files_resume_past_their_head() {
    let (table, text) = (Table::json("a Int64"), numbered(40_000));
    for file in [text.clone().into_bytes(), gzip(text.as_bytes()), utf16(&text)] {
        let outcome = read_resuming(&table, &file, 100_000).unwrap();
        assert!(outcome.rows.iter().eq(text.lines()));
        assert_eq!(outcome.records[39_999].position, "f:40000");
        let beyond = TextPosition { offset: text.len() as u64 + 1, ..TextPosition::default() };
        assert_has(
            &table.open(&file, Some(beyond), false).err().unwrap().to_string(),
            &["f: ", "ends before"],
        );
    }
}

#[test]
fn an_unfinished_last_line_waits() {
    for (table, file) in
        [(Table::json("a Int64"), "{\"a\":1}\n{\"a\":2}"), (Table::csv("a Int64"), "a\n1\n2")]
    {
        let mut outcome = Outcome::default();
        drain(&mut table.open(file.as_bytes(), None, true).unwrap(), 1024, &mut outcome).unwrap();
        outcome.is(&[r#"{"a":1}"#], &[]);
    }
}

#[test]
fn damaged_compression_is_an_error_that_names_the_file() {
    let (table, text) = (Table::json("a Int64"), numbered(30_000));
    for mut file in [gzip(text.as_bytes()), zstd(text.as_bytes())] {
        for length in [5, file.len() / 2, file.len() - 1] {
            assert_has(&table.refuse(&file[..length]), &["f: ", "truncated"]);
            let (mut reader, mut outcome) =
                (table.open(&file[..length], None, true).unwrap(), Outcome::default());
            drain(&mut reader, 4096, &mut outcome).unwrap();
            assert!(reader.is_cut_short() && outcome.bad.is_empty());
            assert!(outcome.rows.iter().eq(text.lines().take(outcome.rows.len())));
        }
        file.extend(b"this is not compressed");
        assert_has(&table.refuse(&file), &["f: ", "can't be decompressed"]);
    }
    assert_has(&table.refuse(b"PK\x03\x04"), &["zip"]);
    assert_has(&table.refuse(gzip(&gzip(b"{}"))), &["twice"]);
}

#[test]
fn an_endless_line_is_refused() {
    let endless = "x".repeat(17 << 20);
    assert_has(
        &Table::json("a Int64").refuse(format!("{{}}\n{endless}")),
        &["f:2", "16MiB", "max_record_size"],
    );
    assert_has(&Table::json("a Int64").refuse(format!("[{{\"a\":\"{endless}")), &["f:1", "16MiB"]);
    assert_has(&Table::csv("a Int64").refuse(format!("a\n1\n\"{endless}")), &["f:3", "16MiB"]);
    assert_has(&Table::csv("a Int64").refuse(endless), &["f: line 1", "1MiB"]);
}

#[test]
fn a_bomb_is_refused_unless_the_limit_is_raised() {
    let bomb =
        [zstd(b"{}\n"), zstd(&[vec![b' '; 1 << 20], vec![b'\n']].concat()).repeat(200)].concat();
    let frame = |table: Table| {
        let mut reader = table.open(&bomb, None, false)?;
        while reader.next(2 << 20)?.is_some() {}
        Ok::<_, freshet_core::Error>(reader.position().line)
    };
    let error = frame(Table::json("a Int64")).unwrap_err();
    assert_has(&format!("{error} {:?}", error.help()), &["f: ", "bomb", "max_compression_ratio"]);
    assert_eq!(
        frame(Table::json("a Int64").with(json!({"max_compression_ratio": 100_000}))).unwrap(),
        201
    );
}

#[test]
fn long_runs_of_blank_lines_are_counted_without_being_decoded() {
    for (table, head) in [(Table::json("a Int64"), "{}\n"), (Table::csv("a Int64"), "a\n")] {
        let file = format!("{head}{}x\n", " \r\n".repeat(1000));
        assert_eq!(table.read(&file).bad[0].record.position, "f:1002");
        assert_eq!(table.read_in(file.as_bytes(), 200).unwrap(), table.read(&file));
    }
}

#[test]
fn empty_records_of_a_wide_table_make_small_chunks() {
    let declaration = (0..1000).map(|at| format!("c{at} Int64")).collect::<Vec<_>>().join(";");
    let headless = Table::csv(&declaration).with(json!({"header": false}));
    for (table, record) in
        [(Table::json(&declaration), "{}\n"), (Table::json(&declaration), "{}"), (headless, "1\n")]
    {
        let chunk =
            table.open(record.repeat(100_000).as_bytes(), None, false).unwrap().next(512 << 10);
        assert_eq!(chunk.unwrap().unwrap().decode().unwrap().0.rows.num_rows(), (2 << 20) / 1000);
    }
}
