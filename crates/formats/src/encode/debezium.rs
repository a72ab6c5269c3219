//! Changes as Debezium's envelopes, one a line, without the `schema` wrapper. Values are spelled as
//! in JSON lines, so that they can be read without knowing their units; but binary is
//! base64, as Debezium has it.

use arrow::array::RecordBatch;
use base64::prelude::{BASE64_STANDARD, Engine};
use freshet_core::Result;
use hashbrown::HashMap;

use super::writer::Writer;

fn base64(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(BASE64_STANDARD.encode(bytes).as_bytes());
}

/// Writes each row as created, or as deleted where `is_gone` says so. If rows have a `key`, one
/// that goes and a later one that comes with the same key are written as one update.
pub fn debezium_json(
    rows: &RecordBatch,
    is_gone: &[bool],
    key: Option<&[usize]>,
    out: &mut Vec<u8>,
) -> Result<()> {
    // For each row that goes, the one that replaces it, and the other way round.
    let mut partners = vec![None; rows.num_rows()];
    if let Some(key) = key.filter(|_| is_gone.contains(&true)) {
        let keys = rows.project(key)?;
        let writer = Writer::object(keys.schema_ref().fields(), keys.columns(), base64)?;
        let mut gone = HashMap::new();
        for (row, &is_gone) in is_gone.iter().enumerate() {
            let mut key = Vec::new();
            writer.json(row, &mut key)?;
            if is_gone {
                gone.insert(key, row);
            } else if let Some(old) = gone.remove(&key) {
                (partners[old], partners[row]) = (Some(row), Some(old));
            }
        }
    }
    let object = Writer::object(rows.schema_ref().fields(), rows.columns(), base64)?;
    for (row, (is_gone, partner)) in is_gone.iter().zip(partners).enumerate() {
        let (before, after, op) = match (is_gone, partner) {
            (true, Some(_)) => continue,
            (true, None) => (Some(row), None, 'd'),
            (false, Some(old)) => (Some(old), Some(row), 'u'),
            (false, None) => (None, Some(row), 'c'),
        };
        for (lead, image) in [(r#"{"before":"#, before), (r#","after":"#, after)] {
            out.extend_from_slice(lead.as_bytes());
            match image {
                Some(row) => object.json(row, out)?,
                None => out.extend_from_slice(b"null"),
            }
        }
        out.extend_from_slice(br#","op":""#);
        out.extend([op as u8, b'"', b'}', b'\n']);
    }
    Ok(())
}
