//! Puts rewritten files in the place of their sources, in a table that others have written since.
//!
//! No change of its rows makes that fail. A row that has been deleted from a source meanwhile is deleted from
//! the new file too, in the same snapshot. So are all rows of a source that is gone, since whoever took
//! it away has put its live rows elsewhere.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use freshet_core::sink::Stamp;
use freshet_core::{Cause, Error, Result};
use iceberg::spec::DataFile;
use itertools::Itertools;
use parking_lot::Mutex;
use roaring::RoaringBitmap;
use uuid::Uuid;

use crate::commit::{Change, NewSnapshot, Proposal, packed};
use crate::inventory::{self, Inventory, Listed};
use crate::pin::note_rewrite;
use crate::shape::Layout;
use crate::sink::{check_writable, find_layout, stamp_on, summary};
use crate::table::Version;
use crate::upsert::Edit;
use crate::write::Trail;
use crate::{IndirectFile, Lake, Table, deletes};

pub(super) struct Rewritten {
    /// With the deletes that they had.
    pub sources: Vec<IndirectFile>,
    pub files: Vec<DataFile>,
    pub trail: Trail,
}

impl Rewritten {
    pub fn locations(&self) -> Vec<String> {
        self.files.iter().map(|it| it.file_path().into()).collect()
    }

    pub fn check(&self) -> Result<()> {
        let read: u64 = self.sources.iter().map(|it| it.stored.rows - it.deleted.len()).sum();
        match self.files.iter().map(DataFile::record_count).sum::<u64>() {
            written if written == read => Ok(()),
            written => Err(Error::internal(format!("{read} rows were rewritten as {written}"))),
        }
    }

    /// What must be deleted of each new file, given what is deleted `now` of the sources that are left.
    /// `None` if none is left, or if a rollback has brought back rows that were left out.
    fn lost_rows(
        &self,
        now: &HashMap<String, Arc<RoaringBitmap>>,
    ) -> Result<Option<Vec<RoaringBitmap>>> {
        let lost = |source: &IndirectFile| match now.get(&source.stored.location) {
            Some(deleted) => {
                deleted.is_superset(&source.deleted).then(|| &**deleted - &*source.deleted)
            }
            None => Some(source.live()),
        };
        match self.sources.iter().map(lost).collect::<Option<Vec<_>>>() {
            _ if !self.sources.iter().any(|it| now.contains_key(&it.stored.location)) => Ok(None),
            Some(lost) if lost.iter().all(RoaringBitmap::is_empty) => {
                Ok(Some(vec![RoaringBitmap::new(); self.files.len()]))
            }
            lost => lost.map(|it| self.trail.follow(&it, &self.files)).transpose(),
        }
    }
}

struct Landing<'a> {
    lake: &'a Lake,
    read: &'a Version,
    jobs: Arc<[Rewritten]>,
    stamp: Stamp,
    /// The new files that some attempt has had, and that may so have landed.
    proposed: Mutex<HashSet<String>>,
}

/// Blocks.
pub(super) fn land(lake: &Lake, read: &Table, jobs: Vec<Rewritten>) -> Result<()> {
    let stamp = Stamp { uuid: Uuid::new_v4(), checkpoint: 1 };
    let landing =
        Landing { lake, read: &read.version, jobs: jobs.into(), stamp, proposed: Mutex::default() };
    let landed = read.wait(lake.commit(read.name(), &landing));
    let proposed = landing.proposed.into_inner();
    let unused =
        landing.jobs.iter().flat_map(Rewritten::locations).filter(|it| !proposed.contains(it));
    read.wait(read.version.files.discard(unused));
    landed.map(drop)
}

impl Landing<'_> {
    /// What is deleted of each source that the table still has.
    async fn sources(&self, table: &Version) -> Result<HashMap<String, Arc<RoaringBitmap>>> {
        let mut files = self.jobs.iter().flat_map(|it| it.sources.clone()).collect_vec();
        if table.metadata.current_snapshot_id() != self.read.metadata.current_snapshot_id() {
            let locations = files.iter().map(|it| it.stored.location.as_str()).collect();
            files = Table::new(table.clone())?.files_at(&[], &locations).await?;
        }
        Ok(files.into_iter().map(|it| (it.stored.location, it.deleted)).collect())
    }
}

