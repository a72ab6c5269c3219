//! DataFusion's accumulators, as a stream can use them.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::compute::{SortColumn, lexsort_to_indices, prep_null_mask_filter, take_arrays};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Accumulator, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

/// One aggregate call, with the columns that it reads.
pub(crate) struct Call {
    pub function: Arc<AggregateFunctionExpr>,
    /// Its arguments, then what it is ordered by.
    pub arguments: Range<usize>,
    pub filter: Option<usize>,
    /// How many columns its partial has.
    pub partials: usize,
}

/// Without NULLs, which not every accumulator looks for.
pub(crate) fn filter_of(column: Option<usize>, columns: &[ArrayRef]) -> Option<BooleanArray> {
    let filter = columns[column?].as_boolean();
    Some(if filter.null_count() > 0 { prep_null_mask_filter(filter) } else { filter.clone() })
}

type Fallible<T> = datafusion::common::Result<T>;

pub(crate) fn accumulator(
    function: &Arc<AggregateFunctionExpr>,
) -> Fallible<Box<dyn GroupsAccumulator>> {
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
