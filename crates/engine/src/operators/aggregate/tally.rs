//! The groups that a tick has touched, with what its rows add to each.
//!
//! As a batch of *partials* they are the keys, each group's weight, and the partials of each call
//! that is folded.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, new_null_array,
};
use arrow::datatypes::{DataType, Int64Type};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use freshet_core::Result;
use freshet_eval::Rows;
use freshet_sql::error::running;
use freshet_state::KeyIndex;

use super::{AggregatePlan, Method};
use crate::operators::accumulator::{accumulator, filter_of};
use crate::operators::{Context, Operator};

/// Past this many groups the table leaves the cache, and sending them on is cheaper.
const MAX_GROUPS: usize = 16 * 1024;

pub(crate) struct Tally {
    plan: Arc<AggregatePlan>,
    /// Without keys there is none, and one group at most.
    index: Option<KeyIndex>,
    weights: Vec<i64>,
    /// For each call, if it is folded.
    folds: Vec<Option<Box<dyn GroupsAccumulator>>>,
    /// The group of each row of the last batch.
    pub numbers: Vec<usize>,
}

impl Tally {
    pub fn new(plan: Arc<AggregatePlan>) -> Result<Self> {
        let fold = |(call, method): &(super::Call, Method)| match method {
            Method::Fold => accumulator(&call.function).map(Some).map_err(running),
            Method::Linear(linear) | Method::Distinct(linear) => {
                Ok(Some(Box::new(linear.clone()) as _))
            }
            Method::Extreme { .. } | Method::Recompute => Ok(None),
        };
        let index = (!plan.key_types.is_empty()).then(|| KeyIndex::new(plan.key_types.clone()));
        let folds = plan.calls.iter().map(fold).collect::<Result<_>>()?;
        Ok(Self {
            index: index.transpose()?,
            weights: Vec::new(),
            folds,
            numbers: Vec::new(),
            plan,
        })
    }

    pub fn len(&self) -> usize {
        self.weights.len()
    }

    /// Makes sure of a group for each of these keys.
    pub fn intern(&mut self, keys: &[ArrayRef], rows: usize) -> Result<()> {
        match &mut self.index {
            Some(index) => index.intern(keys, &mut self.numbers)?,
            None => self.numbers = vec![0; rows],
        }
        self.weights.resize(self.index.as_ref().map_or(1, KeyIndex::len), 0);
        Ok(())
    }

