//! What a connection and a table say.

use freshet_core::options::{self, Names, Options, Period, Size};
use freshet_core::{Error, Result, Secret};
use freshet_messages::{Payload, RegistryOptions, Resuming};
use freshet_streams::Delivery;
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
pub struct ConnectionOptions {
    /// Some of the cluster's brokers, like `a.example:9092,b.example:9092`.
    pub brokers: String,
    /// Connect with TLS. It is the default if one of the three files is given.
    pub tls: Option<bool>,
    /// The authorities to trust, in PEM. By default, the system's.
    pub ca_cert_file: Option<String>,
    /// This client's certificate, in PEM.
    pub cert_file: Option<String>,
    /// Its key, in PEM.
    pub key_file: Option<String>,
    /// To sign in with SASL.
    pub username: Option<String>,
    /// That user's.
    pub password: Option<Secret>,
    /// By default, `plain`.
    pub sasl_mechanism: Option<Mechanism>,
    /// Send the password without TLS, to brokers or a registry on other machines.
    #[serde(default)]
    pub allow_plaintext: bool,
    /// How long the brokers may be silent before they count as down: from 1 second to 5 minutes, and by default
    /// 20 seconds.
    pub timeout: Option<Period>,
    #[serde(flatten)]
    pub registry: RegistryOptions,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
pub enum Mechanism {
    #[serde(rename = "plain", alias = "PLAIN")]
    Plain,
    #[serde(rename = "scram-sha-256", alias = "SCRAM-SHA-256")]
    Scram256,
    #[serde(rename = "scram-sha-512", alias = "SCRAM-SHA-512")]
    Scram512,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

#[derive(Deserialize, JsonSchema)]
pub struct TableOptions {
    /// A topic; to read, it may be several.
    pub topic: Option<Names>,
    /// Or else a regular expression that the whole name of each topic to read matches.
    pub topic_pattern: Option<String>,
    /// The group to which a pipeline commits its offsets, for others to see. By default `freshet-` and its name.
    pub group: Option<String>,
    /// How often to look for new topics and partitions. By default, every 5 seconds.
    pub poll_interval: Option<Period>,
    /// Of what is written. By default, `lz4`.
    pub compression: Option<Compression>,
    /// The topic's `max.message.bytes`, by default 1 MB. A larger record follows `on_error`.
    pub max_message_size: Option<Size>,
    /// The columns that give a record that is written its key. By default none, or those of an updating query.
    pub key: Option<Names>,
    /// With `at_least_once`, a pipeline writes without waiting for its checkpoint.
    pub delivery: Option<Delivery>,
    #[serde(flatten)]
    pub resuming: Resuming,
    #[serde(flatten)]
    pub payload: Payload,
}

impl TableOptions {
    pub fn read(written: &Options) -> Result<Self> {
        // A flattened option's mistake would not name it, so those are first read on their own.
        options::part::<Resuming>(written).and(options::part::<Payload>(written))?;
        let table: Self = options::parse(written)?;
        if table.topics().is_empty() == table.topic_pattern.is_none() {
            return Err(Error::invalid("give either the option `topic` or `topic_pattern`"));
        } else if let Some(name) =
            table.topics().iter().find(|it| freshet_log::check_name(it).is_err())
        {
            return Err(Error::invalid(format!(
                "option `topic`: {name:?} can't be a topic's name"
            )));
        } else if table.poll_interval.is_some_and(|it| it.0.as_millis() < 10) {
            return Err(Error::invalid("option `poll_interval` must be at least 10ms"));
        }
        Ok(table)
    }

    pub fn topics(&self) -> &[String] {
        self.topic.as_ref().map_or(&[], |it| &it.0)
    }
}
