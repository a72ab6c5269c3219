//! A table as it was at one moment. Later commits don't change it.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{Schema, SchemaRef};
use freshet_core::time::Micros;
use freshet_core::{Confinement, Error, Result};
use iceberg::spec::{
    Manifest, ManifestFile, SnapshotRef, SnapshotReference, TableMetadata, Transform,
};
use iceberg::{MetadataLocation, NamespaceIdent, Runtime, TableIdent, TableUpdate};
use serde::Deserialize;

use crate::io::{Files, explain};
use crate::shape::Layout;
use crate::types::{Form, lineage_of};
use crate::{Catalog, TableName, TableOptions};

/// One metadata file, and the way to the files below it.
#[derive(Clone, Debug)]
pub(crate) struct Version {
    pub name: TableName,
    /// What the catalog points at.
    pub location: String,
    pub metadata: Arc<TableMetadata>,
    pub files: Files,
    /// Those of `metadata`, once they have been asked for.
    refs: Arc<OnceLock<Refs>>,
}

type Refs = HashMap<String, SnapshotReference>;

pub(crate) fn is_metadata_file(name: &str) -> bool {
    name.trim_end_matches(".gz").ends_with(".metadata.json")
}

impl Version {
    pub fn new(
        name: &TableName,
        location: &str,
        metadata: Arc<TableMetadata>,
        files: &Files,
    ) -> Self {
        // Whoever can write a bucket must not be able to have this machine's files read.
        let files = match location.split_once("://") {
            Some((scheme, _)) if scheme != "file" => {
                files.with_stores(files.stores().clone().confined(Confinement::to([])))
            }
            _ => files.clone(),
        };
        Self {
            name: name.clone(),
            location: location.into(),
            metadata,
            files,
            refs: Arc::default(),
        }
    }

    pub async fn read(files: &Files, name: &TableName, location: &str) -> Result<Self> {
        let known =
            files.cache.get::<(String, Arc<TableMetadata>, Arc<OnceLock<Refs>>)>(&name.to_string());
        if let Some((_, metadata, refs)) = known.as_deref().filter(|it| it.0 == location) {
            return Ok(Self {
                refs: refs.clone(),
                ..Self::new(name, location, metadata.clone(), files)
            });
        }
        let metadata = TableMetadata::read_from(files.io(), location).await;
        let version =
            Self::new(name, location, metadata.map_err(|it| damaged(location, it))?.into(), files);
        version.remember();
        Ok(version)
    }

    /// In place of the table's last.
    fn remember(&self) {
        let bytes =
            2000 * self.metadata.snapshots().len() + 300 * self.metadata.last_column_id() as usize;
        let known = (self.location.clone(), self.metadata.clone(), self.refs.clone());
        self.files.cache.put(&self.name.to_string(), known, bytes + 20_000);
    }

    pub fn forget(files: &Files, name: &TableName) {
        files.cache.forget(&name.to_string());
    }

    /// The same table, as some updates would make it.
    pub fn with(&self, metadata: Arc<TableMetadata>) -> Self {
        Self { metadata, refs: Arc::default(), ..self.clone() }
    }

    /// Writes the metadata file that `updates` make of this one, notes it in `drafts`, and points the
    /// catalog at it. `None` if the catalog has moved on.
    pub async fn swap(
        &self,
        catalog: &dyn Catalog,
        next: TableMetadata,
        updates: &[TableUpdate],
        drafts: &mut Vec<String>,
    ) -> Result<Option<Self>> {
        let file = match self.location.parse::<MetadataLocation>() {
            Ok(current) => current.with_next_version().try_with_new_metadata(&next),
            // A table that was registered from elsewhere may name its files in another way.
            Err(_) => MetadataLocation::try_new_with_metadata(&next),
        };
        let file = file.map_err(explain)?;
        drafts.push(file.to_string());
        next.write_to(self.files.io(), &file).await.map_err(explain)?;
        let next = Self { location: file.to_string(), ..self.with(next.into()) };
        next.inherit_refs(self, updates);
        Ok(catalog
            .swap(&self.name, &self.location, &next.location)
            .await?
            .then_some(next)
            .inspect(Self::remember))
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
        let (cache, location) = (&self.files.cache, snapshot.manifest_list());
        if let Some(known) = cache.get::<Vec<ManifestFile>>(location) {
            return Ok(known.to_vec());
        }
        let list = self.iceberg()?.manifest_list_reader(snapshot).load().await;
        let list =
            Vec::from_iter(list.map_err(|error| damaged(location, error))?.consume_entries());
        // Old ones are read once, as they expire.
        if self.metadata.current_snapshot_id() == Some(snapshot.snapshot_id()) {
            cache.put(location, list.clone(), 600 * list.len());
            let parent =
                snapshot.parent_snapshot_id().and_then(|it| self.metadata.snapshot_by_id(it));
            parent.inspect(|it| cache.forget(it.manifest_list()));
        }
        Ok(list)
    }

    /// Those of the current snapshot.
    pub async fn current_manifests(&self) -> Result<Vec<ManifestFile>> {
        match self.metadata.current_snapshot() {
            Some(snapshot) => self.manifests(snapshot).await,
            None => Ok(Vec::new()),
        }
    }

