//! DataFusion moves a filter that reads no column below any node of ours. `random() < 0.5` would then
//! sample what goes into a session, a hop or an `ASOF` join, and not what comes out.

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::dependencies::Rule;

/// The rule that moves filters down, but for a volatile one right above such a node.
#[derive(Debug)]
pub(super) struct KeptAbove(pub Rule);

/// The rule first joins a filter with those right below it.
fn is_held(plan: &LogicalPlan, is_volatile: bool) -> bool {
    match plan {
        LogicalPlan::Filter(it) => is_held(&it.input, is_volatile || it.predicate.is_volatile()),
        other => is_volatile && matches!(other, LogicalPlan::Extension(_)),
    }
}

impl OptimizerRule for KeptAbove {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.0.apply_order()
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        match is_held(&plan, false) {
            true => Ok(Transformed::no(plan)),
            false => self.0.rewrite(plan, config),
        }
    }
}
