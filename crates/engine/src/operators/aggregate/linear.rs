//! `count`, `sum` and `avg` over weighted rows. The weights come as the last argument.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryBuilder, BooleanArray, Decimal256Array, Float64Array,
    Int64Array,
};
use arrow::buffer::NullBuffer;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Decimal128Type, Decimal256Type, Float64Type, Int64Type, i256};
use datafusion::common::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

use super::exact::ExactSum;

#[derive(Clone)]
pub(crate) struct Linear {
    is_mean: bool,
    result: DataType,
    counts: Vec<i64>,
    sums: Sums,
}

#[derive(Clone)]
enum Sums {
    None,
    /// With the scale of the values.
    Decimal(Vec<i256>, i8),
    Float(Vec<ExactSum>),
}

impl Linear {
    /// If the function is one of these, on a type that they know.
    pub fn new(function: &AggregateFunctionExpr, argument: Option<&DataType>) -> Option<Self> {
        let name = function.fun().name();
        let sums = match (name, argument?) {
            ("count", _) => Sums::None,
            ("sum" | "avg", DataType::Float64) => Sums::Float(Vec::new()),
            ("sum" | "avg", DataType::Decimal128(_, scale) | DataType::Decimal256(_, scale)) => {
                Sums::Decimal(Vec::new(), *scale)
            }
            _ => return None,
        };
        let result = function.field().data_type().clone();
        Some(Self { is_mean: name == "avg", result, counts: Vec::new(), sums })
    }

    /// Of the rows themselves, so it takes only their weights.
    pub fn count() -> Self {
        Self { is_mean: false, result: DataType::Int64, counts: Vec::new(), sums: Sums::None }
    }

    /// How many columns its partial has.
    pub fn partials(&self) -> usize {
        if matches!(self.sums, Sums::None) { 1 } else { 2 }
    }

    fn resize(&mut self, groups: usize) {
        self.counts.resize(groups, 0);
        match &mut self.sums {
            Sums::None => {}
            Sums::Decimal(sums, _) => sums.resize(groups, i256::ZERO),
            Sums::Float(sums) => sums.resize(groups, ExactSum::default()),
        }
    }
}

impl GroupsAccumulator for Linear {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.resize(total);
        let (values, weights) = values.split_at(values.len() - 1);
        let weights = weights[0].as_primitive::<Int64Type>().values();
        let passing = filter.map(|it| NullBuffer::new(it.values().clone()));
        let counted = values.iter().fold(passing, |all, column| {
            NullBuffer::union(all.as_ref(), column.logical_nulls().as_ref())
        });
        let is_counted = |row: &usize| counted.as_ref().is_none_or(|it| it.is_valid(*row));
        let rows =
            || (0..groups.len()).filter(is_counted).map(|row| (row, groups[row], weights[row]));
        rows().for_each(|(_, group, weight)| self.counts[group] += weight);
        match &mut self.sums {
            Sums::None => {}
            Sums::Float(sums) => {
                let values = values[0].as_primitive::<Float64Type>();
                rows().for_each(|(row, group, weight)| sums[group].add(values.value(row), weight));
            }
            Sums::Decimal(sums, _) => {
                let narrow = values[0].as_primitive_opt::<Decimal128Type>();
                for (row, group, weight) in rows() {
                    let value = match narrow {
                        Some(values) => i256::from_i128(values.value(row)),
                        None => values[0].as_primitive::<Decimal256Type>().value(row),
                    };
                    sums[group] = match weight {
                        1 => sums[group].wrapping_add(value),
                        -1 => sums[group].wrapping_sub(value),
                        _ => sums[group].wrapping_add(value.wrapping_mul(weight.into())),
                    };
                }
            }
        }
        Ok(())
    }

    fn merge_batch(
        &mut self,
        partials: &[ArrayRef],
        groups: &[usize],
        _: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.resize(total);
        let counts = partials[0].as_primitive::<Int64Type>().values();
        groups.iter().zip(counts).for_each(|(group, count)| self.counts[*group] += count);
        match &mut self.sums {
            Sums::None => {}
            Sums::Decimal(sums, _) => {
                for (group, sum) in
                    groups.iter().zip(partials[1].as_primitive::<Decimal256Type>().values())
                {
                    sums[*group] = sums[*group].wrapping_add(*sum);
                }
            }
            Sums::Float(sums) => {
                for (group, sum) in groups.iter().zip(partials[1].as_binary::<i32>()) {
                    sums[*group].add_written(sum.unwrap_or_default());
                }
            }
        }
        Ok(())
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        let counts = Arc::new(Int64Array::from(emit.take_needed(&mut self.counts)));
        Ok(match &mut self.sums {
            Sums::None => vec![counts],
            Sums::Decimal(sums, _) => {
                vec![counts, Arc::new(Decimal256Array::from(emit.take_needed(sums)))]
            }
            Sums::Float(sums) => {
                let (mut column, mut written) = (BinaryBuilder::new(), Vec::new());
                for sum in emit.take_needed(sums) {
                    written.clear();
                    sum.write(&mut written);
                    column.append_value(&written);
                }
                vec![counts, Arc::new(column.finish())]
            }
        })
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let counts = emit.take_needed(&mut self.counts);
        let divisors =
            counts.iter().map(|it| (*it > 0).then_some(if self.is_mean { *it } else { 1 }));
        Ok(match (&mut self.sums, &self.result) {
            (Sums::Float(sums), _) => {
                let sums = emit.take_needed(sums).into_iter().zip(divisors);
                Arc::new(
                    sums.map(|(sum, by)| Some(sum.value() / by? as f64)).collect::<Float64Array>(),
                )
            }
            (
                Sums::Decimal(sums, from),
                DataType::Decimal128(_, to) | DataType::Decimal256(_, to),
            ) => {
                let factor = i256::from_i128(10).wrapping_pow(to.abs_diff(*from).into());
                let sums = emit.take_needed(sums).into_iter().zip(divisors);
                let results =
                    sums.map(|(sum, by)| sum.wrapping_mul(factor).checked_div(by?.into()));
                let results =
                    results.collect::<Decimal256Array>().with_precision_and_scale(76, *to)?;
                cast_with_options(
                    &results,
                    &self.result,
                    &CastOptions { safe: false, ..Default::default() },
                )?
            }
            _ => Arc::new(Int64Array::from(counts)),
        })
    }

    fn size(&self) -> usize {
        let sum = match self.sums {
            Sums::None => 0,
            Sums::Decimal(..) => size_of::<i256>(),
            Sums::Float(_) => size_of::<ExactSum>() + 4 * size_of::<f64>(),
        };
        self.counts.capacity() * (size_of::<i64>() + sum)
    }
}
