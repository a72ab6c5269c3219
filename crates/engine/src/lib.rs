//! The streaming engine: it lowers logical plans to operators, runs them on timely workers, and
//! takes checkpoints.
//!
//! Time moves in ticks, one in flight. In a tick each worker reads what is ready, pushes it through
//! the operators, and tells its peers how far event time has come. A checkpoint is a tick at whose
//! end every worker hands over what changed.
//!
//! This crate knows no connector by name, and decides nothing about recovery: it is given the
//! manifest to go on from.

mod checkpoint;
mod operators;
mod plan;
mod runtime;
mod sources;

pub use checkpoint::{commit_mirrors, commit_pending, fenced};
pub use plan::{JournalPlan, Mirroring, Plan, PlanOptions, Vertex, Write};
pub use runtime::{
    Briefing, CheckpointTaken, Crew, Ending, Job, LOST_PEER, MemoryPool, Metrics, Monitor,
    OperatorMetrics, Output, Progress, Reflection, VertexMetrics, lost_peer, run,
};
pub use sources::{PartitionMetrics, Replay, SourceMetrics};
