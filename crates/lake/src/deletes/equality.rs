//! Another engine's equality deletes, turned into positions. We never write these.
//!
//! Such a file lists keys, and deletes the older rows that have them, NULL being equal to NULL.

use std::collections::{BTreeMap, HashMap, HashSet};

use freshet_core::{Error, Result};
use futures::TryStreamExt;
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::position;
use crate::Table;
use crate::fingerprint::{Fingerprint, fingerprints};
use crate::read::unsupported;
use crate::tasks::Task;

/// They are all in memory while a scan is planned.
const MAX_KEYS: u64 = 10_000_000;

/// The keys of all the equality deletes in a scan.
#[derive(Default)]
pub(crate) struct Keys {
    /// The number of each delete file, and its columns, by its location.
    files: HashMap<String, (u32, Vec<usize>)>,
    /// Each key with the number of a file that lists it, sorted.
    listed: Vec<(Fingerprint, u32)>,
}

impl Keys {
    pub async fn read(table: &Table, tasks: &[&Task]) -> Result<Self> {
        let files = tasks
            .iter()
            .flat_map(|it| &it.equalities)
            .map(|it| &**it)
            .unique_by(|it| &it.0.location);
        let (files, mut keys) = (files.collect_vec(), Self::default());
        if files.iter().map(|it| it.0.rows).fold(0, u64::saturating_add) > MAX_KEYS {
            return Err(unsupported("more than 10 million equality deletes"));
        }
        for (number, (file, ids)) in (0..).zip(files) {
            let columns = columns(table, ids).map_err(|it| it.context(&file.location))?;
            let mut rows = table.open(file.clone(), &columns).await?;
            while let Some(rows) = rows.try_next().await? {
                keys.listed.extend(fingerprints(&rows)?.into_iter().map(|print| (print, number)));
            }
            keys.files.insert(file.location.clone(), (number, columns));
        }
        keys.listed.sort_unstable();
        Ok(keys)
    }

    /// The rows of a task's file that its equality deletes remove.
    pub async fn matches(&self, table: &Table, task: &Task) -> Result<RoaringBitmap> {
        let mut by_columns = BTreeMap::<_, HashSet<_>>::new();
        for (number, columns) in task.equalities.iter().map(|it| &self.files[&it.0.location]) {
            by_columns.entry(columns).or_default().insert(*number);
        }
        let mut deleted = RoaringBitmap::new();
        for (columns, applying) in by_columns {
            let (mut rows, mut row) = (table.open(task.file.clone(), columns).await?, 0u64);
            while let Some(rows) = rows.try_next().await? {
                for print in fingerprints(&rows)? {
                    let from = &self.listed[self.listed.partition_point(|it| it.0 < print)..];
                    if from.iter().take_while(|it| it.0 == print).any(|it| applying.contains(&it.1))
                    {
                        deleted.insert(position(row)?);
                    }
                    row += 1;
                }
            }
        }
        Ok(deleted)
    }
}

fn columns(table: &Table, ids: &[i32]) -> Result<Vec<usize>> {
    if ids.is_empty() {
        return Err(Error::data("its equality deletes name no column"));
    }
    let fields = table.metadata().current_schema().as_struct().fields();
    let columns = ids.iter().map(|id| fields.iter().position(|it| it.id == *id));
    let columns = columns.collect::<Option<_>>();
    columns.ok_or_else(|| unsupported("equality deletes by a nested or dropped column"))
}