    /// Adds input rows, to all calls but those that count distinct values.
    pub fn update(&mut self, rows: &Rows) -> Result<()> {
        self.intern(&rows.batch.columns()[..self.plan.key_types.len()], rows.len())?;
        self.numbers.iter().enumerate().for_each(|(row, it)| self.weights[*it] += rows.weight(row));
        for call in 0..self.folds.len() {
            match self.plan.calls[call].1 {
                Method::Fold => self.fold(call, &rows.batch, None)?,
                Method::Linear(_) => {
                    self.fold(call, &rows.batch, Some(Int64Array::new(rows.all_weights(), None)))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Adds the last batch to one call.
    pub fn fold(
        &mut self,
        call: usize,
        batch: &RecordBatch,
        weights: Option<Int64Array>,
    ) -> Result<()> {
        let Some(fold) = &mut self.folds[call] else { return Ok(()) };
        let call = &self.plan.calls[call].0;
        let mut arguments = batch.columns()[call.arguments.clone()].to_vec();
        arguments.extend(weights.map(|it| Arc::new(it) as ArrayRef));
        let filter = filter_of(call, batch.columns());
        fold.update_batch(&arguments, &self.numbers, filter.as_ref(), self.weights.len())
            .map_err(running)
    }

    /// Adds groups that no row is in. An accumulator that is given no filter takes each group to have
    /// had a value, so each is given a row that a filter keeps out.
    pub fn add_empty(&mut self, keys: &[ArrayRef], groups: usize) -> Result<()> {
        self.intern(keys, groups)?;
        self.keep_out(groups)
    }

    /// Makes this many groups, before partials come for only some of them.
    pub fn start_with(&mut self, groups: usize) -> Result<()> {
        self.weights.resize(groups, 0);
        self.keep_out(0)
    }

    /// Gives each call the first rows of the last batch, as NULLs that a filter keeps out.
    fn keep_out(&mut self, rows: usize) -> Result<()> {
        let none = BooleanArray::from(vec![false; rows]);
        for ((call, method), fold) in self.plan.calls.iter().zip(&mut self.folds) {
            let Some(fold) = fold else { continue };
            let types =
                self.plan.no_rows.columns()[call.arguments.clone()].iter().map(|it| it.data_type());
            let weights = (!matches!(method, Method::Fold)).then_some(&DataType::Int64);
            let nulls: Vec<_> = types.chain(weights).map(|it| new_null_array(it, rows)).collect();
            fold.update_batch(&nulls, &self.numbers[..rows], Some(&none), self.weights.len())
                .map_err(running)?;
        }
        Ok(())
    }

    pub fn merge(&mut self, partials: &[ArrayRef]) -> Result<()> {
        let (keys, rest) = partials.split_at(self.plan.key_types.len());
        self.intern(keys, rest[0].len())?;
        let numbers = std::mem::take(&mut self.numbers);
        self.merge_into(&numbers, self.len(), rest)?;
        self.numbers = numbers;
        Ok(())
    }

    /// Adds partials without their keys, to the groups of these numbers.
    pub fn merge_into(
        &mut self,
        numbers: &[usize],
        groups: usize,
        partials: &[ArrayRef],
    ) -> Result<()> {
        self.weights.resize(groups, 0);
        let weights = partials[0].as_primitive::<Int64Type>().values();
        numbers.iter().zip(weights).for_each(|(group, weight)| self.weights[*group] += weight);
        let mut rest = &partials[1..];
        for ((call, _), fold) in self.plan.calls.iter().zip(&mut self.folds) {
            let Some(fold) = fold else { continue };
            let own;
            (own, rest) = rest.split_at(call.partials);
            fold.merge_batch(own, numbers, None, groups).map_err(running)?;
        }
        Ok(())
    }

    pub fn drain_keys(&mut self) -> Result<Vec<ArrayRef>> {
        self.index.as_mut().map_or(Ok(Vec::new()), KeyIndex::drain)
    }

    /// The partials without their keys.
    pub fn drain_partials(&mut self) -> Result<Vec<ArrayRef>> {
        let mut columns =
            vec![Arc::new(Int64Array::from(std::mem::take(&mut self.weights))) as ArrayRef];
        for fold in self.folds.iter_mut().flatten() {
            columns.extend(fold.state(EmitTo::All).map_err(running)?);
        }
        Ok(columns)
    }

    /// For each call that is folded.
    pub fn drain_results(&mut self) -> Result<Vec<Option<ArrayRef>>> {
        self.weights.clear();
        let results =
            self.folds.iter_mut().map(|it| it.as_mut().map(|it| it.evaluate(EmitTo::All)));
        results.map(|it| it.transpose().map_err(running)).collect()
    }
}

/// Aggregates a tick's rows where they were read, so that only partials cross the exchange, and one
/// key with most of the rows is still every worker's work.
pub(crate) struct Combine {
    tally: Tally,
    is_due: bool,
}

impl Combine {
    pub fn new(plan: Arc<AggregatePlan>) -> Result<Self> {
        Ok(Self { tally: Tally::new(plan)?, is_due: false })
    }
}

impl Operator for Combine {
    fn push(&mut self, rows: Rows, _: &mut Context) -> Result<()> {
        self.tally.update(&rows)?;
        self.is_due = self.tally.len() >= MAX_GROUPS;
        Ok(())
    }

    fn end_tick(&mut self, _: &mut Context) -> Result<()> {
        self.is_due = self.tally.len() > 0;
        Ok(())
    }

    fn pull(&mut self, _: &mut Context) -> Result<Option<Rows>> {
        if !std::mem::take(&mut self.is_due) {
            return Ok(None);
        }
        let columns = self.tally.drain_keys()?.into_iter().chain(self.tally.drain_partials()?);
        let named = columns.enumerate().map(|(index, column)| (index.to_string(), column, true));
        Ok(Some(RecordBatch::try_from_iter_with_nullable(named)?.into()))
    }
}
