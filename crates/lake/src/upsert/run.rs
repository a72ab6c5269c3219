//! A part of the index that is on disk: fingerprints in order, each with the number of its row.

use std::ops::Range;
use std::sync::Arc;

use freshet_core::Result;

use crate::fingerprint::Fingerprint;
use crate::scratch::Scratch;
use crate::sorted::{self, ENTRY_BYTES, Entry, Merge, number_of, print_of};

const MIN_BLOCK_ENTRIES: usize = 64;
const WRITTEN_AT_ONCE: usize = 16 << 10;

pub(super) struct Run {
    pub rows: Range<i64>,
    file: Scratch,
    block_entries: usize,
    /// The upper half of each block's first fingerprint.
    fences: Vec<u64>,
}

impl Run {
    /// Its blocks are of such a size that the fences of so many `entries` fit in `memory`.
    pub fn new(rows: Range<i64>, entries: usize, memory: usize) -> Self {
        let max_fences = (memory / size_of::<u64>()).max(1);
        let block_entries = entries.div_ceil(max_fences).max(MIN_BLOCK_ENTRIES);
        let fences = Vec::with_capacity(entries.div_ceil(block_entries));
        Self { rows, block_entries, file: Scratch::default(), fences }
    }

    pub fn extend(&mut self, entries: &[Entry]) -> Result<()> {
        let before = self.file.append(entries.as_flattened())?.start as usize / ENTRY_BYTES;
        let firsts = entries.iter().skip(before.next_multiple_of(self.block_entries) - before);
        self.fences.extend(firsts.step_by(self.block_entries).map(|it| fence(print_of(it))));
        Ok(())
    }

    /// Fills this run with the entries of others whose rows are in one of the sorted `spans`.
    pub fn merge(mut self, others: &[Arc<Self>], spans: &[Range<i64>]) -> Result<Self> {
        let others = others.iter().map(|run| (&run.file, 0..run.file.len()));
        let mut merge = Merge::new(others.collect(), WRITTEN_AT_ONCE * ENTRY_BYTES)?;
        let mut entries = Vec::with_capacity(WRITTEN_AT_ONCE);
        while let Some(entry) = merge.current() {
            let row = number_of(&entry);
            let span = spans.get(spans.partition_point(|span| span.end <= row));
            if span.is_some_and(|span| span.start <= row) {
                entries.push(entry);
            }
            if entries.len() == WRITTEN_AT_ONCE {
                self.extend(&entries)?;
                entries.clear();
            }
            merge.advance()?;
        }
        self.extend(&entries)?;
        Ok(self)
    }

    /// The blocks from the first that may hold `print`.
    pub fn blocks_from(&self, print: Fingerprint) -> Range<usize> {
        self.fences.partition_point(|it| *it < fence(print)).saturating_sub(1)..self.fences.len()
    }

    pub fn read(&self, block: usize, entries: &mut Vec<Entry>) -> Result<()> {
        let at = |block| self.file.len().min((block * self.block_entries * ENTRY_BYTES) as u64);
        sorted::read(&self.file, at(block)..at(block + 1), entries)
    }
}

fn fence(print: Fingerprint) -> u64 {
    (print >> 64) as u64
}
