//! JetStream as the sequence of a replicated stream. Each has a stream of JetStream, and a second for what it captures.
//!
//! It uses no consumer. A message is asked for by its number, from the stream's leader, and written on the condition that
//! the one before it is the last.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::{HeaderMap, Request};
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use freshet_core::connector::Surroundings;
use freshet_core::options::Options;
use freshet_core::{Error, ErrorKind, Result};
use freshet_log::{Captured, Policy, Replicas, Sequence};
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::client::{Client, Servers};
use crate::options::is_filter;

/// For one request. A leader that has died gives no answer.
const ATTEMPT: Duration = Duration::from_secs(3);
/// Long enough for an election.
const PATIENCE: Duration = Duration::from_secs(25);
const MAX_MESSAGE_BYTES: usize = 512 << 10;
const CAPTURED_AT_ONCE: u64 = 500;

// JetStream's codes of errors.
const NO_MESSAGE: u64 = 10037;
const NAME_IN_USE: u64 = 10058;
const NO_STREAM: u64 = 10059;
const WRONG_LAST: [u64; 2] = [10071, 10164];

/// The servers of a connection, and the URLs of their monitoring ports.
pub fn replicas(
    options: &Options,
    around: &Surroundings,
    monitors: &[String],
) -> Result<Arc<dyn Replicas>> {
    let (servers, monitors) = (Servers::new(options, around)?, monitors.into());
    Ok(Arc::new(JetStream(Arc::new(Api {
        servers,
        monitors,
        client: Mutex::default(),
        has_warned: false.into(),
    }))))
}

struct JetStream(Arc<Api>);

struct Api {
    servers: Servers,
    monitors: Vec<String>,
    client: Mutex<Option<Arc<Client>>>,
    has_warned: std::sync::atomic::AtomicBool,
}

struct Messages {
    api: Arc<Api>,
    /// Of its stream of JetStream, and the first word of that one's subjects.
    name: String,
    max_bytes: usize,
    /// Copies of the messages, which only tell that there are some.
    hints: Mutex<Option<async_nats::Subscriber>>,
}

impl Api {
    async fn client(&self) -> Result<Arc<Client>> {
        match &mut *self.client.lock().await {
            Some(client) if client.check().is_ok() => Ok(client.clone()),
            other => Ok(other.insert(self.servers.connect().await?.into()).clone()),
        }
    }

    /// Repeats a request until there is an answer: the reply, or one of the `expected` errors.
    async fn ask(
        &self,
        subject: String,
        headers: HeaderMap,
        body: Bytes,
        expected: &[u64],
    ) -> Result<Result<Value, u64>> {
        let once = async || {
            let (client, request) = (
                self.client().await?,
                Request::new().headers(headers.clone()).payload(body.clone()),
            );
            let sent = client.client.send_request(subject.clone(), request.timeout(Some(ATTEMPT)));
            let reply = client.watching(async { sent.await.map_err(Error::unavailable) }).await?;
            let reply: Value =
                serde_json::from_slice(&reply.payload).map_err(Error::unavailable)?;
            let error = &reply["error"];
            match (
                error["err_code"].as_u64(),
                error["code"].as_u64(),
                error["description"].as_str().unwrap_or_default(),
            ) {
                _ if error.is_null() => Ok(Ok(reply)),
                (Some(code), ..) if expected.contains(&code) => Ok(Err(code)),
                (_, Some(503 | 429), text) => Err(Error::unavailable(text)),
                (.., text) => Err(Error::failed(text)),
            }
        };
        let deadline = Instant::now() + PATIENCE;
        loop {
            match once().await {
                Err(error)
                    if error.kind() == ErrorKind::Unavailable && Instant::now() < deadline =>
                {
                    tokio::time::sleep(Duration::from_millis(200)).await
                }
                answer => return answer.map_err(|it| it.context("JetStream")),
            }
        }
    }

    async fn call(
        &self,
        verb: &str,
        stream: &str,
        body: Value,
        expected: &[u64],
    ) -> Result<Result<Value, u64>> {
        let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
        self.ask(format!("$JS.API.STREAM.{verb}.{stream}"), HeaderMap::new(), body, expected).await
    }

