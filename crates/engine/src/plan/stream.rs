//! What is known of the rows on an edge of the plan, and the steps that every operator is built with.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, ExprSchemable};
use freshet_core::{Error, Result};
use freshet_eval::{Step, compile};
use freshet_sql::error::planning;
use freshet_sql::{Planner, order_column};
use freshet_state::ByteRows;
use itertools::Itertools;

use super::frontier::{Column, Frontier};
use super::lineage::Lineage;
use super::lower::Lowering;
use super::{Horizon, Node, NodeId, OperatorPlan, Port, StatePlan, trace};
use crate::operators::{Operator, Site, StepOperator, TimeGate};

#[derive(Clone, Copy)]
pub(super) struct ReaderId {
    pub source: usize,
    pub nth: usize,
}

/// Something whose output has yet to be led somewhere.
#[derive(Clone, Copy)]
pub(super) enum Tail {
    Reader(ReaderId),
    Node(NodeId),
}

pub(super) struct Stream {
    pub tails: Vec<Tail>,
    pub schema: SchemaRef,
    /// Rows only come, and have no weights.
    pub only_appends: bool,
    /// Sets of columns in which no two rows are equal, at the end of any tick.
    pub keys: Vec<Vec<usize>>,
    /// All changes to a value of the first key are on one worker, in order.
    pub is_placed: bool,
    /// Columns in which a row that goes differs from each that comes in the same tick.
    pub settled_by: Option<Vec<usize>>,
    /// For each column.
    pub frontiers: Vec<Option<Frontier>>,
    pub lineage: Lineage,
    /// The sources, unless a join has mixed up their times.
    pub sources: Option<Vec<usize>>,
}

/// An operator that keeps state.
pub(super) struct Stateful {
    /// What it is called in the name of its state.
    pub kind: &'static str,
    pub label: String,
    pub meaning: String,
    pub horizon: Option<Horizon>,
    /// What its state is keyed by, and when that is freed, if ever.
    pub keyed_by: String,
    pub freed: Option<String>,
    pub schema: SchemaRef,
    pub only_appends: bool,
    pub keys: Vec<Vec<usize>>,
}

/// Every column of a stream may be NULL.
pub(super) fn schema_of<'a>(fields: impl IntoIterator<Item = &'a Arc<Field>>) -> SchemaRef {
    let nullable = fields.into_iter().map(|it| it.as_ref().clone().with_nullable(true));
    Arc::new(Schema::new(nullable.collect_vec()))
}

pub(super) fn names(schema: &Schema, columns: &[usize]) -> String {
    format!("({})", columns.iter().map(|it| schema.field(*it).name()).format(", "))
}

/// An expression that is computed again when a row goes must give what it gave when the row came.
pub(super) fn check_stable(expr: &Expr, place: &str) -> Result<()> {
    let Some(name) = trace::volatile_function(expr) else { return Ok(()) };
    Err(Error::invalid(format!(
        "`{name}()` can't be used {place}: it would give another value when a row goes"
    ))
    .with_help("compute it in a subquery right on the source, before any join or aggregate"))
}

impl Stream {
    pub fn width(&self) -> usize {
        self.schema.fields().len()
    }

    /// The same rows with other columns, each of which may be one of the old.
    pub fn rearrange(&mut self, schema: SchemaRef, from: &[Option<usize>]) {
        let moved = |key: &Vec<usize>| {
            key.iter().map(|old| from.iter().position(|it| *it == Some(*old))).collect()
        };
        let keys: Vec<Option<Vec<usize>>> = self.keys.iter().map(moved).collect();
        self.is_placed &= keys.first().is_some_and(Option::is_some);
        self.keys = keys.into_iter().flatten().collect();
        self.settled_by = self.settled_by.as_ref().and_then(moved);
        self.frontiers = from.iter().map(|it| self.frontiers[(*it)?].clone()).collect();
        for branch in &mut self.lineage.0 {
            branch.columns = from
                .iter()
                .map(|it| it.map_or("?".into(), |it| branch.columns[it].clone()))
                .collect();
        }
        self.schema = schema;
    }

    /// The frontier of an expression: that of its column, or of an edge that it is a fixed time from.
    pub fn frontier_of(&self, expr: &Expr, input: &DFSchema) -> Option<Frontier> {
        let (column, shift) = trace::shifted_column(expr, input)?;
        let frontier = self.frontiers[column].as_ref()?;
        match shift {
            0 => Some(frontier.clone()),
            _ => frontier
                .is_edge()
                .then(|| frontier.map(Column::Edge, move |it| it.saturating_add(shift))),
        }
    }

    /// Which of these columns is a window's edge to close groups by. An end says more than a start.
    pub fn closing_column(&self, columns: &[usize]) -> Option<usize> {
        let edges = columns
            .iter()
            .filter_map(|it| Some((*it, self.frontiers[*it].as_ref().filter(|it| it.is_edge())?)));
        let best = edges.min_by_key(|(_, it)| !matches!(it.column, Column::End(_)));
        best.filter(|_| self.only_appends).map(|(column, _)| column)
    }

