//! The entry function.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use freshet_access::{Actor, Identity, Privilege, Watch, denied};
use freshet_config::Config;
use freshet_core::{Cause, Error, Result};
use freshet_engine::Ending;
use freshet_sql::Parameter;
use freshet_sql::command::Command;
use freshet_sql::parse::{self, Located, Statement};
use freshet_state::Totals;
use tokio_util::sync::CancellationToken;

use crate::access::Deed;
use crate::batch::Call;
use crate::pipeline::{self, Pipeline, Run};
use crate::rows::{Row, rows};
use crate::service::Visit;
use crate::{
    Apply, CatalogCall, Freshet, Script, Verdict, backup, batch, catalogs, deploy, inspect, jobs,
    testing,
};

/// Who asks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Principal {
    /// Whoever started this process, and so can reach its files anyway.
    Local,
    /// The client of a server that has no users, by name.
    User(String),
    /// A user who has signed in.
    Member(Identity),
}

impl Principal {
    pub fn name(&self) -> &str {
        match self {
            Self::Local => "local",
            Self::User(name) => name,
            Self::Member(it) => &it.user,
        }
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
    /// Checks a script's pipelines, and touches nothing.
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

impl Request<'_> {
    fn cancel(&self) -> Option<CancellationToken> {
        match self {
            Self::Sql { cancel, .. } | Self::Command(_, cancel) => Some(cancel.clone()),
            _ => None,
        }
    }

    /// As the audit trail has it.
    fn deed(&self) -> Deed {
        let (text, is_change) = match self {
            Self::Sql { script, .. } => (script.text.clone(), None),
            Self::Describe { script, .. } => return Deed::Plan(script.text.clone()),
            Self::Command(command, _) => (command.to_string(), Some(!command.only_reads())),
            Self::Apply(apply) => (apply.to_string(), Some(!apply.is_dry_run)),
            Self::Catalog(call) => (
                format!(
                    "-- a call to the Iceberg catalog that {}",
                    if call.writes() { "writes" } else { "reads" }
                ),
                Some(call.writes()),
            ),
            _ => (String::new(), Some(false)),
        };
        Deed::Work { text, is_change }
    }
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
        self.freshet
            .check_audit_has_room()
            .or_else(|it| if self.is_member() { Err(it) } else { Ok(()) })?;
        let (actor, deed) = (self.actor()?, self.is_member().then(|| request.deed()));
        let (lost, cancel) = (Arc::new(OnceLock::new()), request.cancel());
        let own = lost.clone();
        let _watch = cancel.map(|cancel| {
            actor.watch(move |error| {
                own.get_or_init(|| error);
                cancel.cancel();
            })
        });
        let mut config = self.config.take().unwrap_or_else(|| self.freshet.config.clone());
        let done = self.execute_with(&mut config, &actor, request, reply);
        self.config = Some(config);
        let done = done.map_err(|it| {
            lost.get().filter(|_| it.cause() == Some(Cause::Cancelled)).cloned().unwrap_or(it)
        });
        let audited = deed.map_or(Ok(()), |it| self.audit(&actor, &it, &done));
        done.and(audited)
            .map_err(|it| crate::explain_denial(it, &self.freshet.config.settings().data_dir))
    }

