//! A script as a pipeline: all its writes in one plan, under one checkpoint.

mod health;
mod journals;
mod lineage;
mod live;
mod preview;
mod records;
mod replay;
mod restarts;
mod run;
mod savepoint;
mod scaling;
mod start;
mod status;
mod trend;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use datafusion::logical_expr::LogicalPlan;
use freshet_access::Actor;
use freshet_config::{Config, OnError};
use freshet_core::connector::Surroundings;
use freshet_core::options::{Period, Size};
use freshet_core::time::micros;
use freshet_core::{Error, Result};
use freshet_engine::{JournalPlan, Plan, PlanOptions};
use freshet_lake::{Lake, Shape, TableName};
use freshet_live::Feeder;
use freshet_meta::{Start, Uses};
use freshet_sql::command::Command;
use freshet_sql::parse::{self, CreateView, IfExists, Located, Statement, With};
use freshet_state::Manifest;
use freshet_state::recovery::Role;
use itertools::Itertools;
pub use live::Observed;
pub(crate) use live::{Live, Registry};
pub(crate) use records::{
    ON_SERVER, check_name, checkpoints, drop, find, last_run, missing, reset, script_of,
};
pub(crate) use replay::mended;
pub(crate) use restarts::Restarts;
pub use run::Run;
pub(crate) use run::run_here;
pub(crate) use savepoint::delete as delete_savepoint;
pub use status::{PipelineRow, PipelineStatus};
pub(crate) use status::{all as statuses, one as status};
pub(crate) use trend::TrendRow;

use crate::batch::point_at;
use crate::mirror::Bound;
use crate::scope::{Pinned, Scope, reads_own};
use crate::target::{Planned, REJECTS, Target, Write, is_in_lake};
use crate::views::{self, Feed};
use crate::{Freshet, Script};

/// The kind of an assumed definition that is a lake table's, which doesn't exist yet.
pub(crate) const LAKE_TABLE: &str = "lake table";

pub(crate) struct Pipeline<'a> {
    freshet: &'a Freshet,
    scope: Scope<'a>,
    mirrors: Vec<Bound>,
    /// With the script's `SET`s.
    config: Config,
    script: Script,
    /// Where the script is.
    path: String,
    pub plan: Plan,
    /// Set if it keeps a materialized view, which is then its only target.
    pub view: Option<Feed>,
    /// One for each write. Several writes may share a target.
    targets: Vec<Target>,
    queries: Vec<LogicalPlan>,
    /// Declared without a query, and missing.
    to_create: Vec<((Lake, TableName), Shape)>,
    /// The script's `CREATE STREAM`s.
    new_streams: Vec<Located>,
    on_error: OnError,
    /// Set if the leader of a cluster has placed it here.
    pub shift: Option<crate::cluster::Shift>,
}

pub(crate) fn default_on_error(config: &Config, writes: bool) -> OnError {
    config.settings().pipeline.on_error.unwrap_or(if writes {
        OnError::Quarantine
    } else {
        OnError::Fail
    })
}

/// What sinks may buffer. More would only make larger row groups.
pub(crate) fn writer_memory(limit: Size) -> usize {
    (limit.bytes() / 2).min(Size::mib(192).bytes())
}

struct Binder<'a> {
    scope: Scope<'a>,
    config: Config,
    planned: Planned,
    mirrors: Vec<Bound>,
    to_create: Vec<((Lake, TableName), Shape)>,
}

impl<'a> Pipeline<'a> {
    /// Checks and plans a script. It changes nothing.
    pub fn bind(
        freshet: &'a Freshet,
        config: &Config,
        script: &Script,
        around: Surroundings,
        actor: &Actor,
    ) -> Result<Self> {
        Self::bind_pinned(freshet, config, script, (around, actor), Pinned::new())
    }

