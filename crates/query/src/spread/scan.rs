//! A scan of a lake table's Parquet files, as a leaf that can be cut up and sent. DataFusion's own encoding of it would lose
//! each file's reader and its deleted rows.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Statistics, internal_datafusion_err, not_impl_err};
use datafusion::datasource::physical_plan::parquet::{ParquetAccessPlan, RowGroupAccess};
use datafusion::datasource::physical_plan::{
    FileGroup, FileGroupPartitioner, FileScanConfig, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::parquet::arrow::arrow_reader::{RowSelection, RowSelector};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion_distributed::{
    DesiredTaskCountEvent, DesiredTaskCountEventResponse, DesiredTaskCountHandler,
    DistributedLeafExec, ScaleUpLeafNodeEvent, ScaleUpLeafNodeEventResponse,
    ScaleUpLeafNodeHandler,
};
use freshet_lake::{Lake, ParquetFile};
use freshet_sql::error::external;
use serde::{Deserialize, Serialize};

use super::Fallible;
use crate::lake::Readers;

const NEVER_REACHED: usize = 1 << 60;

type Plan = Arc<dyn ExecutionPlan>;
type Runs = Vec<(usize, bool)>;

#[derive(Debug)]
pub(super) struct LakeScan {
    pub inner: Plan,
    config: FileScanConfig,
}

/// What DataFusion doesn't encode of one file.
#[derive(Serialize, Deserialize)]
pub(super) struct Rest {
    location: String,
    bytes: u64,
    /// For each row group, unless it is read whole: runs of rows, and whether each is skipped.
    live: Option<Vec<Option<Runs>>>,
}

fn config_of(plan: &Plan) -> Option<&FileScanConfig> {
    plan.downcast_ref::<DataSourceExec>()?.data_source().downcast_ref()
}

/// DataFusion encodes limits and offsets in 32 bits, and cuts larger ones off without a word. A limit that no table reaches,
/// as after a row filter or an `OFFSET`, was only there for the optimiser.
fn with_sendable_limit(plan: Plan) -> Fallible<Transformed<Plan>> {
    let global = plan.downcast_ref::<GlobalLimitExec>();
    let (skip, fetch) = (global.map_or(0, GlobalLimitExec::skip), plan.fetch().unwrap_or(0));
    let without = match global {
        _ if skip.max(fetch) <= u32::MAX as usize => return Ok(Transformed::no(plan)),
        _ if skip > u32::MAX as usize || fetch < NEVER_REACHED => None,
        Some(it) => Some(Arc::new(GlobalLimitExec::new(it.input().clone(), skip, None)) as _),
        None if plan.is::<LocalLimitExec>() => Some(plan.children()[0].clone()),
        None => plan.with_fetch(None),
    };
    match without.filter(|it| it.fetch().is_none()) {
        Some(it) => Ok(Transformed::yes(it)),
        None => not_impl_err!("workers can't take so large a limit"),
    }
}

/// DataFusion's encoding drops a window function's `FILTER`, `IGNORE NULLS` and direction, a reversed aggregate's direction,
/// and a join's limit.
fn loses_meaning(plan: &Plan) -> bool {
    let is_reversed = |it: &AggregateExec| it.aggr_expr().iter().any(|it| it.is_reversed());
    plan.is::<WindowAggExec>()
        || plan.is::<BoundedWindowAggExec>()
        || plan.downcast_ref().is_some_and(is_reversed)
        || (plan.children().len() > 1 && plan.fetch().is_some())
}

/// Also gives the bytes that the plan reads.
pub(super) fn wrap(plan: Plan) -> Fallible<(Plan, u64)> {
    let mut bytes = 0;
    let wrapped =
        plan.transform_up(with_sendable_limit)?.data.transform_up(|it| match config_of(&it) {
            Some(config) => {
                let own = LakeScan::new(config.clone());
                bytes += own.bytes();
                Ok(Transformed::yes(Arc::new(own) as _))
            }
            None if loses_meaning(&it) => not_impl_err!("workers would misread {}", it.name()),
            None if !it.children().is_empty()
                || it.is::<EmptyExec>()
                || it.is::<PlaceholderRowExec>() =>
            {
                Ok(Transformed::no(it))
            }
            None => not_impl_err!("workers can't run {}", it.name()),
        });
    Ok((wrapped?.data, bytes))
}

impl LakeScan {
    fn new(config: FileScanConfig) -> Self {
        Self { inner: DataSourceExec::from_data_source(config.clone()), config }
    }

    fn bytes(&self) -> u64 {
        self.config.file_groups.iter().flat_map(FileGroup::iter).map(|it| it.effective_size()).sum()
    }

    pub fn rest(&self) -> Fallible<Vec<Rest>> {
        let runs = |access: &RowGroupAccess| match access {
            RowGroupAccess::Scan => None,
            RowGroupAccess::Skip => Some(Vec::new()),
            RowGroupAccess::Selection(rows) => {
                Some(rows.iter().map(|it| (it.row_count, it.skip)).collect())
            }
        };
        let each = self.config.file_groups.iter().flat_map(FileGroup::iter).map(|it| {
            let file = it
                .extension::<ParquetFile>()
                .ok_or_else(|| internal_datafusion_err!("a file has no reader"))?;
            let live =
                it.extension::<ParquetAccessPlan>().map(|it| it.inner().iter().map(runs).collect());
            Ok(Rest { location: file.location().into(), bytes: file.bytes(), live })
        });
        each.collect()
    }

    pub fn restore(decoded: &Plan, rest: Vec<Rest>, lake: &Lake) -> Fallible<Self> {
        let unfit = || internal_datafusion_err!("a scan has come in another shape");
        let (mut config, mut rest) =
            (config_of(decoded).ok_or_else(unfit)?.clone(), rest.into_iter());
        let source = config.file_source.downcast_ref::<ParquetSource>().ok_or_else(unfit)?.clone();
        config.file_source = Arc::new(
            source.with_pushdown_filters(false).with_parquet_file_reader_factory(Arc::new(Readers)),
        );
        let access = |runs: Option<Runs>| match runs {
            None => RowGroupAccess::Scan,
            Some(runs) if runs.is_empty() => RowGroupAccess::Skip,
            Some(runs) => RowGroupAccess::Selection(RowSelection::from_iter(
                runs.into_iter().map(|(row_count, skip)| RowSelector { row_count, skip }),
            )),
        };
        for group in &mut config.file_groups {
            let files = group.iter().map(|it| {
                let Rest { location, bytes, live } = rest.next().ok_or_else(unfit)?;
                let file =
                    it.clone().with_extension(lake.parquet(&location, bytes).map_err(external)?);
                Ok(live.into_iter().fold(file, |it, live| {
                    it.with_extension(ParquetAccessPlan::new(
                        live.into_iter().map(access).collect(),
                    ))
                }))
            });
            *group = FileGroup::new(files.collect::<Fallible<_>>()?);
        }
        Ok(Self::new(config))
    }
}

/// Gives a scan a task for every so many bytes.
pub(super) struct Sharing(pub u64);

#[async_trait]
impl DesiredTaskCountHandler for Sharing {
    async fn handle(
        &self,
        event: DesiredTaskCountEvent<'_>,
    ) -> Option<Fallible<DesiredTaskCountEventResponse>> {
        let tasks = event.plan.downcast_ref::<LakeScan>()?.bytes().div_ceil(self.0.max(1));
        Some(Ok(DesiredTaskCountEventResponse::desired(tasks.max(1) as usize)))
    }
}

impl ScaleUpLeafNodeHandler for Sharing {
    fn handle(
        &self,
        event: ScaleUpLeafNodeEvent,
    ) -> Option<Fallible<ScaleUpLeafNodeEventResponse>> {
        let (config, tasks) = (&event.plan.downcast_ref::<LakeScan>()?.config, event.task_count);
        let count = config.file_groups.len() * tasks;
        let partitioner = FileGroupPartitioner::new()
            .with_target_partitions(count)
            .with_repartition_file_min_size(0);
        let groups =
            partitioner.repartition_file_groups(&config.file_groups).filter(|it| it.len() <= count);
        let mut groups = groups.unwrap_or_else(|| config.file_groups.clone());
        groups.resize(count, FileGroup::default());
        let variants = (0..tasks).map(|task| {
            let mut own = config.clone();
            own.file_groups = groups.iter().skip(task).step_by(tasks).cloned().collect();
            Arc::new(LakeScan::new(own)) as _
        });
        Some(
            DistributedLeafExec::try_new(event.plan.clone(), variants)
                .map(|it| ScaleUpLeafNodeEventResponse::new(Arc::new(it))),
        )
    }
}

impl DisplayAs for LakeScan {
    fn fmt_as(&self, how: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.inner.fmt_as(how, f)
    }
}

impl ExecutionPlan for LakeScan {
    fn name(&self) -> &str {
        "LakeScan"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.inner.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Fallible<Plan> {
        Ok(self)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Fallible<SendableRecordBatchStream> {
        self.inner.execute(partition, context)
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Fallible<Arc<Statistics>> {
        self.inner.partition_statistics(partition)
    }
}
