//! Translates SQL filters into Iceberg's, for skipping files.
//!
//! The result is true at least wherever the filter is, and what can't be translated exactly becomes
//! plain `true`. `NOT` is pushed down to the comparisons first, so that this stays so beneath it.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use freshet_lake::Table;
use iceberg::expr::{Predicate, Reference};
use iceberg::spec::{Datum, NestedField, PrimitiveType, Transform};

const MAX_DEPTH: usize = 64;
const MAX_LIST: usize = 1000;

/// From 1970 to the year 10000. Outside it, the `iceberg` crate finds the wrong partition for some
/// times, and panics on others.
const DAYS: std::ops::Range<i64> = 0..2_932_897;
const MICROS_PER_DAY: i64 = 86_400_000_000;

pub(super) fn predicate(table: &Table, filters: &[Expr]) -> Predicate {
    let terms = filters.iter().take(MAX_LIST).map(|filter| translate(table, filter, true, 0));
    terms.fold(Predicate::AlwaysTrue, Predicate::and)
}

/// Holds for each row for which `filter` is `wanted`, rather than the opposite or NULL.
fn translate(table: &Table, filter: &Expr, wanted: bool, depth: usize) -> Predicate {
    let inner = |filter, wanted| translate(table, filter, wanted, depth + 1);
    match filter {
        _ if depth > MAX_DEPTH => Predicate::AlwaysTrue,
        Expr::Not(filter) => inner(filter, !wanted),
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
            let join =
                if (*op == Operator::And) == wanted { Predicate::and } else { Predicate::or };
            join(inner(left, wanted), inner(right, wanted))
        }
        _ => test(table, filter, wanted).unwrap_or(Predicate::AlwaysTrue),
    }
}

fn test(table: &Table, filter: &Expr, wanted: bool) -> Option<Predicate> {
    let named = |column: &NestedField| Reference::new(&column.name);
    match filter {
        Expr::Column(_) => {
            compare(table, filter, Operator::Eq, &Expr::Literal(wanted.into(), None))
        }
        Expr::IsNull(operand) | Expr::IsNotNull(operand) => {
            let column = named(column(table, operand)?);
            let wants_null = matches!(filter, Expr::IsNull(_)) == wanted;
            Some(if wants_null { column.is_null() } else { column.is_not_null() })
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            let op = if wanted { *op } else { op.negate()? };
            compare(table, left, op, right).or_else(|| compare(table, right, op.swap()?, left))
        }
        Expr::InList(test) if test.negated != wanted && test.list.len() <= MAX_LIST => {
            let column = column(table, &test.expr)?;
            let values = test.list.iter().map(|value| datum(table, column, value));
            Some(named(column).is_in(values.collect::<Option<Vec<_>>>()?))
        }
        _ => None,
    }
}

fn compare(table: &Table, left: &Expr, op: Operator, right: &Expr) -> Option<Predicate> {
    let column = column(table, left)?;
    let (value, column) = (datum(table, column, right)?, Reference::new(&column.name));
    Some(match op {
        Operator::Eq => column.equal_to(value),
        Operator::NotEq => column.not_equal_to(value),
        Operator::Lt => column.less_than(value),
        Operator::LtEq => column.less_than_or_equal_to(value),
        Operator::Gt => column.greater_than(value),
        Operator::GtEq => column.greater_than_or_equal_to(value),
        _ => return None,
    })
}

/// A bare column. Beneath a cast, the bounds of a column say nothing sure. Nor do they after a
/// promotion, since the crate doesn't compare older files' bounds with a value of the new type.
fn column<'a>(table: &'a Table, operand: &Expr) -> Option<&'a NestedField> {
    let Expr::Column(column) = operand else { return None };
    let column = table.metadata().current_schema().as_struct().field_by_name(&column.name)?;
    let mut earlier = table.metadata().schemas_iter().filter_map(|it| it.field_by_id(column.id));
    let was_promoted = earlier.any(|it| it.field_type != column.field_type);
    (column.field_type.is_primitive() && !was_promoted).then_some(column)
}

/// A constant of exactly the column's type. Floats are left out, since SQL orders NaN among the
/// numbers and Iceberg doesn't. So are integers near the ends, where the crate's arithmetic
/// overflows.
fn datum(table: &Table, column: &NestedField, operand: &Expr) -> Option<Datum> {
    use {PrimitiveType as Is, ScalarValue as Value};
    let Expr::Literal(value, _) = operand else { return None };
    let is_usual = |micros: &i64| DAYS.contains(&micros.div_euclid(MICROS_PER_DAY));
    let kind = column.field_type.as_primitive_type()?;
    Some(match (kind, value) {
        (Is::Boolean, Value::Boolean(Some(it))) => Datum::bool(*it),
        (Is::Int, Value::Int32(Some(it))) if (i32::MIN / 2..i32::MAX).contains(it) => {
            Datum::int(*it)
        }
        (Is::Long, Value::Int64(Some(it))) if (i64::MIN + (1 << 32)..i64::MAX).contains(it) => {
            Datum::long(*it)
        }
        (Is::String, _) => Datum::string(value.try_as_str()??),
        (Is::Date, Value::Date32(Some(it))) if DAYS.contains(&i64::from(*it)) => Datum::date(*it),
        (Is::Timestamp, Value::TimestampMicrosecond(Some(it), None)) if is_usual(it) => {
            Datum::timestamp_micros(*it)
        }
        (Is::Timestamptz, Value::TimestampMicrosecond(Some(it), Some(_))) if is_usual(it) => {
            Datum::timestamptz_micros(*it)
        }
        (Is::Decimal { scale, .. }, Value::Decimal128(Some(it), _, its_scale))
            if i64::from(*scale) == i64::from(*its_scale) && !is_transformed(table, column) =>
        {
            Datum::try_from_bytes(&it.to_be_bytes(), kind.clone()).ok()?
        }
        _ => return None,
    })
}

/// The crate loses a decimal's scale when it transforms one.
fn is_transformed(table: &Table, column: &NestedField) -> bool {
    let mut fields = table.metadata().partition_specs_iter().flat_map(|spec| spec.fields());
    fields.any(|field| field.source_id == column.id && field.transform != Transform::Identity)
}
