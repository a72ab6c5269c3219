//! What a part holds of one key: its group; then varints for the key's length and the kind, the
//! value's length, and the time; then the key and the value.

use super::Key;
use crate::varint;

/// Milliseconds since the epoch.
pub(super) type Millis = u64;

#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    pub group: u8,
    pub key: &'a [u8],
    pub value: &'a [u8],
    /// It replaces all older records of its key, and if empty deletes them. If not, it adds to them.
    pub is_whole: bool,
    /// When the key was last written.
    pub time: Millis,
}

impl<'a> Record<'a> {
    #[inline]
    pub fn take(input: &mut &'a [u8]) -> Option<Self> {
        let group = *input.split_off_first()?;
        let [tag, len, time] = [(); 3].map(|()| varint::take(input));
        let key = varint::take_bytes(input, tag as usize >> 1);
        let value = varint::take_bytes(input, len as usize);
        Some(Self { group, key, value, is_whole: tag & 1 == 1, time })
    }

    #[inline]
    pub fn push(&self, out: &mut Vec<u8>) {
        out.push(self.group);
        varint::push(out, (self.key.len() as u64) << 1 | u64::from(self.is_whole));
        varint::push(out, self.value.len() as u64);
        varint::push(out, self.time);
        out.extend_from_slice(self.key);
        out.extend_from_slice(self.value);
    }

    /// The bytes that [`Self::push`] adds.
    #[inline]
    pub fn size(&self) -> usize {
        let (key, value) = (self.key.len(), self.value.len());
        let numbers = [(key as u64) << 1, value as u64, self.time];
        1 + numbers.into_iter().map(varint::len).sum::<usize>() + key + value
    }

    pub fn hash(&self) -> u64 {
        Key::new(self.group, self.key).hash
    }
}
