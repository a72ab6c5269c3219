//! Some rows in order, packed into one allocation of exactly their size.
//!
//! It has their number, then where each begins, and then the rows. Those numbers take two bytes each. If the top bit of
//! one is set, its row is there more than once, and is followed by its count.

use std::sync::Arc;

/// A leaf ends with the row that takes it past this. A change copies the whole leaf.
pub const LEAF_BYTES: usize = 2048;
const IS_COUNTED: u16 = 1 << 15;

/// A row and its count.
pub type Entry<'a> = (&'a [u8], u64);

#[derive(Clone)]
pub struct Leaf(Arc<[u8]>);

pub fn size((row, count): &Entry) -> usize {
    2 + row.len() + if *count > 1 { 8 } else { 0 }
}

impl Leaf {
    /// All but the last must fit into [`LEAF_BYTES`].
    pub fn new(entries: &[Entry]) -> Self {
        let mut bytes = Vec::with_capacity(2 + entries.iter().map(size).sum::<usize>());
        bytes.extend((entries.len() as u16).to_le_bytes());
        let mut start = 2 + 2 * entries.len();
        for entry in entries {
            bytes.extend((start as u16 | if entry.1 > 1 { IS_COUNTED } else { 0 }).to_le_bytes());
            start += size(entry) - 2;
        }
        for (row, count) in entries {
            bytes.extend_from_slice(row);
            if *count > 1 {
                bytes.extend(count.to_le_bytes());
            }
        }
        Self(bytes.into())
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    #[inline]
    fn word(&self, nth: usize) -> u16 {
        u16::from_le_bytes([self.0[2 * nth], self.0[2 * nth + 1]])
    }

    pub fn count(&self) -> usize {
        self.word(0).into()
    }

    #[inline]
    pub fn get(&self, nth: usize) -> Entry<'_> {
        let start = |nth| usize::from(self.word(nth + 1) & !IS_COUNTED);
        let bytes =
            &self.0[start(nth)..if nth + 1 < self.count() { start(nth + 1) } else { self.0.len() }];
        match bytes.split_last_chunk().filter(|_| self.word(nth + 1) & IS_COUNTED != 0) {
            Some((row, count)) => (row, u64::from_le_bytes(*count)),
            None => (bytes, 1),
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        (0..self.count()).map(|it| self.get(it))
    }
}
