//! A record's key, and its partition.
//!
//! The key of one field is its value as text, without quotes. That of several, or of a NULL, is a JSON object.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema};
use freshet_core::{Error, Result};
use freshet_formats::{Format, TextDecoder, encode};
use freshet_log::{Batch, BatchBuilder};
use indexmap::IndexMap;
use serde_json::value::RawValue;

use crate::{Layout, StreamFormat, StreamOptions};

type Object<'a> = IndexMap<Cow<'a, str>, &'a RawValue>;

/// Batches in the making, by partition.
pub struct Router {
    count: u32,
    /// For records without a key, which so stay in order.
    unkeyed: u32,
    builders: BTreeMap<u32, BatchBuilder>,
}

impl Router {
    pub fn new(count: u32, turn: u32) -> Self {
        Self { count, unkeyed: turn % count, builders: BTreeMap::new() }
    }

    /// A key goes where Kafka's Java client would send it.
    pub fn builder(&mut self, partition: Option<u32>, key: Option<&[u8]>) -> &mut BatchBuilder {
        let hashed =
            || key.map(|it| (murmur2::murmur2(it, murmur2::KAFKA_SEED) & 0x7fff_ffff) % self.count);
        self.builders.entry(partition.or_else(hashed).unwrap_or(self.unkeyed)).or_default()
    }

    pub fn finish(self) -> Vec<(u32, Batch)> {
        let batches = |(partition, builder): (u32, BatchBuilder)| {
            builder.finish().into_iter().map(move |it| (partition, it))
        };
        self.builders.into_iter().flat_map(batches).collect()
    }
}

/// Reads a key by its columns' types, so that one row has one key however it is spelled.
#[derive(Clone)]
pub struct PrimaryKey(Arc<TextDecoder>);

impl PrimaryKey {
    pub fn new(columns: Vec<Field>, options: &StreamOptions) -> Result<Self> {
        let (all, columns) = (Vec::from_iter(0..columns.len()), Schema::new(columns).into());
        TextDecoder::with_key(Format::Json, &options.text(), columns, None, &all, false).map(Self)
    }

    /// Whether the key's values are already written as SQL would write them, as most are.
    fn is_plain(&self, row: &Object) -> bool {
        self.0.schema().fields().iter().all(|field| {
            match member(row, field.name()).map(|it| it.get()) {
                Some(text) if field.data_type().is_string() => text.starts_with('"'),
                Some(text) => {
                    field.data_type().is_integer() && text.bytes().all(|it| it.is_ascii_digit())
                }
                None => false,
            }
        })
    }

    /// `None` if the record doesn't fit.
    fn of(&self, record: &RawValue) -> Option<String> {
        let line = record.get().replace('\n', " ") + "\n";
        of_rows(&self.0.decode_lines(line.as_bytes(), 1).ok()?.rows).ok()?.pop()
    }
}

impl PartialEq for PrimaryKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.schema() == other.0.schema()
    }
}

impl std::fmt::Debug for PrimaryKey {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.schema().fmt(f)
    }
}

/// The key to store for a record, where its writer has `given` one. With a `PRIMARY KEY` that must be the
/// row's own, since compaction would otherwise take one row for another.
pub fn checked(layout: &Layout, given: Vec<u8>, value: &RawValue) -> Result<Vec<u8>> {
    if layout.primary.is_none() {
        return Ok(given);
    }
    let record = as_record(&layout.key, &given);
    let given = serde_json::from_slice(&record)
        .ok()
        .and_then(|it| of_json(layout, it))
        .map_or(given.clone(), Vec::from);
    match of_json(layout, value) {
        Some(own) if own.as_bytes() != given => {
            Err(Error::invalid("its key is not its PRIMARY KEY").with_help("leave `key` out"))
        }
        _ => Ok(given),
    }
}

fn member<'a>(object: &Object<'a>, name: &str) -> Option<&'a RawValue> {
    let alike = || object.iter().find(|it| it.0.eq_ignore_ascii_case(name)).map(|it| it.1);
    object.get(name).or_else(alike).copied()
}

