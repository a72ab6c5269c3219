//! The entry function.

use std::path::PathBuf;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use freshet_config::Config;
use freshet_core::{Error, Result};
use freshet_engine::Ending;
use freshet_state::Totals;
use tokio_util::sync::CancellationToken;

use crate::pipeline::{self, Pipeline, Run};
use crate::{Freshet, Steering, Verdict, batch, inspect, mirror, testing};

/// Who asks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Principal {
    /// Whoever started this process, and so can reach its files anyway.
    Local,
}

#[derive(Clone, Debug)]
pub struct Script {
    pub text: String,
    /// What a file declares lasts for that script. What comes from elsewhere is stored.
    pub file: Option<PathBuf>,
}

impl Script {
    pub fn read(path: PathBuf) -> Result<Self> {
        let limit = freshet_sql::parse::MAX_SCRIPT_BYTES as u64 + 1;
        let read = |file| Self::read_text(std::io::Read::take(file, limit));
        let text = std::fs::File::open(&path).and_then(read);
        Ok(Self {
            text: text.map_err(|it| Error::invalid(it).context(path.display()))?,
            file: Some(path),
        })
    }

    /// Reads UTF-8, or what a byte order mark says.
    pub fn read_text(input: impl std::io::Read) -> std::io::Result<String> {
        std::io::read_to_string(
            encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(input),
        )
    }

    /// The file's stem.
    pub fn name(&self) -> Option<String> {
        Some(self.file.as_ref()?.file_stem()?.to_string_lossy().into_owned())
    }
}

pub enum Request<'a> {
    /// Runs each statement once.
    Sql {
        script: &'a Script,
        cancel: CancellationToken,
    },
    /// Runs a script as a pipeline.
    Run(Run<'a>),
    /// Checks a script as a pipeline, and touches nothing.
    Explain(&'a Script),
    /// Runs the tests of a file whose names contain `filter`, each in a data directory of its own.
    Test {
        file: &'a Script,
        filter: &'a str,
    },
    ListPipelines,
    PipelineStatus(&'a str),
    ResetPipeline {
        name: &'a str,
        keep_rows: bool,
    },
    /// Unless it is forced, what the pipeline created on servers must be dropped first.
    DropPipeline {
        name: &'a str,
        force: bool,
    },
    /// Where each of a pipeline's mirrored tables stands.
    PipelineTables(&'a str),
    SteerTables {
        pipeline: &'a str,
        tables: &'a [String],
        how: Steering,
    },
    /// Compares a pipeline's mirrors with their tables; without names, all of them.
    Verify {
        pipeline: &'a str,
        tables: &'a [String],
    },
    /// The names of tables, columns and functions, to complete with.
    Names,
}

/// Where a request's answers go.
pub trait Reply {
    fn rows(
        &mut self,
        schema: SchemaRef,
        batches: &mut dyn Iterator<Item = Result<RecordBatch>>,
    ) -> Result<()>;

    fn text(&mut self, text: &str) -> Result<()>;

    /// A pipeline is about to run. If it `prints`, it may write to standard output.
    fn starting(&mut self, _is_resumed: bool, _prints: bool) {}

    /// What a pipeline or a script did, and how a pipeline ended if it ended well.
    fn summary(&mut self, _totals: Totals, _ending: Option<Ending>) {}

    /// How a test went.
    fn verdict(&mut self, _verdict: Verdict) -> Result<()> {
        Ok(())
    }
}

pub struct Session<'a> {
    freshet: &'a Freshet,
    principal: Principal,
    /// With what `SET` has changed.
    config: Config,
}

impl<'a> Session<'a> {
    pub fn new(freshet: &'a Freshet, principal: Principal) -> Self {
        Self { freshet, principal, config: freshet.config.clone() }
    }

    pub fn execute(&mut self, request: Request, reply: &mut dyn Reply) -> Result<()> {
        // The only principal may do anything. A new one won't compile until it is dealt with here.
        let Principal::Local = self.principal;
        let freshet = self.freshet;
        let bind = |script| Pipeline::bind(freshet, &self.config, script, freshet.around.clone());
        match request {
            Request::Sql { script, cancel } => {
                batch::run(freshet, &mut self.config, script, cancel, reply)
            }
            Request::Run(run) => bind(run.script)?.pinned(&run, &self.config).run(&run, reply),
            Request::Explain(script) => reply.text(&bind(script)?.explain()?),
            Request::Test { file, filter } => {
                testing::run(freshet, &self.config, file, filter, reply)
            }
            Request::ListPipelines => inspect::send(pipeline::list(freshet, None)?, reply),
            Request::PipelineStatus(name) => {
                inspect::send(pipeline::list(freshet, Some(name))?, reply)
            }
            Request::ResetPipeline { name, keep_rows } => pipeline::reset(freshet, name, keep_rows),
            Request::DropPipeline { name, force } => pipeline::drop(freshet, name, force),
            Request::PipelineTables(name) => inspect::send(mirror::tables(freshet, name)?, reply),
            Request::SteerTables { pipeline, tables, how } => {
                mirror::steer(freshet, pipeline, tables, how)
            }
            Request::Verify { pipeline, tables } => {
                mirror::verify(freshet, pipeline, tables, reply)
            }
            Request::Names => inspect::send(inspect::names(freshet)?, reply),
        }
    }
}
