//! Numbers in the order of their fingerprints, in scratch files, and the merging of such runs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use freshet_core::Result;

use crate::fingerprint::Fingerprint;
use crate::scratch::Scratch;

/// A fingerprint and a number, in the same form in memory and on disk.
pub(crate) type Entry = [u8; ENTRY_BYTES];
pub(crate) const ENTRY_BYTES: usize = 24;

pub(crate) fn entry(print: Fingerprint, number: i64) -> Entry {
    let mut entry = [0; ENTRY_BYTES];
    entry[..16].copy_from_slice(&print.to_le_bytes());
    entry[16..].copy_from_slice(&number.to_le_bytes());
    entry
}

pub(crate) fn print_of(entry: &Entry) -> Fingerprint {
    let [print @ .., _, _, _, _, _, _, _, _] = *entry;
    Fingerprint::from_le_bytes(print)
}

pub(crate) fn number_of(entry: &Entry) -> i64 {
    i64::from_le_bytes(entry.as_chunks().0[2])
}

/// Fills `entries` with those at `place`.
pub(crate) fn read(file: &Scratch, place: Range<u64>, entries: &mut Vec<Entry>) -> Result<()> {
    entries.resize((place.end - place.start) as usize / ENTRY_BYTES, Entry::default());
    file.read(place.start, entries.as_flattened_mut())
}

/// Walks several runs as one. Equal fingerprints come in the order of their runs.
pub(crate) struct Merge<'a> {
    cursors: Vec<Cursor<'a>>,
    /// The least fingerprint that is left, and its run.
    least: Option<Head>,
    others: BinaryHeap<Reverse<Head>>,
}

type Head = (Fingerprint, usize);

impl<'a> Merge<'a> {
    pub fn new(runs: Vec<(&'a Scratch, Range<u64>)>, memory: usize) -> Result<Self> {
        let entries = (memory / ENTRY_BYTES / runs.len().max(1)).clamp(16, 4096);
        let (mut cursors, mut others) = (Vec::new(), BinaryHeap::new());
        for (run, (file, rest)) in runs.into_iter().enumerate() {
            let step = (entries * ENTRY_BYTES) as u64;
            let mut cursor = Cursor { file, rest, step, block: vec![], at: 0, is_changed: false };
            others.extend(cursor.settle()?.map(|print| Reverse((print, run))));
            cursors.push(cursor);
        }
        Ok(Self { cursors, least: others.pop().map(|it| it.0), others })
    }

    pub fn current(&self) -> Option<Entry> {
        let cursor = &self.cursors[self.least?.1];
        Some(cursor.block[cursor.at])
    }

    /// Whether a later run has the current fingerprint too.
    pub fn is_repeated(&self) -> bool {
        self.least.zip(self.others.peek()).is_some_and(|(least, Reverse(next))| least.0 == next.0)
    }

    /// Changes the current entry's number, in its file too.
    pub fn set(&mut self, number: i64) {
        if let Some((print, run)) = self.least {
            let cursor = &mut self.cursors[run];
            cursor.block[cursor.at] = entry(print, number);
            cursor.is_changed = true;
        }
    }

    pub fn advance(&mut self) -> Result<()> {
        let Some((_, run)) = self.least else { return Ok(()) };
        self.cursors[run].at += 1;
        self.least = match self.cursors[run].settle()? {
            None => self.others.pop().map(|it| it.0),
            Some(print) => match self.others.peek_mut() {
                Some(mut other) if other.0 < (print, run) => {
                    Some(std::mem::replace(&mut other.0, (print, run)))
                }
                _ => Some((print, run)),
            },
        };
        Ok(())
    }
}

struct Cursor<'a> {
    file: &'a Scratch,
    /// What follows the block.
    rest: Range<u64>,
    step: u64,
    block: Vec<Entry>,
    at: usize,
    is_changed: bool,
}

impl Cursor<'_> {
    /// Goes on to the next block if this one is done, and gives the current fingerprint.
    fn settle(&mut self) -> Result<Option<Fingerprint>> {
        if self.at == self.block.len() {
            if std::mem::take(&mut self.is_changed) {
                let bytes = self.block.as_flattened();
                self.file.overwrite(self.rest.start - bytes.len() as u64, bytes)?;
            }
            if self.rest.is_empty() {
                return Ok(None);
            }
            let end = self.rest.end.min(self.rest.start + self.step);
            read(self.file, self.rest.start..end, &mut self.block)?;
            (self.rest.start, self.at) = (end, 0);
        }
        Ok(Some(print_of(&self.block[self.at])))
    }
}
