//! What people have asked for each mirrored table, and how its last comparison went.

use freshet_core::Result;
use freshet_core::time::Micros;
use sqlx::Row;

use crate::Meta;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TableRecord {
    pub mirror: String,
    pub name: String,
    pub is_paused: bool,
    /// How often a new copy has been asked for.
    pub copies_asked: u64,
    pub verdict: Option<String>,
    pub verified_at: Option<Micros>,
    /// How many copies had been completed then.
    pub verified_copies: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub enum Request {
    Pause(bool),
    Copy,
}

impl Meta {
    /// Only those of which anything was ever asked or found.
    pub async fn tables(&self, pipeline: &str) -> Result<Vec<TableRecord>> {
        let query = sqlx::query("SELECT * FROM mirrored_tables WHERE pipeline = ?").bind(pipeline);
        self.read(query, |row| {
            Ok(TableRecord {
                mirror: row.try_get("mirror")?,
                name: row.try_get("name")?,
                is_paused: row.try_get("is_paused")?,
                copies_asked: row.try_get("copies_asked")?,
                verdict: row.try_get("verdict")?,
                verified_at: row.try_get("verified_at")?,
                verified_copies: row.try_get("verified_copies")?,
            })
        })
        .await
    }

    pub async fn ask(
        &self,
        pipeline: &str,
        mirror: &str,
        name: &str,
        request: Request,
    ) -> Result<()> {
        let sql = "INSERT INTO mirrored_tables (pipeline, mirror, name, is_paused, copies_asked)
                   VALUES (?1, ?2, ?3, coalesce(?4, FALSE), ?4 IS NULL)
                   ON CONFLICT DO UPDATE SET is_paused = coalesce(?4, is_paused),
                       copies_asked = copies_asked + (?4 IS NULL),
                       verdict = iif(?4 IS NULL, NULL, verdict)";
        let pauses = if let Request::Pause(pauses) = request { Some(pauses) } else { None };
        self.write(sqlx::query(sql).bind(pipeline).bind(mirror).bind(name).bind(pauses)).await
    }

    pub async fn note_verdict(
        &self,
        pipeline: &str,
        mirror: &str,
        name: &str,
        (verdict, at, copies): (&str, Micros, u64),
    ) -> Result<()> {
        let sql = "INSERT INTO mirrored_tables (pipeline, mirror, name, verdict, verified_at, verified_copies)
                   VALUES (?1, ?2, ?3, ?4, ?5, ?6)
                   ON CONFLICT DO UPDATE SET verdict = ?4, verified_at = ?5, verified_copies = ?6";
        let query = sqlx::query(sql).bind(pipeline).bind(mirror).bind(name);
        self.write(query.bind(verdict).bind(at).bind(copies as i64)).await
    }

    pub async fn forget_tables(&self, pipeline: &str) -> Result<()> {
        self.write(sqlx::query("DELETE FROM mirrored_tables WHERE pipeline = ?").bind(pipeline))
            .await
    }
}
