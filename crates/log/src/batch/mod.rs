//! Records come in batches, in version 2 of Kafka's format. So what a producer sends is stored, and
//! fetched, as it is. The `kafka-protocol` crate would allocate for each record, and for any count it is told.

mod builder;
mod codec;
mod records;
#[cfg(test)]
mod tests;

use bytes::Bytes;
use freshet_core::time::Micros;
use freshet_core::{Error, Result};

pub use self::builder::{BatchBuilder, RecordsBuilder};
pub use self::records::{Header, Record, Records};
use crate::Offset;

/// Milliseconds since the epoch.
pub type Millis = i64;

/// Of a batch, and so of a record, as it is sent and stored.
pub const MAX_BATCH_BYTES: usize = 16 << 20;
/// The end of the year 9999.
pub const MAX_TIMESTAMP: Millis = 253_402_300_799_999;

/// Where the fields of a batch's header lie.
mod at {
    pub const LENGTH: usize = 8;
    pub const LEADER_EPOCH: usize = 12;
    pub const MAGIC: usize = 16;
    pub const CRC: usize = 17;
    pub const ATTRIBUTES: usize = 21;
    pub const LAST_DELTA: usize = 23;
    pub const BASE_TIME: usize = 27;
    pub const MAX_TIME: usize = 35;
    pub const PRODUCER: usize = 43;
    pub const EPOCH: usize = 51;
    pub const SEQUENCE: usize = 53;
    pub const COUNT: usize = 57;
    pub const RECORDS: usize = 61;
}

const CODEC: i16 = 0b111;
/// Every record has the batch's greatest timestamp.
const APPEND_TIME: i16 = 1 << 3;
/// It is part of a transaction, or ends one.
const TRANSACTIONAL: i16 = 0b11 << 4;

#[derive(Clone, Debug)]
pub struct Batch {
    /// At least a header.
    bytes: Bytes,
    /// The least and the greatest of its records' timestamps.
    pub times: (Millis, Millis),
    /// When the log took it. No later batch of any partition arrived earlier.
    pub arrived: Micros,
    /// Its partition's [`crate::Extent::written`], up to its end.
    pub written: u64,
}

/// Why a producer's batch is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    OldFormat,
    Checksum,
    Malformed,
    TooLarge,
    Codec,
    Transactional,
    Timestamp,
}

impl std::fmt::Display for Flaw {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::OldFormat => "the batch has a format from before Kafka 0.11",
            Self::Checksum => "the batch's checksum is wrong",
            Self::Malformed => "the batch is malformed",
            Self::TooLarge => "the batch is larger than 16MiB, or than 64MiB once decompressed",
            Self::Codec => "the batch's compression is unknown",
            Self::Transactional => "transactions are not supported",
            Self::Timestamp => "a record's timestamp is before 1970 or after 9999",
        })
    }
}

impl From<Flaw> for Error {
    fn from(flaw: Flaw) -> Self {
        Self::data(flaw)
    }
}

/// An idempotent producer, and the sequence numbers of a batch's first and last records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Producer {
    pub id: i64,
    pub epoch: i16,
    pub sequences: (i32, i32),
}

impl Batch {
    /// Checks all of a batch that comes from outside.
    pub fn parse(bytes: Bytes) -> Result<Self, Flaw> {
        if bytes.get(at::MAGIC).is_some_and(|it| *it < 2) {
            return Err(Flaw::OldFormat);
        } else if bytes.len() > MAX_BATCH_BYTES {
            return Err(Flaw::TooLarge);
        }
        let mut batch = Self::framed(bytes, (Millis::MAX, Millis::MIN))?;
        if u32::from_be_bytes(batch.field(at::CRC))
            != crc32c::crc32c(&batch.bytes[at::ATTRIBUTES..])
        {
            return Err(Flaw::Checksum);
        } else if batch.attributes() & TRANSACTIONAL != 0 {
            return Err(Flaw::Transactional);
        }
        let mut next = 0;
        for record in batch.records_from(0)?.iter() {
            let Record { offset, timestamp, .. } = record?;
            // -1 stands for none.
            if !(-1..=MAX_TIMESTAMP).contains(&timestamp) {
                return Err(Flaw::Timestamp);
            } else if offset != next {
                return Err(Flaw::Malformed);
            }
            (next, batch.times) =
                (next + 1, (batch.times.0.min(timestamp), batch.times.1.max(timestamp)));
        }
        let is_whole = next == batch.span() && next == i64::from(batch.count());
        let is_numbered = batch.producer().is_none_or(|it| it.epoch >= 0 && it.sequences.0 >= 0);
        if is_whole && is_numbered { Ok(batch) } else { Err(Flaw::Malformed) }
    }