    async fn message(&self, stream: &str, which: Value) -> Result<Option<Value>> {
        Ok(self
            .call("MSG.GET", stream, which, &[NO_MESSAGE, NO_STREAM])
            .await?
            .ok()
            .map(|mut it| it["message"].take()))
    }

    async fn declare(
        &self,
        stream: &str,
        subjects: &[String],
        replicas: Option<u32>,
        no_ack: bool,
    ) -> Result<()> {
        let config = json!({"name": stream, "subjects": subjects, "num_replicas": replicas, "storage": "file", "discard": "new", "no_ack": no_ack});
        if self.call("CREATE", stream, config.clone(), &[NAME_IN_USE]).await?.is_err() {
            _ = self.call("UPDATE", stream, config, &[]).await?;
        }
        Ok(())
    }

    /// Why a power cut may take acknowledged records, unless every server is known to sync each write.
    async fn doubt(&self, version: &str) -> Option<String> {
        let mut numbers = version.split('.').map(|it| it.parse::<u32>().ok());
        if (numbers.next().flatten(), numbers.next().flatten()) < (Some(2), Some(10)) {
            return Some(format!(
                "NATS {version} can't sync each write; from 2.10 on, `sync_interval: always` does"
            ));
        } else if self.monitors.is_empty() {
            return Some("NATS syncs each write only under `sync_interval: always`, and `streams.nats-monitor-urls` would tell".into());
        }
        for (nth, url) in (1..).zip(&self.monitors) {
            let ask = async {
                reqwest::get(format!("{}/jsz", url.trim_end_matches('/')))
                    .await
                    .ok()?
                    .bytes()
                    .await
                    .ok()
            };
            let reply = tokio::time::timeout(ATTEMPT, ask).await.ok().flatten();
            match reply.and_then(|it| serde_json::from_slice::<Value>(&it).ok()) {
                Some(it) if it["config"]["sync_always"] == true => {}
                Some(_) => {
                    return Some(format!(
                        "server {nth} of `streams.nats-monitor-urls` lacks `sync_interval: always`"
                    ));
                }
                None => {
                    return Some(format!(
                        "server {nth} of `streams.nats-monitor-urls` doesn't tell whether it syncs"
                    ));
                }
            }
        }
        None
    }
}

fn base64(text: &Value) -> Result<Bytes> {
    BASE64_STANDARD.decode(text.as_str().unwrap_or_default()).map(Bytes::from).map_err(Error::data)
}

#[async_trait]
impl Replicas for JetStream {
    async fn sequence(&self, log: uuid::Uuid, stream: &str) -> Result<Arc<dyn Sequence>> {
        let info = self.0.client().await?.client.server_info();
        if !self.0.has_warned.swap(true, std::sync::atomic::Ordering::SeqCst)
            && let Some(why) = self.0.doubt(&info.version).await
        {
            tracing::warn!("a power cut of the NATS servers may lose acknowledged records: {why}");
        }
        let shown = stream[..stream.floor_char_boundary(64)].replace('.', "_");
        let name = format!(
            "freshet-{shown}-{:016x}",
            xxhash_rust::xxh3::xxh3_64(format!("{log} {stream}").as_bytes())
        );
        let max_bytes = info.max_payload.saturating_sub(1024).clamp(1024, MAX_MESSAGE_BYTES);
        Ok(Arc::new(Messages { api: self.0.clone(), name, max_bytes, hints: Mutex::default() }))
    }
}

impl Messages {
    fn inbox(&self) -> String {
        format!("{}-captured", self.name)
    }

    async fn captured_one(&self, number: u64) -> Result<Option<Captured>> {
        let Some(it) = self.api.message(&self.inbox(), json!({"seq": number})).await? else {
            return Ok(None);
        };
        let text = String::from_utf8_lossy(&base64(&it["hdrs"])?).into_owned();
        let own = text
            .lines()
            .skip(1)
            .filter_map(|it| it.split_once(':'))
            .map(|it| (it.0.into(), it.1.trim().into()));
        let headers = own
            .chain([("subject".into(), it["subject"].as_str().unwrap_or_default().into())])
            .collect();
        let time = chrono::DateTime::parse_from_rfc3339(it["time"].as_str().unwrap_or_default())
            .map_err(Error::data)?;
        Ok(Some(Captured {
            number,
            time: time.timestamp_millis(),
            headers,
            value: base64(&it["data"])?,
        }))
    }
}

