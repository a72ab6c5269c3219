//! Iceberg's partition transforms, a column at a time.
//!
//! Those of time and whole numbers are our own. The `iceberg` crate's put the last second of a day
//! before 1970 in the next day, give NULL for far dates, and overflow near the least integer.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int32Array, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Date32Type, Int32Type, Int64Type, TimeUnit};
use chrono::{Datelike, NaiveDate};
use freshet_core::Result;
use iceberg::spec::Transform;
use iceberg::transform::create_transform_function;

use crate::io::explain;

const MICROS_PER_HOUR: i64 = 3_600_000_000;
pub(crate) const MICROS_PER_DAY: i64 = 24 * MICROS_PER_HOUR;

pub(super) fn apply(transform: Transform, column: &ArrayRef) -> Result<ArrayRef> {
    Ok(match (transform, column.data_type()) {
        (Transform::Hour, _) => Arc::new(floor(column, MICROS_PER_HOUR)?),
        (Transform::Day, _) => Arc::new(days(column)?.reinterpret_cast::<Date32Type>()),
        (Transform::Month, _) => Arc::new(days(column)?.unary::<_, Int32Type>(month)),
        (Transform::Year, _) => {
            Arc::new(days(column)?.unary::<_, Int32Type>(|day| month(day).div_euclid(12)))
        }
        (Transform::Truncate(width @ 1..=0x7fff_ffff), DataType::Int32) => {
            let truncate = |it: i32| it.saturating_sub(it.rem_euclid(width as i32));
            Arc::new(column.as_primitive::<Int32Type>().unary::<_, Int32Type>(truncate))
        }
        (Transform::Truncate(width @ 1..), DataType::Int64) => {
            let truncate = |it: i64| it.saturating_sub(it.rem_euclid(width.into()));
            Arc::new(column.as_primitive::<Int64Type>().unary::<_, Int64Type>(truncate))
        }
        _ => create_transform_function(&transform)
            .and_then(|function| function.transform(column.clone()))
            .map_err(explain)?,
    })
}

fn days(column: &ArrayRef) -> Result<Int32Array> {
    match column.as_primitive_opt::<Date32Type>() {
        Some(dates) => Ok(dates.reinterpret_cast()),
        None => floor(column, MICROS_PER_DAY),
    }
}

/// The whole periods from 1970 to each timestamp.
fn floor(timestamps: &ArrayRef, micros: i64) -> Result<Int32Array> {
    let in_nanos = matches!(timestamps.data_type(), DataType::Timestamp(TimeUnit::Nanosecond, _));
    let period = if in_nanos { micros * 1000 } else { micros };
    let ticks: Int64Array = cast(timestamps, &DataType::Int64)?.as_primitive().clone();
    Ok(ticks.unary(|it| it.div_euclid(period).clamp(i32::MIN.into(), i32::MAX.into()) as i32))
}

/// The months from January 1970 to a day. The calendar repeats every 400 years.
fn month(day: i32) -> i32 {
    const DAYS_IN_400_YEARS: i32 = 146_097;
    let date = NaiveDate::from_epoch_days(day.rem_euclid(DAYS_IN_400_YEARS)).unwrap_or_default();
    (day.div_euclid(DAYS_IN_400_YEARS) * 400 + date.year() - 1970) * 12 + date.month0() as i32
}

#[cfg(test)]
mod tests {
    use arrow::array::TimestampMicrosecondArray;

    use super::*;

    fn numbers(transform: Transform, column: ArrayRef) -> Vec<i64> {
        let result = cast(&apply(transform, &column).unwrap(), &DataType::Int64).unwrap();
        result.as_primitive::<Int64Type>().iter().map(Option::unwrap).collect()
    }

    #[test]
    fn time_is_floored_before_1970_and_far_from_it() {
        let times = vec![-MICROS_PER_DAY - 5, -1, 0, 59 * MICROS_PER_DAY, i64::MAX];
        let times: ArrayRef = Arc::new(TimestampMicrosecondArray::from(times));
        assert_eq!(numbers(Transform::Hour, times.clone()), [-25, -1, 0, 1416, i32::MAX.into()]);
        assert_eq!(numbers(Transform::Day, times.clone()), [-2, -1, 0, 59, 106_751_991]);
        assert_eq!(numbers(Transform::Month, times.clone()), [-1, -1, 0, 2, 292_277 * 12]);
        assert_eq!(numbers(Transform::Year, times), [-1, -1, 0, 0, 292_277]);
    }

    #[test]
    fn truncating_keeps_the_order_of_all_integers() {
        let column = Arc::new(Int64Array::from(vec![i64::MIN, -1, 19]));
        assert_eq!(numbers(Transform::Truncate(10), column), [i64::MIN, -10, 10]);
    }
}
