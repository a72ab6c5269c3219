//! Runs a script's statements once, one after the other. Each write is one commit.

use std::sync::Arc;

use datafusion::logical_expr::LogicalPlanBuilder;
use freshet_config::Config;
use freshet_core::sink::{Changes, Commit, Prepared, Sink, Stamp, WriteRequest};
use freshet_core::{Error, Result};
use freshet_eval::RejectPolicy;
use freshet_query::{Answer, Checked, Quarantine, Resources};
use freshet_sql::Relations;
use freshet_sql::error::{not_built, planning};
use freshet_sql::parse::{self, CreateTable, IfExists, Located, Query, Statement};
use freshet_state::Totals;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::pipeline::{Pipeline, default_on_error, writer_memory};
use crate::scope::{Scope, lake_name};
use crate::target::{Planned, Write, is_in_lake};
use crate::{Freshet, Reply, Script, inspect};

struct Batch<'a> {
    scope: Scope<'a>,
    config: &'a mut Config,
    cancel: CancellationToken,
    policy: RejectPolicy,
    /// Whether any statement of the script writes.
    writes: bool,
    totals: Totals,
    checked: Checked,
}

pub(crate) fn run(
    freshet: &Freshet,
    config: &mut Config,
    script: &Script,
    cancel: CancellationToken,
    reply: &mut dyn Reply,
) -> Result<()> {
    let statements = parse::script(&script.text)?;
    let writes = statements.iter().any(|it| it.statement.writes());
    let policy = RejectPolicy {
        pipeline: script.name().unwrap_or("sql".into()).into(),
        on_error: default_on_error(config, writes),
        clock: freshet.clock.clone(),
        seen: Some(Arc::default()),
    };
    let scope = Scope::load(freshet, freshet.around.clone(), script.file.is_none())?;
    // A record is bad if any column that the whole pipeline would read is, so that both modes keep
    // the same rows. A script that is no pipeline has nothing to agree with.
    let as_pipeline = script
        .file
        .as_ref()
        .and_then(|_| Pipeline::bind(freshet, config, script, freshet.around.clone()).ok());
    let checked = as_pipeline.map(|it| it.plan.columns_read()).unwrap_or_default();
    let mut batch =
        Batch { scope, config, cancel, policy, writes, totals: Totals::default(), checked };
    let result = statements.iter().try_for_each(|located| {
        batch.scope.forget_sources();
        batch.execute(located, reply).map_err(|error| point_at(error, located))
    });
    if batch.totals.rejected > 0 || (writes && result.is_ok()) {
        reply.summary(batch.totals, None);
    }
    result
}

/// Points at the statement, if the SQL is what is wrong.
pub(crate) fn point_at(error: Error, located: &Located) -> Error {
    let is_wrong = error.kind() == freshet_core::ErrorKind::Invalid;
    error.at(is_wrong.then_some(located.span))
}

