//! Writes the values of any Arrow array. The type is looked at once, when the writer is made.

use std::ops::Range;

use arrow::array::*;
use arrow::buffer::NullBuffer;
use arrow::datatypes::*;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use freshet_core::{Error, Result};

use super::scalar;

/// What a written value is, which decides the quotes that it needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// Nothing was written.
    Null,
    /// A finite number or a boolean.
    Number,
    Json,
    /// A time, say: a string in JSON, but of our own making.
    Spelled,
    Text,
}

type Write<'a> = Box<dyn Fn(usize, &mut Vec<u8>) -> Result<Class> + 'a>;

/// How binary values are spelled.
pub type Bytes = fn(&[u8], &mut Vec<u8>);

pub struct Writer<'a> {
    nulls: Option<NullBuffer>,
    write: Write<'a>,
    /// Whether values are mostly strings in JSON, so that it pays to write the quote first.
    is_stringy: bool,
}

impl<'a> Writer<'a> {
    pub fn new(array: &'a dyn Array, bytes: Bytes) -> Result<Self> {
        let data_type = array.data_type();
        let is_stringy =
            !data_type.is_numeric() && !data_type.is_nested() && *data_type != DataType::Boolean;
        Ok(Self { nulls: array.logical_nulls(), write: write(array, bytes)?, is_stringy })
    }

    pub fn object(fields: &Fields, columns: &'a [ArrayRef], bytes: Bytes) -> Result<Self> {
        let member = |(at, (field, column)): (usize, (&FieldRef, &'a ArrayRef))| {
            let name = serde_json::to_string(field.name()).map_err(Error::internal)?;
            Ok((format!("{}{name}:", if at == 0 { "" } else { "," }), Self::new(column, bytes)?))
        };
        let members =
            fields.iter().zip(columns).enumerate().map(member).collect::<Result<Vec<_>>>()?;
        let write = Box::new(move |row, out: &mut Vec<u8>| {
            out.push(b'{');
            for (key, value) in &members {
                out.extend_from_slice(key.as_bytes());
                value.json(row, out)?;
            }
            out.push(b'}');
            Ok(Class::Json)
        });
        Ok(Self { nulls: None, write, is_stringy: false })
    }

    /// Writes a value with no quotes around it.
    pub fn plain(&self, row: usize, out: &mut Vec<u8>) -> Result<Class> {
        match &self.nulls {
            Some(nulls) if nulls.is_null(row) => Ok(Class::Null),
            _ => (self.write)(row, out),
        }
    }

    pub fn json(&self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        out.extend(self.is_stringy.then_some(b'"'));
        match self.plain(row, out)? {
            Class::Null => {
                out.truncate(start);
                out.extend_from_slice(b"null");
            }
            Class::Number | Class::Json if self.is_stringy => drop(out.remove(start)),
            Class::Number | Class::Json => {}
            Class::Spelled | Class::Text => {
                if !self.is_stringy {
                    out.insert(start, b'"');
                }
                scalar::close_string(start + 1, out);
            }
        }
        Ok(())
    }
}

fn each<'a, A: ArrayAccessor + 'a>(
    array: A,
    class: Class,
    write: impl Fn(A::Item, &mut Vec<u8>) + 'a,
) -> Write<'a> {
    Box::new(move |row, out| {
        write(array.value(row), out);
        Ok(class)
    })
}

fn text<'a>(array: impl ArrayAccessor<Item = &'a str> + 'a) -> Write<'a> {
    each(array, Class::Text, |text, out| out.extend_from_slice(text.as_bytes()))
}

fn number<'a, T: serde::Serialize + Copy + 'a>(
    value: impl Fn(usize) -> T + 'a,
    float: fn(T) -> f64,
) -> Write<'a> {
    Box::new(move |row, out| {
        let value = value(row);
        let name = match float(value) {
            f64::INFINITY => "Infinity",
            f64::NEG_INFINITY => "-Infinity",
            other if other.is_nan() => "NaN",
            _ => {
                return serde_json::to_writer(out, &value)
                    .map(|()| Class::Number)
                    .map_err(Error::internal);
            }
        };
        out.extend_from_slice(name.as_bytes());
        Ok(Class::Spelled)
    })
}

fn integer<T: ArrowPrimitiveType<Native: serde::Serialize>>(array: &dyn Array) -> Write<'_> {
    let values = array.as_primitive::<T>().values();
    number(|row| values[row], |_| 0.0)
}

