//! Looks into expressions and plans: for the column that one passes on, and for the window whose
//! edges an aggregate groups by.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator};
use freshet_core::time::{Micros, UTC};
use freshet_sql::reads_clock;
use freshet_sql::window::{Window, WindowNode, Windows, fixed_micros};

/// The column of `input` whose values `expr` has.
pub(super) fn column_of(expr: &Expr, input: &DFSchema) -> Option<usize> {
    let keeps_instant = |expr: &Expr| {
        matches!(expr.get_type(input), Ok(DataType::Timestamp(TimeUnit::Microsecond, zone))
            if zone.as_deref().is_none_or(|it| it == UTC))
    };
    match expr {
        Expr::Column(column) => input.maybe_index_of_column(column),
        Expr::Alias(alias) => column_of(&alias.expr, input),
        Expr::Cast(cast) if keeps_instant(expr) && keeps_instant(&cast.expr) => {
            column_of(&cast.expr, input)
        }
        _ => None,
    }
}

/// The same, or the column that `expr` is a fixed time from, with that time.
pub(super) fn shifted_column(expr: &Expr, input: &DFSchema) -> Option<(usize, Micros)> {
    let is_time = |expr: &Expr| expr.get_type(input).is_ok_and(|it| super::stream::is_time(&it));
    let shifted = |time: &Expr, by: &Expr, sign: Micros| {
        let (column, shift) = shifted_column(time, input).filter(|_| is_time(expr))?;
        Some((column, shift.checked_add(fixed_interval(by.as_literal()?)?.checked_mul(sign)?)?))
    };
    match expr {
        Expr::Alias(alias) => shifted_column(&alias.expr, input),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right }) => {
            shifted(left, right, -1)
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus, right }) => {
            shifted(left, right, 1).or_else(|| shifted(right, left, 1))
        }
        _ => Some((column_of(expr, input)?, 0)),
    }
}

pub(super) fn fixed_interval(value: &ScalarValue) -> Option<Micros> {
    let ScalarValue::IntervalMonthDayNano(interval) = value else { return None };
    fixed_micros((*interval)?)
}

/// The column of `input` whose different values `expr` keeps different.
pub(super) fn one_to_one(expr: &Expr, input: &DFSchema) -> Option<usize> {
    use DataType::{Decimal128, LargeUtf8, Utf8, Utf8View};
    let is_exact = |from: &DataType, to: &DataType| match (from, to) {
        (Utf8 | LargeUtf8 | Utf8View, Utf8 | LargeUtf8 | Utf8View) => true,
        (Decimal128(_, from), Decimal128(_, to)) => from <= to,
        (Decimal128(_, 0), to) => to.is_integer(),
        (from, Decimal128(_, 0..)) => from.is_integer(),
        (from, to) => from == to || (from.is_integer() && to.is_integer()),
    };
    match expr {
        Expr::Alias(alias) => one_to_one(&alias.expr, input),
        Expr::Cast(cast) if is_exact(&cast.expr.get_type(input).ok()?, cast.field.data_type()) => {
            one_to_one(&cast.expr, input)
        }
        Expr::ScalarFunction(call) if call.name() == "not_null" => one_to_one(&call.args[0], input),
        _ => column_of(expr, input),
    }
}

pub(super) fn volatile_function(expr: &Expr) -> Option<String> {
    let mut found = None;
    let search = expr.exists(|expr| {
        if let (Expr::ScalarFunction(call), true) = (expr, expr.is_volatile_node()) {
            found = Some(call.name().to_owned());
        }
        Ok(found.is_some())
    });
    search.ok().and(found)
}

pub(super) fn has_subquery(expr: &Expr) -> bool {
    let is_subquery = |expr: &Expr| {
        Ok(matches!(
            expr,
            Expr::ScalarSubquery(_)
                | Expr::InSubquery(_)
                | Expr::Exists(_)
                | Expr::SetComparison(_)
        ))
    };
    expr.exists(is_subquery).unwrap_or(true)
}

/// The input column that the top node of `plan` passes on as `column`.
pub(super) fn passed_on(plan: &LogicalPlan, column: usize) -> Option<usize> {
    match plan {
        LogicalPlan::Projection(it) => column_of(&it.expr[column], it.input.schema()),
        LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => {
            Some(column)
        }
        LogicalPlan::Unnest(it) => {
            it.input.schema().maybe_index_of_column(&plan.schema().columns()[column]).filter(
                |input| {
                    !it.struct_type_columns.contains(input)
                        && it.list_type_columns.iter().all(|(list, _)| list != input)
                },
            )
        }
        _ => WindowNode::of(plan)
            .and_then(|it| (column < it.input.schema().fields().len()).then_some(column)),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Edge {
    Start,
    End,
}

/// The windows of a fixed length that a plan's rows were put in.
pub(super) struct Windowed<'a> {
    pub node: &'a WindowNode,
    pub window: Window,
    /// Which of the plan's columns are its edges.
    edges: Vec<Option<Edge>>,
    /// Something has been computed from an edge, so a row's windows can't share one slice.
    pub is_observed: bool,
}

impl<'a> Windowed<'a> {
    pub fn find(plan: &'a LogicalPlan) -> Option<Self> {
        let width = plan.schema().fields().len();
        if let Some(node) = WindowNode::of(plan) {
            let Windows::Fixed(window) = node.windows else { return None };
            let mut edges = vec![None; width - 2];
            edges.extend([Some(Edge::Start), Some(Edge::End)]);
            return Some(Self { node, window, edges, is_observed: false });
        }
        let input = match plan {
            LogicalPlan::Filter(it) if reads_clock(&it.predicate) => return None,
            LogicalPlan::Projection(_)
            | LogicalPlan::Filter(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Unnest(_) => plan.inputs()[0],
            _ => return None,
        };
        let mut found = Self::find(input)?;
        let is_projection = matches!(plan, LogicalPlan::Projection(_));
        for expr in plan.expressions() {
            if !(is_projection && found.edge(&expr, input.schema()).is_some()) {
                found.observe(&expr, input.schema());
            }
        }
        found.edges = (0..width).map(|column| found.edges[passed_on(plan, column)?]).collect();
        Some(found)
    }

    pub fn edge(&self, expr: &Expr, input: &DFSchema) -> Option<Edge> {
        self.edges[column_of(expr, input)?]
    }

    pub fn observe(&mut self, expr: &Expr, input: &DFSchema) {
        let is_edge =
            |column| input.maybe_index_of_column(column).is_some_and(|it| self.edges[it].is_some());
        self.is_observed |= expr.column_refs().into_iter().any(is_edge);
    }
}
