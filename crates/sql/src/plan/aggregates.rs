//! Mends aggregates, and `DISTINCT`.

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result};
use datafusion::functions::math::expr_fn::random;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{
    Aggregate, Distinct, Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, Projection,
    SortExpr, ident, lit, when,
};
use itertools::Itertools;

use super::Mode;
use crate::functions::afresh;

/// For an optimised plan. Some accumulators panic on an order that has a key twice, and some let a
/// row pass whose `FILTER` is NULL. A stream sees to the second for itself.
pub(super) fn mend(plan: LogicalPlan, mode: Mode) -> Result<LogicalPlan> {
    let mend = |mut expr: Expr| {
        let Expr::AggregateFunction(call) = &mut expr else { return Ok(Transformed::no(expr)) };
        call.params.order_by = each_key_once(&call.params.order_by);
        if mode == Mode::Batch {
            call.params.filter = call.params.filter.take().map(|it| it.is_true().into());
        }
        Ok(Transformed::yes(expr))
    };
    plan.transform_up_with_subqueries(|plan| {
        let LogicalPlan::Aggregate(_) = plan else { return afresh::where_needed(plan) };
        let names = NamePreserver::new(&plan);
        plan.map_expressions(|expr| {
            let name = names.save(&expr);
            Ok(expr.transform_up(mend)?.update_data(|it| name.restore(it)))
        })
    })
    .data()
}

/// For a batch's optimised plan. DataFusion takes a key that is sorted or constant to stay so, though
/// some grouping sets make it NULL. It can't see through a choice that seems to be random.
pub(super) fn hide_grouping_keys(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let mut it = match plan {
        LogicalPlan::Aggregate(it) if matches!(it.group_expr[..], [Expr::GroupingSet(_)]) => it,
        other => return Ok(Transformed::no(other)),
    };
    let keys = it.group_expr[0].column_refs();
    let hide = |column: Column| {
        let value = Expr::Column(column.clone());
        if !keys.contains(&column) {
            return Ok(value);
        }
        let hidden = when(random().lt(lit(1.0)), value.clone()).otherwise(value)?;
        Ok(hidden.alias_qualified(column.relation, column.name))
    };
    let values = it.input.schema().columns().into_iter().map(hide).collect::<Result<_>>()?;
    it.input = LogicalPlan::Projection(Projection::try_new(values, it.input)?).into();
    Ok(Transformed::yes(LogicalPlan::Aggregate(it)))
}

fn each_key_once(order: &[SortExpr]) -> Vec<SortExpr> {
    order.iter().unique_by(|it| it.expr.clone().unalias()).cloned().collect()
}

/// Makes `DISTINCT` an aggregate. DataFusion would drop it above the keys of a `GROUP BY`, though a join
/// or an `UNNEST` has repeated them. Makes `DISTINCT ON` a filter on a row's number.
pub(super) fn spell_out_distinct(plan: LogicalPlan, mode: Mode) -> Result<LogicalPlan> {
    const PLACE: &str = "(place among equals)";
    // Only a limit sees the order of a stream's rows.
    let mut needs_order = mode == Mode::Batch;
    plan.apply_with_subqueries(|it| {
        needs_order |= matches!(it, LogicalPlan::Limit(_));
        Ok(TreeNodeRecursion::Continue)
    })?;
    plan.transform_up_with_subqueries(|plan| {
        let it = match plan {
            LogicalPlan::Distinct(Distinct::On(it)) => it,
            LogicalPlan::Distinct(Distinct::All(rows)) if !rows.schema().fields().is_empty() => {
                let keys = rows.schema().columns().into_iter().map(Expr::Column).collect();
                let groups = Aggregate::try_new(rows, keys, Vec::new())?;
                return Ok(Transformed::yes(LogicalPlan::Aggregate(groups)));
            }
            other => return Ok(Transformed::no(other)),
        };
        let order = each_key_once(&it.sort_expr.unwrap_or_default());
        let place = row_number().partition_by(it.on_expr).order_by(order.clone()).build()?;
        let mut first = LogicalPlanBuilder::from(it.input)
            .window([place.alias(PLACE)])?
            .filter(ident(PLACE).eq(lit(1_u64)))?;
        if needs_order && !order.is_empty() {
            first = first.sort(order)?;
        }
        let values = it.select_expr.into_iter().zip(it.schema.iter());
        let values = values.map(|(value, (table, field))| {
            value.unalias().alias_qualified(table.cloned(), field.name())
        });
        first.project(values)?.build().map(Transformed::yes)
    })
    .data()
}
