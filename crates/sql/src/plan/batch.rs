//! A batch query's plan: Freshet's own nodes are expanded, and DataFusion optimises the rest.

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, Limit, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::optimizer::Optimizer;

use super::{Mode, aggregates, dependencies};
use crate::asof::AsofNode;
use crate::changes::ChangesNode;
use crate::current::remove_fences;
use crate::functions::in_order;
use crate::session::SessionNode;
use crate::window::WindowNode;

pub(super) fn optimize(mut plan: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    plan = super::subqueries::spell_out_nulls(plan, Mode::Batch)?;
    plan = aggregates::spell_out_distinct(plan, Mode::Batch)?;
    plan = super::null_keys::as_equalities(plan)?;
    plan = plan.transform_up_with_subqueries(end_offset).data()?;
    let search = plan.apply_with_subqueries(|plan| {
        Ok(AsofNode::of(plan).map_or(TreeNodeRecursion::Continue, |_| TreeNodeRecursion::Stop))
    });
    // An ASOF join packs its right side into a struct, whose fields can't be coerced or pruned.
    if search? == TreeNodeRecursion::Stop {
        plan = state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {})?;
        let pruning = Optimizer::with_rules(dependencies::rules(|it| it == "optimize_projections"));
        plan = pruning.optimize(plan, state, |_, _| {})?;
    }
    let plan = plan.transform_up_with_subqueries(expand).data()?;
    let search = plan.apply_with_subqueries(|plan| match plan {
        LogicalPlan::Unnest(_) => Ok(TreeNodeRecursion::Stop),
        _ => Ok(TreeNodeRecursion::Continue),
    });
    // DataFusion fails when it moves the reading of a field below an UNNEST.
    let mut state = state.clone();
    state.config_mut().options_mut().optimizer.enable_leaf_expression_pushdown =
        search? != TreeNodeRecursion::Stop;
    let plan = state.optimize(&plan)?;
    let plan = aggregates::mend(plan, Mode::Batch)?;
    let in_order = |plan: LogicalPlan| plan.map_expressions(|it| it.transform_up(in_order::keep));
    let plan = plan.transform_up_with_subqueries(in_order).data()?;
    let plan = plan.transform_up_with_subqueries(aggregates::hide_grouping_keys).data()?;
    remove_fences(plan)?.transform_up_with_subqueries(super::guards::keep).data()
}

/// Given an `OFFSET` without a `LIMIT`, DataFusion applies it again at each limit below it, and moves
/// sorts across it.
fn end_offset(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    Ok(match plan {
        LogicalPlan::Limit(it) if it.fetch.is_none() => {
            let fetch = Some(lit(i64::MAX / 4).into());
            Transformed::yes(LogicalPlan::Limit(Limit { fetch, ..it }))
        }
        other => Transformed::no(other),
    })
}

fn expand(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let timed = |input: &LogicalPlan, time: &Expr| {
        LogicalPlanBuilder::new(input.clone()).filter(time.clone().is_not_null())?.build()
    };
    let expanded = match &plan {
        it if let Some(node) = WindowNode::of(it) => {
            node.expand(timed(&node.input, &node.time)?, &node.windows)
        }
        it if let Some(node) = SessionNode::of(it) => node.expand(),
        it if let Some(node) = AsofNode::of(it) => node.expand(),
        it if let Some(node) = ChangesNode::of(it) => node.expand(),
        _ => return Ok(Transformed::no(plan)),
    };
    expanded.map(Transformed::yes)
}
