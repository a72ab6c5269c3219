//! A source's state in checkpoints: a row for each partition. A later row replaces an earlier one.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryBuilder, Int64Builder, RecordBatch, StringBuilder};
use arrow::datatypes::Int64Type;
use freshet_core::source::{Position, Source};
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_state::KeyGroups;
use serde::{Deserialize, Serialize};

use crate::checkpoint::Restored;

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub has_decoded: bool,
    pub anchor: String,
    /// The greatest time among records that came at once, and have been read in part.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending: Option<Micros>,
    /// The name of its shelf, if it may keep records there. It stays when the table's changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shelf: Option<String>,
}

pub(super) fn batch<'a>(
    rows: impl Iterator<Item = (&'a str, &'a Position, Micros)>,
) -> Result<Option<RecordBatch>> {
    let (mut keys, mut positions, mut times) =
        (StringBuilder::new(), BinaryBuilder::new(), Int64Builder::new());
    for (key, position, max_time) in rows {
        keys.append_value(key);
        positions.append_value(&position.0);
        times.append_value(max_time);
    }
    let batch = RecordBatch::try_from_iter([
        ("partition", Arc::new(keys.finish()) as ArrayRef),
        ("position", Arc::new(positions.finish())),
        ("max_time", Arc::new(times.finish())),
    ])?;
    Ok(Some(batch).filter(|it| it.num_rows() > 0))
}

pub(super) fn read(
    restored: &Restored,
    source: &dyn Source,
    mut each: impl FnMut(Arc<str>, Position, Micros),
) -> Result<()> {
    let anchor = Some(restored.header::<Header>()?.anchor).filter(|it| *it != source.anchor());
    let key =
        |key: &str| anchor.as_ref().map_or_else(|| key.into(), |it| source.rekey(key.into(), it));
    for batch in restored.batches(&KeyGroups::ALL) {
        let columns = match batch.columns() {
            [keys, positions, times] => (keys.as_string_opt::<i32>())
                .zip(positions.as_binary_opt::<i32>())
                .zip(times.as_primitive_opt::<Int64Type>()),
            _ => None,
        };
        let ((keys, positions), times) =
            columns.ok_or_else(|| Error::data("a source's saved state is damaged"))?;
        for row in 0..batch.num_rows() {
            each(key(keys.value(row)), Position(positions.value(row).into()), times.value(row));
        }
    }
    Ok(())
}
