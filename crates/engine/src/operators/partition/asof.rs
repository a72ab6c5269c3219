//! An `ASOF` join, over the rows of both sides in one order: each row is given the last right row up
//! to it. Only the left rows are wanted afterwards.

use std::ops::Range;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::take_arrays;
use freshet_core::Result;
use freshet_core::time::Micros;

use super::{Function, Progress};

pub(crate) struct Asof {
    /// The right side's columns, and then one that is true in its rows and false in the left's.
    pub right: Range<usize>,
}

impl Function for Asof {
    fn compute(&self, rows: &RecordBatch, partitions: &[Range<usize>]) -> Result<Vec<ArrayRef>> {
        let is_right = rows.column(self.right.end - 1).as_boolean();
        let matches = partitions.iter().flat_map(|partition| {
            partition.clone().scan(None, |last, row| {
                *last = is_right.value(row).then_some(row as u32).or(*last);
                Some(*last)
            })
        });
        Ok(take_arrays(
            &rows.columns()[self.right.clone()],
            &matches.collect::<UInt32Array>(),
            None,
        )?)
    }

    fn advance(
        &self,
        rows: &RecordBatch,
        partitions: &mut [Progress],
        _: Micros,
    ) -> Result<Vec<ArrayRef>> {
        let is_right = rows.column(self.right.end - 1).as_boolean();
        for it in partitions.iter_mut() {
            let last = (it.rows.start..it.ready).rfind(|row| is_right.value(*row));
            it.kept = last.map_or(0..0, |row| row..row + 1);
        }
        self.compute(rows, &partitions.iter().map(|it| it.rows.clone()).collect::<Vec<_>>())
    }
}
