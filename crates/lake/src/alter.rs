//! Changes of a table that write no file: its columns, partitioning, order, options and references.

use std::sync::Arc;

use arrow::datatypes::Field;
use async_trait::async_trait;
use freshet_core::options::{self, Options};
use freshet_core::{Cause, Error, ErrorKind, Result};
use iceberg::spec::{
    MAIN_BRANCH, ManifestContentType, ManifestEntry, NestedField, Schema, SnapshotReference,
    SnapshotRetention, TableMetadata, TableMetadataBuilder, TableProperties, UnboundPartitionField,
    UnboundPartitionSpec,
};
use iceberg::{TableRequirement, TableUpdate};
use uuid::Uuid;

use crate::commit::{Change, Proposal, set_order, set_schema};
use crate::evolution::promotes;
use crate::io::explain;
use crate::pin::{is_pin, untag};
use crate::shape::Layout;
use crate::sink::{check_not_lowered, check_writable};
use crate::table::Version;
use crate::types::Numbering;
use crate::{Lake, PartitionBy, Shape, SortBy, Table, TableOptions};

/// By this property, an attempt sees that an earlier one has landed.
const LAST: &str = "freshet.last-alter";
/// The same, of the last that changed columns or partitions.
pub(crate) const RESHAPED: &str = "freshet.last-reshape";

pub enum Alteration {
    AddColumn(Field),
    /// With its place in the table.
    Column(usize, ColumnChange),
    Partition(Vec<PartitionBy>),
    Order(Vec<SortBy>),
    Set(Options),
    /// One without a value is removed.
    Properties(Vec<(String, Option<String>)>),
    /// Makes this snapshot the current one.
    Rollback(i64),
    /// Without a snapshot, the tag is dropped.
    Tag(String, Option<i64>),
}

pub enum ColumnChange {
    Drop,
    Rename(String),
    /// To this field's type.
    Promote(Field),
    AllowNull,
}

impl Lake {
    pub async fn alter(&self, table: &Table, alteration: Alteration) -> Result<()> {
        let altering =
            Altering { seen: table.metadata(), alteration, id: Uuid::new_v4().to_string() };
        self.commit(table.name(), &altering).await.map(drop).map_err(|it| it.context(table.name()))
    }
}

struct Altering<'a> {
    seen: &'a TableMetadata,
    alteration: Alteration,
    id: String,
}

#[async_trait]
impl Change for Altering<'_> {
    async fn propose(&self, table: &Version, _: &mut Vec<String>) -> Result<Option<Proposal>> {
        if table.property(LAST) == Some(&self.id) {
            return Ok(None);
        }
        check_writable(table)?;
        let metadata = &*table.metadata;
        if (metadata.uuid(), metadata.current_schema_id())
            != (self.seen.uuid(), self.seen.current_schema_id())
        {
            return Err(
                Error::failed("its columns were changed meanwhile").because(Cause::Conflict)
            );
        }
        let mut fields = Vec::from_iter(
            metadata.current_schema().as_struct().fields().iter().map(|it| NestedField::clone(it)),
        );
        let (mut dropped, is_reshaping) = (
            Vec::new(),
            !matches!(
                self.alteration,
                Alteration::Set(_)
                    | Alteration::Properties(_)
                    | Alteration::Tag(..)
                    | Alteration::Rollback(_)
            ),
        );
        let mut updates = match &self.alteration {
            Alteration::AddColumn(column) => {
                check_free(&fields, column.name())?;
                fields.push(Arc::unwrap_or_clone(
                    Numbering { last_id: metadata.last_column_id() }.column(column)?,
                ));
                with_fields(metadata, fields)?
            }
            Alteration::Column(at, change) => {
                if let ColumnChange::Drop = change {
                    check_not_compared(table, &fields[*at]).await?;
                }
                change.make(&mut fields, *at, metadata)?;
                with_fields(metadata, fields)?
            }
            Alteration::Partition(terms) => partition(metadata, terms)?,
            Alteration::Order(terms) => {
                set_order(crate::order::bind(terms, metadata.current_schema())?).into()
            }
            Alteration::Properties(all) => properties(all)?,
            Alteration::Rollback(snapshot) => vec![rollback(table, *snapshot)?],
            Alteration::Set(options) => set(table, options::parse(options)?)?,
            Alteration::Tag(name, snapshot) => {
                let own = tag(table, name, *snapshot)?;
                dropped = own.dropped;
                own.updates
            }
        };
        let marks = [LAST].into_iter().chain(is_reshaping.then_some(RESHAPED));
        updates.push(TableUpdate::SetProperties {
            updates: marks.map(|it| (it.into(), self.id.clone())).collect(),
        });
        let requirements = vec![TableRequirement::CurrentSchemaIdMatch {
            current_schema_id: metadata.current_schema_id(),
        }];
        Ok(Some(Proposal { requirements, updates, dropped }))
    }
}

