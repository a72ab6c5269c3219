//! `tumble` and `hop`: their arithmetic, and the plan node that stands for them.
//!
//! The node survives optimisation, so the streaming planner can find it under an aggregate. Both
//! modes then [expand](WindowNode::expand) it into plain projections.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, AsArray, ListArray, TimestampMicrosecondArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, IntervalMonthDayNano, Schema, TimestampMicrosecondType};
use arrow::error::ArrowError;
use datafusion::common::{
    Column, DFSchema, DFSchemaRef, Result, ScalarValue, UnnestOptions, internal_err,
};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs,
    UserDefinedLogicalNodeCore, ident, lit,
};
use freshet_core::options::Period;
use freshet_core::time::Micros;

use crate::functions::{Function, column, constant};
use crate::zoned::ZonedWindows;

pub const START: &str = "window_start";
pub const END: &str = "window_end";
const HOP_STARTS: &str = "hop_starts";

/// Windows of `size` that start at every multiple of `slide`. A tumbling window slides by its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd)]
pub struct Window {
    pub slide: Micros,
    pub size: Micros,
}

impl Window {
    pub fn tumbling(size: Micros) -> Self {
        Self { slide: size, size }
    }

    /// The widest stretch of time that no window's edge ever cuts.
    pub fn slice(self) -> Micros {
        let (mut a, mut b) = (self.size, self.slide);
        while b != 0 {
            (a, b) = (b, a % b);
        }
        a
    }

    /// The starts of the windows that hold `time`, earliest first.
    pub fn starts(self, time: Micros) -> Option<impl Iterator<Item = Micros>> {
        time.checked_add(self.size)?;
        let first = floor(time.checked_sub(self.size)?, self.slide)? + self.slide;
        Some((first..=time).step_by(self.slide as usize))
    }

    /// The start and the end of the earliest window that ends after `time`.
    pub fn first_open(self, time: Micros) -> (Micros, Micros) {
        let end = self.last_end(time).saturating_add(self.slide);
        (end.saturating_sub(self.size), end)
    }

    /// The last end of a window at or before `time`.
    pub fn last_end(self, time: Micros) -> Micros {
        let start = floor(time.saturating_sub(self.size), self.slide);
        start.map_or(Micros::MIN, |start| start + self.size)
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let period = Period::micros;
        match self.slide == self.size {
            true => write!(f, "tumble {}", period(self.size)),
            false => write!(f, "hop {} every {}", period(self.size), period(self.slide)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd)]
pub enum Windows {
    Fixed(Window),
    Zoned(ZonedWindows),
}

impl Windows {
    /// The start and the end of the earliest window that ends after `time`.
    pub fn first_open(&self, time: Micros) -> (Micros, Micros) {
        match self {
            Self::Fixed(it) => it.first_open(time),
            Self::Zoned(it) => it.first_open(time),
        }
    }
}

impl fmt::Display for Windows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(it) => it.fmt(f),
            Self::Zoned(it) => it.fmt(f),
        }
    }
}

/// The greatest multiple of `width` at or before `time`, also before 1970.
pub fn floor(time: Micros, width: Micros) -> Option<Micros> {
    time.checked_sub(time.rem_euclid(width))
}

/// The length of an interval that has one: no months, and nothing below a microsecond.
pub fn fixed_micros(interval: IntervalMonthDayNano) -> Option<Micros> {
    let IntervalMonthDayNano { months: 0, days, nanoseconds } = interval else { return None };
    let days = i64::from(days).checked_mul(86_400_000_000).filter(|_| nanoseconds % 1000 == 0)?;
    days.checked_add(nanoseconds / 1000)
}

/// The columns of `input`, then [`START`] and [`END`] in the type of `time`.
pub(crate) fn with_edges(input: &LogicalPlan, time: &Expr) -> Result<DFSchemaRef> {
    let data_type = time.get_type(input.schema())?;
    let edges = [START, END].map(|name| Field::new(name, data_type.clone(), true));
    let edges = DFSchema::try_from(Schema::new(edges.to_vec()))?;
    Ok(Arc::new(input.schema().join(&edges)?))
}

/// Its input's columns, then [`START`] and [`END`], once for each window that holds a row's time.
/// A row without a time is in no window.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WindowNode {
    pub input: LogicalPlan,
    /// A timestamp in microseconds.
    pub time: Expr,
    pub windows: Windows,
    schema: DFSchemaRef,
}

impl WindowNode {
    pub(crate) fn new(input: LogicalPlan, time: Expr, windows: Windows) -> Result<Self> {
        let schema = with_edges(&input, &time)?;
        Ok(Self { input, time, windows, schema })
    }

    pub fn of(plan: &LogicalPlan) -> Option<&Self> {
        let LogicalPlan::Extension(extension) = plan else { return None };
        extension.node.as_any().downcast_ref()
    }

