//! Runs one of a script's queries as a stream, for whoever asks, and leaves no trace: no checkpoint, no cursor and no reject.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::time::Duration;

use arrow::array::{RecordBatch, StringArray, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use freshet_config::OnError;
use freshet_core::database::{Owner, Wishes};
use freshet_core::sink::{Changes, Commit, Sink, SinkWriter, Target, WriteRequest};
use freshet_core::{Error, Result};
use freshet_engine::{Job, Monitor, Output, Plan, PlanOptions, Write};
use freshet_eval::RejectPolicy;
use freshet_query::cancelled;
use freshet_sql::changes::{DELETE, INSERT, OP};
use freshet_sql::error::not_built;
use freshet_state::Manifest;
use tokio_util::sync::CancellationToken;

use super::{Pipeline, records};
use crate::Reply;

const NAME: &str = "(preview)";
/// How soon a preview without rows notices that it is cancelled.
const LOOK: Duration = Duration::from_millis(50);
const STEP_ROWS: usize = 4096;

/// The asker's end. Without one it discards.
#[derive(Clone)]
struct Relay {
    columns: SchemaRef,
    /// Those, and `_op` if the rows change. That is then a key of its metadata too.
    shown: SchemaRef,
    to: Option<SyncSender<RecordBatch>>,
}

impl Pipeline<'_> {
    fn preview_plan(&self, target: Option<&str>) -> Result<(Plan, Relay)> {
        let (planner, (query, _)) = (&self.freshet.planner, self.query_of(target)?);
        let columns: SchemaRef = planner.columns(&query)?.into();
        let mut relay = Relay { shown: columns.clone(), columns, to: None };
        let write = Write {
            name: NAME.into(),
            query,
            sink: Arc::new(relay.clone()),
            is_stored: false,
            span: None,
            fingerprint: String::new(),
        };
        let plan = Plan::new(planner, &[write], PlanOptions::default())?;
        if plan.changes()[0] != Changes::Appends {
            let fields = relay.columns.fields().iter().cloned().chain([Field::new(
                OP,
                DataType::Utf8,
                false,
            )
            .into()]);
            relay.shown = Schema::new_with_metadata(
                Vec::from_iter(fields),
                [(OP.into(), String::new())].into(),
            )
            .into();
        }
        Ok((plan, relay))
    }

    pub fn preview_columns(&self, target: Option<&str>) -> Result<SchemaRef> {
        Ok(self.preview_plan(target)?.1.shown)
    }

    /// It ends with its input, after `limit` rows, or when it is cancelled. A slow asker holds it back.
    pub fn preview(
        &self,
        target: Option<&str>,
        limit: Option<u64>,
        cancel: &CancellationToken,
        reply: &mut dyn Reply,
    ) -> Result<()> {
        let ((plan, relay), (to, batches)) = (self.preview_plan(target)?, mpsc::sync_channel(1));
        if !plan.can_run_unseen() {
            return Err(not_built(
                "a live preview of a database, or of a broker other than Kafka,",
            )
            .with_help("it would need a slot or a session there; leave `LIVE` out"));
        }
        let (job, monitor) =
            (self.preview_job(&plan, Relay { to: Some(to), ..relay.clone() })?, Monitor::default());
        std::thread::scope(|scope| {
            let work = std::thread::Builder::new().stack_size(crate::STACK_BYTES);
            let mut run = Some(work.spawn_scoped(scope, || freshet_engine::run(job, &monitor))?);
            let mut left = limit.map_or(usize::MAX, |it| it as usize);
            let mut next = move || loop {
                match batches.recv_timeout(if left == 0 { Duration::ZERO } else { LOOK }) {
                    _ if left == 0 => return None,
                    _ if cancel.is_cancelled() => return Some(Err(cancelled())),
                    Ok(rows) => {
                        let rows = rows.slice(0, rows.num_rows().min(left));
                        left -= rows.num_rows();
                        return Some(Ok(rows));
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => {
                        return run
                            .take()?
                            .join()
                            .unwrap_or_else(|it| Err(Error::panicked(&*it)))
                            .err()
                            .map(Err);
                    }
                }
            };
            let sent = reply.rows(relay.shown, &mut std::iter::from_fn(&mut next));
            monitor.stop();
            monitor.fail(cancelled());
            // A worker that waits to hand rows over fails once this has gone.
            drop(next);
            sent
        })
    }

    fn preview_job<'a>(&self, plan: &'a Plan, relay: Relay) -> Result<Job<'a>> {
        let (freshet, settings) = (self.freshet, self.config.settings());
        let output = |relay: Relay| Output {
            name: NAME.into(),
            writers: vec![Box::new(relay.clone())],
            sink: Arc::new(Relay { to: None, ..relay }),
        };
        let rejects = freshet.lake.rejects_sink().schema();
        Ok(Job {
            plan,
            outputs: vec![output(relay)],
            rejects: Some(output(Relay { columns: rejects.clone(), shown: rejects, to: None })),
            view: None,
            sinks: Default::default(),
            policy: RejectPolicy {
                pipeline: NAME.into(),
                on_error: OnError::Skip,
                clock: freshet.clock.clone(),
                seen: None,
            },
            checkpoints: records::checkpoints(freshet, &settings.checkpoint_url, NAME)?,
            manifest: Manifest { uuid: uuid::Uuid::new_v4(), ..Manifest::default() },
            parallelism: 1,
            crew: None,
            may_owe: false,
            checkpoint_interval: Duration::from_secs(u32::MAX.into()),
            checkpoint_timeout: None,
            state_memory: settings.query.memory().bytes(),
            pool: freshet.service.as_ref().map(|it| it.pool.clone()),
            replays: Vec::new(),
            spill_folder: settings.data_dir.join("spill"),
            mirror_memory: 0,
            owner: Arc::new(NoOne),
            until_caught_up: false,
            is_preview: true,
            runtime: freshet.around.runtime.clone(),
        })
    }
}

