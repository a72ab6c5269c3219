//! What a route is: what it takes, what it asks for, and what it gives.

use arrow::datatypes::SchemaRef;
use axum::body::Body;
use axum::extract::Query;
use axum::http::request::Parts;
use axum::http::{Method, Response, StatusCode, Uri};
use freshet_control::Session;
use freshet_control::answers::Row;
use freshet_core::options::schema_of;
use freshet_core::{Error, Result};
use futures::FutureExt;
use futures::future::BoxFuture;
use schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::JSON;
use super::ingest::Room;
use crate::Shared;
use crate::calls::Ask;

#[derive(Clone)]
pub enum Gives {
    /// Columns and rows.
    Table,
    /// One row, as an object.
    One(SchemaRef),
    /// Rows, under this key.
    Many(&'static str, SchemaRef),
    Nothing,
    /// Of this media type and schema.
    Other(&'static str, Value),
}

pub fn one<T: Row>() -> Gives {
    Gives::One(T::schema())
}

pub fn many<T: Row>(key: &'static str) -> Gives {
    Gives::Many(key, T::schema())
}

/// Of the names in its path, its URI and its body. The requests are made in turn, and the last one answers.
type Asks = dyn Fn(&[String], &Uri, &[u8]) -> Result<Vec<Ask>> + Send + Sync;

/// A request to a route that answers by itself, and runs no statement.
pub(crate) struct Visit {
    pub session: Session,
    /// Those in its path.
    pub names: Vec<String>,
    pub head: Parts,
    pub body: Body,
    pub shared: Shared,
    pub room: Room,
}

/// A request from one who has yet to sign in.
pub(crate) struct Arrival {
    /// Those in its path.
    pub names: Vec<String>,
    pub head: Parts,
    pub body: Body,
    pub shared: Shared,
}

type Answer = BoxFuture<'static, Result<Response<Body>>>;

pub(crate) enum Handler {
    Asks(Box<Asks>),
    Direct(Box<dyn Fn(Visit) -> Answer + Send + Sync>),
    /// It has no principal.
    Open(Box<dyn Fn(Arrival) -> Answer + Send + Sync>),
}

pub(crate) struct Route {
    pub method: Method,
    pub path: &'static str,
    pub summary: &'static str,
    pub query: Option<Schema>,
    /// By media type.
    pub bodies: Vec<(&'static str, Schema)>,
    /// Each with its meaning.
    pub headers: &'static [(&'static str, &'static str)],
    pub status: StatusCode,
    pub gives: Gives,
    pub handler: Handler,
}

impl Route {
    /// `line` is the method and the path.
    pub fn new<I: DeserializeOwned + JsonSchema>(
        line: &'static str,
        summary: &'static str,
        gives: Gives,
        asks: impl Fn(&[String], I) -> Result<Vec<Ask>> + Send + Sync + 'static,
    ) -> Self {
        let has_body = ["POST ", "PUT "].iter().any(|it| line.starts_with(it));
        let asks = Box::new(move |names: &[String], uri: &Uri, body: &[u8]| {
            asks(names, if has_body { from_body(uri, body)? } else { from_query(uri)? })
        });
        let route = Self::of(line, summary, gives, Handler::Asks(asks));
        if has_body {
            route.taking(JSON, schema_of::<I>())
        } else {
            Self { query: Some(schema_of::<I>()), ..route }
        }
    }

    /// `Q` is its query.
    pub fn direct<Q, F>(
        line: &'static str,
        summary: &'static str,
        gives: Gives,
        answer: fn(Visit, Q) -> F,
    ) -> Self
    where
        Q: DeserializeOwned + JsonSchema + 'static,
        F: Future<Output = Result<Response<Body>>> + Send + 'static,
    {
        let handler = Box::new(move |visit: Visit| match from_query(&visit.head.uri) {
            Ok(query) => answer(visit, query).boxed(),
            Err(error) => super::drain(visit.body).map(|()| Err(error)).boxed(),
        });
        Self {
            query: Some(schema_of::<Q>()),
            ..Self::of(line, summary, gives, Handler::Direct(handler))
        }
    }

    pub fn of(line: &'static str, summary: &'static str, gives: Gives, handler: Handler) -> Self {
        let (method, path) = line.split_once(' ').unwrap_or_default();
        let (method, status) = (method.parse().unwrap_or_default(), StatusCode::OK);
        Self {
            method,
            path,
            summary,
            query: None,
            bodies: Vec::new(),
            headers: &[],
            status,
            gives,
            handler,
        }
    }

    pub fn taking(mut self, media_type: &'static str, body: Schema) -> Self {
        self.bodies.push((media_type, body));
        self
    }

    pub fn creates(self) -> Self {
        Self { status: StatusCode::CREATED, ..self }
    }
}

pub fn from_query<I: DeserializeOwned>(uri: &Uri) -> Result<I> {
    Query::try_from_uri(uri).map(|it| it.0).map_err(|it| Error::invalid(it.body_text()))
}

pub fn from_body<I: DeserializeOwned>(uri: &Uri, body: &[u8]) -> Result<I> {
    let body = if body.is_empty() { b"{}" } else { body };
    if uri.query().is_some_and(|it| !it.is_empty()) || !body.trim_ascii_start().starts_with(b"{") {
        return Err(Error::invalid("this route takes a JSON object as its body, and no query"));
    }
    let mut json = serde_json::Deserializer::from_slice(body);
    let input = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        // What was found may be a secret.
        let message = error.inner().to_string();
        let expected = message.rsplit_once(", expected ").filter(|it| it.0.starts_with("invalid"));
        let message = expected.map_or(message.clone(), |it| format!("expected {}", it.1));
        match error.path().iter().next() {
            Some(_) => Error::invalid(format!("the body's `{}`: {message}", error.path())),
            None => Error::invalid(format!("the body: {message}")),
        }
    })?;
    json.end().map(|()| input).map_err(|it| Error::invalid(format!("the body: {it}")))
}
