//! `session`: its arithmetic, and the plan node that stands for it.
//!
//! A row's session depends on the other rows of its key. So only a filter on keys may pass below the
//! node, and a batch query [expands](SessionNode::expand) it into a sort and a pass over each key.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::fmt;
use std::iter::{once, repeat_n};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, TimestampMicrosecondArray};
use datafusion::common::cast::{as_int64_array, as_timestamp_microsecond_array};
use datafusion::common::{DFSchemaRef, Result, internal_err};
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, UserDefinedLogicalNodeCore, lit,
};
use freshet_core::options::Period;
use freshet_core::time::Micros;
use itertools::Itertools;

use crate::functions::pass::Pass;
use crate::window::{END, START, with_edges};

/// Some consecutive rows of one key, and the window that they make.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Session {
    pub rows: Range<usize>,
    pub start: Micros,
    pub end: Micros,
}

/// The sessions of one key, whose rows have these `times`, in ascending order.
///
/// A session starts at its first row. It ends one `gap` after its last, or `max_length` after its
/// start if that is earlier. A row at or past that end starts the next.
pub fn sessions(
    times: &[Micros],
    gap: Micros,
    max_length: Option<Micros>,
) -> impl Iterator<Item = Session> + '_ {
    let mut next = 0;
    std::iter::from_fn(move || {
        let (first, start) = (next, *times.get(next)?);
        let limit = max_length.map_or(Micros::MAX, |length| start.saturating_add(length));
        loop {
            let end = times[next].saturating_add(gap).min(limit);
            next += 1;
            if times.get(next).is_none_or(|time| *time >= end) {
                return Some(Session { rows: first..next, start, end });
            }
        }
    })
}

/// Its input's columns, then the [`START`] and [`END`] of each row's session. A row without a time
/// is in no session. NULL is a key like any other.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SessionNode {
    pub input: LogicalPlan,
    /// A timestamp in microseconds.
    pub time: Expr,
    pub keys: Vec<Expr>,
    pub gap: Micros,
    pub max_length: Option<Micros>,
    schema: DFSchemaRef,
}

impl SessionNode {
    pub(crate) fn new(
        input: LogicalPlan,
        time: Expr,
        keys: Vec<Expr>,
        gap: Micros,
        max_length: Option<Micros>,
    ) -> Result<Self> {
        let schema = with_edges(&input, &time)?;
        Ok(Self { input, time, keys, gap, max_length, schema })
    }

    pub fn of(plan: &LogicalPlan) -> Option<&Self> {
        let LogicalPlan::Extension(extension) = plan else { return None };
        extension.node.as_any().downcast_ref()
    }

    /// The same rows, in nodes that DataFusion can run as a batch.
    pub(crate) fn expand(&self) -> Result<LogicalPlan> {
        let edge = |pass: Pass| {
            let args =
                vec![self.time.clone(), lit(self.gap), lit(self.max_length.unwrap_or_default())];
            pass.over(args, self.keys.clone(), vec![self.time.clone().sort(true, true)])
        };
        let start = edge(Pass::new("session_start", |args| edges(args, |it| it.start)))?;
        let end = edge(Pass::new("session_end", |args| edges(args, |it| it.end)))?;
        LogicalPlanBuilder::new(self.input.clone())
            .filter(self.time.clone().is_not_null())?
            .window([start.alias(START), end.alias(END)])?
            .build()
    }
}

/// One edge of each row's session. The arguments are the time, the gap, and the greatest length or 0.
fn edges(args: &[ArrayRef], edge: fn(&Session) -> Micros) -> Result<ArrayRef> {
    let times = as_timestamp_microsecond_array(&args[0])?;
    let length = |index: usize| as_int64_array(&args[index]).map(|it| it.iter().flatten().next());
    let (gap, max_length) = (length(1)?.unwrap_or_default(), length(2)?.filter(|it| *it > 0));
    let edges = sessions(times.values(), gap, max_length)
        .flat_map(|session| repeat_n(edge(&session), session.rows.len()));
    let edges = TimestampMicrosecondArray::from(edges.collect_vec());
    Ok(Arc::new(edges.with_data_type(times.data_type().clone())))
}

impl PartialOrd for SessionNode {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let [ours, theirs] =
            [self, other].map(|it| (&it.input, &it.time, &it.keys, it.gap, it.max_length));
        ours.partial_cmp(&theirs)
    }
}

impl UserDefinedLogicalNodeCore for SessionNode {
    fn name(&self) -> &str {
        "Session"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        once(&self.time).chain(&self.keys).cloned().collect()
    }

    fn prevent_predicate_push_down_columns(&self) -> HashSet<String> {
        let columns = self.schema.columns().into_iter();
        let others = columns.filter(|it| !self.keys.iter().any(|key| key.try_as_col() == Some(it)));
        others.map(|it| it.name).collect()
    }

    fn necessary_children_exprs(&self, wanted: &[usize]) -> Option<Vec<Vec<usize>>> {
        let passed_through = self.input.schema().fields().len();
        Some(vec![wanted.iter().copied().filter(|index| *index < passed_through).collect()])
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Session: gap {}", Period::micros(self.gap))?;
        if let Some(length) = self.max_length {
            write!(f, " at most {}", Period::micros(length))?;
        }
        write!(f, " on {} by [{}]", self.time, self.keys.iter().join(", "))
    }

    fn with_exprs_and_inputs(
        &self,
        exprs: Vec<Expr>,
        mut inputs: Vec<LogicalPlan>,
    ) -> Result<Self> {
        let mut exprs = exprs.into_iter().map(Expr::unalias);
        match (inputs.pop(), exprs.next()) {
            (Some(input), Some(time)) => {
                Self::new(input, time, exprs.collect(), self.gap, self.max_length)
            }
            _ => internal_err!("a session needs its input and its time"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(times: &[Micros], max_length: Option<Micros>) -> Vec<(usize, Micros, Micros)> {
        sessions(times, 10, max_length).map(|it| (it.rows.len(), it.start, it.end)).collect()
    }

    #[test]
    fn a_row_exactly_at_the_end_starts_a_session() {
        assert_eq!(cut(&[-5, -5, 4, 14, 30], None), [(3, -5, 14), (1, 14, 24), (1, 30, 40)]);
        assert_eq!(cut(&[], None), []);
    }

    #[test]
    fn a_session_is_cut_at_its_greatest_length() {
        assert_eq!(cut(&[0, 8, 14, 16, 17], Some(15)), [(3, 0, 15), (2, 16, 27)]);
        assert_eq!(cut(&[0, 3, 4], Some(4)), [(2, 0, 4), (1, 4, 8)]);
    }

    #[test]
    fn the_end_of_time_is_no_overflow() {
        assert_eq!(cut(&[Micros::MAX], Some(15)), [(1, Micros::MAX, Micros::MAX)]);
    }
}
