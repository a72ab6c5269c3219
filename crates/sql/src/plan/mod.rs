//! From a parsed query to a logical plan, and on to the optimised plan of either mode.

mod aggregates;
mod asof;
mod batch;
mod columnless;
mod context;
mod correlated;
mod declare;
mod dependencies;
mod exact;
mod expand;
mod gated;
mod guards;
mod lateral;
mod log;
mod modify;
mod multiset;
mod null_keys;
mod own;
mod parameters;
mod pushdown;
mod recursion;
mod relations;
mod scans;
mod spelling;
mod stream;
mod subqueries;
mod types;
mod using;
mod windows;

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::logical_expr::planner::ExprPlanner;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, TableSource, cast, lit, when,
};
use datafusion::prelude::SessionConfig;
use datafusion::sql::planner::PlannerContext;
use datafusion::sql::sqlparser::ast::{Statement as SqlStatement, TableFactor};
use freshet_core::time::{Clock, UTC, timestamptz};
use freshet_core::{Error, Result, did_you_mean};

use self::gated::gated;
pub(crate) use self::modify::ACTION;
pub use self::modify::CHANGE_COLUMNS;
pub use self::own::{FunctionOptions, OwnFunction};
pub use self::parameters::Parameter;
use crate::error::{external, planning};
use crate::functions::{self, checked};
use crate::parse::{Name, Query, Word};

/// Gives the error with which planning is to end, once it is.
pub type Interrupt = Arc<dyn Fn() -> Option<Error> + Send + Sync>;

/// Where a query's names are looked up.
pub trait Relations {
    /// The table or view of this name, or an error that says there is none.
    fn find(&self, name: &Name) -> Result<Relation>;

    /// The table that `FROM 'path'` stands for.
    fn file(&self, path: &str) -> Result<Relation>;

    /// The values of `$1`, `$2` and so on.
    fn parameters(&self) -> &[Parameter] {
        &[]
    }

    /// The user's function of this name, if there is one.
    fn function(&self, _name: &str) -> Result<Option<OwnFunction>> {
        Ok(None)
    }

    /// What a table function or a `SEMANTIC_VIEW(…)` gives, if it is about something that a user has defined.
    fn derived(&self, _factor: &TableFactor) -> Result<Option<LogicalPlan>> {
        Ok(None)
    }
}

#[derive(Clone)]
pub enum Relation {
    Table(Arc<dyn TableSource>),
    View(Arc<LogicalPlan>),
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Batch,
    Stream,
}

#[derive(Clone)]
pub struct Planner {
    state: Arc<SessionState>,
    clock: Clock,
    expr_planners: Vec<Arc<dyn ExprPlanner>>,
}

impl Planner {
    /// `clock` is the one that `now()` reads.
    pub fn with_clock(clock: Clock) -> Result<Self> {
        let mut config = SessionConfig::new().with_create_default_catalog_and_schema(false);
        let options = config.options_mut();
        options.execution.time_zone = Some(UTC.to_owned());
        // One file for each batch that a repartition spills. Its reader waits on the oldest file that
        // is still open, for ever if two writers have put the batch in another.
        options.execution.max_spill_file_size_bytes = 0;
        options.sql_parser.parse_float_as_decimal = true;
        options.sql_parser.map_string_types_to_utf8view = false;
        options.sql_parser.collect_spans = true;
        // People expect a view with ORDER BY to give its rows in that order.
        options.sql_parser.enable_subquery_sort_elimination = false;
        let mut state = SessionStateBuilder::new()
            .with_optimizer_rules(dependencies::rules(|_| true))
            .with_physical_optimizer_rules(pushdown::physical_rules())
            .with_config(config)
            .with_default_features()
            .with_analyzer_rule(Arc::new(exact::CheckedIntegers))
            .with_analyzer_rule(Arc::new(crate::asof::CommonTypes))
            .build();
        datafusion_functions_json::register_all(&mut state).map_err(planning)?;
        state
            .register_function_rewrite(Arc::new(exact::MicrosecondComparisons))
            .map_err(planning)?;
        state.register_function_rewrite(Arc::new(exact::Arguments)).map_err(planning)?;
        for function in functions::replacements(&clock) {
            state.register_udf(function).map_err(planning)?;
        }
        let mut expr_planners: Vec<Arc<dyn ExprPlanner>> = vec![Arc::new(spelling::StructFields)];
        expr_planners.extend_from_slice(state.expr_planners());
        Ok(Self { state: Arc::new(state), clock, expr_planners })
    }

    pub fn state(&self) -> &SessionState {
        &self.state
    }

