//! The values that a retriever's or an action's parameters get. They are typed, and never become SQL.

use arrow::array::RecordBatch;
use arrow::compute::{CastOptions, concat_batches};
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::LogicalPlan;
use freshet_core::{Cause, Error, Result, did_you_mean};
use freshet_sql::error::running;
use freshet_sql::parse::defined::{Defined, Invocation};
use freshet_sql::parse::{Query, template};
use freshet_sql::{Parameter, Planner};

use super::Batch;
use crate::scope::Scope;

/// Of one argument.
const MAX_BYTES: usize = 1 << 20;

/// A NULL for each parameter, with which a definition is checked.
pub(crate) fn blanks(planner: &Planner, defined: &Defined) -> Result<Vec<Parameter>> {
    let blank = |it: &freshet_sql::parse::defined::ParameterDef| {
        ScalarValue::try_from(planner.data_type(&it.data_type)?)
            .map_err(freshet_sql::error::planning)
    };
    defined.parameters.iter().map(|it| blank(it).map_err(|error| error.at(it.name.span))).collect()
}

/// `None` unless it fits exactly. A number may come as a text, and a float takes the nearest value.
fn fitted(value: &Parameter, wanted: &DataType) -> Option<Parameter> {
    let (given, strictly) =
        (value.data_type(), CastOptions { safe: false, ..CastOptions::default() });
    if given.is_string() && matches!(wanted, DataType::Decimal128(..)) && !value.is_null() {
        let digits = value
            .to_string()
            .trim_end_matches('0')
            .split_once('.')
            .map_or(0, |it| it.1.len())
            .min(38);
        return fitted(
            &value.cast_to_with_options(&DataType::Decimal128(38, digits as i8), &strictly).ok()?,
            wanted,
        );
    }
    let is_number = wanted.is_numeric() && (given.is_numeric() || given.is_string());
    let fits = is_number || Planner::accepts(&given, wanted);
    let cast = fits.then(|| value.cast_to_with_options(wanted, &strictly).ok())??;
    let may_lose = given.is_numeric() && !wanted.is_floating();
    (!may_lose || cast.cast_to(&given).is_ok_and(|it| it == *value)).then_some(cast)
}

impl Batch<'_> {
    /// All the rows of a query that has few, as the scope that planned it may be told of them.
    pub(crate) fn gather(&self, scope: &Scope, plan: LogicalPlan) -> Result<RecordBatch> {
        self.scan(scope, plan, |answer| {
            Ok(concat_batches(&answer.schema(), &answer.collect::<Result<Vec<_>>>()?)?)
        })
    }

    pub(crate) fn one_row(&self, scope: &Scope, query: &Query) -> Result<Vec<Parameter>> {
        let row = self.gather(scope, self.freshet.planner.query(query, scope)?)?;
        if row.num_rows() != 1 {
            return Err(Error::invalid("an argument is one value"));
        }
        row.columns().iter().map(|it| ScalarValue::try_from_array(it, 0).map_err(running)).collect()
    }

    /// With the further value that the statement has.
    pub(crate) fn arguments(
        &self,
        defined: &Defined,
        call: &Invocation,
    ) -> Result<(Vec<Parameter>, Parameter)> {
        let (planner, mut given) = (&self.freshet.planner, self.one_row(&self.scope, &call.query)?);
        let (last, names) = (given.pop().unwrap_or(ScalarValue::Null), || {
            defined.parameters.iter().map(|it| &it.name.text)
        });
        let mut values = vec![None; names().len()];
        for (nth, (value, name)) in given.into_iter().zip(&call.names).enumerate() {
            let at = match name {
                Some(name) => Planner::position(&name.text, names()).ok_or_else(|| {
                    Error::invalid(format!(
                        "{} has no parameter `{:.100}`",
                        defined.name.text, name.text
                    ))
                    .or_help(did_you_mean(&name.text, names()))
                    .at(name.span)
                })?,
                None if nth < values.len() => nth,
                None => {
                    return Err(Error::invalid(format!(
                        "{} takes {} arguments",
                        defined.name.text,
                        values.len()
                    ))
                    .at(call.name.span));
                }
            };
            if values[at].replace(value).is_some() {
                return Err(Error::invalid(format!(
                    "`{}` is given twice",
                    defined.parameters[at].name.text
                ))
                .at(call.name.span));
            }
        }
        let typed = defined.parameters.iter().zip(values).map(|(parameter, value)| {
            let (name, wanted) = (&parameter.name.text, planner.data_type(&parameter.data_type)?);
            // Only one that has a default may be NULL.
            let value = match (
                value.filter(|it| !it.is_null() || parameter.default.is_some()),
                &parameter.default,
            ) {
                (Some(value), _) => value,
                (None, Some(default)) => {
                    let query = template::select(vec![default.clone()])?;
                    self.one_row(&self.scope.anew(&self.scope.actor(), &[])?, &query)
                        .map_err(Error::without_span)?
                        .remove(0)
                }
                (None, None) => {
                    return Err(Error::invalid(format!("the parameter `{name}` needs a value")));
                }
            };
            if value.clone().compacted().size() > MAX_BYTES {
                return Err(Error::invalid(format!("`{name}` is larger than the limit of 1MiB"))
                    .because(Cause::TooLarge));
            }
            fitted(&value, &wanted).ok_or_else(|| {
                Error::invalid(format!(
                    "the value of `{name}` is no {}",
                    Planner::type_name(&wanted)
                ))
            })
        });
        Ok((typed.collect::<Result<_>>().map_err(|it| it.at(call.name.span))?, last))
    }
}
