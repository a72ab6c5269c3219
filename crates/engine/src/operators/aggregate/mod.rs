//! `GROUP BY` and `DISTINCT`, kept current.
//!
//! A tick's rows are tallied by group, in columns. At its end each group that they touched is looked
//! up once, merged with what they add, and emitted anew if its results have changed. A group's value
//! is the length of its results, the results as they were emitted, and its partials.

mod exact;
mod linear;
mod values;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, SchemaRef};
use freshet_core::Result;
use freshet_eval::{BATCH_ROWS, Rows};
use freshet_state::{ByteRows, Keyed, Keys, decode};
use itertools::izip;

pub(crate) use self::linear::Linear;
use self::values::Values;
use super::accumulator::Call;
use super::changes::{Outlet, leading_time};
use super::groups::{Fold, Groups, Weights};
use super::timers::Timers;
use super::{Context, Operator, Site};

/// Groups that are computed anew have all their values in memory, so only this many are at once.
const RECOMPUTED_AT_ONCE: usize = 64;

pub(crate) struct AggregatePlan {
    pub key_types: Vec<DataType>,
    pub calls: Vec<(Call, Method)>,
    /// An empty batch of the keys, and then what the calls read.
    pub no_rows: RecordBatch,
    /// The keys, and then the results.
    pub schema: SchemaRef,
    pub only_appends: bool,
    /// The keys of groups that are there even without rows, and how many there are.
    pub permanent: (Vec<ArrayRef>, usize),
    /// The first key is a window's edge, and a group is emitted once, when this horizon passes it.
    pub horizon: Option<usize>,
}

/// How a call is kept current.
#[derive(Clone)]
pub(crate) enum Method {
    /// By DataFusion's accumulator, where rows only come.
    Fold,
    Linear(Linear),
    /// Linear, over the values that appear and vanish.
    Distinct(Linear),
    Extreme {
        is_greatest: bool,
    },
    /// From all of the group's values, whenever one changes.
    Recompute,
}

impl AggregatePlan {
    /// Whether rows are tallied before the exchange.
    pub fn is_combined(&self) -> bool {
        self.calls.iter().all(|(_, it)| matches!(it, Method::Fold | Method::Linear(_)))
    }

    /// With a fold for each call that has one, and a last for each group's weight.
    pub fn tally(&self) -> Result<Groups> {
        let fold = |(call, method): &(Call, Method)| {
            let (linear, weights) = match method {
                Method::Fold => return Fold::plain(call).map(Some),
                Method::Linear(linear) => (linear, Weights::OfRows),
                Method::Distinct(linear) => (linear, Weights::Given),
                Method::Extreme { .. } | Method::Recompute => return Ok(None),
            };
            Ok(Some(Fold::of(call, Box::new(linear.clone()), weights)))
        };
        let weight = Fold {
            accumulator: Box::new(Linear::count()),
            arguments: 0..0,
            filter: None,
            partials: 1,
            weights: Weights::OfRows,
        };
        let folds = self.calls.iter().map(fold).chain([Ok(Some(weight))]);
        Groups::new(self.key_types.clone(), folds.collect::<Result<_>>()?)
    }
}

pub(crate) struct Aggregate {
    plan: Arc<AggregatePlan>,
    tally: Groups,
    /// The tally as it was drained, and how many of its groups have been emitted.
    tallied: Option<(RecordBatch, usize)>,
    groups: Keyed,
    /// For each call.
    values: Vec<Option<Values>>,
    permanent: Keys,
    /// Those that this worker owns, until they have been tallied once.
    unseeded: Option<(Vec<ArrayRef>, usize)>,
    timers: Timers,
    outlet: Outlet,
}

fn split(value: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = value.split_first_chunk()?;
    Some(rest.split_at(u32::from_le_bytes(*len) as usize))
}

impl Aggregate {
    pub fn new(plan: Arc<AggregatePlan>, site: &Site) -> Result<Self> {
        let (groups, mut timers) = (site.table("groups")?, Timers::default());
        if plan.horizon.is_some() {
            timers.set_by_key(&groups)?;
        }
        let values = plan.calls.iter().enumerate();
        let values = values.map(|(nth, it)| Values::new(nth, &it.1, plan.horizon.is_some(), site));
        let permanent = Keys::new(&plan.permanent.0, plan.permanent.1)?;
        let owned = (0..).zip(permanent.iter()).filter(|(_, key)| site.owned.contains(key.group()));
        let owned: arrow::array::UInt32Array = owned.map(|(row, _): (u32, _)| row).collect();
        let unseeded = (arrow::compute::take_arrays(&plan.permanent.0, &owned, None)?, owned.len());
        Ok(Self {
            tally: plan.tally()?,
            tallied: None,
            groups,
            values: values.collect::<Result<_>>()?,
            permanent,
            unseeded: Some(unseeded).filter(|it| it.1 > 0),
            timers,
            outlet: Outlet::new(&plan.schema, plan.only_appends),
            plan,
        })
    }

    fn drain_tally(&mut self) -> Result<()> {
        self.values.iter_mut().flatten().for_each(Values::sort);
        self.tallied = Some((self.tally.drain_partials()?, 0));
        Ok(())
    }

    /// Emits some of the groups that were tallied. False if there are none.
    fn emit_some(&mut self) -> Result<bool> {
        let Some((all, first)) = self.tallied.take() else { return Ok(false) };
        let recomputes = self.plan.calls.iter().any(|it| matches!(it.1, Method::Recompute));
        let most = if recomputes { RECOMPUTED_AT_ONCE } else { BATCH_ROWS };
        let end = all.num_rows().min(first + most);
        self.emit(&all.slice(first, end - first), first)?;
        self.tallied = (end < all.num_rows()).then_some((all, end));
        Ok(true)
    }