fn decimal<T: DecimalType<Native: ToString>>(array: &dyn Array, scale: i8) -> Write<'_> {
    each(array.as_primitive::<T>(), Class::Number, move |it, out| {
        scalar::decimal(&it.to_string(), scale, out)
    })
}

/// A date or time, of which `spell` is given the count of units.
fn ticks<'a>(array: &dyn Array, spell: impl Fn(i64, &mut Vec<u8>) + 'a) -> Result<Write<'a>> {
    let integers = match array.data_type().primitive_width() {
        Some(4) => {
            arrow::compute::cast(&arrow::compute::cast(array, &DataType::Int32)?, &DataType::Int64)?
        }
        _ => arrow::compute::cast(array, &DataType::Int64)?,
    };
    let values = integers.as_primitive::<Int64Type>().values().clone();
    Ok(Box::new(move |row, out| {
        spell(values[row], out);
        Ok(Class::Spelled)
    }))
}

fn ticks_a_second(unit: TimeUnit) -> i64 {
    match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    }
}

fn sequence<'a>(
    [open, close]: [u8; 2],
    span: impl Fn(usize) -> Range<usize> + 'a,
    item: impl Fn(usize, &mut Vec<u8>) -> Result<()> + 'a,
) -> Write<'a> {
    Box::new(move |row, out| {
        out.push(open);
        for (count, at) in span(row).enumerate() {
            out.extend((count > 0).then_some(b','));
            item(at, out)?;
        }
        out.push(close);
        Ok(Class::Json)
    })
}

fn list<'a>(
    items: &'a ArrayRef,
    bytes: Bytes,
    span: impl Fn(usize) -> Range<usize> + 'a,
) -> Result<Write<'a>> {
    let items = Writer::new(items, bytes)?;
    Ok(sequence(*b"[]", span, move |at, out| items.json(at, out)))
}

fn between<O: OffsetSizeTrait>(offsets: &[O]) -> impl Fn(usize) -> Range<usize> {
    |row| offsets[row].as_usize()..offsets[row + 1].as_usize()
}

fn list_view<O: OffsetSizeTrait>(
    array: &GenericListViewArray<O>,
    bytes: Bytes,
) -> Result<Write<'_>> {
    list(array.values(), bytes, |row| {
        let start = array.value_offset(row).as_usize();
        start..start + array.value_size(row).as_usize()
    })
}

fn map(array: &MapArray, bytes: Bytes) -> Result<Write<'_>> {
    let (keys, values) = (Writer::new(array.keys(), bytes)?, Writer::new(array.values(), bytes)?);
    Ok(sequence(*b"{}", between(array.value_offsets()), move |at, out| {
        out.push(b'"');
        let start = out.len();
        keys.plain(at, out)?;
        scalar::close_string(start, out);
        out.push(b':');
        values.json(at, out)
    }))
}

/// The JSON functions return a union, whose `array` and `object` members hold JSON as text.
fn union<'a>(array: &'a UnionArray, fields: &UnionFields, bytes: Bytes) -> Result<Write<'a>> {
    let member = |(id, field): (i8, &FieldRef)| {
        let is_json =
            matches!(field.name().as_str(), "array" | "object") && !field.metadata().is_empty();
        Ok((id, (Writer::new(array.child(id), bytes)?, is_json)))
    };
    let members = fields.iter().map(member).collect::<Result<hashbrown::HashMap<_, _>>>()?;
    Ok(Box::new(move |row, out| {
        let ((writer, is_json), start) = (&members[&array.type_id(row)], out.len());
        let class = writer.plain(array.value_offset(row), out)?;
        if !is_json || class != Class::Text {
            return Ok(class);
        }
        // In JSON a bare line break can only be white space, and here it would end the row.
        out[start..].iter_mut().filter(|it| matches!(it, b'\n' | b'\r')).for_each(|it| *it = b' ');
        Ok(Class::Json)
    }))
}

fn indirect<'a>(
    values: &'a ArrayRef,
    bytes: Bytes,
    place: impl Fn(usize) -> usize + 'a,
) -> Result<Write<'a>> {
    let values = Writer::new(values, bytes)?;
    Ok(Box::new(move |row, out| values.plain(place(row), out)))
}

