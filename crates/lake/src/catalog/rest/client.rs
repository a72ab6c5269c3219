//! Requests to a REST catalog: where they go, who they say they are from, and what a refusal means.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use bytes::Bytes;
use freshet_core::{Error, Result, Secret, Secrets};
use freshet_store::{Signer, endpoint};
use futures::TryStreamExt;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderValue, Method, StatusCode};
use object_store::client::{HttpClient, HttpError, HttpRequest};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{Mutex, OnceCell};
use url::form_urlencoded::Serializer;

use crate::catalog::down;
use crate::{CatalogOptions, TableName};

const MAX_REPLY_BYTES: usize = 256 << 20;
const MAX_MESSAGE_CHARS: usize = 500;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
/// A prefix may have several parts, and may come encoded.
const IN_PREFIX: &AsciiSet = &RESERVED.remove(b'/').remove(b'%').remove(b':');

pub(super) struct Client {
    pub options: CatalogOptions,
    secrets: Secrets,
    http: OnceCell<(HttpClient, Option<Signer>)>,
    routes: OnceCell<Routes>,
    /// From OAuth2, with the time to renew it.
    token: Mutex<Option<(String, Option<Instant>)>>,
}

/// What the catalog's configuration says of its URLs.
pub(super) struct Routes {
    base: String,
    separator: String,
}

pub(super) struct Reply {
    pub status: StatusCode,
    body: Bytes,
    /// What was sent to prove who asks, which a refusal may repeat.
    credentials: Vec<String>,
}

pub(super) fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

impl Routes {
    pub fn namespaces(&self) -> String {
        format!("{}/namespaces", self.base)
    }

    /// As a part of a URL.
    pub fn levels(&self, namespace: &str) -> String {
        Vec::from_iter(namespace.split('.').map(encode)).join(&self.separator)
    }

    pub fn namespace(&self, namespace: &str) -> String {
        format!("{}/{}", self.namespaces(), self.levels(namespace))
    }

    pub fn table(&self, name: &TableName) -> Result<String> {
        // A URL would take these for steps up.
        if name.namespace.split('.').any(str::is_empty) || matches!(&*name.name, "" | "." | "..") {
            return Err(Error::invalid("a REST catalog has no such names"));
        }
        Ok(format!("{}/tables/{}", self.namespace(&name.namespace), encode(&name.name)))
    }
}

impl Client {
    pub fn new(options: CatalogOptions, secrets: Secrets) -> Self {
        let (http, routes, token) = Default::default();
        Self { options, secrets, http, routes, token }
    }

    fn url(&self, template: &str) -> Result<String> {
        endpoint(&self.secrets.expand(template)?, self.options.allow_http)
    }

    pub async fn routes(&self) -> Result<&Routes> {
        #[derive(Deserialize)]
        struct Config {
            defaults: Option<HashMap<String, Value>>,
            overrides: Option<HashMap<String, Value>>,
        }
        self.routes
            .get_or_try_init(async || {
                let uri = self.url(&self.options.uri)?;
                let warehouse = self
                    .options
                    .warehouse
                    .as_deref()
                    .map(|it| self.secrets.expand(it))
                    .transpose()?;
                let query =
                    warehouse.map(|it| format!("?warehouse={}", encode(&it))).unwrap_or_default();
                let reply =
                    self.call(Method::GET, &format!("{uri}/v1/config{query}"), None, None).await?;
                let config: Config = reply.json().map_err(|it| {
                    it.or_help(Some("check `uri`, which ends before `/v1`, and `warehouse`".into()))
                })?;
                let (defaults, overrides) =
                    (config.defaults.unwrap_or_default(), config.overrides.unwrap_or_default());
                let setting =
                    |key| overrides.get(key).or(defaults.get(key)).and_then(Value::as_str);
                let moved = overrides.get("uri").and_then(Value::as_str);
                let uri = moved.map_or(Ok(uri), |it| endpoint(it, self.options.allow_http))?;
                let prefix = utf8_percent_encode(
                    setting("prefix").unwrap_or_default().trim_matches('/'),
                    IN_PREFIX,
                );
                Ok(Routes {
                    base: format!("{uri}/v1/{prefix}").trim_end_matches('/').into(),
                    separator: utf8_percent_encode(
                        setting("namespace-separator").unwrap_or("%1F"),
                        IN_PREFIX,
                    )
                    .to_string(),
                })
            })
            .await
    }

    /// It is sent once, unless it is turned away for a token that has expired. A table may have a `token`
    /// of its own.
    pub async fn call(
        &self,
        method: Method,
        url: &str,
        body: Option<&Value>,
        token: Option<&str>,
    ) -> Result<Reply> {
        let send = async |token: Option<String>| {
            let mut request = http::Request::builder().method(&method).uri(url);
            if let Some(token) = &token {
                let mut value = HeaderValue::try_from(format!("Bearer {token}"))
                    .map_err(|_| Error::invalid("the token holds a control character"))?;
                value.set_sensitive(true);
                request = request.header(AUTHORIZATION, value);
            }
            if self.options.vended_credentials == Some(true) {
                request = request.header("x-iceberg-access-delegation", "vended-credentials");
            }
            let body = body.map(Value::to_string).unwrap_or_default();
            self.send(request.header(CONTENT_TYPE, "application/json"), body, token).await
        };
        let own = match token {
            Some(token) => Some(token.into()),
            None => self.token(None).await?,
        };
        let reply = send(own.clone()).await?;
        match reply.status.as_u16() {
            401 | 419 if self.options.client_id.is_some() => {
                send(self.token(own.as_deref()).await?).await
            }
            _ => Ok(reply),
        }
    }

