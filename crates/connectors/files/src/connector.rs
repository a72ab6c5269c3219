//! The `file` and `s3` connections, and the options of their tables.

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use freshet_core::connector::{Connection, Connector, Surroundings, TableRequest};
use freshet_core::options::{self, Options, Period, schema_of};
use freshet_core::sink::Sink;
use freshet_core::source::Source;
use freshet_core::{Error, Result};
use freshet_formats::{Format, TextOptions};
use freshet_store::S3Options;
use schemars::{JsonSchema, Schema};
use serde::Deserialize;

use crate::local::Local;
use crate::s3::Bucket;
use crate::source::Files;
use crate::storage::Storage;

const MIN_POLL_INTERVAL: Period = Period(Duration::from_millis(10));
const FORMATS_NOT_BUILT: [&str; 3] = ["avro", "protobuf", "raw"];

/// A folder on this machine.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct FileOptions {
    /// The folder that tables' paths start from.
    pub root: String,
}

/// A table over files.
#[derive(Deserialize, JsonSchema)]
pub struct FileTableOptions {
    /// A file, a folder (with its subfolders) or a glob, from the connection's root or bucket.
    pub path: String,
    /// By default, from the extension of `path`, or else of the files that it finds.
    pub format: Option<Format>,
    /// Keep watching for new files, and for lines appended to old ones.
    #[serde(default)]
    pub follow: bool,
    /// Under `follow`, the pause between scans for changes that no notification tells of. By
    /// default one second, or longer where a scan is costly.
    pub poll_interval: Option<Period>,
    #[serde(flatten)]
    pub text: TextOptions,
}

impl FileTableOptions {
    fn read(written: &Options) -> Result<Self> {
        let mut written = written.clone();
        if let Some(serde_json::Value::String(format)) = written.get_mut("format") {
            format.make_ascii_lowercase();
            if FORMATS_NOT_BUILT.contains(&format.as_str()) {
                return Err(Error::invalid(format!(
                    "this version can't read the format `{format}`"
                ))
                .with_help("the formats are json, csv, parquet and debezium_json"));
            }
        }
        // A flattened option's mistake would not name it, so those are first read on their own.
        options::take::<TextOptions>(&mut written.clone())?;
        let table: Self = options::parse(&written)?;
        match table.poll_interval {
            _ if table.path.is_empty() => Err(Error::invalid("option `path` is empty")
                .with_help("write `path = '.'` for all that the connection holds")),
            Some(_) if !table.follow => {
                Err(Error::invalid("option `poll_interval` applies only with `follow = true`"))
            }
            Some(interval) if interval < MIN_POLL_INTERVAL => Err(Error::invalid(format!(
                "option `poll_interval` must be at least {MIN_POLL_INTERVAL}"
            ))),
            _ => Ok(table),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct FileConnector;

impl Connector for FileConnector {
    fn kind(&self) -> &'static str {
        "file"
    }

    fn connection_options(&self) -> Schema {
        schema_of::<FileOptions>()
    }

    fn table_options(&self) -> Schema {
        schema_of::<FileTableOptions>()
    }

    fn connect(&self, options: &Options, around: &Surroundings) -> Result<Arc<dyn Connection>> {
        let FileOptions { root } = options::parse(options)?;
        let around = around.clone();
        let open = move || {
            let root = around.working_dir.join(around.secrets.expand(&root)?);
            around.confinement.check(&root)?;
            Ok(Arc::new(Local::new(&root, around.confinement.clone())) as _)
        };
        Ok(Arc::new(FileConnection { kind: self.kind(), open: Arc::new(open) }))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct S3Connector;

impl Connector for S3Connector {
    fn kind(&self) -> &'static str {
        "s3"
    }

    fn connection_options(&self) -> Schema {
        schema_of::<S3Options>()
    }

    fn table_options(&self) -> Schema {
        schema_of::<FileTableOptions>()
    }

    fn connect(&self, options: &Options, around: &Surroundings) -> Result<Arc<dyn Connection>> {
        let options: S3Options = options::parse(options)?;
        options.check()?;
        let around = around.clone();
        let open = move || Ok(Arc::new(Bucket::open(&options, &around)?) as _);
        Ok(Arc::new(FileConnection { kind: self.kind(), open: Arc::new(open) }))
    }
}

/// Resolves a connection's secrets, which waits until a file is needed.
pub(crate) type OpenStorage = Arc<dyn Fn() -> Result<Arc<dyn Storage>> + Send + Sync>;

struct FileConnection {
    kind: &'static str,
    open: OpenStorage,
}

impl Connection for FileConnection {
    fn source(&self, table: &TableRequest) -> Result<Arc<dyn Source>> {
        let options = FileTableOptions::read(&table.options)?;
        Ok(Arc::new(Files::new(self.open.clone(), options, table)?))
    }

    fn test(&self) -> Result<String> {
        (self.open)()?.test()
    }

    fn sink(&self, _: SchemaRef, _: &Options) -> Result<Arc<dyn Sink>> {
        let kind = self.kind;
        Err(Error::invalid(format!(
            "this version can read `{kind}` connections, but not write them"
        ))
        .with_help("write to a `lake` table, or print with `--format` and redirect the output"))
    }
}
