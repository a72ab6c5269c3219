//! Runs a query on the tables in memory, as a batch or as a stream. One bench serves many cases.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::LogicalPlan;
use freshet_config::OnError;
use freshet_core::connector::Surroundings;
use freshet_core::database::{Owner, Wishes};
use freshet_core::sink::{Sink, WriteRequest};
use freshet_core::time::Clock;
use freshet_core::{Error, Result, Secrets};
use freshet_engine::{Job, Monitor, Output, Plan, PlanOptions, Write};
use freshet_eval::RejectPolicy;
use freshet_query::{Checked, Compiled, Quarantine, Resources};
use freshet_sql::parse::{self, Name, Statement};
use freshet_sql::{Planner, Relation, Relations};
use freshet_state::{Checkpoints, Manifest};
use freshet_store::Stores;
use object_store::memory::InMemory;
use tempfile::TempDir;
use tokio::runtime::Handle;

use super::input::{TABLES, declaration};
use super::sink::{Folding, Table, texts};
use super::source::Log;

const TARGET: &str = "result";

pub struct Bench {
    planner: Planner,
    runtime: Handle,
    folder: TempDir,
    /// Each mode has its own tables, so that neither's reading moves the other's.
    streamed: Tables,
    batched: Tables,
}

struct Tables {
    all: BTreeMap<&'static str, (Log, Relation)>,
    /// Those that the last query named.
    named: RefCell<BTreeSet<&'static str>>,
}

pub type Logs = BTreeMap<&'static str, Log>;

pub struct Batch {
    compiled: Compiled,
    pub logs: Logs,
}

pub struct Stream {
    plan: Plan,
    schema: SchemaRef,
    /// Those that the plan still reads.
    pub logs: Logs,
}

/// All that lasts from one run of a stream to the next.
pub struct Pipeline<'a> {
    plan: &'a Plan,
    pub sink: Folding,
    checkpoints: Checkpoints,
}

/// What may differ from one run to the next.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub parallelism: usize,
    pub memory: usize,
    pub checkpoint_interval: Duration,
    pub block_rows: usize,
}

/// It stands still, so no partition becomes idle.
fn clock() -> Clock {
    Clock::new(|| 0)
}

fn policy() -> RejectPolicy {
    RejectPolicy { pipeline: TARGET.into(), on_error: OnError::Fail, clock: clock(), seen: None }
}

impl Tables {
    fn new(planner: &Planner) -> Result<Self> {
        let mut all = BTreeMap::new();
        for (name, kind) in TABLES {
            let (log, declared) = (Log::new(kind), parse::script(&declaration(name, kind))?);
            let Statement::CreateTable(table) = &declared[0].statement else { unreachable!() };
            let source =
                planner.source_table(table, Default::default(), ("log", &log), false, None)?;
            all.insert(name, (log, Relation::Table(source)));
        }
        Ok(Self { all, named: RefCell::default() })
    }

    fn bind(&self, planner: &Planner, sql: &str) -> Result<(LogicalPlan, Logs)> {
        self.named.take();
        let Statement::Query(query) = parse::script(sql)?.remove(0).statement else {
            return Err(Error::invalid("this is no query"));
        };
        let plan = planner.query(&query, self)?;
        Ok((plan, self.named.take().into_iter().map(|it| (it, self.all[it].0.clone())).collect()))
    }
}

impl Batch {
    /// The answer over the first `pieces`.
    pub fn answer(&self, pieces: usize) -> Result<Table> {
        for log in self.logs.values() {
            log.configure(usize::MAX, true);
            log.show(pieces);
        }
        let mut table = Table::new();
        for batch in self.compiled.start()? {
            texts(&batch?)?.into_iter().for_each(|row| *table.entry(row).or_default() += 1);
        }
        Ok(table)
    }
}

impl Bench {
    pub fn new(runtime: Handle) -> Result<Self> {
        let planner = Planner::with_clock(clock())?;
        let (streamed, batched) = (Tables::new(&planner)?, Tables::new(&planner)?);
        Ok(Self { planner, runtime, folder: TempDir::new()?, streamed, batched })
    }

