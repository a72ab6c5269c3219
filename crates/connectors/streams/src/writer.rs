//! Makes records of one worker's rows.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use freshet_core::Result;
use freshet_core::sink::{Prepared, SinkWriter};
use freshet_formats::encode::{Envelopes, json_lines};
use freshet_log::{Append, Stream};
use freshet_store::Store;
use futures::FutureExt;
use futures::future::BoxFuture;
use indexmap::IndexSet;
use uuid::Uuid;

use crate::keys::{self, Router};
use crate::sink::{prepared, write_part};
use crate::{StreamFormat, StreamTable};

const PART_BYTES: usize = 8 << 20;
/// Past so many, the keys that have gone wait no longer for their replacements.
const MAX_GONE: usize = 100_000;
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Writer {
    table: StreamTable,
    stream: Arc<dyn Stream>,
    key: Vec<usize>,
    /// Without one, it appends at once.
    staging: Option<Store>,
    /// Its rows that have no key all go to one partition, and so stay in order.
    turn: u32,
    router: Option<Router>,
    bytes: usize,
    /// The keys whose rows have gone. Each gets a tombstone, unless a new row comes first.
    gone: IndexSet<String>,
    parts: Vec<String>,
}

impl Writer {
    pub fn new(
        table: &StreamTable,
        stream: Arc<dyn Stream>,
        key: &[usize],
        staging: Option<Store>,
        turn: u32,
    ) -> Self {
        let (router, bytes, gone, parts) = Default::default();
        Self {
            table: table.clone(),
            stream,
            key: key.into(),
            staging,
            turn,
            router,
            bytes,
            gone,
            parts,
        }
    }

    fn push(&mut self, now: i64, key: Option<&str>, value: Option<&[u8]>) -> Result<()> {
        let router = match &mut self.router {
            Some(router) => router,
            none => none.insert(Router::new(self.stream.partitions()?, self.turn)),
        };
        let key = key.map(str::as_bytes);
        self.bytes += router.builder(None, key).push(now / 1000, key, value, &[])?;
        if self.bytes >= PART_BYTES { self.send() } else { Ok(()) }
    }

    fn bury(&mut self) -> Result<()> {
        let now = self.table.clock.now();
        std::mem::take(&mut self.gone).iter().try_for_each(|key| self.push(now, Some(key), None))
    }

    fn send(&mut self) -> Result<()> {
        let Some(batches) = self.router.take().map(Router::finish) else { return Ok(()) };
        self.bytes = 0;
        let Some(staging) = &self.staging else {
            let append = Append { batches, patience: PATIENCE, ..Append::default() };
            return self
                .table
                .runtime
                .block_on(async { self.stream.append(append).await?.await.map(drop) });
        };
        let name = Uuid::new_v4().to_string();
        self.table.runtime.block_on(staging.put(&name, write_part(&batches)))?;
        self.parts.push(name);
        Ok(())
    }
}

impl Drop for Writer {
    /// No commit knows of the parts that it still has.
    fn drop(&mut self) {
        let parts = std::mem::take(&mut self.parts);
        let Some(staging) = self.staging.take().filter(|_| !parts.is_empty()) else { return };
        self.table.runtime.spawn(async move {
            for name in parts {
                _ = staging.delete(&name).await;
            }
        });
    }
}

impl SinkWriter for Writer {
    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.change(rows, &vec![1; rows.num_rows()])
    }

    fn change(&mut self, rows: &RecordBatch, weights: &[i64]) -> Result<()> {
        let (format, now, mut text) =
            (self.table.layout.format, self.table.clock.now(), Vec::new());
        let raw = (format == StreamFormat::Raw)
            .then(|| cast(rows.column(0), &DataType::Binary))
            .transpose()?;
        match format {
            StreamFormat::Json => json_lines(rows, &mut text)?,
            StreamFormat::DebeziumJson => Envelopes::new(None).write(
                rows,
                &Vec::from_iter(weights.iter().map(|it| *it < 0)),
                &mut text,
            )?,
            StreamFormat::Raw => {}
        }
        let keys = if self.key.is_empty() {
            Vec::new()
        } else {
            keys::of_rows(&rows.project(&self.key)?)?
        };
        let (mut ends, mut start) = (memchr::memchr_iter(b'\n', &text), 0);
        let mut raw = raw.iter().flat_map(|it| it.as_binary::<i32>());
        for (row, weight) in weights.iter().enumerate() {
            let line = ends.next().map(|end| &text[std::mem::replace(&mut start, end + 1)..end]);
            let (key, value) = (keys.get(row), line.or(raw.next().flatten()));
            if *weight < 0 && format != StreamFormat::DebeziumJson {
                self.gone.extend(key.cloned());
                continue;
            }
            key.map(|it| self.gone.swap_remove(it));
            (0..weight.abs()).try_for_each(|_| self.push(now, key.map(String::as_str), value))?;
        }
        if self.gone.len() > MAX_GONE { self.bury() } else { Ok(()) }
    }

    fn end_tick(&mut self) -> Result<()> {
        if self.staging.is_some() { Ok(()) } else { self.bury().and_then(|()| self.send()) }
    }

    fn prepare(&mut self) -> Result<Option<BoxFuture<'static, Result<Prepared>>>> {
        self.bury()?;
        self.send()?;
        let parts = std::mem::take(&mut self.parts);
        Ok((!parts.is_empty()).then(|| std::future::ready(prepared(parts)).boxed()))
    }
}
