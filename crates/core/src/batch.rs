//! Arrow batches, as they pass from one part to the next.

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use arrow::util::display::{ArrayFormatter, FormatOptions};

use crate::Result;

/// A batch that keeps its number of rows even without columns. The types must be `schema`'s, but
/// the fields nested in them may be named otherwise.
pub fn assemble(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options =
        RecordBatchOptions::new().with_row_count(Some(rows)).with_match_field_names(false);
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}

/// The same columns, under the names and nullability of `schema`.
pub fn relabel(batch: RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let (_, columns, rows) = batch.into_parts();
    assemble(schema, columns, rows)
}

/// Some columns of a row as messages name it: `(region=eu, id=7)`.
pub fn key_text(rows: &RecordBatch, columns: &[usize], row: usize) -> String {
    let options = FormatOptions::new().with_null("NULL");
    let part = |column: &usize| {
        let values = ArrayFormatter::try_new(rows.column(*column), &options);
        let value = values.map(|it| it.value(row).to_string()).unwrap_or_default();
        format!("{}={value}", rows.schema_ref().field(*column).name())
    };
    format!("({})", columns.iter().map(part).collect::<Vec<_>>().join(", "))
}
