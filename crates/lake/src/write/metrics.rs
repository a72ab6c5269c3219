//! What a manifest says of a file's columns, so that readers can skip it.
//!
//! A bound may be loose, but never wrong: a shortened upper bound is rounded up. What lies in a
//! list or a map has only a size, since Iceberg's filters don't reach there.

use std::collections::HashMap;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{ArrowPrimitiveType, Float32Type, Float64Type};
use iceberg::spec::{
    DataFileBuilder, Datum, NestedFieldRef, PrimitiveLiteral, PrimitiveType, Schema, Type,
};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::statistics::Statistics;

/// The characters or bytes of a bound. Enough to get past the common start of URLs and paths.
const BOUND_LENGTH: usize = 32;

/// Only this many columns are described, as in other engines, to keep manifests small.
const MAX_COLUMNS: usize = 100;

#[derive(Default)]
pub(super) struct Metrics {
    /// By field id. Parquet's statistics leave NaN out.
    nans: HashMap<i32, u64>,
}

impl Metrics {
    pub fn count_nans(
        &mut self,
        fields: &[NestedFieldRef],
        columns: &[ArrayRef],
        parent: Option<&NullBuffer>,
    ) {
        for (field, column) in fields.iter().zip(columns) {
            let nulls = || NullBuffer::union(parent, column.nulls());
            let nans = match &*field.field_type {
                Type::Primitive(PrimitiveType::Float) => {
                    count::<Float32Type>(column, nulls(), f32::is_nan)
                }
                Type::Primitive(PrimitiveType::Double) => {
                    count::<Float64Type>(column, nulls(), f64::is_nan)
                }
                Type::Struct(inner) => {
                    self.count_nans(inner.fields(), column.as_struct().columns(), nulls().as_ref());
                    continue;
                }
                _ => continue,
            };
            *self.nans.entry(field.id).or_default() += nans;
        }
    }

    pub fn describe(self, schema: &Schema, footer: &ParquetMetaData, file: &mut DataFileBuilder) {
        let (mut sizes, mut values, mut nulls) = (HashMap::new(), HashMap::new(), HashMap::new());
        let (mut lower, mut upper) = (HashMap::new(), HashMap::new());
        let leaves = footer.file_metadata().schema_descr().columns();
        for (index, leaf) in leaves.iter().enumerate().take(MAX_COLUMNS) {
            let id = leaf.self_type().get_basic_info().id();
            let chunks = || footer.row_groups().iter().map(|group| group.column(index));
            sizes.insert(id, chunks().map(|it| it.compressed_size() as u64).sum());
            let kind = schema.field_by_id(id).and_then(|it| it.field_type.as_primitive_type());
            let Some(kind) = kind.filter(|_| leaf.max_rep_level() == 0) else { continue };
            values.insert(id, chunks().map(|it| it.num_values() as u64).sum());
            let null_count: Option<u64> =
                chunks().map(|it| it.statistics()?.null_count_opt()).sum();
            nulls.extend(null_count.map(|count| (id, count)));
            if let Some((least, greatest)) = range(chunks(), kind) {
                lower.insert(id, round_down(least));
                upper.extend(round_up(greatest).map(|bound| (id, bound)));
            }
        }
        let mut nans = self.nans;
        nans.retain(|id, _| values.contains_key(id));
        file.column_sizes(sizes).value_counts(values).null_value_counts(nulls);
        file.nan_value_counts(nans).lower_bounds(lower).upper_bounds(upper);
    }
}

fn count<T: ArrowPrimitiveType>(
    column: &ArrayRef,
    nulls: Option<NullBuffer>,
    wanted: impl Fn(T::Native) -> bool,
) -> u64 {
    let values = column.as_primitive::<T>().values();
    let count = match nulls {
        Some(nulls) => nulls.valid_indices().filter(|row| wanted(values[*row])).count(),
        None => values.iter().filter(|value| wanted(**value)).count(),
    };
    count as u64
}

/// The least and the greatest value, if there are any and all of them are known.
fn range<'a>(
    chunks: impl Iterator<Item = &'a ColumnChunkMetaData>,
    kind: &PrimitiveType,
) -> Option<(Datum, Datum)> {
    let mut range: Option<(Datum, Datum)> = None;
    for chunk in chunks {
        let statistics = chunk.statistics()?;
        // A chunk of nothing but NULL and NaN has neither.
        let Some((min, max)) = statistics.min_bytes_opt().zip(statistics.max_bytes_opt()) else {
            continue;
        };
        let (min, max) = (datum(min, statistics, kind)?, datum(max, statistics, kind)?);
        range = Some(match range {
            Some((least, greatest)) => {
                (if min < least { min } else { least }, if max > greatest { max } else { greatest })
            }
            None => (min, max),
        });
    }
    range
}

/// Parquet and Iceberg spell values alike, but for small decimals: Parquet holds those as
/// little-endian integers.
fn datum(bytes: &[u8], statistics: &Statistics, kind: &PrimitiveType) -> Option<Datum> {
    let mut bytes = bytes.to_vec();
    if let (PrimitiveType::Decimal { .. }, Statistics::Int32(_) | Statistics::Int64(_)) =
        (kind, statistics)
    {
        bytes.reverse();
    }
    Datum::try_from_bytes(&bytes, kind.clone()).ok()
}

fn round_down(bound: Datum) -> Datum {
    match (bound.data_type(), bound.literal()) {
        (_, PrimitiveLiteral::String(text)) => {
            Datum::string(String::from_iter(text.chars().take(BOUND_LENGTH)))
        }
        (PrimitiveType::Binary, PrimitiveLiteral::Binary(bytes)) => {
            Datum::binary(bytes.iter().copied().take(BOUND_LENGTH))
        }
        _ => bound,
    }
}

/// `None` if no short value is great enough.
fn round_up(bound: Datum) -> Option<Datum> {
    match (bound.data_type(), bound.literal()) {
        (_, PrimitiveLiteral::String(text)) => {
            let next = |character| (character..=char::MAX).nth(1);
            above(text.chars(), next).map(String::from_iter).map(Datum::string)
        }
        (PrimitiveType::Binary, PrimitiveLiteral::Binary(bytes)) => {
            above(bytes.iter().copied(), |byte| byte.checked_add(1)).map(Datum::binary)
        }
        _ => Some(bound),
    }
}

fn above<T>(mut value: impl Iterator<Item = T>, next: impl Fn(T) -> Option<T>) -> Option<Vec<T>> {
    let mut start: Vec<T> = value.by_ref().take(BOUND_LENGTH).collect();
    if value.next().is_some() {
        let last = loop {
            if let Some(last) = next(start.pop()?) {
                break last;
            }
        };
        start.push(last);
    }
    Some(start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shortened_bounds_still_enclose_the_value() {
        for last in ['a', '\u{7f}', 'é', '\u{d7ff}', char::MAX] {
            for length in [0, 31, 32, 33, 200] {
                let value = Datum::string(format!("x{}", last.to_string().repeat(length)));
                let (lower, upper) = (round_down(value.clone()), round_up(value.clone()).unwrap());
                assert!(lower <= value && value <= upper, "{value}");
                assert!(upper.to_bytes().unwrap().len() <= 4 * BOUND_LENGTH);
            }
        }
        assert_eq!(round_up(Datum::binary([255; 33])), None);
        assert_eq!(
            round_up(Datum::binary([1].into_iter().chain([255; 40]))),
            Some(Datum::binary([2]))
        );
    }
}