    /// The same script, over the columns that its databases' tables had when it began. A migration
    /// that adds one then leaves a `SELECT *` as it was. A script that names the new one is an edit.
    pub fn pinned(self, name: &str, start: Start, config: &Config) -> Self {
        let own: Pinned = self.plan.journals().iter().flat_map(JournalPlan::columns).collect();
        let saved = match start {
            Start::Resume if !own.is_empty() => self.saved(name, None),
            Start::Savepoint(id) => self.savepoint(name, id).ok().map(|it| it.0),
            _ => None,
        };
        let journals = saved
            .into_iter()
            .filter(|it| !it.states.is_empty())
            .flat_map(|it| it.journals.into_values());
        let pinned: Pinned = journals.flat_map(|it| it.columns).collect();
        if pinned.iter().all(|(table, columns)| own.get(table).is_none_or(|it| it == columns)) {
            return self;
        }
        Self::bind_pinned(
            self.freshet,
            config,
            &self.script,
            (self.scope.around.clone(), &self.actor()),
            pinned,
        )
        .unwrap_or(self)
    }

    fn bind_pinned(
        freshet: &'a Freshet,
        config: &Config,
        script: &Script,
        (around, actor): (Surroundings, &Actor),
        pinned: Pinned,
    ) -> Result<Self> {
        let path = script.file.as_ref().map(|it| around.working_dir.join(it));
        let path = path
            .map(|it| it.canonicalize().unwrap_or(it).display().to_string())
            .unwrap_or(ON_SERVER.into());
        let statements = parse::script(&script.text)?;
        let mut scope = Scope::load(freshet, around, false, actor)?;
        (scope.pinned, scope.followed) = (pinned, Some(Default::default()));
        let (in_lake, stored): (Vec<_>, Vec<_>) =
            script.assumes.iter().cloned().partition(|it| it.kind == LAKE_TABLE);
        scope.assume(&stored)?;
        scope.views.replace(script.within.clone());
        let mut binder = Binder {
            scope,
            config: config.clone(),
            planned: Planned::new(),
            mirrors: Vec::new(),
            to_create: Vec::new(),
        };
        for table in in_lake.iter().map(|it| parse::script(&it.sql)) {
            table?.iter().try_for_each(|it| binder.expect(it)).map_err(Error::without_span)?;
        }
        let (mut targets, mut writes) = (Vec::new(), Vec::new());
        let (kept, mut feeder) = (views::kept_by(&statements), None);
        for located in &statements {
            let write = match located
                .statement
                .materialized()
                .filter(|_| kept.is_some_and(|it| it.span == located.span))
            {
                Some(view) => binder.keep_view(view, located).map(|(write, own)| {
                    feeder = Some(own);
                    Some(write)
                }),
                None => binder.bind(located),
            };
            let Some(Write { mut target, query }) = write.map_err(|it| point_at(it, located))?
            else {
                continue;
            };
            let is_alike = |it: &Target| it.sink.destination() == target.sink.destination();
            if target.sink.transaction_interval().is_some() && targets.iter().any(is_alike) {
                let error =
                    Error::invalid("a copy that is kept in sync is written by one statement");
                return Err(point_at(error.with_help("join the queries with UNION ALL"), located));
            } else if target.sink.destination().is_some() {
                let names = (2..).map(|nth| format!("{} ({nth})", target.name));
                let mut names = std::iter::once(target.name.clone()).chain(names);
                target.name = names
                    .find(|name| targets.iter().all(|it: &Target| it.name != *name))
                    .unwrap_or_default();
            }
            let (name, sink) = (target.name.clone(), target.sink.clone());
            let (span, fingerprint) = (Some(located.span), located.fingerprint.clone());
            writes.push(freshet_engine::Write {
                name,
                query,
                sink,
                is_stored: target.is_stored(),
                span,
                fingerprint,
            });
            targets.push(target);
        }
        if writes.is_empty() && binder.mirrors.is_empty() {
            return Err(Error::invalid("the script has nothing to run").with_help(
                "add a SELECT, an INSERT INTO, a MIRROR, or a CREATE TABLE … AS SELECT",
            ));
        }
        let places = targets.iter().unique_by(|it| &it.name).filter_map(|it| it.sink.place());
        if let Some(place) = places.duplicates().next() {
            return Err(Error::invalid(format!("two of the script's tables write to {place}"))
                .with_help("give each its own `path`, or insert into one of them twice"));
        }
        let Binder { scope, config, mirrors, to_create, .. } = binder;
        let on_error = default_on_error(
            &config,
            kept.is_some() || statements.iter().any(|it| it.statement.writes()),
        );
        let settings = &config.settings().pipeline;
        let length = |period: Option<Period>| period.map(|it| micros(it.0));
        let is_synced = targets.iter().any(|it| it.sink.transaction_interval().is_some());
        if settings.emit_interval.is_some()
            && (kept.is_some() || is_synced)
            && !freshet.config.is_set("pipeline.emit-interval")
        {
            return Err(Error::invalid(
                "`emit_interval` would hold back a part of a transaction, which a view or a sync must never show",
            ));
        }
        let options = PlanOptions {
            state_ttl: length(settings.state_ttl),
            emit_interval: length(settings.emit_interval).filter(|_| kept.is_none() && !is_synced),
        };
        let mut tables = targets.iter().filter_map(|it| Some(it.table.as_ref()?.1.clone()));
        if let Some(own) = tables
            .clone()
            .find(|it| scope.followed.as_ref().is_some_and(|all| all.borrow().contains(it)))
        {
            return Err(reads_own(&own));
        }
        tables.try_for_each(|it| scope.claims.claim(it, &"script's query".into()))?;
        let mut plan = Plan::new(&freshet.planner, &writes, options)?;
        mirrors.iter().for_each(|it| plan.add_mirror(it.mirroring.clone()));
        if is_synced && !plan.has_whole_checkpoints() {
            return Err(Error::invalid(
                "a pipeline with `sync` reads only materialized views and archives",
            )
            .with_help("make its query a materialized view, and select from that"));
        }
        let view = kept
            .zip(feeder)
            .map(|(located, it)| Feed::new(&scope, located, it, &plan.changes()[0]))
            .transpose()?;
        if let Some(limit) = settings.checkpoint_timeout {
            targets.iter().for_each(|it| it.sink.set_patience(limit.0));
        }
        let (script, queries) = (script.clone(), writes.into_iter().map(|it| it.query).collect());
        let is_stream =
            |it: &Located| matches!(&it.statement, Statement::CreateTable(it) if it.is_stream);
        let pipeline = Self {
            new_streams: statements.into_iter().filter(is_stream).collect(),
            freshet,
            scope,
            mirrors,
            script,
            path,
            plan,
            view,
            config,
            targets,
            queries,
            to_create,
            on_error,
            shift: None,
        };
        let own =
            pipeline.streams_read().find(|read| pipeline.streams_written().any(|it| it == read.0));
        match own.map(|it| it.0) {
            Some(own) => Err(Error::invalid(format!(
                "the pipeline writes the stream {own}, so it would read its own records for ever"
            ))),
            None => Ok(pipeline),
        }
    }

