//! What a run shows of itself while it goes.

use freshet_core::sink::Backlog;
use freshet_core::time::Micros;
use freshet_state::{Totals, Work};

use super::samples::Sample;
use crate::{PartitionMetrics, SourceMetrics, Vertex};

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Metrics {
    /// Since the pipeline began, whether or not a checkpoint has them yet.
    pub totals: Totals,
    /// Of those, what its targets have.
    pub committed: Totals,
    pub workers: usize,
    pub sources: Vec<SourceMetrics>,
    pub operators: Vec<OperatorMetrics>,
    /// By name, for each sink that sends in the background.
    pub backlogs: Vec<(String, Backlog)>,
    /// When the checkpoint that is under way began.
    pub checkpointing_since: Option<Micros>,
}

/// One line of the plan, in this run, on all workers together.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct OperatorMetrics {
    /// Its place in the plan, and its first word: `3:Aggregate`.
    pub name: String,
    pub work: Work,
    pub memory: usize,
}

/// One node, on one worker.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Usage {
    pub work: Work,
    pub memory: usize,
    /// How often a full exchange has stopped it.
    pub stalls: u64,
    /// It takes no more rows from before this.
    pub horizon: Option<Micros>,
}

/// One vertex of the plan's graph, in this run, on all workers together.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct VertexMetrics {
    pub vertex: Vertex,
    /// A mirror counts none of its own.
    pub work: Option<Work>,
    pub memory: usize,
    pub stalls: u64,
    pub watermark: Option<Micros>,
    pub backlog: Option<Backlog>,
    pub source: Option<(SourceMetrics, Vec<PartitionMetrics>)>,
    /// With the time at which it was taken.
    pub sample: Option<(Micros, Sample)>,
}

#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct CheckpointTaken {
    pub sequence: u64,
    pub started_at: Micros,
    /// With its commits.
    pub micros: Micros,
    pub state_bytes: u64,
    pub totals: Totals,
}
