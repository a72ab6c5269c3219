//! Batch queries, on DataFusion.
//!
//! Source tables are read by the same decoders and row-wise steps as in a stream, so a script gives
//! the same rows and the same rejects in both modes. This crate knows no checkpoint and no
//! watermark.

mod fuse;
mod lake;
mod memory;
mod narrow;
mod quarantine;
mod results;
mod scan;
mod sort;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use freshet_core::batch::relabel;
use freshet_core::sink::{Prepared, SinkWriter};
use freshet_core::{Cause, Error, Result};
use freshet_sql::Planner;
use freshet_sql::error::{planning, running};
use futures::StreamExt;
pub use lake::{provider, provider_with_places};
pub use memory::Budget;
use parking_lot::Mutex;
pub use quarantine::{Counts, Quarantine};
pub use results::Results;
pub use sort::Sorting;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

/// What a query may use.
#[derive(Clone)]
pub struct Resources {
    pub parallelism: usize,
    /// Past this, sorts and aggregates spill to disk.
    pub memory: usize,
    /// What that memory also counts against.
    pub budget: Option<Budget>,
    pub runtime: Handle,
    pub cancel: CancellationToken,
}

/// By source table: columns to decode whether or not the query reads them.
pub type Checked = HashMap<String, Vec<usize>>;

/// A running query. Taking a batch blocks the calling thread.
pub struct Answer {
    stream: SendableRecordBatchStream,
    resources: Resources,
}

pub fn cancelled() -> Error {
    Error::failed("the query was cancelled").because(Cause::Cancelled)
}

/// Starts `plan`. Blocks the calling thread.
pub fn execute(
    planner: &Planner,
    plan: LogicalPlan,
    checked: &Checked,
    resources: &Resources,
    quarantine: &Arc<Quarantine>,
) -> Result<Answer> {
    let state = session(planner, resources)?;
    let compiled = Compiled::within(&state, planner, plan, checked, resources, quarantine)?;
    compiled.run(compiled.plan.clone())
}

fn session(planner: &Planner, resources: &Resources) -> Result<SessionState> {
    let pool = memory::Limited::new(resources.memory, resources.budget.as_ref());
    let runtime = RuntimeEnvBuilder::new().with_memory_pool(Arc::new(pool));
    Ok(planner.batch_state(resources.parallelism, runtime.build_arc().map_err(running)?))
}

/// A query that is planned once, and can be run again and again. `now()` stays as it was.
pub struct Compiled {
    plan: Arc<dyn ExecutionPlan>,
    context: Arc<TaskContext>,
    resources: Resources,
}

impl Compiled {
    /// Blocks the calling thread.
    pub fn new(
        planner: &Planner,
        plan: LogicalPlan,
        checked: &Checked,
        resources: &Resources,
        quarantine: &Arc<Quarantine>,
    ) -> Result<Self> {
        let mut state = session(planner, resources)?;
        // Such a filter would keep what one run has found for the next.
        let options = state.config_mut().options_mut();
        options
            .set("datafusion.optimizer.enable_dynamic_filter_pushdown", "false")
            .map_err(planning)?;
        Self::within(&state, planner, plan, checked, resources, quarantine)
    }

    fn within(
        state: &SessionState,
        planner: &Planner,
        plan: LogicalPlan,
        checked: &Checked,
        resources: &Resources,
        quarantine: &Arc<Quarantine>,
    ) -> Result<Self> {
        let plan = planner.optimize_batch(plan, state)?;
        let plan =
            fuse::scans(narrow::sources(plan)?, state.execution_props(), checked, quarantine)?;
        let plan = state.query_planner().create_physical_plan(&plan, state);
        let plan = resources.runtime.block_on(plan).map_err(planning)?;
        Ok(Self { plan, context: state.task_ctx(), resources: resources.clone() })
    }

    /// Starts it on what its sources hold now. The answer before must have been dropped.
    pub fn start(&self) -> Result<Answer> {
        self.run(reset_plan_states(self.plan.clone()).map_err(running)?)
    }

    fn run(&self, plan: Arc<dyn ExecutionPlan>) -> Result<Answer> {
        let _entered = self.resources.runtime.enter();
        let stream = execute_stream(plan, self.context.clone()).map_err(running)?;
        Ok(Answer { stream, resources: self.resources.clone() })
    }
}

impl Answer {
    pub fn schema(&self) -> SchemaRef {
        self.stream.schema()
    }

    /// Feeds all rows to `writers`, each on its own thread. Gives their work and the number of rows.
    pub fn write(
        self,
        schema: &SchemaRef,
        writers: Vec<Box<dyn SinkWriter>>,
    ) -> Result<(Vec<Prepared>, u64)> {
        let runtime = self.resources.runtime.clone();
        let answer = Mutex::new(Some(self));
        let feed = |mut writer: Box<dyn SinkWriter>| {
            let mut written = 0;
            let next = || answer.lock().as_mut()?.next();
            while let Some(batch) = next() {
                let batch = relabel(batch?, schema)?;
                written += batch.num_rows() as u64;
                writer.write(&batch)?;
            }
            writer.end_tick()?;
            Ok((writer.prepare()?.map(|work| runtime.block_on(work)).transpose()?, written))
        };
        // One writer's failure ends the query for the others.
        let feed = |writer| feed(writer).inspect_err(|_: &Error| drop(answer.lock().take()));
        let results = std::thread::scope(|scope| {
            let threads: Vec<_> =
                writers.into_iter().map(|writer| scope.spawn(|| feed(writer))).collect();
            let joined = threads
                .into_iter()
                .map(|it| it.join().unwrap_or_else(|it| Err(Error::panicked(&*it))));
            joined.collect::<Vec<_>>()
        });
        let (work, counts): (Vec<_>, Vec<u64>) = results.into_iter().collect::<Result<_>>()?;
        Ok((work.into_iter().flatten().collect(), counts.iter().sum()))
    }
}

impl Iterator for Answer {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let Resources { runtime, cancel, .. } = &self.resources;
        match runtime.block_on(cancel.run_until_cancelled(self.stream.next())) {
            Some(batch) => Some(batch?.map_err(running)),
            None => Some(Err(cancelled())),
        }
    }
}
