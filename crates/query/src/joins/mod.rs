//! Puts the joins of lake tables in a good order. DataFusion joins them as they are written.
//!
//! Inner joins that follow each other are taken apart into a [`Cluster`], and put together again from
//! the smallest result on. Every join gets its smaller side on the left, which is the one held in memory.

mod cluster;
mod estimate;
mod once;
mod reduce;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, Join, JoinType, LogicalPlan, Projection};
use tokio::runtime::Handle;

use self::cluster::Cluster;
use self::estimate::estimate;
pub(crate) use self::once::{Once, guard};
use crate::lake::LakeTable;

/// Estimates take time in the square of a plan's size.
const MAX_NODES: usize = 400;

pub(crate) struct Ordered {
    pub plan: LogicalPlan,
    /// The most rows that one join is expected to hold.
    pub largest_side: f64,
    /// Whether it may be run again, with joins that sort. A source's rejects would be counted twice.
    pub can_sort: bool,
}

/// `None` unless there are joins, and all of them can be judged. Blocks.
pub(crate) fn order(plan: &LogicalPlan, runtime: &Handle) -> Option<Ordered> {
    let (mut nodes, mut joins) = (0, 0);
    let count = |it: &LogicalPlan| {
        (nodes, joins) = (nodes + 1, joins + usize::from(matches!(it, LogicalPlan::Join(_))));
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(count).ok().filter(|_| joins > 0 && nodes <= MAX_NODES)?;
    let (plan, mut largest_side) = (arrange(plan.clone(), runtime).ok()?, 0.0f64);
    let mut can_sort = true;
    let measure = |it: &LogicalPlan| {
        can_sort &= match it {
            LogicalPlan::Join(join) => !join.null_aware,
            LogicalPlan::TableScan(scan) => LakeTable::of(scan).is_some(),
            _ => true,
        };
        if let LogicalPlan::Join(join) = it {
            largest_side =
                largest_side.max(estimate(&join.left, runtime).ok_or_else(unknown)?.rows);
        }
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(measure).ok()?;
    Some(Ordered { plan, largest_side, can_sort })
}

fn unknown() -> datafusion::common::DataFusionError {
    datafusion::common::plan_datafusion_err!("a join can't be judged")
}

fn arrange(plan: LogicalPlan, runtime: &Handle) -> Result<LogicalPlan> {
    let arranged = plan.transform_down_with_subqueries(|plan| {
        let LogicalPlan::Join(join) = &plan else { return Ok(Transformed::no(plan)) };
        let new = match Cluster::of(&plan, runtime)? {
            cluster if cluster.leaves.len() > 1 => cluster.assemble(plan.schema(), runtime)?,
            _ => orient(join, runtime)?,
        };
        let same = Projection::try_new(
            plan.schema().columns().into_iter().map(Expr::Column).collect(),
            new.into(),
        )?;
        Ok(Transformed::new(LogicalPlan::Projection(same), true, TreeNodeRecursion::Jump))
    });
    Ok(arranged?.data)
}

/// For a join that keeps its place.
fn orient(join: &Join, runtime: &Handle) -> Result<LogicalPlan> {
    let side = |it: &LogicalPlan| {
        let plan = arrange(it.clone(), runtime)?;
        Ok::<_, datafusion::common::DataFusionError>((
            estimate(&plan, runtime).ok_or_else(unknown)?.rows,
            plan,
        ))
    };
    let (mut left, mut right, mut join) = (side(&join.left)?, side(&join.right)?, join.clone());
    let is_mark = matches!(join.join_type, JoinType::LeftMark | JoinType::RightMark);
    let can_swap = !join.null_aware && (join.on.is_empty() || !is_mark);
    if can_swap && right.0 < left.0 {
        (left, right, join.join_type) = (right, left, join.join_type.swap());
        join.on.iter_mut().for_each(|it| std::mem::swap(&mut it.0, &mut it.1));
    }
    let Join { on, filter, join_type, join_constraint, null_equality, null_aware, .. } = join;
    Join::try_new(
        left.1.into(),
        right.1.into(),
        on,
        filter,
        join_type,
        join_constraint,
        null_equality,
        null_aware,
    )
    .map(LogicalPlan::Join)
}
