//! A catalog in the layout of Iceberg's JDBC catalog, in SQLite or Postgres.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use async_trait::async_trait;
use freshet_core::Result;

use super::database::{Database, Statement};
use crate::name::LAKE;
use crate::{Catalog, TableName};

/// `iceberg_type` is left NULL, which every client reads as a table. No statement names it, so a
/// file in the older layout without it works too.
pub(super) const LAYOUT: &str = "
    CREATE TABLE IF NOT EXISTS iceberg_tables (
        catalog_name VARCHAR(255) NOT NULL,
        table_namespace VARCHAR(255) NOT NULL,
        table_name VARCHAR(255) NOT NULL,
        metadata_location VARCHAR(1000),
        previous_metadata_location VARCHAR(1000),
        iceberg_type VARCHAR(5),
        PRIMARY KEY (catalog_name, table_namespace, table_name));
    CREATE TABLE IF NOT EXISTS iceberg_namespace_properties (
        catalog_name VARCHAR(255) NOT NULL,
        namespace VARCHAR(255) NOT NULL,
        property_key VARCHAR(255) NOT NULL,
        property_value VARCHAR(1000),
        PRIMARY KEY (catalog_name, namespace, property_key))";

/// Iceberg's mark of a namespace that has nothing else.
const EXISTS: &str = "exists";

// In each, `$1` is the catalog's name.
const SET_PROPERTY: &str = "
    INSERT INTO iceberg_namespace_properties VALUES ($1, $2, $3, $4)
    ON CONFLICT (catalog_name, namespace, property_key) DO UPDATE SET property_value = $4";

const PROPERTIES: &str = "SELECT * FROM iceberg_namespace_properties WHERE catalog_name = $1";

const REMOVE_PROPERTY: &str = "
    DELETE FROM iceberg_namespace_properties
    WHERE catalog_name = $1 AND namespace = $2 AND property_key = $3";

const REMOVE_NAMESPACE: &str = "
    DELETE FROM iceberg_namespace_properties WHERE catalog_name = $1 AND namespace = $2
        AND NOT EXISTS (SELECT 1 FROM iceberg_tables WHERE catalog_name = $1 AND table_namespace = $2)";

const ADD_TABLE: &str = "
    INSERT INTO iceberg_tables (catalog_name, table_namespace, table_name, metadata_location)
    VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";

const LIST: &str = "SELECT * FROM iceberg_tables WHERE catalog_name = $1";

const LOAD: &str = "
    SELECT * FROM iceberg_tables
    WHERE catalog_name = $1 AND table_namespace = $2 AND table_name = $3";

const SWAP: &str = "
    UPDATE iceberg_tables SET metadata_location = $5, previous_metadata_location = $4
    WHERE catalog_name = $1 AND table_namespace = $2 AND table_name = $3 AND metadata_location = $4";

const RENAME: &str = "
    UPDATE iceberg_tables SET table_namespace = $4, table_name = $5
    WHERE catalog_name = $1 AND table_namespace = $2 AND table_name = $3 AND NOT EXISTS (
        SELECT 1 FROM iceberg_tables
        WHERE catalog_name = $1 AND table_namespace = $4 AND table_name = $5)";

const REMOVE: &str = "
    DELETE FROM iceberg_tables
    WHERE catalog_name = $1 AND table_namespace = $2 AND table_name = $3 AND metadata_location = $4";

pub(crate) type Properties = BTreeMap<String, String>;

pub struct SqlCatalog {
    pub(super) name: String,
    pub(super) database: Database,
}

impl SqlCatalog {
    /// The built-in one. Its file is made with the first table, and until then it is empty.
    pub fn sqlite(path: PathBuf) -> Self {
        Self { name: LAKE.into(), database: Database::Sqlite(path) }
    }

    /// The built-in one of a cluster. `licence` may give a query that begins each write, and must give a row.
    pub fn postgres(
        options: impl Fn() -> Result<sqlx::postgres::PgConnectOptions> + Send + Sync + 'static,
        licence: impl Fn() -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        let postgres = super::database::Postgres {
            options: Box::new(options),
            licence: Box::new(licence),
            idle: None.into(),
        };
        Self { name: LAKE.into(), database: Database::Postgres(postgres.into()) }
    }

