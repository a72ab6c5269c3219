//! The `stdout` connection. Each worker encodes its own rows, and takes the table's one printer
//! only to hand them over, so the header is written once and lines stay whole.

use std::io::{self, Write};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use freshet_core::connector::{Connection, TableRequest};
use freshet_core::options::{self, Options};
use freshet_core::sink::{Commit, Sink, SinkWriter, Target, WriteRequest};
use freshet_core::source::Source;
use freshet_core::{Error, Result};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::Delivery;
use crate::printer::{OutputFormat, Printer, encode};

/// A table that is printed.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct StdoutOptions {
    /// How rows are printed. By default, as `--format` says.
    pub format: Option<OutputFormat>,
    /// Always `at_least_once`: rows are printed at once, and some again after a crash.
    pub delivery: Option<Delivery>,
}

#[derive(Clone, Copy, Debug)]
pub struct Stdout {
    format: OutputFormat,
}

impl Stdout {
    /// `format` is for the tables that name none.
    pub fn new(format: OutputFormat) -> Self {
        Self { format }
    }
}

impl Connection for Stdout {
    fn source(&self, _: &TableRequest) -> Result<Arc<dyn Source>> {
        Err(Error::invalid("a `stdout` table can be written, but not read"))
    }

    fn sink(&self, columns: SchemaRef, options: &Options) -> Result<Arc<dyn Sink>> {
        let format = options::parse::<StdoutOptions>(options)?.format.unwrap_or(self.format);
        Ok(Arc::new(Printing::new(format, columns, io::stdout())))
    }
}

struct Printing<W: Write> {
    format: OutputFormat,
    columns: SchemaRef,
    shared: Arc<Mutex<Shared<W>>>,
}

struct Shared<W: Write> {
    printer: Printer<W>,
    opened: bool,
}

impl<W: Write> Printing<W> {
    fn new(format: OutputFormat, columns: SchemaRef, out: W) -> Self {
        let shared = Shared { printer: Printer::new(format, columns.clone(), out), opened: false };
        Self { format, columns, shared: Arc::new(Mutex::new(shared)) }
    }
}

impl<W: Write> Drop for Shared<W> {
    /// A run without rows still prints its header, as a batch query does.
    fn drop(&mut self) {
        if self.opened {
            // Every row went out when its tick ended, and any error with it.
            let _ = self.printer.finish();
        }
    }
}

#[async_trait]
impl<W: Write + Send + 'static> Sink for Printing<W> {
    fn schema(&self) -> SchemaRef {
        self.columns.clone()
    }

    fn describe(&self) -> String {
        format!("standard output as {}, at least once", self.format)
    }

    async fn inspect(&self, _: &str) -> Result<Option<Target>> {
        Ok(None)
    }

    async fn open(&self, request: &WriteRequest) -> Result<Vec<Box<dyn SinkWriter>>> {
        self.shared.lock().opened = true;
        let writer = || Writer { format: self.format, shared: self.shared.clone(), wrote: false };
        Ok((0..request.writers).map(|_| Box::new(writer()) as _).collect())
    }

    async fn commit(&self, _: &Commit) -> Result<()> {
        Ok(())
    }
}

struct Writer<W: Write> {
    format: OutputFormat,
    shared: Arc<Mutex<Shared<W>>>,
    wrote: bool,
}

impl<W: Write + Send> SinkWriter for Writer<W> {
    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.wrote = true;
        encode(self.format, rows).try_for_each(|encoded| {
            let encoded = encoded?;
            self.shared.lock().printer.print(encoded)
        })
    }

    fn end_tick(&mut self) -> Result<()> {
        if std::mem::take(&mut self.wrote) { self.shared.lock().printer.flush() } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use arrow::array::{ArrayRef, Int64Array};
    use freshet_core::ErrorKind;
    use futures::executor::block_on;
    use serde_json::json;

    use super::*;
    use crate::Blackhole;

    fn numbers(range: std::ops::Range<i64>) -> RecordBatch {
        let column: ArrayRef = Arc::new(Int64Array::from_iter_values(range));
        RecordBatch::try_from_iter([("n", column)]).unwrap()
    }

    fn writers(out: io::PipeWriter, writers: usize) -> Vec<Box<dyn SinkWriter>> {
        let sink = Printing::new(OutputFormat::Csv, numbers(0..0).schema(), out);
        let request = WriteRequest {
            pipeline: None,
            changes: Default::default(),
            replace: false,
            writers,
            memory: 0,
        };
        block_on(sink.open(&request)).unwrap()
    }

    #[test]
    fn workers_share_one_header_and_never_split_a_line() {
        let (mut pipe, out) = io::pipe().unwrap();
        let mut text = String::new();
        std::thread::scope(|scope| {
            for (mut writer, first) in writers(out, 4).into_iter().zip((0..).step_by(50_000)) {
                scope.spawn(move || {
                    writer.write(&numbers(first..first + 50_000)).unwrap();
                    writer.end_tick().unwrap();
                });
            }
            pipe.read_to_string(&mut text).unwrap();
        });
        let rows = text.strip_prefix("n\n").unwrap().lines();
        let mut rows: Vec<i64> = rows.map(|line| line.parse().unwrap()).collect();
        rows.sort();
        assert!(rows.into_iter().eq(0..200_000));
    }

    #[test]
    fn a_closed_pipe_is_told_apart() {
        let (pipe, out) = io::pipe().unwrap();
        drop(pipe);
        let mut writer = writers(out, 1).remove(0);
        writer.write(&numbers(0..1)).unwrap();
        assert_eq!(writer.end_tick().unwrap_err().kind(), ErrorKind::Closed);
    }

    #[test]
    fn only_at_least_once_is_promised() {
        for connection in [&Stdout::new(OutputFormat::Json) as &dyn Connection, &Blackhole] {
            let sink = |delivery| {
                let options = json!({ "delivery": delivery });
                connection.sink(numbers(0..0).schema(), options.as_object().unwrap())
            };
            assert!(sink("at_least_once").is_ok());
            assert!(sink("exactly_once").is_err_and(|it| it.to_string().contains("at_least_once")));
        }
    }
}
