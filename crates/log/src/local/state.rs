//! All that is known of the streams, but their records. Only an entry or a flush changes it.

use std::collections::{BTreeMap, VecDeque};

use freshet_core::sink::Stamp;
use freshet_core::time::Micros;
use freshet_core::{Cause, Error, Result};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::census::Census;
use super::frame;
use super::keys::Keys;
use super::segment::Segment;
use crate::producers::Producers;
use crate::{Batch, Cursor, Extent, Offset};

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    pub id: Uuid,
    /// Goes into the checksums of the WAL's frames, so that no record can pass for one.
    pub salt: u32,
    /// The number of the WAL's first frame that has not been applied.
    pub next_frame: u64,
    /// The last time given to a batch.
    pub arrived: Micros,
    pub streams: BTreeMap<Uuid, StreamState>,
    /// Of `streams`.
    #[serde(skip)]
    pub census: Census,
    pub keys: Keys,
    /// What nothing refers to any more, until it has been deleted.
    pub garbage: Vec<Garbage>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StreamState {
    pub name: String,
    pub created_at: Micros,
    pub partitions: Vec<Partition>,
    /// Partitions were added when it had records, so keys have moved.
    pub has_grown: bool,
    pub cursors: BTreeMap<String, Cursor>,
    /// By pipeline.
    pub stamps: BTreeMap<String, Stamp>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Partition {
    #[serde(skip_serializing_if = "is_zero")]
    pub start: Offset,
    #[serde(skip_serializing_if = "is_zero")]
    pub end: Offset,
    #[serde(skip_serializing_if = "is_zero")]
    pub written: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub arrived: Micros,
    /// Below this, no two records have the same key.
    #[serde(skip_serializing_if = "is_zero")]
    pub compacted: Offset,
    /// No tombstone from here on has been dropped.
    #[serde(skip_serializing_if = "is_zero")]
    pub buried: Offset,
    /// In order. Only the last may be unsealed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub segments: Vec<Segment>,
    #[serde(skip_serializing_if = "Producers::is_empty")]
    pub producers: Producers,
    /// The batches after the segments, which are in the WAL.
    #[serde(skip)]
    pub tail: VecDeque<Batch>,
}

fn is_zero<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Garbage {
    pub stream: Uuid,
    /// A segment's name; without one, the stream's whole folder on the disk.
    pub name: Option<String>,
    pub tier: Option<String>,
}

impl State {
    pub fn named(&self, name: &str) -> Option<(Uuid, &StreamState)> {
        let id = self.census.id(name)?;
        Some((id, self.streams.get(&id)?))
    }

    /// Once it has been read, since the census isn't stored.
    pub fn take_census(&mut self) {
        for (id, stream) in &self.streams {
            self.census.note(&stream.name, *id, stream.partitions.len());
        }
    }

    pub fn stream(&self, id: Uuid) -> Result<&StreamState> {
        let dropped = || Error::invalid("the stream has been dropped").because(Cause::Missing);
        self.streams.get(&id).ok_or_else(dropped)
    }

    pub fn partition(&self, stream: Uuid, number: u32) -> Result<&Partition> {
        let StreamState { name, partitions, .. } = self.stream(stream)?;
        partitions
            .get(number as usize)
            .ok_or_else(|| crate::requests::no_partition(name, number, partitions.len()))
    }

    pub fn partition_mut(&mut self, stream: Uuid, number: u32) -> Option<&mut Partition> {
        self.streams.get_mut(&stream)?.partitions.get_mut(number as usize)
    }

    /// What a flush stores.
    pub fn snapshot(&self) -> Self {
        Self {
            streams: self.streams.clone(),
            census: Census::default(),
            keys: self.keys.snapshot(),
            garbage: self.garbage.clone(),
            ..*self
        }
    }
}

impl StreamState {
    /// The least offset of a partition that a pipeline has yet to read.
    pub fn held_from(&self, partition: u32) -> Option<Offset> {
        let holds = self.cursors.range(Cursor::PIPELINE.to_owned()..).map(|it| it.1);
        holds.take_while(|it| it.holder.is_some()).map(|it| it.offset(partition).unwrap_or(0)).min()
    }
}

impl Partition {
    pub fn extent(&self, is_paused: bool) -> Extent {
        let bytes = |is_tiered| {
            self.segments
                .iter()
                .filter(|it| it.tier.is_some() == is_tiered)
                .map(|it| it.bytes)
                .sum::<u64>()
        };
        let in_tail =
            self.tail.front().map_or(0, |it| self.written - it.written + frame::size(it) as u64);
        let records = self.segments.iter().map(|it| it.records).sum::<u64>()
            + self.tail.front().map_or(0, |it| self.end.abs_diff(it.first()));
        Extent {
            records: records.min(self.end.abs_diff(self.start)),
            start: self.start,
            end: self.end,
            compacted: self.compacted,
            buried: self.buried,
            bytes: bytes(false) + bytes(true) + in_tail,
            tiered_bytes: bytes(true),
            segments: self.segments.len(),
            written: self.written,
            arrived: (self.end > 0).then_some(self.arrived),
            is_paused,
        }
    }

    /// The segment that the tail goes on in.
    pub fn open_segment(&self) -> Option<&Segment> {
        self.segments.last().filter(|it| !it.is_sealed)
    }

    /// Takes in what a flush has written: the open segment as it is now, and those after it.
    pub fn flushed(&mut self, segments: &[Segment]) {
        self.segments.pop_if(|it| !it.is_sealed);
        self.segments.extend_from_slice(segments);
        let end = segments.last().map_or(0, |it| it.end);
        self.tail.drain(..self.tail.partition_point(|it| it.end() <= end));
        self.tail.shrink_to_fit();
    }
}
