//! A catalog knows each table's current metadata, and replaces that atomically. One of [`Catalog`]'s kind
//! holds only a pointer to a file that we write; a [`rest`] catalog is told what to change.

mod database;
mod outside;
mod register;
mod relocate;
mod rest;
pub mod served;
mod sql;

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use freshet_core::retry::retry;
use freshet_core::{Error, Result};
use iceberg::MetadataLocation;
use iceberg::spec::{TableMetadata, TableMetadataBuilder};
use itertools::Itertools;
use uuid::Uuid;

pub use self::outside::CatalogOptions;
pub use self::register::Found;
use self::rest::Rest;
pub use self::sql::SqlCatalog;
use crate::commit::cleanup;
use crate::io::{explain, location_of};
use crate::table::Version;
use crate::{Lake, Shape, TableName};

/// Marks a table as of our making. By its value, whoever had a REST catalog make one knows it for their own.
pub(crate) const CREATION: &str = "freshet.creation";

/// A change is durable once it has returned. One that fails may have been made all the same.
#[async_trait]
pub trait Catalog: Send + Sync {
    /// The location of the table's metadata file.
    async fn load(&self, name: &TableName) -> Result<Option<String>>;

    /// Adds a table, and its namespace if that is missing. False if the name is taken.
    async fn create(&self, name: &TableName, metadata: &str) -> Result<bool>;

    /// Points the table at `new`. False if it doesn't point at `expected`.
    async fn swap(&self, name: &TableName, expected: &str, new: &str) -> Result<bool>;

    /// All tables.
    async fn list(&self) -> Result<Vec<TableName>>;

    /// Forgets a table. False if it doesn't point at `expected`.
    async fn remove(&self, name: &TableName, expected: &str) -> Result<bool>;
}

/// How often a call starts over because the table changed under it.
pub(crate) const MAX_RACES: usize = 200;

pub(crate) fn too_busy() -> Error {
    Error::unavailable(format!("other writers changed the table first, {MAX_RACES} times in a row"))
}

fn down(reason: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("the catalog is unavailable: {reason}"))
}

#[derive(Clone)]
pub(crate) enum Backend {
    /// New tables go under `warehouse`.
    Pointers {
        catalog: Arc<dyn Catalog>,
        warehouse: String,
    },
    Rest(Arc<Rest>),
}

impl Lake {
    /// All tables, in order. It asks only once.
    pub async fn probe(&self) -> Result<Vec<TableName>> {
        let names = match &self.backend {
            Backend::Pointers { catalog, .. } => catalog.list().await?,
            Backend::Rest(rest) => rest.list().await?,
        };
        Ok(names.into_iter().map(|it| it.within(&self.name)).sorted().collect())
    }

    /// The location of a table's metadata file.
    pub(crate) async fn pointer(&self, name: &TableName) -> Result<Option<String>> {
        match &self.backend {
            Backend::Pointers { catalog, .. } => {
                retry("read the catalog", || catalog.load(name)).await
            }
            Backend::Rest(rest) => {
                Ok(retry("read the catalog", || rest.load(name)).await?.map(|it| it.location))
            }
        }
    }

    pub(crate) async fn load(&self, name: &TableName) -> Result<Option<Version>> {
        if let Backend::Rest(rest) = &self.backend {
            return retry("read the catalog", || rest.load(name)).await;
        }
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
        let folder = name.folder()?;
        if self.pointer(name).await?.is_some() {
            return Ok(false);
        }
        let (layout, creation) = (shape.layout(None)?, Uuid::new_v4().to_string());
        let options = shape.options().or(&self.defaults);
        properties.extend(options.initial_properties());
        properties.insert(CREATION.into(), creation.clone());
        let location = match &self.backend {
            Backend::Pointers { warehouse, .. } => self.free_folder(warehouse, &folder).await?,
            Backend::Rest(_) => folder,
        };
        let (schema, order) = (layout.schema.as_ref().clone(), shape.sort_order(&layout.schema)?);
        let version = options.format_version();
        let metadata =
            TableMetadataBuilder::new(schema, layout.spec, order, location, version, properties);
        let metadata = metadata.and_then(TableMetadataBuilder::build).map_err(explain)?.metadata;
        match &self.backend {
            Backend::Pointers { catalog, .. } => {
                Ok(self.add(&**catalog, name, metadata).await?.is_some())
            }
            Backend::Rest(rest) => Ok(retry("create a table", || rest.create(name, &metadata))
                .await?
                || self
                    .load(name)
                    .await?
                    .is_some_and(|it| it.property(CREATION) == Some(&creation))),
        }
    }

    /// A table that was renamed, or dropped by another engine, leaves its folder taken.
    async fn free_folder(&self, warehouse: &str, folder: &str) -> Result<String> {
        let warehouse = self.files.stores().open(warehouse)?;
        // One file alone is of a table that never had a row, or of a creation that was cut short.
        Ok(location_of(&match warehouse.child(folder).child("metadata").list().await?.len() {
            0 | 1 => warehouse.child(folder),
            _ => warehouse.child(&format!("{folder}+{:08x}", rand::random::<u32>())),
        }))
    }

    /// Makes `metadata` a new table's. `None` if the name is taken.
    async fn add(
        &self,
        catalog: &dyn Catalog,
        name: &TableName,
        metadata: TableMetadata,
    ) -> Result<Option<Version>> {
        let file = MetadataLocation::try_new_with_metadata(&metadata).map_err(explain)?;
        metadata.write_to(self.files.io(), &file).await.map_err(explain)?;
        let version = Version::new(name, &file.to_string(), metadata.into(), &self.files);
        // The name may have been taken by an attempt of our own, whose reply was lost.
        let is_ours = retry("create a table", || catalog.create(name, &version.location)).await?
            || self
                .load(name)
                .await?
                .is_some_and(|it| it.metadata.uuid() == version.metadata.uuid());
        if !is_ours {
            self.files.discard([version.location.clone()]).await;
        }
        Ok(is_ours.then_some(version))
    }

    pub(crate) async fn remove(&self, name: &TableName, deletes_files: bool) -> Result<bool> {
        let Some(mut location) = self.pointer(name).await? else { return Ok(false) };
        let catalog = match &self.backend {
            Backend::Pointers { catalog, .. } => catalog,
            Backend::Rest(rest) => {
                return retry("drop a table", || rest.remove(name)).await.map(|_| true);
            }
        };
        for _ in 0..MAX_RACES {
            if !retry("drop a table", || catalog.remove(name, &location)).await?
                && let Some(newer) = self.pointer(name).await?
            {
                location = newer;
                continue;
            }
            // Last, so that a table whose files are damaged can still be dropped.
            let deleted = async {
                cleanup::delete_table(&Version::read(&self.files, name, &location).await?).await
            };
            if deletes_files && let Err(error) = deleted.await {
                tracing::warn!(table = %name, %error, "some files of a dropped table are left");
            }
            Version::forget(&self.files, name);
            return Ok(true);
        }
        Err(too_busy())
    }
}
