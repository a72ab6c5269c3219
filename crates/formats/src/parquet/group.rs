//! Decodes the rest of one row group, as chunks of equal size that may be asked for in any order.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use bytes::Bytes;
use freshet_core::{Error, Result};
use hashbrown::HashMap;
use parking_lot::Mutex;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::file::reader::{ChunkReader, Length};

use super::footer::{Footer, read_exactly};
use super::{Ranges, damaged, outline};

/// About how large a chunk may be once decoded, going by the footer.
const MAX_CHUNK_BYTES: u64 = 8 << 20;
/// About how much of the file is held at once, over all columns.
const MAX_HELD_BYTES: u64 = 32 << 20;
const MIN_WINDOW: u64 = 64 << 10;
/// A page may be this large whatever the footer says of its column, since some writers get that wrong.
const PLAUSIBLE_PAGE_BYTES: u64 = 32 << 20;
/// A page's header has its sizes within so many bytes.
const CLAIMS_BYTES: u64 = 64;

pub struct Group {
    metadata: ArrowReaderMetadata,
    index: usize,
    /// The row group's own first row, and the rows still to be read; counted within the file.
    first: u64,
    rows: Range<u64>,
    chunk_rows: u64,
    /// The `max_rows` for which the chunks were sized.
    asked_rows: usize,
    roots: Vec<usize>,
    cursors: Vec<Mutex<Cursor>>,
    pages: Pages,
}

#[derive(Default)]
struct Cursor {
    /// Taken while in use, so that it stays away after a failure.
    reader: Option<ParquetRecordBatchReader>,
    decoded: u64,
    /// By their first row, chunks that had to be decoded on the way to a later one.
    waiting: HashMap<u64, ArrayRef>,
    failure: Option<Error>,
}

impl Group {
    /// For the top-level columns at `roots`, from the file's row `start`.
    pub fn new(
        file: Arc<dyn Ranges>,
        footer: &Footer,
        roots: Vec<usize>,
        start: u64,
        max_rows: usize,
    ) -> Result<Self> {
        let index = footer.ends.partition_point(|&end| end <= start);
        let group = footer.metadata.metadata().row_group(index);
        let (end, rows) = (footer.ends[index], group.num_rows() as u64);
        let (mut windows, mut size, mut max_page) = (Vec::new(), 1_u64, PLAUSIBLE_PAGE_BYTES);
        for column in
            roots.iter().flat_map(|&root| footer.leaves(root)).map(|leaf| group.column(leaf))
        {
            let offset = column.dictionary_page_offset().unwrap_or(column.data_page_offset());
            let span = u64::try_from(offset).ok().zip(u64::try_from(column.compressed_size()).ok());
            let span = span
                .map(|(offset, length)| offset..offset + length)
                .filter(|it| it.end <= file.len());
            windows.push((
                span.ok_or_else(|| damaged("a column lies outside the file"))?,
                Mutex::default(),
            ));
            max_page = max_page.max(u64::try_from(column.uncompressed_size()).unwrap_or(0));
            let text = column.unencoded_byte_array_data_bytes().unwrap_or(0);
            let bytes =
                column.uncompressed_size().max(text).max(column.num_values().saturating_mul(8));
            size = size.saturating_add(bytes.unsigned_abs());
        }
        windows.sort_by_key(|(span, _)| span.start);
        let window = (MAX_HELD_BYTES / windows.len().max(1) as u64).max(MIN_WINDOW);
        Ok(Self {
            metadata: footer.metadata.clone(),
            index,
            first: end - rows,
            rows: start..end,
            chunk_rows: (MAX_CHUNK_BYTES / size.div_ceil(rows)).clamp(1, max_rows as u64),
            asked_rows: max_rows,
            cursors: roots.iter().map(|_| Mutex::default()).collect(),
            roots,
            pages: Pages(Arc::new(Windows {
                file,
                window,
                windows,
                max_page,
                primed: OnceLock::new(),
                failure: Mutex::default(),
            })),
        })
    }

    /// Whether the chunk at `start` is ours, and of a size that suits `max_rows`.
    pub fn can_give(&self, start: u64, max_rows: usize) -> bool {
        start < self.rows.end
            && self.chunk_rows <= max_rows as u64
            && max_rows / 2 <= self.asked_rows
    }

    pub fn chunk_at(&self, start: u64) -> Range<u64> {
        start..self.rows.end.min(start + self.chunk_rows)
    }

    pub fn read(&self, rows: Range<u64>) -> Result<RecordBatch> {
        self.pages.0.primed.get_or_init(|| self.pages.0.prime()).clone()?;
        let mut arrays = vec![None; self.roots.len()];
        // First the columns that no other thread is at; then we wait for the rest.
        for waits in [false, true] {
            for (at, array) in arrays.iter_mut().enumerate().filter(|(_, it)| it.is_none()) {
                let cursor = &self.cursors[at];
                if let Some(mut cursor) =
                    if waits { Some(cursor.lock()) } else { cursor.try_lock() }
                {
                    let taken = self.advance(&mut cursor, self.roots[at], rows.start);
                    *array = Some(taken.inspect_err(|error| cursor.failure = Some(error.clone()))?);
                }
            }
        }
        let schema = Arc::new(self.metadata.schema().project(&self.roots)?);
        let options =
            RecordBatchOptions::new().with_row_count(Some((rows.end - rows.start) as usize));
        RecordBatch::try_new_with_options(schema, arrays.into_iter().flatten().collect(), &options)
            .map_err(damaged)
    }

