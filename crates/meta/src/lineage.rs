//! Where the columns of each written table came from.

use freshet_core::Result;
use freshet_core::time::Micros;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::records::as_json;
use crate::{Meta, Record};

/// What one pipeline, or all statements of one shape, have written to one target.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Derivation {
    /// Empty for statements.
    pub pipeline: String,
    /// Of the target and the edges.
    pub digest: String,
    pub target: String,
    #[serde(with = "as_json")]
    pub edges: Vec<Edge>,
    /// How the statement begins.
    pub verb: Option<String>,
    pub user_name: String,
    pub seen_at: Micros,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Edge {
    pub target_column: Option<String>,
    pub source: String,
    pub source_column: Option<String>,
    pub relation: String,
}

impl Record for Derivation {
    const TABLE: &str = "lineage";
    const KEY: &[&str] = &["pipeline", "digest"];
    const ORDER: &[&str] = &["target", "seen_at"];
}

impl Meta {
    /// Of statements. Only the latest `most` stay, if they are recent enough.
    pub async fn forget_lineage_before(&self, time: Micros, most: u64) -> Result<()> {
        let sql = "DELETE FROM lineage WHERE pipeline = '' AND (seen_at < ? OR seen_at <=
            (SELECT seen_at FROM lineage WHERE pipeline = '' ORDER BY seen_at DESC LIMIT 1 OFFSET ?))";
        self.0.write(sql, &[json!(time), json!(most)]).await
    }
}
