//! Remembers where the keys of the data files that were scanned are.
//!
//! It is only a cache of immutable files, and knows nothing of snapshots or deleted rows. So a
//! restart, a merge of ours, another engine's compaction and a rollback are all the same case: some
//! files are gone, and some have yet to be scanned.
//!
//! Rows are numbered in the order in which they were scanned. The newest entries are in memory, and
//! the others in sorted runs on disk, where a key costs one small read in each.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use freshet_core::Result;

use crate::fingerprint::Fingerprint;
use crate::scratch::Scratch;
use crate::sorted::{self, ENTRY_BYTES, Entry, Merge, entry, number_of, print_of};

/// Runs are merged past this many before a search, and past four times as many while scanning.
const MAX_RUNS: usize = 16;
const MERGED_AT_ONCE: usize = 8;

const MIN_BLOCK_ENTRIES: usize = 64;

#[derive(Default)]
pub(super) struct Index {
    pub memory: usize,
    /// The location and the number of rows of each file, by the number of its first row.
    files: BTreeMap<i64, (String, i64)>,
    locations: HashSet<String>,
    next_row: i64,
    recent: Vec<Entry>,
    /// How many of those are sorted.
    sorted: usize,
    /// Oldest first.
    runs: Vec<Run>,
    /// The first row that is in no run.
    recent_start: i64,
}

impl Index {
    pub fn new(memory: usize) -> Self {
        Self { memory, ..Self::default() }
    }

    pub fn has(&self, location: &str) -> bool {
        self.locations.contains(location)
    }

    /// Forgets the other files.
    pub fn retain(&mut self, exists: impl Fn(&str) -> bool) {
        self.files.retain(|_, (location, _)| exists(location));
        self.locations.retain(|location| exists(location));
        let runs = std::mem::take(&mut self.runs);
        self.runs = runs.into_iter().filter(|run| self.known(&run.rows) > 0).collect();
        if self.known(&(self.recent_start..self.next_row)) < self.recent.len() / 2 {
            self.sort();
            self.recent.retain(|it| locate(&self.files, it).is_some());
            self.sorted = self.recent.len();
        }
    }

    /// Adds a file, given the fingerprints of all its rows, in order.
    pub fn add(
        &mut self,
        location: &str,
        mut batches: impl Iterator<Item = Result<Vec<Fingerprint>>>,
    ) -> Result<()> {
        let first = self.next_row;
        let added = batches.try_for_each(|prints| {
            let prints = prints?;
            // Sorting takes as much memory again, and the runs' fences get the rest.
            if self.recent.len() + prints.len() > self.memory / 3 / ENTRY_BYTES {
                self.spill()?;
            }
            let rows = self.next_row..self.next_row + prints.len() as i64;
            self.next_row = rows.end;
            self.recent.extend(prints.into_iter().zip(rows).map(|(print, row)| entry(print, row)));
            self.files.insert(first, (location.into(), self.next_row - first));
            Ok(())
        });
        match added {
            Ok(()) => _ = self.locations.insert(location.into()),
            Err(_) => _ = self.files.remove(&first),
        }
        added
    }

