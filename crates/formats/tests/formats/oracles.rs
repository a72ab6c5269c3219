//! The decoders against `serde_json` and the `csv` crate.

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::table::{Table, seeded};

const NAMES: [&str; 6] = ["i", "f", "s", "b", "l", "o"];
const COLUMNS: &str =
    r#"i Int32; f Float64; s Utf8; b! Utf8; l List(Int32); o Struct("i": Int32, "s": Utf8)"#;

/// What the column or field `name` makes of a value, if it fits. Only values that both sides can
/// judge are put where numbers are read: see [`is_judged`].
fn expected(name: &str, raw: Option<&RawValue>) -> Option<Value> {
    let Some(raw) = raw.map(RawValue::get).filter(|it| *it != "null") else {
        return (name != "b").then_some(Value::Null);
    };
    let text = if raw.starts_with('"') { serde_json::from_str(raw).ok()? } else { raw.to_owned() };
    let number = || text.trim_ascii().parse::<f64>().ok().filter(|it| it.is_finite());
    match name {
        "i" => number().filter(|it| f64::from(*it as i32) == *it).map(|it| json!(it as i32)),
        "f" => number().map(|it| json!(it)),
        "l" => serde_json::from_str::<Vec<&RawValue>>(raw)
            .ok()?
            .into_iter()
            .map(|it| expected("i", Some(it)))
            .collect(),
        "o" => object(raw, &["i", "s"], &["i", "s"]),
        _ => Some(text.into()),
    }
}

fn object(text: &str, declared: &[&str], wanted: &[&str]) -> Option<Value> {
    let members: HashMap<String, &RawValue> = serde_json::from_str(text).ok()?;
    let member = |name: &str| members.get(name).copied();
    if declared.contains(&"b") && member("b").is_none_or(|it| it.get() == "null") {
        return None;
    }
    wanted.iter().map(|name| Some((name.to_string(), expected(name, member(name))?))).collect()
}

/// A float is the oracle for integers too, so it mustn't lose digits to underflow.
fn is_judged(line: &str) -> bool {
    line.split("e-").skip(1).all(|rest| rest.bytes().take_while(u8::is_ascii_digit).count() < 3)
}

fn members(value: impl Strategy<Value = String>, most: usize) -> impl Strategy<Value = String> {
    let key = select(
        &[
            "i",
            "f",
            "s",
            "b",
            "l",
            "o",
            "\\u0069",
            "other",
            "a key that is longer than a vector register",
        ][..],
    );
    let member = (key, select(&[":", ":", ": ", " :\t"][..]), value)
        .prop_map(|(key, colon, value)| format!("\"{key}\"{colon}{value}"));
    (prop::collection::vec(member, 0..most), select(&[",", ", "][..]))
        .prop_map(|(members, comma)| members.join(comma))
}

fn value() -> impl Strategy<Value = String> {
    let scalar = prop_oneof![
        4 => "-?(0|[1-9][0-9]{0,9})",
        1 => "-?[1-9][0-9]{10,20}",
        1 => "-?(0|[1-9][0-9]{0,3})(\\.[05]{1,2})?(e[-+]?[0-9])?",
        1 => "null|true|false",
        2 => r#""([a-c 0-9{}\[\],:é😀]|\\[nt"\\/]|\\u00e9|\\ud83d\\ude00){0,12}x{0,90}""#,
    ];
    scalar.prop_recursive(3, 12, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4)
                .prop_map(|it| format!("[{}]", it.join(" ,"))),
            members(inner, 4).prop_map(|it| format!("{{{it}}}")),
        ]
    })
}

/// A line, then that line again with a character changed, so that predictions are put to the test.
fn lines() -> impl Strategy<Value = [String; 2]> {
    let change = (
        any::<Index>(),
        0..2_usize,
        select(
            &["", "\"", "\\", "{", "}", "[", "]", ",", ":", " ", "0", "-", ".", "e", "\t", "n"][..],
        ),
    );
    (members(value(), 6), change).prop_map(|(members, (place, removed, inserted))| {
        let line = format!("{{\"b\":1{}{members}}}", if members.is_empty() { "" } else { "," });
        let mut letters: Vec<_> = line.chars().collect();
        let at = place.index(letters.len());
        letters.splice(at..at + removed, inserted.chars());
        [line, letters.into_iter().collect()]
    })
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn json_agrees_with_serde_json(lines in prop::collection::vec(lines(), 1..6), projection in 0..64) {
        let lines: Vec<_> = lines.into_iter().flatten().filter(|it| is_judged(it)).collect();
        let wanted: Vec<usize> = (0..6).filter(|at| projection >> at & 1 == 1).collect();
        let names: Vec<_> = wanted.iter().map(|&at| NAMES[at]).collect();
        let table = Table::json(COLUMNS).wanting(&wanted);
        let outcome = table.read(lines.join("\n"));
        let expected: Vec<_> = lines.iter().map(|it| object(it, &NAMES, &names)).collect();
        let rows: Vec<Value> = outcome.rows.iter().map(|it| serde_json::from_str(it).unwrap()).collect();
        prop_assert_eq!(rows, expected.iter().flatten().cloned().collect::<Vec<_>>());
        let bad = lines.iter().zip(&expected).filter(|(_, it)| it.is_none()).map(|(line, _)| line);
        prop_assert!(bad.eq(outcome.bad.iter().map(|it| &it.record.payload)));

        let sound = lines.iter().filter(|it| serde_json::from_str::<HashMap<String, &RawValue>>(it).is_ok());
        let array = format!("[{}]", sound.cloned().collect::<Vec<_>>().join(","));
        prop_assert_eq!(table.read(array).rows, outcome.rows);
    }

    #[test]
    fn integers_of_every_length_are_exact(values in prop::collection::vec((any::<i64>(), 0..64), 1..20)) {
        let lines: Vec<_> = values.iter().map(|(value, shift)| json!({"a": value >> shift}).to_string()).collect();
        prop_assert_eq!(Table::json("a Int64").read(lines.join("\n")).rows, lines);
    }

    #[test]
    fn csv_agrees_with_the_csv_crate(
        rows in prop::collection::vec(prop::array::uniform2("[a é,;\t\"\r\n]{0,6}x{0,40}"), 0..12),
        delimiter in select(&b",;\t|"[..]),
        quotes_all: bool,
        crlf: bool,
    ) {
        let mut writer = csv::WriterBuilder::new()
            .delimiter(delimiter)
            .quote_style(if quotes_all { csv::QuoteStyle::Always } else { csv::QuoteStyle::Necessary })
            .terminator(if crlf { csv::Terminator::CRLF } else { csv::Terminator::Any(b'\n') })
            .from_writer(Vec::new());
        writer.write_record(["a", "n", "b"]).unwrap();
        rows.iter().for_each(|[a, b]| writer.write_record([a, "1", b]).unwrap());
        let file = writer.into_inner().unwrap();
        let mut reader = csv::ReaderBuilder::new().delimiter(delimiter).from_reader(&file[..]);
        let expected = reader.records().map(|record| {
            let record = record.unwrap();
            let cell = |at| record.get(at).filter(|it| quotes_all || !it.is_empty());
            json!({"b": cell(2), "a": cell(0)}).to_string()
        });
        let outcome = Table::csv("b Utf8; a Utf8").read(&file);
        prop_assert_eq!(outcome.rows, expected.collect::<Vec<_>>());
    }
}
