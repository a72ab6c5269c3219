//! One Parquet file in the making. It is encoded on the caller's thread, and its bytes leave for
//! the store as each row group ends.

use std::sync::Arc;

use arrow::array::RecordBatch;
use freshet_core::{Error, Result};
use iceberg::spec::{DataContentType, DataFile, DataFileBuilder, DataFileFormat, Struct};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::errors::ParquetError;

use super::Destination;
use super::encoding::{self, SAMPLE_ROWS};
use super::metrics::Metrics;
use super::upload::Upload;

/// A sample of tiny batches ends here.
const MAX_GATHERED: usize = 64;

pub(super) struct OpenFile {
    destination: Arc<Destination>,
    partition: Struct,
    /// For the open row group.
    memory: usize,
    /// The first rows wait here until they are enough to choose the encodings by.
    gathered: Vec<RecordBatch>,
    metrics: Metrics,
    /// Handed to the encoder once the encodings are chosen.
    upload: Option<Upload>,
    encoder: Option<ArrowWriter<Upload>>,
}

impl OpenFile {
    pub fn new(
        destination: Arc<Destination>,
        partition: Struct,
        upload: Upload,
        memory: usize,
    ) -> Self {
        let (gathered, metrics, encoder) = Default::default();
        let upload = Some(upload);
        Self { destination, partition, memory, gathered, metrics, upload, encoder }
    }

    /// Whether it has about the `target` size. Pages that aren't compressed yet may count many times
    /// what they will be, so the row group is ended to see.
    pub fn is_full(&mut self, target: usize) -> Result<bool> {
        match self
            .encoder
            .as_mut()
            .filter(|it| it.bytes_written() + it.in_progress_size() >= target)
        {
            Some(encoder) => {
                encoder.flush().map(|()| encoder.bytes_written() >= target / 2).map_err(explain)
            }
            None => Ok(false),
        }
    }

    pub fn write(&mut self, rows: RecordBatch) -> Result<()> {
        self.gathered.push(rows);
        let sum =
            |measure: fn(&RecordBatch) -> usize| self.gathered.iter().map(measure).sum::<usize>();
        if self.encoder.is_some()
            || self.gathered.len() >= MAX_GATHERED
            || sum(RecordBatch::num_rows) >= SAMPLE_ROWS
            || sum(RecordBatch::get_array_memory_size) >= self.memory / 2
        {
            self.encode()?;
        }
        Ok(())
    }

    fn encode(&mut self) -> Result<&mut ArrowWriter<Upload>> {
        let Destination { columns, layout, options, parquet, .. } = &*self.destination;
        if let Some(upload) = self.upload.take() {
            let options = ArrowWriterOptions::new()
                .with_properties(encoding::properties(&self.gathered, options.compression_level())?)
                .with_parquet_schema(parquet.clone())
                .with_skip_arrow_metadata(true);
            let encoder = ArrowWriter::try_new_with_options(upload, columns.clone(), options);
            self.encoder = Some(encoder.map_err(explain)?);
        }
        let encoder =
            self.encoder.as_mut().ok_or_else(|| Error::internal("the file has failed"))?;
        for rows in self.gathered.drain(..) {
            self.metrics.count_nans(layout.schema.as_struct().fields(), rows.columns(), None);
            encoder.write(&rows).map_err(explain)?;
        }
        if encoder.memory_size() >= self.memory {
            encoder.flush().map_err(explain)?;
        }
        Ok(encoder)
    }

    /// The file is durable once its upload has ended.
    pub fn close(mut self) -> Result<DataFile> {
        let encoder = self.encode()?;
        let footer = encoder.finish().map_err(explain)?;
        let (location, size) = encoder.inner_mut().finish()?;
        let starts = footer.row_groups().iter().filter_map(|group| group.columns().first());
        let mut file = DataFileBuilder::default();
        file.content(DataContentType::Data)
            .file_format(DataFileFormat::Parquet)
            .file_path(location)
            .file_size_in_bytes(size)
            .partition(self.partition)
            .record_count(footer.file_metadata().num_rows() as u64)
            .split_offsets(Some(starts.map(|column| column.byte_range().0 as i64).collect()));
        if let Some(order) = self.destination.sort_order {
            file.sort_order_id(order);
        }
        self.metrics.describe(&self.destination.layout.schema, &footer, &mut file);
        file.build().map_err(Error::internal)
    }
}

/// An upload's error passes through the encoder as an I/O error.
fn explain(error: ParquetError) -> Error {
    match error {
        ParquetError::External(error) => {
            error.downcast::<std::io::Error>().map_or_else(Error::failed, |error| (*error).into())
        }
        error => Error::failed(error),
    }
}
