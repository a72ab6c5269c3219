//! The tables of `system` that show pipelines at work.

use std::sync::Arc;

use freshet_engine::VertexMetrics;

use crate::pipeline::{Live, TrendRow};
use crate::rows::{At, rows};
use crate::scope::Scope;
use crate::{Freshet, Observed};

rows! {
    /// Each pipeline's last few in this process.
    pub struct CheckpointRow {
        pipeline: String,
        checkpoint: u64,
        started_at: At,
        seconds: f64,
        state_bytes: u64,
        rows_read: u64,
        rows_written: u64,
    }

    pub struct SourceRow {
        pipeline: String,
        source: String,
        records: u64,
        lag_records: Option<u64>,
        lag_bytes: u64,
        lag_seconds: f64,
        watermark: Option<At>,
    }

    pub struct OperatorRow {
        pipeline: String,
        operator: String,
        rows: u64,
        seconds: f64,
        memory_bytes: u64,
    }

    /// The lines of a running pipeline's plan. The counts are of this run.
    pub struct VertexRow {
        pipeline: String,
        id: String,
        /// `source`, `operator` or `sink`.
        kind: String,
        /// As `explain` has it.
        label: String,
        /// The ids of those that feed it, one a line.
        inputs: String,
        /// Those that it has given or, if it is a sink, taken.
        rows: Option<u64>,
        /// Of all workers together.
        seconds: f64,
        memory_bytes: u64,
        /// How often it has had to wait for those after it.
        stalls: u64,
        watermark: Option<At>,
        /// What a source has yet to read, or a sink to send.
        backlog_bytes: Option<u64>,
        /// A sink's backlog holds the whole pipeline up.
        is_full: bool,
        /// JSON with the `columns` and up to ten `rows` that it gave, as text.
        sample: Option<String>,
        sampled_at: Option<At>,
    }

    /// For each source, the hundred that are furthest behind.
    pub struct SourcePartitionRow {
        pipeline: String,
        source: String,
        /// The source's in `system.graph`.
        id: String,
        partition: String,
        /// `waiting`, `reading`, `silent` or `idle`. An idle one holds nothing back.
        status: String,
        /// The greatest event time that it has given.
        latest: Option<At>,
        holds_watermark: bool,
        /// When one that is silent becomes idle.
        idle_at: Option<At>,
        lag_bytes: u64,
    }
}

pub fn checkpoints(freshet: &Freshet) -> Vec<CheckpointRow> {
    let of = |pipeline: Observed| {
        pipeline.checkpoints.into_iter().map(move |it| CheckpointRow {
            pipeline: pipeline.name.clone(),
            checkpoint: it.sequence,
            started_at: At(it.started_at),
            seconds: it.micros as f64 / 1e6,
            state_bytes: it.state_bytes,
            rows_read: it.totals.read,
            rows_written: it.totals.written,
        })
    };
    freshet.observe().into_iter().flat_map(of).collect()
}

pub fn sources(freshet: &Freshet) -> Vec<SourceRow> {
    let of = |pipeline: Observed| {
        pipeline.metrics.into_iter().flat_map(|it| it.sources).map(move |it| SourceRow {
            pipeline: pipeline.name.clone(),
            source: it.name,
            records: it.records,
            lag_records: it.lag_records,
            lag_bytes: it.lag_bytes,
            lag_seconds: it.lag as f64 / 1e6,
            watermark: it.watermark.map(At),
        })
    };
    freshet.observe().into_iter().flat_map(of).collect()
}

pub fn operators(freshet: &Freshet) -> Vec<OperatorRow> {
    let of = |pipeline: Observed| {
        pipeline.metrics.into_iter().flat_map(|it| it.operators).map(move |it| OperatorRow {
            pipeline: pipeline.name.clone(),
            operator: it.name,
            rows: it.work.rows,
            seconds: it.work.micros as f64 / 1e6,
            memory_bytes: it.memory as u64,
        })
    };
    freshet.observe().into_iter().flat_map(of).collect()
}

fn wanted(scope: &Scope) -> impl Iterator<Item = (String, Arc<Live>)> {
    scope.freshet.live.all().into_iter().filter(|it| scope.wants("pipeline", &it.0))
}

fn vertices(scope: &Scope) -> impl Iterator<Item = (String, VertexMetrics)> {
    let now = scope.freshet.clock.now();
    wanted(scope).flat_map(move |(name, live)| {
        live.monitor.graph(now).into_iter().map(move |it| (name.clone(), it))
    })
}

pub fn graph(scope: &Scope) -> Vec<VertexRow> {
    let row = |(pipeline, it): (String, VertexMetrics)| VertexRow {
        pipeline,
        id: it.vertex.id,
        kind: it.vertex.kind.into(),
        label: it.vertex.label,
        inputs: it.vertex.inputs.join("\n"),
        rows: it.work.map(|it| it.rows),
        seconds: it.work.map_or(0.0, |it| it.micros as f64 / 1e6),
        memory_bytes: it.memory as u64,
        stalls: it.stalls,
        watermark: it.watermark.map(At),
        backlog_bytes: it.backlog.map(|it| it.bytes).or(it.source.map(|it| it.0.lag_bytes)),
        is_full: it.backlog.is_some_and(|it| it.is_full),
        sampled_at: it.sample.as_ref().map(|it| At(it.0)),
        sample: it.sample.map(|it| serde_json::json!(it.1).to_string()),
    };
    vertices(scope).map(row).collect()
}

pub fn partitions(scope: &Scope) -> Vec<SourcePartitionRow> {
    let sources =
        vertices(scope).filter_map(|(pipeline, it)| Some((pipeline, it.vertex.id, it.source?)));
    let rows = sources.flat_map(|(pipeline, id, (source, all))| {
        all.into_iter().map(move |it| SourcePartitionRow {
            pipeline: pipeline.clone(),
            source: source.name.clone(),
            id: id.clone(),
            partition: it.key,
            status: it.status.into(),
            latest: it.latest.map(At),
            holds_watermark: it.holds_watermark,
            idle_at: it.idle_at.map(At),
            lag_bytes: it.lag_bytes,
        })
    });
    rows.collect()
}

pub fn trends(scope: &Scope) -> Vec<TrendRow> {
    wanted(scope).flat_map(|(name, live)| live.trend(&name)).collect()
}
