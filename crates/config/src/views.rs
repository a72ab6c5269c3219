//! The settings of materialized views.

use freshet_core::options::{Period, Size};
use schemars::JsonSchema;
use serde::Deserialize;

/// Materialized views. All but `wait` are defaults for a view's options of the same names.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct ViewsSettings {
    /// The most that one view's rows and indexes take. By default, a quarter of the machine's memory.
    pub max_memory: Size,
    /// What the state of its query takes before it spills.
    pub state_memory: Size,
    /// How long a view may be behind its sources before it says that it is stale.
    pub stale_after: Period,
    /// How much of its latest changes it keeps, for subscribers to resume from.
    pub journal_size: Size,
    /// How long it keeps them.
    pub journal_age: Period,
    /// How many may subscribe to it at once.
    #[schemars(range(min = 0, max = 100_000))]
    pub max_clients: usize,
    /// How much of its changes may wait for a subscriber before that is dropped.
    pub client_buffer: Size,
    /// How often subscribers get a heartbeat.
    pub heartbeat_interval: Period,
    /// How long a read waits for a view that is loading, or for a position.
    pub wait: Period,
}
