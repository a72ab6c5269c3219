//! Requests to a server.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Error, Result, Row, ViewBuilder};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(60);

/// It is cheap to clone.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: Url,
    token: Option<String>,
}

/// What a stream has taken.
#[derive(Clone, Debug, Deserialize)]
pub struct Produced {
    pub records: u64,
    /// An earlier attempt had stored them, so their offsets aren't known.
    pub duplicate: bool,
    pub offsets: Vec<Written>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Written {
    pub partition: u32,
    pub first: i64,
    pub last: i64,
}

pub(crate) fn backoff() -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(Duration::from_secs(5))
        .with_jitter()
}

impl Client {
    /// `url` is like `http://127.0.0.1:8000`. Nothing is sent yet.
    pub fn new(url: &str) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|it| matches!(it.scheme(), "http" | "https"));
        let http = reqwest::Client::builder()
            .connect_timeout(CONNECT_TIMEOUT)
            .redirect(reqwest::redirect::Policy::none());
        Ok(Self {
            url: url
                .ok_or_else(|| Error::new("the server's URL must be like http://127.0.0.1:8000"))?,
            http: http.build()?,
            token: None,
        })
    }

    /// The server's key.
    #[must_use]
    pub fn with_token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// For another authority, a client's certificate, or a proxy. It must have no timeout for whole requests.
    #[must_use]
    pub fn with_http(self, http: reqwest::Client) -> Self {
        Self { http, ..self }
    }

    pub(crate) fn request(&self, method: Method, names: &[&str]) -> RequestBuilder {
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(["api", "v1"].iter().chain(names));
        }
        self.token.iter().fold(self.http.request(method, url), |it, token| it.bearer_auth(token))
    }

    pub(crate) async fn send(request: RequestBuilder) -> Result<Response> {
        let response = request.send().await?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let mut error = serde_json::from_slice(&response.bytes().await?)
            .unwrap_or_else(|_| Error::new(format!("the server answered {status}")));
        error.status = Some(status.as_u16());
        Err(error)
    }

    async fn post<T: DeserializeOwned>(request: RequestBuilder, body: String) -> Result<T> {
        let response =
            Self::send(request.header("content-type", "application/json").body(body)).await?;
        Ok(serde_json::from_slice(&response.bytes().await?)?)
    }

    /// Runs SQL, with values for `$1` and so on, and gives the rows of its last statement. It is not sent again if it fails.
    pub async fn sql<T: DeserializeOwned>(&self, sql: &str, params: &[Value]) -> Result<Vec<T>> {
        #[derive(Deserialize)]
        struct Answer<T> {
            rows: Vec<T>,
        }
        let answer: Answer<T> = Self::post(
            self.request(Method::POST, &["sql"]),
            json!({"sql": sql, "params": params}).to_string(),
        )
        .await?;
        Ok(answer.rows)
    }

    /// Stores records in a stream, all or none. It tries again for about half a minute, and no attempt stores them twice.
    pub async fn publish<T: Serialize>(&self, stream: &str, records: &[T]) -> Result<Produced> {
        let (body, key) = (serde_json::to_string(records)?, uuid::Uuid::new_v4().to_string());
        let request = || {
            self.request(Method::POST, &["streams", stream, "records"])
                .header("idempotency-key", &key)
                .timeout(PUBLISH_TIMEOUT)
        };
        (|| Self::post(request(), body.clone()))
            .retry(backoff().with_max_times(9))
            .when(Error::may_pass)
            .await
    }

    /// A copy of a view, with each row deserialized as a `T`.
    pub fn view<T: DeserializeOwned + Send + Sync + 'static>(&self, name: &str) -> ViewBuilder<T> {
        self.view_with(name, |row| row.parse())
    }

    /// The same, with each row as whatever `convert` makes of it. That is called once for each row that comes.
    pub fn view_with<T: Send + Sync + 'static>(
        &self,
        name: &str,
        convert: impl Fn(&Row) -> Result<T> + Send + Sync + 'static,
    ) -> ViewBuilder<T> {
        ViewBuilder::new(self.clone(), name, Box::new(convert))
    }
}
