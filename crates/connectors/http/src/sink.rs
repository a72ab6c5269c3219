//! A URL as a destination. Each request has an `Idempotency-Key`, which is the same whenever it is sent again.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use async_trait::async_trait;
use freshet_core::sink::Changes;
use freshet_core::{ErrorKind, Result};
use freshet_messages::web::{Method, Url, Web, header};
use freshet_messages::{
    Batch, Composer, Destination, Encoder, Limits, Link, MessageFormat, Payload, Push, Repeats,
    Verdict, refuse,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::options::{Framing, Verb};
use crate::service::Endpoint;
use crate::sync;

/// So many times the connection's timeout.
const DOUBT: u32 = 3;
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Requests {
    endpoint: Endpoint,
    encoder: Encoder,
    /// The one that is the body, if any.
    column: Option<usize>,
    framing: Framing,
    /// No request begins before this, on any link.
    not_before: Arc<Mutex<Instant>>,
    /// Until then, a conflict may be with an earlier attempt that the service is still working on.
    doubt: Arc<Mutex<Instant>>,
}

/// Writes only one column.
struct Body(usize, Box<dyn Composer>);

struct Sender {
    to: Requests,
    web: Web,
    url: Url,
}

impl Requests {
    pub fn new(endpoint: Endpoint, payload: &Payload, columns: &Schema) -> Result<Self> {
        let (own, is_raw) = (&endpoint.options, payload.is(MessageFormat::Raw));
        refuse([
            (own.is_for_reading(), "a table with these options can only be read"),
            (
                own.body_column.is_some() && payload.format.is_some(),
                "option `format` doesn't apply with `body_column`",
            ),
            (
                is_raw && own.batch_format == Some(Framing::Array),
                "option `batch_format`: raw values make no array",
            ),
        ])?;
        let doubt = Instant::now() + DOUBT * endpoint.service.net.timeout;
        let column = own
            .body_column
            .as_ref()
            .map(|it| Encoder::position("body_column", it, columns))
            .transpose()?;
        let (encoder, framing) = match column {
            Some(column) => (
                Payload { format: Some(MessageFormat::Raw), ..Payload::default() }
                    .encoder(&columns.project(&[column])?, None)?,
                Framing::Object,
            ),
            None => (
                payload.encoder(columns, None)?,
                own.batch_format.unwrap_or(if is_raw { Framing::Lines } else { Framing::Array }),
            ),
        };
        Ok(Self {
            endpoint,
            encoder,
            column,
            framing,
            not_before: Arc::new(Instant::now().into()),
            doubt: Arc::new(doubt.into()),
        })
    }
}

impl Composer for Body {
    fn compose(&mut self, rows: &RecordBatch, weights: &[i64], push: Push) -> Result<()> {
        self.1.compose(&rows.project(&[self.0])?, weights, push)
    }
}

#[async_trait]
impl Destination for Requests {
    fn describe(&self) -> String {
        format!("requests to {}", self.endpoint.describe())
    }

    fn repeats(&self) -> Repeats {
        Repeats::AreDropped(match self.endpoint.options.sync {
            true => "if the service passes over the ids that it has had",
            false => "if the service heeds `Idempotency-Key`, and else at least once",
        })
    }

    fn limits(&self) -> Limits {
        let letters = if self.framing == Framing::Object {
            1
        } else {
            self.endpoint.options.batch_size.unwrap_or(1000)
        };
        Limits { letters, ..Limits::default() }
    }

    fn transaction_interval(&self) -> Option<Duration> {
        let own = &self.endpoint.options;
        own.sync.then(|| own.flush_interval.map_or(FLUSH_INTERVAL, |it| it.0))
    }

    fn pause(&self) -> Duration {
        self.not_before.lock().saturating_duration_since(Instant::now())
    }

    fn composer(&self, changes: &Changes) -> Result<Box<dyn Composer>> {
        if self.endpoint.options.sync {
            let mistake = (
                *changes == Changes::Appends,
                "`sync` needs a pipeline whose query reads the rows of materialized views",
            );
            return refuse([mistake]).map(|()| Box::new(sync::Changes::default()) as _);
        }
        let whole = <dyn Composer>::of(
            self.encoder.clone(),
            changes,
            "set `format = 'debezium_json'`, or ",
        )?;
        Ok(self.column.into_iter().fold(whole, |it, column| Box::new(Body(column, it))))
    }

    async fn connect(&self, _: &str, _: &Changes) -> Result<Box<dyn Link>> {
        let (web, url) = self.endpoint.open()?;
        Ok(Box::new(Sender { to: self.clone(), web, url }))
    }
}

#[async_trait]
impl Link for Sender {
    async fn send(&mut self, batch: &Batch<'_>) -> Result<Vec<(usize, Verdict)>> {
        let (own, values) = (
            &self.to.endpoint.options,
            Vec::from_iter(batch.letters.iter().map(|it| it.value.unwrap_or_default())),
        );
        let (body, kind) = match self.to.framing {
            _ if own.sync => (sync::body(batch), "application/json"),
            Framing::Object if batch.letters[0].value.is_none() => {
                return Ok(vec![(0, Verdict::Refused("its body is NULL".into()))]);
            }
            Framing::Object => (values.concat(), "application/json"),
            Framing::Array => ([b"[", &values.join(&b',')[..], b"]"].concat(), "application/json"),
            Framing::Lines => ([&values.join(&b'\n')[..], b"\n"].concat(), "application/x-ndjson"),
        };
        let method = match own.method.unwrap_or(Verb::Post) {
            Verb::Post => Method::POST,
            Verb::Put => Method::PUT,
            Verb::Patch => Method::PATCH,
        };
        let turn = *self.to.not_before.lock();
        tokio::time::sleep_until(turn).await;
        *self.to.not_before.lock() = Instant::now()
            + own.rate_limit.map_or(Duration::ZERO, |it| Duration::from_secs_f64(it.recip()));
        let request =
            self.web.request(method, self.url.clone()).header("idempotency-key", batch.id());
        let reply = self
            .web
            .ask(
                request
                    .header(header::CONTENT_TYPE, own.content_type.as_deref().unwrap_or(kind))
                    .body(body),
            )
            .await;
        if !reply.as_ref().is_ok_and(|it| it.status.as_u16() < 500) {
            *self.to.doubt.lock() = Instant::now() + DOUBT * self.web.net.timeout;
        }
        let reply = reply?;
        if reply.status.is_success() {
            return Ok(Vec::new());
        }
        let (error, mut not_before) = (self.web.error(&reply), self.to.not_before.lock());
        *not_before = (Instant::now() + reply.retry_after().unwrap_or_default()).max(*not_before);
        Err(match reply.status.as_u16() {
            403 | 409 | 413 if reply.retry_after().is_some() => {
                error.with_kind(ErrorKind::Unavailable)
            }
            409 if Instant::now() < *self.to.doubt.lock() => {
                error.with_kind(ErrorKind::Unavailable)
            }
            // A baseline or a commit can't be left out.
            _ if own.sync && matches!(batch.letters, [only] if only.value.is_none()) => error,
            400 | 409 | 413 | 422 => error.with_kind(ErrorKind::Data),
            _ => error,
        })
    }
}
