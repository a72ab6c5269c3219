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
mod inventory;
mod merging;
mod run;
mod search;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use freshet_core::Result;
use iceberg::spec::NestedFieldRef;
use tokio::sync::Mutex;

pub(crate) use self::edit::Edit;
use self::index::Index;
use self::inventory::{Inventory, Manifests};
pub(crate) use self::merging::Amount;
use self::search::Search;
use crate::Table;
use crate::deletes::{DeleteFile, Deleted};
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
    /// The columns that the index is of.
    key: Vec<NestedFieldRef>,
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
        let mut cache = self.cache.clone().lock_owned().await;
        let memory = self.memory.load(Ordering::Relaxed);
        let task = tokio::task::spawn_blocking(move || {
            let mut drafts = Vec::new();
            (cache.edit(&table, &removed, added, memory, &mut drafts), drafts)
        });
        let (edit, written) = task.await?;
        drafts.extend(written);
        edit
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
        let Self { manifests, deleted, key, index } = self;
        table.wait(inventory::refresh(manifests, &table.version))?;
        let inventory = Inventory::new(manifests)?;
        index.memory = memory / 4 * 3;
        index.retain(|location| inventory.by_location.contains_key(location));
        let mut search = Search::new(table, &inventory, deleted);
        for removed in removed.iter().filter(|it| !it.files.is_empty()) {
            let (columns, fields) = search::key_columns(table, &removed.key)?;
            if *key != fields {
                (*key, *index) = (fields, Index::new(index.memory));
            }
            search.find(removed, &columns, index)?;
        }
        edit::write(search, added, memory / 4, drafts)
    }
}