    /// Checks only that the header fits the bytes.
    pub(crate) fn framed(bytes: Bytes, times: (Millis, Millis)) -> Result<Self, Flaw> {
        let batch = Self { bytes, times, arrived: 0, written: 0 };
        let fits = batch.len() >= at::RECORDS
            && batch.bytes[at::MAGIC] == 2
            && u32::from_be_bytes(batch.field(at::LENGTH)) as usize
                == batch.len() - at::LEADER_EPOCH
            && batch.span() > 0;
        if fits { Ok(batch) } else { Err(Flaw::Malformed) }
    }

    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|nth| self.bytes[at + nth])
    }

    fn attributes(&self) -> i16 {
        i16::from_be_bytes(self.field(at::ATTRIBUTES))
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Its offsets are from here to [`Self::end`]. Compaction may have left some without a record.
    pub fn first(&self) -> Offset {
        Offset::from_be_bytes(self.field(0))
    }

    pub fn end(&self) -> Offset {
        self.first().saturating_add(self.span())
    }

    pub(crate) fn span(&self) -> i64 {
        i64::from(i32::from_be_bytes(self.field(at::LAST_DELTA))) + 1
    }

    pub fn count(&self) -> u32 {
        u32::from_be_bytes(self.field(at::COUNT))
    }

    /// Of bytes that may not have been checked.
    pub fn is_compressed(bytes: &[u8]) -> bool {
        bytes.get(at::ATTRIBUTES + 1).is_some_and(|it| i16::from(*it) & CODEC != 0)
    }

    pub(crate) fn producer(&self) -> Option<Producer> {
        let (id, first) = (
            i64::from_be_bytes(self.field(at::PRODUCER)),
            i32::from_be_bytes(self.field(at::SEQUENCE)),
        );
        // Sequence numbers wrap around to 0.
        let last = ((i64::from(first) + self.span() - 1) & i64::from(i32::MAX)) as i32;
        let epoch = i16::from_be_bytes(self.field(at::EPOCH));
        (id >= 0).then_some(Producer { id, epoch, sequences: (first, last) })
    }

    pub fn records(&self) -> Result<Records, Flaw> {
        self.records_from(self.first())
    }

    /// As if it began at `first`.
    pub fn records_from(&self, first: Offset) -> Result<Records, Flaw> {
        let is_appended = self.attributes() & APPEND_TIME != 0;
        let time = Millis::from_be_bytes(self.field(if is_appended {
            at::MAX_TIME
        } else {
            at::BASE_TIME
        }));
        let bytes = codec::decompress(self.attributes() & CODEC, self.bytes.slice(at::RECORDS..))?;
        Ok(Records { bytes, first, time, has_deltas: !is_appended })
    }

    /// Writes it as the batch that begins at `first`. Its checksum covers neither field that this sets.
    pub(crate) fn write_at(&self, first: Offset, out: &mut Vec<u8>) {
        out.extend(first.to_be_bytes());
        out.extend(self.field::<4>(at::LENGTH));
        out.extend((-1_i32).to_be_bytes());
        out.extend_from_slice(&self.bytes[at::MAGIC..]);
    }

    /// The same batch with only some of its records, unless that is none.
    pub(crate) fn retain(
        &self,
        mut keep: impl FnMut(&Record) -> bool,
    ) -> Result<Option<Self>, Flaw> {
        let (mut bytes, mut count) = (self.bytes[..at::RECORDS].to_vec(), 0_u32);
        for record in self.records()?.iter() {
            if let Some(record) = Some(record?).filter(&mut keep) {
                bytes.extend_from_slice(record.whole);
                count += 1;
            }
        }
        if count == 0 || count == self.count() {
            return Ok((count > 0).then(|| self.clone()));
        }
        if Self::is_compressed(&self.bytes) {
            let records = bytes.split_off(at::RECORDS);
            bytes.extend(codec::gzip(&records)?);
            put(
                &mut bytes,
                at::ATTRIBUTES,
                (self.attributes() & !CODEC | codec::GZIP).to_be_bytes(),
            );
        }
        Ok(Some(Self { bytes: seal(bytes, count), ..*self }))
    }
}

fn put<const N: usize>(bytes: &mut [u8], at: usize, field: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&field);
}

/// Fills in what depends on the records.
fn seal(mut bytes: Vec<u8>, count: u32) -> Bytes {
    let length = (bytes.len() - at::LEADER_EPOCH) as u32;
    put(&mut bytes, at::LENGTH, length.to_be_bytes());
    put(&mut bytes, at::COUNT, count.to_be_bytes());
    let crc = crc32c::crc32c(&bytes[at::ATTRIBUTES..]);
    put(&mut bytes, at::CRC, crc.to_be_bytes());
    bytes.into()
}
