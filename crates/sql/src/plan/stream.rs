//! A stream's plan: subqueries become joins, and only the rules that are sound on a stream are run.

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{Optimizer, OptimizerContext};

use super::{Mode, aggregates, dependencies};
use crate::current::{narrow, remove_fences};

/// The others fold the clock, or make plans that only a batch engine gains by.
pub(super) const RULES: [&str; 16] = [
    "rewrite_set_comparison",
    "optimize_unions",
    "simplify_expressions",
    "replace_distinct_aggregate",
    "eliminate_join",
    "decorrelate_predicate_subquery",
    "scalar_subquery_to_join",
    "extract_equijoin_predicate",
    "eliminate_duplicated_expr",
    "eliminate_filter",
    "eliminate_cross_join",
    "propagate_empty_relation",
    "eliminate_outer_join",
    "push_down_filter",
    "common_sub_expression_eliminate",
    "optimize_projections",
];

pub(super) fn optimize(
    plan: LogicalPlan,
    rules: &[&str],
    options: &ConfigOptions,
) -> Result<LogicalPlan> {
    let optimizer = Optimizer::with_rules(dependencies::rules(|it| rules.contains(&it)));
    let config = OptimizerContext::new_with_config_options(options.clone().into())
        .without_query_execution_start_time();
    let narrowed = optimizer.optimize(plan, &config, |_, _| {})?.transform_up(narrow)?;
    let pruning = Optimizer::with_rules(dependencies::rules(|it| it == "optimize_projections"));
    let plan = match narrowed.transformed {
        true => pruning.optimize(narrowed.data, &config, |_, _| {})?,
        false => narrowed.data,
    };
    remove_fences(aggregates::mend(plan, Mode::Stream)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_exists() {
        let all = Optimizer::new().rules;
        for name in RULES {
            assert!(all.iter().any(|rule| rule.name() == name), "{name}");
        }
    }
}
