//! A segment is an immutable sequence of records, in order of hash and key. It is cut into parts.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use freshet_core::{Error, Result};
use freshet_keys::TempFile;

use super::Key;
use super::part::{MAGIC, Part, Place, StoredFile};
use super::record::Record;
use super::shortcut::Sender;
use crate::Run;

pub(super) const BLOCK_BYTES: usize = 2048;
pub(super) const PART_BYTES: usize = 8 << 20;
/// A part this small isn't worth a file of its own to read from.
const SMALL_BYTES: usize = 32 << 10;

#[derive(Clone, Default)]
pub(super) struct Segment {
    pub parts: Vec<Arc<Part>>,
}

/// Where a state keeps its parts.
#[derive(Clone)]
pub(super) struct Folders {
    /// For files that have no name.
    pub spill: PathBuf,
    /// That of its checkpoints, if it has a shortcut.
    pub home: Option<Arc<Path>>,
    /// How many bytes the disk of a folder has free.
    pub free: fn(&Path) -> usize,
}

impl Folders {
    pub fn new(spill: PathBuf, home: Option<Arc<Path>>) -> Self {
        let free = |folder: &Path| {
            let disk = folder.ancestors().find_map(|it| rustix::fs::statvfs(it).ok());
            disk.map_or(usize::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize) as usize)
        };
        Self { spill, home, free }
    }

    pub fn free_bytes(&self) -> usize {
        (self.free)(&self.spill)
    }
}

impl Segment {
    pub fn bytes(&self) -> usize {
        self.parts.iter().map(|it| it.len).sum()
    }

    pub fn memory(&self) -> usize {
        self.parts.iter().map(|it| it.memory()).sum()
    }

    /// Whether all of `later` can follow these parts.
    pub fn precedes(&self, later: &Self) -> bool {
        self.parts.last().zip(later.parts.first()).is_none_or(|(a, b)| a.last < b.blocks[0].0)
    }

    /// The part that may have `key`.
    #[inline]
    pub fn part_of(&self, key: Key) -> Option<&Part> {
        let part = self.parts.get(self.parts.partition_point(|it| it.last < key.hash))?;
        part.filter.may_have(key.hash).then_some(part)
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
pub(super) struct SegmentWriter<'a> {
    folders: &'a Folders,
    /// Takes the parts that it has room for, which then need no temporary file.
    sender: Option<&'a mut Sender>,
    file: Option<(Arc<TempFile>, u64)>,
    done: Segment,
    bytes: Vec<u8>,
    blocks: Vec<(u64, u32)>,
    hashes: Vec<u64>,
}

impl<'a> SegmentWriter<'a> {
    pub fn new(folders: &'a Folders, sender: Option<&'a mut Sender>) -> Self {
        let (file, done, blocks, hashes) = Default::default();
        Self { folders, sender, file, done, bytes: Vec::new(), blocks, hashes }
    }

    #[inline]
    pub fn push(&mut self, hash: u64, record: &Record) -> Result<()> {
        let is_full = |(_, start): &(u64, u32)| self.bytes.len() - *start as usize >= BLOCK_BYTES;
        if self.blocks.last().is_none_or(is_full) && self.hashes.last() != Some(&hash) {
            self.begin_block(hash)?;
        }
        record.push(&mut self.bytes);
        self.hashes.push(hash);
        Ok(())
    }

    fn begin_block(&mut self, hash: u64) -> Result<()> {
        if self.bytes.len() >= PART_BYTES {
            self.end_part(None)?;
        }
        if self.bytes.is_empty() {
            self.bytes.extend(MAGIC);
        } else if self.bytes.len() > PART_BYTES / 32 && self.bytes.capacity() < PART_BYTES {
            self.bytes.reserve_exact(PART_BYTES);
        }
        self.blocks.push((hash, self.bytes.len() as u32));
        Ok(())
    }

    /// Takes the records of `run.key_groups` from a stored part, as one part that `run` stands for.
    pub fn copy(&mut self, stored: &[u8], run: Run) -> Result<Segment> {
        let mut records = stored
            .strip_prefix(MAGIC)
            .ok_or_else(|| Error::failed("it was written by a newer version of Freshet"))?;
        while let Some(record) = Record::take(&mut records) {
            if run.key_groups.contains(record.group) {
                self.push(record.hash(), &record)?;
            }
        }
        let home = self.folders.home.as_ref().filter(|_| self.bytes == stored);
        self.end_part(home.and_then(|it| StoredFile::of(&run, it)))?;
        let segment = self.finish()?;
        if let [part] = segment.parts.as_slice() {
            _ = part.run.set(run);
        }
        Ok(segment)
    }

    pub fn finish(&mut self) -> Result<Segment> {
        self.end_part(None)?;
        Ok(std::mem::take(&mut self.done))
    }

    /// A checkpoint may have the very same bytes `stored`.
    fn end_part(&mut self, stored: Option<StoredFile>) -> Result<()> {
        if self.hashes.is_empty() {
            return Ok(());
        }
        let len = self.bytes.len();
        let is_small = len <= SMALL_BYTES;
        let sender = self.sender.as_ref().filter(|_| !is_small);
        let room = sender.map_or(Ok(None), |it| it.reserve(len))?;
        let place = match stored {
            _ if is_small => Place::Memory(Bytes::copy_from_slice(&self.bytes)),
            Some(file) => Place::Stored(file),
            None if room.is_some() => Place::Memory(std::mem::take(&mut self.bytes).into()),
            None => self.write().map_err(|error| {
                let folder = self.folders.spill.display();
                Error::from(error).context(format!("writing state to {folder}"))
            })?,
        };
        let home = self.folders.home.clone().filter(|_| !is_small);
        let part = Arc::new(Part::new(place, home, self.blocks.clone(), &self.hashes, len));
        if let Some((sender, room)) = self.sender.as_mut().zip(room) {
            sender.send(&part, room);
        }
        self.done.parts.push(part);
        self.bytes.clear();
        self.blocks.clear();
        self.hashes.clear();
        Ok(())
    }

    fn write(&mut self) -> std::io::Result<Place> {
        let (file, end) = match &mut self.file {
            Some(open) => open,
            none => {
                std::fs::create_dir_all(&self.folders.spill)?;
                none.insert((Arc::new(TempFile::new_in(&self.folders.spill)?), 0))
            }
        };
        file.write_at(&self.bytes, *end)?;
        let start = std::mem::replace(end, *end + self.bytes.len() as u64);
        Ok(Place::Temporary(file.clone(), start))
    }
}
