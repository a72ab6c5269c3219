//! The built-in catalog, as other engines see it through Iceberg's REST protocol.
//!
//! They write their own data and manifests, and send what is to change. Nothing is expired or tidied on
//! the way. A table stays in the folder that it is given, since whoever chose another could have any
//! folder vacuumed.

use std::collections::HashMap;

use freshet_core::{Error, ErrorKind};
use iceberg::spec::{
    FormatVersion, Schema, SortOrder, TableMetadata, TableMetadataBuilder, UnboundPartitionSpec,
};
use iceberg::{TableRequirement, TableUpdate};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::sql::Properties;
use super::{MAX_RACES, too_busy};
use crate::commit::{apply, cleanup::Garbage};
use crate::io::explain;
use crate::table::Version;
use crate::{Catalog, Lake, SqlCatalog, TableName};

/// A namespace has dots between its levels, and a body is JSON.
#[derive(Clone, Debug)]
pub enum Call {
    Namespaces { parent: Option<String> },
    CreateNamespace(Value),
    Namespace(String),
    ChangeNamespace(String, Value),
    DropNamespace(String),
    Tables(String),
    Create(String, Value),
    Register(String, Value),
    Load(TableName),
    Commit(TableName, Value),
    Drop { table: TableName, purge: bool },
    Rename(Value),
}

/// An HTTP status, the name of Iceberg's exception, and the cause.
pub struct Refusal(pub u16, pub &'static str, pub String);

type Result<T> = std::result::Result<T, Refusal>;

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Invalid => bad(error),
            ErrorKind::Unavailable => Self(503, "ServiceUnavailableException", error.to_string()),
            _ => Self(500, "ServiceFailureException", error.to_string()),
        }
    }
}

fn bad(why: impl ToString) -> Refusal {
    Refusal(400, "BadRequestException", why.to_string())
}

fn taken(name: impl std::fmt::Display) -> Refusal {
    Refusal(409, "AlreadyExistsException", format!("{name} already exists"))
}

fn overtaken(why: impl ToString) -> Refusal {
    Refusal(409, "CommitFailedException", why.to_string())
}

fn no_table(name: &TableName) -> Refusal {
    Refusal(404, "NoSuchTableException", format!("there is no table {name}"))
}

fn parse<T: DeserializeOwned>(body: &Value) -> Result<T> {
    T::deserialize(body).map_err(bad)
}

fn joined(levels: &Value) -> Result<String> {
    let levels: Vec<String> = parse(levels)?;
    match levels.iter().any(|it| it.is_empty() || it.contains('.')) {
        true => Err(bad("a level of a namespace must not be empty, or hold a dot")),
        false => Ok(TableName::new(levels.join("."), "t"))
            .and_then(|it| Ok(it.folder().map(|_| it.namespace)?)),
    }
}

fn named(namespace: &str, body: &Value) -> Result<TableName> {
    let name = TableName::new(namespace, parse::<String>(&body["name"])?);
    Ok(name.folder().map(|_| name)?)
}

fn identified(body: &Value) -> Result<TableName> {
    named(&joined(&body["namespace"])?, body)
}

fn described(table: &Version) -> Value {
    json!({"metadata-location": table.location, "metadata": table.metadata, "config": {}})
}

impl Call {
    pub fn writes(&self) -> bool {
        !matches!(
            self,
            Self::Namespaces { .. } | Self::Namespace(_) | Self::Tables(_) | Self::Load(_)
        )
    }

