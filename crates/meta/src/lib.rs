//! What has been declared, deployed and run, in SQLite or Postgres.
//!
//! Each kind of [`Record`] is a table, with a column for each field. SQL is kept as it was written.
//! This crate parses none of it, and holds nothing that a pipeline's exactly-once depends on: that is all in the
//! checkpoints.

mod access;
mod actions;
mod cluster;
mod database;
mod lineage;
mod migrations;
mod records;
mod sealing;
mod tables;

use std::collections::HashMap;
use std::sync::Arc;

use freshet_config::Config;
use freshet_core::{Error, Result};
use freshet_keys::Cipher;
use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use crate::access::{AccessRecord, AuditEntry};
pub use crate::actions::{ActionCall, ActionOwner, CallDetail, CallState};
pub use crate::cluster::{Census, Member, Placement, Pulse, Role, expelled};
use crate::database::Database;
pub use crate::database::{Claim, copy_sqlite};
pub use crate::lineage::{Derivation, Edge};
pub use crate::records::*;
pub use crate::sealing::StoredKey;
pub use crate::tables::{Request, TableRecord};

pub trait Record: Serialize + DeserializeOwned {
    const TABLE: &str;
    /// The columns that tell one from another.
    const KEY: &[&str];
    /// The columns that order a listing.
    const ORDER: &[&str] = Self::KEY;
}

/// A SQLite file is made by the first write. Reading one that doesn't exist leaves no trace.
#[derive(Clone)]
pub struct Meta(Arc<Database>, Cipher);

impl Meta {
    /// Reaches nothing yet.
    pub fn new(config: &Config) -> Self {
        Self(Arc::new(Database::new(config.clone())), Cipher::default())
    }

    /// How to reach it, if it is in Postgres.
    pub fn postgres_options(&self) -> Result<sqlx::postgres::PgConnectOptions> {
        self.0.postgres_options()
    }

    /// Brings the database up to date. While the claim is held, a single node keeps all other servers from it, and a
    /// cluster's server keeps single nodes.
    pub async fn claim(&self) -> Result<Claim> {
        self.0.claim().await
    }

    /// Those whose keys begin with these values.
    pub async fn list<T: Record>(&self, key: &[Value]) -> Result<Vec<T>> {
        let (table, order) = (T::TABLE, T::ORDER.join(", "));
        self.read(&format!("SELECT * FROM {table} {} ORDER BY {order}", matching::<T>(key)), key)
            .await
    }

    /// A text that differs whenever the definitions do, and is far quicker to get than they are.
    pub async fn definitions_as_text(&self) -> Result<Option<String>> {
        let sql = "SELECT string_agg(kind || length(name) || ' ' || name || length(sql) || ' ' || sql, '') AS text FROM definitions";
        let rows = self.read::<HashMap<String, Option<String>>>(sql, &[]).await?;
        Ok(rows.into_iter().flat_map(HashMap::into_values).flatten().next())
    }

    pub async fn get<T: Record>(&self, key: &[Value]) -> Result<Option<T>> {
        Ok(self.list(key).await?.pop())
    }

    /// Adds it, or replaces the one that has its key.
    pub async fn put<T: Record>(&self, record: &T) -> Result<()> {
        self.put_all(std::slice::from_ref(record)).await
    }

    /// The same for several, all or none.
    pub async fn put_all<T: Record>(&self, records: &[T]) -> Result<()> {
        self.put_if(records, "TRUE").await
    }

    /// Deletes those whose keys begin with these values.
    pub async fn delete<T: Record>(&self, key: &[Value]) -> Result<()> {
        self.0.write(&format!("DELETE FROM {} {}", T::TABLE, matching::<T>(key)), key).await
    }

    /// Records a run, unless one that started later has been recorded.
    pub async fn record(&self, run: &PipelineRecord) -> Result<()> {
        self.put_if(
            std::slice::from_ref(run),
            "excluded.ended_at IS NULL OR excluded.run = pipelines.run",
        )
        .await
    }

    /// Deletes all that is known of a pipeline. What names it goes last.
    pub async fn forget(&self, pipeline: &str) -> Result<()> {
        let key = &[json!(pipeline)];
        self.forget_tables(pipeline).await?;
        self.delete::<Derivation>(key).await?;
        self.delete::<Replay>(key).await?;
        self.delete::<Savepoint>(key).await?;
        self.delete::<PipelineRecord>(key).await?;
        self.delete::<Deployment>(key).await?;
        self.delete::<Version>(key).await
    }

    async fn read<T: DeserializeOwned>(&self, sql: &str, values: &[Value]) -> Result<Vec<T>> {
        let parse = |mut row: Value| {
            row.as_object_mut().map_or(Ok(()), |it| sealing::open(&self.1, it))?;
            serde_json::from_value(row)
                .map_err(|it| Error::data(format!("a record is damaged: {it}")))
        };
        let rows = self.0.read(sql, values).await?.into_iter();
        rows.map(parse).try_collect().map_err(|it| it.context(self.0.place()))
    }

    async fn put_if<T: Record>(&self, records: &[T], replaces: &str) -> Result<()> {
        let fields = |record| match serde_json::to_value(record) {
            Ok(Value::Object(mut fields)) => fields
                .iter_mut()
                .try_for_each(|it| sealing::seal(&self.1, it.0, it.1))
                .map(|()| fields),
            _ => Err(Error::internal("a record is no struct")),
        };
        let all: Vec<_> = records.iter().map(fields).try_collect()?;
        let Some(first) = all.first() else { return Ok(()) };
        let names = || first.keys().map(|it| format!("\"{it}\""));
        let sql = format!(
            "INSERT INTO {} ({}) VALUES {} ON CONFLICT ({}) DO UPDATE SET {} WHERE {replaces}",
            T::TABLE,
            names().join(", "),
            all.iter().map(|it| format!("({})", it.iter().map(|_| "?").join(", "))).join(", "),
            T::KEY.join(", "),
            names().map(|it| format!("{it} = excluded.{it}")).join(", "),
        );
        self.0.write(&sql, &all.into_iter().flat_map(|it| it.into_values()).collect_vec()).await
    }
}

fn matching<T: Record>(key: &[Value]) -> String {
    T::KEY[..key.len()].iter().fold("WHERE TRUE".into(), |all, it| format!("{all} AND {it} = ?"))
}
