//! Keeps a table's history bounded, and deletes the files that only its past refers to.
//!
//! Snapshots expire from the oldest on, and only while all branches are one line. A file that
//! the oldest remaining snapshot doesn't need is then needed by none, but for tags and strays: those stay
//! behind while the line moves on. Nothing is deleted before the commit that drops it has landed, nor
//! outside the table's own folder.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use freshet_core::Result;
use freshet_core::time::{Micros, micros};
use futures::future::try_join;
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::TableUpdate;
use iceberg::spec::{
    ManifestEntry, ManifestFile, ManifestStatus, SnapshotRef, TableMetadata,
    TableMetadataBuildResult,
};
use itertools::{Either, Itertools};

use crate::deletes::vector;
use crate::io::CONCURRENCY;
use crate::options::DELETE_OLD_METADATA;
use crate::sink::is_stamped;
use crate::table::Version;
use crate::{Lake, TableOptions};

/// Bounds the time that one commit spends on cleaning.
const MAX_EXPIRED: usize = 200;
/// Snapshots outside the line that no tag holds, as a rollback leaves them. Each is read at every commit.
const MAX_STRAYS: usize = 16;
/// How long the rows of a snapshot stay readable, if it expires early because there are too many.
const GRACE: Duration = Duration::from_secs(600);

/// What a commit makes unreachable.
#[derive(Default)]
pub(crate) struct Garbage {
    /// Oldest first.
    expired: Vec<SnapshotRef>,
    oldest_kept: Option<SnapshotRef>,
    /// Until then, the files that the expired ones read are left to the queries that began on them.
    readable_until: Micros,
    /// Those that are tagged, and outside the line from now on.
    pinned: Vec<SnapshotRef>,
    /// Those that go out of turn.
    dropped: Vec<SnapshotRef>,
    metadata_files: Vec<String>,
}

impl Garbage {
    /// A table that doesn't state both limits, as another engine's may not, keeps everything.
    pub fn expiring(table: &Version, options: &TableOptions, now: Micros) -> Self {
        let (Some(count), Some(age)) = (options.keep_snapshots, options.keep_snapshots_for) else {
            return Self::default();
        };
        let metadata = &table.metadata;
        let Ok(refs) = table.refs() else { return Self::default() };
        let mut line: Vec<_> = table.ancestry(metadata.current_snapshot_id()).cloned().collect();
        let (mut pins, named): (HashSet<_>, HashSet<_>) =
            refs.values().partition_map(|it| match it.is_branch() {
                true => Either::Right(it.snapshot_id),
                false => Either::Left(it.snapshot_id),
            });
        let in_line = HashSet::<_>::from_iter(line.iter().map(|it| it.snapshot_id()));
        let strays = metadata
            .snapshots()
            .map(|it| it.snapshot_id())
            .filter(|it| !in_line.contains(it) && !pins.contains(it))
            .collect_vec();
        if strays.len() > MAX_STRAYS || !named.is_subset(&in_line) {
            return Self::default();
        }
        pins.extend(strays);
        line.reverse();
        let cutoff_ms = now.saturating_sub(micros(age.0)) / 1000;
        // A snapshot's age counts from when it stopped being the one that readers start from.
        let excess = options.max_snapshots.map_or(0, |it| line.len().saturating_sub(it as usize));
        let has_expired = |(nth, pair): &(usize, &[SnapshotRef])| {
            (*nth < excess || pair[1].timestamp_ms() <= cutoff_ms)
                && !named.contains(&pair[0].snapshot_id())
        };
        let spare = line.len().saturating_sub(count as usize).min(MAX_EXPIRED);
        let due = line.windows(2).enumerate().take(spare).take_while(has_expired).count();
        let replaced = line.get(due).map_or(0, |it| it.timestamp_ms().saturating_mul(1000));
        let readable_until = replaced.saturating_add(micros(age.0.min(GRACE)));
        let oldest_kept = line.get(due).filter(|_| due > 0).cloned();
        let kept: HashSet<_> = line.drain(due..).map(|it| it.snapshot_id()).collect();
        let pinned = pins.difference(&kept).filter_map(|it| metadata.snapshot_by_id(*it));
        Self {
            expired: line,
            oldest_kept,
            readable_until,
            pinned: pinned.cloned().collect(),
            ..Self::default()
        }
    }

    pub fn dropping(dropped: Vec<SnapshotRef>) -> Self {
        Self { dropped, ..Self::default() }
    }

    fn gone(&self) -> impl Iterator<Item = &SnapshotRef> {
        self.expired.iter().filter(|it| !self.pinned.contains(it)).chain(&self.dropped)
    }

    pub fn updates(&self, table: &TableMetadata) -> Vec<TableUpdate> {
        let (snapshot_ids, mut updates) =
            (Vec::from_iter(self.gone().map(|it| it.snapshot_id())), Vec::new());
        for &snapshot_id in &snapshot_ids {
            let (whole, parts) = (
                table.statistics_for_snapshot(snapshot_id),
                table.partition_statistics_for_snapshot(snapshot_id),
            );
            updates.extend(whole.map(|_| TableUpdate::RemoveStatistics { snapshot_id }));
            updates.extend(parts.map(|_| TableUpdate::RemovePartitionStatistics { snapshot_id }));
        }
        updates.extend(
            (!snapshot_ids.is_empty()).then_some(TableUpdate::RemoveSnapshots { snapshot_ids }),
        );
        updates
    }

