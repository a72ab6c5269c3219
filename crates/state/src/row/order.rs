//! Sort keys: bytes that compare as their rows do. No key is the start of another, so anything may
//! follow one. They are stored, and so frozen, but never read back.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::DataType;
use freshet_core::{Error, Result};

use super::{ByteRows, plain};

/// Appends the key of the value in one row.
type Writer = Box<dyn Fn(usize, &mut Vec<u8>)>;

impl ByteRows {
    pub fn sort_keys(columns: &[(ArrayRef, SortOptions)], rows: usize) -> Result<Self> {
        if let Some(keys) = of_words(columns, rows) {
            return Ok(keys);
        }
        let writers = columns.iter().map(|(column, options)| writer(column, *options));
        let writers = writers.collect::<Result<Vec<_>>>()?;
        let mut keys = Self::default();
        for row in 0..rows {
            writers.iter().for_each(|write| write(row, &mut keys.bytes));
            keys.ends.push(keys.bytes.len());
        }
        Ok(keys)
    }
}

/// The same keys, a column at a time, if all are of 64-bit integers or times without NULLs.
fn of_words(columns: &[(ArrayRef, SortOptions)], rows: usize) -> Option<ByteRows> {
    let is_word = |it: &ArrayRef| {
        matches!(it.data_type(), DataType::Int64 | DataType::Timestamp(..)) && it.null_count() == 0
    };
    (!columns.is_empty() && columns.iter().all(|it| is_word(&it.0))).then_some(())?;
    let width = 9 * columns.len();
    let mut bytes = vec![1; rows * width];
    for (nth, (column, options)) in columns.iter().enumerate() {
        let (data, flip) = (column.to_data(), if options.descending { i64::MAX } else { i64::MIN });
        for (key, value) in bytes.chunks_exact_mut(width).zip(data.buffer::<i64>(0)) {
            key[9 * nth + 1..][..8].copy_from_slice(&(value ^ flip).to_be_bytes());
        }
    }
    Some(ByteRows { bytes, ends: (1..=rows).map(|row| row * width).collect() })
}

fn writer(column: &ArrayRef, options: SortOptions) -> Result<Writer> {
    // Turning the bytes over also turns the NULLs inside a value to the other end.
    let inner =
        SortOptions { descending: false, nulls_first: options.nulls_first != options.descending };
    let (ascending, nulls) = (ascending(column, inner)?, column.logical_nulls());
    Ok(Box::new(move |row, out| {
        if nulls.as_ref().is_some_and(|it| it.is_null(row)) {
            return out.push(if options.nulls_first { 0 } else { 2 });
        }
        out.push(1);
        let start = out.len();
        ascending(row, out);
        if options.descending {
            out[start..].iter_mut().for_each(|byte| *byte = !*byte);
        }
    }))
}

fn ascending(column: &ArrayRef, inner: SortOptions) -> Result<Writer> {
    if let Some(plain) = plain(column.data_type()) {
        return ascending(&cast(column, &plain)?, inner);
    }
    Ok(match column.data_type() {
        DataType::Null => Box::new(|_, _| {}),
        DataType::Boolean => ascending(&cast(column, &DataType::UInt8)?, inner)?,
        DataType::Utf8 => ascending(&cast(column, &DataType::Binary)?, inner)?,
        DataType::Binary => {
            let values = column.as_binary::<i32>().clone();
            Box::new(move |row, out| {
                for part in values.value(row).split(|byte| *byte == 0) {
                    out.extend_from_slice(part);
                    out.extend_from_slice(&[0, 1]);
                }
                out.pop();
                out.push(0);
            })
        }
        DataType::Struct(_) => {
            let fields = column.as_struct().columns().iter().map(|field| writer(field, inner));
            let fields = fields.collect::<Result<Vec<_>>>()?;
            Box::new(move |row, out| fields.iter().for_each(|write| write(row, out)))
        }
        DataType::List(_) => {
            let lists = column.as_list::<i32>();
            let (element, offsets) = (writer(lists.values(), inner)?, lists.offsets().clone());
            Box::new(move |row, out| {
                for index in offsets[row]..offsets[row + 1] {
                    out.push(1);
                    element(index as usize, out);
                }
                out.push(0);
            })
        }
        other => match other.primitive_width() {
            Some(width) => fixed(column, width),
            None => return Err(Error::invalid(format!("rows can't be ordered by a {other}"))),
        },
    })
}

fn fixed(column: &ArrayRef, width: usize) -> Writer {
    use arrow::datatypes::IntervalUnit::{DayTime, MonthDayNano};
    let (data, data_type) = (column.to_data(), column.data_type());
    let (is_float, is_signed) = (data_type.is_floating(), !data_type.is_unsigned_integer());
    let parts = match data_type {
        DataType::Interval(DayTime) => vec![4, 4],
        DataType::Interval(MonthDayNano) => vec![4, 4, 8],
        _ => vec![width],
    };
    Box::new(move |row, out| {
        let mut value = &data.buffers()[0][(data.offset() + row) * width..];
        for part in &parts {
            let start = out.len();
            out.extend(crate::varint::take_bytes(&mut value, *part).iter().rev());
            if is_float && out[start] >= 0x80 {
                out[start..].iter_mut().for_each(|byte| *byte = !*byte);
            } else if is_signed {
                out[start] ^= 0x80;
            }
        }
    })
}
