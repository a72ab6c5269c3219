//! Rows as bytes, in a form that is ours and frozen, so that it can be stored. Equal rows have equal
//! bytes, and rows that are put side by side read as one row.
//!
//! | Value | Bytes |
//! |---|---|
//! | NULL | 0 |
//! | boolean | 1 or 2 |
//! | of fixed width | 1, then the value, little-endian |
//! | text, binary | its length + 1 as a varint, then its bytes |
//! | struct | as binary: the row of its fields |
//! | list, map | as binary: each element's length, then its row |

mod decode;
mod encode;
mod order;
#[cfg(test)]
mod tests;

use arrow::datatypes::DataType;
pub use decode::decode;

/// Byte strings, one after the other.
#[derive(Clone, Debug, Default)]
pub struct ByteRows {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl ByteRows {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len() + size_of_val(self.ends.as_slice())
    }

    #[inline]
    pub fn get(&self, row: usize) -> &[u8] {
        &self.bytes[if row == 0 { 0 } else { self.ends[row - 1] }..self.ends[row]]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        (0..self.len()).map(|row| self.get(row))
    }

    /// Adds one row, made of these parts.
    #[inline]
    pub fn push(&mut self, parts: &[&[u8]]) {
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.ends.push(self.bytes.len());
    }

    pub fn shrink_to_fit(&mut self) {
        self.bytes.shrink_to_fit();
        self.ends.shrink_to_fit();
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
    }

    /// Whether values of this type have a form as bytes.
    pub fn supports(data_type: &DataType) -> bool {
        match plain(data_type).as_ref().unwrap_or(data_type) {
            DataType::List(field) | DataType::Map(field, _) => Self::supports(field.data_type()),
            DataType::Struct(fields) => fields.iter().all(|it| Self::supports(it.data_type())),
            DataType::Null | DataType::Boolean | DataType::Utf8 | DataType::Binary => true,
            other => other.primitive_width().is_some(),
        }
    }
}

/// The type that stands in for one that is only another layout of it.
fn plain(data_type: &DataType) -> Option<DataType> {
    use DataType::*;
    match data_type {
        LargeUtf8 | Utf8View => Some(Utf8),
        LargeBinary | BinaryView | FixedSizeBinary(_) => Some(Binary),
        LargeList(field) | FixedSizeList(field, _) | ListView(field) | LargeListView(field) => {
            Some(List(field.clone()))
        }
        Dictionary(_, values) => plain(values).or_else(|| Some(values.as_ref().clone())),
        _ => None,
    }
}
