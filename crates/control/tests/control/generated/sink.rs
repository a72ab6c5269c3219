//! A sink that folds changes into a table, and fails where they break the contract of a sink.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use async_trait::async_trait;
use freshet_core::sink::{Changes, Commit, Sink, SinkWriter, Target, WriteRequest};
use freshet_core::{Error, Result};
use itertools::Itertools;
use parking_lot::Mutex;

/// How many copies there are of each row.
pub type Table = BTreeMap<Vec<String>, i64>;

pub fn texts(batch: &RecordBatch) -> Result<Vec<Vec<String>>> {
    let options = FormatOptions::new().with_null("NULL");
    let columns = batch.columns().iter().map(|it| ArrayFormatter::try_new(it, &options));
    let columns: Vec<_> = columns.try_collect()?;
    let row = |row| columns.iter().map(|it| it.value(row).to_string()).collect();
    Ok((0..batch.num_rows()).map(row).collect())
}

/// Is shown the table whenever all writers have ended a tick.
pub type Observer = Box<dyn FnMut(&Table) + Send>;

#[derive(Clone)]
pub struct Folding {
    schema: SchemaRef,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    table: Table,
    changes: Changes,
    /// How many rows have each key.
    holders: HashMap<Vec<String>, i64>,
    /// Who has written each key in this run.
    owners: HashMap<Vec<String>, usize>,
    writers: usize,
    ended_ticks: usize,
    observer: Option<Observer>,
}

impl Folding {
    pub fn new(schema: SchemaRef) -> Self {
        Self { schema, state: Arc::default() }
    }

    pub fn observe(&self, observer: Option<Observer>) {
        self.state.lock().observer = observer;
    }

    pub fn table(&self) -> Table {
        self.state.lock().table.clone()
    }
}

#[async_trait]
impl Sink for Folding {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn describe(&self) -> String {
        "a table in memory".into()
    }

    fn accepts(&self, _: &Changes) -> Result<()> {
        Ok(())
    }

    async fn inspect(&self, _: &str) -> Result<Option<Target>> {
        Ok(None)
    }

    async fn open(&self, request: &WriteRequest) -> Result<Vec<Box<dyn SinkWriter>>> {
        let mut state = self.state.lock();
        (state.changes, state.writers) = (request.changes.clone(), request.writers);
        (state.owners, state.ended_ticks) = (HashMap::new(), 0);
        let writer = |index| Box::new(Writer { index, sink: self.clone() }) as _;
        Ok((0..request.writers).map(writer).collect())
    }

    async fn commit(&self, _: &Commit) -> Result<()> {
        Ok(())
    }
}

struct Writer {
    index: usize,
    sink: Folding,
}

impl State {
    fn apply(&mut self, row: Vec<String>, weight: i64, writer: usize) -> Result<(), &'static str> {
        let key = match &self.changes {
            Changes::Appends => return Err("is a change, but the result only appends"),
            Changes::Keyed(key) => key.iter().map(|it| row[*it].clone()).collect(),
            Changes::Unkeyed => row.clone(),
        };
        let copies = self.table.remove(&row).unwrap_or(0) + weight;
        self.table.extend((copies != 0).then_some((row, copies)));
        let holders = self.holders.entry(key.clone()).or_default();
        *holders += weight;
        match () {
            _ if weight == 0 => Err("has no weight"),
            _ if copies < 0 => Err("goes, but wasn't there"),
            _ if *holders > 1 && self.changes != Changes::Unkeyed => Err("has another row's key"),
            _ if *self.owners.entry(key).or_insert(writer) != writer => {
                Err("has a key that another writer has had")
            }
            _ => Ok(()),
        }
    }
}

impl SinkWriter for Writer {
    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        let mut state = self.sink.state.lock();
        if state.changes != Changes::Appends {
            return Err(Error::internal("a result that changes has rows without weights"));
        }
        texts(rows)?.into_iter().for_each(|row| *state.table.entry(row).or_default() += 1);
        Ok(())
    }

    fn change(&mut self, rows: &RecordBatch, weights: &[i64]) -> Result<()> {
        let mut state = self.sink.state.lock();
        texts(rows)?.into_iter().zip_eq(weights).try_for_each(|(row, weight)| {
            state.apply(row.clone(), *weight, self.index).map_err(|fault| {
                let (row, changes) = (row.join(", "), &state.changes);
                Error::internal(format!("a row {fault}: {weight:+} ({row}), of {changes:?}"))
            })
        })
    }

    fn end_tick(&mut self) -> Result<()> {
        let state = &mut *self.sink.state.lock();
        state.ended_ticks += 1;
        if let Some(observer) = &mut state.observer
            && state.ended_ticks.is_multiple_of(state.writers)
        {
            observer(&state.table);
        }
        Ok(())
    }
}