    fn execute_with(
        &self,
        config: &mut Config,
        actor: &Actor,
        request: Request,
        reply: &mut dyn Reply,
    ) -> Result<()> {
        let freshet = &self.freshet;
        match request {
            Request::Sql { script, parameters, cancel } => {
                let visit = self.visit(&script.text, &cancel);
                let call = Call {
                    script,
                    parameters,
                    cancel,
                    user: self.principal.name(),
                    actor,
                    visit: &visit,
                };
                visit.record(reply, |reply| {
                    let statements = parse::script_of(&script.text, script.age)?;
                    visit.admit(statements.iter().map(|it| &it.statement))?;
                    batch::run(freshet, config, call, &statements, reply)
                })
            }
            Request::Describe { script, types } => {
                batch::describe(freshet, config, (script, actor), types).map(|it| reply.shape(it))
            }
            Request::Command(command, cancel) => {
                let visit = self.visit(&command.to_string(), &cancel);
                let (script, user) = (&Script::default(), self.principal.name());
                let (call, statement) = (
                    Call { script, parameters: &[], cancel, user, actor, visit: &visit },
                    Statement::Command(command),
                );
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
                    deploy::apply(freshet, apply, (self.principal.name(), actor), reply)
                })
            }
            Request::Run(run) => {
                let bound =
                    Pipeline::bind(freshet, config, run.script, freshet.around.clone(), actor)?;
                pipeline::run_here(bound.pinned(&run.name, run.start, config), &run, reply)
            }
            Request::Explain(script) => {
                reply.text(&deploy::explain(freshet, config, script, actor)?)
            }
            Request::Test { file, filter } => testing::run(freshet, config, file, filter, reply),
            Request::Catalog(call) => {
                freshet.allow_writes(call.writes())?;
                inspect::send(catalogs::serve(freshet, call, actor)?, reply)
            }
            Request::Backup(file) => backup::write(freshet, file, reply),
            Request::Names => {
                inspect::send(actor.check_admin().and_then(|()| inspect::names(freshet))?, reply)
            }
        }
    }

    /// A server's clients may ask for what SQL can do. The rest reaches this machine's files.
    fn authorize(&self, request: &Request) -> Result<()> {
        match request {
            _ if self.principal == Principal::Local => Ok(()),
            Request::Sql { .. } | Request::Describe { .. } | Request::Catalog(_) => Ok(()),
            Request::Command(..) | Request::Apply(_) | Request::Names => Ok(()),
            _ => Err(denied("only a local command may do this")),
        }
    }

    /// The rows of a table of `system` that it may see, and whose columns have these values. This is no statement: it takes
    /// no turn, history doesn't have it, and the audit trail only once a minute. It blocks.
    pub fn system_rows(&self, table: &str, conditions: &[(String, String)]) -> Result<RecordBatch> {
        let actor = self.actor()?;
        let rows = crate::system::matching(&self.freshet, &actor, table, conditions);
        self.audit_look(&format!("SELECT ON system.{table}"), &rows);
        rows
    }

    /// With the rights that it has now. It doesn't block.
    pub(crate) fn actor(&self) -> Result<Actor> {
        match &self.principal {
            Principal::Member(identity) => {
                self.freshet.check_rights_are_current()?;
                self.freshet.registry()?.actor(identity)
            }
            Principal::User(_) if self.freshet.has_users() => Err(denied("this takes a sign-in")),
            Principal::Local | Principal::User(_) => Ok(Actor::UNCHECKED),
        }
    }

    /// Whether it may have a stream's or a view's records as they are.
    pub fn may_read(&self, name: &str) -> bool {
        self.actor().is_ok_and(|it| it.may(Privilege::Select, &crate::scope::declared_object(name)))
    }

    /// Calls `tell` once it may no longer read a stream or a view.
    pub fn watch_reading(
        &self,
        name: &str,
        tell: impl Fn(Error) + Send + Sync + 'static,
    ) -> Result<Watch> {
        let actor = self.actor()?;
        actor
            .check(Privilege::Select, &crate::scope::declared_object(name))
            .map(|()| actor.watch(tell))
    }

    /// Whether nothing plain may be left in the data directory.
    pub fn is_encrypted(&self) -> bool {
        self.freshet.is_encrypted().unwrap_or(true)
    }

    pub(crate) fn freshet(&self) -> &Freshet {
        &self.freshet
    }

    pub(crate) fn user(&self) -> &str {
        self.principal.name()
    }

    pub(crate) fn door(&self) -> &'static str {
        self.door
    }

    pub(crate) fn is_member(&self) -> bool {
        matches!(self.principal, Principal::Member(_))
    }

    fn visit(&self, sql: &str, cancel: &CancellationToken) -> Visit {
        Visit::new(&self.freshet, self.principal.name(), self.door, sql, cancel)
    }
}
