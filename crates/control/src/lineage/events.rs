//! OpenLineage's run events. They wait in a queue, and one task posts them in order.

use std::sync::Arc;

use freshet_config::Config;
use freshet_core::retry::retry;
use freshet_core::{Error, ErrorKind, Result};
use freshet_meta::Edge;
use itertools::Itertools;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, RequestBuilder, Url, redirect};
use serde_json::{Map, Value, json};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::{Flow, Traced};

const PRODUCER: &str = concat!("urn:freshet:", env!("CARGO_PKG_VERSION"));
const SPEC: &str = "https://openlineage.io/spec";
const MAX_QUEUED_BYTES: u32 = 64 << 20;
const DIRECT: [&str; 3] = ["identity", "transformation", "aggregation"];

pub(crate) struct Sender {
    queue: mpsc::UnboundedSender<(bytes::Bytes, OwnedSemaphorePermit)>,
    /// A permit for each byte that may wait.
    room: Arc<Semaphore>,
    patience: std::time::Duration,
}

impl Sender {
    /// `None` if the settings name no receiver.
    pub(super) fn start(config: &Config, runtime: &Handle) -> Result<Option<Self>> {
        let settings = &config.settings().lineage;
        let key =
            settings.api_key.as_ref().map(|it| config.reveal("lineage.api-key", it)).transpose()?;
        let Some(url) = &settings.url else {
            return key.map_or(Ok(None), |_| {
                Err(Error::invalid("`lineage.api-key` needs `lineage.url`"))
            });
        };
        let url = Url::parse(url).ok().filter(|it| ["http", "https"].contains(&it.scheme()));
        let url =
            url.ok_or_else(|| Error::invalid("`lineage.url` must be an http or https URL"))?;
        let client =
            Client::builder().timeout(settings.timeout.0).redirect(redirect::Policy::none());
        let (client, (queue, mut events)) =
            (client.build().map_err(Error::failed)?, mpsc::unbounded_channel());
        runtime.spawn(async move {
            while let Some((event, _room)) = events.recv().await {
                let request = || {
                    let request = client
                        .post(url.clone())
                        .header(CONTENT_TYPE, "application/json")
                        .body(bytes::Bytes::clone(&event));
                    post(key.iter().fold(request, RequestBuilder::bearer_auth))
                };
                if let Err(error) = retry("send lineage", request).await {
                    tracing::warn!(%error, "an event of lineage is lost");
                }
            }
        });
        Ok(Some(Self {
            queue,
            room: Semaphore::new(MAX_QUEUED_BYTES as usize).into(),
            patience: settings.timeout.0,
        }))
    }

    pub(super) fn send(&self, event: &Value) {
        let text = event.to_string();
        match self.room.clone().try_acquire_many_owned(text.len().try_into().unwrap_or(u32::MAX)) {
            Ok(room) => _ = self.queue.send((text.into(), room)),
            Err(_) => {
                tracing::warn!("an event of lineage is lost, since 64 MiB of them wait to be sent")
            }
        }
    }

    pub(super) async fn flush(&self) {
        if tokio::time::timeout(self.patience, self.room.acquire_many(MAX_QUEUED_BYTES))
            .await
            .is_err()
        {
            tracing::warn!("the last events of lineage could not be sent within `lineage.timeout`");
        }
    }
}

async fn post(request: RequestBuilder) -> Result<()> {
    let status = request.send().await.map_err(|it| Error::unavailable(it.without_url()))?.status();
    let may_pass = status.is_server_error() || [408, 429].contains(&status.as_u16());
    let kind = if may_pass { ErrorKind::Unavailable } else { ErrorKind::Failed };
    status
        .is_success()
        .then_some(())
        .ok_or_else(|| Error::new(kind, format!("`lineage.url` answers {status}")))
}

fn facet(version: &str, name: &str, mut fields: Value) -> Value {
    fields["_producer"] = PRODUCER.into();
    fields["_schemaURL"] = format!("{SPEC}/facets/{version}/{name}.json#/$defs/{name}").into();
    fields
}

pub(super) fn event(run: &Traced, kind: &str) -> Value {
    let namespace = &run.freshet.config.settings().lineage.namespace;
    let (name, processing, job) = match (run.pipeline, &run.verb) {
        (Some(name), _) => (name.to_owned(), "STREAMING", "JOB"),
        (None, verb) => {
            (verb.iter().chain(run.flows.iter().map(|it| &it.target)).join(" "), "BATCH", "QUERY")
        }
    };
    let job = facet(
        "2-0-4",
        "JobTypeJobFacet",
        json!({"processingType": processing, "integration": "FRESHET", "jobType": job}),
    );
    let inputs = run.flows.iter().flat_map(|it| &it.edges).map(|it| &it.source).sorted().dedup();
    let outputs =
        run.flows.iter().into_group_map_by(|it| &it.target).into_iter().sorted_by_key(|it| it.0);
    let time = chrono::DateTime::from_timestamp_micros(run.freshet.clock.now()).unwrap_or_default();
    json!({
        "eventType": kind,
        "eventTime": time.to_rfc3339(),
        "producer": PRODUCER,
        "schemaURL": format!("{SPEC}/2-0-2/OpenLineage.json#/$defs/RunEvent"),
        "run": {"runId": run.id},
        "job": {"namespace": namespace, "name": name, "facets": {"jobType": job}},
        "inputs": Value::from_iter(inputs.map(|it| json!({"namespace": namespace, "name": it}))),
        "outputs": Value::from_iter(outputs.map(|(_, flows)| output(namespace, &flows))),
    })
}

/// The flows are into one target.
fn output(namespace: &str, flows: &[&Flow]) -> Value {
    let edges = flows
        .iter()
        .flat_map(|it| &it.edges)
        .filter(|it| it.source_column.is_some())
        .sorted()
        .dedup();
    let (mut fields, mut whole) = (Map::new(), Value::Array(Vec::new()));
    for (column, edges) in &edges.chunk_by(|it| &it.target_column) {
        let edges = edges.collect_vec();
        let inputs =
            edges.chunk_by(|a, b| (&a.source, &a.source_column) == (&b.source, &b.source_column));
        let inputs = Value::from_iter(inputs.map(|it| input(namespace, it)));
        match column {
            Some(name) => _ = fields.insert(name.clone(), json!({"inputFields": inputs})),
            None => whole = inputs,
        }
    }
    let columns = flows[0].columns.fields().iter();
    let columns = columns.map(
        |it| json!({"name": it.name(), "type": freshet_sql::Planner::type_name(it.data_type())}),
    );
    json!({"namespace": namespace, "name": flows[0].target, "facets": {
        "schema": facet("1-2-0", "SchemaDatasetFacet", json!({"fields": Value::from_iter(columns)})),
        "columnLineage": facet("1-2-0", "ColumnLineageDatasetFacet", json!({"fields": fields, "dataset": whole})),
    }})
}

/// The edges are from one column.
fn input(namespace: &str, edges: &[&Edge]) -> Value {
    let step = |it: &&Edge| {
        let kind = if DIRECT.contains(&it.relation.as_str()) { "DIRECT" } else { "INDIRECT" };
        json!({"type": kind, "subtype": it.relation.to_uppercase()})
    };
    let steps = Value::from_iter(edges.iter().map(step));
    json!({"namespace": namespace, "name": edges[0].source, "field": edges[0].source_column, "transformations": steps})
}
