//! Arrow's values in the form that `hosts/host.rs` describes, and back.

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BooleanBufferBuilder, NullBufferBuilder, make_array,
};
use arrow::buffer::{Buffer, MutableBuffer};
use arrow::datatypes::{DataType, Decimal128Type};
use freshet_core::{Error, Result};

pub fn encode(arguments: &[ArrayRef], rows: usize) -> Result<Vec<u8>> {
    let mut out = Vec::from(length(rows)?);
    for argument in arguments {
        out.extend([0; 4]);
        let start = out.len();
        write(&argument.to_data(), 0..rows, &mut out);
        let size = length(out.len() - start)?;
        out[start - 4..start].copy_from_slice(&size);
    }
    Ok(out)
}

fn length(length: usize) -> Result<[u8; 4]> {
    u32::try_from(length)
        .map(u32::to_le_bytes)
        .map_err(|_| Error::data("an argument is larger than 4GiB"))
}

fn write(data: &ArrayData, rows: std::ops::Range<usize>, out: &mut Vec<u8>) {
    let (bytes, first) = (data.buffers()[0].as_slice(), data.offset());
    let mut each = |value: &mut dyn FnMut(usize, &mut Vec<u8>)| {
        for row in rows.clone() {
            out.push(data.is_valid(row).into());
            data.is_valid(row).then(|| value(row, out));
        }
    };
    match (data.data_type(), data.data_type().primitive_width()) {
        // The usual case, without a call for each value.
        (_, Some(8)) if data.null_count() == 0 => {
            let values = bytes[8 * (first + rows.start)..8 * (first + rows.end)].as_chunks::<8>().0;
            out.extend(
                values.iter().flat_map(|&[a, b, c, d, e, f, g, h]| [1, a, b, c, d, e, f, g, h]),
            );
        }
        (_, Some(width)) => {
            each(&mut |row, out| out.extend_from_slice(&bytes[width * (first + row)..][..width]))
        }
        (DataType::Boolean, _) => each(&mut |row, out| {
            out.push(arrow::util::bit_util::get_bit(bytes, first + row).into())
        }),
        _ => each(&mut |row, out| {
            let [start, end] = [row, row + 1].map(|it| data.buffer::<i32>(0)[it] as usize);
            out.extend(((end - start) as u32).to_le_bytes());
            match data.child_data().first() {
                Some(items) => write(items, start..end, out),
                None => out.extend_from_slice(&data.buffers()[1][start..end]),
            }
        }),
    }
}

pub fn decode(mut reply: &[u8], returns: &DataType, rows: usize) -> Result<ArrayRef> {
    let mut column = Column::new(returns);
    column
        .read(&mut reply, rows)
        .ok_or_else(|| Error::data("its reply is cut short, or larger than 2GiB"))?;
    Ok(make_array(column.finish()?))
}

struct Column {
    data_type: DataType,
    nulls: NullBufferBuilder,
    bytes: MutableBuffer,
    offsets: Vec<i32>,
    items: Option<Box<Self>>,
}

impl Column {
    fn new(data_type: &DataType) -> Self {
        let items = if let DataType::List(item) = data_type {
            Some(Self::new(item.data_type()).into())
        } else {
            None
        };
        Self {
            data_type: data_type.clone(),
            nulls: NullBufferBuilder::new(0),
            bytes: MutableBuffer::new(0),
            offsets: vec![0],
            items,
        }
    }

    fn read(&mut self, input: &mut &[u8], count: usize) -> Option<()> {
        let width = if self.data_type == DataType::Boolean {
            Some(1)
        } else {
            self.data_type.primitive_width()
        };
        for _ in 0..count {
            let is_there = *input.split_off_first()? == 1;
            self.nulls.append(is_there);
            match (width, is_there) {
                (Some(8), true) => {
                    self.bytes.push(u64::from_ne_bytes(input.split_off(..8)?.try_into().ok()?))
                }
                (Some(width), true) => self.bytes.extend_from_slice(input.split_off(..width)?),
                (Some(width), false) => self.bytes.extend_zeros(width),
                (None, _) => {
                    let length = if is_there {
                        i32::from_le_bytes(input.split_off(..4)?.try_into().ok()?)
                    } else {
                        0
                    };
                    self.offsets.push(self.offsets.last()?.checked_add(length)?);
                    match &mut self.items {
                        Some(items) => items.read(input, length.try_into().ok()?)?,
                        None => self
                            .bytes
                            .extend_from_slice(input.split_off(..length.try_into().ok()?)?),
                    }
                }
            }
        }
        Some(())
    }

    fn finish(mut self) -> Result<ArrayData> {
        let data = ArrayData::builder(self.data_type.clone())
            .len(self.nulls.len())
            .nulls(self.nulls.finish());
        let data = match (self.items, &self.data_type) {
            (Some(items), _) => {
                data.add_buffer(Buffer::from_vec(self.offsets)).add_child_data(items.finish()?)
            }
            (_, DataType::Boolean) => {
                let mut bits = BooleanBufferBuilder::new(self.bytes.len());
                self.bytes.iter().for_each(|it| bits.append(*it == 1));
                data.add_buffer(bits.into())
            }
            (_, DataType::Utf8 | DataType::Binary) => {
                data.add_buffer(Buffer::from_vec(self.offsets)).add_buffer(self.bytes.into())
            }
            _ => data.add_buffer(self.bytes.into()),
        };
        let data = data.build().map_err(Error::data)?;
        if let DataType::Decimal128(digits, _) = self.data_type {
            make_array(data.clone())
                .as_primitive::<Decimal128Type>()
                .validate_decimal_precision(digits)
                .map_err(Error::data)?;
        }
        Ok(data)
    }
}
