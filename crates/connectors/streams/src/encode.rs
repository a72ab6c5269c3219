//! Makes keys and values of rows. A row that goes becomes a tombstone, unless another takes its place.

use std::sync::Arc;

use arrow::array::{AsArray, BinaryArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};
use freshet_core::sink::Changes;
use freshet_core::{Error, Result};
use freshet_formats::encode::{Envelopes, cells, json_lines};
use indexmap::IndexSet;
use itertools::Itertools;

use crate::{StreamFormat, keys};

/// Past so many, the keys that have gone wait no longer for their replacements.
const MAX_GONE: usize = 100_000;

/// Takes a record's key and value.
pub type Push<'a> = &'a mut dyn FnMut(Option<&[u8]>, Option<&[u8]>) -> Result<()>;

/// Gives each row's value in a format of its own.
pub type Spelling = Arc<dyn Fn(&RecordBatch) -> Result<BinaryArray> + Send + Sync>;

#[derive(Clone)]
pub struct Encoder {
    format: StreamFormat,
    pub key: Vec<usize>,
    /// Set if the key is one column that says where a record goes: the others, which make its value.
    beside_address: Option<Vec<usize>>,
    pub spelling: Option<Spelling>,
    gone: IndexSet<String>,
}

impl Encoder {
    /// `target` is what is written.
    pub fn new(
        target: &str,
        format: StreamFormat,
        columns: &Schema,
        key: &[String],
    ) -> Result<Self> {
        if format == StreamFormat::Raw && columns.fields().len() != 1 {
            return Err(Error::invalid(format!("{target} has raw records, and takes one column")));
        }
        let key = key.iter().map(|it| Self::position("key", it, columns)).try_collect()?;
        Ok(Self { format, key, beside_address: None, spelling: None, gone: IndexSet::new() })
    }

    /// The column of an `address` gives each record's key as text, or none if it is NULL, and is left out of its value.
    pub fn addressed(
        target: &str,
        format: StreamFormat,
        columns: &Schema,
        address: usize,
    ) -> Result<Self> {
        let others = Vec::from_iter((0..columns.fields().len()).filter(|it| *it != address));
        let plain = Self::new(target, format, &columns.project(&others)?, &[])?;
        Ok(Self { key: vec![address], beside_address: Some(others), ..plain })
    }

    /// Of the column that an option names.
    pub fn position(option: &str, name: &str, columns: &Schema) -> Result<usize> {
        let alike = || columns.fields().iter().position(|it| it.name().eq_ignore_ascii_case(name));
        let found = columns.index_of(name).ok().or_else(alike);
        found.ok_or_else(|| {
            Error::invalid(format!("option `{option}`: there is no stored column `{name}`"))
        })
    }

    /// Without a key of its own, that of an updating query.
    #[must_use]
    pub fn keyed_like(&self, changes: &Changes) -> Self {
        match (changes, &self.key[..], self.format) {
            (Changes::Keyed(key), [], StreamFormat::Json) => {
                Self { key: key.clone(), ..self.clone() }
            }
            _ => self.clone(),
        }
    }

    /// Whether readers can follow such changes.
    pub fn takes(&self, changes: &Changes) -> bool {
        match changes {
            Changes::Appends => true,
            _ if self.key.is_empty() => self.format == StreamFormat::DebeziumJson,
            // Its key may have further columns, as long as it tells the rows apart.
            Changes::Keyed(key) => key.iter().all(|it| self.key.contains(it)),
            Changes::Unkeyed => false,
        }
    }

    pub fn change(&mut self, rows: &RecordBatch, weights: &[i64], push: Push) -> Result<()> {
        let keys = match &self.key[..] {
            [] => Vec::new(),
            [address] if self.beside_address.is_some() => cells(rows.column(*address))?,
            key => keys::of_rows(&rows.project(key)?)?.into_iter().map(Some).collect(),
        };
        let others = self.beside_address.as_ref().map(|it| rows.project(it)).transpose()?;
        let (format, rows, mut text) = (self.format, others.as_ref().unwrap_or(rows), Vec::new());
        let raw = match &self.spelling {
            Some(spell) => Some(spell(rows)?),
            None => (format == StreamFormat::Raw).then(|| bare(rows)).transpose()?,
        };
        match format {
            _ if raw.is_some() => {}
            StreamFormat::Json => json_lines(rows, &mut text)?,
            StreamFormat::DebeziumJson => Envelopes::new(None).write(
                rows,
                &Vec::from_iter(weights.iter().map(|it| *it < 0)),
                &mut text,
            )?,
            StreamFormat::Raw => {}
        }
        let (mut ends, mut start) = (memchr::memchr_iter(b'\n', &text), 0);
        let mut raw = raw.iter().flatten();
        for (row, weight) in weights.iter().enumerate() {
            let line = ends.next().map(|end| &text[std::mem::replace(&mut start, end + 1)..end]);
            let (key, value) =
                (keys.get(row).and_then(Option::as_ref), line.or(raw.next().flatten()));
            if *weight < 0 && format != StreamFormat::DebeziumJson {
                self.gone.extend(key.cloned());
                continue;
            }
            key.map(|it| self.gone.swap_remove(it));
            (0..weight.abs()).try_for_each(|_| push(key.map(String::as_bytes), value))?;
        }
        if self.gone.len() > MAX_GONE { self.bury(push) } else { Ok(()) }
    }

    /// Gives the tombstones that are owed.
    pub fn bury(&mut self, push: Push) -> Result<()> {
        std::mem::take(&mut self.gone).iter().try_for_each(|key| push(Some(key.as_bytes()), None))
    }
}

/// Text and bytes as they are, and any other value as text.
fn bare(rows: &RecordBatch) -> Result<BinaryArray> {
    match rows.column(0) {
        column if column.data_type().is_string() || column.data_type().is_binary() => {
            Ok(cast(column, &DataType::Binary)?.as_binary().clone())
        }
        column => Ok(cells(column)?.into_iter().collect()),
    }
}
