//! The changes, as the WAL holds them. One is applied in the same way at once and after a crash.
//!
//! An entry is the lengths of its two parts, as little-endian `u32`s; JSON; and its batches' frames.

use bytes::{Buf, Bytes};
use freshet_core::sink::Stamp;
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::MAX_ALL_PARTITIONS;
use super::frame::read_frames;
use super::segment::Segment;
use super::state::{Garbage, Partition, State, StreamState};
use crate::{Cursor, Offset};

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub stream: Uuid,
    pub change: Change,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// Creates the stream, or adds partitions.
    Declare {
        name: String,
        created_at: Micros,
        partitions: u32,
    },
    Remove,
    /// A batch for each of `partitions`.
    Append {
        partitions: Vec<u32>,
        at: Micros,
        key: Option<Uuid>,
        stamp: Option<(String, Stamp)>,
    },
    /// Segments that were written apart, after tails that are empty. Each partition has its new `written`.
    Adopt {
        partitions: Vec<(u32, u64, Vec<Segment>)>,
        stamp: Option<(String, Stamp)>,
    },
    /// Without a position, it drops the cursor.
    Cursor {
        name: String,
        to: Option<Cursor>,
    },
    Trim {
        partition: u32,
        before: Offset,
    },
    Seal {
        partition: u32,
    },
    /// Sealed segments give way to others over the same offsets: after compaction, or in the tier.
    Replace {
        partition: u32,
        old: Vec<Segment>,
        new: Vec<Segment>,
        compacted: Offset,
        buried: Offset,
    },
}

impl Entry {
    pub fn write(&self, out: &mut Vec<u8>, frames: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        let start = out.len();
        out.extend([0; 8]);
        serde_json::to_writer(&mut *out, self).map_err(Error::internal)?;
        let middle = out.len();
        frames(out);
        let lengths = [middle - start - 8, out.len() - middle].map(|it| (it as u32).to_le_bytes());
        out[start..start + 8].copy_from_slice(lengths.as_flattened());
        Ok(())
    }
}

impl State {
    /// Applies the entries of the WAL's next frame.
    pub fn apply_all(&mut self, mut entries: Bytes) -> Result<()> {
        let unreadable = || Error::data("an entry can't be read");
        while !entries.is_empty() {
            let [json, frames] =
                [(); 2].map(|()| entries.try_get_u32_le().map_or(usize::MAX, |it| it as usize));
            if json.saturating_add(frames) > entries.len() {
                return Err(unreadable());
            }
            let entry =
                serde_json::from_slice(&entries.split_to(json)).map_err(|_| unreadable())?;
            self.apply(entry, entries.split_to(frames))?;
        }
        self.next_frame += 1;
        Ok(())
    }

    /// A change of what is gone does nothing.
    pub fn apply(&mut self, Entry { stream: id, change }: Entry, frames: Bytes) -> Result<()> {
        if let Change::Declare { name, created_at, partitions } = &change {
            if *partitions as usize > MAX_ALL_PARTITIONS {
                return Err(Error::data(format!("an entry gives {name} {partitions} partitions")));
            }
            let new = || StreamState {
                name: name.clone(),
                created_at: *created_at,
                ..Default::default()
            };
            self.streams.entry(id).or_insert_with(new);
        }
        let Some(stream) = self.streams.get_mut(&id) else { return Ok(()) };
        let garbage = |it: Segment| Garbage { stream: id, name: Some(it.name), tier: it.tier };
        match change {
            Change::Declare { partitions, .. } => {
                stream.has_grown |= stream.partitions.iter().any(|it| it.end > it.start);
                stream.partitions.resize(partitions as usize, Partition::default());
                self.census.note(&stream.name, id, stream.partitions.len());
            }
            Change::Remove => {
                self.census.forget(&stream.name);
                let segments = stream.partitions.drain(..).flat_map(|it| it.segments);
                self.garbage.extend(segments.filter(|it| it.tier.is_some()).map(garbage));
                self.garbage.push(Garbage { stream: id, name: None, tier: None });
                self.streams.remove(&id);
            }
            Change::Append { partitions, at, key, stamp } => {
                for (number, batch) in partitions.into_iter().zip(read_frames(frames)) {
                    let (partition, batch) = (stream.partition(number)?, batch?);
                    (partition.end, partition.written, partition.arrived) =
                        (batch.end(), batch.written, at);
                    batch
                        .producer()
                        .into_iter()
                        .for_each(|it| partition.producers.note(it, batch.first(), batch.arrived));
                    partition.tail.push_back(batch);
                }
                stream.stamps.extend(stamp);
                key.into_iter().for_each(|it| self.keys.insert(it, at));
                self.arrived = self.arrived.max(at);
            }
            Change::Adopt { partitions, stamp } => {
                for (number, written, segments) in partitions {
                    let partition = stream.partition(number)?;
                    partition.seal();
                    for segment in segments {
                        (partition.end, partition.written, partition.arrived) =
                            (segment.end, written, segment.arrived.1);
                        self.arrived = self.arrived.max(segment.arrived.1);
                        partition.segments.push(segment);
                    }
                }
                stream.stamps.extend(stamp);
            }
            Change::Cursor { name, to: None } => _ = stream.cursors.remove(&name),
            Change::Cursor { name, to: Some(to) } => {
                let cursor = stream.cursors.entry(name).or_default();
                (cursor.holder, cursor.moved_at) = (to.holder, to.moved_at);
                cursor.marks.extend(to.marks);
            }
            Change::Trim { partition, before } => {
                let partition = stream.partition(partition)?;
                partition.start = partition.start.max(before);
                // A flush that failed may have stored a longer open segment, which the tail then fills again.
                let is_gone = |it: &Segment| {
                    it.end <= partition.start && (it.is_sealed || partition.tail.is_empty())
                };
                let gone = partition.segments.partition_point(is_gone);
                self.garbage.extend(partition.segments.drain(..gone).map(garbage));
            }
            Change::Seal { partition } => stream.partition(partition)?.seal(),
            Change::Replace { partition, old, new, compacted, buried } => {
                // A pipeline may have begun, or the stream grown, while tombstones were being dropped.
                let is_needed =
                    stream.has_grown || stream.held_from(partition).is_some_and(|it| it < buried);
                let partition = stream.partition(partition)?;
                let found = partition.segments.windows(old.len().max(1)).position(|it| it == old);
                let Some(at) = found.filter(|_| buried == 0 || !is_needed) else {
                    self.garbage.extend(new.into_iter().map(garbage));
                    return Ok(());
                };
                self.garbage
                    .extend(partition.segments.splice(at..at + old.len(), new).map(garbage));
                partition.compacted = partition.compacted.max(compacted);
                partition.buried = partition.buried.max(buried);
            }
        }
        Ok(())
    }
}

impl StreamState {
    fn partition(&mut self, number: u32) -> Result<&mut Partition> {
        let missing =
            || Error::data(format!("an entry names partition {number}, which is missing"));
        self.partitions.get_mut(number as usize).ok_or_else(missing)
    }
}

impl Partition {
    fn seal(&mut self) {
        self.segments.last_mut().into_iter().for_each(|it| it.is_sealed = true);
    }
}
