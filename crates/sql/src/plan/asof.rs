//! Plans an `ASOF JOIN`, whose condition is some equalities and one comparison.

use std::sync::Arc;

use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Extension, LogicalPlan, Operator};
use datafusion::sql::sqlparser::ast::{
    Expr as SqlExpr, JoinConstraint, JoinOperator, Spanned, TableFactor, TableWithJoins, Value,
};
use freshet_core::Error;

use crate::asof::AsofNode;
use crate::error::{external, not_built, span};
use crate::parse::asof::{INNER, LEFT};

const USAGE: &str = "write `ON a.key = b.key AND a.time >= b.time`";

/// `from`, whose last join is an `ASOF JOIN`.
pub(super) fn join(
    mut from: TableWithJoins,
    context: &mut dyn RelationPlannerContext,
) -> Result<LogicalPlan> {
    let last = from.joins.pop().map(|it| (it.relation, it.join_operator));
    let Some((right, JoinOperator::AsOf { match_condition, constraint })) = last else {
        return Err(external(Error::internal("this is no ASOF join")));
    };
    let place = span(match_condition.span());
    let (is_outer, compared) = match &match_condition {
        SqlExpr::Value(it) if it.value == Value::Placeholder(INNER.into()) => (false, None),
        SqlExpr::Value(it) if it.value == Value::Placeholder(LEFT.into()) => (true, None),
        _ => (true, Some(match_condition)),
    };
    let on = match constraint {
        JoinConstraint::On(condition) => Some(condition),
        JoinConstraint::None => None,
        _ => return Err(external(not_built("ASOF JOIN with USING").with_help(USAGE).at(place))),
    };
    if matches!(right, TableFactor::Derived { lateral: true, .. }) {
        return Err(external(not_built("ASOF JOIN LATERAL").at(place)));
    }
    let left = TableFactor::NestedJoin { table_with_joins: Box::new(from), alias: None };
    let inputs = [context.plan(left)?, context.plan(right)?];
    let schemas = [inputs[0].schema().as_ref(), inputs[1].schema().as_ref()];
    let both = schemas[0].join(schemas[1])?;

    let (mut keys, mut times) = (Vec::new(), Vec::new());
    for condition in compared.into_iter().chain(on) {
        let place = span(condition.span());
        for part in split_conjunction_owned(context.sql_to_expr(condition, &both)?) {
            part.get_type(&both)?;
            match across(&part, schemas) {
                Some((sides, Operator::Eq)) => keys.push(sides),
                Some(comparison) => times.push(comparison),
                None => {
                    let error = Error::invalid(format!(
                        "an ASOF JOIN only compares its two sides, and `{}` doesn't",
                        part.human_display()
                    ));
                    let help = "filter an input in a subquery, or the result with WHERE";
                    return Err(external(error.with_help(help).at(place)));
                }
            }
        }
    }
    let [(times, op)] = times.try_into().map_err(|_| {
        let error = Error::invalid("an ASOF JOIN needs exactly one of `>=`, `>`, `<=` and `<`");
        external(error.with_help(USAGE).at(place))
    })?;
    let node = Arc::new(AsofNode::new(inputs, keys, times, op, is_outer)?);
    Ok(LogicalPlan::Extension(Extension { node }))
}

/// The left's value and the right's, if `condition` compares one of each, and how.
fn across(condition: &Expr, [left, right]: [&DFSchema; 2]) -> Option<((Expr, Expr), Operator)> {
    use Operator::{Eq, Gt, GtEq, Lt, LtEq};
    let Expr::BinaryExpr(BinaryExpr { left: a, op: op @ (Eq | Gt | GtEq | Lt | LtEq), right: b }) =
        condition
    else {
        return None;
    };
    let is_of = |value: &Expr, side: &DFSchema| {
        value.any_column_refs()
            && !(value.contains_outer() || value.is_volatile())
            && value.column_refs().iter().all(|it| side.has_column(it))
    };
    let (a, b) = (a.as_ref().clone(), b.as_ref().clone());
    if is_of(&a, left) && is_of(&b, right) {
        Some(((a, b), *op))
    } else {
        (is_of(&b, left) && is_of(&a, right)).then_some(((b, a), op.swap()?))
    }
}
