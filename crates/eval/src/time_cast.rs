//! Casts of times in UTC, by a multiplication or a division. Arrow's go through a calendar for each row.

use std::fmt;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, Date32Array, Int64Array, RecordBatch, TimestampMicrosecondArray,
};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{DataType, FieldRef, Schema, TimeUnit};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::CastExpr;
use freshet_core::time::UTC;

const MICROS_PER_DAY: i64 = 86_400_000_000;
/// About 146,000 years. Within that of the epoch, the calendar has every date.
const SAFE_MICROS: u64 = 1 << 62;

type Expression = Arc<dyn PhysicalExpr>;

/// `expression`, with the same results and errors.
pub(crate) fn with_quick_times(expression: Expression) -> Result<Expression> {
    let replace = |it: Expression| match it.downcast_ref::<CastExpr>() {
        Some(cast) if matches!(cast.cast_type(), DataType::Date32 | DataType::Timestamp(..)) => {
            Ok(Transformed::yes(Arc::new(TimeCast(cast.clone())) as _))
        }
        _ => Ok(Transformed::no(it)),
    };
    Ok(expression.transform_up(replace)?.data)
}

/// `None` leaves it to Arrow.
fn quickly(times: &dyn Array, to: &DataType) -> Option<ArrayRef> {
    let is_utc = |zone: &Option<Arc<str>>| zone.as_deref().is_none_or(|it| it == UTC);
    let factor = match times.data_type() {
        DataType::Timestamp(TimeUnit::Second, zone) if is_utc(zone) => 1_000_000,
        DataType::Timestamp(TimeUnit::Millisecond, zone) if is_utc(zone) => 1_000,
        DataType::Timestamp(TimeUnit::Microsecond, zone) if is_utc(zone) => 1,
        _ => return None,
    };
    let data = times.to_data();
    let values = ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len());
    let (times, safe) =
        (Int64Array::new(values, data.nulls().cloned()), SAFE_MICROS / factor as u64);
    times.values().iter().all(|it| it.unsigned_abs() < safe).then_some(())?;
    match to {
        DataType::Date32 => {
            let dates: Date32Array =
                times.unary(|it| (it * factor).div_euclid(MICROS_PER_DAY) as i32);
            Some(Arc::new(dates))
        }
        DataType::Timestamp(TimeUnit::Microsecond, zone) if is_utc(zone) => {
            let micros: TimestampMicrosecondArray = times.unary(|it| it * factor);
            Some(Arc::new(micros.with_timezone_opt(zone.clone())))
        }
        _ => None,
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct TimeCast(CastExpr);

impl fmt::Display for TimeCast {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl PhysicalExpr for TimeCast {
    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let to = self.0.cast_type();
        match self.0.expr().evaluate(batch)? {
            ColumnarValue::Array(times) if let Some(cast) = quickly(&times, to) => {
                Ok(ColumnarValue::Array(cast))
            }
            other => other.cast_to(to, Some(self.0.cast_options())),
        }
    }

    fn return_field(&self, input: &Schema) -> Result<FieldRef> {
        self.0.return_field(input)
    }

    fn children(&self) -> Vec<&Expression> {
        self.0.children()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Expression>) -> Result<Expression> {
        Arc::new(self.0.clone()).with_new_children(children)
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt_sql(f)
    }
}

#[cfg(test)]
mod tests {
    use arrow::compute::cast;

    use super::*;

    #[test]
    fn a_cast_is_as_arrow_has_it_or_is_left_to_arrow() {
        let time = |unit, zone: Option<&str>| DataType::Timestamp(unit, zone.map(Arc::from));
        let of = |values: &[Option<i64>], unit, zone| {
            cast(&Int64Array::from(values.to_vec()), &time(unit, zone)).unwrap()
        };
        let (micros, tokyo) = (TimeUnit::Microsecond, Some("Asia/Tokyo"));
        let targets = [DataType::Date32, time(micros, None), time(micros, Some(UTC))];
        for (unit, factor) in
            [(TimeUnit::Second, 1_000_000), (TimeUnit::Millisecond, 1_000), (micros, 1)]
        {
            let most = SAFE_MICROS as i64 / factor - 1;
            let sizes = (0..62).map(|bits| 1 << bits).filter(|it| *it < most);
            for size in sizes.chain([MICROS_PER_DAY / factor, most]) {
                let around = [None, Some(size - 1), Some(size), None, Some(-size), Some(1 - size)];
                for (zone, to) in targets.iter().flat_map(|it| [(None, it), (Some(UTC), it)]) {
                    let times = of(&around, unit, zone).slice(1, 5);
                    assert_eq!(quickly(&times, to), Some(cast(&times, to).unwrap()), "{size}");
                }
            }
            assert_eq!(quickly(&of(&[Some(0)], unit, tokyo), &targets[0]), None);
            assert_eq!(quickly(&of(&[Some(0)], unit, None), &time(micros, tokyo)), None);
            assert_eq!(quickly(&of(&[Some(0), Some(most + 1)], unit, None), &targets[1]), None);
        }
    }
}
