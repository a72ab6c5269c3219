//! Each command as the SQL that parses to it, but for a secret's value, which is hidden.

use std::fmt::{self, Display};

use freshet_core::Secret;
use itertools::Itertools;

use super::{
    Body, Command, CreateJob, Deploy, JobAction, LogRange, PipelineAction, Reset, Rollback,
};
use crate::Planner;
use crate::parse::{IfExists, literal};

impl Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = Planner::quoted;
        f.write_str(&match self {
            Self::Deploy(Deploy { name, if_exists, parallelism, reset, script }) => {
                let with = parallelism.map(|it| format!("(parallelism = {it})"));
                let (with, reset) = (clause("WITH", with), clause("RESET", reset.as_ref()));
                let head =
                    format!("{} {}{with}{reset}", create("PIPELINE", *if_exists), quoted(name));
                format!("{} AS {script}", head.trim_end())
            }
            Self::Validate(script) => format!("VALIDATE PIPELINE AS {script}"),
            Self::Preview { script, target, rows, is_live } => {
                let (target, rows) = (text("TARGET", target), clause("LIMIT", *rows));
                format!(
                    "PREVIEW PIPELINE{}{target}{rows} AS {script}",
                    if *is_live { " LIVE" } else { "" }
                )
            }
            Self::Pipeline(name, action) => pipeline(&quoted(name), action),
            Self::CreateJob(CreateJob { name, if_exists, schedule, zone, script }) => {
                let (schedule, zone) = (text("SCHEDULE", schedule), text("ZONE", zone));
                format!(
                    "{} {}{schedule}{zone} AS {script}",
                    create("JOB", *if_exists),
                    quoted(name)
                )
            }
            Self::Job(name, action) => job(&quoted(name), action),
            Self::SetSecret { name, if_exists, .. } => {
                let verb = if_exists.map_or("ALTER SECRET".into(), |it| create("SECRET", it));
                format!("{verb} {} AS '{}'", quoted(name), Secret::HIDDEN)
            }
            Self::DropSecret { name, if_exists } => drop("SECRET", *if_exists, &quoted(name)),
            Self::TestConnection(name) => format!("TEST CONNECTION {}", quoted(name)),
            Self::CancelQuery(id) => format!("CANCEL QUERY {}", literal(id)),
            Self::Maintenance(is_on) => {
                format!("ALTER SYSTEM MAINTENANCE {}", if *is_on { "ON" } else { "OFF" })
            }
            Self::List(listing) => format!("SHOW {}", keyword(listing)),
        })
    }
}

fn pipeline(name: &str, action: &PipelineAction) -> String {
    use PipelineAction as P;
    let tables =
        |all: &[String]| format!("TABLES ({})", all.iter().map(|it| literal(it)).join(", "));
    let change = match action {
        P::Status => return format!("SHOW PIPELINE {name}"),
        P::ShowCreate => return format!("SHOW CREATE PIPELINE {name}"),
        P::Versions | P::Savepoints | P::Tables => {
            return format!("SHOW {} OF PIPELINE {name}", keyword(action));
        }
        P::Logs(range) => return format!("SHOW LOGS OF PIPELINE {name}{range}"),
        P::Verify(all) if all.is_empty() => return format!("VERIFY PIPELINE {name}"),
        P::Verify(some) => return format!("VERIFY PIPELINE {name} {}", tables(some)),
        P::Drop { if_exists, force } => {
            return drop("PIPELINE", *if_exists, name) + if *force { " FORCE" } else { "" };
        }
        P::Stop | P::Start | P::Restart => keyword(action),
        P::Rescale(workers) => format!("RESCALE {workers}"),
        P::Reset(reset) => format!("RESET {reset}"),
        P::Savepoint(it) => format!("SAVEPOINT {}", Planner::quoted(it)),
        P::DropSavepoint(it) => format!("DROP SAVEPOINT {}", Planner::quoted(it)),
        P::Rollback(Rollback::Previous) => "ROLLBACK".into(),
        P::Rollback(Rollback::Version(it)) => format!("ROLLBACK TO VERSION {it}"),
        P::Rollback(Rollback::Savepoint(it)) => {
            format!("ROLLBACK TO SAVEPOINT {}", Planner::quoted(it))
        }
        P::Replay(None) => "REPLAY".into(),
        P::Replay(Some(query)) => format!("REPLAY {query}"),
        P::Steer(how, some) => format!("{} {}", keyword(how), tables(some)),
    };
    format!("ALTER PIPELINE {name} {}", change.trim())
}

fn job(name: &str, action: &JobAction) -> String {
    use JobAction as J;
    match action {
        J::Status => format!("SHOW JOB {name}"),
        J::ShowCreate => format!("SHOW CREATE JOB {name}"),
        J::Runs => format!("SHOW RUNS OF JOB {name}"),
        J::Result(run) => format!("SHOW RESULT OF JOB {name}{}", clause("RUN", *run)),
        J::Logs(range) => format!("SHOW LOGS OF JOB {name}{range}"),
        J::Run | J::Cancel | J::Pause | J::Resume => {
            format!("ALTER JOB {name} {}", keyword(action))
        }
        J::Drop { if_exists } => drop("JOB", *if_exists, name),
    }
}

impl Display for Body {
    /// Between dollar quotes that nothing in it can close.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut quote = "$$".to_owned();
        while format!("{}$", self.text).contains(&quote) {
            quote.insert(1, 'q');
        }
        write!(f, "{quote}{}{quote}", self.text)
    }
}

impl Display for Reset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kept = if self.keep_rows { "KEEP ROWS" } else { "" };
        f.write_str(format!("{kept}{}", text("FROM", &self.from)).trim_start())
    }
}

impl Display for LogRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}{}",
            text("FROM", &self.from),
            text("TO", &self.to),
            clause("LIMIT", self.limit)
        )
    }
}

/// Of a variant that is named as its keyword is.
fn keyword(variant: &impl fmt::Debug) -> String {
    format!("{variant:?}").to_uppercase()
}

fn create(kind: &str, if_exists: IfExists) -> String {
    match if_exists {
        IfExists::Refuse => format!("CREATE {kind}"),
        IfExists::Keep => format!("CREATE {kind} IF NOT EXISTS"),
        IfExists::Replace => format!("CREATE OR REPLACE {kind}"),
    }
}

fn drop(kind: &str, if_exists: bool, name: &str) -> String {
    format!("DROP {kind} {}{name}", if if_exists { "IF EXISTS " } else { "" })
}

fn clause(word: &str, value: Option<impl Display>) -> String {
    value.map(|it| format!(" {word} {it}")).unwrap_or_default()
}

fn text(word: &str, value: &Option<String>) -> String {
    clause(word, value.as_deref().map(literal))
}
