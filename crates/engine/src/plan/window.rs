//! Lowers a windowed aggregate:
//!
//! ```text
//! gate → assign panes → … → arguments → pre-aggregate → exchange → merge
//! ```
//!
//! A pane is a slice of time that overlapping windows share, so each row is aggregated once. Where
//! the query computes on a window's edges before aggregating, each window is a pane of its own.

use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema};
use datafusion::logical_expr::{Aggregate, EmptyRelation, Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::LoweredAggregateBuilder;
use freshet_core::{Error, Result};
use freshet_eval::{Step, compile};
use freshet_sql::Planner;
use freshet_sql::error::planning;
use freshet_sql::window::{Window, WindowNode};
use itertools::Itertools;

use super::lower::{Demand, Lowering, Upstream, batch_only};
use super::trace::{self, Edge, Windowed};
use super::{NodeId, OperatorPlan};
use crate::operators::window::{Call, Groups, WindowInput, WindowPlan};

impl Lowering<'_> {
    pub fn aggregate(&mut self, aggregate: &Aggregate, next: NodeId) -> Result<Upstream> {
        let input = aggregate.input.schema();
        if aggregate.group_expr.iter().any(|it| matches!(it, Expr::GroupingSet(_))) {
            return Err(batch_only("GROUPING SETS, ROLLUP or CUBE"));
        }
        let mut windowed = Windowed::find(&aggregate.input).ok_or_else(without_window)?;
        let edges: Vec<_> =
            aggregate.group_expr.iter().map(|it| windowed.edge(it, input)).collect();
        let by_edge = aggregate.group_expr.iter().zip(&edges);
        let (pane, pane_edge) = by_edge
            .clone()
            .find_map(|(expr, edge)| Some((expr, (*edge)?)))
            .ok_or_else(without_window)?;
        let keys: Vec<&Expr> =
            by_edge.filter(|(_, edge)| edge.is_none()).map(|(expr, _)| expr).collect();
        for expr in keys.iter().copied().chain(&aggregate.aggr_expr) {
            windowed.observe(expr, input);
        }
        let window = windowed.node.window;
        let is_sliced = !windowed.is_observed;

        let values = [pane].into_iter().chain(keys.iter().copied());
        let mut values =
            values.map(|it| compile(it, input, &self.props)).collect::<Result<Vec<_>>>()?;
        let calls = aggregate.aggr_expr.iter().map(|call| self.call(call, aggregate, &mut values));
        let calls = calls.collect::<Result<Vec<_>>>()?;
        let fields = values.iter().map(|it| it.return_field(input.as_arrow()).map_err(planning));
        let arguments = Schema::new(fields.collect::<Result<Vec<_>>>()?);

        let pane_width = if is_sliced { window.slice() } else { window.size };
        let mut plan = WindowPlan {
            name: self
                .name(&self.statement.map_or("window".into(), |it| format!("window {it:08x}"))),
            meaning: meaning(aggregate, windowed.node, is_sliced, &edges, &calls, &arguments),
            window,
            pane_width,
            pane_offset: if pane_edge == Edge::End { pane_width } else { 0 },
            key_types: (1..=keys.len()).map(|it| arguments.field(it).data_type().clone()).collect(),
            calls,
            edges,
            schema: aggregate.schema.inner().clone(),
            inputs: Vec::new(),
        };
        // Keys or calls that can't be computed are refused now, not at the first row.
        Groups::new(&plan).map_err(|it| it.with_kind(freshet_core::ErrorKind::Invalid))?;

        let id = self.windows.len();
        self.windows.push(None);
        let merge = self.add(OperatorPlan::Merge { window: id }, Some(next), None);
        let next = self.add(
            OperatorPlan::Exchange { keys: (1..=keys.len()).collect() },
            Some(merge),
            None,
        );
        let next = self.add(OperatorPlan::PreAggregate { window: id }, Some(next), None);
        let next =
            self.add(OperatorPlan::Step(Step::project(values, &arguments)), Some(next), None);
        plan.inputs = self.lower(
            &aggregate.input,
            Demand { next, time: None, aggregate: Some((id, is_sliced)) },
        )?;
        self.check_event_time(&plan.inputs, windowed.node)?;

        let freed = match plan.inputs.iter().all(|it| it.is_timed) {
            true => "as the watermark closes each window",
            false => "only when the input ends",
        };
        self.nodes[merge].label = Some(format!(
            "Aggregate {}\nstate: `{}`, keyed, freed {freed}\noutput: append-only",
            plan.meaning, plan.name
        ));
        let inputs = plan.inputs.iter().map(|it| WindowInput { is_timed: false, ..*it }).collect();
        self.windows[id] = Some(plan);
        Ok(inputs)
    }

    /// Lowers one aggregate call, and appends what it reads to `values`.
    fn call(
        &self,
        call: &Expr,
        aggregate: &Aggregate,
        values: &mut Vec<Arc<dyn PhysicalExpr>>,
    ) -> Result<Call> {
        let input = aggregate.input.schema();
        let lowered = LoweredAggregateBuilder::new(call, input, input.as_arrow(), &self.props)
            .build()
            .map_err(planning)?;
        let first = values.len();
        values.extend(lowered.aggregate.expressions());
        values.extend(lowered.aggregate.order_bys().iter().map(|it| it.expr.clone()));
        let arguments = first..values.len();
        let filter = lowered.filter.map(|filter| {
            values.push(filter);
            arguments.end
        });
        let partials = lowered.aggregate.state_fields().map_err(planning)?.len();
        Ok(Call { function: lowered.aggregate, arguments, filter, partials })
    }

    fn check_event_time(&self, inputs: &[WindowInput], node: &WindowNode) -> Result<()> {
        let untimed = inputs.iter().filter(|it| !it.is_timed).map(|it| self.table(it.source));
        let Some(table) = untimed.into_iter().find(|it| !it.source.is_bounded()) else {
            return Ok(());
        };
        let help = match table.watermark {
            Some(it) => format!(
                "window on `{}` itself, unchanged and not past another aggregate",
                table.schema.field(it.column).name()
            ),
            None => "declare one, like `WATERMARK FOR ts AS ts - INTERVAL '5 seconds'`".to_owned(),
        };
        let message = format!(
            "these windows would never close: {} doesn't end, and has no watermark for `{}`",
            table.name,
            node.time.human_display()
        );
        Err(Error::invalid(message).with_help(help))
    }

    pub fn assign_windows(&mut self, node: &WindowNode, demand: Demand) -> Result<Upstream> {
        let panes = match demand.aggregate {
            Some((_, true)) => Window::tumbling(node.window.slice()),
            _ => node.window,
        };
        let schema = node.input.schema().clone();
        let input = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema });
        let expanded = node.expand(input.clone(), panes).map_err(planning)?;
        let mut label =
            demand.aggregate.is_none().then(|| format!("Assign windows: {}", node.window));
        let (mut next, mut plan) = (demand.next, &expanded);
        while let [below] = plan.inputs()[..] {
            (next, plan) = (self.step(plan, next, label.take())?, below);
        }

        let window = demand.aggregate.map(|(id, _)| id);
        let next = self.add(OperatorPlan::Gate { window }, Some(next), None);
        let columns = input.schema().columns().into_iter().map(Expr::Column);
        let timed = LogicalPlanBuilder::new(input)
            .project(columns.chain([node.time.clone().alias("event time")]));
        let next = self.step(&timed.and_then(|it| it.build()).map_err(planning)?, next, None)?;
        let time = match window {
            Some(_) => trace::column_of(&node.time, node.input.schema()),
            None => demand.time.filter(|it| *it < node.input.schema().fields().len()),
        };
        self.lower(&node.input, Demand { next, time, aggregate: None })
    }
}

