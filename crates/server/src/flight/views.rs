//! A view's changes over Flight. The ticket is JSON, and each batch's metadata says which event it is a part of.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow_flight::FlightData;
use arrow_flight::utils::batches_to_flight_data;
use freshet_control::Session;
use freshet_core::{Error, Result};
use freshet_live::{Event, Layout};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::refusal;
use crate::subscribers::{describe, events, revocation};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Ticket {
    view: String,
    position: Option<String>,
    /// As the parameters of `GET /views/{name}/changes`. A list stands for several.
    #[serde(default)]
    r#where: BTreeMap<String, Value>,
}

/// Flight SQL's tickets are Protobuf, and never begin so.
pub fn is_ticket(bytes: &[u8]) -> bool {
    bytes.starts_with(b"{")
}

pub fn follow(
    session: &Session,
    ticket: &[u8],
    closing: CancellationToken,
) -> Result<BoxStream<'static, Result<FlightData, Status>>> {
    let ticket: Ticket =
        serde_json::from_slice(ticket).map_err(|it| Error::invalid(format!("the ticket: {it}")))?;
    let mut pairs = Vec::new();
    for (key, value) in &ticket.r#where {
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        if values.is_empty() || values.iter().any(Value::is_null) {
            return Err(Error::invalid(format!("the ticket: `{key}` needs a value"))
                .with_help(format!(r#"for NULL, write "{key}.is": "null""#)));
        }
        pairs.extend(
            values.iter().map(|it| (key.clone(), it.as_str().map_or(it.to_string(), String::from))),
        );
    }
    let subscription = session
        .view(&ticket.view)?
        .subscribe(pairs, ticket.position.and_then(|it| it.parse().ok()))?;
    let mut messages = Messages { schema: None, out: Vec::new() };
    // The connection may have other calls, so a client that is dropped learns it only when it reads again.
    let all = events(
        (subscription, revocation(session, &ticket.view)?),
        move |it| messages.of(it),
        (closing, None),
    );
    Ok(all.map_ok(|it| stream::iter(it).map(Ok)).try_flatten().map_err(refusal).boxed())
}

struct Messages {
    /// Set once it has been sent.
    schema: Option<SchemaRef>,
    out: Vec<FlightData>,
}

impl Messages {
    fn push(&mut self, rows: RecordBatch, metadata: &Value) -> Result<()> {
        let (schema, known) = (rows.schema(), self.schema.replace(rows.schema()));
        if known.as_ref().is_some_and(|it| *it != schema) {
            return Err(
                Error::unavailable("the view's columns have changed").with_help("subscribe again")
            );
        }
        let mut all = batches_to_flight_data(&schema, vec![rows])?;
        all.last_mut().into_iter().for_each(|it| it.app_metadata = metadata.to_string().into());
        self.out.extend(all.into_iter().skip(known.is_some().into()));
        Ok(())
    }

    fn of(&mut self, event: Event) -> Result<Vec<FlightData>> {
        let empty = |layout: &Layout| RecordBatch::new_empty(layout.change_schema().clone());
        match event {
            Event::Snapshot { layout, rows, is_first } => {
                let comes = std::iter::repeat_n(true, rows.num_rows());
                self.push(
                    layout.marked(rows, comes)?,
                    &json!({"event": "snapshot", "first": is_first}),
                )?;
            }
            Event::Ready { layout, position, is_stale } => {
                self.push(empty(layout), &json!({"event": "ready", "position": position, "stale": is_stale, "key": describe(layout)["key"]}))?;
            }
            Event::Changes(steps) => {
                for step in steps {
                    let mut batches = step.batches().peekable();
                    while let Some(rows) = batches.next() {
                        self.push(rows?, &json!({"event": "changes", "position": batches.peek().is_none().then_some(step.to)}))?;
                    }
                }
            }
            Event::Part { to, rows, is_last, .. } => {
                self.push(rows, &json!({"event": "changes", "position": is_last.then_some(to)}))?;
            }
            Event::Heartbeat { position, is_stale } => {
                if let Some(schema) = self.schema.clone() {
                    self.push(
                        RecordBatch::new_empty(schema),
                        &json!({"event": "heartbeat", "position": position, "stale": is_stale}),
                    )?;
                }
            }
        }
        Ok(std::mem::take(&mut self.out))
    }
}
