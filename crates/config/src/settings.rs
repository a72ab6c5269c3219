//! Each setting, declared once. The known keys, their checks and the JSON Schema come from here.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use freshet_core::options::{Options, Period, Size};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sysinfo::{MemoryRefreshKind, System};

use crate::lake::{CacheSettings, LakeSettings, MaintenanceSettings};
use crate::server::{
    AdminSettings, ApiSettings, DatabaseSettings, FilesSettings, JobsSettings, ListenerSettings,
    LogsSettings, SecretsSettings, TlsSettings,
};

use crate::access::{AuditSettings, EncryptionSettings, IamSettings, LineageSettings};
use crate::applications::{
    self, ActionsSettings, McpSettings, OntologySettings, RerankSettings, RetrieversSettings,
};
use crate::functions::{self, CompilerSettings, FunctionsSettings, PythonSettings};
use crate::streams::{KafkaSettings, StreamsSettings};
use crate::views::ViewsSettings;

use crate::cluster::{
    self, ClusterSettings, ControllerSettings, KubernetesSettings, WorkerSettings,
};

const MAX_PARALLELISM: usize = 256;

/// Freshet's settings.
// Not `Debug`, since a connection may hold a literal secret.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Settings {
    /// The folder that holds the catalog, stored definitions and, by default, tables and
    /// checkpoints.
    pub data_dir: PathBuf,
    /// Where checkpoints are kept: a folder, or `s3://bucket/prefix`. By default
    /// `<data-dir>/checkpoints`.
    pub checkpoint_url: String,
    /// How often a pipeline takes a checkpoint and commits its output.
    pub default_checkpoint_interval: Period,
    pub lake: LakeSettings,
    pub maintenance: MaintenanceSettings,
    pub cache: CacheSettings,
    pub streams: StreamsSettings,
    pub views: ViewsSettings,
    pub iam: IamSettings,
    pub audit: AuditSettings,
    #[serde(default)]
    pub encryption: EncryptionSettings,
    pub lineage: LineageSettings,
    pub pipeline: PipelineSettings,
    pub query: QuerySettings,
    pub functions: FunctionsSettings,
    pub python: PythonSettings,
    pub compiler: CompilerSettings,
    pub retrievers: RetrieversSettings,
    pub rerank: RerankSettings,
    pub ontology: OntologySettings,
    pub actions: ActionsSettings,
    pub mcp: McpSettings,
    pub logging: LoggingSettings,
    pub logs: LogsSettings,
    pub jobs: JobsSettings,
    pub database: DatabaseSettings,
    pub secrets: SecretsSettings,
    pub files: FilesSettings,
    /// The name under which clients reach a server, unless a listener has an `advertised-address`. Flight
    /// clients are sent only to `flight.advertised-address`.
    pub hostname: Option<String>,
    /// How long a server that is told to stop waits for queries, and for last checkpoints.
    pub drain_timeout: Period,
    pub api: ApiSettings,
    pub admin: AdminSettings,
    pub flight: ListenerSettings,
    pub pgwire: ListenerSettings,
    pub kafka: KafkaSettings,
    pub tls: TlsSettings,
    pub cluster: ClusterSettings,
    pub controller: ControllerSettings,
    pub worker: WorkerSettings,
    pub kubernetes_scheduler: KubernetesSettings,
    /// Connections by name, each with its `type` and that type's options.
    pub connections: BTreeMap<String, Options>,
}

/// Streaming pipelines.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct PipelineSettings {
    /// The number of workers. By default, the number of cores; on a server, 1.
    #[schemars(range(min = 1, max = MAX_PARALLELISM))]
    pub parallelism: usize,
    /// If set, a server changes the number of workers by itself, from `min-parallelism` up to this.
    #[schemars(range(min = 1, max = MAX_PARALLELISM))]
    pub max_parallelism: Option<usize>,
    /// The fewest workers, under `max-parallelism`.
    #[schemars(range(min = 1, max = MAX_PARALLELISM))]
    pub min_parallelism: usize,
    /// The lag above which it gets more workers, under `max-parallelism`.
    pub target_lag: Period,
    /// How long it must have lagged so without gaining, before it does. It gets fewer after ten times as long with little to do.
    pub rescale_after: Period,
    /// The memory that a pipeline's state and buffers may take before state spills; on a server,
    /// all pipelines' together. By default, half of the machine's.
    pub max_memory: Size,
    /// How long a key of a join, an aggregate, a top-N or an `OVER` window is kept after its last
    /// change. By default for ever, which alone keeps a result equal to the batch answer.
    pub state_ttl: Option<Period>,
    /// How often a key of an updating result may change. By default, as often as its input does.
    pub emit_interval: Option<Period>,
    /// What happens to a bad record, unless its source says otherwise. By default `quarantine` if
    /// the script writes somewhere, and `fail` if not.
    pub on_error: Option<OnError>,
    /// How many times in a row a pipeline restarts from its last checkpoint after a failure that
    /// may pass; -1 for no limit. On a server any failure restarts it, and an outage doesn't count.
    #[schemars(range(min = -1))]
    pub allowed_restarts: i32,
    /// How long a pipeline must run for its restarts to be forgotten.
    pub healthy_duration: Period,
    /// How long a sink or the checkpoint store may take over one step. By default, no limit; on a
    /// server, 10 minutes.
    pub checkpoint_timeout: Option<Period>,
    /// How many earlier versions of a server's pipeline can be rolled back to.
    #[schemars(range(min = 0, max = 100))]
    pub kept_versions: usize,
}

