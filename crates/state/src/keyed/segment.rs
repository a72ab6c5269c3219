//! A segment is an immutable sequence of records, in order of hash and key, in a local file that has
//! no name. It is cut into parts, each of which a checkpoint stores as one run. Memory holds only a
//! Bloom filter and the start of each block.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use freshet_core::{Error, Result};
use freshet_keys::TempFile;

use super::Key;
use super::record::Record;
use super::table::Slot;
use crate::{KeyGroups, Run};

/// A stored part starts with this, which ends in the format's version.
const MAGIC: &[u8] = b"freshet-keyed\0\0\x01";
const BLOCK_BYTES: usize = 2048;
pub(super) const PART_BYTES: usize = 8 << 20;
/// A segment this small isn't worth a file.
const SMALL_BYTES: usize = 32 << 10;
const KEYS_PER_FILTER_WORD: usize = 5;

#[derive(Clone, Default)]
pub(super) struct Segment {
    pub parts: Vec<Arc<Part>>,
}

pub struct Part {
    place: Place,
    /// The first hash of each block, and where the block starts. Equal hashes share a block.
    blocks: Vec<(u64, u32)>,
    last: u64,
    filter: Vec<u64>,
    len: usize,
    pub(crate) records: usize,
    /// Where a checkpoint has it.
    pub(crate) run: OnceLock<Run>,
}

enum Place {
    Memory(Vec<u8>),
    File(Arc<TempFile>, u64),
    /// It is in no segment, and is only there to be stored.
    Unwritten(Vec<Slot>),
}

/// The word of the filter that a hash belongs to, and its bits there.
#[inline]
fn filter_bits(hash: u64, words: usize) -> (usize, u64) {
    let word = ((u128::from(hash << 8) * words as u128) >> 64) as usize;
    (word, (0..5).fold(0, |bits, nth| bits | 1 << (hash >> (6 * nth) & 63)))
}

impl Part {
    /// Of slots in order, whose records take so many `bytes`.
    pub(super) fn unwritten(slots: Vec<Slot>, bytes: usize) -> Self {
        let (records, len, (blocks, last, filter, run)) =
            (slots.len(), MAGIC.len() + bytes, Default::default());
        Self { place: Place::Unwritten(slots), blocks, last, filter, len, records, run }
    }

    fn read(&self, range: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        out.resize(range.len(), 0);
        match &self.place {
            Place::Memory(bytes) => out.copy_from_slice(&bytes[range]),
            Place::File(file, start) => file
                .read_at(out, start + range.start as u64)
                .map_err(|it| Error::from(it).context("reading spilled state"))?,
            Place::Unwritten(_) => return Err(Error::internal("a part of a state has no blocks")),
        }
        Ok(())
    }

    /// All of it, as a checkpoint stores it.
    pub(crate) fn stored(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.len);
        let Place::Unwritten(slots) = &self.place else {
            return self.read(0..self.len, &mut bytes).map(|()| bytes);
        };
        bytes.extend(MAGIC);
        for chunk in slots.chunks(32) {
            Slot::warm(chunk.iter());
            chunk.iter().filter_map(Slot::unsaved).for_each(|it| it.push(&mut bytes));
        }
        Ok(bytes)
    }

    pub(super) fn block_count(&self) -> usize {
        self.blocks.len()
    }

    pub(super) fn read_blocks(&self, blocks: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let start = |block| self.blocks.get(block).map_or(self.len, |it: &(_, u32)| it.1 as usize);
        self.read(start(blocks.start)..start(blocks.end), out)
    }
}

impl Segment {
    pub fn bytes(&self) -> usize {
        self.parts.iter().map(|it| it.len).sum()
    }

    pub fn memory(&self) -> usize {
        let own =
            |part: &Part| if let Place::Memory(bytes) = &part.place { bytes.len() } else { 0 };
        self.parts.iter().map(|it| own(it) + 8 * it.filter.len() + 16 * it.blocks.len()).sum()
    }

    /// Whether all of `later` can follow these parts.
    pub fn precedes(&self, later: &Self) -> bool {
        self.parts.last().zip(later.parts.first()).is_none_or(|(a, b)| a.last < b.blocks[0].0)
    }

