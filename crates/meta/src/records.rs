//! The records. A field named `sql` may be sealed by whoever stores it.

use freshet_core::time::Micros;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Record;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    /// The namespace that its name is unique in.
    pub kind: String,
    pub name: String,
    pub sql: String,
}

impl Record for Definition {
    const TABLE: &str = "definitions";
    const KEY: &[&str] = &["kind", "name"];
    /// That in which they were first declared.
    const ORDER: &[&str] = &["position"];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Also between a failure and its restart. It is never stored.
    #[default]
    Starting,
    Running,
    Stopped,
    Finished,
    Failed,
}

impl State {
    pub const ALL: [Self; 5] =
        [Self::Starting, Self::Running, Self::Stopped, Self::Finished, Self::Failed];
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// A pipeline's last run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PipelineRecord {
    pub name: String,
    /// Tells this run from one that has taken over since.
    pub run: String,
    pub script: String,
    pub working_dir: String,
    pub checkpoint_url: String,
    pub state: State,
    pub error: Option<String>,
    pub started_at: Micros,
    pub ended_at: Option<Micros>,
}

impl Record for PipelineRecord {
    const TABLE: &str = "pipelines";
    const KEY: &[&str] = &["name"];
}

/// A pipeline that a server looks after.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deployment {
    pub name: String,
    pub version: u64,
    /// It beats the script's own.
    pub parallelism: Option<u64>,
    /// One that is `Running` starts when the server does.
    pub state: State,
    pub error: Option<String>,
    /// Set from when it is decided until a checkpoint has it.
    #[serde(with = "as_json")]
    pub beginning: Option<Beginning>,
}

impl Record for Deployment {
    const TABLE: &str = "deployments";
    const KEY: &[&str] = &["name"];
}

/// How a pipeline's next life begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Beginning {
    /// The identity of that life. A checkpoint that bears it has begun so.
    pub life: Uuid,
    pub start: Start,
}

/// What a run goes on from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    Resume,
    /// Start over. Unless rows are kept, the pipeline's own tables are replaced by its first commit.
    Reset {
        keep_rows: bool,
        /// Input from before this time is left out.
        from: Option<Micros>,
    },
    Savepoint(Uuid),
}

/// One deploy of a pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub pipeline: String,
    pub version: u64,
    /// The one that it took the place of.
    pub previous: Option<u64>,
    pub sql: String,
    #[serde(with = "as_json")]
    pub uses: Uses,
    pub deployed_at: Micros,
    pub deployed_by: String,
    /// The user that it runs as. One that was deployed while there were no users has none.
    pub owner: Option<String>,
}

impl Record for Version {
    const TABLE: &str = "versions";
    const KEY: &[&str] = &["pipeline", "version"];
}

/// What a script relies on beyond its own text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uses {
    /// The streams that it reads or writes.
    #[serde(default)]
    pub streams: Vec<String>,
    /// Stored tables, views, functions and the like, as they were.
    pub relations: Vec<Definition>,
    /// Stored connections. It takes these as they are whenever it starts.
    pub connections: Vec<String>,
    /// The lake tables that its queries write.
    pub targets: Vec<String>,
    /// Whether it follows a database, which then keeps its log for it.
    pub follows: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Savepoint {
    pub pipeline: String,
    pub id: Uuid,
    /// One that has none is how its version ended.
    pub name: Option<String>,
    pub version: u64,
    /// The pipeline's identity then.
    pub life: Uuid,
    /// Each lake table that it pins: its catalog, unless that is the built-in one, its namespace and its name.
    #[serde(with = "as_json")]
    pub tables: Vec<Vec<String>>,
    /// Until it is, and again once it is being deleted, the record only says what to clean away.
    pub is_complete: bool,
    pub created_at: Micros,
}

impl Record for Savepoint {
    const TABLE: &str = "savepoints";
    const KEY: &[&str] = &["pipeline", "id"];
    const ORDER: &[&str] = &["created_at"];
}

/// Rejects that a pipeline is to read again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replay {
    pub pipeline: String,
    pub id: Uuid,
    /// Only these lives of the pipeline read them.
    #[serde(with = "as_json")]
    pub lives: Vec<Uuid>,
    /// Each one's source, position and payload.
    #[serde(with = "as_json")]
    pub records: Vec<(String, String, String)>,
    pub created_at: Micros,
}

impl Record for Replay {
    const TABLE: &str = "replays";
    const KEY: &[&str] = &["pipeline", "id"];
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredSecret {
    pub name: String,
    pub sealed: String,
    pub changed_at: Micros,
}

impl Record for StoredSecret {
    const TABLE: &str = "secrets";
    const KEY: &[&str] = &["name"];
}

/// A switch of the server that outlasts it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flag {
    pub name: String,
    pub is_on: bool,
}

impl Record for Flag {
    const TABLE: &str = "flags";
    const KEY: &[&str] = &["name"];
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    pub sql: String,
    pub schedule: Option<String>,
    pub zone: Option<String>,
    pub is_paused: bool,
    pub owner: String,
    /// The schedule's times up to this one have been dealt with.
    pub scheduled_until: Micros,
}

impl Record for Job {
    const TABLE: &str = "jobs";
    const KEY: &[&str] = &["name"];
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobRun {
    pub job: String,
    pub run: u64,
    pub is_scheduled: bool,
    pub state: State,
    pub error: Option<String>,
    pub started_at: Micros,
    pub ended_at: Option<Micros>,
    pub rows_written: u64,
    /// Set if it has a result.
    pub result_rows: Option<u64>,
}

impl Record for JobRun {
    const TABLE: &str = "job_runs";
    const KEY: &[&str] = &["job", "run"];
}

/// One `OPTIMIZE` or `VACUUM`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MaintenanceRun {
    pub table_name: String,
    pub started_at: Micros,
    pub action: String,
    pub is_automatic: bool,
    pub ended_at: Micros,
    pub error: Option<String>,
    #[serde(with = "as_json")]
    pub state_before: TableState,
    #[serde(with = "as_json")]
    pub state_after: TableState,
    pub files_deleted: u64,
}

impl Record for MaintenanceRun {
    const TABLE: &str = "maintenance_runs";
    const KEY: &[&str] = &["table_name", "started_at", "action"];
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableState {
    pub data_files: u64,
    pub delete_files: u64,
    pub bytes: Option<u64>,
    pub manifests: u64,
    pub snapshots: u64,
}

/// A field with parts, in one column.
pub(crate) mod as_json {
    use serde::de::{DeserializeOwned, Error as _};
    use serde::ser::Error as _;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(value: &impl Serialize, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&serde_json::to_string(value).map_err(S::Error::custom)?)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: DeserializeOwned>(
        from: D,
    ) -> Result<T, D::Error> {
        serde_json::from_str(&String::deserialize(from)?).map_err(D::Error::custom)
    }
}
