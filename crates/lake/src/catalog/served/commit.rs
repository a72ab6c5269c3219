//! Creates and changes tables for other engines.

use std::collections::HashMap;

use iceberg::spec::{
    FormatVersion, Schema, SortOrder, TableMetadata, TableMetadataBuilder, UnboundPartitionSpec,
};
use iceberg::{TableRequirement, TableUpdate};
use serde::Deserialize;
use serde_json::{Value, json};

use super::refusal::{Result, bad, overtaken, taken, unknown};
use super::{Served, check_own, described, parse};
use crate::TableName;
use crate::catalog::{MAX_RACES, too_busy};
use crate::commit::apply;
use crate::commit::cleanup::Garbage;
use crate::io::explain;
use crate::table::{Version, check_transforms};

/// Up to the year 10000.
const TIMES_MS: std::ops::Range<i64> = 0..253_402_300_800_000;

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Creation {
    location: Option<String>,
    schema: Schema,
    partition_spec: Option<UnboundPartitionSpec>,
    write_order: Option<SortOrder>,
    stage_create: Option<bool>,
    properties: Option<HashMap<String, String>>,
}

impl Served<'_> {
    /// Refuses a location for a new table but the one that it was given.
    fn check_folder(&self, name: &TableName, location: &str) -> Result<()> {
        let given =
            self.lake.files.stores().open(self.warehouse())?.child(&name.folder()?).location();
        let rest =
            self.lake.files.open(location)?.location().strip_prefix(&given).map(String::from);
        match rest.is_some_and(|it| it.is_empty() || (it.starts_with('+') && !it.contains('/'))) {
            true => Ok(()),
            false => Err(bad(
                "a table's location can't be chosen: this catalog gives each a folder of its warehouse",
            )),
        }
    }

    pub(super) async fn create(&self, name: &TableName, creation: Creation) -> Result<Value> {
        let Creation { location, schema, partition_spec, write_order, stage_create, properties } =
            creation;
        self.check_free(name).await?;
        location.iter().try_for_each(|it| self.check_folder(name, it))?;
        let location = self.lake.free_folder(self.warehouse(), &name.folder()?).await?;
        let mut properties = properties.unwrap_or_default();
        let version = properties.remove("format-version").unwrap_or("2".into());
        let version: FormatVersion = serde_json::from_str(&version)
            .map_err(|_| bad("`format-version` must be 1, 2 or 3"))?;
        let (spec, order) = (
            partition_spec.unwrap_or_default(),
            write_order.unwrap_or_else(SortOrder::unsorted_order),
        );
        let metadata =
            TableMetadataBuilder::new(schema, spec, order, location, version, properties);
        let metadata = metadata.and_then(TableMetadataBuilder::build).map_err(bad)?.metadata;
        self.check_metadata(&metadata, None)?;
        if stage_create == Some(true) {
            return Ok(json!({"metadata": metadata, "config": {}}));
        }
        Ok(described(
            &self.lake.add(self.catalog, name, metadata).await?.ok_or_else(|| taken(name))?,
        ))
    }

    /// The updates build the table from nothing, with the ids that its files were written with.
    pub(super) async fn create_staged(
        &self,
        name: &TableName,
        updates: Vec<TableUpdate>,
    ) -> Result<Version> {
        self.check_free(name).await.map_err(|it| if it.0 == 409 { overtaken(it.2) } else { it })?;
        check_times(&updates)?;
        let mut first = json!({
            "format-version": 2, "last-sequence-number": 0, "last-updated-ms": self.lake.clock.now() / 1000,
            "next-row-id": 0, "table-uuid": uuid::Uuid::now_v7(), "last-column-id": 0, "last-partition-id": 999,
            "current-schema-id": 0, "default-spec-id": 0, "default-sort-order-id": 0,
            "partition-specs": [{"spec-id": 0, "fields": []}], "sort-orders": [{"order-id": 0, "fields": []}],
        });
        for update in updates.iter().rev() {
            match update {
                TableUpdate::UpgradeFormatVersion { format_version } => {
                    first["format-version"] = json!(format_version)
                }
                TableUpdate::SetLocation { location } => first["location"] = json!(location),
                TableUpdate::AddSchema { schema } => {
                    first["schemas"] = json!([schema
                        .clone()
                        .into_builder()
                        .with_schema_id(0)
                        .build()
                        .map_err(bad)?]);
                    first["last-column-id"] = json!(schema.highest_field_id());
                }
                TableUpdate::AddSpec { spec } => {
                    first["partition-specs"][0]["fields"] = json!(spec.fields());
                    first["last-partition-id"] = json!(
                        spec.fields().iter().filter_map(|it| it.field_id).fold(999, i32::max)
                    );
                }
                _ => {}
            }
        }
        let first: TableMetadata =
            parse(&first).map_err(|_| bad("a new table needs a location and a schema"))?;
        let metadata =
            updates.into_iter().try_fold(first.into_builder(None), |builder, it| it.apply(builder));
        let metadata = metadata.and_then(TableMetadataBuilder::build).map_err(bad)?.metadata;
        self.check_folder(name, metadata.location())?;
        self.check_metadata(&metadata, None)?;
        self.lake
            .add(self.catalog, name, metadata)
            .await
            .map_err(unknown)?
            .ok_or_else(|| overtaken(taken(name).2))
    }

    pub(super) async fn commit(
        &self,
        name: &TableName,
        requirements: &[TableRequirement],
        updates: &[TableUpdate],
    ) -> Result<Version> {
        check_own(name)?;
        check_times(updates)?;
        let _turn = self.lake.writing.turn(name).await;
        for _ in 0..=MAX_RACES {
            let table = self.table(name).await?;
            let old = &*table.metadata;
            requirements
                .iter()
                .try_for_each(|it| it.check(Some(old)))
                .map_err(|it| overtaken(it.message()))?;
            let is_stale = |it: &TableUpdate| {
                matches!(it, TableUpdate::AddSnapshot { snapshot }
                if old.format_version() > FormatVersion::V1 && (snapshot.sequence_number() <= old.last_sequence_number()
                    || snapshot.first_row_id().is_some_and(|it| it < old.next_row_id())))
            };
            if updates.iter().any(is_stale) {
                return Err(overtaken("another snapshot has been added since"));
            }
            let next = apply(&table, updates).map_err(bad)?;
            if next.metadata.uuid() != old.uuid() || next.metadata.location() != old.location() {
                return Err(bad("a table keeps its location and its UUID"));
            }
            self.check_metadata(&next.metadata, Some(old))?;
            let (mut drafts, mut garbage) = (Vec::new(), Garbage::default());
            garbage.add_metadata(&next);
            let landed = table.swap(self.catalog, next.metadata, updates, &mut drafts).await;
            if let Some(next) = landed.map_err(unknown)? {
                garbage.delete(self.lake, &next).await;
                return Ok(next);
            }
            self.lake.files.discard(drafts).await;
        }
        Err(overtaken(too_busy()))
    }

    /// What this process will write or read of the table's metadata must lie in its folder.
    fn check_metadata(&self, next: &TableMetadata, old: Option<&TableMetadata>) -> Result<()> {
        check_transforms(next)?;
        let folder = next.metadata_location().map_err(|it| bad(explain(it)))?;
        let moved = Some(&*folder).filter(|it| {
            old.is_none_or(|old| !old.metadata_location().is_ok_and(|own| own == *it))
        });
        let added = next
            .snapshots()
            .filter(|it| old.is_none_or(|old| old.snapshot_by_id(it.snapshot_id()).is_none()));
        added
            .map(|it| it.manifest_list())
            .chain(moved)
            .try_for_each(|it| self.check_within(next.location(), it))
    }
}

fn check_times(updates: &[TableUpdate]) -> Result<()> {
    let is_odd = |it: &TableUpdate| matches!(it, TableUpdate::AddSnapshot { snapshot } if !TIMES_MS.contains(&snapshot.timestamp_ms()));
    if updates.iter().any(is_odd) { Err(bad("a snapshot's time is out of range")) } else { Ok(()) }
}