    /// The part that may have `key`.
    #[inline]
    pub fn part_of(&self, key: Key) -> Option<&Part> {
        let part = self.parts.get(self.parts.partition_point(|it| it.last < key.hash))?;
        let (word, bits) = filter_bits(key.hash, part.filter.len());
        (part.filter[word] & bits == bits).then_some(part)
    }

    pub fn find<'a>(&self, key: Key, block: &'a mut Vec<u8>) -> Result<Option<Record<'a>>> {
        let Some(part) = self.part_of(key) else { return Ok(None) };
        let after = part.blocks.partition_point(|(first, _)| *first <= key.hash);
        part.read_blocks(after.saturating_sub(1)..after, block)?;
        let mut records = block.as_slice();
        Ok(std::iter::from_fn(|| Record::take(&mut records)).find(|it| it.key == key.bytes))
    }
}

/// Takes records in order.
pub(super) struct SegmentWriter {
    folder: PathBuf,
    file: Option<(Arc<TempFile>, u64)>,
    done: Segment,
    bytes: Vec<u8>,
    blocks: Vec<(u64, u32)>,
    hashes: Vec<u64>,
}

impl SegmentWriter {
    pub fn new(folder: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
            file: None,
            done: Segment::default(),
            bytes: MAGIC.to_vec(),
            blocks: Vec::new(),
            hashes: Vec::new(),
        }
    }

    #[inline]
    pub fn push(&mut self, hash: u64, record: &Record) -> Result<()> {
        let is_full = |(_, start): &(u64, u32)| self.bytes.len() - *start as usize >= BLOCK_BYTES;
        if self.blocks.last().is_none_or(is_full) && self.hashes.last() != Some(&hash) {
            if self.bytes.len() >= PART_BYTES {
                self.end_part()?;
            }
            self.blocks.push((hash, self.bytes.len() as u32));
        }
        record.push(&mut self.bytes);
        self.hashes.push(hash);
        Ok(())
    }

    /// Copies the records of `run.key_groups` from a stored part, as one part that `run` stands for.
    pub fn copy(&mut self, stored: &[u8], run: Run) -> Result<Segment> {
        let mut records = stored
            .strip_prefix(MAGIC)
            .ok_or_else(|| Error::failed("it was written by a newer version of Freshet"))?;
        let owned: &KeyGroups = &run.key_groups;
        while let Some(record) = Record::take(&mut records) {
            if owned.contains(record.group) {
                self.push(record.hash(), &record)?;
            }
        }
        let segment = self.finish()?;
        if let [part] = segment.parts.as_slice() {
            part.run.get_or_init(|| run);
        }
        Ok(segment)
    }

    pub fn finish(&mut self) -> Result<Segment> {
        self.end_part()?;
        Ok(std::mem::take(&mut self.done))
    }

    fn end_part(&mut self) -> Result<()> {
        let Some(&last) = self.hashes.last() else { return Ok(()) };
        let mut filter = vec![0; self.hashes.len().div_ceil(KEYS_PER_FILTER_WORD)];
        for hash in &self.hashes {
            let (word, bits) = filter_bits(*hash, filter.len());
            filter[word] |= bits;
        }
        let place = match self.bytes.len() <= SMALL_BYTES {
            true => Place::Memory(self.bytes.clone()),
            false => self.write().map_err(|error| {
                Error::from(error).context(format!("writing state to {}", self.folder.display()))
            })?,
        };
        let (len, records, blocks) = (self.bytes.len(), self.hashes.len(), self.blocks.clone());
        let part = Part { place, blocks, last, filter, len, records, run: OnceLock::new() };
        self.done.parts.push(Arc::new(part));
        self.bytes.truncate(MAGIC.len());
        self.blocks.clear();
        self.hashes.clear();
        Ok(())
    }

    fn write(&mut self) -> std::io::Result<Place> {
        let (file, end) = match &mut self.file {
            Some(open) => open,
            none => {
                std::fs::create_dir_all(&self.folder)?;
                none.insert((Arc::new(TempFile::new_in(&self.folder)?), 0))
            }
        };
        file.write_at(&self.bytes, *end)?;
        Ok(Place::File(file.clone(), std::mem::replace(end, *end + self.bytes.len() as u64)))
    }
}
