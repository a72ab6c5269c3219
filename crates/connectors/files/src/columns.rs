//! A file table's columns: the stored ones, then those that tell where a record came from.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, RecordBatch, RecordBatchOptions, StringArray, TimestampMicrosecondArray,
};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use freshet_core::source::{Decoded, Record, Records};
use freshet_core::time::{Micros, UTC, timestamptz};
use freshet_core::{Error, Result, did_you_mean};
use freshet_formats::Places;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Metadata {
    File,
    Line,
    Offset,
    ModifiedAt,
}

const METADATA: [(&str, Metadata); 4] = [
    ("file", Metadata::File),
    ("line", Metadata::Line),
    ("offset", Metadata::Offset),
    ("modified_at", Metadata::ModifiedAt),
];

pub struct Columns {
    pub stored: SchemaRef,
    pub all: SchemaRef,
    metadata: Vec<Metadata>,
}

impl Columns {
    pub fn new(stored: SchemaRef, keys: &[String]) -> Result<Self> {
        let mut fields = stored.fields().to_vec();
        let mut metadata = Vec::new();
        for key in keys {
            let Some((_, kind)) = METADATA.iter().find(|(name, _)| name == key) else {
                let names = METADATA.map(|(name, _)| name);
                let all = format!("the keys are {}", names.join(", "));
                return Err(Error::invalid(format!("files have no metadata `{key}`"))
                    .with_help(did_you_mean(key, names).unwrap_or(all)));
            };
            let data_type = match kind {
                Metadata::File => DataType::Utf8,
                Metadata::Line | Metadata::Offset => DataType::Int64,
                Metadata::ModifiedAt => timestamptz(),
            };
            fields.push(Arc::new(Field::new(key, data_type, false)));
            metadata.push(*kind);
        }
        Ok(Self { stored, all: Arc::new(Schema::new(fields)), metadata })
    }

    pub fn project(&self, wanted: &[usize]) -> Result<Projection> {
        let schema = Arc::new(self.all.project(wanted)?);
        let first_metadata = self.stored.fields().len();
        let (stored, rest) = wanted.split_at(wanted.partition_point(|at| *at < first_metadata));
        let metadata = rest.iter().map(|at| self.metadata[at - first_metadata]).collect();
        Ok(Projection { stored: stored.to_vec(), metadata, schema })
    }
}

/// The columns that one query wants.
pub struct Projection {
    pub stored: Vec<usize>,
    metadata: Vec<Metadata>,
    schema: SchemaRef,
}

impl Projection {
    pub fn needs_places(&self) -> bool {
        self.metadata.iter().any(|it| matches!(it, Metadata::Line | Metadata::Offset))
    }

    /// Adds the metadata to the stored columns.
    pub fn complete(
        &self,
        mut decoded: Decoded,
        places: Option<Places>,
        key: &str,
        modified: Micros,
    ) -> Result<Decoded> {
        if self.metadata.is_empty() {
            return Ok(decoded);
        }
        let (_, mut columns, rows) = decoded.rows.into_parts();
        for metadata in &self.metadata {
            let column: ArrayRef = match (metadata, &places) {
                (Metadata::File, _) => Arc::new(StringArray::new_repeated(key, rows)),
                (Metadata::Line, Some(places)) => Arc::new(places.lines.clone()),
                (Metadata::Offset, Some(places)) => Arc::new(places.offsets.clone()),
                (Metadata::ModifiedAt, _) => Arc::new(
                    TimestampMicrosecondArray::from_value(modified, rows).with_timezone(UTC),
                ),
                (_, None) => return Err(Error::internal("the decoder kept no line numbers")),
            };
            columns.push(column);
        }
        let count = RecordBatchOptions::new().with_row_count(Some(rows));
        decoded.rows = RecordBatch::try_new_with_options(self.schema.clone(), columns, &count)?;
        Ok(decoded)
    }

    pub fn no_rows(&self, key: Arc<str>) -> Decoded {
        let rows = RecordBatch::new_empty(self.schema.clone());
        Decoded { rows, bad: Vec::new(), records: Box::new(NoRecords(key)) }
    }
}

struct NoRecords(Arc<str>);

impl Records for NoRecords {
    fn record(&self, _: usize) -> Record {
        Record { position: self.0.to_string(), payload: String::new() }
    }
}
