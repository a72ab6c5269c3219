//! Makes records of a request's body, or of a file: JSON values one after another, where an array at the top
//! stands for its items. For a raw stream, each line is a record.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use freshet_core::{Error, Result};
use freshet_log::{Batch, Header, MAX_TIMESTAMP, Millis};
use serde::Deserialize;
use serde::de::{Deserializer, Error as _, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::keys::{self, Router};
use crate::{Layout, StreamFormat};

pub struct Ingest<'a> {
    pub layout: &'a Layout,
    pub partitions: u32,
    /// Chooses the partition of records that have no key.
    pub turn: u32,
    /// For all the records.
    pub partition: Option<u32>,
    pub key: Option<&'a str>,
    /// Each value is an [`Envelope`].
    pub has_envelopes: bool,
    pub now: Millis,
}

/// A record with all that it can have, as reading gives it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Envelope<'a> {
    /// `null` makes a tombstone, but it may not be left out.
    #[serde(borrow)]
    value: &'a RawValue,
    #[serde(borrow)]
    key: Option<&'a RawValue>,
    #[serde(default)]
    headers: BTreeMap<String, Option<String>>,
    timestamp: Option<serde_json::Value>,
    partition: Option<u32>,
    #[serde(rename = "offset")]
    _offset: Option<i64>,
    key_encoding: Option<Encoding>,
    value_encoding: Option<Encoding>,
    headers_encoding: Option<Encoding>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Text,
    Base64,
}

impl Encoding {
    fn decode(self, text: String) -> Result<Vec<u8>> {
        match self {
            Self::Text => Ok(text.into()),
            Self::Base64 => BASE64_STANDARD
                .decode(text)
                .map_err(|it| Error::invalid(format!("it is not base64: {it}"))),
        }
    }
}

impl Ingest<'_> {
    /// Tells `grow` how many bytes each record takes, which may refuse it.
    pub fn read(
        &self,
        body: &[u8],
        mut grow: impl FnMut(usize) -> Result<()>,
    ) -> Result<Vec<(u32, Batch)>> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let (mut router, mut records) = (Router::new(self.partitions, self.turn), 0_u64);
        let mut count = |pushed: Result<usize>| {
            records += 1;
            grow(pushed.map_err(|it| it.context(format_args!("record {records}")))?)
        };
        if self.layout.format == StreamFormat::Raw && !self.has_envelopes {
            let lines =
                body.split(|it| *it == b'\n').map(|it| it.strip_suffix(b"\r").unwrap_or(it));
            let key = self.key.map(str::as_bytes);
            for line in lines.filter(|it| !it.is_empty()) {
                count(router.builder(self.partition, key).push(self.now, key, Some(line), &[]))?;
            }
        } else {
            each_value(body, |value| match self.has_envelopes {
                true => count(self.push_envelope(value, &mut router)),
                false => {
                    let key = match self.key {
                        Some(key) => Some(keys::checked(self.layout, key.into(), value)?),
                        None => keys::of_json(self.layout, value).map(Vec::from),
                    };
                    let key = key.as_deref();
                    count(router.builder(self.partition, key).push(
                        self.now,
                        key,
                        Some(value.get().as_bytes()),
                        &[],
                    ))
                }
            })?;
        }
        Ok(router.finish())
    }

    fn push_envelope(&self, json: &RawValue, router: &mut Router) -> Result<usize> {
        let own: Envelope = serde_json::from_str(json.get()).map_err(Error::invalid)?;
        let key =
            own.key.map(|it| own.key_encoding.unwrap_or(Encoding::Text).decode(keys::text_of(it)));
        let key = match key.transpose()?.or(self.key.map(Vec::from)) {
            Some(key) => Some(keys::checked(self.layout, key, own.value)?),
            None => keys::of_json(self.layout, own.value).map(Vec::from),
        };
        let value = match own
            .value_encoding
            .or((self.layout.format == StreamFormat::Raw).then_some(Encoding::Text))
        {
            _ if own.value.get() == "null" => None,
            Some(encoding) => Some(encoding.decode(keys::text_of(own.value))?),
            None => Some(own.value.get().into()),
        };
        let timestamp = own.timestamp.map_or(Some(self.now), |it| {
            it.as_i64().or_else(|| {
                Some(chrono::DateTime::parse_from_rfc3339(it.as_str()?).ok()?.timestamp_millis())
            })
        });
        let timestamp =
            timestamp.filter(|it| (0..=MAX_TIMESTAMP).contains(it)).ok_or_else(|| {
                Error::invalid(
                    "`timestamp` must be like \"2026-03-01T12:00:00Z\", or milliseconds since 1970",
                )
            })?;
        let decode = |it: Option<String>| {
            it.map(|it| own.headers_encoding.unwrap_or(Encoding::Text).decode(it)).transpose()
        };
        let headers = own
            .headers
            .into_iter()
            .map(|(name, it)| Ok((name, decode(it)?)))
            .collect::<Result<Vec<_>>>()?;
        let headers: Vec<Header> =
            headers.iter().map(|(name, it)| (name.as_str(), it.as_deref())).collect();
        let builder = router.builder(self.partition.or(own.partition), key.as_deref());
        builder.push(timestamp, key.as_deref(), value.as_deref(), &headers)
    }
}

fn each_value(body: &[u8], mut each: impl FnMut(&RawValue) -> Result<()>) -> Result<()> {
    let broken = |error| {
        Error::invalid(format!("the records are not JSON: {error}")).with_help("nothing was stored")
    };
    for value in serde_json::Deserializer::from_slice(body).into_iter::<&RawValue>() {
        let value = value.map_err(broken)?;
        if !value.get().starts_with('[') {
            each(value)?;
            continue;
        }
        let mut outcome = Ok(());
        let items = Items(|it: &RawValue| {
            outcome = each(it);
            outcome.is_ok()
        });
        let read = serde_json::Deserializer::from_str(value.get()).deserialize_seq(items);
        outcome.and(read.map_err(broken))?;
    }
    Ok(())
}

/// Gives an array's items to a function, until it says to stop, without collecting them.
struct Items<F>(F);

impl<'de, F: FnMut(&RawValue) -> bool> Visitor<'de> for Items<F> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element::<&RawValue>()? {
            (self.0)(item).then_some(()).ok_or_else(|| A::Error::custom("stopped"))?;
        }
        Ok(())
    }
}
