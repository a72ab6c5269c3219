//! Lowers a windowed aggregate:
//!
//! ```text
//! gate → assign panes → … → arguments → combine → exchange → merge
//! ```
//!
//! A pane is a slice of time that overlapping windows share, so each row is aggregated once. Where
//! the query computes on a window's edges before aggregating, each window is a pane of its own.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Schema};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Aggregate, EmptyRelation, Expr, LogicalPlan, cast, lit};
use freshet_core::{Error, Result};
use freshet_eval::{Step, compile, nullable};
use freshet_sql::Planner;
use freshet_sql::error::planning;
use freshet_sql::window::{Window, WindowNode, Windows};
use itertools::Itertools;

use super::frontier::{FirstOpen, Frontier};
use super::lineage::Lineage;
use super::lower::Lowering;
use super::stream::Stream;
use super::trace::{Edge, Windowed};
use super::{OperatorPlan, StatePlan};
use crate::operators::Combine;
use crate::operators::accumulator::Call;
use crate::operators::window::{Gate, WindowPlan};

/// A window's input, lowered already.
pub(super) struct Prepared {
    input: Stream,
    /// The horizon of the aggregate that it belongs to, and whether its windows share slices.
    aggregate: Option<(usize, bool)>,
}

impl Lowering<'_> {
    /// Lowers an aggregate if it groups by the windows right below it, and those can close.
    pub fn windowed_aggregate(&mut self, aggregate: &Aggregate) -> Result<Option<Stream>> {
        let input = aggregate.input.schema();
        let has_sets = aggregate.group_expr.iter().any(|it| matches!(it, Expr::GroupingSet(_)));
        let Some(mut windowed) = Windowed::find(&aggregate.input).filter(|_| !has_sets) else {
            return Ok(None);
        };
        let edges: Vec<_> =
            aggregate.group_expr.iter().map(|it| windowed.edge(it, input)).collect();
        let by_edge = aggregate.group_expr.iter().zip(&edges);
        let Some((pane, pane_edge)) =
            by_edge.clone().find_map(|(expr, edge)| Some((expr, (*edge)?)))
        else {
            return Ok(None);
        };
        let name =
            self.name(&self.statement.map_or("window".into(), |it| format!("window {it:08x}")));
        let (node, below) = (windowed.node, self.lower(&windowed.node.input)?);
        let Some(frontier) = self.closing_frontier(&below, &node.time, node.input.schema())? else {
            self.prepared = Some(Prepared { input: below, aggregate: None });
            return Ok(None);
        };
        let keys: Vec<&Expr> =
            by_edge.filter(|(_, edge)| edge.is_none()).map(|(expr, _)| expr).collect();
        for expr in keys.iter().copied().chain(&aggregate.aggr_expr) {
            windowed.observe(expr, input);
        }
        let window = windowed.window;
        let is_sliced = !windowed.is_observed;

        let pane_width = if is_sliced { window.slice() } else { window.size };
        let back = if pane_edge == Edge::End { pane_width } else { 0 };
        let pane = cast(pane.clone().unalias(), DataType::Int64) - lit(back);
        let values = [&pane].into_iter().chain(keys.iter().copied());
        let mut values =
            values.map(|it| compile(it, input, &self.props)).collect::<Result<Vec<_>>>()?;
        let calls = aggregate.aggr_expr.iter().map(|call| self.call(call, input, &mut values));
        let calls = calls.collect::<Result<Vec<_>>>()?;
        let fields = values.iter().map(|it| it.return_field(input.as_arrow()).map_err(planning));
        let arguments = Schema::new(fields.collect::<Result<Vec<_>>>()?);

        let plan = Arc::new(WindowPlan {
            name: name.clone(),
            meaning: meaning(aggregate, &windowed, &edges, &calls, &arguments),
            window,
            pane_width,
            key_types: (1..=keys.len()).map(|it| arguments.field(it).data_type().clone()).collect(),
            calls,
            edges,
            schema: aggregate.schema.inner().clone(),
            frontier: frontier.clone(),
        });
        // Keys or calls that can't be computed are refused now, not at the first row.
        plan.groups().map_err(|it| it.with_kind(freshet_core::ErrorKind::Invalid))?;

        let id = self.horizon(Some(frontier.clone()), None).id;
        self.prepared = Some(Prepared { input: below, aggregate: Some((id, is_sliced)) });
        let (mut stream, for_panes) = (self.lower(&aggregate.input)?, plan.clone());
        self.step(&mut stream, Step::project(values, &arguments), None);
        self.operator(&mut stream, None, move |_| Ok(Combine::new(for_panes.groups()?, Some(id))));
        self.exchange(&mut stream, &(1..=keys.len()).collect_vec());
        let freed = match frontier.is_timed {
            true => "as the watermark closes each window",
            false => "only when the input ends",
        };
        let meaning = plan.meaning.clone();
        let label = format!(
            "Aggregate {meaning}\nstate: `{name}`, keyed, freed {freed}\noutput: append-only"
        );
        let merge = self.attach(&mut stream, OperatorPlan::Merge(plan.clone(), id), Some(label));

        stream.schema = nullable(aggregate.schema.fields());
        let [start, end] = frontier.past(id).edges(Arc::new(move |time| window.first_open(time)));
        let of_edge = |edge| if edge == Edge::Start { start.clone() } else { end.clone() };
        stream.frontiers =
            (0..stream.width()).map(|it| (*plan.edges.get(it)?).map(of_edge)).collect();
        stream.keys = vec![(0..plan.edges.len()).collect()];
        // The meaning leaves out the edges, so the others are numbered without them.
        let mut numbers = 1..;
        let column = |index| match plan.edges.get(index) {
            Some(Some(Edge::Start)) => "window_start".to_owned(),
            Some(Some(Edge::End)) => "window_end".to_owned(),
            _ => format!("#{}", numbers.next().unwrap_or_default()),
        };
        stream.lineage = Lineage::new(&name, (0..stream.width()).map(column).collect());
        self.nodes[merge].state = Some(StatePlan { name, meaning, grows: false, horizon: None });
        Ok(Some(stream))
    }

    /// What closes windows on `time`. Nothing does on rows that change, or past a join, and their
    /// results are kept current instead. On a source, a missing watermark is taken for a mistake.
    pub fn closing_frontier(
        &self,
        stream: &Stream,
        time: &Expr,
        input: &DFSchema,
    ) -> Result<Option<Frontier>> {
        if let Some(frontier) = self.frontier_of_time(stream, time, input) {
            return Ok(Some(frontier));
        }
        let tables = stream.sources.iter().flatten().map(|it| self.table(*it));
        let unbounded = tables.filter(|it| stream.only_appends && !it.source.is_bounded());
        let Some(table) = unbounded.min_by_key(|it| it.watermark.is_some()) else {
            return Ok(None);
        };
        let help = match table.watermark {
            Some(it) => format!(
                "window on `{}` itself, unchanged, or on a window's edge",
                table.schema.field(it.column).name()
            ),
            None => "declare one, like `WATERMARK FOR ts AS ts - INTERVAL '5 seconds'`".to_owned(),
        };
        let message = format!(
            "these windows would never close: {} doesn't end, and has no watermark for `{}`",
            table.name,
            time.human_display()
        );
        Err(Error::invalid(message).with_help(help))
    }

    fn frontier_of_time(&self, stream: &Stream, time: &Expr, input: &DFSchema) -> Option<Frontier> {
        stream
            .frontier_of(time, input)
            .or_else(|| self.until_end(stream))
            .filter(|_| stream.only_appends)
    }

    pub fn assign_windows(&mut self, node: &WindowNode) -> Result<Stream> {
        let Prepared { input: mut stream, aggregate } = match self.prepared.take() {
            Some(prepared) => prepared,
            None => Prepared { input: self.lower(&node.input)?, aggregate: None },
        };
        let (windows, input) = (node.windows.clone(), node.input.schema());
        let panes = match (&windows, aggregate) {
            (Windows::Fixed(it), Some((_, true))) => Windows::Fixed(Window::tumbling(it.slice())),
            _ => windows.clone(),
        };
        let steps = node.expand(placeholder(input), &panes).map_err(planning)?;
        let mut label = aggregate.is_none().then(|| format!("Assign windows: {windows}"));
        let frontier = self.frontier_of_time(&stream, &node.time, input);
        self.window_gate(&mut stream, &node.time, input, aggregate.map(|(id, _)| id))?;
        let steps =
            std::iter::successors(Some(&steps), |it| it.inputs().first().copied()).collect_vec();
        for (nth, step) in steps.iter().enumerate().rev().skip(1) {
            self.row_wise(&mut stream, step, label.take_if(|_| nth == 0))?;
        }
        let first_open: FirstOpen = Arc::new(move |time| windows.first_open(time));
        let edges = frontier.into_iter().flat_map(|it| it.edges(first_open.clone()));
        stream.frontiers[input.fields().len()..]
            .iter_mut()
            .zip(edges)
            .for_each(|(own, it)| *own = Some(it));
        Ok(stream)
    }

    /// Rejects the rows without a time and, for the aggregate of `horizon`, those that are late.
    pub fn window_gate(
        &mut self,
        stream: &mut Stream,
        time: &Expr,
        input: &DFSchema,
        horizon: Option<usize>,
    ) -> Result<()> {
        let (columns, schema) =
            ((0..stream.width()).map(Some).collect_vec(), stream.schema.clone());
        let own = input.columns().into_iter().map(Expr::Column);
        self.project(
            stream,
            &own.chain([time.clone().alias("event time")]).collect_vec(),
            input,
            None,
        )?;
        self.operator(stream, None, move |_| Ok(Gate::new(horizon)));
        stream.rearrange(schema, &columns);
        self.has_gates = true;
        Ok(())
    }
}

fn placeholder(schema: &Arc<DFSchema>) -> LogicalPlan {
    LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: schema.clone() })
}

/// What the state's rows stand for. State is kept across an edit only if this stays the same.
fn meaning(
    aggregate: &Aggregate,
    windowed: &Windowed,
    edges: &[Option<Edge>],
    calls: &[Call],
    arguments: &Schema,
) -> String {
    let Windowed { node, window, is_observed, .. } = *windowed;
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
    let apart = if is_observed && window.slide != window.size { ", each window apart" } else { "" };
    let text = format!(
        "[{}]{by}, over {} on {}{apart}",
        calls.format(", "),
        window,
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
