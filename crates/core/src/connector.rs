//! A connector is a kind of system, a connection is one such system, and a table says what is
//! wanted from it. All calls here may block, so none is made on an async task.

use std::any::Any;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use schemars::Schema;

use crate::database::Database;
use crate::options::Options;
use crate::sink::{Sink, SinkWriter};
use crate::source::Source;
use crate::{Confinement, Error, Result, Secrets};

/// What a connector may know of the process around it.
#[derive(Clone, Debug)]
pub struct Surroundings {
    /// What relative paths start from.
    pub working_dir: PathBuf,
    pub confinement: Confinement,
    pub secrets: Secrets,
    /// Where I/O runs.
    pub runtime: tokio::runtime::Handle,
}

impl Surroundings {
    /// With all of the machine's files in reach.
    pub fn new(working_dir: PathBuf, secrets: Secrets, runtime: tokio::runtime::Handle) -> Self {
        Self { working_dir, confinement: Confinement::default(), secrets, runtime }
    }

    /// Where the file is that an option names, unless it is out of reach.
    pub fn path(&self, file: &str) -> Result<PathBuf> {
        let path = self.working_dir.join(self.secrets.expand(file)?);
        self.confinement.check(&path).map(|()| path)
    }

    /// Reads that file.
    pub fn read(&self, option: &str, file: &str) -> Result<Vec<u8>> {
        std::fs::read(self.path(file)?)
            .map_err(|it| Error::invalid(format!("option `{option}`: {file} can't be read: {it}")))
    }
}

pub trait Connector: Send + Sync {
    /// The word after `TYPE`.
    fn kind(&self) -> &'static str;

    /// The JSON Schema of a connection's options.
    fn connection_options(&self) -> Schema;

    /// The JSON Schema of a table's options.
    fn table_options(&self) -> Schema;

    /// Checks the options. It reaches no system, and resolves no secret until one is needed.
    fn connect(&self, options: &Options, around: &Surroundings) -> Result<Arc<dyn Connection>>;
}

/// A table, as its declaration describes it to a connection.
#[derive(Clone, Debug, Default)]
pub struct TableRequest {
    /// The name of its connection.
    pub connection: String,
    /// The stored columns; without them, they are inferred.
    pub columns: Option<SchemaRef>,
    /// The keys of its `METADATA FROM 'key'` columns.
    pub metadata: Vec<String>,
    /// The names in its `PRIMARY KEY`, as written. Some may not be of stored columns.
    pub key: Vec<String>,
    /// Its `WITH` options, less those that every table has.
    pub options: Options,
}

pub trait Connection: Any + Send + Sync {
    /// The table as something to read, or an error that says why it can't be read.
    fn source(&self, table: &TableRequest) -> Result<Arc<dyn Source>>;

    /// The table as something to write, or an error that says why it can't be written.
    fn sink(&self, columns: SchemaRef, options: &Options) -> Result<Arc<dyn Sink>>;

    /// Set if a table with these options can only be written, to whether they are right.
    fn check_outlet(&self, _options: &Options) -> Option<Result<()>> {
        None
    }

    /// The sink of a table that is `PARTITIONED BY` some columns, each after its transform.
    fn partitioned_sink(
        &self,
        _columns: SchemaRef,
        _by: &[(&str, &str)],
        _options: &Options,
    ) -> Result<Arc<dyn Sink>> {
        Err(Error::invalid("only a lake table, or one of files, is partitioned"))
    }

    /// Writes one file, which appears once the writer has been prepared.
    fn export(
        &self,
        _path: &str,
        _columns: SchemaRef,
        _options: &Options,
    ) -> Result<Box<dyn SinkWriter>> {
        Err(Error::invalid("this connection holds no files"))
    }

    /// Whether its tables have no end, unless they say `follow = false`. A test's stand-in is then the same.
    fn is_endless(&self) -> bool {
        false
    }

    /// Reaches the system, and says in a line what it found there.
    fn test(&self) -> Result<String> {
        Ok("it is built in".into())
    }

    /// The connection as a catalog, if it has tables of its own. One of those is read and written
    /// like a declared table with the option `table`.
    fn database(&self) -> Option<Arc<dyn Database>> {
        None
    }

    /// The connection as something that answers single requests, if it is a web service.
    fn service(&self) -> Option<Arc<dyn Service>> {
        None
    }
}

#[async_trait::async_trait]
pub trait Service: Send + Sync {
    /// Sends it once, and gives the reply whatever its status. The request may have arrived only if an error is `Unavailable`.
    async fn call(&self, request: ServiceRequest) -> Result<ServiceReply>;
}

pub struct ServiceRequest {
    pub method: String,
    /// What follows the connection's URL. Each part stays text, whatever it holds.
    pub path: Vec<String>,
    pub idempotency_key: Option<String>,
    pub json: Vec<u8>,
    pub timeout: std::time::Duration,
}

pub struct ServiceReply {
    pub status: u16,
    pub body: Vec<u8>,
    /// The start of the body, without any credential that it repeats.
    pub shown: String,
}