    /// The frontiers of these columns past an operator that emits a row when `horizon` passes `time`.
    pub fn frontiers_past(&self, time: usize, past: &Frontier) -> Vec<Option<Frontier>> {
        let own = |(column, frontier): (usize, &Option<Frontier>)| match column == time {
            true => Some(past.clone()),
            false => past.start_of(frontier.as_ref()?),
        };
        self.frontiers.iter().enumerate().map(own).collect()
    }

    pub fn describe_changes(&self) -> String {
        match self.keys.first() {
            _ if self.only_appends => "append-only".to_owned(),
            Some(key) if key.is_empty() => "updating, one row".to_owned(),
            Some(key) => format!("updating, with the key {}", names(&self.schema, key)),
            None => "updating, without a key".to_owned(),
        }
    }

    pub fn check_storable(&self) -> Result<()> {
        let Some(field) =
            self.schema.fields().iter().find(|it| !ByteRows::supports(it.data_type()))
        else {
            return Ok(());
        };
        let (name, kind) = (field.name(), Planner::type_name(field.data_type()));
        Err(Error::invalid(format!("state can't hold `{name}`, which is a {kind}"))
            .with_help("cast it to VARCHAR first"))
    }
}

impl Lowering<'_> {
    /// Leads `stream` into a new node, which becomes its tail.
    pub fn attach(
        &mut self,
        stream: &mut Stream,
        operator: OperatorPlan,
        label: Option<String>,
    ) -> NodeId {
        let node = self.nodes.len();
        self.nodes.push(Node { operator, next: None, level: 0, label, state: None });
        self.connect(
            std::mem::replace(&mut stream.tails, vec![Tail::Node(node)]),
            Port { node, is_right: false },
        );
        node
    }

    pub fn connect(&mut self, tails: Vec<Tail>, port: Port) {
        for tail in tails {
            match tail {
                Tail::Reader(reader) => self.reader(reader).next = port,
                Tail::Node(id) => {
                    let node = &mut self.nodes[id];
                    let level = node.level
                        + usize::from(matches!(node.operator, OperatorPlan::Exchange(_)));
                    node.next = Some(port);
                    self.nodes[port.node].level = level.max(self.nodes[port.node].level);
                }
            }
        }
    }

    pub fn operator<O: Operator + 'static>(
        &mut self,
        stream: &mut Stream,
        label: Option<String>,
        build: impl Fn(&Site) -> Result<O> + Send + Sync + 'static,
    ) -> NodeId {
        self.attach(
            stream,
            OperatorPlan::Other(Box::new(move |site| Ok(Box::new(build(site)?)))),
            label,
        )
    }

    pub fn step(&mut self, stream: &mut Stream, step: Step, label: Option<String>) {
        self.operator(stream, label, move |_| Ok(StepOperator::new(step.clone())));
    }

    pub fn exchange(&mut self, stream: &mut Stream, keys: &[usize]) {
        self.attach(stream, OperatorPlan::Exchange(keys.to_vec()), None);
    }

    /// Keeps these columns, under the names of `schema`.
    pub fn select(&mut self, stream: &mut Stream, columns: &[usize], schema: &Schema) {
        let schema = schema_of(schema.fields());
        let column = |it: &usize| {
            Arc::new(datafusion::physical_expr::expressions::Column::new("", *it)) as _
        };
        self.step(stream, Step::project(columns.iter().map(column).collect(), &schema), None);
        stream.rearrange(schema, &columns.iter().copied().map(Some).collect_vec());
    }

    /// Computes `exprs`, which know the stream's leading columns as `input`.
    pub fn project(
        &mut self,
        stream: &mut Stream,
        exprs: &[Expr],
        input: &DFSchema,
        label: Option<String>,
    ) -> Result<()> {
        let fields = exprs.iter().map(|it| Ok(it.to_field(input).map_err(planning)?.1));
        let schema = schema_of(&fields.collect::<Result<Vec<_>>>()?);
        let values = exprs.iter().map(|it| compile(it, input, &self.props));
        self.step(stream, Step::project(values.collect::<Result<_>>()?, &schema), label);
        self.projected(stream, exprs, input, schema)
    }

    /// Notes that the stream's columns are now `exprs`.
    pub fn projected(
        &self,
        stream: &mut Stream,
        exprs: &[Expr],
        input: &DFSchema,
        schema: SchemaRef,
    ) -> Result<()> {
        for expr in exprs.iter().filter(|_| !stream.only_appends) {
            check_stable(expr, "on rows that change")?;
        }
        let frontiers = exprs.iter().map(|it| stream.frontier_of(it, input)).collect();
        let texts = stream
            .lineage
            .0
            .iter()
            .map(|branch| exprs.iter().map(|it| branch.text(it, input)).collect());
        let texts: Vec<Vec<String>> = texts.collect();
        stream
            .rearrange(schema, &exprs.iter().map(|it| trace::one_to_one(it, input)).collect_vec());
        stream.lineage.0.iter_mut().zip(texts).for_each(|(branch, texts)| branch.columns = texts);
        stream.frontiers = frontiers;
        Ok(())
    }

    /// Gives the column of each of `exprs`. Those that aren't one of `input` yet are added after it,
    /// and then all of `last`.
    pub fn extend(
        &mut self,
        stream: &mut Stream,
        exprs: &[Expr],
        last: &[Expr],
        input: &DFSchema,
    ) -> Result<Vec<usize>> {
        let mut all = input.columns().into_iter().map(Expr::Column).collect_vec();
        let column = |expr: &Expr| match expr.clone().unalias() {
            Expr::Column(it) if let Some(index) = input.maybe_index_of_column(&it) => index,
            computed => {
                all.push(computed);
                all.len() - 1
            }
        };
        let columns = exprs.iter().map(column).collect();
        all.extend_from_slice(last);
        if all.len() > input.fields().len() {
            self.project(stream, &all, input, None)?;
        }
        Ok(columns)
    }

    /// A new horizon that follows `frontier`.
    pub fn horizon(&mut self, frontier: Option<Frontier>, at_end: Option<i64>) -> Horizon {
        for reader in frontier.iter().flat_map(|it| &it.readers) {
            self.reader(*reader).is_timed = true;
        }
        self.horizons += 1;
        Horizon { id: self.horizons - 1, frontier, at_end }
    }

    /// Keeps out the rows whose `column` is behind a horizon.
    pub fn gate(&mut self, stream: &mut Stream, horizon: usize, column: usize, admits_null: bool) {
        self.has_gates = true;
        self.operator(stream, None, move |_| {
            Ok(TimeGate { horizon, column, admits_null, output: None })
        });
    }

    /// If one of `keys` is a window's edge: puts it first, and gates on it. Gives the horizon, and the
    /// frontiers of the stream's columns once that has passed them.
    pub fn close_by_edge(
        &mut self,
        stream: &mut Stream,
        keys: &mut [usize],
    ) -> Option<(Horizon, Vec<Option<Frontier>>)> {
        let edge = stream.closing_column(keys)?;
        let frontier = stream.frontiers[edge].clone()?;
        let horizon = self.horizon(Some(frontier.clone()), Some(0));
        keys.sort_by_key(|it| *it != edge);
        self.gate(stream, horizon.id, edge, false);
        let frontiers = stream.frontiers_past(edge, &frontier.past(horizon.id));
        Some((horizon, frontiers))
    }

    /// Adds an operator that keeps state, and makes `stream` its output.
    pub fn stateful<O: Operator + 'static>(
        &mut self,
        stream: &mut Stream,
        it: Stateful,
        build: impl Fn(&Site) -> Result<O> + Send + Sync + 'static,
    ) -> Result<NodeId> {
        stream.check_storable()?;
        let (name, width) = (self.name(it.kind), it.schema.fields().len());
        // A group that has forgotten its rows would take away from others when those go, and a
        // changing table that has forgotten a row would never delete it.
        let is_log = stream.schema.fields().iter().any(|it| *it.name() == order_column(0));
        let can_expire = it.kind == "join" || (stream.only_appends && !is_log);
        let node = self.operator(stream, None, build);
        (stream.schema, stream.only_appends, stream.keys) = (it.schema, it.only_appends, it.keys);
        (stream.is_placed, stream.settled_by) = (false, None);
        (stream.frontiers, stream.lineage) = (vec![None; width], Lineage::of_state(&name, width));
        stream.check_storable()?;
        if it.horizon.is_none() {
            stream.sources = None;
        }
        let grows = it.freed.is_none() && can_expire;
        let freed = it.freed.unwrap_or_else(|| self.growth(&name, can_expire));
        let (label, keyed_by, changes) = (it.label, it.keyed_by, stream.describe_changes());
        let keyed =
            if keyed_by == "()" { "on one worker".into() } else { format!("keyed by {keyed_by}") };
        self.nodes[node].label =
            Some(format!("{label}\nstate: `{name}`, {keyed}, {freed}\noutput: {changes}"));
        self.nodes[node].state =
            Some(StatePlan { name, meaning: it.meaning, grows, horizon: it.horizon });
        Ok(node)
    }
}

/// When a state that follows a horizon is freed.
pub(super) fn freed_by(horizon: Option<&Horizon>) -> Option<String> {
    Some(match horizon?.frontier.as_ref()?.is_timed {
        true => "freed as the watermark passes".to_owned(),
        false => "freed only when the input ends".to_owned(),
    })
}

pub(super) fn is_time(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(arrow::datatypes::TimeUnit::Microsecond, _))
}
