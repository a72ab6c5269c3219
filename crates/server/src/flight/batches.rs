//! Rows as Flight's messages, in and out.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{DataType, SchemaRef};
use arrow_flight::FlightData;
use arrow_flight::decode::FlightRecordBatchStream;
use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::error::FlightError;
use freshet_core::{Cause, Error, Result};
use freshet_sql::Parameter;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use tonic::Status;

use super::refusal;

const MAX_BINDINGS: usize = 10_000;
/// Clients take 4 MiB by default.
const MESSAGE_BYTES: usize = 2 << 20;

pub fn encoded(
    schema: SchemaRef,
    batches: impl Stream<Item = Result<RecordBatch>> + Send + 'static,
) -> BoxStream<'static, Result<FlightData, Status>> {
    let pieces = batches.map(|it| Ok::<_, Error>(stream::iter(pieces(it?)?).map(Ok::<_, Error>)));
    let pieces = pieces.try_flatten().map_err(|it| FlightError::from(refusal(it)));
    FlightDataEncoderBuilder::new().with_schema(schema).build(pieces).map_err(Status::from).boxed()
}

/// The library cuts a batch into equal counts of rows, and sends all of a view's buffers with each.
fn pieces(rows: RecordBatch) -> Result<Vec<RecordBatch>> {
    let (count, bytes) = (rows.num_rows() as u32, rows.get_array_memory_size());
    if bytes <= MESSAGE_BYTES || count < 2 {
        return Ok(vec![rows]);
    }
    let halves = [copy(&rows, 0..count / 2)?, copy(&rows, count / 2..count)?];
    // Each half of a dictionary still has all its values.
    if halves.iter().all(|it| it.get_array_memory_size() > bytes / 4 * 3) {
        return Ok(vec![rows]);
    }
    drop(rows);
    Ok(halves.into_iter().map(pieces).collect::<Result<Vec<_>>>()?.concat())
}

/// With buffers of its own.
fn copy(rows: &RecordBatch, range: std::ops::Range<u32>) -> Result<RecordBatch> {
    let chosen = UInt32Array::from_iter_values(range);
    let column = |it: &ArrayRef| {
        let own = take(it, &chosen, None)?;
        Ok(match own.data_type() {
            DataType::Utf8View => Arc::new(own.as_string_view().gc()) as ArrayRef,
            DataType::BinaryView => Arc::new(own.as_binary_view().gc()),
            _ => own,
        })
    };
    Ok(RecordBatch::try_new(
        rows.schema(),
        rows.columns().iter().map(column).collect::<Result<_>>()?,
    )?)
}

/// One row of values for each run, of up to `limit` bytes together.
pub async fn bindings(
    data: impl Stream<Item = Result<FlightData, Status>> + Send + 'static,
    limit: usize,
) -> Result<Vec<Vec<Parameter>>, Status> {
    let data = data.try_filter(|it| std::future::ready(!it.data_header.is_empty()));
    let data = data.map(|it| match it? {
        it if is_compressed(&it) => {
            Err(Status::unimplemented("compressed parameters are not supported"))
        }
        it => Ok(it),
    });
    let mut batches =
        FlightRecordBatchStream::new_from_flight_data(data.map_err(FlightError::from));
    let (mut all, mut bytes) = (Vec::new(), 0);
    while let Some(batch) = batches.try_next().await? {
        for row in 0..batch.num_rows() {
            let values = batch
                .columns()
                .iter()
                .map(|it| Ok(Parameter::try_from_array(it, row)?.compacted()));
            let values = values.collect::<datafusion::common::Result<Vec<_>>>();
            let values = values.map_err(|it| refusal(Error::invalid(it)))?;
            bytes += Parameter::size_of_vec(&values);
            if all.len() >= MAX_BINDINGS || bytes > limit {
                let message = format!(
                    "parameters are limited to {MAX_BINDINGS} rows, and to `api.max-body-size`"
                );
                return Err(refusal(Error::invalid(message).because(Cause::TooLarge)));
            }
            all.push(values);
        }
    }
    Ok(if all.is_empty() { vec![Vec::new()] } else { all })
}

/// Its size could then be checked only once it is too late.
fn is_compressed(data: &FlightData) -> bool {
    let Ok(message) = arrow::ipc::root_as_message(&data.data_header) else { return false };
    let batch =
        message.header_as_record_batch().or_else(|| message.header_as_dictionary_batch()?.data());
    batch.is_some_and(|it| it.compression().is_some())
}
