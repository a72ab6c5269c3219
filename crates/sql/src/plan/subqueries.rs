//! Rewrites of subqueries that come before DataFusion turns them into joins.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, JoinType, Result, exec_err};
use datafusion::functions_aggregate::expr_fn::{count, first_value};
use datafusion::logical_expr::expr::{Exists, InSubquery, SetQuantifier};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{conjunction, merge_schema, split_conjunction};
use datafusion::logical_expr::{
    Expr, ExprSchemable, Filter, LogicalPlan, LogicalPlanBuilder, Operator, ScalarFunctionArgs,
    Subquery, binary_expr, ident, lit, when,
};

use super::Mode;
use crate::functions::{Function, column};

/// Writes `IN` with `EXISTS` wherever it matters that it can be NULL, which DataFusion's joins forget
/// under an `OR`, with a correlation, or once a filter has been moved to their other side.
pub(super) fn spell_out_nulls(plan: LogicalPlan, mode: Mode) -> Result<LogicalPlan> {
    plan.transform_up_with_subqueries(|plan| {
        if let LogicalPlan::Projection(select) = &plan {
            let (input, names) = (select.input.schema().clone(), NamePreserver::new(&plan));
            return plan.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(as_counts(expr, &input, mode)?.update_data(|it| name.restore(it)))
            });
        }
        let LogicalPlan::Filter(filter) = &plan else { return Ok(Transformed::no(plan)) };
        let mut conditions = Vec::new();
        let predicate = filter.predicate.clone().transform_up(test_only_row).data()?;
        for condition in split_conjunction(&predicate) {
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

/// DataFusion has `EXISTS` and `IN` only in a filter. Among the columns, they count their rows.
fn as_counts(expr: Expr, input: &DFSchema, mode: Mode) -> Result<Transformed<Expr>> {
    let as_exists = |expr| {
        let Expr::InSubquery(it) = expr else { return Ok(Transformed::no(expr)) };
        let is_present = Expr::Exists(Exists::new(equal_elements(&it, input)?, false));
        let is_absent = is_absent(&it, input, mode)?;
        when(is_present, lit(!it.negated))
            .when(is_absent, lit(it.negated))
            .end()
            .map(Transformed::yes)
    };
    let as_count = |expr| {
        let Expr::Exists(Exists { subquery, negated }) = expr else {
            return Ok(Transformed::no(expr));
        };
        let rows = LogicalPlanBuilder::from(subquery.subquery.clone())
            .aggregate(Vec::<Expr>::new(), [count(lit(1_i64))])?;
        let only = Expr::Column(rows.schema().columns().remove(0));
        let rows = Expr::ScalarSubquery(subquery.with_plan(rows.project([only])?.build()?.into()));
        Ok(Transformed::yes(if negated { rows.eq(lit(0_i64)) } else { rows.gt(lit(0_i64)) }))
    };
    expr.transform_up(test_only_row)?
        .transform_data(|it| it.transform_up(as_exists))?
        .transform_data(|it| it.transform_up(as_count))
}

/// A correlated aggregate without keys has a row even where nothing matches. DataFusion knows that
/// only of a scalar subquery, so any other test of that row is written with those.
fn test_only_row(expr: Expr) -> Result<Transformed<Expr>> {
    let (subquery, comparison, if_none) = match &expr {
        Expr::Exists(it) => (&it.subquery, None, it.negated),
        Expr::InSubquery(it) => {
            let op = if it.negated { Operator::NotEq } else { Operator::Eq };
            (&it.subquery, Some((&it.expr, op)), it.negated)
        }
        Expr::SetComparison(it) => {
            (&it.subquery, Some((&it.expr, it.op)), matches!(it.quantifier, SetQuantifier::All))
        }
        _ => return Ok(Transformed::no(expr)),
    };
    let LogicalPlan::Projection(select) = subquery.subquery.as_ref() else {
        return Ok(Transformed::no(expr));
    };
    let (row, having) = match select.input.as_ref() {
        LogicalPlan::Filter(it) => (&it.input, Some(it.predicate.clone())),
        _ => (&select.input, None),
    };
    let is_one_row = matches!(row.as_ref(), LogicalPlan::Aggregate(it) if it.group_expr.is_empty());
    if !is_one_row || subquery.outer_ref_columns.is_empty() {
        return Ok(Transformed::no(expr));
    }
    let scalar = |value: Expr| -> Result<Expr> {
        let plan = LogicalPlanBuilder::from(row.clone()).project([value])?.build()?;
        Ok(Expr::ScalarSubquery(subquery.with_plan(Arc::new(plan))))
    };
    let test = match comparison {
        Some((value, op)) => binary_expr((**value).clone(), op, scalar(select.expr[0].clone())?),
        None => lit(!if_none),
    };
    Ok(Transformed::yes(match having {
        Some(having) => when(scalar(having.alias("(has a row)"))?, test).otherwise(lit(if_none))?,
        None => test,
    }))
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

/// The rows of `IN`'s subquery. Their own column could bear the name of one of the value's.
fn elements(it: &InSubquery) -> Result<LogicalPlanBuilder> {
    let rows = &it.subquery.subquery;
    let element = Expr::Column(rows.schema().columns().remove(0)).alias(ELEMENT);
    LogicalPlanBuilder::from(rows.clone()).project([element])
}

/// Those of them that equal the value.
fn equal_elements(it: &InSubquery, input: &DFSchema) -> Result<Subquery> {
    let mut referred = it.subquery.outer_ref_columns.clone();
    let value = it.expr.clone().transform_up(|expr| {
        let Expr::Column(column) = expr else { return Ok(Transformed::no(expr)) };
        let field = Expr::Column(column.clone()).to_field(input)?.1;
        referred.push(Expr::OuterReferenceColumn(field, column));
        Ok(Transformed::yes(referred[referred.len() - 1].clone()))
    })?;
    let equal = elements(it)?.filter(ident(ELEMENT).eq(value.data))?.build()?;
    Ok(Subquery { outer_ref_columns: referred, ..it.subquery.with_plan(Arc::new(equal)) })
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
    let has_no_null = none_of(elements(it)?.filter(ident(ELEMENT).is_null())?)?;
    let can_be_told = it.expr.clone().is_not_null().or(none_of(elements(it)?)?);
    Ok(none(equal_elements(it, input)?).and(has_no_null).and(can_be_told))
}

/// Makes each scalar subquery that stands alone a join with its one row.
pub(super) fn join_scalars(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut joined = 0;
    plan.transform_up_with_subqueries(|plan| {
        let [input] = plan.inputs()[..] else { return Ok(Transformed::no(plan)) };
        let (mut input, names) = (input.clone(), NamePreserver::new(&plan));
        let columns = plan.schema().columns();
        let rewritten = plan.map_expressions(|expr| {
            let name = names.save(&expr);
            let rewritten = expr.transform_up(|expr| match expr {
                Expr::ScalarSubquery(it) if it.outer_ref_columns.is_empty() => {
                    joined += 1;
                    let name = format!("(subquery {joined})");
                    let row = one_row(&it.subquery, &name)?;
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
            if merge_schema(&plan.inputs()).fields().len() == input.schema().fields().len() {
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

/// `rows` as one column called `name`, which fails where there is more than one.
fn one_row(rows: &Arc<LogicalPlan>, name: &str) -> Result<LogicalPlan> {
    let (value, plan) =
        (Expr::Column(rows.schema().columns().remove(0)), LogicalPlanBuilder::from(rows.clone()));
    if rows.max_rows().is_some_and(|it| it <= 1) {
        return plan.project([value.alias(name)])?.build();
    }
    let check =
        |args: ScalarFunctionArgs| match column(&args, 1)?.as_primitive::<Int64Type>().values() {
            counts if counts.iter().all(|it| *it <= 1) => Ok(args.args[0].clone()),
            _ => exec_err!("a scalar subquery gives more than one row"),
        };
    let only = Function::define("only_row", Function::as_given, Function::like_first, check);
    let calls = [first_value(value, vec![]).alias("(value)"), count(lit(1_i64)).alias("(rows)")];
    let only = only.call(vec![ident("(value)"), ident("(rows)")]).alias(name);
    plan.aggregate(Vec::<Expr>::new(), calls)?.project([only])?.build()
}
