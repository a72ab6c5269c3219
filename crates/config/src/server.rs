//! The settings of a server: its listeners, its database, and what it keeps.

use std::net::IpAddr;
use std::path::PathBuf;

use freshet_core::Secret;
use freshet_core::options::{Names, Period, Size};
use schemars::JsonSchema;
use serde::Deserialize;

/// The REST listener, and who may use any listener but `admin`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct ApiSettings {
    /// The address to listen on.
    pub bind_address: IpAddr,
    /// The port; 0 for any that is free.
    pub http_port: u16,
    /// The `host:port` that clients are told, and may name, if that isn't the one listened on.
    pub advertised_address: Option<String>,
    /// How clients prove who they are, on every listener but `admin`.
    pub auth_mode: AuthMode,
    /// The key for `static-api-key`.
    pub api_key: Option<Secret>,
    /// For `mtls`, the authority that signs clients' certificates. By default `tls.mtls-ca-file`.
    pub ca_cert_file: Option<PathBuf>,
    /// Let those listen beyond loopback under `auth-mode = none`.
    pub allow_unauthenticated: bool,
    /// Further host names that requests may bear under `auth-mode = none`.
    #[serde(default)]
    pub allowed_hosts: Names,
    /// The origins of web pages that may call the API, like `https://app.example.com`.
    #[serde(default)]
    pub allowed_origins: Names,
    /// The largest request body, Kafka request, Flight message or Postgres message.
    pub max_body_size: Size,
    /// How many connections may be open.
    #[schemars(range(min = 1, max = 100_000))]
    pub max_connections: usize,
    pub tls: TlsSettings,
}

/// The listener for metrics and health probes.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct AdminSettings {
    /// The address to listen on.
    pub bind_address: IpAddr,
    /// The port; 0 for any that is free. `freshet run` listens only if this is set.
    pub http_port: u16,
    /// The `host:port` that clients are told, and may name, if that isn't the one listened on.
    pub advertised_address: Option<String>,
    /// How those who read `/metrics` prove who they are. The probes need no key.
    pub auth_mode: AuthMode,
    /// The key for `static-api-key`.
    pub api_key: Option<Secret>,
    /// For `mtls`, the authority that signs clients' certificates. By default `tls.mtls-ca-file`.
    pub ca_cert_file: Option<PathBuf>,
    /// Listen beyond loopback under `auth-mode = none`.
    pub allow_unauthenticated: bool,
    pub tls: TlsSettings,
}

/// A listener for SQL clients.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct ListenerSettings {
    /// Whether to listen at all.
    pub enabled: bool,
    /// The address to listen on.
    pub bind_address: IpAddr,
    /// The port; 0 for any that is free.
    pub port: u16,
    /// The `host:port` that clients are told, if that isn't the one listened on.
    pub advertised_address: Option<String>,
    /// How many connections may be open.
    #[schemars(range(min = 1, max = 100_000))]
    pub max_connections: usize,
    pub tls: TlsSettings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum AuthMode {
    None,
    StaticApiKey,
    Mtls,
    Iam,
}

impl AuthMode {
    /// As the setting spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::StaticApiKey => "static-api-key",
            Self::Mtls => "mtls",
            Self::Iam => "iam",
        }
    }
}

/// TLS. What a listener's own section leaves out comes from `tls`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct TlsSettings {
    /// Whether to speak TLS. By default, not.
    pub enabled: Option<bool>,
    /// The certificate and its chain, in PEM. It is read again when it changes.
    pub cert_file: Option<PathBuf>,
    /// Its private key, in PEM.
    pub key_file: Option<PathBuf>,
    /// If set, clients need a certificate from this authority.
    pub mtls_ca_file: Option<PathBuf>,
}

/// Where definitions, secrets and the record of runs are stored.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct DatabaseSettings {
    /// SQLite is `<data-dir>/freshet.db`.
    #[serde(rename = "type")]
    pub kind: DatabaseKind,
    pub postgres: PostgresSettings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum DatabaseKind {
    Sqlite,
    Postgres,
}

/// The database, under `type = postgres`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct PostgresSettings {
    /// The server.
    pub host: String,
    /// Its port.
    pub port: u16,
    /// A database that exists. Freshet makes its tables in the schema `freshet`.
    pub database_name: String,
    /// The role.
    pub user: String,
    /// Its password.
    pub password: Option<Secret>,
    /// As in libpq.
    pub sslmode: SslMode,
    /// The authority that signed the server's certificate, beside the system's.
    pub ca_cert_file: Option<PathBuf>,
    pub pool: PoolSettings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SslMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// Connections to the database.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct PoolSettings {
    /// The most that are open.
    #[schemars(range(min = 1, max = 1000))]
    pub max_size: u32,
    /// How long to wait for one.
    pub wait_timeout: Period,
}

/// Secrets on a server.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct SecretsSettings {
    /// A folder in which the file `NAME` holds `${NAME}`.
    pub dir: Option<PathBuf>,
    /// The key that stored secrets and data keys are encrypted under: 32 bytes in base64, and then any former
    /// ones after commas. By default one is generated, in `<data-dir>/master.key`.
    pub master_key: Option<Secret>,
    /// A file that has it instead, with any former ones on later lines. It is read at each use.
    pub master_key_file: Option<PathBuf>,
}

/// The files that a server's statements may read.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct FilesSettings {
    /// Folders beside `<data-dir>/files`.
    #[serde(default)]
    pub roots: Names,
}

/// What is kept of the logs of pipelines and jobs.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct LogsSettings {
    /// Where they are kept, with jobs' results: a folder, or `s3://bucket/prefix`. By default
    /// `<data-dir>/logs`; in a cluster, `<checkpoint-url>/.logs`.
    pub url: String,
    /// How long a line is kept.
    pub retention: Period,
    /// How long a line may wait to be stored.
    pub flush_interval: Period,
}

/// Batch statements that a server runs in the background.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct JobsSettings {
    /// How many runs of each are kept, with their results.
    #[schemars(range(min = 1, max = 10_000))]
    pub history_size: usize,
    /// The largest result that a run may have.
    pub max_result_size: Size,
}

pub(crate) fn defaults() -> [(&'static str, &'static str); 3] {
    [("pipeline.parallelism", "1"), ("pipeline.checkpoint-timeout", "10m"), ("query.timeout", "5m")]
}
