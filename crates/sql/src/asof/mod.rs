//! `ASOF JOIN`: each left row with the one right row of its key that is nearest in time, on the side
//! that the comparison allows.
//!
//! Among right rows of equal time, the greatest by its columns in order wins, with NULL least. A
//! NULL key or time matches nothing.

mod batch;

use std::cmp::Ordering;
use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult};
use datafusion::common::{DFSchemaRef, Result, internal_err};
use datafusion::logical_expr::binary::BinaryTypeCoercer;
use datafusion::logical_expr::{
    Expr, ExprSchemable, Extension, JoinType, LogicalPlan, Operator, UserDefinedLogicalNodeCore,
    build_join_schema,
};
use datafusion::optimizer::AnalyzerRule;
use itertools::Itertools;

/// The left's columns, then the right's. Once the plan is analysed, the two sides of each comparison
/// have one type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AsofNode {
    pub left: LogicalPlan,
    pub right: LogicalPlan,
    /// Values of the left and of the right that must be equal.
    pub on: Vec<(Expr, Expr)>,
    pub left_time: Expr,
    pub right_time: Expr,
    /// In `left_time op right_time`: one of `>=`, `>`, `<=` and `<`.
    pub op: Operator,
    /// A left row without a match is kept, with NULLs.
    pub is_outer: bool,
    schema: DFSchemaRef,
}

impl AsofNode {
    pub(crate) fn new(
        [left, right]: [LogicalPlan; 2],
        on: Vec<(Expr, Expr)>,
        (left_time, right_time): (Expr, Expr),
        op: Operator,
        is_outer: bool,
    ) -> Result<Self> {
        let kind = if is_outer { JoinType::Left } else { JoinType::Inner };
        let schema = Arc::new(build_join_schema(left.schema(), right.schema(), &kind)?);
        Ok(Self { left, right, on, left_time, right_time, op, is_outer, schema })
    }

    pub fn of(plan: &LogicalPlan) -> Option<&Self> {
        let LogicalPlan::Extension(extension) = plan else { return None };
        extension.node.as_any().downcast_ref()
    }

    /// The same join, with the two sides of each comparison cast to one type.
    fn coerced(&self) -> Result<Self> {
        let (left, right) = (self.left.schema(), self.right.schema());
        let mut exprs = Vec::new();
        for (ours, theirs) in self.expressions().into_iter().tuples() {
            let types = [ours.get_type(left)?, theirs.get_type(right)?];
            let coercer = BinaryTypeCoercer::new(&types[0], &Operator::Eq, &types[1]);
            let is_fine =
                |it: &DataType| matches!(it, DataType::Timestamp(TimeUnit::Nanosecond, _));
            let common = match coercer.get_input_types()?.0 {
                // Nanoseconds end in 2262, so they are kept only where a side has them.
                DataType::Timestamp(_, zone) if !types.iter().any(is_fine) => {
                    DataType::Timestamp(TimeUnit::Microsecond, zone)
                }
                other => other,
            };
            exprs.extend([ours.cast_to(&common, left)?, theirs.cast_to(&common, right)?]);
        }
        self.with_exprs_and_inputs(exprs, vec![self.left.clone(), self.right.clone()])
    }
}

/// Runs after type coercion, which settles the types of the inputs but sees no comparison here.
#[derive(Debug)]
pub(crate) struct CommonTypes;

impl AnalyzerRule for CommonTypes {
    fn name(&self) -> &str {
        "asof_common_types"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        plan.transform_up_with_subqueries(|plan| {
            let Some(node) = AsofNode::of(&plan) else { return Ok(Transformed::no(plan)) };
            let node = Arc::new(node.coerced()?);
            Ok(Transformed::yes(LogicalPlan::Extension(Extension { node })))
        })
        .data()
    }
}

impl PartialOrd for AsofNode {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let [ours, theirs] =
            [self, other].map(|it| (it.inputs(), it.expressions(), it.op, it.is_outer));
        ours.partial_cmp(&theirs)
    }
}

impl UserDefinedLogicalNodeCore for AsofNode {
    fn name(&self) -> &str {
        "AsofJoin"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.left, &self.right]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    /// In pairs of a left and a right one, the times first.
    fn expressions(&self) -> Vec<Expr> {
        let keys = self.on.iter().flat_map(|(left, right)| [left, right]);
        [&self.left_time, &self.right_time].into_iter().chain(keys).cloned().collect()
    }

    /// DataFusion would put a filter on both inputs.
    fn prevent_predicate_push_down_columns(&self) -> HashSet<String> {
        self.schema.fields().iter().map(|it| it.name().clone()).collect()
    }

    /// The right's columns break ties, so only those after the last wanted one can go.
    fn necessary_children_exprs(&self, wanted: &[usize]) -> Option<Vec<Vec<usize>>> {
        let width = self.left.schema().fields().len();
        let left = wanted.iter().copied().filter(|index| *index < width).collect();
        let last = wanted.iter().filter_map(|index| index.checked_sub(width)).max();
        Some(vec![left, (0..last.map_or(0, |last| last + 1)).collect()])
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Asof{}Join: ", if self.is_outer { "Left" } else { "" })?;
        self.on.iter().try_for_each(|(left, right)| write!(f, "{left} = {right} AND "))?;
        write!(f, "{} {} {}", self.left_time, self.op, self.right_time)
    }

    fn with_exprs_and_inputs(&self, exprs: Vec<Expr>, inputs: Vec<LogicalPlan>) -> Result<Self> {
        let mut pairs = exprs.into_iter().map(Expr::unalias).tuples();
        match (inputs.try_into(), pairs.next()) {
            (Ok(inputs), Some(times)) => {
                Self::new(inputs, pairs.collect(), times, self.op, self.is_outer)
            }
            _ => internal_err!("an ASOF join needs its inputs and its times"),
        }
    }
}
