//! Records as JSON, for those who read a stream over HTTP or on the command line.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, SecondsFormat};
use freshet_core::Result;
use freshet_log::{Offset, Page, Record};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::StreamFormat;

/// A page of compressed batches may hold far more than its size says.
const MAX_BYTES: usize = 4 << 20;

#[derive(Serialize, JsonSchema)]
pub struct RecordJson<'a> {
    partition: u32,
    offset: Offset,
    /// The producer's; or else when it was written.
    #[schemars(extend("format" = "date-time"))]
    timestamp: &'a str,
    key: Option<Cow<'a, str>>,
    /// JSON as it was written; any other value as a string; `null` for a tombstone.
    #[schemars(with = "serde_json::Value")]
    value: Option<Value<'a>>,
    /// Of two with one name, the last.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    headers: BTreeMap<&'a str, Option<Cow<'a, str>>>,
    /// `base64`, if the key is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    key_encoding: Option<&'static str>,
    /// `text` if the value is not JSON, or `base64` if it is not UTF-8 either.
    #[serde(skip_serializing_if = "Option::is_none")]
    value_encoding: Option<&'static str>,
    /// `base64` for all the headers' values, if one is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    headers_encoding: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Value<'a> {
    Json(&'a RawValue),
    Text(Cow<'a, str>),
}

pub struct Rendered {
    /// Each record's offset, and its JSON on one line.
    pub records: Vec<(Offset, Vec<u8>)>,
    /// Where to go on.
    pub next: Offset,
}

fn encoding<'a>(mut all: impl Iterator<Item = &'a [u8]>) -> Option<&'static str> {
    all.any(|it| str::from_utf8(it).is_err()).then_some("base64")
}

fn text<'a>(bytes: &'a [u8], encoding: Option<&str>) -> Cow<'a, str> {
    encoding
        .map_or_else(|| String::from_utf8_lossy(bytes), |_| BASE64_STANDARD.encode(bytes).into())
}

/// Up to `limit` of a page's records.
pub fn render(page: &Page, partition: u32, format: StreamFormat, limit: usize) -> Result<Rendered> {
    let (mut records, mut bytes) = (Vec::new(), 0);
    // Records that were written together mostly have one time.
    let mut time = (None, String::new());
    for batch in &page.batches {
        for record in batch.records()?.iter() {
            let record = record?;
            if record.offset < page.from {
                continue;
            } else if records.len() == limit || bytes > MAX_BYTES {
                return Ok(Rendered { records, next: record.offset });
            }
            if time.0.replace(record.timestamp) != Some(record.timestamp) {
                let own = DateTime::from_timestamp_millis(record.timestamp).unwrap_or_default();
                time.1 = own.to_rfc3339_opts(SecondsFormat::Millis, true);
            }
            let mut line = Vec::with_capacity(128 + record.value.map_or(0, <[u8]>::len));
            serde_json::to_writer(&mut line, &RecordJson::new(&record, &time.1, partition, format))
                .map_err(freshet_core::Error::internal)?;
            // In JSON, a line break is only ever space.
            if memchr::memchr2(b'\n', b'\r', &line).is_some() {
                line.retain(|it| !matches!(it, b'\n' | b'\r'));
            }
            bytes += line.len();
            records.push((record.offset, line));
        }
    }
    Ok(Rendered { records, next: page.next })
}

impl<'a> RecordJson<'a> {
    fn new(record: &Record<'a>, timestamp: &'a str, partition: u32, format: StreamFormat) -> Self {
        let json = record
            .value
            .filter(|_| format != StreamFormat::Raw)
            .and_then(|it| serde_json::from_slice::<&RawValue>(it).ok());
        // The JSON `null` would pass for a tombstone.
        let json = json.filter(|it| it.get() != "null");
        let other = record.value.filter(|_| json.is_none());
        let (key_encoding, value_encoding) =
            (encoding(record.key.into_iter()), encoding(other.into_iter()));
        let headers_encoding = encoding(record.headers().filter_map(|it| it.1));
        Self {
            partition,
            offset: record.offset,
            timestamp,
            key: record.key.map(|it| text(it, key_encoding)),
            value: json.map(Value::Json).or(other.map(|it| Value::Text(text(it, value_encoding)))),
            headers: record
                .headers()
                .map(|(name, it)| (name, it.map(|it| text(it, headers_encoding))))
                .collect(),
            key_encoding,
            value_encoding: other.map(|_| value_encoding.unwrap_or("text")),
            headers_encoding,
        }
    }
}
