//! The compression of a batch's records.

use std::io::Read;

use bytes::{Buf, Bytes};

use super::Flaw;

pub const GZIP: i16 = 1;
const MAX_BYTES: usize = 64 << 20;
/// Java's clients cut Snappy into blocks, after this and two version numbers. librdkafka sends one, bare.
const XERIAL: &[u8] = b"\x82SNAPPY\0";
/// Snappy's longest copy is 64 bytes, and takes three.
const SNAPPY_MAX_RATIO: usize = 22;

pub fn decompress(codec: i16, bytes: Bytes) -> Result<Bytes, Flaw> {
    match codec {
        0 => return Ok(bytes),
        GZIP => drain(flate2::read::MultiGzDecoder::new(&*bytes)),
        2 => snappy(&bytes),
        3 => drain(lz4_flex::frame::FrameDecoder::new(&*bytes)),
        4 => drain(zstd::Decoder::with_buffer(&*bytes).map_err(|_| Flaw::Malformed)?),
        _ => Err(Flaw::Codec),
    }
    .map(Bytes::from)
}

/// Every client reads gzip.
pub fn gzip(bytes: &[u8]) -> Result<Vec<u8>, Flaw> {
    drain(flate2::read::GzEncoder::new(bytes, flate2::Compression::default()))
}

fn drain(input: impl Read) -> Result<Vec<u8>, Flaw> {
    let mut all = Vec::new();
    input.take(MAX_BYTES as u64 + 1).read_to_end(&mut all).map_err(|_| Flaw::Malformed)?;
    if all.len() > MAX_BYTES { Err(Flaw::TooLarge) } else { Ok(all) }
}

fn snappy(bytes: &[u8]) -> Result<Vec<u8>, Flaw> {
    let mut all = Vec::new();
    let mut add = |block: &[u8]| {
        let length = snap::raw::decompress_len(block)
            .ok()
            .filter(|it| *it <= block.len() * SNAPPY_MAX_RATIO);
        let (start, length) = (all.len(), length.ok_or(Flaw::Malformed)?);
        if start + length > MAX_BYTES {
            return Err(Flaw::TooLarge);
        }
        all.resize(start + length, 0);
        snap::raw::Decoder::new()
            .decompress(block, &mut all[start..])
            .map(drop)
            .map_err(|_| Flaw::Malformed)
    };
    match bytes.strip_prefix(XERIAL).and_then(|it| it.get(8..)) {
        None => add(bytes)?,
        Some(mut rest) => {
            while !rest.is_empty() {
                let length = rest.try_get_u32().map_err(|_| Flaw::Malformed)?;
                add(rest.split_off(..length as usize).ok_or(Flaw::Malformed)?)?;
            }
        }
    }
    Ok(all)
}
