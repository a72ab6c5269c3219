//! Lowers optimised logical plans to operators, from each sink down to its sources.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::{Expr, LogicalPlan};
use freshet_core::{Error, Result};
use freshet_eval::{Feed, Step};
use freshet_sql::error::planning;
use freshet_sql::window::WindowNode;
use freshet_sql::{Planner, SourceTable, reads_clock};
use freshet_state::StateKind;
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use super::{Node, NodeId, OperatorPlan, Plan, Reader, SourcePlan, Write, trace};
use crate::operators::window::{WindowInput, WindowPlan};
use crate::sources::constant;

pub(super) struct Lowering<'a> {
    pub planner: &'a Planner,
    pub props: ExecutionProps,
    pub nodes: Vec<Node>,
    /// A window's number is taken before its input is lowered, and its plan filled in after.
    pub windows: Vec<Option<WindowPlan>>,
    /// The readers' columns are the table's until all readers are known.
    sources: Vec<(Arc<SourceTable>, StateKind, Vec<Reader>)>,
    target: String,
    pub statement: Option<u32>,
    names: BTreeSet<String>,
}

/// What the nodes above need of the plan being lowered.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    pub next: NodeId,
    /// The column that an aggregated window takes its time from.
    pub time: Option<usize>,
    /// The aggregate that the next window belongs to, and whether its windows share slices.
    pub aggregate: Option<(usize, bool)>,
}

/// The sources below a node.
pub(super) type Upstream = Vec<WindowInput>;

pub(super) fn lower(planner: &Planner, writes: &[Write]) -> Result<Plan> {
    let mut props = ExecutionProps::new();
    props.config_options = Some(planner.state().config_options().clone());
    let mut lowering = Lowering {
        planner,
        props,
        nodes: Vec::new(),
        windows: Vec::new(),
        sources: Vec::new(),
        target: String::new(),
        statement: None,
        names: BTreeSet::new(),
    };
    let optimize =
        |it: &Write| planner.optimize_stream(it.query.clone()).map_err(|error| error.at(it.span));
    let queries = writes.iter().map(optimize).collect::<Result<Vec<_>>>()?;
    for (index, (write, query)) in writes.iter().zip(&queries).enumerate() {
        // A target's only window is known by the target, so it survives an edit. Of several, a number
        // could come to mean another one, so they are known by their statement's text too.
        let same_target = writes.iter().zip(&queries).filter(|(other, _)| other.name == write.name);
        lowering.target = write.name.clone();
        lowering.statement = (same_target.map(|(_, query)| aggregates(query)).sum::<usize>() > 1)
            .then(|| xxh3_64(write.fingerprint.as_bytes()) as u32);
        let label = format!("Write: {}", write.sink.describe());
        let sink = lowering.add(OperatorPlan::Sink(index), None, Some(label));
        let lowered = lowering.lower(query, Demand { next: sink, time: None, aggregate: None });
        lowered.map_err(|error| error.at(write.span))?;
    }
    lowering.finish()
}

fn aggregates(plan: &LogicalPlan) -> usize {
    usize::from(matches!(plan, LogicalPlan::Aggregate(_)))
        + plan.inputs().into_iter().map(aggregates).sum::<usize>()
}

/// The refusal of a query that only a batch can answer so far.
pub(super) fn batch_only(what: &str) -> Error {
    Error::invalid(format!("{what} can't run as a stream yet"))
        .with_help("`freshet sql` runs this script once, as a batch")
}

