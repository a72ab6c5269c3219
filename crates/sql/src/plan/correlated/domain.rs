//! Computes a correlated plan for all the values that it refers to at once. Those, its *domain*, are
//! joined to it from below as *keys*, by which each node above then keeps its rows apart. The method is
//! Neumann and Kemper's, from "Unnesting Arbitrary Queries".

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, DataFusionError, JoinConstraint, JoinType, Result, ScalarValue};
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Aggregate, Distinct, Expr, ExprFunctionExt, FetchType, Join, Limit, LogicalPlan,
    LogicalPlanBuilder, Operator, SkipType, SortExpr, binary_expr, ident, lit,
};
use itertools::Itertools;

use super::Names;
use super::references::{in_node, in_plan, is_correlated, is_lateral};
use crate::error::{external, not_built};
use crate::functions::is_random;

pub(super) struct Domain<'a> {
    rows: LogicalPlan,
    referred: &'a [Column],
    names: &'a Names,
}

/// A plan's own columns, and a key for each column that it referred to.
pub(super) struct Keyed {
    pub plan: LogicalPlan,
    pub keys: Vec<Column>,
}

pub(super) fn refuse(what: &str) -> DataFusionError {
    external(not_built(format!("a correlated subquery {what}")).with_help("write it as a join"))
}

pub(super) fn exprs(columns: &[Column]) -> impl Iterator<Item = Expr> {
    columns.iter().cloned().map(Expr::Column)
}

pub(super) fn all_same(values: &[impl Into<Expr> + Clone], keys: &[Column]) -> Option<Expr> {
    let pairs = values.iter().cloned().zip(exprs(keys));
    conjunction(
        pairs.map(|(value, key)| binary_expr(key, Operator::IsNotDistinctFrom, value.into())),
    )
}

/// `join`, of other sides and with a `further` condition.
pub(super) fn rejoin(
    join: &Join,
    left: LogicalPlan,
    right: LogicalPlan,
    further: Option<Expr>,
) -> Result<LogicalPlan> {
    let (on, filter) =
        (join.on.clone(), conjunction(join.filter.clone().into_iter().chain(further)));
    let (kind, nulls) = (join.join_type, join.null_equality);
    Join::try_new(left.into(), right.into(), on, filter, kind, JoinConstraint::On, nulls, false)
        .map(LogicalPlan::Join)
}

/// The outer rows are computed a second time, so what would then choose otherwise is left out.
fn at_least(plan: LogicalPlan) -> Result<LogicalPlan> {
    use LogicalPlan::{Filter, Limit, Projection, Sort, SubqueryAlias};
    match plan {
        Limit(it) => at_least(it.input.as_ref().clone()),
        Sort(it) => at_least(it.input.as_ref().clone()),
        Filter(it) if is_random(&it.predicate) => at_least(it.input.as_ref().clone()),
        Filter(_) | Projection(_) | SubqueryAlias(_) => {
            plan.map_children(|it| at_least(it).map(Transformed::yes)).data()
        }
        other => Ok(other),
    }
}

impl<'a> Domain<'a> {
    /// The values of `referred` in `rows`.
    pub fn new(rows: &LogicalPlan, referred: &'a [Column], names: &'a Names) -> Result<Self> {
        names.count_domain()?;
        let rows = at_least(rows.clone())?;
        if rows.exists(|it| Ok(it.expressions().iter().any(is_random)))? {
            return Err(refuse("of this form, on rows with random values,"));
        }
        Ok(Self { rows, referred, names })
    }

    fn values(&self) -> Result<Keyed> {
        let keys = self.referred.iter().map(|_| Column::from_name(self.names.next())).collect_vec();
        let named = exprs(self.referred).zip(&keys).map(|(it, key)| it.alias(&key.name));
        let plan =
            LogicalPlanBuilder::from(self.rows.clone()).project(named)?.distinct()?.build()?;
        Ok(Keyed { plan, keys })
    }

    fn key_of(&self, column: Column, keys: &[Column]) -> Column {
        self.referred.iter().position(|it| *it == column).map_or(column, |it| keys[it].clone())
    }

    /// The top node of `plan`, reading `keys` in place of the outer row.
    fn reading(&self, plan: &LogicalPlan, keys: &[Column]) -> Result<LogicalPlan> {
        in_node(plan.clone(), &[], &mut |it| self.key_of(it, keys))
    }

