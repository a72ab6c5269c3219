//! Keeps a query's filters above a changing table while its plan is optimised. Merged with the
//! table's own, they would be computed on rows that have been replaced, and on deletes, which may
//! hold anything. A division could then fail on a zero that is in no row of the table.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult};
use datafusion::common::{DFSchemaRef, Result, internal_err};
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNodeCore};

/// Its input's rows. No engine sees it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd)]
pub(crate) struct Fence {
    pub input: LogicalPlan,
    /// Filters on these columns do pass, since all images of a row agree in them.
    pub key: Vec<String>,
}

impl Fence {
    pub fn of(plan: &LogicalPlan) -> Option<&Self> {
        let LogicalPlan::Extension(extension) = plan else { return None };
        extension.node.as_any().downcast_ref()
    }

    pub fn into_plan(self) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(self) })
    }
}

/// For an optimised plan.
pub(crate) fn remove_fences(plan: LogicalPlan) -> Result<LogicalPlan> {
    plan.transform_up_with_subqueries(|plan| {
        Ok(match Fence::of(&plan) {
            Some(fence) => Transformed::yes(fence.input.clone()),
            None => Transformed::no(plan),
        })
    })
    .data()
}

impl UserDefinedLogicalNodeCore for Fence {
    fn name(&self) -> &str {
        "CurrentRows"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.input.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn prevent_predicate_push_down_columns(&self) -> HashSet<String> {
        let names = self.schema().fields().iter().map(|it| it.name());
        names.filter(|name| !self.key.contains(name)).cloned().collect()
    }

    fn necessary_children_exprs(&self, wanted: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![wanted.to_vec()])
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        match inputs.pop() {
            Some(input) => Ok(Self { input, key: self.key.clone() }),
            None => internal_err!("a fence needs its input"),
        }
    }
}
