//! The writer for rows that come and go. At a checkpoint, the rows that came become data files, and
//! those that went become files of their keys. Where in the table these are is the commit's matter.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::DataType;
use freshet_core::sink::{Changes, Prepared, SinkWriter};
use freshet_core::{Error, Result};
use futures::future::BoxFuture;

use super::keys::{KeyFiles, Removed};
use super::net::Net;
use super::{Destination, Output, Writer};

pub(crate) struct ChangeWriter {
    net: Net,
    rows: Writer,
    /// The columns by which a row that goes is found.
    key: Vec<usize>,
    is_unique: bool,
    memory: usize,
}

impl ChangeWriter {
    pub fn new(destination: Arc<Destination>, changes: &Changes, memory: usize) -> Result<Self> {
        let (columns, memory) = (&destination.columns, memory.clamp(1 << 20, 1 << 30));
        let key = match changes {
            Changes::Keyed(key) if !key.is_empty() => {
                // Keys that differ only in the bits of a NaN are one key to us.
                let fields = columns.project(key)?.fields;
                Some(key.clone()).filter(|_| !fields.iter().any(|it| has_floats(it.data_type())))
            }
            _ => None,
        };
        Ok(Self {
            is_unique: key.is_some(),
            key: key.unwrap_or_else(|| (0..columns.fields().len()).collect()),
            net: Net::new(memory / 2),
            rows: Writer::new(destination, memory / 2)?,
            memory,
        })
    }

    fn destination(&self) -> &Destination {
        &self.rows.output.destination
    }

    fn take(&mut self, rows: &RecordBatch, weights: &[i64]) -> Result<()> {
        if rows.num_rows() != weights.len() {
            return Err(Error::internal("a change needs one weight for each row"));
        }
        let columns = self.destination().columns.clone();
        self.net.push(RecordBatch::try_new(columns, rows.columns().to_vec())?, weights)
    }

    fn hand_over(&mut self) -> Result<Option<BoxFuture<'static, Result<Prepared>>>> {
        let mut keys = KeyFiles::new(self.destination(), self.memory / 8);
        self.net.drain(|rows, weights| {
            write_copies(&mut self.rows, rows, weights)?;
            let gone = (0..).zip(weights).filter(|(_, weight)| **weight < 0);
            let (gone, counts): (Vec<u32>, _) =
                gone.map(|(row, it)| (row, it.unsigned_abs())).unzip();
            let gone = take_record_batch(&rows.project(&self.key)?, &UInt32Array::from(gone))?;
            keys.push(gone, counts, &mut self.rows.output.uploads)
        })?;
        let files = keys.finish(&mut self.rows.output.uploads)?;
        let fields = self.destination().layout.schema.as_struct().fields();
        let key = self.key.iter().map(|column| fields[*column].id).collect();
        self.rows.hand_over(Some(Removed { key, is_unique: self.is_unique, files }))
    }
}

/// Writes each row as often as its weight says.
pub(crate) fn write_copies(writer: &mut Writer, rows: &RecordBatch, weights: &[i64]) -> Result<()> {
    if weights.iter().all(|it| *it == 1) {
        return writer.take(rows);
    }
    // Many copies of a large row must not be in memory at once.
    let row_bytes = rows.get_array_memory_size() / rows.num_rows() + 1;
    let step = ((4 << 20) / row_bytes).clamp(1, Output::STEP);
    let mut copies = (0..).zip(weights).flat_map(|(row, count)| (0..*count).map(move |_| row));
    loop {
        let some = UInt32Array::from(Vec::from_iter(copies.by_ref().take(step)));
        if some.is_empty() {
            return Ok(());
        }
        writer.take(&take_record_batch(rows, &some)?)?;
    }
}

fn has_floats(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(inner) | DataType::Map(inner, _) => has_floats(inner.data_type()),
        DataType::Struct(fields) => fields.iter().any(|it| has_floats(it.data_type())),
        other => other.is_floating(),
    }
}

impl SinkWriter for ChangeWriter {
    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.change(rows, &vec![1; rows.num_rows()])
    }

    fn change(&mut self, rows: &RecordBatch, weights: &[i64]) -> Result<()> {
        self.take(rows, weights).map_err(|error| error.context(&self.destination().table.name))
    }

    fn prepare(&mut self) -> Result<Option<BoxFuture<'static, Result<Prepared>>>> {
        self.hand_over().map_err(|error| error.context(&self.destination().table.name))
    }
}