    pub fn apply(&self, plan: &LogicalPlan) -> Result<Keyed> {
        let Keyed { plan: rows, keys } = match plan {
            _ if !is_correlated(plan)? => {
                let Keyed { plan: values, keys } = self.values()?;
                Keyed {
                    plan: LogicalPlanBuilder::from(plan.clone()).cross_join(values)?.build()?,
                    keys,
                }
            }
            LogicalPlan::Join(join) => self.join(join)?,
            LogicalPlan::Limit(limit) => self.limit(limit)?,
            LogicalPlan::Union(_) => self.union(plan)?,
            _ if let [input] = plan.inputs()[..] => self.above(plan, self.apply(input)?)?,
            _ => return Err(refuse("with VALUES that refer to the outer row")),
        };
        let columns = [plan.schema().columns(), keys.clone()].concat();
        if rows.schema().columns() == columns {
            return Ok(Keyed { plan: rows, keys });
        }
        Ok(Keyed { plan: LogicalPlanBuilder::from(rows).project(exprs(&columns))?.build()?, keys })
    }

    /// The top node of `plan`, over another input.
    fn above(&self, plan: &LogicalPlan, Keyed { plan: input, mut keys }: Keyed) -> Result<Keyed> {
        // The standard has the outer query compute such an aggregate.
        let is_outer = |call: &Expr| call.contains_outer() && !call.any_column_refs();
        if matches!(plan, LogicalPlan::Aggregate(it) if it.aggr_expr.iter().any(is_outer)) {
            return Err(refuse("with an aggregate of outer columns alone"));
        }
        let input = LogicalPlanBuilder::from(input);
        let rows = match self.reading(plan, &keys)? {
            LogicalPlan::Subquery(_) | LogicalPlan::Sort(_) => input,
            LogicalPlan::Filter(it) => input.filter(it.predicate)?,
            LogicalPlan::Projection(it) => {
                input.project(it.expr.into_iter().chain(exprs(&keys)))?
            }
            LogicalPlan::SubqueryAlias(it) => {
                keys.iter_mut().for_each(|key| key.relation = Some(it.alias.clone()));
                input.alias(it.alias)?
            }
            LogicalPlan::Unnest(it) => {
                input.unnest_columns_with_options(it.exec_columns, it.options)?
            }
            LogicalPlan::Distinct(Distinct::All(_)) => input.distinct()?,
            LogicalPlan::Distinct(Distinct::On(it)) => {
                let groups = exprs(&keys).chain(it.on_expr).collect();
                let first =
                    self.numbered(input, groups, it.sort_expr.unwrap_or_default(), 0, Some(1))?;
                first.project(it.select_expr.into_iter().chain(exprs(&keys)))?
            }
            LogicalPlan::Window(it) => {
                let apart = |call: Expr| {
                    let name = call.schema_name().to_string();
                    let mut call = call.unalias();
                    if let Expr::WindowFunction(it) = &mut call {
                        it.params.partition_by.splice(..0, exprs(&keys));
                    }
                    call.alias(name)
                };
                input.window(it.window_expr.into_iter().map(apart).collect_vec())?
            }
            LogicalPlan::Aggregate(it) => return self.aggregate(it, input.build()?, keys),
            _ => return Err(refuse("that refers to the outer row inside a window of time")),
        };
        Ok(Keyed { plan: rows.build()?, keys })
    }

    fn aggregate(&self, it: Aggregate, input: LogicalPlan, keys: Vec<Column>) -> Result<Keyed> {
        if it.group_expr.iter().any(|it| matches!(it, Expr::GroupingSet(_))) {
            return Err(refuse("with grouping sets"));
        }
        let groups = it.group_expr.iter().cloned().chain(exprs(&keys)).collect();
        let plan =
            LogicalPlan::Aggregate(Aggregate::try_new(input.into(), groups, it.aggr_expr.clone())?);
        if !it.group_expr.is_empty() {
            return Ok(Keyed { plan, keys });
        }
        // Without keys of its own, it has a row also where it has no input.
        let all = self.values()?;
        let result = |(call, field): (&Expr, &arrow::datatypes::FieldRef)| {
            let counts = matches!(call.clone().unalias(), Expr::AggregateFunction(it)
                if matches!(it.func.name(), "count" | "approx_distinct" | "regr_count"));
            let value = ident(field.name());
            Ok(match counts {
                true => coalesce(vec![value, lit(ScalarValue::new_zero(field.data_type())?)])
                    .alias(field.name()),
                false => value,
            })
        };
        let results = it.aggr_expr.iter().zip(it.schema.fields()).map(result);
        let plan = LogicalPlanBuilder::from(all.plan)
            .join_on(plan, JoinType::Left, all_same(&all.keys, &keys))?
            .project(results.chain(exprs(&all.keys).map(Ok)).collect::<Result<Vec<_>>>()?)?;
        Ok(Keyed { plan: plan.build()?, keys: all.keys })
    }

