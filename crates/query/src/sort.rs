//! Sorts the rows of a table that is being rewritten, within a query's memory.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use freshet_core::{Error, Result};
use freshet_lake::{Rows, Sorter};
use freshet_sql::Planner;
use freshet_sql::error::{external, running};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use crate::{Compiled, Resources, session};

pub struct Sorting<'a>(pub &'a Planner, pub &'a Resources);

impl Sorter for Sorting<'_> {
    fn sort(
        &self,
        columns: SchemaRef,
        rows: Rows,
        by: &[(usize, SortOptions)],
    ) -> Result<Box<dyn Iterator<Item = Result<RecordBatch>>>> {
        let term = |(at, options): &(usize, SortOptions)| {
            PhysicalSortExpr::new(Arc::new(Column::new(columns.field(*at).name(), *at)), *options)
        };
        let order = LexOrdering::new(by.iter().map(term))
            .ok_or_else(|| Error::internal("a sort has no key"))?;
        let input = Arc::new(Once(columns.clone(), Mutex::new(Some(rows))));
        let input = StreamingTableExec::try_new(columns, vec![input], None, [], false, None)
            .map_err(running)?;
        let (plan, context) =
            (Arc::new(SortExec::new(order, Arc::new(input))), session(self.0, self.1)?.task_ctx());
        Ok(Box::new(
            Compiled {
                outline: "".into(),
                plan: plan.clone(),
                context,
                resources: self.1.clone(),
                by_sorting: None,
            }
            .run(plan)?,
        ))
    }
}

struct Once(SchemaRef, Mutex<Option<Rows>>);

impl PartitionStream for Once {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let rows = stream::iter(self.1.lock().take()).flatten().map_err(external);
        Box::pin(RecordBatchStreamAdapter::new(self.0.clone(), rows))
    }
}

impl fmt::Debug for Once {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Once")
    }
}
