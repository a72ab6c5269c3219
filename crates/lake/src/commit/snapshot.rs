//! Makes a table's next snapshot: new manifests for the files it adds, rewritten ones where it
//! removes files, and the parent's others as they are.
//!
//! Small manifests are merged like the digits of a counter: ten of about the same size become one.
//! The list thus stays short, and a file's entry is rewritten three times at most.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use futures::future::try_join_all;
use iceberg::spec::{
    DataContentType, DataFile, FormatVersion, MAIN_BRANCH, Manifest, ManifestContentType,
    ManifestEntry, ManifestFile, ManifestListWriter, ManifestWriter, ManifestWriterBuilder,
    Operation, Snapshot, SnapshotReference, SnapshotRetention, TableMetadata,
};
use iceberg::{TableRequirement, TableUpdate};
use itertools::Itertools;
use uuid::Uuid;

use super::Proposal;
use super::summary::{Counts, summarize};
use crate::io::explain;
use crate::shape::Layout;
use crate::table::Version;

const MERGED_AT_ONCE: usize = 10;

/// A manifest that lists this many files is left alone.
const FULL: u32 = 1000;

/// Which of a table's files a snapshot leaves out.
pub(crate) trait Removal: Sync {
    /// False only if none of the manifest's files is removed, which spares reading it.
    fn may_touch(&self, manifest: &ManifestFile) -> bool;

    fn removes(&self, entry: &ManifestEntry) -> bool;
}

pub(crate) struct Everything;

impl Removal for Everything {
    fn may_touch(&self, _: &ManifestFile) -> bool {
        true
    }

    fn removes(&self, _: &ManifestEntry) -> bool {
        true
    }
}

pub(crate) struct NewSnapshot<'a> {
    table: &'a Version,
    /// The table with the updates that come before the snapshot, such as a new schema.
    target: &'a TableMetadata,
    drafts: &'a mut Vec<String>,
    id: i64,
    written: Vec<ManifestFile>,
    inherited: Vec<ManifestFile>,
    added: Counts,
    removed: Counts,
    /// It has the same rows as its parent.
    is_rewrite: bool,
}

impl<'a> NewSnapshot<'a> {
    pub async fn begin(
        table: &'a Version,
        target: &'a TableMetadata,
        drafts: &'a mut Vec<String>,
    ) -> Result<Self> {
        let mut inherited = table.current_manifests().await?;
        inherited.retain(|it| it.has_added_files() || it.has_existing_files());
        let id = rand::random_range(1..=i64::MAX);
        let (written, added, removed, is_rewrite) = Default::default();
        Ok(Self { table, target, drafts, id, written, inherited, added, removed, is_rewrite })
    }

    /// Adds data files, or delete files, that were written with one of the table's layouts.
    pub async fn add(&mut self, layout: &Layout, files: Vec<DataFile>) -> Result<()> {
        let content = match files.first().map(DataFile::content_type) {
            None => return Ok(()),
            Some(DataContentType::Data) => ManifestContentType::Data,
            Some(_) => ManifestContentType::Deletes,
        };
        let mut manifest = self.manifest(layout, content)?;
        for file in files {
            self.added.add(&file);
            manifest.add_file(file, iceberg::spec::UNASSIGNED_SEQUENCE_NUMBER).map_err(explain)?;
        }
        self.close(manifest).await
    }

    pub async fn remove(&mut self, removal: &dyn Removal) -> Result<()> {
        for file in std::mem::take(&mut self.inherited) {
            if removal.may_touch(&file) {
                let manifest = self.table.manifest(&file).await?;
                if alive(&manifest).any(|entry| removal.removes(entry)) {
                    self.rewrite(&[manifest], Some(removal)).await?;
                    continue;
                }
            }
            self.inherited.push(file);
        }
        Ok(())
    }

