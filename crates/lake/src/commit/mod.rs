//! The one way in which a table changes.
//!
//! Each attempt loads the table, asks the [`Change`] what it wants of that version, and has the
//! catalog take that if nobody else has changed the table. An attempt that fails may still have
//! landed. So a change must be able to see that it has landed, and files are deleted only
//! when the catalog has clearly refused them.

pub(crate) mod cleanup;
mod snapshot;
mod summary;
mod writing;

use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;
use backon::{BackoffBuilder, ExponentialBuilder};
use freshet_core::retry::retry;
use freshet_core::time::Clock;
use freshet_core::{Error, Result};
use iceberg::spec::{
    Operation, Schema, Snapshot, SnapshotRef, SortOrder, Summary, TableMetadata,
    TableMetadataBuildResult, TableMetadataBuilder,
};
use iceberg::{TableRequirement, TableUpdate};

pub(crate) use self::snapshot::{Everything, NewSnapshot, Removal, packed};
pub(crate) use self::writing::Writing;
use crate::catalog::{Backend, MAX_RACES, too_busy};
use crate::io::explain;
use crate::table::Version;
use crate::{Lake, TableName, TableOptions};

#[async_trait]
pub(crate) trait Change: Sync {
    /// What to make of `table`, or `None` if it already has this change. Each file that is written
    /// for this attempt alone is noted in `drafts`.
    async fn propose(&self, table: &Version, drafts: &mut Vec<String>) -> Result<Option<Proposal>>;
}

/// A change in the terms of Iceberg's REST protocol.
#[derive(Default)]
pub(crate) struct Proposal {
    pub requirements: Vec<TableRequirement>,
    pub updates: Vec<TableUpdate>,
    /// Snapshots that go, with the files that only they have.
    pub dropped: Vec<SnapshotRef>,
}

pub(crate) fn set_schema(schema: Schema) -> [TableUpdate; 2] {
    let schema_id = TableMetadataBuilder::LAST_ADDED;
    [TableUpdate::AddSchema { schema }, TableUpdate::SetCurrentSchema { schema_id }]
}

pub(crate) fn set_unsorted() -> [TableUpdate; 2] {
    set_order(SortOrder::unsorted_order())
}

pub(crate) fn set_order(sort_order: SortOrder) -> [TableUpdate; 2] {
    [
        TableUpdate::AddSortOrder { sort_order },
        TableUpdate::SetDefaultSortOrder { sort_order_id: TableMetadataBuilder::LAST_ADDED.into() },
    ]
}

/// A builder whose result is dated no earlier than `table`, even if the clock is behind that.
pub(crate) fn builder(table: &Version, location: Option<String>) -> Result<TableMetadataBuilder> {
    let old = &table.metadata;
    let builder = old.as_ref().clone().into_builder(location);
    if old.last_updated_ms() <= Clock::system().now() / 1000 {
        return Ok(builder);
    }
    // It takes a time only from the system or from a new snapshot, so it gets one that goes at once.
    let id = (1..i64::MAX).find(|it| old.snapshot_by_id(*it).is_none()).unwrap_or_default();
    let passing = Snapshot::builder()
        .with_snapshot_id(id)
        .with_sequence_number(old.last_sequence_number())
        .with_timestamp_ms(old.last_updated_ms())
        .with_manifest_list("")
        .with_summary(Summary {
            operation: Operation::Append,
            additional_properties: HashMap::new(),
        })
        .with_row_range(old.next_row_id(), 0)
        .build();
    Ok(builder.add_snapshot(passing).map_err(explain)?.remove_snapshots(&[id]))
}

/// What `table` would become.
pub(crate) fn apply(table: &Version, updates: &[TableUpdate]) -> Result<TableMetadataBuildResult> {
    let builder = builder(table, Some(table.location.clone()))?;
    let builder = updates.iter().try_fold(builder, |builder, it| it.clone().apply(builder));
    builder.and_then(|builder| builder.build()).map_err(explain)
}

/// What a change makes of one version.
struct Draft {
    requirements: Vec<TableRequirement>,
    updates: Vec<TableUpdate>,
    next: TableMetadata,
    garbage: cleanup::Garbage,
}

