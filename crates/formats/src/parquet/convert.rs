//! Converts what a Parquet file holds to the declared type, where it fits exactly.
//!
//! The common conversions work on whole arrays. Any other goes through the value's text, and so
//! follows the very rules that JSON and CSV do.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::compute::kernels::cmp::distinct;
use arrow::datatypes::*;
use freshet_core::Result;
use freshet_core::time::{TIMESTAMP, timestamptz};

use crate::column::{Column, Kind, Plan};
use crate::value::{Spelling, Unfit};
use crate::{encode, json, names};

/// Rows that don't fit, each with the reason. There may be others, to be found once these are gone.
pub type Misfits = Vec<(usize, String)>;

/// The field of a table that holds all that `stored` can.
pub fn declared(stored: &Field) -> Field {
    let data_type = match stored.data_type() {
        DataType::Float16 => DataType::Float32,
        &DataType::Decimal256(precision @ ..=38, scale) => DataType::Decimal128(precision, scale),
        DataType::Null | DataType::Decimal256(..) | DataType::Interval(_) => DataType::Utf8,
        DataType::FixedSizeBinary(_) => DataType::Binary,
        DataType::Timestamp(_, None) => TIMESTAMP,
        DataType::Timestamp(_, Some(_)) => timestamptz(),
        DataType::Time32(_) | DataType::Time64(_) => DataType::Time64(TimeUnit::Microsecond),
        DataType::List(item) => DataType::new_list(declared(item).data_type().clone(), true),
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|it| declared(it)).collect())
        }
        DataType::Map(entries, _) => match entries.data_type() {
            DataType::Struct(pair) if pair.len() == 2 && !pair[0].data_type().is_nested() => {
                let key = declared(&pair[0]).with_name("key").with_nullable(false);
                return Field::new_map(
                    stored.name(),
                    "entries",
                    key,
                    declared(&pair[1]).with_name("value"),
                    false,
                    true,
                );
            }
            _ => DataType::Utf8,
        },
        other => other.clone(),
    };
    Field::new(stored.name(), data_type, true)
}

/// Finds the NULLs of `array`, other than those under a NULL `parent`.
pub fn refuse_nulls(array: &ArrayRef, parent: Option<&NullBuffer>) -> Result<(), Misfits> {
    let Some(nulls) = array.logical_nulls().filter(|it| it.null_count() > 0) else { return Ok(()) };
    let rows = (0..array.len())
        .filter(|&row| nulls.is_null(row) && parent.is_none_or(|it| it.is_valid(row)));
    verdict(rows.map(|row| (row, "it is null, but declared NOT NULL".into())).collect())
}

fn verdict(misfits: Misfits) -> Result<(), Misfits> {
    if misfits.is_empty() { Ok(()) } else { Err(misfits) }
}

pub fn convert(
    array: &ArrayRef,
    plan: &Plan,
    parent: Option<&NullBuffer>,
) -> Result<Result<ArrayRef, Misfits>> {
    if !plan.field.is_nullable()
        && let Err(misfits) = refuse_nulls(array, parent)
    {
        return Ok(Err(misfits));
    }
    let (from, to) = (array.data_type(), plan.field.data_type());
    let is_plain_number = |it: &DataType| it.is_integer() || it.is_floating();
    match (from, to) {
        _ if from == to => Ok(Ok(array.clone())),
        (DataType::Null, _) => Ok(Ok(new_null_array(to, array.len()))),
        (DataType::List(_), DataType::List(item)) => {
            let (_, offsets, items, nulls) = array.as_list::<i32>().clone().into_parts();
            Ok(match convert(&items, &plan.children[0], None)? {
                Ok(items) => Ok(Arc::new(ListArray::try_new(item.clone(), offsets, items, nulls)?)),
                Err(misfits) => Err(by_owner(misfits, &offsets)),
            })
        }
        (DataType::Map(..), DataType::Map(entries, sorted)) => {
            let (_, offsets, pairs, nulls, _) = array.as_map().clone().into_parts();
            Ok(match structure(&pairs, plan, &[Some(0), Some(1)])? {
                Ok(pairs) => Ok(Arc::new(MapArray::try_new(
                    entries.clone(),
                    offsets,
                    pairs,
                    nulls,
                    *sorted,
                )?)),
                Err(misfits) => Err(by_owner(misfits, &offsets)),
            })
        }
        (DataType::Struct(_), DataType::Struct(fields)) => {
            let array = array.as_struct();
            let places =
                names::locate(fields.iter().map(|it| it.name().as_str()), &array.column_names());
            Ok(structure(array, plan, &places)?.map(|it| Arc::new(it) as ArrayRef))
        }
        (DataType::Timestamp(unit, _), DataType::Timestamp(..)) => {
            let ticks = cast(array, &DataType::Int64)?;
            let micros = ticks
                .as_primitive::<Int64Type>()
                .unary_opt::<_, TimestampMicrosecondType>(|it| match unit {
                    TimeUnit::Second => it.checked_mul(1_000_000),
                    TimeUnit::Millisecond => it.checked_mul(1_000),
                    TimeUnit::Microsecond => Some(it),
                    TimeUnit::Nanosecond => Some(it.div_euclid(1_000)),
                });
            let micros: ArrayRef = Arc::new(micros.with_data_type(to.clone()));
            unless(array, plan, Unfit::OutOfRange, |row| micros.is_null(row))
                .map(|it| it.map(|()| micros))
        }
        (DataType::Binary | DataType::FixedSizeBinary(_), DataType::Utf8 | DataType::Binary)
        | (DataType::Utf8, DataType::Binary) => {
            let result = cast(&cast(array, &DataType::Binary)?, to)?;
            unless(array, plan, Unfit::Malformed, |row| result.is_null(row))
                .map(|it| it.map(|()| result))
        }
        _ if is_plain_number(from) && is_plain_number(to) => {
            let result = cast(array, to)?;
            let back = cast(&result, from)?;
            let mut changed = distinct(array, &back)?;
            if from.is_floating() {
                // That comparison tells 0 from -0, and one NaN from another.
                let [one, other] =
                    [cast(array, &DataType::Float64)?, cast(&back, &DataType::Float64)?];
                let pairs = one
                    .as_primitive::<Float64Type>()
                    .iter()
                    .zip(other.as_primitive::<Float64Type>());
                let is_nan = |it: Option<f64>| it.is_some_and(f64::is_nan);
                changed = pairs.map(|(a, b)| Some(a != b && !(is_nan(a) && is_nan(b)))).collect();
            }
            unless(array, plan, Unfit::Inexact, |row| changed.value(row))
                .map(|it| it.map(|()| result))
        }
        _ => through_text(array, plan),
    }
}

