//! A stream as a destination. `PutRecords` keeps no order, and may take some of its records and not others. So where
//! rows change, each request has a key only once, and the next one waits for it.

use std::collections::HashSet;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use freshet_core::sink::Changes;
use freshet_core::{Error, Result};
use freshet_messages::{
    Batch, Composer, Destination, Encoder, Letter, Limits, Link, MessageFormat, Payload, Repeats,
    Verdict, refuse,
};
use serde_json::{Value, json};

use crate::client::{Account, Client};
use crate::options::TableOptions;

const MAX_KEY_CHARS: usize = 256;

pub struct Stream {
    pub account: Account,
    pub options: TableOptions,
    pub payload: Payload,
    pub encoder: Encoder,
}

struct Putter {
    client: Client,
    /// With its key.
    max_record_bytes: usize,
    keeps_order: bool,
}

#[async_trait]
impl Destination for Stream {
    fn describe(&self) -> String {
        format!("Kinesis's {}", self.options.stream)
    }

    fn repeats(&self) -> Repeats {
        Repeats::Count
    }

    fn limits(&self) -> Limits {
        Limits { letters: 500, ..Limits::default() }
    }

    fn composer(&self, changes: &Changes) -> Result<Box<dyn Composer>> {
        let needs_tombstones =
            *changes != Changes::Appends && !self.payload.is(MessageFormat::DebeziumJson);
        refuse([(
            needs_tombstones,
            "the query's rows change, and Kinesis has no tombstones: set `format = 'debezium_json'`, or select from `changes(…)`",
        )])?;
        let mut encoder = self.encoder.clone();
        if let (Changes::Keyed(key), []) = (changes, &encoder.key[..]) {
            encoder.key.clone_from(key);
        }
        <dyn Composer>::of(encoder, changes, "leave `key` out; or ")
    }

    async fn connect(&self, _: &str, changes: &Changes) -> Result<Box<dyn Link>> {
        let client = self.account.client(&self.options.stream)?;
        let summary: Value = client.of_stream("DescribeStreamSummary", json!({})).await?;
        let is_keyed = self.options.key.is_some() || *changes != Changes::Appends;
        let ignores_keys =
            summary["StreamDescriptionSummary"]["RecordDistributionStrategy"] == "AUTO";
        refuse([(
            is_keyed && ignores_keys,
            "the stream ignores partition keys, so it keeps no key's records together",
        )])?;
        let kib =
            summary["StreamDescriptionSummary"]["MaxRecordSizeInKiB"].as_u64().unwrap_or(1024);
        Ok(Box::new(Putter {
            client,
            max_record_bytes: kib as usize * 1024,
            keeps_order: *changes != Changes::Appends,
        }))
    }
}

impl Putter {
    fn entry(&self, batch: &Batch, letter: &Letter) -> Result<Value, String> {
        let (key, data) = (
            letter.key.map_or_else(|| batch.id_of(letter), |it| String::from_utf8_lossy(it).into()),
            letter.value.unwrap_or_default(),
        );
        match () {
            () if !(1..=MAX_KEY_CHARS).contains(&key.chars().count()) => {
                Err(format!("its key must have from 1 to {MAX_KEY_CHARS} characters"))
            }
            () if key.len() + data.len() > self.max_record_bytes => Err(format!(
                "the stream takes no record of more than {} bytes",
                self.max_record_bytes
            )),
            () => Ok(json!({"PartitionKey": key, "Data": BASE64_STANDARD.encode(data)})),
        }
    }
}

#[async_trait]
impl Link for Putter {
    async fn send(&mut self, batch: &Batch<'_>) -> Result<Vec<(usize, Verdict)>> {
        let (mut verdicts, mut left) = (Vec::new(), Vec::new());
        for (place, letter) in batch.letters.iter().enumerate() {
            match self.entry(batch, letter) {
                Ok(entry) => left.push((place, entry)),
                Err(why) => verdicts.push((place, Verdict::Refused(why))),
            }
        }
        while !left.is_empty() {
            let mut keys = HashSet::new();
            let (places, entries): (Vec<_>, Vec<_>) = left
                .extract_if(.., |it| !self.keeps_order || keys.insert(batch.letters[it.0].key))
                .unzip();
            let reply: Value =
                self.client.of_stream("PutRecords", json!({"Records": entries})).await?;
            let results = reply["Records"].as_array().filter(|it| it.len() == places.len());
            let results =
                results.ok_or_else(|| Error::failed("the reply doesn't tell of each record"))?;
            // It is either throttled, or an internal failure.
            let failed = Vec::from_iter(
                places
                    .into_iter()
                    .zip(results)
                    .filter_map(|it| Some((it.0, it.1["ErrorCode"].as_str()?))),
            );
            if let Some((_, code)) = failed.first() {
                let later = failed.iter().map(|it| it.0).chain(left.drain(..).map(|it| it.0));
                verdicts.extend(later.map(|place| (place, Verdict::Later((*code).into()))));
            }
        }
        Ok(verdicts)
    }
}
