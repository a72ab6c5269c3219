//! Rewrites of subqueries that come before DataFusion turns them into joins.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, DFSchema, JoinType, Result, exec_err, plan_err};
use datafusion::functions_aggregate::expr_fn::{count, first_value};
use datafusion::logical_expr::expr::{Exists, InSubquery, SetQuantifier};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{
    Expr, ExprSchemable, Filter, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs, Subquery,
    binary_expr, ident, lit, when,
};

use super::Mode;
use crate::functions::{Function, column};

/// Writes `IN` with `EXISTS` wherever it matters that it can be NULL, which DataFusion's joins forget
/// under an `OR`, with a correlation, or once a filter has been moved to their other side.
pub(super) fn spell_out_nulls(plan: LogicalPlan, mode: Mode) -> Result<LogicalPlan> {
    plan.transform_up_with_subqueries(|plan| {
        let LogicalPlan::Filter(filter) = &plan else { return Ok(Transformed::no(plan)) };
        let mut conditions = Vec::new();
        for condition in split_conjunction(&filter.predicate) {
            conditions.push(holds(condition.clone(), true, filter.input.schema(), mode)?);
        }
        match conjunction(conditions).filter(|it| *it != filter.predicate) {
            Some(it) => Ok(Transformed::yes(LogicalPlan::Filter(Filter::try_new(
                it,
                filter.input.clone(),
            )?))),
            None => Ok(Transformed::no(plan)),
        }
    })
    .data()
}

/// DataFusion has `EXISTS`, `IN`, `ANY` and `ALL` only in a filter. Elsewhere, they count rows.
pub(super) fn as_counts(expr: Expr, input: &DFSchema) -> Result<Expr> {
    let exists = |subquery| Expr::Exists(Exists::new(subquery, false));
    let as_exists = |expr| {
        let value = match expr {
            Expr::InSubquery(it) => {
                let equal = elements_where(&it.subquery, &it.expr, input, Expr::eq)?;
                let is_absent = is_absent(&it, input, Mode::Stream)?;
                when(exists(equal), lit(!it.negated)).when(is_absent, lit(it.negated)).end()
            }
            Expr::SetComparison(it) => {
                let some = |test: fn(Expr) -> Expr| {
                    let compare = |value, element| test(binary_expr(value, it.op, element));
                    elements_where(&it.subquery, &it.expr, input, compare).map(exists)
                };
                let is_any = it.quantifier == SetQuantifier::Any;
                when(some(if is_any { Expr::is_true } else { Expr::is_false })?, lit(is_any))
                    .when(!some(Expr::is_null)?, lit(!is_any))
                    .end()
            }
            other => return Ok(Transformed::no(other)),
        };
        value.map(Transformed::yes)
    };
    let as_count = |expr| {
        let Expr::Exists(Exists { subquery, negated }) = expr else {
            return Ok(Transformed::no(expr));
        };
        let rows = match subquery.subquery.as_ref() {
            LogicalPlan::Projection(it) => it.input.clone(),
            _ => subquery.subquery.clone(),
        };
        let rows = LogicalPlanBuilder::from(rows)
            .aggregate(Vec::<Expr>::new(), [count(lit(1_i64)).alias("(matches)")])?
            .project([ident("(matches)")])?;
        let rows = Expr::ScalarSubquery(subquery.with_plan(rows.build()?.into()));
        Ok(Transformed::yes(if negated { rows.eq(lit(0_i64)) } else { rows.gt(lit(0_i64)) }))
    };
    expr.transform_up(as_exists)?.data.transform_up(as_count).data()
}

/// A condition that is true just where `expr` is `wanted`.
fn holds(expr: Expr, wanted: bool, input: &DFSchema, mode: Mode) -> Result<Expr> {
    use datafusion::logical_expr::Operator::{And, Or};
    if !expr.exists(|it| Ok(matches!(it, Expr::InSubquery(_))))? {
        return Ok(if wanted { expr } else { !expr });
    }
    match expr {
        Expr::Not(inner) => holds(*inner, !wanted, input, mode),
        Expr::BinaryExpr(it) if matches!(it.op, And | Or) => {
            let (left, right) =
                (holds(*it.left, wanted, input, mode)?, holds(*it.right, wanted, input, mode)?);
            Ok(if (it.op == And) == wanted { left.and(right) } else { left.or(right) })
        }
        Expr::InSubquery(it) if it.negated == wanted => is_absent(&it, input, mode),
        Expr::InSubquery(it) => Ok(Expr::InSubquery(InSubquery { negated: false, ..it })),
        other => {
            let value = other.transform_up(|expr| {
                let Expr::InSubquery(it) = expr else { return Ok(Transformed::no(expr)) };
                let (is_absent, negated) = (is_absent(&it, input, mode)?, it.negated);
                let is_present = Expr::InSubquery(InSubquery { negated: false, ..it });
                let value = when(is_present, lit(!negated)).when(is_absent, lit(negated));
                value.end().map(Transformed::yes)
            });
            Ok(if wanted { value?.data } else { !value?.data })
        }
    }
}

const ELEMENT: &str = "(element)";