/// Equality deletes can't be read without their columns.
async fn check_not_compared(table: &Version, column: &NestedField) -> Result<()> {
    for file in table
        .current_manifests()
        .await?
        .iter()
        .filter(|it| it.content == ManifestContentType::Deletes)
    {
        let compares = |it: &Arc<ManifestEntry>| {
            it.is_alive() && it.data_file.equality_ids().is_some_and(|ids| ids.contains(&column.id))
        };
        if table.manifest(file).await?.entries().iter().any(compares) {
            return Err(Error::invalid(format!("it has equality deletes by `{}`", column.name))
                .with_help("`OPTIMIZE` folds them in"));
        }
    }
    Ok(())
}

/// Some engines know no difference of case.
fn check_free(fields: &[NestedField], name: &str) -> Result<()> {
    match fields.iter().find(|it| it.name.to_lowercase() == name.to_lowercase()) {
        Some(taken) => Err(Error::invalid(format!("it has a column `{}` already", taken.name))
            .because(Cause::Conflict)),
        None => Ok(()),
    }
}

fn with_fields(table: &TableMetadata, fields: Vec<NestedField>) -> Result<Vec<TableUpdate>> {
    let schema = Schema::builder().with_fields(fields.into_iter().map(Arc::new));
    let schema =
        schema.with_identifier_field_ids(table.current_schema().identifier_field_ids()).build();
    Ok(set_schema(schema.map_err(|it| explain(it).with_kind(ErrorKind::Invalid))?).into())
}

impl ColumnChange {
    fn make(&self, fields: &mut Vec<NestedField>, at: usize, table: &TableMetadata) -> Result<()> {
        let mut field = fields.remove(at);
        match self {
            Self::Drop if fields.is_empty() => {
                return Err(Error::invalid("a table needs at least one column"));
            }
            Self::Drop => {
                if table.current_schema().identifier_field_ids().any(|it| it == field.id) {
                    return Err(Error::invalid(format!(
                        "`{}` identifies the table's rows",
                        field.name
                    )));
                }
                let partitioned =
                    table.partition_specs_iter().flat_map(|it| it.fields()).map(|it| it.source_id);
                let mut used = partitioned
                    .chain(table.default_sort_order().fields.iter().map(|it| it.source_id));
                return match used.any(|it| it == field.id) {
                    true => Err(Error::invalid(format!(
                        "it is or was partitioned or sorted by `{}`",
                        field.name
                    ))
                    .with_help("copy the other columns into a new table")),
                    false => Ok(()),
                };
            }
            Self::Rename(name) => {
                check_free(fields, name)?;
                field.name.clone_from(name);
            }
            Self::Promote(to) => {
                let to = Numbering { last_id: 0 }.column(to)?.field_type.clone();
                if to != field.field_type && !promotes(&field.field_type, &to) {
                    return Err(Error::invalid(format!("`{}` can't change from {} to {to}", field.name, field.field_type))
                        .with_help("INT may become BIGINT, REAL may become DOUBLE, and a DECIMAL may gain digits before its point"));
                }
                field.field_type = to;
            }
            Self::AllowNull => field.required = false,
        }
        fields.insert(at, field);
        Ok(())
    }
}