/// Blames the values of `array` that `is_lost` picks.
fn unless(
    array: &ArrayRef,
    plan: &Plan,
    unfit: Unfit,
    is_lost: impl Fn(usize) -> bool,
) -> Result<Result<(), Misfits>> {
    let blame = |row| {
        let shown = encode::cells(&array.slice(row, 1))?.remove(0).unwrap_or_default();
        Ok((row, plan.explain(unfit, shown.as_bytes())))
    };
    let lost = (0..array.len()).filter(|&row| is_lost(row) && array.is_valid(row));
    lost.map(blame).collect::<Result<_>>().map(verdict)
}

/// From the items of lists to the rows that hold them.
fn by_owner(misfits: Misfits, offsets: &[i32]) -> Misfits {
    let owner = |item| offsets[1..].partition_point(|&end| end as usize <= item);
    misfits.into_iter().map(|(item, why)| (owner(item), why)).collect()
}

fn structure(
    array: &StructArray,
    plan: &Plan,
    places: &[Option<usize>],
) -> Result<Result<StructArray, Misfits>> {
    let mut columns = Vec::new();
    for (child, place) in plan.children.iter().zip(places) {
        let missing = || new_null_array(child.field.data_type(), array.len());
        let source = place.map_or_else(missing, |at| array.column(at).clone());
        match convert(&source, child, array.nulls())? {
            Ok(column) => columns.push(column),
            Err(misfits) => {
                let named = |(row, why)| (row, format!("field `{}`: {why}", child.field.name()));
                return Ok(Err(misfits.into_iter().map(named).collect()));
            }
        }
    }
    let fields = plan.children.iter().map(|it| it.field.clone()).collect();
    Ok(Ok(StructArray::try_new_with_length(fields, columns, array.nulls().cloned(), array.len())?))
}

fn through_text(array: &ArrayRef, plan: &Plan) -> Result<Result<ArrayRef, Misfits>> {
    let spelling = Spelling::STANDARD;
    let (mut column, mut json) = (Column::new(plan, array.len()), json::Decoder::new(&spelling));
    let mut misfits = Misfits::new();
    for (row, cell) in encode::cells(array)?.iter().enumerate() {
        let (Some(text), before) = (cell.as_ref().map(String::as_bytes), column.len()) else {
            column.push_null();
            continue;
        };
        let taken = match plan.kind {
            kind if kind.is_nested() => {
                json.whole(text, &mut column).map_err(|it| it.explain_value(text))
            }
            // Hexadecimal is how text spells bytes, and a number's digits would pass for it.
            Kind::Binary => Err(plan.explain(Unfit::Inexact, text)),
            _ => column.push_text(text, &spelling).map_err(|unfit| match unfit {
                // Parquet has no options to point to.
                Unfit::Epoch | Unfit::Ambiguous => {
                    format!(
                        "{}; declare the column as it is stored, and convert it in the query",
                        plan.explain(Unfit::Inexact, text)
                    )
                }
                unfit => plan.explain(unfit, text),
            }),
        };
        if let Err(why) = taken {
            column.truncate(before);
            misfits.push((row, why));
        }
    }
    if misfits.is_empty() { column.finish().map(Ok) } else { Ok(Err(misfits)) }
}
