//! The options of a connection, of a table and of a mirror.

use std::time::Duration;

use freshet_core::options::{self, Names, Options, Period, Size};
use freshet_core::{Error, Result, Secret};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub(crate) struct ConnectionOptions {
    /// `postgresql://user:password@host:port/database?sslmode=…`. The other options override its
    /// parts.
    pub url: Option<Secret>,
    /// A name, an address, or the folder of a Unix socket. Of several, with commas between them,
    /// the primary is used. By default `localhost`.
    pub host: Option<String>,
    /// By default 5432.
    pub port: Option<u16>,
    /// By default the user's name.
    pub database: Option<String>,
    /// The role to sign in as.
    pub user: Option<String>,
    /// For SCRAM, MD5 or a plain password, as the server asks.
    pub password: Option<Secret>,
    /// As in libpq. By default `prefer`.
    pub sslmode: Option<SslMode>,
    /// A PEM file of the certificate authorities to trust, or `system`.
    pub sslrootcert: Option<String>,
    /// A PEM file of the client's certificate.
    pub sslcert: Option<String>,
    /// A PEM file of that certificate's key.
    pub sslkey: Option<String>,
    /// Whether SCRAM is bound to the TLS connection. By default `prefer`.
    pub channel_binding: Option<ChannelBinding>,
    /// How long connecting and signing in may take. By default 10s.
    pub connect_timeout: Option<Period>,
    #[serde(flatten)]
    #[schemars(flatten)]
    pub slot: SlotOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ChannelBinding {
    Disable,
    Prefer,
    Require,
}

/// They hold for all that a pipeline takes from a connection.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct SlotOptions {
    /// The replication slot. It is created if it is missing. By default it is named after the
    /// pipeline.
    pub slot: Option<String>,
    /// The publication. One that exists is used as it is, and never altered. By default it is named
    /// after the pipeline.
    pub publication: Option<String>,
    /// The slot and the publication last only while the pipeline is connected, so each start copies
    /// all tables anew.
    pub temporary: Option<bool>,
    /// What to do when the slot no longer has every change. By default `copy`.
    pub on_slot_lost: Option<OnSlotLost>,
    /// How many connections copy tables at once, from 1 to 64. By default 2.
    pub copy_connections: Option<u8>,
    /// How often the catalog is read for new tables and migrations. By default 2s.
    pub poll_interval: Option<Period>,
    /// How long the server may send nothing before the connection counts as cut. By default 1m.
    pub silence_timeout: Option<Period>,
    /// Warn once the slot holds back this much WAL. By default 1GiB.
    pub warn_retained_wal: Option<Size>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum OnSlotLost {
    Copy,
    Fail,
}

impl SlotOptions {
    pub fn check(&self) -> Result<()> {
        let is_slot = |name: &str| {
            (1..=48).contains(&name.len())
                && name.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        };
        let problem = if self.slot.as_deref().is_some_and(|it| !is_slot(it)) {
            "`slot` must be 1 to 48 lower-case letters, digits and underscores"
        } else if self.publication.as_ref().is_some_and(|it| !(1..=63).contains(&it.len())) {
            "`publication` must be 1 to 63 bytes long"
        } else if !matches!(self.copy_connections, None | Some(1..=64)) {
            "`copy_connections` must be from 1 to 64"
        } else if self.poll_interval() < Duration::from_millis(10) {
            "`poll_interval` must be at least 10ms"
        } else if self.silence_timeout() < Duration::from_secs(1) {
            "`silence_timeout` must be at least 1s"
        } else if self.is_temporary() && self.on_slot_lost == Some(OnSlotLost::Fail) {
            "`on_slot_lost` can't be 'fail' for a temporary slot, which every restart loses"
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("option {problem}")))
    }

    /// These, under what each of `mirrors` says. They must agree.
    pub fn with<'a>(&self, mirrors: impl Iterator<Item = &'a Self>) -> Result<Self> {
        let given = |it: &Self| match serde_json::to_value(it) {
            Ok(serde_json::Value::Object(all)) => {
                all.into_iter().filter(|it| !it.1.is_null()).collect()
            }
            _ => Options::new(),
        };
        let mut own = Options::new();
        for (key, value) in mirrors.flat_map(given) {
            if own.insert(key.clone(), value.clone()).is_some_and(|other| other != value) {
                let message = format!("two mirrors of one connection differ in the option `{key}`");
                return Err(Error::invalid(message).with_help("they share one slot"));
            }
        }
        let mut all = given(self);
        all.extend(own);
        let all: Self = options::parse(&all)?;
        all.check().map(|()| all)
    }

    pub fn is_temporary(&self) -> bool {
        self.temporary == Some(true)
    }

    pub fn copy_connections(&self) -> usize {
        self.copy_connections.unwrap_or(2).into()
    }

    pub fn poll_interval(&self) -> Duration {
        self.poll_interval.unwrap_or(Period::seconds(2)).0
    }

    pub fn silence_timeout(&self) -> Duration {
        self.silence_timeout.unwrap_or(Period::seconds(60)).0
    }

    pub fn warn_retained_wal(&self) -> Size {
        self.warn_retained_wal.unwrap_or(Size::mib(1024))
    }
}

/// What is wanted of a table that is read.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub(crate) struct ReadOptions {
    /// A condition, in Postgres's SQL, on the rows of one table. In a pipeline it may only name the
    /// columns of the table's replica identity.
    #[serde(rename = "where")]
    pub filter: Option<String>,
    /// The columns to take of one table. Its key must be among them.
    pub columns: Option<Names>,
    /// Columns to take as the text that Postgres prints, each as `column` or `table.column`.
    pub as_text: Option<Names>,
    /// It is read by a query, and not by a mirror.
    #[serde(skip)]
    pub computes: bool,
}

impl ReadOptions {
    pub fn is_text(&self, table: &str, column: &str) -> bool {
        let is_it = |it: &String| {
            it.strip_suffix(column).is_some_and(|before| {
                before.is_empty() || before.strip_suffix('.').is_some_and(|it| it == table)
            })
        };
        self.as_text.iter().flat_map(|it| &it.0).any(is_it)
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub(crate) struct TableOptions {
    /// The table in Postgres, as `schema.table`; without a schema, in `public`. A name that holds
    /// a dot stands in double quotes.
    pub table: String,
    #[serde(flatten)]
    #[schemars(flatten)]
    pub read: ReadOptions,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct MirrorOptions {
    /// Patterns, with `*` and `?`, for the tables of a schema to take. By default all.
    pub(crate) include: Option<Names>,
    /// Patterns for the tables to leave out.
    pub(crate) exclude: Option<Names>,
    #[serde(flatten)]
    #[schemars(flatten)]
    pub(crate) read: ReadOptions,
    #[serde(flatten)]
    #[schemars(flatten)]
    pub(crate) slot: SlotOptions,
}
