//! The settings of users and of the audit trail. They hold under `api.auth-mode = iam`.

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
