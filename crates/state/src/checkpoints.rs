//! One pipeline's checkpoints in a store.
//!
//! Manifests are named by sequence alone and written by conditional create, so of two writers only
//! one can take the next number. A successor fences its predecessor by taking it.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrow::array::RecordBatch;
use freshet_core::sink::Shelf;
use freshet_core::{Error, ErrorKind, Result};
use freshet_store::Store;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;

use crate::{KeyGroups, Manifest, Part, Run};

/// A file that has been unfinished for so long has no writer any more.
const ABANDONED: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Checkpoints {
    store: Store,
    manifests: Store,
    /// A part is in memory while it is uploaded.
    uploads: Arc<Semaphore>,
}

impl Checkpoints {
    /// The folder, beside all pipelines' checkpoints, that has their shelves.
    pub const SHELVES: &str = ".shelves";

    pub fn new(store: Store) -> Self {
        Self { manifests: store.child("manifests"), store, uploads: Arc::new(Semaphore::new(4)) }
    }

    pub fn url(&self) -> String {
        self.store.url()
    }

    pub(crate) fn plain_folder(&self) -> Result<Option<PathBuf>> {
        self.store.plain_folder()
    }

    /// Refuses a store on which fencing would only seem to work.
    pub async fn check_store(&self) -> Result<()> {
        self.store.check_conditional_create().await
    }

    /// The highest number taken, whether or not its manifest can be read.
    pub async fn last_sequence(&self) -> Result<Option<u64>> {
        Ok(self.sequences().await?.into_iter().max())
    }

    pub async fn latest(&self) -> Result<Option<Manifest>> {
        // A running pipeline may clean one away between the listing and the read.
        for _ in 0..100 {
            let Some(sequence) = self.last_sequence().await? else { return Ok(None) };
            let name = manifest_name(sequence);
            if let Some(bytes) = self.manifests.get(&name).await? {
                let place = format!("the checkpoint {}/{name}", self.manifests.url());
                return Manifest::decode(&bytes).map(Some).map_err(|it| explain(it, &place));
            }
        }
        Err(Error::unavailable(format!("{} lists checkpoints that it can't read", self.url())))
    }

    /// Makes `manifest` the latest. False if another run has the pipeline now.
    pub async fn publish(&self, manifest: &Manifest) -> Result<bool> {
        let sequence = manifest.sequence;
        if !self.manifests.create(&manifest_name(sequence), manifest.encode()?).await? {
            return Ok(false);
        }
        // The number may only have been free because it was cleaned away, or the pipeline dropped.
        let taken = self.sequences().await?;
        if taken.iter().any(|other| *other > sequence) {
            return Ok(false);
        }
        let follows = sequence == 1 || taken.contains(&(sequence - 1));
        if !follows {
            self.manifests.delete(&manifest_name(sequence)).await?;
        }
        Ok(follows)
    }

    /// Takes the next number, so that the run which has the pipeline can publish no more. It gives up once `confirm` fails.
    pub async fn fence(&self, confirm: impl AsyncFn() -> Result<()>) -> Result<()> {
        while let Some(latest) = self.latest().await? {
            confirm().await?;
            let (sequence, writer) = (latest.sequence + 1, uuid::Uuid::new_v4());
            if self.publish(&Manifest { sequence, writer, ..latest }).await? {
                break;
            }
        }
        Ok(())
    }

    /// Stores one or more batches, for the checkpoint numbered `sequence` to name.
    pub async fn write_run(
        &self,
        sequence: u64,
        key_groups: KeyGroups,
        batches: Vec<RecordBatch>,
    ) -> Result<Run> {
        let encode = move || Run::encode(sequence, key_groups, &batches);
        let (run, bytes) = tokio::task::spawn_blocking(encode).await??;
        self.store.put(&run.file, bytes).await?;
        Ok(run)
    }

    /// Stores a part of a keyed state, unless an earlier checkpoint has.
    pub async fn write_part(
        &self,
        sequence: u64,
        key_groups: KeyGroups,
        part: Arc<Part>,
    ) -> Result<Run> {
        if let Some(run) = part.run.get() {
            return Ok(run.clone());
        }
        let _turn = self.uploads.acquire().await;
        self.upload(sequence, key_groups, part).await
    }

    /// The same before that checkpoint, unless the part has gone by its turn.
    pub(crate) async fn write_ahead(
        &self,
        sequence: u64,
        key_groups: KeyGroups,
        part: Weak<Part>,
    ) -> Result<()> {
        let _turn = self.uploads.acquire().await;
        let Some(part) = part.upgrade() else { return Ok(()) };
        self.upload(sequence, key_groups, part).await.map(drop)
    }

