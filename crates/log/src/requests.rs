//! What a stream is asked, and what it answers.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use freshet_core::time::Micros;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Batch, Millis, Offset};

#[derive(Clone, Debug, Default)]
pub struct Append {
    /// Each with its partition. A batch of an idempotent producer comes alone.
    pub batches: Vec<(u32, Batch)>,
    /// For a day, another write to the stream with this key stores nothing.
    pub idempotency_key: Option<String>,
    /// The offset that the first record must get. All batches are then of one partition.
    pub expected_offset: Option<Offset>,
    /// How long to wait for room.
    pub patience: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Appended {
    /// With the first offset of each batch.
    Stored(Vec<Offset>),
    /// It was stored before; a producer's batch at this offset.
    Repeated(Option<Offset>),
    /// Its producer's last batch is not the one before it.
    OutOfOrder,
    /// Its producer has a later epoch.
    StaleEpoch,
}

#[derive(Clone, Debug)]
pub struct Read {
    pub partition: u32,
    /// By default, the first that is kept.
    pub from: Option<Offset>,
    /// The first batch is given whatever its size.
    pub max_bytes: usize,
    /// Batches that have no timestamp in here are passed over.
    pub times: RangeInclusive<Millis>,
}

impl Read {
    pub fn new(partition: u32, max_bytes: usize) -> Self {
        Self { partition, from: None, max_bytes, times: Millis::MIN..=Millis::MAX }
    }

    pub(crate) fn wants(&self, (least, greatest): (Millis, Millis)) -> bool {
        greatest >= *self.times.start() && least <= *self.times.end()
    }
}

#[derive(Clone, Debug)]
pub struct Page {
    /// The first may begin before `from`. There may be none, if only `next` has moved.
    pub batches: Vec<Batch>,
    pub from: Offset,
    /// Where to go on. It is past `from`, unless that is the end.
    pub next: Offset,
}

/// What a partition holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub start: Offset,
    /// The offset of the next record.
    pub end: Offset,
    /// After compaction, they are fewer than the offsets.
    pub records: u64,
    /// Compaction has dropped what the records before this offset replace.
    pub compacted: Offset,
    /// No tombstone from here on has been dropped.
    pub buried: Offset,
    /// On the disk and in the tier.
    pub bytes: u64,
    pub tiered_bytes: u64,
    pub segments: usize,
    /// All the bytes that it has ever taken.
    pub written: u64,
    /// When it last took a record.
    pub arrived: Option<Micros>,
    pub is_paused: bool,
}

/// A reader's named position.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// By partition.
    pub marks: BTreeMap<u32, Mark>,
    /// Set if it is a pipeline's, for which retention waits: the identity of that pipeline.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<Uuid>,
    /// The log sets it.
    pub moved_at: Micros,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// The next to be read.
    pub offset: Offset,
    /// Whatever a Kafka consumer keeps with it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub note: String,
}

impl Cursor {
    /// How the names of pipelines' cursors begin. No others' may.
    pub const PIPELINE: &str = "pipeline:";

    pub fn at(offsets: impl IntoIterator<Item = (u32, Offset)>) -> Self {
        let mark = |(partition, offset)| (partition, Mark { offset, note: String::new() });
        Self { marks: offsets.into_iter().map(mark).collect(), ..Self::default() }
    }

    pub fn offset(&self, partition: u32) -> Option<Offset> {
        self.marks.get(&partition).map(|it| it.offset)
    }
}
