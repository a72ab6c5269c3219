//! `VALUES` and table functions as bounded sources. They give the same rows each time, so a
//! position is a count of rows.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{LogicalPlan, ident};
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{ExecutionPlan, displayable, execute_stream};
use freshet_core::source::{
    Block, Decoded, Partition, PartitionReader, Position, ReadRequest, Record, Records, Source,
    Watcher,
};
use freshet_core::{Error, Result};
use freshet_sql::error::{planning, running};
use freshet_sql::{Planner, SourceTable};
use futures::StreamExt;
use futures::executor::block_on;
use itertools::Itertools;

const DONE: u64 = u64::MAX;

/// The table that gives the rows of `plan`, a leaf that reads nothing from outside.
pub(crate) fn table(name: String, plan: &LogicalPlan, planner: &Planner) -> Result<SourceTable> {
    let state = planner.batch_state(1, planner.state().runtime_env().clone());
    let physical =
        block_on(state.query_planner().create_physical_plan(plan, &state)).map_err(planning)?;
    let description = match plan {
        LogicalPlan::Values(it) => {
            format!(
                "VALUES ({})",
                it.values
                    .iter()
                    .map(|row| row.iter().map(|it| it.human_display()).join(", "))
                    .join("), (")
            )
        }
        LogicalPlan::EmptyRelation(it) => {
            if it.produce_one_row { "one row" } else { "no rows" }.to_owned()
        }
        _ => displayable(physical.as_ref()).indent(false).to_string().split_whitespace().join(" "),
    };
    let schema = plan.schema().inner().clone();
    let inputs = schema
        .fields()
        .iter()
        .enumerate()
        .map(|(index, it)| Field::new(index.to_string(), it.data_type().clone(), true));
    let source = Constant { plan: physical, context: state.task_ctx(), description };
    Ok(SourceTable {
        name,
        span: None,
        source: Arc::new(source),
        inputs: DFSchema::try_from(Schema::new(inputs.collect_vec())).map_err(planning)?,
        values: (0..schema.fields().len()).map(|index| ident(index.to_string())).collect(),
        schema,
        watermark: None,
        on_error: None,
        max_reject_ratio: None,
    })
}

struct Constant {
    plan: Arc<dyn ExecutionPlan>,
    context: Arc<TaskContext>,
    description: String,
}

impl Source for Constant {
    fn schema(&self) -> SchemaRef {
        self.plan.schema()
    }

    fn describe(&self) -> String {
        self.description.clone()
    }

    fn is_bounded(&self) -> bool {
        true
    }

    fn list(&self) -> Result<Vec<Partition>> {
        Ok(vec![Partition { key: "rows".into(), version: Arc::default(), bytes: 0, modified: 0 }])
    }

    fn watch(&self, _: &[Partition], _: Watcher) -> Result<Box<dyn Send>> {
        Err(Error::internal("constant rows never change"))
    }

    fn open(&self, _: &Partition, request: &ReadRequest) -> Box<dyn PartitionReader> {
        let saved = request.from.as_ref().and_then(|it| it.0.as_ref().try_into().ok());
        let start = || execute_stream(reset_plan_states(self.plan.clone())?, self.context.clone());
        Box::new(Reader {
            stream: start().map_err(running),
            seen: 0,
            given: saved.map_or(0, u64::from_le_bytes),
        })
    }

    fn still_has(&self, _: &str) -> Result<bool> {
        Ok(true)
    }
}

struct Reader {
    stream: Result<SendableRecordBatchStream>,
    seen: u64,
    given: u64,
}

impl PartitionReader for Reader {
    fn next(&mut self) -> Result<Option<Block>> {
        let stream = self.stream.as_mut().map_err(|error| error.clone())?;
        while self.given != DONE {
            let first = self.given;
            let rows = match block_on(stream.next()).transpose().map_err(running)? {
                Some(batch) => {
                    self.seen += batch.num_rows() as u64;
                    let Some(new @ 1..) = self.seen.checked_sub(self.given) else { continue };
                    self.given = self.seen;
                    batch.slice(batch.num_rows() - new as usize, new as usize)
                }
                None => {
                    self.given = DONE;
                    RecordBatch::new_empty(stream.schema())
                }
            };
            let records = Box::new(Numbered { rows: rows.clone(), first });
            let decode = Box::new(move || Ok(Decoded { rows, bad: Vec::new(), records }));
            return Ok(Some(Block { end: Position(self.given.to_le_bytes().into()), decode }));
        }
        Ok(None)
    }

    fn bytes_done(&self) -> u64 {
        0
    }
}

struct Numbered {
    rows: RecordBatch,
    first: u64,
}

impl Records for Numbered {
    fn record(&self, row: usize) -> Record {
        let payload = freshet_eval::payload(&self.rows, row);
        Record { position: format!("row {}", self.first + row as u64 + 1), payload }
    }
}
