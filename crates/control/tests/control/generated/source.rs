//! A source in memory: a log, of which the pieces so far can be read.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray,
};
use arrow::datatypes::SchemaRef;
use freshet_core::connector::{Connection, TableRequest};
use freshet_core::options::Options;
use freshet_core::sink::Sink;
use freshet_core::source::{
    Block, Decoded, LogColumns, Partition, PartitionReader, Position, ReadRequest, Record, Records,
    Source, Watcher,
};
use freshet_core::{Error, Result};
use parking_lot::Mutex;

use super::input::{Image, Kind};

#[derive(Clone)]
pub struct Log {
    kind: Kind,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    images: Vec<Image>,
    /// How many images can be read, and how many have been.
    shown: usize,
    read: usize,
    block_rows: usize,
    is_bounded: bool,
    watcher: Option<Arc<Watcher>>,
}

impl Log {
    pub fn new(kind: Kind) -> Self {
        Self { kind, state: Arc::default() }
    }

    pub fn fill(&self, images: Vec<Image>) {
        *self.state.lock() = State { images, ..State::default() };
    }

    pub fn configure(&self, block_rows: usize, is_bounded: bool) {
        let mut state = self.state.lock();
        (state.block_rows, state.is_bounded) = (block_rows, is_bounded);
    }

    /// Makes the first `pieces` all that there is.
    pub fn show(&self, pieces: usize) {
        let mut state = self.state.lock();
        state.shown = state.images.partition_point(|it| it.piece < pieces);
        let (watcher, partition) = (state.watcher.clone(), state.partition());
        drop(state);
        watcher.inspect(|it| it(Ok(partition)));
    }

    pub fn is_read(&self) -> bool {
        let state = self.state.lock();
        state.read >= state.shown
    }

    /// `images`, of which the first is at `position`.
    fn batch(&self, images: &[Image], position: usize) -> RecordBatch {
        let rows = || images.iter().map(|it| &it.row);
        let positions = (position as i64..).take(images.len());
        let columns: [(_, ArrayRef, _); _] = [
            ("id", Arc::new(Int64Array::from_iter_values(rows().map(|it| it.id))), true),
            ("k", Arc::new(Int64Array::from_iter(rows().map(|it| it.k))), true),
            ("v", Arc::new(Int64Array::from_iter(rows().map(|it| it.v))), true),
            ("s", Arc::new(StringArray::from_iter(rows().map(|it| it.s))), true),
            ("ts", Arc::new(TimestampMicrosecondArray::from_iter(rows().map(|it| it.ts))), true),
            (
                "goes",
                Arc::new(images.iter().map(|it| it.is_deleted).collect::<BooleanArray>()),
                false,
            ),
            ("position", Arc::new(Int64Array::from_iter_values(positions)), false),
        ];
        let own = columns.into_iter().take(5 + self.log_columns().count());
        RecordBatch::try_from_iter_with_nullable(own).unwrap()
    }
}

impl State {
    fn partition(&self) -> Partition {
        let version = self.shown.to_string().into();
        Partition { key: "log".into(), version, bytes: self.shown as u64, modified: 0 }
    }
}

impl Connection for Log {
    fn source(&self, _: &TableRequest) -> Result<Arc<dyn Source>> {
        Ok(Arc::new(self.clone()))
    }

    fn sink(&self, _: SchemaRef, _: &Options) -> Result<Arc<dyn Sink>> {
        Err(Error::internal("a log can't be written"))
    }
}

impl Source for Log {
    fn schema(&self) -> SchemaRef {
        self.batch(&[], 0).schema()
    }

    fn log_columns(&self) -> LogColumns {
        let (has_deletes, order) = (self.kind != Kind::Appended, self.kind == Kind::Keyed);
        LogColumns { has_deletes, order: order.into() }
    }

    fn describe(&self) -> String {
        "generated rows".into()
    }

    fn is_bounded(&self) -> bool {
        self.state.lock().is_bounded
    }

    fn list(&self) -> Result<Vec<Partition>> {
        Ok(vec![self.state.lock().partition()])
    }

    fn watch(&self, _: &[Partition], changed: Watcher) -> Result<Box<dyn Send>> {
        self.state.lock().watcher = Some(Arc::new(changed));
        Ok(Box::new(Watch(self.clone())))
    }

    fn open(&self, partition: &Partition, request: &ReadRequest) -> Box<dyn PartitionReader> {
        let from = request.from.as_ref();
        let next = from.map_or(0, |it| usize::from_le_bytes((*it.0).try_into().unwrap()));
        let (end, columns) = (partition.bytes as usize, request.columns.clone());
        Box::new(Reader { log: self.clone(), columns, next, end })
    }

    fn still_has(&self, _: &str) -> Result<bool> {
        Ok(true)
    }
}

struct Watch(Log);

impl Drop for Watch {
    fn drop(&mut self) {
        let _watcher = self.0.state.lock().watcher.take();
    }
}

struct Reader {
    log: Log,
    columns: Arc<[usize]>,
    next: usize,
    end: usize,
}

impl PartitionReader for Reader {
    fn next(&mut self) -> Result<Option<Block>> {
        let mut state = self.log.state.lock();
        // A batch that has its answer may still be reading when the next case begins.
        self.end = self.end.min(state.shown);
        if self.next >= self.end || state.block_rows == 0 {
            return Ok(None);
        }
        let (start, end) = (self.next, self.end.min(self.next.saturating_add(state.block_rows)));
        (self.next, state.read) = (end, end);
        let images = state.images[start..end].to_vec();
        let rows = self.log.batch(&images, start).project(&self.columns)?;
        let decoded = Decoded { rows, bad: Vec::new(), records: Box::new(Images(images)) };
        Ok(Some(Block {
            end: Position(end.to_le_bytes().into()),
            decode: Box::new(|| Ok(decoded)),
        }))
    }

    fn bytes_done(&self) -> u64 {
        self.next as u64
    }
}

struct Images(Vec<Image>);

impl Records for Images {
    fn record(&self, row: usize) -> Record {
        let image = &self.0[row];
        Record { position: format!("piece {}", image.piece + 1), payload: image.to_string() }
    }
}
