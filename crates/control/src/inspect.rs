//! `SHOW`, `DESCRIBE` and the like: small answers about what exists.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray};
use arrow::datatypes::{Field, SchemaRef};
use freshet_core::{Error, Result};
use freshet_query::Answer;
use freshet_sql::parse::{Name, ObjectKind, Statement, hide_secrets};
use freshet_sql::{Planner, Relation, Relations};
use itertools::Itertools;

use crate::scope::{Scope, lake_name};
use crate::{Freshet, Reply};

pub(crate) fn send(batch: RecordBatch, reply: &mut dyn Reply) -> Result<()> {
    reply.rows(batch.schema(), &mut std::iter::once(Ok(batch)))
}

pub(crate) fn texts<S: AsRef<str>>(values: impl IntoIterator<Item = S>) -> ArrayRef {
    Arc::new(values.into_iter().map(Some).collect::<StringArray>())
}

fn named(second: &str, rows: Vec<(String, impl AsRef<str>)>) -> Result<RecordBatch> {
    let (names, values): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
    Ok(RecordBatch::try_from_iter([("name", texts(names)), (second, texts(values))])?)
}

pub(crate) fn show(scope: &Scope, kind: ObjectKind) -> Result<RecordBatch> {
    let declared = scope.all().filter(|(_, it)| it.kind() != ObjectKind::Connection);
    let declared = declared.map(|(name, it)| (name.to_owned(), it.kind().to_string()));
    let rows = match kind {
        ObjectKind::Connection => scope.connections(),
        ObjectKind::View => declared.filter(|it| it.1 == kind.to_string()).collect(),
        ObjectKind::Table => {
            let in_lake = scope.freshet.wait(scope.freshet.lake.tables())?;
            let in_databases = scope.connections().into_iter().flat_map(|(name, kind)| {
                let tables = scope.database(&name).ok().map(|it| it.1.tables());
                let warn =
                    |error| tracing::warn!(connection = name, %error, "could not list its tables");
                let tables = tables.and_then(|it| it.map_err(warn).ok()).unwrap_or_default();
                tables.into_iter().map(move |it| (format!("{name}.{it}"), format!("{kind} table")))
            });
            declared
                .chain(in_databases)
                .chain(in_lake.iter().map(|it| (it.to_string(), "lake table".to_owned())))
                .collect()
        }
    };
    named("type", rows.into_iter().sorted().collect())
}

pub(crate) fn functions(planner: &Planner) -> Result<RecordBatch> {
    named("type", planner.functions())
}

pub(crate) fn show_create(scope: &Scope, kind: ObjectKind, name: &Name) -> Result<RecordBatch> {
    let sql = match scope.get(kind, name) {
        Some(declared) => hide_secrets(&declared.located.text),
        None if kind == ObjectKind::Table && scope.in_database(name)?.is_none() => {
            let (table, full) = (scope.lake_table(name)?, lake_name(name)?);
            let column = |it: &Field| {
                let required = if it.is_nullable() { "" } else { " NOT NULL" };
                format!(
                    "{} {}{required}",
                    Planner::quoted(it.name()),
                    Planner::type_name(it.data_type())
                )
            };
            let columns = table.schema().fields().iter().map(|it| column(it)).join(", ");
            let partitions = match table.describe_partitioning().join(", ") {
                none if none.is_empty() => none,
                partitions => format!(" PARTITIONED BY ({partitions})"),
            };
            let (namespace, name) = (Planner::quoted(&full.namespace), Planner::quoted(&full.name));
            format!("CREATE TABLE lake.{namespace}.{name} ({columns}){partitions}")
        }
        None => {
            return Err(Error::invalid(format!("no {kind} is declared as `{name}`")).at(name.span));
        }
    };
    named("sql", vec![(name.to_string(), sql)])
}

pub(crate) fn describe(schema: &SchemaRef) -> Result<RecordBatch> {
    let fields = || schema.fields().iter();
    Ok(RecordBatch::try_from_iter([
        ("name", texts(fields().map(|it| it.name()))),
        ("type", texts(fields().map(|it| Planner::type_name(it.data_type())))),
        ("nullable", Arc::new(fields().map(|it| Some(it.is_nullable())).collect::<BooleanArray>())),
    ])?)
}

pub(crate) fn columns(scope: &Scope, name: &Name) -> Result<SchemaRef> {
    match scope.get(ObjectKind::Table, name).map(|it| &it.located.statement) {
        Some(Statement::CreateTable(it)) if scope.is_outlet(it) => {
            scope.freshet.planner.stored_columns(it).map(Arc::new)
        }
        _ => columns_of(scope, scope.find(name).map_err(|it| it.at(name.span))?),
    }
}

pub(crate) fn columns_of(scope: &Scope, relation: Relation) -> Result<SchemaRef> {
    match relation {
        Relation::Table(table) => Ok(table.schema()),
        Relation::View(plan) => scope.freshet.planner.columns(&plan).map(Arc::new),
    }
}

/// Whatever a shell may complete to. It opens no source, so inferred columns are left out.
pub(crate) fn names(freshet: &Freshet) -> Result<RecordBatch> {
    /// Each costs a read of its metadata.
    const MAX_LAKE_TABLES: usize = 100;

    let mut names: BTreeSet<_> =
        freshet.planner.functions().into_iter().map(|(name, _)| name).collect();
    for (name, declared) in Scope::load(freshet, freshet.around.clone(), true)?.all() {
        names.insert(name.to_owned());
        if let Statement::CreateTable(table) = &declared.located.statement {
            names.extend(table.columns.iter().map(|it| it.name.text.clone()));
        }
    }
    for (nth, name) in freshet.wait(freshet.lake.tables())?.iter().enumerate() {
        names.insert(name.to_string());
        if nth < MAX_LAKE_TABLES
            && let Some(table) = freshet.wait(freshet.lake.table(name))?
        {
            names.extend(table.schema().fields().iter().map(|it| it.name().clone()));
        }
    }
    Ok(RecordBatch::try_from_iter([("name", texts(names))])?)
}

/// DataFusion's answer to `EXPLAIN`: each stage of planning, and its plan.
pub(crate) fn plan_text(answer: Answer) -> Result<String> {
    let mut text = String::new();
    for batch in answer {
        let batch = batch?;
        let column = |index: usize| batch.column(index).as_string::<i32>().iter().flatten();
        text.extend(
            column(0)
                .zip(column(1))
                .map(|(stage, plan)| format!("{stage}:\n{}\n", plan.trim_end())),
        );
    }
    Ok(text)
}
