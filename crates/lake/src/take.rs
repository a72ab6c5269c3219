//! Reads single rows of a data file, decoding only the pages that have them.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use freshet_core::{Error, Result};
use futures::StreamExt;
use iceberg::spec::DataFile;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, RowSelection, RowSelectionPolicy};
use parquet::arrow::async_reader::ParquetObjectReader;
use parquet::arrow::{ParquetRecordBatchStreamBuilder, ProjectionMask};
use parquet::errors::ParquetError;
use parquet::file::metadata::PageIndexPolicy;

use crate::Table;

/// The values that are asked for are large ones.
const BATCH_BYTES: u64 = 4 << 20;
const MAX_BATCH_ROWS: u64 = 256;

impl Table {
    /// The values at ascending `positions`, of the columns with these ids, in these types. Blocks.
    pub(crate) fn take(
        &self,
        file: &DataFile,
        columns: &[(i32, &DataType)],
        positions: &[u32],
    ) -> Result<impl Iterator<Item = Result<Vec<ArrayRef>>> + use<'_>> {
        let (location, store) =
            (Arc::<str>::from(file.file_path()), self.version.files.open(file.file_path())?);
        let reader = ParquetObjectReader::new(store.objects().clone(), store.root().clone());
        let explain = move |error| match error {
            ParquetError::External(error) => {
                error.downcast().map_or_else(Error::data, |it| store.explain("", *it))
            }
            error => Error::data(error).context(&location),
        };
        let options = ArrowReaderOptions::new().with_offset_index_policy(PageIndexPolicy::Optional);
        let reader = reader.with_file_size(file.file_size_in_bytes());
        let builder = self.wait(ParquetRecordBatchStreamBuilder::new_with_options(reader, options));
        let builder = builder.map_err(explain.clone())?;

        let roots = builder.parquet_schema().root_schema().get_fields();
        let root = |id| {
            roots
                .iter()
                .position(|it| it.get_basic_info().has_id() && it.get_basic_info().id() == id)
        };
        let wanted =
            Vec::from_iter(columns.iter().map(|(id, data_type)| (root(*id), (*data_type).clone())));
        let mask =
            ProjectionMask::roots(builder.parquet_schema(), wanted.iter().filter_map(|it| it.0));
        let bytes: i64 =
            builder.metadata().row_groups().iter().map(|it| it.total_byte_size()).sum();
        let rows = BATCH_BYTES * file.record_count() / bytes.max(1).unsigned_abs();
        let ranges = positions.iter().map(|it| *it as usize..*it as usize + 1);
        let selection = RowSelection::from_consecutive_ranges(ranges, file.record_count() as usize);
        let builder = builder.with_projection(mask).with_row_selection(selection);
        let builder = builder.with_row_selection_policy(RowSelectionPolicy::Selectors);
        let mut batches = builder
            .with_batch_size(rows.clamp(1, MAX_BATCH_ROWS) as usize)
            .build()
            .map_err(explain.clone())?;
        Ok(std::iter::from_fn(move || self.wait(batches.next())).map(move |rows| {
            let rows = rows.map_err(explain.clone())?;
            let column = |(root, data_type): &(Option<usize>, DataType)| match root {
                // They come in the file's order.
                Some(root) => {
                    let at = wanted.iter().filter(|it| it.0.is_some_and(|it| it < *root)).count();
                    Ok(cast(rows.column(at), data_type)?)
                }
                None => Ok(new_null_array(data_type, rows.num_rows())),
            };
            wanted.iter().map(column).collect()
        }))
    }
}
