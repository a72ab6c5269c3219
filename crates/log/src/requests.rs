//! What a stream is asked, and what it answers.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use freshet_core::time::Micros;
use freshet_core::{Cause, Error, Result};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Batch, Millis, Offset};

pub(crate) const MAX_CURSORS: usize = 10_000;
const MAX_CURSOR_NAME: usize = 1024;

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

    /// Its first offset, in a partition that begins at `start`.
    pub(crate) fn start_in(&self, name: &str, start: Offset) -> Result<Offset> {
        let (from, number) = (self.from.unwrap_or(start), self.partition);
        if from < start {
            let message = format!(
                "offsets {from} to {} of partition {number} of {name} have been deleted",
                start - 1
            );
            return Err(Error::failed(message)
                .with_help(format!("it begins at offset {start}"))
                .because(Cause::Conflict));
        }
        Ok(from)
    }

    pub(crate) fn wants(&self, (least, greatest): (Millis, Millis)) -> bool {
        greatest >= *self.times.start() && least <= *self.times.end()
    }
}

/// It ends with its segment, so it may be short though the partition has more.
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

    /// Refuses to move the cursor of this name so.
    pub(crate) fn check(&self, name: &str) -> Result<()> {
        if !(1..=MAX_CURSOR_NAME).contains(&name.len()) || name.contains(char::is_control) {
            return Err(Error::invalid(format!(
                "a cursor's name has 1 to {MAX_CURSOR_NAME} bytes, and no control characters"
            )));
        } else if name.starts_with(Self::PIPELINE) != self.holder.is_some() {
            let message = format!(
                "only a pipeline moves a cursor whose name begins with `{}`",
                Self::PIPELINE
            );
            return Err(Error::invalid(message).because(Cause::Conflict));
        }
        Ok(())
    }

    pub fn offset(&self, partition: u32) -> Option<Offset> {
        self.marks.get(&partition).map(|it| it.offset)
    }
}

impl Extent {
    pub(crate) fn check_trim(&self, name: &str, partition: u32, before: Offset) -> Result<()> {
        let message = || {
            format!(
                "partition {partition} of {name} has the offsets up to {}, and not {before}",
                self.end
            )
        };
        (0..=self.end)
            .contains(&before)
            .then_some(())
            .ok_or_else(|| Error::invalid(message()).because(Cause::Conflict))
    }
}

pub(crate) fn key_hash(stream: Uuid, key: &str) -> Uuid {
    Uuid::from_u128(xxhash_rust::xxh3::xxh3_128(&[stream.as_bytes(), key.as_bytes()].concat()))
}

pub(crate) fn no_partition(name: &str, number: u32, count: usize) -> Error {
    Error::invalid(format!("{name} has no partition {number}"))
        .with_help(format!("its partitions are 0 to {}", count.saturating_sub(1)))
        .because(Cause::Missing)
}

pub(crate) fn too_many_cursors(name: &str) -> Error {
    Error::failed(format!("{name} has {MAX_CURSORS} cursors, which is the limit"))
        .with_help("delete those that are no longer used")
}

pub(crate) fn too_many_keys(limit: usize) -> Error {
    Error::unavailable(format!("{limit} idempotency keys have been used within a day"))
        .with_help("send larger batches, or raise `streams.max-idempotency-keys`")
        .because(Cause::Overloaded)
}

pub(crate) fn unexpected_offset(
    name: &str,
    partition: u32,
    end: Offset,
    expected: Offset,
) -> Error {
    Error::invalid(format!(
        "the next offset of partition {partition} of {name} is {end}, and not {expected}"
    ))
    .because(Cause::Conflict)
}
