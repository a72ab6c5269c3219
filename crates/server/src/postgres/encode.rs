//! Rows as Postgres sends them, in text or in binary.

use std::fmt::Write;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::*;
use bytes::{BufMut, BytesMut};
use chrono::{DateTime, Datelike};
use freshet_control::PgType;
use freshet_core::{Error, Result};
use freshet_formats::encode::cells;
use pgwire::messages::data::{FieldDescription, RowDescription};

/// Postgres counts from the year 2000.
pub const EPOCH_DAYS: i32 = 10_957;
pub const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * DAY_MICROS;
const DAY_MICROS: i64 = 86_400_000_000;

/// Whether each of `count` values is binary. One format may stand for all.
pub fn binary(formats: &[i16], count: usize) -> Result<Vec<bool>> {
    match formats {
        _ if formats.iter().any(|it| !(0..=1).contains(it)) => {
            Err(Error::invalid("a format is 0 for text, or 1 for binary"))
        }
        [] | [_] => Ok(vec![formats == [1]; count]),
        _ if formats.len() == count => Ok(formats.iter().map(|it| *it == 1).collect()),
        _ => Err(Error::invalid(format!("there are {} formats for {count} values", formats.len()))),
    }
}

pub fn description(columns: &Schema, formats: &[i16]) -> Result<RowDescription> {
    i16::try_from(columns.fields().len())
        .map_err(|_| Error::invalid("the Postgres wire takes 32,767 columns at most"))?;
    let field = |(field, is_binary): (&FieldRef, bool)| {
        let (name, own) = (field.name().replace('\0', " "), PgType::of(field.data_type()));
        FieldDescription::new(name, 0, 0, own.oid(), own.length(), own.modifier, is_binary.into())
    };
    Ok(RowDescription::new(
        columns.fields().iter().zip(binary(formats, columns.fields().len())?).map(field).collect(),
    ))
}

/// A result's `own` columns, but for those that its client was `told` are of another Postgres type.
pub fn agreed(own: SchemaRef, told: Option<&SchemaRef>) -> Result<SchemaRef> {
    let Some(told) = told else { return Ok(own) };
    crate::calls::check_names(&own, told)?;
    let oid = |it: &FieldRef| PgType::of(it.data_type()).oid();
    let fields = own
        .fields()
        .iter()
        .zip(told.fields())
        .map(|(own, told)| if oid(own) == oid(told) { own } else { told });
    Ok(Schema::new(Vec::from_iter(fields.cloned())).into())
}

/// Appends one value that isn't NULL.
type Cell = Box<dyn Fn(usize, &mut BytesMut) -> Result<()>>;

/// A `DataRow` for each. After an error, `out` is as it was.
pub fn rows(rows: &RecordBatch, formats: &[i16], out: &mut BytesMut) -> Result<()> {
    let columns = rows.columns().iter().zip(binary(formats, rows.num_columns())?);
    let columns = columns
        .map(|(it, is_binary)| Ok((it.logical_nulls(), cell(it, is_binary)?)))
        .collect::<Result<Vec<_>>>()?;
    let start = out.len();
    let all = (0..rows.num_rows()).try_for_each(|row| {
        out.put_u8(b'D');
        sized(out, 4, |out| {
            out.put_i16(columns.len() as i16);
            columns.iter().try_for_each(|(nulls, cell)| {
                nullable(nulls.as_ref().is_some_and(|it| it.is_null(row)), cell, row, out)
            })
        })
    });
    all.inspect_err(|_| out.truncate(start))
}

/// Puts the length of what follows in front, with so many bytes added.
fn sized(
    out: &mut BytesMut,
    added: usize,
    write: impl FnOnce(&mut BytesMut) -> Result<()>,
) -> Result<()> {
    let at = out.len();
    out.put_i32(0);
    write(out)?;
    let length = i32::try_from(out.len() - at - 4 + added)
        .map_err(|_| Error::failed("a row is larger than 2 GiB"))?;
    out[at..at + 4].copy_from_slice(&length.to_be_bytes());
    Ok(())
}

fn nullable(is_null: bool, cell: &Cell, row: usize, out: &mut BytesMut) -> Result<()> {
    if is_null {
        out.put_i32(-1);
        return Ok(());
    }
    sized(out, 0, |out| cell(row, out))
}

fn as_type(array: &ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    Ok(cast_with_options(array, data_type, &CastOptions { safe: false, ..CastOptions::default() })?)
}

