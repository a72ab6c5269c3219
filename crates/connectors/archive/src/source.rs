//! A table of an archive, and the list of its positions.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};
use arrow::datatypes::SchemaRef;
use freshet_core::connector::TableRequest;
use freshet_core::database::{Database, Followed, TableId};
use freshet_core::source::{Block, Partition, PartitionReader, ReadRequest, Source, Watcher};
use freshet_core::time::UTC;
use freshet_core::{Cause, Error, Result, did_you_mean, options};
use freshet_live::{Position, block_of};
use freshet_store::Store;
use itertools::Itertools;
use tokio::runtime::Handle;

use crate::connection::{Archives, TableOptions, table_id};
use crate::manifest::{Entry, Manifest};
use crate::replay::Replay;

const POSITIONS: &str = "$positions";

#[derive(Clone)]
struct Table {
    name: Arc<str>,
    schema: SchemaRef,
    /// Where the rows have the schema's columns.
    columns: Vec<usize>,
    rows: Rows,
    followed: Result<Followed>,
    runtime: Handle,
}

#[derive(Clone)]
enum Rows {
    Archived(Store, Arc<[Entry]>),
    Listed(RecordBatch),
}

pub fn chain(manifest: &Manifest, to: Option<Position>) -> Result<&[Entry]> {
    manifest.chain(to).ok_or_else(|| {
        Error::invalid(format!(
            "option `position`: the archive doesn't have {}",
            to.unwrap_or_default()
        ))
        .with_help(format!("its table \"…{POSITIONS}\" lists those that it has"))
    })
}

pub fn open(archives: &Archives, request: &TableRequest) -> Result<Arc<dyn Source>> {
    let (own, runtime) =
        (options::parse::<TableOptions>(&request.options)?, archives.around.runtime.clone());
    if !request.metadata.is_empty() || !request.key.is_empty() {
        return Err(Error::invalid("an archive's table has its own key, and no metadata columns"));
    } else if own.position.is_some() && own.follow == Some(true) {
        return Err(Error::invalid("option `follow`: a table at one position can't be followed"));
    }
    let named = table_id(&own.table)?;
    let id = TableId {
        name: named.name.strip_suffix(POSITIONS).unwrap_or(&named.name).into(),
        ..named.clone()
    };
    let folder = archives.folder(&id)?;
    let manifest = runtime.block_on(Manifest::read(&folder))?.ok_or_else(|| {
        let help = did_you_mean(
            &id.to_string(),
            archives.tables().unwrap_or_default().iter().map(TableId::to_string),
        );
        Error::invalid(format!("there is no archive at {}", folder.location()))
            .or_help(help)
            .because(Cause::Missing)
    })?;
    let (all, key, rows) = match chain(&manifest, own.position)? {
        chain
            if id == named
                && let Some(layout) = chain[0].layout() =>
        {
            (layout.schema.clone(), layout.key.clone(), Rows::Archived(folder, chain.into()))
        }
        _ => positions(&manifest).map(|it| (it.schema(), None, Rows::Listed(it)))?,
    };
    let names = || all.fields().iter().map(|it| it.name());
    let find = |name: &String| {
        let found = names()
            .position(|it| it == name)
            .or_else(|| names().position(|it| it.eq_ignore_ascii_case(name)));
        found.ok_or_else(|| {
            Error::invalid(format!("{id} has no column `{name}`"))
                .or_help(did_you_mean(name, names()))
        })
    };
    let columns: Vec<_> = request
        .columns
        .as_ref()
        .unwrap_or(&all)
        .fields()
        .iter()
        .map(|it| find(it.name()))
        .try_collect()?;
    let key = key
        .and_then(|it| it.iter().map(|own| columns.iter().position(|it| it == own)).collect())
        .unwrap_or_default();
    let followed = match rows {
        Rows::Listed(_) => Err(Error::invalid("a pipeline can't read an archive's positions")),
        Rows::Archived(..) => Ok(Followed {
            connection: request.connection.clone(),
            database: Arc::new(archives.clone()),
            table: id,
            options: request.options.clone(),
            key,
        }),
    };
    Ok(Arc::new(Table {
        name: named.to_string().into(),
        schema: all.project(&columns)?.into(),
        columns,
        rows,
        followed,
        runtime,
    }))
}

fn positions(manifest: &Manifest) -> Result<RecordBatch> {
    let all = || manifest.entries.iter();
    let texts = |of: fn(&Entry) -> String| {
        Arc::new(StringArray::from_iter_values(all().map(of))) as ArrayRef
    };
    let numbers = |of: fn(&Entry) -> u64| {
        Arc::new(Int64Array::from_iter_values(all().map(|it| of(it) as i64))) as ArrayRef
    };
    Ok(RecordBatch::try_from_iter([
        ("position", texts(|it| it.position.to_string())),
        ("kind", texts(|it| it.layout().map_or("diff", |_| "snapshot").into())),
        (
            "archived_at",
            Arc::new(
                TimestampMicrosecondArray::from_iter_values(
                    all().map(|it| it.time.timestamp_micros()),
                )
                .with_timezone(UTC),
            ),
        ),
        ("rows", numbers(Entry::rows)),
        ("bytes", numbers(|it| it.files.iter().fold(0, |sum, it| sum.saturating_add(it.bytes)))),
        ("metadata", texts(|it| serde_json::to_string(&it.metadata).unwrap_or_default())),
    ])?)
}

impl Source for Table {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn followed(&self) -> Option<Result<Followed>> {
        Some(self.followed.clone())
    }

    fn describe(&self) -> String {
        format!("the archive of {}", self.name)
    }

    fn is_bounded(&self) -> bool {
        true
    }

    fn list(&self) -> Result<Vec<Partition>> {
        Ok(vec![Partition {
            key: self.name.clone(),
            version: Arc::default(),
            bytes: 0,
            modified: 0,
        }])
    }

    fn watch(&self, _: &[Partition], _: Watcher) -> Result<Box<dyn Send>> {
        Err(Error::internal("an archive is followed through its journal"))
    }

    fn open(&self, _: &Partition, request: &ReadRequest) -> Box<dyn PartitionReader> {
        let columns = request.columns.iter().map(|it| self.columns[*it]).collect();
        Box::new(Reader { table: Self { columns, ..self.clone() }, replay: None, has_begun: false })
    }

    fn still_has(&self, _: &str) -> Result<bool> {
        Ok(true)
    }
}

struct Reader {
    table: Table,
    replay: Option<Replay>,
    has_begun: bool,
}

impl PartitionReader for Reader {
    fn next(&mut self) -> Result<Option<Block>> {
        let (Table { name, columns, rows, runtime, .. }, mut listed) = (&self.table, None);
        match rows {
            _ if std::mem::replace(&mut self.has_begun, true) => {}
            Rows::Archived(folder, chain) => {
                self.replay = Some(runtime.block_on(Replay::new(folder, chain))?)
            }
            Rows::Listed(rows) => listed = Some(rows.clone()),
        }
        let rows = self.replay.as_mut().map_or(Ok(listed), |it| runtime.block_on(it.next()))?;
        Ok(rows
            .map(|it| it.project(columns))
            .transpose()?
            .map(|rows| block_of(name.clone(), || Ok(rows))))
    }

    fn bytes_done(&self) -> u64 {
        0
    }
}
