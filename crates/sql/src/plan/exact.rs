//! Rewrites under which a result is right or an error, where DataFusion's could be neither.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr::WindowFunctionDefinition;
use datafusion::logical_expr::expr_rewriter::{FunctionRewrite, NamePreserver};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, ExprSchemable, LogicalPlan, Projection, Window, cast, lit, when,
};
use datafusion::optimizer::AnalyzerRule;

use crate::functions::{checked, map};

/// Integer overflow is an error. This runs after type coercion, so both operands have one type.
#[derive(Debug)]
pub(super) struct CheckedIntegers;

impl AnalyzerRule for CheckedIntegers {
    fn name(&self) -> &str {
        "checked_integers"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        plan.transform_up_with_subqueries(|plan| {
            let schema = merge_schema(&plan.inputs());
            let names = NamePreserver::new(&plan);
            let plan = plan.map_expressions(|expr| {
                let name = names.save(&expr);
                let checked = expr.transform_up(|expr| {
                    check_arithmetic(expr, &schema).transform_data(mend_aggregate)
                })?;
                Ok(checked.update_data(|expr| name.restore(expr)))
            })?;
            plan.transform_data(|plan| widen_sums(plan, &schema))
        })
        .data()
    }
}

fn is_integer(expr: &Expr, schema: &DFSchema) -> bool {
    expr.get_type(schema).is_ok_and(|it| it.is_integer())
}

fn check_arithmetic(expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right })
            if checked::can_overflow(op)
                && is_integer(&right, schema)
                && is_integer(&left, schema) =>
        {
            Transformed::yes(checked::arithmetic(*left, op, *right))
        }
        Expr::Negative(value) if is_integer(&value, schema) => {
            Transformed::yes(checked::negate(*value))
        }
        expr => Transformed::no(expr),
    }
}

/// An aggregate's `FILTER` also guards its arguments, and its `ORDER BY` goes unless the order
/// matters: accumulators take the ordering columns for further arguments.
fn mend_aggregate(mut expr: Expr) -> Result<Transformed<Expr>> {
    const ORDERED: [&str; 5] =
        ["array_agg", "string_agg", "first_value", "last_value", "nth_value"];
    let Expr::AggregateFunction(call) = &mut expr else { return Ok(Transformed::no(expr)) };
    if !(ORDERED.contains(&call.func.name()) || call.func.supports_within_group_clause()) {
        call.params.order_by.clear();
    }
    if let Some(filter) = &call.params.filter {
        let may_fail = |it: &&mut Expr| it.any_column_refs() && !matches!(it, Expr::Column(_));
        for argument in call.params.args.iter_mut().filter(may_fail) {
            *argument = when(filter.as_ref().clone(), argument.clone()).end()?;
        }
    }
    Ok(Transformed::yes(expr))
}

/// A type in which a sum of such values can't overflow, if their own sum's could.
fn wide_sum(value: &Expr, schema: &DFSchema) -> Option<DataType> {
    const FOR_INTEGERS: DataType = DataType::Decimal128(38, 0);
    match value.get_type(schema).ok()? {
        integer if integer.is_integer() => Some(FOR_INTEGERS),
        // A plan may be analysed twice.
        FOR_INTEGERS if matches!(value, Expr::Cast(cast) if is_integer(&cast.expr, schema)) => None,
        DataType::Decimal128(29.., scale) => Some(DataType::Decimal256(76, scale)),
        _ => None,
    }
}

