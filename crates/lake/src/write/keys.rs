//! The rows that prepared work removes, as files of their keys.
//!
//! Each file is Parquet, and small enough to be looked up at once. Its last column says how many copies
//! go. The checkpoint holds its checksum. Work of version 2 has one batch of Arrow IPC instead.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt64Array};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Field, Schema, UInt64Type};
use arrow::ipc::reader::StreamReader;
use freshet_core::{Error, Result};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Destination;
use super::upload::Uploads;
use crate::io::Files;

/// What a commit needs for each key, beside the key itself.
const BYTES_PER_KEY: usize = 48;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Removed {
    /// The field ids of the columns by which rows are found.
    pub key: Vec<i32>,
    /// Every row that has such a key goes, however many copies were counted.
    pub is_unique: bool,
    pub files: Vec<KeyFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeyFile {
    pub location: String,
    crc32: u32,
}

impl KeyFile {
    /// The keys, and the number of copies of each.
    pub async fn read(&self, files: &Files) -> Result<(RecordBatch, Vec<u64>)> {
        let Self { location, crc32 } = self;
        let bytes = files.open(location)?.get("").await?.ok_or_else(|| {
            Error::failed(format!("the checkpoint's file of keys, {location}, is missing"))
                .with_help("if the catalog was restored from a backup, run with --reset")
        })?;
        let damaged = || Error::data("the checkpoint's file of keys is damaged").context(location);
        if crc32fast::hash(&bytes) != *crc32 {
            return Err(damaged());
        }
        let keys = match location.ends_with(".arrow") {
            true => StreamReader::try_new(&*bytes, None)?.next(),
            false => {
                ParquetRecordBatchReader::try_new(bytes, usize::MAX).map_err(|_| damaged())?.next()
            }
        };
        let mut keys = keys.ok_or_else(damaged)??;
        let counts = keys.remove_column(keys.num_columns().checked_sub(1).ok_or_else(damaged)?);
        Ok((keys, counts.as_primitive_opt::<UInt64Type>().ok_or_else(damaged)?.values().to_vec()))
    }
}

/// Gathers keys into files.
pub(crate) struct KeyFiles {
    prefix: String,
    file_bytes: usize,
    keys: Vec<RecordBatch>,
    counts: Vec<u64>,
    bytes: usize,
    written: Vec<KeyFile>,
}

impl KeyFiles {
    pub fn new(destination: &Destination, file_bytes: usize) -> Self {
        let prefix = destination.owner.prefix(&destination.table);
        let (keys, counts, bytes, written) = Default::default();
        Self { prefix, file_bytes, keys, counts, bytes, written }
    }

    pub fn push(&mut self, keys: RecordBatch, counts: Vec<u64>, to: &mut Uploads) -> Result<()> {
        if !counts.is_empty() {
            self.bytes += keys.get_array_memory_size() + counts.len() * BYTES_PER_KEY;
            self.keys.push(keys);
            self.counts.extend(counts);
        }
        if self.bytes >= self.file_bytes { self.write(to) } else { Ok(()) }
    }

    pub fn finish(mut self, to: &mut Uploads) -> Result<Vec<KeyFile>> {
        self.write(to)?;
        Ok(self.written)
    }

    fn write(&mut self, to: &mut Uploads) -> Result<()> {
        let Some(schema) = self.keys.first().map(RecordBatch::schema) else { return Ok(()) };
        let (_, mut columns, _) =
            concat_batches(&schema, &std::mem::take(&mut self.keys))?.into_parts();
        columns.push(Arc::new(UInt64Array::from(std::mem::take(&mut self.counts))));
        let mut fields = schema.fields().to_vec();
        fields.push(Arc::new(Field::new("copies", DataType::UInt64, false)));
        let keys = RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?;

        let properties = WriterProperties::builder()
            .set_compression(Compression::LZ4_RAW)
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::None);
        let writer = ArrowWriter::try_new(Vec::new(), keys.schema(), Some(properties.build()));
        let bytes = writer
            .and_then(|mut it| it.write(&keys).and_then(|()| it.into_inner()))
            .map_err(Error::internal)?;
        let mut upload = to.begin(format!("{}{}.parquet", self.prefix, Uuid::new_v4()));
        upload.write_all(&bytes)?;
        self.written.push(KeyFile { location: upload.finish()?.0, crc32: crc32fast::hash(&bytes) });
        self.bytes = 0;
        Ok(())
    }
}
