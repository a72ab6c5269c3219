//! `EXCEPT ALL` and `INTERSECT ALL`. DataFusion plans them as an anti and a semi join, which miscount
//! duplicates. Here each distinct row is counted on both sides, and then repeated.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult};
use datafusion::common::{Column, NullEquality, Result, ScalarValue, UnnestOptions};
use datafusion::functions::core::expr_fn::least;
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::functions_nested::expr_fn::range;
use datafusion::logical_expr::{
    Distinct, Expr, Join, JoinType, LogicalPlan, LogicalPlanBuilder, Projection, ident, lit,
};

const TAGS: [&str; 2] = ["__in_left", "__in_right"];
const COUNTS: [&str; 2] = ["__left_count", "__right_count"];
const COPY: &str = "__copy";

/// Before optimisation, only a set operation makes a join in which NULL equals NULL. One whose left
/// side is distinct is right as it is.
pub(super) fn count_duplicates(plan: LogicalPlan) -> Result<LogicalPlan> {
    plan.transform_up_with_subqueries(|plan| match &plan {
        LogicalPlan::Join(join)
            if join.null_equality == NullEquality::NullEqualsNull
                && matches!(join.join_type, JoinType::LeftAnti | JoinType::LeftSemi)
                && !matches!(*join.left, LogicalPlan::Distinct(Distinct::All(_))) =>
        {
            counted(join).map(Transformed::yes)
        }
        _ => Ok(Transformed::no(plan)),
    })
    .data()
}

fn counted(join: &Join) -> Result<LogicalPlan> {
    let names: Vec<_> = (0..join.schema.fields().len()).map(|it| format!("__value_{it}")).collect();
    let values = || names.iter().map(ident);
    let tagged = |side: &Arc<LogicalPlan>, own: &str| {
        let columns = side.schema().columns().into_iter().zip(&names);
        let columns = columns.map(|(column, name)| Expr::Column(column).alias(name));
        let tags = TAGS.map(|it| lit(ScalarValue::Boolean((it == own).then_some(true))).alias(it));
        LogicalPlanBuilder::from(side.clone()).project(columns.chain(tags))
    };
    let [left, right] = COUNTS.map(ident);
    let copies = match join.join_type {
        JoinType::LeftAnti => left - right,
        _ => least(vec![left, right]),
    };
    let counts = [0, 1].map(|side| count(ident(TAGS[side])).alias(COUNTS[side]));
    let options = UnnestOptions::new().with_preserve_nulls(false);
    let repeated = tagged(&join.left, TAGS[0])?
        .union(tagged(&join.right, TAGS[1])?.build()?)?
        .aggregate(values(), counts)?
        .filter(copies.clone().gt(lit(0_i64)))?
        .project(values().chain([range(lit(0_i64), copies, lit(1_i64)).alias(COPY)]))?
        .unnest_column_with_options(Column::from_name(COPY), options)?
        .build()?;
    let restored = (values().zip(join.schema.iter()))
        .map(|(value, (table, field))| value.alias_qualified(table.cloned(), field.name()));
    Projection::try_new(restored.collect(), Arc::new(repeated)).map(LogicalPlan::Projection)
}
