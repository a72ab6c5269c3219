//! What `SqlToRel` asks of its surroundings: tables, functions and planners.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DFSchema, Result, TableReference, plan_err};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::planner::{
    ContextProvider, ExprPlanner, RelationPlanner, TypePlanner,
};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{
    AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, ScalarUDF, TableSource, WindowUDF,
};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::sql::planner::{ParserOptions, SqlToRel};
use freshet_core::{Error, did_you_mean};

use super::expand::{DERIVED, Expanded};
use super::relations::Special;
use super::{Planner, Relation, Relations, parameters, types, using};
use crate::error::external;
use crate::parse::Name;

/// Stands for the catalog in the name under which `FROM 'path'` is looked up. No user can spell it.
pub(super) const FILES: &str = "\0files";

pub(super) struct Context<'a> {
    planner: &'a Planner,
    /// A table's declaration may read no other table.
    relations: Option<&'a dyn Relations>,
    pub keys: Arc<using::Keys>,
    pub expanded: Expanded,
    relation_planners: [Arc<dyn RelationPlanner>; 1],
    views: RefCell<HashMap<TableReference, Planned>>,
}

/// A view's plan for each place that names it. A query is planned anew for each name that is respelled, and if its views
/// were too, the work would multiply with each view on a view.
#[derive(Default)]
struct Planned {
    plans: Vec<Arc<LogicalPlan>>,
    /// How many of them this attempt has taken.
    taken: usize,
}

impl<'a> Context<'a> {
    pub fn new(planner: &'a Planner, relations: Option<&'a dyn Relations>) -> Self {
        let keys = Arc::<using::Keys>::default();
        Self {
            planner,
            relations,
            relation_planners: [Arc::new(Special(keys.clone()))],
            keys,
            expanded: Expanded::default(),
            views: RefCell::default(),
        }
    }

    /// Before each attempt at a query.
    pub fn begin_attempt(&self) {
        self.views.borrow_mut().values_mut().for_each(|it| it.taken = 0);
    }

    fn find(
        &self,
        name: &TableReference,
        relations: &dyn Relations,
    ) -> freshet_core::Result<Relation> {
        if let Some(own) = self.views.borrow_mut().get_mut(name)
            && let Some(plan) = own.plans.get(own.taken).cloned()
        {
            own.taken += 1;
            return Ok(Relation::View(plan));
        }
        let found = relations.find(&Name { parts: name.to_vec(), span: None })?;
        if let Relation::View(plan) = &found {
            let mut views = self.views.borrow_mut();
            let own = views.entry(name.clone()).or_default();
            own.plans.push(plan.clone());
            own.taken += 1;
        }
        Ok(found)
    }

    pub fn sql_to_rel(&self) -> SqlToRel<'_, Self> {
        SqlToRel::new_with_options(self, ParserOptions::from(&self.options().sql_parser))
    }
}

/// Folds an expression that reads no column.
pub(super) fn fold(expr: Expr, options: &ConfigOptions) -> Result<Expr> {
    let context = SimplifyContext::builder().with_config_options(Arc::new(options.clone())).build();
    let simplifier = ExprSimplifier::new(context);
    simplifier.simplify(simplifier.coerce(expr, &DFSchema::empty())?)
}

/// A view, which DataFusion puts in place of its scan.
struct Inlined(Arc<LogicalPlan>);

impl TableSource for Inlined {
    fn schema(&self) -> SchemaRef {
        self.0.schema().inner().clone()
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        Some(Cow::Borrowed(&self.0))
    }
}

impl ContextProvider for Context<'_> {
    fn get_table_source(&self, name: TableReference) -> Result<Arc<dyn TableSource>> {
        let Some(relations) = self.relations else {
            return plan_err!("a table's declaration can't read another table");
        };
        let relation = match name.schema() {
            Some(FILES) => relations.file(name.table()),
            Some(DERIVED)
                if let Some(plan) = name
                    .table()
                    .parse()
                    .ok()
                    .and_then(|it: usize| self.expanded.relations.get(it)) =>
            {
                Ok(Relation::View(plan.clone()))
            }
            _ => self.find(&name, relations),
        };
        Ok(match relation.map_err(external)? {
            Relation::Table(table) => table,
            Relation::View(plan) => Arc::new(Inlined(plan)),
        })
    }

    fn get_table_function_source(
        &self,
        name: &str,
        args: Vec<Expr>,
    ) -> Result<Arc<dyn TableSource>> {
        let state = self.planner.state();
        let Some(function) = state.table_functions().get(&name.to_lowercase()) else {
            let known = self.planner.functions().into_iter().filter(|(_, kind)| *kind == "table");
            let help = match name.starts_with("read_") {
                true => Some("a file needs no function: write `FROM 'path'`".to_owned()),
                false => did_you_mean(name, known.map(|(name, _)| name)),
            };
            let error = Error::invalid(format!("there is no table function `{name}`"));
            return Err(external(error.or_help(help)));
        };
        let values = self.relations.map_or(&[][..], |it| it.parameters());
        let args = args.into_iter().map(|arg| fold(parameters::fill(arg, values)?, self.options()));
        let args = args.collect::<Result<Vec<_>>>()?;
        let provider =
            function.create_table_provider_with_args(TableFunctionArgs::new(&args, state))?;
        Ok(provider_as_source(provider))
    }

    fn create_cte_work_table(&self, name: &str, schema: SchemaRef) -> Result<Arc<dyn TableSource>> {
        Ok(provider_as_source(Arc::new(CteWorkTable::new(name, schema))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.planner.expr_planners
    }

    fn get_relation_planners(&self) -> &[Arc<dyn RelationPlanner>] {
        &self.relation_planners
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(types::Types(self.planner.clone())))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        self.planner
            .state
            .scalar_functions()
            .get(name)
            .or_else(|| self.expanded.functions.get(name))
            .cloned()
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        self.planner.state.higher_order_functions().get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.planner.state.aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.planner.state.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.planner.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        self.planner.state.scalar_functions().keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        self.planner.state.higher_order_functions().keys().cloned().collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        self.planner.state.aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.planner.state.window_functions().keys().cloned().collect()
    }
}
