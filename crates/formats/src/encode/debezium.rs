//! Changes as Debezium's envelopes, one a line, without the `schema` wrapper. Values are spelled as
//! in JSON lines, so that they can be read without knowing their units; but binary is base64, as
//! Debezium has it.

use arrow::array::RecordBatch;
use base64::prelude::{BASE64_STANDARD, Engine};
use freshet_core::Result;
use indexmap::IndexMap;

use super::writer::Writer;

/// Past this, the rows that have gone wait no longer for their replacements.
const MAX_HELD_BYTES: usize = 8 << 20;

/// If rows have a key, one that goes is held back, so that a replacement can make an update of it.
pub struct Envelopes {
    key: Option<Vec<usize>>,
    /// By key, both as JSON.
    gone: IndexMap<Vec<u8>, Vec<u8>>,
    held_bytes: usize,
}

impl Envelopes {
    pub fn new(key: Option<Vec<usize>>) -> Self {
        Self { key, gone: IndexMap::new(), held_bytes: 0 }
    }

    /// Takes each row as one that comes, or that goes where `is_gone` says so.
    pub fn write(&mut self, rows: &RecordBatch, is_gone: &[bool], out: &mut Vec<u8>) -> Result<()> {
        let keys = rows.project(self.key.as_deref().unwrap_or_default())?;
        let keys = Writer::object(keys.schema_ref().fields(), keys.columns(), base64)?;
        let images = Writer::object(rows.schema_ref().fields(), rows.columns(), base64)?;
        let (mut key, mut image) = (Vec::new(), Vec::new());
        for (row, &is_gone) in is_gone.iter().enumerate() {
            key.clear();
            image.clear();
            keys.json(row, &mut key)?;
            images.json(row, &mut image)?;
            let old = self.gone.swap_remove(&key);
            self.held_bytes -= old.as_ref().map_or(0, |old| key.len() + old.len());
            match (is_gone, old) {
                (false, Some(old)) => envelope(&old, &image, b'u', out),
                (false, None) => envelope(b"null", &image, b'c', out),
                (true, _) if self.key.is_none() => envelope(&image, b"null", b'd', out),
                (true, _) => {
                    self.held_bytes += key.len() + image.len();
                    self.gone.insert(key.clone(), image.clone());
                }
            }
        }
        if self.held_bytes > MAX_HELD_BYTES {
            self.flush(out);
        }
        Ok(())
    }

    /// Writes the rows that are held, as deletes.
    pub fn flush(&mut self, out: &mut Vec<u8>) {
        self.gone.drain(..).for_each(|(_, image)| envelope(&image, b"null", b'd', out));
        self.held_bytes = 0;
    }
}

fn envelope(before: &[u8], after: &[u8], op: u8, out: &mut Vec<u8>) {
    let parts: [&[u8]; 7] =
        [br#"{"before":"#, before, br#","after":"#, after, br#","op":""#, &[op], b"\"}\n"];
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

fn base64(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(BASE64_STANDARD.encode(bytes).as_bytes());
}
