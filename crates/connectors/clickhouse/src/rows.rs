//! Rows as letters. A value is a line of `JSONEachRow`. A key lists the row's columns that are NULL, since
//! ClickHouse would put a zero in one that can't be.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt8Array};
use freshet_core::Result;
use freshet_formats::encode::json_lines;
use freshet_messages::{Composer, Push};

/// Marks a row that has gone.
pub const IS_DELETED: &str = "_is_deleted";

pub struct Rows {
    pub is_updating: bool,
    pub text: Vec<u8>,
}

pub fn nulls(key: Option<&[u8]>) -> impl Iterator<Item = usize> {
    key.unwrap_or_default().as_chunks().0.iter().map(|it| u16::from_le_bytes(*it).into())
}

impl Composer for Rows {
    fn compose(&mut self, rows: &RecordBatch, weights: &[i64], push: Push) -> Result<()> {
        self.text.clear();
        if self.is_updating {
            let marks: ArrayRef =
                Arc::new(UInt8Array::from_iter_values(weights.iter().map(|it| u8::from(*it < 0))));
            let own = rows
                .schema_ref()
                .fields()
                .iter()
                .map(|it| it.name().as_str())
                .zip(rows.columns().iter().cloned());
            json_lines(
                &RecordBatch::try_from_iter(own.chain([(IS_DELETED, marks)]))?,
                &mut self.text,
            )?;
        } else {
            json_lines(rows, &mut self.text)?;
        }
        let nullable = Vec::from_iter(
            (0_u16..).zip(rows.columns()).filter_map(|it| Some((it.0, it.1.logical_nulls()?))),
        );
        let (mut start, mut key) = (0, Vec::new());
        for (row, end) in memchr::memchr_iter(b'\n', &self.text).enumerate() {
            key.clear();
            key.extend(
                nullable.iter().filter(|it| it.1.is_null(row)).flat_map(|it| it.0.to_le_bytes()),
            );
            push(Some(&key), Some(&self.text[std::mem::replace(&mut start, end + 1)..=end]))?;
        }
        Ok(())
    }
}
