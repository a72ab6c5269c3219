//! Partials at rest: batches that are each sorted by pane, so that a stretch of time is a slice of
//! each. A pane and key may have a row in several batches until they are merged.

use arrow::array::{AsArray, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::Int64Type;
use freshet_core::Result;
use freshet_core::time::Micros;
use freshet_eval::BATCH_ROWS;

use super::WindowPlan;

/// Past this many batches, the newer half is merged.
const MAX_BATCHES: usize = 32;
/// Repeated keys may pile up to this many rows, or as many as the last full merge left.
const SLACK_ROWS: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Panes {
    batches: Vec<RecordBatch>,
    merged_rows: usize,
}

pub(crate) fn starts(partials: &RecordBatch) -> &[Micros] {
    partials.column(0).as_primitive::<Int64Type>().values()
}

impl Panes {
    pub fn batches(&self) -> &[RecordBatch] {
        &self.batches
    }

    pub fn rows(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    pub fn add(&mut self, partials: RecordBatch, plan: &WindowPlan) -> Result<()> {
        self.push(partials)?;
        if self.rows() > 2 * self.merged_rows + SLACK_ROWS {
            self.merge_from(0, plan)?;
            self.merged_rows = self.rows();
        } else if self.batches.len() > MAX_BATCHES {
            // Reach back over older batches only while they are no larger than what is gathered,
            // so that a row is merged a logarithmic number of times.
            let mut first = MAX_BATCHES / 2;
            let mut gathered: usize = self.batches[first..].iter().map(RecordBatch::num_rows).sum();
            while first > 0 && self.batches[first - 1].num_rows() <= gathered {
                first -= 1;
                gathered += self.batches[first].num_rows();
            }
            self.merge_from(first, plan)?;
        }
        Ok(())
    }

    /// Empties it, and gives one row for each pane and key.
    pub fn drain(&mut self, plan: &WindowPlan) -> Result<Option<RecordBatch>> {
        self.merge_from(0, plan)?;
        self.merged_rows = 0;
        Ok(self.batches.pop())
    }

    /// Takes some of it, if it has any.
    pub fn pop(&mut self) -> Option<RecordBatch> {
        self.merged_rows = 0;
        let all = self.batches.pop()?;
        let rest = all.num_rows().saturating_sub(BATCH_ROWS);
        self.batches.extend((rest > 0).then(|| all.slice(0, rest)));
        Some(all.slice(rest, all.num_rows() - rest))
    }

    /// Drops the panes before the first that `is_live`.
    pub fn trim(&mut self, is_live: impl Fn(Micros) -> bool) {
        self.batches.retain_mut(|batch| {
            let dead = starts(batch).partition_point(|pane| !is_live(*pane));
            if dead > 0 {
                *batch = batch.slice(dead, batch.num_rows() - dead);
            }
            batch.num_rows() > 0
        });
        self.merged_rows = self.merged_rows.min(self.rows());
    }

    fn push(&mut self, partials: RecordBatch) -> Result<()> {
        let starts = starts(&partials);
        if !starts.is_sorted() {
            let mut order: Vec<u32> = (0..starts.len() as u32).collect();
            order.sort_by_key(|row| starts[*row as usize]);
            self.batches.push(take_record_batch(&partials, &UInt32Array::from(order))?);
        } else if !starts.is_empty() {
            self.batches.push(partials);
        }
        Ok(())
    }

    fn merge_from(&mut self, first: usize, plan: &WindowPlan) -> Result<()> {
        if self.batches.len() < first + 2 {
            return Ok(());
        }
        let mut groups = plan.groups()?;
        for batch in self.batches.split_off(first) {
            groups.merge(batch.columns())?;
        }
        self.push(groups.drain_partials()?)
    }
}
