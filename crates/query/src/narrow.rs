//! Tells each source of the filter right above it, so that a database or a stream can leave rows out. The filter
//! stays, so a source may give more.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::{BinaryExpr, Expr, Filter, LogicalPlan, Operator, TableScan, lit};
use freshet_core::Result;
use freshet_core::condition::{Comparison, Condition};
use freshet_core::time::{TIMESTAMP, timestamptz};
use freshet_sql::SourceTable;
use freshet_sql::error::planning;

pub(crate) fn sources(plan: LogicalPlan) -> Result<LogicalPlan> {
    let narrowed = plan.transform_up_with_subqueries(|plan| {
        let LogicalPlan::Filter(filter) = &plan else { return Ok(Transformed::no(plan)) };
        let Some(input) = narrow(&filter.predicate, &filter.input) else {
            return Ok(Transformed::no(plan));
        };
        Filter::try_new(filter.predicate.clone(), Arc::new(input))
            .map(LogicalPlan::Filter)
            .map(Transformed::yes)
    });
    narrowed.data().map_err(planning)
}

fn narrow(predicate: &Expr, input: &LogicalPlan) -> Option<LogicalPlan> {
    match input {
        LogicalPlan::TableScan(scan) => {
            let table = SourceTable::of(scan)?;
            let source = table.source.filtered(&condition(predicate, &table)?)?;
            let source = Arc::new(SourceTable { source, ..table.as_ref().clone() });
            Some(LogicalPlan::TableScan(TableScan { source, ..scan.clone() }))
        }
        // DataFusion moves the reading of a field, or of a map's value, below a filter.
        LogicalPlan::Projection(projection) => {
            let inlined = predicate.clone().transform_up(|expr| match &expr {
                Expr::Column(it) => Ok(Transformed::yes(
                    projection.expr[projection.schema.index_of_column(it)?].clone().unalias(),
                )),
                _ => Ok(Transformed::no(expr)),
            });
            let mut projection = projection.clone();
            projection.input = Arc::new(narrow(&inlined.data().ok()?, &projection.input)?);
            Some(LogicalPlan::Projection(projection))
        }
        _ => None,
    }
}

/// One that holds wherever `expr` does.
fn condition(expr: &Expr, table: &SourceTable) -> Option<Condition> {
    let input = |expr: &Expr| {
        let value = &table.values[table.schema.index_of(expr.try_as_col()?.name()).ok()?];
        let own = |value: &Expr| table.inputs.maybe_index_of_column(value.try_as_col()?);
        let Expr::Cast(cast) = value else { return own(value) };
        let column = own(&cast.expr)?;
        keeps_values(table.inputs.field(column).data_type(), cast.field.data_type())
            .then_some(column)
    };
    let compare = |column: &Expr, how: Operator, value: &Expr| {
        let (column, value) = (input(column)?, value.as_literal().filter(|it| !it.is_null())?);
        let value = value.cast_to(table.inputs.field(column).data_type()).ok()?.to_array().ok()?;
        Some(Condition::Compare(column, comparison(how)?, value))
    };
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            let sides = || [left, right].into_iter().map(|it| condition(it, table));
            match op {
                Operator::And => Some(Condition::All(sides().flatten().collect())),
                Operator::Or => sides().collect::<Option<_>>().map(Condition::Any),
                _ => compare(left, *op, right).or_else(|| compare(right, op.swap()?, left)),
            }
        }
        Expr::InList(InList { expr, list, negated: false }) => list
            .iter()
            .map(|it| compare(expr, Operator::Eq, it))
            .collect::<Option<_>>()
            .map(Condition::Any),
        Expr::IsNull(column) => input(column).map(Condition::IsNull),
        Expr::IsNotNull(column) => input(column).map(Condition::IsNotNull),
        Expr::Column(_) => compare(expr, Operator::Eq, &lit(true)),
        Expr::Not(column) => compare(column, Operator::Eq, &lit(false)),
        _ => None,
    }
}

/// A source's column may be declared with such another type.
fn keeps_values(from: &DataType, to: &DataType) -> bool {
    (from, to) == (&DataType::Int32, &DataType::Int64) || (from, to) == (&timestamptz(), &TIMESTAMP)
}

fn comparison(operator: Operator) -> Option<Comparison> {
    Some(match operator {
        Operator::Eq => Comparison::Equal,
        Operator::NotEq => Comparison::NotEqual,
        Operator::Lt => Comparison::Less,
        Operator::LtEq => Comparison::LessOrEqual,
        Operator::Gt => Comparison::Greater,
        Operator::GtEq => Comparison::GreaterOrEqual,
        _ => return None,
    })
}
