//! The tools. Each is one statement, or a few.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_control::{Freshet, Script};
use freshet_core::options::{joined, schema_of};
use freshet_core::{Error, Result};
use freshet_semantic::question::{Call, Metrics, Objects, Retrieval, Sql, Traversal};
use freshet_sql::parse::literal;
use freshet_sql::parse::template::quote;
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use crate::calls::Caller;
use crate::questions::{Bounds, Table, ask, made};
use crate::rest::route::from_body;

const LIST: &str = "SELECT * FROM (
        SELECT CASE table_type WHEN 'VIEW' THEN 'view' ELSE 'table' END AS kind, NULL AS comment,
            CASE table_schema WHEN 'public' THEN table_name ELSE 'lake.' || table_schema || '.' || table_name END AS name
        FROM information_schema.tables WHERE table_schema NOT IN ('information_schema', 'pg_catalog', 'system', 'freshet')
        UNION ALL SELECT kind, comment, name FROM system.definitions
        UNION ALL SELECT 'pipeline', state, name FROM system.pipelines
    ) WHERE strpos(lower(concat_ws(' ', kind, name, comment)), lower($1)) > 0 ORDER BY kind, name";

#[derive(Clone)]
pub(super) struct Tools {
    pub freshet: Arc<Freshet>,
    pub caller: Caller,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Search {
    /// Only what has this text in its kind, name or comment.
    #[serde(default)]
    search: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Named {
    /// As `list_data` gives it.
    name: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Thing {
    /// As `list_data` gives it.
    name: String,
    /// As `list_data` gives it. Only a table's or a view's may be left out.
    #[serde(default)]
    kind: Kind,
}

#[derive(Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Kind {
    #[default]
    Table,
    View,
    Function,
    #[serde(rename = "semantic view")]
    SemanticView,
    Retriever,
    #[serde(rename = "object type")]
    ObjectType,
    #[serde(rename = "link type")]
    LinkType,
    Action,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Statement {
    /// One SELECT, EXPLAIN, SHOW or DESCRIBE, in a dialect close to Postgres's.
    sql: String,
    /// The values of `$1`, `$2` and so on.
    #[serde(default)]
    #[schemars(with = "Vec<Value>")]
    params: Vec<Box<RawValue>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CallId {
    /// As `call_action` gave it.
    id: String,
}

pub(super) fn all() -> Vec<Tool> {
    fn named<T: JsonSchema>() -> Schema {
        let (own, mut both) = (schema_of::<T>(), joined([schema_of::<Named>(), schema_of::<T>()]));
        let required = own.get("required").and_then(Value::as_array).into_iter().flatten().cloned();
        both.insert("required".into(), ["name".into()].into_iter().chain(required).collect());
        both
    }
    let tools = [
        (
            "list_data",
            "Lists the tables, views, semantic views, retrievers, object types, link types, actions, functions and pipelines that you may use.",
            schema_of::<Search>(),
        ),
        (
            "describe",
            "Gives a table's columns; a semantic view's dimensions and metrics; an object type's properties; a link type's ends; or the parameters of a retriever, an action or a function.",
            schema_of::<Thing>(),
        ),
        (
            "run_sql",
            "Runs one statement of SQL that only reads. If `truncated` is true there are more rows: aggregate, or filter.",
            schema_of::<Statement>(),
        ),
        (
            "query_metrics",
            "Gives a semantic view's metrics, grouped by its dimensions.",
            named::<Metrics>(),
        ),
        (
            "query_objects",
            "Gives the objects of a type that pass some filters.",
            named::<Objects>(),
        ),
        (
            "traverse_links",
            "Follows a link type from the objects that have some keys, and gives those that it reaches.",
            named::<Traversal>(),
        ),
        (
            "retrieve",
            "Searches with a retriever, and gives its best rows first.",
            named::<Retrieval>(),
        ),
        (
            "call_action",
            "Calls an action, which changes data here or in another system. Try `dry_run` first. Give an `idempotency_key`, and the same one if you repeat the call. If its state is `pending`, a person has yet to approve it.",
            named::<Call>(),
        ),
        (
            "get_action_call",
            "Gives the state of an earlier call of an action.",
            schema_of::<CallId>(),
        ),
        (
            "diagnose_pipeline",
            "Gives what tells why a pipeline fails, lags or has no output: its status and error, its sources' lag, the partitions that are furthest behind in event time and so hold windows back, the rows after each operator, its last log lines, and why records were rejected.",
            schema_of::<Named>(),
        ),
    ];
    let tool = |(name, description, schema): (&'static str, &'static str, Schema)| {
        let (mut schema, acts) =
            (schema.as_object().cloned().unwrap_or_default(), name == "call_action");
        schema.retain(|key, _| !["$schema", "title", "description"].contains(&key.as_str()));
        Tool::new(name, description, schema)
            .with_annotations(ToolAnnotations::new().read_only(!acts).open_world(acts))
    };
    tools.map(tool).into()
}

fn input<T: DeserializeOwned>(arguments: JsonObject) -> Result<T> {
    from_body(&Default::default(), Value::from(arguments).to_string().as_bytes())
}

/// A tool's name for what it is about, and its other arguments.
fn about<T: DeserializeOwned>(mut arguments: JsonObject) -> Result<(String, T)> {
    match arguments.remove("name") {
        Some(Value::String(name)) => Ok((name, input(arguments)?)),
        _ => Err(Error::invalid("it needs a `name`")),
    }
}

/// A parameter whose number has come through a float, which may not have held it.
fn rounded(arguments: &JsonObject) -> Option<&String> {
    let is_long = |it: f64| format!("{it:.14e}").parse() != Ok(it);
    arguments
        .get("params")?
        .as_object()?
        .iter()
        .find(|it| it.1.is_f64() && it.1.as_f64().is_some_and(is_long))
        .map(|it| it.0)
}

fn with_text(text: &str, value: &str) -> Result<Sql> {
    Ok(Sql {
        text: text.into(),
        parameters: vec![to_raw_value(value).map_err(Error::internal)?],
        ..Sql::default()
    })
}

fn plain(text: String) -> Sql {
    Sql { text, ..Sql::default() }
}

impl Tools {
    /// Gives JSON, or `None` if there is no such tool.
    pub async fn call(&self, tool: &str, arguments: JsonObject) -> Result<Option<String>> {
        let settings = self.freshet.config().settings();
        let all = Bounds { rows: settings.mcp.max_rows, bytes: settings.mcp.max_bytes };
        // One call's row is never left out.
        let whole = Bounds { rows: 1, bytes: usize::MAX };
        let (sql, bounds) = match tool {
            "list_data" => (with_text(LIST, &input::<Search>(arguments)?.search)?, all),
            "describe" => {
                let Thing { name, kind } = input(arguments)?;
                let subject =
                    match (kind, name.strip_prefix("lake.").and_then(|it| it.rsplit_once('.'))) {
                        (Kind::Table | Kind::View, Some((namespace, table))) => {
                            format!("lake.{}.{}", quote(namespace), quote(table))
                        }
                        (Kind::Table | Kind::View, None) => {
                            itertools::join(name.split('.').map(quote), ".")
                        }
                        (kind, _) => format!(
                            "{} {}",
                            serde_json::json!(kind).as_str().unwrap_or_default(),
                            quote(&name)
                        ),
                    };
                (plain(format!("DESCRIBE {subject}")), Bounds { rows: 2000, ..all })
            }
            "run_sql" => {
                let Statement { sql, params } = input(arguments)?;
                return text(
                    &ask(&self.caller, Script::new(sql, None).as_question(), &params, all).await?,
                );
            }
            "query_metrics" => about(arguments).and_then(|(name, it): (_, Metrics)| {
                let bounds = all.limit(it.limit);
                Ok((it.of(&name)?, bounds))
            })?,
            "query_objects" => about(arguments).and_then(|(name, it): (_, Objects)| {
                let bounds = all.of_objects(it.limit, settings);
                Ok((it.of(&name)?, bounds))
            })?,
            "traverse_links" => about(arguments).and_then(|(name, it): (_, Traversal)| {
                let bounds = all.of_objects(it.limit, settings);
                Ok((it.of(&name)?, bounds))
            })?,
            "retrieve" => about(arguments).map(|(name, it): (_, Retrieval)| (it.of(&name), all))?,
            "call_action" if let Some(name) = rounded(&arguments) => {
                return Err(Error::invalid(format!(
                    "`{name:.100}` has more than 15 digits, and may have been rounded"
                ))
                .with_help("give it as a text"));
            }
            "call_action" => {
                (about(arguments).and_then(|(name, it): (_, Call)| it.of(&name))?, whole)
            }
            "get_action_call" => {
                (plain(format!("SHOW CALL {}", literal(&input::<CallId>(arguments)?.id))), whole)
            }
            "diagnose_pipeline" => {
                return text(&self.diagnose(&input::<Named>(arguments)?.name, all).await?);
            }
            _ => return Ok(None),
        };
        text(&made(&self.caller, sql, bounds).await?)
    }

    /// Each part is its rows, or why they can't be had.
    async fn diagnose(
        &self,
        name: &str,
        all: Bounds,
    ) -> Result<BTreeMap<&'static str, Box<RawValue>>> {
        let of = |table: &str, rest: &str| {
            with_text(
                &format!(
                    "SELECT * EXCLUDE (pipeline) FROM system.{table} WHERE pipeline = $1 {rest}"
                ),
                name,
            )
        };
        let rejects = "SELECT source, reason, count(*) AS records, max(rejected_at) AS last_at, max(error) AS an_error \
            FROM lake.freshet.rejects WHERE pipeline = $1 GROUP BY source, reason ORDER BY records DESC";
        let parts = [
            ("status", plain(format!("SHOW PIPELINE {}", quote(name)))),
            ("sources", of("sources", "")?),
            (
                "partitions",
                of("source_partitions", "ORDER BY holds_watermark DESC, latest NULLS FIRST")?,
            ),
            ("operators", of("operators", "")?),
            ("logs", plain(format!("SHOW LOGS OF PIPELINE {} LIMIT 20", quote(name)))),
            ("rejects", with_text(rejects, name)?),
        ];
        let (bounds, mut found) =
            (Bounds { rows: all.rows.min(30), bytes: all.bytes / parts.len() }, BTreeMap::new());
        for (part, sql) in parts {
            let json = match made(&self.caller, sql, bounds).await {
                Ok(Table { rows, .. }) => to_raw_value(&rows),
                Err(error) if part == "status" => return Err(error),
                Err(error) => to_raw_value(&error.to_string()),
            };
            found.insert(part, json.map_err(Error::internal)?);
        }
        Ok(found)
    }
}

fn text(answer: &impl Serialize) -> Result<Option<String>> {
    serde_json::to_string(answer).map(Some).map_err(Error::internal)
}
