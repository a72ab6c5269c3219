//! One worker's share of a keyed state: a map from bytes to bytes, which may be larger than memory.
//!
//! Keys that are in use live in a hash table. What has changed is written as a sorted segment, at a
//! checkpoint or when memory is short; in the second case the table is then emptied, and keys come
//! back as they are asked for. A checkpoint stores the parts of segments that no earlier one has.
//! With a [`Shortcut`], its files are the only copy.
//!
//! A key without a value and one with an empty value are the same. A value that is a
//! [bag](crate::bag) can be added to without being read.

mod filter;
mod keys;
mod merge;
mod part;
mod record;
mod segment;
mod shortcut;
mod storage;
mod table;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use freshet_core::{Error, Result};
pub use keys::{Distinct, Key, Keys};
pub use part::Part;
pub use shortcut::Shortcut;
pub use table::Handle;

use self::merge::Compaction;
use self::record::Millis;
use self::segment::{BLOCK_BYTES, Folders, Segment};
use self::shortcut::Sender;
use self::table::{Slot, Table};
use crate::ByteRows;
use crate::bag::{self, Items};

/// The most that one key may hold.
const MAX_VALUE_BYTES: usize = 1 << 30;
/// How many keys are brought into the cache at once.
const WARMED: usize = 64;

pub struct Keyed {
    name: String,
    folders: Folders,
    sender: Option<Sender>,
    table: Table,
    /// Oldest first.
    segments: Vec<Segment>,
    /// What the segments take of memory, and of the disk.
    segment_memory: usize,
    segment_bytes: usize,
    /// Since the last segment: by how many bytes values have grown, and how many of the segments' they have made obsolete.
    grown: isize,
    replaced: usize,
    /// What merging segments would have saved so far, in bytes: obsolete ones, and blocks read for further pieces of a bag.
    waste: usize,
    compaction: Option<Compaction>,
    /// A compaction has found the disk too small. From then on only those begin that are sure to fit.
    is_cramped: bool,
    /// No key has left the table, so one that isn't there doesn't exist.
    is_complete: bool,
    /// May name a slot twice, or one that is clean again.
    dirty: Vec<Handle>,
    /// Slots that may have no value.
    doubtful: Vec<Handle>,
    now: Millis,
    /// Keys last written before this have expired.
    horizon: Millis,
    /// The horizon when all segments were last compacted.
    compacted: Millis,
    block: Vec<u8>,
}