/// Batch queries.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct QuerySettings {
    /// The memory that a query may take before it spills; on a server, all queries together. By
    /// default, half of the machine's.
    pub max_memory: Size,
    /// The most of that which any one query takes. No script or session can raise it.
    pub max_memory_per_query: Option<Size>,
    /// How long a statement may run. By default, no limit; on a server, 5 minutes, but for jobs.
    pub timeout: Option<Period>,
    /// Whether a server may answer from its cache of results, which is never stale.
    pub use_cache: bool,
    /// In a cluster, how much Parquet a query reads for each worker that it uses. One that reads less stays on the server.
    #[schemars(extend("x-may-be-zero" = true))]
    pub bytes_per_worker: Size,
    /// How many queries a server runs at once.
    #[schemars(range(min = 1, max = 10_000))]
    pub max_concurrent: usize,
    /// How many of those may be one user's.
    #[schemars(range(min = 1, max = 10_000))]
    pub max_concurrent_per_user: usize,
    /// How long a query waits for its turn before it is refused.
    pub queue_timeout: Period,
    /// How many ended statements `system.queries` keeps.
    #[schemars(range(min = 0, max = 100_000))]
    pub history_size: usize,
}

impl QuerySettings {
    /// For one query.
    pub fn memory(&self) -> Size {
        self.max_memory_per_query.map_or(self.max_memory, |it| it.min(self.max_memory))
    }
}

/// Logs, which go to standard error.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct LoggingSettings {
    /// How a line is written.
    pub format: LogFormat,
    /// The least severe kind of line that is written.
    pub level: LogLevel,
    /// Drop lines rather than wait, when standard error is read too slowly.
    pub nonblocking: bool,
    /// How many lines may wait under `nonblocking`.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub buffered_lines_limit: usize,
    /// Name the source file that wrote each line.
    pub enable_file_name: bool,
    /// Give the line number in that source file.
    pub enable_file_line: bool,
}

/// What happens to a record that can't be decoded, or on which an expression fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnError {
    Quarantine,
    Skip,
    Fail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(extend("enum" = ["plaintext", "text", "json", "logfmt"]))]
