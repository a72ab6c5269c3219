//! The built-in catalog: a SQLite file in the layout of Iceberg's JDBC catalog.
//!
//! Each call has a connection of its own, so an idle process holds no lock and no thread.

use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use freshet_core::{Error, Result};
use sqlx::sqlite::{SqliteConnectOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, SqliteConnection};

use crate::{Catalog, TableName};

/// `iceberg_type` is left NULL, which every client reads as a table. No statement names it, so a
/// file in the older layout without it works too.
const LAYOUT: &str = "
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

const ADD_NAMESPACE: &str =
    "INSERT OR IGNORE INTO iceberg_namespace_properties VALUES ('lake', ?1, 'exists', 'true')";

const ADD_TABLE: &str = "
    INSERT OR IGNORE INTO iceberg_tables
        (catalog_name, table_namespace, table_name, metadata_location)
    VALUES ('lake', ?1, ?2, ?3)";

const LOAD: &str = "
    SELECT metadata_location FROM iceberg_tables
    WHERE catalog_name = 'lake' AND table_namespace = ?1 AND table_name = ?2";

const LIST: &str = "
    SELECT table_namespace, table_name FROM iceberg_tables WHERE catalog_name = 'lake'
    ORDER BY 1, 2";

const SWAP: &str = "
    UPDATE iceberg_tables SET metadata_location = ?4, previous_metadata_location = ?3
    WHERE catalog_name = 'lake' AND table_namespace = ?1 AND table_name = ?2
        AND metadata_location = ?3";

const REMOVE: &str = "
    DELETE FROM iceberg_tables
    WHERE catalog_name = 'lake' AND table_namespace = ?1 AND table_name = ?2
        AND metadata_location = ?3";

#[derive(Debug)]
pub struct SqliteCatalog {
    path: PathBuf,
}

impl SqliteCatalog {
    /// The file is made with the first table. Until then, the catalog is empty.
    pub fn new(path: PathBuf) -> Self {
        Self { path }
    }

    async fn connect(&self, create: bool) -> sqlx::Result<SqliteConnection> {
        SqliteConnectOptions::new()
            .filename(&self.path)
            .create_if_missing(create)
            // A commit is the removal of the journal. EXTRA is FULL, and syncs that removal too.
            .synchronous(SqliteSynchronous::Extra)
            .busy_timeout(Duration::from_secs(10))
            .disable_statement_logging()
            .connect()
            .await
    }

    /// Runs `work` on the catalog, or gives the empty answer if nobody has made one yet.
    async fn existing<T: Default, F>(&self, work: impl FnOnce(SqliteConnection) -> F) -> Result<T>
    where
        F: Future<Output = sqlx::Result<T>>,
    {
        if !self.path.try_exists().map_err(|error| self.explain(error.into()))? {
            return Ok(T::default());
        }
        match async { work(self.connect(false).await?).await }.await {
            Err(sqlx::Error::Database(error)) if error.message().starts_with("no such table") => {
                Ok(T::default())
            }
            result => result.map_err(|error| self.explain(error)),
        }
    }

    fn explain(&self, error: sqlx::Error) -> Error {
        const BUSY: i32 = 5;
        const LOCKED: i32 = 6;
        let code = error.as_database_error().and_then(|it| it.code()?.parse::<i32>().ok());
        let error = match code.map(|extended| extended & 0xff) {
            Some(BUSY | LOCKED) => Error::unavailable(error),
            _ => Error::failed(error),
        };
        error.context(self.path.display())
    }
}

#[async_trait]
impl Catalog for SqliteCatalog {
    async fn load(&self, name: &TableName) -> Result<Option<String>> {
        let query = sqlx::query_scalar(LOAD).bind(&name.namespace).bind(&name.name);
        self.existing(|mut db| async move { query.fetch_optional(&mut db).await }).await
    }

    async fn create(&self, name: &TableName, metadata: &str) -> Result<bool> {
        if let Some(folder) = std::path::absolute(&self.path)?.parent().map(PathBuf::from) {
            tokio::task::spawn_blocking(move || freshet_store::create_dir_all(&folder)).await??;
        }
        let added = async {
            let mut db = self.connect(true).await?;
            // Taking the lock first lets rivals queue; upgrading a read lock would fail at once.
            let mut change = db.begin_with("BEGIN IMMEDIATE").await?;
            sqlx::query(LAYOUT).execute(&mut *change).await?;
            sqlx::query(ADD_NAMESPACE).bind(&name.namespace).execute(&mut *change).await?;
            let add = sqlx::query(ADD_TABLE).bind(&name.namespace).bind(&name.name).bind(metadata);
            let added = add.execute(&mut *change).await?.rows_affected() == 1;
            change.commit().await.map(|()| added)
        };
        added.await.map_err(|error| self.explain(error))
    }

    async fn swap(&self, name: &TableName, expected: &str, new: &str) -> Result<bool> {
        let query = sqlx::query(SWAP).bind(&name.namespace).bind(&name.name);
        let query = query.bind(expected).bind(new);
        self.existing(
            |mut db| async move { Ok(query.execute(&mut db).await?.rows_affected() == 1) },
        )
        .await
    }

    async fn list(&self) -> Result<Vec<TableName>> {
        let query = sqlx::query_as::<_, (String, String)>(LIST);
        let rows = self.existing(|mut db| async move { query.fetch_all(&mut db).await }).await?;
        Ok(rows.into_iter().map(|(namespace, name)| TableName { namespace, name }).collect())
    }

    async fn remove(&self, name: &TableName, expected: &str) -> Result<bool> {
        let query = sqlx::query(REMOVE).bind(&name.namespace).bind(&name.name).bind(expected);
        self.existing(
            |mut db| async move { Ok(query.execute(&mut db).await?.rows_affected() == 1) },
        )
        .await
    }
}
