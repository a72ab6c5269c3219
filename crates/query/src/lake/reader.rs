//! How DataFusion's Parquet source gets at a table's files.
//!
//! It is shown no statistics for floats. Parquet leaves NaN out of them, while SQL orders NaN above
//! every number, so `x > 9` would skip a row group whose only match is a NaN.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{ParquetFileMetrics, ParquetFileReaderFactory};
use datafusion::parquet::arrow::arrow_reader::ArrowReaderOptions;
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::basic::Type;
use datafusion::parquet::errors::{ParquetError, Result};
use datafusion::parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet};
use freshet_core::Error;
use freshet_core::retry::retry;
use freshet_store::Store;
use futures::FutureExt;
use futures::future::BoxFuture;

const FOOTER_BYTES: usize = 64 << 10;

/// Opens files anywhere in the bucket of this store.
#[derive(Debug)]
pub(super) struct Readers(pub Store);

impl ParquetFileReaderFactory for Readers {
    fn create_reader(
        &self,
        partition: usize,
        file: PartitionedFile,
        _: Option<usize>,
        metrics: &ExecutionPlanMetricsSet,
    ) -> datafusion::common::Result<Box<dyn AsyncFileReader + Send>> {
        let (path, size) = (file.object_meta.location, file.object_meta.size);
        let scanned = ParquetFileMetrics::new(partition, path.as_ref(), metrics).bytes_scanned;
        Ok(Box::new(Reader { file: self.0.at(path), size, scanned }))
    }
}

struct Reader {
    file: Store,
    size: u64,
    scanned: Count,
}

impl AsyncFileReader for Reader {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes>> {
        self.get_byte_ranges(vec![range]).map(|all| Ok(all?.pop().unwrap_or_default())).boxed()
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>>> {
        async move {
            let read = retry("read", || async {
                let bytes = self.file.objects().get_ranges(self.file.root(), &ranges).await;
                bytes.map_err(|error| self.file.explain("", error))
            });
            let bytes = read.await.map_err(|error| ParquetError::External(error.into()))?;
            self.scanned.add(bytes.iter().map(Bytes::len).sum());
            Ok(bytes)
        }
        .boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>>> {
        async move {
            let (size, location) = (self.size, self.file.location());
            let reader = ParquetMetaDataReader::new().with_prefetch_hint(Some(FOOTER_BYTES));
            let footer = reader.load_and_finish(self, size).await.map_err(|error| match error {
                ParquetError::External(_) => error,
                _ => ParquetError::External(Error::data(error).context(location).into()),
            })?;
            without_float_statistics(footer).map(Arc::new)
        }
        .boxed()
    }
}

fn without_float_statistics(footer: ParquetMetaData) -> Result<ParquetMetaData> {
    let mut footer = footer.into_builder();
    let mut groups = footer.take_row_groups();
    for column in groups.iter_mut().flat_map(|group| group.columns_mut()) {
        if matches!(column.column_type(), Type::FLOAT | Type::DOUBLE) {
            let plain = column.clone().into_builder().clear_statistics();
            *column = plain.set_column_index_offset(None).set_column_index_length(None).build()?;
        }
    }
    Ok(footer.set_row_groups(groups).build())
}
