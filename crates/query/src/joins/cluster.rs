//! Inner joins as a set of inputs and a set of conditions, in no order.

use std::collections::HashSet;

use datafusion::common::{Column, DFSchema, NullEquality, Result};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Join, JoinConstraint, JoinType, LogicalPlan, Projection};
use itertools::Itertools;
use tokio::runtime::Handle;

use super::estimate::{Estimate, Side, estimate, matches};
use super::{arrange, reduce, unknown};

#[derive(Default)]
pub(super) struct Cluster {
    pub leaves: Vec<LogicalPlan>,
    pub equalities: Vec<(Expr, Expr)>,
    others: Vec<Expr>,
}

/// Whether these have all the columns that `expr` reads.
pub(super) fn is_over(expr: &Expr, schemas: &[&DFSchema]) -> bool {
    expr.column_refs().into_iter().all(|it| schemas.iter().any(|own| has(own, it)))
}

/// By its whole name, as an optimised plan has it.
fn has(schema: &DFSchema, column: &Column) -> bool {
    schema
        .iter()
        .any(|(table, field)| table == column.relation.as_ref() && *field.name() == column.name)
}

fn can_move(join: &Join) -> bool {
    let conditions = join.on.iter().flat_map(|it| [&it.0, &it.1]).chain(&join.filter);
    join.null_equality == NullEquality::NullEqualsNothing
        && !join.null_aware
        && !{ conditions }.any(Expr::is_volatile)
}

/// The conditions under which two inputs would be joined.
struct Pairing {
    on: Vec<(Expr, Expr)>,
    filter: Vec<Expr>,
}

impl Cluster {
    pub fn of(plan: &LogicalPlan, runtime: &Handle) -> Result<Self> {
        Ok(match plan {
            LogicalPlan::Join(join) if join.join_type == JoinType::Inner && can_move(join) => {
                let (mut all, right) =
                    (Self::of(&join.left, runtime)?, Self::of(&join.right, runtime)?);
                all.leaves.extend(right.leaves);
                all.equalities.extend(right.equalities.into_iter().chain(join.on.clone()));
                all.others.extend(
                    right
                        .others
                        .into_iter()
                        .chain(join.filter.iter().flat_map(split_conjunction).cloned()),
                );
                // A projection may have hidden a column whose name another input has too.
                match all.leaves.iter().flat_map(|it| it.schema().columns()).all_unique() {
                    true => all,
                    false => return Err(unknown()),
                }
            }
            LogicalPlan::Join(join) if let Some(all) = Self::with_semi_join(join, runtime)? => all,
            LogicalPlan::Projection(it)
                if it.expr.iter().all(|it| matches!(it, Expr::Column(_)))
                    && let all = Self::of(&it.input, runtime)?
                    && all.leaves.len() > 1 =>
            {
                all
            }
            _ => Self { leaves: vec![plan.clone()], ..Self::default() },
        })
    }

    /// A subquery that is small, and tests only one input, does so before that is joined.
    fn with_semi_join(join: &Join, runtime: &Handle) -> Result<Option<Self>> {
        let rows = |it| estimate(it, runtime).map(|it| it.rows).ok_or_else(unknown);
        if join.join_type != JoinType::LeftSemi
            || !can_move(join)
            || join.filter.is_some()
            || rows(&join.right)? >= rows(&join.left)?
        {
            return Ok(None);
        }
        let mut all = Self::of(&join.left, runtime)?;
        let is_tested =
            |it: &LogicalPlan| join.on.iter().all(|(key, _)| is_over(key, &[it.schema()]));
        let Some(at) = all.leaves.iter().position(is_tested).filter(|_| all.leaves.len() > 1)
        else {
            return Ok(None);
        };
        all.leaves[at] = self::join(
            all.leaves[at].clone(),
            (*join.right).clone(),
            JoinType::LeftSemi,
            join.on.clone(),
            None,
        )?;
        Ok(Some(all))
    }