    pub fn batch(&self, sql: &str) -> Result<Batch> {
        let ((query, logs), runtime) =
            (self.batched.bind(&self.planner, sql)?, self.runtime.clone());
        let no_rejects = Arc::new(Folding::new(query.schema().inner().clone()));
        let quarantine = Quarantine::new(policy(), Some(no_rejects), runtime.clone());
        let resources = Resources {
            fleet: None,
            bytes_per_worker: 0,
            spill: freshet_query::Spill::Anywhere,
            parallelism: 1,
            memory: 1 << 30,
            budget: None,
            runtime,
            cancel: Default::default(),
        };
        let compiled =
            Compiled::new(&self.planner, query, &Checked::new(), &resources, &quarantine)?;
        Ok(Batch { compiled, logs })
    }

    /// Plans for an input that `is_bounded`, or that isn't known to end.
    pub fn stream(&self, sql: &str, is_bounded: bool) -> Result<Stream> {
        let (query, mut logs) = self.streamed.bind(&self.planner, sql)?;
        logs.values().for_each(|it| it.configure(1, is_bounded));
        let schema = Arc::new(self.planner.columns(&query)?);
        let write = Write {
            name: TARGET.into(),
            query,
            sink: Arc::new(Folding::new(schema.clone())),
            is_stored: true,
            span: None,
            fingerprint: String::new(),
        };
        let plan = Plan::new(&self.planner, &[write], PlanOptions::default())?;
        logs.retain(|name, _| plan.columns_read().contains_key(*name));
        Ok(Stream { plan, schema, logs })
    }

    pub fn pipeline<'a>(&self, stream: &'a Stream) -> Result<Pipeline<'a>> {
        let (plan, sink) = (&stream.plan, Folding::new(stream.schema.clone()));
        let around = Surroundings::new(
            self.folder.path().into(),
            Secrets::new(|_| None),
            self.runtime.clone(),
        );
        let stores = Stores::new(around, Vec::new()).with_layer(|_| Arc::new(InMemory::new()));
        Ok(Pipeline { plan, sink, checkpoints: Checkpoints::new(stores.open("checkpoints")?) })
    }

    /// Goes on from the last checkpoint, until the input ends or `monitor` is told to stop.
    pub fn run(&self, pipeline: &Pipeline, settings: Settings, monitor: &Monitor) -> Result<()> {
        let Pipeline { plan, sink, checkpoints } = pipeline;
        let (manifest, writers) = self.runtime.block_on(async {
            let last = checkpoints.latest().await?.unwrap_or_default();
            let manifest = Manifest { sequence: last.sequence + 1, ..last };
            checkpoints.publish(&manifest).await?;
            let (changes, writers) = (plan.changes()[0].clone(), settings.parallelism);
            let request = WriteRequest { changes, writers, ..WriteRequest::default() };
            Ok::<_, Error>((manifest, sink.open(&request).await?))
        })?;
        let job = Job {
            plan,
            outputs: vec![Output { name: TARGET.into(), sink: Arc::new(sink.clone()), writers }],
            rejects: None,
            crew: None,
            may_owe: false,
            view: None,
            sinks: BTreeMap::new(),
            policy: policy(),
            checkpoints: checkpoints.clone(),
            manifest,
            parallelism: settings.parallelism,
            checkpoint_interval: settings.checkpoint_interval,
            checkpoint_timeout: None,
            state_memory: settings.memory,
            pool: None,
            replays: Vec::new(),
            spill_folder: self.folder.path().into(),
            is_preview: false,
            mirror_memory: 0,
            owner: Arc::new(Unasked),
            until_caught_up: false,
            runtime: self.runtime.clone(),
        };
        freshet_engine::run(job, monitor)?;
        match monitor.progress().totals {
            totals if totals.late + totals.rejected == 0 => Ok(()),
            totals => Err(Error::failed(format!("rows were left out: {totals:?}"))),
        }
    }
}

/// No generated query reads a database.
struct Unasked;

impl Owner for Unasked {
    fn confirm(&self) -> Result<()> {
        unreachable!()
    }

    fn wishes(&self) -> Result<Wishes> {
        unreachable!()
    }
}

impl Relations for Tables {
    fn find(&self, name: &Name) -> Result<Relation> {
        let found = name.bare().and_then(|it| self.all.get_key_value(it));
        let (name, (_, relation)) =
            found.ok_or_else(|| Error::invalid(format!("there is no table {name}")))?;
        self.named.borrow_mut().insert(name);
        Ok(relation.clone())
    }

    fn file(&self, path: &str) -> Result<Relation> {
        Err(Error::invalid(format!("there is no file {path}")))
    }
}
