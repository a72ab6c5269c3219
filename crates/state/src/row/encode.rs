//! Columns to rows, a column at a time: first each row's length, then its bytes.

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, BooleanArray};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use freshet_core::{Error, Result};

use super::{ByteRows, plain};
use crate::varint;

/// A column, reduced to one of the layouts that rows know.
enum Column {
    Boolean(BooleanArray),
    Fixed(ArrayData, usize),
    Bytes(ArrayData),
    Nested(ByteRows, Option<NullBuffer>),
}

impl ByteRows {
    pub fn encode(columns: &[ArrayRef], rows: usize) -> Result<Self> {
        let (mut all, columns) = Self::room_for(columns, vec![0; rows])?;
        columns.iter().for_each(|column| column.write(&mut all.bytes, &mut all.ends));
        Ok(all)
    }

    /// Each row after its key, and then that key's length in four bytes.
    pub fn encode_after(keys: &Self, columns: &[ArrayRef]) -> Result<Self> {
        let (mut all, columns) =
            Self::room_for(columns, keys.iter().map(|it| it.len() + 4).collect())?;
        keys.iter().enumerate().for_each(|(row, key)| all.write(row, key));
        columns.iter().for_each(|column| column.write(&mut all.bytes, &mut all.ends));
        keys.iter()
            .enumerate()
            .for_each(|(row, key)| all.write(row, &(key.len() as u32).to_le_bytes()));
        Ok(all)
    }

    /// Rows that have yet to be written, each with `lengths` bytes to spare. Each end is a cursor.
    fn room_for(columns: &[ArrayRef], mut lengths: Vec<usize>) -> Result<(Self, Vec<Column>)> {
        let columns = columns.iter().map(Column::of).collect::<Result<Vec<_>>>()?;
        columns.iter().for_each(|column| column.measure(&mut lengths));
        let mut total = 0;
        for length in &mut lengths {
            total += std::mem::replace(length, total);
        }
        Ok((Self { bytes: vec![0; total], ends: lengths }, columns))
    }

    #[inline]
    fn write(&mut self, row: usize, bytes: &[u8]) {
        self.bytes[self.ends[row]..][..bytes.len()].copy_from_slice(bytes);
        self.ends[row] += bytes.len();
    }
}

impl Column {
    fn of(column: &ArrayRef) -> Result<Self> {
        if let Some(plain) = plain(column.data_type()) {
            return Self::of(&cast(column, &plain)?);
        }
        let nested = |rows| Self::Nested(rows, column.nulls().cloned());
        Ok(match column.data_type() {
            DataType::Null => Self::Boolean(BooleanArray::new_null(column.len())),
            DataType::Boolean => Self::Boolean(column.as_boolean().clone()),
            DataType::Utf8 | DataType::Binary => Self::Bytes(column.to_data()),
            DataType::Struct(_) => {
                nested(ByteRows::encode(column.as_struct().columns(), column.len())?)
            }
            DataType::List(_) => {
                let lists = column.as_list::<i32>();
                nested(elements(lists.values(), lists.value_offsets())?)
            }
            DataType::Map(..) => {
                let maps = column.as_map();
                nested(elements(maps.entries(), maps.value_offsets())?)
            }
            other => match other.primitive_width() {
                Some(width) => Self::Fixed(column.to_data(), width),
                None => return Err(Error::invalid(format!("state can't hold a {other}"))),
            },
        })
    }

    fn measure(&self, lengths: &mut [usize]) {
        match self {
            Self::Boolean(_) => lengths.iter_mut().for_each(|it| *it += 1),
            Self::Fixed(data, width) => {
                lengths.iter_mut().for_each(|it| *it += 1 + width);
                if let Some(nulls) = data.nulls() {
                    (!nulls.inner()).set_indices().for_each(|row| lengths[row] -= width);
                }
            }
            _ => self.each_string(|row, value| {
                lengths[row] += value.map_or(1, |it| varint::len(it.len() as u64 + 1) + it.len());
            }),
        }
    }

    /// `out` is zeroed, so a NULL is only stepped over.
    fn write(&self, out: &mut [u8], cursors: &mut [usize]) {
        match self {
            Self::Boolean(values) => {
                for (value, at) in values.iter().zip(cursors) {
                    out[*at] = value.map_or(0, |it| 1 + u8::from(it));
                    *at += 1;
                }
            }
            Self::Fixed(data, 4) => write_fixed(data, 4, out, cursors),
            Self::Fixed(data, 8) => write_fixed(data, 8, out, cursors),
            Self::Fixed(data, 16) => write_fixed(data, 16, out, cursors),
            Self::Fixed(data, width) => write_fixed(data, *width, out, cursors),
            _ => self.each_string(|row, value| {
                let at = &mut cursors[row];
                *at += varint::write(&mut out[*at..], value.map_or(0, |it| it.len() as u64 + 1));
                let value = value.unwrap_or_default();
                out[*at..*at + value.len()].copy_from_slice(value);
                *at += value.len();
            }),
        }
    }

    #[inline]
    fn each_string(&self, mut visit: impl FnMut(usize, Option<&[u8]>)) {
        match self {
            Self::Bytes(data) => {
                let (offsets, bytes) = (data.buffer::<i32>(0), data.buffers()[1].as_slice());
                for (row, ends) in offsets.windows(2).take(data.len()).enumerate() {
                    let value = &bytes[ends[0] as usize..ends[1] as usize];
                    visit(row, data.is_valid(row).then_some(value));
                }
            }
            Self::Nested(rows, nulls) => {
                for (row, value) in rows.iter().enumerate() {
                    visit(row, nulls.as_ref().is_none_or(|it| it.is_valid(row)).then_some(value));
                }
            }
            Self::Boolean(_) | Self::Fixed(..) => {}
        }
    }
}

/// Inlined, so that a constant width makes each copy one instruction.
#[inline(always)]
fn write_fixed(data: &ArrayData, width: usize, out: &mut [u8], cursors: &mut [usize]) {
    let values = data.buffers()[0][data.offset() * width..].chunks_exact(width);
    for (row, (value, at)) in values.zip(cursors).enumerate() {
        if data.is_valid(row) {
            out[*at] = 1;
            out[*at + 1..*at + 1 + width].copy_from_slice(value);
            *at += width;
        }
        *at += 1;
    }
}

fn elements(values: &dyn Array, offsets: &[i32]) -> Result<ByteRows> {
    let (first, last) = (offsets[0] as usize, offsets[offsets.len() - 1] as usize);
    let values = ByteRows::encode(&[values.slice(first, last - first)], last - first)?;
    let mut lists = ByteRows::default();
    for ends in offsets.windows(2) {
        for element in (ends[0]..ends[1]).map(|it| values.get(it as usize - first)) {
            varint::push(&mut lists.bytes, element.len() as u64);
            lists.bytes.extend_from_slice(element);
        }
        lists.ends.push(lists.bytes.len());
    }
    Ok(lists)
}
