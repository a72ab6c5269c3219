//! Batch queries, on DataFusion.
//!
//! Source tables are read by the same decoders and row-wise steps as in a stream, so a script gives
//! the same rows and the same rejects in both modes. This crate knows no checkpoint and no
//! watermark.

mod fuse;
mod joins;
mod lake;
mod memory;
mod narrow;
mod parts;
mod quarantine;
mod results;
mod scan;
mod sort;
mod spread;

use std::collections::HashMap;
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::DataFusionError;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{EmptyRecordBatchStream, ExecutionPlan, execute_stream};
use freshet_core::batch::relabel;
use freshet_core::sink::{Prepared, SinkWriter};
use freshet_core::{Cause, Error, Result};
use freshet_sql::Planner;
use freshet_sql::error::{planning, running};
use futures::StreamExt;
pub use lake::{Resident, provider, provider_with_places};
pub use memory::Budget;
use parking_lot::Mutex;
pub use quarantine::{Counts, Quarantine};
pub use results::Results;
pub use sort::Sorting;
pub use spread::{Connection, Fleet, Worker};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

/// What a query may use.
#[derive(Clone)]
pub struct Resources {
    pub parallelism: usize,
    /// Past this, sorts and aggregates spill to disk.
    pub memory: usize,
    pub spill: Spill,
    /// What that memory also counts against.
    pub budget: Option<Budget>,
    /// A query that reads more than `bytes_per_worker` of the lake runs there.
    pub fleet: Option<Arc<dyn Fleet>>,
    pub bytes_per_worker: u64,
    pub runtime: Handle,
    pub cancel: CancellationToken,
}

/// Where a query may write what its memory doesn't hold.
#[derive(Clone)]
pub enum Spill {
    /// In the system's temporary folder.
    Anywhere,
    In(std::path::PathBuf),
    Nowhere,
}

/// By source table: columns to decode whether or not the query reads them.
pub type Checked = HashMap<String, Vec<usize>>;

/// A running query. Taking a batch blocks the calling thread.
pub struct Answer {
    /// The beginning of its logical plan, with the joins in their order.
    pub plan: Arc<str>,
    stream: SendableRecordBatchStream,
    resources: Resources,
    /// Until the first rows have come.
    by_sorting: Option<BySorting>,
}

/// What it takes to start a query again with joins that sort, and so can spill, if its hash tables don't fit.
type BySorting = Arc<(LogicalPlan, SessionState)>;

/// Up to this many rows, times the cores, one core builds a join's hash table for all. That spares
/// shuffling the other side.
const SHARED_JOIN_ROWS: f64 = 16e6;

const MAX_PLAN_BYTES: usize = 16 << 10;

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
    if let Some(answer) = spread::execute(planner, &plan, resources, quarantine)? {
        return Ok(answer);
    }
    let state = session(planner, resources)?;
    let compiled = Compiled::within(&state, planner, plan, checked, resources, quarantine)?;
    compiled.run(compiled.plan.clone())
}

fn outline(plan: &LogicalPlan) -> Arc<str> {
    let mut text = vec![0; MAX_PLAN_BYTES];
    let mut rest = &mut text[..];
    // It fails once there is no more room.
    _ = write!(rest, "{}", plan.display_indent());
    let length = MAX_PLAN_BYTES - rest.len();
    String::from_utf8_lossy(&text[..length]).into()
}

fn session(planner: &Planner, resources: &Resources) -> Result<SessionState> {
    let pool = memory::Limited::new(resources.memory, resources.budget.as_ref());
    let disk = DiskManagerBuilder::default().with_mode(match &resources.spill {
        Spill::Anywhere => DiskManagerMode::OsTmpDirectory,
        Spill::In(folder) => DiskManagerMode::Directories(vec![folder.clone()]),
        Spill::Nowhere => DiskManagerMode::Disabled,
    });
    let runtime =
        RuntimeEnvBuilder::new().with_memory_pool(Arc::new(pool)).with_disk_manager_builder(disk);
    let (runtime, cancel) = (runtime.build_arc().map_err(running)?, resources.cancel.clone());
    let interrupt: freshet_sql::Interrupt = Arc::new(move || cancel.is_cancelled().then(cancelled));
    Ok(planner.batch_state_until(resources.parallelism, runtime, Some(interrupt)))
}

/// Such a filter would keep what one run has found for the next, and can't be sent to a worker.
fn session_without_dynamic_filters(
    planner: &Planner,
    resources: &Resources,
) -> Result<SessionState> {
    let mut state = session(planner, resources)?;
    let options = state.config_mut().options_mut();
    options
        .set("datafusion.optimizer.enable_dynamic_filter_pushdown", "false")
        .map_err(planning)?;
    Ok(state)
}

