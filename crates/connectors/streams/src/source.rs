//! A stream as a source. A partition's `version` is its end, and a reader stops there.
//!
//! A pipeline has a cursor on the stream, from before it reads anything. That fixes where it begins, and
//! holds retention back. Where it goes on from is in its checkpoints alone.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use arrow::compute::kernels::cast_utils::string_to_datetime;
use arrow::datatypes::SchemaRef;
use freshet_core::condition::Condition;
use freshet_core::connector::TableRequest;
use freshet_core::source::{
    Decoded, LogColumns, Partition, PartitionReader, Position, ReadRequest, Record, Source, Watcher,
};
use freshet_core::{Error, Result};
use freshet_log::{Batch, BatchBuilder, Cursor, Extent, Millis, Offset, Read, Stream};
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use crate::columns::Metadata;
use crate::decode::{Decoder, Shape, Stretch, place_of};
use crate::options::OnGap;
use crate::pruning::Bounds;
use crate::reader::{Opened, Reader, read_position};
use crate::{StreamOptions, StreamTable, cursor_of};

/// One request to a tier should be worth its latency.
const PAGE_BYTES: usize = 2 << 20;

#[derive(Clone, Copy)]
enum Start {
    Earliest,
    Latest,
    At(Millis),
}

#[derive(Clone)]
pub struct StreamSource {
    table: StreamTable,
    shape: Arc<Shape>,
    declared: Option<SchemaRef>,
    start: Start,
    skips_gaps: bool,
    bounds: Bounds,
    /// The one that was first found, since another may come to have its name.
    stream: Arc<OnceLock<Arc<dyn Stream>>>,
    /// A pipeline's cursor, and its name.
    hold: Arc<Mutex<Option<(String, Cursor)>>>,
    /// The last one made.
    decoder: Arc<Mutex<Option<Arc<Decoder>>>>,
}

impl StreamSource {
    pub fn new(table: StreamTable, request: &TableRequest, options: StreamOptions) -> Result<Self> {
        let start = match options.start.as_deref().unwrap_or("earliest") {
            word if word.eq_ignore_ascii_case("earliest") => Start::Earliest,
            word if word.eq_ignore_ascii_case("latest") => Start::Latest,
            time => string_to_datetime(&chrono::Utc, time).map(|it| Start::At(it.timestamp_millis())).map_err(|_| {
                Error::invalid("option `start`: it must be 'earliest', 'latest', or a time like '2026-03-01T12:00:00Z'")
            })?,
        };
        let (stream, hold, decoder) = Default::default();
        Ok(Self {
            shape: Shape::new(&table.stream, request, &options)?.into(),
            declared: request.columns.clone(),
            skips_gaps: options.on_gap == Some(OnGap::Skip),
            bounds: Bounds::ALL,
            table,
            start,
            stream,
            hold,
            decoder,
        })
    }

    fn stream(&self) -> Result<&Arc<dyn Stream>> {
        self.stream
            .get()
            .map_or_else(|| self.table.get().map(|it| self.stream.get_or_init(|| it)), Ok)
    }

    fn decoder(&self, columns: &Arc<[usize]>) -> Result<Arc<Decoder>> {
        let mut last = self.decoder.lock();
        match last.as_ref().filter(|it| it.wanted == *columns) {
            Some(decoder) => Ok(decoder.clone()),
            None => Ok(last
                .insert(Decoder::new(&self.shape, self.declared.as_ref(), columns)?.into())
                .clone()),
        }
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
            decoder: self.decoder(&request.columns)?,
            runtime: self.table.runtime.clone(),
            read: Read {
                from: next,
                times: self.bounds.times(),
                ..Read::new(number, if request.peek { 1 } else { PAGE_BYTES })
            },
            end: end.min(wanted.end),
            owes_position: request.from.is_none() && held.is_some(),
            outruns_compaction: held.is_none()
                && self.log_columns().count() > 0
                && self.bounds == Bounds::ALL,
            skips_gaps: self.skips_gaps,
            batches: VecDeque::new(),
            page_end: 0,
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
        self.shape.columns.all.clone()
    }

    fn log_columns(&self) -> LogColumns {
        self.shape.columns.log
    }

    fn filtered(&self, condition: &Condition) -> Option<Arc<dyn Source>> {
        let bounds = Bounds::of(condition, &self.shape.columns);
        (bounds != Bounds::ALL).then(|| Arc::new(Self { bounds, ..self.clone() }) as _)
    }

    fn describe(&self) -> String {
        format!("the stream {}", self.table.stream)
    }

    fn is_bounded(&self) -> bool {
        false
    }

    fn subscribe(
        &self,
        pipeline: &str,
        life: Uuid,
        saved: &mut dyn Iterator<Item = (&str, &Position)>,
    ) -> Result<()> {
        let (stream, name) = (self.stream()?, cursor_of(pipeline, &self.table.table));
        let cursor = match stream.cursor(&name)?.filter(|it| it.holder == Some(life)) {
            Some(cursor) => cursor,
            None => self.table.runtime.block_on(async {
                // After a rollback, a partition without a position has been added since.
                let mut offsets = self.offsets(stream.as_ref(), saved);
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

    fn list(&self) -> Result<Vec<Partition>> {
        let stream = self.stream()?;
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
            }
        };
        Ok(Box::new(AbortOnDropHandle::new(self.table.runtime.spawn(watch))))
    }

    fn open(&self, partition: &Partition, request: &ReadRequest) -> Box<dyn PartitionReader> {
        Box::new(Opened(self.reader(partition, request)))
    }

    fn decode_again(&self, record: &Record, columns: &Arc<[usize]>) -> Result<Decoded> {
        let is_lost = |it: &usize| {
            self.shape.columns.metadata(*it).is_some_and(|it| {
                ![Metadata::Partition, Metadata::Offset, Metadata::Topic].contains(&it)
            })
        };
        if self.log_columns().count() > 0 || columns.iter().any(is_lost) {
            return Err(Error::invalid("a replayed record has no key, headers, time or place among the others, which the query needs")
                .with_help("write the mended records to the stream"));
        }
        let ((partition, offset), mut builder) =
            (place_of(&record.position).unwrap_or_default(), BatchBuilder::default());
        builder.push(0, None, Some(record.payload.as_bytes()), &[])?;
        let records = |it: Batch| Ok((it.records_from(offset)?, self.table.clock.now()));
        let batches = builder.finish().into_iter().map(records).collect::<Result<_>>()?;
        self.decoder(columns)?.decode(Stretch {
            partition,
            batches,
            offsets: Offset::MIN..Offset::MAX,
        })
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
