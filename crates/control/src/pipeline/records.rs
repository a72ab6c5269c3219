//! The pipelines that have run in a data directory: listing, resetting and dropping them.

use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};
use freshet_core::connector::Surroundings;
use freshet_core::time::{Micros, UTC};
use freshet_core::{Error, ErrorKind, Result, did_you_mean};
use freshet_meta::PipelineRecord;
use freshet_state::{Checkpoints, Manifest};
use itertools::Itertools;
use uuid::Uuid;

use super::start::Claim;
use super::{Pipeline, Start, health, journals};
use crate::inspect::texts;
use crate::mirror::declared;
use crate::target::REJECTS;
use crate::{Freshet, Script};

pub(super) const RUNNING: &str = "running";
pub(super) const STOPPED: &str = "stopped";
pub(super) const FINISHED: &str = "finished";
pub(super) const FAILED: &str = "failed";

const MAX_NAME_BYTES: usize = 128;

pub(super) fn checkpoints(freshet: &Freshet, url: &str, name: &str) -> Result<Checkpoints> {
    let is_odd = |it: char| it.is_control() || matches!(it, '/' | '\\');
    if name.is_empty()
        || name.len() > MAX_NAME_BYTES
        || name.starts_with('.')
        || name.contains(is_odd)
    {
        return Err(Error::invalid(format!("{name:?} can't be a pipeline's name")).with_help(format!(
            "give `--name` one of up to {MAX_NAME_BYTES} bytes, with no slash, and no dot in front"
        )));
    }
    Ok(Checkpoints::new(freshet.stores.open(url)?.child(name)))
}

