//! Chooses how a file's columns are encoded, from its first rows.
//!
//! Only plain and dictionary encodings are used, since every Iceberg reader takes those. Building a
//! dictionary that overflows is wasted work, so a column whose values rarely repeat gets none.

use std::hash::Hash;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::DataType;
use freshet_core::{Error, Result};
use hashbrown::HashSet;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::WriterProperties;
use parquet::schema::types::ColumnPath;

/// How many rows are enough to judge by.
pub(super) const SAMPLE_ROWS: usize = 4096;

pub(super) fn properties(sample: &[RecordBatch], level: i32) -> Result<WriterProperties> {
    let mut properties = WriterProperties::builder()
        .set_created_by(concat!("freshet version ", env!("CARGO_PKG_VERSION")).into())
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(level).map_err(Error::invalid)?))
        // A manifest's bounds are made from these, and must hold for every row.
        .set_statistics_truncate_length(None);
    for (index, field) in sample.iter().take(1).flat_map(|it| it.schema_ref().fields()).enumerate()
    {
        let pieces: Vec<_> = sample.iter().map(|rows| rows.column(index).as_ref()).collect();
        if !suits_dictionary(field.data_type(), &pieces) {
            let column = ColumnPath::new(vec![field.name().clone()]);
            properties = properties.set_column_dictionary_enabled(column, false);
        }
    }
    Ok(properties.build())
}

fn suits_dictionary(data_type: &DataType, pieces: &[&dyn Array]) -> bool {
    match (data_type, data_type.primitive_width()) {
        (DataType::Utf8, _) => {
            repeats(pieces.iter().flat_map(|it| it.as_string::<i32>()).flatten())
        }
        (DataType::Binary, _) => {
            repeats(pieces.iter().flat_map(|it| it.as_binary::<i32>()).flatten())
        }
        (_, Some(width)) => {
            let pieces: Vec<_> = pieces.iter().map(|it| it.to_data()).collect();
            repeats(pieces.iter().flat_map(|data| {
                let values = data.buffers()[0].chunks_exact(width).skip(data.offset());
                let rows = values.take(data.len()).enumerate();
                rows.filter(|(row, _)| data.is_valid(*row)).map(|(_, value)| value)
            }))
        }
        _ => true,
    }
}

/// Whether at least one value in eight is a repeat. Among 4,096 values, that is so for a column of
/// up to some 15,000 equally common ones, whose dictionary fits its page.
fn repeats<T: Hash + Eq>(values: impl Iterator<Item = T>) -> bool {
    let mut distinct = HashSet::with_capacity(SAMPLE_ROWS);
    let count = values.take(SAMPLE_ROWS).map(|value| distinct.insert(value)).count();
    distinct.len() * 8 <= count * 7
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Int64Array, StringArray};

    use super::*;

    #[test]
    fn only_columns_that_repeat_get_a_dictionary() {
        let texts =
            |modulus| StringArray::from_iter_values((0..999).map(|it| format!("{}", it % modulus)));
        let rows = RecordBatch::try_from_iter([
            ("few", Arc::new(texts(10)) as ArrayRef),
            ("unique", Arc::new(texts(999))),
            (
                "sparse",
                Arc::new(Int64Array::from_iter((0..999).map(|it| (it % 3 == 0).then_some(it)))),
            ),
        ]);
        let properties = properties(&[rows.unwrap().slice(1, 900)], 1).unwrap();
        let chosen =
            ["few", "unique", "sparse"].map(|it| properties.dictionary_enabled(&it.into()));
        assert_eq!(chosen, [true, false, false]);
    }
}
