//! The relations that DataFusion doesn't know: `'path'`, windows, `changes`, and some joins.

use std::sync::Arc;

use arrow::datatypes::{DataType, IntervalMonthDayNano, IntervalUnit};
use datafusion::common::config::ConfigOptions;
use datafusion::common::{Result, ScalarValue, TableReference};
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast};
use datafusion::sql::sqlparser::ast::{
    Expr as SqlExpr, FunctionArg, FunctionArgExpr, Ident, ObjectName, Spanned, TableFactor,
};
use freshet_core::Error;
use freshet_core::time::Micros;

use super::context::{FILES, fold};
use super::{asof, using, windows};
use crate::error::{external, planning, span};
use crate::parse::joins::{by_name, is_asof};
use crate::window::fixed_micros;

pub(super) const MAX_DAYS: i64 = 365_000;

#[derive(Debug)]
pub(super) struct Special(pub Arc<using::Keys>);

impl RelationPlanner for Special {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        if let TableFactor::NestedJoin { table_with_joins: from, alias } = relation {
            let plan = match (from.joins.last(), &alias) {
                (Some(last), _) if is_asof(last) => asof::join(*from, context)?,
                (Some(last), _) if by_name(last).is_some() => using::join(*from, &self.0, context)?,
                (_, Some(_)) => {
                    let inner = TableFactor::NestedJoin { table_with_joins: from, alias: None };
                    using::as_star(context.plan(inner)?)?
                }
                _ => {
                    let same = TableFactor::NestedJoin { table_with_joins: from, alias };
                    return Ok(RelationPlanning::Original(Box::new(same)));
                }
            };
            return Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, alias))));
        }
        let TableFactor::Table { name, alias, args, .. } = &relation else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let place = span(name.span());
        let only = name.0.first().and_then(|part| part.as_ident()).filter(|_| name.0.len() == 1);
        let plan = match (only, args) {
            (Some(path), None) if path.quote_style == Some('\'') => file(&path.value, context),
            (Some(function), Some(args)) => match function.value.to_lowercase().as_str() {
                name @ ("tumble" | "hop" | "session") => windows::plan(name, &args.args, context),
                "changes" => changes(&args.args, context),
                _ => return Ok(RelationPlanning::Original(Box::new(relation))),
            },
            _ => return Ok(RelationPlanning::Original(Box::new(relation))),
        };
        let plan = plan.map_err(|error| match error.diagnostic() {
            Some(_) => error,
            None => external(planning(error).at(place)),
        })?;
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, alias.clone()))))
    }
}

/// Its columns are qualified by the file's stem, as in `events.id`.
fn file(path: &str, context: &mut dyn RelationPlannerContext) -> Result<LogicalPlan> {
    let table =
        context.context_provider().get_table_source(TableReference::partial(FILES, path))?;
    let name = path.trim_end_matches('/').rsplit('/').next().unwrap_or(path);
    let stem = name.split('.').next().unwrap_or(name).to_lowercase();
    LogicalPlanBuilder::scan(TableReference::bare(stem), table, None)?.build()
}

fn changes(args: &[FunctionArg], context: &mut dyn RelationPlannerContext) -> Result<LogicalPlan> {
    if let [FunctionArg::Unnamed(FunctionArgExpr::Expr(table))] = args
        && let Some(table) = table_factor(table)
    {
        return crate::changes::plan(context.plan(table)?);
    }
    let help = "write `changes(name)`, or `changes((SELECT …))`";
    Err(external(Error::invalid("changes takes one table, view or query").with_help(help)))
}

/// The relation that a table function's argument names.
pub(super) fn table_factor(expr: &SqlExpr) -> Option<TableFactor> {
    let parts = match expr {
        SqlExpr::Identifier(name) => vec![name.clone()],
        SqlExpr::CompoundIdentifier(parts) => parts.clone(),
        SqlExpr::Value(path) => {
            vec![Ident::with_quote_and_span('\'', path.span, path.value.clone().into_string()?)]
        }
        SqlExpr::Subquery(query) => {
            let subquery = query.clone();
            return Some(TableFactor::Derived {
                lateral: false,
                subquery,
                alias: None,
                sample: None,
            });
        }
        _ => return None,
    };
    Some(TableFactor::Table {
        name: ObjectName::from(parts),
        alias: None,
        args: None,
        with_hints: vec![],
        version: None,
        with_ordinality: false,
        partitions: vec![],
        json_path: None,
        sample: None,
        index_hints: vec![],
    })
}

/// The length of a constant interval, if it has a fixed one of at most a thousand years.
pub(super) fn duration(value: Expr, options: &ConfigOptions) -> Option<Micros> {
    fixed_micros(interval(value, options)?)
        .filter(|it| (0..=MAX_DAYS * 86_400_000_000).contains(it))
}

pub(super) fn interval(value: Expr, options: &ConfigOptions) -> Option<IntervalMonthDayNano> {
    match fold(cast(value, DataType::Interval(IntervalUnit::MonthDayNano)), options).ok()? {
        Expr::Literal(ScalarValue::IntervalMonthDayNano(interval), _) => interval,
        _ => None,
    }
}
