//! Makes keys and values of rows. A row that goes becomes a tombstone, unless another takes its place.

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};
use freshet_core::sink::Changes;
use freshet_core::{Error, Result};
use freshet_formats::encode::{Envelopes, json_lines};
use indexmap::IndexSet;
use itertools::Itertools;

use crate::decode::is_raw;
use crate::{StreamFormat, keys};

/// Past so many, the keys that have gone wait no longer for their replacements.
const MAX_GONE: usize = 100_000;

/// Takes a record's key and value.
pub type Push<'a> = &'a mut dyn FnMut(Option<&[u8]>, Option<&[u8]>) -> Result<()>;

#[derive(Clone)]
pub struct Encoder {
    format: StreamFormat,
    pub key: Vec<usize>,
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
        if format == StreamFormat::Raw && !is_raw(columns) {
            return Err(Error::invalid(format!(
                "{target} is a raw stream, and takes one VARCHAR or BYTEA column"
            )));
        }
        let position = |name: &String| {
            let alike =
                || columns.fields().iter().position(|it| it.name().eq_ignore_ascii_case(name));
            let found = columns.index_of(name).ok().or_else(alike);
            found.ok_or_else(|| {
                Error::invalid(format!("option `key`: there is no stored column `{name}`"))
            })
        };
        Ok(Self { format, key: key.iter().map(position).try_collect()?, gone: IndexSet::new() })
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
        let (format, mut text) = (self.format, Vec::new());
        let raw = (format == StreamFormat::Raw)
            .then(|| cast(rows.column(0), &DataType::Binary))
            .transpose()?;
        match format {
            StreamFormat::Json => json_lines(rows, &mut text)?,
            StreamFormat::DebeziumJson => Envelopes::new(None).write(
                rows,
                &Vec::from_iter(weights.iter().map(|it| *it < 0)),
                &mut text,
            )?,
            StreamFormat::Raw => {}
        }
        let keys = if self.key.is_empty() {
            Vec::new()
        } else {
            keys::of_rows(&rows.project(&self.key)?)?
        };
        let (mut ends, mut start) = (memchr::memchr_iter(b'\n', &text), 0);
        let mut raw = raw.iter().flat_map(|it| it.as_binary::<i32>());
        for (row, weight) in weights.iter().enumerate() {
            let line = ends.next().map(|end| &text[std::mem::replace(&mut start, end + 1)..end]);
            let (key, value) = (keys.get(row), line.or(raw.next().flatten()));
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