    async fn upload(&self, sequence: u64, key_groups: KeyGroups, part: Arc<Part>) -> Result<Run> {
        let source = part.clone();
        let read = move || {
            let bytes = source.stored()?;
            Ok::<_, Error>((Run::new(sequence, "keyed", key_groups, source.records, &bytes), bytes))
        };
        let upload = async || {
            let (run, bytes) = tokio::task::spawn_blocking(read).await??;
            match part.will_be_read() {
                true => self.store.put(&run.file, bytes).await?,
                false => self.store.put_away(&run.file, bytes).await?,
            }
            part.move_to(&run);
            Ok(run)
        };
        part.run.get_or_try_init(upload).await.cloned()
    }

    pub async fn read_run(&self, run: &Run) -> Result<Vec<RecordBatch>> {
        self.read_with(run, Run::decode).await
    }

    pub(crate) async fn read_with<T>(
        &self,
        run: &Run,
        decode: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<T> {
        let bytes = self.store.get(&run.file).await?;
        bytes
            .ok_or_else(|| Error::data("it is missing, or another run has taken over"))
            .and_then(|bytes| match crc32fast::hash(&bytes) == run.crc32 {
                true => decode(&bytes),
                false => Err(Error::data("it is damaged: its checksum doesn't match")),
            })
            .map_err(|it| explain(it, &format!("the state file {}/{}", self.url(), run.file)))
    }

    /// Deletes what `latest` has made unreachable. Files for later checkpoints stay: they may be a
    /// successor's.
    pub async fn clean(&self, latest: &Manifest) -> Result<()> {
        let reachable: HashSet<&str> = latest.runs().map(|run| run.file.as_str()).collect();
        let is_garbage = |name: &String| match name.strip_prefix("manifests/") {
            Some(name) => sequence_of(name).is_some_and(|it| it < latest.sequence),
            None => {
                Run::sequence_of(name).is_some_and(|it| it <= latest.sequence)
                    && !reachable.contains(name.as_str())
            }
        };
        self.delete(self.store.list().await?.into_iter().filter(is_garbage).collect()).await?;
        self.store.sweep_unfinished(ABANDONED).await
    }

    pub fn shelf(&self, name: &str) -> Arc<dyn Shelf> {
        Arc::new(self.shelves().child(&name.replace('%', "%25").replace('/', "%2F")))
    }

    /// The folder of its shelves. It lies apart, so that a backup takes it whole, after the checkpoint.
    pub fn shelves(&self) -> Store {
        let mut parts = Vec::from_iter(self.store.root().parts());
        parts.insert(parts.len().saturating_sub(1), Self::SHELVES.into());
        self.store.at(parts.into_iter().collect())
    }

    /// Deletes every checkpoint, and the shelves. The latest manifest goes last, so an older one never stands in.
    pub async fn delete_all(&self) -> Result<()> {
        Self::new(self.shelves()).erase().await?;
        self.store.sweep_unfinished(Duration::ZERO).await?;
        let runs = self.store.list().await?.into_iter().filter(|it| Run::sequence_of(it).is_some());
        self.delete(runs.collect()).await?;
        for sequence in BTreeSet::from_iter(self.sequences().await?) {
            self.manifests.delete(&manifest_name(sequence)).await?;
        }
        Ok(())
    }

    /// Copies the state files that `manifest` names to `other`, which is in the same store.
    pub async fn copy_state(&self, manifest: &Manifest, other: &Self) -> Result<()> {
        let files: HashSet<_> = manifest.runs().map(|run| run.file.clone()).collect();
        let copy = |file: String| async move { self.store.copy(&file, &other.store).await };
        stream::iter(files).map(copy).buffer_unordered(8).try_collect().await
    }

    /// Keeps a copy of one checkpoint in `other`, which holds nothing yet.
    pub async fn save_to(&self, manifest: &Manifest, other: &Self) -> Result<()> {
        self.copy_state(manifest, other).await?;
        other.manifests.put(&manifest_name(manifest.sequence), manifest.encode()?).await
    }

    /// Deletes all that is here, whole or not.
    pub async fn erase(&self) -> Result<()> {
        self.delete(self.store.list().await?).await?;
        self.store.sweep_unfinished(Duration::ZERO).await
    }

    async fn delete(&self, names: Vec<String>) -> Result<()> {
        let deletes = stream::iter(names).map(|name| async move { self.store.delete(&name).await });
        deletes.buffer_unordered(8).try_collect().await
    }

    async fn sequences(&self) -> Result<Vec<u64>> {
        Ok(self.manifests.list().await?.iter().filter_map(|name| sequence_of(name)).collect())
    }
}

fn manifest_name(sequence: u64) -> String {
    format!("{sequence:020}.json")
}

fn sequence_of(manifest_name: &str) -> Option<u64> {
    manifest_name.strip_suffix(".json")?.parse().ok()
}

fn explain(error: Error, place: &str) -> Error {
    let help = (error.kind() == ErrorKind::Data).then(|| "start over with `--reset`".to_owned());
    error.context(place).or_help(help)
}
