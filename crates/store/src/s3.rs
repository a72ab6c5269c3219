//! The client for one S3 bucket.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use freshet_core::{Error, Result, Secret, Secrets};
use object_store::aws::AmazonS3Builder;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{BackoffConfig, ClientOptions, ObjectStore, RetryConfig};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::{Host, Url};

use crate::credentials::Credentials;

/// A bucket, and how to reach it. Each text may refer to secrets as `${NAME}`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct S3Options {
    /// The bucket, which must exist.
    pub bucket: String,
    /// The bucket's region. By default `AWS_REGION`, or else `us-east-1`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    /// The URL of an S3-compatible server. By default, AWS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// Allows an `http://` endpoint on another machine.
    #[serde(default)]
    pub allow_http: bool,
    /// Without keys, AWS's default credential chain is used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub access_key_id: Option<Secret>,
    /// The secret that goes with `access_key_id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_access_key: Option<Secret>,
    /// The token that goes with temporary keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_token: Option<Secret>,
    /// A role to assume, with the keys or with the default chain's credentials.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role_arn: Option<String>,
}

impl S3Options {
    /// Refuses what is wrong whatever the secrets turn out to be.
    pub fn check(&self) -> Result<()> {
        if self.access_key_id.is_some() != self.secret_access_key.is_some() {
            return Err(Error::invalid("`access_key_id` and `secret_access_key` go together")
                .with_help("give both, or neither to use AWS's default credential chain"));
        }
        if self.session_token.is_some() && self.access_key_id.is_none() {
            return Err(Error::invalid("`session_token` needs `access_key_id`"));
        }
        let literal = self.endpoint.as_deref().filter(|it| !it.contains("${"));
        literal.map_or(Ok(()), |endpoint| check_endpoint(endpoint, self.allow_http))
    }
}

/// The first of these environment variables that holds something.
pub(crate) fn variable(secrets: &Secrets, names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| secrets.get(name).filter(|value| !value.is_empty()))
}

pub(crate) fn connect(
    bucket: &str,
    listed: &[S3Options],
    secrets: &Secrets,
) -> Result<Arc<dyn ObjectStore>> {
    let expand = |text: &Option<String>| text.as_deref().map(|it| secrets.expand(it)).transpose();
    let options = find(bucket, listed, secrets)?;
    let (endpoint, allow_http) = match options {
        Some(options) => (expand(&options.endpoint)?, options.allow_http),
        None => (
            variable(secrets, &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]),
            variable(secrets, &["AWS_ALLOW_HTTP"])
                .is_some_and(|it| it == "1" || it.eq_ignore_ascii_case("true")),
        ),
    };
    let options = options.cloned().unwrap_or_default();
    options.check()?;
    let region = expand(&options.region)?
        .or_else(|| variable(secrets, &["AWS_REGION", "AWS_DEFAULT_REGION"]))
        .unwrap_or_else(|| "us-east-1".into());
    if region.is_empty() || !region.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
        return Err(Error::invalid("the region must be a name like `eu-west-1`"));
    }
    let client = ClientOptions::new()
        .with_allow_http(endpoint.is_some())
        .with_connect_timeout(Duration::from_secs(2))
        .with_timeout(Duration::from_secs(60));
    // Callers have their own retries; these only smooth over a hiccup.
    let retry = RetryConfig {
        backoff: BackoffConfig { max_backoff: Duration::from_secs(1), ..Default::default() },
        max_retries: 2,
        retry_timeout: Duration::from_secs(2),
    };
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_credentials(Arc::new(Credentials::new(&options, &region, secrets)?))
        .with_region(region)
        .with_client_options(client)
        .with_retry(retry)
        .with_http_connector(Discreet(ReqwestConnector::default()));
    if let Some(endpoint) = endpoint {
        check_endpoint(&endpoint, allow_http)?;
        let endpoint = Url::parse(&endpoint).map_err(Error::invalid)?;
        builder = builder.with_endpoint(endpoint.as_str().trim_end_matches('/'));
    }
    Ok(Arc::new(builder.build().map_err(Error::invalid)?))
}

/// A name that can't be expanded is an error only if it might be the one looked for.
fn find<'a>(
    bucket: &str,
    listed: &'a [S3Options],
    secrets: &Secrets,
) -> Result<Option<&'a S3Options>> {
    let mut otherwise = Ok(None);
    for options in listed {
        match secrets.expand(&options.bucket) {
            Ok(name) if name == bucket => return Ok(Some(options)),
            Ok(_) => {}
            Err(error) => otherwise = Err(error),
        }
    }
    otherwise
}

fn check_endpoint(endpoint: &str, allow_http: bool) -> Result<()> {
    let url = Url::parse(endpoint)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .filter(|url| url.query().is_none() && url.fragment().is_none())
        .filter(|url| url.as_str().parse::<http::Uri>().is_ok())
        .ok_or_else(|| Error::invalid("the endpoint must be a URL like `https://host:9000`"))?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(Error::invalid("the endpoint must not hold credentials")
            .with_help("give them as `access_key_id` and `secret_access_key`"));
    }
    let is_loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    if url.scheme() == "http" && !is_loopback && !allow_http {
        return Err(Error::invalid("the endpoint is plain http, and on another machine")
            .with_help("use https, or set `allow_http = true` (or AWS_ALLOW_HTTP=true)"));
    }
    Ok(())
}

/// AWS's error replies repeat the key id and the signed request, token included. They are cut down
/// as they arrive, so that no error made from one can carry a credential.
#[derive(Debug)]
struct Discreet<T>(T);

impl HttpConnector for Discreet<ReqwestConnector> {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Discreet(self.0.connect(options)?)))
    }
}

#[async_trait]
impl HttpService for Discreet<HttpClient> {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let sent = request.headers().clone();
        let response = self.0.execute(request).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let summary = summarize(&body.bytes().await?, &sent);
        Ok(HttpResponse::from_parts(head, summary.into()))
    }
}

/// `Code: Message` from an error reply, less the credentials among the headers that were `sent`.
pub(crate) fn summarize(body: &[u8], sent: &http::HeaderMap) -> String {
    let body = String::from_utf8_lossy(body);
    let between = |text: &str, open: &str, close: &str| {
        Some(text.split_once(open)?.1.split_once(close)?.0.to_owned())
    };
    let Some(code) = between(&body, "<Code>", "</Code>") else { return String::new() };
    let message = between(&body, "<Message>", "</Message>").unwrap_or_default();
    let header = |name: &str| sent.get(name)?.to_str().ok();
    let key = header("authorization").and_then(|it| between(it, "Credential=", "/"));
    let credentials = [header("x-amz-security-token"), key.as_deref()].into_iter().flatten();
    let hide = |text: String, credential: &str| text.replace(credential, Secret::HIDDEN);
    let message = credentials.filter(|it| !it.is_empty()).fold(message, hide);
    format!("{code}: {message}").chars().take(400).collect()
}
