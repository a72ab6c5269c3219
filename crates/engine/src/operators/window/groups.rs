//! One pass of hash aggregation, over DataFusion's accumulators.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::{SortColumn, lexsort_to_indices, take_arrays};
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use freshet_core::Result;
use freshet_sql::error::running;
use freshet_state::KeyIndex;

use super::WindowPlan;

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
            // Not every accumulator looks at whether its filter is NULL.
            let filter = call.filter.map(|column| match columns[column].as_boolean() {
                filter if columns[column].null_count() > 0 => {
                    arrow::compute::prep_null_mask_filter(filter)
                }
                filter => filter.clone(),
            });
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

type Fallible<T> = datafusion::common::Result<T>;

fn accumulator(function: &Arc<AggregateFunctionExpr>) -> Fallible<Box<dyn GroupsAccumulator>> {
    let needs_order = function.order_sensitivity().hard_requires();
    // The others that claim to handle DISTINCT in groups ignore it.
    let is_exact = !function.is_distinct() || function.fun().name() == "count";
    if function.groups_accumulator_supported() && is_exact && !needs_order {
        return function.create_groups_accumulator();
    }
    function.create_accumulator()?;
    let function = function.clone();
    Ok(Box::new(GroupsAccumulatorAdapter::new(move || {
        Ok(Box::new(OneGroup {
            all: function.create_accumulator()?,
            function: function.clone(),
            needs_order,
        }))
    })))
}

/// One group's accumulator, used only in the ways that DataFusion's own plans use it.
#[derive(Debug)]
struct OneGroup {
    function: Arc<AggregateFunctionExpr>,
    all: Box<dyn Accumulator>,
    /// It takes its rows to be in order, as a stream's never are. Each batch is then sorted and
    /// accumulated apart, and merged in, which such accumulators do by the order.
    needs_order: bool,
}

impl Accumulator for OneGroup {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Fallible<()> {
        if !self.needs_order {
            return self.all.update_batch(values);
        }
        let orders = self.function.order_bys();
        let by = values[values.len() - orders.len()..].iter().zip(orders);
        let by = by.map(|(values, order)| SortColumn {
            values: values.clone(),
            options: Some(order.options),
        });
        let sorted =
            take_arrays(values, &lexsort_to_indices(&by.collect::<Vec<_>>(), None)?, None)?;
        let mut batch = self.function.create_accumulator()?;
        batch.update_batch(&sorted)?;
        let partial =
            batch.state()?.iter().map(ScalarValue::to_array).collect::<Fallible<Vec<_>>>()?;
        self.all.merge_batch(&partial)
    }

    /// One partial at a time: some accumulators read only the first of those they are given.
    fn merge_batch(&mut self, states: &[ArrayRef]) -> Fallible<()> {
        (0..states[0].len()).try_for_each(|row| {
            self.all.merge_batch(&states.iter().map(|it| it.slice(row, 1)).collect::<Vec<_>>())
        })
    }

    fn state(&mut self) -> Fallible<Vec<ScalarValue>> {
        self.all.state()
    }

    fn evaluate(&mut self) -> Fallible<ScalarValue> {
        self.all.evaluate()
    }

    fn size(&self) -> usize {
        self.all.size()
    }
}
