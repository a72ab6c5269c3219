//! One stream of a [`super::LocalLog`].

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use freshet_core::sink::{Commit, Stamp};
use freshet_core::time::{Micros, micros};
use freshet_core::{Cause, Error, Result};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, RwLock, oneshot, watch};
use uuid::Uuid;

use super::entry::{Change, Entry};
use super::reader::{Filling, SegmentReader};
use super::segment::{Chunk, Segment};
use super::writer::{Job, Work};
use super::{Shared, buffer_bytes, closed, frame};
use crate::{Append, Appended, Batch, Cursor, Extent, Offset, Page, Pending, Policy, Read, Stream};

/// About what an entry and each of its batches take in memory, beside the records.
const OVERHEAD: usize = 256;
/// A larger commit doesn't go through the WAL.
const MAX_SMALL_COMMIT: usize = 8 << 20;
/// For room, where the caller names none.
const PATIENCE: Duration = Duration::from_secs(30);
const INDEXES_KEPT: usize = 4;

/// What a declared stream has only in memory.
pub struct Handle {
    pub id: Uuid,
    pub name: String,
    pub created_at: Micros,
    pub policy: Mutex<Arc<Policy>>,
    pub changed: watch::Sender<()>,
    /// Appends share it, and a commit takes it whole.
    gate: Arc<RwLock<()>>,
    /// The partitions that are not paused.
    awake: Mutex<HashMap<u32, Awake>>,
}

#[derive(Default)]
struct Awake {
    used_at: Micros,
    /// Of the last segments that were read, each by its name and length.
    indexes: VecDeque<(String, u64, Arc<[Chunk]>)>,
}

impl Handle {
    pub fn new(id: Uuid, name: &str, created_at: Micros, policy: Arc<Policy>) -> Self {
        let (changed, gate, awake) = Default::default();
        Self { id, name: name.into(), created_at, policy: policy.into(), changed, gate, awake }
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.lock().clone()
    }

    pub fn wake(&self, partition: u32, now: Micros) {
        self.awake.lock().entry(partition).or_default().used_at = now;
    }

    pub fn pause_idle(&self, now: Micros) {
        let (idle, mut awake) = (micros(self.policy().pause_after), self.awake.lock());
        awake.retain(|_, it| now - it.used_at < idle);
        awake.shrink_to_fit();
    }

    fn is_paused(&self, partition: u32) -> bool {
        !self.awake.lock().contains_key(&partition)
    }

    fn index(&self, partition: u32, reader: &SegmentReader) -> Result<Arc<[Chunk]>> {
        let Segment { name, bytes, .. } = reader.segment;
        let kept = |it: &Awake| {
            it.indexes.iter().find(|it| (&it.0, &it.1) == (name, bytes)).map(|it| it.2.clone())
        };
        if let Some(index) = self.awake.lock().get(&partition).and_then(kept) {
            return Ok(index);
        }
        let index = reader.index()?;
        if let Some(Awake { indexes, .. }) = self.awake.lock().get_mut(&partition) {
            indexes.retain(|it| it.0 != *name);
            indexes.truncate(INDEXES_KEPT - 1);
            indexes.push_front((name.clone(), *bytes, index.clone()));
        }
        Ok(index)
    }
}

pub struct LocalStream {
    pub(super) shared: Arc<Shared>,
    pub handle: Arc<Handle>,
}

/// Where a read finds its batches.
enum Found {
    Page(Page),
    Segment(Offset, Segment),
}

impl LocalStream {
    /// What is larger than all the room takes all of it.
    async fn room(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let (room, permits) =
            (&self.shared.room, bytes.min(buffer_bytes(&self.shared.settings)) as u32);
        if let Ok(taken) = room.clone().try_acquire_many_owned(permits) {
            return Ok(taken);
        }
        let mut taken = std::pin::pin!(room.clone().acquire_many_owned(permits));
        loop {
            _ = self.shared.flusher.try_send(());
            if let Ok(taken) = tokio::time::timeout(Duration::from_millis(50), &mut taken).await {
                return taken.map_err(|_| closed());
            } else if let Some(error) = self.shared.failures.lock()[1].clone() {
                return Err(error.context("streams take no writes for now"));
            }
        }
    }

    async fn submit(
        &self,
        work: Work,
        gate: impl Future<Output = impl Send + 'static>,
    ) -> Result<Pending<Appended>> {
        let (bytes, patience) = match &work {
            Work::Append(it, _) => {
                (it.batches.iter().map(|it| frame::size(&it.1) + OVERHEAD / 2).sum(), it.patience)
            }
            Work::Cursor(name, to) => {
                let marks = to.iter().flat_map(|it| it.marks.values());
                (name.len() + marks.map(|it| 32 + it.note.len()).sum::<usize>(), PATIENCE)
            }
        };
        let turn = async { (gate.await, self.room(bytes + OVERHEAD).await) };
        let (gate, room) = tokio::time::timeout(patience, turn).await.map_err(|_| {
            Error::unavailable("records come faster than the disk takes them")
                .with_help("send this again later")
                .because(Cause::Overloaded)
        })?;
        let (done, outcome) = oneshot::channel();
        let job =
            Job { stream: self.handle.clone(), work, room: room?, _gate: Box::new(gate), done };
        self.shared.jobs.send(Some(job)).map_err(|_| closed())?;
        Ok(outcome.map(|it| it.unwrap_or_else(|_| Err(closed()))).boxed())
    }

