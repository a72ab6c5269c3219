//! Flight SQL's questions about the catalog and the server, answered from `information_schema`.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema};
use arrow_flight::sql::metadata::SqlInfoDataBuilder;
use arrow_flight::sql::{Command, SqlInfo, SqlSupportedTransaction};
use freshet_core::{Error, Result};
use freshet_sql::{Parameter, Planner};

use crate::calls::{Ask, Caller};

const CATALOG: &str = "lake";

pub async fn answer(caller: &Caller, command: Command) -> Result<RecordBatch> {
    let built = match command {
        Command::CommandGetCatalogs(it) => {
            let mut all = it.into_builder();
            all.append(CATALOG);
            all.build()
        }
        Command::CommandGetDbSchemas(it) => {
            let mut all = it.into_builder();
            let names =
                texts(caller, "SELECT schema_name FROM information_schema.schemata", Vec::new())
                    .await?;
            names.iter().for_each(|[name]| all.append(CATALOG, name));
            all.build()
        }
        Command::CommandGetTableTypes(it) => {
            let mut all = it.into_builder();
            ["TABLE", "VIEW"].iter().for_each(|it| all.append(it));
            all.build()
        }
        Command::CommandGetTables(it) => {
            let sql = "SELECT table_schema, table_name, replace(table_type, 'BASE ', '')
                       FROM information_schema.tables WHERE table_schema LIKE $1 AND table_name LIKE $2";
            let patterns = [&it.db_schema_filter_pattern, &it.table_name_filter_pattern]
                .map(|it| it.as_deref().unwrap_or("%").into());
            let mut all = it.into_builder();
            for [namespace, name, kind] in texts(caller, sql, patterns.into()).await? {
                let mut columns = None;
                // One that can't be opened is listed without columns.
                if all.include_schema() {
                    let sql = format!(
                        "SELECT * FROM {}.{}",
                        Planner::quoted(&namespace),
                        Planner::quoted(&name)
                    );
                    columns =
                        caller.describe(&sql, Vec::new()).await.ok().and_then(|it| it.columns);
                }
                all.append(
                    CATALOG,
                    namespace,
                    name,
                    kind,
                    &columns.unwrap_or(Schema::empty().into()),
                )
                .map_err(Error::internal)?;
            }
            all.build()
        }
        Command::CommandGetSqlInfo(it) => {
            info().build().and_then(|all| it.into_builder(&all).build())
        }
        // No table has keys that others could rely on.
        Command::CommandGetPrimaryKeys(_) => {
            return Ok(no_rows(&[
                "catalog_name?",
                "db_schema_name?",
                "table_name",
                "column_name",
                "key_name?",
                "key_sequence",
            ]));
        }
        Command::CommandGetImportedKeys(_)
        | Command::CommandGetExportedKeys(_)
        | Command::CommandGetCrossReference(_) => {
            return Ok(no_rows(&[
                "pk_catalog_name?",
                "pk_db_schema_name?",
                "pk_table_name",
                "pk_column_name",
                "fk_catalog_name?",
                "fk_db_schema_name?",
                "fk_table_name",
                "fk_column_name",
                "key_sequence",
                "fk_key_name?",
                "pk_key_name?",
                "update_rule",
                "delete_rule",
            ]));
        }
        _ => return Err(Error::invalid("this command has no place in this call")),
    };
    built.map_err(Error::invalid)
}

async fn texts<const N: usize>(
    caller: &Caller,
    sql: &str,
    parameters: Vec<Parameter>,
) -> Result<Vec<[String; N]>> {
    let (batches, _) = caller.gather(Ask::sql(sql, parameters)).await?;
    let row = |rows: &RecordBatch, row| {
        std::array::from_fn(|at| rows.column(at).as_string::<i32>().value(row).to_owned())
    };
    Ok(batches.iter().flat_map(|rows| (0..rows.num_rows()).map(|at| row(rows, at))).collect())
}

/// The name of a column that may be NULL ends in `?`.
fn no_rows(names: &[&str]) -> RecordBatch {
    let field = |name: &&str| {
        let data_type = match *name {
            "key_sequence" => DataType::Int32,
            "update_rule" | "delete_rule" => DataType::UInt8,
            _ => DataType::Utf8,
        };
        Field::new(name.trim_end_matches('?'), data_type, name.ends_with('?'))
    };
    RecordBatch::new_empty(Arc::new(Schema::new(Vec::from_iter(names.iter().map(field)))))
}

fn info() -> SqlInfoDataBuilder {
    let mut all = SqlInfoDataBuilder::new();
    all.append(SqlInfo::FlightSqlServerName, "Freshet");
    all.append(SqlInfo::FlightSqlServerVersion, env!("CARGO_PKG_VERSION"));
    all.append(SqlInfo::FlightSqlServerArrowVersion, arrow::ARROW_VERSION);
    all.append(SqlInfo::FlightSqlServerReadOnly, false);
    all.append(SqlInfo::FlightSqlServerSql, true);
    all.append(SqlInfo::FlightSqlServerSubstrait, false);
    all.append(SqlInfo::FlightSqlServerTransaction, SqlSupportedTransaction::None as i32);
    all.append(SqlInfo::FlightSqlServerCancel, true);
    all.append(SqlInfo::SqlIdentifierQuoteChar, "\"");
    all.append(SqlInfo::SqlSearchStringEscape, "\\");
    all
}
