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
use std::sync::Arc;
use std::thread::JoinHandle;

use freshet_core::{Error, Result};
use iceberg::spec::NestedFieldRef;

use super::run::Run;
use crate::fingerprint::Fingerprint;
use crate::sorted::{ENTRY_BYTES, Entry, entry, number_of, print_of};

/// Past this many, runs are merged in the background.
const FEW_RUNS: usize = 12;
/// Past this many, a search waits for that.
const MAX_SEARCHED_RUNS: usize = 24;
/// Past this many, a scan does.
const MAX_RUNS: usize = 64;

const MERGED_AT_ONCE: usize = 8;

#[derive(Default)]
pub(super) struct Index {
    pub memory: usize,
    /// The columns that it is of.
    key: Vec<NestedFieldRef>,
    /// The location and the number of rows of each file, by the number of its first row.
    files: BTreeMap<i64, (String, i64)>,
    locations: HashSet<String>,
    next_row: i64,
    recent: Vec<Entry>,
    /// How many of those are sorted.
    sorted: usize,
    /// Oldest first.
    runs: Vec<Arc<Run>>,
    merging: Option<JoinHandle<Result<Run>>>,
    /// The first row that is in no run.
    recent_start: i64,
}

impl Index {
    pub fn new(memory: usize) -> Self {
        Self { memory, ..Self::default() }
    }

    /// Forgets everything, if it was of other columns.
    pub fn use_key(&mut self, key: Vec<NestedFieldRef>) {
        let kinds = |it: &[NestedFieldRef]| {
            Vec::from_iter(it.iter().map(|it| (it.id, it.field_type.clone())))
        };
        if kinds(&self.key) != kinds(&key) {
            *self = Self { key, ..Self::new(self.memory) };
        }
    }

    pub fn bytes_in_memory(&self) -> usize {
        self.recent.capacity() * ENTRY_BYTES
    }

    /// Moves all its entries to disk.
    pub fn shrink(&mut self) -> Result<()> {
        if !self.recent.is_empty() {
            self.spill()?;
        }
        self.recent = Vec::new();
        Ok(())
    }

    pub fn has(&self, location: &str) -> bool {
        self.locations.contains(location)
    }

    /// Forgets the other files.
    pub fn retain(&mut self, exists: impl Fn(&str) -> bool) {
        self.files.retain(|_, (location, _)| exists(location));
        self.locations.retain(|location| exists(location));
        let runs = std::mem::take(&mut self.runs);
        self.runs = runs.into_iter().filter(|run| self.known(run.rows.clone()) > 0).collect();
        if self.known(self.recent_start..self.next_row) < self.recent.len() / 2 {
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
        mut take: impl FnMut(Fingerprint, &str, i64) -> Result<bool>,
    ) -> Result<()> {
        self.sort();
        self.merge_down_to(MAX_SEARCHED_RUNS)?;
        // Gives whether the key may have more entries after these, and needs them.
        let mut search = |entries: &[Entry], (print, count): &mut (Fingerprint, u64)| {
            for entry in &entries[entries.partition_point(|it| print_of(it) < *print)..] {
                if *count == 0 || print_of(entry) != *print {
                    return Ok(false);
                }
                if let Some((location, position)) = locate(&self.files, entry) {
                    *count -= u64::from(take(*print, location, position)?);
                }
            }
            Ok::<_, Error>(*count > 0)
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

    /// Those of `rows` that are in files that still exist, from the last to the first.
    fn spans(&self, rows: Range<i64>) -> impl Iterator<Item = Range<i64>> {
        let spans = self.files.range(..rows.end).rev().map(|(first, it)| *first..first + it.1);
        let spans = spans.take_while(move |span| span.end > rows.start);
        spans.map(move |span| span.start.max(rows.start)..span.end.min(rows.end))
    }

    fn known(&self, rows: Range<i64>) -> usize {
        self.spans(rows).map(|span| (span.end - span.start) as usize).sum()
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
        self.runs.push(Arc::new(run));
        self.recent.clear();
        (self.sorted, self.recent_start) = (0, self.next_row);
        self.merge_down_to(MAX_RUNS)
    }

    fn new_run(&self, rows: Range<i64>, entries: usize) -> Run {
        Run::new(rows, entries, self.memory / 3 / MAX_SEARCHED_RUNS)
    }

    /// Keeps a merge going while there are more than a few runs, and waits while past `limit`.
    fn merge_down_to(&mut self, limit: usize) -> Result<()> {
        loop {
            let must_wait = self.runs.len() > limit;
            if let Some(merging) = self.merging.take_if(|it| must_wait || it.is_finished()) {
                let new = merging.join().map_err(|_| Error::internal("a merge has panicked"))??;
                self.runs.retain(|run| !new.rows.contains(&run.rows.start));
                let place = self.runs.partition_point(|run| run.rows.start < new.rows.start);
                self.runs.insert(place, Arc::new(new));
            }
            if self.merging.is_none() && self.runs.len() > FEW_RUNS {
                self.merging = Some(self.begin_merge()?);
            }
            if self.runs.len() <= limit {
                return Ok(());
            }
        }
    }

    /// Of the neighbours that have the least in them.
    fn begin_merge(&self) -> Result<JoinHandle<Result<Run>>> {
        let rows = |runs: &[Arc<Run>]| runs[0].rows.start..runs[runs.len() - 1].rows.end;
        let old = self.runs.windows(MERGED_AT_ONCE).min_by_key(|runs| self.known(rows(runs)));
        let old = old.unwrap_or(&self.runs).to_vec();
        let new = self.new_run(rows(&old), self.known(rows(&old)));
        let mut spans: Vec<_> = self.spans(rows(&old)).collect();
        spans.reverse();
        let thread = std::thread::Builder::new().name("lake-index".into());
        Ok(thread.spawn(move || new.merge(&old, &spans))?)
    }
}

fn locate<'a>(files: &'a BTreeMap<i64, (String, i64)>, entry: &Entry) -> Option<(&'a str, i64)> {
    let row = number_of(entry);
    let (first, (location, rows)) = files.range(..=row).next_back()?;
    (row - first < *rows).then_some((location, row - first))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn print(key: i64) -> Fingerprint {
        xxhash_rust::xxh3::xxh3_128(&key.to_le_bytes())
    }

    fn find(index: &mut Index, key: i64, count: u64) -> Vec<(i64, i64)> {
        let mut found = Vec::new();
        let take = |_, file: &str, row| {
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
            assert!(index.runs.len() <= MAX_RUNS && index.recent.len() <= 230);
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