/// The rows of a subquery that a value is compared with. Their own column could bear the name of one
/// of the value's.
fn elements(subquery: &Subquery) -> Result<LogicalPlanBuilder> {
    let rows = &subquery.subquery;
    let [column] = &rows.schema().columns()[..] else {
        return plan_err!("a subquery that a value is compared with must have one column");
    };
    LogicalPlanBuilder::from(rows.clone()).project([Expr::Column(column.clone()).alias(ELEMENT)])
}

/// Those of them that pass a `test`, which is given the value and the element.
fn elements_where(
    subquery: &Subquery,
    value: &Expr,
    input: &DFSchema,
    test: impl Fn(Expr, Expr) -> Expr,
) -> Result<Subquery> {
    let mut referred = subquery.outer_ref_columns.clone();
    let value = value.clone().transform_up(|expr| {
        let Expr::Column(column) = expr else { return Ok(Transformed::no(expr)) };
        let field = Expr::Column(column.clone()).to_field(input)?.1;
        referred.push(Expr::OuterReferenceColumn(field, column));
        Ok(Transformed::yes(referred[referred.len() - 1].clone()))
    })?;
    let passed = elements(subquery)?.filter(test(value.data, ident(ELEMENT)))?.build()?;
    Ok(Subquery { outer_ref_columns: referred, ..subquery.with_plan(Arc::new(passed)) })
}

/// True where `value IN (subquery)` is false, and not NULL.
fn is_absent(it: &InSubquery, input: &DFSchema, mode: Mode) -> Result<Expr> {
    let none = |subquery| Expr::Exists(Exists { subquery, negated: true });
    // Without a key to join by, a batch would pair each row with every element.
    let none_of = |rows: LogicalPlanBuilder| -> Result<Expr> {
        let rows = match mode {
            Mode::Batch if it.subquery.outer_ref_columns.is_empty() => rows.limit(0, Some(1))?,
            _ => rows,
        };
        Ok(none(it.subquery.with_plan(Arc::new(rows.build()?))))
    };
    let has_no_null = none_of(elements(&it.subquery)?.filter(ident(ELEMENT).is_null())?)?;
    let can_be_told = it.expr.clone().is_not_null().or(none_of(elements(&it.subquery)?)?);
    Ok(none(elements_where(&it.subquery, &it.expr, input, Expr::eq)?)
        .and(has_no_null)
        .and(can_be_told))
}

/// Makes each scalar subquery that stands alone a join with its one row.
pub(super) fn join_scalars(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut joined = 0;
    plan.transform_up_with_subqueries(|plan| {
        let [input] = plan.inputs()[..] else { return Ok(Transformed::no(plan)) };
        let width = input.schema().fields().len();
        let (mut input, names) = (input.clone(), NamePreserver::new(&plan));
        let columns = plan.schema().columns();
        let rewritten = plan.map_expressions(|expr| {
            let name = names.save(&expr);
            let rewritten = expr.transform_up(|expr| match expr {
                Expr::ScalarSubquery(it) if it.outer_ref_columns.is_empty() => {
                    joined += 1;
                    let name = format!("(subquery {joined})");
                    let row = one_row(&it.subquery, it.subquery.as_ref().clone(), &[], &name)?;
                    input = LogicalPlanBuilder::from(input.clone())
                        .join_on(row, JoinType::Left, [lit(true)])?
                        .build()?;
                    Ok(Transformed::yes(ident(name)))
                }
                other => Ok(Transformed::no(other)),
            })?;
            Ok(rewritten.update_data(|it| name.restore(it)))
        })?;
        rewritten.transform_data(|plan| {
            if input.schema().fields().len() == width {
                return Ok(Transformed::no(plan));
            }
            let plan = plan.with_new_exprs(plan.expressions(), vec![input])?;
            LogicalPlanBuilder::from(plan)
                .project(columns.into_iter().map(Expr::Column))?
                .build()
                .map(Transformed::yes)
        })
    })
    .data()
}

/// The value of a scalar `subquery`, as a column called `name`, for each of the `keys` with which
/// `rows` has its rows. It fails where there is more than one.
pub(super) fn one_row(
    subquery: &LogicalPlan,
    rows: LogicalPlan,
    keys: &[Column],
    name: &str,
) -> Result<LogicalPlan> {
    let [value] = &subquery.schema().columns()[..] else {
        return plan_err!("a scalar subquery must have one column");
    };
    let (value, plan) = (Expr::Column(value.clone()), LogicalPlanBuilder::from(rows));
    let keys = || keys.iter().cloned().map(Expr::Column);
    if subquery.max_rows().is_some_and(|it| it <= 1) {
        return plan.project(keys().chain([value.alias(name)]))?.build();
    }
    let check =
        |args: ScalarFunctionArgs| match column(&args, 1)?.as_primitive::<Int64Type>().values() {
            counts if counts.iter().all(|it| *it <= 1) => Ok(args.args[0].clone()),
            _ => exec_err!("a scalar subquery gives more than one row"),
        };
    let only = Function::define("only_row", Function::as_given, Function::like_first, check);
    let calls = [first_value(value, vec![]).alias("(value)"), count(lit(1_i64)).alias("(rows)")];
    let only = only.call(vec![ident("(value)"), ident("(rows)")]).alias(name);
    plan.aggregate(keys(), calls)?.project(keys().chain([only]))?.build()
}
