//! Users, their rights and credentials, and the recent part of the audit trail.

use freshet_core::Result;
use freshet_core::time::Micros;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Meta, Record};

#[derive(Clone, Serialize, Deserialize)]
pub struct AccessRecord {
    pub kind: String,
    pub name: String,
    /// JSON. One that is empty has been deleted, in one write with others' changes.
    pub body: String,
}

impl Record for AccessRecord {
    const TABLE: &str = "access";
    const KEY: &[&str] = &["kind", "name"];
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AuditEntry {
    pub sequence: u64,
    pub at: Micros,
    pub user_name: String,
    pub door: String,
    pub kind: String,
    pub detail: String,
    pub rights: String,
    pub outcome: String,
    pub error: Option<String>,
    pub previous: String,
    pub hash: String,
}

impl Record for AuditEntry {
    const TABLE: &str = "audit";
    const KEY: &[&str] = &["sequence"];
}

impl Meta {
    pub async fn purge_access(&self) -> Result<()> {
        self.0.write("DELETE FROM access WHERE body = ''", &[]).await
    }

    pub async fn last_audit_entry(&self) -> Result<Option<AuditEntry>> {
        Ok(self.read("SELECT * FROM audit ORDER BY sequence DESC LIMIT 1", &[]).await?.pop())
    }

    pub async fn first_audit_entry(&self) -> Result<Option<AuditEntry>> {
        Ok(self.read("SELECT * FROM audit ORDER BY sequence LIMIT 1", &[]).await?.pop())
    }

    /// The latest thousand of those before a sequence, the latest first.
    pub async fn audit_entries_before(&self, sequence: i64) -> Result<Vec<AuditEntry>> {
        let sql = "SELECT * FROM audit WHERE sequence < ? ORDER BY sequence DESC LIMIT 1000";
        self.read(sql, &[json!(sequence)]).await
    }

    pub async fn forget_audit_before(&self, sequence: u64) -> Result<()> {
        self.0.write("DELETE FROM audit WHERE sequence < ?", &[json!(sequence)]).await
    }

    /// Gives one user's pipelines and jobs to another. Those that have no owner are `default`'s.
    pub async fn reassign(&self, from: &str, to: &str, default: &str) -> Result<()> {
        for table in ["versions", "jobs", "action_owners"] {
            let sql = format!("UPDATE {table} SET owner = ? WHERE coalesce(owner, ?) = ?");
            self.0.write(&sql, &[json!(to), json!(default), json!(from)]).await?;
        }
        Ok(())
    }
}
