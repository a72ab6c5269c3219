//! Lets the left side of an `AND` or an `OR` keep the right from rows on which it would fail, as in `n <> 0 AND 1 / n > 0`.
//! DataFusion computes both sides for all rows, and makes a boolean `CASE` into these.

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{merge_schema, split_conjunction_owned};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, when};

use crate::functions::own::{digest_of, nodes};

/// A guard is computed twice, so each in a chain doubles it.
const MAX_GUARD_NODES: usize = 500;

/// For a node of an optimised plan.
pub(super) fn keep(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let (schema, names) = (merge_schema(&plan.inputs()), NamePreserver::new(&plan));
    let within = |expr: Expr| {
        expr.transform_up(|expr| match expr {
            Expr::BinaryExpr(BinaryExpr {
                left,
                op: op @ (Operator::And | Operator::Or),
                right,
            }) if needs_guard(&left, &right, &schema) => {
                let is_open = if op == Operator::And {
                    left.clone().is_not_false()
                } else {
                    left.clone().is_not_true()
                };
                Ok(Transformed::yes(Expr::BinaryExpr(BinaryExpr::new(
                    left,
                    op,
                    when(is_open, *right).end()?.into(),
                ))))
            }
            other => Ok(Transformed::no(other)),
        })
    };
    // A filter has no use for a row on which one of its conditions is NULL.
    let in_turn = |all: Option<Expr>, next: Expr| match (all, within(next).data()?) {
        (Some(all), next) if needs_guard(&all, &next, &schema) => {
            when(all.clone(), next).end().map(|it| Some(all.and(it)))
        }
        (all, next) => Ok(Some(all.into_iter().rfold(next, |next, all| all.and(next)))),
    };
    match &plan {
        LogicalPlan::TableScan(_) => Ok(Transformed::no(plan)),
        LogicalPlan::Filter(filter) if may_fail(&filter.predicate, &schema) => plan
            .map_expressions(|expr| {
                Ok(Transformed::yes(
                    split_conjunction_owned(expr.clone())
                        .into_iter()
                        .try_fold(None, in_turn)?
                        .unwrap_or(expr),
                ))
            }),
        _ => plan.map_expressions(|expr| {
            let name = names.save(&expr);
            Ok(within(expr)?.update_data(|it| name.restore(it)))
        }),
    }
}

fn needs_guard(guard: &Expr, expr: &Expr, schema: &DFSchema) -> bool {
    may_fail(expr, schema) && !guard.is_volatile() && nodes(guard) <= MAX_GUARD_NODES
}

/// In the ways that people guard against.
fn may_fail(expr: &Expr, schema: &DFSchema) -> bool {
    let fails = |expr: &Expr| {
        Ok(match expr {
            Expr::BinaryExpr(it) => {
                matches!(it.op, Operator::Divide | Operator::Modulo)
                    && it.right.as_literal().is_none()
            }
            Expr::Cast(it) => {
                it.expr.get_type(schema).is_ok_and(|it| it.is_string())
                    && !it.field.data_type().is_string()
            }
            other => digest_of(other).is_some(),
        })
    };
    expr.exists(fails).unwrap_or(false)
}