    fn limit(&self, limit: &Limit) -> Result<Keyed> {
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
            (limit.get_skip_type()?, limit.get_fetch_type()?)
        else {
            return Err(refuse("with a computed LIMIT"));
        };
        // What only the order needs is dropped between it and the limit.
        let (select, rows) = match limit.input.as_ref() {
            LogicalPlan::Projection(it) if matches!(*it.input, LogicalPlan::Sort(_)) => {
                (Some(limit.input.as_ref()), it.input.as_ref())
            }
            rows => (None, rows),
        };
        let Keyed { plan, keys } = self.apply(rows)?;
        let order = match self.reading(rows, &keys)? {
            LogicalPlan::Sort(it) => it.expr,
            _ => Vec::new(),
        };
        let plan =
            self.numbered(plan.into(), exprs(&keys).collect(), order, skip, fetch)?.build()?;
        match select {
            Some(select) => self.above(select, Keyed { plan, keys }),
            None => Ok(Keyed { plan, keys }),
        }
    }

    /// The rows of each group that a `LIMIT` would keep.
    fn numbered(
        &self,
        input: LogicalPlanBuilder,
        groups: Vec<Expr>,
        order: Vec<SortExpr>,
        skip: usize,
        fetch: Option<usize>,
    ) -> Result<LogicalPlanBuilder> {
        let (name, mut number) = (self.names.next(), row_number().partition_by(groups));
        if !order.is_empty() {
            number = number.order_by(order);
        }
        let from = (skip > 0).then(|| ident(&name).gt(lit(skip as u64)));
        let to = fetch.map(|it| match (skip + it) as u64 {
            1 => ident(&name).eq(lit(1_u64)),
            last => ident(&name).lt_eq(lit(last)),
        });
        input
            .window([number.build()?.alias(&name)])?
            .filter(conjunction(from.into_iter().chain(to)).unwrap_or(lit(true)))
    }

    fn union(&self, plan: &LogicalPlan) -> Result<Keyed> {
        let mut inputs = plan.inputs().into_iter().map(|it| self.apply(it).map(|it| it.plan));
        let first = inputs.next().ok_or_else(|| refuse("of no rows"))??;
        let all = inputs.try_fold(LogicalPlanBuilder::from(first), |all, it| all.union(it?))?;
        let mut columns = all.schema().columns();
        let keys = columns.split_off(plan.schema().fields().len());
        let named = exprs(&columns).zip(plan.schema().columns());
        let named = named.map(|(it, own)| it.alias_qualified(own.relation, own.name));
        Ok(Keyed { plan: all.project(named.chain(exprs(&keys)).collect_vec())?.build()?, keys })
    }

    fn join(&self, join: &Join) -> Result<Keyed> {
        use JoinType::{Full, Inner, Right, RightAnti, RightSemi};
        let (kind, is_lateral) = (join.join_type, is_lateral(&join.right));
        // The side that has the keys of all the rows that come out.
        let is_right = match kind {
            Inner => !(is_lateral || is_correlated(&join.left)?) && is_correlated(&join.right)?,
            _ => matches!(kind, Right | RightSemi | RightAnti),
        };
        let [lead, other] =
            if is_right { [&join.right, &join.left] } else { [&join.left, &join.right] };
        let Keyed { plan: lead, keys } = self.apply(lead)?;
        let Keyed { plan: other, keys: others } = if is_lateral && !is_right {
            let bound = [join.left.schema().clone()];
            let plan = in_plan(other.as_ref().clone(), &bound, &mut |it| self.key_of(it, &keys))?;
            Keyed { plan, keys: Vec::new() }
        } else if kind == Full || is_correlated(other)? {
            self.apply(other)?
        } else {
            Keyed { plan: other.as_ref().clone(), keys: Vec::new() }
        };
        let LogicalPlan::Join(join) = self.reading(&LogicalPlan::Join(join.clone()), &keys)? else {
            return Err(refuse("with this join"));
        };
        let [left, right] = if is_right { [other, lead] } else { [lead, other] };
        let plan = rejoin(&join, left, right, all_same(&keys, &others))?;
        if kind != Full {
            return Ok(Keyed { plan, keys });
        }
        let either = exprs(&keys)
            .zip(exprs(&others))
            .map(|(a, b)| coalesce(vec![a, b]).alias(self.names.next()));
        let columns = join.schema.columns();
        let plan = LogicalPlanBuilder::from(plan)
            .project(exprs(&columns).chain(either).collect_vec())?
            .build()?;
        Ok(Keyed { keys: plan.schema().columns().split_off(columns.len()), plan })
    }
}
