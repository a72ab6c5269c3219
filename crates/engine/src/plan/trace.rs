//! Follows a column through the nodes that pass it on unchanged: event time down to its source,
//! and a window's edges up to its aggregate.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan};
use freshet_core::time::UTC;
use freshet_sql::window::WindowNode;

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

/// The window that a plan's rows were put in.
pub(super) struct Windowed<'a> {
    pub node: &'a WindowNode,
    /// Which of the plan's columns are its edges.
    edges: Vec<Option<Edge>>,
    /// Something has been computed from an edge, so a row's windows can't share one slice.
    pub is_observed: bool,
}

impl<'a> Windowed<'a> {
    pub fn find(plan: &'a LogicalPlan) -> Option<Self> {
        let width = plan.schema().fields().len();
        if let Some(node) = WindowNode::of(plan) {
            let mut edges = vec![None; width - 2];
            edges.extend([Some(Edge::Start), Some(Edge::End)]);
            return Some(Self { node, edges, is_observed: false });
        }
        let input = match plan {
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
