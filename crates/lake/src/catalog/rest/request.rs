//! A commit as a REST catalog is sent it.
//!
//! The catalog applies it to the table as that is then. So it requires all that a change can have been
//! decided on, and names everything by the id that it will have.

use freshet_core::Result;
use iceberg::spec::{MAIN_BRANCH, TableMetadata};
use iceberg::{TableRequirement as Require, TableUpdate as Update};
use serde_json::{Value, json};

use crate::table::Version;

/// `next` is what `updates` make of `table`.
pub(super) fn commit(
    table: &Version,
    next: &TableMetadata,
    mut requirements: Vec<Require>,
    updates: Vec<Update>,
) -> Result<Value> {
    let (old, refs) = (&*table.metadata, table.refs()?);
    let unmoved = |name: &str| Require::RefSnapshotIdMatch {
        r#ref: name.into(),
        snapshot_id: refs.get(name).map(|it| it.snapshot_id),
    };
    let mut needed = vec![
        Require::UuidMatch { uuid: old.uuid() },
        unmoved(MAIN_BRANCH),
        Require::CurrentSchemaIdMatch { current_schema_id: old.current_schema_id() },
    ];
    for update in &updates {
        match update {
            Update::SetSnapshotRef { ref_name, .. } | Update::RemoveSnapshotRef { ref_name } => {
                needed.push(unmoved(ref_name))
            }
            Update::RemoveSnapshots { .. } => needed.extend(refs.keys().map(|it| unmoved(it))),
            Update::AddSchema { .. } => needed.push(Require::LastAssignedFieldIdMatch {
                last_assigned_field_id: old.last_column_id(),
            }),
            Update::SetDefaultSpec { .. } => needed.extend([
                Require::LastAssignedPartitionIdMatch {
                    last_assigned_partition_id: old.last_partition_id(),
                },
                Require::DefaultSpecIdMatch { default_spec_id: old.default_partition_spec_id() },
            ]),
            Update::SetDefaultSortOrder { .. } => needed.push(Require::DefaultSortOrderIdMatch {
                default_sort_order_id: old.default_sort_order_id(),
            }),
            _ => {}
        }
    }
    for own in needed {
        if !requirements.contains(&own) {
            requirements.push(own);
        }
    }
    let updates =
        Vec::from_iter(updates.into_iter().flat_map(apart).filter_map(|it| resolve(it, old, next)));
    let namespace = Vec::from_iter(table.name.namespace.split('.'));
    Ok(json!({
        "identifier": {"namespace": namespace, "name": table.name.name},
        "requirements": requirements,
        "updates": updates,
    }))
}

/// Before 1.10, Iceberg's Java library takes only one snapshot in each removal.
fn apart(update: Update) -> Vec<Update> {
    match update {
        Update::RemoveSnapshots { snapshot_ids } => snapshot_ids
            .iter()
            .map(|it| Update::RemoveSnapshots { snapshot_ids: vec![*it] })
            .collect(),
        other => vec![other],
    }
}

/// What a change adds, it also makes the current one. Iceberg's Java library knows no "last added" one
/// if the table had that already.
fn resolve(update: Update, old: &TableMetadata, next: &TableMetadata) -> Option<Value> {
    let (schema_id, spec_id, sort_order_id) =
        (next.current_schema_id(), next.default_partition_spec_id(), next.default_sort_order_id());
    Some(match update {
        Update::AddSchema { .. } if old.schema_by_id(schema_id).is_some() => return None,
        Update::AddSpec { .. } if old.partition_spec_by_id(spec_id).is_some() => return None,
        Update::AddSortOrder { .. } if old.sort_order_by_id(sort_order_id).is_some() => {
            return None;
        }
        Update::UpgradeFormatVersion { format_version }
            if format_version == old.format_version() =>
        {
            return None;
        }
        Update::AddSchema { .. } => {
            json!({"action": "add-schema", "schema": next.current_schema(), "last-column-id": next.last_column_id()})
        }
        Update::AddSpec { .. } => {
            json!({"action": "add-spec", "spec": next.default_partition_spec()})
        }
        Update::AddSortOrder { .. } => {
            json!({"action": "add-sort-order", "sort-order": next.default_sort_order()})
        }
        Update::SetCurrentSchema { .. } => json!(Update::SetCurrentSchema { schema_id }),
        Update::SetDefaultSpec { .. } => json!(Update::SetDefaultSpec { spec_id }),
        Update::SetDefaultSortOrder { .. } => json!(Update::SetDefaultSortOrder { sort_order_id }),
        other => json!(other),
    })
}
