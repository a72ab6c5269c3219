//! One pass of hash aggregation, over DataFusion's accumulators.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::DataType;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use freshet_core::Result;
use freshet_sql::error::running;
use freshet_state::KeyIndex;

use super::WindowPlan;
use crate::operators::accumulator::{accumulator, filter_of};

/// Groups rows by their leading columns: a time, then the keys. Draining it makes it new again.
pub(crate) struct Groups {
    index: KeyIndex,
    accumulators: Vec<Box<dyn GroupsAccumulator>>,
    numbers: Vec<usize>,
}

impl Groups {
    pub fn new(plan: &WindowPlan) -> Result<Self> {
        let types = [DataType::Int64].into_iter().chain(plan.key_types.iter().cloned());
        let accumulators =
            plan.calls.iter().map(|call| accumulator(&call.function).map_err(running));
        Ok(Self {
            index: KeyIndex::new(types.collect())?,
            accumulators: accumulators.collect::<Result<_>>()?,
            numbers: Vec::new(),
        })
    }

    pub fn len(&self) -> usize {
        self.index.len()
    }

    /// Adds input rows.
    pub fn update(&mut self, plan: &WindowPlan, columns: &[ArrayRef]) -> Result<()> {
        self.index.intern(&columns[..=plan.key_types.len()], &mut self.numbers)?;
        for (call, accumulator) in plan.calls.iter().zip(&mut self.accumulators) {
            let arguments = &columns[call.arguments.clone()];
            let filter = filter_of(call, columns);
            accumulator
                .update_batch(arguments, &self.numbers, filter.as_ref(), self.index.len())
                .map_err(running)?;
        }
        Ok(())
    }

    /// Adds partials.
    pub fn merge(&mut self, plan: &WindowPlan, columns: &[ArrayRef]) -> Result<()> {
        let (keys, mut rest) = columns.split_at(1 + plan.key_types.len());
        self.index.intern(keys, &mut self.numbers)?;
        for (call, accumulator) in plan.calls.iter().zip(&mut self.accumulators) {
            let partial;
            (partial, rest) = rest.split_at(call.partials);
            accumulator
                .merge_batch(partial, &self.numbers, None, self.index.len())
                .map_err(running)?;
        }
        Ok(())
    }

    pub fn drain_partials(&mut self) -> Result<RecordBatch> {
        let mut columns = self.index.drain()?;
        for accumulator in &mut self.accumulators {
            columns.extend(accumulator.state(EmitTo::All).map_err(running)?);
        }
        let named = columns
            .into_iter()
            .enumerate()
            .map(|(index, column)| (index.to_string(), column, true));
        Ok(RecordBatch::try_from_iter_with_nullable(named)?)
    }

    /// The grouping columns, and each call's result.
    pub fn drain_results(&mut self) -> Result<(Vec<ArrayRef>, Vec<ArrayRef>)> {
        let results =
            self.accumulators.iter_mut().map(|it| it.evaluate(EmitTo::All).map_err(running));
        Ok((self.index.drain()?, results.collect::<Result<_>>()?))
    }
}