    async fn send(
        &self,
        head: http::request::Builder,
        body: String,
        credential: Option<String>,
    ) -> Result<Reply> {
        let (http, signer) = self
            .http
            .get_or_try_init(async || {
                // A commit that is sent to a page for signing in would seem to have gone well.
                let http = reqwest::Client::builder()
                    .redirect(reqwest::redirect::Policy::none())
                    .user_agent(concat!("freshet/", env!("CARGO_PKG_VERSION")))
                    .connect_timeout(Duration::from_secs(2))
                    .timeout(Duration::from_secs(30));
                let service = self
                    .options
                    .signing_name
                    .as_deref()
                    .map(|it| self.secrets.expand(it))
                    .transpose()?;
                let signer = service.map(|it| Signer::new(&self.options.aws(), &it, &self.secrets));
                Ok::<_, Error>((
                    HttpClient::new(http.build().map_err(Error::failed)?),
                    signer.transpose()?,
                ))
            })
            .await?;
        let mut request: HttpRequest =
            head.header(ACCEPT, "application/json").body(body.into()).map_err(Error::invalid)?;
        let mut credentials = Vec::from_iter(credential);
        if let Some(signer) = signer {
            signer.sign(&mut request).await?;
            let token =
                request.headers().get("x-amz-security-token").and_then(|it| it.to_str().ok());
            credentials.extend(token.map(String::from));
        }
        let (head, body) = http.execute(request).await.map_err(unreachable)?.into_parts();
        let (mut chunks, mut body) = (body.bytes_stream(), Vec::new());
        while let Some(chunk) = chunks.try_next().await.map_err(unreachable)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_REPLY_BYTES {
                return Err(Error::failed(
                    "the catalog's answer is larger than the limit of 256 MiB",
                ));
            }
        }
        Ok(Reply { status: head.status, body: body.into(), credentials })
    }

    /// Another than the one that was `refused`.
    async fn token(&self, refused: Option<&str>) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Granted {
            access_token: String,
            expires_in: Option<u64>,
        }
        let CatalogOptions {
            token, client_id, client_secret, scope, oauth2_server_uri, uri, ..
        } = &self.options;
        let (Some(id), Some(secret)) = (client_id, client_secret) else {
            return token.as_ref().map(|it| it.reveal(&self.secrets)).transpose();
        };
        let mut held = self.token.lock().await;
        if let Some((token, renewal)) = &*held
            && refused != Some(token)
            && renewal.is_none_or(|it| Instant::now() < it)
        {
            return Ok(Some(token.clone()));
        }
        let url = match oauth2_server_uri {
            Some(own) => {
                let whole = self.secrets.expand(own)?;
                endpoint(whole.split('?').next().unwrap_or_default(), self.options.allow_http)
                    .map(|_| whole)?
            }
            None => self.url(uri)? + "/v1/oauth/tokens",
        };
        let secret = secret.reveal(&self.secrets)?;
        let form = Serializer::new(String::new())
            .append_pair("grant_type", "client_credentials")
            .append_pair("client_id", &self.secrets.expand(id)?)
            .append_pair("client_secret", &secret)
            .append_pair("scope", &self.secrets.expand(scope.as_deref().unwrap_or("catalog"))?)
            .finish();
        let head =
            http::Request::post(url).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let (asked, reply) = (Instant::now(), self.send(head, form, Some(secret)).await);
        let granted: Granted =
            reply.and_then(|it| it.json()).map_err(|it| it.context("could not get a token"))?;
        let renewal =
            granted.expires_in.and_then(|it| asked.checked_add(Duration::from_secs(it) / 10 * 8));
        Ok(Some(held.insert((granted.access_token, renewal)).0.clone()))
    }
}

fn unreachable(error: HttpError) -> Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    down(causes.last().map(ToString::to_string).unwrap_or_default())
}

impl Reply {
    /// What it gives, if it went well.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        self.check()?;
        // What was found may be a credential.
        serde_json::from_slice(&self.body).map_err(|it| {
            Error::failed(format!(
                "the answer is not that of an Iceberg catalog, at byte {} of line {}",
                it.column(),
                it.line()
            ))
        })
    }

    pub fn check(&self) -> Result<()> {
        if self.status.is_success() {
            return Ok(());
        }
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        // Iceberg's, OAuth2's and AWS's.
        let places = ["/error/message", "/error_description", "/error", "/message", "/Message"];
        let message = places.iter().find_map(|it| body.pointer(it)?.as_str()).unwrap_or_default();
        let known = self.credentials.iter().filter(|it| !it.is_empty());
        let message = known.fold(message.to_owned(), |text, it| text.replace(it, Secret::HIDDEN));
        let message = String::from_iter(
            message.lines().next().unwrap_or_default().chars().take(MAX_MESSAGE_CHARS),
        );
        let answer = format!(
            "answered {}{}{message}",
            self.status,
            if message.is_empty() { "" } else { ": " }
        );
        Err(match self.status.as_u16() {
            408 | 429 | 500 | 502..=599 => down(format!("it {answer}")),
            401 | 403 | 419 => Error::failed(format!("the catalog {answer}"))
                .with_help("check the connection's credentials, and what they may do"),
            _ => Error::failed(format!("the catalog {answer}")),
        })
    }
}