/// Every run on this machine holds its pipeline's lock, shared, and the system frees it however the
/// run ends. It only tells whether one is going: fencing is what keeps two runs apart.
pub(super) struct Lock(#[expect(dead_code, reason = "held, not read")] File);

impl Lock {
    pub fn shared(freshet: &Freshet, name: &str) -> Result<Self> {
        let file = Self::open(freshet, name)?;
        file.lock_shared()?;
        Ok(Self(file))
    }

    /// `None` while a run is going.
    fn exclusive(freshet: &Freshet, name: &str) -> Result<Option<Self>> {
        let file = Self::open(freshet, name)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    fn open(freshet: &Freshet, name: &str) -> Result<File> {
        let folder = freshet.config.settings().data_dir.join("locks");
        freshet_store::create_dir_all(&folder)?;
        let path = folder.join(name);
        File::create(&path).map_err(|it| Error::failed(it).context(path.display()))
    }
}

fn find(freshet: &Freshet, name: &str) -> Result<PipelineRecord> {
    let all = freshet.wait(freshet.meta.pipelines())?;
    all.iter().find(|it| it.name == name).cloned().ok_or_else(|| {
        let folder = freshet.config.settings().data_dir.display();
        Error::invalid(format!("no pipeline named {name} has run in {folder}"))
            .or_help(did_you_mean(name, all.iter().map(|it| &it.name)))
    })
}

/// A pipeline's record and its last checkpoint, which is empty if it has none.
pub(crate) fn last_run(freshet: &Freshet, name: &str) -> Result<(PipelineRecord, Manifest)> {
    let record = find(freshet, name)?;
    let latest = freshet.wait(checkpoints(freshet, &record.checkpoint_url, name)?.latest())?;
    Ok((record, latest.unwrap_or_default()))
}

/// A pipeline that is at rest, and a lock that keeps it so.
fn find_at_rest(freshet: &Freshet, name: &str) -> Result<(PipelineRecord, Checkpoints, Lock)> {
    let record = find(freshet, name)?;
    let lock = Lock::exclusive(freshet, name)?;
    let lock =
        lock.ok_or_else(|| Error::failed(format!("{name} is running")).with_help("stop it first"))?;
    let checkpoints = checkpoints(freshet, &record.checkpoint_url, name)?;
    Ok((record, checkpoints, lock))
}

/// A line for each pipeline, or all that is known of one. Counts are those of the last checkpoint.
pub(crate) fn list(freshet: &Freshet, only: Option<&str>) -> Result<RecordBatch> {
    let records = match only {
        Some(name) => vec![find(freshet, name)?],
        None => freshet.wait(freshet.meta.pipelines())?,
    };
    let mut rows: Vec<(PipelineRecord, Option<Manifest>)> = Vec::new();
    for mut record in records {
        if record.state == RUNNING && Lock::exclusive(freshet, &record.name)?.is_some() {
            record.state = FAILED.into();
            record.error = Some("its process ended without a last checkpoint".into());
        }
        // One store that is out of reach must not hide the other pipelines.
        let latest = checkpoints(freshet, &record.checkpoint_url, &record.name)
            .and_then(|it| freshet.wait(it.latest()));
        let latest = latest.inspect_err(
            |error| tracing::warn!(pipeline = record.name, %error, "could not read its checkpoint"),
        );
        rows.push((record, latest.ok().flatten()));
    }
    let text = |get: fn(&PipelineRecord) -> &str| texts(rows.iter().map(|it| get(&it.0)));
    let count = |get: fn(&Manifest) -> u64| -> ArrayRef {
        Arc::new(rows.iter().map(|it| get(it.1.as_ref()?).try_into().ok()).collect::<Int64Array>())
    };
    let time = |get: fn(&PipelineRecord) -> Option<Micros>| -> ArrayRef {
        Arc::new(
            rows.iter()
                .map(|it| get(&it.0))
                .collect::<TimestampMicrosecondArray>()
                .with_timezone(UTC),
        )
    };
    let mut columns = vec![
        ("name", text(|it| &it.name)),
        ("state", text(|it| &it.state)),
        ("rows_read", count(|it| it.totals.read)),
        ("rows_written", count(|it| it.totals.written)),
        ("rows_rejected", count(|it| it.totals.rejected)),
        ("rows_late", count(|it| it.totals.late)),
        ("started_at", time(|it| Some(it.started_at))),
    ];
    if only.is_some() {
        let tables = |it: &Manifest| it.sinks.keys().filter(|it| *it != REJECTS).join(", ");
        columns.extend([
            ("ended_at", time(|it| it.ended_at)),
            ("script", text(|it| &it.script)),
            ("tables", texts(rows.iter().map(|it| it.1.as_ref().map(tables).unwrap_or_default()))),
            ("checkpoint", count(|it| it.sequence)),
            ("checkpoint_url", text(|it| &it.checkpoint_url)),
            (
                "state_bytes",
                count(|it| it.states.values().flat_map(|it| &it.runs).map(|it| it.bytes).sum()),
            ),
            ("error", Arc::new(rows.iter().map(|it| it.0.error.as_ref()).collect::<StringArray>())),
        ]);
        columns.extend(rows.iter().flat_map(|it| health::columns(freshet, &it.0, it.1.as_ref())));
    }
    Ok(RecordBatch::try_from_iter(columns)?)
}

/// Does what `run --reset` does first. The tables are replaced when the pipeline next runs.
pub(crate) fn reset(freshet: &Freshet, name: &str, keep_rows: bool) -> Result<()> {
    let (record, checkpoints, _lock) = find_at_rest(freshet, name)?;
    let around =
        Surroundings { working_dir: PathBuf::from(&record.working_dir), ..freshet.around.clone() };
    let pipeline = Script::read(record.script.clone().into())
        .and_then(|script| Pipeline::bind(freshet, &freshet.config, &script, around))
        .map_err(|it| {
            it.without_span()
                .context("its script")
                .with_help("start over with `freshet run FILE --reset`")
        })?;
    let claim = Claim { name, checkpoints, writer: Uuid::new_v4() };
    let manifest = pipeline.take_over(&claim, Start::Reset { keep_rows }, false)?;
    freshet.wait(claim.checkpoints.clean(&manifest))?;
    let ended_at = Some(freshet.clock.now());
    freshet.wait(freshet.meta.record(&PipelineRecord {
        state: STOPPED.into(),
        error: None,
        ended_at,
        ..record
    }))
}

/// Drops what a pipeline created on servers, and deletes its checkpoints and its record. Its tables
/// stay.
pub(crate) fn drop(freshet: &Freshet, name: &str, force: bool) -> Result<()> {
    let (record, checkpoints, _lock) = find_at_rest(freshet, name)?;
    // Damage is a reason to drop a pipeline, and must not stand in the way of it.
    let latest = match freshet.wait(checkpoints.latest()) {
        Err(error) if error.kind() == ErrorKind::Data => None,
        other => other?,
    };
    for subscriber in latest.iter().flat_map(|it| it.subscribers(name)) {
        match declared(freshet, &record)
            .and_then(|(scope, _)| journals::release(&scope, &subscriber))
        {
            Err(error) if force => {
                tracing::warn!(%error, "its slot may still retain WAL: drop that by hand")
            }
            released => released.map_err(|it| {
                it.with_help(
                    "mend the script's connection; or add `--force`, and drop the slot by hand",
                )
            })?,
        }
    }
    freshet.wait(checkpoints.delete_all())?;
    freshet.wait(freshet.meta.forget(name))
}
