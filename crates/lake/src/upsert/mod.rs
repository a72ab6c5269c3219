//! Turns the keys that a checkpoint removes into edits of the table's files.
//!
//! This happens at each attempt to commit, against the snapshot of that moment, since a compaction
//! may have moved the rows. Files that may hold a key, by their [`bounds`], are scanned into the
//! [`index`], which then gives the positions. Each file that loses rows gets a delete file, or is
//! dropped, or is rewritten without them where [`merging`] says so.
//!
//! It is work for a processor, so it runs on a thread of its own, which waits for the runtime's I/O.

mod bounds;
mod edit;
mod index;
mod merging;
mod patch;
mod run;
mod search;
mod steps;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use freshet_core::Result;
use tokio::sync::Mutex;

pub(crate) use self::edit::Edit;
use self::index::Index;
pub(crate) use self::merging::Amount;
use self::search::Search;
pub(crate) use self::steps::{Replayed, Step};
use crate::Table;
use crate::deletes::{DeleteFile, Deleted};
use crate::inventory::{self, Inventory, Manifests};
use crate::write::Removed;

/// For a commit that is repeated after a crash, before any writer has been opened.
const DEFAULT_MEMORY: usize = 32 << 20;

/// What one sink keeps from commit to commit. All of it describes files that never change.
pub(crate) struct Upserts {
    memory: AtomicUsize,
    cache: Arc<Mutex<Cache>>,
}

#[derive(Default)]
struct Cache {
    manifests: Manifests,
    deleted: HashMap<DeleteFile, Deleted>,
    index: Index,
}

impl Default for Upserts {
    fn default() -> Self {
        Self { memory: DEFAULT_MEMORY.into(), cache: Arc::default() }
    }
}

impl Upserts {
    pub fn set_memory(&self, bytes: usize) {
        self.memory.store(bytes.max(1 << 20), Ordering::Relaxed);
    }

    /// Each file that is written is noted in `drafts`.
    pub async fn edit(
        &self,
        table: Table,
        removed: Vec<Removed>,
        added: Amount,
        drafts: &mut Vec<String>,
    ) -> Result<Edit> {
        self.with_cache(drafts, move |cache, memory, drafts| {
            cache.edit(&table, &removed, added, memory, drafts)
        })
        .await
    }

    /// Takes out rows by their positions. It gives `None` if one of their files is gone.
    pub async fn remove(
        &self,
        table: Table,
        rows: Deleted,
        added: Amount,
        drafts: &mut Vec<String>,
    ) -> Result<Option<Edit>> {
        self.with_cache(drafts, move |Cache { manifests, deleted, .. }, memory, drafts| {
            table.wait(inventory::refresh(manifests, &table.version))?;
            let inventory = Inventory::new(manifests);
            let (mut search, mut touched) = (Search::new(&table, &inventory, deleted), Vec::new());
            for (location, positions) in rows {
                let Some(&file) = inventory.by_location.get(location.as_str()) else {
                    return Ok(None);
                };
                search.found[file] = positions;
                touched.push(&inventory.data[file]);
            }
            search.read_deletes(touched.into_iter())?;
            edit::write(search, added, memory / 4, drafts).map(Some)
        })
        .await
    }

    /// Applies a mirror's steps to the table, or to nothing if they `replace` its rows. It gives
    /// `None` if a row lacks the one that it takes values from.
    pub async fn replay(
        &self,
        table: Table,
        steps: Vec<Step>,
        replace: bool,
        drafts: &mut Vec<String>,
    ) -> Result<Option<Replayed>> {
        self.with_cache(drafts, move |cache, memory, drafts| {
            cache.replay(&table, steps, replace, memory, drafts)
        })
        .await
    }

    pub async fn bytes_in_memory(&self) -> usize {
        self.cache.lock().await.index.bytes_in_memory()
    }

    pub async fn shrink(&self) -> Result<()> {
        self.with_cache(&mut Vec::new(), |cache, _, _| cache.index.shrink()).await
    }

    async fn with_cache<T: Send + 'static>(
        &self,
        drafts: &mut Vec<String>,
        work: impl FnOnce(&mut Cache, usize, &mut Vec<String>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut cache = self.cache.clone().lock_owned().await;
        let memory = self.memory.load(Ordering::Relaxed);
        let task = tokio::task::spawn_blocking(move || {
            let mut drafts = Vec::new();
            (work(&mut cache, memory, &mut drafts), drafts)
        });
        let (done, written) = task.await?;
        drafts.extend(written);
        done
    }
}

impl Cache {
    fn edit(
        &mut self,
        table: &Table,
        removed: &[Removed],
        added: Amount,
        memory: usize,
        drafts: &mut Vec<String>,
    ) -> Result<Edit> {
        let Self { manifests, deleted, index } = self;
        table.wait(inventory::refresh(manifests, &table.version))?;
        let inventory = Inventory::without_equality_deletes(manifests)?;
        index.memory = memory / 4 * 3;
        index.retain(|location| inventory.by_location.contains_key(location));
        let mut search = Search::new(table, &inventory, deleted);
        let missing = removed.iter().map(|it| search.find(it, index)).sum::<Result<usize>>()?;
        if missing > 0 {
            let table = table.name();
            tracing::warn!(%table, rows = missing, "another writer has changed or deleted rows");
        }
        edit::write(search, added, memory / 4, drafts)
    }
}
