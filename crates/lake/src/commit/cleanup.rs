//! Keeps a table's history bounded, and deletes the files that only its past refers to.
//!
//! Snapshots expire from the oldest on, and only while the history is a single line. A file that
//! the oldest remaining snapshot doesn't need is then needed by none. Nothing is deleted before the
//! commit that drops it has landed, nor outside the table's own folder.

use std::collections::{HashMap, HashSet};

use freshet_core::Result;
use freshet_core::time::{Micros, micros};
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::TableUpdate;
use iceberg::spec::{
    ManifestEntry, ManifestFile, ManifestStatus, SnapshotRef, TableMetadataBuildResult,
};

use crate::TableOptions;
use crate::deletes::vector;
use crate::io::CONCURRENCY;
use crate::options::DELETE_OLD_METADATA;
use crate::sink::is_stamped;
use crate::table::Version;

/// Bounds the time that one commit spends on cleaning.
const MAX_EXPIRED: usize = 200;

/// What a commit makes unreachable.
#[derive(Default)]
pub(super) struct Garbage {
    /// Oldest first.
    expired: Vec<SnapshotRef>,
    oldest_kept: Option<SnapshotRef>,
    metadata_files: Vec<String>,
}

impl Garbage {
    /// A table that doesn't state both limits, as another engine's may not, keeps everything.
    pub fn expiring(table: &Version, options: &TableOptions, now: Micros) -> Self {
        let (Some(count), Some(age)) = (options.keep_snapshots, options.keep_snapshots_for) else {
            return Self::default();
        };
        let metadata = &table.metadata;
        let parent = |it: &&SnapshotRef| metadata.snapshot_by_id(it.parent_snapshot_id()?);
        let line = std::iter::successors(metadata.current_snapshot(), parent);
        let mut line: Vec<_> = line.take(metadata.snapshots().len()).cloned().collect();
        if line.len() < metadata.snapshots().len() {
            return Self::default();
        }
        line.reverse();
        let Ok(refs) = table.refs() else { return Self::default() };
        let named: HashSet<_> = refs.values().map(|it| it.snapshot_id).collect();
        let cutoff_ms = now.saturating_sub(micros(age.0)) / 1000;
        // A snapshot's age counts from when it stopped being the one that readers start from.
        let has_expired = |pair: &&[SnapshotRef]| {
            pair[1].timestamp_ms() <= cutoff_ms && !named.contains(&pair[0].snapshot_id())
        };
        let spare = line.len().saturating_sub(count as usize).min(MAX_EXPIRED);
        let due = line.windows(2).take(spare).take_while(has_expired).count();
        let oldest_kept = line.get(due).filter(|_| due > 0).cloned();
        line.truncate(due);
        Self { expired: line, oldest_kept, metadata_files: Vec::new() }
    }

    pub fn updates(&self) -> Option<TableUpdate> {
        let snapshot_ids: Vec<_> = self.expired.iter().map(|it| it.snapshot_id()).collect();
        (!snapshot_ids.is_empty()).then_some(TableUpdate::RemoveSnapshots { snapshot_ids })
    }

    /// Adds the metadata files that have dropped out of the log.
    pub fn add_metadata(&mut self, next: &TableMetadataBuildResult) {
        if next.metadata.properties().get(DELETE_OLD_METADATA).is_some_and(|it| it == "true") {
            let files = next.expired_metadata_logs.iter().map(|it| it.metadata_file.clone());
            self.metadata_files.extend(files);
        }
    }

    pub async fn delete(mut self, table: &Version) {
        let mut files = std::mem::take(&mut self.metadata_files);
        match self.snapshot_files(table).await {
            Ok(more) => files.extend(more),
            Err(error) => tracing::debug!(%error, "some files of expired snapshots are left"),
        }
        discard(table, files).await;
    }

    async fn snapshot_files(&self, table: &Version) -> Result<Vec<String>> {
        let Some(oldest_kept) = &self.oldest_kept else { return Ok(Vec::new()) };
        let mut unused = manifests_of(table, &self.expired).await?;
        let kept = table.manifests(oldest_kept).await?;
        // The files that these snapshots removed were last seen by their parents, which are gone.
        // Only our own removals are final: another engine may add the same file again.
        let removers = self.expired.iter().skip(1).chain([oldest_kept]).filter(|it| is_stamped(it));
        let removers: HashSet<_> = removers.map(|it| it.snapshot_id()).collect();
        let mut files = Vec::new();
        for file in unused.values().chain(&kept) {
            if file.has_deleted_files() && removers.contains(&file.added_snapshot_id) {
                let manifest = table.manifest(file).await?;
                let entries = manifest.entries().iter();
                let removed = entries.filter(|it| it.status() == ManifestStatus::Deleted);
                let removed = removed.filter(|it| !may_share_its_file(it));
                files.extend(removed.map(|it| it.file_path().to_owned()));
            }
        }
        kept.iter().for_each(|it| _ = unused.remove(&it.manifest_path));
        files.extend(unused.into_keys());
        files.extend(self.expired.iter().map(|it| it.manifest_list().to_owned()));
        Ok(files)
    }
}

/// Another engine's deletion vector may lie beside others that are still in use.
fn may_share_its_file(entry: &ManifestEntry) -> bool {
    entry.data_file().content_offset().is_some() && !entry.file_path().ends_with(vector::SUFFIX)
}

/// Deletes every file that a dropped table refers to. Its folder may be shared, as with a new
/// table of the same name.
pub(crate) async fn delete_table(table: &Version) -> Result<()> {
    let metadata = &table.metadata;
    let snapshots: Vec<_> = metadata.snapshots().cloned().collect();
    let mut files = HashSet::from([table.location.clone()]);
    for (location, manifest) in manifests_of(table, &snapshots).await? {
        let manifest = table.manifest(&manifest).await?;
        files.extend(manifest.entries().iter().map(|it| it.file_path().to_owned()));
        files.insert(location);
    }
    files.extend(snapshots.iter().map(|it| it.manifest_list().to_owned()));
    files.extend(metadata.metadata_log().iter().map(|it| it.metadata_file.clone()));
    files.extend(metadata.statistics_iter().map(|it| it.statistics_path.clone()));
    discard(table, Vec::from_iter(files)).await;
    Ok(())
}

async fn manifests_of(
    table: &Version,
    snapshots: &[SnapshotRef],
) -> Result<HashMap<String, ManifestFile>> {
    let lists: Vec<_> = snapshots.iter().map(|snapshot| table.manifests(snapshot)).collect();
    let mut lists = stream::iter(lists).buffer_unordered(CONCURRENCY);
    let mut manifests = HashMap::new();
    while let Some(list) = lists.try_next().await? {
        manifests.extend(list.into_iter().map(|it| (it.manifest_path.clone(), it)));
    }
    Ok(manifests)
}

async fn discard(table: &Version, mut files: Vec<String>) {
    // Iceberg's mark for a table that shares its files with another.
    if table.property("gc.enabled").is_some_and(|it| it.eq_ignore_ascii_case("false")) {
        return;
    }
    let folder = format!("{}/", table.metadata.location());
    files.retain(|file| file.starts_with(&folder) && !file[folder.len() - 1..].contains("/../"));
    table.files.discard(files).await;
}
