//! Works out columns from a bounded sample of a table's files.
//!
//! The sample is cut by the same reader, and its values are tried by the same parsers, as will read
//! the files afterwards. So what is inferred from a record can decode that record.

mod shape;

use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use freshet_core::{Error, Result};

use self::shape::{MAX_COLUMNS, Object, Shape};
use crate::csv::{Header, Row};
use crate::debezium::{Description, Envelope};
use crate::json::{Problem, Scanner, Syntax};
use crate::text::{BOM, Framing};
use crate::{Format, Input, NullValues, TextDecoder, TextOptions, TextReader, value};

const MAX_FILES: usize = 64;
const MAX_BYTES: usize = 16 << 20;
const MAX_BYTES_OF_A_FILE: usize = 4 << 20;
const CHUNK: usize = 256 << 10;
/// An object with more keys than this holds data in them, and is kept as JSON text.
const MAX_STRUCT_FIELDS: usize = 256;
/// What nests deeper than this is kept as JSON text.
const MAX_DEPTH: usize = 16;

pub struct Inference {
    options: TextOptions,
    decoder: Result<Arc<TextDecoder>>,
    columns: Object,
    /// The columns that the schemas of change events name, and the last of those schemas.
    described: Vec<FieldRef>,
    last_schema: Vec<u8>,
    /// How many shapes have been made, at any depth.
    shapes: usize,
    files: usize,
    bytes: usize,
    /// The number of columns in the narrowest CSV header.
    narrowest: usize,
    /// Whether commas could be decimal points: no option says, and all the files have semicolons.
    may_have_decimal_commas: bool,
    first_fault: Option<Error>,
}

impl Inference {
    pub fn new(format: Format, options: &TextOptions) -> Self {
        Self {
            options: options.clone(),
            decoder: TextDecoder::for_inference(format, options).map(Arc::new),
            columns: Object::default(),
            described: Vec::new(),
            last_schema: Vec::new(),
            shapes: 0,
            files: 0,
            bytes: 0,
            narrowest: usize::MAX,
            may_have_decimal_commas: format == Format::Csv
                && options.decimal_separator.is_none()
                && options.thousands_separator.is_none(),
            first_fault: None,
        }
    }

    /// Samples the start of a file. Broken records are left out.
    pub fn add(&mut self, name: &str, input: Box<dyn Input>, growing: bool) -> Result<()> {
        let decoder = self.decoder.clone()?;
        let mut reader = TextReader::open(name.into(), input, decoder.clone(), None, growing)?;
        let header = match reader.framing() {
            Some(Framing::Csv(header)) => Some(header.clone()),
            _ => None,
        };
        if let Some(header) = &header {
            for name in &header.names[..header.width] {
                self.columns.member(name, &mut self.shapes);
            }
            self.narrowest = self.narrowest.min(header.width);
            self.may_have_decimal_commas &= header.dialect.delimiter == b';';
        }
        let mut sampled = 0;
        while sampled < MAX_BYTES_OF_A_FILE
            && self.shapes <= MAX_COLUMNS
            && let Some(chunk) = reader.next(CHUNK)?
        {
            sampled = reader.position().offset as usize;
            match &header {
                Some(header) => self.add_csv(chunk.text(), header, &decoder),
                None if decoder.settings.format == Format::DebeziumJson => chunk
                    .json_records()
                    .into_iter()
                    .for_each(|it| self.add_event(name, it, &decoder)),
                None => chunk
                    .json_records()
                    .into_iter()
                    .for_each(|it| self.add_json(name, it, &decoder)),
            }
        }
        if self.shapes > MAX_COLUMNS {
            return Err(Error::data(format!(
                "{name}: there are more than {MAX_COLUMNS} columns and nested fields to infer"
            ))
            .with_help("declare the columns that you need"));
        }
        self.bytes += sampled;
        self.files += usize::from(sampled > 0);
        Ok(())
    }

    /// Whether another file would be sampled.
    pub fn wants_more(&self) -> bool {
        self.files < MAX_FILES && self.bytes < MAX_BYTES
    }

    /// The options under which the sample decodes as the inferred columns: those that were given,
    /// and for CSV also the `null_values` found among numbers and times, a decimal comma, and
    /// `allow_missing_columns` if the headers differ.
    pub fn options(&self) -> TextOptions {
        let mut options = self.options.clone();
        if self.has_decimal_commas() {
            options.decimal_separator = Some(",".into());
        }
        let words = self.columns.null_words(self.has_decimal_commas());
        if !words.is_empty() {
            options.null_values = Some(NullValues::List(words));
        }
        if self.narrowest < self.columns.len() && options.header != Some(false) {
            options.allow_missing_columns.get_or_insert(true);
        }
        options
    }

    /// The columns, all nullable, to be read with [`Self::options`]. There are none if the sample had no records.
    pub fn finish(mut self) -> Result<SchemaRef> {
        if self.has_decimal_commas() {
            self.columns.take_decimal_commas();
        }
        self.decoder?;
        let mut fields = self.columns.fields().to_vec();
        for field in &mut fields {
            if let Some(described) = self.described.iter().find(|it| it.name() == field.name()) {
                *field = described.clone();
            }
        }
        match self.first_fault {
            Some(fault) if fields.is_empty() => Err(fault),
            _ => Ok(Arc::new(Schema::new(fields))),
        }
    }

    fn has_decimal_commas(&self) -> bool {
        self.may_have_decimal_commas && self.columns.has_decimal_commas()
    }

