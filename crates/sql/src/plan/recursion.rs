//! DataFusion drops the columns of a recursive query that are not selected from it, even those that its next step reads.
//! It leaves one alone that has a subquery, so its start is made one.

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, RecursiveQuery};

pub(super) fn keep_columns(plan: LogicalPlan) -> Result<LogicalPlan> {
    plan.transform_up_with_subqueries(|plan| {
        let LogicalPlan::RecursiveQuery(query) = plan else { return Ok(Transformed::no(plan)) };
        let names = query.static_term.schema().columns();
        let start = LogicalPlanBuilder::from(query.static_term).alias("(start)")?;
        let columns = start.schema().columns().into_iter().zip(names);
        let columns =
            columns.map(|(it, name)| Expr::Column(it).alias_qualified(name.relation, name.name));
        let static_term = start.project(columns)?.build()?.into();
        Ok(Transformed::yes(LogicalPlan::RecursiveQuery(RecursiveQuery { static_term, ..query })))
    })
    .data()
}