/// One for each race that a commit may lose. Together they are two or three minutes.
pub(crate) fn delays() -> impl Iterator<Item = Duration> + Send {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(5))
        .with_max_delay(Duration::from_millis(500))
        .with_max_times(MAX_RACES)
        .with_jitter()
        .build()
}

impl Lake {
    /// Gives a version that has the change.
    pub(crate) async fn commit(&self, name: &TableName, change: &dyn Change) -> Result<Version> {
        self.commit_with(name, change, &mut delays()).await
    }

    pub(crate) async fn commit_with(
        &self,
        name: &TableName,
        change: &dyn Change,
        delays: &mut (dyn Iterator<Item = Duration> + Send),
    ) -> Result<Version> {
        loop {
            if let Some(landed) = retry("commit", || self.attempt(name, change)).await? {
                self.writing.note(name);
                return Ok(landed);
            }
            tokio::time::sleep(delays.next().ok_or_else(too_busy)?).await;
        }
    }

    /// `None` if another writer came first.
    async fn attempt(&self, name: &TableName, change: &dyn Change) -> Result<Option<Version>> {
        let turn = self.writing.turn(name).await;
        let table = self.load(name).await?.ok_or_else(dropped)?;
        let mut drafts = Vec::new();
        match self.draft(&table, change, &mut drafts).await {
            Ok(None) => return Ok(Some(table)),
            Ok(Some(Draft { requirements, updates, next, garbage })) => {
                let landed = match &self.backend {
                    Backend::Rest(rest) => {
                        rest.commit(&table, &next, requirements, updates).await?
                    }
                    Backend::Pointers { catalog, .. } => {
                        table.swap(&**catalog, next, &updates, &mut drafts).await?
                    }
                };
                if let Some(landed) = landed {
                    drop(turn);
                    garbage.delete(self, &landed).await;
                    return Ok(Some(landed));
                }
            }
            // A writer that overtook us may have cleaned away a file that we were about to read.
            Err(_) if self.pointer(name).await?.as_ref() != Some(&table.location) => {}
            Err(error) => {
                table.files.discard(drafts).await;
                return Err(error);
            }
        }
        table.files.discard(drafts).await;
        Ok(None)
    }

    async fn draft(
        &self,
        table: &Version,
        change: &dyn Change,
        drafts: &mut Vec<String>,
    ) -> Result<Option<Draft>> {
        let Some(Proposal { requirements, mut updates, dropped }) =
            change.propose(table, drafts).await?
        else {
            return Ok(None);
        };
        requirements.iter().try_for_each(|it| it.check(Some(&table.metadata))).map_err(explain)?;
        let options = TableOptions::from_properties(&properties_after(table, &updates));
        let mut garbage = match dropped.is_empty() && !moves_back(&updates) {
            true => cleanup::Garbage::expiring(table, &options, self.clock.now()),
            false => cleanup::Garbage::dropping(dropped),
        };
        updates.extend(garbage.updates(&table.metadata));
        let next = apply(table, &updates)?;
        if let Backend::Pointers { .. } = self.backend {
            garbage.add_metadata(&next);
        }
        Ok(Some(Draft { requirements, updates, next: next.metadata, garbage }))
    }
}

/// Whether a reference comes to point at a snapshot that is already there, and so must not expire.
fn moves_back(updates: &[TableUpdate]) -> bool {
    updates.iter().any(|it| matches!(it, TableUpdate::SetSnapshotRef { .. }))
        && !updates.iter().any(|it| matches!(it, TableUpdate::AddSnapshot { .. }))
}

/// A commit that lengthens the history to keep must not expire it by the old limits.
fn properties_after(table: &Version, updates: &[TableUpdate]) -> HashMap<String, String> {
    let mut properties = table.metadata.properties().clone();
    for update in updates {
        if let TableUpdate::SetProperties { updates } = update {
            properties.extend(updates.clone());
        }
    }
    properties
}

pub(crate) fn dropped() -> Error {
    Error::failed("the table was dropped while it was being written")
        .with_help("run the pipeline with --reset to write it anew")
}