    fn add_csv(&mut self, text: &[u8], header: &Header, decoder: &TextDecoder) {
        let settings = &decoder.settings;
        let (mut row, mut start, mut scratch) = (Row::default(), 0, Vec::new());
        let with_commas = value::Spelling { point: b',', ..settings.spelling.clone() };
        let mut places = Vec::new();
        while start < text.len() {
            header.dialect.split(text, start, header.names.len(), &mut row);
            start = row.end + 1;
            let is_broken = row.flaw(header.names.len().min(header.width.max(row.reach))).is_some();
            // A line without any delimiter is more likely a footnote than a row.
            if row.is_empty() || is_broken || (row.count == 1 && header.width > 1) {
                continue;
            }
            // Unnamed fields at the end of the header are columns once they hold something.
            for name in header.names.iter().take(row.reach).skip(places.len()) {
                places.push(self.columns.member(name, &mut self.shapes));
            }
            for (field, &place) in row.fields.iter().zip(&places) {
                if field.is_null(text, false, settings) {
                    continue;
                }
                let cell = field.contents(text, &mut scratch).trim_ascii();
                if self.options.null_values.is_none() && value::is_common_null(cell) {
                    self.columns.add_null_word(place, cell);
                } else {
                    self.columns.shape(place).add_cell(cell, &settings.spelling);
                    if self.may_have_decimal_commas {
                        self.columns.add_cell_with_commas(place, cell, &with_commas);
                    }
                }
            }
        }
    }

    fn add_event(&mut self, name: &str, record: &[u8], decoder: &TextDecoder) {
        let text = record.strip_prefix(BOM).unwrap_or(record).trim_ascii();
        if text.is_empty() {
            return;
        }
        let scanner = &Scanner { text, multiline: true };
        let read = Envelope::read(scanner, 0, &self.last_schema, |_, _| None);
        let read = read.map_err(|syntax| syntax.explain(text, 0..text.len()));
        let (schema, images) =
            match read.and_then(|(it, _)| Ok((it.schema.clone(), it.images(text, true)?))) {
                Ok(event) => event,
                Err(why) => return self.note_fault(name, why),
            };
        for start in images.into_iter().flatten() {
            if let Ok(end) = scanner.value(start, 0) {
                self.add_json(name, &text[start..end], decoder);
            }
        }
        if let Some(schema) = schema.map(|it| &text[it]).filter(|it| **it != self.last_schema) {
            self.last_schema = schema.to_vec();
            let newer = Description::of_row(schema).unwrap_or_default().columns();
            self.described.retain(|old| newer.find(old.name()).is_none());
            self.described.extend(newer.iter().cloned());
        }
    }

    fn note_fault(&mut self, name: &str, why: String) {
        self.first_fault.get_or_insert_with(|| {
            Error::data(format!(
                "{name}: no columns can be inferred, as no record can be read: {why}"
            ))
        });
    }

    fn add_json(&mut self, name: &str, record: &[u8], decoder: &TextDecoder) {
        let text = record.strip_prefix(BOM).unwrap_or(record).trim_ascii();
        if text.is_empty() {
            return;
        }
        let scanner = Scanner { text, multiline: true };
        let mut walk = Walk {
            scanner,
            spelling: &decoder.settings.spelling,
            shapes: &mut self.shapes,
            scratch: Vec::new(),
        };
        let walked = match scanner.value(0, 0) {
            _ if text[0] != b'{' => Problem::Object.at(0),
            Ok(end) if end < text.len() => Problem::End.at(end),
            Ok(_) => walk.object(0, &mut self.columns, 1),
            broken => broken,
        };
        if let (Err(syntax), None) = (walked, &self.first_fault) {
            self.note_fault(name, syntax.explain(text, 0..text.len()));
        }
    }
}

/// A walk through one well-formed record.
struct Walk<'a> {
    scanner: Scanner<'a>,
    spelling: &'a value::Spelling,
    shapes: &'a mut usize,
    scratch: Vec<u8>,
}

impl Walk<'_> {
    fn object(&mut self, at: usize, object: &mut Object, depth: usize) -> Result<usize, Syntax> {
        let scanner = self.scanner;
        scanner.items(at, |at| {
            let (name, start) = scanner.name(at, &mut self.scratch)?;
            let name = str::from_utf8(name).or(Problem::KeyEncoding.at(at))?;
            if *self.shapes > MAX_COLUMNS || (depth > 1 && object.len() > MAX_STRUCT_FIELDS) {
                return scanner.value(start, depth);
            }
            let place = object.member(name, self.shapes);
            self.value(start, object.shape(place), depth)
        })
    }

    fn value(&mut self, at: usize, shape: &mut Shape, depth: usize) -> Result<usize, Syntax> {
        let scanner = self.scanner;
        let first = scanner.byte(at);
        match (first, &shape) {
            (b'{', Shape::Unknown) if depth < MAX_DEPTH => {
                *shape = Shape::Object(Object::default())
            }
            (b'[', Shape::Unknown) if depth < MAX_DEPTH => *shape = Shape::List(Box::default()),
            _ => {}
        }
        match (first, &mut *shape) {
            (b'{', Shape::Object(object)) => {
                let end = self.object(at, object, depth + 1)?;
                if object.len() > MAX_STRUCT_FIELDS {
                    *self.shapes -= object.size();
                    *shape = Shape::Text;
                }
                return Ok(end);
            }
            (b'[', Shape::List(item)) => {
                return scanner.items(at, |at| self.value(at, item, depth + 1));
            }
            (b'n', _) | (_, Shape::Text) => {}
            (b'"', _) => {
                shape.add_string(scanner.contents(at, &mut self.scratch)?.0, self.spelling)
            }
            (b'{' | b'[', _) => *shape = Shape::Text,
            _ => shape.add_cell(&scanner.text[at..scanner.value(at, depth)?], self.spelling),
        }
        scanner.value(at, depth)
    }
}
