//! The settings of what applications and agents ask for.

use freshet_core::options::{Period, Size};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

/// Retrievers.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct RetrieversSettings {
    /// The most rows that any of them gives.
    #[schemars(range(min = 1, max = 100_000))]
    pub max_rows: usize,
    /// The memory in which a server keeps the columns of lake tables that they search. By default, an eighth of the machine's.
    #[schemars(extend("x-may-be-zero" = true))]
    pub cache_size: Size,
}

/// The bounds on every retriever's reranking.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct RerankSettings {
    /// If not, each keeps its first order, and says so.
    pub enabled: bool,
    /// The longest that one waits for its service.
    pub max_timeout: Period,
    /// The most rows that one sends.
    #[schemars(range(min = 1, max = 10_000))]
    pub max_candidates: usize,
    /// The most characters that one sends of a row.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub max_text_chars: usize,
}

/// Object types and link types.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct OntologySettings {
    /// The most objects that a query or a traversal gives, over REST and MCP.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub max_rows: usize,
}

/// Actions.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct ActionsSettings {
    /// How long an outside service may take to answer.
    pub http_timeout: Period,
    /// How long after it was asked for a call can be approved, and carried out.
    pub approval_timeout: Period,
    /// How long the ledger keeps a call that has ended, and with it its idempotency key.
    pub retention: Period,
}

/// The Model Context Protocol, at `/mcp`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct McpSettings {
    /// Whether a server speaks it.
    pub enabled: bool,
    /// The most rows in a tool's result.
    #[schemars(range(min = 1, max = 100_000))]
    pub max_rows: usize,
    /// The most bytes that those rows take, as JSON.
    #[schemars(range(min = 1_000, max = 100_000_000))]
    pub max_bytes: usize,
}

pub(crate) fn defaults() -> Vec<(&'static str, Value)> {
    vec![
        ("retrievers.max-rows", json!(1000)),
        ("rerank.enabled", json!(true)),
        ("rerank.max-timeout", json!("5s")),
        ("rerank.max-candidates", json!(200)),
        ("rerank.max-text-chars", json!(4000)),
        ("ontology.max-rows", json!(10_000)),
        ("actions.http-timeout", json!("30s")),
        ("actions.approval-timeout", json!("7d")),
        ("actions.retention", json!("90d")),
        ("mcp.enabled", json!(true)),
        ("mcp.max-rows", json!(200)),
        ("mcp.max-bytes", json!(100_000)),
    ]
}