pub enum LogFormat {
    #[serde(alias = "text")]
    Plaintext,
    Json,
    Logfmt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Off,
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

impl fmt::Display for OnError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for LogLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The defaults that are the same everywhere.
pub(crate) fn fixed_defaults() -> Vec<(&'static str, Value)> {
    let own = [
        ("data-dir", json!(".freshet")),
        ("default-checkpoint-interval", json!("10s")),
        ("maintenance.enabled", json!(true)),
        ("maintenance.interval", json!("10s")),
        ("maintenance.vacuum-interval", json!("6h")),
        ("maintenance.max-percent", json!(25)),
        ("maintenance.max-size", json!("2GiB")),
        ("maintenance.health-interval", json!("1m")),
        ("maintenance.deep-health-interval", json!("30m")),
        ("maintenance.history-size", json!(100)),
        ("cache.metadata-size", json!("64MiB")),
        ("cache.result-size", json!("64MiB")),
        ("cache.data-size", json!("0B")),
        ("streams.partitions", json!(1)),
        ("streams.retention-age", json!("7d")),
        ("streams.retention-bytes", json!("0B")),
        ("streams.retention-messages", json!(0)),
        ("streams.hold-age", json!("7d")),
        ("streams.hold-bytes", json!("10GiB")),
        ("streams.segment-bytes", json!("256MiB")),
        ("streams.segment-age", json!("1d")),
        ("streams.compact", json!(false)),
        ("streams.tombstone-age", json!("1d")),
        ("streams.pause-after", json!("1m")),
        ("streams.read-only", json!(false)),
        ("streams.require-expected-offset", json!(false)),
        ("streams.cleaner-interval", json!("5s")),
        ("streams.poll-interval", json!("250ms")),
        ("streams.max-buffer", json!("64MiB")),
        ("streams.max-idempotency-keys", json!(30_000_000)),
        ("views.state-memory", json!("256MiB")),
        ("views.stale-after", json!("5s")),
        ("views.journal-size", json!("64MiB")),
        ("views.journal-age", json!("24h")),
        ("views.max-clients", json!(1000)),
        ("views.client-buffer", json!("32MiB")),
        ("views.heartbeat-interval", json!("5s")),
        ("views.wait", json!("10s")),
        ("iam.access-token-lifetime", json!("15m")),
        ("iam.refresh-token-lifetime", json!("24h")),
        ("iam.password-memory", json!("19MiB")),
        ("iam.password-iterations", json!(2)),
        ("audit.read-percent", json!(100)),
        ("audit.retention", json!("90d")),
        ("audit.tier-after", json!("1d")),
        ("lineage.retention", json!("90d")),
        ("lineage.namespace", json!("freshet")),
        ("lineage.timeout", json!("5s")),
        ("pipeline.allowed-restarts", json!(20)),
        ("pipeline.healthy-duration", json!("2m")),
        ("pipeline.kept-versions", json!(3)),
        ("pipeline.min-parallelism", json!(1)),
        ("pipeline.target-lag", json!("30s")),
        ("pipeline.rescale-after", json!("1m")),
        ("query.bytes-per-worker", json!("64MiB")),
        ("query.use-cache", json!(true)),
        ("query.max-concurrent", json!(100)),
        ("query.max-concurrent-per-user", json!(32)),
        ("query.queue-timeout", json!("5s")),
        ("query.history-size", json!(1000)),
        ("logs.retention", json!("30d")),
        ("logs.flush-interval", json!("5s")),
        ("jobs.history-size", json!(20)),
        ("jobs.max-result-size", json!("64MiB")),
        ("database.type", json!("sqlite")),
        ("database.postgres.host", json!("localhost")),
        ("database.postgres.port", json!(5432)),
        ("database.postgres.database-name", json!("freshet")),
        ("database.postgres.user", json!("freshet")),
        ("database.postgres.sslmode", json!("prefer")),
        ("database.postgres.pool.max-size", json!(10)),
        ("database.postgres.pool.wait-timeout", json!("5s")),
        ("drain-timeout", json!("25s")),
        ("api.bind-address", json!("127.0.0.1")),
        ("api.http-port", json!(8000)),
        ("api.auth-mode", json!("none")),
        ("api.allow-unauthenticated", json!(false)),
        ("api.max-body-size", json!("32MiB")),
        ("api.max-connections", json!(1024)),
        ("admin.bind-address", json!("127.0.0.1")),
        ("admin.http-port", json!(8004)),
        ("admin.auth-mode", json!("none")),
        ("admin.allow-unauthenticated", json!(false)),
        ("flight.enabled", json!(true)),
        ("flight.bind-address", json!("127.0.0.1")),
        ("flight.port", json!(47470)),
        ("flight.max-connections", json!(1024)),
        ("pgwire.enabled", json!(true)),
        ("pgwire.bind-address", json!("127.0.0.1")),
        ("pgwire.port", json!(5433)),
        ("pgwire.max-connections", json!(1024)),
        ("kafka.enabled", json!(true)),
        ("kafka.bind-address", json!("127.0.0.1")),
        ("kafka.port", json!(9092)),
        ("kafka.max-connections", json!(1024)),
        ("kafka.auto-create", json!(false)),
        ("logging.format", json!("plaintext")),
        ("logging.level", json!("info")),
        ("logging.nonblocking", json!(false)),
        ("logging.buffered-lines-limit", json!(4096)),
        ("logging.enable-file-name", json!(false)),
        ("logging.enable-file-line", json!(false)),
    ];
    own.into_iter()
        .chain(cluster::defaults())
        .chain(functions::defaults())
        .chain(applications::defaults())
        .collect()
}

/// The defaults that depend on the machine, or on the control group that confines the process.
pub(crate) fn machine_defaults() -> [(&'static str, Value); 5] {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let half = Size::mib(memory() >> 21).max(Size::mib(64));
    [
        ("pipeline.parallelism", json!(cores.min(MAX_PARALLELISM))),
        ("pipeline.max-memory", json!(half)),
        ("query.max-memory", json!(half)),
        ("views.max-memory", json!(Size::mib(half.0 >> 21))),
        ("retrievers.cache-size", json!(Size::mib(half.0 >> 22))),
    ]
}

fn memory() -> u64 {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    // Without /proc nothing is known, and asking for the group's limits would panic.
    if system.total_memory() == 0 {
        return 2 << 30;
    }
    let limit = system.cgroup_limits().map_or(system.total_memory(), |it| it.total_memory);
    nested_group_limits().into_iter().fold(limit, u64::min)
}

/// `sysinfo` sees only the top control group, which is a container's. A service's is further down.
fn nested_group_limits() -> Vec<u64> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).map(PathBuf::from);
    let limit = |group| {
        let file = PathBuf::from("/sys/fs/cgroup").join(group).join("memory.max");
        std::fs::read_to_string(file).ok()?.trim().parse().ok()
    };
    own.iter().flat_map(|own| own.ancestors()).filter_map(limit).collect()
}