fn each<T: ArrowPrimitiveType>(
    array: &ArrayRef,
    write: impl Fn(T::Native, &mut BytesMut) -> Option<()> + 'static,
) -> Result<Cell> {
    let values = as_type(array, &T::DATA_TYPE)?.as_primitive::<T>().values().clone();
    Ok(Box::new(move |row, out| {
        write(values[row], out).ok_or_else(|| Error::data("a value is out of Postgres's range"))
    }))
}

fn put<const N: usize>(bytes: [u8; N], out: &mut BytesMut) -> Option<()> {
    out.put_slice(&bytes);
    Some(())
}

fn cell(array: &ArrayRef, is_binary: bool) -> Result<Cell> {
    let own = PgType::of(array.data_type());
    if own.is_array {
        return list(array, own, is_binary);
    }
    // Without its zone, a time is in UTC.
    let micros = || match array.data_type() {
        DataType::Timestamp(_, zone) => as_type(
            &as_type(array, &DataType::Timestamp(TimeUnit::Microsecond, zone.clone()))?,
            &DataType::Int64,
        ),
        _ => as_type(&as_type(array, &DataType::Time64(TimeUnit::Microsecond))?, &DataType::Int64),
    };
    match (own.name().as_str(), is_binary) {
        ("bool", _) => {
            let (values, spelling) = (
                as_type(array, &DataType::Boolean)?.as_boolean().clone(),
                if is_binary { [0, 1] } else { *b"ft" },
            );
            Ok(Box::new(move |row, out| {
                out.put_u8(spelling[usize::from(values.value(row))]);
                Ok(())
            }))
        }
        ("int2", true) => each::<Int16Type>(array, |it, out| put(it.to_be_bytes(), out)),
        ("int4", true) => each::<Int32Type>(array, |it, out| put(it.to_be_bytes(), out)),
        ("int8", true) => each::<Int64Type>(array, |it, out| put(it.to_be_bytes(), out)),
        ("int2" | "int4" | "int8", false) => {
            each::<Int64Type>(array, |it, out| write!(out, "{it}").ok())
        }
        ("float4", true) => each::<Float32Type>(array, |it, out| put(it.to_be_bytes(), out)),
        ("float8", true) => each::<Float64Type>(array, |it, out| put(it.to_be_bytes(), out)),
        ("float4", false) => each::<Float32Type>(array, |it, out| float(format!("{it:?}"), out)),
        ("float8", false) => each::<Float64Type>(array, |it, out| float(format!("{it:?}"), out)),
        ("date", true) => {
            each::<Date32Type>(array, |it, out| put(it.checked_sub(EPOCH_DAYS)?.to_be_bytes(), out))
        }
        ("date", false) => each::<Date32Type>(array, |it, out| {
            moment(i64::from(it).checked_mul(DAY_MICROS)?, None, out)
        }),
        ("time", true) => each::<Int64Type>(&micros()?, |it, out| put(it.to_be_bytes(), out)),
        ("time", false) => each::<Int64Type>(&micros()?, clock),
        ("timestamp" | "timestamptz", true) => each::<Int64Type>(&micros()?, |it, out| {
            put(it.checked_sub(EPOCH_MICROS)?.to_be_bytes(), out)
        }),
        ("timestamp", false) => each::<Int64Type>(&micros()?, |it, out| moment(it, Some(""), out)),
        ("timestamptz", false) => {
            each::<Int64Type>(&micros()?, |it, out| moment(it, Some("+00"), out))
        }
        ("interval", _) => {
            each::<IntervalMonthDayNanoType>(array, move |it, out| interval(it, is_binary, out))
        }
        ("bytea", _) => {
            let values = as_type(array, &DataType::LargeBinary)?.as_binary::<i64>().clone();
            Ok(Box::new(move |row, out| {
                match is_binary {
                    true => out.put_slice(values.value(row)),
                    false => {
                        out.put_slice(format!("\\x{}", hex::encode(values.value(row))).as_bytes())
                    }
                }
                Ok(())
            }))
        }
        ("text", _) => {
            let values = as_type(array, &DataType::Utf8View)?.as_string_view().clone();
            Ok(Box::new(move |row, out| {
                out.put_slice(values.value(row).as_bytes());
                Ok(())
            }))
        }
        (name, _) => {
            let (texts, is_numeric) = (cells(array)?, name == "numeric" && is_binary);
            Ok(Box::new(move |row, out| {
                let text = texts[row].as_deref().unwrap_or_default();
                if is_numeric {
                    numeric(text, out)
                } else {
                    out.put_slice(text.as_bytes())
                }
                Ok(())
            }))
        }
    }
}

