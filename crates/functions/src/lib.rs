//! Users' functions in Python and Rust.
//!
//! Each runs in child processes, which take a batch of arguments and give a result for each row. So one that
//! crashes, hangs or eats memory harms nothing else. An error without a [`Cause`] is the fault of one of the rows,
//! which its caller may look for; any other is not.
//!
//! This crate knows no SQL, and nothing of who may run code.

mod pool;
mod process;
mod python;
mod rust;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Schema};
use freshet_config::{FunctionsSettings, Settings};
use freshet_core::{Cause, Error, ErrorKind, Result};
use freshet_store::Stores;
use serde::{Deserialize, Serialize};

use crate::pool::{Lease, Pool};
use crate::process::{Outcome, Process};

/// How often the same rows are given to another process, when theirs is killed from outside.
const MAX_KILLS: u32 = 8;
/// If so many rows end its process before any has an answer, the rows are not to blame.
const MAX_FATAL_ROWS: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    Python,
    Rust,
}

/// All that says what a function computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Code {
    pub name: String,
    pub language: Language,
    pub body: String,
    /// An aggregate's are lists, each of one group's values.
    #[serde(with = "spelled::all")]
    pub parameters: Vec<DataType>,
    #[serde(with = "spelled")]
    pub returns: DataType,
    pub is_aggregate: bool,
    /// The same arguments may give another result.
    pub is_volatile: bool,
    /// In Python, it takes one row's values.
    pub is_per_row: bool,
    /// In Rust, lines of a manifest.
    pub dependencies: Vec<String>,
}

/// What runs the functions of one process of Freshet.
pub struct Host {
    settings: FunctionsSettings,
    python: String,
    compiler: rust::Compiler,
    pool: Pool,
    is_server: AtomicBool,
}

#[derive(Clone)]
pub struct Function {
    pub code: Arc<Code>,
    /// Differs whenever the code does.
    pub digest: Arc<str>,
    host: Arc<Host>,
    conduct: Arc<Conduct>,
}

/// How a function has done in one statement, or one run.
#[derive(Default)]
struct Conduct {
    /// It is waited for only once. An optimiser would try a call on constants again and again.
    hang: OnceLock<Error>,
    has_answered: AtomicBool,
    /// The rows that have ended its process.
    fatal_rows: AtomicUsize,
}

impl Host {
    /// Starts nothing yet.
    pub fn new(settings: &Settings, stores: Stores) -> Arc<Self> {
        Arc::new(Self {
            settings: settings.functions.clone(),
            python: settings.python.path.clone(),
            compiler: rust::Compiler::new(settings, stores),
            pool: Pool::new(settings.functions.max_processes),
            is_server: false.into(),
        })
    }

    /// From now on, it runs code only if `functions.allow-code` says so.
    pub fn serve(&self) {
        self.is_server.store(true, SeqCst);
    }

    pub fn function(self: &Arc<Self>, code: Code) -> Result<Function> {
        if self.is_server.load(SeqCst) && !self.settings.allow_code {
            return Err(Error::invalid(format!(
                "{} is code in {:?}, which this server doesn't run",
                code.name, code.language
            ))
            .with_help("its operator may set `functions.allow-code = true`")
            .because(Cause::Denied));
        }
        let digest = digest(&[&serde_json::to_string(&code).map_err(Error::internal)?]);
        Ok(Function {
            code: code.into(),
            digest: digest.into(),
            host: self.clone(),
            conduct: Arc::default(),
        })
    }

    /// One that another process has published.
    pub async fn published(self: &Arc<Self>, digest: &str) -> Result<Function> {
        let json = self.compiler.artifacts()?.get(&format!("{digest}.json")).await?;
        self.function(serde_json::from_slice(&json.unwrap_or_default()).map_err(Error::data)?)
    }
}

impl Function {
    /// Builds and loads it. An error of the kind `Invalid` points into its body, if it points anywhere.
    pub fn check(&self) -> Result<()> {
        self.lease().map(drop)
    }

    /// Lets other processes find it by its digest.
    pub async fn publish(&self) -> Result<()> {
        let json = serde_json::to_vec(&self.code).map_err(Error::internal)?;
        self.host
            .compiler
            .artifacts()?
            .create(&format!("{}.json", self.digest), json.into())
            .await
            .map(drop)
    }

    /// Blocks. Each argument has so many rows, and its parameter's type.
    pub fn call(&self, arguments: &[ArrayRef], rows: usize) -> Result<ArrayRef> {
        // A query's other tasks go on meanwhile, as do other queries.
        let called =
            self.conduct.hang.get().cloned().map_or_else(
                || tokio::task::block_in_place(|| self.exchange(arguments, rows)),
                Err,
            );
        if let Err(error) = &called
            && error.cause() == Some(Cause::TimedOut)
        {
            self.conduct.hang.get_or_init(|| error.clone());
        }
        called.map_err(|it| it.context(format!("the function {}", self.code.name)))
    }

