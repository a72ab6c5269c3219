//! A table as a source: the rows of one snapshot, and then how each later one differs from the last.
//!
//! The table is one partition. Its rows are images, with a mark on those that go, unless it is read as
//! one that only grows.

mod difference;
mod reader;

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use freshet_core::connector::{Connection, TableRequest};
use freshet_core::options::{self, Options, Period};
use freshet_core::sink::Sink;
use freshet_core::source::{LogColumns, Partition, PartitionReader, ReadRequest, Source, Watcher};
use freshet_core::{Cause, Error, ErrorKind, Result, did_you_mean};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_util::task::AbortOnDropHandle;

use self::reader::Reader;
use crate::evolution::promotes;
use crate::types::Numbering;
use crate::{Lake, Table, TableName};

const MIN_POLL_INTERVAL: Period = Period(Duration::from_millis(10));

/// A lake table as a source.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct SourceOptions {
    /// `namespace.table`.
    pub table: String,
    /// The table only ever gains rows. It then needs no state and may have a watermark, and a row that
    /// goes is an error.
    #[serde(default)]
    pub append_only: bool,
    /// Read only the changes after this snapshot or tag, or after the `latest`.
    pub start: Option<Version>,
    /// Read only the rows of this snapshot, tag or branch, or of the `latest`, and end.
    pub version: Option<Version>,
    /// The pause between looks for a new snapshot. By default one second.
    pub poll_interval: Option<Period>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Version {
    Snapshot(i64),
    Named(String),
}

impl Version {
    fn of(&self, table: &Table) -> Result<Option<i64>> {
        let found = match self {
            Self::Named(name) if name == "latest" => table.clone(),
            Self::Named(name) => table.at_version(name)?,
            Self::Snapshot(id) => table.at(*id, false)?,
        };
        Ok(found.metadata().current_snapshot_id())
    }
}

#[derive(Clone)]
struct TableSource {
    lake: Lake,
    name: TableName,
    options: SourceOptions,
    /// Those of its stored columns.
    ids: Vec<i32>,
    log: LogColumns,
    columns: SchemaRef,
}

impl Connection for Lake {
    fn source(&self, request: &TableRequest) -> Result<Arc<dyn Source>> {
        let options: SourceOptions = options::parse(&request.options)?;
        let problem = match &options {
            _ if !request.metadata.is_empty() => "a lake table has no metadata columns",
            it if it.version.is_some()
                && (it.start.is_some() || it.poll_interval.is_some() || it.append_only) =>
            {
                "option `version` reads one snapshot, so `start`, `poll_interval` and `append_only` don't apply"
            }
            it if it.poll_interval.is_some_and(|it| it < MIN_POLL_INTERVAL) => {
                "option `poll_interval` must be at least 10ms"
            }
            _ => "",
        };
        if !problem.is_empty() {
            return Err(Error::invalid(problem));
        }
        let name = TableName::parse(&options.table).within(&self.name);
        let table = self.files.stores().runtime().block_on(self.table(&name))?;
        let table = table.ok_or_else(|| {
            Error::invalid(format!("option `table`: there is no {name}")).because(Cause::Missing)
        })?;
        let (own, fields) =
            (table.schema(), table.metadata().current_schema().as_struct().fields());
        let mut columns = request.columns.as_ref().unwrap_or(&own).fields().to_vec();
        let id = |column: &FieldRef| {
            let names = || own.fields().iter().map(|it| it.name());
            let at = names()
                .position(|it| it == column.name())
                .or_else(|| names().position(|it| it.eq_ignore_ascii_case(column.name())));
            let at = at.ok_or_else(|| {
                Error::invalid(format!("{name} has no column `{}`", column.name()))
                    .or_help(did_you_mean(column.name(), names()))
            })?;
            let declared =
                || Numbering { last_id: 0 }.column(column).map(|it| it.field_type.clone());
            let fits =
                |it: Box<_>| it == fields[at].field_type || promotes(&fields[at].field_type, &it);
            match column.data_type().equals_datatype(own.field(at).data_type())
                || declared().is_ok_and(fits)
            {
                true => Ok(fields[at].id),
                false => Err(Error::invalid(format!(
                    "the column `{}` is {} in {name}",
                    column.name(),
                    fields[at].field_type
                ))
                .with_help("declare it with that type, or leave out all columns")),
            }
        };
        let ids = columns.iter().map(id).collect::<Result<_>>()?;
        let has_deletes = !options.append_only && options.version.is_none();
        let log = LogColumns { has_deletes, order: usize::from(!request.key.is_empty()) };
        columns
            .extend(has_deletes.then(|| Field::new("is deleted", DataType::Boolean, false).into()));
        columns.extend((log.order > 0).then(|| Field::new("order", DataType::Int64, false).into()));
        Ok(Arc::new(TableSource {
            lake: self.clone(),
            name,
            options,
            ids,
            log,
            columns: Schema::new(columns).into(),
        }))
    }

