//! Between Arrow's many types and Iceberg's few.
//!
//! Each Iceberg type has one *plain* Arrow type, which is what writers take and scans give. Only a
//! Parquet file's own schema carries field ids and Iceberg's names for the parts of lists and maps.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use freshet_core::{Error, Result};
use iceberg::metadata_columns::{last_updated_sequence_number_field, row_id_field};
use iceberg::spec::{
    FormatVersion, ListType, MapType, NestedField, NestedFieldRef, PrimitiveType, StructType,
    TableMetadata, Type,
};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use crate::io::explain;

/// Deeper types would make the table's metadata too deep for JSON parsers.
const MAX_DEPTH: usize = 32;

/// Makes Iceberg fields, each with an id above all before it, and a parent before its children.
pub(crate) struct Numbering {
    pub last_id: i32,
}

impl Numbering {
    /// Only a column itself can be required. What is nested in it may always be NULL.
    pub fn column(&mut self, column: &Field) -> Result<NestedFieldRef> {
        self.field(column.name(), column.data_type(), !column.is_nullable(), 0)
            .map_err(|error| error.context(format_args!("column `{}`", column.name())))
    }

    fn field(
        &mut self,
        name: &str,
        data_type: &DataType,
        required: bool,
        depth: usize,
    ) -> Result<NestedFieldRef> {
        if depth > MAX_DEPTH {
            return Err(Error::invalid(format!("it is nested more than {MAX_DEPTH} levels deep")));
        }
        self.last_id += 1;
        let id = self.last_id;
        Ok(NestedField::new(id, name, self.storable(data_type, depth + 1)?, required).into())
    }

    fn storable(&mut self, data_type: &DataType, depth: usize) -> Result<Type> {
        use DataType::*;
        Ok(match data_type {
            Dictionary(_, values) => self.storable(values, depth)?,
            RunEndEncoded(_, values) => self.storable(values.data_type(), depth)?,
            List(it) | LargeList(it) | ListView(it) | LargeListView(it) | FixedSizeList(it, _) => {
                Type::List(ListType::new(self.field("element", it.data_type(), false, depth)?))
            }
            Struct(fields) if !fields.is_empty() => {
                check_names(fields, "field")?;
                let fields =
                    fields.iter().map(|it| self.field(it.name(), it.data_type(), false, depth));
                Type::Struct(StructType::new(fields.collect::<Result<_>>()?))
            }
            Map(entries, _) => match entries.data_type() {
                Struct(pair) if pair.len() == 2 => Type::Map(MapType::new(
                    self.field("key", pair[0].data_type(), true, depth)?,
                    self.field("value", pair[1].data_type(), false, depth)?,
                )),
                _ => return Err(unstorable(data_type)),
            },
            _ => Type::Primitive(primitive(data_type).ok_or_else(|| unstorable(data_type))?),
        })
    }
}

fn primitive(data_type: &DataType) -> Option<PrimitiveType> {
    use DataType::*;
    Some(match *data_type {
        Boolean => PrimitiveType::Boolean,
        Int8 | Int16 | Int32 | UInt8 | UInt16 => PrimitiveType::Int,
        Int64 | UInt32 => PrimitiveType::Long,
        UInt64 => PrimitiveType::Decimal { precision: 20, scale: 0 },
        Float16 | Float32 => PrimitiveType::Float,
        Float64 => PrimitiveType::Double,
        Decimal32(digits, scale)
        | Decimal64(digits, scale)
        | Decimal128(digits, scale)
        | Decimal256(digits, scale) => {
            // A negative scale stands for zeros before the point.
            let precision = u32::from(digits) + u32::from(scale.min(0).unsigned_abs());
            let scale = u32::from(scale.max(0).unsigned_abs());
            (precision <= 38).then_some(PrimitiveType::Decimal { precision, scale })?
        }
        Date32 | Date64 => PrimitiveType::Date,
        Time32(_) | Time64(_) => PrimitiveType::Time,
        Timestamp(_, None) => PrimitiveType::Timestamp,
        Timestamp(_, Some(_)) => PrimitiveType::Timestamptz,
        Utf8 | LargeUtf8 | Utf8View => PrimitiveType::String,
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => PrimitiveType::Binary,
        _ => return None,
    })
}

