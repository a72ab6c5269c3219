//! DataFusion moves a filter that reads no column below any node that doesn't compute one of its
//! columns. `random() < 0.5` would then sample what goes into an aggregate, a window or an `UNNEST`,
//! and not what comes out. And a filter that is false would empty the input of an aggregate over all
//! rows, which still gives a row.
//!
//! It also copies a projection's expressions into a filter that passes it, which may double that at each step.

use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, LogicalPlan};

use crate::functions::is_random;
use crate::functions::own::nodes;

const MAX_COPIED_NODES: usize = 20_000;

/// Whether it is a filter that must stay where it is. The rule that moves filters first joins one with those right below it.
pub(super) fn is_held(mut plan: &LogicalPlan) -> bool {
    use LogicalPlan::{Aggregate, Distinct, Extension, Filter, Projection, Unnest, Window};
    let mut conditions = Vec::new();
    while let Filter(filter) = plan {
        conditions.extend(split_conjunction(&filter.predicate));
        plan = &filter.input;
    }
    let samples = conditions.iter().any(|it| is_random(it));
    match plan {
        Aggregate(it) if matches!(it.group_expr[..], [] | [Expr::GroupingSet(_), ..]) => {
            samples || conditions.iter().any(|it| !it.any_column_refs())
        }
        Aggregate(_) | Distinct(_) | Extension(_) | Unnest(_) | Window(_) => samples,
        Projection(it) => {
            let uses = conditions.iter().flat_map(|it| it.column_refs_counts());
            let copied = uses.filter_map(|(column, times)| {
                Some(times * (nodes(&it.expr[it.schema.maybe_index_of_column(column)?]) - 1))
            });
            copied.sum::<usize>() > MAX_COPIED_NODES
        }
        _ => false,
    }
}
