//! A keyed state's life outside memory: spilling, saving, restoring, compacting and expiring.

use std::sync::Arc;

use freshet_core::Result;
use freshet_core::time::Micros;

use super::merge::{self, Compaction, DISK_SHARE, PAYBACK};
use super::record::Millis;
use super::segment::{PART_BYTES, Segment, SegmentWriter};
use super::table::{Slot, Table};
use super::{Handle, Key, Keyed, Part};
use crate::{Checkpoints, KeyGroups, Run};

/// With this many segments, writing waits for compaction.
const MAX_SEGMENTS: usize = 80;

/// Storing ahead of a checkpoint writes some keys twice. It is done only while those are so few beside the new.
const GROWTH_PER_REWRITE: usize = 5;
/// A table that is done with is freed on another thread, if it is larger than this.
const FREED_IN_PLACE_BYTES: usize = 8 << 20;

/// Why a segment is written.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    /// Memory is short, or keys have expired. The segment may well be merged away before a checkpoint comes.
    Own,
    Growth,
    Checkpoint,
}

fn millis(time: Micros) -> Millis {
    time.max(0) as Millis / 1000
}

/// Cancels what went, where that doesn't take writing again what is saved.
#[inline]
fn settle(slot: &mut Slot) {
    if slot.has_debts && slot.saved == 0 {
        super::cancel(slot);
    }
}

impl Keyed {
    /// What [`Self::spill`] would free.
    pub fn spillable(&self) -> usize {
        // Writing a segment takes 16 bytes for each dirty key.
        self.table.memory() + 20 * self.dirty.len()
    }

    pub fn memory(&self) -> usize {
        self.spillable() + self.segment_memory
    }

    pub fn bytes_on_disk(&self) -> usize {
        self.segments.iter().map(Segment::bytes).sum()
    }

    /// Moves all keys out of memory.
    pub fn spill(&mut self) -> Result<()> {
        self.flush(Occasion::Own)?;
        (self.table, self.dirty) = (Table::default(), Vec::new());
        self.is_complete = self.segments.is_empty();
        Ok(())
    }

    /// Stores what is new for the next checkpoint, if there is much, and little that will only change again.
    pub fn store_growth(&mut self) -> Result<()> {
        let step = self.sender.as_ref().and_then(|it| it.step(self.segment_bytes));
        match step
            .is_some_and(|it| self.grown >= it.max(GROWTH_PER_REWRITE * self.replaced) as isize)
        {
            true => self.flush(Occasion::Growth),
            false => Ok(()),
        }
    }

    /// All of the state, oldest first, for the checkpoint with this `sequence` to store what none has yet.
    pub fn save(&mut self, sequence: u64) -> Result<Vec<Arc<Part>>> {
        self.flush(Occasion::Checkpoint)?;
        self.sender.iter_mut().for_each(|it| it.hand_over(sequence));
        Ok(self.parts().collect())
    }

    /// The same, of a state that is of no more use. What has changed then needs no local segment: its
    /// parts take their keys along, and are written out only as they are stored.
    pub fn into_parts(mut self, sequence: u64) -> Result<Vec<Arc<Part>>> {
        self.tidy();
        self.drop_stale_segments();
        self.end_compaction()?;
        let (mut parts, mut slots, mut bytes) =
            (Vec::from_iter(self.parts()), Vec::<Slot>::new(), 0);
        let order = self.take_dirty();
        for (nth, &(hash, handle)) in order.iter().enumerate() {
            if nth.is_multiple_of(32) {
                let ahead = order[nth..].iter().take(32).map(|it| self.table.slot(it.1).hash);
                std::hint::black_box(ahead.fold(0, |all, it| all ^ it));
            }
            if bytes >= PART_BYTES && slots.last().is_some_and(|it| it.hash != hash) {
                parts.push(
                    Part::unwritten(std::mem::take(&mut slots), std::mem::take(&mut bytes)).into(),
                );
            }
            let mut slot = self.table.change(handle, std::mem::take);
            settle(&mut slot);
            if let Some(record) = slot.unsaved() {
                bytes += record.size();
                slots.push(slot);
            }
        }
        parts.extend((bytes > 0).then(|| Part::unwritten(slots, bytes).into()));
        self.sender.iter_mut().for_each(|it| it.hand_over(sequence));
        if self.table.memory() > FREED_IN_PLACE_BYTES {
            _ = std::thread::Builder::new().spawn(move || drop(self.table));
        }
        Ok(parts)
    }

    fn parts(&self) -> impl Iterator<Item = Arc<Part>> {
        self.segments.iter().flat_map(|it| it.parts.iter().cloned())
    }

    /// If most of what is stored is stale, and memory has the rest, that is all to be written anew.
    fn drop_stale_segments(&mut self) {
        if self.is_complete
            && self.bytes_on_disk() > 4 * (self.table.heap() + 16 * self.table.len())
        {
            (self.compaction, self.dirty) = (None, self.table.handles().collect());
            self.segments.clear();
            (self.replaced, self.waste) = (0, 0);
            for handle in &self.dirty {
                self.table
                    .change(*handle, |it| (it.is_dirty, it.is_stored, it.saved) = (true, false, 0));
            }
        }
    }

