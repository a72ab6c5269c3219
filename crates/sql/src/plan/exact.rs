//! Rewrites under which a result is right or an error, where DataFusion's could be neither.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr::WindowFunctionDefinition;
use datafusion::logical_expr::expr_rewriter::{FunctionRewrite, NamePreserver};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, ExprSchemable, LogicalPlan, Projection, Window, cast,
};
use datafusion::optimizer::AnalyzerRule;

use crate::functions::checked::{self, WIDE_SUM};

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
                let checked = expr.transform_up(|expr| Ok(check_arithmetic(expr, &schema)))?;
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

/// Sums integers as wide decimals, and casts the totals back, which fails if they don't fit.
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
            if !is_integer(value, schema) {
                return call.clone();
            }
            (*value, changed) = (cast(value.clone(), WIDE_SUM), true);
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
