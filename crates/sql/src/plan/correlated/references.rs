//! Finds and replaces what a subquery refers to outside itself.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, DFSchemaRef, Result};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, LogicalPlan, Subquery};

type Replace<'a> = &'a mut dyn FnMut(Column) -> Column;

pub(super) fn subquery_of(expr: &mut Expr) -> Option<&mut Subquery> {
    match expr {
        Expr::Exists(it) => Some(&mut it.subquery),
        Expr::InSubquery(it) => Some(&mut it.subquery),
        Expr::SetComparison(it) => Some(&mut it.subquery),
        Expr::ScalarSubquery(it) => Some(it),
        _ => None,
    }
}

/// Whether the right side of a join may refer to the left.
pub(super) fn is_lateral(right: &LogicalPlan) -> bool {
    match right {
        LogicalPlan::Subquery(_) => true,
        LogicalPlan::SubqueryAlias(_) | LogicalPlan::Join(_) => {
            right.inputs().into_iter().any(is_lateral)
        }
        _ => false,
    }
}

/// The outer columns that `plan` refers to.
pub(super) fn free_in(plan: &LogicalPlan) -> Result<Vec<Column>> {
    let mut found = Vec::new();
    in_plan(plan.clone(), &[], &mut |it| {
        if !found.contains(&it) {
            found.push(it.clone());
        }
        it
    })?;
    Ok(found)
}

pub(super) fn is_correlated(plan: &LogicalPlan) -> Result<bool> {
    Ok(!free_in(plan)?.is_empty())
}

/// Replaces the outer references in all of `plan`, but for those to the columns of `bound`.
pub(super) fn in_plan(
    plan: LogicalPlan,
    bound: &[DFSchemaRef],
    replace: Replace,
) -> Result<LogicalPlan> {
    let plan = in_node(plan, bound, replace)?;
    let left = match &plan {
        LogicalPlan::Join(it) if is_lateral(&it.right) => Some(it.left.schema().clone()),
        _ => None,
    };
    let (mut bound, mut left) = (bound.to_vec(), left);
    plan.map_children(|input| {
        let input = in_plan(input, &bound, replace)?;
        bound.extend(left.take());
        Ok(Transformed::yes(input))
    })
    .data()
}

/// The same, in the top node alone. Outside any subquery, the replacement is a column of its input.
pub(super) fn in_node(
    plan: LogicalPlan,
    bound: &[DFSchemaRef],
    replace: Replace,
) -> Result<LogicalPlan> {
    let inputs = plan.inputs().into_iter().map(|it| it.schema().clone());
    let within: Vec<_> = bound.iter().cloned().chain(inputs).collect();
    let mut rewrite = |mut expr| {
        if let Some(nested) = subquery_of(&mut expr) {
            let rows = in_plan(nested.subquery.as_ref().clone(), &within, replace)?;
            (nested.outer_ref_columns, nested.subquery) =
                (rows.all_out_ref_exprs(), Arc::new(rows));
        }
        Ok(Transformed::yes(match expr {
            Expr::OuterReferenceColumn(_, it) if bound.is_empty() => Expr::Column(replace(it)),
            Expr::OuterReferenceColumn(field, it)
                if !bound.iter().any(|own| own.has_column(&it)) =>
            {
                Expr::OuterReferenceColumn(field, replace(it))
            }
            other => other,
        }))
    };
    let names = NamePreserver::new(&plan);
    plan.map_expressions(|expr| {
        let name = names.save(&expr);
        Ok(expr.transform_up(&mut rewrite)?.update_data(|it| name.restore(it)))
    })
    .data()
}
