//! The records within a batch. Their numbers are zigzag varints, and a length of -1 stands for null.

use bytes::Bytes;

use super::{Flaw, Millis};
use crate::Offset;

/// A batch's records, decompressed.
#[derive(Clone, Debug)]
pub struct Records {
    pub(super) bytes: Bytes,
    pub(super) first: Offset,
    pub(super) time: Millis,
    pub(super) has_deltas: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub offset: Offset,
    pub timestamp: Millis,
    pub key: Option<&'a [u8]>,
    /// A tombstone has none.
    pub value: Option<&'a [u8]>,
    headers: &'a [u8],
    pub(super) whole: &'a [u8],
}

pub type Header<'a> = (&'a str, Option<&'a [u8]>);

impl Records {
    /// Of what a [`super::RecordsBuilder`] has made.
    pub fn packed(bytes: Bytes) -> Self {
        Self { bytes, first: 0, time: 0, has_deltas: true }
    }

    /// The same, with so much added to each offset.
    #[must_use]
    pub fn moved_by(self, offsets: Offset) -> Self {
        Self { first: self.first + offsets, ..self }
    }

    /// It ends after a flaw.
    pub fn iter(&self) -> impl Iterator<Item = Result<Record<'_>, Flaw>> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let record = (!rest.is_empty()).then(|| self.record(&mut rest))?;
            rest = if record.is_some() { rest } else { &[] };
            Some(record.ok_or(Flaw::Malformed))
        })
    }

    /// How many bytes they take.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    fn record<'a>(&self, rest: &mut &'a [u8]) -> Option<Record<'a>> {
        let all = *rest;
        let (_attributes, mut body) = field(rest)??.split_first()?;
        let delta = varint(&mut body)?;
        let timestamp = self.time.checked_add(if self.has_deltas { delta } else { 0 })?;
        let offset = self.first.checked_add(varint(&mut body)?)?;
        let (key, value, count) = (field(&mut body)?, field(&mut body)?, varint(&mut body)?);
        let (headers, whole) = (body, &all[..all.len() - rest.len()]);
        (0..count).try_for_each(|_| header(&mut body).map(drop))?;
        (count >= 0 && body.is_empty()).then_some(Record {
            offset,
            timestamp,
            key,
            value,
            headers,
            whole,
        })
    }
}

impl<'a> Record<'a> {
    pub fn headers(&self) -> impl Iterator<Item = Header<'a>> + use<'a> {
        let mut rest = self.headers;
        std::iter::from_fn(move || header(&mut rest))
    }
}

fn header<'a>(rest: &mut &'a [u8]) -> Option<Header<'a>> {
    Some((str::from_utf8(field(rest)??).ok()?, field(rest)?))
}

#[inline]
fn field<'a>(rest: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match varint(rest)? {
        -1 => Some(None),
        length => rest.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}

#[inline]
fn varint(rest: &mut &[u8]) -> Option<i64> {
    let mut zigzag = 0_u64;
    for shift in (0..64).step_by(7) {
        let byte = *rest.split_off_first()?;
        zigzag |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
        }
    }
    None
}
