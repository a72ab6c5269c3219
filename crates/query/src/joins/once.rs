//! Out of memory, DataFusion's nested loop join runs its left side a second time, in order to spill it.
//! Few plans can be run twice, and its outer joins then give rows more than once. So it is made to fail.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, resources_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::joins::NestedLoopJoinExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};

type Plan = Arc<dyn ExecutionPlan>;

pub(crate) fn guard(plan: Plan) -> Result<Plan> {
    let guarded = plan.transform_up(|plan| {
        let Some(join) = plan.downcast_ref::<NestedLoopJoinExec>() else {
            return Ok(Transformed::no(plan));
        };
        let sides = vec![Once::of(join.left()), join.right().clone()];
        plan.with_new_children(sides).map(Transformed::yes)
    });
    guarded.data()
}

/// Over a plan with one partition.
#[derive(Debug)]
pub(crate) struct Once {
    input: Plan,
    has_run: AtomicBool,
}

impl Once {
    pub fn of(input: &Plan) -> Plan {
        Arc::new(Self { input: input.clone(), has_run: false.into() })
    }
}

impl DisplayAs for Once {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for Once {
    fn name(&self) -> &str {
        "Once"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Self::of(&children[0]))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        match self.has_run.swap(true, Ordering::Relaxed) {
            false => self.input.execute(partition, context),
            true => {
                resources_err!("a join with no `=` holds one side in memory, and that doesn't fit")
            }
        }
    }
}
