//! What the routes take.

use freshet_sql::command::{Body, CreateJob, Deploy, LogRange, Reset};
use freshet_sql::parse::IfExists;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sql {
    /// One statement or several. The answer is the last one's.
    #[schemars(example = &"SELECT 1 AS one")]
    pub sql: String,
    /// The values of `$1`, `$2` and so on, or of each `?`. A text is read as its place calls for.
    #[serde(default)]
    #[schemars(schema_with = "parameters")]
    pub params: Option<Vec<Box<RawValue>>>,
    /// Runs it as a script file of this name: what it declares lasts until its end, and isn't stored.
    pub file: Option<String>,
    /// A query gives only its first so many rows.
    pub max_rows: Option<u32>,
}

fn parameters(_: &mut SchemaGenerator) -> Schema {
    let scalar = ["string", "number", "boolean", "null"];
    json_schema!({"type": ["array", "null"], "items": {"anyOf": [{"type": scalar}, {"type": "array", "items": {"type": scalar}}]}})
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewPipeline {
    pub name: String,
    /// A script, as for `freshet run`.
    pub sql: String,
    /// The number of workers.
    #[schemars(range(min = 1, max = 256))]
    pub parallelism: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Version {
    /// A script, as for `freshet run`.
    pub sql: String,
    /// The number of workers.
    #[schemars(range(min = 1, max = 256))]
    pub parallelism: Option<u64>,
    /// Start over, in place of going on from the state of the version before.
    #[serde(default, deserialize_with = "object")]
    pub reset: Option<StartOver>,
}

/// Serde would also read a struct from a list.
fn object<'de, D: serde::Deserializer<'de>, T: serde::de::DeserializeOwned>(
    from: D,
) -> Result<Option<T>, D::Error> {
    let fields = Option::<serde_json::Map<_, _>>::deserialize(from)?;
    fields.map(T::deserialize).transpose().map_err(serde::de::Error::custom)
}

impl Version {
    pub fn deploy(self, name: &str, if_exists: IfExists) -> Deploy {
        let (reset, script) = (self.reset.map(Into::into), Body::new(self.sql));
        Deploy { name: name.into(), if_exists, parallelism: self.parallelism, reset, script }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StartOver {
    /// Keep every table as it is, and drop only the state.
    #[serde(default)]
    pub keep_rows: bool,
    /// Leave out input from before this event time: ISO 8601, or a duration ago.
    pub from: Option<String>,
}

impl From<StartOver> for Reset {
    fn from(StartOver { keep_rows, from }: StartOver) -> Self {
        Self { keep_rows, from }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Script {
    /// A script, as for `freshet run`.
    pub sql: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Preview {
    /// A script, as for `freshet run`.
    pub sql: String,
    /// By default, the first that it writes.
    pub target: Option<String>,
    /// By default, 100 rows.
    #[schemars(range(max = 10_000))]
    pub limit: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LivePreview {
    /// A script, as for `freshet run`.
    pub sql: String,
    /// By default, the first that it writes.
    pub target: Option<String>,
    /// It ends after so many rows. By default, only with its input, or after `query.timeout`.
    pub limit: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rescale {
    #[schemars(range(min = 1, max = 256))]
    pub parallelism: u64,
}

/// By default, the version before the current one.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    pub version: Option<u64>,
    pub savepoint: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Savepoint {
    pub name: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Replay {
    /// A query that gives `source`, `position` and `payload`. By default, all rejects as they are.
    pub query: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Force {
    /// Go on even if its replication slot can't be dropped.
    #[serde(default)]
    pub force: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Logs {
    /// ISO 8601, or a duration ago, like `15m`.
    pub from: Option<String>,
    pub to: Option<String>,
    /// So many of the last lines; by default, 1,000.
    #[schemars(range(max = 100_000))]
    pub limit: Option<u64>,
}

impl From<Logs> for LogRange {
    fn from(Logs { from, to, limit }: Logs) -> Self {
        Self { from, to, limit }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Apply {
    pub files: Vec<File>,
    /// Check everything, and change nothing.
    #[serde(default)]
    pub dry_run: bool,
    /// Drop the connections, tables, views, pipelines and jobs that no file has.
    #[serde(default)]
    pub prune: bool,
    /// The pipelines that start over.
    #[serde(default)]
    pub reset: Vec<String>,
    /// Those keep their tables as they are.
    #[serde(default)]
    pub keep_rows: bool,
    /// Those leave out input from before this event time.
    pub from: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub name: String,
    pub sql: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    pub value: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewJob {
    pub name: String,
    /// A script of batch statements.
    pub sql: String,
    /// A cron expression. Without one, the job runs once, now.
    pub schedule: Option<String>,
    /// The schedule's time zone; by default, UTC.
    pub zone: Option<String>,
}

impl From<NewJob> for CreateJob {
    fn from(NewJob { name, sql, schedule, zone }: NewJob) -> Self {
        Self { name, if_exists: IfExists::Refuse, schedule, zone, script: Body::new(sql) }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    /// By default, the last that has a result.
    pub run: Option<u64>,
}
