//! `information_schema`.

use arrow::datatypes::DataType;
use freshet_core::Result;
use freshet_sql::Planner;

use super::{Entry, Origin, PgType, Table, entries, namespaces, tables};
use crate::rows::rows;
use crate::scope::{LAKE, Scope};

pub(super) const TABLES: &[Table] = tables! {
    "schemata": Namespace = |it| {
        Ok(namespaces(it)?.into_iter().map(|schema_name| Namespace { catalog_name: LAKE, schema_name }).collect())
    },
    "tables": Relation = relations,
    "views": View = views,
    "columns": Column = columns,
};

rows! {
    struct Namespace {
        catalog_name: &'static str,
        schema_name: String,
    }

    struct Relation {
        table_catalog: &'static str,
        table_schema: String,
        table_name: String,
        table_type: &'static str,
    }

    struct View {
        table_catalog: &'static str,
        table_schema: String,
        table_name: String,
        view_definition: String,
    }

    struct Column {
        table_catalog: &'static str,
        table_schema: String,
        table_name: String,
        column_name: String,
        ordinal_position: i32,
        column_default: Option<String>,
        is_nullable: &'static str,
        data_type: String,
        character_maximum_length: Option<i32>,
        numeric_precision: Option<i32>,
        numeric_scale: Option<i32>,
        udt_name: String,
    }
}

fn relations(scope: &Scope) -> Result<Vec<Relation>> {
    let row = |it: Entry| Relation {
        table_catalog: LAKE,
        table_type: if it.is_view() { "VIEW" } else { "BASE TABLE" },
        table_schema: it.namespace,
        table_name: it.name,
    };
    Ok(entries(scope)?.into_iter().map(row).collect())
}

fn views(scope: &Scope) -> Result<Vec<View>> {
    let row = |it: Entry| {
        let Origin::View(view_definition) = it.origin else { return None };
        Some(View {
            table_catalog: LAKE,
            table_schema: it.namespace,
            table_name: it.name,
            view_definition,
        })
    };
    Ok(entries(scope)?.into_iter().filter_map(row).collect())
}

fn columns(scope: &Scope) -> Result<Vec<Column>> {
    let mut all = Vec::new();
    for entry in entries(scope)? {
        for (field, ordinal_position) in entry.columns(scope).fields().iter().zip(1..) {
            let (numeric_precision, numeric_scale) = match *field.data_type() {
                DataType::Decimal128(precision, scale) => {
                    (Some(precision.into()), Some(scale.into()))
                }
                _ => (None, None),
            };
            all.push(Column {
                table_catalog: LAKE,
                table_schema: entry.namespace.clone(),
                table_name: entry.name.clone(),
                column_name: field.name().clone(),
                ordinal_position,
                is_nullable: if field.is_nullable() { "YES" } else { "NO" },
                data_type: Planner::type_name(field.data_type()),
                udt_name: PgType::of(field.data_type()).name(),
                numeric_precision,
                numeric_scale,
                ..Column::default()
            });
        }
    }
    Ok(all)
}
