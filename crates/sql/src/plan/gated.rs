//! An optimiser's rule behind a guard, which may hold it back or end the planning.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::dependencies::Rule;

/// The rule, for the plans that `admits` lets through. That sees each node, unless the rule walks the plan by itself.
pub(super) fn gated(
    rule: Rule,
    admits: impl Fn(&LogicalPlan) -> Result<bool> + Send + Sync + 'static,
) -> Rule {
    Arc::new(Gated { rule, admits })
}

struct Gated<F> {
    rule: Rule,
    admits: F,
}

impl<F: Fn(&LogicalPlan) -> Result<bool>> OptimizerRule for Gated<F> {
    fn name(&self) -> &str {
        self.rule.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.rule.apply_order()
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        match (self.admits)(&plan)? {
            true => self.rule.rewrite(plan, config),
            false => Ok(Transformed::no(plan)),
        }
    }
}

impl<F> fmt::Debug for Gated<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.rule, f)
    }
}
