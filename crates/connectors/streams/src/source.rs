//! A stream as a source. A partition's `version` is its end, and a reader stops there.
//!
//! A pipeline has a cursor on the stream, from before it reads anything. That fixes where it begins, and
//! holds retention back. Where it goes on from is in its checkpoints alone.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::SchemaRef;
use freshet_core::condition::Condition;
use freshet_core::connector::TableRequest;
use freshet_core::journal::Reach;
use freshet_core::source::{
    Appetite, Decoded, LogColumns, Partition, PartitionReader, Position, ReadRequest, Record,
    Source, Watcher,
};
use freshet_core::{Error, Result};
use freshet_log::{Cursor, Extent, Offset, Read, Stream};
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use crate::decoders::Decoders;
use crate::options::{OnGap, Start};
use crate::pruning::Bounds;
use crate::reader::{Opened, Reader, read_position};
use crate::{StreamOptions, StreamTable, cursor_of};

/// One request to a tier should be worth its latency.
const PAGE_BYTES: usize = 2 << 20;

#[derive(Clone)]
pub struct StreamSource {
    table: StreamTable,
    decoders: Arc<Decoders>,
    start: Start,
    skips_gaps: bool,
    bounds: Bounds,
    /// The one that was first found, since another may come to have its name.
    stream: Arc<OnceLock<Arc<dyn Stream>>>,
    /// A pipeline's cursor, and its name.
    hold: Arc<Mutex<Option<(String, Cursor)>>>,
}

impl StreamSource {
    pub fn new(table: StreamTable, request: &TableRequest, options: StreamOptions) -> Result<Self> {
        let start = options.start()?;
        let (stream, hold) = Default::default();
        Ok(Self {
            decoders: Decoders::new(request, &options, crate::Origin::STREAM)?.into(),
            skips_gaps: options.on_gap == Some(OnGap::Skip),
            bounds: Bounds::ALL,
            table,
            start,
            stream,
            hold,
        })
    }

    fn stream(&self) -> Result<&Arc<dyn Stream>> {
        self.stream
            .get()
            .map_or_else(|| self.table.get().map(|it| self.stream.get_or_init(|| it)), Ok)
    }

    fn number(&self, key: &str) -> Option<u32> {
        key.strip_prefix(&self.table.stream)?.strip_prefix('/')?.parse().ok()
    }

    /// Those of the positions that are in this stream, by partition.
    fn offsets(
        &self,
        stream: &dyn Stream,
        positions: &mut dyn Iterator<Item = (&str, &Position)>,
    ) -> Vec<(u32, Offset)> {
        let own = |(key, position)| {
            let (id, offset) = read_position(position).ok()?;
            self.number(key).filter(|_| id == stream.id()).zip(Some(offset))
        };
        positions.filter_map(own).collect()
    }

    async fn beginning(
        &self,
        stream: &Arc<dyn Stream>,
        partition: u32,
        extent: &Extent,
    ) -> Result<Offset> {
        Ok(match self.start {
            Start::Earliest => extent.start,
            Start::Latest => extent.end,
            Start::Offset(offset) => offset.clamp(extent.start, extent.end),
            Start::At(time) => {
                stream.offset_at(partition, time).await?.map_or(extent.end, |it| it.0)
            }
        })
    }

    fn reader(&self, partition: &Partition, request: &ReadRequest) -> Result<Reader> {
        let (stream, unknown) =
            (self.stream()?.clone(), || Error::internal("a partition is of no stream"));
        let (number, end) = self
            .number(&partition.key)
            .zip(partition.version.parse::<Offset>().ok())
            .ok_or_else(unknown)?;
        // Another process may have listed it.
        if !stream.extent(number).is_ok_and(|it| it.end >= end) {
            self.table.runtime.block_on(stream.refresh())?;
        }
        let (extent, wanted) = (stream.extent(number)?, self.bounds.offsets());
        let (saved, held) = (
            request.from.as_ref().map(read_position),
            self.hold.lock().as_ref().map(|it| it.1.offset(number)),
        );
        let next = match saved.transpose()? {
            Some((id, offset)) if id != stream.id() || offset > extent.end => {
                let (key, help) = (&partition.key, "start the pipeline over, with a reset");
                return Err(Error::failed(format!(
                    "{key} is not what was read before: its stream was made anew, or restored"
                ))
                .with_help(help));
            }
            Some((_, offset)) => Some(offset),
            // A partition that was added since the pipeline began is read whole.
            None => held
                .map(|it| it.unwrap_or(0))
                .or(Some(wanted.start).filter(|it| *it > extent.start)),
        };
        Ok(Reader {
            decoder: self.decoders.of(&request.columns)?,
            runtime: self.table.runtime.clone(),
            read: Read {
                from: next,
                times: self.bounds.times(),
                ..Read::new(number, if request.appetite == Appetite::Peek { 1 } else { PAGE_BYTES })
            },
            end: end.min(wanted.end),
            owes_position: request.from.is_none() && held.is_some(),
            outruns_compaction: held.is_none()
                && self.log_columns().count() > 0
                && self.bounds == Bounds::ALL,
            skips_gaps: self.skips_gaps,
            batches: VecDeque::new(),
            page_end: 0,
            gaps: Vec::new(),
            bytes_done: 0,
            stream,
        })
    }
}

fn listed(stream: &dyn Stream, number: u32, extent: &Extent) -> Partition {
    let (key, version) =
        (format!("{}/{number}", stream.name()).into(), extent.end.to_string().into());
    Partition {
        key,
        version,
        bytes: extent.written,
        modified: extent.arrived.unwrap_or(stream.created_at()),
    }
}