struct NoOne;

impl Owner for NoOne {
    fn confirm(&self) -> Result<()> {
        Ok(())
    }

    fn wishes(&self) -> Result<Wishes> {
        Ok(Wishes::default())
    }
}

#[async_trait::async_trait]
impl Sink for Relay {
    fn schema(&self) -> SchemaRef {
        self.columns.clone()
    }

    fn describe(&self) -> String {
        "a preview".into()
    }

    fn accepts(&self, changes: &Changes) -> Result<()> {
        match *changes != Changes::Appends && self.columns.column_with_name(OP).is_some() {
            true => Err(Error::invalid(format!(
                "changing rows are shown with `{OP}`, which is a column already"
            ))),
            false => Ok(()),
        }
    }

    async fn inspect(&self, _: &str) -> Result<Option<Target>> {
        Ok(None)
    }

    async fn open(&self, request: &WriteRequest) -> Result<Vec<Box<dyn SinkWriter>>> {
        Ok((0..request.writers).map(|_| Box::new(self.clone()) as _).collect())
    }

    async fn commit(&self, _: &Commit) -> Result<()> {
        Ok(())
    }
}

impl SinkWriter for Relay {
    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.change(rows, &vec![1; rows.num_rows()])
    }

    fn change(&mut self, rows: &RecordBatch, weights: &[i64]) -> Result<()> {
        let Some(to) = &self.to else { return Ok(()) };
        let mut copies = (0u32..)
            .zip(weights)
            .flat_map(|(row, it)| std::iter::repeat_n(row, it.unsigned_abs() as usize))
            .peekable();
        while copies.peek().is_some() {
            let step = UInt32Array::from_iter_values(copies.by_ref().take(STEP_ROWS));
            let mut columns = take_record_batch(rows, &step)?.columns().to_vec();
            if self.shown != self.columns {
                let ops = step
                    .values()
                    .iter()
                    .map(|it| if weights[*it as usize] < 0 { DELETE } else { INSERT });
                columns.push(Arc::new(StringArray::from_iter_values(ops)));
            }
            to.send(RecordBatch::try_new(self.shown.clone(), columns)?).map_err(|_| cancelled())?;
        }
        Ok(())
    }
}