    /// Makes it one that changes no row. It leaves out some files, and merges all manifests that aren't full.
    pub async fn rewrite_all(&mut self, removal: &dyn Removal) -> Result<()> {
        self.is_rewrite = true;
        let groups = packed(&self.inherited);
        let merged = HashSet::<_>::from_iter(groups.iter().flatten().map(|it| &it.manifest_path));
        self.inherited.retain(|it| !merged.contains(&it.manifest_path));
        self.remove(removal).await?;
        self.merge(groups, Some(removal)).await
    }

    async fn merge(
        &mut self,
        groups: Vec<Vec<ManifestFile>>,
        removal: Option<&dyn Removal>,
    ) -> Result<()> {
        let table = self.table;
        for group in groups {
            let manifests = try_join_all(group.iter().map(|file| table.manifest(file))).await?;
            // The types of partition values may differ from one schema to the next.
            let by_schema = manifests.into_iter().into_group_map_by(|it| it.metadata().schema_id);
            for manifests in by_schema.values() {
                self.rewrite(manifests, removal).await?;
            }
        }
        Ok(())
    }

    /// Writes the live entries of manifests that share a layout as one.
    async fn rewrite(
        &mut self,
        old: &[Arc<Manifest>],
        removal: Option<&dyn Removal>,
    ) -> Result<()> {
        let Some(first) = old.first().map(|it| it.metadata()) else { return Ok(()) };
        let layout = Layout { schema: first.schema.clone(), spec: first.partition_spec.clone() };
        let mut manifest = self.manifest(&layout, first.content)?;
        for entry in old.iter().flat_map(|it| alive(it)) {
            let (Some(snapshot), Some(sequence)) = (entry.snapshot_id, entry.sequence_number)
            else {
                return Err(
                    Error::data("its entry has no sequence number").context(entry.file_path())
                );
            };
            let file = entry.data_file.clone();
            let file_sequence = entry.file_sequence_number.or(Some(sequence));
            if removal.is_some_and(|it| it.removes(entry)) {
                self.removed.add(&file);
                manifest.add_delete_file(file, sequence, file_sequence)
            } else {
                manifest.add_existing_file(file, snapshot, sequence, file_sequence)
            }
            .map_err(explain)?;
        }
        self.close(manifest).await
    }

    fn manifest(
        &mut self,
        layout: &Layout,
        content: ManifestContentType,
    ) -> Result<ManifestWriter> {
        let output = self.draft(&format!("{}-m0.avro", Uuid::new_v4()))?;
        let Layout { schema, spec } = layout.clone();
        let builder = ManifestWriterBuilder::new(output, Some(self.id), schema, spec);
        Ok(match (self.target.format_version(), content) {
            (FormatVersion::V3, ManifestContentType::Data) => builder.build_v3_data(),
            (FormatVersion::V3, ManifestContentType::Deletes) => builder.build_v3_deletes(),
            (_, ManifestContentType::Data) => builder.build_v2_data(),
            (_, ManifestContentType::Deletes) => builder.build_v2_deletes(),
        })
    }

    async fn close(&mut self, manifest: ManifestWriter) -> Result<()> {
        self.written.push(manifest.write_manifest_file().await.map_err(explain)?);
        Ok(())
    }

    fn draft(&mut self, name: &str) -> Result<iceberg::io::OutputFile> {
        let location = format!("{}/{name}", self.target.metadata_location().map_err(explain)?);
        self.drafts.push(location.clone());
        self.table.files.io().new_output(location).map_err(explain)
    }

