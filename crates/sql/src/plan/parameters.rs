//! `$1`, `$2` and so on. A query is planned with their types, and their values then take their places.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, lit};
use freshet_core::{Error, Result};

use super::{Planner, Relations};
use crate::error::planning;
use crate::parse::Query;

/// A text or a NULL has the type that its place calls for, as a literal would.
pub type Parameter = ScalarValue;

pub(super) fn fields(types: impl Iterator<Item = Option<DataType>>) -> Vec<Option<FieldRef>> {
    types.map(|it| Some(Arc::new(Field::new("", it?, true)))).collect()
}

/// Puts values into a table function's argument, which is needed for planning already. A text that is
/// a whole number counts as that. Without its value, as when a query is only described, it is 1.
pub(super) fn fill(argument: Expr, values: &[Parameter]) -> datafusion::common::Result<Expr> {
    let fill = |expr| {
        let Expr::Placeholder(Placeholder { id, .. }) = &expr else {
            return Ok(Transformed::no(expr));
        };
        let value = id[1..].parse::<usize>().ok().and_then(|it| values.get(it.checked_sub(1)?));
        let value = value.cloned().unwrap_or(1i64.into());
        let is_whole = value.data_type().is_integer() || value.data_type().is_string();
        Ok(Transformed::yes(lit(value
            .cast_to(&DataType::Int64)
            .ok()
            .filter(|_| is_whole)
            .unwrap_or(value))))
    };
    argument.transform_up(fill).data()
}

/// DataFusion infers a type from an operator, but not from a cast, a `LIMIT` or an `ANY`.
fn called_for(plan: &LogicalPlan) -> datafusion::common::Result<HashMap<String, Option<DataType>>> {
    let mut found = plan.get_parameter_types()?;
    let mut note = |expr: &Expr, wanted: Option<DataType>| {
        if let Expr::Placeholder(Placeholder { id, .. }) = expr {
            let own = found.entry(id.clone()).or_default();
            *own = own.take().filter(|it| !it.is_null()).or(wanted);
        }
    };
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::Limit(limit) = node {
            limit.skip.iter().chain(&limit.fetch).for_each(|it| note(it, Some(DataType::Int64)));
        }
        let type_of =
            |it: &Expr| node.inputs().iter().find_map(|input| it.get_type(input.schema()).ok());
        node.apply_expressions(|expr| {
            expr.apply(|expr| {
                match expr {
                    Expr::Cast(cast) => note(&cast.expr, expr.get_type(&DFSchema::empty()).ok()),
                    Expr::ScalarFunction(call)
                        if let ("array_has", [list, item]) =
                            (call.name(), call.args.as_slice()) =>
                    {
                        note(list, type_of(item).map(|it| DataType::new_list(it, true)));
                    }
                    _ => {}
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    Ok(found)
}

impl Planner {
    /// The type of each parameter, where its place calls for one or it is `known`.
    pub fn parameter_types(
        &self,
        query: &Query,
        relations: &dyn Relations,
        known: &[Option<DataType>],
    ) -> Vec<Option<DataType>> {
        let plan = self.unbound(query, relations, fields(known.iter().cloned()));
        let mut found = plan.and_then(|it| called_for(&it)).unwrap_or_default();
        let of = |(nth, known): (usize, &Option<DataType>)| {
            let found = found.remove(&format!("${}", nth + 1)).flatten();
            known.clone().or(found).filter(|it| !it.is_null())
        };
        known.iter().enumerate().map(of).collect()
    }

    /// The columns that a query gives, with parameters of these types. One that has none is a text.
    pub fn columns_with(
        &self,
        query: &Query,
        relations: &dyn Relations,
        types: &[Option<DataType>],
    ) -> Result<Schema> {
        let types = types.iter().map(|it| it.clone().or(Some(DataType::Utf8)));
        self.columns(&self.mend(self.unbound(query, relations, fields(types)).map_err(planning)?)?)
    }

    pub(super) fn bound(&self, query: &Query, relations: &dyn Relations) -> Result<LogicalPlan> {
        let mut values = relations.parameters().to_vec();
        if values.is_empty() {
            return self.unbound(query, relations, Vec::new()).map_err(planning);
        }
        let own =
            |it: &Parameter| Some(it.data_type()).filter(|it| !it.is_null() && !it.is_string());
        let mut types = Vec::from_iter(values.iter().map(own));
        if types.contains(&None) {
            types = self.parameter_types(query, relations, &types);
        }
        for (nth, (value, wanted)) in values.iter_mut().zip(types).enumerate() {
            // Compared with a decimal column, a text keeps all its digits.
            let wanted = match (wanted, value.try_as_str().flatten()) {
                (Some(DataType::Decimal128(..)), Some(text))
                    if let Some((_, digits)) = text.split_once('.') =>
                {
                    DataType::Decimal128(38, digits.len().min(38) as i8)
                }
                (Some(DataType::Decimal128(..)), Some(_)) => DataType::Decimal128(38, 0),
                (Some(wanted), _) => wanted,
                (None, _) => continue,
            };
            *value = value.cast_to(&wanted).map_err(|_| {
                Error::invalid(format!(
                    "the parameter ${} is no {}",
                    nth + 1,
                    Self::type_name(&wanted)
                ))
            })?;
        }
        let plan =
            self.unbound(query, relations, fields(values.iter().map(|it| Some(it.data_type()))));
        plan.and_then(|it| it.with_param_values(values)).map_err(planning)
    }
}
