//! A script as a pipeline: all its writes in one plan, under one checkpoint.

mod records;
mod run;
mod start;

use std::path::Path;
use std::time::Duration;

use freshet_config::{Config, OnError};
use freshet_core::connector::Surroundings;
use freshet_core::options::{Period, Size};
use freshet_core::time::micros;
use freshet_core::{Error, Result};
use freshet_engine::{Plan, PlanOptions};
use freshet_lake::{Shape, TableName};
use freshet_sql::parse::{self, IfExists, Located, Statement};
use freshet_state::Manifest;
use freshet_state::recovery::Role;
pub(crate) use records::{drop, list, reset};
pub use run::Run;
pub use start::Start;

use crate::batch::point_at;
use crate::scope::{Scope, lake_name};
use crate::target::{Planned, REJECTS, Target, Write, is_in_lake};
use crate::{Freshet, Script};

pub(crate) struct Pipeline<'a> {
    freshet: &'a Freshet,
    /// With the script's `SET`s.
    config: Config,
    /// Where the script is.
    path: String,
    pub plan: Plan,
    /// One for each write. Several writes may share a target.
    targets: Vec<Target>,
    /// Declared without a query, and missing.
    to_create: Vec<(TableName, Shape)>,
    on_error: OnError,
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
    to_create: Vec<(TableName, Shape)>,
}

impl<'a> Pipeline<'a> {
    /// Checks and plans a script. It changes nothing.
    pub fn bind(
        freshet: &'a Freshet,
        config: &Config,
        script: &Script,
        around: Surroundings,
    ) -> Result<Self> {
        let path = script.file.as_ref().map(|it| around.working_dir.join(it));
        let path = path
            .map(|it| it.canonicalize().unwrap_or(it).display().to_string())
            .unwrap_or_default();
        let statements = parse::script(&script.text)?;
        let scope = Scope::load(freshet, around, false)?;
        let mut binder = Binder {
            scope,
            config: config.clone(),
            planned: Planned::new(),
            to_create: Vec::new(),
        };
        let (mut targets, mut writes) = (Vec::new(), Vec::new());
        for located in &statements {
            let Some(Write { target, query }) =
                binder.bind(located).map_err(|it| point_at(it, located))?
            else {
                continue;
            };
            let (name, sink) = (target.name.clone(), target.sink.clone());
            let (span, fingerprint) = (Some(located.span), located.fingerprint.clone());
            writes.push(freshet_engine::Write {
                name,
                query,
                sink,
                is_stored: target.table.is_some(),
                span,
                fingerprint,
            });
            targets.push(target);
        }
        if writes.is_empty() {
            return Err(Error::invalid("the script has nothing to run")
                .with_help("add a SELECT, an INSERT INTO, or a CREATE TABLE … AS SELECT"));
        }
        let Binder { config, to_create, .. } = binder;
        let on_error = default_on_error(&config, statements.iter().any(|it| it.statement.writes()));
        let settings = &config.settings().pipeline;
        let length = |period: Option<Period>| period.map(|it| micros(it.0));
        let options = PlanOptions {
            state_ttl: length(settings.state_ttl),
            emit_interval: length(settings.emit_interval),
        };
        Ok(Self {
            freshet,
            path,
            plan: Plan::new(&freshet.planner, &writes, options)?,
            config,
            targets,
            to_create,
            on_error,
        })
    }

    /// This script's last checkpoint, if there is one to be had at once. A plan can do without.
    fn last_run(&self) -> Option<Manifest> {
        let (freshet, url) = (self.freshet, &self.config.settings().checkpoint_url);
        let name = Path::new(&self.path).file_stem()?.to_str()?;
        let checkpoints = records::checkpoints(freshet, url, name).ok()?;
        let latest =
            async { tokio::time::timeout(Duration::from_secs(2), checkpoints.latest()).await };
        freshet
            .wait(async { latest.await.unwrap_or(Ok(None)) })
            .ok()?
            .filter(|it| it.script == self.path)
    }

    pub fn explain(&self) -> String {
        let settings = self.config.settings();
        let rejects = match self.plan.keeps_rejects(self.on_error) {
            true => format!("; kept in {REJECTS}"),
            false => String::new(),
        };
        let warnings: String =
            self.plan.warnings().iter().map(|it| format!("Warning: {it}.\n")).collect();
        format!(
            "{}\nWorkers: {}. Checkpoints: every {}. Rejects: on_error = {}{rejects}.\n{warnings}",
            self.plan.explain(&self.last_run().map(|it| it.work).unwrap_or_default()),
            settings.pipeline.parallelism,
            settings.default_checkpoint_interval,
            self.on_error
        )
    }
}

impl Binder<'_> {
    fn bind(&mut self, located: &Located) -> Result<Option<Write>> {
        match &located.statement {
            Statement::CreateTable(table) if is_in_lake(table) && table.if_exists == IfExists::Replace => {
                Err(Error::invalid("a pipeline resumes when it is run again, so it can't replace a lake table each time")
                    .with_help("leave out `OR REPLACE`; to start over, run it with `--reset`"))
            }
            Statement::CreateTable(table) if let Some(query) = &table.query => {
                let write = self.scope.create_as(table, query)?;
                self.plan(write.target.clone())?;
                Ok(Some(write))
            }
            Statement::CreateTable(table) if is_in_lake(table) => {
                let (target, missing) = self.scope.declared_in_lake(table)?;
                self.to_create.extend(std::iter::zip([lake_name(&table.name)?], missing));
                self.plan(target).map(|()| None)
            }
            Statement::CreateTable(_) | Statement::CreateConnection(_) | Statement::CreateView(_) => {
                self.scope.declare(located).map(|()| None)
            }
            Statement::Insert { table, columns, query } => {
                let write = self.scope.insert(table, columns, query, &self.planned)?;
                self.planned.insert(write.target.name.clone(), write.target.clone());
                Ok(Some(write))
            }
            Statement::Query(query) => self.scope.print(query).map(Some),
            Statement::Set { key, value } => {
                self.config = self.config.with(key, value, "SET")?;
                Ok(None)
            }
            _ => Err(Error::invalid("this statement has no place in a pipeline, which may be run many times")
                .with_help("run it once, with `freshet sql -e`")),
        }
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
