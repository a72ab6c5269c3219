//! Stands in for a row, or a key, with 128 bits.
//!
//! Values that Iceberg can't tell apart have one fingerprint: all NULLs, whatever lies beneath
//! them, and all NaNs, whose bits another engine's compaction may change. Fingerprints are seeded
//! anew in each process, and never stored.

use std::sync::LazyLock;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Float32Type, Float64Type, ToByteSlice};
use freshet_core::{Error, Result};
use xxhash_rust::xxh3::xxh3_128_with_seed;

pub type Fingerprint = u128;

static SEED: LazyLock<u64> = LazyLock::new(rand::random);

/// One for each row. The columns must be of the plain types.
pub fn fingerprints(rows: &RecordBatch) -> Result<Vec<Fingerprint>> {
    of_columns(rows.columns(), rows.num_rows())
}

fn of_columns(columns: &[ArrayRef], rows: usize) -> Result<Vec<Fingerprint>> {
    let mut prints = vec![0; rows];
    columns.iter().try_for_each(|column| add(&mut prints, column))?;
    Ok(prints)
}

fn add(prints: &mut [Fingerprint], column: &dyn Array) -> Result<()> {
    let seed = *SEED;
    let hash = |bytes: &[u8]| xxh3_128_with_seed(bytes, seed);
    let lists = |prints: &mut [_], offsets: &OffsetBuffer<i32>, items: &dyn Array| {
        let (first, last) = (offsets[0] as usize, offsets[offsets.len() - 1] as usize);
        let items = of_columns(&[items.slice(first, last - first)], last - first)?;
        let items: Vec<i128> = items.into_iter().map(u128::cast_signed).collect();
        let at = |row: usize| offsets[row] as usize - first;
        mix(prints, column, |row| hash(items[at(row)..at(row + 1)].to_byte_slice()));
        Ok::<_, Error>(())
    };
    match column.data_type() {
        DataType::Boolean => {
            let values = column.as_boolean();
            mix(prints, column, |row| values.value(row).into());
        }
        DataType::Float32 => {
            let values = column.as_primitive::<Float32Type>();
            mix(prints, column, |row| float(values.value(row).into()));
        }
        DataType::Float64 => {
            let values = column.as_primitive::<Float64Type>();
            mix(prints, column, |row| float(values.value(row)));
        }
        DataType::Utf8 => {
            let values = column.as_string::<i32>();
            mix(prints, column, |row| hash(values.value(row).as_bytes()));
        }
        DataType::Binary => {
            let values = column.as_binary::<i32>();
            mix(prints, column, |row| hash(values.value(row)));
        }
        DataType::FixedSizeBinary(_) => {
            let values = column.as_fixed_size_binary();
            mix(prints, column, |row| hash(values.value(row)));
        }
        DataType::Struct(_) => {
            let values = of_columns(column.as_struct().columns(), column.len())?;
            mix(prints, column, |row| values[row]);
        }
        DataType::List(_) => {
            let list = column.as_list::<i32>();
            lists(prints, list.offsets(), list.values())?;
        }
        DataType::Map(..) => lists(prints, column.as_map().offsets(), column.as_map().entries())?,
        other => match other.primitive_width() {
            Some(4) => mix_words::<4>(prints, column),
            Some(8) => mix_words::<8>(prints, column),
            Some(16) => mix_words::<16>(prints, column),
            _ => return Err(Error::invalid(format!("rows can't be matched by a {other}"))),
        },
    }
    Ok(())
}

fn float(value: f64) -> u128 {
    if value.is_nan() { f64::NAN } else { value }.to_bits().into()
}

fn mix_words<const WIDTH: usize>(prints: &mut [Fingerprint], column: &dyn Array) {
    let data = column.to_data();
    let words = &data.buffers()[0].as_chunks::<WIDTH>().0[data.offset()..];
    mix(prints, column, |row| {
        let mut wide = [0; 16];
        wide[..WIDTH].copy_from_slice(&words[row]);
        u128::from_le_bytes(wide)
    });
}

/// Hashes each fingerprint together with its row's value, or alone where that is NULL.
#[inline]
fn mix(prints: &mut [Fingerprint], column: &dyn Array, value: impl Fn(usize) -> u128) {
    let (seed, nulls) = (*SEED, column.nulls());
    for (row, print) in prints.iter_mut().enumerate() {
        *print = match nulls.is_some_and(|it| it.is_null(row)) {
            true => xxh3_128_with_seed(&print.to_le_bytes(), seed),
            false => {
                let both = [print.to_le_bytes(), value(row).to_le_bytes()];
                xxh3_128_with_seed(both.as_flattened(), seed)
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Float64Array, Int64Array, ListArray, StringArray, StructArray};
    use arrow::datatypes::{Field, Int64Type};
    use itertools::Itertools;

    use super::*;

    fn of(columns: &[ArrayRef]) -> Vec<Fingerprint> {
        of_columns(columns, columns[0].len()).unwrap()
    }

    #[test]
    fn values_differ_by_where_they_stand() {
        let left = StringArray::from(vec![Some("ab"), Some("a"), Some(""), None, None, Some("")]);
        let right = StringArray::from(vec![Some(""), Some("b"), Some("ab"), Some(""), None, None]);
        assert!(of(&[Arc::new(left), Arc::new(right)]).iter().all_unique());
        let lists =
            [None, Some(vec![]), Some(vec![None]), Some(vec![Some(0)]), Some(vec![None; 2])];
        let lists: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists));
        let whole = of(std::slice::from_ref(&lists));
        assert!(whole.iter().all_unique());
        assert_eq!(of(&[lists.slice(3, 2)]), whole[3..]);
    }

    #[test]
    fn all_nans_are_alike_and_so_are_all_nulls() {
        let floats = of(&[Arc::new(Float64Array::from(vec![f64::NAN, -f64::NAN, 0.0, -0.0]))]);
        assert!(floats[0] == floats[1] && floats[2] != floats[3]);
        let fields = vec![Field::new("n", DataType::Int64, true)].into();
        let hidden = vec![Arc::new(Int64Array::from(vec![1, 2])) as _];
        let nulls = of(&[Arc::new(StructArray::new(fields, hidden, Some(vec![false; 2].into())))]);
        assert_eq!(nulls[0], nulls[1]);
    }
}
