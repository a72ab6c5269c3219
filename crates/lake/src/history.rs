//! A table as it was, and what its metadata says of itself.

use std::sync::Arc;

use freshet_core::time::{Micros, display};
use freshet_core::{Cause, Error, Result, did_you_mean};
use iceberg::TableUpdate;
use iceberg::spec::{
    DataFile, MAIN_BRANCH, ManifestFile, NestedFieldRef, PartitionField, SnapshotReference,
    SnapshotRetention, TableMetadataBuilder,
};
use itertools::Itertools;

use crate::Table;
use crate::commit::{apply, set_unsorted};
use crate::io::explain;

/// A branch or a tag.
pub struct Reference {
    pub name: String,
    pub is_branch: bool,
    pub snapshot: i64,
}

/// A data file or a delete file.
pub struct FileEntry {
    pub file: DataFile,
    pub spec_id: i32,
    /// Like `ts_day=2026-03-01/id_bucket=3`.
    pub partition: String,
    pub sequence_number: Option<i64>,
}

impl Table {
    /// By the name of a tag or a branch, or by a snapshot's id. A branch has the table's present columns.
    pub fn at_version(&self, version: &str) -> Result<Self> {
        let refs = self.version.refs()?;
        if let Some(named) = refs.get(version).or_else(|| refs.get(&version.to_lowercase())) {
            return self.at(named.snapshot_id, !named.is_branch());
        }
        let id = version.parse().map_err(|_| {
            let error = Error::invalid(format!("{} has no tag or branch `{version}`", self.name()));
            error.or_help(did_you_mean(version, refs.keys())).because(Cause::Missing)
        });
        self.at(id?, true)
    }

    pub fn at_time(&self, time: Micros) -> Result<Self> {
        let log = self.metadata().history();
        let Some(entry) = log.iter().rfind(|it| it.timestamp_ms <= time.div_euclid(1000)) else {
            let first = log
                .first()
                .map(|it| format!("its history begins at {}", display(it.timestamp_ms * 1000)));
            let error = Error::invalid(format!(
                "{} has no snapshot from {} or before",
                self.name(),
                display(time)
            ));
            return Err(error.or_help(first).because(Cause::Missing));
        };
        self.at(entry.snapshot_id, true)
    }

    pub(crate) fn at(&self, snapshot: i64, has_own_columns: bool) -> Result<Self> {
        let schema =
            self.metadata().snapshot_by_id(snapshot).map(|it| it.schema_id()).ok_or_else(|| {
                Error::invalid(format!(
                    "{} has no snapshot {snapshot}; it may have expired",
                    self.name()
                ))
                .with_help(format!("the table \"{}$snapshots\" lists them", self.name().name))
                .because(Cause::Missing)
            })?;
        let reference =
            SnapshotReference::new(snapshot, SnapshotRetention::branch(None, None, None));
        let mut updates =
            vec![TableUpdate::SetSnapshotRef { ref_name: MAIN_BRANCH.into(), reference }];
        if let Some(schema_id) =
            schema.filter(|it| has_own_columns && *it != self.metadata().current_schema_id())
        {
            // The present partitioning and order may name columns that it lacks, and no reader needs them.
            let spec_id = TableMetadataBuilder::LAST_ADDED;
            updates.push(TableUpdate::SetCurrentSchema { schema_id });
            updates.push(TableUpdate::AddSpec { spec: Default::default() });
            updates.push(TableUpdate::SetDefaultSpec { spec_id });
            updates.extend(set_unsorted());
        }
        let metadata = Arc::new(apply(&self.version, &updates)?.metadata);
        Self::new(self.version.with(metadata))
    }

    /// By name.
    pub fn references(&self) -> Result<Vec<Reference>> {
        let own = |(name, it): (String, SnapshotReference)| Reference {
            name,
            is_branch: it.is_branch(),
            snapshot: it.snapshot_id,
        };
        Ok(self
            .version
            .refs()?
            .into_iter()
            .map(own)
            .sorted_by(|a, b| a.name.cmp(&b.name))
            .collect())
    }

    /// The ids of the current snapshot and its ancestors.
    pub fn line(&self) -> Vec<i64> {
        self.version
            .ancestry(self.metadata().current_snapshot_id())
            .map(|it| it.snapshot_id())
            .collect()
    }

    /// Of the current snapshot.
    pub async fn manifests(&self) -> Result<Vec<ManifestFile>> {
        self.version.current_manifests().await
    }

    /// Of the current snapshot.
    pub async fn entries(&self) -> Result<Vec<FileEntry>> {
        let mut all = Vec::new();
        for listed in self.manifests().await? {
            let manifest = self.version.manifest(&listed).await?;
            let (entries, layout) = (manifest.entries(), manifest.metadata());
            let types = layout.partition_spec.partition_type(&layout.schema).map_err(explain)?;
            for entry in entries.iter().filter(|it| it.is_alive()) {
                let values = layout
                    .partition_spec
                    .fields()
                    .iter()
                    .zip(types.fields())
                    .zip(entry.data_file.partition().iter());
                let term = |((field, own), value): ((&PartitionField, &NestedFieldRef), _)| {
                    format!(
                        "{}={}",
                        field.name,
                        field.transform.to_human_string(&own.field_type, value)
                    )
                };
                all.push(FileEntry {
                    file: entry.data_file.clone(),
                    spec_id: listed.partition_spec_id,
                    partition: values.map(term).join("/"),
                    sequence_number: entry.sequence_number,
                });
            }
        }
        Ok(all)
    }
}
