//! What applications and agents ask, over REST and MCP alike. Each is one statement, whose answer has bounds.

use arrow::array::RecordBatch;
use freshet_config::Settings;
use freshet_control::Script;
use freshet_control::answers::RERANK;
use freshet_core::{Error, Result};
use freshet_semantic::question::Sql;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::calls::{Ask, Caller, Part};
use crate::parameters;
use crate::rest::json::{columns, with_unique_names};

/// Of an answer over REST.
const MAX_BYTES: usize = 256 << 20;
const DEFAULT_OBJECTS: usize = 100;

#[derive(Clone, Copy)]
pub struct Bounds {
    pub rows: usize,
    pub bytes: usize,
}

impl Bounds {
    pub const REST: Self = Self { rows: u32::MAX as usize - 1, bytes: MAX_BYTES };

    pub fn limit(self, asked: Option<u32>) -> Self {
        Self { rows: asked.map_or(self.rows, |it| self.rows.min(it as usize)), ..self }
    }

    pub fn of_objects(self, asked: Option<u32>, settings: &Settings) -> Self {
        Self {
            rows: asked
                .map_or(DEFAULT_OBJECTS, |it| it as usize)
                .min(settings.ontology.max_rows)
                .min(self.rows),
            ..self
        }
    }
}

#[derive(Default, Serialize)]
pub struct Table {
    columns: Value,
    pub rows: Vec<Box<RawValue>>,
    /// There are more rows than these.
    pub truncated: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    rerank: Option<Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notices: Vec<String>,
}

/// Of SQL that the server has written, so that no error points into it.
pub async fn made(caller: &Caller, sql: Sql, bounds: Bounds) -> Result<Table> {
    ask(caller, Script::new(&sql.text, None), &sql.parameters, bounds)
        .await
        .map_err(|it| sql.explain(it))
}

pub async fn ask(
    caller: &Caller,
    script: Script,
    values: &[Box<RawValue>],
    bounds: Bounds,
) -> Result<Table> {
    let script = script.limited(Some(bounds.rows as u32 + 1).filter(|it| *it < u32::MAX));
    let (mut answer, mut table) =
        (caller.ask(Ask::Sql(script, parameters::of_json(values)?)), Table::default());
    let (mut schema, mut bytes) = (None, 0);
    while let Some(part) = answer.next().await? {
        match (part, &schema) {
            (Part::Columns(own), _) => {
                table.rerank =
                    own.metadata().get(RERANK).and_then(|it| serde_json::from_str(it).ok());
                table.columns = columns(schema.insert(with_unique_names(&own)));
            }
            (Part::Rows(rows), Some(schema)) if !table.truncated => {
                let (rows, mut text) = (
                    rows.slice(0, rows.num_rows().min(bounds.rows + 1 - table.rows.len())),
                    Vec::new(),
                );
                freshet_formats::encode::json_lines(
                    &RecordBatch::try_new(schema.clone(), rows.columns().into())?,
                    &mut text,
                )?;
                for row in text.split(|it| *it == b'\n').take(rows.num_rows()) {
                    bytes += row.len();
                    table.truncated |= table.rows.len() == bounds.rows || bytes > bounds.bytes;
                    table.rows.extend(
                        (!table.truncated)
                            .then(|| serde_json::from_slice(row))
                            .transpose()
                            .map_err(Error::internal)?,
                    );
                }
            }
            (Part::Notice(text), _) => table.notices.push(text),
            _ => {}
        }
    }
    Ok(table)
}