    /// Each with the table that it is read as.
    fn streams_read(&self) -> impl Iterator<Item = (String, &str)> {
        self.plan.ways().filter_map(|(table, _)| Some((self.scope.stream_behind(table)?, table)))
    }

    fn streams_written(&self) -> impl Iterator<Item = String> {
        self.targets.iter().filter_map(|it| self.scope.stream_behind(&it.name))
    }

    /// The cursors that it has under a name, each after its stream.
    fn cursors(&self, name: &str) -> Vec<(String, String)> {
        self.streams_read()
            .map(|(stream, table)| (stream, freshet_streams::cursor_of(name, table)))
            .collect()
    }

    /// Whether it keeps or reads a materialized view, whose rows are in the leader's memory.
    pub fn needs_leader(&self) -> bool {
        self.view.is_some()
            || self
                .uses()
                .relations
                .iter()
                .any(|it| crate::usage::kind_of(it) == crate::usage::MATERIALIZED)
    }

    /// Makes it fit to run in several processes.
    pub fn gather(&mut self) {
        self.plan.gather(|it| self.targets[it].sink.is_divisible());
    }

    /// It has the rights that the script takes.
    pub fn actor(&self) -> Actor {
        self.scope.actor()
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn uses(&self) -> Uses {
        let targets = self.targets.iter().filter(|it| it.table.is_some()).map(|it| it.name.clone());
        let follows = self.plan.journals().iter().any(|it| !it.database.has_whole_copies());
        let streams =
            self.streams_read().map(|it| it.0).chain(self.streams_written()).unique().collect();
        Uses { targets: targets.unique().collect(), follows, streams, ..self.scope.uses() }
    }

    /// The tables that are this pipeline's alone.
    pub fn own_tables(&self) -> impl Iterator<Item = &str> {
        self.targets
            .iter()
            .filter(|it| it.role == Role::Create && it.table.is_some())
            .map(|it| it.name.as_str())
    }

    /// The query of a target, by default of the first, and the names of the other targets.
    pub fn query_of(&self, target: Option<&str>) -> Result<(LogicalPlan, Vec<&str>)> {
        let names = || self.targets.iter().map(|it| it.name.as_str());
        let is_meant =
            |name: &str| target.is_none_or(|it| name == it || name.ends_with(&format!(".{it}")));
        let Some(nth) = names().position(is_meant) else {
            return Err(match self.targets.is_empty() {
                true => Error::invalid("a mirror has no query to preview")
                    .with_help("select from `connection.schema.table`"),
                false => Error::invalid("the script writes no such target")
                    .with_help(format!("it writes {}", names().join(", "))),
            });
        };
        Ok((
            self.queries[nth].clone(),
            names().filter(|it| *it != self.targets[nth].name).unique().collect(),
        ))
    }

    /// The last checkpoint under a name, if there is one to be had within `patience`.
    pub fn saved(&self, name: &str, patience: Option<Duration>) -> Option<Manifest> {
        let (freshet, url) = (self.freshet, &self.config.settings().checkpoint_url);
        let checkpoints = records::checkpoints(freshet, url, name).ok()?;
        let latest = async {
            tokio::time::timeout(patience.unwrap_or(Duration::MAX), checkpoints.latest()).await
        };
        freshet.wait(latest).ok()?.ok()?
    }

    pub fn explain(&self) -> Result<String> {
        let settings = self.config.settings();
        let name = Path::new(&self.path).file_stem().unwrap_or_default().to_string_lossy();
        // A plan can do without its last run.
        let last =
            self.script.file.as_ref().and_then(|_| self.saved(&name, Some(Duration::from_secs(2))));
        let last = last.filter(|it| it.script == self.path);
        let last = last.unwrap_or_default();
        let checked = self.check_subscriptions(&name, &last)?;
        let rejects = match self.keeps_rejects() {
            true => format!("; kept in {REJECTS}"),
            false => String::new(),
        };
        let warnings: String = self
            .plan
            .warnings()
            .iter()
            .chain(&checked)
            .map(|it| format!("Warning: {it}.\n"))
            .collect();
        Ok(format!(
            "{}\nWorkers: {}. Checkpoints: every {}. Rejects: on_error = {}{rejects}.\n{warnings}",
            self.plan.explain(&last.work),
            settings.pipeline.parallelism,
            settings.default_checkpoint_interval,
            self.on_error
        ))
    }
}

impl Binder<'_> {
    fn keep_view(
        &mut self,
        view: (&CreateView, &With),
        located: &Located,
    ) -> Result<(Write, Arc<Feeder>)> {
        let kept = self.scope.keep_view(view, &mut self.config)?;
        // Its indexes may follow it.
        if !self.scope.freshet.is_server() {
            self.scope.check_declaration(located)?;
        }
        Ok(kept)
    }