    fn advance(&self, cursor: &mut Cursor, root: usize, start: u64) -> Result<ArrayRef> {
        loop {
            if let Some(array) = cursor.waiting.remove(&start) {
                return Ok(array);
            }
            let unreadable = || damaged("a column can't be read to its end");
            if let Some(failure) = &cursor.failure {
                return Err(failure.clone());
            }
            let mut reader = match cursor.reader.take() {
                Some(reader) => reader,
                None if cursor.decoded == 0 => self.reader(root)?,
                None => return Err(unreadable()),
            };
            let first = self.rows.start + cursor.decoded;
            cursor.decoded += self.chunk_rows;
            let batch =
                reader.next().ok_or_else(unreadable)?.map_err(|it| self.pages.0.blame(it))?;
            cursor.waiting.insert(first, batch.column(0).clone());
            cursor.reader = Some(reader);
        }
    }

    fn reader(&self, root: usize) -> Result<ParquetRecordBatchReader> {
        let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(
            self.pages.clone(),
            self.metadata.clone(),
        )
        .with_projection(ProjectionMask::roots(self.metadata.parquet_schema(), [root]))
        .with_row_groups(vec![self.index])
        .with_batch_size(self.chunk_rows as usize);
        if self.rows.start > self.first {
            builder = builder.with_offset((self.rows.start - self.first) as usize);
        }
        builder.build().map_err(|it| self.pages.0.blame(it))
    }
}

/// A window on each column's part of the file, which moves forward as its pages are read.
struct Windows {
    file: Arc<dyn Ranges>,
    window: u64,
    /// Each column's part, in order.
    windows: Vec<(Range<u64>, Mutex<Held>)>,
    /// In bytes, once it is decompressed.
    max_page: u64,
    primed: OnceLock<Result<()>>,
    /// The store's own error, of which the library would keep only the words.
    failure: Mutex<Option<Error>>,
}

/// An offset, and the bytes from there.
type Held = (u64, Bytes);

impl Windows {
    /// Fetches the start of every column in one call, which a store can serve in parallel.
    fn prime(&self) -> Result<()> {
        let starts: Vec<_> = self
            .windows
            .iter()
            .map(|(it, _)| it.start..it.end.min(it.start + self.window))
            .collect();
        if !starts.is_empty() {
            for ((span, held), bytes) in self.windows.iter().zip(self.file.read(&starts)?) {
                *held.lock() = (span.start, bytes);
            }
        }
        Ok(())
    }

    /// At least `length` bytes from `start`.
    fn at(&self, start: u64, length: u64) -> io::Result<Bytes> {
        let column = self.windows.partition_point(|(span, _)| span.end <= start);
        let column = self
            .windows
            .get(column)
            .filter(|(it, _)| it.start <= start && length <= it.end - start);
        let (span, held) =
            column.ok_or_else(|| io::Error::other("a page lies outside its column"))?;
        let mut held = held.lock();
        if start < held.0 || start + length > held.0 + held.1.len() as u64 {
            let bytes =
                read_exactly(&*self.file, start..span.end.min(start + length.max(self.window)));
            *held = (start, bytes.inspect_err(|error| *self.failure.lock() = Some(error.clone()))?);
        }
        Ok(held.1.slice((start - held.0) as usize..))
    }

    /// The bytes from a page's start, unless its header claims too much. A dictionary's value takes at least a byte.
    fn page_at(&self, start: u64) -> io::Result<Bytes> {
        let column = self.windows.partition_point(|(span, _)| span.end <= start);
        let left = self.windows.get(column).map_or(0, |(span, _)| span.end.saturating_sub(start));
        let bytes = self.at(start, left.clamp(1, CLAIMS_BYTES))?;
        match outline::largest_claim(&bytes) <= self.max_page {
            true => Ok(bytes),
            false => Err(io::Error::other("a page claims to be larger than its column")),
        }
    }

    fn blame(&self, error: impl std::fmt::Display) -> Error {
        self.failure.lock().clone().unwrap_or_else(|| damaged(error))
    }
}

#[derive(Clone)]
struct Pages(Arc<Windows>);

impl Length for Pages {
    fn len(&self) -> u64 {
        self.0.file.len()
    }
}

impl ChunkReader for Pages {
    type T = PageHeader;

    fn get_read(&self, start: u64) -> parquet::errors::Result<PageHeader> {
        Ok(PageHeader { pages: self.clone(), start, at: start, ready: Bytes::new() })
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        Ok(if length == 0 {
            Bytes::new()
        } else {
            self.0.at(start, length as u64)?.slice(..length)
        })
    }
}

/// Reads on from a place in the file, as the library does for the header of a page.
struct PageHeader {
    pages: Pages,
    start: u64,
    at: u64,
    ready: Bytes,
}

impl Read for PageHeader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        // Not in `get_read`, which the library also calls past a header that it has already, and then doesn't read.
        if self.at == self.start {
            self.ready = self.pages.0.page_at(self.start)?;
        } else if self.ready.is_empty() {
            self.ready = self.pages.0.at(self.at, 1)?;
        }
        let count = self.ready.as_ref().read(out)?;
        bytes::Buf::advance(&mut self.ready, count);
        self.at += count as u64;
        Ok(count)
    }
}