#[async_trait]
impl Change for Landing<'_> {
    async fn propose(&self, table: &Version, drafts: &mut Vec<String>) -> Result<Option<Proposal>> {
        let metadata = &*table.metadata;
        if metadata.uuid() != self.read.metadata.uuid()
            || metadata.snapshots().any(|it| stamp_on(it) == Some(self.stamp))
        {
            return Ok(None);
        }
        check_writable(table)?;
        let layout = find_layout(metadata, &Layout::of(&self.read.metadata))
            .ok()
            .filter(|_| keeps_columns(self.read, table));
        let layout = layout.ok_or_else(|| {
            Error::failed("its columns were changed meanwhile").because(Cause::Conflict)
        })?;
        let (now, jobs) = (self.sources(table).await?, self.jobs.clone());
        let lost = tokio::task::spawn_blocking(move || {
            jobs.iter().map(|it| it.lost_rows(&now)).collect::<Result<Vec<_>>>()
        });
        let (lost, manifests) = (lost.await??, inventory::read(table).await?);
        let (inventory, mut edit) = (Inventory::new(&manifests), Edit::default());
        let (mut added, mut marks, mut replaced) = (Vec::new(), Vec::new(), HashSet::new());
        for (job, lost) in self.jobs.iter().zip(lost) {
            let Some(lost) = lost else { continue };
            replaced.extend(
                job.sources
                    .iter()
                    .filter_map(|it| inventory.by_location.get(&*it.stored.location).copied()),
            );
            for (file, rows) in
                job.files.iter().zip(lost).filter(|it| it.1.len() < it.0.record_count())
            {
                added.push(file.clone());
                if !rows.is_empty() {
                    let (mark, bytes) =
                        deletes::encode(metadata, file, layout.spec.spec_id(), &rows)?;
                    drafts.push(mark.file_path().into());
                    table.files.open(mark.file_path())?.put("", bytes).await?;
                    marks.push(mark);
                }
            }
        }
        replaced.iter().for_each(|it| edit.remove_data(&inventory.data[*it]));
        let left = (0..inventory.data.len())
            .filter(|it| !replaced.contains(it))
            .map(|it| inventory.data[it].listed);
        spent(&inventory.shared, left)
            .iter()
            .chain(&inventory.dangling)
            .for_each(|it| edit.remove(it));
        // A rewrite leaves two manifests of a kind, its old files' and its new ones', which is no reason for another.
        if edit.is_empty()
            && packed(&table.current_manifests().await?).iter().all(|it| it.len() <= 2)
        {
            return Ok(None);
        }
        self.proposed.lock().extend(added.iter().map(|it| it.file_path().to_owned()));
        let mut snapshot = NewSnapshot::begin(table, metadata, drafts).await?;
        snapshot.rewrite_all(&edit).await?;
        snapshot.add(&layout, added).await?;
        snapshot.add(&layout, marks).await?;
        let mut summary = summary(None, self.stamp);
        note_rewrite(table, &mut summary);
        snapshot.finish(summary, self.lake.clock.now()).await.map(Some)
    }
}

/// Whether each column that the table has `now` was read, or has been added since.
fn keeps_columns(read: &Version, now: &Version) -> bool {
    let (old, last) = (read.metadata.current_schema(), read.metadata.last_column_id());
    now.metadata
        .current_schema()
        .field_id_to_name_map()
        .keys()
        .all(|id| *id > last || old.field_by_id(*id).is_some())
}

/// Those of the `shared` delete files that apply to none of the data files that are `left`.
fn spent<'a>(shared: &[Listed<'a>], left: impl Iterator<Item = Listed<'a>>) -> Vec<Listed<'a>> {
    let oldest = left.flat_map(|it| [(None, it.sequence()), (Some(it.partition()), it.sequence())]);
    let oldest = oldest.into_grouping_map().min();
    shared
        .iter()
        .copied()
        .filter(|it| oldest.get(&it.reach()).is_none_or(|first| *first > it.applies_until()))
        .collect()
}
