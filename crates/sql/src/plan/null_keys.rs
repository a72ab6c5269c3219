//! Joins on `IS NOT DISTINCT FROM`. DataFusion keeps one flag for whether NULL matches NULL in all of
//! a join's keys, and then moves keys from join to join. So such a key is written with `=`.

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::logical_expr::type_coercion::binary::comparison_coercion;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, lit};

pub(super) fn as_equalities(plan: LogicalPlan) -> Result<LogicalPlan> {
    plan.transform_up_with_subqueries(|plan| {
        if !matches!(plan, LogicalPlan::Filter(_) | LogicalPlan::Join(_)) {
            return Ok(Transformed::no(plan));
        }
        let input = merge_schema(&plan.inputs());
        plan.map_expressions(|expr| {
            expr.transform_up(|expr| {
                Ok(equalities(&expr, &input).map_or(Transformed::no(expr), Transformed::yes))
            })
        })
    })
    .data()
}

fn equalities(expr: &Expr, input: &DFSchema) -> Option<Expr> {
    let Expr::BinaryExpr(BinaryExpr { left, op: Operator::IsNotDistinctFrom, right }) = expr else {
        return None;
    };
    let varies = |it: &Expr| it.any_column_refs() || it.contains_outer();
    if !(varies(left) && varies(right)) || expr.is_volatile() {
        return None;
    }
    let common = comparison_coercion(&left.get_type(input).ok()?, &right.get_type(input).ok()?)?;
    let filler = ScalarValue::new_default(&common).ok().filter(|_| !common.is_nested())?;
    let filled = |it: &Expr| {
        Some(coalesce(vec![it.clone().cast_to(&common, input).ok()?, lit(filler.clone())]))
    };
    let is_null = |it: &Expr| it.clone().is_null();
    Some(filled(left)?.eq(filled(right)?).and(is_null(left).eq(is_null(right))))
}
