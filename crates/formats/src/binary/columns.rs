//! What the makers of columns from a schema share.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use freshet_core::{Error, Result};

use super::MAX_DEPTH;

/// Of all the columns that are made of a schema, nested ones too.
const MAX_COLUMNS: usize = 10_000;

/// Counts a column that lies so deep.
pub fn count(depth: usize, count: &mut usize) -> Result<()> {
    *count += 1;
    match depth > MAX_DEPTH || *count > MAX_COLUMNS {
        true => Err(Error::invalid("the schema is recursive, or too large, to make columns of")
            .with_help("declare the columns")),
        false => Ok(()),
    }
}

pub fn map_of(key: DataType, value: DataType) -> DataType {
    let entry = vec![Field::new("key", key, false), Field::new("value", value, true)];
    DataType::Map(Arc::new(Field::new_struct("entries", entry, false)), false)
}