    /// Proposes the snapshot as the head of the main branch, with `properties` in its summary.
    pub async fn finish(
        mut self,
        properties: HashMap<String, String>,
        now: Micros,
    ) -> Result<Proposal> {
        let due = take_mergeable(&mut self.inherited);
        self.merge(due, None).await?;
        let (id, target) = (self.id, self.target);
        let (parent, sequence) = (target.current_snapshot_id(), target.next_sequence_number());
        let output = self.draft(&format!("snap-{id}-1-{}.avro", Uuid::new_v4()))?;
        let (file, first_row) = (output.writer().await.map_err(explain)?, target.next_row_id());
        let mut list = match target.format_version() {
            FormatVersion::V3 => {
                ManifestListWriter::v3(file, id, parent, sequence, Some(first_row))
            }
            _ => ManifestListWriter::v2(file, id, parent, sequence),
        };
        list.add_manifests(self.written.into_iter().chain(self.inherited)).map_err(explain)?;
        let next_row = list.next_row_id();
        list.close().await.map_err(explain)?;

        let before = target.current_snapshot().map(|parent| parent.summary());
        let mut summary = summarize(before, &self.added, &self.removed, properties);
        if self.is_rewrite {
            summary.operation = Operation::Replace;
        }
        let snapshot = Snapshot::builder()
            .with_snapshot_id(id)
            .with_parent_snapshot_id(parent)
            .with_sequence_number(sequence)
            // A table's history can't run backwards, even if the clock does.
            .with_timestamp_ms((now / 1000).max(self.table.metadata.last_updated_ms()))
            .with_manifest_list(output.location())
            .with_summary(summary)
            .with_schema_id(target.current_schema_id());
        let snapshot = match next_row {
            Some(next_row) => snapshot.with_row_range(first_row, next_row - first_row).build(),
            None => snapshot.build(),
        };
        let retention = self.table.refs()?.remove(MAIN_BRANCH).map(|main| main.retention);
        let retention = retention.unwrap_or(SnapshotRetention::branch(None, None, None));
        let reference = SnapshotReference::new(id, retention);
        Ok(Proposal {
            requirements: vec![
                TableRequirement::UuidMatch { uuid: target.uuid() },
                TableRequirement::RefSnapshotIdMatch {
                    r#ref: MAIN_BRANCH.into(),
                    snapshot_id: parent,
                },
            ],
            updates: vec![
                TableUpdate::AddSnapshot { snapshot },
                TableUpdate::SetSnapshotRef { ref_name: MAIN_BRANCH.into(), reference },
            ],
            dropped: Vec::new(),
        })
    }
}

fn alive(manifest: &Manifest) -> impl Iterator<Item = &Arc<ManifestEntry>> {
    manifest.entries().iter().filter(|entry| entry.is_alive())
}

/// The manifests that can be merged into full ones, in groups.
pub(crate) fn packed(manifests: &[ManifestFile]) -> Vec<Vec<ManifestFile>> {
    let files = |it: &ManifestFile| {
        it.added_files_count.unwrap_or(FULL).saturating_add(it.existing_files_count.unwrap_or(FULL))
    };
    let small = manifests.iter().filter(|it| (1..FULL / 2).contains(&files(it))).cloned();
    let mut groups = Vec::new();
    for alike in small.into_group_map_by(|it| (it.partition_spec_id, it.content)).into_values() {
        let mut listed = FULL;
        for manifest in alike {
            if listed >= FULL {
                listed = 0;
                groups.push(Vec::new());
            }
            listed += files(&manifest);
            groups.last_mut().into_iter().for_each(|it| it.push(manifest.clone()));
        }
    }
    groups.retain(|it| it.len() > 1);
    groups
}

/// Takes out the groups of manifests that are due to be merged.
fn take_mergeable(manifests: &mut Vec<ManifestFile>) -> Vec<Vec<ManifestFile>> {
    let class = |manifest: &ManifestFile| {
        let files = manifest.added_files_count?.saturating_add(manifest.existing_files_count?);
        let digits = files.checked_ilog10().filter(|_| files < FULL)?;
        Some((digits, manifest.partition_spec_id, manifest.content))
    };
    let counts = manifests.iter().filter_map(class).counts();
    let due = counts.into_iter().filter(|(_, count)| *count >= MERGED_AT_ONCE);
    let take = |(due, _)| {
        manifests.extract_if(.., |it| class(it) == Some(due)).take(MERGED_AT_ONCE).collect()
    };
    due.map(take).collect()
}
