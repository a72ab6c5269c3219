//! Parameters that more than one protocol spells alike.

use arrow::datatypes::DataType;
use datafusion::logical_expr::type_coercion::binary::binary_numeric_coercion;
use freshet_sql::Parameter;

/// Digits, with a sign and a point or without, if a decimal holds them all.
pub fn decimal(text: &str) -> Option<Parameter> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits = whole.trim_start_matches(['-', '+', '0']).len() + fraction.len();
    let unscaled = format!("{whole}{fraction}").parse().ok().filter(|_| digits <= 38)?;
    Some(Parameter::Decimal128(Some(unscaled), digits.max(1) as u8, fraction.len() as i8))
}

/// `None` unless the items are of one type, or all numbers.
pub fn list(items: Vec<Parameter>) -> Option<Parameter> {
    let mut types = items.iter().map(Parameter::data_type).filter(|it| !it.is_null());
    let first = types.next().unwrap_or(DataType::Null);
    let common = types.try_fold(first, |all, it| {
        if all == it { Some(all) } else { binary_numeric_coercion(&all, &it) }
    })?;
    let items = items.iter().map(|it| it.cast_to(&common).ok()).collect::<Option<Vec<_>>>()?;
    Some(Parameter::List(Parameter::new_list_nullable(&items, &common)))
}
