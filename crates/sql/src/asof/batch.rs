//! An `ASOF JOIN` as a batch: both sides are sorted together, by key and time, and one pass hands
//! each left row the last right row before it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, UInt64Array, make_comparator};
use arrow::compute::{SortOptions, take};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions::core::expr_fn::{get_field, r#struct};
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, Projection, ident, lit,
};

use super::AsofNode;
use crate::functions::pass::Pass;

const TIME: &str = "__time";
const IS_LEFT: &str = "__is_left";
/// A right row, as one struct. It is NULL in a left row.
const RIGHT: &str = "__right";
const MATCH: &str = "__match";

impl AsofNode {
    /// The same rows, in nodes that DataFusion can run. The plan must have been analysed.
    pub(crate) fn expand(&self) -> Result<LogicalPlan> {
        let columns = |plan: &LogicalPlan| -> Vec<Expr> {
            plan.schema().columns().into_iter().map(Expr::Column).collect()
        };
        let null = |like: &Expr| {
            Result::<_>::Ok(lit(ScalarValue::try_from(like.get_type(&self.schema)?)?))
        };
        let (left_keys, right_keys): (Vec<_>, Vec<_>) = self.on.iter().cloned().unzip();
        let (left_row, right_row) = (columns(&self.left), r#struct(columns(&self.right)));
        let keys: Vec<_> = (0..self.on.len()).map(|index| format!("__key_{index}")).collect();
        let hidden: Vec<_> = (0..left_row.len()).map(|index| format!("__left_{index}")).collect();
        let named = |own: [Expr; 3], key: Vec<Expr>, row: Vec<Expr>| {
            let names = keys.iter().chain(&hidden).map(String::as_str);
            let names = [TIME, IS_LEFT, RIGHT].into_iter().chain(names);
            let values = own.into_iter().chain(key).chain(row);
            values.zip(names).map(|(value, name)| value.alias(name)).collect::<Vec<_>>()
        };

        let known = right_keys.iter().cloned().map(Expr::is_not_null);
        let known = known.fold(self.right_time.clone().is_not_null(), Expr::and);
        let no_row = left_row.iter().map(null).collect::<Result<_>>()?;
        let own = [self.left_time.clone(), lit(true), null(&right_row)?];
        let left =
            LogicalPlanBuilder::new(self.left.clone()).project(named(own, left_keys, left_row))?;
        let own = [self.right_time.clone(), lit(false), right_row];
        let right = LogicalPlanBuilder::new(self.right.clone())
            .filter(known)?
            .project(named(own, right_keys, no_row))?;

        // A left row without a time comes before every right row, and so matches none.
        let order = vec![
            ident(TIME).sort(matches!(self.op, Operator::GtEq | Operator::Gt), true),
            ident(IS_LEFT).sort(matches!(self.op, Operator::GtEq | Operator::LtEq), true),
        ];
        let args = vec![ident(RIGHT), ident(TIME)];
        let nearest =
            Pass::new("asof_match", nearest).over(args, keys.iter().map(ident).collect(), order)?;
        let kept = match self.is_outer {
            true => ident(IS_LEFT),
            false => ident(IS_LEFT).and(ident(MATCH).is_not_null()),
        };
        let matched =
            left.union(right.build()?)?.window([nearest.alias(MATCH)])?.filter(kept)?.build()?;

        let fields = (0..).map(|index| get_field(ident(MATCH), format!("c{index}")));
        let values = (hidden.iter().map(ident).chain(fields).zip(self.schema.iter()))
            .map(|(value, (table, field))| value.alias_qualified(table.cloned(), field.name()));
        Projection::try_new(values.collect(), Arc::new(matched)).map(LogicalPlan::Projection)
    }
}

/// For each row, the last right row so far, or the greatest of several with one time.
fn nearest(args: &[ArrayRef]) -> Result<ArrayRef> {
    let (rows, times) = (&args[0], &args[1]);
    let by_time = make_comparator(times, times, SortOptions::default())?;
    let by_columns = make_comparator(rows, rows, SortOptions::default())?;
    let mut best = None;
    let picks = (0..rows.len()).map(|row| {
        let beats = |best| by_time(row, best).is_ne() || by_columns(row, best).is_gt();
        if rows.is_valid(row) && best.is_none_or(beats) {
            best = Some(row);
        }
        best.map(|it| it as u64)
    });
    Ok(take(rows, &picks.collect::<UInt64Array>(), None)?)
}
