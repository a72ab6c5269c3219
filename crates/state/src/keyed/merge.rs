//! Reads segments as one, and compacts them in the background.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;

use freshet_core::{Error, Result};

use super::record::{Millis, Record};
use super::segment::{Folders, PART_BYTES, Segment, SegmentWriter};
use crate::bag;

const BLOCKS_AT_ONCE: usize = 64;
const FAN_IN: usize = 8;
/// Segments that share few keys gain little by a merge, so they wait until there are this many.
const WIDE_FAN_IN: usize = 40;
/// Merging this much costs too little to be put off.
const CHEAP_BYTES: usize = 64 << 20;
/// A merge may rewrite this many bytes for each that has been wasted.
pub(super) const PAYBACK: usize = 2;
/// A merge takes at most one part in so many of the free disk. A checkpoint will copy it, and others write too.
pub(super) const DISK_SHARE: usize = 3;

/// Where the segments that are worth merging start, given the sizes of all, oldest first. They run
/// to the newest. A byte is rewritten once each time the state grows several times over.
/// They have at most `room` bytes, unless there are too many.
pub(super) fn worth_merging(sizes: &[usize], waste: usize, room: usize) -> Option<usize> {
    let is_worth = |first: &usize| {
        let (oldest, later) = (sizes[*first], sizes[first + 1..].iter().sum());
        let pays = oldest + later <= CHEAP_BYTES + PAYBACK * waste;
        2 * oldest <= later
            && oldest + later <= room
            && (pays || sizes.len() - first >= WIDE_FAN_IN)
    };
    (0..=sizes.len().checked_sub(FAN_IN)?)
        .find(is_worth)
        .or((sizes.len() >= WIDE_FAN_IN + 2 * FAN_IN).then(|| sizes.len() - FAN_IN))
}

struct Cursor<'a> {
    segment: &'a Segment,
    /// The next part and block to read.
    next: (usize, usize),
    bytes: Vec<u8>,
    /// The current record's place in `bytes`, and its hash, unless the segment has ended.
    at: usize,
    hash: Option<u64>,
}

impl Cursor<'_> {
    /// The current record, and where the next one starts.
    #[inline]
    fn record(&self) -> Option<(Record<'_>, usize)> {
        let mut rest = &self.bytes[self.at..];
        Some((Record::take(&mut rest)?, self.bytes.len() - rest.len()))
    }

    fn move_to(&mut self, at: usize) -> Result<()> {
        self.at = at;
        let (part, block) = self.next;
        if let Some(source) = self.segment.parts.get(part).filter(|_| at == self.bytes.len()) {
            let end = source.blocks.len().min(block + BLOCKS_AT_ONCE);
            source.read_blocks(block..end, &mut self.bytes)?;
            self.next = if end == source.blocks.len() { (part + 1, 0) } else { (part, end) };
            self.at = 0;
        }
        self.hash = self.record().map(|(record, _)| record.hash());
        Ok(())
    }
}

/// Visits each key once, in order, with the sum of its records. If nothing is older than these
/// segments, `horizon` is given, and keys that are deleted, or were last written before it, are left
/// out.
pub(super) fn visit(
    segments: &[Segment],
    horizon: Option<Millis>,
    mut visit: impl FnMut(u64, &Record) -> Result<()>,
) -> Result<()> {
    let cursor = |segment| Cursor { segment, next: (0, 0), bytes: vec![], at: 0, hash: None };
    let mut cursors: Vec<_> = segments.iter().map(cursor).collect();
    cursors.iter_mut().try_for_each(|it| it.move_to(0))?;
    let (mut sum, mut passed) = (Vec::new(), Vec::new());
    while let Some(hash) = cursors.iter().filter_map(|it| it.hash).min() {
        let equal = cursors.iter().enumerate().filter(|(_, it)| it.hash == Some(hash));
        let records = equal.filter_map(|(index, it)| Some((index, it.record()?)));
        let mut merged: Option<Record> = None;
        for (index, (record, end)) in records {
            match merged.as_mut().map(|older| (record.key.cmp(older.key), older)) {
                Some((std::cmp::Ordering::Greater, _)) => continue,
                Some((std::cmp::Ordering::Equal, older)) if !record.is_whole => {
                    sum.extend_from_slice(std::mem::take(&mut older.value));
                    sum.extend_from_slice(record.value);
                    older.time = record.time;
                }
                other => {
                    if !matches!(other, Some((std::cmp::Ordering::Equal, _))) {
                        passed.clear();
                    }
                    sum.clear();
                    merged = Some(record);
                }
            }
            passed.push((index, end));
        }
        let mut merged = merged.ok_or_else(|| Error::internal("a hash has no record"))?;
        // Only bags are ever added to.
        if !sum.is_empty() || (!merged.is_whole && horizon.is_some()) {
            sum.extend_from_slice(merged.value);
            merged.is_whole |= horizon.is_some();
            bag::cancel(&mut sum, 0, merged.is_whole);
            merged.value = &sum;
        }
        let is_needed = match horizon {
            Some(horizon) => !merged.value.is_empty() && merged.time >= horizon,
            None => !merged.value.is_empty() || merged.is_whole,
        };
        if is_needed {
            visit(hash, &merged)?;
        }
        passed.drain(..).try_for_each(|(index, end)| cursors[index].move_to(end))?;
    }
    Ok(())
}

/// A merge on a thread of its own. Dropping it stops it.
pub(super) struct Compaction {
    /// The segments that its result replaces.
    pub inputs: std::ops::Range<usize>,
    thread: Option<JoinHandle<Result<Option<Segment>>>>,
    is_unwanted: Arc<AtomicBool>,
}

impl Compaction {
    pub fn start(all: &[Segment], first: usize, horizon: Millis, to: Folders) -> Result<Self> {
        let (segments, is_unwanted) = (all[first..].to_vec(), Arc::new(AtomicBool::new(false)));
        let stop = is_unwanted.clone();
        let merge = move || {
            let mut writer = SegmentWriter::new(&to, None);
            let (mut written, mut measured, mut fits) = (0, 0, true);
            let merged = visit(&segments, (first == 0).then_some(horizon), |hash, record| {
                written += record.size();
                if written > measured + PART_BYTES {
                    (measured, fits) = (written, written * (DISK_SHARE - 1) <= to.free_bytes());
                }
                match fits && !stop.load(Relaxed) {
                    true => writer.push(hash, record),
                    false => Err(Error::internal("a compaction was stopped")),
                }
            });
            fits.then(|| merged.and_then(|()| writer.finish())).transpose()
        };
        let thread = std::thread::Builder::new().name("compaction".into()).spawn(merge)?;
        Ok(Self { inputs: first..all.len(), thread: Some(thread), is_unwanted })
    }

    pub fn is_done(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// `None` if it gave up, so as not to fill the disk.
    pub fn wait(mut self) -> Result<Option<Segment>> {
        let thread = self.thread.take().ok_or_else(|| Error::internal("a compaction is gone"))?;
        thread.join().unwrap_or_else(|panic| Err(Error::panicked(&*panic)))
    }
}

impl Drop for Compaction {
    fn drop(&mut self) {
        self.is_unwanted.store(true, Relaxed);
    }
}
