//! Rows in Avro's binary encoding, by a schema that is made of their columns.

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BinaryBuilder, RecordBatch, StructArray,
};
use arrow::compute::cast;
use arrow::datatypes::{
    DataType, Decimal128Type, Field, Fields, Float32Type, Float64Type, Int64Type, TimeUnit,
};
use freshet_core::{Error, Result};
use serde_json::{Value, json};

/// Each column is a union with null, and defaults to that, so that adding or dropping one is a compatible change.
pub fn schema_of(columns: &Fields) -> Result<String> {
    Ok(record("Row", columns)?.to_string())
}

fn record(name: &str, fields: &Fields) -> Result<Value> {
    let field = |field: &Field| {
        let own = field.name();
        let is_legal = own.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        if !is_legal || own.bytes().next().is_none_or(|it| it.is_ascii_digit()) {
            return Err(Error::invalid(format!("`{own}` can't be a name in Avro"))
                .with_help("rename it, with `AS`"));
        }
        let kind = optional(&format!("{name}.{own}"), field.data_type())
            .map_err(|it| it.context(format!("column `{own}`")))?;
        Ok(json!({"name": own, "type": kind, "default": null}))
    };
    let fields = fields.iter().map(|it| field(it)).collect::<Result<Vec<_>>>()?;
    Ok(json!({"type": "record", "name": format!("freshet.{name}"), "fields": fields}))
}

fn optional(name: &str, data_type: &DataType) -> Result<Value> {
    use DataType::*;
    let logical = |kind, logical| json!({"type": kind, "logicalType": logical});
    let kind = match data_type {
        Boolean => "boolean".into(),
        Int8 | Int16 | Int32 | UInt8 | UInt16 => "int".into(),
        Int64 | UInt32 => "long".into(),
        Float32 => "float".into(),
        Float64 => "double".into(),
        Utf8 | LargeUtf8 | Utf8View => "string".into(),
        Binary | LargeBinary | BinaryView => "bytes".into(),
        Decimal128(precision, scale @ 0..) => {
            json!({"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale})
        }
        Date32 => logical("int", "date"),
        Time64(TimeUnit::Microsecond) => logical("long", "time-micros"),
        Timestamp(TimeUnit::Microsecond, Some(_)) => logical("long", "timestamp-micros"),
        Timestamp(TimeUnit::Microsecond, None) => logical("long", "local-timestamp-micros"),
        List(item) => json!({"type": "array", "items": optional(name, item.data_type())?}),
        Struct(fields) => record(name, fields)?,
        Map(entries, _)
            if let Struct(entry) = entries.data_type()
                && entry[0].data_type().is_string() =>
        {
            json!({"type": "map", "values": optional(name, entry[1].data_type())?})
        }
        other => {
            return Err(Error::invalid(format!("{other} has no form in Avro")).with_help("cast it"));
        }
    };
    Ok(json!(["null", kind]))
}

/// Each row after `prefix`.
pub fn write(rows: &RecordBatch, prefix: &[u8]) -> Result<BinaryArray> {
    let (mut all, mut one) = (BinaryBuilder::new(), Vec::new());
    let put = required(&(std::sync::Arc::new(StructArray::from(rows.clone())) as ArrayRef))?;
    for row in 0..rows.num_rows() {
        one.splice(.., prefix.iter().copied());
        put(row, &mut one);
        all.append_value(&one);
    }
    Ok(all.finish())
}

type Put = Box<dyn Fn(usize, &mut Vec<u8>)>;

fn long(number: i64, out: &mut Vec<u8>) {
    prost::encoding::encode_varint((number << 1 ^ number >> 63).cast_unsigned(), out);
}

fn bytes(bytes: &[u8], out: &mut Vec<u8>) {
    long(bytes.len() as i64, out);
    out.extend_from_slice(bytes);
}

fn nullable(column: &ArrayRef) -> Result<Put> {
    let (put, column) = (required(column)?, column.clone());
    Ok(Box::new(move |row, out| {
        long(column.is_valid(row).into(), out);
        column.is_valid(row).then(|| put(row, out));
    }))
}

fn repeated(offsets: Vec<i32>, parts: Vec<Put>) -> Put {
    Box::new(move |row, out| {
        let items = offsets[row] as usize..offsets[row + 1] as usize;
        (!items.is_empty()).then(|| long(items.len() as i64, out));
        items.for_each(|item| parts.iter().for_each(|put| put(item, out)));
        out.push(0);
    })
}

fn required(column: &ArrayRef) -> Result<Put> {
    let own = column.clone();
    Ok(match column.data_type() {
        DataType::Float32 => Box::new(move |row, out| {
            out.extend(own.as_primitive::<Float32Type>().value(row).to_le_bytes())
        }),
        DataType::Float64 => Box::new(move |row, out| {
            out.extend(own.as_primitive::<Float64Type>().value(row).to_le_bytes())
        }),
        DataType::Boolean => Box::new(move |row, out| out.push(own.as_boolean().value(row).into())),
        DataType::Decimal128(..) => Box::new(move |row, out| {
            bytes(&own.as_primitive::<Decimal128Type>().value(row).to_be_bytes(), out)
        }),
        DataType::List(_) => {
            let list = own.as_list::<i32>();
            repeated(list.value_offsets().into(), vec![nullable(list.values())?])
        }
        DataType::Map(..) => {
            let map = own.as_map();
            repeated(
                map.value_offsets().into(),
                vec![required(map.keys())?, nullable(map.values())?],
            )
        }
        DataType::Struct(_) => {
            let fields =
                own.as_struct().columns().iter().map(nullable).collect::<Result<Vec<_>>>()?;
            Box::new(move |row, out| fields.iter().for_each(|put| put(row, out)))
        }
        kind if kind.is_string() || kind.is_binary() => {
            let own = cast(&own, &DataType::Binary)?;
            Box::new(move |row, out| bytes(own.as_binary::<i32>().value(row), out))
        }
        _ => {
            let own = cast(&own, &DataType::Int64)?;
            Box::new(move |row, out| long(own.as_primitive::<Int64Type>().value(row), out))
        }
    })
}
