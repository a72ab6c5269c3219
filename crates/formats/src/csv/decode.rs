//! Puts the fields of CSV records into columns.

use arrow::datatypes::DataType;

use super::header::Header;
use super::split::{Field, Row};
use crate::column::{Column, Kind};
use crate::json::{self, Action, Keys};
use crate::options::Settings;
use crate::text::Rows;
use crate::value::{self, Spelling, Unfit};

pub fn decode_rows(
    text: &[u8],
    header: &Header,
    keys: &Keys,
    settings: &Settings,
    rows: &mut Rows,
) {
    // The JSON in a field has JSON's decimal point, whatever the file's is.
    let json_spelling = Spelling { point: b'.', thousands: None, ..settings.spelling.clone() };
    let json = json::Decoder::new(&json_spelling);
    let mut decoder = Decoder { text, header, keys, settings, json, scratch: Vec::new() };
    let (mut row, mut start, mut line) = (Row::default(), 0, 0);
    while start < text.len() {
        header.dialect.split(text, start, header.width, &mut row);
        if !row.is_empty() {
            match decoder.record(&row, &mut rows.columns) {
                Ok(()) => rows.accept(start..row.end, line),
                Err(error) => rows.reject(start..row.end, line, error),
            }
        }
        (start, line) = (row.end + 1, line + row.breaks + 1);
    }
}

impl Row {
    /// Why this can't be a row of a table that is `width` fields wide, if it can't.
    pub fn flaw(&self, width: usize) -> Option<String> {
        let count = self.count;
        if self.has_stray_quote {
            Some(format!(
                "field {} opens a quote that doesn't close at the end of a field, within \
                 `max_record_size`; double the quotes inside a quoted field, or set `quote = ''`",
                count + 1
            ))
        } else if self.reach > width {
            Some(format!("the row has {count} fields, but there are {width} columns"))
        } else if self.breaks > 0 && count < width {
            Some(format!(
                "a quote joins {} lines into a row with {count} of the {width} fields",
                self.breaks + 1
            ))
        } else {
            None
        }
    }
}

struct Decoder<'a> {
    text: &'a [u8],
    header: &'a Header,
    keys: &'a Keys,
    settings: &'a Settings,
    json: json::Decoder<'a>,
    scratch: Vec<u8>,
}

impl Decoder<'_> {
    fn record(&mut self, row: &Row, columns: &mut [Column]) -> Result<(), String> {
        if let Some(flaw) = row.flaw(self.header.width) {
            return Err(flaw);
        }
        for (key, place) in self.keys.fields.iter().zip(&self.header.places) {
            if key.action == Action::Skip {
                continue;
            }
            let field = place.and_then(|at| row.fields.get(at));
            let is_text = matches!(key.field.data_type(), DataType::Utf8 | DataType::Binary);
            match (field.filter(|it| !it.is_null(self.text, is_text, self.settings)), key.action) {
                (None, _) if !key.field.is_nullable() => {
                    return Err(format!(
                        "column `{}`: it has no value, but is declared NOT NULL",
                        key.field.name()
                    ));
                }
                (None, Action::Read(at)) => columns[at as usize].push_null(),
                (Some(field), Action::Read(at)) => self.value(*field, &mut columns[at as usize])?,
                _ => {}
            }
        }
        Ok(())
    }

    #[inline]
    fn value(&mut self, field: Field, column: &mut Column) -> Result<(), String> {
        let (text, plan) = (field.contents(self.text, &mut self.scratch), column.plan);
        if column.kind.is_nested() {
            let taken = self.json.whole(text, column);
            return taken.map_err(|it| {
                format!("column `{}`: {}", plan.field.name(), it.explain_value(text))
            });
        }
        column.push_text(text, &self.settings.spelling).map_err(|unfit| {
            let hint = hint(unfit, text.trim_ascii(), plan.kind);
            format!("column `{}`: {}{hint}", plan.field.name(), plan.explain(unfit, text))
        })
    }
}

impl Field {
    /// Quotes make an empty field or a word of `null_values` into text, where text is wanted.
    #[inline]
    pub fn is_null(self, text: &[u8], is_text: bool, settings: &Settings) -> bool {
        let raw = &text[self.start..self.end];
        let is_empty = if is_text { raw.is_empty() } else { raw.trim_ascii_start().is_empty() };
        !(is_text && self.is_quoted) && (is_empty || settings.is_null_value(raw))
    }
}

#[cold]
fn hint(unfit: Unfit, text: &[u8], kind: Kind) -> String {
    let is_figures = str::from_utf8(text).is_ok_and(|text| {
        let is_mark = |it| ",.' \u{a0}\u{202f}".contains(it);
        let mut groups = text.trim_start_matches(['-', '\u{2212}']).split(is_mark);
        groups.all(|it| !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_digit()))
    });
    if value::is_common_null(text) || text == b"-" {
        format!("; if it stands for NULL, set `null_values = '{}'`", String::from_utf8_lossy(text))
    } else if unfit == Unfit::Malformed && kind.is_numeric() && is_figures {
        "; say how numbers are written with `decimal_separator` and `thousands_separator`".into()
    } else {
        String::new()
    }
}