    fn find(&self, read: &Read) -> Result<Found> {
        let state = self.shared.state.lock();
        let partition = state.partition(self.id(), read.partition)?;
        let from = read.start_in(self.name(), partition.start)?;
        let later = &partition.segments[partition.segments.partition_point(|it| it.end <= from)..];
        if let Some(segment) = later.iter().find(|it| read.wants(it.times)) {
            return Ok(Found::Segment(from, segment.clone()));
        }
        let (mut page, tail) = (Filling::new(from, read), &partition.tail);
        if tail.range(tail.partition_point(|it| it.end() <= from)..).all(|it| page.add(it)) {
            page.page.next = partition.end.max(from);
        }
        Ok(Found::Page(page.page))
    }
}

#[async_trait]
impl Stream for LocalStream {
    fn id(&self) -> Uuid {
        self.handle.id
    }

    fn name(&self) -> &str {
        &self.handle.name
    }

    fn created_at(&self) -> Micros {
        self.handle.created_at
    }

    fn policy(&self) -> Arc<Policy> {
        self.handle.policy()
    }

    fn partitions(&self) -> Result<u32> {
        Ok(self.shared.state.lock().stream(self.id())?.partitions.len() as u32)
    }

    fn extent(&self, partition: u32) -> Result<Extent> {
        Ok(self
            .shared
            .state
            .lock()
            .partition(self.id(), partition)?
            .extent(self.handle.is_paused(partition)))
    }

    fn extents(&self) -> Result<Vec<Extent>> {
        let state = self.shared.state.lock();
        let partitions = (0..).zip(&state.stream(self.id())?.partitions);
        Ok(partitions.map(|(number, it)| it.extent(self.handle.is_paused(number))).collect())
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.handle.changed.subscribe()
    }

    async fn append(&self, append: Append) -> Result<Pending<Appended>> {
        self.check_writable(append.expected_offset.is_some())?;
        self.submit(Work::Append(append, None), self.handle.gate.clone().read_owned()).await
    }

    async fn commit(
        &self,
        commit: &Commit,
        mut batches: BoxStream<'static, Result<(u32, Batch)>>,
    ) -> Result<()> {
        let still = self.shared.blocking(|it| (it.keep_still)()).await?;
        let gate = (self.handle.gate.clone().write_owned().await, still);
        if let Some(pipeline) = &commit.pipeline
            && !commit.is_due(self.stamp(pipeline)?)?
        {
            return Ok(());
        }
        self.check_writable(false)?;
        let (stamp, mut first, mut bytes) =
            (commit.pipeline.clone().map(|it| (it, commit.stamp)), Vec::new(), 0);
        while bytes <= MAX_SMALL_COMMIT {
            let Some(next) = batches.next().await.transpose()? else {
                let append = Append { batches: first, patience: PATIENCE, ..Append::default() };
                return self
                    .submit(Work::Append(append, stamp), async { gate })
                    .await?
                    .await
                    .map(drop);
            };
            bytes += frame::size(&next.1);
            first.push(next);
        }
        let handle = self.handle.clone();
        let load = move |shared: &Shared| {
            let (_gate, runtime) = (gate, shared.files.stores.runtime());
            let rest = std::iter::from_fn(|| runtime.block_on(batches.next()));
            shared.load(&handle, stamp, first.into_iter().map(Ok).chain(rest))
        };
        self.shared.blocking(load).await
    }

    fn stamps(&self) -> Result<Vec<(String, Stamp)>> {
        Ok(self.shared.state.lock().stream(self.id())?.stamps.clone().into_iter().collect())
    }

    async fn read(&self, read: Read) -> Result<Page> {
        let mut failed = None::<(Segment, Error)>;
        loop {
            let (from, segment) = match self.find(&read)? {
                Found::Page(page) => return Ok(page),
                Found::Segment(from, segment) => (from, segment),
            };
            // Otherwise it was compacted, tiered or deleted under the last attempt.
            if let Some((_, error)) = failed
                .take()
                .filter(|it| (&it.0.name, &it.0.tier) == (&segment.name, &segment.tier))
            {
                return Err(error.context(format_args!(
                    "partition {} of {}",
                    read.partition,
                    self.name()
                )));
            }
            self.handle.wake(read.partition, self.shared.clock.now());
            let (handle, read, own) = (self.handle.clone(), read.clone(), segment.clone());
            let page = self.shared.blocking(move |shared| {
                let reader =
                    SegmentReader { files: &shared.files, stream: handle.id, segment: &own };
                reader.page(&handle.index(read.partition, &reader)?, from, &read)
            });
            match page.await {
                Ok(page) => return Ok(page),
                Err(error) => failed = Some((segment, error)),
            }
        }
    }

    async fn trim(&self, partition: u32, before: Offset) -> Result<()> {
        self.check_writable(true)?;
        let stream = self.id();
        self.extent(partition)?.check_trim(self.name(), partition, before)?;
        let trim = move |shared: &Shared| {
            let (alone, change) = (shared.flushing.lock(), Change::Trim { partition, before });
            shared.record_deletions(&mut shared.wal.lock(), vec![Entry { stream, change }])?;
            drop(alone);
            shared.settle()
        };
        self.shared.blocking(trim).await
    }

    fn cursors(&self) -> Result<Vec<(String, Cursor)>> {
        Ok(self.shared.state.lock().stream(self.id())?.cursors.clone().into_iter().collect())
    }

    fn cursor(&self, name: &str) -> Result<Option<Cursor>> {
        Ok(self.shared.state.lock().stream(self.id())?.cursors.get(name).cloned())
    }

    async fn move_cursor(&self, name: &str, to: Cursor) -> Result<()> {
        to.check(name)?;
        self.submit(Work::Cursor(name.into(), Some(to)), async {}).await?.await.map(drop)
    }

    async fn drop_cursor(&self, name: &str) -> Result<()> {
        self.submit(Work::Cursor(name.into(), None), async {}).await?.await.map(drop)
    }
}
