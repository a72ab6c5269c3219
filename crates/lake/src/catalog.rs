//! A catalog maps each table's name to its current metadata file, and swaps that atomically.

use std::collections::HashMap;

use async_trait::async_trait;
use freshet_core::retry::retry;
use freshet_core::{Error, Result};
use iceberg::MetadataLocation;
use iceberg::spec::{SortOrder, TableMetadata, TableMetadataBuilder};

use crate::commit::cleanup;
use crate::io::{explain, location_of};
use crate::table::Version;
use crate::{Lake, Shape, TableName};

/// A change is durable once it has returned. One that fails may have been made all the same.
#[async_trait]
pub trait Catalog: Send + Sync {
    /// The location of the table's metadata file.
    async fn load(&self, name: &TableName) -> Result<Option<String>>;

    /// Adds a table, and its namespace if that is missing. False if the name is taken.
    async fn create(&self, name: &TableName, metadata: &str) -> Result<bool>;

    /// Points the table at `new`. False if it doesn't point at `expected`.
    async fn swap(&self, name: &TableName, expected: &str, new: &str) -> Result<bool>;

    /// All tables, in order.
    async fn list(&self) -> Result<Vec<TableName>>;

    /// Forgets a table. False if it doesn't point at `expected`.
    async fn remove(&self, name: &TableName, expected: &str) -> Result<bool>;
}

/// How often a call starts over because the table changed under it.
pub(crate) const MAX_RACES: usize = 200;

pub(crate) fn too_busy() -> Error {
    Error::unavailable(format!("other writers changed the table first, {MAX_RACES} times in a row"))
}

impl Lake {
    pub(crate) async fn pointer(&self, name: &TableName) -> Result<Option<String>> {
        retry("read the catalog", || self.catalog.load(name)).await
    }

    pub(crate) async fn load(&self, name: &TableName) -> Result<Option<Version>> {
        let mut pointer = self.pointer(name).await?;
        for _ in 0..MAX_RACES {
            let Some(location) = pointer else { return Ok(None) };
            match Version::read(&self.files, name, &location).await {
                Ok(version) => return Ok(Some(version)),
                // The file may have been cleaned away since the catalog pointed at it.
                Err(error) => {
                    pointer = self.pointer(name).await?;
                    if pointer == Some(location) {
                        return Err(error);
                    }
                }
            }
        }
        Err(too_busy())
    }

    /// Whether this call made the table.
    pub(crate) async fn create_if_missing(
        &self,
        name: &TableName,
        shape: &Shape,
        mut properties: HashMap<String, String>,
    ) -> Result<bool> {
        let folder = self.files.stores().open(&self.warehouse)?.child(&name.folder()?);
        if self.pointer(name).await?.is_some() {
            return Ok(false);
        }
        properties.extend(shape.options().initial_properties());
        let layout = shape.layout(None)?;
        let metadata: TableMetadata = TableMetadataBuilder::new(
            layout.schema.as_ref().clone(),
            layout.spec,
            SortOrder::unsorted_order(),
            location_of(&folder),
            shape.options().format_version(),
            properties,
        )
        .and_then(TableMetadataBuilder::build)
        .map_err(explain)?
        .into();
        let file = MetadataLocation::try_new_with_metadata(&metadata).map_err(explain)?;
        metadata.write_to(self.files.io(), &file).await.map_err(explain)?;
        let file = file.to_string();
        if retry("create a table", || self.catalog.create(name, &file)).await? {
            return Ok(true);
        }
        // The name may have been taken by an attempt of our own, whose reply was lost.
        let is_ours =
            self.load(name).await?.is_some_and(|it| it.metadata.uuid() == metadata.uuid());
        if !is_ours {
            self.files.discard([file]).await;
        }
        Ok(is_ours)
    }

    pub(crate) async fn remove(&self, name: &TableName) -> Result<bool> {
        let Some(mut location) = self.pointer(name).await? else { return Ok(false) };
        for _ in 0..MAX_RACES {
            if !retry("drop a table", || self.catalog.remove(name, &location)).await?
                && let Some(newer) = self.pointer(name).await?
            {
                location = newer;
                continue;
            }
            // Last, so that a table whose files are damaged can still be dropped.
            let deleted = async {
                cleanup::delete_table(&Version::read(&self.files, name, &location).await?).await
            };
            if let Err(error) = deleted.await {
                tracing::warn!(table = %name, %error, "some files of a dropped table are left");
            }
            return Ok(true);
        }
        Err(too_busy())
    }
}
