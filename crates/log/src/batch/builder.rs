//! Makes batches of records, for writers that aren't Kafka's.

use freshet_core::options::Size;
use freshet_core::{Cause, Error, Result};

use super::{Batch, Header, MAX_BATCH_BYTES, Millis, at, put, seal};
use crate::Offset;

/// A reader takes whole batches, so they are kept small.
const TARGET_BYTES: usize = 128 << 10;
/// The rest of a batch is for its header, and the record's own lengths.
const MAX_RECORD_BYTES: usize = MAX_BATCH_BYTES - (1 << 10);

#[derive(Default)]
pub struct BatchBuilder {
    done: Vec<Batch>,
    /// Of the batch in the making, with room for its header.
    bytes: Vec<u8>,
    count: u32,
    base_time: Millis,
    times: (Millis, Millis),
}

impl BatchBuilder {
    /// Gives how many bytes the record took.
    pub fn push(
        &mut self,
        timestamp: Millis,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header],
    ) -> Result<usize> {
        let fields = fields_size(key, value, headers);
        if fields > MAX_RECORD_BYTES {
            let limit = Size(MAX_BATCH_BYTES as u64);
            return Err(Error::data(format!("a record must be smaller than {limit}"))
                .because(Cause::TooLarge));
        }
        if self.bytes.len() + fields > TARGET_BYTES {
            self.close();
        }
        let before = self.bytes.len();
        if self.count == 0 {
            self.bytes.resize(at::RECORDS, 0);
            (self.base_time, self.times) = (timestamp, (timestamp, timestamp));
        }
        let deltas = [timestamp - self.base_time, self.count.into()];
        put_record(deltas, [key, value], headers, &mut self.bytes);
        (self.count, self.times) =
            (self.count + 1, (self.times.0.min(timestamp), self.times.1.max(timestamp)));
        Ok(self.bytes.len() - before)
    }

    pub fn finish(mut self) -> Vec<Batch> {
        self.close();
        self.done
    }

    fn close(&mut self) {
        let (mut bytes, count) = (std::mem::take(&mut self.bytes), std::mem::take(&mut self.count));
        let Some(last) = count.checked_sub(1) else { return };
        bytes.shrink_to_fit();
        bytes[at::MAGIC] = 2;
        put(&mut bytes, at::LAST_DELTA, last.to_be_bytes());
        put(&mut bytes, at::BASE_TIME, self.base_time.to_be_bytes());
        put(&mut bytes, at::MAX_TIME, self.times.1.to_be_bytes());
        // It has no producer, epoch or sequence number.
        bytes[at::PRODUCER..at::COUNT].fill(0xff);
        self.done.push(Batch {
            bytes: seal(bytes, count),
            times: self.times,
            arrived: 0,
            written: 0,
        });
    }
}

/// Packs records that have their offsets already, with no batch around them.
#[derive(Default)]
pub struct RecordsBuilder(Vec<u8>);

impl RecordsBuilder {
    pub fn push(
        &mut self,
        offset: Offset,
        timestamp: Millis,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header],
    ) {
        put_record([timestamp, offset], [key, value], headers, &mut self.0);
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// For [`super::Records::packed`].
    pub fn finish(self) -> Vec<u8> {
        self.0
    }
}

fn fields_size(key: Option<&[u8]>, value: Option<&[u8]>, headers: &[Header]) -> usize {
    let of_headers = headers.iter().map(|it| field_size(Some(it.0.as_bytes())) + field_size(it.1));
    field_size(key)
        + field_size(value)
        + varint_size(headers.len() as i64)
        + of_headers.sum::<usize>()
}

/// `deltas` are of its time and its offset.
fn put_record(
    deltas: [i64; 2],
    [key, value]: [Option<&[u8]>; 2],
    headers: &[Header],
    out: &mut Vec<u8>,
) {
    varint(
        (1 + deltas.map(varint_size).iter().sum::<usize>() + fields_size(key, value, headers))
            as i64,
        out,
    );
    out.push(0);
    deltas.into_iter().for_each(|it| varint(it, out));
    [key, value].into_iter().for_each(|it| field(it, out));
    varint(headers.len() as i64, out);
    headers.iter().flat_map(|it| [Some(it.0.as_bytes()), it.1]).for_each(|it| field(it, out));
}

fn zigzag(number: i64) -> u64 {
    (number << 1 ^ number >> 63) as u64
}

fn varint_size(number: i64) -> usize {
    (zigzag(number) | 1).ilog2() as usize / 7 + 1
}

fn varint(number: i64, out: &mut Vec<u8>) {
    let mut rest = zigzag(number);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

fn field_size(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |it| varint_size(it.len() as i64) + it.len())
}

fn field(bytes: Option<&[u8]>, out: &mut Vec<u8>) {
    varint(bytes.map_or(-1, |it| it.len() as i64), out);
    out.extend_from_slice(bytes.unwrap_or_default());
}