fn without_window() -> Error {
    batch_only("an aggregate or DISTINCT without a window").with_help(
        "read from `tumble(table, time, INTERVAL '1 minute')` and group by window_start and \
         window_end, or run it once with `freshet sql`",
    )
}

/// What the state's rows stand for. State is kept across an edit only if this stays the same.
fn meaning(
    aggregate: &Aggregate,
    node: &WindowNode,
    is_sliced: bool,
    edges: &[Option<Edge>],
    calls: &[Call],
    arguments: &Schema,
) -> String {
    let type_of = |field: &FieldRef| Planner::type_name(field.data_type());
    let (keys, results) = aggregate.schema.fields().split_at(edges.len());
    let keys = keys.iter().zip(edges).filter(|(_, edge)| edge.is_none());
    let keys = keys.map(|(key, _)| format!("{} {}", key.name(), type_of(key))).join(", ");
    let calls = results.iter().zip(calls).map(|(result, call)| match result.name().as_str() {
        "count(Int64(1))" => "count(*)".to_owned(),
        name => format!(
            "{name} of {}",
            arguments.fields()[call.arguments.clone()].iter().map(type_of).join(" and ")
        ),
    });
    let by = if keys.is_empty() { keys } else { format!(" by {keys}") };
    let apart =
        if is_sliced || node.window.slide == node.window.size { "" } else { ", each window apart" };
    let text = format!(
        "[{}]{by}, over {} on {}{apart}",
        calls.format(", "),
        node.window,
        node.time.schema_name()
    );
    // A column is the same one under another table's or view's name.
    let schemas = [aggregate.input.schema(), node.input.schema()];
    let tables = schemas
        .into_iter()
        .flat_map(|it| it.iter())
        .filter_map(|(table, field)| Some((table?, field.name())));
    tables.fold(text, |text, (table, column)| text.replace(&format!("{table}.{column}"), column))
}
