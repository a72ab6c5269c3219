//! The log on one machine's disk.
//!
//! Every change is an *entry* in one write-ahead log, the WAL, so a write to several partitions is
//! atomic, and all writers share each sync. Once its entry is synced, a change is applied to the
//! [`State`] in memory, where new batches wait in their partition's *tail*. Now and then a *flush* writes
//! the tails to segments, stores the state, and deletes the WAL behind it.
//!
//! So a start reads the stored state and a short WAL, and no segment. Only the WAL's last frame can be
//! torn; whatever else fails its checksum is damaged. No file stays open.
//!
//! Locks are taken in the order: a stream's gate, `flushing`, `wal`, `state`.

mod census;
mod cleaner;
mod compaction;
mod entry;
mod files;
mod flush;
mod frame;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod keys;
mod load;
mod reader;
mod retention;
mod segment;
mod state;
mod stream;
mod wal;
mod writer;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use async_trait::async_trait;
use freshet_config::StreamsSettings;
use freshet_core::time::Clock;
use freshet_core::{Cause, Error, Result};
use freshet_store::{Disk, Stores};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;
use uuid::Uuid;

use self::entry::{Change, Entry};
use self::files::Files;
pub use self::frame::read_frames;
use self::state::State;
use self::stream::{Handle, LocalStream};
pub use self::wal::WAL_FOLDER;
use self::wal::Wal;
use crate::{Log, Policy, Stream, check_name};

const MAX_STREAMS: usize = 10_000;
const MAX_ALL_PARTITIONS: usize = 100_000;

pub struct Setup {
    /// Only one process at a time may have it open.
    pub folder: PathBuf,
    pub settings: StreamsSettings,
    pub disk: Arc<dyn Disk>,
    pub stores: Stores,
    pub clock: Clock,
    /// Waits while the folder is being copied. No copy begins until what it gives is dropped.
    pub keep_still: Box<dyn Fn() -> Result<Box<dyn Send>> + Send + Sync>,
}

struct Shared {
    settings: StreamsSettings,
    clock: Clock,
    files: Files,
    keep_still: Box<dyn Fn() -> Result<Box<dyn Send>> + Send + Sync>,
    state: Mutex<State>,
    /// Held from the judging of a change until it has been applied.
    wal: Mutex<Wal>,
    /// Held by a flush, and by whatever else changes a partition's segments.
    flushing: Mutex<()>,
    /// Held by a round of the cleaner.
    cleaning: Mutex<()>,
    /// The streams that have been declared.
    handles: RwLock<BTreeMap<String, Arc<Handle>>>,
    /// A permit for each byte that may wait for a flush.
    room: Arc<Semaphore>,
    jobs: mpsc::Sender<Option<writer::Job>>,
    flusher: mpsc::SyncSender<()>,
    cleaner: mpsc::SyncSender<()>,
    /// Why the last write to the WAL failed, and why the last flush did.
    failures: Mutex<[Option<Error>; 2]>,
}

pub struct LocalLog {
    shared: Arc<Shared>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl LocalLog {
    /// Recovers what a crash left. An existing log opens on a full disk too.
    pub fn open(
        Setup { folder, settings, disk, stores, clock, keep_still }: Setup,
    ) -> Result<Self> {
        let files = Files { folder, disk, stores, opening: uuid::Uuid::new_v4() };
        let mut state = files.open_state()?;
        let mut wal = Wal::open(&files, &mut state)?;
        files.sweep(&state);
        let (jobs, queue) = mpsc::channel();
        let ((flusher, flushes), (cleaner, cleans)) =
            (mpsc::sync_channel(1), mpsc::sync_channel(1));
        let room = Arc::new(Semaphore::new(buffer_bytes(&settings)));
        wal.room_taken = room.forget_permits(wal.room_taken);
        let shared = Arc::new(Shared {
            settings,
            clock,
            files,
            keep_still,
            state: state.into(),
            wal: wal.into(),
            flushing: Mutex::default(),
            cleaning: Mutex::default(),
            handles: RwLock::default(),
            room,
            jobs,
            flusher,
            cleaner,
            failures: Mutex::default(),
        });
        let log = Self { shared, threads: Mutex::default() };
        log.spawn("log", move |it| it.keep_writing(&queue))?;
        log.spawn("log flush", move |it| it.keep_flushing(&flushes))?;
        log.spawn("log cleaner", move |it| it.keep_cleaning(&cleans))?;
        Ok(log)
    }

    fn spawn(&self, name: &str, work: impl FnOnce(&Shared) + Send + 'static) -> Result<()> {
        let shared = self.shared.clone();
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || work(&shared))?;
        self.threads.lock().push(thread);
        Ok(())
    }

