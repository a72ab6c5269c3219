//! A table's sort order. `OPTIMIZE` puts rows in it; other writers leave them as they come.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use freshet_core::{Error, Result, did_you_mean};
use iceberg::spec::{
    NullOrder, Schema, SortDirection, SortField, SortOrder, TableMetadata, Transform,
};
use iceberg::transform::create_transform_function;

use crate::io::explain;

/// One term of `SORTED BY`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SortBy {
    pub column: String,
    pub options: SortOptions,
}

pub(crate) fn bind(terms: &[SortBy], schema: &Schema) -> Result<SortOrder> {
    let field = |SortBy { column, options }: &SortBy| {
        let source = schema.as_struct().field_by_name(column).ok_or_else(|| {
            Error::invalid(format!("there is no column `{column}` to sort by")).or_help(
                did_you_mean(column, schema.as_struct().fields().iter().map(|it| &it.name)),
            )
        })?;
        if !source.field_type.is_primitive() {
            return Err(Error::invalid(format!(
                "can't sort by `{column}`, which is an array, a struct or a map"
            )));
        }
        Ok(SortField {
            source_id: source.id,
            transform: Transform::Identity,
            direction: if options.descending {
                SortDirection::Descending
            } else {
                SortDirection::Ascending
            },
            null_order: if options.nulls_first { NullOrder::First } else { NullOrder::Last },
        })
    };
    Ok(SortOrder {
        order_id: i64::from(!terms.is_empty()),
        fields: terms.iter().map(field).collect::<Result<_>>()?,
    })
}

fn options(field: &SortField) -> SortOptions {
    SortOptions::new(
        field.direction == SortDirection::Descending,
        field.null_order == NullOrder::First,
    )
}

pub(crate) fn describe(table: &TableMetadata) -> Vec<String> {
    let term = |field: &SortField| {
        let column = table.current_schema().name_by_field_id(field.source_id).unwrap_or_default();
        let suffix = match options(field) {
            SortOptions { descending: false, nulls_first: false } => "",
            SortOptions { descending: false, nulls_first: true } => " NULLS FIRST",
            SortOptions { descending: true, nulls_first: true } => " DESC",
            SortOptions { descending: true, nulls_first: false } => " DESC NULLS LAST",
        };
        crate::shape::describe(column, field.transform) + suffix
    };
    table.default_sort_order().fields.iter().map(term).collect()
}

/// What rows are sorted by, with each term's column.
#[derive(Clone)]
pub(crate) struct Keys(Vec<(usize, SortField)>);

impl Keys {
    /// `None` if the table has no order, or one by a field of a struct.
    pub fn of(table: &TableMetadata) -> Option<Self> {
        let columns = table.current_schema().as_struct().fields();
        let term = |it: &SortField| {
            Some((columns.iter().position(|own| own.id == it.source_id)?, it.clone()))
        };
        let terms: Vec<_> =
            table.default_sort_order().fields.iter().map(term).collect::<Option<_>>()?;
        (!terms.is_empty()).then_some(Self(terms))
    }

    /// The values of the terms that are no plain columns.
    pub fn computed(&self, rows: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let terms = self.0.iter().filter(|it| it.1.transform != Transform::Identity);
        let value = |(at, it): &(usize, SortField)| {
            create_transform_function(&it.transform)?.transform(rows.column(*at).clone())
        };
        terms.map(value).collect::<Result<_, _>>().map_err(explain)
    }

    /// Where each term is, if the computed ones follow so many `columns`.
    pub fn places(&self, columns: usize) -> Vec<(usize, SortOptions)> {
        let mut next = columns..;
        let place = |(at, field): &(usize, SortField)| {
            (
                if field.transform == Transform::Identity {
                    *at
                } else {
                    next.next().unwrap_or(*at)
                },
                options(field),
            )
        };
        self.0.iter().map(place).collect()
    }
}
