//! What a route is: what it takes, what it asks for, and what it gives.

use arrow::datatypes::SchemaRef;
use axum::extract::Query;
use axum::http::{Method, StatusCode, Uri};
use freshet_control::answers::Row;
use freshet_core::options::schema_of;
use freshet_core::{Error, Result};
use schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;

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
}

pub fn one<T: Row>() -> Gives {
    Gives::One(T::schema())
}

pub fn many<T: Row>(key: &'static str) -> Gives {
    Gives::Many(key, T::schema())
}

/// Of the names in its path, its URI and its body. The requests are made in turn, and the last one answers.
type Asks = dyn Fn(&[String], &Uri, &[u8]) -> Result<Vec<Ask>> + Send + Sync;

pub struct Route {
    pub method: Method,
    pub path: &'static str,
    pub summary: &'static str,
    /// Of its body or, for a method that has none, of its query.
    pub input: Schema,
    pub status: StatusCode,
    pub gives: Gives,
    pub asks: Box<Asks>,
}

impl Route {
    /// `line` is the method and the path.
    pub fn new<I: DeserializeOwned + JsonSchema>(
        line: &'static str,
        summary: &'static str,
        gives: Gives,
        asks: impl Fn(&[String], I) -> Result<Vec<Ask>> + Send + Sync + 'static,
    ) -> Self {
        let (method, path) = line.split_once(' ').unwrap_or_default();
        let method: Method = method.parse().unwrap_or_default();
        let has_body = has_body(&method);
        let asks = Box::new(move |names: &[String], uri: &Uri, body: &[u8]| {
            asks(names, if has_body { from_body(uri, body)? } else { from_query(uri)? })
        });
        Self { method, path, summary, input: schema_of::<I>(), status: StatusCode::OK, gives, asks }
    }

    pub fn creates(self) -> Self {
        Self { status: StatusCode::CREATED, ..self }
    }
}

pub fn has_body(method: &Method) -> bool {
    [Method::POST, Method::PUT].contains(method)
}

fn from_query<I: DeserializeOwned>(uri: &Uri) -> Result<I> {
    Query::try_from_uri(uri).map(|it| it.0).map_err(|it| Error::invalid(it.body_text()))
}

fn from_body<I: DeserializeOwned>(uri: &Uri, body: &[u8]) -> Result<I> {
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