/// A term that the table has had keeps its id and its name, which no other may have.
fn partition(table: &TableMetadata, terms: &[PartitionBy]) -> Result<Vec<TableUpdate>> {
    let layout =
        Shape::new(&Layout::of(table).columns()?, terms, &Options::new())?.layout(Some(table))?;
    let known = || table.partition_specs_iter().flat_map(|it| it.fields());
    let fields = layout.spec.fields().iter().map(|new| {
        let old = known().find(|it| (it.source_id, it.transform) == (new.source_id, new.transform));
        let mut own = UnboundPartitionField { field_id: None, ..new.clone().into_unbound() };
        while known().any(|it| it.name == own.name) {
            own.name.push('_');
        }
        old.map_or(own, |it| it.clone().into_unbound())
    });
    let spec =
        UnboundPartitionSpec::builder().add_partition_fields(fields).map_err(explain)?.build();
    Ok(vec![
        TableUpdate::AddSpec { spec },
        TableUpdate::SetDefaultSpec { spec_id: TableMetadataBuilder::LAST_ADDED },
    ])
}

fn set(table: &Version, options: TableOptions) -> Result<Vec<TableUpdate>> {
    options.check()?;
    check_not_lowered(table, &options)?;
    if options.schema_evolution.is_some() {
        return Err(Error::invalid(
            "`schema_evolution` is an option of the statement that writes a table",
        ));
    }
    let format_version = options.format_version().max(table.metadata.format_version());
    Ok(vec![
        TableUpdate::UpgradeFormatVersion { format_version },
        TableUpdate::SetProperties { updates: options.properties() },
    ])
}

fn properties(all: &[(String, Option<String>)]) -> Result<Vec<TableUpdate>> {
    // The second would have files written to any place.
    let is_kept = |key: &str| {
        key.starts_with("freshet.")
            || key == "write.metadata.path"
            || options::keys(&options::schema_of::<TableOptions>()).contains(&key)
            || TableProperties::RESERVED_PROPERTIES.contains(&key)
    };
    if let Some((key, _)) = all.iter().find(|it| is_kept(&it.0)) {
        return Err(Error::invalid(format!("the property `{key}` can't be changed"))
            .with_help("Freshet's own options are changed by `SET (option = value)`"));
    }
    let updates = all.iter().cloned().filter_map(|(key, value)| Some((key, value?))).collect();
    TableOptions::check_properties(&updates)?;
    let removals = all.iter().filter(|it| it.1.is_none()).map(|it| it.0.clone()).collect();
    Ok(vec![TableUpdate::RemoveProperties { removals }, TableUpdate::SetProperties { updates }])
}

/// What came after stays within reach, until it expires.
fn rollback(table: &Version, snapshot: i64) -> Result<TableUpdate> {
    if table.metadata.snapshot_by_id(snapshot).is_none() {
        return Err(
            Error::invalid(format!("the snapshot {snapshot} has expired")).because(Cause::Missing)
        );
    }
    let retention = table.refs()?.remove(MAIN_BRANCH).map(|it| it.retention);
    let reference = SnapshotReference::new(
        snapshot,
        retention.unwrap_or(SnapshotRetention::branch(None, None, None)),
    );
    Ok(TableUpdate::SetSnapshotRef { ref_name: MAIN_BRANCH.into(), reference })
}

fn tag(table: &Version, name: &str, snapshot: Option<i64>) -> Result<Proposal> {
    match (snapshot, table.refs()?.get(name)) {
        _ if is_pin(name) => {
            Err(Error::invalid("such a tag is a pipeline's savepoint, and goes with that"))
        }
        (Some(_), Some(_)) => {
            Err(Error::invalid(format!("it has a tag or a branch `{name}` already"))
                .because(Cause::Conflict))
        }
        (Some(id), None) => {
            let reference =
                SnapshotReference::new(id, SnapshotRetention::Tag { max_ref_age_ms: None });
            let updates = vec![TableUpdate::SetSnapshotRef { ref_name: name.into(), reference }];
            Ok(Proposal { updates, ..Proposal::default() })
        }
        (None, Some(old)) if !old.is_branch() => Ok(untag(table, name)?.unwrap_or_default()),
        (None, _) => Err(Error::invalid(format!("it has no tag `{name}`")).because(Cause::Missing)),
    }
}
