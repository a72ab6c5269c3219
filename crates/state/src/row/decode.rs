//! Rows to columns, a column at a time.

use std::sync::Arc;

use arrow::array::{
    ArrayData, ArrayRef, AsArray, BinaryArray, BooleanArray, BooleanBufferBuilder, ListArray,
    MapArray, StringArray, StructArray, make_array, new_null_array,
};
use arrow::buffer::{MutableBuffer, NullBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef};
use freshet_core::{Error, Result};

use super::plain;
use crate::varint::{self, take_bytes};

/// Takes a value of each type from the front of each row.
pub fn decode(types: &[DataType], rows: &mut [&[u8]]) -> Result<Vec<ArrayRef>> {
    types.iter().map(|data_type| column(data_type, rows)).collect()
}

fn column(data_type: &DataType, rows: &mut [&[u8]]) -> Result<ArrayRef> {
    if let Some(plain) = plain(data_type) {
        return Ok(cast(&column(&plain, rows)?, data_type)?);
    }
    Ok(match data_type {
        DataType::Null => {
            rows.iter_mut().for_each(|row| *row = &row[1..]);
            new_null_array(data_type, rows.len())
        }
        DataType::Boolean => {
            let tags = rows.iter_mut().map(|row| take_bytes(row, 1)[0]);
            Arc::new(tags.map(|tag| (tag > 0).then_some(tag == 2)).collect::<BooleanArray>())
        }
        DataType::Utf8 | DataType::Binary => {
            let (values, nulls) = strings(rows);
            let offsets = offsets(values.iter().map(|it| it.len()))?;
            let bytes = values.concat().into();
            match data_type {
                DataType::Utf8 => Arc::new(StringArray::try_new(offsets, bytes, nulls)?),
                _ => Arc::new(BinaryArray::try_new(offsets, bytes, nulls)?),
            }
        }
        DataType::Struct(fields) => {
            let (mut values, nulls) = strings(rows);
            let all_null = vec![0; fields.len()];
            values.iter_mut().filter(|it| it.is_empty()).for_each(|it| *it = &all_null);
            let columns = fields.iter().map(|field| column(field.data_type(), &mut values));
            let columns = columns.collect::<Result<_>>()?;
            Arc::new(StructArray::try_new_with_length(fields.clone(), columns, nulls, rows.len())?)
        }
        DataType::List(field) => {
            let (offsets, values, nulls) = lists(field, rows)?;
            Arc::new(ListArray::try_new(field.clone(), offsets, values, nulls)?)
        }
        DataType::Map(field, is_sorted) => {
            let (offsets, entries, nulls) = lists(field, rows)?;
            let entries = entries.as_struct().clone();
            Arc::new(MapArray::try_new(field.clone(), offsets, entries, nulls, *is_sorted)?)
        }
        other => match other.primitive_width() {
            Some(4) => fixed(other, 4, rows)?,
            Some(8) => fixed(other, 8, rows)?,
            Some(16) => fixed(other, 16, rows)?,
            Some(width) => fixed(other, width, rows)?,
            None => return Err(Error::invalid(format!("state can't hold a {other}"))),
        },
    })
}

/// Inlined, so that a constant width makes each copy one instruction.
#[inline(always)]
fn fixed(data_type: &DataType, width: usize, rows: &mut [&[u8]]) -> Result<ArrayRef> {
    let mut values = MutableBuffer::from_len_zeroed(rows.len() * width);
    let (len, mut nulls) = (rows.len(), Vec::new());
    for (nth, (row, value)) in rows.iter_mut().zip(values.chunks_exact_mut(width)).enumerate() {
        match take_bytes(row, 1)[0] {
            0 => nulls.push(nth),
            _ => value.copy_from_slice(take_bytes(row, width)),
        }
    }
    let data = ArrayData::builder(data_type.clone()).len(len).add_buffer(values.into());
    Ok(make_array(data.nulls(nulls_at(&nulls, len)).build()?))
}

fn strings<'a>(rows: &mut [&'a [u8]]) -> (Vec<&'a [u8]>, Option<NullBuffer>) {
    let (len, mut nulls) = (rows.len(), Vec::new());
    let values = rows.iter_mut().enumerate().map(|(nth, row)| {
        let tag = varint::take(row) as usize;
        if tag == 0 {
            nulls.push(nth);
        }
        take_bytes(row, tag.saturating_sub(1))
    });
    (values.collect(), nulls_at(&nulls, len))
}

fn nulls_at(rows: &[usize], len: usize) -> Option<NullBuffer> {
    (!rows.is_empty()).then(|| {
        let mut valid = BooleanBufferBuilder::new(len);
        valid.append_n(len, true);
        rows.iter().for_each(|row| valid.set_bit(*row, false));
        NullBuffer::new(valid.finish())
    })
}

fn lists(
    field: &FieldRef,
    rows: &mut [&[u8]],
) -> Result<(OffsetBuffer<i32>, ArrayRef, Option<NullBuffer>)> {
    let (lists, nulls) = strings(rows);
    let (mut elements, mut lengths) = (Vec::new(), Vec::new());
    for mut list in lists {
        let before = elements.len();
        while !list.is_empty() {
            let len = varint::take(&mut list) as usize;
            elements.push(take_bytes(&mut list, len));
        }
        lengths.push(elements.len() - before);
    }
    Ok((offsets(lengths.into_iter())?, column(field.data_type(), &mut elements)?, nulls))
}

fn offsets(lengths: impl Iterator<Item = usize> + Clone) -> Result<OffsetBuffer<i32>> {
    match i32::try_from(lengths.clone().sum::<usize>()) {
        Ok(_) => Ok(OffsetBuffer::from_lengths(lengths)),
        Err(_) => Err(Error::failed("one column of a batch of rows has more than 2 GiB")),
    }
}
