//! Compares rows, in any order. Values are compared as the text that their column's type gives them,
//! so `6.5` is the `DECIMAL` 6.50.

use std::collections::BTreeMap;
use std::io::Cursor;
use std::iter::repeat_n;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use freshet_core::{Error, Result, Span};
use freshet_formats::{Format, TextDecoder, TextOptions, TextReader, encode};
use itertools::Itertools;
use serde_json::value::RawValue;

use super::rows::{Rows, column};
use super::targets::Table;

/// A value as `--format csv` spells it, or NULL.
pub type Cell = Option<String>;

/// How a target differs from what was expected of it.
pub struct Difference {
    /// Of the `expect`.
    pub line: u64,
    pub target: String,
    /// Those that were compared.
    pub columns: Vec<String>,
    /// Each with its line, unless it is of the batch answer.
    pub missing: Vec<(Option<u64>, Vec<Cell>)>,
    pub extra: Vec<Vec<Cell>>,
    /// So far. They are often why a row is missing.
    pub rejects: Vec<Reject>,
}

pub struct Reject {
    /// Of the row in the test file, if it can be traced to one.
    pub line: Option<u64>,
    pub reason: String,
    pub error: String,
}

/// Some of a table's columns, and the rows that it should have in them.
pub(super) struct Expected {
    columns: Vec<usize>,
    rows: Vec<(Option<u64>, Vec<Cell>)>,
}

impl Expected {
    pub fn like(table: &Table) -> Self {
        let columns = (0..table.schema.fields().len()).collect();
        Self { columns, rows: each(table).map(|row| (None, row.clone())).collect() }
    }

    /// The columns are those that `rows` name, or all if they name none.
    pub fn written(rows: &Rows, target: &str, schema: &Schema) -> Result<Self> {
        let names = names(schema);
        let mut columns = Vec::new();
        if let Some((header, span)) = &rows.header {
            let found =
                header.iter().map(|it| column(it, target, &names).map_err(|it| it.at(*span)));
            columns = found.try_collect()?;
        }
        let mut objects: Vec<BTreeMap<usize, &RawValue>> = Vec::new();
        for (line, text) in &rows.objects {
            let members = serde_json::from_str::<BTreeMap<String, &RawValue>>(text);
            let object =
                members.map_err(|_| Error::invalid("this is no JSON object")).and_then(|it| {
                    it.into_iter()
                        .map(|(name, value)| Ok((column(&name, target, &names)?, value)))
                        .collect()
                });
            let place = Span { start: (*line, 1), end: (*line, u64::MAX) };
            objects.push(object.map_err(|it: Error| it.at(place))?);
        }
        if columns.is_empty() {
            columns = objects.iter().flat_map(|it| it.keys().copied()).sorted().dedup().collect();
        }
        if columns.is_empty() {
            columns = (0..names.len()).collect();
        }
        let mut rows = rows.objects.iter().map(|it| (Some(it.0), Vec::new())).collect_vec();
        for index in &columns {
            let values = objects.iter().map(|it| it.get(index).map_or("null", |it| it.get()));
            let cells = spelled(&values.collect_vec(), schema.field(*index).data_type())?;
            rows.iter_mut().zip(cells).for_each(|((_, row), cell)| row.push(cell));
        }
        Ok(Self { columns, rows })
    }

    pub fn differences(self, found: &Table, target: &str, line: u64) -> Option<Difference> {
        let fields = self.columns.iter().map(|it| found.schema.field(*it)).collect_vec();
        let exact = |row: &[Cell]| -> Vec<Cell> {
            let cells = row.iter().zip(&fields);
            cells.filter(|it| !it.1.data_type().is_floating()).map(|it| it.0.clone()).collect()
        };
        let found =
            each(found).map(|row| self.columns.iter().map(|it| row[*it].clone()).collect_vec());
        let mut unmatched: BTreeMap<_, Vec<Vec<Cell>>> = BTreeMap::new();
        found.for_each(|row| unmatched.entry(exact(&row)).or_default().push(row));
        let mut missing = self.rows;
        // An equal row goes first, so that one that is merely near can't take its place.
        for tolerance in [0.0, 1.0] {
            missing.retain(|(_, row)| {
                let Some(alike) = unmatched.get_mut(&exact(row)) else { return true };
                let is_near = |other: &Vec<Cell>| {
                    itertools::izip!(row, other, &fields)
                        .all(|(a, b, field)| a == b || apart(a, b, field.data_type()) < tolerance)
                };
                alike.iter().position(is_near).map(|it| alike.swap_remove(it)).is_none()
            });
        }
        let extra = unmatched.into_values().flatten().sorted().collect_vec();
        let (target, columns) =
            (target.to_owned(), fields.iter().map(|it| it.name().clone()).collect());
        (!(missing.is_empty() && extra.is_empty())).then(|| Difference {
            line,
            target,
            columns,
            missing,
            extra,
            rejects: Vec::new(),
        })
    }
}

fn names(schema: &Schema) -> Vec<String> {
    schema.fields().iter().map(|it| it.name().clone()).collect()
}

fn each(table: &Table) -> impl Iterator<Item = &Vec<Cell>> {
    table.rows.iter().flat_map(|(row, count)| repeat_n(row, *count as usize))
}

/// How far apart two floating-point numbers are, in units of what the order of a sum may cause.
fn apart(a: &Cell, b: &Cell, data_type: &DataType) -> f64 {
    let number = |cell: &Cell| cell.as_ref().and_then(|it| it.parse().ok()).unwrap_or(f64::NAN);
    let (a, b): (f64, f64) = (number(a), number(b));
    let share = if *data_type == DataType::Float64 { 1e-9 } else { 1e-5 };
    (a - b).abs() / (share * a.abs().max(b.abs()).max(1e-3))
}

/// JSON values, as a column of this type spells them. One that doesn't fit stays as it was written.
fn spelled(values: &[&str], data_type: &DataType) -> Result<Vec<Cell>> {
    let as_written = |json: &&str| serde_json::from_str(json).unwrap_or(Some((*json).to_owned()));
    let mut cells: Vec<Cell> = values.iter().map(as_written).collect();
    let schema = Arc::new(Schema::new(vec![Field::new("v", data_type.clone(), true)]));
    let Ok(decoder) = TextDecoder::new(Format::Json, &TextOptions::default(), schema, &[0], true)
    else {
        return Ok(cells);
    };
    let text: String = values.iter().map(|it| format!("{{\"v\":{it}}}\n")).collect();
    let input = Box::new(Cursor::new(text));
    let mut reader = TextReader::open("the expected rows".into(), input, decoder, None, false)?;
    while let Some(chunk) = reader.next(1 << 20)? {
        let (decoded, places) = chunk.decode()?;
        let lines = places.iter().flat_map(|it| it.lines.values());
        for (line, cell) in lines.zip(encode::cells(decoded.rows.column(0))?) {
            cells[*line as usize - 1] = cell;
        }
    }
    Ok(cells)
}
