//! Parameters that more than one protocol spells alike.

use arrow::datatypes::DataType;
use datafusion::logical_expr::type_coercion::binary::binary_numeric_coercion;
use freshet_sql::Parameter;

/// In a list.
pub const MAX_ITEMS: usize = 100_000;

/// Digits, with or without a sign, a point and an exponent, if a decimal holds them all.
pub fn decimal(text: &str) -> Option<Parameter> {
    let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scale = i32::try_from(fraction.len()).ok()?.checked_sub(exponent.parse().ok()?)?;
    let shift = 10i128.checked_pow(scale.min(0).unsigned_abs())?;
    let unscaled = format!("{whole}{fraction}").parse::<i128>().ok()?.checked_mul(shift)?;
    let digits = (unscaled.unsigned_abs().checked_ilog10().unwrap_or(0) as i32 + 1).max(scale);
    (digits <= 38).then_some(Parameter::Decimal128(
        Some(unscaled),
        digits as u8,
        scale.max(0) as i8,
    ))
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
