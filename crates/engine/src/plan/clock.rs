//! Lowers a filter that compares a row's time with the clock.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, TimestampMicrosecondArray};
use arrow::datatypes::{DataType, Field, Schema, TimestampMicrosecondType};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, cast, ident,
};
use freshet_core::time::{Micros, UTC, timestamptz};
use freshet_core::{Error, Result};
use freshet_eval::compile;
use freshet_sql::error::{planning, running};
use freshet_sql::reads_clock;

use super::lower::Lowering;
use super::spelling::shown;
use super::stateful::Stateful;
use super::stream::Stream;
use crate::operators::clock_filter::{ClockFilter, ClockFilterPlan};

const NOW: &str = "now";

/// Whether `expr` is a time that only moves on with the clock.
fn follows_clock(expr: &Expr) -> bool {
    let is_constant = |expr: &Expr| !expr.any_column_refs() && !expr.is_volatile();
    match expr {
        Expr::ScalarFunction(call) => match call.name() {
            "now" | "current_date" => true,
            "date_trunc" | "date_bin" => call
                .args
                .iter()
                .enumerate()
                .all(|(nth, it)| if nth == 1 { follows_clock(it) } else { is_constant(it) }),
            _ => false,
        },
        Expr::Cast(it) => is_instant(it.field.data_type()) && follows_clock(&it.expr),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus, right }) if is_constant(left) => {
            follows_clock(right)
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus | Operator::Minus, right }) => {
            follows_clock(left) && is_constant(right)
        }
        _ => false,
    }
}

fn is_instant(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(..) | DataType::Date32 | DataType::Date64)
}

impl Lowering<'_> {
    /// Warns of a value that a batch would give otherwise later on.
    pub fn check_clock_in_values(&mut self, plan: &LogicalPlan) {
        if matches!(plan, LogicalPlan::Filter(_)) {
            return;
        }
        for expr in plan.expressions() {
            let _ = expr.apply(|it| {
                let compares = matches!(it, Expr::BinaryExpr(it) if it.op.swap().is_some());
                if !(compares && reads_clock(it) && it.any_column_refs()) {
                    return Ok(TreeNodeRecursion::Continue);
                }
                self.warnings.push(format!(
                    "`{}` is computed once, as each row arrives; only a condition in WHERE follows \
                     the clock",
                    shown(it)
                ));
                Ok(TreeNodeRecursion::Stop)
            });
        }
    }

    pub fn filter_on_clock(
        &mut self,
        stream: &mut Stream,
        condition: &Expr,
        input: &DFSchema,
    ) -> Result<()> {
        let refusal = || {
            Error::invalid(format!("a stream can't tell when `{}` changes with the clock", shown(condition)))
                .with_help("compare a time with the clock, joined to other conditions by AND: `ts > now() - INTERVAL '1 hour'`")
        };
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else {
            return Err(refusal());
        };
        let (time, op, bound) = match reads_clock(left) {
            true => (right.as_ref(), op.swap().ok_or_else(refusal)?, left.as_ref()),
            false => (left.as_ref(), *op, right.as_ref()),
        };
        if time.is_volatile()
            || !follows_clock(bound)
            || !is_instant(&time.get_type(input).map_err(planning)?)
        {
            return Err(refusal());
        }
        // Whether rows leave, and whether a time equal to the bound has been passed.
        let sides: &[_] = match op {
            Operator::Gt => &[(true, true)],
            Operator::GtEq => &[(true, false)],
            Operator::Lt => &[(false, false)],
            Operator::LtEq => &[(false, true)],
            Operator::Eq => &[(true, false), (false, true)],
            _ => return Err(refusal()),
        };
        for &(rows_leave, passes_equal) in sides {
            let meaning = stream.lineage.meaning(|it| {
                format!("{} while {}", it.list(0..stream.width()), it.text(condition, input))
            });
            let (schema, horizon) = (stream.schema.clone(), self.horizon(None, None));
            let keys = stream.keys.clone();
            self.extend(stream, &[], &[cast(time.clone(), timestamptz())], input)?;
            self.exchange(stream, &[stream.width() - 1]);
            let only_appends = stream.only_appends && !rows_leave;
            let bound = self.bound(bound, passes_equal)?;
            let plan = Arc::new(ClockFilterPlan {
                schema: schema.clone(),
                bound,
                rows_leave,
                only_appends,
                horizon: horizon.id,
            });
            let stateful = Stateful {
                kind: "clock filter",
                label: format!("Filter {}", shown(condition)),
                meaning,
                horizon: Some(horizon),
                keyed_by: format!("({})", shown(time)),
                freed: Some("freed as the clock passes".to_owned()),
                schema,
                only_appends,
                keys,
            };
            self.stateful(stream, stateful, move |site| ClockFilter::new(plan.clone(), site))?;
            stream.sources = None;
        }
        Ok(())
    }

    /// The least time that `bound` hasn't passed, as a function of the pipeline's clock.
    fn bound(
        &self,
        bound: &Expr,
        passes_equal: bool,
    ) -> Result<Box<dyn Fn(Micros) -> Result<Micros> + Send + Sync>> {
        let given = bound.clone().transform_up(|expr| {
            Ok(match &expr {
                Expr::ScalarFunction(call) if call.name() == NOW => Transformed::yes(ident(NOW)),
                Expr::ScalarFunction(call) if call.name() == "current_date" => {
                    Transformed::yes(cast(ident(NOW), DataType::Date32))
                }
                _ => Transformed::no(expr),
            })
        });
        let schema = Arc::new(Schema::new(vec![Field::new(NOW, timestamptz(), false)]));
        let input = DFSchema::try_from(schema.clone()).map_err(planning)?;
        let bound =
            compile(&cast(given.map_err(planning)?.data, timestamptz()), &input, &self.props)?;
        Ok(Box::new(move |now| {
            let clock = TimestampMicrosecondArray::from(vec![now]).with_timezone(UTC);
            let clock = RecordBatch::try_new(schema.clone(), vec![Arc::new(clock)])?;
            let bound = bound.evaluate(&clock).and_then(|it| it.into_array(1)).map_err(running)?;
            let bound = bound.as_primitive::<TimestampMicrosecondType>().iter().flatten().next();
            let bound = bound
                .ok_or_else(|| Error::failed("a filter compares a time with the clock and NULL"))?;
            Ok(bound.saturating_add(passes_equal.into()))
        }))
    }
}