fn float(shortest: String, out: &mut BytesMut) -> Option<()> {
    out.write_str(&shortest.trim_end_matches(".0").replace("inf", "Infinity")).ok()
}

fn clock(micros: i64, out: &mut BytesMut) -> Option<()> {
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    write!(out, "{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60).ok()?;
    out.write_str(format!(".{fraction:06}").trim_end_matches('0').trim_end_matches('.')).ok()
}

/// A date, or with a `zone` to follow it a time too.
fn moment(micros: i64, zone: Option<&str>, out: &mut BytesMut) -> Option<()> {
    let date = DateTime::from_timestamp_micros(micros)?;
    let (is_ad, year) = date.year_ce();
    write!(out, "{year:04}-{:02}-{:02}", date.month(), date.day()).ok()?;
    if let Some(zone) = zone {
        out.put_u8(b' ');
        clock(micros.rem_euclid(DAY_MICROS), out)?;
        out.write_str(zone).ok()?;
    }
    out.write_str(if is_ad { "" } else { " BC" }).ok()
}

fn interval(
    IntervalMonthDayNano { months, days, nanoseconds }: IntervalMonthDayNano,
    is_binary: bool,
    out: &mut BytesMut,
) -> Option<()> {
    let micros = nanoseconds / 1000;
    if is_binary {
        out.put_i64(micros);
        out.put_i32(days);
        return put(months.to_be_bytes(), out);
    }
    for (count, unit) in [(months / 12, "year"), (months % 12, "mon"), (days, "day")]
        .into_iter()
        .filter(|it| it.0 != 0)
    {
        write!(out, "{count} {unit}{} ", if count == 1 { "" } else { "s" }).ok()?;
    }
    out.write_str(if micros < 0 { "-" } else { "" }).ok()?;
    clock(micros.abs(), out)
}

/// In groups of four digits, counted from the point.
fn numeric(text: &str, out: &mut BytesMut) {
    let (whole, fraction) =
        text.trim_start_matches('-').split_once('.').unwrap_or((text.trim_start_matches('-'), ""));
    let (before, after) = (whole.len().div_ceil(4), fraction.len().div_ceil(4));
    let padded = format!("{whole:0>0$}{fraction:0<1$}", before * 4, after * 4);
    let groups = padded
        .as_bytes()
        .chunks(4)
        .map(|it| it.iter().fold(0, |all, digit| all * 10 + i16::from(digit - b'0')));
    let sign = if text.starts_with('-') { 0x4000 } else { 0 };
    [(before + after) as i16, before as i16 - 1, sign, fraction.len() as i16]
        .into_iter()
        .chain(groups)
        .for_each(|it| out.put_i16(it));
}

fn list(array: &ArrayRef, own: PgType, is_binary: bool) -> Result<Cell> {
    let (DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _)) =
        array.data_type()
    else {
        return Err(Error::failed("a dictionary of lists can't be sent"));
    };
    let lists = as_type(array, &DataType::LargeList(item.clone()))?.as_list::<i64>().clone();
    let (nulls, item) = (lists.values().logical_nulls(), cell(lists.values(), is_binary)?);
    Ok(Box::new(move |row, out| {
        let items = lists.value_offsets()[row] as usize..lists.value_offsets()[row + 1] as usize;
        let is_null = |at: usize| nulls.as_ref().is_some_and(|it| it.is_null(at));
        if is_binary {
            let head = [
                i32::from(!items.is_empty()),
                i32::from(items.clone().any(is_null)),
                own.scalar().oid() as i32,
                items.len() as i32,
                1,
            ];
            head[..if items.is_empty() { 3 } else { 5 }].iter().for_each(|it| out.put_i32(*it));
            return items.into_iter().try_for_each(|at| nullable(is_null(at), &item, at, out));
        }
        let mut texts = Vec::new();
        for at in items {
            let mut text = BytesMut::new();
            texts.push(if is_null(at) {
                "NULL".into()
            } else {
                item(at, &mut text).map(|()| quoted(&String::from_utf8_lossy(&text)))?
            });
        }
        out.put_slice(format!("{{{}}}", texts.join(",")).as_bytes());
        Ok(())
    }))
}

fn quoted(item: &str) -> String {
    let is_special = |it: char| it.is_whitespace() || "{},\"\\".contains(it);
    match item.is_empty() || item.eq_ignore_ascii_case("null") || item.contains(is_special) {
        true => format!("\"{}\"", item.replace('\\', "\\\\").replace('"', "\\\"")),
        false => item.into(),
    }
}
