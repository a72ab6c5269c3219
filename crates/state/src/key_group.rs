//! Every key belongs to one of 256 groups, and each worker owns a range of them, so any number of
//! workers can restore what any other number saved.
//!
//! The hash is part of the stored format. It must never change for a type that has been stored.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::DataType;
use freshet_core::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

pub const KEY_GROUPS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyGroups(Range<usize>);

impl KeyGroups {
    pub const ALL: Self = Self(0..KEY_GROUPS);

    pub fn of_worker(worker: usize, workers: usize) -> Self {
        let first = |worker: usize| (worker * KEY_GROUPS).div_ceil(workers);
        Self(first(worker)..first(worker + 1))
    }

    pub fn owner(group: u8, workers: usize) -> usize {
        usize::from(group) * workers / KEY_GROUPS
    }

    pub fn contains(&self, group: u8) -> bool {
        self.0.contains(&usize::from(group))
    }

    pub fn iter(&self) -> impl Iterator<Item = u8> + use<> {
        self.0.clone().map(|it| it as u8)
    }

    /// Those that `other` has too.
    pub(crate) fn within(&self, other: &Self) -> Self {
        Self(self.0.start.max(other.0.start)..self.0.end.min(other.0.end))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.start < other.0.end && other.0.start < self.0.end
    }
}

/// The group of each of `rows` keys.
pub fn key_groups(keys: &[ArrayRef], rows: usize) -> Result<Vec<u8>> {
    let mut hashes = vec![0; rows];
    for column in keys {
        absorb(column, &mut hashes)?;
    }
    Ok(hashes.into_iter().map(|hash| (hash >> 56) as u8).collect())
}

fn absorb(column: &ArrayRef, hashes: &mut [u64]) -> Result<()> {
    fn each<'a>(values: impl Iterator<Item = Option<&'a [u8]>>, hashes: &mut [u64]) {
        for (value, hash) in values.zip(hashes) {
            *hash = (hash.rotate_left(23) ^ value.map_or(0, xxh3_64))
                .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        }
    }

    let cast = |to: &DataType| arrow::compute::cast(column, to);
    match column.data_type() {
        DataType::Binary => each(column.as_binary::<i32>().iter(), hashes),
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View | DataType::BinaryView => {
            absorb(&cast(&DataType::Binary)?, hashes)?;
        }
        DataType::Boolean => absorb(&cast(&DataType::UInt8)?, hashes)?,
        DataType::Dictionary(_, values) => absorb(&cast(values)?, hashes)?,
        DataType::Struct(_) => {
            let is_null = arrow::compute::is_null(column)?;
            for field in column.as_struct().columns() {
                absorb(&arrow::compute::nullif(field, &is_null)?, hashes)?;
            }
        }
        // Lists and the like add nothing: equal keys still meet, they only spread less.
        other => {
            if let Some(width) = other.primitive_width() {
                let data = column.to_data();
                let values = data.buffers()[0][data.offset() * width..].chunks_exact(width);
                let rows = values.take(column.len()).enumerate();
                each(rows.map(|(row, value)| data.is_valid(row).then_some(value)), hashes);
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Int64Array, StringArray};

    use super::*;

    #[test]
    fn the_hash_is_frozen() {
        let ids: ArrayRef = Arc::new(Int64Array::from(vec![Some(1), Some(-7), None]));
        let names: ArrayRef = Arc::new(StringArray::from(vec![Some("a"), None, Some("")]));
        assert_eq!(key_groups(&[ids, names], 3).unwrap(), [84, 121, 52]);
    }

    #[test]
    fn each_group_has_one_owner_at_any_parallelism() {
        for workers in 1..=KEY_GROUPS {
            for group in 0..=u8::MAX {
                let owners: Vec<_> = (0..workers)
                    .filter(|worker| KeyGroups::of_worker(*worker, workers).contains(group))
                    .collect();
                assert_eq!(owners, [KeyGroups::owner(group, workers)]);
            }
        }
    }
}
