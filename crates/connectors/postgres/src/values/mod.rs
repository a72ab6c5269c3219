//! Postgres's values as Arrow's. A copy sends them in binary and the stream as text, and both must
//! give the same. Whatever has no type of its own in the lake is taken as the text that Postgres
//! prints, in both.

mod binary;
mod builder;
mod kind;
mod text;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use freshet_core::batch::{assemble, key_text};
use freshet_core::source::{BadRecord, Record};
use freshet_core::{Error, Result};

pub(crate) use self::binary::EPOCH_MICROS;
use self::builder::Builder;
pub(crate) use self::kind::Kind;
use crate::client::{Body, malformed};

/// Why a value has no form in its column's type.
type Unfit = &'static str;

/// A batch is cut once its values have this many bytes, or it has this many rows.
const BATCH_BYTES: usize = 2 << 20;
const BATCH_ROWS: usize = 16_384;

/// The most of a value that a reject keeps.
const MAX_PAYLOAD_BYTES: usize = 64 << 10;

const COPY_SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";

/// Gathers rows into a batch.
pub(crate) struct Rows {
    table: Arc<str>,
    schema: SchemaRef,
    key: Vec<usize>,
    columns: Vec<Builder>,
    len: usize,
    bytes: usize,
    /// The row, the column, the value and the cause.
    unfit: Vec<(usize, usize, String, Unfit)>,
}

impl Rows {
    pub fn new(table: Arc<str>, schema: SchemaRef, kinds: &[Kind], key: &[usize]) -> Self {
        let columns = kinds.iter().map(Builder::new).collect();
        Self { table, schema, key: key.to_vec(), columns, len: 0, bytes: 0, unfit: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_full(&self) -> bool {
        self.len >= BATCH_ROWS || self.bytes >= BATCH_BYTES
    }

    /// Takes one message of a binary `COPY`.
    #[inline]
    pub fn push_copied(&mut self, message: &[u8]) -> Result<()> {
        let mut body = Body(message);
        if let Some(header) = message.strip_prefix(COPY_SIGNATURE) {
            body = Body(header);
            body.u32()?;
            body.value()?;
        }
        match body.i16()? {
            -1 => return Ok(()),
            count if count as usize == self.columns.len() => {}
            _ => return Err(malformed()),
        }
        for (column, builder) in self.columns.iter_mut().enumerate() {
            match body.value()? {
                None => builder.push_null(),
                Some(value) => {
                    if let Err(cause) = builder.push_binary(value) {
                        builder.push_null();
                        self.unfit.push((self.len, column, shown(&builder.spell(value)), cause));
                    }
                }
            }
        }
        self.len += 1;
        self.bytes += message.len();
        Ok(())
    }

    /// Takes a row of texts, one for each column. An unfit value is only told of if the row `comes`.
    #[inline]
    pub fn push_texts<'a>(&mut self, values: impl Iterator<Item = Option<&'a [u8]>>, comes: bool) {
        for (column, (builder, value)) in self.columns.iter_mut().zip(values).enumerate() {
            self.bytes += value.map_or(0, <[u8]>::len) + 4;
            match value {
                None => builder.push_null(),
                Some(value) => {
                    if let Err(cause) = builder.push_text(value) {
                        builder.push_null();
                        let is_told = comes || self.key.contains(&column);
                        self.unfit.extend(is_told.then(|| (self.len, column, shown(value), cause)));
                    }
                }
            }
        }
        self.len += 1;
    }

    /// The rows, and the values that are NULL in them for want of a form. One in a key is an error.
    pub fn take(&mut self) -> Result<(RecordBatch, Vec<BadRecord>)> {
        let keeps_room = self.is_full();
        let columns = self.columns.iter_mut().map(|it| it.take(keeps_room)).collect::<Result<_>>();
        let (len, unfit) = (std::mem::take(&mut self.len), std::mem::take(&mut self.unfit));
        self.bytes = 0;
        let rows = assemble(&self.schema, columns?, len)?;
        let describe = |(row, column, payload, cause): (usize, usize, String, Unfit)| {
            let name = self.schema.field(column).name();
            let error = format!("column `{name}`: {cause}; `as_text = '{name}'` keeps every value");
            if self.key.contains(&column) {
                return Err(Error::data(format!("the key {payload} can't be kept: {error}")));
            }
            let position = match self.key.is_empty() {
                true => self.table.to_string(),
                false => format!("{} {}", self.table, key_text(&rows, &self.key, row)),
            };
            Ok(BadRecord { record: Record { position, payload }, error })
        };
        let unfit = unfit.into_iter().map(describe).collect::<Result<_>>()?;
        Ok((rows, unfit))
    }
}

fn shown(value: &[u8]) -> String {
    String::from_utf8_lossy(&value[..value.len().min(MAX_PAYLOAD_BYTES)]).into_owned()
}
