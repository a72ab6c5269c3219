//! The subcommands that stand for one of the SQL commands.

use std::path::{Path, PathBuf};

use freshet_control::{Apply, Script};
use freshet_core::{Error, Result};
use freshet_sql::command::{
    Body, Command, CreateJob, Deploy, JobAction, Listing, LogRange, PipelineAction, Reset,
    Rollback, Steering,
};
use freshet_sql::parse::IfExists;

use crate::args::{ApplyArgs, JobCommand, LogArgs, PipelineCommand, ResetArgs, TableArgs};

/// Leaves in `script` the one that an error would point into.
fn body(file: &Path, name: &Option<String>, script: &mut Option<Script>) -> Result<(String, Body)> {
    let script = script.insert(Script::read(file.into())?);
    Ok((name.clone().or_else(|| script.name()).unwrap_or_default(), Body::new(&script.text)))
}

pub fn pipeline(command: &PipelineCommand, script: &mut Option<Script>) -> Result<Command> {
    use {PipelineAction as P, PipelineCommand as C};
    let (name, action) = match command {
        C::List => return Ok(Command::List(Listing::Pipelines)),
        C::Create { file, name, parallelism } => {
            let (name, script) = body(file, name, script)?;
            return Ok(Command::Deploy(Deploy {
                name,
                if_exists: IfExists::Replace,
                parallelism: *parallelism,
                reset: None,
                script,
            }));
        }
        C::Validate { file } => return Ok(Command::Validate(body(file, &None, script)?.1)),
        C::Preview { file, target, limit } => {
            return Ok(Command::Preview {
                is_live: false,
                script: body(file, &None, script)?.1,
                target: target.clone(),
                rows: *limit,
            });
        }
        C::Status { name } => (name, P::Status),
        C::Reset { name, how } => (name, P::Reset(how.into())),
        C::Drop { name, force } => (name, P::Drop { if_exists: false, force: *force }),
        C::Tables { name } => (name, P::Tables),
        C::Pause(TableArgs { name, tables }) => (name, P::Steer(Steering::Pause, tables.clone())),
        C::Resume(TableArgs { name, tables }) => (name, P::Steer(Steering::Resume, tables.clone())),
        C::Recopy(TableArgs { name, tables }) => (name, P::Steer(Steering::Recopy, tables.clone())),
        C::Logs(logs) => (&logs.name, P::Logs(logs.into())),
        C::Replay { name, query } => {
            *script = query.as_ref().map(|it| Script::new(it, None));
            (name, P::Replay(query.as_ref().map(Body::new)))
        }
        C::Stop { name } => (name, P::Stop),
        C::Start { name } => (name, P::Start),
        C::Restart { name } => (name, P::Restart),
        C::Rescale { name, workers, parallelism } => {
            (name, P::Rescale(workers.or(*parallelism).unwrap_or_default()))
        }
        C::Versions { name } => (name, P::Versions),
        C::Savepoint { name, savepoint, drop: false } => (name, P::Savepoint(savepoint.clone())),
        C::Savepoint { name, savepoint, drop: true } => (name, P::DropSavepoint(savepoint.clone())),
        C::Savepoints { name } => (name, P::Savepoints),
        C::Rollback { name, to_version, to_savepoint } => {
            let named =
                to_version.map(Rollback::Version).or(to_savepoint.clone().map(Rollback::Savepoint));
            (name, P::Rollback(named.unwrap_or(Rollback::Previous)))
        }
    };
    Ok(Command::Pipeline(name.clone(), action))
}

pub fn job(command: &JobCommand, script: &mut Option<Script>) -> Result<Command> {
    use {JobAction as J, JobCommand as C};
    let (name, action) = match command {
        C::List => return Ok(Command::List(Listing::Jobs)),
        C::Create { file, name, schedule, zone } => {
            let ((name, script), schedule, zone) =
                (body(file, name, script)?, schedule.clone(), zone.clone());
            return Ok(Command::CreateJob(CreateJob {
                name,
                if_exists: IfExists::Replace,
                schedule,
                zone,
                script,
            }));
        }
        C::Status { name } => (name, J::Status),
        C::Runs { name } => (name, J::Runs),
        C::Result { name, run } => (name, J::Result(*run)),
        C::Logs(logs) => (&logs.name, J::Logs(logs.into())),
        C::Run { name } => (name, J::Run),
        C::Cancel { name } => (name, J::Cancel),
        C::Pause { name } => (name, J::Pause),
        C::Resume { name } => (name, J::Resume),
        C::Drop { name } => (name, J::Drop { if_exists: false }),
    };
    Ok(Command::Job(name.clone(), action))
}

pub fn apply(args: &ApplyArgs) -> Result<Apply> {
    let mut paths = Vec::new();
    for path in &args.files {
        paths.extend(if path.is_dir() { scripts_in(path)? } else { vec![path.clone()] });
    }
    let files = paths.into_iter().map(Script::read).collect::<Result<_>>()?;
    Ok(Apply {
        files,
        is_dry_run: args.dry_run,
        prune: args.prune,
        reset: args.reset.clone(),
        how: (&args.how).into(),
    })
}

/// An empty folder is refused: with `--prune` it would drop everything.
fn scripts_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(folder)
        .and_then(|all| all.map(|it| Ok(it?.path())).collect::<Result<Vec<_>, _>>());
    let mut paths = entries.map_err(|it| Error::invalid(it).context(folder.display()))?;
    paths.retain(|it| it.extension().is_some_and(|it| it.eq_ignore_ascii_case("sql")));
    paths.sort();
    Some(paths)
        .filter(|it| !it.is_empty())
        .ok_or_else(|| Error::invalid("it holds no *.sql").context(folder.display()))
}

impl From<&ResetArgs> for Reset {
    fn from(args: &ResetArgs) -> Self {
        Self { keep_rows: args.keep_rows, from: args.from.clone() }
    }
}

impl From<&LogArgs> for LogRange {
    fn from(args: &LogArgs) -> Self {
        Self { from: args.from.clone(), to: args.to.clone(), limit: args.limit }
    }
}
