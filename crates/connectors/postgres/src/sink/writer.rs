//! Copies one worker's rows into the table of staged rows.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::BufMut;
use freshet_core::sink::{Changes, Prepared, SinkWriter};
use freshet_core::{Error, Result};
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};

use super::{TableSink, text};
use crate::client::Client;

const VERSION: u64 = 1;
const COPY_BYTES: usize = 4 << 20;
const TEXT_OID: i32 = 25;

/// Which of the staged rows a checkpoint holds.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Work {
    version: u64,
    /// The server's time when the sink was opened.
    pub run: i64,
    pub writer: i64,
    pub rows: Range<i64>,
    /// Set if rows come and go. It is empty if they have no key.
    key: Option<Vec<usize>>,
}

impl Work {
    pub fn new(run: i64, writer: i64, changes: &Changes) -> Self {
        let key = match changes {
            Changes::Appends => None,
            Changes::Keyed(key) => Some(key.clone()),
            Changes::Unkeyed => Some(Vec::new()),
        };
        Self { version: VERSION, run, writer, rows: 0..0, key }
    }

    pub fn decode(Prepared(json): &Prepared) -> Result<Self> {
        if json["version"].as_u64().is_some_and(|version| version > VERSION) {
            return Err(Error::failed("the checkpoint was written by a newer version of Freshet"));
        }
        Self::deserialize(json)
            .map_err(|it| Error::data(format!("the checkpoint's work is damaged: {it}")))
    }

    pub fn changes(&self) -> Changes {
        match &self.key {
            None => Changes::Appends,
            Some(key) if key.is_empty() => Changes::Unkeyed,
            Some(key) => Changes::Keyed(key.clone()),
        }
    }
}

pub(super) struct Writer {
    sink: Arc<TableSink>,
    client: Option<Client>,
    owner: i64,
    /// Since the last checkpoint.
    work: Work,
    /// Rows of a binary `COPY`.
    unsent: Vec<u8>,
}

impl Writer {
    pub fn new(sink: Arc<TableSink>, owner: i64, work: Work) -> Self {
        Self { sink, client: None, owner, work, unsent: Vec::new() }
    }

    fn take(&mut self, rows: &RecordBatch, weights: impl Iterator<Item = i64>) -> Result<()> {
        let columns = rows.columns().iter().zip(rows.schema_ref().fields());
        let columns =
            columns.map(|(it, field)| text::cells(it).map_err(|it| it.context(field.name())));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        for (row, weight) in weights.take(rows.num_rows()).enumerate() {
            let (out, Work { run, writer, rows, .. }) = (&mut self.unsent, &mut self.work);
            out.put_i16(6);
            for number in [self.owner, *run, *writer, rows.end, weight] {
                out.put_i32(8);
                out.put_i64(number);
            }
            let cells = || columns.iter().map(|it| it[row].as_deref());
            let bytes = 20 + cells().map(|it| 4 + it.map_or(0, str::len)).sum::<usize>();
            let bytes =
                i32::try_from(bytes).map_err(|_| Error::data("a row is too large for Postgres"))?;
            // One dimension, which may hold NULLs, of so many texts from the index 1 on.
            [bytes, 1, 1, TEXT_OID, columns.len() as i32, 1]
                .into_iter()
                .for_each(|it| out.put_i32(it));
            for cell in cells() {
                out.put_i32(cell.map_or(-1, |it| it.len() as i32));
                out.put_slice(cell.unwrap_or_default().as_bytes());
            }
            rows.end += 1;
            if out.len() >= COPY_BYTES {
                self.send()?;
            }
        }
        Ok(())
    }

    fn send(&mut self) -> Result<()> {
        if self.unsent.is_empty() {
            return Ok(());
        }
        let start = format!("COPY {} FROM STDIN (FORMAT binary)", self.sink.own_table("staged"));
        // A connection that has been idle may be gone, and nothing was sent on it yet.
        if self.client.as_mut().is_none_or(|it| it.start_copy(&start).is_err()) {
            self.client.insert(self.sink.connect()?).start_copy(&start)?;
        }
        let Some(client) = &mut self.client else { return Ok(()) };
        client.send_data(b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0")?;
        self.unsent.put_i16(-1);
        std::mem::take(&mut self.unsent)
            .chunks(COPY_BYTES)
            .try_for_each(|it| client.send_data(it))?;
        client.end_copy()
    }
}

impl SinkWriter for Writer {
    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.take(rows, std::iter::repeat(1)).map_err(|it| it.context(&self.sink.table))
    }

    fn change(&mut self, rows: &RecordBatch, weights: &[i64]) -> Result<()> {
        self.take(rows, weights.iter().copied()).map_err(|it| it.context(&self.sink.table))
    }

    fn prepare(&mut self) -> Result<Option<BoxFuture<'static, Result<Prepared>>>> {
        self.send().map_err(|it| it.context(&self.sink.table))?;
        if self.work.rows.is_empty() {
            return Ok(None);
        }
        let work = serde_json::to_value(&self.work).map(Prepared).map_err(Error::internal);
        self.work.rows.start = self.work.rows.end;
        Ok(Some(std::future::ready(work).boxed()))
    }
}
