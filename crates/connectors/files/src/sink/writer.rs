//! Makes pieces of one worker's rows. A few folders have a piece open; the others' rows wait in memory.

use std::sync::Arc;

use arrow::array::RecordBatch;
use freshet_core::sink::{Prepared, SinkWriter};
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_store::Store;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use indexmap::IndexMap;

use super::ledger::{PIECES, Piece, Work};
use super::{Plan, publish};
use crate::export::Export;

/// About what an open piece can hold: a row group, and the parts of its upload.
const OPEN_BYTES: usize = 128 << 20;
const MAX_OPEN: usize = 8;
const HELD_BYTES: (usize, usize) = (16 << 20, 256 << 20);
/// Between two checkpoints, or in one statement.
const MAX_FOLDERS: usize = 10_000;
const UPLOADS: usize = 16;

type Upload = BoxFuture<'static, Result<Prepared>>;

pub struct Writer {
    plan: Arc<Plan>,
    store: Store,
    max_open: usize,
    max_held: usize,
    open: IndexMap<String, (String, Export)>,
    /// For every folder so far: the rows that wait, and their size.
    held: IndexMap<String, (Vec<RecordBatch>, usize)>,
    held_bytes: usize,
    /// Those that are durable, and not yet handed over.
    pieces: Vec<Piece>,
    /// `None` in a statement, and at a run's end.
    now: Option<Micros>,
    /// When the first rows that it has taken, and that may still wait, are due.
    due: Option<Micros>,
}

impl Writer {
    pub fn new(plan: Arc<Plan>, own: Store, memory: usize, due: Option<Micros>) -> Self {
        let (open, held, held_bytes, pieces, now) = Default::default();
        let max_open = (memory / 2 / OPEN_BYTES).clamp(1, MAX_OPEN);
        let max_held = (memory / 2).clamp(HELD_BYTES.0, HELD_BYTES.1);
        Self {
            plan,
            store: own.child(PIECES),
            max_open,
            max_held,
            open,
            held,
            held_bytes,
            pieces,
            now,
            due,
        }
    }

    /// Into the folder's open piece, or a new one.
    fn encode(&mut self, folder: &str, rows: &RecordBatch) -> Result<()> {
        let plan = self.plan.clone();
        // A small `roll_size` would be passed by much within one batch.
        let step = (rows.num_rows() as u64 * plan.rolling.bytes
            / 8
            / (rows.get_array_memory_size() as u64).max(1))
        .max(1) as usize;
        for start in (0..rows.num_rows()).step_by(step) {
            if !self.open.contains_key(folder) {
                let (name, has_header) =
                    (uuid::Uuid::new_v4().to_string(), plan.kind.header_bytes > 0);
                let export = publish::begin(
                    &plan.kind,
                    self.store.child(&name),
                    plan.columns.clone(),
                    has_header,
                    &plan.runtime,
                )?;
                self.open.insert(folder.into(), (name, export));
            }
            let export = &mut self.open[folder].1;
            export.write(&rows.slice(start, step.min(rows.num_rows() - start)))?;
            if export.bytes() >= plan.rolling.bytes {
                self.close(folder)?.map(|it| plan.runtime.block_on(it)).transpose()?;
            }
        }
        Ok(())
    }

    fn encode_held(&mut self, folder: &str) -> Result<()> {
        let (batches, bytes) = self.held.get_mut(folder).map(std::mem::take).unwrap_or_default();
        self.held_bytes -= bytes;
        batches.iter().try_for_each(|it| self.encode(folder, it))
    }

    fn close(&mut self, folder: &str) -> Result<Option<Upload>> {
        let Some((name, mut export)) = self.open.shift_remove(folder) else { return Ok(None) };
        let upload = export.prepare()?;
        self.pieces.push(Piece { folder: folder.into(), name, bytes: export.bytes() });
        Ok(upload)
    }
}

impl SinkWriter for Writer {
    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        for (folder, rows) in self.plan.folders.split(rows)? {
            let is_open = self.open.contains_key(&folder) || self.open.len() < self.max_open;
            let (held, bytes) =
                (self.held.entry(folder.clone()).or_default(), rows.get_array_memory_size());
            held.0.push(rows);
            (held.1, self.held_bytes) = (held.1 + bytes, self.held_bytes + bytes);
            if is_open {
                self.encode_held(&folder)?;
            }
        }
        if self.held.len() > MAX_FOLDERS {
            return Err(Error::failed(format!(
                "the rows go to more than {MAX_FOLDERS} folders at once"
            ))
            .with_help("partition by something that has fewer values"));
        }
        while self.held_bytes > self.max_held
            && let Some(folder) = self.held.iter().max_by_key(|it| it.1.1).map(|it| it.0.clone())
        {
            // Rows often come folder by folder, so the open piece that is the oldest gives way.
            let oldest = self.open.keys().next().cloned().unwrap_or_default();
            self.close(&oldest)?.map(|it| self.plan.runtime.block_on(it)).transpose()?;
            self.encode_held(&folder)?;
        }
        Ok(())
    }

    fn keep_time(&mut self, now: Micros, is_last: bool) -> Option<Micros> {
        self.now = (!is_last).then_some(now);
        // The next checkpoint may be further off than the file's time.
        if !self.held.is_empty() && self.plan.rolling.interval.is_some() {
            self.due.get_or_insert(self.plan.rolling.due(now));
        }
        self.due
    }

    fn prepare(&mut self) -> Result<Option<Upload>> {
        let mut uploads = Vec::new();
        for folder in Vec::from_iter(self.held.keys().cloned()) {
            self.encode_held(&folder)?;
            uploads.extend(self.close(&folder)?);
        }
        self.held.clear();
        let (Plan { kind, rolling, .. }, pieces) = (&*self.plan, std::mem::take(&mut self.pieces));
        let is_due = self.due.take_if(|due| self.now.is_none_or(|now| *due <= now)).is_some();
        // While rows wait, each checkpoint owes the folder a commit, so that no edit can leave them behind.
        if pieces.is_empty() && !is_due && self.due.is_none() {
            return Ok(None);
        }
        let work = Work::prepared(kind.clone(), *rolling, self.now.filter(|_| !is_due), pieces)?;
        let uploads = stream::iter(uploads).buffer_unordered(UPLOADS).try_collect::<Vec<_>>();
        Ok(Some(uploads.map(|it| it.map(|_| work)).boxed()))
    }
}

impl Drop for Writer {
    /// No commit knows of the pieces that it still has.
    fn drop(&mut self) {
        let (store, pieces) = (self.store.clone(), std::mem::take(&mut self.pieces));
        self.plan.runtime.spawn(async move {
            for piece in pieces {
                _ = store.delete(&piece.name).await;
            }
        });
    }
}
