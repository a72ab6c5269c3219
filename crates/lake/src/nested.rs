//! Follows a change inside a column: a struct's fields that were added, renamed, promoted or dropped
//! since a file was written. Neither Parquet reader does.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;
use freshet_core::{Error, Result};
use iceberg::spec::{NestedFieldRef, Type};

use crate::read::unsupported;

/// `values`, which are of the type `old`, as `new` has them. That is `wanted` in Arrow's terms.
pub(crate) fn reshape(
    values: &ArrayRef,
    old: &Type,
    new: &Type,
    wanted: &DataType,
) -> Result<ArrayRef> {
    let inner = |values, old: &NestedFieldRef, new: &NestedFieldRef, wanted| match old.id == new.id
    {
        true => reshape(values, &old.field_type, &new.field_type, wanted),
        false => Err(misfit()),
    };
    Ok(match (old, new, wanted) {
        (Type::Struct(old), Type::Struct(new), DataType::Struct(fields)) => {
            let values = values.as_struct_opt().ok_or_else(misfit)?;
            let columns = new.fields().iter().zip(fields).map(|(new, field)| {
                match old.fields().iter().zip(values.columns()).find(|it| it.0.id == new.id) {
                    Some((old, values)) => inner(values, old, new, field.data_type()),
                    None if new.initial_default.is_some() => {
                        Err(unsupported("a default value inside a struct"))
                    }
                    None => Ok(new_null_array(field.data_type(), values.len())),
                }
            });
            Arc::new(StructArray::try_new(
                fields.clone(),
                columns.collect::<Result<_>>()?,
                values.nulls().cloned(),
            )?)
        }
        (Type::List(old), Type::List(new), DataType::List(item)) => {
            let lists = values.as_list_opt::<i32>().ok_or_else(misfit)?;
            let items =
                inner(lists.values(), &old.element_field, &new.element_field, item.data_type())?;
            Arc::new(ListArray::try_new(
                item.clone(),
                lists.offsets().clone(),
                items,
                lists.nulls().cloned(),
            )?)
        }
        (Type::Map(old), Type::Map(new), DataType::Map(entries, _))
            if let DataType::Struct(pair) = entries.data_type() =>
        {
            let maps = values.as_map_opt().ok_or_else(misfit)?;
            let keys = inner(maps.keys(), &old.key_field, &new.key_field, pair[0].data_type())?;
            let values =
                inner(maps.values(), &old.value_field, &new.value_field, pair[1].data_type())?;
            let pairs = StructArray::try_new(pair.clone(), vec![keys, values], None)?;
            Arc::new(MapArray::try_new(
                entries.clone(),
                maps.offsets().clone(),
                pairs,
                maps.nulls().cloned(),
                false,
            )?)
        }
        (Type::Primitive(_), Type::Primitive(_), _) => cast_with_options(
            values,
            wanted,
            &CastOptions { safe: false, ..CastOptions::default() },
        )?,
        _ => return Err(misfit()),
    })
}

fn misfit() -> Error {
    Error::data("a column is of another kind than the table's")
}
