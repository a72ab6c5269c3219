//! What a connection and a table say.

use freshet_core::{Result, Secret};
use freshet_messages::refuse;
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
pub struct ConnectionOptions {
    /// Of the HTTP interface, like `https://host:8443`.
    pub url: Secret,
    /// It must exist. By default, the user's.
    pub database: Option<String>,
    /// By default, `default`.
    pub user: Option<String>,
    /// That user's.
    pub password: Option<Secret>,
    /// Send the password over `http://`, to another machine.
    #[serde(default)]
    pub allow_http: bool,
}

#[derive(Deserialize, JsonSchema)]
pub struct TableOptions {
    /// Its name in the connection's database.
    pub table: String,
    /// If `false`, a table that is missing is an error.
    pub create_table: Option<bool>,
    /// Of a table that is created, in ClickHouse's SQL. By default `MergeTree`, or `ReplacingMergeTree` if rows change.
    pub engine: Option<String>,
    /// Its `ORDER BY`. By default none, or the key of rows that change.
    pub order_by: Option<String>,
    /// Its `PARTITION BY`.
    pub partition_by: Option<String>,
    /// Its `TTL`.
    pub ttl: Option<String>,
}

impl TableOptions {
    pub fn checked(self) -> Result<Self> {
        let has_shape = [&self.engine, &self.order_by, &self.partition_by, &self.ttl]
            .iter()
            .any(|it| it.is_some());
        refuse([
            (self.table.is_empty(), "option `table` is empty"),
            (has_shape && self.create_table == Some(false), "the options `engine`, `order_by`, `partition_by` and `ttl` don't apply with `create_table = false`"),
        ])
        .map(|()| self)
    }
}
