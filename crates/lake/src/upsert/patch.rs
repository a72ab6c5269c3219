//! Completes rows whose large values weren't sent, from the rows that they replace.
//!
//! A file of patches has the rows' columns, then the key of each one's old row, and then a byte for
//! each column, which is 1 where the old value is kept.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::kernels::zip::zip;
use arrow::compute::take_record_batch;
use freshet_core::Result;
use iceberg::spec::DataFile;
use itertools::Itertools;

use super::index::Index;
use super::search::Search;
use crate::TableOptions;
use crate::read::Stored;
use crate::shape::Layout;
use crate::write::{Destination, KeyFile, Writer};

/// The files of the completed rows, or `None` if an old row is missing.
pub(super) fn resolve(
    search: &mut Search,
    index: &mut Index,
    layout: &Layout,
    key: &[i32],
    patches: &[KeyFile],
    memory: usize,
    drafts: &mut Vec<String>,
) -> Result<Option<Vec<DataFile>>> {
    if patches.is_empty() {
        return Ok(Some(Vec::new()));
    }
    let (table, fields) = (search.table, layout.schema.as_struct().fields());
    let options = TableOptions::from_properties(table.metadata().properties());
    let destination = Arc::new(Destination::new(&table.version, layout.clone(), options)?);
    let mut writer = Writer::new(destination.clone(), 2 * memory)?;
    for file in patches {
        let (all, _) = table.wait(file.read(&table.version.files))?;
        let keys = all.project(&Vec::from_iter(fields.len()..fields.len() + key.len()))?;
        let places: Option<Vec<_>> = search.locate(&keys, key, index)?.into_iter().collect();
        let Some(places) = places else { return Ok(None) };
        let places = places.into_iter().zip(0_u32..).sorted().chunk_by(|it| it.0.0);
        for (file, places) in &places {
            let (positions, rows): (Vec<_>, Vec<_>) =
                places.map(|((_, at), row)| (at, row)).unzip();
            let rows = take_record_batch(&all, &UInt32Array::from(rows))?;
            let masks = rows.column(rows.num_columns() - 1).as_binary::<i32>();
            let is_kept = |column: &usize| masks.iter().flatten().any(|it| it[*column] == 1);
            let kept = (0..fields.len()).filter(is_kept).collect_vec();
            let wanted = kept
                .iter()
                .map(|it| (fields[*it].id, destination.columns().field(*it).data_type()));
            let (data, mut done) = (Stored::of(&search.inventory.data[file].listed)?, 0);
            for old in table.take(&data, &wanted.collect_vec(), &positions)? {
                let old = old?;
                let rows = rows.slice(done, old[0].len());
                let mut columns = rows.columns()[..fields.len()].to_vec();
                for (column, old) in kept.iter().zip(old) {
                    let mask = (done..done + old.len()).map(|row| masks.value(row)[*column] == 1);
                    columns[*column] =
                        zip(&BooleanArray::new(mask.collect(), None), &old, &columns[*column])?;
                }
                writer.take(&RecordBatch::try_new(destination.columns().clone(), columns)?)?;
                done += rows.num_rows();
            }
        }
    }
    writer.close_files()?;
    let (files, uploaded) = writer.take_files();
    drafts.extend(files.iter().map(|it| it.file_path().to_owned()));
    table.wait(uploaded).map(|()| Some(files))
}