    /// Takes in the `owned` keys of saved runs. They stay on disk until they are asked for.
    pub async fn restore(
        &mut self,
        from: &Checkpoints,
        runs: &[Run],
        owned: &KeyGroups,
    ) -> Result<()> {
        let mut writer = SegmentWriter::new(&self.folders, None);
        for run in runs.iter().filter(|it| it.key_groups.overlaps(owned)) {
            let own = Run { key_groups: run.key_groups.within(owned), ..run.clone() };
            let segment = from.read_with(run, |bytes| writer.copy(bytes, own)).await?;
            match self.segments.last_mut() {
                Some(last) if last.precedes(&segment) => last.parts.extend(segment.parts),
                _ if segment.parts.is_empty() => {}
                _ => self.segments.push(segment),
            }
        }
        self.is_complete = self.segments.is_empty();
        // For all that is known.
        self.waste = self.bytes_on_disk();
        // Else runs that each take a single checkpoint would never merge their segments.
        self.compact()
    }

    /// Visits every key that was restored, with its value.
    pub fn scan_restored(&self, mut visit: impl FnMut(Key, &[u8]) -> Result<()>) -> Result<()> {
        merge::visit(&self.segments, Some(0), |hash, it| {
            visit(Key { hash, bytes: it.key }, it.value)
        })
    }

    /// Sets the time that writes bear. With a `ttl`, a key that hasn't been written for that long
    /// goes, at the latest after a quarter as long again.
    pub fn set_time(&mut self, now: Micros, ttl: Option<Micros>) -> Result<()> {
        self.now = millis(now);
        let Some(ttl) = ttl.map(millis) else { return Ok(()) };
        let horizon = self.now.saturating_sub(ttl);
        if horizon <= self.horizon + ttl / 4 {
            return Ok(());
        }
        self.horizon = horizon;
        let expired = self.table.handles().filter(|it| self.table.slot(*it).time < horizon);
        for handle in expired.collect::<Vec<_>>() {
            self.put(handle, &[])?;
        }
        self.flush(Occasion::Own)
    }

    /// The keys that have changed, in a segment's order. It must be tidy.
    fn take_dirty(&mut self) -> Vec<(u64, Handle)> {
        let table = &self.table;
        let dirty = self.dirty.drain(..).filter(|it| table.slot(*it).is_dirty);
        let mut order: Vec<_> = dirty.map(|it| (table.slot(it).hash, it)).collect();
        order.sort_unstable_by(|a, b| {
            a.0.cmp(&b.0).then_with(|| table.slot(a.1).key().cmp(table.slot(b.1).key()))
        });
        order.dedup();
        order
    }

    /// Writes what has changed as a new segment.
    fn flush(&mut self, occasion: Occasion) -> Result<()> {
        self.tidy();
        if occasion == Occasion::Checkpoint {
            self.drop_stale_segments();
        }
        (self.waste, self.replaced, self.grown) = (self.waste + self.replaced, 0, 0);
        let (order, table) = (self.take_dirty(), &mut self.table);
        let mut sender = self.sender.as_mut().filter(|_| occasion != Occasion::Own);
        // A state can't go on growing faster than its disk, but a checkpoint is a burst.
        sender.iter_mut().for_each(|it| it.is_patient = occasion == Occasion::Growth);
        let mut writer = SegmentWriter::new(&self.folders, sender);
        for chunk in order.chunks(32) {
            Slot::warm(chunk.iter().map(|it| table.slot(it.1)));
            for &(hash, handle) in chunk {
                let is_spent = table.change(handle, |slot| {
                    settle(slot);
                    slot.unsaved().map_or(Ok(()), |record| writer.push(hash, &record))?;
                    slot.saved = slot.value().len() as u32;
                    (slot.is_dirty, slot.is_stored) = (false, true);
                    Ok::<_, freshet_core::Error>(!slot.is_whole || slot.value().is_empty())
                })?;
                if is_spent {
                    table.remove(handle);
                }
            }
        }
        self.segments.extend(Some(writer.finish()?).filter(|it| !it.parts.is_empty()));
        self.compact()
    }

    /// Takes the result of a compaction that has ended, or that can't be done without any longer.
    fn end_compaction(&mut self) -> Result<()> {
        let must_wait = self.segments.len() >= MAX_SEGMENTS;
        if let Some(compaction) = self.compaction.take_if(|it| it.is_done() || must_wait) {
            let inputs = compaction.inputs.clone();
            match compaction.wait()? {
                Some(merged) => {
                    self.segments.splice(inputs, Some(merged).filter(|it| !it.parts.is_empty()));
                }
                None => {
                    let folder = self.folders.spill.display();
                    tracing::warn!(
                        "{} can't be compacted: too little is free on the disk of {folder}",
                        self.name
                    );
                    self.is_cramped = true;
                }
            }
        }
        Ok(())
    }

    /// Starts the next compaction, if the last has ended. Nothing may be dirty, or a key that is in
    /// use could seem to have expired.
    fn compact(&mut self) -> Result<()> {
        // Once in each TTL all is compacted, so that keys which expired on disk free their space.
        let wants_all = self.horizon > self.compacted + self.now.saturating_sub(self.horizon);
        self.end_compaction()?;
        let sizes: Vec<_> = self.segments.iter().map(Segment::bytes).collect();
        let room =
            if self.is_cramped { self.folders.free_bytes() / DISK_SHARE } else { usize::MAX };
        let first = match wants_all && !sizes.is_empty() {
            true => Some(0),
            false => merge::worth_merging(&sizes, self.waste, room),
        };
        if let Some(first) = first.filter(|_| self.compaction.is_none()) {
            self.compaction =
                Some(Compaction::start(&self.segments, first, self.horizon, self.folders.clone())?);
            self.waste = self.waste.saturating_sub(sizes[first..].iter().sum::<usize>() / PAYBACK);
            if first == 0 {
                self.compacted = self.horizon;
            }
        }
        self.segment_bytes = sizes.iter().sum();
        self.segment_memory = self.segments.iter().map(Segment::memory).sum();
        Ok(())
    }
}
