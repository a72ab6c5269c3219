//! What a folder and a bucket have in common. A *key* is a file's path from the connection's root.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use freshet_core::source::Partition;
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_formats::Format;
use xxhash_rust::xxh3::xxh3_64;

use crate::selection::Selection;

pub trait Storage: Send + Sync {
    /// What a table's `path` means here.
    fn select(&self, path: &str) -> Result<Selection>;

    /// Tells `visitor` of each selected file, in any order, and says whether the base exists.
    fn scan(&self, selection: &Selection, visitor: &mut dyn Visitor) -> Result<bool>;

    /// How long to rest after a scan, so that scanning for ever costs next to nothing.
    fn rest_after(&self, took: Duration, files: usize) -> Duration;

    /// Some of the names in a folder, to suggest one of them. Empty if it can't be listed.
    fn names_in(&self, folder: &str) -> Vec<String>;

    fn has(&self, key: &str) -> Result<bool>;

    /// Lists the top, to see that it can.
    fn test(&self) -> Result<String>;

    /// Doesn't wait, and so can't fail. The format says which end will be read first.
    fn open(&self, file: &Partition, format: Format) -> Arc<dyn Content>;

    fn read_ahead(&self) -> usize;

    /// Itself, if the operating system can tell of its changes.
    fn as_local(&self) -> Option<&crate::local::Local>;
}

/// The most names that [`Storage::names_in`] gives.
pub const MAX_NAMES: usize = 1000;

pub trait Visitor {
    fn file(&mut self, file: Partition) -> Result<()>;

    /// Called for each local folder before it is listed, and for each link to a file elsewhere.
    fn entering(&mut self, _place: &Path, _identity: u64) {}
}

impl<F: FnMut(Partition) -> Result<()>> Visitor for F {
    fn file(&mut self, file: Partition) -> Result<()> {
        self(file)
    }
}

/// One open file. Its errors don't name it.
pub trait Content: Send + Sync {
    /// The file as it is now.
    fn facts(&self) -> Result<Facts>;

    /// Reads at least a byte into a buffer that isn't empty, unless the file ends at `offset`.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<usize>;

    fn ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        ranges.iter().map(|range| self.range(range.clone())).collect()
    }

    fn range(&self, range: Range<u64>) -> Result<Bytes> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let mut filled = 0;
        while filled < bytes.len() {
            match self.read_at(range.start + filled as u64, &mut bytes[filled..])? {
                0 => return Err(truncated()),
                count => filled += count,
            }
        }
        Ok(bytes.into())
    }

    /// Whether a call has failed because what was listed is no longer there.
    fn is_gone(&self) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Facts {
    pub size: u64,
    pub modified: Micros,
    pub version: Version,
    /// Stays the same while a file grows, and differs once another file has taken its name.
    pub identity: u64,
}

/// A digest of [`Partition::version`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version(pub u64);

impl Version {
    pub fn of(version: &str) -> Self {
        Self(xxh3_64(version.as_bytes()))
    }
}

pub fn vanished() -> Error {
    Error::data("the file disappeared after it was listed")
}

pub fn truncated() -> Error {
    altered("the file was truncated or replaced by a shorter one after it was read from")
}

pub fn replaced() -> Error {
    altered("the file was replaced or edited after it was read from")
}

pub fn altered(how: &str) -> Error {
    Error::data(how).with_help(
        "restore the file and give new data a new name, or start over with `freshet run --reset`",
    )
}