/// Sums in a wider type, and casts the totals back, which fails if they don't fit.
fn widen_sums(plan: LogicalPlan, schema: &DFSchema) -> Result<Transformed<LogicalPlan>> {
    let widen = |calls: &[Expr]| -> Result<Option<Vec<Expr>>> {
        let names = NamePreserver::new_for_projection();
        let mut changed = false;
        let widened = calls.iter().map(|call| {
            let mut widened = call.clone().unalias();
            let args = match &mut widened {
                Expr::AggregateFunction(it) if it.func.name() == "sum" => &mut it.params.args[..],
                Expr::WindowFunction(it)
                    if matches!(&it.fun, WindowFunctionDefinition::AggregateUDF(it) if it.name() == "sum") =>
                {
                    &mut it.params.args[..]
                }
                _ => &mut [],
            };
            let [value] = args else { return call.clone() };
            let Some(wide) = wide_sum(value, schema) else { return call.clone() };
            (*value, changed) = (cast(value.clone(), wide), true);
            names.save(call).restore(widened)
        });
        let widened = widened.collect();
        Ok(changed.then_some(widened))
    };
    let widened = match &plan {
        LogicalPlan::Aggregate(it) if let Some(calls) = widen(&it.aggr_expr)? => {
            LogicalPlan::Aggregate(Aggregate::try_new(
                it.input.clone(),
                it.group_expr.clone(),
                calls,
            )?)
        }
        LogicalPlan::Window(it) if let Some(calls) = widen(&it.window_expr)? => {
            LogicalPlan::Window(Window::try_new(calls, it.input.clone())?)
        }
        _ => return Ok(Transformed::no(plan)),
    };
    let columns = widened.schema().columns().into_iter().zip(plan.schema().fields());
    let narrowed = columns.map(|(column, field)| {
        let name = column.name.clone();
        match Expr::Column(column).cast_to(field.data_type(), widened.schema())? {
            narrowed @ Expr::Cast(_) => Ok(narrowed.alias(name)),
            unchanged => Ok(unchanged),
        }
    });
    let narrowed = narrowed.collect::<Result<_>>()?;
    Ok(Transformed::yes(LogicalPlan::Projection(Projection::try_new(narrowed, Arc::new(widened))?)))
}

/// A timestamp is compared with a text or a date in its own unit. DataFusion would take both to
/// nanoseconds, where `'9999-12-31'` has no value.
#[derive(Debug)]
pub(super) struct MicrosecondComparisons;

impl FunctionRewrite for MicrosecondComparisons {
    fn name(&self) -> &str {
        "microsecond_comparisons"
    }

    fn rewrite(
        &self,
        mut expr: Expr,
        schema: &DFSchema,
        _: &ConfigOptions,
    ) -> Result<Transformed<Expr>> {
        let operands: Vec<&mut Expr> = match &mut expr {
            Expr::BinaryExpr(it) if it.op.supports_propagation() && it.op.swap().is_some() => {
                vec![&mut it.left, &mut it.right]
            }
            Expr::Between(it) => vec![&mut it.expr, &mut it.low, &mut it.high],
            Expr::InList(it) => it.list.iter_mut().chain([it.expr.as_mut()]).collect(),
            _ => return Ok(Transformed::no(expr)),
        };
        let types: Vec<_> = operands.iter().map(|it| it.get_type(schema).ok()).collect();
        let time = types
            .iter()
            .flatten()
            .find(|it| matches!(it, DataType::Timestamp(TimeUnit::Microsecond, _)));
        let mut changed = false;
        for (operand, data_type) in operands.into_iter().zip(&types) {
            if let (Some(time), Some(DataType::Utf8 | DataType::Date32)) = (time, data_type) {
                (*operand, changed) = (cast(operand.clone(), time.clone()), true);
            }
        }
        Ok(Transformed::new_transformed(expr, changed))
    }
}

/// Two functions, before their arguments are coerced.
#[derive(Debug)]
pub(super) struct Arguments;

impl FunctionRewrite for Arguments {
    fn name(&self) -> &str {
        "arguments"
    }

    fn rewrite(
        &self,
        mut expr: Expr,
        _: &DFSchema,
        _: &ConfigOptions,
    ) -> Result<Transformed<Expr>> {
        let Expr::ScalarFunction(call) = &mut expr else { return Ok(Transformed::no(expr)) };
        match (call.func.name(), call.args.as_mut_slice()) {
            // The result's scale follows the digits, but only while they are a literal, not a cast.
            ("round", [_, digits])
                if let Some(&ScalarValue::Int64(Some(wide))) = digits.as_literal()
                    && let Ok(narrow) = i32::try_from(wide) =>
            {
                *digits = lit(narrow);
            }
            ("map", _) => call.func = map(),
            _ => return Ok(Transformed::no(expr)),
        }
        Ok(Transformed::yes(expr))
    }
}