    fn statement<'a>(&'a self, sql: &'static str, values: &[&'a str]) -> Statement<'a> {
        (sql, [&[self.name.as_str()], values].concat())
    }

    /// Whether it changed a row.
    async fn change(&self, sql: &'static str, values: &[&str]) -> Result<bool> {
        self.database.write(&[self.statement(sql, values)], false).await
    }

    /// Views share the table.
    async fn tables(&self, sql: &'static str, values: &[&str]) -> Result<Vec<Properties>> {
        let mut rows = self.database.read(self.statement(sql, values)).await?;
        rows.retain(|it| it.get("iceberg_type").is_none_or(|it| it == "TABLE"));
        Ok(rows)
    }

    /// Each with its properties, and with those above it.
    pub(crate) async fn namespaces(&self) -> Result<BTreeMap<String, Properties>> {
        let mut all = BTreeMap::<_, Properties>::new();
        for mut row in self.database.read(self.statement(PROPERTIES, &[])).await? {
            let [namespace, key, value] = ["namespace", "property_key", "property_value"]
                .map(|it| row.remove(it).unwrap_or_default());
            all.entry(namespace).or_default().extend((key != EXISTS).then_some((key, value)));
        }
        let named =
            self.list().await?.into_iter().map(|it| it.namespace).chain(all.keys().cloned());
        for name in BTreeSet::from_iter(named) {
            for end in name.match_indices('.').map(|it| it.0).chain([name.len()]) {
                all.entry(name[..end].into()).or_default();
            }
        }
        Ok(all)
    }

    /// Makes the namespace, if it is missing.
    pub(crate) async fn change_namespace(
        &self,
        name: &str,
        updates: &Properties,
        removals: &[String],
    ) -> Result<()> {
        let updates =
            updates.iter().map(|it| (it.0.as_str(), it.1.as_str())).chain([(EXISTS, "true")]);
        let updates = updates.map(|(key, value)| self.statement(SET_PROPERTY, &[name, key, value]));
        let removals = removals.iter().map(|key| self.statement(REMOVE_PROPERTY, &[name, key]));
        self.database.write(&Vec::from_iter(removals.chain(updates)), true).await.map(drop)
    }

    /// False if it has a table.
    pub(crate) async fn remove_namespace(&self, name: &str) -> Result<bool> {
        self.change(REMOVE_NAMESPACE, &[name]).await
    }

    /// False if the one is missing, or the other is taken.
    pub(crate) async fn rename(&self, from: &TableName, to: &TableName) -> Result<bool> {
        self.change(RENAME, &[&from.namespace, &from.name, &to.namespace, &to.name]).await
    }
}

#[async_trait]
impl Catalog for SqlCatalog {
    async fn load(&self, name: &TableName) -> Result<Option<String>> {
        let mut rows = self.tables(LOAD, &[&name.namespace, &name.name]).await?;
        Ok(rows.pop().and_then(|mut it| it.remove("metadata_location")))
    }

    async fn create(&self, name: &TableName, metadata: &str) -> Result<bool> {
        let statements = [
            self.statement(SET_PROPERTY, &[&name.namespace, EXISTS, "true"]),
            self.statement(ADD_TABLE, &[&name.namespace, &name.name, metadata]),
        ];
        self.database.write(&statements, true).await
    }

    async fn swap(&self, name: &TableName, expected: &str, new: &str) -> Result<bool> {
        self.change(SWAP, &[&name.namespace, &name.name, expected, new]).await
    }

    async fn list(&self) -> Result<Vec<TableName>> {
        let name = |mut row: Properties| {
            Some(TableName::new(row.remove("table_namespace")?, row.remove("table_name")?))
        };
        Ok(self.tables(LIST, &[]).await?.into_iter().filter_map(name).collect())
    }

    async fn remove(&self, name: &TableName, expected: &str) -> Result<bool> {
        self.change(REMOVE, &[&name.namespace, &name.name, expected]).await
    }
}