    fn exchange(&self, arguments: &[ArrayRef], rows: usize) -> Result<ArrayRef> {
        let (code, timeout) = (&*self.code, self.host.settings.timeout);
        let request = match code.language {
            Language::Python => python::encode(&batch(arguments, rows)?)?,
            Language::Rust => rust::encode(arguments, rows)?,
        };
        let mut kills = 0;
        let reply = loop {
            let mut lease = self.lease().map_err(|it| match it.kind() {
                ErrorKind::Invalid => {
                    it.without_span().with_kind(ErrorKind::Failed).because(Cause::Broken)
                }
                ErrorKind::Unavailable => it.because(Cause::Overloaded),
                _ => it.because(Cause::Broken),
            })?;
            let (outcome, conduct) = (lease.ask(&request), &*self.conduct);
            conduct
                .has_answered
                .fetch_or(matches!(outcome, Outcome::Answered(_) | Outcome::Threw(_)), SeqCst);
            let is_hopeless = || {
                rows == 1
                    && !conduct.has_answered.load(SeqCst)
                    && conduct.fatal_rows.fetch_add(1, SeqCst) >= MAX_FATAL_ROWS
            };
            match outcome {
                Outcome::Answered(reply) => break reply,
                Outcome::Threw(error) => return Err(Error::data(error)),
                Outcome::Hung => {
                    return Err(Error::failed(format!(
                        "it took more than {timeout} over {rows} rows, and was stopped"
                    ))
                    .with_help("if it is only slow, raise `functions.timeout`")
                    .because(Cause::TimedOut));
                }
                Outcome::Died { is_killed: true, .. } if kills < MAX_KILLS => kills += 1,
                Outcome::Died { how, .. } if is_hopeless() => {
                    return Err(Error::failed(format!(
                        "its process ends whatever it is given: {how}"
                    ))
                    .because(Cause::Broken));
                }
                Outcome::Died { how, .. } => {
                    return Err(Error::data(format!("its process has ended: {how}")));
                }
            }
        };
        let results = match code.language {
            Language::Python => python::decode(reply, &code.returns)?,
            Language::Rust => rust::decode(&reply, &code.returns, rows)?,
        };
        match results.len() {
            given if given == rows => Ok(results),
            // Fewer rows at a time would hide that.
            given => Err(Error::failed(format!("it gave {given} values for {rows} rows"))
                .with_help("a function of arrays gives a value for each row; see `per_row` and `CREATE AGGREGATE FUNCTION`")
                .because(Cause::Broken)),
        }
    }

    fn lease(&self) -> Result<Lease<'_>> {
        self.host.pool.lease(&self.digest, self.host.settings.timeout.0, || self.start())
    }

    fn start(&self) -> Result<Process> {
        let (host, code, mut kills) = (&*self.host, &*self.code, 0);
        loop {
            let (command, greeting) = match code.language {
                Language::Python => python::command(&host.python, code)?,
                Language::Rust => (host.compiler.command(code)?, Vec::new()),
            };
            let program = command.get_program().to_string_lossy().into_owned();
            let mut process =
                Process::spawn(&code.name, command, &host.settings).map_err(|error| {
                    let help = (code.language == Language::Python).then(|| python::HELP.to_owned());
                    Error::failed(format!("could not start {program}: {error}")).or_help(help)
                })?;
            match process.ask(&greeting) {
                Outcome::Answered(_) => return Ok(process),
                Outcome::Threw(error) => return Err(python::load_error(&error)),
                Outcome::Died { is_killed: true, .. } if kills < MAX_KILLS => kills += 1,
                Outcome::Died { is_killed: true, how } => {
                    return Err(Error::unavailable(format!(
                        "its processes are ended as they start: {how}"
                    )));
                }
                Outcome::Died { how, .. } => {
                    return Err(Error::failed(format!("{program} has ended as it started: {how}")));
                }
                Outcome::Hung => {
                    return Err(Error::failed(format!(
                        "it took more than {} to load, and was stopped",
                        host.settings.timeout
                    ))
                    .with_help("if it is only slow, raise `functions.timeout`"));
                }
            }
            std::thread::sleep(Duration::from_millis(10 << kills));
        }
    }
}

fn batch(columns: &[ArrayRef], rows: usize) -> Result<RecordBatch> {
    let fields = columns.iter().map(|it| Field::new("", it.data_type().clone(), true));
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(
        Schema::new(Vec::from_iter(fields)).into(),
        columns.into(),
        &options,
    )?)
}

fn digest(parts: &[&str]) -> String {
    hex::encode(
        &ring::digest::digest(&ring::digest::SHA256, parts.join("\0").as_bytes()).as_ref()[..16],
    )
}

/// A type, as Arrow prints it.
mod spelled {
    use arrow::datatypes::DataType;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(own: &DataType, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(own)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<DataType, D::Error> {
        String::deserialize(from)?.parse().map_err(Error::custom)
    }

    pub mod all {
        use super::*;

        pub fn serialize<S: Serializer>(own: &[DataType], to: S) -> Result<S::Ok, S::Error> {
            to.collect_seq(own.iter().map(DataType::to_string))
        }

        pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<DataType>, D::Error> {
            Vec::<String>::deserialize(from)?
                .iter()
                .map(|it| it.parse().map_err(Error::custom))
                .collect()
        }
    }
}
