//! Rows that wait for their partition's turn.
//!
//! Batches are kept whole, with a note of which rows belong to which partition. When they fill
//! their memory, each partition's rows are gathered and appended to one nameless temporary file, as
//! a *run* of Arrow IPC. The file vanishes with the process, and a checkpoint never refers to it.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use arrow::array::RecordBatch;
use arrow::buffer::{Buffer, MutableBuffer};
use arrow::compute::{concat_batches, interleave_record_batch};
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use freshet_core::{Error, Result};

use super::partition::{PartitionId, Split};

const MAX_SPILLED_BYTES: u64 = 2 << 30;
const MAX_RUNS: usize = 250_000;

/// Gathering looks at every batch, so many tiny ones count as full too.
const MAX_BATCHES: usize = 1024;

const RUN_ROWS: usize = 8192;
const JOINED_BYTES: u64 = 512 << 10;

#[derive(Default)]
struct Waiting {
    runs: Vec<Range<u64>>,
    /// A batch, and a row in it.
    rows: Vec<(usize, usize)>,
}

#[derive(Default)]
pub(super) struct Backlog {
    memory: usize,
    partitions: Vec<Waiting>,
    batches: Vec<RecordBatch>,
    bytes: usize,
    file: Option<File>,
    spilled_bytes: u64,
    runs: usize,
}

impl Backlog {
    pub fn new(memory: usize) -> Self {
        Self { memory, ..Self::default() }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.memory);
    }

    pub fn holds(&self, id: PartitionId) -> bool {
        self.partitions.get(id).is_some_and(|it| !it.runs.is_empty() || !it.rows.is_empty())
    }

    pub fn is_memory_full(&self) -> bool {
        self.bytes >= self.memory || self.batches.len() >= MAX_BATCHES
    }

    pub fn is_disk_full(&self) -> bool {
        self.spilled_bytes >= MAX_SPILLED_BYTES || self.runs >= MAX_RUNS
    }

    /// The partition that has most of the rows in memory, if they are enough for a file.
    pub fn majority(&self) -> Option<PartitionId> {
        let rows: usize = self.batches.iter().map(RecordBatch::num_rows).sum();
        self.partitions.iter().position(|it| it.rows.len() > (rows / 2).max(RUN_ROWS))
    }

    pub fn push(&mut self, rows: RecordBatch, split: Split) {
        let batch = self.batches.len();
        match split {
            Split::Whole(id) => {
                self.waiting(id).rows.extend((0..rows.num_rows()).map(|row| (batch, row)))
            }
            Split::ByRow(ids) => {
                for (row, id) in ids.into_iter().enumerate() {
                    self.waiting(id).rows.push((batch, row));
                }
            }
        }
        // A growing vector holds up to twice its length.
        self.bytes +=
            rows.get_array_memory_size() + rows.num_rows() * 2 * size_of::<(usize, usize)>();
        self.batches.push(rows);
    }

    fn waiting(&mut self, id: PartitionId) -> &mut Waiting {
        if id >= self.partitions.len() {
            self.partitions.resize_with(id + 1, Waiting::default);
        }
        &mut self.partitions[id]
    }

    /// Moves the rows in memory to the disk.
    pub fn spill(&mut self) -> Result<()> {
        let batches: Vec<_> = self.batches.iter().collect();
        let mut run = Vec::new();
        for waiting in &mut self.partitions {
            for rows in std::mem::take(&mut waiting.rows).chunks(RUN_ROWS) {
                let rows = interleave_record_batch(&batches, rows)?;
                run.clear();
                StreamWriter::try_new(&mut run, rows.schema_ref())?.write(&rows)?;
                let file = match &mut self.file {
                    Some(file) => file,
                    none => none.insert(tempfile::tempfile().map_err(explain)?),
                };
                file.write_all_at(&run, self.spilled_bytes).map_err(explain)?;
                waiting.runs.push(self.spilled_bytes..self.spilled_bytes + run.len() as u64);
                self.spilled_bytes += run.len() as u64;
                self.runs += 1;
            }
        }
        self.batches.clear();
        self.bytes = 0;
        Ok(())
    }

    /// Hands over a partition's rows, in the order in which they came.
    pub fn drain(
        &mut self,
        id: PartitionId,
        mut take: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let Waiting { runs, rows } = std::mem::take(self.waiting(id));
        if let Some(file) = &self.file {
            // Among many partitions a run has few rows, and the encoder is faster on more.
            let mut runs = runs.into_iter().peekable();
            while runs.peek().is_some() {
                let (mut pieces, mut bytes) = (Vec::new(), 0);
                while let Some(run) = runs.next_if(|_| bytes < JOINED_BYTES) {
                    bytes += run.end - run.start;
                    pieces.push(read(file, run)?);
                }
                take(concat_batches(pieces[0].schema_ref(), &pieces)?)?;
            }
        }
        let batches: Vec<_> = self.batches.iter().collect();
        rows.chunks(RUN_ROWS).try_for_each(|rows| take(interleave_record_batch(&batches, rows)?))
    }
}

fn read(file: &File, run: Range<u64>) -> Result<RecordBatch> {
    let mut bytes = MutableBuffer::from_len_zeroed((run.end - run.start) as usize);
    file.read_exact_at(&mut bytes, run.start).map_err(explain)?;
    let rows = StreamDecoder::new().decode(&mut Buffer::from(bytes))?;
    rows.ok_or_else(|| Error::internal("a spilled run holds no rows"))
}

fn explain(error: std::io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::failed(format!("could not sort rows into partitions in {}: {error}", folder.display()))
        .with_help("set TMPDIR to a folder with 2 GiB free for each worker")
}
