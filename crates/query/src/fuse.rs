//! Moves the row-wise nodes above each source table into its scan, where a failing row can still be
//! traced to its record and set aside. An aggregate's arguments go there too.

use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, Projection, TableScan, ident};
use datafusion::physical_expr::expressions::Column;
use freshet_core::Result;
use freshet_eval::{Feed, Step};
use freshet_sql::SourceTable;
use freshet_sql::error::{external, planning};

use crate::scan::Scan;
use crate::{Checked, Quarantine};

type Fallible<T> = datafusion::common::Result<T>;

pub(crate) fn scans(
    plan: LogicalPlan,
    props: &ExecutionProps,
    checked: &Checked,
    quarantine: &Arc<Quarantine>,
) -> Result<LogicalPlan> {
    let mut count = 0;
    let fused = plan.transform_up_with_subqueries(|plan| {
        let fused = match &plan {
            LogicalPlan::TableScan(scan) if let Some(table) = SourceTable::of(scan) => {
                let all = || (0..table.schema.fields().len()).collect();
                let mut columns: Vec<usize> = scan.projection.clone().unwrap_or_else(all);
                let own = scan.projected_schema.as_arrow();
                let kept = own
                    .fields()
                    .iter()
                    .enumerate()
                    .map(|(index, it)| Arc::new(Column::new(it.name(), index)) as _);
                let keep = Step::project(kept.collect(), own);
                let others = checked.get(&table.name).into_iter().flatten();
                columns.extend(others.filter(|it| !columns.contains(it)).collect::<Vec<_>>());
                let feed = Feed::new(table, &columns, props).map_err(external)?;
                let scan = Scan::new(feed, quarantine.clone()).then(keep);
                // DataFusion would take scans of one name for equal, whatever they have absorbed.
                count += 1;
                let name = TableReference::bare(format!("{} ({count})", scan.name()));
                Some(stand_in(&plan, name, scan))
            }
            LogicalPlan::Aggregate(aggregate) => hoist(aggregate, props)?,
            _ => absorb(&plan, props),
        };
        Ok(fused.map_or(Transformed::no(plan), Transformed::yes))
    });
    fused.data().map_err(planning)
}

/// A node that reads `scan`, and has the columns of `plan`.
fn stand_in(plan: &LogicalPlan, table_name: TableReference, scan: Scan) -> LogicalPlan {
    LogicalPlan::TableScan(TableScan {
        table_name,
        source: provider_as_source(Arc::new(scan.giving(plan.schema().inner().clone()))),
        projection: None,
        projected_schema: plan.schema().clone(),
        filters: Vec::new(),
        fetch: None,
    })
}

/// `plan`, as one scan, if it is a row-wise step over one. A step that needs more than its row, such
/// as a subquery's result, doesn't compile here and is left to DataFusion.
fn absorb(plan: &LogicalPlan, props: &ExecutionProps) -> Option<LogicalPlan> {
    let [LogicalPlan::TableScan(input)] = plan.inputs()[..] else { return None };
    let provider = source_as_provider(&input.source).ok()?;
    let scan = provider.downcast_ref::<Scan>()?.clone();
    match plan {
        LogicalPlan::SubqueryAlias(_) => Some(stand_in(plan, input.table_name.clone(), scan)),
        _ => {
            let steps = Step::before(plan).into_iter().chain([Step::of(plan, props).ok()??]);
            Some(stand_in(plan, input.table_name.clone(), steps.fold(scan, Scan::then)))
        }
    }
}

fn hoist(aggregate: &Aggregate, props: &ExecutionProps) -> Fallible<Option<LogicalPlan>> {
    if aggregate.group_expr.iter().any(|it| matches!(it, Expr::GroupingSet(_))) {
        return Ok(None);
    }
    let mut values: Vec<_> =
        aggregate.input.schema().columns().into_iter().map(Expr::Column).collect();
    let mut lift = |expr: Expr| {
        if matches!(expr, Expr::Column(_)) || !expr.any_column_refs() {
            return expr;
        }
        let name = format!("argument {}", values.len());
        values.push(expr.alias(&name));
        ident(name)
    };
    let names = NamePreserver::new_for_projection();
    let keys = aggregate
        .group_expr
        .iter()
        .map(|key| names.save(key).restore(lift(key.clone().unalias())))
        .collect();
    let calls = aggregate.aggr_expr.iter().map(|call| {
        let lifted = call.clone().unalias().map_children(|it| Ok(Transformed::yes(lift(it))))?;
        Ok(names.save(call).restore(lifted.data))
    });
    let calls = calls.collect::<Fallible<_>>()?;
    let arguments = LogicalPlan::Projection(Projection::try_new(values, aggregate.input.clone())?);
    let Some(input) = absorb(&arguments, props) else { return Ok(None) };
    let hoisted =
        Aggregate::try_new_with_schema(Arc::new(input), keys, calls, aggregate.schema.clone())?;
    Ok(Some(LogicalPlan::Aggregate(hoisted)))
}
