//! The statements that manage pipelines, jobs, secrets and the server. They hold no query, so a
//! route or a command line can make one as well as the parser can. Each displays as its SQL.

mod grammar;
mod spelling;
#[cfg(test)]
mod tests;

use freshet_core::{Error, Secret};

use crate::parse::IfExists;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    Deploy(Deploy),
    /// Checks a script as a pipeline, and gives its plan.
    Validate(Body),
    /// The first rows that a script would write to a target; by default, to its first.
    Preview {
        script: Body,
        target: Option<String>,
        rows: Option<u64>,
        /// It goes on as a stream.
        is_live: bool,
    },
    Pipeline(String, PipelineAction),
    CreateJob(CreateJob),
    Job(String, JobAction),
    /// With no `if_exists`, it must.
    SetSecret {
        name: String,
        if_exists: Option<IfExists>,
        value: Secret,
    },
    DropSecret {
        name: String,
        if_exists: bool,
    },
    TestConnection(String),
    CancelQuery(String),
    Maintenance(bool),
    List(Listing),
}

/// A script within a statement.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Body {
    pub text: String,
    /// The line and column at which it begins, if it was written within another text.
    pub origin: Option<(u64, u64)>,
}

impl Body {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), origin: None }
    }

    /// Makes an error that points into it point into the text around it.
    pub fn locate(&self, error: Error) -> Error {
        match error.span().zip(self.origin) {
            Some((span, origin)) => error.without_span().at(span.from(origin)),
            None => error,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Deploy {
    pub name: String,
    pub if_exists: IfExists,
    pub parallelism: Option<u64>,
    pub reset: Option<Reset>,
    pub script: Body,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reset {
    pub keep_rows: bool,
    /// The time from which to read.
    pub from: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PipelineAction {
    Status,
    ShowCreate,
    Versions,
    Savepoints,
    Logs(LogRange),
    /// Where each of its mirrored tables stands.
    Tables,
    /// Compares its mirrors with their tables; without names, all of them.
    Verify(Vec<String>),
    Stop,
    Start,
    Restart,
    Rescale(u64),
    Reset(Reset),
    Savepoint(String),
    DropSavepoint(String),
    Rollback(Rollback),
    /// With a query that gives the records; by default, all its rejects.
    Replay(Option<Body>),
    Steer(Steering, Vec<String>),
    /// Unless it is forced, what the pipeline created on servers must be dropped first.
    Drop {
        if_exists: bool,
        force: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rollback {
    Previous,
    Version(u64),
    Savepoint(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Steering {
    Pause,
    Resume,
    Recopy,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogRange {
    pub from: Option<String>,
    pub to: Option<String>,
    /// Only so many of the last lines.
    pub limit: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CreateJob {
    pub name: String,
    pub if_exists: IfExists,
    pub schedule: Option<String>,
    pub zone: Option<String>,
    pub script: Body,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobAction {
    Status,
    ShowCreate,
    Runs,
    /// Of this run; by default, of the last that has one.
    Result(Option<u64>),
    Logs(LogRange),
    Run,
    Cancel,
    Pause,
    Resume,
    Drop {
        if_exists: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    Pipelines,
    Jobs,
    Secrets,
    Queries,
}

impl Command {
    /// The script or the query that it holds.
    pub fn script(&self) -> Option<&Body> {
        match self {
            Self::Deploy(Deploy { script, .. }) | Self::CreateJob(CreateJob { script, .. }) => {
                Some(script)
            }
            Self::Validate(script) | Self::Preview { script, .. } => Some(script),
            Self::Pipeline(_, PipelineAction::Replay(query)) => query.as_ref(),
            _ => None,
        }
    }

    /// Whether it leaves everything as it is. Exactly these give rows.
    pub fn only_reads(&self) -> bool {
        use {JobAction as J, PipelineAction as P};
        match self {
            Self::Validate(_) | Self::Preview { .. } | Self::TestConnection(_) | Self::List(_) => {
                true
            }
            Self::Pipeline(_, action) => matches!(
                action,
                P::Status
                    | P::ShowCreate
                    | P::Versions
                    | P::Savepoints
                    | P::Logs(_)
                    | P::Tables
                    | P::Verify(_)
            ),
            Self::Job(_, action) => {
                matches!(action, J::Status | J::ShowCreate | J::Runs | J::Result(_) | J::Logs(_))
            }
            _ => false,
        }
    }
}
