//! The entry function.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use freshet_config::Config;
use freshet_core::{Cause, Error, Result};
use freshet_engine::Ending;
use freshet_meta::Definition;
use freshet_sql::Parameter;
use freshet_sql::command::Command;
use freshet_sql::parse::{self, Located, Statement};
use freshet_state::Totals;
use tokio_util::sync::CancellationToken;

use crate::batch::Call;
use crate::pipeline::{self, Pipeline, Run};
use crate::rows::{Row, rows};
use crate::service::Visit;
use crate::{
    Apply, CatalogCall, Freshet, Verdict, backup, batch, catalogs, deploy, inspect, jobs, testing,
};

/// Who asks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Principal {
    /// Whoever started this process, and so can reach its files anyway.
    Local,
    /// A server's client, by name.
    User(String),
}

impl Principal {
    pub fn name(&self) -> &str {
        match self {
            Self::Local => "local",
            Self::User(name) => name,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Script {
    pub text: String,
    /// What a file declares lasts for that script. What comes from elsewhere is stored.
    pub file: Option<PathBuf>,
    /// What it sees in place of the stored objects of these names.
    pub(crate) assumes: Vec<Definition>,
    /// The views that are being planned, if it is bound only to learn one's columns and key.
    pub(crate) within: Vec<String>,
}

impl Script {
    pub fn new(text: impl Into<String>, file: Option<PathBuf>) -> Self {
        Self { text: text.into(), file, ..Self::default() }
    }

    pub fn read(path: PathBuf) -> Result<Self> {
        let limit = freshet_sql::parse::MAX_SCRIPT_BYTES as u64 + 1;
        let read = |file| Self::read_text(std::io::Read::take(file, limit));
        let text = std::fs::File::open(&path).and_then(read);
        Ok(Self::new(text.map_err(|it| Error::invalid(it).context(path.display()))?, Some(path)))
    }

    /// Reads UTF-8, or what a byte order mark says.
    pub fn read_text(input: impl std::io::Read) -> std::io::Result<String> {
        std::io::read_to_string(
            encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(input),
        )
    }

    /// The file's stem.
    pub fn name(&self) -> Option<String> {
        Some(self.file.as_ref()?.file_stem()?.to_string_lossy().into_owned())
    }
}

pub enum Request<'a> {
    /// Runs each statement once.
    Sql {
        script: &'a Script,
        parameters: &'a [Parameter],
        cancel: CancellationToken,
    },
    /// What one statement takes and gives, with those parameters' types that are known.
    Describe {
        script: &'a Script,
        types: &'a [Option<DataType>],
    },
    /// The same as running its SQL, but that an error points into the command's own script.
    Command(Command, CancellationToken),
    Apply(&'a Apply),
    /// Runs a script as a pipeline.
    Run(Run<'a>),
    /// Checks a script as a pipeline, and touches nothing.
    Explain(&'a Script),
    /// Runs the tests of a file whose names contain `filter`, each in a data directory of its own.
    Test {
        file: &'a Script,
        filter: &'a str,
    },
    /// Another engine's, to the built-in catalog. Its answer is one row.
    Catalog(&'a CatalogCall),
    /// Writes the data directory to this file.
    Backup(&'a Path),
    /// The names of tables, columns and functions, to complete with.
    Names,
}

/// What a statement takes and gives.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    pub parameters: Vec<Option<DataType>>,
    /// `None` if it has no result.
    pub columns: Option<SchemaRef>,
}

/// Where a request's answers go.
pub trait Reply {
    fn rows(
        &mut self,
        schema: SchemaRef,
        batches: &mut dyn Iterator<Item = Result<RecordBatch>>,
    ) -> Result<()>;

    /// A plan. By default it is given as rows, one for each line.
    fn text(&mut self, text: &str) -> Result<()> {
        let lines = PlanLine::batch(text.lines().map(|it| PlanLine { plan: it.into() }))?;
        self.rows(lines.schema(), &mut std::iter::once(Ok(lines)))
    }

    /// Something to know about a statement that went well.
    fn notice(&mut self, text: &str) {
        tracing::info!("{text}");
    }

    /// One of a script's statements is about to run.
    fn begin(&mut self, _is_last: bool) {}

    /// It has, and wrote so many rows. `verb` is how it begins, like `CREATE TABLE`.
    fn done(&mut self, _verb: &str, _written: u64) {}

    fn shape(&mut self, _shape: Shape) {}

    /// A pipeline is about to run. If it `prints`, it may write to standard output.
    fn starting(&mut self, _is_resumed: bool, _prints: bool) {}

    /// What a pipeline or a script did, and how a pipeline ended if it ended well.
    fn summary(&mut self, _totals: Totals, _ending: Option<Ending>) {}

    /// How a test went.
    fn verdict(&mut self, _verdict: Verdict) -> Result<()> {
        Ok(())
    }
}

rows! {
    pub struct PlanLine {
        plan: String,
    }
}

#[derive(Clone)]
pub struct Session {
    freshet: Arc<Freshet>,
    principal: Principal,
    /// The way by which requests come, as history names it.
    door: &'static str,
    /// With what `SET` has changed. Most sessions run no statement, and never copy it.
    config: Option<Config>,
}

impl Session {
    pub fn new(freshet: Arc<Freshet>, principal: Principal, door: &'static str) -> Self {
        let config =
            (door == jobs::DOOR).then(|| freshet.config.clone().without_default("query.timeout"));
        Self { freshet, principal, door, config }
    }

    /// Undoes every `SET`.
    pub fn reset(&mut self) {
        *self = Self::new(self.freshet.clone(), self.principal.clone(), self.door);
    }

    pub fn execute(&mut self, request: Request, reply: &mut dyn Reply) -> Result<()> {
        self.authorize(&request)?;
        let mut config = self.config.take().unwrap_or_else(|| self.freshet.config.clone());
        let done = self.execute_with(&mut config, request, reply);
        self.config = Some(config);
        done
    }

    fn execute_with(
        &self,
        config: &mut Config,
        request: Request,
        reply: &mut dyn Reply,
    ) -> Result<()> {
        let freshet = &self.freshet;
        let bind = |script| Pipeline::bind(freshet, config, script, freshet.around.clone());
        match request {
            Request::Sql { script, parameters, cancel } => {
                let visit = self.visit(&script.text, &cancel);
                let call = Call { script, parameters, cancel, user: self.principal.name() };
                visit.record(reply, |reply| {
                    let statements = parse::script(&script.text)?;
                    visit.admit(statements.iter().map(|it| &it.statement))?;
                    batch::run(freshet, config, call, &statements, reply)
                })
            }
            Request::Describe { script, types } => {
                batch::describe(freshet, config, script, types).map(|it| reply.shape(it))
            }
            Request::Command(command, cancel) => {
                let visit = self.visit(&command.to_string(), &cancel);
                let (script, user) = (&Script::default(), self.principal.name());
                let (call, statement) =
                    (Call { script, parameters: &[], cancel, user }, Statement::Command(command));
                visit.record(reply, |reply| {
                    visit.admit([&statement])?;
                    batch::run(freshet, config, call, &[Located::of(statement)], reply)
                })
            }
            Request::Apply(apply) => {
                let visit = self.visit(&apply.to_string(), &CancellationToken::new());
                visit.record(reply, |reply| {
                    freshet.allow_writes(!apply.is_dry_run)?;
                    visit.admit([])?;
                    deploy::apply(freshet, apply, self.principal.name(), reply)
                })
            }
            Request::Run(run) => pipeline::run_here(
                bind(run.script)?.pinned(&run.name, run.start, config),
                &run,
                reply,
            ),
            Request::Explain(script) => reply.text(&bind(script)?.explain()?),
            Request::Test { file, filter } => testing::run(freshet, config, file, filter, reply),
            Request::Catalog(call) => {
                freshet.allow_writes(call.writes())?;
                inspect::send(catalogs::serve(freshet, call)?, reply)
            }
            Request::Backup(file) => backup::write(freshet, file, reply),
            Request::Names => inspect::send(inspect::names(freshet)?, reply),
        }
    }

    /// A server's users may do all that SQL can. The rest reaches this machine's files.
    fn authorize(&self, request: &Request) -> Result<()> {
        match (&self.principal, request) {
            (Principal::Local, _) => Ok(()),
            (
                Principal::User(_),
                Request::Sql { .. } | Request::Describe { .. } | Request::Catalog(_),
            ) => Ok(()),
            (Principal::User(_), Request::Command(..) | Request::Apply(_) | Request::Names) => {
                Ok(())
            }
            (Principal::User(_), _) => {
                Err(Error::invalid("only a local command may do this").because(Cause::Denied))
            }
        }
    }

    /// A server's users may read and write every stream.
    pub(crate) fn admit_to_streams(&self, writes: bool) -> Result<&Freshet> {
        match self.principal {
            Principal::Local | Principal::User(_) => {
                self.freshet.allow_writes(writes).map(|()| &*self.freshet)
            }
        }
    }

    /// They may read every view too.
    pub(crate) fn admit_to_views(&self) -> Result<&Freshet> {
        self.admit_to_streams(false)
    }

    fn visit(&self, sql: &str, cancel: &CancellationToken) -> Visit {
        Visit::new(&self.freshet, self.principal.name(), self.door, sql, cancel)
    }
}
