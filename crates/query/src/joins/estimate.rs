//! Guesses how many rows a plan over lake tables gives.
//!
//! Manifests tell only counts and bounds. So values are taken to be spread evenly between those, and a
//! join to follow a foreign key: the side whose key can have fewer values has them all.

use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Join, JoinType, LogicalPlan, Operator};
use tokio::runtime::Handle;

use crate::lake::LakeTable;

/// The share of rows that pass a test of which nothing is known.
const UNKNOWN: f64 = 0.25;
/// The same, for an equality or a pattern.
const MATCHING: f64 = 0.05;

#[derive(Clone, Debug)]
pub(super) struct Estimate {
    pub rows: f64,
    /// The rows that are read to give them.
    pub read: f64,
    pub columns: Vec<Values>,
}

/// Those of a column in its table, before any filter.
#[derive(Clone, Copy, Debug)]
pub(super) struct Values {
    pub distinct: f64,
    range: Option<(f64, f64)>,
    /// The rows of that table.
    among: f64,
}

impl Values {
    fn any(rows: f64) -> Self {
        Self { distinct: rows, range: None, among: rows }
    }
}

/// The estimate of a plan, with the columns that it is of.
#[derive(Clone, Copy)]
pub(super) struct Side<'a>(pub &'a Estimate, pub &'a DFSchema);

impl Side<'_> {
    pub fn values(self, expr: &Expr) -> Values {
        match expr {
            Expr::Column(it) if let Some(at) = self.1.maybe_index_of_column(it) => {
                self.0.columns[at]
            }
            Expr::Alias(it) => self.values(&it.expr),
            Expr::Cast(it) => Values { range: None, ..self.values(&it.expr) },
            _ => Values::any(self.0.rows),
        }
    }

    /// How many values these keys can have together.
    pub fn domain<'a>(self, keys: impl Iterator<Item = &'a Expr>) -> f64 {
        let values = keys.map(|it| self.values(it));
        let (product, most) =
            values.fold((1.0, 1.0f64), |(all, most), it| (all * it.distinct, most.max(it.among)));
        most.min(product).max(1.0)
    }

    /// The share of rows that pass.
    fn share(self, test: &Expr) -> f64 {
        let one = |it: &Expr| match self.values(it) {
            Values { distinct, range: Some(_), .. } => 1.0 / distinct,
            Values { distinct, .. } => MATCHING.max(1.0 / distinct),
        };
        let either =
            |is_negated, share: f64| if is_negated { 1.0 - share.min(0.9) } else { share.min(1.0) };
        match test {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
                Operator::And => self.share_of_all(test),
                Operator::Or => 1.0 - (1.0 - self.share(left)) * (1.0 - self.share(right)),
                Operator::Eq | Operator::NotEq => either(*op == Operator::NotEq, one(left)),
                _ => self.comparison(test).map_or(UNKNOWN, |it| it.1),
            },
            Expr::InList(it) => either(it.negated, it.list.len() as f64 * one(&it.expr)),
            Expr::Like(it) => either(it.negated, MATCHING),
            Expr::Not(it) => either(true, self.share(it)),
            Expr::IsNotNull(_) => 1.0,
            _ => UNKNOWN,
        }
    }

    /// Two bounds on one column cut from either end.
    fn share_of_all(self, test: &Expr) -> f64 {
        let (mut share, mut bounded) = (1.0, Vec::<(&Expr, f64)>::new());
        for term in split_conjunction(test) {
            match self.comparison(term) {
                Some((column, own))
                    if let Some(it) = bounded.iter_mut().find(|it| it.0 == column) =>
                {
                    it.1 += own - 1.0
                }
                Some(first) => bounded.push(first),
                None => share *= self.share(term),
            }
        }
        bounded.iter().fold(share, |share, it| share * it.1.max(1e-4))
    }

    /// A column that is compared with a constant, and the share of its range that passes.
    fn comparison(self, test: &Expr) -> Option<(&Expr, f64)> {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = test else { return None };
        let ((least, greatest), value) = (self.values(left).range?, number(right.as_literal()?)?);
        let below = ((value - least) / (greatest - least).max(f64::MIN_POSITIVE)).clamp(0.0, 1.0);
        match op {
            Operator::Lt | Operator::LtEq => Some((left, below)),
            Operator::Gt | Operator::GtEq => Some((left, 1.0 - below)),
            _ => None,
        }
    }
}

