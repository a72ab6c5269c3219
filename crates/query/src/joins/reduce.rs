//! Keeps an aggregate from computing groups that no row is going to be joined with, as that of a
//! correlated subquery would. Its input is first joined with the keys that are wanted.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, LogicalPlanBuilder};
use tokio::runtime::Handle;

use super::cluster::{Cluster, is_over, join};
use super::estimate::{Side, estimate};

/// The keys are computed a second time, which pays if they are so many times fewer than the groups,
/// and come from so many times fewer rows.
const GAIN: f64 = 5.0;

pub(super) fn aggregates(cluster: &mut Cluster, runtime: &Handle) -> Result<()> {
    let Cluster { leaves, equalities, .. } = cluster;
    for at in 0..leaves.len() {
        for (own, key) in equalities.iter().flat_map(|it| [(&it.0, &it.1), (&it.1, &it.0)]) {
            let (leaf, source) =
                (&leaves[at], leaves.iter().find(|it| is_over(key, &[it.schema()])));
            let Some(source) = source
                .filter(|it| *it != leaf && is_over(own, &[leaf.schema()]) && is_repeatable(it))
            else {
                continue;
            };
            let Some((groups, keys)) = estimate(leaf, runtime).zip(estimate(source, runtime))
            else {
                continue;
            };
            let domain = Side(&groups, leaf.schema())
                .values(own)
                .distinct
                .min(Side(&keys, source.schema()).values(key).distinct);
            if GAIN * keys.rows <= domain
                && GAIN * keys.read <= groups.read
                && let Some(reduced) = reduce(leaf, own, source, key)?
            {
                leaves[at] = reduced;
                break;
            }
        }
    }
    Ok(())
}

/// Whether it gives the same rows each time.
fn is_repeatable(plan: &LogicalPlan) -> bool {
    let varies = |it: &LogicalPlan| {
        let is_plain = matches!(
            it,
            LogicalPlan::TableScan(_)
                | LogicalPlan::Filter(_)
                | LogicalPlan::Projection(_)
                | LogicalPlan::SubqueryAlias(_)
                | LogicalPlan::Join(_)
        );
        let is_fixed = |it: &Expr| {
            !it.is_volatile()
                && it.exists(|it| Ok(matches!(it, Expr::ScalarSubquery(_)))).is_ok_and(|it| !it)
        };
        Ok(!is_plain || !it.expressions().iter().all(is_fixed))
    };
    plan.exists(varies).is_ok_and(|it| !it)
}

/// `None` unless `column` is a key of an aggregate in `plan`.
fn reduce(
    plan: &LogicalPlan,
    column: &Expr,
    source: &LogicalPlan,
    key: &Expr,
) -> Result<Option<LogicalPlan>> {
    let at = column.try_as_col().and_then(|it| plan.schema().maybe_index_of_column(it));
    let (Some(at), [input]) = (at, &plan.inputs()[..]) else { return Ok(None) };
    let mut new = plan.clone();
    let (slot, reduced) = match &mut new {
        LogicalPlan::Aggregate(it) if let Some(own @ Expr::Column(_)) = it.group_expr.get(at) => {
            let keys = LogicalPlanBuilder::from(source.clone())
                .project([key.clone().alias("key")])?
                .alias("(wanted)")?
                .build()?;
            let on = vec![(own.clone(), Expr::Column(keys.schema().columns().remove(0)))];
            (&mut it.input, Some(join((*input).clone(), keys, JoinType::LeftSemi, on, None)?))
        }
        LogicalPlan::Projection(it) => {
            (&mut it.input, reduce(input, &it.expr[at].clone().unalias(), source, key)?)
        }
        LogicalPlan::SubqueryAlias(it) => (
            &mut it.input,
            reduce(input, &input.schema().columns().remove(at).into(), source, key)?,
        ),
        LogicalPlan::Filter(it) => (&mut it.input, reduce(input, column, source, key)?),
        _ => return Ok(None),
    };
    Ok(reduced.map(|it| *slot = Arc::new(it)).map(|()| new))
}
