//! The crate as a pipeline uses it, on a real folder.

mod commits;
mod history;
mod races;
mod reading;
mod rivals;
mod shapes;
mod updating;
mod upserts;
mod writing;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::Int64Type;
use freshet_core::connector::Surroundings;
use freshet_core::sink::{Changes, Commit, Prepared, Sink, Stamp, WriteRequest};
use freshet_core::time::{Clock, Micros};
use freshet_core::{Result, Secrets};
use freshet_store::Stores;
use futures::TryStreamExt;
use iceberg::spec::DataFile;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use uuid::Uuid;

use crate::table::Version;
use crate::{Lake, PartitionBy, Shape, SqlCatalog, TableName};

struct World {
    runtime: Runtime,
    folder: TempDir,
    now: Arc<AtomicI64>,
}

fn name() -> TableName {
    TableName::new("shop", "t")
}

fn ids(values: impl IntoIterator<Item = i64>) -> RecordBatch {
    batch([("id", Arc::new(Int64Array::from_iter_values(values)))])
}

fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, it)| (name, it, true))).unwrap()
}

fn by(transform: &str, column: &str, width: impl Into<Option<u32>>) -> PartitionBy {
    PartitionBy { transform: transform.into(), column: column.into(), width: width.into() }
}

fn shape(like: &RecordBatch, partitions: &[PartitionBy], options: Value) -> Result<Shape> {
    Shape::new(&like.schema(), partitions, options.as_object().unwrap())
}

impl World {
    fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("a b#%20é?").tempdir().unwrap();
        let now = Arc::new(AtomicI64::new(Clock::system().now()));
        Self { runtime: Runtime::new().unwrap(), folder, now }
    }

    /// As a new process would open it.
    fn lake(&self) -> Lake {
        let (working_dir, runtime) = (self.folder.path().to_owned(), self.runtime.handle().clone());
        let catalog = Arc::new(SqlCatalog::sqlite(working_dir.join("lake/catalog.db")));
        let around = Surroundings::new(working_dir, Secrets::new(|_| None), runtime);
        let now = self.now.clone();
        let clock = Clock::new(move || now.load(Ordering::Relaxed));
        Lake::new(catalog, "lake".into(), Stores::new(around, vec![]), clock)
    }

    fn pass(&self, time: Micros) -> Micros {
        self.now.fetch_add(time, Ordering::Relaxed) + time
    }

    fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }

    fn sink(&self, like: &RecordBatch, by: &[PartitionBy], options: Value) -> Arc<dyn Sink> {
        self.lake().create_sink(name(), shape(like, by, options).unwrap())
    }

    fn plain_sink(&self) -> Arc<dyn Sink> {
        self.sink(&ids([]), &[], json!({}))
    }

    fn prepare(
        &self,
        sink: &dyn Sink,
        pipeline: &str,
        replace: bool,
        rows: &[RecordBatch],
    ) -> Result<Commit> {
        let pipeline = pipeline.to_owned();
        let request = WriteRequest {
            pipeline: Some(pipeline.clone()),
            changes: Changes::Appends,
            replace,
            writers: 1,
            is_first: true,
            memory: 0,
        };
        let mut writer = self.wait(sink.open(&request))?.remove(0);
        rows.iter().try_for_each(|rows| writer.write(rows))?;
        let work: Option<Prepared> = writer.prepare()?.map(|work| self.wait(work)).transpose()?;
        let previous = self.wait(sink.inspect(&pipeline))?.unwrap().stamp;
        let stamp = match previous {
            Some(stamp) if !replace => Stamp { checkpoint: stamp.checkpoint + 1, ..stamp },
            _ => Stamp { uuid: Uuid::new_v4(), checkpoint: 1 },
        };
        Ok(Commit {
            pipeline: Some(pipeline),
            stamp,
            previous,
            replace,
            work: Vec::from_iter(work),
        })
    }

    fn append(&self, sink: &dyn Sink, pipeline: &str, rows: RecordBatch) {
        let commit = self.prepare(sink, pipeline, false, &[rows]).unwrap();
        self.wait(sink.commit(&commit)).unwrap();
    }

    fn version(&self) -> Version {
        self.wait(self.lake().load(&name())).unwrap().unwrap()
    }

    fn summary(&self, key: &str) -> String {
        let version = self.version();
        version.metadata.current_snapshot().unwrap().summary().additional_properties[key].clone()
    }

    fn data_files(&self) -> Vec<DataFile> {
        let table = self.version();
        let list = self.wait(table.manifests(table.metadata.current_snapshot().unwrap())).unwrap();
        let entries =
            list.iter().flat_map(|it| self.wait(table.manifest(it)).unwrap().entries().to_vec());
        entries.filter(|it| it.is_alive()).map(|it| it.data_file().clone()).collect()
    }

    fn column(&self, name: &TableName, column: usize) -> Result<Vec<ArrayRef>> {
        self.wait(async {
            let table = self.lake().table(name).await?.unwrap();
            let rows: Vec<_> = table.read_all(&[column]).await?.try_collect().await?;
            Ok(rows.iter().map(|rows| rows.column(0).clone()).collect())
        })
    }

    /// The first column's values, sorted.
    fn ids(&self) -> Vec<i64> {
        let pieces = self.column(&name(), 0).unwrap();
        let mut ids: Vec<_> =
            pieces.iter().flat_map(|it| it.as_primitive::<Int64Type>()).flatten().collect();
        ids.sort_unstable();
        ids
    }

    /// Every file under a folder of the table, hidden ones too.
    fn files_in(&self, folder: &str) -> Vec<PathBuf> {
        let mut open = vec![self.folder.path().join("lake/shop/t").join(folder)];
        let mut files = Vec::new();
        while let Some(path) = open.pop() {
            match path.read_dir() {
                Ok(entries) => open.extend(entries.map(|entry| entry.unwrap().path())),
                Err(_) => files.extend(path.is_file().then_some(path)),
            }
        }
        files
    }
}
