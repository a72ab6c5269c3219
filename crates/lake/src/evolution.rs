//! How a table's columns follow those of its source.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{RecordBatch, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{Field, Schema, SchemaRef};
use freshet_core::batch::assemble;
use freshet_core::sink::Changes;
use freshet_core::{Error, Result};
use iceberg::spec::{NestedField, NestedFieldRef, PrimitiveType, Type};
use itertools::{Either, Itertools};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::io::explain;
use crate::types::{Form, Numbering, arrow_field};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Evolution {
    #[default]
    Add,
    None,
    Strict,
}

/// What becomes of a column's old values, if its new type is no promotion of the old.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OldValues {
    /// They must go on being read under its name, so the change is refused.
    Stay,
    /// They stay in a column of their own.
    StepAside,
    /// Every row is being replaced.
    Go,
}

/// A table's new fields, and for each of the source's columns the id of the field that takes it.
pub(crate) struct Evolved {
    pub schema: iceberg::spec::Schema,
    pub ids: Vec<Option<i32>>,
}

/// Each column that comes is given with the id of the field that it has been, if any.
pub(crate) fn evolve(
    old: &[NestedFieldRef],
    coming: &[(&Field, Option<i32>)],
    numbering: &mut Numbering,
    how: Evolution,
    old_values: OldValues,
) -> Result<Evolved> {
    let drift = |what: String| match how {
        Evolution::Strict => {
            Err(Error::invalid(format!("{what}, and `schema_evolution` is 'strict'"))
                .with_help("set it to 'add', or start over with `--reset`"))
        }
        _ => Ok(how == Evolution::Add),
    };
    let (mut fields, mut ids) =
        (Vec::from_iter(old.iter().map(|it| it.as_ref().clone())), Vec::new());
    for (column, id) in coming {
        let name = column.name();
        let mut new =
            |is_nullable| numbering.column(&Field::clone(column).with_nullable(is_nullable));
        let Some(at) = fields.iter().position(|it| Some(it.id) == *id) else {
            let added =
                drift(format!("the column `{name}` is new"))?.then(|| new(true)).transpose()?;
            ids.push(added.as_ref().map(|it| it.id));
            fields.extend(added.map(Arc::unwrap_or_clone));
            continue;
        };
        if fields[at].name != *name
            && drift(format!("the column `{}` is now `{name}`", fields[at].name))?
        {
            fields[at].name.clone_from(name);
        }
        let had = arrow_field(&fields[at], Form::Plain)?;
        if had.data_type() != column.data_type() {
            let what = format!(
                "the column `{name}` was {}, and is now {}",
                had.data_type(),
                column.data_type()
            );
            let (may_change, wanted) =
                (drift(what.clone())?, Numbering { last_id: 0 }.column(column)?);
            match old_values {
                _ if may_change && promotes(&fields[at].field_type, &wanted.field_type) => {
                    fields[at].field_type = wanted.field_type.clone();
                }
                OldValues::Go if may_change => fields[at] = Arc::unwrap_or_clone(new(true)?),
                _ if promotes(&wanted.field_type, &fields[at].field_type) => {}
                OldValues::StepAside if may_change => {
                    fields.push(Arc::unwrap_or_clone(new(true)?));
                    ids.extend(fields.last().map(|it| Some(it.id)));
                    continue;
                }
                _ => {
                    return Err(
                        Error::data(what).with_help("start over with `--reset`, or CAST it")
                    );
                }
            }
        }
        fields[at].required &= !column.is_nullable();
        ids.push(Some(fields[at].id));
    }
    // Some engines know no difference of case.
    let (living, gone): (HashSet<_>, HashSet<_>) = fields.iter().partition_map(|it| {
        let name = it.name.to_lowercase();
        if ids.contains(&Some(it.id)) { Either::Left(name) } else { Either::Right(name) }
    });
    let is_taken = |name: &str| living.contains(&name.to_lowercase());
    let mut kept = Vec::new();
    for mut field in fields {
        if !ids.contains(&Some(field.id)) {
            field.required = false;
            if is_taken(&field.name) && old_values == OldValues::Go {
                continue;
            } else if is_taken(&field.name) {
                field.name = format!("{}_dropped_{}", field.name, field.id);
                while is_taken(&field.name) || gone.contains(&field.name.to_lowercase()) {
                    field.name.push('_');
                }
            }
        }
        kept.push(Arc::<NestedField>::new(field));
    }
    let schema = iceberg::spec::Schema::builder().with_fields(kept).build().map_err(explain)?;
    Ok(Evolved { schema, ids })
}

pub(crate) fn dropped_under_strict(column: &str) -> Error {
    Error::invalid(format!("the column `{column}` is gone, and `schema_evolution` is 'strict'"))
        .with_help("set it to 'add', or start over with `--reset`")
}

/// The promotions of Iceberg's second version, which every reader makes of older files.
pub(crate) fn promotes(from: &Type, to: &Type) -> bool {
    use PrimitiveType::*;
    match (from.as_primitive_type(), to.as_primitive_type()) {
        (Some(Int), Some(Long)) | (Some(Float), Some(Double)) => true,
        (Some(Decimal { precision, scale }), Some(Decimal { precision: wider, scale: same })) => {
            scale == same && precision < wider
        }
        _ => false,
    }
}

/// Makes a table's rows of its source's.
#[derive(Clone)]
pub(crate) struct Projection {
    pub columns: SchemaRef,
    /// For each of those, the source's column.
    pub sources: Vec<Option<usize>>,
}

impl Projection {
    pub fn by_name(source: &Schema, columns: &SchemaRef) -> Self {
        let sources = columns.fields().iter().map(|it| source.index_of(it.name()).ok());
        Self { columns: columns.clone(), sources: sources.collect() }
    }

    pub fn place_of(&self, source: usize) -> Option<usize> {
        self.sources.iter().position(|it| *it == Some(source))
    }

    pub fn key(&self, key: &[usize]) -> Result<Vec<usize>> {
        let key: Option<_> = key.iter().map(|it| self.place_of(*it)).collect();
        key.ok_or_else(|| {
            Error::data("the table lacks a column of the key, and `schema_evolution` is 'none'")
        })
    }

    pub fn changes(&self, changes: &Changes) -> Result<Changes> {
        match changes {
            Changes::Keyed(key) => self.key(key).map(Changes::Keyed),
            other => Ok(other.clone()),
        }
    }

    pub fn apply(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let columns =
            self.columns.fields().iter().zip(&self.sources).map(|(field, source)| match source {
                Some(source) => Ok(cast(rows.column(*source), field.data_type())?),
                None => Ok(new_null_array(field.data_type(), rows.num_rows())),
            });
        assemble(&self.columns, columns.collect::<Result<_>>()?, rows.num_rows())
    }
}
