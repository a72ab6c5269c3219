//! Reads a source table once. One thread cuts blocks, several decode them and apply the fused
//! steps, and the rows come out in the order in which they were written.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use freshet_core::batch::relabel;
use freshet_core::source::{Appetite, Block, ReadRequest};
use freshet_core::{Error, Result};
use freshet_eval::{Feed, Rejects, Rows, Step};
use freshet_sql::error::external;
use futures::stream;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::Quarantine;

#[derive(Clone, Debug)]
pub(crate) struct Scan {
    feed: Arc<Feed>,
    steps: Vec<Step>,
    schema: SchemaRef,
    quarantine: Arc<Quarantine>,
}

/// A blocking task, and what it sends before it ends.
struct Task<T> {
    output: mpsc::Receiver<T>,
    end: JoinHandle<Result<()>>,
}

impl<T: Send + 'static> Task<T> {
    fn spawn(
        capacity: usize,
        work: impl FnOnce(mpsc::Sender<T>) -> Result<()> + Send + 'static,
    ) -> Self {
        let (sender, output) = mpsc::channel(capacity);
        Self { output, end: spawn_blocking(|| work(sender)) }
    }

    /// Must not be called again after it has given `None` or failed.
    async fn next(&mut self) -> Result<Option<T>> {
        match self.output.recv().await {
            Some(item) => Ok(Some(item)),
            None => (&mut self.end).await?.map(|()| None),
        }
    }
}

impl Scan {
    pub fn new(feed: Arc<Feed>, quarantine: Arc<Quarantine>) -> Self {
        Self { schema: Arc::new(feed.schema.clone()), feed, steps: Vec::new(), quarantine }
    }

    /// Its table, and how that finds its rows.
    pub fn name(&self) -> String {
        let table = &self.feed.table;
        table.source.access().map_or(table.name.clone(), |it| format!("{} {it}", table.name))
    }

    pub fn then(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    pub fn giving(self, schema: SchemaRef) -> Self {
        Self { schema, ..self }
    }

    fn cut(self: Arc<Self>, blocks: &mpsc::Sender<Task<RecordBatch>>) -> Result<()> {
        let source = &self.feed.table.source;
        let request = ReadRequest {
            columns: self.feed.inputs.clone(),
            from: None,
            appetite: Appetite::Usual,
        };
        let listed = source.list().map_err(|error| error.at(self.feed.table.span))?;
        let mut readers = listed.iter().map(|partition| source.open(partition, &request));
        let mut open: std::collections::VecDeque<_> =
            readers.by_ref().take(1 + source.read_ahead()).collect();
        while let Some(mut reader) = open.pop_front() {
            while let Some(block) = reader.next()? {
                let scan = self.clone();
                if blocks
                    .blocking_send(Task::spawn(1, move |rows| scan.decode(block, &rows)))
                    .is_err()
                {
                    return Ok(());
                }
            }
            open.extend(readers.next());
        }
        Ok(())
    }

    fn decode(&self, block: Block, out: &mpsc::Sender<RecordBatch>) -> Result<()> {
        let mut rejects = Rejects::new(self.quarantine.policy.clone());
        let rows = self.feed.rows((block.decode)()?, &mut rejects)?;
        self.apply(&self.steps, rows, &mut rejects, out)?;
        self.quarantine.gather(rejects)
    }

    fn apply(
        &self,
        steps: &[Step],
        rows: Rows,
        rejects: &mut Rejects,
        out: &mpsc::Sender<RecordBatch>,
    ) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        if let Some((step, rest)) = steps.split_first() {
            return step
                .apply(rows, rejects)?
                .try_for_each(|rows| self.apply(rest, rows?, rejects, out));
        }
        let batch = relabel(rows.batch, &self.schema)?;
        out.blocking_send(batch).map_err(|_| Error::failed("the query has ended"))
    }
}

impl PartitionStream for Scan {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (scan, feed) = (Arc::new(self.clone()), self.feed.clone());
        let blocks =
            Task::spawn(context.session_config().target_partitions(), move |out| scan.cut(&out));
        let start = (feed, blocks, None::<Task<RecordBatch>>);
        let batches = stream::try_unfold(start, |(feed, mut blocks, mut block)| async move {
            loop {
                if let Some(rows) = &mut block
                    && let Some(batch) = rows.next().await.map_err(external)?
                {
                    return Ok(Some((batch, (feed, blocks, block))));
                }
                let has_begun = block.is_some();
                block = blocks.next().await.map_err(external)?;
                if has_begun {
                    feed.check_quality(block.is_none()).map_err(external)?;
                }
                if block.is_none() {
                    return Ok(None);
                }
            }
        });
        Box::pin(RecordBatchStreamAdapter::new(
            self.schema.clone(),
            futures::StreamExt::fuse(batches),
        ))
    }
}

#[async_trait]
impl TableProvider for Scan {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        let partitions: Vec<Arc<dyn PartitionStream>> = vec![Arc::new(self.clone())];
        Ok(Arc::new(StreamingTableExec::try_new(
            self.schema.clone(),
            partitions,
            projection,
            [],
            false,
            limit,
        )?))
    }
}