impl Lowering<'_> {
    pub fn add(
        &mut self,
        operator: OperatorPlan,
        next: Option<NodeId>,
        label: Option<String>,
    ) -> NodeId {
        self.nodes.push(Node { operator, next, level: 0, label });
        self.nodes.len() - 1
    }

    /// A name for some state of the current write, which other writes don't shift.
    pub fn name(&mut self, what: &str) -> String {
        let names = (1..).map(|nth| format!("{what} {nth} of {}", self.target));
        names.into_iter().find(|name| self.names.insert(name.clone())).unwrap_or_default()
    }

    pub fn lower(&mut self, plan: &LogicalPlan, demand: Demand) -> Result<Upstream> {
        refuse_subqueries(plan)?;
        if let Some(node) = WindowNode::of(plan) {
            return self.assign_windows(node, demand);
        }
        let below =
            Demand { time: demand.time.and_then(|it| trace::passed_on(plan, it)), ..demand };
        let label = match plan {
            LogicalPlan::Projection(it) => {
                format!("Project {}", it.schema.fields().iter().map(|it| it.name()).join(", "))
            }
            LogicalPlan::Filter(it) if reads_clock(&it.predicate) => {
                return Err(batch_only("a filter on the clock"));
            }
            LogicalPlan::Filter(it) => format!("Filter {}", it.predicate.human_display()),
            LogicalPlan::Unnest(_) => "Unnest".to_owned(),
            LogicalPlan::SubqueryAlias(it) => return self.lower(&it.input, below),
            LogicalPlan::Union(it) => {
                return it
                    .inputs
                    .iter()
                    .map(|input| self.lower(input, below))
                    .flatten_ok()
                    .collect();
            }
            LogicalPlan::Aggregate(it) => return self.aggregate(it, demand.next),
            LogicalPlan::TableScan(scan) if let Some(table) = SourceTable::of(scan) => {
                let all = || (0..table.schema.fields().len()).collect();
                let columns = scan.projection.clone().unwrap_or_else(all);
                return Ok(self.read(table, StateKind::Source, columns, demand));
            }
            LogicalPlan::TableScan(scan) if !scan.table_name.table().ends_with("()") => {
                return Err(batch_only(&format!("reading the lake table {}", scan.table_name)));
            }
            LogicalPlan::TableScan(_) | LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_) => {
                let table = constant::table(self.name("constant"), plan, self.planner)?;
                let columns = (0..table.schema.fields().len()).collect();
                // Its position counts rows, which means nothing once the rows are edited.
                return Ok(self.read(Arc::new(table), StateKind::Operator, columns, demand));
            }
            LogicalPlan::Join(_) => return Err(batch_only("a join")),
            LogicalPlan::Sort(_) => return Err(batch_only("ORDER BY")),
            LogicalPlan::Limit(_) => return Err(batch_only("LIMIT")),
            LogicalPlan::Window(_) => return Err(batch_only("an OVER window")),
            LogicalPlan::RecursiveQuery(_) => return Err(batch_only("a recursive query")),
            other => return Err(batch_only(&other.display().to_string())),
        };
        let next = self.step(plan, demand.next, Some(label))?;
        self.lower(plan.inputs()[0], Demand { next, ..below })
    }

    pub fn step(
        &mut self,
        plan: &LogicalPlan,
        next: NodeId,
        label: Option<String>,
    ) -> Result<NodeId> {
        let step =
            Step::of(plan, &self.props)?.ok_or_else(|| Error::internal("a node is no step"))?;
        let next = self.add(OperatorPlan::Step(step), Some(next), label);
        Ok(Step::before(plan)
            .map_or(next, |step| self.add(OperatorPlan::Step(step), Some(next), None)))
    }

    fn read(
        &mut self,
        table: Arc<SourceTable>,
        kind: StateKind,
        columns: Vec<usize>,
        demand: Demand,
    ) -> Upstream {
        let time = demand.time.map(|it| columns[it]);
        let is_timed = table.watermark.is_some_and(|it| Some(it.column) == time);
        let known = self.sources.iter().position(|(other, ..)| Arc::ptr_eq(other, &table));
        let source = known.unwrap_or_else(|| {
            self.sources.push((table, kind, Vec::new()));
            self.sources.len() - 1
        });
        self.sources[source].2.push(Reader { columns, next: demand.next, is_timed });
        vec![WindowInput { source, is_timed }]
    }

    pub fn table(&self, source: usize) -> &SourceTable {
        &self.sources[source].0
    }

    fn finish(mut self) -> Result<Plan> {
        if let Some(name) = self.sources.iter().map(|(table, ..)| &table.name).duplicates().next() {
            return Err(Error::invalid(format!("a pipeline can't read two versions of {name}")));
        }
        let mut sources = Vec::new();
        for (table, kind, mut readers) in self.sources {
            let time = table.watermark.map(|it| it.column);
            let read = readers.iter().flat_map(|it| it.columns.iter().copied());
            let columns: Vec<usize> = read.chain(time).sorted().dedup().collect();
            let place = |column: usize| columns.partition_point(|it| *it < column);
            for column in readers.iter_mut().flat_map(|it| &mut it.columns) {
                *column = place(*column);
            }
            let name = match kind {
                StateKind::Source => format!("source {}", table.name),
                StateKind::Operator => table.name.clone(),
            };
            let feed = Feed::new(table, &columns, &self.props)?;
            sources.push(SourcePlan { name, kind, feed, time: time.map(place), readers });
        }
        for id in (0..self.nodes.len()).rev() {
            let node = &self.nodes[id];
            let level =
                node.level + usize::from(matches!(node.operator, OperatorPlan::Exchange { .. }));
            if let Some(next) = node.next {
                self.nodes[next].level = self.nodes[next].level.max(level);
            }
        }
        Ok(Plan {
            depth: self.nodes.iter().map(|it| it.level).max().unwrap_or(0),
            windows: self.windows.into_iter().flatten().map(Arc::new).collect(),
            nodes: self.nodes,
            sources,
        })
    }
}

fn refuse_subqueries(plan: &LogicalPlan) -> Result<()> {
    let is_subquery = |expr: &Expr| {
        Ok(matches!(
            expr,
            Expr::ScalarSubquery(_)
                | Expr::InSubquery(_)
                | Expr::Exists(_)
                | Expr::SetComparison(_)
        ))
    };
    let search = plan.apply_expressions(|expr| {
        Ok(if expr.exists(is_subquery)? {
            TreeNodeRecursion::Stop
        } else {
            TreeNodeRecursion::Continue
        })
    });
    match search.map_err(planning)? {
        TreeNodeRecursion::Stop => Err(batch_only("a subquery")),
        _ => Ok(()),
    }
}