impl Keyed {
    pub fn new(name: String, spill: PathBuf, shortcut: Option<Shortcut>) -> Self {
        Self {
            name,
            folders: Folders::new(spill, shortcut.as_ref().map(|it| it.home.clone())),
            sender: shortcut.map(Sender::new),
            table: Table::default(),
            segments: Vec::new(),
            segment_memory: 0,
            segment_bytes: 0,
            grown: 0,
            replaced: 0,
            waste: 0,
            compaction: None,
            is_cramped: false,
            is_complete: true,
            dirty: Vec::new(),
            doubtful: Vec::new(),
            now: 0,
            horizon: 0,
            compacted: 0,
            block: Vec::new(),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Looks a key up, to read or change it.
    #[inline]
    pub fn open(&mut self, key: Key) -> Result<Handle> {
        let handle = self.table.find(key).unwrap_or_else(|| {
            let handle = self.table.insert(key, 0, self.is_complete);
            self.doubtful.push(handle);
            handle
        });
        let slot = self.table.slot(handle);
        if !slot.is_whole {
            self.load(handle, key)?;
        } else if slot.has_debts {
            self.table.change(handle, cancel);
        }
        Ok(handle)
    }

    pub fn open_all(&mut self, keys: &Keys) -> Result<Vec<Handle>> {
        let open = |(nth, key)| {
            self.warm(keys, nth);
            self.open(key)
        };
        keys.iter().enumerate().map(open).collect()
    }

    /// For one who looks `keys` up in order, and has come to the `nth`: brings the next few into the cache.
    #[inline]
    pub fn warm(&self, keys: &Keys, nth: usize) {
        if nth.is_multiple_of(WARMED) {
            self.table.warm((nth..keys.len().min(nth + WARMED)).map(|it| keys.get(it)));
        }
    }

    /// Looks a key up, if it has a value.
    #[inline]
    pub fn find(&mut self, key: Key) -> Result<Option<Handle>> {
        let is_stored =
            || !self.is_complete && self.segments.iter().any(|it| it.part_of(key).is_some());
        let handle = match self.table.find(key) {
            Some(handle)
                if self.table.slot(handle).is_whole && !self.table.slot(handle).has_debts =>
            {
                handle
            }
            None if !is_stored() => return Ok(None),
            _ => self.open(key)?,
        };
        Ok(Some(handle).filter(|it| !self.value(*it).is_empty()))
    }

    #[inline]
    pub fn value(&self, handle: Handle) -> &[u8] {
        self.table.slot(handle).value()
    }

    /// The value as a bag. No weight is negative, unless it was added since the key was looked up.
    #[inline]
    pub fn items(&self, handle: Handle) -> Items<'_> {
        Items(self.value(handle))
    }

    /// Replaces the value with these parts, end to end.
    #[inline]
    pub fn put(&mut self, handle: Handle, parts: &[&[u8]]) -> Result<()> {
        let len = parts.iter().map(|it| it.len()).sum();
        if len == 0 {
            self.doubtful.push(handle);
        }
        self.write(handle, |slot| {
            slot.bytes.truncate(slot.key_len as usize);
            if slot.bytes.capacity() > 4 * (slot.bytes.len() + len) {
                slot.bytes.shrink_to(slot.bytes.len() + len);
            }
            slot.bytes.reserve_exact(len);
            parts.iter().for_each(|part| slot.bytes.extend_from_slice(part));
            (slot.saved, slot.is_whole, slot.has_debts) = (0, true, false);
        })
    }

    /// Keeps a key from expiring, as a write would.
    #[inline]
    pub fn touch(&mut self, handle: Handle) -> Result<()> {
        if self.horizon == 0 {
            return Ok(());
        }
        self.write(handle, |slot| slot.saved = 0)
    }

    /// Deletes a key, without reading it.
    pub fn remove(&mut self, key: Key) -> Result<()> {
        let handle = match self.table.find(key) {
            Some(handle) => handle,
            None if self.is_complete => return Ok(()),
            None => {
                self.replaced += BLOCK_BYTES;
                self.table.insert(key, 0, false)
            }
        };
        self.put(handle, &[])
    }

    /// Adds to a key's bag, without reading it.
    #[inline]
    pub fn add(&mut self, key: Key, item: &[u8], weight: i64) -> Result<()> {
        let handle = self.make_room(key, bag::size_of(item, weight));
        self.push(handle, item, weight)
    }

    /// The same for each of some rows. Each bag grows at most once.
    pub fn add_all(
        &mut self,
        rows: &Distinct,
        items: &ByteRows,
        weight: impl Fn(usize) -> i64,
    ) -> Result<()> {
        let each = || rows.numbers.iter().zip(items.iter()).enumerate();
        let mut sizes = vec![0; rows.keys.len()];
        each()
            .for_each(|(row, (key, item))| sizes[*key as usize] += bag::size_of(item, weight(row)));
        let room = |(nth, size)| {
            self.warm(&rows.keys, nth);
            self.make_room(rows.keys.get(nth), size)
        };
        let handles: Vec<_> = sizes.into_iter().enumerate().map(room).collect();
        each()
            .try_for_each(|(row, (key, item))| self.push(handles[*key as usize], item, weight(row)))
    }

    #[inline]
    fn make_room(&mut self, key: Key, size: usize) -> Handle {
        let Some(handle) = self.table.find(key) else {
            return self.table.insert(key, size, self.is_complete);
        };
        self.table.change(handle, |slot| {
            // A bag that nobody reads is cancelled out whenever it would have to grow.
            if slot.has_debts && slot.bytes.len() + size > slot.bytes.capacity() {
                cancel(slot);
                slot.bytes.reserve_exact(slot.bytes.len() / 2);
            }
            // Memory that is never used still has to be cleared, which costs more than copying.
            if slot.bytes.len() + size > slot.bytes.capacity() {
                slot.bytes.reserve_exact(size.max(slot.bytes.len() / 4));
            }
        });
        handle
    }

    #[inline]
    fn push(&mut self, handle: Handle, item: &[u8], weight: i64) -> Result<()> {
        if weight < 0 {
            // It and the item that it takes back.
            self.replaced += 2 * bag::size_of(item, weight);
            self.doubtful.push(handle);
        }
        self.write(handle, |slot| {
            bag::push(&mut slot.bytes, item, weight);
            slot.has_debts |= weight < 0;
        })
    }

    #[inline]
    fn write(&mut self, handle: Handle, write: impl FnOnce(&mut Slot)) -> Result<()> {
        let len = self.table.change(handle, |slot| {
            let (len, saved) = (slot.bytes.len(), slot.saved);
            write(slot);
            self.grown += slot.bytes.len() as isize - len as isize;
            if slot.saved < saved {
                self.replaced += slot.key_len as usize + saved as usize;
            }
            slot.time = self.now;
            if !std::mem::replace(&mut slot.is_dirty, true) {
                self.dirty.push(handle);
            }
            slot.bytes.len()
        });
        if len > MAX_VALUE_BYTES {
            return Err(Error::failed(format!("one key holds more than 1 GiB of {}", self.name))
                .with_help("spread its rows over more keys, or select fewer columns"));
        }
        Ok(())
    }

    /// Puts what the segments have before what the slot has.
    fn load(&mut self, handle: Handle, key: Key) -> Result<()> {
        let (mut pieces, mut time, mut is_bag) = (Vec::new(), None, false);
        for segment in self.segments.iter().rev() {
            let Some(record) = segment.find(key, &mut self.block)? else { continue };
            time.get_or_insert(record.time);
            pieces.push(record.value.to_vec());
            if record.is_whole {
                break;
            }
            is_bag = true;
        }
        self.block.shrink_to(64 << 10);
        self.waste += pieces.len().saturating_sub(1) * BLOCK_BYTES;
        let has_expired = time.is_some_and(|it| it < self.horizon);
        self.table.change(handle, |slot| {
            let added = slot.bytes.split_off(slot.key_len as usize);
            pieces.retain(|_| !has_expired);
            slot.bytes.reserve_exact(pieces.iter().map(Vec::len).sum::<usize>() + added.len());
            pieces.iter().rev().for_each(|piece| slot.bytes.extend_from_slice(piece));
            slot.saved = slot.value().len() as u32;
            slot.bytes.extend_from_slice(&added);
            (slot.is_whole, slot.is_stored) = (true, time.is_some());
            slot.time = slot.time.max(time.unwrap_or_default());
            if is_bag || slot.has_debts {
                cancel(slot);
            }
        });
        Ok(())
    }

    /// Lets go of keys that have nothing. Handles are no good after this.
    pub fn tidy(&mut self) {
        for handle in self.doubtful.drain(..) {
            let slot = self.table.slot(handle);
            // A small bag has often lost all it had. A large one waits until it is read or must grow.
            if slot.has_debts && slot.bytes.len() < 1024 {
                self.table.change(handle, cancel);
            }
            let slot = self.table.slot(handle);
            let must_tell = slot.is_dirty && slot.is_stored && slot.is_whole;
            if slot.is_used && slot.value().is_empty() && !must_tell {
                self.table.remove(handle);
            }
        }
        if self.dirty.len() > 2 * self.table.len() + 1024 {
            self.dirty.sort_unstable();
            self.dirty.dedup();
            self.dirty.retain(|it| self.table.slot(*it).is_dirty);
        }
    }
}

fn cancel(slot: &mut Slot) {
    if bag::cancel(&mut slot.bytes, slot.key_len as usize, slot.is_whole) {
        slot.saved = 0;
    }
    slot.has_debts &= !slot.is_whole;
}
