//! A table as it was at one moment. Later commits don't change it.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use freshet_core::{Error, Result};
use iceberg::spec::{Manifest, ManifestFile, SnapshotRef, SnapshotReference, TableMetadata};
use iceberg::{NamespaceIdent, Runtime, TableIdent};
use serde::Deserialize;

use crate::TableName;
use crate::io::{Files, explain};
use crate::shape::Layout;

/// One metadata file, and the way to the files below it.
#[derive(Clone, Debug)]
pub(crate) struct Version {
    pub name: TableName,
    /// What the catalog points at.
    pub location: String,
    pub metadata: Arc<TableMetadata>,
    pub files: Files,
}

impl Version {
    pub async fn read(files: &Files, name: &TableName, location: &str) -> Result<Self> {
        let metadata = TableMetadata::read_from(files.io(), location).await;
        let metadata = Arc::new(metadata.map_err(|error| damaged(location, error))?);
        Ok(Self { name: name.clone(), location: location.into(), metadata, files: files.clone() })
    }

    pub fn iceberg(&self) -> Result<iceberg::table::Table> {
        let namespace = NamespaceIdent::new(self.name.namespace.clone());
        iceberg::table::Table::builder()
            .identifier(TableIdent::new(namespace, self.name.name.clone()))
            .metadata(self.metadata.clone())
            .file_io(self.files.io().clone())
            .runtime(Runtime::try_current().map_err(explain)?)
            .disable_cache()
            .build()
            .map_err(explain)
    }

    pub async fn manifests(&self, snapshot: &SnapshotRef) -> Result<Vec<ManifestFile>> {
        let list = self.iceberg()?.manifest_list_reader(snapshot).load().await;
        let list = list.map_err(|error| damaged(snapshot.manifest_list(), error))?;
        Ok(list.consume_entries().into_iter().collect())
    }

    /// Its entries come with the sequence numbers and row ids that they inherit.
    pub async fn manifest(&self, file: &ManifestFile) -> Result<Manifest> {
        let manifest = self.iceberg()?.manifest_reader().read(file).await;
        manifest.map_err(|error| damaged(&file.manifest_path, error))
    }

    /// The branches and tags, which the `iceberg` crate shows only in its JSON.
    pub fn refs(&self) -> Result<HashMap<String, SnapshotReference>> {
        #[derive(Deserialize)]
        struct Refs {
            refs: Option<HashMap<String, SnapshotReference>>,
        }
        let json = serde_json::to_vec(&*self.metadata).map_err(Error::internal)?;
        let Refs { refs } = serde_json::from_slice(&json).map_err(Error::internal)?;
        Ok(refs.unwrap_or_default())
    }

    /// A snapshot and its ancestors, as far back as the table has them.
    pub fn ancestry(&self, head: Option<i64>) -> impl Iterator<Item = &SnapshotRef> {
        let parent = |it: &&SnapshotRef| self.metadata.snapshot_by_id(it.parent_snapshot_id()?);
        let line =
            std::iter::successors(head.and_then(|it| self.metadata.snapshot_by_id(it)), parent);
        line.take(self.metadata.snapshots().len())
    }

    pub fn property(&self, key: &str) -> Option<&str> {
        self.metadata.properties().get(key).map(String::as_str)
    }

    /// The rows in its data files, deleted ones included, if its last writer counted them.
    pub fn rows(&self) -> Option<u64> {
        let Some(snapshot) = self.metadata.current_snapshot() else { return Some(0) };
        snapshot.summary().additional_properties.get("total-records")?.parse().ok()
    }
}

/// Names the file in an error that doesn't.
pub(crate) fn damaged(location: &str, error: iceberg::Error) -> Error {
    let error = explain(error);
    let file = location.rsplit('/').next().unwrap_or(location);
    if error.to_string().contains(file) { error } else { error.context(location) }
}

#[derive(Clone, Debug)]
pub struct Table {
    pub(crate) version: Version,
    columns: SchemaRef,
    /// How the names end of the files that we wrote with these columns.
    pub(crate) own_suffix: String,
}

impl Table {
    pub(crate) fn new(version: Version) -> Result<Self> {
        let layout = Layout::of(&version.metadata);
        Ok(Self { columns: Arc::new(layout.columns()?), own_suffix: layout.file_suffix(), version })
    }

    /// Blocks a thread that isn't one of the runtime's own.
    pub(crate) fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.version.files.stores().runtime().block_on(future)
    }

    pub fn name(&self) -> &TableName {
        &self.version.name
    }

    pub fn schema(&self) -> SchemaRef {
        self.columns.clone()
    }

    /// The pipeline that created it.
    pub fn creator(&self) -> Option<&str> {
        self.version.property(crate::sink::CREATOR)
    }

    /// Each partition term, as SQL writes it.
    pub fn describe_partitioning(&self) -> Vec<String> {
        Layout::of(&self.version.metadata).describe_partitioning()
    }

    pub fn metadata(&self) -> &TableMetadata {
        &self.version.metadata
    }
}
