//! Reads one data file's columns by their ids, whoever wrote it, with the `iceberg` crate's reader.
//! What that wouldn't read correctly is refused.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, Fields, SchemaRef};
use freshet_core::{Error, Result};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::arrow::arrow_type_to_type;
use iceberg::metadata_columns::{
    RESERVED_FIELD_ID_FILE, RESERVED_FIELD_ID_LAST_UPDATED_SEQUENCE_NUMBER,
    RESERVED_FIELD_ID_ROW_ID,
};
use iceberg::scan::FileScanTask;
use iceberg::spec::{
    DataFileFormat, NestedField, PartitionSpec, Schema, Struct, TableProperties, Type,
};
use parquet::arrow::{
    PARQUET_FIELD_ID_META_KEY, ParquetRecordBatchStreamBuilder, ProjectionMask,
    parquet_to_arrow_schema,
};
use parquet::file::metadata::ParquetMetaData;

use crate::inventory::Listed;
use crate::io::explain;
use crate::nested::reshape;
use crate::table::naming;
use crate::types::{Form, arrow_schema};
use crate::{ParquetFile, Table};

pub type Rows = BoxStream<'static, Result<RecordBatch>>;

/// What reading a file takes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stored {
    pub location: String,
    pub bytes: u64,
    pub rows: u64,
    /// What its rows inherit: the first one's id, and the sequence number.
    pub lineage: (Option<i64>, Option<i64>),
    /// Stands in for columns that the file lacks.
    pub partition: Option<(Struct, Arc<PartitionSpec>)>,
    /// The ids of the columns that have changed inside, with the types that they have here.
    pub nested: Vec<(i32, Type)>,
}

impl Table {
    /// All the rows of a file, deleted ones included.
    pub(crate) async fn open(&self, mut file: Stored, columns: &[usize]) -> Result<Rows> {
        self.examine(&mut file, columns).await?;
        self.rows_of(&file, columns)
    }

    /// The same, for a file that has been checked. It must be called on the runtime.
    pub(crate) fn rows_of(&self, file: &Stored, columns: &[usize]) -> Result<Rows> {
        let (schema, wanted) = (self.metadata().current_schema(), self.schema().project(columns)?);
        // The crate takes columns by their places if only names differ from the file's, which swaps
        // them after a rename. Asked for one that no file has, it always goes by ids.
        let own = schema.as_struct().fields().iter().map(|it| it.id);
        let all = Vec::from_iter(
            own.chain([RESERVED_FIELD_ID_ROW_ID, RESERVED_FIELD_ID_LAST_UPDATED_SEQUENCE_NUMBER]),
        );
        let ids = columns.iter().map(|it| all[*it]);
        let ids = ids.chain([RESERVED_FIELD_ID_FILE]).collect();
        let mapping = self.version.property(TableProperties::PROPERTY_DEFAULT_NAME_MAPPING);
        let mapping = mapping.map(serde_json::from_str);
        let (partition, spec) = file.partition.clone().unzip();
        let task = FileScanTask::builder()
            .with_data_file_path(file.location.clone())
            .with_data_file_format(DataFileFormat::Parquet)
            .with_file_size_in_bytes(file.bytes)
            .with_first_row_id(file.lineage.0)
            .with_data_sequence_number(file.lineage.1)
            .with_start(0)
            .with_length(file.bytes)
            .with_partition(partition)
            .with_partition_spec(spec)
            .with_name_mapping(mapping.transpose().map_err(Error::data)?)
            .with_case_sensitive(true)
            .with_schema(file.schema(schema)?)
            .with_project_field_ids(ids)
            .build();
        let reader = self.version.iceberg()?.reader_builder().with_batch_size(8192);
        let rows =
            reader.with_data_file_concurrency_limit(1).build().read(stream::iter([task]).boxed());
        let (rows, wanted) = (rows.map_err(explain)?.stream(), Arc::new(wanted));
        let (location, listed, mut count) = (file.location.clone(), file.rows, 0);
        let changed = columns.iter().enumerate().filter_map(|(nth, at)| {
            let new = schema.as_struct().fields().get(*at)?;
            Some((nth, file.nested.iter().find(|it| it.0 == new.id)?.1.clone(), new.clone()))
        });
        let changed = Vec::from_iter(changed);
        // Files are dropped, and rows counted, by what the manifest says.
        let rows = rows.map(Some).chain(stream::iter([None])).map(move |rows| match rows {
            Some(rows) => {
                let (_, mut columns, length) = rows.map_err(explain)?.into_parts();
                for (nth, old, new) in &changed {
                    columns[*nth] = reshape(
                        &columns[*nth],
                        old,
                        &new.field_type,
                        wanted.field(*nth).data_type(),
                    )?;
                }
                let rows = cast_all(&columns, length, &wanted)?;
                count += rows.num_rows() as u64;
                Ok(Some(rows))
            }
            None if count == listed => Ok(None),
            None => Err(miscounted(count, listed)),
        });
        let rows = rows.filter_map(|rows| std::future::ready(rows.transpose()));
        Ok(rows.map_err(move |error| error.context(&location)).boxed())
    }

