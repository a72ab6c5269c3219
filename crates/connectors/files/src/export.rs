//! One file, of `COPY … TO` or of a sink. It appears whole or not at all.

use std::io::Write;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use flate2::write::GzEncoder;
use freshet_core::options::{self, Options};
use freshet_core::sink::{Prepared, SinkWriter};
use freshet_core::{Cause, Error, Result};
use freshet_formats::encode;
use freshet_store::{Store, is_missing};
use futures::FutureExt;
use futures::future::BoxFuture;
use object_store::ObjectStoreExt;
use object_store::buffered::BufWriter;
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::WriterProperties;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;

/// A store takes 10,000 parts.
const PART_BYTES: usize = 16 << 20;
const ROW_GROUP_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Format {
    Json,
    Csv,
    Parquet,
}

/// The options of `COPY … TO`.
#[derive(Deserialize, JsonSchema)]
pub struct ExportOptions {
    /// By default, from the file's extension.
    format: Option<Format>,
    /// Whether a CSV file begins with the columns' names. By default it does.
    header: Option<bool>,
    /// Replace a file that is there.
    #[serde(default)]
    overwrite: bool,
}

pub(crate) struct Export {
    format: Format,
    /// Until the file is finished.
    encoder: Option<Encoder>,
    upload: Upload,
}

/// Each writes to memory, from where its bytes are taken away.
enum Encoder {
    Parquet(Box<ArrowWriter<Vec<u8>>>),
    Plain(Vec<u8>),
    Gzip(GzEncoder<Vec<u8>>),
    Zstd(zstd::Encoder<'static, Vec<u8>>),
}

struct Upload {
    file: Store,
    /// Until it is finished. Dropped before, it is abandoned.
    writer: Option<BufWriter>,
    sent: u64,
    runtime: Handle,
}

impl Export {
    pub fn begin(
        path: &str,
        file: Store,
        columns: SchemaRef,
        options: &Options,
        runtime: Handle,
    ) -> Result<Self> {
        let (ExportOptions { format, header, overwrite }, path) =
            (options::parse(options)?, path.to_lowercase());
        let stem = path.trim_end_matches(".gz").trim_end_matches(".zst");
        let format = match (format, stem.rsplit('.').next()) {
            _ if path.ends_with('/') => {
                return Err(Error::invalid("COPY writes one file, and no folder"));
            }
            (Some(format), _) => format,
            (_, Some("json" | "jsonl" | "ndjson")) => Format::Json,
            (_, Some("csv")) => Format::Csv,
            (_, Some("parquet")) => Format::Parquet,
            _ => {
                return Err(Error::invalid("the file's extension tells no format")
                    .with_help("add `WITH (format = 'parquet')`, or 'csv' or 'json'"));
            }
        };
        if header.is_some() && format != Format::Csv {
            return Err(Error::invalid("option `header` applies only to CSV"));
        }
        let encoder = match (format, &path[stem.len()..]) {
            (Format::Parquet, "") => {
                let properties = WriterProperties::builder()
                    .set_compression(Compression::ZSTD(ZstdLevel::default()))
                    .set_max_row_group_bytes(Some(ROW_GROUP_BYTES));
                let writer =
                    ArrowWriter::try_new(Vec::new(), columns.clone(), Some(properties.build()));
                Encoder::Parquet(writer.map_err(Error::invalid)?.into())
            }
            (Format::Parquet, _) => {
                return Err(Error::invalid(
                    "a Parquet file is compressed within, and not as a whole",
                ));
            }
            (_, "") => Encoder::Plain(Vec::new()),
            (_, ".gz") => Encoder::Gzip(GzEncoder::new(Vec::new(), flate2::Compression::default())),
            _ => Encoder::Zstd(zstd::Encoder::new(Vec::new(), 0)?),
        };
        match (!overwrite).then(|| runtime.block_on(file.objects().head(file.root()))) {
            Some(Ok(_)) => {
                return Err(Error::invalid(format!("{} exists", file.location()))
                    .with_help("add `WITH (overwrite = true)` to replace it")
                    .because(Cause::Conflict));
            }
            Some(Err(error)) if !is_missing(&error) => return Err(file.explain("", error)),
            _ => {}
        }
        let writer =
            BufWriter::with_capacity(file.objects().clone(), file.root().clone(), PART_BYTES);
        let upload =
            Upload { file, writer: Some(writer.with_max_concurrency(2)), sent: 0, runtime };
        let mut export = Self { format, encoder: Some(encoder), upload };
        export.encode(&RecordBatch::new_empty(columns), header != Some(false))?;
        Ok(export)
    }

    fn encode(&mut self, rows: &RecordBatch, header: bool) -> Result<()> {
        let mut text = Vec::new();
        match self.format {
            Format::Json => encode::json_lines(rows, &mut text)?,
            Format::Csv => encode::csv(rows, header, &mut text)?,
            Format::Parquet => {}
        }
        if let Some(Encoder::Parquet(it)) = &mut self.encoder {
            it.write(rows).map_err(Error::failed)?;
        }
        self.write_text(&text)
    }

    /// Adds rows that are encoded already, unless the file is Parquet.
    pub fn write_text(&mut self, text: &[u8]) -> Result<()> {
        let bytes = match self.encoder.as_mut().ok_or_else(finished)? {
            Encoder::Parquet(it) => it.inner_mut(),
            Encoder::Plain(it) => Write::write_all(it, text).map(|()| it)?,
            Encoder::Gzip(it) => it.write_all(text).map(|()| it.get_mut())?,
            Encoder::Zstd(it) => it.write_all(text).map(|()| it.get_mut())?,
        };
        self.upload.send(std::mem::take(bytes))
    }

    /// The file's size: about so far, and exactly once it is prepared.
    pub fn bytes(&self) -> u64 {
        match &self.encoder {
            Some(Encoder::Parquet(it)) => self.upload.sent + it.in_progress_size() as u64,
            _ => self.upload.sent,
        }
    }
}

fn finished() -> Error {
    Error::internal("the file is finished")
}

impl SinkWriter for Export {
    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.encode(rows, false)
    }

    fn prepare(&mut self) -> Result<Option<BoxFuture<'static, Result<Prepared>>>> {
        self.upload.send(match self.encoder.take().ok_or_else(finished)? {
            Encoder::Parquet(it) => it.into_inner().map_err(Error::failed)?,
            Encoder::Plain(it) => it,
            Encoder::Gzip(it) => it.finish()?,
            Encoder::Zstd(it) => it.finish()?,
        })?;
        let (mut writer, file) =
            (self.upload.writer.take().ok_or_else(finished)?, self.upload.file.clone());
        let published = async move {
            let done = writer.shutdown().await.map(|()| Prepared(serde_json::Value::Null));
            done.map_err(|it| it.downcast().map_or_else(Error::from, |it| file.explain("", it)))
        };
        Ok(Some(published.boxed()))
    }
}

impl Upload {
    fn send(&mut self, bytes: Vec<u8>) -> Result<()> {
        self.sent += bytes.len() as u64;
        let sent =
            self.runtime.block_on(self.writer.as_mut().ok_or_else(finished)?.put(bytes.into()));
        sent.map_err(|error| self.file.explain("", error))
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut writer) = self.writer.take() {
            _ = self.runtime.block_on(writer.abort());
        }
    }
}
