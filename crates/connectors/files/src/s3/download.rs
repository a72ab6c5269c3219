//! Reads one version of one object, as a series of ranges that are each pinned to its ETag and
//! retried on their own. So a broken connection costs one piece, and a reader that is kept waiting
//! holds no connection open.
//!
//! The first piece is small and is fetched on opening. The longer the reader goes straight on, the
//! larger the pieces grow and the more are fetched ahead, within a budget that all readers share.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use freshet_core::retry::retry;
use freshet_core::source::Partition;
use freshet_core::{Error, Result};
use freshet_formats::Format;
use freshet_store::classify;
use object_store::{GetOptions, OBJECT_STORE_COALESCE_DEFAULT, coalesce_ranges};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::task::AbortOnDropHandle;

use super::{Bucket, NO_ETAG, parse};
use crate::storage::{Content, Facts, Version, vanished};

pub const AHEAD_BYTES: usize = 64 << 20;
const FIRST_PIECE: u64 = 256 << 10;
const LARGEST_PIECE: u64 = 4 << 20;
const MAX_PIECES_AHEAD: usize = 4;

pub struct Download {
    object: Arc<Object>,
    queue: Mutex<Queue>,
}

struct Object {
    bucket: Bucket,
    listed: Partition,
    gone: AtomicBool,
}

#[derive(Default)]
struct Queue {
    /// The piece being read, and its offset.
    held: (u64, Bytes),
    coming: VecDeque<Piece>,
    /// How many pieces in a row have each followed the last.
    streak: usize,
}

struct Piece {
    range: Range<u64>,
    bytes: AbortOnDropHandle<Result<Bytes>>,
    _budget: Option<OwnedSemaphorePermit>,
}

impl Object {
    async fn get(&self, range: Range<u64>) -> Result<Bytes> {
        let Partition { key, version, .. } = &self.listed;
        let path = parse(key)?;
        let options = GetOptions {
            range: Some(range.clone().into()),
            if_match: (!version.starts_with(NO_ETAG)).then(|| version.to_string()),
            ..GetOptions::default()
        };
        let bytes = retry("read a file", || async {
            let reply = self.bucket.objects.get_opts(&path, options.clone()).await;
            // Once the reply has begun, only the connection can be at fault.
            reply.map_err(|it| self.explain(it))?.bytes().await.map_err(Error::unavailable)
        });
        match bytes.await? {
            bytes if bytes.len() as u64 == range.end - range.start => Ok(bytes),
            _ => Err(self.superseded()),
        }
    }

    fn explain(&self, error: object_store::Error) -> Error {
        match error {
            object_store::Error::NotFound { .. } => {
                self.gone.store(true, Ordering::Relaxed);
                vanished()
            }
            object_store::Error::Precondition { .. } => self.superseded(),
            error => classify(error),
        }
    }

    fn superseded(&self) -> Error {
        self.gone.store(true, Ordering::Relaxed);
        Error::data("the file was replaced after it was listed").with_help("run again")
    }

    fn piece(&self, start: u64, streak: usize) -> Range<u64> {
        let length = (FIRST_PIECE << streak.min(8)).min(LARGEST_PIECE);
        start..(start + length).min(self.listed.bytes)
    }

    fn fetch(self: &Arc<Self>, range: Range<u64>, budget: Option<OwnedSemaphorePermit>) -> Piece {
        let (object, wanted) = (self.clone(), range.clone());
        let task = self.bucket.runtime.spawn(async move { object.get(wanted).await });
        Piece { range, bytes: AbortOnDropHandle::new(task), _budget: budget }
    }
}

impl Download {
    pub fn begin(bucket: Bucket, listed: Partition, format: Format) -> Self {
        let first = match format {
            Format::Parquet => listed.bytes.saturating_sub(FIRST_PIECE),
            _ => 0,
        };
        let object = Arc::new(Object { bucket, listed, gone: AtomicBool::new(false) });
        let first = Some(object.piece(first, 0)).filter(|range| !range.is_empty());
        let coming = first.map(|range| object.fetch(range, None)).into_iter().collect();
        Self { object, queue: Mutex::new(Queue { coming, ..Queue::default() }) }
    }

    /// Waits for the piece that holds `offset`.
    fn advance(&self, queue: &mut Queue, offset: u64) -> Result<()> {
        let object = &self.object;
        let goes_on = offset > 0 && offset == queue.held_range().end;
        queue.streak = if goes_on { queue.streak + 1 } else { 0 };
        let piece = std::iter::from_fn(|| queue.coming.pop_front())
            .find(|piece| piece.range.contains(&offset))
            .unwrap_or_else(|| object.fetch(object.piece(offset, queue.streak), None));

        while queue.coming.len() < queue.streak.min(MAX_PIECES_AHEAD) {
            let next = object.piece(queue.coming.back().unwrap_or(&piece).range.end, queue.streak);
            let length = (next.end - next.start) as u32;
            match object.bucket.ahead.clone().try_acquire_many_owned(length) {
                Ok(budget) if length > 0 => {
                    queue.coming.push_back(object.fetch(next, Some(budget)))
                }
                _ => break,
            }
        }
        queue.held = (piece.range.start, object.bucket.runtime.block_on(piece.bytes)??);
        Ok(())
    }
}

impl Queue {
    fn held_range(&self) -> Range<u64> {
        self.held.0..self.held.0 + self.held.1.len() as u64
    }

    fn covers(&self, wanted: &Range<u64>) -> bool {
        let within = |piece: &Range<u64>| piece.start <= wanted.start && wanted.end <= piece.end;
        within(&self.held_range()) || self.coming.iter().any(|piece| within(&piece.range))
    }
}

impl Content for Download {
    fn facts(&self) -> Result<Facts> {
        let Partition { bytes, modified, version, .. } = &self.object.listed;
        let version = Version::of(version);
        Ok(Facts { size: *bytes, modified: *modified, version, identity: version.0 })
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        if offset >= self.object.listed.bytes {
            return Ok(0);
        }
        let mut queue = self.queue.lock();
        if !queue.held_range().contains(&offset) {
            self.advance(&mut queue, offset)?;
        }
        let ready = &queue.held.1[(offset - queue.held.0) as usize..];
        let count = ready.len().min(buffer.len());
        buffer[..count].copy_from_slice(&ready[..count]);
        Ok(count)
    }

    fn ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        if ranges.iter().all(|range| range.is_empty() || self.queue.lock().covers(range)) {
            return ranges.iter().map(|range| self.range(range.clone())).collect();
        }
        let get = |range| self.object.get(range);
        let fetched = coalesce_ranges(ranges, get, OBJECT_STORE_COALESCE_DEFAULT);
        self.object.bucket.runtime.block_on(fetched)
    }

    fn is_gone(&self) -> bool {
        self.object.gone.load(Ordering::Relaxed)
    }
}
