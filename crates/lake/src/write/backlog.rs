//! Rows that wait for their partition's turn.
//!
//! Batches are kept whole, with a note of which rows belong to which partition. When they fill
//! their memory, each partition's rows are gathered and appended to one scratch file, as a *run*.

use std::ops::Range;

use arrow::array::RecordBatch;
use arrow::compute::{concat_batches, interleave_record_batch};
use freshet_core::Result;

use super::partition::{PartitionId, Split};
use crate::scratch::Scratch;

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
    file: Scratch,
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
        self.file.len() >= MAX_SPILLED_BYTES || self.runs >= MAX_RUNS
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
        for waiting in &mut self.partitions {
            for rows in std::mem::take(&mut waiting.rows).chunks(RUN_ROWS) {
                let rows = interleave_record_batch(&batches, rows)?;
                waiting.runs.push(self.file.append_rows(&rows)?);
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
        // Among many partitions a run has few rows, and the encoder is faster on more.
        let mut runs = runs.into_iter().peekable();
        while runs.peek().is_some() {
            let (mut pieces, mut bytes) = (Vec::new(), 0);
            while let Some(run) = runs.next_if(|_| bytes < JOINED_BYTES) {
                bytes += run.end - run.start;
                pieces.push(self.file.read_rows(run)?);
            }
            take(concat_batches(pieces[0].schema_ref(), &pieces)?)?;
        }
        let batches: Vec<_> = self.batches.iter().collect();
        rows.chunks(RUN_ROWS).try_for_each(|rows| take(interleave_record_batch(&batches, rows)?))
    }
}
