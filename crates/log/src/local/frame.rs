//! A batch as it is stored, in a segment and in the WAL.
//!
//! Before its bytes come, in little-endian: a CRC-32 of all that follows and the batch's length, as
//! `u32`s; then when it arrived, its partition's bytes so far, and its least and greatest timestamps.

use bytes::{Buf, Bytes};
use freshet_core::time::Micros;
use freshet_core::{Error, Result};

use crate::{Batch, Offset};

const HEADER: usize = 40;

pub fn size(batch: &Batch) -> usize {
    HEADER + batch.len()
}

/// Where a partition ends.
#[derive(Clone, Copy)]
pub struct End {
    pub offset: Offset,
    pub written: u64,
}

impl End {
    /// Writes a new batch's frame as the partition's next.
    pub fn append(&mut self, batch: &Batch, arrived: Micros, out: &mut Vec<u8>) {
        self.written += size(batch) as u64;
        write(batch, self.offset, arrived, self.written, out);
        self.offset += batch.span();
    }
}

pub fn write(batch: &Batch, first: Offset, arrived: Micros, written: u64, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0, batch.len() as u32].map(u32::to_le_bytes).as_flattened());
    out.extend(
        [arrived, written as i64, batch.times.0, batch.times.1]
            .map(i64::to_le_bytes)
            .as_flattened(),
    );
    batch.write_at(first, out);
    let crc = crc32fast::hash(&out[start + 4..]);
    out[start..start + 4].copy_from_slice(&crc.to_le_bytes());
}

/// The batches in a stretch of a segment. It ends after an error.
pub fn read_frames(mut bytes: Bytes) -> impl Iterator<Item = Result<Batch>> {
    std::iter::from_fn(move || {
        (!bytes.is_empty()).then(|| read(&mut bytes).inspect_err(|_| bytes.clear()))
    })
}

fn read(bytes: &mut Bytes) -> Result<Batch> {
    let cut_short = || Error::data("a batch is cut short");
    let mut header = bytes.get(..HEADER).ok_or_else(cut_short)?;
    let (crc, end) = (header.get_u32_le(), HEADER + header.get_u32_le() as usize);
    if crc != crc32fast::hash(bytes.get(4..end).ok_or_else(cut_short)?) {
        return Err(Error::data("a batch's checksum is wrong"));
    }
    let [arrived, written, least, greatest] = [(); 4].map(|()| header.get_i64_le());
    let mut batch = Batch::framed(bytes.split_to(end).slice(HEADER..), (least, greatest))?;
    (batch.arrived, batch.written) = (arrived, written as u64);
    Ok(batch)
}
