//! Parquet files, which can't be read until they are whole, and may not change after that.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use freshet_core::source::Appetite;
use freshet_core::{Error, Result};
use freshet_formats::Ranges;
use freshet_formats::parquet::ParquetReader;

use super::{Cursor, OpenFile, Step, other_format};
use crate::position::{Bookmark, Mark, Reach};
use crate::storage::{Content, Facts, replaced, truncated};

const BLOCK_ROWS: usize = 8192;
const PEEK_ROWS: usize = 256;
const MAGIC: &[u8] = b"PAR1";

/// A file that must stay as it was on opening.
pub struct Pinned(pub Arc<dyn Content>, pub Facts);

impl Ranges for Pinned {
    fn len(&self) -> u64 {
        self.1.size
    }

    fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let Self(content, then) = self;
        if ranges.iter().any(|range| range.start > range.end || range.end > then.size) {
            return Err(Error::data("the Parquet footer points outside the file"));
        }
        let bytes = content.ranges(ranges)?;
        let now = content.facts()?;
        if (now.size, now.modified) != (then.size, then.modified) {
            // Another attempt compares the footer with the saved position, and so can tell.
            return Err(Error::unavailable("the file changed while it was being read"));
        }
        Ok(bytes)
    }
}

/// Whether the writer has got as far as the file's last bytes.
pub fn is_whole(content: &dyn Content, size: u64) -> Result<bool> {
    let magic = MAGIC.len() as u64;
    Ok(size > 2 * magic && content.range(size - magic..size)? == MAGIC)
}

enum ParquetCursor {
    Rows(Box<ParquetReader>),
    Empty,
    BeingWritten,
}

pub(super) fn open(file: &OpenFile, from: Option<Bookmark>) -> Result<Box<dyn Cursor>> {
    let OpenFile { table, decoding, key, content, facts, .. } = file;
    let (expected, from_row) = match from.map(|it| it.mark) {
        None | Some(Mark::Parquet { size: 0, .. }) => (None, 0),
        Some(Mark::Parquet { size, .. }) if facts.size < size => return Err(truncated()),
        Some(Mark::Parquet { size, .. }) if facts.size > size => return Err(replaced()),
        Some(Mark::Parquet { fingerprint, rows, .. }) => (Some(fingerprint), rows),
        Some(Mark::Text { .. }) => return Err(other_format()),
    };
    if facts.size == 0 {
        return Ok(Box::new(ParquetCursor::Empty));
    }
    if table.follow && expected.is_none() && !is_whole(&**content, facts.size)? {
        file.wait_for_more(Error::data("the file doesn't end in a Parquet footer"))?;
        return Ok(Box::new(ParquetCursor::BeingWritten));
    }
    let pinned = Arc::new(Pinned(content.clone(), *facts));
    let (columns, wanted) = (table.columns.stored.clone(), &decoding.columns.stored);
    let reader = ParquetReader::open(key.clone(), pinned, columns, wanted, from_row)?;
    if expected.is_some_and(|it| it != reader.fingerprint()) {
        return Err(replaced());
    }
    Ok(Box::new(ParquetCursor::Rows(Box::new(reader))))
}

impl Cursor for ParquetCursor {
    fn step(&mut self, file: &OpenFile) -> Result<Option<Step>> {
        let (chunk, fingerprint, rows, all_rows) = match self {
            Self::BeingWritten => return Ok(None),
            Self::Empty => (None, 0, 0, 0),
            Self::Rows(reader) => {
                let chunk = reader.next(if file.appetite == Appetite::Peek {
                    PEEK_ROWS
                } else {
                    BLOCK_ROWS
                })?;
                (chunk, reader.fingerprint(), reader.position(), reader.rows())
            }
        };
        let Facts { size, version, .. } = file.facts;
        let is_last = chunk.is_none() || rows >= all_rows;
        let reach = if is_last { Reach::Finished } else { Reach::Partway };
        let records = chunk.map(|chunk| {
            Box::new(move || chunk.decode().map(|(decoded, places)| (decoded, Some(places)))) as _
        });
        Ok(Some(Step {
            records,
            end: Bookmark { version, reach, mark: Mark::Parquet { size, fingerprint, rows } },
            bytes_done: (size as f64 * rows as f64 / all_rows.max(1) as f64) as u64,
            is_last,
        }))
    }
}
