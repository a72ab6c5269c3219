//! `SHOW`, `DESCRIBE` and the like: small answers about what exists.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray};
use arrow::datatypes::{Field, SchemaRef};
use freshet_access::{Actor, Object};
use freshet_core::Result;
use freshet_query::Answer;
use freshet_sql::parse::{Name, ObjectKind, Statement, hide_secrets};
use freshet_sql::{Planner, Relation, Relations};
use itertools::Itertools;

use crate::access::visible;
use crate::definitions::{self, DefinitionRow};
use crate::rows::{Declaration, Row, rows};
use crate::scope::{Scope, declared_object, undeclared_error};
use crate::streams::StreamRow;
use crate::views::{IndexRow, ViewRow};
use crate::{Freshet, Reply};

pub(crate) fn send(batch: RecordBatch, reply: &mut dyn Reply) -> Result<()> {
    reply.rows(batch.schema(), &mut std::iter::once(Ok(batch)))
}

pub(crate) fn texts<S: AsRef<str>>(values: impl IntoIterator<Item = S>) -> ArrayRef {
    Arc::new(values.into_iter().map(Some).collect::<StringArray>())
}

rows! {
    pub struct Named {
        name: String,
        r#type: String,
    }

    pub struct ConnectionTest {
        name: String,
        /// What was found there.
        result: String,
        seconds: f64,
    }
}

/// `None` for a statement that is no `SHOW` or `DESCRIBE`.
pub(crate) fn answer(scope: &Scope, statement: &Statement) -> Result<Option<RecordBatch>> {
    match statement {
        Statement::Show(kind) => show(scope, *kind),
        Statement::ShowFunctions => {
            let own = definitions::list(scope, Some(ObjectKind::Function)).into_iter();
            let own = own.map(|it| (it.name, if it.is_aggregate { "aggregate" } else { "scalar" }));
            named(own.chain(scope.freshet.planner.functions()).sorted().collect())
        }
        Statement::DescribeDefined(kind, name) => definitions::describe(scope, *kind, name),
        Statement::ShowCreate { kind, name } => show_create(scope, *kind, name),
        Statement::Describe(name) => describe(&columns(scope, name)?),
        Statement::DescribeFile(path) => describe(&columns_of(scope, scope.file(path)?)?),
        _ => return Ok(None),
    }
    .map(Some)
}

pub(crate) fn test_connection(scope: &Scope, name: &str) -> Result<ConnectionTest> {
    let (started, name) = (std::time::Instant::now(), scope.known_connection(name)?.0);
    let result = scope.connection(&name)?.test().map_err(|it| it.context(&name))?;
    Ok(ConnectionTest { name, result, seconds: started.elapsed().as_secs_f64() })
}

fn named(rows: Vec<(String, impl Into<String>)>) -> Result<RecordBatch> {
    Named::batch(rows.into_iter().map(|(name, kind)| Named { name, r#type: kind.into() }))
}

fn show(scope: &Scope, kind: ObjectKind) -> Result<RecordBatch> {
    let actor = &scope.actor();
    let declared =
        scope.all().filter(|(name, it)| it.is_relation() && actor.sees(&declared_object(name)));
    let declared = declared.map(|(name, it)| (name.to_owned(), it.kind().to_string()));
    let rows = match kind {
        ObjectKind::Connection => scope.visible_connections(),
        ObjectKind::Stream => {
            return visible(
                actor,
                "streams",
                StreamRow::batch(crate::streams::streams(scope.freshet)?)?,
            );
        }
        ObjectKind::Materialized => {
            return visible(actor, "views", ViewRow::batch(scope.freshet.view_rows()?)?);
        }
        ObjectKind::Index => {
            return visible(
                actor,
                "indexes",
                IndexRow::batch(crate::views::indexes(scope.freshet)?)?,
            );
        }
        ObjectKind::Function
        | ObjectKind::SemanticView
        | ObjectKind::Retriever
        | ObjectKind::ObjectType
        | ObjectKind::LinkType
        | ObjectKind::Action => {
            return DefinitionRow::batch(definitions::list(scope, Some(kind)));
        }
        ObjectKind::View => declared.filter(|it| it.1.ends_with("view")).collect(),
        ObjectKind::Table => {
            let mut in_lake = Vec::new();
            for (catalog, found) in crate::catalogs::survey(scope) {
                match found {
                    Ok((_, tables)) => in_lake.extend(tables),
                    Err(error) if catalog == freshet_lake::LAKE => return Err(error),
                    Err(error) => tracing::warn!(catalog, %error, "could not list its tables"),
                }
            }
            let in_databases = scope.connections().into_iter().flat_map(|(name, kind)| {
                let tables = scope.database(&name).ok().map(|it| it.1.tables());
                let warn =
                    |error| tracing::warn!(connection = name, %error, "could not list its tables");
                let mut tables = tables.and_then(|it| it.map_err(warn).ok()).unwrap_or_default();
                tables.retain(|it| actor.sees(&Object::table([&name, &it.schema, &it.name])));
                tables.into_iter().map(move |it| (format!("{name}.{it}"), format!("{kind} table")))
            });
            declared
                .chain(in_databases)
                .chain(in_lake.iter().map(|it| (it.to_string(), "lake table".to_owned())))
                .collect()
        }
    };
    named(rows.into_iter().sorted().collect())
}

fn show_create(scope: &Scope, kind: ObjectKind, name: &Name) -> Result<RecordBatch> {
    let sql = match scope.get(kind, name) {
        Some(declared) => hide_secrets(&declared.located.text),
        None if kind == ObjectKind::Table && scope.in_database(name)?.is_none() => {
            let (table, full) = (scope.lake_table(name)?, scope.lake_name(name)?);
            let column = |it: &Field| {
                let required = if it.is_nullable() { "" } else { " NOT NULL" };
                format!(
                    "{} {}{required}",
                    Planner::quoted(it.name()),
                    Planner::type_name(it.data_type())
                )
            };
            let columns = table.schema().fields().iter().map(|it| column(it)).join(", ");
            let clauses = [
                ("PARTITIONED", table.describe_partitioning()),
                ("SORTED", table.describe_order()),
            ];
            let clauses = clauses
                .iter()
                .filter(|it| !it.1.is_empty())
                .map(|it| format!(" {} BY ({})", it.0, it.1.join(", ")));
            let name =
                [full.catalog, full.namespace, full.name].map(|it| Planner::quoted(&it)).join(".");
            format!("CREATE TABLE {name} ({columns}){}", String::from_iter(clauses))
        }
        None => {
            return Err(undeclared_error(kind, name));
        }
    };
    Declaration::batch([Declaration { name: name.to_string(), sql }])
}

fn describe(schema: &SchemaRef) -> Result<RecordBatch> {
    let fields = || schema.fields().iter();
    Ok(RecordBatch::try_from_iter([
        ("name", texts(fields().map(|it| it.name()))),
        ("type", texts(fields().map(|it| Planner::type_name(it.data_type())))),
        ("nullable", Arc::new(fields().map(|it| Some(it.is_nullable())).collect::<BooleanArray>())),
    ])?)
}

pub(crate) fn columns(scope: &Scope, name: &Name) -> Result<SchemaRef> {
    match scope.get(ObjectKind::Table, name).map(|it| &it.located.statement) {
        Some(Statement::CreateTable(it))
            if scope.is_outlet(it) || scope.check_outlet(it).is_some() =>
        {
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
    for (name, declared) in
        Scope::load(freshet, freshet.around.clone(), true, &Actor::UNCHECKED)?.all()
    {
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
