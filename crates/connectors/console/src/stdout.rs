//! The `stdout` connection. Each worker encodes its own rows, and takes the table's one printer
//! only to hand them over, so the header is written once and lines stay whole.

use std::fmt;
use std::io::{self, Write};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use freshet_core::connector::{Connection, TableRequest};
use freshet_core::options::{self, Options};
use freshet_core::sink::{Changes, Commit, Sink, SinkWriter, Target, WriteRequest};
use freshet_core::source::Source;
use freshet_core::{Error, Result};
use freshet_formats::encode::Envelopes;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Delivery;
use crate::changes::{self, OP};
use crate::printer::{Encoded, OutputFormat, Printer, encode};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StdoutFormat {
    Table,
    Json,
    Csv,
    DebeziumJson,
}

impl StdoutFormat {
    fn layout(self) -> OutputFormat {
        match self {
            Self::Table => OutputFormat::Table,
            Self::Json | Self::DebeziumJson => OutputFormat::Json,
            Self::Csv => OutputFormat::Csv,
        }
    }
}

impl From<OutputFormat> for StdoutFormat {
    fn from(format: OutputFormat) -> Self {
        match format {
            OutputFormat::Table => Self::Table,
            OutputFormat::Json => Self::Json,
            OutputFormat::Csv => Self::Csv,
        }
    }
}

impl fmt::Display for StdoutFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A table that is printed.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct StdoutOptions {
    /// How rows are printed. By default, as `--format` says.
    pub format: Option<StdoutFormat>,
    /// Always `at_least_once`: rows are printed at once, and some again after a crash.
    pub delivery: Option<Delivery>,
}

#[derive(Clone, Copy, Debug)]
pub struct Stdout {
    format: StdoutFormat,
}

impl Stdout {
    /// `format` is for the tables that name none.
    pub fn new(format: OutputFormat) -> Self {
        Self { format: format.into() }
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
    format: StdoutFormat,
    columns: SchemaRef,
    shared: Arc<Mutex<Shared<W>>>,
}

struct Shared<W: Write> {
    printer: Printer<W>,
    opened: bool,
}

impl<W: Write> Printing<W> {
    fn new(format: StdoutFormat, columns: SchemaRef, out: W) -> Self {
        let printer = Printer::new(format.layout(), columns.clone(), out);
        Self { format, columns, shared: Arc::new(Mutex::new(Shared { printer, opened: false })) }
    }

    fn shows_op(&self, changes: &Changes) -> bool {
        *changes != Changes::Appends && self.format != StdoutFormat::DebeziumJson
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

    fn accepts(&self, changes: &Changes) -> Result<()> {
        if self.shows_op(changes) && self.columns.column_with_name(OP).is_some() {
            let message =
                format!("changing rows are printed with `{OP}`, which is a column already");
            return Err(Error::invalid(message).with_help("give the column another name with `AS`"));
        }
        Ok(())
    }

    async fn inspect(&self, _: &str) -> Result<Option<Target>> {
        Ok(None)
    }

    async fn open(&self, request: &WriteRequest) -> Result<Vec<Box<dyn SinkWriter>>> {
        let mut shared = self.shared.lock();
        if !std::mem::replace(&mut shared.opened, true) && self.shows_op(&request.changes) {
            shared.printer.set_columns(changes::columns_with_op(&self.columns));
        }
        let key = match &request.changes {
            Changes::Keyed(key) => Some(key),
            Changes::Appends | Changes::Unkeyed => None,
        };
        let writer = || Writer {
            format: self.format,
            envelopes: Envelopes::new(key.cloned()),
            shared: self.shared.clone(),
            wrote: false,
        };
        Ok((0..request.writers).map(|_| Box::new(writer()) as _).collect())
    }

    async fn commit(&self, _: &Commit) -> Result<()> {
        Ok(())
    }
}

struct Writer<W: Write> {
    format: StdoutFormat,
    envelopes: Envelopes,
    shared: Arc<Mutex<Shared<W>>>,
    wrote: bool,
}

impl<W: Write> Writer<W> {
    fn print(&mut self, encoded: Encoded) -> Result<()> {
        self.wrote = true;
        self.shared.lock().printer.print(encoded)
    }

