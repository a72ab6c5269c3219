//! A run is an immutable file of state rows: an Arrow IPC stream, or a part of a keyed state. The
//! manifest that names it keeps its checksum. A state is its runs, oldest first.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::ipc::CompressionType;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use bytes::Bytes;
use freshet_core::{Error, Result};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::KeyGroups;

const FORMAT_KEY: &str = "freshet.state-format";
const FORMAT: &str = "1";
const FOLDER: &str = "state/";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub file: String,
    /// Which of its operator's keyed states it is a part of.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub table: String,
    pub key_groups: KeyGroups,
    pub rows: u64,
    pub bytes: u64,
    pub crc32: u32,
}

impl Run {
    /// Encodes one or more batches of one schema, for the checkpoint numbered `sequence`.
    pub(crate) fn encode(
        sequence: u64,
        key_groups: KeyGroups,
        batches: &[RecordBatch],
    ) -> Result<(Self, Bytes)> {
        let format = HashMap::from([(FORMAT_KEY.to_owned(), FORMAT.to_owned())]);
        let schema = batches[0].schema().as_ref().clone().with_metadata(format);
        let options =
            IpcWriteOptions::default().try_with_compression(Some(CompressionType::LZ4_FRAME))?;
        let mut writer = StreamWriter::try_new_with_options(Vec::new(), &schema, options)?;
        for batch in batches {
            writer.write(batch)?;
        }
        let bytes = Bytes::from(writer.into_inner()?);
        let rows = batches.iter().map(RecordBatch::num_rows).sum();
        Ok((Self::new(sequence, "arrow", key_groups, rows, &bytes), bytes))
    }

    pub(crate) fn new(
        sequence: u64,
        extension: &str,
        key_groups: KeyGroups,
        rows: usize,
        bytes: &[u8],
    ) -> Self {
        Self {
            file: format!("{FOLDER}{sequence:020}-{}.{extension}", Uuid::new_v4().simple()),
            table: String::new(),
            key_groups,
            rows: rows as u64,
            bytes: bytes.len() as u64,
            crc32: crc32fast::hash(bytes),
        }
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Vec<RecordBatch>> {
        let reader = StreamReader::try_new(bytes, None)?;
        let mut schema = reader.schema().as_ref().clone();
        if schema.metadata.remove(FORMAT_KEY).as_deref() != Some(FORMAT) {
            return Err(Error::failed("it was written by a newer version of Freshet"));
        }
        let schema = Arc::new(schema);
        reader
            .map(|batch| Ok(RecordBatch::try_new(schema.clone(), batch?.into_parts().1)?))
            .collect()
    }

    /// The checkpoint that a file of this name was written for.
    pub(crate) fn sequence_of(file: &str) -> Option<u64> {
        file.strip_prefix(FOLDER)?.split_once('-')?.0.parse().ok()
    }
}