    /// The same rows, from `input` on, in nodes that DataFusion knows, and in the given windows.
    /// `input` must have no row without a time.
    pub fn expand(&self, input: LogicalPlan, windows: &Windows) -> Result<LogicalPlan> {
        let window = match windows {
            Windows::Fixed(it) => it,
            Windows::Zoned(it) => return it.expand(input, &self.time),
        };
        let columns = || self.input.schema().columns().into_iter().map(Expr::Column);
        let args = vec![self.time.clone(), lit(window.slide), lit(window.size)];
        let plan = LogicalPlanBuilder::new(input);
        let plan = if window.slide == window.size {
            let start = Function::define(
                "tumble_start",
                Function::as_given,
                Function::like_first,
                tumble_start,
            );
            plan.project(columns().chain([start.call(args).alias(START)]))?
        } else {
            let list = |types: &[DataType]| DataType::new_list(types[0].clone(), true);
            let starts = Function::define(HOP_STARTS, Function::as_given, list, hop_starts);
            let options = UnnestOptions::new().with_preserve_nulls(false);
            plan.project(columns().chain([starts.call(args).alias(START)]))?
                .unnest_column_with_options(Column::from_name(START), options)?
        };
        let end =
            Function::define("window_end", Function::as_given, Function::like_first, window_end);
        let end = end.call(vec![ident(START), lit(window.slide), lit(window.size)]);
        plan.project(columns().chain([ident(START), end.alias(END)]))?.build()
    }
}

/// How many windows a row may be in, if `expr` lists those of a hop.
pub fn overlap(expr: &Expr) -> Option<usize> {
    let call = match expr {
        Expr::Alias(alias) => return overlap(&alias.expr),
        Expr::ScalarFunction(call) if call.name() == HOP_STARTS => call,
        Expr::ScalarFunction(call) => return crate::zoned::overlap(&call.func),
        _ => return None,
    };
    match (call.args[1].as_literal()?, call.args[2].as_literal()?) {
        (ScalarValue::Int64(Some(slide)), ScalarValue::Int64(Some(size))) => {
            (size / slide + 1).try_into().ok()
        }
        _ => None,
    }
}

fn arguments(args: &ScalarFunctionArgs) -> Result<(TimestampMicrosecondArray, Window)> {
    let times = column(args, 0)?;
    match (
        times.as_primitive_opt::<TimestampMicrosecondType>(),
        constant(args, 1),
        constant(args, 2),
    ) {
        (
            Some(times),
            Some(&ScalarValue::Int64(Some(slide))),
            Some(&ScalarValue::Int64(Some(size))),
        ) => Ok((times.clone(), Window { slide, size })),
        _ => internal_err!("a window function was given other arguments than were planned"),
    }
}

pub(crate) fn out_of_range() -> ArrowError {
    ArrowError::CastError("the time is too far out for its window to be told".into())
}

fn shift(
    times: &TimestampMicrosecondArray,
    by: impl Fn(Micros) -> Option<Micros>,
) -> Result<ColumnarValue> {
    let shifted: TimestampMicrosecondArray =
        times.try_unary(|time| by(time).ok_or_else(out_of_range))?;
    Ok(ColumnarValue::Array(Arc::new(shifted.with_data_type(times.data_type().clone()))))
}

fn tumble_start(args: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let (times, window) = arguments(&args)?;
    // Neighbours mostly share a window, and a comparison is cheaper than a division.
    let last = std::cell::Cell::new(0);
    shift(&times, |time| {
        if !time.checked_sub(last.get()).is_some_and(|it| (0..window.size).contains(&it)) {
            last.set(floor(time, window.size)?);
        }
        Some(last.get())
    })
}

fn window_end(args: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let (starts, window) = arguments(&args)?;
    shift(&starts, |start| start.checked_add(window.size))
}

fn hop_starts(args: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let (times, window) = arguments(&args)?;
    let (mut starts, mut lengths) = (Vec::new(), Vec::new());
    for time in &times {
        let before = starts.len();
        if let Some(time) = time {
            starts.extend(window.starts(time).ok_or_else(out_of_range)?);
        }
        lengths.push(starts.len() - before);
    }
    let starts = TimestampMicrosecondArray::from(starts).with_data_type(times.data_type().clone());
    let field = Arc::new(Field::new_list_field(times.data_type().clone(), true));
    let lists =
        ListArray::try_new(field, OffsetBuffer::from_lengths(lengths), Arc::new(starts), None)?;
    Ok(ColumnarValue::Array(Arc::new(lists)))
}

impl PartialOrd for WindowNode {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let [ours, theirs] = [self, other].map(|it| (&it.input, &it.time, &it.windows));
        ours.partial_cmp(&theirs)
    }
}

impl UserDefinedLogicalNodeCore for WindowNode {
    fn name(&self) -> &str {
        "Window"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        vec![self.time.clone()]
    }

    fn prevent_predicate_push_down_columns(&self) -> HashSet<String> {
        [START, END].map(String::from).into()
    }

    fn necessary_children_exprs(&self, wanted: &[usize]) -> Option<Vec<Vec<usize>>> {
        let passed_through = self.input.schema().fields().len();
        Some(vec![wanted.iter().copied().filter(|index| *index < passed_through).collect()])
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Window: {} on {}", self.windows, self.time)
    }

    fn with_exprs_and_inputs(
        &self,
        mut exprs: Vec<Expr>,
        mut inputs: Vec<LogicalPlan>,
    ) -> Result<Self> {
        match (inputs.pop(), exprs.pop()) {
            (Some(input), Some(time)) => Self::new(input, time.unalias(), self.windows.clone()),
            _ => internal_err!("a window needs its input and its time"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_floor_before_1970() {
        let starts =
            |slide, size, time| Window { slide, size }.starts(time).unwrap().collect::<Vec<_>>();
        assert_eq!(starts(10, 10, -1), [-10]);
        assert_eq!(starts(4, 10, 1), [-8, -4, 0]);
        assert_eq!(starts(4, 10, 2), [-4, 0]);
        assert_eq!(Window { slide: 4, size: 10 }.last_end(5), 2);
        assert_eq!(Window { slide: 4, size: 10 }.slice(), 2);
    }
}
