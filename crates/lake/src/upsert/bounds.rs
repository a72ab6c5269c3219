//! Rules out the data files whose bounds leave no room for any of some keys.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Int64Type};
use freshet_core::Result;
use iceberg::spec::{DataFile, Datum, PrimitiveLiteral};

/// Each costs a sort.
const MAX_COLUMNS: usize = 4;

/// The values in one column of the keys, sorted.
enum Values<'a> {
    Numbers(Vec<i128>),
    Bytes(Vec<&'a [u8]>),
}

struct Column<'a> {
    id: i32,
    has_null: bool,
    values: Values<'a>,
}

pub(super) struct Sought<'a>(Vec<Column<'a>>);

impl<'a> Sought<'a> {
    /// `ids` are those of the keys' fields.
    pub fn new(keys: &'a RecordBatch, ids: &[i32]) -> Result<Self> {
        let mut columns = Vec::new();
        for (column, id) in keys.columns().iter().zip(ids) {
            if columns.len() < MAX_COLUMNS
                && let Some(values) = values(column)?
            {
                columns.push(Column { id: *id, has_null: column.null_count() > 0, values });
            }
        }
        Ok(Self(columns))
    }

    pub fn may_be_in(&self, file: &DataFile) -> bool {
        self.0.iter().all(|Column { id, has_null, values }| {
            let bounds = [file.lower_bounds(), file.upper_bounds()].map(|it| it.get(id));
            let bounds = bounds.map(|it| it.map(Datum::literal));
            (*has_null && file.null_value_counts().get(id) != Some(&0))
                || match values {
                    Values::Numbers(values) => any_within(values, bounds.map(|it| number(it?))),
                    Values::Bytes(values) => any_within(values, bounds.map(|it| bytes(it?))),
                }
        })
    }
}

fn values(column: &dyn Array) -> Result<Option<Values<'_>>> {
    use DataType::*;
    Ok(Some(match column.data_type() {
        Int32 | Int64 | Date32 | Time64(_) | Timestamp(..) => {
            let numbers = cast(column, &Int64)?;
            Values::Numbers(sorted(
                numbers.as_primitive::<Int64Type>().iter().flatten().map(i128::from),
            ))
        }
        Decimal128(..) => {
            Values::Numbers(sorted(column.as_primitive::<Decimal128Type>().iter().flatten()))
        }
        Utf8 => {
            Values::Bytes(sorted(column.as_string::<i32>().iter().flatten().map(str::as_bytes)))
        }
        Binary => Values::Bytes(sorted(column.as_binary::<i32>().iter().flatten())),
        _ => return Ok(None),
    }))
}

fn sorted<T: Ord>(values: impl Iterator<Item = T>) -> Vec<T> {
    let mut values = Vec::from_iter(values);
    values.sort_unstable();
    values
}

fn number(bound: &PrimitiveLiteral) -> Option<i128> {
    match *bound {
        PrimitiveLiteral::Int(it) => Some(it.into()),
        PrimitiveLiteral::Long(it) => Some(it.into()),
        PrimitiveLiteral::Int128(it) => Some(it),
        _ => None,
    }
}

fn bytes(bound: &PrimitiveLiteral) -> Option<&[u8]> {
    match bound {
        PrimitiveLiteral::String(it) => Some(it.as_bytes()),
        PrimitiveLiteral::Binary(it) => Some(it),
        _ => None,
    }
}

/// A bound that is missing rules nothing out.
fn any_within<T: Ord>(sorted: &[T], [least, greatest]: [Option<T>; 2]) -> bool {
    let first = least.map_or(0, |least| sorted.partition_point(|it| *it < least));
    sorted.get(first).is_some_and(|it| greatest.is_none_or(|greatest| *it <= greatest))
}
