//! Weighted rows as plain ones: a row for each copy that comes or goes.

use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray, UInt64Array};
use arrow::compute::take_arrays;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use freshet_core::Result;
use freshet_core::batch::assemble;

use crate::printer::ROWS_AT_ONCE;

pub const OP: &str = "_op";

/// The copies in order, and whether each goes. However great a weight, each batch is small.
pub fn copies<'a>(
    rows: &'a RecordBatch,
    weights: &'a [i64],
) -> impl Iterator<Item = Result<(RecordBatch, Vec<bool>)>> + 'a {
    let mut all = (0u64..)
        .zip(weights)
        .flat_map(|(row, weight)| (0..weight.unsigned_abs()).map(move |_| (row, *weight < 0)))
        .peekable();
    std::iter::from_fn(move || {
        all.peek()?;
        let (picks, is_gone): (Vec<u64>, Vec<bool>) = all.by_ref().take(ROWS_AT_ONCE).unzip();
        let columns = take_arrays(rows.columns(), &UInt64Array::from(picks), None);
        let rows = columns
            .map_err(Into::into)
            .and_then(|columns| assemble(rows.schema_ref(), columns, is_gone.len()));
        Some(rows.map(|rows| (rows, is_gone)))
    })
}

pub fn columns_with_op(columns: &Schema) -> SchemaRef {
    let op = Arc::new(Field::new(OP, DataType::Utf8, false));
    Arc::new(Schema::new([columns.fields().as_ref(), &[op]].concat()))
}

pub fn with_op(rows: &RecordBatch, is_gone: &[bool]) -> Result<RecordBatch> {
    let ops = is_gone.iter().map(|is_gone| if *is_gone { "delete" } else { "insert" });
    let mut columns = rows.columns().to_vec();
    columns.push(Arc::new(StringArray::from_iter_values(ops)));
    assemble(&columns_with_op(rows.schema_ref()), columns, rows.num_rows())
}
