//! A source whose records change its rows, as a view of an append-only *log*.
//!
//! The log has a row for each image: the declared columns, and then hidden ones. With a key, the
//! table is each key's last image, unless that is a delete. Without one, it is each row as many
//! times as it came and didn't go. Neither depends on the order in which the log is read, and both
//! are plans that either engine runs like any other.

mod fence;

use std::borrow::Cow;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, Result, TableReference, UnnestOptions};
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::functions_nested::range::range_udf;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::{
    Aggregate, Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs,
    TableSource, ident, lit, when,
};

pub(crate) use self::fence::{Fence, remove_fences};
use crate::SourceTable;
use crate::changes::{DELETE, INSERT, OP};
use crate::functions::Function;

/// Whether the image is of a row that goes. If the log has it, it is the first hidden column.
pub(crate) const IS_DELETED: &str = "(is deleted)";
const PLACE: &str = "(place)";
const COUNT: &str = "(count)";

/// A column by which later images sort after earlier ones.
pub fn order(nth: usize) -> String {
    format!("(order {})", nth + 1)
}

/// A generated column that is left NULL in a delete, whose other columns may hold anything.
pub(crate) fn unless_deleted(column: &str) -> String {
    format!("({column} unless deleted)")
}

/// What queries see. DataFusion puts its plan in place of its scan.
pub(crate) struct Current {
    declared: SchemaRef,
    plan: LogicalPlan,
}

impl TableSource for Current {
    fn schema(&self) -> SchemaRef {
        self.declared.clone()
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        Some(Cow::Borrowed(&self.plan))
    }
}

impl Current {
    pub fn new(log: Arc<SourceTable>, declared: Schema, key: &[usize]) -> Result<Self> {
        let names: Vec<_> = declared.fields().iter().map(|it| it.name().as_str()).collect();
        let scan = LogicalPlanBuilder::scan(TableReference::bare(&*log.name), log.clone(), None)?;
        let plan =
            if key.is_empty() { net(scan, &names)? } else { last(scan, &log.schema, &names, key)? };
        let key = key.iter().map(|it| names[*it].to_owned()).collect();
        Ok(Self { declared: Arc::new(declared), plan: Fence { input: plan, key }.into_plan() })
    }
}

fn last(
    scan: LogicalPlanBuilder,
    log: &Schema,
    names: &[&str],
    key: &[usize],
) -> Result<LogicalPlan> {
    let has = |name: &str| log.column_with_name(name).is_some();
    let column =
        |name: &str| Expr::Column(Column::new(scan.schema().qualified_field(0).0.cloned(), name));
    let newest_first =
        (0..).map(order).take_while(|it| has(it)).map(|it| column(&it).sort(false, false));
    let place = row_number()
        .partition_by(key.iter().map(|it| column(names[*it])).collect())
        .order_by(newest_first.collect())
        .build()?;
    let mut plan =
        scan.clone().window([place.alias(PLACE)])?.filter(ident(PLACE).eq(lit(1_u64)))?;
    if has(IS_DELETED) {
        plan = plan.filter(!column(IS_DELETED))?;
    }
    let value = |name: &&str| match unless_deleted(name) {
        guarded if has(&guarded) => column(&guarded).alias(*name),
        _ => column(name),
    };
    plan.project(names.iter().map(value))?.build()
}

fn net(scan: LogicalPlanBuilder, names: &[&str]) -> Result<LogicalPlan> {
    let columns = || names.iter().map(|name| ident(*name));
    let weight = when(ident(IS_DELETED), lit(-1_i64)).otherwise(lit(1_i64))?;
    // DataFusion would go on taking the groups for unique once they are repeated, and so drop a
    // DISTINCT. It can't see through a function.
    let repeated = Function::define(
        "repeated",
        Function::as_given,
        Function::like_first,
        |args: ScalarFunctionArgs| Ok(args.args[0].clone()),
    );
    let first = columns().take(1).map(|it| repeated.call(vec![it]).alias(names[0]));
    let copies = range_udf().call(vec![ident(COUNT)]).alias(PLACE);
    let options = UnnestOptions::new().with_preserve_nulls(false);
    scan.aggregate(columns(), [sum(weight).alias(COUNT)])?
        .filter(ident(COUNT).gt(lit(0_i64)))?
        .project(first.chain(columns().skip(1)).chain([copies]))?
        .unnest_column_with_options(Column::from_name(PLACE), options)?
        .project(columns())?
        .build()
}

/// For an optimised plan: the rows of an exact log are counted by only those columns that are read.
pub(crate) fn narrow(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Projection(above) = &plan else { return Ok(Transformed::no(plan)) };
    let (filter, below) = match &*above.input {
        LogicalPlan::Filter(it) => (Some(&it.predicate), &*it.input),
        other => (None, other),
    };
    let LogicalPlan::Aggregate(net) = below else { return Ok(Transformed::no(plan)) };
    let mut scan = &*net.input;
    while let LogicalPlan::Projection(it) = scan {
        scan = &it.input;
    }
    let is_exact = matches!(scan, LogicalPlan::TableScan(it) if SourceTable::of(it).is_some_and(|it| it.source.is_log_exact() && it.schema.column_with_name(IS_DELETED).is_some()));
    if !is_exact || !net.schema.has_column_with_unqualified_name(COUNT) {
        return Ok(Transformed::no(plan));
    }
    let read = Vec::from_iter(above.expr.iter().chain(filter).flat_map(Expr::column_refs));
    let keys =
        net.group_expr.iter().filter(|it| it.try_as_col().is_none_or(|it| read.contains(&it)));
    let net =
        Aggregate::try_new(net.input.clone(), keys.cloned().collect(), net.aggr_expr.clone())?;
    let rows = filter
        .into_iter()
        .try_fold(LogicalPlanBuilder::new(LogicalPlan::Aggregate(net)), |rows, it| {
            rows.filter(it.clone())
        })?;
    rows.project(above.expr.clone())?.build().map(Transformed::yes)
}

/// Every image in the log with its `_op`, if `plan` is just a table whose log has deletes.
pub(crate) fn images(mut plan: &LogicalPlan) -> Result<Option<LogicalPlan>> {
    let columns = plan.schema().fields().len();
    while let LogicalPlan::SubqueryAlias(alias) = plan {
        plan = &alias.input;
    }
    if Fence::of(plan).is_none() {
        return Ok(None);
    }
    while let [input] = plan.inputs()[..] {
        plan = input;
    }
    let LogicalPlan::TableScan(scan) = plan else { return Ok(None) };
    if !SourceTable::of(scan).is_some_and(|it| it.source.log_columns().has_deletes) {
        return Ok(None);
    }
    let declared = plan.schema().columns().into_iter().take(columns).map(Expr::Column);
    let op = when(ident(IS_DELETED), lit(DELETE)).otherwise(lit(INSERT))?.alias(OP);
    LogicalPlanBuilder::new(plan.clone()).project(declared.chain([op]))?.build().map(Some)
}
