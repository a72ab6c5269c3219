//! Which columns of which tables each column of a plan comes from, and which of them choose or order its rows.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan, TableSource};

use crate::SourceTable;
use crate::current::Fence;
use crate::functions::checked::NOT_NULL;
use crate::parse::{FILE, POSITION, ROW_ID};
use crate::plan::ACTION;

/// How a column bears on another, in OpenLineage's terms. Of the steps on its way, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bearing {
    Identity,
    Transformation,
    Aggregation,
    Conditional,
    Window,
    Sort,
    GroupBy,
    Join,
    Filter,
}

/// A table, its column, and how that bears.
pub type Origins = BTreeSet<(String, String, Bearing)>;

#[derive(Default)]
pub struct Lineage {
    pub tables: BTreeSet<String>,
    /// For each of the plan's columns.
    pub columns: Vec<Origins>,
    pub rows: Origins,
}

impl Bearing {
    pub fn name(self) -> &'static str {
        match self {
            Self::Identity => "identity",
            Self::Transformation => "transformation",
            Self::Aggregation => "aggregation",
            Self::Conditional => "conditional",
            Self::Window => "window",
            Self::Sort => "sort",
            Self::GroupBy => "group_by",
            Self::Join => "join",
            Self::Filter => "filter",
        }
    }
}

/// `names` has the tables that were bound for it. Others, like `range`, are left out.
pub fn trace(plan: &LogicalPlan, names: &[(Arc<dyn TableSource>, String)]) -> Lineage {
    let scanned =
        |source: &Arc<dyn TableSource>| source.get_logical_plan().and_then(|it| first_scan(&it));
    let names = names
        .iter()
        .map(|(source, name)| (scanned(source).unwrap_or(source.clone()), name.as_str()));
    let mut tracer =
        Tracer { names: names.collect(), found: Lineage::default(), inputs: Vec::new() };
    Lineage { columns: tracer.plan(plan), ..tracer.found }
}

fn first_scan(plan: &LogicalPlan) -> Option<Arc<dyn TableSource>> {
    match plan {
        LogicalPlan::TableScan(scan) => Some(scan.source.clone()),
        other => other.inputs().into_iter().find_map(first_scan),
    }
}

/// The columns that one is computed from, if it is generated.
fn generated_from(table: &SourceTable, column: &str) -> Option<Vec<String>> {
    let value = table
        .values
        .get(table.schema.index_of(column).ok()?)
        .filter(|it| it.try_as_col().is_none())?;
    let (parts, all) = (value.column_refs(), table.values.iter().zip(table.schema.fields()));
    let named = Vec::from_iter(
        all.filter(|it| it.0.try_as_col().is_some_and(|it| parts.contains(it)))
            .map(|it| it.1.name().clone()),
    );
    // One that is only converted has no other to name.
    (named.len() == parts.len()).then_some(named)
}

struct Tracer<'a> {
    names: Vec<(Arc<dyn TableSource>, &'a str)>,
    found: Lineage,
    /// Those of the node at hand, after those of the queries around it.
    inputs: Vec<(Arc<DFSchema>, Vec<Origins>)>,
}

fn at_least(origins: &Origins, least: Bearing) -> impl Iterator<Item = (String, String, Bearing)> {
    origins.iter().map(move |it| (it.0.clone(), it.1.clone(), it.2.max(least)))
}

