//! A declared table, and what reading bytes as it gives.

use std::io::Cursor;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use freshet_core::Result;
use freshet_core::source::{BadRecord, Decoded, Record};
use freshet_formats::{Format, TextDecoder, TextOptions, TextPosition, TextReader, encode};
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Columns written like `id! Int64; tags List(Utf8)`, where `!` is NOT NULL.
pub fn columns(declaration: &str) -> SchemaRef {
    let field = |column: &str| {
        let (name, data_type) = column.trim().split_once(' ').unwrap();
        let data_type = match data_type {
            "Timestamp" => freshet_core::time::TIMESTAMP,
            "Timestamptz" => freshet_core::time::timestamptz(),
            "Map" => {
                let (key, value) = (
                    Field::new("key", DataType::Utf8, false),
                    Field::new("value", DataType::Int64, true),
                );
                Field::new_map("", "entries", key, value, false, true).data_type().clone()
            }
            other => other.parse().unwrap(),
        };
        Field::new(name.trim_end_matches('!'), data_type, !name.ends_with('!'))
    };
    Arc::new(Schema::new(declaration.split(';').map(field).collect::<Vec<_>>()))
}

pub fn options(options: &Value) -> TextOptions {
    freshet_core::options::parse(options.as_object().unwrap()).unwrap()
}

pub fn json_lines(rows: &RecordBatch) -> Vec<String> {
    let mut out = Vec::new();
    encode::json_lines(rows, &mut out).unwrap();
    String::from_utf8(out).unwrap().lines().map(Into::into).collect()
}

#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    pub rows: Vec<String>,
    pub records: Vec<Record>,
    pub offsets: Vec<i64>,
    pub bad: Vec<BadRecord>,
}

impl Outcome {
    pub fn add(&mut self, decoded: Decoded, places: &freshet_formats::Places) {
        decoded.rows.columns().iter().for_each(|it| it.to_data().validate_full().unwrap());
        for (row, text) in json_lines(&decoded.rows).into_iter().enumerate() {
            let is_deleted = places.is_deleted.as_ref().is_some_and(|it| it.value(row));
            self.rows.push(if is_deleted { format!("-{text}") } else { text });
        }
        for (row, line) in places.lines.values().iter().enumerate() {
            self.records.push(decoded.records.record(row));
            assert_eq!(self.records.last().unwrap().position, format!("f:{line}"));
        }
        self.offsets.extend(places.offsets.values());
        self.bad.extend(decoded.bad);
    }

    /// Checks the rows, and each reject's line and a part of its error.
    #[track_caller]
    pub fn is(&self, rows: &[&str], bad: &[(u64, &str)]) {
        assert_eq!(self.rows, rows, "{:#?}", self.bad);
        assert_eq!(self.bad.len(), bad.len(), "{:#?}", self.bad);
        for (found, (line, part)) in self.bad.iter().zip(bad) {
            assert_eq!(found.record.position, format!("f:{line}"));
            assert!(found.error.contains(part), "`{part}` is not in: {}", found.error);
        }
    }
}

#[derive(Clone)]
pub struct Table {
    pub format: Format,
    pub columns: SchemaRef,
    pub options: TextOptions,
    pub wanted: Vec<usize>,
    pub key: Option<Vec<usize>>,
}

impl Table {
    pub fn new(format: Format, columns: SchemaRef) -> Self {
        Self {
            format,
            wanted: (0..columns.fields().len()).collect(),
            columns,
            options: TextOptions::default(),
            key: None,
        }
    }

    pub fn json(declaration: &str) -> Self {
        Self::new(Format::Json, columns(declaration))
    }

    pub fn csv(declaration: &str) -> Self {
        Self::new(Format::Csv, columns(declaration))
    }

    pub fn with(&self, given: Value) -> Self {
        Self { options: options(&given), ..self.clone() }
    }

    pub fn wanting(&self, wanted: &[usize]) -> Self {
        Self { wanted: wanted.to_vec(), ..self.clone() }
    }

    pub fn open(
        &self,
        file: &[u8],
        from: Option<TextPosition>,
        growing: bool,
    ) -> Result<TextReader> {
        let decoder = TextDecoder::with_key(
            self.format,
            &self.options,
            self.columns.clone(),
            self.key.as_deref(),
            &self.wanted,
            true,
        )?;
        TextReader::open("f".into(), Box::new(Cursor::new(file.to_vec())), decoder, from, growing)
    }

    pub fn read_in(&self, file: &[u8], target_bytes: usize) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        drain(&mut self.open(file, None, false)?, target_bytes, &mut outcome)?;
        Ok(outcome)
    }

    /// Reads a file at once, and checks that small chunks give the same.
    #[track_caller]
    pub fn read(&self, file: impl AsRef<[u8]>) -> Outcome {
        let outcome = self.read_in(file.as_ref(), 1 << 20).unwrap();
        assert_eq!(outcome, self.read_in(file.as_ref(), 7).unwrap());
        outcome
    }

    /// The error that a file ends in, and its help.
    #[track_caller]
    pub fn refuse(&self, file: impl AsRef<[u8]>) -> String {
        let error = self.read_in(file.as_ref(), 512 << 10).unwrap_err();
        format!("{error} | {}", error.help().unwrap_or_default())
    }
}

pub fn drain(reader: &mut TextReader, target_bytes: usize, outcome: &mut Outcome) -> Result<()> {
    while let Some(chunk) = reader.next(target_bytes)? {
        let (decoded, places) = chunk.decode()?;
        outcome.add(decoded, &places.unwrap());
    }
    Ok(())
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "`{part}` is not in: {text}"));
}