    /// A session in which one batch query starts now.
    pub fn batch_state(&self, parallelism: usize, runtime: Arc<RuntimeEnv>) -> SessionState {
        self.batch_state_until(parallelism, runtime, None)
    }

    /// The same, where `interrupt` may end its optimisation.
    pub fn batch_state_until(
        &self,
        parallelism: usize,
        runtime: Arc<RuntimeEnv>,
        interrupt: Option<Interrupt>,
    ) -> SessionState {
        let config = self.state.config().clone().with_target_partitions(parallelism);
        let mut builder = SessionStateBuilder::new_from_existing(self.state.as_ref().clone());
        if let Some(interrupt) = interrupt {
            let wrap = |rule: &dependencies::Rule| {
                let interrupt = interrupt.clone();
                gated(rule.clone(), move |_| interrupt().map_or(Ok(true), |it| Err(external(it))))
            };
            let rules = self.state.optimizers().iter().map(wrap).collect();
            builder = builder.with_optimizer_rules(rules);
        }
        let mut state = builder.with_config(config).with_runtime_env(runtime).build();
        state.mark_start_execution();
        state.execution_props_mut().query_execution_start_time =
            chrono::DateTime::from_timestamp_micros(self.clock.now());
        state
    }

    /// The names of all functions, with their kinds.
    pub fn functions(&self) -> Vec<(String, &'static str)> {
        let state = &self.state;
        let mut all: Vec<_> = (state.scalar_functions().keys().map(|it| (it.clone(), "scalar")))
            .chain(state.higher_order_functions().keys().map(|it| (it.clone(), "scalar")))
            .chain(state.aggregate_functions().keys().map(|it| (it.clone(), "aggregate")))
            .chain(state.window_functions().keys().map(|it| (it.clone(), "window")))
            .chain(state.table_functions().keys().map(|it| (it.clone(), "table")))
            .chain(
                ["changes", "tumble", "hop", "session", "objects", "traverse"]
                    .map(|it| (it.to_owned(), "table")),
            )
            .collect();
        all.sort();
        all
    }

    pub fn query(&self, query: &Query, relations: &dyn Relations) -> Result<LogicalPlan> {
        self.mend(self.bound(query, relations)?)
    }

    fn mend(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let plan =
            using::remove_notes(plan).and_then(scans::tell_apart).and_then(recursion::keep_columns);
        let plan = plan.and_then(lateral::flatten).and_then(multiset::count_duplicates);
        plan.and_then(correlated::unnest).map_err(planning)
    }

    fn unbound(
        &self,
        query: &Query,
        relations: &dyn Relations,
        parameters: Vec<Option<FieldRef>>,
    ) -> datafusion::common::Result<LogicalPlan> {
        let (mut query, mut context) =
            (query.clone(), context::Context::new(self, Some(relations)));
        context.expanded =
            expand::expand(self, &mut query, relations).map_err(crate::error::external)?;
        spelling::forgiving(&query, &context.keys, |query| {
            context.begin_attempt();
            let mut typed = PlannerContext::new().with_prepare_param_data_types(parameters.clone());
            let query = SqlStatement::Query(Box::new(query));
            context.sql_to_rel().sql_statement_to_plan_with_context(query, &mut typed)
        })
    }

    /// Which of `names` a name in a statement means.
    pub fn position<S: AsRef<str>>(name: &str, names: impl Iterator<Item = S>) -> Option<usize> {
        spelling::position(name, names)
    }

    /// `plan`, with its first columns renamed.
    pub fn rename(&self, plan: LogicalPlan, names: &[Word]) -> Result<LogicalPlan> {
        let columns = plan.schema().columns();
        if let Some(extra) = names.get(columns.len()) {
            return Err(
                Error::invalid("there are more names than the query has columns").at(extra.span)
            );
        }
        let renamed =
            columns.into_iter().enumerate().map(|(index, column)| match names.get(index) {
                Some(name) => Expr::Column(column).alias(&name.text),
                None => Expr::Column(column),
            });
        LogicalPlanBuilder::new(plan).project(renamed).and_then(|it| it.build()).map_err(planning)
    }

