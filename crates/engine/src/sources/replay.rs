//! Rejects that are read again. Each lot is one more partition of its source, so a checkpoint says
//! whether it has been read, as it does of a file.

use std::sync::Arc;

use freshet_core::Result;
use freshet_core::source::{
    Block, Decoded, Partition, PartitionReader, Position, ReadRequest, Record, Source,
};

/// No path holds a NUL.
const PREFIX: &str = "\0replay ";

#[derive(Clone)]
pub struct Replay {
    pub id: String,
    /// The name of the source's table.
    pub source: String,
    pub records: Arc<[Record]>,
}

pub(super) fn is_replay(key: &str) -> bool {
    key.starts_with(PREFIX)
}

impl Replay {
    pub(super) fn partition(&self) -> Partition {
        let key = format!("{PREFIX}{}", self.id).into();
        Partition { key, version: "".into(), bytes: 0, modified: 0 }
    }

    pub(super) fn open(
        &self,
        source: Arc<dyn Source>,
        request: ReadRequest,
    ) -> Box<dyn PartitionReader> {
        let done = request.from.as_ref().and_then(|it| it.0.first_chunk()).copied();
        let done = done.map_or(0, u64::from_le_bytes) as usize;
        Box::new(Reader { records: self.records.clone(), done, source, columns: request.columns })
    }
}

struct Reader {
    records: Arc<[Record]>,
    done: usize,
    source: Arc<dyn Source>,
    columns: Arc<[usize]>,
}

impl PartitionReader for Reader {
    /// A block for each record, which keeps its own place and payload should it be rejected again.
    fn next(&mut self) -> Result<Option<Block>> {
        let Some(record) = self.records.get(self.done).cloned() else { return Ok(None) };
        self.done += 1;
        let (source, columns) = (self.source.clone(), self.columns.clone());
        let decode = move || -> Result<Decoded> { source.decode_again(&record, &columns) };
        Ok(Some(Block {
            end: Position((self.done as u64).to_le_bytes().into()),
            decode: Box::new(decode),
        }))
    }

    fn bytes_done(&self) -> u64 {
        0
    }
}