    /// Adds the metadata files that have dropped out of the log.
    pub fn add_metadata(&mut self, next: &TableMetadataBuildResult) {
        if next.metadata.properties().get(DELETE_OLD_METADATA).is_some_and(|it| it == "true") {
            let files = next.expired_metadata_logs.iter().map(|it| it.metadata_file.clone());
            self.metadata_files.extend(files);
        }
    }

    pub async fn delete(mut self, lake: &Lake, table: &Version) {
        // A catalog may have kept what it was asked to remove.
        if self.gone().any(|it| table.metadata.snapshot_by_id(it.snapshot_id()).is_some()) {
            return;
        }
        let mut files = std::mem::take(&mut self.metadata_files);
        match try_join(self.snapshot_files(table), only_of(table, &self.dropped)).await {
            Ok((expired, dropped)) => {
                let (lists, rows): (Vec<_>, _) =
                    expired.into_iter().partition(|it| it.ends_with(".avro"));
                let rows =
                    lake.writing.condemn(&table.name, rows, self.readable_until, lake.clock.now());
                files.extend([lists, rows, dropped].concat());
            }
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
        let pinned_until = self.pinned.iter().map(|it| it.sequence_number()).max();
        let (mut files, mut may_be_pinned) = (Vec::new(), false);
        for file in unused.values().chain(&kept) {
            if file.has_deleted_files() && removers.contains(&file.added_snapshot_id) {
                let manifest = table.manifest(file).await?;
                let entries = manifest.entries().iter();
                let removed = entries.filter(|it| it.status() == ManifestStatus::Deleted);
                let removed = removed.filter(|it| !may_share_its_file(it));
                for entry in removed {
                    may_be_pinned |=
                        pinned_until.is_some() && entry.sequence_number <= pinned_until;
                    files.push(entry.file_path().to_owned());
                }
            }
        }
        let pinned = manifests_of(table, &self.pinned).await?;
        if may_be_pinned {
            let held = files_in(table, pinned.values(), |it| it.is_alive()).await?;
            files.retain(|it| !held.contains(it));
        }
        kept.iter().chain(pinned.values()).for_each(|it| _ = unused.remove(&it.manifest_path));
        files.extend(unused.into_keys());
        files.extend(self.gone().map(|it| it.manifest_list().to_owned()));
        Ok(files)
    }
}

/// The files that these snapshots have, and none of the table's others.
pub(crate) async fn only_of(table: &Version, dropped: &[SnapshotRef]) -> Result<Vec<String>> {
    if dropped.is_empty() {
        return Ok(Vec::new());
    }
    let gone = HashSet::<_>::from_iter(dropped.iter().map(|it| it.snapshot_id()));
    let kept = table.metadata.snapshots().filter(|it| !gone.contains(&it.snapshot_id()));
    let kept = manifests_of(table, &kept.cloned().collect_vec()).await?;
    let mut unused = manifests_of(table, dropped).await?;
    unused.retain(|it, _| !kept.contains_key(it));
    let held = files_in(table, kept.values(), |it| it.is_alive()).await?;
    let held = HashSet::<_>::from_iter(held.iter().map(|it| file_name(it)));
    let mut files = Vec::from_iter(files_in(table, unused.values(), |it| it.is_alive()).await?);
    files.retain(|it| !held.contains(file_name(it)));
    files.extend(unused.into_keys().chain(dropped.iter().map(|it| it.manifest_list().to_owned())));
    Ok(files)
}

/// Files that must stay are known by this alone, since one location has many spellings.
pub(crate) fn file_name(location: &str) -> &str {
    location.rsplit('/').next().unwrap_or(location)
}

/// The paths of the chosen entries.
pub(crate) async fn files_in<'a>(
    table: &Version,
    manifests: impl Iterator<Item = &'a ManifestFile>,
    is_chosen: fn(&ManifestEntry) -> bool,
) -> Result<HashSet<String>> {
    let mut files = HashSet::new();
    let mut manifests = stream::iter(manifests.map(|it| table.manifest(it)).collect_vec())
        .buffer_unordered(CONCURRENCY);
    while let Some(manifest) = manifests.try_next().await? {
        let chosen = manifest.entries().iter().filter(|it| is_chosen(it));
        files.extend(chosen.map(|it| it.file_path().to_owned()));
    }
    Ok(files)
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
    let manifests = manifests_of(table, &snapshots).await?;
    let mut files = files_in(table, manifests.values(), |_| true).await?;
    files.extend(manifests.into_keys().chain([table.location.clone()]));
    files.extend(snapshots.iter().map(|it| it.manifest_list().to_owned()));
    files.extend(metadata.metadata_log().iter().map(|it| it.metadata_file.clone()));
    files.extend(metadata.statistics_iter().map(|it| it.statistics_path.clone()));
    discard(table, Vec::from_iter(files)).await;
    Ok(())
}

pub(crate) async fn manifests_of(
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
    files.retain(|it| may_delete(table, it));
    table.files.discard(files).await;
}

/// By Iceberg's mark for a table that shares its files with another.
pub(crate) fn shares_files(table: &Version) -> bool {
    table.property("gc.enabled").is_some_and(|it| it.eq_ignore_ascii_case("false"))
}

pub(crate) fn may_delete(table: &Version, file: &str) -> bool {
    let rest = file.strip_prefix(table.metadata.location());
    !shares_files(table) && rest.is_some_and(|it| it.starts_with('/') && !it.contains("/../"))
}
