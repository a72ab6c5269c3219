//! A query's changes, for a service that keeps a copy. Each has an id, which is greater than all before it and the same
//! whenever it is sent again, so the service can tell a repeat however requests are cut.

use arrow::array::RecordBatch;
use freshet_core::Result;
use freshet_formats::encode::json_lines;
use freshet_messages::{Batch, Composer, Push};

/// A letter's key is its operation, and its value is its row, if it has one.
#[derive(Default)]
pub struct Changes {
    is_open: bool,
}

impl Composer for Changes {
    fn begin(&mut self, push: Push) -> Result<()> {
        self.is_open = true;
        push(Some(b"baseline"), None)
    }

    fn compose(&mut self, rows: &RecordBatch, weights: &[i64], push: Push) -> Result<()> {
        let mut text = Vec::new();
        json_lines(rows, &mut text)?;
        self.is_open = true;
        for (row, weight) in text.split(|it| *it == b'\n').zip(weights) {
            let op = if *weight > 0 { "insert" } else { "delete" };
            (0..weight.abs()).try_for_each(|_| push(Some(op.as_bytes()), Some(row)))?;
        }
        Ok(())
    }

    fn commit(&mut self, push: Push) -> Result<()> {
        if std::mem::take(&mut self.is_open) { push(Some(b"commit"), None) } else { Ok(()) }
    }
}

pub fn body(batch: &Batch) -> Vec<u8> {
    let changes = batch.letters.iter().map(|it| {
        let head = format!(r#"{{"id":"{}","op":""#, batch.id_of(it));
        let (label, row): (&[u8], &[u8]) =
            it.value.map_or((b"\"", b""), |row| (b"\",\"row\":", row));
        [head.as_bytes(), it.key.unwrap_or_default(), label, row, b"}"].concat()
    });
    [b"{\"changes\":[", &Vec::from_iter(changes).join(&b',')[..], b"]}"].concat()
}
