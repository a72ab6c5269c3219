//! The built-in catalog, as other engines see it through Iceberg's REST protocol.
//!
//! They write their own data and manifests, and send what is to change. Nothing is expired or tidied on
//! the way. A table stays in the folder that it is given, since whoever chose another could have any
//! folder vacuumed.

mod commit;
mod refusal;

use iceberg::TableRequirement;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::refusal::Refusal;
use self::refusal::{Result, bad, no_table, taken};
use super::sql::Properties;
use crate::table::Version;
use crate::{Lake, SqlCatalog, TableName};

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
            Call::Drop { table, purge } => {
                match check_own(table).map(|()| self.lake.remove(table, *purge))?.await? {
                    true => Value::Null,
                    false => return Err(no_table(table)),
                }
            }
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
        match self.lake.files.open(folder)?.contains(&self.lake.files.open(file)?) {
            true => Ok(()),
            false => Err(bad(format!("{file} lies outside {folder}"))),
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
}

fn check_own(name: &TableName) -> Result<()> {
    match *name == TableName::rejects() {
        true => Err(Refusal(403, "ForbiddenException", format!("only Freshet writes {name}"))),
        false => Ok(()),
    }
}
