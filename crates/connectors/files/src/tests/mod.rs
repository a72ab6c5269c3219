//! The source as the engine uses it, on real files.

mod bucket;
mod changes;
mod follow;
mod paths;

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use freshet_core::connector::{Connector, Surroundings, TableRequest};
use freshet_core::source::{Appetite, Partition, Position, ReadRequest, Source};
use freshet_core::{Error, ErrorKind, Result, Secrets};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::FileConnector;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// A working directory.
struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(TempDir::new().unwrap());
        files.iter().for_each(|(name, text)| folder.write(name, text));
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    fn append(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let mut file = OpenOptions::new().append(true).open(self.path(name)).unwrap();
        file.write_all(bytes.as_ref()).unwrap();
    }

    fn request(&self, table: &TableRequest) -> Result<Arc<dyn Source>> {
        let around = Surroundings::new(
            self.0.path().into(),
            Secrets::new(|_| None),
            RUNTIME.handle().clone(),
        );
        FileConnector.connect(json!({"root": "."}).as_object().unwrap(), &around)?.source(table)
    }

    fn table(&self, options: Value) -> Arc<dyn Source> {
        self.request(&declared(options)).unwrap()
    }
}

/// A table of one column, `n BIGINT`.
fn declared(options: Value) -> TableRequest {
    TableRequest {
        connection: "local".into(),
        key: Vec::new(),
        columns: Some(Arc::new(Schema::new(vec![Field::new("n", DataType::Int64, true)]))),
        metadata: Vec::new(),
        options: options.as_object().unwrap().clone(),
    }
}

fn lines(numbers: std::ops::Range<i64>) -> String {
    numbers.map(|n| format!("{{\"n\":{n}}}\n")).collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn parquet(numbers: std::ops::Range<i64>) -> Vec<u8> {
    let column: ArrayRef = Arc::new(Int64Array::from_iter_values(numbers));
    let rows = RecordBatch::try_from_iter([("n", column)]).unwrap();
    let mut writer = parquet::arrow::ArrowWriter::try_new(Vec::new(), rows.schema(), None).unwrap();
    writer.write(&rows).unwrap();
    writer.into_inner().unwrap()
}

fn keys(source: &dyn Source) -> Vec<String> {
    source.list().unwrap().iter().map(|it| it.key.to_string()).collect()
}

fn told(error: Error) -> String {
    format!("{error} / {}", error.help().unwrap_or_default())
}

/// One file's progress, as a checkpoint would keep it.
#[derive(Clone, Default)]
struct Progress {
    position: Option<Position>,
    numbers: Vec<i64>,
    blocks: usize,
}

impl Progress {
    fn read_some(&mut self, source: &dyn Source, file: &Partition, blocks: usize) -> Result<()> {
        let request = ReadRequest {
            columns: [0].into(),
            from: self.position.clone(),
            appetite: Appetite::Usual,
        };
        let mut reader = source.open(file, &request);
        for _ in 0..blocks {
            let Some(block) = reader.next()? else { break };
            let decoded = (block.decode)()?;
            assert_eq!(decoded.bad, []);
            self.numbers.extend(decoded.rows.column(0).as_primitive::<Int64Type>().values());
            self.position = Some(block.end);
            self.blocks += 1;
        }
        Ok(())
    }

    /// Reads on to the end of the source's first file.
    fn read(&mut self, source: &dyn Source) -> Result<&[i64]> {
        self.read_some(source, &source.list()?[0], usize::MAX)?;
        Ok(&self.numbers)
    }

    fn is(&self, numbers: std::ops::Range<i64>) -> bool {
        self.numbers.iter().copied().eq(numbers)
    }
}
