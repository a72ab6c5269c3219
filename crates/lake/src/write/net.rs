//! Adds up the changes between two checkpoints, so that a row that came and went is never written.
//!
//! Changes gather in memory, and cancel there whenever it is full. If that frees too little, they
//! go to a scratch file as a *run*: the rows in the order in which they came, and their weights in
//! the order of their fingerprints. At the end, merging the weights alone cancels between runs. So
//! rows keep their order, and with it the narrow bounds of their files.

use std::ops::Range;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};
use freshet_core::{Error, Result};

use crate::fingerprint::{Fingerprint, fingerprints};
use crate::scratch::Scratch;
use crate::sorted::{self, Entry, Merge, entry, number_of, print_of};

/// A row's entry and weight, in vectors that hold up to twice their length.
const BYTES_PER_ROW: usize = 64;

/// Smaller batches are joined.
const BATCH_BYTES: usize = 256 << 10;

struct Run {
    batches: Vec<Range<u64>>,
    /// Fingerprints, with their weights.
    weights: Range<u64>,
    /// The row of each of those.
    rows: Range<u64>,
}

#[derive(Default)]
pub(super) struct Net {
    memory: usize,
    batches: Vec<RecordBatch>,
    bytes: usize,
    weights: Vec<i64>,
    /// Fingerprints, with their rows.
    entries: Vec<Entry>,
    file: Scratch,
    runs: Vec<Run>,
    /// Until a row goes, nothing can cancel.
    has_removals: bool,
}

impl Net {
    pub fn new(memory: usize) -> Self {
        Self { memory, ..Self::default() }
    }

    pub fn push(&mut self, rows: RecordBatch, weights: &[i64]) -> Result<()> {
        let numbered = fingerprints(&rows)?.into_iter().zip(self.weights.len() as i64..);
        self.entries.extend(numbered.map(|(print, row)| entry(print, row)));
        self.weights.extend(weights);
        self.has_removals |= weights.iter().any(|it| *it < 0);
        self.bytes += size(&rows);
        self.batches.push(rows);
        if self.bytes >= self.memory {
            self.cancel()?;
            if self.bytes >= self.memory / 2 {
                self.spill()?;
            }
        }
        Ok(())
    }

    /// Gives each row whose weights don't add up to 0, and starts anew.
    pub fn drain(
        &mut self,
        mut take: impl FnMut(&RecordBatch, &[i64]) -> Result<()>,
    ) -> Result<()> {
        if self.has_removals || !self.runs.is_empty() {
            self.cancel()?;
        }
        if !self.runs.is_empty() && !self.batches.is_empty() {
            self.spill()?;
        }
        let net = std::mem::replace(self, Self::new(self.memory));
        let mut give = |rows: &RecordBatch, weights: &mut &[i64]| {
            let (these, rest) = weights.split_at(rows.num_rows());
            *weights = rest;
            take(rows, these)
        };
        let mut weights = net.weights.as_slice();
        net.batches.iter().try_for_each(|rows| give(rows, &mut weights))?;
        if net.has_removals {
            net.cancel_between_runs()?;
        }
        for run in &net.runs {
            let weights = net.weights_of(run)?;
            let mut weights = weights.as_slice();
            for place in &run.batches {
                give(&net.file.read_rows(place.clone())?, &mut weights)?;
            }
        }
        Ok(())
    }

    /// Leaves each distinct row in memory once at most, and the entries sorted.
    fn cancel(&mut self) -> Result<()> {
        self.entries.sort_unstable_by_key(print_of);
        for same in self.entries.chunk_by(|a, b| print_of(a) == print_of(b)) {
            let first = number_of(&same[0]) as usize;
            for other in &same[1..] {
                let weight = std::mem::take(&mut self.weights[number_of(other) as usize]);
                self.weights[first] = add(self.weights[first], weight)?;
            }
        }
        self.entries.retain(|it| self.weights[number_of(it) as usize] != 0);
        if self.entries.len() < self.weights.len() {
            let mut kept = 0;
            let renumber = |weight: &i64| {
                kept += u32::from(*weight != 0);
                kept
            };
            let after: Vec<u32> = self.weights.iter().map(renumber).collect();
            for it in &mut self.entries {
                *it = entry(print_of(it), i64::from(after[number_of(it) as usize]) - 1);
            }
        }
        self.drop_cancelled_rows()
    }

    fn drop_cancelled_rows(&mut self) -> Result<()> {
        let (mut start, mut small, mut small_bytes) = (0, Vec::new(), 0);
        let mut batches = std::mem::take(&mut self.batches).into_iter().peekable();
        while let Some(rows) = batches.next() {
            let weights = &self.weights[start..start + rows.num_rows()];
            start += rows.num_rows();
            let stays = BooleanArray::new(weights.iter().map(|it| *it != 0).collect(), None);
            let rows = filter_record_batch(&rows, &stays)?;
            small_bytes += rows.get_array_memory_size();
            small.push(rows);
            if small_bytes >= BATCH_BYTES || batches.peek().is_none() {
                let rows = concat_batches(small[0].schema_ref(), &small)?;
                self.batches.extend((rows.num_rows() > 0).then_some(rows));
                small.clear();
                small_bytes = 0;
            }
        }
        self.weights.retain(|it| *it != 0);
        self.bytes = self.batches.iter().map(size).sum();
        Ok(())
    }

    fn spill(&mut self) -> Result<()> {
        let batches = self.batches.drain(..).map(|rows| self.file.append_rows(&rows));
        let batches = batches.collect::<Result<_>>()?;
        let rows = self.entries.iter().map(|it| (number_of(it) as u32).to_le_bytes());
        let rows = self.file.append(Vec::from_iter(rows).as_flattened())?;
        for it in &mut self.entries {
            *it = entry(print_of(it), self.weights[number_of(it) as usize]);
        }
        let weights = self.file.append(self.entries.as_flattened())?;
        self.runs.push(Run { batches, weights, rows });
        self.entries.clear();
        self.weights.clear();
        self.bytes = 0;
        Ok(())
    }

    /// Moves the weight of each row to the last run that has it.
    fn cancel_between_runs(&self) -> Result<()> {
        let runs = self.runs.iter().map(|run| (&self.file, run.weights.clone()));
        let mut merge = Merge::new(runs.collect(), self.memory / 2)?;
        let mut carried: Option<(Fingerprint, i64)> = None;
        while let Some(next) = merge.current() {
            let (print, mut weight) = (print_of(&next), number_of(&next));
            if let Some((_, earlier)) = carried.filter(|(same, _)| *same == print) {
                weight = add(weight, earlier)?;
                merge.set(weight);
            }
            if merge.is_repeated() {
                merge.set(0);
            }
            carried = Some((print, weight));
            merge.advance()?;
        }
        Ok(())
    }

    /// In the order of the run's rows.
    fn weights_of(&self, run: &Run) -> Result<Vec<i64>> {
        let mut entries = Vec::new();
        sorted::read(&self.file, run.weights.clone(), &mut entries)?;
        let mut rows = vec![[0; 4]; entries.len()];
        self.file.read(run.rows.start, rows.as_flattened_mut())?;
        let mut weights = vec![0; entries.len()];
        for (entry, row) in entries.iter().zip(rows) {
            weights[u32::from_le_bytes(row) as usize] = number_of(entry);
        }
        Ok(weights)
    }
}

fn size(rows: &RecordBatch) -> usize {
    rows.get_array_memory_size() + rows.num_rows() * BYTES_PER_ROW
}

fn add(a: i64, b: i64) -> Result<i64> {
    a.checked_add(b).ok_or_else(|| Error::failed("a row has more copies than can be counted"))
}
