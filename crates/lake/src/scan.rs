//! Finds the files that a query must read, and how each can be read.
//!
//! Iceberg knows columns by id, and Parquet readers by name. A *plain* file is one where that comes
//! to the same, and no row is deleted: any reader will do. An *indirect* file goes through the
//! `iceberg` crate's reader. What neither would read correctly is refused.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, Fields, SchemaRef};
use freshet_core::{Error, Result};
use freshet_store::Store;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::expr::Predicate;
use iceberg::scan::FileScanTask;
use iceberg::spec::{DataContentType, DataFileFormat};
use parquet::arrow::async_reader::{AsyncFileReader, ParquetObjectReader};
use parquet::arrow::{PARQUET_FIELD_ID_META_KEY, parquet_to_arrow_schema};

use crate::Table;
use crate::io::{CONCURRENCY, explain};
use crate::shape::Layout;
use crate::types::{Form, arrow_schema};

/// Both lists are in the order in which the files were written.
#[derive(Debug, Default)]
pub struct Scan {
    pub plain: Vec<PlainFile>,
    pub indirect: Vec<IndirectFile>,
}

#[derive(Debug)]
pub struct PlainFile {
    /// The file itself is this store's root.
    pub store: Store,
    pub bytes: u64,
    pub rows: u64,
}

/// To be read with [`Table::read`].
#[derive(Clone, Debug)]
pub struct IndirectFile(FileScanTask);

impl Table {
    /// The files that may hold rows for which `filter` is true, to be read for `columns`.
    pub async fn scan(&self, columns: &[usize], filter: Predicate) -> Result<Scan> {
        self.plan(columns, filter).await.map_err(|error| error.context(self.name()))
    }

    async fn plan(&self, columns: &[usize], filter: Predicate) -> Result<Scan> {
        let (table, metadata) = (self.version.iceberg()?, self.metadata());
        let mut scan = table.scan().select_empty();
        // The crate looks names up in the snapshot's schema, where they may mean other columns.
        let schema_id = metadata.current_snapshot().and_then(|it| it.schema_id());
        if schema_id.is_none_or(|id| id == metadata.current_schema_id()) {
            scan = scan.with_filter(filter);
        }
        let tasks = async { scan.build()?.plan_files().await?.try_collect().await };
        let mut tasks: Vec<FileScanTask> = tasks.await.map_err(explain)?;
        tasks.sort_by_cached_key(|task| {
            (
                task.data_sequence_number(),
                task.data_file_path().rsplit('/').next().map(String::from),
            )
        });

        let layout = Layout::of(metadata);
        let wanted = arrow_schema(&layout.schema, Form::InFile)?.project(columns)?.fields;
        let suffix = layout.file_suffix();
        let sorted = stream::iter(tasks).map(|task| async {
            let plain = self.as_plain(&task, &wanted, &suffix).await;
            Ok::<_, Error>((plain.map_err(|error| error.context(task.data_file_path()))?, task))
        });
        let (mut sorted, mut scan) = (sorted.buffered(CONCURRENCY), Scan::default());
        while let Some((plain, task)) = sorted.try_next().await? {
            match plain {
                Some(file) => scan.plain.push(file),
                None => scan.indirect.push(IndirectFile(task)),
            }
        }
        Ok(scan)
    }

    async fn as_plain(
        &self,
        task: &FileScanTask,
        wanted: &Fields,
        own_suffix: &str,
    ) -> Result<Option<PlainFile>> {
        check_readable(task)?;
        let (store, bytes) =
            (self.version.files.open(task.data_file_path())?, task.file_size_in_bytes());
        let by_name = wanted.is_empty()
            || task.data_file_path().ends_with(own_suffix)
            || reads_by_name(wanted, &fields_of(&store, bytes).await?)?;
        let rows = task.record_count().filter(|_| by_name && task.deletes().is_empty());
        Ok(rows.map(|rows| PlainFile { store, bytes, rows }))
    }

