//! Stored definitions, the record of each pipeline's last run, and what is asked of its mirrored
//! tables, in SQLite.
//!
//! Definitions are kept as the SQL that declared them. This crate parses none of it, and holds
//! nothing that exactly-once depends on: that is all in the checkpoints.

mod tables;

use std::path::{Path, PathBuf};
use std::time::Duration;

use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use sqlx::sqlite::{SqliteConnectOptions, SqliteRow, SqliteSynchronous};
use sqlx::{Connection, Executor, Row, SqliteConnection};

pub use crate::tables::{Request, TableRecord};

/// Each brings the database from the version that is its index to the next.
const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE definitions (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        sql TEXT NOT NULL,
        UNIQUE (kind, name)
    );
    CREATE TABLE pipelines (
        name TEXT PRIMARY KEY,
        run TEXT NOT NULL,
        script TEXT NOT NULL,
        working_dir TEXT NOT NULL,
        checkpoint_url TEXT NOT NULL,
        state TEXT NOT NULL,
        error TEXT,
        started_at INTEGER NOT NULL,
        ended_at INTEGER
    );",
    "
    CREATE TABLE mirrored_tables (
        pipeline TEXT NOT NULL,
        mirror TEXT NOT NULL,
        name TEXT NOT NULL,
        is_paused INTEGER NOT NULL DEFAULT FALSE,
        copies_asked INTEGER NOT NULL DEFAULT 0,
        verdict TEXT,
        verified_at INTEGER,
        verified_copies INTEGER,
        PRIMARY KEY (pipeline, mirror, name)
    );",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Definition {
    /// The namespace that its name is unique in.
    pub kind: String,
    pub name: String,
    pub sql: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PipelineRecord {
    pub name: String,
    /// Tells this run from one that has taken over since.
    pub run: String,
    pub script: String,
    pub working_dir: String,
    pub checkpoint_url: String,
    pub state: String,
    pub error: Option<String>,
    pub started_at: Micros,
    pub ended_at: Option<Micros>,
}

/// The database is made by the first write. Reading one that doesn't exist leaves no trace.
#[derive(Clone, Debug)]
pub struct Meta {
    path: PathBuf,
}

impl Meta {
    pub fn new(data_dir: &Path) -> Self {
        Self { path: data_dir.join("freshet.db") }
    }

    /// In the order in which they were first declared.
    pub async fn definitions(&self) -> Result<Vec<Definition>> {
        self.read("SELECT kind, name, sql FROM definitions ORDER BY position", |row| {
            Ok(Definition { kind: row.try_get(0)?, name: row.try_get(1)?, sql: row.try_get(2)? })
        })
        .await
    }

    pub async fn define(&self, definition: &Definition) -> Result<()> {
        let sql = "INSERT INTO definitions (kind, name, sql) VALUES (?, ?, ?)
                   ON CONFLICT (kind, name) DO UPDATE SET sql = excluded.sql";
        let Definition { kind, name, sql: text } = definition;
        self.write(sqlx::query(sql).bind(kind).bind(name).bind(text)).await
    }

    pub async fn undefine(&self, kind: &str, name: &str) -> Result<()> {
        let sql = "DELETE FROM definitions WHERE kind = ? AND name = ?";
        self.write(sqlx::query(sql).bind(kind).bind(name)).await
    }

    pub async fn pipelines(&self) -> Result<Vec<PipelineRecord>> {
        self.read("SELECT * FROM pipelines ORDER BY name", |row| {
            Ok(PipelineRecord {
                name: row.try_get("name")?,
                run: row.try_get("run")?,
                script: row.try_get("script")?,
                working_dir: row.try_get("working_dir")?,
                checkpoint_url: row.try_get("checkpoint_url")?,
                state: row.try_get("state")?,
                error: row.try_get("error")?,
                started_at: row.try_get("started_at")?,
                ended_at: row.try_get("ended_at")?,
            })
        })
        .await
    }

    /// Records a run, unless one that started later has been recorded.
    pub async fn record(&self, pipeline: &PipelineRecord) -> Result<()> {
        let sql = "INSERT OR REPLACE INTO pipelines SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9
                   WHERE ?9 IS NULL
                      OR NOT EXISTS (SELECT 1 FROM pipelines WHERE name = ?1 AND run <> ?2)";
        let query = sqlx::query(sql)
            .bind(&pipeline.name)
            .bind(&pipeline.run)
            .bind(&pipeline.script)
            .bind(&pipeline.working_dir)
            .bind(&pipeline.checkpoint_url)
            .bind(&pipeline.state)
            .bind(&pipeline.error)
            .bind(pipeline.started_at)
            .bind(pipeline.ended_at);
        self.write(query).await
    }

    pub async fn forget(&self, pipeline: &str) -> Result<()> {
        self.forget_tables(pipeline).await?;
        self.write(sqlx::query("DELETE FROM pipelines WHERE name = ?").bind(pipeline)).await
    }

    async fn read<'q, T>(
        &self,
        query: impl sqlx::Execute<'q, sqlx::Sqlite> + 'q,
        parse: impl Fn(&SqliteRow) -> sqlx::Result<T>,
    ) -> Result<Vec<T>> {
        if !self.path.exists() {
            return Ok(Vec::new());
        }
        let rows = self.connect().await?.fetch_all(query).await;
        rows.and_then(|rows| rows.iter().map(parse).collect()).map_err(|it| self.failed(it))
    }

    async fn write<'q>(&self, query: impl sqlx::Execute<'q, sqlx::Sqlite> + 'q) -> Result<()> {
        if let Some(folder) = self.path.parent() {
            freshet_store::create_dir_all(folder)?;
        }
        self.connect().await?.execute(query).await.map(drop).map_err(|it| self.failed(it))
    }

    async fn connect(&self) -> Result<SqliteConnection> {
        let options = SqliteConnectOptions::new()
            .filename(&self.path)
            .create_if_missing(true)
            // With a rollback journal, FULL alone leaves the journal's removal unsynced.
            .synchronous(SqliteSynchronous::Extra)
            .busy_timeout(Duration::from_secs(30));
        let failed = |error| self.failed(error);
        let mut connection = SqliteConnection::connect_with(&options).await.map_err(failed)?;
        if migrate(&mut connection).await.map_err(failed)? > MIGRATIONS.len() {
            let message = "it was written by a newer version of Freshet";
            return Err(Error::failed(message).context(self.path.display()));
        }
        Ok(connection)
    }

    fn failed(&self, error: sqlx::Error) -> Error {
        Error::failed(error).context(self.path.display())
    }
}

/// Brings the database up to date, and gives the version in which it was found.
async fn migrate(connection: &mut SqliteConnection) -> sqlx::Result<usize> {
    async fn version(connection: &mut SqliteConnection) -> sqlx::Result<usize> {
        let version: u32 = connection.fetch_one("PRAGMA user_version").await?.try_get(0)?;
        Ok(version as usize)
    }

    let found = version(connection).await?;
    if found < MIGRATIONS.len() {
        let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
        // Another process may have got there while this one waited for the lock.
        let current = version(&mut transaction).await?;
        for (from, migration) in MIGRATIONS.iter().enumerate().skip(current) {
            transaction.execute(*migration).await?;
            transaction.execute(format!("PRAGMA user_version = {}", from + 1).as_str()).await?;
        }
        transaction.commit().await?;
    }
    Ok(found)
}
