//! The settings of users, the audit trail, encryption and lineage.

use std::path::PathBuf;

use freshet_core::Secret;
use freshet_core::options::{Period, Size};
use schemars::JsonSchema;
use serde::Deserialize;

/// Users, under `api.auth-mode = iam`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct IamSettings {
    /// The password that `admin` gets at the first start. Without it, a random one is shown once.
    pub admin_password: Option<Secret>,
    /// How long an access token lasts.
    pub access_token_lifetime: Period,
    /// How long a session lasts, however often it is refreshed; and the longest that a token may.
    pub refresh_token_lifetime: Period,
    /// What Argon2id takes for one password. After a change, each is hashed anew at its next use.
    pub password_memory: Size,
    /// How often it passes over that.
    #[schemars(range(min = 1, max = 100))]
    pub password_iterations: u32,
}

/// The audit trail, under `api.auth-mode = iam`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct AuditSettings {
    /// How many reads in a hundred are recorded. Sign-ins, denials and changes all are.
    #[schemars(range(min = 0, max = 100))]
    pub read_percent: u32,
    /// How long an entry is kept.
    pub retention: Period,
    /// When entries move from the database to `lake.freshet.audit`, unless 50,000 gather sooner.
    pub tier_after: Period,
}

/// Encryption at rest.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct EncryptionSettings {
    /// Whether what Freshet stores from now on is encrypted, but for the lake. By default it stays as it was last set.
    pub enabled: Option<bool>,
    /// Where batch queries may spill, in plain, while that is on. Without it they stay within `query.max-memory`, or fail.
    pub query_spill_dir: Option<PathBuf>,
}

/// Where tables and columns come from.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct LineageSettings {
    /// How long that of a statement is kept after its last run.
    pub retention: Period,
    /// Where OpenLineage events are posted, like `http://marquez:5000/api/v1/lineage`.
    pub url: Option<String>,
    /// Their bearer token.
    pub api_key: Option<Secret>,
    /// That of their jobs and datasets.
    pub namespace: String,
    /// How long one attempt to post may take, and how long a command that ends waits for the last events.
    pub timeout: Period,
}
