//! Splits batches among the workers that own their keys.

use arrow::array::UInt32Array;
use arrow::compute::take_record_batch;
use freshet_core::Result;
use freshet_eval::Rows;
use freshet_state::{KeyGroups, key_groups};

use super::{Context, Operator};

pub(crate) struct Exchange {
    pub keys: Vec<usize>,
}

impl Operator for Exchange {
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()> {
        if context.workers == 1 {
            context.outgoing.push((0, rows));
            return Ok(());
        }
        let mut owned = vec![Vec::new(); context.workers];
        let keys = rows.batch.project(&self.keys)?;
        for (row, group) in (0u32..).zip(key_groups(keys.columns(), rows.len())?) {
            owned[KeyGroups::owner(group, context.workers)].push(row);
        }
        for (worker, picked) in owned.into_iter().enumerate().filter(|(_, it)| !it.is_empty()) {
            let weights = rows
                .weights
                .as_ref()
                .map(|it| picked.iter().map(|row| it[*row as usize]).collect());
            let mut own = Rows::from(match picked.len() == rows.len() {
                true => rows.batch.clone(),
                false => take_record_batch(&rows.batch, &UInt32Array::from(picked))?,
            });
            own.weights = weights;
            context.outgoing.push((worker, own));
        }
        Ok(())
    }
}

/// Brings all rows to one worker of the first process, for a sink that only that process has open.
pub(crate) struct Gather(pub usize);

impl Operator for Gather {
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()> {
        context.outgoing.push((self.0, rows));
        Ok(())
    }
}

/// Stands for that sink in the other processes.
pub(crate) struct Absent;

impl Operator for Absent {
    fn push(&mut self, _: Rows, _: &mut Context) -> Result<()> {
        Err(freshet_core::Error::internal("a sink has no writer"))
    }
}