/// Blocks the calling thread.
fn physical(
    plan: &LogicalPlan,
    state: &SessionState,
    runtime: &Handle,
) -> Result<Arc<dyn ExecutionPlan>> {
    let plan = runtime.block_on(state.query_planner().create_physical_plan(plan, state));
    plan.and_then(joins::guard).map_err(planning)
}

/// A query that is planned once, and can be run again and again. `now()` stays as it was.
pub struct Compiled {
    plan: Arc<dyn ExecutionPlan>,
    outline: Arc<str>,
    context: Arc<TaskContext>,
    resources: Resources,
    by_sorting: Option<BySorting>,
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
        let state = session_without_dynamic_filters(planner, resources)?;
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
        let (mut plan, mut state) = (planner.optimize_batch(plan, state)?, state.clone());
        let mut sorting = None;
        if let Some(ordered) = joins::order(&plan, &resources.runtime) {
            let options = &mut state.config_mut().options_mut().optimizer;
            (plan, options.join_reordering) = (ordered.plan, false);
            options.repartition_joins =
                ordered.largest_side * resources.parallelism as f64 > SHARED_JOIN_ROWS;
            sorting = Some(state.clone()).filter(|_| ordered.can_sort);
        }
        let (state, outline) = (&state, outline(&plan));
        let plan =
            fuse::scans(narrow::sources(plan)?, state.execution_props(), checked, quarantine)?;
        Ok(Self {
            outline,
            plan: physical(&plan, state, &resources.runtime)?,
            context: state.task_ctx(),
            resources: resources.clone(),
            by_sorting: sorting.map(|state| Arc::new((plan, state))),
        })
    }

    /// Starts it on what its sources hold now. The answer before must have been dropped.
    pub fn start(&self) -> Result<Answer> {
        self.run(reset_plan_states(self.plan.clone()).map_err(running)?)
    }

    fn run(&self, plan: Arc<dyn ExecutionPlan>) -> Result<Answer> {
        let answer = Answer::start(plan, self.context.clone(), &self.resources)?;
        Ok(Answer { plan: self.outline.clone(), by_sorting: self.by_sorting.clone(), ..answer })
    }
}

impl Answer {
    fn start(
        plan: Arc<dyn ExecutionPlan>,
        context: Arc<TaskContext>,
        resources: &Resources,
    ) -> Result<Self> {
        let _entered = resources.runtime.enter();
        let stream = execute_stream(plan, context).map_err(running)?;
        Ok(Self { plan: "".into(), stream, resources: resources.clone(), by_sorting: None })
    }

    fn start_by_sorting(&mut self, (plan, state): &(LogicalPlan, SessionState)) -> Result<()> {
        let (runtime, mut state) = (&self.resources.runtime, state.clone());
        self.stream = Box::pin(EmptyRecordBatchStream::new(self.stream.schema()));
        // The first attempt gives its memory back as its tasks end.
        let (pool, began) = (&state.runtime_env().memory_pool, Instant::now());
        while pool.reserved() > 0 && began.elapsed() < Duration::from_secs(5) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let options = state.config_mut().options_mut();
        (options.optimizer.prefer_hash_join, options.optimizer.repartition_joins) = (false, true);
        options.execution.target_partitions = options.execution.target_partitions.max(2);
        let plan = physical(plan, &state, runtime)?;
        self.stream = Self::start(plan, state.task_ctx(), &self.resources)?.stream;
        Ok(())
    }

    pub fn schema(&self) -> SchemaRef {
        self.stream.schema()
    }

    /// Feeds all rows to `writers`, each on its own thread. Gives their work and the number of rows.
    pub fn write(
        self,
        schema: &SchemaRef,
        writers: Vec<Box<dyn SinkWriter>>,
    ) -> Result<(Vec<Prepared>, u64)> {
        let (runtime, cancel) = (self.resources.runtime.clone(), self.resources.cancel.clone());
        let answer = Mutex::new(Some(self));
        let feed = |mut writer: Box<dyn SinkWriter>| {
            let cancel = cancel.clone();
            writer.give_up_at(Box::pin(async move {
                cancel.cancelled().await;
                cancelled()
            }));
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
        match (
            runtime.block_on(cancel.run_until_cancelled(self.stream.next())),
            self.by_sorting.take(),
        ) {
            (Some(Some(Err(error))), Some(again))
                if matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)) =>
            {
                self.start_by_sorting(&again).map_or_else(|it| Some(Err(it)), |()| self.next())
            }
            (Some(batch), _) => Some(batch?.map_err(running)),
            (None, _) => Some(Err(cancelled())),
        }
    }
}