    /// One row group of a file that has the `wanted` columns under their names.
    pub(crate) fn rows_of_group(
        &self,
        file: &Stored,
        nth: usize,
        wanted: SchemaRef,
    ) -> Result<Rows> {
        let (file, location) = (self.parquet(&file.location, file.bytes)?, file.location.clone());
        let rows = async move {
            let builder = ParquetRecordBatchStreamBuilder::new(file.clone())
                .await
                .map_err(|it| file.explain(it))?;
            let roots = wanted.fields().iter().map(|it| builder.schema().index_of(it.name()));
            let roots = roots.collect::<Result<Vec<_>, _>>()?;
            // They come in the file's order.
            let order =
                Vec::from_iter(roots.iter().map(|own| roots.iter().filter(|it| *it < own).count()));
            let mask = ProjectionMask::roots(builder.parquet_schema(), roots);
            let rows = builder
                .with_projection(mask)
                .with_row_groups(vec![nth])
                .with_batch_size(8192)
                .build();
            Ok::<_, Error>(rows.map_err(|it| file.explain(it))?.map(move |rows| {
                let rows = rows.map_err(|it| file.explain(it))?;
                conform(&rows.project(&order)?, &wanted).map_err(|it| it.context(&location))
            }))
        };
        Ok(stream::once(rows).try_flatten().boxed())
    }

    /// Makes `file` ready to be read for `columns`. True if each is in it, under the same name and id.
    pub(crate) async fn examine(&self, file: &mut Stored, columns: &[usize]) -> Result<bool> {
        let is_by_name =
            self.reads_by_name(file, columns).await.map_err(|it| naming(&file.location, it))?;
        file.partition.take_if(|_| is_by_name);
        Ok(is_by_name)
    }

    async fn reads_by_name(&self, file: &mut Stored, columns: &[usize]) -> Result<bool> {
        if columns.is_empty() || file.location.ends_with(&self.own_suffix) {
            return Ok(true);
        }
        let wanted = arrow_schema(self.metadata().current_schema(), Form::InFile)?;
        let (footer, own) = (
            self.footer(file).await?,
            Vec::from_iter(columns.iter().copied().filter(|it| *it < wanted.fields.len())),
        );
        let found = parquet_to_arrow_schema(footer.file_metadata().schema_descr(), None);
        has_by_name(
            &wanted.project(&own)?.fields,
            &found.map_err(Error::data)?.fields,
            &mut file.nested,
        )
    }

    pub(crate) async fn footer(&self, file: &Stored) -> Result<Arc<ParquetMetaData>> {
        self.parquet(&file.location, file.bytes)?.footer(false).await
    }

