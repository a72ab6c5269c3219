//! How a table is doing. A cheap look reads one list of manifests, and a deep one all of those.

use freshet_core::Result;
use freshet_core::time::Micros;
use iceberg::spec::{ManifestContentType, ManifestFile, SnapshotRef};
use itertools::Itertools;

use super::plan::{Extent, Policy, candidates};
use crate::Table;
use crate::inventory::{self, Inventory};

const HOUR_MS: i64 = 3_600_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    pub data_files: u64,
    pub delete_files: u64,
    /// Of its data files, deleted ones included.
    pub rows: u64,
    /// Of its delete files. Another engine's may name a row twice, or many at once.
    pub deleted_rows: u64,
    /// If its last writer has counted them.
    pub bytes: Option<u64>,
    pub manifests: u64,
    pub snapshots: u64,
    pub oldest_snapshot: Option<Micros>,
    pub last_commit: Option<Micros>,
    /// Over the last hour, as far back as its snapshots go.
    pub commits_last_hour: u64,
    pub files_gained_last_hour: Option<i64>,
    pub bytes_gained_last_hour: Option<i64>,
}

/// What only the manifests tell.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sizes {
    pub partitions: u64,
    /// Under a quarter of the table's target.
    pub small_files: u64,
    pub median_file_bytes: u64,
    pub largest_file_bytes: u64,
    /// How many data files `OPTIMIZE` would rewrite.
    pub untidy_files: u64,
    /// How many of those are past the table's thresholds.
    pub due_files: u64,
}

impl Table {
    pub async fn health(&self, now: Micros) -> Result<Health> {
        let (metadata, manifests) = (self.metadata(), self.version.current_manifests().await?);
        let sum = |content, count: fn(&ManifestFile) -> Option<u64>| {
            manifests
                .iter()
                .filter(|it| it.content == content)
                .filter_map(count)
                .fold(0, u64::saturating_add)
        };
        let files = |it: &ManifestFile| {
            Some(u64::from(it.added_files_count?) + u64::from(it.existing_files_count?))
        };
        let rows = |it: &ManifestFile| it.added_rows_count?.checked_add(it.existing_rows_count?);
        let line = self.version.ancestry(metadata.current_snapshot_id()).collect_vec();
        let recent = line.iter().take_while(|it| it.timestamp_ms() > now / 1000 - HOUR_MS).count();
        let total = |it: &SnapshotRef, key: &str| {
            it.summary().additional_properties.get(key)?.parse::<i64>().ok()
        };
        let gained = |key| {
            let before = match (line.get(recent), line.last()?) {
                (None, first) if first.parent_snapshot_id().is_none() => 0,
                (earlier, first) => total(earlier.unwrap_or(first), key)?,
            };
            total(line.first()?, key)?.checked_sub(before)
        };
        Ok(Health {
            data_files: sum(ManifestContentType::Data, files),
            delete_files: sum(ManifestContentType::Deletes, files),
            rows: sum(ManifestContentType::Data, rows),
            deleted_rows: sum(ManifestContentType::Deletes, rows),
            bytes: line
                .first()
                .map_or(Some(0), |it| total(it, "total-files-size")?.try_into().ok()),
            manifests: manifests.len() as u64,
            snapshots: metadata.snapshots().len() as u64,
            oldest_snapshot: metadata
                .snapshots()
                .map(|it| it.timestamp_ms().saturating_mul(1000))
                .min(),
            last_commit: line.first().map(|it| it.timestamp_ms().saturating_mul(1000)),
            commits_last_hour: recent as u64,
            files_gained_last_hour: gained("total-data-files"),
            bytes_gained_last_hour: gained("total-files-size"),
        })
    }

    pub async fn sizes(&self) -> Result<Sizes> {
        let manifests = inventory::read(&self.version).await?;
        let (inventory, policy) = (Inventory::new(&manifests), Policy::of(&self.options()));
        let chosen = |extent| {
            policy.groups(&candidates(&self.version, &inventory, extent), extent).concat().len()
                as u64
        };
        let bytes = inventory
            .data
            .iter()
            .map(|it| it.listed.file().file_size_in_bytes())
            .sorted()
            .collect_vec();
        Ok(Sizes {
            partitions: inventory.data.iter().map(|it| it.listed.partition()).unique().count()
                as u64,
            small_files: bytes.iter().filter(|it| policy.is_small(**it)).count() as u64,
            median_file_bytes: bytes.get(bytes.len() / 2).copied().unwrap_or_default(),
            largest_file_bytes: bytes.last().copied().unwrap_or_default(),
            untidy_files: chosen(Extent::Untidy),
            due_files: chosen(Extent::Due),
        })
    }
}
