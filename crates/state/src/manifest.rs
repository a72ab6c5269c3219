//! The one file that makes a checkpoint count: JSON, under a format version and a checksum.

use std::collections::BTreeMap;

use bytes::Bytes;
use freshet_core::database::Subscriber;
use freshet_core::sink::{Commit, Stamp};
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use uuid::Uuid;

use crate::Run;

/// Format 2 adds `from`, and 3 `owed`. A manifest is written in the lowest that has all it holds.
const FORMAT: u32 = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub sequence: u64,
    /// The pipeline's identity, renewed by a reset.
    pub uuid: Uuid,
    /// The run that wrote it. No two runs thus write equal bytes, and each can tell its own.
    pub writer: Uuid,
    /// Where the script was.
    pub script: String,
    pub totals: Totals,
    /// By a name that says what each is for, so that an edit of the SQL finds it again.
    pub states: BTreeMap<String, SavedState>,
    /// Those that keep stamps, by target.
    pub sinks: BTreeMap<String, SavedSink>,
    /// By connection.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub journals: BTreeMap<String, SavedJournal>,
    /// Each mirror's ledger, in its own words.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub mirrors: BTreeMap<String, Value>,
    /// Journals that the pipeline no longer reads, but for which a server may still hold a place.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retired: Vec<(Subscriber, Value)>,
    /// Rows whose event time is before this are left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<Micros>,
    /// When it was last reset, if the rejects of its life before were kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reset_at: Option<Micros>,
    /// For a source whose records could each reach one target and be rejected for another: until when.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub forked_until: BTreeMap<String, Micros>,
    /// What each line of the plan has done in the run that wrote this.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub work: BTreeMap<String, Work>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedJournal {
    /// In the journal's own words; null until it has given a place.
    pub place: Value,
    /// The columns that each table had when queries began to read it.
    pub columns: BTreeMap<String, Vec<String>>,
}

/// An operator's output, and its time on all workers together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Work {
    pub rows: u64,
    pub micros: u64,
}

impl Work {
    /// Adds a node's time to its line's. Only the line's own node gives its rows.
    pub fn add(&mut self, node: Self, has_its_rows: bool) {
        self.micros += node.micros;
        self.rows += if has_its_rows { node.rows } else { 0 };
    }
}

/// Rows since the pipeline began, or was last reset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub read: u64,
    pub written: u64,
    pub rejected: u64,
    pub late: u64,
}

impl std::ops::Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            read: self.read + other.read,
            written: self.written + other.written,
            rejected: self.rejected + other.rejected,
            late: self.late + other.late,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StateKind {
    Source,
    Operator,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedState {
    pub kind: StateKind,
    /// What a source reads, or what an operator computes.
    pub meaning: String,
    /// The little that isn't keyed.
    pub header: Value,
    pub runs: Vec<Run>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedSink {
    /// What the target bears once `pending` has landed.
    pub stamp: Option<Stamp>,
    /// This checkpoint's commit, which may or may not have landed.
    pub pending: Option<Commit>,
    /// The next commit replaces what was written before a reset.
    pub replace: bool,
    /// Earlier checkpoints' commits, in order, which an outage has held up.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub owed: Vec<Commit>,
}

impl SavedSink {
    /// Those that may not have landed, in order.
    pub fn commits(&self) -> impl Iterator<Item = &Commit> {
        self.owed.iter().chain(&self.pending)
    }

    /// Notes that they all have.
    pub fn settle(&mut self) {
        (self.pending, self.owed) = (None, Vec::new());
    }
}

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: u32,
    crc32: u32,
    #[serde(borrow)]
    manifest: &'a RawValue,
}

impl Manifest {
    /// Who this life of the pipeline is to one of its connections.
    pub fn subscriber(&self, pipeline: &str, connection: &str) -> Subscriber {
        Subscriber { pipeline: pipeline.into(), uuid: self.uuid, connection: connection.into() }
    }

    /// All its journals, retired or not.
    pub fn subscribers(&self, pipeline: &str) -> Vec<(Subscriber, Value)> {
        let own = self
            .journals
            .iter()
            .map(|(name, it)| (self.subscriber(pipeline, name), it.place.clone()));
        self.retired.iter().cloned().chain(own).collect()
    }

    pub fn state_bytes(&self) -> u64 {
        self.runs().map(|it| it.bytes).sum()
    }

    /// The files of all its states.
    pub(crate) fn runs(&self) -> impl Iterator<Item = &Run> {
        self.states.values().flat_map(|it| &it.runs)
    }

    pub(crate) fn encode(&self) -> Result<Bytes> {
        let body = serde_json::value::to_raw_value(self).map_err(Error::internal)?;
        let crc32 = crc32fast::hash(body.get().as_bytes());
        let owes = self.sinks.values().any(|it| !it.owed.is_empty());
        let format = if owes { FORMAT } else { 1 + u32::from(self.from.is_some()) };
        let envelope = Envelope { format, crc32, manifest: &body };
        Ok(serde_json::to_vec(&envelope).map_err(Error::internal)?.into())
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }

        let damaged =
            |cause: &dyn std::fmt::Display| Error::data(format!("it is damaged: {cause}"));
        let Version { format } = serde_json::from_slice(bytes).map_err(|it| damaged(&it))?;
        if format > FORMAT {
            return Err(Error::failed(format!(
                "it has format {format}, from a newer version of Freshet; this one reads up to \
                 {FORMAT}"
            )));
        }
        let envelope: Envelope = serde_json::from_slice(bytes).map_err(|it| damaged(&it))?;
        if crc32fast::hash(envelope.manifest.get().as_bytes()) != envelope.crc32 {
            return Err(damaged(&"its checksum doesn't match"));
        }
        serde_json::from_str(envelope.manifest.get()).map_err(|it| damaged(&it))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(from: &str, to: &str) -> String {
        let manifest = Manifest { sequence: 41, ..Manifest::default() };
        let text = String::from_utf8(manifest.encode().unwrap().to_vec()).unwrap();
        assert_eq!(Manifest::decode(text.as_bytes()).unwrap(), manifest);
        Manifest::decode(text.replace(from, to).as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn damage_and_newer_formats_are_refused() {
        assert!(edited("\"sequence\":41", "\"sequence\":42").contains("checksum"));
        let newer = format!("\"format\":{}", FORMAT + 1);
        assert!(edited("\"format\":1", &newer).contains("newer version"));
    }
}