    fn pairing(&self, left: &DFSchema, right: &DFSchema) -> Pairing {
        let mut pairing = Pairing {
            on: Vec::new(),
            filter: self.others.iter().filter(|it| is_over(it, &[left, right])).cloned().collect(),
        };
        for (one, other) in self.equalities.iter().cloned() {
            if is_over(&one, &[left]) && is_over(&other, &[right]) {
                pairing.on.push((one, other));
            } else if is_over(&other, &[left]) && is_over(&one, &[right]) {
                pairing.on.push((other, one));
            } else if is_over(&one, &[left, right]) && is_over(&other, &[left, right]) {
                pairing.filter.push(one.eq(other));
            }
        }
        pairing
    }

    /// It has at least the `wanted` columns.
    pub fn assemble(mut self, wanted: &DFSchema, runtime: &Handle) -> Result<LogicalPlan> {
        reduce::aggregates(&mut self, runtime)?;
        let judged =
            |plan: LogicalPlan| estimate(&plan, runtime).map(|it| (plan, it)).ok_or_else(unknown);
        let leaves = std::mem::take(&mut self.leaves)
            .into_iter()
            .map(|it| arrange(it, runtime).and_then(judged));
        let mut parts: Vec<(LogicalPlan, Estimate)> = leaves.try_collect()?;
        loop {
            let side = |at: usize| Side(&parts[at].1, parts[at].0.schema());
            let cost = |(left, right): (usize, usize)| {
                let pairing = self.pairing(side(left).1, side(right).1);
                let rows =
                    matches(side(left), side(right), &pairing.on, !pairing.filter.is_empty());
                ((pairing.on.is_empty(), rows), left, right, pairing)
            };
            let smaller_first = |(a, b): (usize, usize)| {
                if parts[b].1.rows < parts[a].1.rows { (b, a) } else { (a, b) }
            };
            let pairs = (0..parts.len()).tuple_combinations().map(smaller_first).map(cost);
            let Some((_, left, right, Pairing { on, filter })) =
                pairs.min_by(|a, b| a.0.0.cmp(&b.0.0).then(a.0.1.total_cmp(&b.0.1)))
            else {
                return parts.pop().map(|it| it.0).ok_or_else(unknown);
            };
            let joined = join(
                parts[left].0.clone(),
                parts[right].0.clone(),
                JoinType::Inner,
                on,
                conjunction(filter),
            )?;
            let is_open = |it: &Expr| !is_over(it, &[joined.schema()]);
            self.equalities.retain(|it| is_open(&it.0) || is_open(&it.1));
            self.others.retain(is_open);
            parts.remove(left.max(right));
            parts[left.min(right)] = judged(self.narrowed(joined, wanted)?)?;
        }
    }

    /// Without the columns that nothing reads any more.
    fn narrowed(&self, plan: LogicalPlan, wanted: &DFSchema) -> Result<LogicalPlan> {
        let conditions = self.equalities.iter().flat_map(|it| [&it.0, &it.1]).chain(&self.others);
        let (read, all) = (
            HashSet::<_>::from_iter(conditions.flat_map(Expr::column_refs)),
            plan.schema().columns(),
        );
        let mut kept = all.iter().filter(|it| read.contains(it) || has(wanted, it)).collect_vec();
        kept.extend(all.first().filter(|_| kept.is_empty()));
        Projection::try_new(kept.into_iter().cloned().map(Expr::Column).collect(), plan.into())
            .map(LogicalPlan::Projection)
    }
}

pub(super) fn join(
    left: LogicalPlan,
    right: LogicalPlan,
    kind: JoinType,
    on: Vec<(Expr, Expr)>,
    filter: Option<Expr>,
) -> Result<LogicalPlan> {
    Join::try_new(
        left.into(),
        right.into(),
        on,
        filter,
        kind,
        JoinConstraint::On,
        NullEquality::NullEqualsNothing,
        false,
    )
    .map(LogicalPlan::Join)
}