impl Tracer<'_> {
    fn plan(&mut self, plan: &LogicalPlan) -> Vec<Origins> {
        let is_table = match plan {
            LogicalPlan::Extension(it) => it.node.as_any().is::<Fence>(),
            other => matches!(other, LogicalPlan::TableScan(_)),
        };
        if is_table {
            return self.table(plan);
        }
        let inputs = Vec::from_iter(
            plan.inputs().into_iter().map(|it| (it.schema().clone(), self.plan(it))),
        );
        let outer = self.inputs.len();
        self.inputs.extend(inputs);
        let mut columns = self.node(plan, outer);
        self.inputs.truncate(outer);
        columns.resize(plan.schema().fields().len(), Origins::new());
        columns
    }

    fn table(&mut self, plan: &LogicalPlan) -> Vec<Origins> {
        let named = |source| {
            self.names.iter().find(|it| Arc::ptr_eq(&it.0, &source)).map(|it| it.1.to_owned())
        };
        let (table, declared) = (
            first_scan(plan).and_then(named),
            first_scan(plan).and_then(|it| {
                (it as Arc<dyn std::any::Any + Send + Sync>).downcast::<SourceTable>().ok()
            }),
        );
        self.found.tables.extend(table.clone());
        let of = |name: &String| {
            let table =
                table.clone().filter(|_| ![FILE, POSITION, ROW_ID].contains(&name.as_str()));
            let parts = declared.as_ref().and_then(|it| generated_from(it, name));
            let (parts, bearing) = parts.map_or((vec![name.clone()], Bearing::Identity), |it| {
                (it, Bearing::Transformation)
            });
            Origins::from_iter(
                parts.into_iter().filter_map(|it| Some((table.clone()?, it, bearing))),
            )
        };
        plan.schema().fields().iter().map(|it| of(it.name())).collect()
    }

    /// Its own inputs begin at `first`.
    fn node(&mut self, plan: &LogicalPlan, first: usize) -> Vec<Origins> {
        let passed = |own: &Self| own.inputs.get(first).map(|it| it.1.clone()).unwrap_or_default();
        match plan {
            LogicalPlan::Projection(it) => self.each(&it.expr),
            LogicalPlan::Filter(it) => {
                self.choose([&it.predicate], Bearing::Filter);
                passed(self)
            }
            LogicalPlan::Sort(it) => {
                self.choose(it.expr.iter().map(|it| &it.expr), Bearing::Sort);
                passed(self)
            }
            LogicalPlan::Window(it) => [passed(self), self.each(&it.window_expr)].concat(),
            LogicalPlan::Aggregate(it) => {
                let keys = grouping_set_to_exprlist(&it.group_expr).unwrap_or_default();
                self.choose(keys.iter().copied(), Bearing::GroupBy);
                let mut columns = self.each(keys);
                // Grouping sets have their id there.
                columns.resize(it.schema.fields().len() - it.aggr_expr.len(), Origins::new());
                [columns, self.each(&it.aggr_expr)].concat()
            }
            LogicalPlan::Distinct(Distinct::On(it)) => {
                self.choose(&it.on_expr, Bearing::GroupBy);
                self.choose(it.sort_expr.iter().flatten().map(|it| &it.expr), Bearing::Sort);
                self.each(&it.select_expr)
            }
            LogicalPlan::Join(it) => {
                self.choose(
                    it.on.iter().flat_map(|it| [&it.0, &it.1]).chain(&it.filter),
                    Bearing::Join,
                );
                it.schema
                    .columns()
                    .iter()
                    .map(|it| self.column(it, first).unwrap_or_default())
                    .collect()
            }
            LogicalPlan::Union(_) | LogicalPlan::RecursiveQuery(_) => {
                let at = |nth| {
                    self.inputs[first..]
                        .iter()
                        .filter_map(|it| it.1.get(nth))
                        .flatten()
                        .cloned()
                        .collect()
                };
                (0..plan.schema().fields().len()).map(|nth: usize| at(nth)).collect()
            }
            LogicalPlan::Unnest(it) => {
                let (input, lists) = (passed(self), it.list_type_columns.iter().map(|it| it.0));
                let opened = Vec::from_iter(lists.chain(it.struct_type_columns.iter().copied()));
                let least = |at| {
                    if opened.contains(at) { Bearing::Transformation } else { Bearing::Identity }
                };
                it.dependency_indices
                    .iter()
                    .map(|at| at_least(&input[*at], least(at)).collect())
                    .collect()
            }
            LogicalPlan::Values(it) => {
                let rows = Vec::from_iter(it.values.iter().map(|row| self.each(row)));
                (0..it.schema.fields().len())
                    .map(|at| rows.iter().flat_map(|row| row[at].clone()).collect())
                    .collect()
            }
            // A window, a session, `changes` or an `ASOF` join. The columns that it adds come from those that it looks at.
            LogicalPlan::Extension(it) => {
                let own = it.node.expressions();
                let bearing =
                    if it.node.inputs().len() > 1 { Bearing::Join } else { Bearing::Window };
                self.choose(&own, bearing);
                let added = Origins::from_iter(
                    own.iter().flat_map(|it| self.value(it, Bearing::Transformation)),
                );
                let by_name = |it: &Column| self.column(&Column::from_name(&it.name), first);
                let of =
                    |it| self.column(it, first).or_else(|| by_name(it)).unwrap_or(added.clone());
                plan.schema().columns().iter().map(of).collect()
            }
            _ => passed(self),
        }
    }

    fn column(&self, column: &Column, first: usize) -> Option<Origins> {
        let mut inputs = self.inputs[first..].iter().rev();
        inputs.find_map(|(schema, all)| all.get(schema.maybe_index_of_column(column)?).cloned())
    }

    fn each<'e>(&mut self, values: impl IntoIterator<Item = &'e Expr>) -> Vec<Origins> {
        values.into_iter().map(|it| self.value(it, Bearing::Identity)).collect()
    }

    fn choose<'e>(&mut self, values: impl IntoIterator<Item = &'e Expr>, bearing: Bearing) {
        for value in values {
            let origins = self.value(value, bearing);
            self.found.rows.extend(origins);
        }
    }

    fn value(&mut self, value: &Expr, least: Bearing) -> Origins {
        let mut parts: Vec<(&Expr, Bearing)> = Vec::new();
        let (mut origins, mut subquery) = (Origins::new(), None);
        match value {
            Expr::Column(it) | Expr::OuterReferenceColumn(_, it) => {
                return at_least(&self.column(it, 0).unwrap_or_default(), least).collect();
            }
            Expr::Alias(it) => parts.push((&it.expr, least)),
            Expr::Cast(it) => parts.push((&it.expr, least)),
            Expr::ScalarFunction(it) if it.name() == NOT_NULL => {
                parts.extend(it.args.iter().map(|it| (it, least)))
            }
            Expr::ScalarSubquery(it) => subquery = Some((it, Some(Bearing::Identity))),
            Expr::Exists(it) => subquery = Some((&it.subquery, None)),
            Expr::InSubquery(it) => {
                parts.push((&it.expr, Bearing::Transformation));
                subquery = Some((&it.subquery, Some(Bearing::Transformation)));
            }
            Expr::SetComparison(it) => {
                parts.push((&it.expr, Bearing::Transformation));
                subquery = Some((&it.subquery, Some(Bearing::Transformation)));
            }
            // Which of a change's clauses a row meets has decided the rows.
            Expr::Case(it)
                if it
                    .expr
                    .as_ref()
                    .and_then(|it| it.try_as_col())
                    .is_some_and(|it| it.name == ACTION) =>
            {
                parts.extend(it.when_then_expr.iter().map(|it| (&*it.1, least)));
            }
            Expr::Case(it) => {
                let (conditions, values) = (
                    it.when_then_expr.iter().map(|it| &it.0),
                    it.when_then_expr.iter().map(|it| &it.1),
                );
                parts.extend(conditions.chain(&it.expr).map(|it| (&**it, Bearing::Conditional)));
                parts
                    .extend(values.chain(&it.else_expr).map(|it| (&**it, Bearing::Transformation)));
            }
            Expr::AggregateFunction(it) => {
                parts.extend(it.params.args.iter().map(|it| (it, Bearing::Aggregation)));
                parts.extend(it.params.filter.iter().map(|it| (&**it, Bearing::Conditional)));
                parts.extend(it.params.order_by.iter().map(|it| (&it.expr, Bearing::Sort)));
            }
            Expr::WindowFunction(it) => {
                let frame = it
                    .params
                    .partition_by
                    .iter()
                    .chain(it.params.order_by.iter().map(|it| &it.expr));
                parts.extend(it.params.args.iter().map(|it| (it, Bearing::Aggregation)));
                parts.extend(it.params.filter.iter().map(|it| (&**it, Bearing::Conditional)));
                parts.extend(frame.map(|it| (it, Bearing::Window)));
            }
            other => {
                _ = other.apply_children(|it| {
                    parts.push((it, Bearing::Transformation));
                    Ok(TreeNodeRecursion::Continue)
                });
            }
        }
        if let Some((query, bearing)) = subquery {
            let outer = std::mem::take(&mut self.found.rows);
            for (column, bearing) in
                self.plan(&query.subquery).iter().filter_map(|it| Some((it, bearing?)))
            {
                origins.extend(at_least(column, bearing.max(least)));
            }
            // What decides its rows decides only this value.
            let own = std::mem::replace(&mut self.found.rows, outer);
            origins.extend(own.into_iter().map(|it| (it.0, it.1, least.max(Bearing::Conditional))));
        }
        origins.extend(
            parts.into_iter().flat_map(|(part, bearing)| self.value(part, bearing.max(least))),
        );
        origins
    }
}