/// As manifests' bounds are counted.
fn number(value: &ScalarValue) -> Option<f64> {
    use ScalarValue::*;
    let number = match value {
        Int32(it) | Date32(it) => f64::from((*it)?),
        Int64(it) | TimestampMicrosecond(it, _) => (*it)? as f64,
        Decimal128(it, ..) => (*it)? as f64,
        Float64(it) => (*it)?,
        _ => return None,
    };
    number.is_finite().then_some(number)
}

/// The pairs of rows that match.
pub(super) fn matches(left: Side, right: Side, on: &[(Expr, Expr)], has_filter: bool) -> f64 {
    let domain =
        left.domain(on.iter().map(|it| &it.0)).min(right.domain(on.iter().map(|it| &it.1)));
    (left.0.rows * right.0.rows / domain * if has_filter { 0.5 } else { 1.0 }).clamp(1.0, 1e30)
}

/// `None` for a plan that reads anything else, or does what can't be judged. Blocks.
pub(super) fn estimate(plan: &LogicalPlan, runtime: &Handle) -> Option<Estimate> {
    let inputs: Vec<_> =
        plan.inputs().into_iter().map(|it| estimate(it, runtime)).collect::<Option<_>>()?;
    let sides =
        Vec::from_iter(inputs.iter().zip(plan.inputs()).map(|(it, plan)| Side(it, plan.schema())));
    let mut read = inputs.iter().map(|it| it.read).sum();
    let (rows, mut columns) = match (plan, &sides[..]) {
        (LogicalPlan::TableScan(scan), _) => {
            let table = LakeTable::of(scan)?;
            let (statistics, schema) = (runtime.block_on(table.statistics()).ok()?, table.schema());
            read = statistics.rows.max(1) as f64;
            let values = |name: &String| {
                let range = schema.index_of(name).ok().and_then(|it| statistics.ranges[it]);
                let is_discrete =
                    schema.field_with_name(name).is_ok_and(|it| !it.data_type().is_floating());
                Values {
                    distinct: range
                        .filter(|_| is_discrete)
                        .map_or(read, |it| (it.1 - it.0 + 1.0).clamp(1.0, read)),
                    range,
                    among: read,
                }
            };
            (read, plan.schema().fields().iter().map(|it| values(it.name())).collect())
        }
        (LogicalPlan::Filter(it), [input]) => {
            (input.0.rows * input.share(&it.predicate), input.0.columns.clone())
        }
        (LogicalPlan::Projection(it), [input]) => {
            (input.0.rows, it.expr.iter().map(|it| input.values(it)).collect())
        }
        (LogicalPlan::Aggregate(it), [input])
            if !matches!(it.group_expr[..], [Expr::GroupingSet(_)]) =>
        {
            (
                input.domain(it.group_expr.iter()).min(input.0.rows),
                it.group_expr.iter().map(|it| input.values(it)).collect(),
            )
        }
        (
            LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Sort(_)
            | LogicalPlan::Window(_)
            | LogicalPlan::Limit(_),
            [input],
        ) => (
            input.0.rows.min(plan.fetch().ok().flatten().map_or(f64::MAX, |it| it as f64)),
            input.0.columns.clone(),
        ),
        (LogicalPlan::Join(it), [left, right]) => joined(it, *left, *right),
        (LogicalPlan::Union(_), all) => (all.iter().map(|it| it.0.rows).sum(), Vec::new()),
        (LogicalPlan::Values(it), _) => (it.values.len() as f64, Vec::new()),
        (LogicalPlan::EmptyRelation(_), _) => (1.0, Vec::new()),
        _ => return None,
    };
    let rows = rows.max(1.0);
    columns.resize(plan.schema().fields().len(), Values::any(rows));
    Some(Estimate { rows, read, columns })
}

fn joined(join: &Join, left: Side, right: Side) -> (f64, Vec<Values>) {
    let (pairs, both) = (
        matches(left, right, &join.on, join.filter.is_some()),
        [&left.0.columns[..], &right.0.columns].concat(),
    );
    let (left, right) = (left.0, right.0);
    match join.join_type {
        JoinType::Inner => (pairs, both),
        JoinType::Left => (pairs.max(left.rows), both),
        JoinType::Right => (pairs.max(right.rows), both),
        JoinType::Full => (pairs.max(left.rows + right.rows), both),
        JoinType::LeftSemi => (pairs.min(left.rows), left.columns.clone()),
        JoinType::RightSemi => (pairs.min(right.rows), right.columns.clone()),
        JoinType::LeftAnti | JoinType::LeftMark => (left.rows, left.columns.clone()),
        JoinType::RightAnti | JoinType::RightMark => (right.rows, right.columns.clone()),
    }
}
