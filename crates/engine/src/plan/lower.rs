//! Lowers optimised logical plans to operators, from the sources up to each sink.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::DFSchema;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, Union};
use freshet_core::options::Period;
use freshet_core::{Error, Result};
use freshet_eval::{Feed, Step, compile};
use freshet_sql::asof::AsofNode;
use freshet_sql::changes::ChangesNode;
use freshet_sql::session::SessionNode;
use freshet_sql::window::WindowNode;
use freshet_sql::zoned::ZonedNode;
use freshet_sql::{Planner, SourceTable, reads_clock};
use freshet_state::StateKind;
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use super::frontier::Frontier;
use super::lineage::{Lineage, spell};
use super::stream::{ReaderId, Stream, Tail, check_stable, schema_of};
use super::window::Prepared;
use super::{Node, Plan, PlanOptions, Port, Reader, SourcePlan, Write, trace};
use crate::sources::constant;

pub(super) struct Lowering<'a> {
    pub planner: &'a Planner,
    pub options: PlanOptions,
    pub props: ExecutionProps,
    pub nodes: Vec<Node>,
    pub horizons: usize,
    pub has_gates: bool,
    pub warnings: Vec<String>,
    /// The input of the next window, if its aggregate has had to lower that first.
    pub prepared: Option<Prepared>,
    /// The `OVER` window of whose numbers a filter above wants only the first, and how many.
    pub wanted: Vec<(*const datafusion::logical_expr::Window, u64)>,
    /// The readers' columns are the table's until all readers are known.
    sources: Vec<(Arc<SourceTable>, StateKind, Vec<Reader>)>,
    target: String,
    pub statement: Option<u32>,
    names: BTreeSet<String>,
}

pub(super) fn lower(planner: &Planner, writes: &[Write], options: PlanOptions) -> Result<Plan> {
    let mut props = ExecutionProps::new();
    props.config_options = Some(planner.state().config_options().clone());
    let mut lowering = Lowering {
        planner,
        options,
        props,
        nodes: Vec::new(),
        horizons: 0,
        has_gates: false,
        warnings: Vec::new(),
        prepared: None,
        wanted: Vec::new(),
        sources: Vec::new(),
        target: String::new(),
        statement: None,
        names: BTreeSet::new(),
    };
    let optimize =
        |it: &Write| planner.optimize_stream(it.query.clone()).map_err(|error| error.at(it.span));
    let queries = writes.iter().map(optimize).collect::<Result<Vec<_>>>()?;
    let mut changes = Vec::new();
    for (index, (write, query)) in writes.iter().zip(&queries).enumerate() {
        // A target's only window is known by the target, so it survives an edit. Of several, a number
        // could come to mean another one, so they are known by their statement's text too.
        let same_target = writes.iter().zip(&queries).filter(|(other, _)| other.name == write.name);
        let is_shared = same_target.clone().count() > 1;
        lowering.target = write.name.clone();
        lowering.statement = (same_target.map(|(_, query)| aggregates(query)).sum::<usize>() > 1)
            .then(|| xxh3_64(write.fingerprint.as_bytes()) as u32);
        let written =
            lowering.lower(query).and_then(|it| lowering.write(it, index, write, is_shared));
        changes.push(written.map_err(|error| error.at(write.span))?);
    }
    let Lowering { nodes, horizons, has_gates, warnings, sources, props, .. } = lowering;
    let depth = nodes.iter().map(|it| it.level).max().unwrap_or(0);
    let sources = source_plans(sources, &props)?;
    Ok(Plan { sources, nodes, horizons, depth, options, has_gates, changes, warnings })
}

fn aggregates(plan: &LogicalPlan) -> usize {
    usize::from(
        matches!(plan, LogicalPlan::Aggregate(it) if trace::Windowed::find(&it.input).is_some()),
    ) + plan.inputs().into_iter().map(aggregates).sum::<usize>()
}