    /// The table that it takes from under its name.
    pub fn removes(&self) -> Option<TableName> {
        match self {
            Self::Drop { table, .. } => Some(table.clone()),
            Self::Rename(body) => identified(&body["source"]).ok(),
            _ => None,
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Creation {
    location: Option<String>,
    schema: Schema,
    partition_spec: Option<UnboundPartitionSpec>,
    write_order: Option<SortOrder>,
    stage_create: Option<bool>,
    properties: Option<HashMap<String, String>>,
}

/// `catalog` is that of `lake`.
pub struct Served<'a> {
    pub lake: &'a Lake,
    pub catalog: &'a SqlCatalog,
}

impl Served<'_> {
    /// NULL if the answer has no body.
    pub async fn answer(&self, call: &Call) -> Result<Value> {
        let levels = |name: &str| json!(Vec::from_iter(name.split('.')));
        Ok(match call {
            Call::Namespaces { parent } => {
                let (all, parent) = (self.catalog.namespaces().await?, parent.as_deref());
                if let Some(parent) = parent {
                    self.namespace(parent).await?;
                }
                let own = all.keys().filter(|it| it.rsplit_once('.').map(|it| it.0) == parent);
                json!({"namespaces": Vec::from_iter(own.map(|it| levels(it)))})
            }
            Call::CreateNamespace(body) => {
                let (name, own) = (
                    joined(&body["namespace"])?,
                    parse::<Option<_>>(&body["properties"])?.unwrap_or_default(),
                );
                if self.catalog.namespaces().await?.contains_key(&name) {
                    return Err(taken(name));
                }
                self.catalog.change_namespace(&name, &own, &[]).await?;
                json!({"namespace": levels(&name), "properties": own})
            }
            Call::Namespace(name) => {
                json!({"namespace": levels(name), "properties": self.namespace(name).await?})
            }
            Call::ChangeNamespace(name, body) => self.change_namespace(name, body).await?,
            Call::DropNamespace(name) => {
                self.namespace(name).await?;
                let has_others = self
                    .catalog
                    .namespaces()
                    .await?
                    .keys()
                    .any(|it| it.starts_with(&format!("{name}.")));
                if has_others || !self.catalog.remove_namespace(name).await? {
                    return Err(Refusal(
                        409,
                        "NamespaceNotEmptyException",
                        format!("{name} is not empty"),
                    ));
                }
                Value::Null
            }
            Call::Tables(name) => {
                self.namespace(name).await?;
                let own = self.lake.tables().await?.into_iter().filter(|it| it.namespace == *name);
                json!({"identifiers": Vec::from_iter(own.map(|it| json!({"namespace": levels(name), "name": it.name})))})
            }
            Call::Create(namespace, body) => {
                self.create(&named(namespace, body)?, parse(body)?).await?
            }
            Call::Register(namespace, body) => {
                let (name, file) =
                    (named(namespace, body)?, parse::<String>(&body["metadata-location"])?);
                self.check_free(&name).await?;
                self.check_within(self.warehouse(), &file)?;
                self.lake.register(&name, &file).await?;
                described(&self.table(&name).await?)
            }
            Call::Load(name) => described(&self.table(name).await?),
            Call::Commit(name, body) => {
                let (requirements, updates) =
                    (parse::<Vec<_>>(&body["requirements"])?, parse::<Vec<_>>(&body["updates"])?);
                described(&match requirements.contains(&TableRequirement::NotExist) {
                    true => self.create_staged(name, updates).await?,
                    false => self.commit(name, &requirements, &updates).await?,
                })
            }
            Call::Drop { table, purge } => match self.lake.remove(table, *purge).await? {
                true => Value::Null,
                false => return Err(no_table(table)),
            },
            Call::Rename(body) => {
                let (from, to) = (identified(&body["source"])?, identified(&body["destination"])?);
                check_own(&from)?;
                self.table(&from).await?;
                self.check_free(&to).await?;
                self.catalog
                    .rename(&from, &to)
                    .await?
                    .then_some(Value::Null)
                    .ok_or_else(|| taken(to))?
            }
        })
    }

    fn warehouse(&self) -> &str {
        self.lake.warehouse().unwrap_or_default()
    }

    async fn namespace(&self, name: &str) -> Result<Properties> {
        let missing =
            || Refusal(404, "NoSuchNamespaceException", format!("there is no namespace {name}"));
        self.catalog.namespaces().await?.remove(name).ok_or_else(missing)
    }

    async fn table(&self, name: &TableName) -> Result<Version> {
        self.lake.load(name).await?.ok_or_else(|| no_table(name))
    }

    async fn check_free(&self, name: &TableName) -> Result<()> {
        check_own(name)?;
        self.namespace(&name.namespace).await?;
        self.lake.pointer(name).await?.map_or(Ok(()), |_| Err(taken(name)))
    }

    fn check_within(&self, folder: &str, file: &str) -> Result<()> {
        let place = |it| self.lake.files.open(it).map(|it| it.location() + "/");
        match place(file)?.starts_with(&place(folder)?) {
            true => Ok(()),
            false => Err(bad(format!("{file} lies outside {folder}"))),
        }
    }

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

    async fn change_namespace(&self, name: &str, body: &Value) -> Result<Value> {
        let updates: Properties = parse::<Option<_>>(&body["updates"])?.unwrap_or_default();
        let removals: Vec<String> = parse::<Option<_>>(&body["removals"])?.unwrap_or_default();
        if let Some(key) = removals.iter().find(|it| updates.contains_key(*it)) {
            return Err(Refusal(
                422,
                "UnprocessableEntityException",
                format!("`{key}` is both set and removed"),
            ));
        }
        let old = self.namespace(name).await?;
        self.catalog.change_namespace(name, &updates, &removals).await?;
        let (removed, missing): (Vec<_>, Vec<_>) =
            removals.iter().partition(|it| old.contains_key(*it));
        Ok(
            json!({"updated": Vec::from_iter(updates.keys()), "removed": removed, "missing": missing}),
        )
    }

    async fn create(&self, name: &TableName, creation: Creation) -> Result<Value> {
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
        self.check_paths(&metadata, None)?;
        if stage_create == Some(true) {
            return Ok(json!({"metadata": metadata, "config": {}}));
        }
        Ok(described(
            &self.lake.add(self.catalog, name, metadata).await?.ok_or_else(|| taken(name))?,
        ))
    }

    /// The updates build the table from nothing, with the ids that its files were written with.
    async fn create_staged(&self, name: &TableName, updates: Vec<TableUpdate>) -> Result<Version> {
        self.check_free(name).await.map_err(|it| if it.0 == 409 { overtaken(it.2) } else { it })?;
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
        self.check_paths(&metadata, None)?;
        self.lake
            .add(self.catalog, name, metadata)
            .await
            .map_err(unknown)?
            .ok_or_else(|| overtaken(taken(name).2))
    }

    async fn commit(
        &self,
        name: &TableName,
        requirements: &[TableRequirement],
        updates: &[TableUpdate],
    ) -> Result<Version> {
        check_own(name)?;
        let _turn = self.lake.writing.turn(name).await;
        for _ in 0..MAX_RACES {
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
            self.check_paths(&next.metadata, Some(old))?;
            let (mut drafts, mut garbage) = (Vec::new(), Garbage::default());
            garbage.add_metadata(&next);
            let next = table.write_next(next.metadata, &mut drafts).await?;
            if self.catalog.swap(name, &table.location, &next.location).await.map_err(unknown)? {
                next.remember();
                garbage.delete(self.lake, &next).await;
                return Ok(next);
            }
            self.lake.files.discard(drafts).await;
        }
        Err(overtaken(too_busy()))
    }

    /// What this process will write or read of the table's metadata must lie in its folder.
    fn check_paths(&self, next: &TableMetadata, old: Option<&TableMetadata>) -> Result<()> {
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

/// A client that is told so keeps the files that it has written.
fn unknown(error: Error) -> Refusal {
    Refusal(500, "CommitStateUnknownException", error.to_string())
}

fn check_own(name: &TableName) -> Result<()> {
    match *name == TableName::rejects() {
        true => Err(Refusal(403, "ForbiddenException", format!("only Freshet writes {name}"))),
        false => Ok(()),
    }
}
