//! Writes rows as they come, holding little. Its output is only ever given whole lines, so several
//! printers can share standard output.

use std::fmt;
use std::io::Write;
use std::str::FromStr;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use freshet_core::{Error, Result};
use freshet_formats::encode::{csv, json_lines};
use schemars::JsonSchema;
use serde::de::IntoDeserializer;
use serde::de::value::Error as NameError;
use serde::{Deserialize, Serialize};

use crate::table::{Cells, Table};

pub(crate) const ROWS_AT_ONCE: usize = 1024;
const BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OutputFormat {
    #[default]
    Table,
    Json,
    Csv,
}

impl fmt::Display for OutputFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for OutputFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::deserialize(name.into_deserializer())
            .map_err(|_: NameError| Error::invalid("the formats are table, json and csv"))
    }
}

pub(crate) enum Encoded {
    Lines(Vec<u8>),
    Cells(Cells),
}

/// The costly half of printing, which needs no printer.
pub(crate) fn encode(
    format: OutputFormat,
    rows: &RecordBatch,
) -> impl Iterator<Item = Result<Encoded>> {
    (0..rows.num_rows()).step_by(ROWS_AT_ONCE).map(move |first| {
        let rows = rows.slice(first, ROWS_AT_ONCE.min(rows.num_rows() - first));
        let mut lines = Vec::new();
        match format {
            OutputFormat::Table => return Cells::of(&rows).map(Encoded::Cells),
            OutputFormat::Json => json_lines(&rows, &mut lines)?,
            OutputFormat::Csv => csv(&rows, false, &mut lines)?,
        }
        Ok(Encoded::Lines(lines))
    })
}

pub struct Printer<W: Write> {
    format: OutputFormat,
    columns: SchemaRef,
    table: Table,
    /// Whether the CSV header is behind us.
    begun: bool,
    lines: Vec<u8>,
    out: W,
}

impl<W: Write> Printer<W> {
    pub fn new(format: OutputFormat, columns: SchemaRef, out: W) -> Self {
        Self { format, table: Table::new(&columns), columns, begun: false, lines: Vec::new(), out }
    }

    pub fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        encode(self.format, rows).try_for_each(|encoded| self.print(encoded?))
    }

    /// Sends every row written so far.
    pub fn flush(&mut self) -> Result<()> {
        self.table.draw(&mut self.lines);
        self.send()?;
        Ok(self.out.flush()?)
    }

    /// Like [`Self::flush`], and writes the header even if there were no rows.
    pub fn finish(&mut self) -> Result<()> {
        self.csv_header()?;
        if self.format == OutputFormat::Table {
            self.table.draw_header(&mut self.lines);
        }
        self.flush()
    }

    /// For use before anything is written.
    pub(crate) fn set_columns(&mut self, columns: SchemaRef) {
        (self.table, self.columns) = (Table::new(&columns), columns);
    }

    pub(crate) fn print(&mut self, encoded: Encoded) -> Result<()> {
        self.csv_header()?;
        match encoded {
            Encoded::Lines(mut lines) => self.lines.append(&mut lines),
            Encoded::Cells(cells) => self.table.add(cells, &mut self.lines),
        }
        if self.lines.len() >= BUFFER_BYTES { self.send() } else { Ok(()) }
    }

    fn csv_header(&mut self) -> Result<()> {
        let first = !std::mem::replace(&mut self.begun, true);
        if first && self.format == OutputFormat::Csv && !self.columns.fields().is_empty() {
            csv(&RecordBatch::new_empty(self.columns.clone()), true, &mut self.lines)?;
        }
        Ok(())
    }

    fn send(&mut self) -> Result<()> {
        let sent = self.out.write_all(&self.lines);
        self.lines.clear();
        sent.map_err(|error| Error::from(error).context("could not print"))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Int64Array, StringArray};

    use super::*;

    fn batch(rows: &[(Option<&str>, Option<i64>)]) -> RecordBatch {
        let names: ArrayRef = Arc::new(StringArray::from_iter(rows.iter().map(|it| it.0)));
        let counts: ArrayRef = Arc::new(Int64Array::from_iter(rows.iter().map(|it| it.1)));
        RecordBatch::try_from_iter([("name", names), ("n", counts)]).unwrap()
    }

    /// Each inner slice is written, and then flushed.
    fn printed(format: OutputFormat, ticks: &[&[RecordBatch]]) -> String {
        let mut printer = Printer::new(format, batch(&[]).schema(), Vec::new());
        for tick in ticks {
            tick.iter().for_each(|rows| printer.write(rows).unwrap());
            printer.flush().unwrap();
        }
        printer.finish().unwrap();
        String::from_utf8(printer.out).unwrap()
    }

    #[test]
    fn a_table_is_aligned_escaped_and_widens_as_it_streams() {
        let first = [batch(&[(Some("東京"), Some(5))]), batch(&[(Some("a\n\x1b"), None)])];
        let later = [batch(&[(None, Some(123_456))])];
        let expected = [
            r"name      |    n",
            r"----------+-----",
            r"東京      |    5",
            r"a\n\u{1b} | NULL",
            r"NULL      | 123456",
        ];
        let text = printed(OutputFormat::Table, &[&[], &first, &later]);
        assert_eq!(text.lines().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn the_header_is_written_once_even_without_rows() {
        let one = [batch(&[(Some("a,b"), Some(1))])];
        assert_eq!(printed(OutputFormat::Csv, &[&one, &one]), "name,n\n\"a,b\",1\n\"a,b\",1\n");
        assert_eq!(printed(OutputFormat::Csv, &[]), "name,n\n");
        assert_eq!(printed(OutputFormat::Table, &[]), "name | n\n-----+--\n");
        assert_eq!(printed(OutputFormat::Json, &[]), "");
    }

    #[test]
    fn a_long_result_goes_out_before_it_ends() {
        for format in [OutputFormat::Table, OutputFormat::Json, OutputFormat::Csv] {
            let mut printer = Printer::new(format, batch(&[]).schema(), Vec::new());
            printer.write(&batch(&vec![(Some("some name"), Some(1)); 50_000])).unwrap();
            assert!(printer.lines.len() < BUFFER_BYTES && printer.out.len() > 500_000);
        }
    }
}