    fn print_rows(&mut self, rows: &RecordBatch) -> Result<()> {
        encode(self.format.layout(), rows).try_for_each(|encoded| self.print(encoded?))
    }
}

impl<W: Write + Send> SinkWriter for Writer<W> {
    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        match self.format {
            StdoutFormat::DebeziumJson => self.change(rows, &vec![1; rows.num_rows()]),
            _ => self.print_rows(rows),
        }
    }

    fn change(&mut self, rows: &RecordBatch, weights: &[i64]) -> Result<()> {
        for copies in changes::copies(rows, weights) {
            let (rows, is_gone) = copies?;
            if self.format == StdoutFormat::DebeziumJson {
                let mut lines = Vec::new();
                self.envelopes.write(&rows, &is_gone, &mut lines)?;
                self.print(Encoded::Lines(lines))?;
            } else {
                self.print_rows(&changes::with_op(&rows, &is_gone)?)?;
            }
        }
        Ok(())
    }

    fn end_tick(&mut self) -> Result<()> {
        let mut deletes = Vec::new();
        self.envelopes.flush(&mut deletes);
        if !deletes.is_empty() {
            self.print(Encoded::Lines(deletes))?;
        }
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
        let sink = Printing::new(StdoutFormat::Csv, numbers(0..0).schema(), out);
        let request = WriteRequest {
            pipeline: None,
            changes: Default::default(),
            replace: false,
            writers,
            is_first: true,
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

    /// What is printed when these numbers, each with its weight, come or go.
    fn changed(format: StdoutFormat, changes: Changes, rows: &[(i64, i64)]) -> String {
        let (pipe, out) = io::pipe().unwrap();
        let (values, weights): (Vec<i64>, Vec<i64>) = rows.iter().copied().unzip();
        let column: ArrayRef = Arc::new(Int64Array::from(values));
        let rows = RecordBatch::try_from_iter([("n", column)]).unwrap();
        let sink = Printing::new(format, rows.schema(), out);
        sink.accepts(&changes).unwrap();
        let request = WriteRequest { changes, writers: 1, ..Default::default() };
        let mut writer = block_on(sink.open(&request)).unwrap().remove(0);
        writer.change(&rows, &weights).unwrap();
        writer.end_tick().unwrap();
        drop((sink, writer));
        io::read_to_string(pipe).unwrap()
    }

    #[test]
    fn each_copy_of_a_changing_row_is_a_line_with_its_op() {
        let printed = |format, rows| changed(format, Changes::Unkeyed, rows);
        let csv = printed(StdoutFormat::Csv, &[(1, 2), (2, -1)]);
        assert_eq!(csv, "n,_op\n1,insert\n1,insert\n2,delete\n");
        assert_eq!(printed(StdoutFormat::Csv, &[]), "n,_op\n");
        assert_eq!(printed(StdoutFormat::Csv, &[(1, -2500), (2, 1)]).lines().count(), 2502);
        assert_eq!(printed(StdoutFormat::Json, &[(2, -1)]), "{\"n\":2,\"_op\":\"delete\"}\n");
        assert_eq!(printed(StdoutFormat::Table, &[(2, 1)]), "n | _op\n--+-------\n2 | insert\n");
    }

    #[test]
    fn an_envelope_is_an_update_only_where_the_key_stays() {
        let printed = |key| changed(StdoutFormat::DebeziumJson, key, &[(1, -1), (2, 1)]);
        let apart = [
            r#"{"before":{"n":1},"after":null,"op":"d"}"#,
            r#"{"before":null,"after":{"n":2},"op":"c"}"#,
        ];
        assert!(printed(Changes::Keyed(vec![0])).lines().rev().eq(apart));
        assert!(printed(Changes::Unkeyed).lines().eq(apart));
        let update = r#"{"before":{"n":1},"after":{"n":2},"op":"u"}"#;
        assert!(printed(Changes::Keyed(vec![])).lines().eq([update]));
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
