//! The relations that DataFusion doesn't know: `'path'`, `tumble(…)` and `hop(…)`.

use std::sync::Arc;

use arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DFSchema, Result, ScalarValue, TableReference};
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{
    Expr, ExprSchemable, Extension, LogicalPlan, LogicalPlanBuilder, cast,
};
use datafusion::sql::sqlparser::ast::{
    Expr as SqlExpr, FunctionArg, FunctionArgExpr, Ident, ObjectName, Spanned, TableFactor,
};
use freshet_core::Error;
use freshet_core::time::{Micros, TIMESTAMP};

use super::Planner;
use super::context::{FILES, fold};
use crate::error::{external, not_built, planning, span};
use crate::window::{END, START, Window, WindowNode, fixed_micros};

/// Each row of a hop is in up to this many windows.
const MAX_OVERLAP: Micros = 10_000;
const MAX_DAYS: Micros = 365_000;

#[derive(Debug)]
pub(super) struct Special;

impl RelationPlanner for Special {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let TableFactor::Table { name, alias, args, .. } = &relation else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let place = span(name.span());
        let only = name.0.first().and_then(|part| part.as_ident()).filter(|_| name.0.len() == 1);
        let plan = match (only, args) {
            (Some(path), None) if path.quote_style == Some('\'') => file(&path.value, context),
            (Some(function), Some(args)) => match function.value.to_lowercase().as_str() {
                name @ ("tumble" | "hop") => window(name, &args.args, context),
                "session" | "changes" => Err(external(not_built(format!("{function}(…)")))),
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

fn window(
    name: &str,
    args: &[FunctionArg],
    context: &mut dyn RelationPlannerContext,
) -> Result<LogicalPlan> {
    let usage = || {
        let lengths = if name == "hop" { "INTERVAL '10 seconds', " } else { "" };
        let help = format!("write `{name}(table, time_column, {lengths}INTERVAL '1 minute')`");
        external(Error::invalid(format!("these are not the arguments of {name}")).with_help(help))
    };
    let args = args.iter().map(|arg| match arg {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Ok(expr),
        named if named.to_string().to_lowercase().starts_with("zone ") => {
            Err(external(not_built("a window in a time zone").at(span(named.span()))))
        }
        _ => Err(usage()),
    });
    let (table, time, slide, size) = match (name, args.collect::<Result<Vec<_>>>()?.as_slice()) {
        ("tumble", &[table, time, size]) => (table, time, size, size),
        ("hop", &[table, time, slide, size]) => (table, time, slide, size),
        _ => return Err(usage()),
    };
    let input = context.plan(table_factor(table).ok_or_else(usage)?)?;
    if let Some(taken) =
        [START, END].iter().find(|it| input.schema().has_column_with_unqualified_name(it))
    {
        let error = Error::invalid(format!("the input of {name} has a column `{taken}` already"));
        return Err(external(error.with_help("give that column another name in a view or a CTE")));
    }
    let place = span(time.span());
    let time = context.sql_to_expr(time.clone(), input.schema())?;
    let time = match time.get_type(input.schema())? {
        DataType::Timestamp(_, zone) => {
            time.cast_to(&DataType::Timestamp(TimeUnit::Microsecond, zone), input.schema())?
        }
        DataType::Date32 | DataType::Date64 => cast(time, TIMESTAMP),
        other => {
            let message =
                format!("a window needs a timestamp, and this is {}", Planner::type_name(&other));
            let help = "make one in a generated column, such as with `to_timestamp_millis`";
            return Err(external(Error::invalid(message).with_help(help).at(place)));
        }
    };
    let window = Window { slide: length(slide, context)?, size: length(size, context)? };
    if window.slide > window.size {
        let error = Error::invalid(
            "this hop's slide is longer than its size, so rows would be in no window",
        );
        return Err(external(
            error.with_help("the slide comes first: `hop(table, time, slide, size)`"),
        ));
    }
    if window.size / window.slide > MAX_OVERLAP {
        let message = format!("a hop may be at most {MAX_OVERLAP} times as long as its slide");
        return Err(external(Error::invalid(message)));
    }
    Ok(LogicalPlan::Extension(Extension { node: Arc::new(WindowNode::new(input, time, window)?) }))
}

fn table_factor(expr: &SqlExpr) -> Option<TableFactor> {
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

fn length(expr: &SqlExpr, context: &mut dyn RelationPlannerContext) -> Result<Micros> {
    let interval = context.sql_to_expr(expr.clone(), &DFSchema::empty())?;
    duration(interval, context.context_provider().options()).filter(|it| *it > 0).ok_or_else(|| {
        let error = Error::invalid("a window's length must be a positive interval of fixed length");
        let help = "write it like `INTERVAL '10 seconds'`; months and years vary in length";
        external(error.with_help(help).at(span(expr.span())))
    })
}

/// The length of a constant interval, if it has a fixed one of at most a thousand years.
pub(super) fn duration(interval: Expr, options: &ConfigOptions) -> Option<Micros> {
    match fold(cast(interval, DataType::Interval(IntervalUnit::MonthDayNano)), options).ok()? {
        Expr::Literal(ScalarValue::IntervalMonthDayNano(Some(interval)), _) => {
            fixed_micros(interval).filter(|it| (0..=MAX_DAYS * 86_400_000_000).contains(it))
        }
        _ => None,
    }
}