    /// Offers the file and position of each row that has one of the sorted `keys`, for as long as
    /// the key's count is above 0. The count goes down when `take` says true.
    pub fn find(
        &mut self,
        keys: &mut [(Fingerprint, u64)],
        mut take: impl FnMut(&str, i64) -> Result<bool>,
    ) -> Result<()> {
        self.sort();
        self.merge_down_to(MAX_RUNS)?;
        // Gives whether the key may have more entries after these, and needs them.
        let mut search = |entries: &[Entry], (print, count): &mut (Fingerprint, u64)| {
            for entry in &entries[entries.partition_point(|it| print_of(it) < *print)..] {
                if *count == 0 || print_of(entry) != *print {
                    return Ok(false);
                }
                if let Some((location, position)) = locate(&self.files, entry) {
                    *count -= u64::from(take(location, position)?);
                }
            }
            Ok::<_, freshet_core::Error>(*count > 0)
        };
        keys.iter_mut().try_for_each(|key| search(&self.recent, key).map(drop))?;
        let mut entries = Vec::new();
        for run in self.runs.iter().rev() {
            let mut loaded = None;
            for key in keys.iter_mut().filter(|(_, count)| *count > 0) {
                for block in run.blocks_from(key.0) {
                    if loaded.replace(block) != Some(block) {
                        run.read(block, &mut entries)?;
                    }
                    if !search(&entries, key)? {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    /// How many of these rows are in files that still exist.
    fn known(&self, rows: &Range<i64>) -> usize {
        let spans = self.files.range(..rows.end).rev().map(|(first, it)| *first..first + it.1);
        let spans = spans.take_while(|span| span.end > rows.start);
        spans.map(|span| (span.end.min(rows.end) - span.start.max(rows.start)) as usize).sum()
    }

    fn sort(&mut self) {
        if self.sorted < self.recent.len() {
            self.recent[self.sorted..].sort_unstable_by_key(print_of);
            // The stable sort sees the two sorted parts, and merges them.
            self.recent.sort_by_key(print_of);
            self.sorted = self.recent.len();
        }
    }

    fn spill(&mut self) -> Result<()> {
        self.sort();
        let mut run = self.new_run(self.recent_start..self.next_row, self.recent.len());
        run.extend(&self.recent)?;
        self.runs.push(run);
        self.recent.clear();
        (self.sorted, self.recent_start) = (0, self.next_row);
        self.merge_down_to(4 * MAX_RUNS)
    }

    fn new_run(&self, rows: Range<i64>, entries: usize) -> Run {
        let max_fences = (self.memory / 3 / MAX_RUNS / size_of::<u64>()).max(1);
        let block_entries = entries.div_ceil(max_fences).max(MIN_BLOCK_ENTRIES);
        Run { rows, block_entries, file: Scratch::default(), fences: Vec::new() }
    }

    /// Merges the neighbours that have the least in them.
    fn merge_down_to(&mut self, limit: usize) -> Result<()> {
        while self.runs.len() > limit {
            let rows = |runs: &[Run]| runs[0].rows.start..runs[runs.len() - 1].rows.end;
            let sizes = self.runs.windows(MERGED_AT_ONCE).map(|runs| self.known(&rows(runs)));
            let Some((size, first)) = sizes.zip(0..).min() else { break };
            let old = &self.runs[first..first + MERGED_AT_ONCE];
            let mut new = self.new_run(rows(old), size);
            let old = old.iter().map(|run| (&run.file, 0..run.file.len()));
            let (mut merge, mut entries) =
                (Merge::new(old.collect(), self.memory / 3)?, Vec::new());
            while let Some(entry) = merge.current() {
                entries.extend(locate(&self.files, &entry).map(|_| entry));
                if entries.len() == 4096 {
                    new.extend(&entries)?;
                    entries.clear();
                }
                merge.advance()?;
            }
            new.extend(&entries)?;
            self.runs.splice(first..first + MERGED_AT_ONCE, [new]);
        }
        Ok(())
    }
}

fn locate<'a>(files: &'a BTreeMap<i64, (String, i64)>, entry: &Entry) -> Option<(&'a str, i64)> {
    let row = number_of(entry);
    let (first, (location, rows)) = files.range(..=row).next_back()?;
    (row - first < *rows).then_some((location, row - first))
}

struct Run {
    rows: Range<i64>,
    file: Scratch,
    block_entries: usize,
    /// The upper half of each block's first fingerprint.
    fences: Vec<u64>,
}

impl Run {
    fn extend(&mut self, entries: &[Entry]) -> Result<()> {
        let before = self.file.append(entries.as_flattened())?.start as usize / ENTRY_BYTES;
        let firsts = entries.iter().skip(before.next_multiple_of(self.block_entries) - before);
        self.fences
            .extend(firsts.step_by(self.block_entries).map(|it| (print_of(it) >> 64) as u64));
        Ok(())
    }

    /// The blocks from the first that may hold `print`.
    fn blocks_from(&self, print: Fingerprint) -> Range<usize> {
        let after = self.fences.partition_point(|it| *it < (print >> 64) as u64);
        after.saturating_sub(1)..self.fences.len()
    }

    fn read(&self, block: usize, entries: &mut Vec<Entry>) -> Result<()> {
        let at = |block| self.file.len().min((block * self.block_entries * ENTRY_BYTES) as u64);
        sorted::read(&self.file, at(block)..at(block + 1), entries)
    }
}

#[cfg(test)]
mod tests {
    use freshet_core::Error;

    use super::*;

    fn print(key: i64) -> Fingerprint {
        xxhash_rust::xxh3::xxh3_128(&key.to_le_bytes())
    }

    fn find(index: &mut Index, key: i64, count: u64) -> Vec<(i64, i64)> {
        let mut found = Vec::new();
        let take = |file: &str, row| {
            found.push((file.parse().unwrap(), row));
            Ok(true)
        };
        index.find(&mut [(print(key), count)], take).unwrap();
        found.sort_unstable();
        found
    }

    #[test]
    fn rows_are_found_through_spills_and_merges_until_their_file_is_gone() {
        // Every other row has the key -1, whose entries thus span many blocks.
        let key = |file, row| if row % 2 == 0 { file * 1000 + row } else { -1 };
        let mut index = Index::new(16 << 10);
        for file in 0..60 {
            let batch = |start| Ok((start..start + 100).map(|row| print(key(file, row))).collect());
            index.add(&file.to_string(), (0..500).step_by(100).map(batch)).unwrap();
            assert!(index.runs.len() <= 4 * MAX_RUNS && index.recent.len() <= 230);
        }
        index.retain(|file| file.parse::<i64>().unwrap() % 3 > 0);
        for (file, row) in (0..60).flat_map(|file| (0..500).step_by(14).map(move |it| (file, it))) {
            let expected = Vec::from_iter((file % 3 > 0).then_some((file, row)));
            assert_eq!(find(&mut index, key(file, row), 9), expected);
        }
        assert_eq!([700, u64::MAX].map(|it| find(&mut index, -1, it).len()), [700, 40 * 250]);
        index.retain(|_| false);
        assert!(index.runs.is_empty() && index.recent.is_empty());
    }

    #[test]
    fn a_scan_that_fails_leaves_nothing() {
        let mut index = Index::new(1 << 20);
        let broken = [Ok(vec![print(5)]), Err(Error::unavailable("gone"))];
        assert!(index.add("1", broken.into_iter()).is_err() && !index.has("1"));
        index.add("1", [Ok(vec![print(5), print(6)])].into_iter()).unwrap();
        assert_eq!(find(&mut index, 5, 9), [(1, 0)]);
    }
}
