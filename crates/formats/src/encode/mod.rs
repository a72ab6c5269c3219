//! Rows as text: JSON lines, CSV, and the cells of a table on a terminal.
//!
//! All three spell a value alike. Numbers are exact, timestamps are ISO 8601 (in UTC with a `Z` if
//! they have a zone), binary is hexadecimal, and nested values are JSON.

mod debezium;
pub(crate) mod scalar;
mod writer;

use arrow::array::{Array, RecordBatch};
use freshet_core::{Error, Result};

pub use self::debezium::Envelopes;
use self::writer::{Class, Writer};
use crate::value::number::Digits;

/// One object a line, its keys in the order of the columns.
pub fn json_lines(rows: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
    let object = Writer::object(rows.schema_ref().fields(), rows.columns(), scalar::hex)?;
    for row in 0..rows.num_rows() {
        object.json(row, out)?;
        out.push(b'\n');
    }
    Ok(())
}

/// NULL is an empty field, and empty text is `""`. Text that a spreadsheet would run as a formula
/// gets a `'` in front.
pub fn csv(rows: &RecordBatch, header: bool, out: &mut Vec<u8>) -> Result<()> {
    let writers =
        rows.columns().iter().map(|it| Writer::new(it, scalar::hex)).collect::<Result<Vec<_>>>()?;
    if header {
        for (at, field) in rows.schema_ref().fields().iter().enumerate() {
            out.extend((at > 0).then_some(b','));
            csv_field(field.name().as_bytes(), is_formula(field.name().as_bytes()), out);
        }
        out.push(b'\n');
    }
    let mut cell = Vec::new();
    for row in 0..rows.num_rows() {
        for (at, writer) in writers.iter().enumerate() {
            out.extend((at > 0).then_some(b','));
            cell.clear();
            match writer.plain(row, &mut cell)? {
                Class::Null => {}
                Class::Number => out.extend_from_slice(&cell),
                class => csv_field(&cell, class == Class::Text && is_formula(&cell), out),
            }
        }
        out.push(b'\n');
    }
    Ok(())
}

/// Each value as text, or `None` for NULL.
pub fn cells(column: &dyn Array) -> Result<Vec<Option<String>>> {
    let writer = Writer::new(column, scalar::hex)?;
    let cell = |row| {
        let mut cell = Vec::new();
        let is_null = writer.plain(row, &mut cell)? == Class::Null;
        (!is_null).then(|| String::from_utf8(cell).map_err(Error::internal)).transpose()
    };
    (0..column.len()).map(cell).collect()
}

pub(crate) fn decimal_text(unscaled: i128, scale: i8) -> Vec<u8> {
    let mut text = Vec::new();
    scalar::decimal(&unscaled.to_string(), scale, &mut text);
    text
}

fn is_formula(text: &[u8]) -> bool {
    matches!(text, [b'\t' | b'\r', ..])
        || (matches!(text.trim_ascii_start(), [b'=' | b'+' | b'-' | b'@', _, ..])
            && Digits::parse(text, b'.').is_err())
}

/// With no early exit, the compiler makes vector code of this.
fn has_any<const N: usize>(text: &[u8], marks: [u8; N]) -> bool {
    let is_mark = |byte: &u8| marks.iter().fold(0, |found, mark| found | u8::from(mark == byte));
    text.iter().fold(0, |found, byte| found | is_mark(byte)) != 0
}

fn csv_field(text: &[u8], is_guarded: bool, out: &mut Vec<u8>) {
    // Where a spreadsheet splits at semicolons or tabs, a formula could start after one.
    let is_quoted = text.is_empty() || has_any(text, *b",;\t\"\n\r");
    out.extend(is_quoted.then_some(b'"'));
    out.extend(is_guarded.then_some(b'\''));
    if !is_quoted {
        return out.extend_from_slice(text);
    }
    let mut from = 0;
    for quote in memchr::memchr_iter(b'"', text) {
        out.extend_from_slice(&text[from..=quote]);
        from = quote;
    }
    out.extend_from_slice(&text[from..]);
    out.push(b'"');
}
