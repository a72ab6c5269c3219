//! The routes. But for those of streams, each is one of the SQL commands, under another spelling.

use freshet_control::answers::*;
use freshet_control::{Apply, Script};
use freshet_core::{Error, Result, Secret};
use freshet_sql::command::{Body, Command, JobAction, Listing, PipelineAction, Reset, Rollback};
use freshet_sql::parse::IfExists;

use super::bodies::{self as takes, Nothing};
use super::route::{Gives, Route, many, one};
use crate::calls::Ask;

pub fn all() -> Vec<Route> {
    [
        statements(),
        pipelines(),
        super::streams::routes(),
        super::views::routes(),
        super::applications::routes(),
        jobs(),
        others(),
        super::auth::routes(),
        super::system::routes(),
        vec![super::preview::route()],
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn only(command: Command) -> Result<Vec<Ask>> {
    Ok(vec![Ask::Command(command)])
}

fn statements() -> Vec<Route> {
    vec![
        Route::new("POST /sql", "Run SQL", Gives::Table, |_, it: takes::Sql| {
            let parameters = crate::parameters::of_json(it.params.as_deref().unwrap_or_default())?;
            Ok(vec![Ask::Sql(
                Script::new(it.sql, it.file.map(Into::into)).limited(it.max_rows),
                parameters,
            )])
        }),
        Route::new(
            "GET /queries",
            "List the statements under way, and the last that ended",
            many::<QueryRow>("queries"),
            |_, Nothing {}| only(Command::List(Listing::Queries)),
        ),
        Route::new(
            "DELETE /queries/{id}",
            "Cancel a statement",
            Gives::Nothing,
            |names, Nothing {}| only(Command::CancelQuery(names[0].clone())),
        ),
        Route::new(
            "POST /validate",
            "Check a script as a pipeline, and give its plan",
            many::<PlanLine>("lines"),
            |_, it: takes::Script| only(Command::Validate(Body::new(it.sql))),
        ),
        Route::new(
            "POST /preview",
            "Give the first rows that a script would write",
            Gives::Table,
            |_, it: takes::Preview| {
                only(Command::Preview {
                    script: Body::new(it.sql),
                    target: it.target,
                    rows: it.limit,
                    is_live: false,
                })
            },
        ),
        Route::new(
            "POST /apply",
            "Make the stored objects be as files say",
            many::<ChangeRow>("changes"),
            |_, it: takes::Apply| {
                let files = it
                    .files
                    .into_iter()
                    .map(|it| Script::new(it.sql, Some(it.name.into())))
                    .collect();
                let how = Reset { keep_rows: it.keep_rows, from: it.from };
                Ok(vec![Ask::Apply(Apply {
                    files,
                    is_dry_run: it.dry_run,
                    prune: it.prune,
                    reset: it.reset,
                    how,
                })])
            },
        ),
    ]
}

fn pipelines() -> Vec<Route> {
    use PipelineAction as P;
    let on = |name: &str, action| only(Command::Pipeline(name.into(), action));
    let then_status = |name: &str, command| {
        Ok([command, Command::Pipeline(name.into(), P::Status)].map(Ask::Command).into())
    };
    let change =
        move |name: &str, action| then_status(name, Command::Pipeline(name.into(), action));
    let status = one::<PipelineStatus>;
    let plain = |line, summary, action: P| {
        Route::new(line, summary, status(), move |names, Nothing {}| {
            change(&names[0], action.clone())
        })
    };
    vec![
        Route::new(
            "GET /pipelines",
            "List the pipelines",
            many::<PipelineRow>("pipelines"),
            |_, Nothing {}| only(Command::List(Listing::Pipelines)),
        ),
        Route::new(
            "POST /pipelines",
            "Create a pipeline, and start it",
            status(),
            move |_, it: takes::NewPipeline| {
                let version =
                    takes::Version { sql: it.sql, parallelism: it.parallelism, reset: None };
                then_status(&it.name, Command::Deploy(version.deploy(&it.name, IfExists::Refuse)))
            },
        )
        .creates(),
        Route::new(
            "GET /pipelines/{name}",
            "Give a pipeline's state, counters, lag and error",
            status(),
            move |names, Nothing {}| on(&names[0], P::Status),
        ),
        Route::new(
            "PUT /pipelines/{name}",
            "Deploy a version",
            status(),
            move |names, it: takes::Version| {
                then_status(&names[0], Command::Deploy(it.deploy(&names[0], IfExists::Replace)))
            },
        ),
        Route::new(
            "DELETE /pipelines/{name}",
            "Drop a pipeline; its tables stay",
            Gives::Nothing,
            move |names, it: takes::Force| {
                on(&names[0], P::Drop { if_exists: false, force: it.force })
            },
        ),
        plain("POST /pipelines/{name}/stop", "Stop it, after a last checkpoint", P::Stop),
        plain("POST /pipelines/{name}/start", "Start it, from its last checkpoint", P::Start),
        plain("POST /pipelines/{name}/restart", "Stop it and start it", P::Restart),
        Route::new(
            "POST /pipelines/{name}/rescale",
            "Change its number of workers",
            status(),
            move |names, it: takes::Rescale| change(&names[0], P::Rescale(it.parallelism)),
        ),
        Route::new(
            "POST /pipelines/{name}/reset",
            "Make it start over",
            status(),
            move |names, it: takes::StartOver| change(&names[0], P::Reset(it.into())),
        ),
        Route::new(
            "POST /pipelines/{name}/rollback",
            "Go back to earlier SQL, state and tables",
            status(),
            move |names, it: takes::Rollback| {
                let to = match (it.version, it.savepoint) {
                    (None, None) => Rollback::Previous,
                    (Some(version), None) => Rollback::Version(version),
                    (None, Some(savepoint)) => Rollback::Savepoint(savepoint),
                    _ => return Err(Error::invalid("give a version or a savepoint, not both")),
                };
                change(&names[0], P::Rollback(to))
            },
        ),
        Route::new(
            "POST /pipelines/{name}/replay",
            "Send rejects through again, once",
            status(),
            move |names, it: takes::Replay| change(&names[0], P::Replay(it.query.map(Body::new))),
        ),
        Route::new(
            "GET /pipelines/{name}/versions",
            "List its versions",
            many::<VersionRow>("versions"),
            move |names, Nothing {}| on(&names[0], P::Versions),
        ),
        Route::new(
            "GET /pipelines/{name}/savepoints",
            "List its savepoints",
            many::<SavepointRow>("savepoints"),
            move |names, Nothing {}| on(&names[0], P::Savepoints),
        ),
        Route::new(
            "POST /pipelines/{name}/savepoints",
            "Take a savepoint",
            Gives::Nothing,
            move |names, it: takes::Savepoint| on(&names[0], P::Savepoint(it.name)),
        )
        .creates(),
        Route::new(
            "DELETE /pipelines/{name}/savepoints/{savepoint}",
            "Drop a savepoint",
            Gives::Nothing,
            move |names, Nothing {}| on(&names[0], P::DropSavepoint(names[1].clone())),
        ),
        Route::new(
            "GET /pipelines/{name}/logs",
            "Read its logs",
            many::<LogLine>("lines"),
            move |names, it: takes::Logs| on(&names[0], P::Logs(it.into())),
        ),
    ]
}

fn jobs() -> Vec<Route> {
    use JobAction as J;
    let on = |name: &str, action| only(Command::Job(name.into(), action));
    let then_status = |name: &str, command| {
        Ok([command, Command::Job(name.into(), J::Status)].map(Ask::Command).into())
    };
    let plain = |line, summary, action: J| {
        Route::new(line, summary, one::<JobRow>(), move |names, Nothing {}| {
            then_status(&names[0], Command::Job(names[0].clone(), action.clone()))
        })
    };
    vec![
        Route::new("GET /jobs", "List the jobs", many::<JobRow>("jobs"), |_, Nothing {}| {
            only(Command::List(Listing::Jobs))
        }),
        Route::new("POST /jobs", "Create a job", one::<JobRow>(), move |_, it: takes::NewJob| {
            then_status(&it.name.clone(), Command::CreateJob(it.into()))
        })
        .creates(),
        Route::new(
            "GET /jobs/{name}",
            "Give a job, and how its last run went",
            one::<JobRow>(),
            move |names, Nothing {}| on(&names[0], J::Status),
        ),
        Route::new(
            "DELETE /jobs/{name}",
            "Drop a job, with its runs",
            Gives::Nothing,
            move |names, Nothing {}| on(&names[0], J::Drop { if_exists: false }),
        ),
        plain("POST /jobs/{name}/run", "Run it now", J::Run),
        plain("POST /jobs/{name}/cancel", "Cancel its run", J::Cancel),
        plain("POST /jobs/{name}/pause", "Pause its schedule", J::Pause),
        plain("POST /jobs/{name}/resume", "Resume its schedule", J::Resume),
        Route::new(
            "GET /jobs/{name}/runs",
            "List its runs",
            many::<JobRunRow>("runs"),
            move |names, Nothing {}| on(&names[0], J::Runs),
        ),
        Route::new(
            "GET /jobs/{name}/result",
            "Give a run's result",
            Gives::Table,
            move |names, it: takes::Run| on(&names[0], J::Result(it.run)),
        ),
        Route::new(
            "GET /jobs/{name}/logs",
            "Read its logs",
            many::<LogLine>("lines"),
            move |names, it: takes::Logs| on(&names[0], J::Logs(it.into())),
        ),
    ]
}

fn others() -> Vec<Route> {
    vec![
        Route::new(
            "GET /connections",
            "List the connections",
            many::<Named>("connections"),
            |_, Nothing {}| Ok(vec![Ask::sql("SHOW CONNECTIONS", Vec::new())]),
        ),
        Route::new(
            "POST /connections/{name}/test",
            "Reach a connection's system",
            one::<ConnectionTest>(),
            |names, Nothing {}| only(Command::TestConnection(names[0].clone())),
        ),
        Route::new(
            "GET /secrets",
            "List the stored secrets' names",
            many::<SecretRow>("secrets"),
            |_, Nothing {}| only(Command::List(Listing::Secrets)),
        ),
        Route::new(
            "PUT /secrets/{name}",
            "Store a secret",
            Gives::Nothing,
            |names, it: takes::Secret| {
                only(Command::SetSecret {
                    name: names[0].clone(),
                    if_exists: Some(IfExists::Replace),
                    value: Secret::new(it.value),
                })
            },
        ),
        Route::new(
            "DELETE /secrets/{name}",
            "Drop a secret",
            Gives::Nothing,
            |names, Nothing {}| {
                only(Command::DropSecret { name: names[0].clone(), if_exists: false })
            },
        ),
    ]
}
