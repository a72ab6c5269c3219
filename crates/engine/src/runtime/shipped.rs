//! Threads pass a batch as it is. Between processes it travels as Arrow IPC.

use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// With its encoding, since timely serializes a message once to measure it and again to send it.
#[derive(Clone)]
pub(super) struct Shipped(pub RecordBatch, OnceLock<Vec<u8>>);

impl From<RecordBatch> for Shipped {
    fn from(batch: RecordBatch) -> Self {
        Self(batch, OnceLock::new())
    }
}

/// Views that were picked from a larger array would take all of its text along.
fn compact(column: &ArrayRef) -> ArrayRef {
    match column.data_type() {
        DataType::Utf8View => Arc::new(column.as_string_view().gc()),
        DataType::BinaryView => Arc::new(column.as_binary_view().gc()),
        _ => column.clone(),
    }
}

fn encode(batch: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    let columns = batch.columns().iter().map(compact).collect();
    let batch = freshet_core::batch::assemble(batch.schema_ref(), columns, batch.num_rows());
    let batch = batch.map_err(|it| ArrowError::ExternalError(it.into()))?;
    let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
    writer.write(&batch)?;
    writer.into_inner()
}

impl Serialize for Shipped {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = match self.1.get() {
            Some(bytes) => bytes,
            None => {
                encode(&self.0).map(|it| self.1.get_or_init(|| it)).map_err(ser::Error::custom)?
            }
        };
        serializer.serialize_bytes(bytes)
    }
}

impl<'de> Deserialize<'de> for Shipped {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut bytes = Buffer::from_slice_ref(<&[u8]>::deserialize(deserializer)?);
        let batch = StreamDecoder::new().decode(&mut bytes).map_err(de::Error::custom)?;
        batch.map(Self::from).ok_or_else(|| de::Error::custom("no batch"))
    }
}
