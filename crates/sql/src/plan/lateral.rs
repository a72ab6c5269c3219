//! `FROM t, UNNEST(t.list)` plans as a join with a correlated subquery, which DataFusion can't run.
//! That subquery reads no table, so it is rebuilt here on top of the join's left side.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, Result, TableReference};
use datafusion::logical_expr::{
    Expr, Join, JoinType, LogicalPlan, LogicalPlanBuilder, Projection, lit,
};

use crate::error::{external, not_built};

pub(super) fn flatten(plan: LogicalPlan) -> Result<LogicalPlan> {
    plan.transform_up_with_subqueries(|plan| match &plan {
        LogicalPlan::Join(join) if is_lateral_unnest(&join.right, false, false) => {
            flatten_join(join).map(Transformed::yes)
        }
        _ => Ok(Transformed::no(plan)),
    })
    .data()
}

fn is_lateral_unnest(plan: &LogicalPlan, lateral: bool, unnests: bool) -> bool {
    match plan {
        LogicalPlan::Subquery(it) => is_lateral_unnest(&it.subquery, true, unnests),
        LogicalPlan::Unnest(it) => is_lateral_unnest(&it.input, lateral, true),
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) => {
            is_lateral_unnest(plan.inputs()[0], lateral, unnests)
        }
        LogicalPlan::EmptyRelation(it) => it.produce_one_row && lateral && unnests,
        _ => false,
    }
}

fn flatten_join(join: &Join) -> Result<LogicalPlan> {
    if join.join_type != JoinType::Inner {
        let help =
            "use CROSS JOIN, with `CASE WHEN cardinality(list) > 0 THEN list ELSE [NULL] END`";
        return Err(external(not_built("an outer join with UNNEST").with_help(help)));
    }
    let left = Left(&join.left);
    let plan = left.graft(&join.right)?;
    let restored = left
        .columns()
        .map(|(hidden, it)| Expr::Column(hidden).alias_qualified(it.relation, it.name));
    let values =
        restored.chain(join.right.schema().columns().into_iter().map(Expr::Column)).collect();
    let plan = LogicalPlan::Projection(Projection::try_new(values, Arc::new(plan))?);
    let keys = join.on.iter().map(|(left, right)| left.clone().eq(right.clone()));
    let condition = keys.chain(join.filter.clone()).reduce(Expr::and);
    LogicalPlanBuilder::new(plan).filter(condition.unwrap_or(lit(true)))?.build()
}

/// The left side's columns travel through the subquery under names that can't clash with its own.
struct Left<'a>(&'a LogicalPlan);

impl Left<'_> {
    /// Each column's hidden name, and its own.
    fn columns(&self) -> impl Iterator<Item = (Column, Column)> + use<> {
        let columns = self.0.schema().columns().into_iter().enumerate();
        columns.map(|(index, column)| (Column::from_name(format!("__left_{index}")), column))
    }

    fn bind(&self, expr: &Expr) -> Result<Expr> {
        let bound = expr.clone().transform(|expr| match &expr {
            Expr::OuterReferenceColumn(_, outer) => {
                Ok(match self.columns().find(|it| it.1 == *outer) {
                    Some((hidden, _)) => Transformed::yes(Expr::Column(hidden)),
                    None => Transformed::no(expr),
                })
            }
            _ => Ok(Transformed::no(expr)),
        });
        bound.data()
    }

    /// `plan`'s columns, after the hidden ones, for each row of the left side.
    fn graft(&self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        let project = |input: LogicalPlan, values: Vec<Expr>| {
            let hidden = self.columns().map(|(hidden, _)| Expr::Column(hidden));
            let named =
                values.into_iter().zip(plan.schema().iter()).map(|(value, (table, field))| {
                    value.unalias().alias_qualified(table.cloned(), field.name())
                });
            Projection::try_new(hidden.chain(named).collect(), Arc::new(input))
                .map(LogicalPlan::Projection)
        };
        match plan {
            LogicalPlan::Subquery(it) => self.graft(&it.subquery),
            LogicalPlan::Projection(it) => project(
                self.graft(&it.input)?,
                it.expr.iter().map(|it| self.bind(it)).collect::<Result<_>>()?,
            ),
            LogicalPlan::SubqueryAlias(it) => project(
                self.graft(&it.input)?,
                it.input.schema().columns().into_iter().map(Expr::Column).collect(),
            ),
            LogicalPlan::Filter(it) => LogicalPlanBuilder::new(self.graft(&it.input)?)
                .filter(self.bind(&it.predicate)?)?
                .build(),
            LogicalPlan::Unnest(it) => LogicalPlanBuilder::new(self.graft(&it.input)?)
                .unnest_columns_with_options(it.exec_columns.clone(), it.options.clone())?
                .build(),
            _ => {
                let hide = |(hidden, it): (Column, Column)| {
                    Expr::Column(it).alias_qualified(None::<TableReference>, hidden.name)
                };
                let hidden = self.columns().map(hide).collect();
                Projection::try_new(hidden, Arc::new(self.0.clone())).map(LogicalPlan::Projection)
            }
        }
    }
}
