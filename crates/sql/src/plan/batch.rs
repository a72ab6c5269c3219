//! A batch query's plan: Freshet's own nodes are expanded, and DataFusion optimises the rest.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::optimizer::Optimizer;
use datafusion::optimizer::optimize_projections::OptimizeProjections;

use crate::asof::AsofNode;
use crate::changes::ChangesNode;
use crate::current::fences_to_limits;
use crate::functions::in_order;
use crate::session::SessionNode;
use crate::window::WindowNode;
use crate::zoned::ZonedNode;

pub(super) fn optimize(mut plan: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    plan = super::subqueries::spell_out_nulls(plan, false)?;
    let search = plan.apply_with_subqueries(|plan| {
        Ok(AsofNode::of(plan).map_or(TreeNodeRecursion::Continue, |_| TreeNodeRecursion::Stop))
    });
    // An ASOF join packs its right side into a struct, whose fields can't be coerced or pruned.
    if search? == TreeNodeRecursion::Stop {
        plan = state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {})?;
        let pruning = Optimizer::with_rules(vec![Arc::new(OptimizeProjections::new())]);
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
    let in_order = |plan: LogicalPlan| plan.map_expressions(|it| it.transform_up(in_order::keep));
    fences_to_limits(plan.transform_up_with_subqueries(in_order).data()?)
}

fn expand(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let timed = |input: &LogicalPlan, time: &Expr| {
        LogicalPlanBuilder::new(input.clone()).filter(time.clone().is_not_null())?.build()
    };
    let expanded = match &plan {
        it if let Some(node) = WindowNode::of(it) => {
            node.expand(timed(&node.input, &node.time)?, node.window)
        }
        it if let Some(node) = ZonedNode::of(it) => node.expand(timed(&node.input, &node.time)?),
        it if let Some(node) = SessionNode::of(it) => node.expand(),
        it if let Some(node) = AsofNode::of(it) => node.expand(),
        it if let Some(node) = ChangesNode::of(it) => node.expand(),
        _ => return Ok(Transformed::no(plan)),
    };
    expanded.map(Transformed::yes)
}