    /// One of its data files, of so many bytes.
    pub fn parquet(&self, location: &str, bytes: u64) -> Result<ParquetFile> {
        ParquetFile::new(&self.version.files, location, bytes)
    }
}

impl Stored {
    /// The table's, but for the columns that have changed inside.
    fn schema(&self, table: &Arc<Schema>) -> Result<Arc<Schema>> {
        if self.nested.is_empty() {
            return Ok(table.clone());
        }
        let fields = table.as_struct().fields().iter().map(|it| {
            match self.nested.iter().find(|own| own.0 == it.id) {
                Some((_, old)) => NestedField::optional(it.id, &it.name, old.clone()).into(),
                None => it.clone(),
            }
        });
        Schema::builder().with_fields(fields).build().map(Arc::new).map_err(explain)
    }

    pub fn of(listed: &Listed) -> Result<Self> {
        let (file, spec) = (listed.file(), Arc::new(listed.layout.partition_spec.clone()));
        check_readable(file.file_format(), file.key_metadata())
            .map_err(|it| it.context(file.file_path()))?;
        Ok(Self {
            location: file.file_path().into(),
            bytes: file.file_size_in_bytes(),
            rows: file.record_count(),
            lineage: (file.first_row_id(), listed.entry.sequence_number),
            nested: Vec::new(),
            partition: Some((file.partition().clone(), spec)),
        })
    }
}

pub(crate) fn miscounted(has: u64, listed: u64) -> Error {
    Error::data(format!("it has {has} rows, but its manifest says {listed}"))
}

pub(crate) fn check_readable(format: DataFileFormat, key: Option<&[u8]>) -> Result<()> {
    match (format, key) {
        (_, Some(_)) => Err(unsupported("encrypted files")),
        (DataFileFormat::Parquet, None) => Ok(()),
        (format, None) => Err(unsupported(&format!("{format} files"))),
    }
}

pub(crate) fn unsupported(what: &str) -> Error {
    Error::failed(format!("reading {what} is not supported"))
        .with_help("rewrite the table's data files with the engine that wrote them")
}

fn id(field: &Field) -> Option<&String> {
    field.metadata().get(PARQUET_FIELD_ID_META_KEY)
}

/// Notes the columns that have changed inside.
fn has_by_name(wanted: &Fields, found: &Fields, nested: &mut Vec<(i32, Type)>) -> Result<bool> {
    let mut by_name = true;
    for column in wanted {
        let same_id = found.iter().find(|it| id(it) == id(column));
        let unnumbered = || found.iter().find(|it| id(it).is_none() && it.name() == column.name());
        if let Some(old) = same_id
            .or_else(unnumbered)
            .filter(|it| !nests_alike(column.data_type(), it.data_type()))
        {
            let own = id(old)
                .and_then(|it| it.parse().ok())
                .zip(arrow_type_to_type(old.data_type()).ok());
            nested.push(own.ok_or_else(|| {
                unsupported(&format!(
                    "a file without field ids, from before the fields in `{}` changed",
                    column.name()
                ))
            })?);
        }
        by_name &= same_id.is_some_and(|it| it.name() == column.name());
    }
    Ok(by_name && nested.is_empty())
}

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

/// The same values, in the types of `wanted`. Any further columns are left out.
pub(crate) fn conform(rows: &RecordBatch, wanted: &SchemaRef) -> Result<RecordBatch> {
    cast_all(rows.columns(), rows.num_rows(), wanted)
}

fn cast_all(columns: &[ArrayRef], rows: usize, wanted: &SchemaRef) -> Result<RecordBatch> {
    let strictly = CastOptions { safe: false, ..CastOptions::default() };
    let columns = columns.iter().zip(wanted.fields());
    let columns =
        columns.map(|(column, field)| cast_with_options(column, field.data_type(), &strictly));
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(
        wanted.clone(),
        columns.collect::<Result<_, _>>()?,
        &options,
    )?)
}
