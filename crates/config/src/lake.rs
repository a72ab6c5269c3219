//! The settings of lake tables: where they go, how they are looked after, and what is kept of reading them.

use std::path::PathBuf;

use freshet_core::options::{Period, Size};
use schemars::JsonSchema;
use serde::Deserialize;

/// The built-in Iceberg catalog, and what new tables in any catalog start with.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct LakeSettings {
    /// Where new tables keep their files: a folder, or a location in a bucket of S3, Google or Azure. By
    /// default `<data-dir>/lake`.
    pub warehouse: String,
    /// The `format_version` of a new table that names none.
    #[schemars(range(min = 2, max = 3))]
    pub format_version: Option<u8>,
    /// The `target_file_size` of a new table that names none.
    pub target_file_size: Option<Size>,
    /// The `keep_snapshots` of a new table that names none.
    #[schemars(range(min = 1))]
    pub keep_snapshots: Option<u32>,
    /// The `keep_snapshots_for` of a new table that names none.
    pub keep_snapshots_for: Option<Period>,
}

/// What a server, or a pipeline under `freshet run`, does for its lake tables.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct MaintenanceSettings {
    /// Whether `OPTIMIZE` and `VACUUM` run by themselves.
    pub enabled: bool,
    /// How often the tables that have been written are looked at for need.
    pub interval: Period,
    /// How often a table is vacuumed.
    pub vacuum_interval: Period,
    /// The share of the time in which maintenance may be at work, on one table at a time.
    #[schemars(range(min = 1, max = 100))]
    pub max_percent: u32,
    /// About how much one run of `OPTIMIZE` rewrites, if nobody has asked for it.
    pub max_size: Size,
    /// How often each table's health is looked at, for the metrics.
    pub health_interval: Period,
    /// How often that also reads the manifests of a table that has changed.
    pub deep_health_interval: Period,
    /// How many runs `system.maintenance_runs` keeps for each table.
    #[schemars(range(min = 2, max = 100_000))]
    pub history_size: usize,
}

/// What is kept of reading lake tables. `0B` turns each off.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct CacheSettings {
    /// The memory for tables' metadata, manifests, deletes and Parquet footers.
    #[schemars(extend("x-may-be-zero" = true))]
    pub metadata_size: Size,
    /// A server's memory for the results of queries. One result may take an eighth of it.
    #[schemars(extend("x-may-be-zero" = true))]
    pub result_size: Size,
    /// The disk for the parts of data files that were read from buckets.
    #[schemars(extend("x-may-be-zero" = true))]
    pub data_size: Size,
    /// Its folder. By default `<data-dir>/cache`.
    pub data_dir: Option<PathBuf>,
}
