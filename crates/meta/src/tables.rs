//! What people have asked for each mirrored table, and how its last comparison went.

use freshet_core::Result;
use freshet_core::time::Micros;
use serde::{Deserialize, Deserializer};
use serde_json::json;

use crate::Meta;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct TableRecord {
    pub mirror: String,
    pub name: String,
    #[serde(deserialize_with = "is_not_zero")]
    pub is_paused: bool,
    /// How often a new copy has been asked for.
    pub copies_asked: u64,
    pub verdict: Option<String>,
    pub verified_at: Option<Micros>,
    /// How many copies had been completed then.
    pub verified_copies: Option<u64>,
}

fn is_not_zero<'de, D: Deserializer<'de>>(from: D) -> Result<bool, D::Error> {
    Ok(i64::deserialize(from)? != 0)
}

#[derive(Clone, Copy, Debug)]
pub enum Request {
    Pause(bool),
    Copy,
}

impl Meta {
    /// Only those of which anything was ever asked or found.
    pub async fn tables(&self, pipeline: &str) -> Result<Vec<TableRecord>> {
        self.read("SELECT * FROM mirrored_tables WHERE pipeline = ?", &[json!(pipeline)]).await
    }

    pub async fn ask(
        &self,
        pipeline: &str,
        mirror: &str,
        name: &str,
        request: Request,
    ) -> Result<()> {
        let (column, value, update) = match request {
            Request::Pause(pauses) => ("is_paused", i64::from(pauses), "excluded.is_paused"),
            Request::Copy => {
                ("copies_asked", 1, "mirrored_tables.copies_asked + 1, verdict = NULL")
            }
        };
        let sql = format!(
            "INSERT INTO mirrored_tables (pipeline, mirror, name, {column}) VALUES (?, ?, ?, ?)
             ON CONFLICT (pipeline, mirror, name) DO UPDATE SET {column} = {update}"
        );
        self.0.write(&sql, &[json!(pipeline), json!(mirror), json!(name), json!(value)]).await
    }

    pub async fn note_verdict(
        &self,
        pipeline: &str,
        mirror: &str,
        name: &str,
        (verdict, at, copies): (&str, Micros, u64),
    ) -> Result<()> {
        let sql = "INSERT INTO mirrored_tables (pipeline, mirror, name, verdict, verified_at, verified_copies)
                   VALUES (?, ?, ?, ?, ?, ?)
                   ON CONFLICT (pipeline, mirror, name) DO UPDATE SET verdict = excluded.verdict,
                       verified_at = excluded.verified_at, verified_copies = excluded.verified_copies";
        let mut verdict = json!(verdict);
        crate::sealing::seal(&self.1, "verdict", &mut verdict)?;
        let values =
            [json!(pipeline), json!(mirror), json!(name), verdict, json!(at), json!(copies)];
        self.0.write(sql, &values).await
    }

    pub async fn forget_tables(&self, pipeline: &str) -> Result<()> {
        self.0.write("DELETE FROM mirrored_tables WHERE pipeline = ?", &[json!(pipeline)]).await
    }
}
