//! What is known of each pipeline, as rows.

use freshet_core::Result;
use freshet_meta::{Deployment, PipelineRecord, State};
use freshet_state::Manifest;
use itertools::Itertools;

use super::health::{self, Report};
use super::records;
use crate::Freshet;
use crate::locks::Lock;
use crate::rows::{At, rows};
use crate::target::REJECTS;

rows! {
    /// Counts are those of the last checkpoint.
    pub struct PipelineRow {
        name: String,
        /// `starting`, `running`, `stopped`, `finished` or `failed`.
        state: String,
        rows_read: Option<u64>,
        rows_written: Option<u64>,
        rows_rejected: Option<u64>,
        rows_late: Option<u64>,
        started_at: Option<At>,
    }

    pub struct PipelineStatus {
        name: String,
        /// `starting`, `running`, `stopped`, `finished` or `failed`.
        state: String,
        /// As of the last checkpoint, like the next three.
        rows_read: Option<u64>,
        rows_written: Option<u64>,
        rows_rejected: Option<u64>,
        rows_late: Option<u64>,
        /// Of its last run.
        started_at: Option<At>,
        ended_at: Option<At>,
        /// The file that `freshet run` ran. NULL for a server's.
        script: Option<String>,
        tables: String,
        checkpoint: Option<u64>,
        checkpoint_url: String,
        state_bytes: Option<u64>,
        /// Why it failed, or why it is restarting.
        error: Option<String>,
        /// How many mirrored tables are at each stage.
        mirrored: Option<String>,
        slot: Option<String>,
        /// Of the source that is furthest behind, like `lag_seconds`.
        lag_bytes: Option<u64>,
        lag_seconds: Option<f64>,
        retained_wal_bytes: Option<u64>,
        warning: Option<String>,
        /// Unread records in files, estimated from their size.
        lag_records: Option<u64>,
        /// NULL unless it is a server's.
        version: Option<u64>,
        parallelism: Option<u64>,
        /// Since the server started.
        restarts: Option<u64>,
    }
}

impl From<PipelineStatus> for PipelineRow {
    fn from(it: PipelineStatus) -> Self {
        let PipelineStatus {
            name,
            state,
            rows_read,
            rows_written,
            rows_rejected,
            rows_late,
            started_at,
            ..
        } = it;
        Self { name, state, rows_read, rows_written, rows_rejected, rows_late, started_at }
    }
}

/// Asks no database: what they said is as of a few seconds ago, and only a server knows it.
pub(crate) fn all(
    freshet: &Freshet,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Vec<PipelineStatus>> {
    records::all(freshet)?
        .into_iter()
        .filter(|it| is_wanted(&it.0.name))
        .map(|(record, deployment)| of(freshet, record, deployment, false))
        .collect()
}

pub(crate) fn one(freshet: &Freshet, name: &str) -> Result<PipelineStatus> {
    of(freshet, records::find(freshet, name)?, freshet.one(name)?, true)
}

fn of(
    freshet: &Freshet,
    mut record: PipelineRecord,
    deployment: Option<Deployment>,
    asks: bool,
) -> Result<PipelineStatus> {
    let (name, data_dir) = (record.name.clone(), &freshet.config.settings().data_dir);
    let observed = freshet.live.get(&name).observe(&name, freshet);
    if let Some(observed) = &observed {
        (record.state, record.error) = (observed.state, observed.error.clone());
    } else if record.state == State::Running
        && !freshet.config.is_cluster()
        && Lock::exclusive(data_dir, &name)?.is_some()
    {
        record.state = State::Failed;
        record.error = Some("its process ended without a last checkpoint".into());
    }
    // One store that is out of reach must not hide the other pipelines.
    let latest = records::checkpoints(freshet, &record.checkpoint_url, &name)
        .and_then(|it| freshet.wait(it.latest()));
    let latest = latest
        .inspect_err(|error| tracing::warn!(%error, "could not read the checkpoint of {name}"));
    let latest = latest.ok().flatten();
    let report = match &latest {
        Some(manifest) if asks && !manifest.subscribers(&name).is_empty() => {
            health::report(freshet, &record, manifest).unwrap_or_else(|error| Report {
                warnings: vec![error.to_string()],
                ..Report::default()
            })
        }
        _ => Report {
            journals: observed.iter().flat_map(|it| it.health.clone()).collect(),
            ..Report::default()
        },
    };
    let metrics = observed.as_ref().and_then(|it| it.metrics.as_ref());
    let totals = metrics.map(|it| it.committed).or(latest.as_ref().map(|it| it.totals));
    let (journals, sources) =
        (|| report.journals.iter().map(|it| &it.1), || metrics.iter().flat_map(|it| &it.sources));
    let text = |it: String| Some(it).filter(|it| !it.is_empty());
    let tables = |it: &Manifest| it.sinks.keys().filter(|it| *it != REJECTS).join(", ");
    let seconds =
        sources().map(|it| it.lag as f64 / 1e6).chain(journals().filter_map(|it| it.lag_seconds));
    Ok(PipelineStatus {
        state: record.state.to_string(),
        rows_read: totals.map(|it| it.read),
        rows_written: totals.map(|it| it.written),
        rows_rejected: totals.map(|it| it.rejected),
        rows_late: totals.map(|it| it.late),
        started_at: (!record.run.is_empty()).then_some(At(record.started_at)),
        ended_at: record.ended_at.filter(|_| metrics.is_none()).map(At),
        script: deployment.is_none().then_some(record.script),
        tables: latest.as_ref().map(tables).unwrap_or_default(),
        checkpoint: latest.as_ref().map(|it| it.sequence),
        checkpoint_url: record.checkpoint_url,
        state_bytes: latest.as_ref().map(Manifest::state_bytes),
        error: record.error,
        mirrored: text(report.stages.clone()),
        slot: text(journals().map(|it| &it.slot).filter(|it| !it.is_empty()).join(", ")),
        lag_bytes: sources()
            .map(|it| it.lag_bytes)
            .chain(journals().filter_map(|it| it.lag_bytes))
            .max(),
        lag_seconds: seconds.reduce(f64::max),
        retained_wal_bytes: journals().filter_map(|it| it.retained_bytes).max(),
        warning: text(
            report.warnings.iter().chain(journals().flat_map(|it| &it.warnings)).join("; "),
        ),
        lag_records: sources().filter_map(|it| it.lag_records).reduce(|a, b| a + b),
        version: deployment.as_ref().map(|it| it.version),
        parallelism: metrics
            .map(|it| it.workers as u64)
            .or(deployment.and_then(|it| it.parallelism)),
        restarts: observed.as_ref().map(|it| it.restarts),
        name,
    })
}