impl Batch<'_> {
    fn execute(&mut self, located: &Located, reply: &mut dyn Reply) -> Result<()> {
        let planner = &self.scope.freshet.planner;
        match &located.statement {
            Statement::CreateTable(table) if let Some(query) = &table.query => {
                self.create_as(table, query)
            }
            Statement::CreateTable(table) if is_in_lake(table) => self.create(table),
            Statement::CreateTable(_)
            | Statement::CreateConnection(_)
            | Statement::CreateView(_) => self.scope.declare(located),
            Statement::Insert { table, columns, query } => {
                self.write(self.scope.insert(table, columns, query, &Planned::new())?, false)
            }
            Statement::Query(query) => self
                .answer(planner.query(query, &self.scope)?, |mut answer| {
                    reply.rows(answer.schema(), &mut answer)
                }),
            Statement::Mirror(_) => Err(Error::invalid(
                "MIRROR is a pipeline, which goes on from where it was",
            )
            .with_help(
                "put it in a file, and `freshet run FILE`; with `--until-caught-up` that ends",
            )),
            Statement::Explain { analyze, query } => {
                let plan = LogicalPlanBuilder::new(planner.query(query, &self.scope)?)
                    .explain(false, *analyze);
                let plan = plan.and_then(LogicalPlanBuilder::build).map_err(planning)?;
                self.answer(plan, |answer| reply.text(&inspect::plan_text(answer)?))
            }
            Statement::Set { key, value } => {
                *self.config = self.config.with(key, value, "SET")?;
                self.policy.on_error = default_on_error(self.config, self.writes);
                Ok(())
            }
            Statement::Drop { kind, name, if_exists } => self.scope.drop(*kind, name, *if_exists),
            Statement::Show(kind) => inspect::send(inspect::show(&self.scope, *kind)?, reply),
            Statement::DescribeFile(path) => {
                let columns = inspect::columns_of(&self.scope, self.scope.file(path)?)?;
                inspect::send(inspect::describe(&columns)?, reply)
            }
            Statement::ShowFunctions => inspect::send(inspect::functions(planner)?, reply),
            Statement::ShowCreate { kind, name } => {
                inspect::send(inspect::show_create(&self.scope, *kind, name)?, reply)
            }
            Statement::Describe(name) => {
                inspect::send(inspect::describe(&inspect::columns(&self.scope, name)?)?, reply)
            }
        }
    }

    fn create(&self, table: &CreateTable) -> Result<()> {
        let freshet = self.scope.freshet;
        match self.scope.declared_in_lake(table)? {
            _ if table.if_exists == IfExists::Replace => {
                Err(not_built("CREATE OR REPLACE of a lake table without a query")
                    .with_help("drop it first"))
            }
            (_, Some(shape)) => freshet.wait(freshet.lake.create(&lake_name(&table.name)?, &shape)),
            (_, None) => Ok(()),
        }
    }

    fn create_as(&mut self, table: &CreateTable, query: &Query) -> Result<()> {
        let (freshet, write) = (self.scope.freshet, self.scope.create_as(table, query)?);
        let found = freshet.wait(write.target.sink.inspect(&self.policy.pipeline))?;
        match (found.is_some_and(|it| it.exists), table.if_exists, write.target.table.clone()) {
            (true, IfExists::Keep, _) => Ok(()),
            (true, IfExists::Replace, _) => self.write(write, true),
            (true, IfExists::Refuse, _) => {
                Err(Error::invalid(format!("{} exists", write.target.name))
                    .with_help("add to it with `INSERT INTO`, or write `CREATE OR REPLACE TABLE`")
                    .at(table.name.span))
            }
            (false, _, None) => self.write(write, false),
            (false, _, Some(name)) => self.write(write, false).inspect_err(|_| {
                // A failed statement leaves no table behind, unless rows have reached it.
                let is_empty = |it: &freshet_lake::Table| {
                    let found =
                        freshet.wait(freshet.lake.insert_sink(it).inspect(&self.policy.pipeline));
                    found.is_ok_and(|it| it.is_some_and(|it| !it.has_rows))
                };
                if freshet
                    .wait(freshet.lake.table(&name))
                    .is_ok_and(|it| it.as_ref().is_some_and(is_empty))
                    && let Err(error) = freshet.wait(freshet.lake.drop_table(&name))
                {
                    tracing::warn!(%error, "could not drop the empty table {name}");
                }
            }),
        }
    }

    fn write(&mut self, Write { target, query }: Write, replace: bool) -> Result<()> {
        let (freshet, settings) = (self.scope.freshet, self.config.settings());
        // Rows that are printed keep their order.
        let writers = if target.is_stored() { settings.pipeline.parallelism } else { 1 };
        let request = WriteRequest {
            pipeline: None,
            changes: Changes::Appends,
            replace,
            writers,
            memory: writer_memory(settings.query.max_memory),
        };
        let (work, written) = self.answer(query, |answer| {
            answer.write(&target.sink.schema(), freshet.wait(target.sink.open(&request))?)
        })?;
        self.commit(target.sink.as_ref(), work, replace)?;
        self.totals.written += written;
        Ok(())
    }

    /// Runs a query, and commits its rejects once its answer has been taken.
    fn answer<T>(
        &mut self,
        plan: datafusion::logical_expr::LogicalPlan,
        take: impl FnOnce(Answer) -> Result<T>,
    ) -> Result<T> {
        let (freshet, settings) = (self.scope.freshet, self.config.settings());
        let resources = Resources {
            parallelism: settings.pipeline.parallelism,
            memory: settings.query.max_memory.bytes(),
            runtime: freshet.around.runtime.clone(),
            cancel: self.cancel.clone(),
        };
        let rejects = freshet.lake.rejects_sink();
        let quarantine =
            Quarantine::new(self.policy.clone(), rejects.clone(), resources.runtime.clone());
        let taken = take(freshet_query::execute(
            &freshet.planner,
            plan,
            &self.checked,
            &resources,
            &quarantine,
        )?)?;
        let (counts, work) = quarantine.finish()?;
        self.commit(rejects.as_ref(), work.into_iter().collect(), false)?;
        self.totals.read += counts.read;
        self.totals.rejected += counts.rejected;
        Ok(taken)
    }

    fn commit(&self, sink: &dyn Sink, work: Vec<Prepared>, replace: bool) -> Result<()> {
        if work.is_empty() && !replace {
            return Ok(());
        }
        let stamp = Stamp { uuid: Uuid::new_v4(), checkpoint: 1 };
        self.scope.freshet.wait(sink.commit(&Commit {
            pipeline: None,
            stamp,
            previous: None,
            replace,
            work,
        }))
    }
}
