//! Freshet's types and values as Postgres reads them.

use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, Field};
use arrow::util::display::{ArrayFormatter, DurationFormat, FormatOptions};
use freshet_core::{Error, Result};
use itertools::Itertools;

/// As `format_type` writes it.
pub(super) fn sql_type(column: &Field) -> Result<String> {
    use DataType::*;
    let name = match column.data_type() {
        Boolean => "boolean",
        Int8 | Int16 | UInt8 => "smallint",
        Int32 | UInt16 => "integer",
        Int64 | UInt32 => "bigint",
        UInt64 => "numeric(20,0)",
        Float16 | Float32 => "real",
        Float64 => "double precision",
        Decimal32(digits, scale)
        | Decimal64(digits, scale)
        | Decimal128(digits, scale)
        | Decimal256(digits, scale) => return Ok(format!("numeric({digits},{scale})")),
        Date32 => "date",
        Time32(_) | Time64(_) => "time without time zone",
        Date64 | Timestamp(_, None) => "timestamp without time zone",
        Timestamp(..) => "timestamp with time zone",
        Interval(_) | Duration(_) => "interval",
        Null | Utf8 | LargeUtf8 | Utf8View => "text",
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => "bytea",
        Dictionary(_, values) => return sql_type(&column.clone().with_data_type(*values.clone())),
        List(item) if !item.data_type().is_nested() => return Ok(sql_type(item)? + "[]"),
        List(_) | Struct(_) | Map(..) => "jsonb",
        other => {
            return Err(Error::invalid(format!(
                "Postgres can't store `{}`, a {other}",
                column.name()
            ))
            .with_help("CAST it to another type"));
        }
    };
    Ok(name.to_owned())
}

pub(super) fn cells(column: &dyn Array) -> Result<Vec<Option<String>>> {
    let (nulls, data_type) = (column.logical_nulls(), column.data_type());
    let rows = (0..column.len())
        .map(|row| nulls.as_ref().is_none_or(|it| it.is_valid(row)).then_some(row));
    if let Some(lists) = column.as_list_opt::<i32>().filter(|it| !it.value_type().is_nested()) {
        let quoted = |item: Option<String>| {
            item.map_or("NULL".into(), |it| {
                format!("\"{}\"", it.replace('\\', "\\\\").replace('"', "\\\""))
            })
        };
        let list = |row| {
            Ok(format!("{{{}}}", cells(&lists.value(row))?.into_iter().map(quoted).join(",")))
        };
        return rows.map(|row| row.map(list).transpose()).collect();
    }
    if data_type.is_nested() {
        return freshet_formats::encode::cells(column);
    }
    let options = FormatOptions::new().with_duration_format(DurationFormat::Pretty);
    let values = ArrayFormatter::try_new(column, &options)?;
    let is_bytes = sql_type(&Field::new("", data_type.clone(), true))? == "bytea";
    let text = |row| {
        let text = values.value(row).try_to_string()?;
        if text.contains('\0') {
            return Err(Error::data("Postgres can't store text that holds a NUL character")
                .with_help("take it out with `replace(column, chr(0), '')`"));
        }
        Ok(if is_bytes { format!("\\x{text}") } else { text })
    };
    rows.map(|row| row.map(text).transpose()).collect()
}