    /// Does now what is otherwise done in the background: a flush, and a round of the cleaner.
    pub fn tidy(&self) -> Result<()> {
        self.shared.flush()?;
        self.shared.clean()
    }

    fn stream_of(&self, handle: &Arc<Handle>) -> Arc<dyn Stream> {
        Arc::new(LocalStream { shared: self.shared.clone(), handle: handle.clone() })
    }
}

fn buffer_bytes(settings: &StreamsSettings) -> usize {
    settings.max_buffer.bytes().min(u32::MAX as usize)
}

impl Shared {
    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = self.clone();
        self.files.stores.runtime().spawn_blocking(move || work(&shared)).await?
    }

    fn is_closed(&self) -> bool {
        self.room.is_closed()
    }

    fn handle(&self, name: &str) -> Option<Arc<Handle>> {
        self.handles.read().get(name).cloned()
    }

    fn declare(&self, name: &str, policy: Policy) -> Result<Arc<Handle>> {
        check_name(name)?;
        let mut wal = self.wal.lock();
        let state = self.state.lock();
        let found =
            state.named(name).map(|(id, it)| (id, it.created_at, it.partitions.len() as u32));
        let (id, created_at, before) = found.unwrap_or((Uuid::new_v4(), self.clock.now(), 0));
        let partitions =
            policy.partitions.or(found.map(|it| it.2)).unwrap_or(self.settings.partitions);
        policy.check_growth(name, before)?;
        if partitions > before {
            let streams = state.census.streams + usize::from(found.is_none());
            let all = state.census.partitions + (partitions - before) as usize;
            if streams > MAX_STREAMS || all > MAX_ALL_PARTITIONS {
                return Err(Error::invalid(format!(
                    "there may be {MAX_STREAMS} streams, with {MAX_ALL_PARTITIONS} partitions together"
                )));
            }
        }
        drop(state);
        if partitions > before {
            let change = Change::Declare { name: name.into(), created_at, partitions };
            self.record_in(&mut wal, Entry { stream: id, change })?;
        }
        let policy = Arc::new(policy);
        let new = || Arc::new(Handle::new(id, name, created_at, policy.clone()));
        let handle = self.handles.write().entry(name.into()).or_insert_with(new).clone();
        *handle.policy.lock() = policy;
        handle.changed.send_replace(());
        Ok(handle)
    }

    fn remove(&self, name: &str) -> Result<()> {
        {
            let (_alone, mut wal) = (self.flushing.lock(), self.wal.lock());
            let found = self.state.lock().named(name).map(|it| it.0);
            let Some(id) = found else {
                drop((_alone, wal));
                return self.settle();
            };
            self.record_deletions(&mut wal, vec![Entry { stream: id, change: Change::Remove }])?;
            self.handles.write().remove(name).inspect(|it| it.changed.send_replace(()));
        }
        _ = self.cleaner.try_send(());
        self.settle()
    }
}

#[async_trait]
impl Log for LocalLog {
    fn id(&self) -> Uuid {
        self.shared.state.lock().id
    }

    async fn declare(&self, name: &str, policy: Policy) -> Result<Arc<dyn Stream>> {
        let name = name.to_owned();
        Ok(self.stream_of(&self.shared.blocking(move |it| it.declare(&name, policy)).await?))
    }

    async fn remove(&self, name: &str) -> Result<()> {
        let name = name.to_owned();
        self.shared.blocking(move |it| it.remove(&name)).await
    }

    fn stream(&self, name: &str) -> Option<Arc<dyn Stream>> {
        self.shared.handle(name).map(|it| self.stream_of(&it))
    }

    fn streams(&self) -> Vec<Arc<dyn Stream>> {
        self.shared.handles.read().values().map(|it| self.stream_of(it)).collect()
    }

    fn trouble(&self) -> Option<String> {
        self.shared.failures.lock().iter().flatten().next().map(Error::to_string)
    }

    fn close(&self) {
        let (shared, mut threads) = (&self.shared, self.threads.lock());
        if threads.is_empty() {
            return;
        }
        shared.room.close();
        _ = (shared.jobs.send(None), shared.flusher.try_send(()), shared.cleaner.try_send(()));
        threads.drain(..).for_each(|it| _ = it.join());
        if let Err(error) = shared.collect_garbage().and(shared.flush()) {
            tracing::warn!(%error, "the streams will be tidied at the next start");
        }
    }
}

impl Drop for LocalLog {
    fn drop(&mut self) {
        self.close();
    }
}

fn closed() -> Error {
    Error::unavailable("the streams are being closed").because(Cause::Paused)
}