fn write(array: &dyn Array, bytes: Bytes) -> Result<Write<'_>> {
    Ok(match array.data_type() {
        DataType::Boolean => each(array.as_boolean(), Class::Number, |it, out| {
            out.extend_from_slice(if it { b"true" } else { b"false" });
        }),
        DataType::Int8 => integer::<Int8Type>(array),
        DataType::Int16 => integer::<Int16Type>(array),
        DataType::Int32 => integer::<Int32Type>(array),
        DataType::Int64 => integer::<Int64Type>(array),
        DataType::UInt8 => integer::<UInt8Type>(array),
        DataType::UInt16 => integer::<UInt16Type>(array),
        DataType::UInt32 => integer::<UInt32Type>(array),
        DataType::UInt64 => integer::<UInt64Type>(array),
        DataType::Float16 => {
            number(|row| array.as_primitive::<Float16Type>().value(row).to_f32(), f64::from)
        }
        DataType::Float32 => {
            number(|row| array.as_primitive::<Float32Type>().value(row), f64::from)
        }
        DataType::Float64 => {
            number(|row| array.as_primitive::<Float64Type>().value(row), f64::from)
        }
        DataType::Decimal32(_, scale) => decimal::<Decimal32Type>(array, *scale),
        DataType::Decimal64(_, scale) => decimal::<Decimal64Type>(array, *scale),
        DataType::Decimal128(_, scale) => decimal::<Decimal128Type>(array, *scale),
        DataType::Decimal256(_, scale) => decimal::<Decimal256Type>(array, *scale),
        DataType::Utf8 => text(array.as_string::<i32>()),
        DataType::LargeUtf8 => text(array.as_string::<i64>()),
        DataType::Utf8View => text(array.as_string_view()),
        DataType::Binary => each(array.as_binary::<i32>(), Class::Spelled, bytes),
        DataType::LargeBinary => each(array.as_binary::<i64>(), Class::Spelled, bytes),
        DataType::BinaryView => each(array.as_binary_view(), Class::Spelled, bytes),
        DataType::FixedSizeBinary(_) => each(array.as_fixed_size_binary(), Class::Spelled, bytes),
        DataType::Date32 => ticks(array, scalar::date)?,
        DataType::Date64 => ticks(array, |it, out| scalar::date(it.div_euclid(86_400_000), out))?,
        DataType::Time32(unit) | DataType::Time64(unit) => {
            ticks(array, |it, out| scalar::time(it, ticks_a_second(*unit), out))?
        }
        DataType::Timestamp(unit, zone) => ticks(array, |it, out| {
            scalar::timestamp(it, ticks_a_second(*unit), out);
            out.extend(zone.is_some().then_some(b'Z'));
        })?,
        DataType::List(_) => {
            let array = array.as_list::<i32>();
            list(array.values(), bytes, between(array.value_offsets()))?
        }
        DataType::LargeList(_) => {
            let array = array.as_list::<i64>();
            list(array.values(), bytes, between(array.value_offsets()))?
        }
        DataType::ListView(_) => list_view(array.as_list_view::<i32>(), bytes)?,
        DataType::LargeListView(_) => list_view(array.as_list_view::<i64>(), bytes)?,
        &DataType::FixedSizeList(_, size) => {
            let size = size as usize;
            list(array.as_fixed_size_list().values(), bytes, move |row| {
                row * size..(row + 1) * size
            })?
        }
        DataType::Struct(fields) => {
            Writer::object(fields, array.as_struct().columns(), bytes)?.write
        }
        DataType::Map(..) => map(array.as_map(), bytes)?,
        DataType::Union(fields, _) => union(array.as_union(), fields, bytes)?,
        DataType::Dictionary(..) => {
            let array = array.as_any_dictionary();
            let keys = if array.values().is_empty() { Vec::new() } else { array.normalized_keys() };
            indirect(array.values(), bytes, move |row| keys[row])?
        }
        DataType::RunEndEncoded(..) => downcast_run_array! {
            array => indirect(array.values(), bytes, |row| array.get_physical_index(row))?,
            other => return Err(Error::internal(format!("{other} is no valid type"))),
        },
        DataType::Null | DataType::Duration(_) | DataType::Interval(_) => {
            let formatter = ArrayFormatter::try_new(array, &FormatOptions::default())?;
            Box::new(move |row, out| {
                out.extend_from_slice(formatter.value(row).try_to_string()?.as_bytes());
                Ok(Class::Spelled)
            })
        }
    })
}
