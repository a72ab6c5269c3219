//! The pipelines that have run in a data directory, or are deployed on it: finding, resetting and
//! dropping them.

use std::collections::BTreeMap;

use freshet_core::connector::Surroundings;
use freshet_core::{Cause, Error, ErrorKind, Result, did_you_mean};
use freshet_meta::{Deployment, PipelineRecord, Savepoint, Start, State};
use freshet_state::{Checkpoints, Manifest};

use super::{Pipeline, journals, savepoint};
use crate::locks::{CHANGES, Lock};
use crate::mirror::declared;
use crate::{Freshet, Reply, Script};

/// Stands for the path of a script that a server stores.
pub(crate) const ON_SERVER: &str = "on the server";
const MAX_NAME_BYTES: usize = 128;

/// Refuses what can't be a folder's name.
pub(crate) fn check_name(kind: &str, name: &str) -> Result<()> {
    let is_odd = |it: char| it.is_control() || matches!(it, '/' | '\\');
    if name.is_empty()
        || name.len() > MAX_NAME_BYTES
        || name.starts_with('.')
        || name.contains(is_odd)
    {
        return Err(Error::invalid(format!("{name:?} can't be a {kind}'s name")).with_help(
            format!(
                "give it one of up to {MAX_NAME_BYTES} bytes, with no slash, and no dot in front"
            ),
        ));
    }
    Ok(())
}

pub(crate) fn checkpoints(freshet: &Freshet, url: &str, name: &str) -> Result<Checkpoints> {
    check_name("pipeline", name)?;
    Ok(Checkpoints::new(freshet.stores.open_own(url)?.child(name)))
}

/// By name. One that is deployed, but has yet to run, has a record without a run.
pub(super) fn all(freshet: &Freshet) -> Result<Vec<(PipelineRecord, Option<Deployment>)>> {
    let records = freshet.all::<PipelineRecord>(&[])?.into_iter();
    let mut all: BTreeMap<_, _> = records.map(|it| (it.name.clone(), (it, None))).collect();
    for deployment in freshet.all::<Deployment>(&[])? {
        let name = deployment.name.clone();
        let unrun = PipelineRecord {
            name: name.clone(),
            run: String::new(),
            script: String::new(),
            working_dir: String::new(),
            checkpoint_url: String::new(),
            state: State::Stopped,
            error: None,
            started_at: 0,
            ended_at: None,
        };
        let (record, own) = all.entry(name).or_insert((unrun, None));
        record.checkpoint_url.clone_from(&freshet.config.settings().checkpoint_url);
        (record.script, *own) = (ON_SERVER.into(), Some(deployment));
    }
    Ok(all.into_values().collect())
}

pub(crate) fn find(freshet: &Freshet, name: &str) -> Result<PipelineRecord> {
    let found = all(freshet)?.into_iter().find(|it| it.0.name == name);
    found.map(|it| it.0).ok_or_else(|| missing(freshet, name))
}

pub(crate) fn missing(freshet: &Freshet, name: &str) -> Error {
    let message = match freshet.service {
        Some(_) => format!("no pipeline is named {name}"),
        None => format!(
            "no pipeline named {name} has run in {}",
            freshet.config.settings().data_dir.display()
        ),
    };
    let names = all(freshet).into_iter().flatten().map(|it| it.0.name);
    Error::invalid(message).or_help(did_you_mean(name, names)).because(Cause::Missing)
}

/// A pipeline's record and its last checkpoint, which is empty if it has none.
pub(crate) fn last_run(freshet: &Freshet, name: &str) -> Result<(PipelineRecord, Manifest)> {
    let record = find(freshet, name)?;
    let latest = freshet.wait(checkpoints(freshet, &record.checkpoint_url, name)?.latest())?;
    Ok((record, latest.unwrap_or_default()))
}

/// A pipeline's script, and what it runs in. A server doesn't read those that `freshet run` ran,
/// which may name any file and any variable.
pub(crate) fn script_of(
    freshet: &Freshet,
    record: &PipelineRecord,
) -> Result<(Script, Surroundings)> {
    let mut around = freshet.around.clone();
    if let Some(Deployment { name, version, .. }) = freshet.one(&record.name)? {
        around.working_dir = freshet.files_dir();
        return Ok((freshet.version(&name, version)?.into(), around));
    }
    if freshet.service.is_some() {
        return Err(Error::invalid(format!(
            "{} is a pipeline of `freshet run`, and not the server's",
            record.name
        ))
        .with_help("manage it with local commands, or deploy it here under its name")
        .because(Cause::Conflict));
    }
    around.working_dir = record.working_dir.clone().into();
    Ok((Script::read(record.script.clone().into())?, around))
}

/// A pipeline that is at rest, and a lock that keeps it so.
pub(super) fn find_at_rest(
    freshet: &Freshet,
    name: &str,
) -> Result<(PipelineRecord, Checkpoints, [Lock; 2])> {
    let (record, data_dir) = (find(freshet, name)?, &freshet.config.settings().data_dir);
    let changes = Lock::shared(data_dir, CHANGES)?;
    let lock = Lock::exclusive(data_dir, name)?.ok_or_else(|| {
        Error::failed(format!("{name} is running"))
            .with_help("stop it first")
            .because(Cause::Conflict)
    })?;
    let checkpoints = checkpoints(freshet, &record.checkpoint_url, name)?;
    Ok((record, checkpoints, [changes, lock]))
}

/// Does what `run --reset` does first. The tables are replaced when the pipeline next runs.
pub(crate) fn reset(
    freshet: &Freshet,
    name: &str,
    start: Start,
    reply: &mut dyn Reply,
) -> Result<()> {
    let (record, checkpoints, _lock) = find_at_rest(freshet, name)?;
    let bound = script_of(freshet, &record).and_then(|(script, around)| {
        Pipeline::bind(freshet, &freshet.config, &script, around, &freshet_access::Actor::UNCHECKED)
    });
    let pipeline = bound.map_err(|it| {
        it.without_span()
            .context("its script")
            .with_help("start over with `freshet run FILE --reset`")
    })?;
    let claim = pipeline.claim_in(name, checkpoints);
    let manifest = pipeline.take_over(&claim, start, false)?;
    pipeline.consequences(name, start).iter().for_each(|it| reply.notice(it));
    freshet.wait(claim.checkpoints.clean(&manifest))?;
    let ended_at = Some(freshet.clock.now());
    freshet.wait(freshet.meta.record(&PipelineRecord {
        state: State::Stopped,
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
    freshet
        .all::<Savepoint>(&[name.into()])?
        .into_iter()
        .try_for_each(|it| savepoint::delete(freshet, it))?;
    freshet.leave_streams(name)?;
    freshet.forget_view(name)?;
    freshet.wait(checkpoints.delete_all())?;
    freshet.wait(freshet.meta.forget(name))?;
    freshet.announce("pipeline", name, "dropped", None);
    Ok(())
}