impl Source for StreamSource {
    fn schema(&self) -> SchemaRef {
        self.decoders.schema()
    }

    fn log_columns(&self) -> LogColumns {
        self.decoders.log_columns()
    }

    fn filtered(&self, condition: &Condition) -> Option<Arc<dyn Source>> {
        let bounds = Bounds::of(condition, self.decoders.columns());
        (bounds != Bounds::ALL).then(|| Arc::new(Self { bounds, ..self.clone() }) as _)
    }

    fn describe(&self) -> String {
        format!("the stream {}", self.table.stream)
    }

    fn may_have_gaps(&self) -> bool {
        self.skips_gaps
    }

    fn is_divisible(&self) -> bool {
        true
    }

    fn is_bounded(&self) -> bool {
        false
    }

    fn subscribe(
        &self,
        pipeline: &str,
        life: Uuid,
        saved: Option<&mut dyn Iterator<Item = (&str, &Position)>>,
    ) -> Result<()> {
        let (stream, name) = (self.stream()?, cursor_of(pipeline, &self.table.table));
        self.table.runtime.block_on(stream.refresh())?;
        let cursor = match stream.cursor(&name)?.filter(|it| it.holder == Some(life)) {
            Some(cursor) => cursor,
            None => self.table.runtime.block_on(async {
                // After a rollback, a partition without a position has been added since.
                let mut offsets = saved.map_or(Vec::new(), |it| self.offsets(stream.as_ref(), it));
                for (number, extent) in
                    (0..).zip(if offsets.is_empty() { stream.extents()? } else { Vec::new() })
                {
                    offsets.push((number, self.beginning(stream, number, &extent).await?));
                }
                let cursor = Cursor { holder: Some(life), ..Cursor::at(offsets) };
                stream.move_cursor(&name, cursor.clone()).await.map(|()| cursor)
            })?,
        };
        *self.hold.lock() = Some((name, cursor));
        Ok(())
    }

    fn acknowledge(
        &self,
        positions: &mut dyn Iterator<Item = (&str, &Position)>,
    ) -> Option<BoxFuture<'static, Result<()>>> {
        let (stream, (name, holder)) = (
            self.stream.get()?.clone(),
            self.hold.lock().as_ref().map(|it| (it.0.clone(), it.1.holder))?,
        );
        let cursor =
            Some(Cursor { holder, ..Cursor::at(self.offsets(stream.as_ref(), positions)) })
                .filter(|it| !it.marks.is_empty())?;
        Some(async move { stream.move_cursor(&name, cursor).await }.boxed())
    }

    fn reaches(
        &self,
        positions: &mut dyn Iterator<Item = (&str, &Position)>,
    ) -> Vec<(Arc<str>, Reach)> {
        let (name, offsets) =
            (&self.table.stream, self.stream.get().map(|it| self.offsets(it.as_ref(), positions)));
        let read = offsets
            .into_iter()
            .flatten()
            .map(|(number, it)| (format!("{name}/{number}"), it.unsigned_abs()));
        read.chain([(format!("{name}/"), 0)]).map(|it| (it.0.into(), Reach::Offset(it.1))).collect()
    }

    fn list(&self) -> Result<Vec<Partition>> {
        let stream = self.stream()?;
        self.table.runtime.block_on(stream.refresh())?;
        let all = (0..).zip(stream.extents()?).filter(|it| self.bounds.has_partition(it.0));
        Ok(all.map(|(number, it)| listed(stream.as_ref(), number, &it)).collect())
    }

    fn watch(&self, known: &[Partition], changed: Watcher) -> Result<Box<dyn Send>> {
        let (stream, mut written) =
            (self.stream()?.clone(), Vec::from_iter(known.iter().map(|it| it.bytes)));
        let watch = async move {
            let mut changes = stream.changes();
            loop {
                let extents = match stream.extents() {
                    Ok(extents) => extents,
                    Err(error) => return changed(Err(error.context(stream.name()))),
                };
                let news = (0..)
                    .zip(&extents)
                    .filter(|(number, it)| written.get(*number as usize) != Some(&it.written));
                news.for_each(|(number, it)| changed(Ok(listed(stream.as_ref(), number, it))));
                written = extents.iter().map(|it| it.written).collect();
                _ = changes.changed().await;
                // An outage must not pass for silence, which would make the partitions idle.
                if stream.is_in_doubt()
                    && let Err(error) = stream.refresh().await
                {
                    return changed(Err(error));
                }
            }
        };
        Ok(Box::new(AbortOnDropHandle::new(self.table.runtime.spawn(watch))))
    }

    fn open(&self, partition: &Partition, request: &ReadRequest) -> Box<dyn PartitionReader> {
        Box::new(Opened(self.reader(partition, request)))
    }

    fn decode_again(&self, record: &Record, columns: &Arc<[usize]>) -> Result<Decoded> {
        self.decoders.again(record, columns, self.table.clock.now())
    }

    fn still_has(&self, _key: &str) -> Result<bool> {
        Ok(false)
    }

    fn has_lost(&self, key: &str, after: Option<&Position>) -> Result<bool> {
        let Some(number) = self.number(key) else { return Ok(false) };
        let Extent { start, buried, .. } = self.stream()?.extent(number)?;
        after.map_or(Ok(start > 0), |it| {
            Ok(self.log_columns().has_deletes && read_position(it)?.1 < buried)
        })
    }
}
