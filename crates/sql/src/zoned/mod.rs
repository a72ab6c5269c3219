//! `tumble` and `hop` in a time zone, where a day may have 23 or 25 hours.

mod calendar;

use std::cell::Cell;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, ListArray, TimestampMicrosecondArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field};
pub(crate) use calendar::Unit;
pub use calendar::ZonedWindows;
use datafusion::common::cast::{as_int64_array, as_timestamp_microsecond_array};
use datafusion::common::{Column, Result, UnnestOptions};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs,
    ScalarUDF, ScalarUDFImpl, Signature, Volatility, ident,
};
use freshet_core::time::Micros;

use crate::functions::column;
use crate::window::{END, START, out_of_range};

const NUMBER: &str = "__window";

impl ZonedWindows {
    /// Adds the edges, which are instants as the time is, in projections and, for a hop, an `UNNEST`.
    pub(crate) fn expand(&self, input: LogicalPlan, time: &Expr) -> Result<LogicalPlan> {
        let (own, time_type) = (input.schema().columns(), time.get_type(input.schema())?);
        let columns = || own.iter().cloned().map(Expr::Column);
        let call = |part, returns, argument| {
            let name = format!("{part:?}[{self}]").to_lowercase();
            let (windows, signature) = (self.clone(), Signature::any(1, Volatility::Immutable));
            ScalarUDF::from(Lookup { name, part, windows, returns, signature }).call(vec![argument])
        };
        let plan = LogicalPlanBuilder::new(input);
        let plan = if self.overlap() == 1 {
            let number = call(Part::Number, DataType::Int64, time.clone());
            plan.project(columns().chain([number.alias(NUMBER)]))?
        } else {
            let list = DataType::new_list(DataType::Int64, true);
            let numbers = call(Part::Numbers, list, time.clone());
            let options = UnnestOptions::new().with_preserve_nulls(false);
            plan.project(columns().chain([numbers.alias(NUMBER)]))?
                .unnest_column_with_options(Column::from_name(NUMBER), options)?
        };
        let edges = [(Part::Start, START), (Part::End, END)]
            .map(|(part, name)| call(part, time_type.clone(), ident(NUMBER)).alias(name));
        plan.project(columns().chain(edges))?.build()
    }
}

/// How many windows a row may be in, if `function` lists those of a hop.
pub(crate) fn overlap(function: &ScalarUDF) -> Option<usize> {
    let lookup = function.inner().downcast_ref::<Lookup>()?;
    (lookup.part == Part::Numbers).then(|| lookup.windows.overlap())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Part {
    /// Of the one window that holds a time.
    Number,
    /// Of all the windows that hold a time.
    Numbers,
    Start,
    End,
}

/// From a time to the numbers of its windows, or from a window's number to one of its edges.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Lookup {
    name: String,
    part: Part,
    windows: ZonedWindows,
    returns: DataType,
    signature: Signature,
}

impl Lookup {
    fn numbers(&self, times: &TimestampMicrosecondArray) -> Result<ArrayRef> {
        let windows = &self.windows;
        // Neighbours mostly share a day, and a comparison is cheaper than the zone's rules.
        let last = Cell::new((0, 0, 0));
        let units: Int64Array = times.try_unary(|time| {
            let (_, from, to) = last.get();
            if !(from..to).contains(&time) {
                let found = windows.unit_of(time).and_then(|unit| {
                    Some((unit, windows.beginning(unit)?, windows.beginning(unit + 1)?))
                });
                last.set(found.ok_or_else(out_of_range)?);
            }
            Result::<_>::Ok(last.get().0)
        })?;
        if self.part == Part::Number {
            let numbers: Int64Array = units.unary(|unit| windows.holding_unit(unit).start);
            return Ok(Arc::new(numbers));
        }
        let each = || units.iter().map(|unit| unit.map_or(0..0, |it| windows.holding_unit(it)));
        let offsets = OffsetBuffer::from_lengths(each().map(Iterator::count));
        let numbers = Arc::new(Int64Array::from_iter_values(each().flatten()));
        let field = Arc::new(Field::new_list_field(DataType::Int64, true));
        Ok(Arc::new(ListArray::try_new(field, offsets, numbers, None)?))
    }

    fn edges(
        &self,
        numbers: &Int64Array,
        edge: fn(&ZonedWindows, i64) -> Option<Micros>,
    ) -> Result<ArrayRef> {
        let last = Cell::new(None);
        let edges: TimestampMicrosecondArray = numbers.try_unary(|number| match last.get() {
            Some((known, time)) if known == number => Ok(time),
            _ => (edge(&self.windows, number).ok_or_else(out_of_range))
                .inspect(|time| last.set(Some((number, *time)))),
        })?;
        Ok(Arc::new(edges.with_data_type(self.returns.clone())))
    }
}

impl ScalarUDFImpl for Lookup {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let values = column(&args, 0)?;
        let found = match self.part {
            Part::Number | Part::Numbers => self.numbers(as_timestamp_microsecond_array(&values)?),
            Part::Start => self.edges(as_int64_array(&values)?, ZonedWindows::start),
            Part::End => self.edges(as_int64_array(&values)?, ZonedWindows::end),
        };
        found.map(ColumnarValue::Array)
    }
}
