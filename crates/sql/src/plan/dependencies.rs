//! DataFusion drops a key of a `GROUP BY` or an `ORDER BY` that it takes another to determine. What it
//! knows of that is wrong past a computed column, an outer join or an `UNNEST`, so it is made to forget.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{FunctionalDependencies, Result};
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{Optimizer, OptimizerConfig, OptimizerRule};

use super::columnless::is_held;
use super::gated::gated;

pub(super) type Rule = Arc<dyn OptimizerRule + Send + Sync>;

/// DataFusion's rules of the `wanted` names, in its order.
pub(super) fn rules(wanted: impl Fn(&str) -> bool) -> Vec<Rule> {
    let mut rules = Vec::<Rule>::new();
    for rule in Optimizer::new().rules.into_iter().filter(|it| wanted(it.name())) {
        if matches!(rule.name(), "eliminate_duplicated_expr" | "optimize_projections") {
            rules.push(Arc::new(Forget));
        }
        let is_pushing = rule.name() == "push_down_filter";
        rules.push(if is_pushing { gated(rule, |it| Ok(!is_held(it))) } else { rule });
    }
    rules
}

#[derive(Debug)]
struct Forget;

impl OptimizerRule for Forget {
    fn name(&self) -> &str {
        "forget_dependencies"
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        plan.transform_up_with_subqueries(|mut plan| {
            let schema = match &mut plan {
                LogicalPlan::Projection(it) => &mut it.schema,
                LogicalPlan::Aggregate(it) => &mut it.schema,
                LogicalPlan::Window(it) => &mut it.schema,
                LogicalPlan::SubqueryAlias(it) => &mut it.schema,
                LogicalPlan::Join(it) => &mut it.schema,
                LogicalPlan::Union(it) => &mut it.schema,
                LogicalPlan::Unnest(it) => &mut it.schema,
                _ => return Ok(Transformed::no(plan)),
            };
            let has_any = !schema.functional_dependencies().is_empty();
            if has_any {
                let none = FunctionalDependencies::empty();
                *schema = Arc::new(schema.as_ref().clone().with_functional_dependencies(none)?);
            }
            Ok(Transformed::new_transformed(plan, has_any))
        })
    }
}
