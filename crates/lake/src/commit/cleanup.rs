//! Keeps a table's history bounded, and deletes the files that only its past refers to.
//!
//! Snapshots expire from the oldest on, and only while the history is a single line. A file that
//! the oldest remaining snapshot doesn't need is then needed by none, but for pinned ones: those stay
//! behind while the line moves on. Nothing is deleted before the commit that drops it has landed, nor
//! outside the table's own folder.

use std::collections::{HashMap, HashSet};

use freshet_core::Result;
use freshet_core::time::{Micros, micros};
use futures::future::try_join;
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::TableUpdate;
use iceberg::spec::{
    ManifestEntry, ManifestFile, ManifestStatus, SnapshotRef, TableMetadataBuildResult,
};
use itertools::{Either, Itertools};

use crate::TableOptions;
use crate::deletes::vector;
use crate::io::CONCURRENCY;
use crate::options::DELETE_OLD_METADATA;
use crate::pin::is_pin;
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
    /// Those that are pinned, and outside the line from now on.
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
        // A tag that a rollback has left outside the line is kept as a pin is.
        let (pins, named): (HashSet<_>, HashSet<_>) = refs.iter().partition_map(|(name, it)| {
            let is_aside =
                || !it.is_branch() && !line.iter().any(|own| own.snapshot_id() == it.snapshot_id);
            if is_pin(name) || is_aside() {
                Either::Left(it.snapshot_id)
            } else {
                Either::Right(it.snapshot_id)
            }
        });
        let known: HashSet<_> =
            line.iter().map(|it| it.snapshot_id()).chain(pins.clone()).collect();
        if known.len() < metadata.snapshots().len() {
            return Self::default();
        }
        line.reverse();
        let cutoff_ms = now.saturating_sub(micros(age.0)) / 1000;
        // A snapshot's age counts from when it stopped being the one that readers start from.
        let has_expired = |pair: &&[SnapshotRef]| {
            pair[1].timestamp_ms() <= cutoff_ms && !named.contains(&pair[0].snapshot_id())
        };
        let spare = line.len().saturating_sub(count as usize).min(MAX_EXPIRED);
        let due = line.windows(2).take(spare).take_while(has_expired).count();
        let oldest_kept = line.get(due).filter(|_| due > 0).cloned();
        let kept: HashSet<_> = line.drain(due..).map(|it| it.snapshot_id()).collect();
        let pinned = pins.difference(&kept).filter_map(|it| metadata.snapshot_by_id(*it));
        Self { expired: line, oldest_kept, pinned: pinned.cloned().collect(), ..Self::default() }
    }

    pub fn dropping(dropped: Vec<SnapshotRef>) -> Self {
        Self { dropped, ..Self::default() }
    }

    fn gone(&self) -> impl Iterator<Item = &SnapshotRef> {
        self.expired.iter().filter(|it| !self.pinned.contains(it)).chain(&self.dropped)
    }

    pub fn updates(&self) -> Option<TableUpdate> {
        let snapshot_ids: Vec<_> = self.gone().map(|it| it.snapshot_id()).collect();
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
        match try_join(self.snapshot_files(table), self.dropped_files(table)).await {
            Ok((expired, dropped)) => files.extend(expired.into_iter().chain(dropped)),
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

    /// `table` no longer has the dropped snapshots.
    async fn dropped_files(&self, table: &Version) -> Result<Vec<String>> {
        if self.dropped.is_empty() {
            return Ok(Vec::new());
        }
        let kept =
            manifests_of(table, &Vec::from_iter(table.metadata.snapshots().cloned())).await?;
        let mut unused = manifests_of(table, &self.dropped).await?;
        unused.retain(|it, _| !kept.contains_key(it));
        let held = files_in(table, kept.values(), |it| it.is_alive()).await?;
        let own = files_in(table, unused.values(), |it| !may_share_its_file(it)).await?;
        let lists = self.dropped.iter().map(|it| it.manifest_list().to_owned());
        Ok(own.difference(&held).cloned().chain(unused.into_keys()).chain(lists).collect())
    }
}

/// The paths of the chosen entries.
async fn files_in<'a>(
    table: &Version,
    manifests: impl Iterator<Item = &'a ManifestFile>,
    is_chosen: fn(&ManifestEntry) -> bool,
) -> Result<HashSet<String>> {
    let mut files = HashSet::new();
    for manifest in Vec::from_iter(manifests) {
        let manifest = table.manifest(manifest).await?;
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
