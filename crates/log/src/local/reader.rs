//! Reads segments, on the disk or in the tier.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use freshet_core::retry::retry;
use freshet_core::{Error, ErrorKind, Result};
use object_store::ObjectStoreExt;
use uuid::Uuid;

use super::files::{Files, named};
use super::frame::{self, read_frames};
use super::segment::{Chunk, ENTRY_BYTES, LABEL, Segment};
use crate::{Batch, MAX_BATCH_BYTES, Offset, Page, Read};

/// For reading a whole segment.
const STEP_BYTES: usize = 1 << 20;

pub struct SegmentReader<'a> {
    pub files: &'a Files,
    pub stream: Uuid,
    pub segment: &'a Segment,
}

impl SegmentReader<'_> {
    fn location(&self, kind: &str) -> String {
        let folder = self.segment.tier.clone().unwrap_or(self.files.folder.display().to_string());
        format!("{folder}/{}/{}.{kind}", self.stream, self.segment.name)
    }

    fn frames(&self, range: Range<u64>) -> Result<Bytes> {
        let (start, stored) = (range.start, self.bytes("log", range)?);
        let Some(key) = &self.segment.key else { return Ok(stored) };
        let pad =
            self.files.stores.cipher().pad(key).map_err(|it| it.context(self.location("log")))?;
        let mut bytes = Vec::from(stored);
        pad.apply(start, &mut bytes);
        Ok(bytes.into())
    }

    /// As they are stored.
    pub fn bytes(&self, kind: &str, range: Range<u64>) -> Result<Bytes> {
        let name = format!("{}.{kind}", self.segment.name);
        let Some(url) = &self.segment.tier else {
            let (path, mut bytes) = (
                self.files.of_stream(self.stream).join(name),
                vec![0; (range.end - range.start) as usize],
            );
            return match File::open(&path).and_then(|it| it.read_exact_at(&mut bytes, range.start))
            {
                Ok(()) => Ok(bytes.into()),
                Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
                    Err(Error::data("it is cut short").context(path.display()))
                }
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                    Err(Error::data("it is missing").context(path.display()))
                }
                Err(error) => Err(named(&path)(error)),
            };
        };
        let store = self.files.in_tier(url, self.stream)?;
        let get = || async {
            store
                .objects()
                .get_range(&store.path(&name), range.clone())
                .await
                .map_err(|it| store.explain(&name, it))
        };
        let bytes = self.files.stores.runtime().block_on(retry("read", get))?;
        let is_whole = bytes.len() as u64 == range.end - range.start;
        is_whole
            .then_some(bytes)
            .ok_or_else(|| Error::data("it is cut short").context(self.location(kind)))
    }

    /// One that is damaged is made again, from the log.
    pub fn index(&self) -> Result<Arc<[Chunk]>> {
        let error = match self.bytes("index", 0..self.segment.chunks * ENTRY_BYTES) {
            Ok(bytes) if crc32fast::hash(&bytes) == self.segment.index_crc => {
                return Ok(bytes.chunks_exact(ENTRY_BYTES as usize).map(Chunk::read).collect());
            }
            Ok(_) => Error::data("its checksum is wrong").context(self.location("index")),
            Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
            Err(error) => error,
        };
        let (mut chunks, mut place) = (Vec::new(), LABEL.len() as u64);
        while place < self.segment.bytes {
            let (start, end) = (place, self.segment.bytes.min(place + 2 * MAX_BATCH_BYTES as u64));
            for batch in read_frames(self.frames(start..end)?) {
                match batch {
                    Ok(batch) => {
                        Chunk::add(&mut chunks, &batch, place);
                        place += frame::size(&batch) as u64;
                    }
                    Err(error) if place == start => return Err(self.damaged(place, error)),
                    // It may only reach past what was read.
                    Err(_) => {}
                }
            }
        }
        tracing::warn!(%error, "a segment's index was made again from its log");
        Ok(chunks.into())
    }

    fn damaged(&self, place: u64, error: Error) -> Error {
        error.context(format_args!("{} is damaged at byte {place}", self.location("log")))
    }

    /// The batches from `from` on, up to the segment's end at most. Those before damage are given first.
    pub fn page(&self, index: &[Chunk], from: Offset, read: &Read) -> Result<Page> {
        let mut chunks = &index[index.partition_point(|it| it.first <= from).saturating_sub(1)..];
        chunks = &chunks[chunks.iter().take_while(|it| !read.wants(it.times)).count()..];
        let Some(first) = chunks.first() else {
            return Ok(Page { batches: Vec::new(), from, next: self.segment.end });
        };
        let is_taken = |it: &&Chunk| {
            read.wants(it.times) && it.place - first.place < read.max_bytes.max(1) as u64
        };
        let after = |chunk: Option<&Chunk>| {
            chunk.map_or((self.segment.end, self.segment.bytes), |it| (it.first, it.place))
        };
        let (next, end) = after(chunks.get(chunks.iter().take_while(is_taken).count()));
        let (mut page, mut place) = (Filling::new(from, read), first.place);
        for batch in read_frames(self.frames(place..end)?) {
            match batch {
                Ok(batch) if !page.add(&batch) => return Ok(page.page),
                Ok(batch) => place += frame::size(&batch) as u64,
                Err(_) if page.page.next > from => return Ok(page.page),
                Err(error) => {
                    let (sound, _) = after(chunks.iter().find(|it| it.place > place));
                    let help = format!(
                        "restore the file; or go on from offset {sound}, which passes over the damage"
                    );
                    return Err(self.damaged(place, error).with_help(help));
                }
            }
        }
        Ok(Page { next, ..page.page })
    }

    /// Gives `each` the batches from `from` on, until it says to stop.
    pub fn scan(
        &self,
        mut from: Offset,
        mut each: impl FnMut(Batch) -> Result<bool>,
    ) -> Result<bool> {
        let index = self.index()?;
        while from < self.segment.end {
            let page = self.page(&index, from, &Read::new(0, STEP_BYTES))?;
            from = page.next;
            for batch in page.batches {
                if !each(batch)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}

/// A page in the making.
pub struct Filling<'a> {
    pub page: Page,
    read: &'a Read,
    bytes: usize,
}

impl<'a> Filling<'a> {
    pub fn new(from: Offset, read: &'a Read) -> Self {
        Self { page: Page { batches: Vec::new(), from, next: from }, read, bytes: 0 }
    }

    /// False if it has no room.
    pub fn add(&mut self, batch: &Batch) -> bool {
        if batch.end() > self.page.from && self.read.wants(batch.times) {
            self.bytes += batch.len();
            if self.bytes > self.read.max_bytes && !self.page.batches.is_empty() {
                return false;
            }
            self.page.batches.push(batch.clone());
        }
        self.page.next = self.page.next.max(batch.end());
        true
    }
}