    /// The live rows of `files`, in the table's types. It must be called on the runtime.
    pub fn read(
        &self,
        files: &[IndirectFile],
        columns: &[usize],
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let (schema, name) = (self.metadata().current_schema(), self.name().clone());
        let wanted = Arc::new(self.schema().project(columns)?);
        // Rows can't be counted without reading some column.
        let columns = if columns.is_empty() { &[0] } else { columns };
        let ids: Vec<_> = columns.iter().map(|it| schema.as_struct().fields()[*it].id).collect();
        let with_current_schema = |IndirectFile(task): &IndirectFile| {
            FileScanTask::builder()
                .with_data_file_path(task.data_file_path().into())
                .with_data_file_format(task.data_file_format())
                .with_file_size_in_bytes(task.file_size_in_bytes())
                .with_start(task.start())
                .with_length(task.length())
                .with_record_count(task.record_count())
                .with_deletes(task.deletes().to_vec())
                .with_partition(task.partition().cloned())
                .with_partition_spec(task.partition_spec().cloned())
                .with_name_mapping(task.name_mapping().cloned())
                .with_case_sensitive(true)
                .with_schema(schema.clone())
                .with_project_field_ids(ids.clone())
                .build()
        };
        let tasks = stream::iter(files.iter().map(with_current_schema).collect::<Vec<_>>());
        let reader = self.version.iceberg()?.reader_builder().with_batch_size(8192);
        let rows = reader.with_data_file_concurrency_limit(1).build().read(tasks.boxed());
        let rows = rows
            .map_err(explain)?
            .stream()
            .map(move |rows| conform(&rows.map_err(explain)?, &wanted));
        Ok(rows.map_err(move |error| error.context(&name)).boxed())
    }
}

fn check_readable(task: &FileScanTask) -> Result<()> {
    let what = if task.data_file_format() != DataFileFormat::Parquet {
        format!("{} data files", task.data_file_format())
    } else if task.key_metadata().is_some() {
        "encrypted files".into()
    } else if task.deletes().iter().any(|it| it.file_type == DataContentType::EqualityDeletes) {
        "files with equality deletes".into()
    } else {
        return Ok(());
    };
    Err(unsupported(&what))
}

fn unsupported(what: &str) -> Error {
    Error::failed(format!("reading {what} is not supported"))
        .with_help("rewrite the table's data files with the engine that wrote them")
}

async fn fields_of(file: &Store, bytes: u64) -> Result<Fields> {
    let mut reader = ParquetObjectReader::new(file.objects().clone(), file.root().clone())
        .with_file_size(bytes)
        .with_footer_size_hint(64 << 10);
    let footer = reader.get_metadata(None).await.map_err(Error::data)?;
    let schema = parquet_to_arrow_schema(footer.file_metadata().schema_descr(), None);
    Ok(schema.map_err(Error::data)?.fields)
}

fn id(field: &Field) -> Option<&String> {
    field.metadata().get(PARQUET_FIELD_ID_META_KEY)
}

/// Whether each wanted column is in the file, under the same name and id.
fn reads_by_name(wanted: &Fields, found: &Fields) -> Result<bool> {
    let mut by_name = true;
    for column in wanted {
        let same_id = found.iter().find(|it| id(it) == id(column));
        let unnumbered = || found.iter().find(|it| id(it).is_none() && it.name() == column.name());
        let counterpart = same_id.or_else(unnumbered);
        if counterpart.is_some_and(|it| !nests_alike(column.data_type(), it.data_type())) {
            let name = column.name();
            return Err(unsupported(&format!("a file from before the fields in `{name}` changed")));
        }
        by_name &= same_id.is_some_and(|it| it.name() == column.name());
    }
    Ok(by_name)
}

/// Neither reader follows a change inside a column.
fn nests_alike(wanted: &DataType, found: &DataType) -> bool {
    let alike = |wanted: &Field, found: &Field| {
        id(found).is_none_or(|found| id(wanted) == Some(found))
            && nests_alike(wanted.data_type(), found.data_type())
    };
    match (wanted, found) {
        (DataType::List(wanted), DataType::List(found)) => alike(wanted, found),
        (DataType::Map(wanted, _), DataType::Map(found, _)) => {
            nests_alike(wanted.data_type(), found.data_type())
        }
        (DataType::Struct(wanted), DataType::Struct(found)) => {
            wanted.len() == found.len()
                && wanted.iter().zip(found).all(|(a, b)| a.name() == b.name() && alike(a, b))
        }
        _ => !wanted.is_nested() && !found.is_nested(),
    }
}

fn conform(rows: &RecordBatch, wanted: &SchemaRef) -> Result<RecordBatch> {
    let strictly = CastOptions { safe: false, ..CastOptions::default() };
    let columns = rows.columns().iter().zip(wanted.fields());
    let columns =
        columns.map(|(column, field)| cast_with_options(column, field.data_type(), &strictly));
    let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
    Ok(RecordBatch::try_new_with_options(
        wanted.clone(),
        columns.collect::<Result<_, _>>()?,
        &options,
    )?)
}
