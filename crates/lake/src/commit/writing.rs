//! What this process's commits to one catalog know of each other.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use freshet_core::time::Micros;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::TableName;

/// For a turn. After that a commit goes ahead and races, as it does with other processes.
const PATIENCE: Duration = Duration::from_secs(10);

/// In order, each with the time at which it may go.
type Condemned = VecDeque<(Micros, String)>;

#[derive(Default)]
pub(crate) struct Writing {
    turns: Mutex<HashMap<TableName, Weak<tokio::sync::Mutex<()>>>>,
    written: Mutex<BTreeSet<TableName>>,
    /// Files that no snapshot has, but that a query may still read. If the process ends, they are orphans.
    condemned: Mutex<HashMap<TableName, Condemned>>,
}

impl Writing {
    /// Commits go in the order in which they came, so that quick ones can't starve a slow one.
    pub async fn turn(&self, table: &TableName) -> Option<OwnedMutexGuard<()>> {
        let queue = {
            let mut turns = self.turns.lock();
            turns.retain(|_, it| it.strong_count() > 0);
            let queue = turns.get(table).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(table.clone(), Arc::downgrade(&queue));
            queue
        };
        tokio::time::timeout(PATIENCE, queue.lock_owned()).await.ok()
    }

    pub fn note(&self, table: &TableName) {
        self.written.lock().insert(table.clone());
    }

    pub fn take_written(&self) -> BTreeSet<TableName> {
        std::mem::take(&mut self.written.lock())
    }

    /// Holds `files` back `until` some time, and gives those whose time has come.
    pub fn condemn(
        &self,
        table: &TableName,
        files: Vec<String>,
        until: Micros,
        now: Micros,
    ) -> Vec<String> {
        let mut all = self.condemned.lock();
        let mut own = all.remove(table).unwrap_or_default();
        own.extend(files.into_iter().map(|it| (until, it)));
        let due = own.iter().take_while(|it| it.0 <= now).count();
        let due = own.drain(..due).map(|it| it.1).collect();
        all.extend((!own.is_empty()).then(|| (table.clone(), own)));
        due
    }

    pub fn condemned(&self, table: &TableName) -> HashSet<String> {
        self.condemned.lock().get(table).into_iter().flatten().map(|it| it.1.clone()).collect()
    }
}
