//! One pass of hash aggregation, over DataFusion's accumulators.
//!
//! As a batch of *partials*, groups are their keys and then each fold's mergeable state.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, RecordBatch, new_null_array};
use arrow::datatypes::DataType;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use freshet_core::Result;
use freshet_eval::Rows;
use freshet_sql::error::running;
use freshet_state::KeyIndex;

use super::accumulator::{Call, accumulator, filter_of};

/// An accumulator, and the columns that it reads.
pub(crate) struct Fold {
    pub accumulator: Box<dyn GroupsAccumulator>,
    pub arguments: Range<usize>,
    pub filter: Option<usize>,
    /// How many columns its partial has.
    pub partials: usize,
    pub weights: Weights,
}

/// What a fold is given as its last argument.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Weights {
    None,
    OfRows,
    /// Those of [`Groups::fold`], which alone feeds it.
    Given,
}

impl Fold {
    /// By the call's own accumulator, which knows only rows that come.
    pub fn plain(call: &Call) -> Result<Self> {
        Ok(Self::of(call, accumulator(&call.function).map_err(running)?, Weights::None))
    }

    pub fn of(call: &Call, accumulator: Box<dyn GroupsAccumulator>, weights: Weights) -> Self {
        let Call { filter, partials, .. } = *call;
        Self { accumulator, arguments: call.arguments.clone(), filter, partials, weights }
    }
}

/// Groups rows by their leading columns. Draining it makes it new again.
pub(crate) struct Groups {
    keys: usize,
    /// Without keys there is none, and one group at most.
    index: Option<KeyIndex>,
    len: usize,
    folds: Vec<Option<Fold>>,
    /// The group of each row of the last batch.
    pub numbers: Vec<usize>,
}

impl Groups {
    pub fn new(key_types: Vec<DataType>, folds: Vec<Option<Fold>>) -> Result<Self> {
        let keys = key_types.len();
        let index = (keys > 0).then(|| KeyIndex::new(key_types)).transpose()?;
        Ok(Self { keys, index, len: 0, folds, numbers: Vec::new() })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn memory(&self) -> usize {
        let folds = self.folds.iter().flatten().map(|it| it.accumulator.size());
        self.index.as_ref().map_or(0, KeyIndex::memory) + folds.sum::<usize>()
    }

    fn intern(&mut self, columns: &[ArrayRef], rows: usize) -> Result<()> {
        match &mut self.index {
            Some(index) => index.intern(&columns[..self.keys], &mut self.numbers)?,
            None => self.numbers = vec![0; rows],
        }
        self.len = self.index.as_ref().map_or(1, KeyIndex::len);
        Ok(())
    }

    /// Adds input rows.
    pub fn update(&mut self, rows: &Rows) -> Result<()> {
        self.intern(rows.batch.columns(), rows.len())?;
        for nth in 0..self.folds.len() {
            let weights = match self.folds[nth].as_ref().map(|it| it.weights) {
                Some(Weights::None) => None,
                Some(Weights::OfRows) => Some(Int64Array::new(rows.all_weights(), None)),
                Some(Weights::Given) | None => continue,
            };
            self.fold(nth, &rows.batch, weights)?;
        }
        Ok(())
    }

    /// Adds the last batch to one fold.
    pub fn fold(
        &mut self,
        nth: usize,
        batch: &RecordBatch,
        weights: Option<Int64Array>,
    ) -> Result<()> {
        let Some(fold) = &mut self.folds[nth] else { return Ok(()) };
        let mut arguments = batch.columns()[fold.arguments.clone()].to_vec();
        arguments.extend(weights.map(|it| Arc::new(it) as ArrayRef));
        let filter = filter_of(fold.filter, batch.columns());
        (fold.accumulator.update_batch(&arguments, &self.numbers, filter.as_ref(), self.len))
            .map_err(running)
    }

    /// Adds groups that no row is in. An accumulator that is given no filter takes each group to have
    /// had a value, so each is given a row that a filter keeps out.
    pub fn add_empty(
        &mut self,
        keys: &[ArrayRef],
        groups: usize,
        like: &RecordBatch,
    ) -> Result<()> {
        self.intern(keys, groups)?;
        self.keep_out(groups, like)
    }

    /// Makes this many groups without keys, before partials come for only some of them.
    pub fn start_with(&mut self, groups: usize, like: &RecordBatch) -> Result<()> {
        self.len = groups;
        self.keep_out(0, like)
    }

    /// Gives each fold the first rows of the last batch, as NULLs that a filter keeps out.
    fn keep_out(&mut self, rows: usize, like: &RecordBatch) -> Result<()> {
        let (none, numbers) = (BooleanArray::from(vec![false; rows]), &self.numbers[..rows]);
        for fold in self.folds.iter_mut().flatten() {
            let types = like.columns()[fold.arguments.clone()].iter().map(|it| it.data_type());
            let weights = (fold.weights != Weights::None).then_some(&DataType::Int64);
            let nulls: Vec<_> = types.chain(weights).map(|it| new_null_array(it, rows)).collect();
            fold.accumulator
                .update_batch(&nulls, numbers, Some(&none), self.len)
                .map_err(running)?;
        }
        Ok(())
    }

    /// Adds partials.
    pub fn merge(&mut self, partials: &[ArrayRef]) -> Result<()> {
        self.intern(partials, partials[0].len())?;
        let numbers = std::mem::take(&mut self.numbers);
        self.merge_into(&numbers, self.len, &partials[self.keys..])?;
        self.numbers = numbers;
        Ok(())
    }

    /// Adds partials without their keys to some of so many `groups`.
    pub fn merge_into(
        &mut self,
        numbers: &[usize],
        groups: usize,
        mut partials: &[ArrayRef],
    ) -> Result<()> {
        for fold in self.folds.iter_mut().flatten() {
            let own;
            (own, partials) = partials.split_at(fold.partials);
            fold.accumulator.merge_batch(own, numbers, None, groups).map_err(running)?;
        }
        Ok(())
    }

    pub fn drain_keys(&mut self) -> Result<Vec<ArrayRef>> {
        self.index.as_mut().map_or(Ok(Vec::new()), KeyIndex::drain)
    }

    /// The partials without their keys.
    pub fn drain_folds(&mut self) -> Result<Vec<ArrayRef>> {
        self.len = 0;
        let states = self.folds.iter_mut().flatten().map(|it| it.accumulator.state(EmitTo::All));
        Ok(states.collect::<Result<Vec<_>, _>>().map_err(running)?.concat())
    }

    pub fn drain_partials(&mut self) -> Result<RecordBatch> {
        as_partials([self.drain_keys()?, self.drain_folds()?].concat())
    }

    /// For each fold.
    pub fn drain_results(&mut self) -> Result<Vec<Option<ArrayRef>>> {
        self.len = 0;
        let result = |it: &mut Fold| it.accumulator.evaluate(EmitTo::All).map_err(running);
        self.folds.iter_mut().map(|it| it.as_mut().map(result).transpose()).collect()
    }
}

pub(crate) fn as_partials(columns: Vec<ArrayRef>) -> Result<RecordBatch> {
    let named = (0..).zip(columns).map(|(nth, it): (usize, _)| (nth.to_string(), it, true));
    Ok(RecordBatch::try_from_iter_with_nullable(named)?)
}