fn unstorable(data_type: &DataType) -> Error {
    let (what, help) = match data_type {
        DataType::Null => ("a NULL of no type".into(), "give it one, as in CAST(NULL AS VARCHAR)"),
        DataType::Union(..) => ("a JSON value of no fixed type".into(), "use ->>, or a CAST"),
        DataType::Interval(_) | DataType::Duration(_) => {
            ("an INTERVAL".into(), "store a number of seconds, as in extract(epoch FROM …)")
        }
        other => (other.to_string(), "CAST it to another type"),
    };
    Error::invalid(format!("Iceberg can't store {what}")).with_help(help)
}

pub(crate) fn check_names(fields: &Fields, kind: &str) -> Result<()> {
    let mut seen = HashSet::new();
    match fields.iter().map(|it| it.name()).find(|name| name.is_empty() || !seen.insert(*name)) {
        Some(name) if name.is_empty() => Err(Error::invalid(format!("a {kind} has no name"))),
        Some(name) => Err(Error::invalid(format!("two {kind}s are named `{name}`"))
            .with_help("rename one with AS")),
        None => Ok(()),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Plain,
    InFile,
}

pub(crate) fn arrow_schema(schema: &iceberg::spec::Schema, form: Form) -> Result<Schema> {
    let columns = schema.as_struct().fields().iter().map(|column| {
        arrow_field(column, form).map_err(|it| it.context(format_args!("column `{}`", column.name)))
    });
    Ok(Schema::new(columns.collect::<Result<Fields>>()?))
}

/// The columns that tell where a row came from, if the table keeps those.
pub(crate) fn lineage_of(table: &TableMetadata, form: Form) -> Vec<FieldRef> {
    let fields = [row_id_field(), last_updated_sequence_number_field()];
    let is_kept = table.format_version() >= FormatVersion::V3
        && fields.iter().all(|it| table.current_schema().field_by_name(&it.name).is_none());
    let fields = fields.iter().filter(|_| is_kept).filter_map(|it| arrow_field(it, form).ok());
    fields.map(|it| Arc::new(it.with_nullable(true))).collect()
}

pub(crate) fn arrow_field(field: &NestedField, form: Form) -> Result<Field> {
    let name = |plain, in_file| if form == Form::Plain { plain } else { in_file };
    let data_type = match &*field.field_type {
        Type::Primitive(PrimitiveType::Binary) => DataType::Binary,
        Type::Primitive(_) => {
            iceberg::arrow::type_to_arrow_type(&field.field_type).map_err(explain)?
        }
        Type::Struct(fields) => {
            let fields = fields.fields().iter().map(|it| arrow_field(it, form));
            DataType::Struct(fields.collect::<Result<_>>()?)
        }
        Type::List(list) => {
            let element = arrow_field(&list.element_field, form)?;
            DataType::List(Arc::new(element.with_name(name("item", "element"))))
        }
        Type::Map(map) => {
            let pair = [arrow_field(&map.key_field, form)?, arrow_field(&map.value_field, form)?];
            let entries = Field::new_struct(name("entries", "key_value"), pair.to_vec(), false);
            DataType::Map(Arc::new(entries), false)
        }
        other => return Err(Error::invalid(format!("the type {other} is not supported"))),
    };
    let id =
        (form == Form::InFile).then(|| (PARQUET_FIELD_ID_META_KEY.into(), field.id.to_string()));
    Ok(Field::new(&field.name, data_type, !field.required).with_metadata(HashMap::from_iter(id)))
}