    fn sink(&self, _: SchemaRef, _: &Options) -> Result<Arc<dyn Sink>> {
        Err(Error::invalid("a catalog's table is written under its own name")
            .with_help(format!("write `{}.namespace.table`, with no `connection`", self.name)))
    }

    fn test(&self) -> Result<String> {
        let tables = self.files.stores().runtime().block_on(self.probe())?;
        Ok(format!("the catalog has {} tables", tables.len()))
    }
}

impl TableSource {
    async fn table(&self) -> Result<Table> {
        self.lake
            .table(&self.name)
            .await?
            .ok_or_else(|| Error::failed(format!("{} was dropped", self.name)))
    }

    async fn partition(&self) -> Result<Partition> {
        let table = self.table().await?;
        let metadata = table.metadata();
        let version = format!("{} {:?}", metadata.uuid(), metadata.current_snapshot_id()).into();
        Ok(Partition {
            key: self.name.to_string().into(),
            version,
            bytes: 0,
            modified: metadata.last_updated_ms().saturating_mul(1000),
        })
    }

    fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.lake.files.stores().runtime().block_on(future)
    }
}

impl Source for TableSource {
    fn schema(&self) -> SchemaRef {
        self.columns.clone()
    }

    fn log_columns(&self) -> LogColumns {
        self.log
    }

    fn is_log_exact(&self) -> bool {
        self.options.start.is_none()
    }

    fn describe(&self) -> String {
        let what = match &self.options {
            it if it.version.is_some() => "one snapshot",
            it if it.append_only => "the appended rows",
            _ => "the rows and changes",
        };
        format!("{what} of the Iceberg table {}", self.name)
    }

    fn is_bounded(&self) -> bool {
        self.options.version.is_some()
    }

    fn list(&self) -> Result<Vec<Partition>> {
        self.wait(self.partition()).map(|it| vec![it])
    }

    fn watch(&self, known: &[Partition], changed: Watcher) -> Result<Box<dyn Send>> {
        let (source, mut last) = (self.clone(), known.first().map(|it| it.version.clone()));
        let pause = self.options.poll_interval.map_or(Duration::from_secs(1), |it| it.0);
        let watching = self.lake.files.stores().runtime().spawn(async move {
            loop {
                tokio::time::sleep(pause).await;
                match source.partition().await {
                    Ok(now) if last.replace(now.version.clone()).as_ref() == Some(&now.version) => {
                    }
                    Ok(now) => changed(Ok(now)),
                    Err(error) if error.kind() == ErrorKind::Unavailable => {
                        tracing::warn!(%error, "could not look for changes")
                    }
                    Err(error) => return changed(Err(error)),
                }
            }
        });
        Ok(Box::new(AbortOnDropHandle::new(watching)))
    }

    fn open(&self, _: &Partition, request: &ReadRequest) -> Box<dyn PartitionReader> {
        Box::new(Reader::new(self.clone(), request.clone()))
    }

    fn still_has(&self, _: &str) -> Result<bool> {
        Ok(self.wait(self.lake.pointer(&self.name))?.is_some())
    }
}