/// A JSON value as a key: a string's contents, and anything else as it is written.
pub fn text_of(value: &RawValue) -> String {
    serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned())
}

/// `None` if the record lacks one of the key's fields.
pub fn of_json(layout: &Layout, record: &RawValue) -> Option<String> {
    let first = layout.key.first()?;
    let object = |it| serde_json::from_str::<Object>(RawValue::get(it)).ok();
    let mut row = object(record)?;
    if layout.format == StreamFormat::DebeziumJson {
        let event = row.get("payload").and_then(|it| object(it)).unwrap_or(row);
        row = ["after", "before"].iter().find_map(|it| object(event.get(*it)?))?;
    }
    if let Some(key) =
        layout.primary.as_ref().filter(|it| !it.is_plain(&row)).and_then(|it| it.of(record))
    {
        return Some(key);
    }
    match member(&row, first)? {
        only if layout.key.len() == 1 && only.get() != "null" => Some(text_of(only)),
        _ => {
            let field = |name: &String| {
                let value = member(&row, name)?.get();
                let plain =
                    serde_json::from_str::<String>(value).and_then(|it| serde_json::to_string(&it));
                Some(format!(
                    "{}:{}",
                    serde_json::Value::from(name.as_str()),
                    plain.as_deref().unwrap_or(value)
                ))
            };
            Some(format!(
                "{{{}}}",
                layout.key.iter().map(field).collect::<Option<Vec<_>>>()?.join(",")
            ))
        }
    }
}

/// Of each row, where `keys` has only the key's columns.
pub fn of_rows(keys: &RecordBatch) -> Result<Vec<String>> {
    let object = |row: usize| {
        let mut line = Vec::new();
        encode::json_lines(&keys.slice(row, 1), &mut line)?;
        Ok(String::from_utf8_lossy(line.trim_ascii_end()).into_owned())
    };
    if let [only] = keys.columns() {
        return encode::cells(only)?
            .into_iter()
            .enumerate()
            .map(|(row, it)| it.map_or_else(|| object(row), Ok))
            .collect();
    }
    let mut lines = Vec::new();
    encode::json_lines(keys, &mut lines)?;
    Ok(String::from_utf8_lossy(&lines).lines().map(String::from).collect())
}

/// The key that a transcoder has given as the one field `value`, since it is no record.
pub fn unwrapped(json: &[u8]) -> Option<Vec<u8>> {
    let only = serde_json::from_slice::<Object>(json).ok().filter(|it| it.len() == 1)?;
    only.get("value").map(|it| text_of(it).into())
}

/// A tombstone's key as a record that has only the key's fields.
pub fn as_record<'a>(names: &[String], key: &'a [u8]) -> Cow<'a, [u8]> {
    let is_object =
        |name| serde_json::from_slice::<Object>(key).is_ok_and(|it| member(&it, name).is_some());
    match (names, str::from_utf8(key)) {
        ([only], Ok(text)) if !is_object(only) => {
            serde_json::json!({only: text}).to_string().into_bytes().into()
        }
        _ => key.into(),
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, Int64Array, StringArray};

    use super::*;

    #[test]
    fn a_row_has_the_same_key_from_sql_and_from_json() {
        let columns: [(_, ArrayRef); 2] = [
            ("id", Arc::new(Int64Array::from(vec![Some(7), None]))),
            ("city", Arc::new(StringArray::from(vec!["Köln", "a\"b"]))),
        ];
        let rows = RecordBatch::try_from_iter(columns).unwrap();
        let records = [r#"{"City": "K\u00f6ln", "id": 7}"#, r#"{"id": null, "city": "a\"b"}"#];
        for key in [vec![0], vec![1], vec![0, 1]] {
            let layout = Layout {
                key: key.iter().map(|it| rows.schema().field(*it).name().clone()).collect(),
                ..Layout::default()
            };
            let of_json =
                records.map(|it| of_json(&layout, serde_json::from_str(it).unwrap()).unwrap());
            assert_eq!(of_rows(&rows.project(&key).unwrap()).unwrap(), of_json);
        }
    }
}
