//! DataFusion moves a filter that reads no column below any node that doesn't compute one of its
//! columns. `random() < 0.5` would then sample what goes into an aggregate, a window or an `UNNEST`,
//! and not what comes out.

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::LogicalPlan;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::dependencies::Rule;
use crate::functions::is_random;

/// The rule that moves filters down, but for a random one right above such a node.
#[derive(Debug)]
pub(super) struct KeptAbove(pub Rule);

/// The rule first joins a filter with those right below it.
fn is_held(plan: &LogicalPlan, samples: bool) -> bool {
    use LogicalPlan::{Aggregate, Distinct, Extension, Filter, Unnest, Window};
    match plan {
        Filter(it) => is_held(
            &it.input,
            samples || split_conjunction(&it.predicate).into_iter().any(is_random),
        ),
        Aggregate(_) | Distinct(_) | Extension(_) | Unnest(_) | Window(_) => samples,
        _ => false,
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
