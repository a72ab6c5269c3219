//! Makes up a column's values, by its type.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Decimal128Array, Float64Array, ListArray, StringArray, StructArray,
    TimestampMicrosecondArray, UInt64Array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field};
use freshet_core::time::{Micros, UTC};
use freshet_core::{Error, Result};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Each row's number and time.
pub type Rows = [(u64, Micros)];

pub fn times(all: impl Iterator<Item = Micros>) -> ArrayRef {
    Arc::new(TimestampMicrosecondArray::from_iter_values(all).with_timezone(UTC))
}

/// They depend on its name, and not on the other columns.
pub fn column(field: &Field, rows: &Rows, distinct: u64, seed: u64) -> Result<ArrayRef> {
    let (name, data_type) = (field.name(), field.data_type());
    let seed = xxh3_64_with_seed(name.as_bytes(), seed);
    let below =
        |end: u64| rows.iter().map(move |it| xxh3_64_with_seed(&it.0.to_le_bytes(), seed) % end);
    let values: ArrayRef = match data_type {
        DataType::Boolean => {
            Arc::new(BooleanArray::from(Vec::from_iter(below(2).map(|it| it == 1))))
        }
        DataType::Timestamp(..) | DataType::Date32 | DataType::Time64(_) => {
            times(rows.iter().map(|it| it.1))
        }
        &DataType::Decimal128(precision, scale @ 0..) => {
            let end = distinct
                .saturating_mul(10_u64.saturating_pow(scale as u32))
                .min(10_u64.saturating_pow(precision.into()));
            Arc::new(
                Decimal128Array::from_iter_values(below(end).map(i128::from))
                    .with_precision_and_scale(precision, scale)?,
            )
        }
        DataType::Struct(fields) => {
            let columns =
                fields.iter().map(|it| column(it, rows, distinct, seed)).collect::<Result<_>>()?;
            Arc::new(StructArray::try_new_with_length(fields.clone(), columns, None, rows.len())?)
        }
        DataType::List(item) => {
            let lengths = Vec::from_iter(below(4));
            let items = rows.iter().zip(&lengths).flat_map(|(row, length)| {
                (0..*length).map(|it| (row.0.wrapping_mul(4) + it, row.1))
            });
            let items = column(item, &Vec::from_iter(items), distinct, seed)?;
            let offsets = OffsetBuffer::from_lengths(lengths.iter().map(|it| *it as usize));
            Arc::new(ListArray::try_new(item.clone(), offsets, items, None)?)
        }
        it if it.is_integer() => {
            let bits = it.primitive_width().unwrap_or(1) * 8 - 1;
            Arc::new(UInt64Array::from_iter_values(below(distinct.min(1 << bits))))
        }
        it if it.is_floating() => Arc::new(Float64Array::from_iter_values(
            below(distinct * 100).map(|it| it as f64 / 100.0),
        )),
        it if it.is_string() || it.is_binary() => Arc::new(StringArray::from_iter_values(
            below(distinct).map(|it| format!("{name}-{it}")),
        )),
        _ => {
            return Err(Error::invalid(format!(
                "column `{name}`: a generator makes no values of its type"
            )));
        }
    };
    Ok(cast(&values, data_type)?)
}