    /// Its entries come with the sequence numbers and row ids that they inherit.
    pub async fn manifest(&self, file: &ManifestFile) -> Result<Arc<Manifest>> {
        // One from before the table became version 3 gets its row ids later.
        let known = self.files.cache.get::<(Option<u64>, Arc<Manifest>)>(&file.manifest_path);
        if let Some(known) = known.filter(|it| it.0 == file.first_row_id) {
            return Ok(known.1.clone());
        }
        let manifest = self.iceberg()?.manifest_reader().read(file).await;
        let manifest = Arc::new(manifest.map_err(|error| damaged(&file.manifest_path, error))?);
        let sizes =
            manifest.entries().iter().map(|it| 800 + 400 * it.data_file.column_sizes().len());
        let bytes =
            sizes.sum::<usize>() + 600 * manifest.metadata().schema.highest_field_id() as usize;
        self.files.cache.put(
            &file.manifest_path,
            (file.first_row_id, manifest.clone()),
            bytes + 4000,
        );
        Ok(manifest)
    }

    /// The branches and tags, which the `iceberg` crate shows only in its JSON.
    pub fn refs(&self) -> Result<Refs> {
        #[derive(Deserialize)]
        struct Part {
            refs: Option<Refs>,
        }
        if let Some(known) = self.refs.get() {
            return Ok(known.clone());
        }
        let json = serde_json::to_vec(&*self.metadata).map_err(Error::internal)?;
        let Part { refs } = serde_json::from_slice(&json).map_err(Error::internal)?;
        Ok(self.refs.get_or_init(|| refs.unwrap_or_default()).clone())
    }

    /// Spares the next commit that detour, where `updates` have made this version of `old`.
    fn inherit_refs(&self, old: &Self, updates: &[TableUpdate]) {
        let Some(mut refs) = old.refs.get().cloned() else { return };
        for update in updates {
            match update {
                TableUpdate::SetSnapshotRef { ref_name, reference } => {
                    _ = refs.insert(ref_name.clone(), reference.clone())
                }
                TableUpdate::RemoveSnapshotRef { ref_name } => _ = refs.remove(ref_name),
                _ => {}
            }
        }
        refs.retain(|name, _| self.metadata.snapshot_for_ref(name).is_some());
        self.refs.get_or_init(|| refs);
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

/// The `iceberg` crate would divide by zero.
pub(crate) fn check_transforms(table: &TableMetadata) -> Result<()> {
    let partitions = table.partition_specs_iter().flat_map(|it| it.fields()).map(|it| it.transform);
    let mut all = partitions.chain(table.default_sort_order().fields.iter().map(|it| it.transform));
    let none = all.find(|it| matches!(it, Transform::Bucket(0) | Transform::Truncate(0)));
    none.map_or(Ok(()), |it| {
        Err(Error::invalid(format!("{it} is no transform: its number must be 1 or more")))
    })
}

pub(crate) fn damaged(location: &str, error: iceberg::Error) -> Error {
    naming(location, explain(error))
}

/// Names the file in an error that doesn't.
pub(crate) fn naming(location: &str, error: Error) -> Error {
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
        check_transforms(&version.metadata)?;
        let layout = Layout::of(&version.metadata);
        Ok(Self { columns: Arc::new(layout.columns()?), own_suffix: layout.file_suffix(), version })
    }

    /// In version 3, with two more columns: each row's id, and the sequence number of its last change.
    #[must_use]
    pub fn with_lineage(&self) -> Self {
        let fields =
            self.columns.fields().iter().cloned().chain(lineage_of(self.metadata(), Form::Plain));
        Self { columns: Schema::new(Vec::from_iter(fields)).into(), ..self.clone() }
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

    /// Each term of its sort order, likewise.
    pub fn describe_order(&self) -> Vec<String> {
        crate::order::describe(self.metadata())
    }

    /// Differs whenever its rows or its columns may.
    pub fn identity(&self) -> String {
        let (metadata, mapping) =
            (self.metadata(), self.version.property("schema.name-mapping.default"));
        let state = (metadata.uuid(), metadata.current_snapshot_id(), metadata.current_schema_id());
        format!("{} {state:?} {mapping:?}", self.version.files.cache.scope)
    }

    /// As its UUID tells, or else the oldest thing that it remembers.
    pub fn created_at(&self) -> Micros {
        let (metadata, by_uuid) = (self.metadata(), self.metadata().uuid().get_timestamp());
        let times = metadata
            .metadata_log()
            .iter()
            .map(|it| it.timestamp_ms)
            .chain(metadata.snapshots().map(|it| it.timestamp_ms()));
        let made = by_uuid
            .map(|it| it.to_unix())
            .map(|it| (it.0 * 1000) as i64 + i64::from(it.1 / 1_000_000));
        times.chain(made).fold(metadata.last_updated_ms(), i64::min).saturating_mul(1000)
    }

    pub fn options(&self) -> TableOptions {
        TableOptions::from_properties(self.metadata().properties())
    }

    pub fn metadata(&self) -> &TableMetadata {
        &self.version.metadata
    }
}
