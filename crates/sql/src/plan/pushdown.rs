//! DataFusion's physical pushdown of filters, kept to where it helps: on scans of Parquet, which skip
//! row groups by them. It finds a column by its name alone, and so may give a filter to the wrong side
//! of a join. It would also merge a query's filters with those inside a changing table.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::ExecutionPlan;

type Rule = Arc<dyn PhysicalOptimizerRule + Send + Sync>;

pub(super) fn physical_rules() -> Vec<Rule> {
    let confine = |rule: Rule| match rule.name() {
        "FilterPushdown" => Arc::new(OnScans(rule)) as Rule,
        _ => rule,
    };
    PhysicalOptimizer::new().rules.into_iter().map(confine).collect()
}

#[derive(Debug)]
struct OnScans(Rule);

impl PhysicalOptimizerRule for OnScans {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let is_unfit = |it: &Arc<dyn ExecutionPlan>| {
            Ok(it.name().contains("Join") || it.name() == "StreamingTableExec")
        };
        plan.transform_down(|plan| match plan.name() == "FilterExec" && !plan.exists(is_unfit)? {
            true => {
                Ok(Transformed::new(self.0.optimize(plan, config)?, true, TreeNodeRecursion::Jump))
            }
            false => Ok(Transformed::no(plan)),
        })
        .data()
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn schema_check(&self) -> bool {
        self.0.schema_check()
    }
}