/// The refusal of a query that only a batch can answer.
pub(super) fn batch_only(what: &str) -> Error {
    Error::invalid(format!("{what} can't run as a stream"))
        .with_help("`freshet sql` runs this script once, as a batch")
}

impl Lowering<'_> {
    /// A name for some state of the current write, which other writes don't shift.
    pub fn name(&mut self, what: &str) -> String {
        let names = (1..).map(|nth| format!("{what} {nth} of {}", self.target));
        names.into_iter().find(|name| self.names.insert(name.clone())).unwrap_or_default()
    }

    /// What becomes of a state that nothing frees.
    pub fn growth(&mut self, name: &str, can_expire: bool) -> String {
        if !can_expire {
            return "as large as the changing rows that it reads".to_owned();
        }
        if let Some(ttl) = self.options.state_ttl {
            return format!(
                "freed {} after a key's last change",
                Period(Duration::from_micros(ttl.unsigned_abs()))
            );
        }
        if self.sources.iter().any(|(table, ..)| !table.source.is_bounded()) {
            self.warnings.push(format!(
                "`{name}` grows for ever, with each new key; bound it by a window or an interval, or \
                 set `pipeline.state-ttl`"
            ));
        }
        "grows for ever".to_owned()
    }

    pub fn lower(&mut self, plan: &LogicalPlan) -> Result<Stream> {
        if plan.expressions().iter().any(trace::has_subquery) {
            return Err(batch_only("a subquery in this place").with_help(
                "write it as a join, or correlate it only by equalities in its own WHERE",
            ));
        }
        match plan {
            LogicalPlan::Projection(it) => {
                let mut stream = self.lower(&it.input)?;
                let names = it.schema.fields().iter().map(|it| it.name()).join(", ");
                self.row_wise(&mut stream, plan, Some(format!("Project {names}")))?;
                Ok(stream)
            }
            LogicalPlan::Unnest(it) => {
                let mut stream = self.lower(&it.input)?;
                self.row_wise(&mut stream, plan, Some("Unnest".to_owned()))?;
                Ok(stream)
            }
            LogicalPlan::Filter(it) => self.filter(it),
            LogicalPlan::SubqueryAlias(it) => self.lower(&it.input),
            LogicalPlan::Union(it) => self.union(it),
            LogicalPlan::Aggregate(it) => self.aggregate(it),
            LogicalPlan::Join(it) => self.join(it),
            LogicalPlan::Window(it) => self.over(it),
            LogicalPlan::Sort(it) => self.sort(it),
            LogicalPlan::Limit(it) => self.limit(it),
            LogicalPlan::TableScan(scan) if let Some(table) = SourceTable::of(scan) => {
                let all = || (0..table.schema.fields().len()).collect();
                let columns = scan.projection.clone().unwrap_or_else(all);
                Ok(self.read(table, StateKind::Source, columns))
            }
            LogicalPlan::TableScan(scan) if !scan.table_name.table().ends_with("()") => {
                Err(batch_only(&format!("reading the lake table {}", scan.table_name)))
            }
            LogicalPlan::TableScan(_) | LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_) => {
                let table = constant::table(self.name("constant"), plan, self.planner)?;
                let columns = (0..table.schema.fields().len()).collect();
                // Its position counts rows, which means nothing once the rows are edited.
                Ok(self.read(Arc::new(table), StateKind::Operator, columns))
            }
            _ if let Some(node) = WindowNode::of(plan) => self.assign_windows(node),
            _ if let Some(node) = ZonedNode::of(plan) => self.assign_zoned(node),
            _ if let Some(node) = SessionNode::of(plan) => self.sessions(node, plan.schema()),
            _ if let Some(node) = AsofNode::of(plan) => self.asof(node, plan.schema()),
            _ if let Some(node) = ChangesNode::of(plan) => {
                self.changes_as_rows(node, plan.schema())
            }
            LogicalPlan::RecursiveQuery(_) => Err(batch_only("a recursive query")),
            LogicalPlan::Subquery(_) => Err(batch_only("this LATERAL subquery")),
            other => Err(batch_only(&other.display().to_string())),
        }
    }

    /// Adds the projection or the `UNNEST` that is the top node of `plan`.
    pub fn row_wise(
        &mut self,
        stream: &mut Stream,
        plan: &LogicalPlan,
        label: Option<String>,
    ) -> Result<()> {
        if let Some(step) = Step::before(plan) {
            self.step(stream, step, None);
        }
        let step =
            Step::of(plan, &self.props)?.ok_or_else(|| Error::internal("a node is no step"))?;
        self.step(stream, step, label);
        let schema = schema_of(plan.schema().fields());
        let LogicalPlan::Unnest(unnest) = plan else {
            return self.projected(stream, &plan.expressions(), plan.inputs()[0].schema(), schema);
        };
        let from = (0..schema.fields().len()).map(|it| trace::passed_on(plan, it)).collect_vec();
        let mut lineage = stream.lineage.clone();
        for branch in &mut lineage.0 {
            let lists = branch.list(unnest.list_type_columns.iter().map(|it| it.0));
            branch.conditions.push(format!("{lists} is unnested"));
            let column = |(nth, (from, parent)): (usize, (&Option<usize>, &usize))| match from {
                Some(from) => branch.columns[*from].clone(),
                None => format!("unnest({}) #{}", branch.columns[*parent], nth + 1),
            };
            branch.columns =
                from.iter().zip(&unnest.dependency_indices).enumerate().map(column).collect();
        }
        stream.keys.clear();
        stream.rearrange(schema, &from);
        (stream.lineage, stream.settled_by) = (lineage, None);
        Ok(())
    }

    fn filter(&mut self, filter: &Filter) -> Result<Stream> {
        let (on_clock, plain): (Vec<_>, Vec<_>) =
            split_conjunction(&filter.predicate).into_iter().partition(|it| reads_clock(it));
        self.wanted.extend(super::top::wanted(&plain, &filter.input));
        let (mut stream, input) = (self.lower(&filter.input)?, filter.input.schema());
        if let Some(predicate) = conjunction(plain.into_iter().cloned()) {
            self.keep(
                &mut stream,
                &predicate,
                input,
                Some(format!("Filter {}", predicate.human_display())),
            )?;
        }
        on_clock.into_iter().try_for_each(|it| self.filter_on_clock(&mut stream, it, input))?;
        Ok(stream)
    }

    pub fn keep(
        &mut self,
        stream: &mut Stream,
        predicate: &Expr,
        input: &DFSchema,
        label: Option<String>,
    ) -> Result<()> {
        if !stream.only_appends {
            check_stable(predicate, "on rows that change")?;
        }
        for branch in &mut stream.lineage.0 {
            let conditions = split_conjunction(predicate)
                .into_iter()
                .map(|it| branch.text(it, input))
                .collect_vec();
            branch.conditions.extend(conditions);
        }
        self.step(stream, Step::filter(compile(predicate, input, &self.props)?), label);
        Ok(())
    }

    fn union(&mut self, union: &Union) -> Result<Stream> {
        let mut inputs =
            union.inputs.iter().map(|it| self.lower(it)).collect::<Result<Vec<_>>>()?;
        let schema = schema_of(union.schema.fields());
        for input in &mut inputs {
            if !input
                .schema
                .fields()
                .iter()
                .map(|it| it.data_type())
                .eq(schema.fields().iter().map(|it| it.data_type()))
            {
                self.select(input, &(0..input.width()).collect_vec(), &schema);
            }
        }
        let frontier = |column: usize| {
            inputs.iter().find(|it| it.frontiers[column].is_some())?;
            let all =
                inputs.iter().map(|it| it.frontiers[column].clone().or_else(|| self.until_end(it)));
            all.reduce(|a, b| Some(a?.meet(&b?)))?
        };
        let sources: Option<Vec<_>> = inputs.iter().map(|it| it.sources.clone()).collect();
        Ok(Stream {
            frontiers: (0..schema.fields().len()).map(frontier).collect(),
            tails: inputs.iter().flat_map(|it| it.tails.clone()).collect(),
            schema,
            only_appends: inputs.iter().all(|it| it.only_appends),
            keys: Vec::new(),
            is_placed: false,
            settled_by: None,
            lineage: Lineage(inputs.iter().flat_map(|it| it.lineage.0.clone()).collect()),
            sources: sources.map(|it| it.concat()),
        })
    }

    /// The frontier that every column of a bounded stream has.
    pub fn until_end(&self, stream: &Stream) -> Option<Frontier> {
        let sources = stream.sources.clone().filter(|_| stream.only_appends)?;
        sources
            .iter()
            .all(|it| self.table(*it).source.is_bounded())
            .then(|| Frontier::until_end(sources))
    }

    fn read(&mut self, table: Arc<SourceTable>, kind: StateKind, columns: Vec<usize>) -> Stream {
        let known = self.sources.iter().position(|(other, ..)| Arc::ptr_eq(other, &table));
        let source = known.unwrap_or_else(|| {
            self.sources.push((table.clone(), kind, Vec::new()));
            self.sources.len() - 1
        });
        let reader = ReaderId { source, nth: self.sources[source].2.len() };
        let fields = || columns.iter().map(|it| &table.schema.fields()[*it]);
        let is_time = |column| table.watermark.is_some_and(|it| it.column == column);
        let texts = columns.iter().zip(fields()).map(|(column, field)| {
            let declared = format!("{} {}", field.name(), Planner::type_name(field.data_type()));
            match &table.values[*column] {
                Expr::Column(_) => declared,
                value => format!("{declared} as {}", spell(value.clone())),
            }
        });
        let stream = Stream {
            tails: vec![Tail::Reader(reader)],
            schema: schema_of(fields()),
            only_appends: true,
            keys: Vec::new(),
            is_placed: false,
            settled_by: None,
            frontiers: columns
                .iter()
                .map(|it| {
                    is_time(*it).then(|| Frontier::watermark(reader, table.source.is_bounded()))
                })
                .collect(),
            lineage: Lineage::new(&state_name(&table, kind), texts.collect()),
            sources: Some(vec![source]),
        };
        self.sources[source].2.push(Reader { columns, next: Port::default(), is_timed: false });
        stream
    }

    pub fn reader(&mut self, id: ReaderId) -> &mut Reader {
        &mut self.sources[id.source].2[id.nth]
    }

    pub fn table(&self, source: usize) -> &SourceTable {
        &self.sources[source].0
    }
}

fn state_name(table: &SourceTable, kind: StateKind) -> String {
    match kind {
        StateKind::Source => format!("source {}", table.name),
        StateKind::Operator => table.name.clone(),
    }
}

fn source_plans(
    all: Vec<(Arc<SourceTable>, StateKind, Vec<Reader>)>,
    props: &ExecutionProps,
) -> Result<Vec<SourcePlan>> {
    if let Some(name) = all.iter().map(|(table, ..)| &table.name).duplicates().next() {
        return Err(Error::invalid(format!("a pipeline can't read two versions of {name}")));
    }
    let mut sources = Vec::new();
    for (table, kind, mut readers) in all {
        let time = table.watermark.map(|it| it.column);
        let read = readers.iter().flat_map(|it| it.columns.iter().copied());
        let columns: Vec<usize> = read.chain(time).sorted().dedup().collect();
        let place = |column: usize| columns.partition_point(|it| *it < column);
        for column in readers.iter_mut().flat_map(|it| &mut it.columns) {
            *column = place(*column);
        }
        let (name, feed) = (state_name(&table, kind), Feed::new(table, &columns, props)?);
        sources.push(SourcePlan { name, kind, feed, time: time.map(place), readers });
    }
    Ok(sources)
}