    /// `plan`, without the rows whose time in a column lies more than `after` in the past.
    pub fn expiring(
        &self,
        plan: LogicalPlan,
        column: &str,
        after: std::time::Duration,
    ) -> Result<LogicalPlan> {
        /// The start of the year 9999.
        const NEVER: i64 = 253_370_764_800_000_000;

        let plan = self.analyze(plan)?;
        let names = || plan.schema().fields().iter().map(|it| it.name());
        let at = spelling::position(column, names()).ok_or_else(|| {
            Error::invalid(format!("option `expire_by`: the view has no column {column}"))
                .or_help(did_you_mean(column, names()))
        })?;
        if !matches!(
            plan.schema().field(at).data_type(),
            DataType::Timestamp(..) | DataType::Date32
        ) {
            return Err(Error::invalid(
                "option `expire_by`: its column must hold timestamps or dates",
            ));
        }
        let nanos = i64::try_from(after.as_nanos())
            .map_err(|_| Error::invalid("option `expire_after`: it must be under 290 years"))?;
        let time = cast(Expr::Column(plan.schema().columns().swap_remove(at)), timestamptz());
        let never = lit(ScalarValue::TimestampMicrosecond(Some(NEVER), Some(UTC.into())));
        let now = self
            .state
            .udf("now")
            .map(|it| it.call(Vec::new()) - lit(ScalarValue::new_interval_mdn(0, 0, nanos)));
        let is_kept =
            when(time.clone().is_null(), never).otherwise(time).and_then(|it| Ok(it.gt(now?)));
        is_kept.and_then(|it| LogicalPlanBuilder::new(plan).filter(it)?.build()).map_err(planning)
    }

    /// The columns that `plan` will really give. Until types are coerced, those of a `UNION` are
    /// only its first input's.
    pub fn columns(&self, plan: &LogicalPlan) -> Result<Schema> {
        let fields = self.analyze(plan.clone())?.schema().fields().clone();
        let plain = |field: &FieldRef| Field::new(field.name(), field.data_type().clone(), true);
        Ok(Schema::new(fields.iter().map(plain).collect::<Vec<_>>()))
    }

    /// `plan`, giving exactly the columns of `target`: by position, or as `named` lists them.
    pub fn conform(
        &self,
        plan: LogicalPlan,
        target: &Schema,
        named: &[Word],
    ) -> Result<LogicalPlan> {
        let plan = self.analyze(plan)?;
        let given = plan.schema().columns();
        let names = || target.fields().iter().map(|field| field.name());
        let mut sources: Vec<Option<usize>> =
            (0..target.fields().len()).map(|index| named.is_empty().then_some(index)).collect();
        for (source, name) in named.iter().enumerate() {
            let index = spelling::column(name, names(), "the table has no")?;
            if sources[index].replace(source).is_some() {
                return Err(Error::invalid("this column is named twice").at(name.span));
            }
        }
        let wanted = sources.iter().flatten().count();
        if given.len() != wanted {
            let message =
                format!("the query gives {} columns, but {wanted} are wanted", given.len());
            let help = format!("the table's columns are {}", itertools::join(names(), ", "));
            return Err(Error::invalid(message).with_help(help));
        }
        let values = target.fields().iter().zip(sources).map(|(field, source)| {
            let value = source.map(|it| Expr::Column(given[it].clone()));
            fitted(value, field, plan.schema()).map(|it| it.alias(field.name()))
        });
        let values = values.collect::<Result<Vec<_>>>()?;
        LogicalPlanBuilder::new(plan).project(values).and_then(|it| it.build()).map_err(planning)
    }

    pub fn optimize_stream(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let plan = subqueries::spell_out_nulls(self.analyze(plan)?, Mode::Stream)
            .and_then(|it| aggregates::spell_out_distinct(it, Mode::Stream))
            .and_then(null_keys::as_equalities)
            .and_then(subqueries::join_scalars);
        self.optimize(plan.map_err(planning)?, &stream::RULES)
    }

    /// Analyses it even if that has been done, since a rewrite may need its types coerced.
    fn optimize(&self, plan: LogicalPlan, rules: &[&str]) -> Result<LogicalPlan> {
        stream::optimize(self.analyze(plan)?, rules, self.state.config_options()).map_err(planning)
    }

    /// `state` is from [`Self::batch_state`].
    pub fn optimize_batch(&self, plan: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
        batch::optimize(plan, state).map_err(planning)
    }

    fn analyze(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let analyzer = self.state.analyzer();
        analyzer.execute_and_check(plan, self.state.config_options(), |_, _| {}).map_err(planning)
    }
}

/// What is written to a table's column: `value` in its type, or else NULL.
fn fitted(value: Option<Expr>, field: &Field, input: &DFSchema) -> Result<Expr> {
    let name = field.name();
    let value = value.or_else(|| field.is_nullable().then(|| lit(ScalarValue::Null)));
    let value =
        value.ok_or_else(|| Error::invalid(format!("the column `{name}` needs a value")))?;
    let value = value
        .cast_to(field.data_type(), input)
        .map_err(|it| planning(it).context(format!("column `{name}`")))?;
    Ok(if field.is_nullable() { value } else { checked::not_null(value, name) })
}
