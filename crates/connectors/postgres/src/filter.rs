//! A query's conditions in Postgres's SQL, where Postgres would judge them as Freshet does.

use arrow::array::{Array, AsArray};
use arrow::util::display::array_value_to_string;
use freshet_core::condition::{Comparison, Condition};
use itertools::Itertools;

use crate::sql::{identifier, literal};
use crate::values::Kind;

/// A condition that holds at least where `condition` does.
pub(crate) fn sql(condition: &Condition, columns: &[(String, Kind)]) -> Option<String> {
    let enclose = |it: String| format!("({it})");
    match condition {
        Condition::All(all) => {
            Some(all.iter().filter_map(|it| sql(it, columns)).map(enclose).join(" AND "))
                .filter(|it| !it.is_empty())
        }
        Condition::Any(any) => {
            let any: Option<Vec<_>> = any.iter().map(|it| sql(it, columns).map(enclose)).collect();
            Some(any?.join(" OR ")).filter(|it| !it.is_empty())
        }
        // An unfit value is NULL only here, and a composite of NULLs only there.
        Condition::IsNull(column) | Condition::IsNotNull(column) => {
            let (name, kind) = columns.get(*column)?;
            let is_null = matches!(condition, Condition::IsNull(_));
            let is_alike = match kind {
                Kind::Printed => false,
                Kind::Decimal(..) | Kind::List(..) => !is_null,
                Kind::Date | Kind::Time | Kind::Timestamp | Kind::Timestamptz => !is_null,
                _ => true,
            };
            is_alike.then(|| {
                format!("{} IS {}NULL", identifier(name), if is_null { "" } else { "NOT " })
            })
        }
        Condition::Compare(column, how, value) => {
            let (name, kind) = columns.get(*column)?;
            compare(&identifier(name), kind, *how, value)
        }
    }
}

fn compare(column: &str, kind: &Kind, how: Comparison, value: &dyn Array) -> Option<String> {
    let operator = match how {
        Comparison::Equal => "=",
        Comparison::NotEqual => "<>",
        Comparison::Less => "<",
        Comparison::LessOrEqual => "<=",
        Comparison::Greater => ">",
        Comparison::GreaterOrEqual => ">=",
    };
    let text = array_value_to_string(value, 0).ok().filter(|it| !it.contains('\0'))?;
    let has_plain_year = text.as_bytes().get(4) == Some(&b'-') && !text.starts_with("0000");
    match kind {
        Kind::Boolean | Kind::Decimal(..) | Kind::Int => {
            Some(format!("{column} {operator} {text}"))
        }
        // An `oid` has no operators for numbers that are out of its range. On a `bigint` the cast
        // is none, and an index is used.
        Kind::Bigint => Some(format!("{column}::int8 {operator} {text}")),
        Kind::Date | Kind::Timestamp | Kind::Timestamptz if has_plain_year => {
            Some(format!("{column} {operator} {}", literal(&text)))
        }
        // Only equality is the same under every collation. The cast takes a `char(n)`'s padding off.
        Kind::Text if how == Comparison::Equal && !text.ends_with(' ') => {
            Some(format!("{column}::text = {}", literal(value.as_string_opt::<i32>()?.value(0))))
        }
        Kind::Uuid if how == Comparison::Equal => {
            Some(format!("{column} = '{}'", uuid::Uuid::try_parse(&text).ok()?))
        }
        _ => None,
    }
}