#[async_trait]
impl Sequence for Messages {
    fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    async fn declare(&self, policy: &Policy) -> Result<()> {
        if let Some(odd) =
            policy.subjects.iter().find(|it| !is_filter(it) || it.starts_with(['*', '>', '$', '_']))
        {
            return Err(Error::invalid(format!(
                "option `subjects`: `{odd}` must be words between dots, and begin with one of your own"
            )));
        } else if !policy.subjects.is_empty() {
            // It must not answer requests that are meant for others.
            self.api
                .declare(&self.inbox(), &policy.subjects, policy.replicas, true)
                .await
                .map_err(|it| it.context("option `subjects`"))?;
        } else if self.api.call("INFO", &self.inbox(), Value::Null, &[NO_STREAM]).await?.is_ok() {
            // It stays, so that its numbers go on if it gets subjects again.
            self.api.declare(&self.inbox(), &[self.inbox()], policy.replicas, true).await?;
        }
        self.api.declare(&self.name, &[format!("{}.*", self.name)], policy.replicas, false).await
    }

    async fn append(&self, number: u64, message: Bytes, is_mark: bool) -> Result<bool> {
        let mut headers = HeaderMap::new();
        headers.insert("Nats-Expected-Last-Sequence", (number - 1).to_string());
        let subject = format!("{}.{}", self.name, if is_mark { "mark" } else { "message" });
        match self.api.ask(subject, headers, message.clone(), &WRONG_LAST).await? {
            Ok(stored) if stored["seq"] == number => Ok(true),
            // Before 2.10, a condition of 0 is none.
            Ok(_) => Err(Error::unavailable("JetStream has stored a message under another number")),
            // It may be our own, from an attempt whose reply was lost.
            Err(_) => match self.get(number).await? {
                Some(found) => Ok(found == message),
                None if self.marked().await?.is_some_and(|it| it > number) => Ok(false),
                None => Err(Error::unavailable(
                    "JetStream has neither stored a message nor another in its place",
                )),
            },
        }
    }

    async fn get(&self, number: u64) -> Result<Option<Bytes>> {
        self.api
            .message(&self.name, json!({"seq": number}))
            .await?
            .map(|it| base64(&it["data"]))
            .transpose()
    }

    async fn marked(&self) -> Result<Option<u64>> {
        Ok(self
            .api
            .message(&self.name, json!({"last_by_subj": format!("{}.mark", self.name)}))
            .await?
            .and_then(|it| it["seq"].as_u64()))
    }

    async fn purge(&self, numbers: std::ops::Range<u64>) -> Result<()> {
        self.api.call("PURGE", &self.name, json!({"seq": numbers.end}), &[]).await.map(drop)
    }

    async fn erase(&self) -> Result<()> {
        for stream in [&self.inbox(), &self.name] {
            _ = self.api.call("DELETE", stream, Value::Null, &[NO_STREAM]).await?;
        }
        Ok(())
    }

    async fn hint(&self) {
        let mut hints = self.hints.lock().await;
        if hints.is_none()
            && let Ok(client) = self.api.client().await
        {
            *hints = client.client.subscribe(format!("{}.*", self.name)).await.ok();
        }
        let Some(own) = &mut *hints else { return std::future::pending().await };
        if own.ready_chunks(10_000).next().await.is_none() {
            *hints = None;
        }
    }

    async fn captured(&self, after: u64) -> Result<Vec<Captured>> {
        let Ok(info) = self.api.call("INFO", &self.inbox(), Value::Null, &[NO_STREAM]).await?
        else {
            return Ok(Vec::new());
        };
        let [first, last] =
            ["first_seq", "last_seq"].map(|it| info["state"][it].as_u64().unwrap_or(0));
        if (1..=after).contains(&first) {
            _ = self.api.call("PURGE", &self.inbox(), json!({"seq": after + 1}), &[]).await?;
        }
        let from = first.max(after + 1);
        let mut each = futures::stream::iter(from..(last + 1).min(from + CAPTURED_AT_ONCE))
            .map(|it| self.captured_one(it))
            .buffered(16);
        let (mut all, mut bytes) = (Vec::new(), 0);
        while bytes < 4 << 20
            && let Some(Some(next)) = each.try_next().await?
        {
            bytes += next.value.len();
            all.push(next);
        }
        Ok(all)
    }
}
