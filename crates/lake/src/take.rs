//! Reads single rows of a data file, decoding only the pages that have them.

use arrow::array::{ArrayRef, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use freshet_core::Result;
use futures::StreamExt;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, RowSelection, RowSelectionPolicy};
use parquet::arrow::{ParquetRecordBatchStreamBuilder, ProjectionMask};
use parquet::file::metadata::PageIndexPolicy;

use crate::Table;
use crate::read::Stored;

/// The values that are asked for may be large ones.
const BATCH_BYTES: u64 = 4 << 20;
const MAX_BATCH_ROWS: u64 = 256;

impl Table {
    /// The values at ascending `positions`, of the columns with these ids, in these types. Blocks.
    pub(crate) fn take(
        &self,
        file: &Stored,
        columns: &[(i32, &DataType)],
        positions: &[u32],
    ) -> Result<impl Iterator<Item = Result<Vec<ArrayRef>>> + use<>> {
        let reader = self.parquet(&file.location, file.bytes)?;
        let (own, count) = (reader.clone(), file.rows);
        let explain = move |error| own.explain(error);
        let options = ArrowReaderOptions::new().with_offset_index_policy(PageIndexPolicy::Optional);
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
        let rows = BATCH_BYTES * count / bytes.max(1).unsigned_abs();
        let ranges = positions.iter().map(|it| *it as usize..*it as usize + 1);
        let selection = RowSelection::from_consecutive_ranges(ranges, count as usize);
        let builder = builder.with_projection(mask).with_row_selection(selection);
        let builder = builder.with_row_selection_policy(RowSelectionPolicy::Selectors);
        let mut batches = builder
            .with_batch_size(rows.clamp(1, MAX_BATCH_ROWS) as usize)
            .build()
            .map_err(explain.clone())?;
        let table = self.clone();
        Ok(std::iter::from_fn(move || table.wait(batches.next())).map(move |rows| {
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
