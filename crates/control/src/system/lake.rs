//! A lake table's metadata as tables, such as `"orders$snapshots"`.

use std::collections::{BTreeMap, HashSet};

use arrow::array::RecordBatch;
use freshet_core::{Cause, Error, Result, did_you_mean};
use freshet_lake::{FileEntry, Table};
use itertools::Itertools;

use crate::Freshet;
use crate::rows::{At, Row, rows};

const KINDS: [&str; 7] =
    ["snapshots", "history", "refs", "manifests", "files", "partitions", "properties"];

rows! {
    pub struct SnapshotRow {
        committed_at: At,
        snapshot_id: i64,
        parent_id: Option<i64>,
        sequence_number: i64,
        operation: String,
        manifest_list: String,
        /// A JSON object.
        summary: String,
    }

    pub struct HistoryRow {
        made_current_at: At,
        snapshot_id: i64,
        is_current_ancestor: bool,
    }

    pub struct ReferenceRow {
        name: String,
        r#type: &'static str,
        snapshot_id: i64,
    }

    pub struct ManifestRow {
        path: String,
        content: String,
        length: i64,
        partition_spec_id: i64,
        added_snapshot_id: i64,
        added_files_count: Option<i64>,
        existing_files_count: Option<i64>,
        deleted_files_count: Option<i64>,
    }

    pub struct FileRow {
        content: &'static str,
        file_path: String,
        file_format: String,
        spec_id: i64,
        partition: String,
        record_count: u64,
        file_size_in_bytes: u64,
        sequence_number: Option<i64>,
        referenced_data_file: Option<String>,
    }

    pub struct PartitionRow {
        spec_id: i64,
        partition: String,
        /// With the rows that are deleted.
        record_count: u64,
        file_count: u64,
        total_size_in_bytes: u64,
        delete_record_count: u64,
        delete_file_count: u64,
    }

    pub struct PropertyRow {
        key: String,
        value: String,
    }
}

pub(super) fn rows(freshet: &Freshet, table: &Table, kind: &str) -> Result<RecordBatch> {
    let (metadata, at) = (table.metadata(), |millis: i64| At(millis.saturating_mul(1000)));
    let entries = || freshet.wait(table.entries()).map(Vec::into_iter);
    match kind {
        "snapshots" => Row::batch(
            metadata.snapshots().sorted_by_key(|it| (it.sequence_number(), it.timestamp_ms())).map(
                |it| SnapshotRow {
                    committed_at: at(it.timestamp_ms()),
                    snapshot_id: it.snapshot_id(),
                    parent_id: it.parent_snapshot_id(),
                    sequence_number: it.sequence_number(),
                    operation: it.summary().operation.as_str().into(),
                    manifest_list: it.manifest_list().into(),
                    summary: serde_json::json!(BTreeMap::from_iter(
                        &it.summary().additional_properties
                    ))
                    .to_string(),
                },
            ),
        ),
        "history" => {
            let line = HashSet::<_>::from_iter(table.line());
            Row::batch(metadata.history().iter().map(|it| HistoryRow {
                made_current_at: at(it.timestamp_ms),
                snapshot_id: it.snapshot_id,
                is_current_ancestor: line.contains(&it.snapshot_id),
            }))
        }
        "refs" => Row::batch(table.references()?.into_iter().map(|it| ReferenceRow {
            name: it.name,
            r#type: if it.is_branch { "branch" } else { "tag" },
            snapshot_id: it.snapshot,
        })),
        "manifests" => {
            Row::batch(freshet.wait(table.manifests())?.into_iter().map(|it| ManifestRow {
                path: it.manifest_path,
                content: it.content.to_string(),
                length: it.manifest_length,
                partition_spec_id: it.partition_spec_id.into(),
                added_snapshot_id: it.added_snapshot_id,
                added_files_count: it.added_files_count.map(Into::into),
                existing_files_count: it.existing_files_count.map(Into::into),
                deleted_files_count: it.deleted_files_count.map(Into::into),
            }))
        }
        "files" => Row::batch(entries()?.map(file)),
        "partitions" => {
            // NULL and 'null' are spelled alike.
            let key =
                |it: &FileEntry| (it.spec_id, it.partition.clone(), it.file.partition().clone());
            let groups = entries()?.into_group_map_by(key).into_iter();
            let rows = groups.map(|((spec_id, name, _), all)| {
                partition(spec_id.into(), name, all.into_iter().map(file).collect())
            });
            Row::batch(rows.sorted_by_key(|it| (it.spec_id, it.partition.clone())))
        }
        "properties" => Row::batch(
            metadata
                .properties()
                .clone()
                .into_iter()
                .sorted()
                .map(|(key, value)| PropertyRow { key, value }),
        ),
        _ => Err(Error::invalid(format!("a table has no `${kind}`"))
            .with_help(
                did_you_mean(kind, KINDS).unwrap_or_else(|| format!("it has {}", KINDS.join(", "))),
            )
            .because(Cause::Missing)),
    }
}

fn file(FileEntry { file, spec_id, partition, sequence_number }: FileEntry) -> FileRow {
    FileRow {
        content: ["data", "position deletes", "equality deletes"][file.content_type() as usize],
        file_path: file.file_path().into(),
        file_format: file.file_format().to_string(),
        spec_id: spec_id.into(),
        partition,
        record_count: file.record_count(),
        file_size_in_bytes: file.file_size_in_bytes(),
        sequence_number,
        referenced_data_file: file.referenced_data_file(),
    }
}

fn partition(spec_id: i64, partition: String, files: Vec<FileRow>) -> PartitionRow {
    let (data, deletes): (Vec<_>, Vec<_>) = files.iter().partition(|it| it.content == "data");
    PartitionRow {
        spec_id,
        partition,
        record_count: data.iter().map(|it| it.record_count).sum(),
        file_count: data.len() as u64,
        total_size_in_bytes: data.iter().map(|it| it.file_size_in_bytes).sum(),
        delete_record_count: deletes.iter().map(|it| it.record_count).sum(),
        delete_file_count: deletes.len() as u64,
    }
}
