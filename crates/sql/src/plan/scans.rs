//! DataFusion takes two scans of one name for equal, and computes equal subqueries once. But `range(1)`
//! and `range(2)` have one name, and so have the files `a/x.csv` and `b/x.csv`.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult};
use datafusion::common::{Result, TableReference};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};

/// Gives each further table of a name a number, and the name as its alias.
pub(super) fn tell_apart(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut tables = HashMap::new();
    plan.transform_up_with_subqueries(|plan| {
        let LogicalPlan::TableScan(scan) = &plan else { return Ok(Transformed::no(plan)) };
        let (mut name, mut nth) = (scan.table_name.clone(), 1);
        while !Arc::ptr_eq(tables.entry(name.clone()).or_insert(scan.source.clone()), &scan.source)
        {
            nth += 1;
            name = TableReference::bare(format!("({nth}) {}", scan.table_name));
        }
        if nth == 1 {
            return Ok(Transformed::no(plan));
        }
        let numbered =
            LogicalPlanBuilder::scan(name, scan.source.clone(), scan.projection.clone())?;
        numbered.alias(scan.table_name.clone())?.build().map(Transformed::yes)
    })
    .data()
}