    /// Merges into the state the tallied groups whose numbers start at `first`.
    fn emit(&mut self, tallied: &RecordBatch, first: usize) -> Result<()> {
        let (keys, partials) = tallied.columns().split_at(self.plan.key_types.len());
        let (count, mut partials) = (tallied.num_rows(), partials.to_vec());
        let keys = Keys::new(keys, count)?;
        let handles = self.groups.open_all(&keys)?;
        let all: Vec<usize> = (0..count).collect();
        let old =
            all.iter().filter_map(|it| Some((*it, split(self.groups.value(handles[*it]))?.1)));
        let (known, mut old): (Vec<_>, Vec<_>) = old.unzip();
        if !known.is_empty() {
            // The old go in first, for the calls that take their rows in order of arrival.
            let types: Vec<_> = partials.iter().map(|it| it.data_type().clone()).collect();
            self.tally.start_with(count, &self.plan.no_rows)?;
            self.tally.merge_into(&known, count, &decode(&types, &mut old)?)?;
            self.tally.merge_into(&all, count, &partials)?;
            partials = self.tally.drain_folds()?;
        }
        self.tally.merge_into(&all, count, &partials)?;
        let results = self.results(&keys, first)?;
        let weights = partials[partials.len() - 1].as_primitive::<Int64Type>().values();
        let partials = ByteRows::encode(&partials, count)?;
        for (group, (key, handle)) in keys.iter().zip(handles).enumerate() {
            let is_there =
                weights[group] > 0 || self.permanent.iter().any(|it| it.bytes == key.bytes);
            let new = is_there.then(|| results.get(group));
            let old = split(self.groups.value(handle)).map(|it| it.0);
            if self.plan.horizon.is_some() {
                old.is_none().then(|| self.timers.set(key, leading_time(key.bytes)));
            } else if old != new {
                old.inspect(|old| self.outlet.push(&[key.bytes, old], -1));
                new.inspect(|new| self.outlet.push(&[key.bytes, new], 1));
            }
            match new {
                Some(new) => self
                    .groups
                    .put(handle, &[&(new.len() as u32).to_le_bytes(), new, partials.get(group)])?,
                None => self.groups.put(handle, &[])?,
            }
        }
        Ok(())
    }

    fn results(&mut self, keys: &Keys, first: usize) -> Result<ByteRows> {
        let AggregatePlan { schema, key_types, calls, no_rows, .. } = self.plan.as_ref();
        let (fields, mut columns) = (&schema.fields()[key_types.len()..], Vec::new());
        let each = izip!(calls, fields, &mut self.values, self.tally.drain_results()?);
        for ((call, _), field, values, folded) in each {
            let own = values.as_mut().map(|it| it.results(call, no_rows, keys, first));
            let result = own.transpose()?.flatten().or(folded);
            columns.extend(result.map(|it| cast(&it, field.data_type())).transpose()?);
        }
        ByteRows::encode(&columns, keys.len())
    }

    /// Emits some groups that have closed. False if there are none.
    fn close(&mut self, closed: i64) -> Result<bool> {
        let due = self.timers.take_before(closed, BATCH_ROWS);
        for key in due.iter() {
            let handle = self.groups.open(key)?;
            split(self.groups.value(handle)).inspect(|it| self.outlet.push(&[key.bytes, it.0], 1));
            self.groups.put(handle, &[])?;
        }
        self.values
            .iter_mut()
            .flatten()
            .try_fold(!due.is_empty(), |any, it| Ok(it.close(closed)? || any))
    }
}

impl Operator for Aggregate {
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()> {
        let mut held = 0;
        if self.plan.is_combined() {
            self.tally.merge(rows.batch.columns())?;
        } else {
            self.tally.update(&rows)?;
            let keys = Keys::new(&rows.batch.columns()[..self.plan.key_types.len()], rows.len())?;
            for (nth, values) in self.values.iter_mut().enumerate() {
                let Some(values) = values else { continue };
                let effects =
                    values.add(&self.plan.calls[nth].0, &rows, &keys, &self.tally.numbers)?;
                self.tally.fold(nth, &rows.batch, effects)?;
                held += if matches!(values, Values::Extreme(..)) { values.memory() } else { 0 };
            }
        }
        if self.tally.memory() + held > context.buffer_bytes { self.drain_tally() } else { Ok(()) }
    }

    fn end_tick(&mut self, _: &mut Context) -> Result<()> {
        if let Some((keys, groups)) = self.unseeded.take() {
            self.tally.add_empty(&keys, groups, &self.plan.no_rows)?;
        }
        if self.tally.len() > 0 { self.drain_tally() } else { Ok(()) }
    }

    fn pull(&mut self, context: &mut Context) -> Result<Option<Rows>> {
        if let Some(rows) = self.outlet.pull()? {
            return Ok(Some(rows));
        }
        let closed = self.plan.horizon.map(|it| context.closed[it]);
        let has_worked = self.emit_some()? || closed.map_or(Ok(false), |it| self.close(it))?;
        has_worked.then(|| self.outlet.pull_or_none()).transpose()
    }

    fn tables(&mut self) -> Vec<&mut Keyed> {
        let values = self.values.iter_mut().flatten().flat_map(Values::tables);
        values.chain([&mut self.groups]).collect()
    }

    fn other_memory(&self) -> usize {
        self.timers.memory() + self.values.iter().flatten().map(Values::memory).sum::<usize>()
    }
}
