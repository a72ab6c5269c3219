//! Turns a worker's rows into data files.
//!
//! A writer has one file open at a time, whatever the number of partitions. Rows of that file's
//! partition are encoded as they come, which covers tables without partitions and input in the
//! order of time. All other rows wait in the [`Backlog`], and are written a partition at a time
//! when the checkpoint comes. So scattered input costs neither memory nor a flood of small files.
//!
//! Of a writer's memory, the backlog gets half, the open row group a third, and uploads the rest.

mod backlog;
mod changes;
mod encoding;
mod file;
mod keys;
mod metrics;
mod net;
mod partition;
mod transform;
mod upload;
mod work;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use freshet_core::sink::{Prepared, SinkWriter};
use freshet_core::{Error, Result};
use futures::FutureExt;
use futures::future::BoxFuture;
use iceberg::spec::DataFile;
use parquet::arrow::ArrowSchemaConverter;
use parquet::schema::types::SchemaDescriptor;
use uuid::Uuid;

use self::backlog::Backlog;
pub(crate) use self::changes::{ChangeWriter, write_copies};
use self::file::OpenFile;
pub(crate) use self::keys::{KeyFile, KeyFiles, Removed};
use self::partition::{PartitionId, Partitions, Split};
pub(crate) use self::transform::MICROS_PER_DAY;
pub(crate) use self::upload::Uploads;
pub(crate) use self::work::Work;
use crate::TableOptions;
use crate::shape::Layout;
use crate::table::Version;
use crate::types::{Form, arrow_schema};

/// What the writers of one sink share.
pub(crate) struct Destination {
    table: Version,
    layout: Layout,
    options: TableOptions,
    columns: SchemaRef,
    /// The same columns, with their field ids.
    parquet: SchemaDescriptor,
    file_suffix: String,
}

impl Destination {
    pub fn new(table: &Version, layout: Layout, options: TableOptions) -> Result<Self> {
        let in_file = arrow_schema(&layout.schema, Form::InFile)?;
        let parquet = ArrowSchemaConverter::new().schema_root("table").convert(&in_file);
        Ok(Self {
            table: table.clone(),
            options,
            columns: Arc::new(layout.columns()?),
            parquet: parquet.map_err(Error::failed)?,
            file_suffix: layout.file_suffix(),
            layout,
        })
    }

    pub fn columns(&self) -> &SchemaRef {
        &self.columns
    }
}

pub(crate) struct Writer {
    partitions: Partitions,
    backlog: Backlog,
    output: Output,
}

impl Writer {
    pub fn new(destination: Arc<Destination>, memory: usize) -> Result<Self> {
        let memory = memory.clamp(2 << 20, 384 << 20);
        let uploads = Uploads::new(destination.table.files.clone(), memory / 6);
        Ok(Self {
            partitions: Partitions::new(&destination.layout)?,
            backlog: Backlog::new(memory / 2),
            output: Output {
                destination,
                uploads,
                memory: memory / 3,
                open: None,
                closed: Vec::new(),
            },
        })
    }

    pub fn take(&mut self, rows: &RecordBatch) -> Result<()> {
        self.output.uploads.check()?;
        if rows.num_rows() == 0 {
            return Ok(());
        }
        let rows =
            RecordBatch::try_new(self.output.destination.columns.clone(), rows.columns().to_vec())?;
        let split = self.partitions.split(&rows)?;
        if let Split::Whole(id) = split
            && self.output.partition().is_none_or(|open| open == id)
            && !self.backlog.holds(id)
        {
            return self.output.write(&self.partitions, id, &rows);
        }
        self.backlog.push(rows, split);
        if self.backlog.is_memory_full() {
            // A partition that takes most of the rows needn't go by way of the disk.
            if let Some(id) = self.backlog.majority() {
                self.write_backlog(id)?;
            }
            self.backlog.spill()?;
        }
        if self.backlog.is_disk_full() { self.write_all_backlog() } else { Ok(()) }
    }

    fn write_backlog(&mut self, id: PartitionId) -> Result<()> {
        self.backlog.drain(id, |rows| self.output.write(&self.partitions, id, &rows))
    }

    fn write_all_backlog(&mut self) -> Result<()> {
        for id in self.output.partition().into_iter().chain(self.partitions.ids()) {
            self.write_backlog(id)?;
        }
        self.backlog.clear();
        Ok(())
    }

    pub fn close_files(&mut self) -> Result<()> {
        self.write_all_backlog()?;
        self.output.close()?;
        self.partitions.clear();
        Ok(())
    }

    /// Gives up the closed files. The future ends once all of them are durable.
    pub fn take_files(&mut self) -> (Vec<DataFile>, impl Future<Output = Result<()>> + use<>) {
        (std::mem::take(&mut self.output.closed), self.output.uploads.take())
    }

    /// For files that are handed over with its own.
    pub fn uploads(&mut self) -> &mut Uploads {
        &mut self.output.uploads
    }

    pub fn hand_over(
        &mut self,
        removed: Option<Removed>,
    ) -> Result<Option<BoxFuture<'static, Result<Prepared>>>> {
        self.close_files()?;
        let (files, uploaded) = self.take_files();
        if files.is_empty() && removed.as_ref().is_none_or(|it| it.files.is_empty()) {
            return Ok(None);
        }
        let destination = self.output.destination.clone();
        let runtime = destination.table.files.stores().runtime().clone();
        let task = runtime.spawn(async move {
            let work = async {
                uploaded.await?;
                Work::write(&destination, files, removed).await?.encode()
            };
            work.await.map_err(|error| error.context(&destination.table.name))
        });
        Ok(Some(async { task.await? }.boxed()))
    }
}

impl SinkWriter for Writer {
    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.take(rows).map_err(|error| error.context(&self.output.destination.table.name))
    }

    fn prepare(&mut self) -> Result<Option<BoxFuture<'static, Result<Prepared>>>> {
        self.hand_over(None).map_err(|error| error.context(&self.output.destination.table.name))
    }
}

/// The files since the last checkpoint.
struct Output {
    destination: Arc<Destination>,
    uploads: Uploads,
    /// For the open row group.
    memory: usize,
    open: Option<(PartitionId, OpenFile)>,
    closed: Vec<DataFile>,
}

impl Output {
    /// Rows are encoded in steps of this many, so that sizes are noticed in time.
    const STEP: usize = 8192;

    fn partition(&self) -> Option<PartitionId> {
        self.open.as_ref().map(|(id, _)| *id)
    }

    fn write(
        &mut self,
        partitions: &Partitions,
        id: PartitionId,
        rows: &RecordBatch,
    ) -> Result<()> {
        if self.partition() != Some(id) {
            self.close()?;
        }
        for start in (0..rows.num_rows()).step_by(Self::STEP) {
            let (_, file) = self.open.get_or_insert_with(|| {
                let Destination { table, file_suffix, .. } = &*self.destination;
                let (partition, root) = (partitions.get(id), table.metadata.location());
                // Names sort by time, so a scan can give rows in the order they were written.
                let name = format!("{}{file_suffix}", Uuid::now_v7().simple());
                let location = format!("{root}/data/{}{name}", partition.folder);
                let (destination, values) = (self.destination.clone(), partition.values.clone());
                (id, OpenFile::new(destination, values, self.uploads.begin(location), self.memory))
            });
            file.write(rows.slice(start, Self::STEP.min(rows.num_rows() - start)))?;
            if file.size() >= self.destination.options.target_file_size().bytes() {
                self.close()?;
            }
        }
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        if let Some((_, file)) = self.open.take() {
            self.closed.push(file.close()?);
        }
        Ok(())
    }
}