    fn bind(&mut self, located: &Located) -> Result<Option<Write>> {
        match &located.statement {
            Statement::CreateTable(table) if is_in_lake(table) && table.if_exists == IfExists::Replace => {
                Err(Error::invalid("a pipeline resumes when it is run again, so it can't replace a table each time")
                    .with_help("leave out `OR REPLACE`; to start over, run it with `--reset`"))
            }
            Statement::CreateTable(table) if let Some(query) = &table.query => {
                let write = self.scope.create_as(table, query)?;
                self.plan(write.target.clone())?;
                Ok(Some(write))
            }
            Statement::CreateTable(table) if is_in_lake(table) => {
                let (target, missing) = self.scope.declared_in_lake(table)?;
                self.to_create.extend(std::iter::zip([self.scope.lake_of(&table.name)?], missing));
                self.plan(target).map(|()| None)
            }
            statement if self.scope.freshet.is_server() && (statement.materialized().is_some() || matches!(statement, Statement::CreateIndex(_))) => {
                Err(Error::invalid("on a server, a materialized view is a pipeline by itself, and an index is part of none")
                    .with_help("run this statement alone, or apply its file with `freshet apply`"))
            }
            Statement::CreateTable(_) | Statement::CreateConnection(_) | Statement::CreateView(_) | Statement::CreateIndex(_) => {
                self.scope.declare(located).map(|()| None)
            }
            Statement::Define(it) if it.kind() != parse::ObjectKind::Action => self.scope.declare(located).map(|()| None),
            Statement::Insert { table, columns, query } => {
                let write = self.scope.insert(table, columns, query, &self.planned)?;
                self.planned.insert(write.target.name.clone(), write.target.clone());
                Ok(Some(write))
            }
            Statement::Mirror(_) if self.scope.freshet.stand_ins.is_some() => {
                Err(Error::invalid("a test can't stand in for a MIRROR").with_help("test the script's queries in a script of their own"))
            }
            Statement::Mirror(mirror) => {
                let bound = self.scope.mirror(mirror)?;
                if self.mirrors.iter().any(|it| it.name() == bound.name()) {
                    return Err(Error::invalid("the script has this mirror already"));
                }
                self.mirrors.push(bound);
                Ok(None)
            }
            Statement::Query(query) => self.scope.print(query).map(Some),
            Statement::Set { key, value } => {
                self.config = self.config.with(key, value, "SET")?;
                Ok(None)
            }
            Statement::Command(Command::Deploy(_)) => {
                Err(Error::invalid("CREATE PIPELINE has no place in a pipeline's own script")
                    .with_help("check such a file with `freshet apply --dry-run`; to explain or test the pipeline, give its statements alone"))
            }
            _ => Err(Error::invalid("this statement has no place in a pipeline, which may be run many times")
                .with_help("run it once, with `freshet sql -e`")),
        }
    }

    /// Takes a lake table that is about to be created for one that can be written.
    fn expect(&mut self, located: &Located) -> Result<()> {
        let Statement::CreateTable(table) = &located.statement else { return Ok(()) };
        let (target, _) = self.scope.declared_in_lake(table)?;
        self.planned.insert(target.name.clone(), target);
        Ok(())
    }

    fn plan(&mut self, target: Target) -> Result<()> {
        let is_create = target.role == Role::Create;
        self.scope.to_write.push(target.name.clone());
        match self.planned.insert(target.name.clone(), target) {
            Some(earlier) if is_create || earlier.role == Role::Create => {
                Err(Error::invalid(format!("the script has {} already", earlier.name))
                    .with_help("add to it with `INSERT INTO`"))
            }
            _ => Ok(()),
        }
    }
}
