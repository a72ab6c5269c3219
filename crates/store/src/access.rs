//! How a bucket of some cloud is reached, and what all their clients share.

use std::time::Duration;

use freshet_core::options::{self, Options};
use freshet_core::{Error, Result, Secrets};
use object_store::{BackoffConfig, ClientOptions, RetryConfig};
use url::{Host, Url};

use crate::{AzureOptions, GcsOptions, S3Options};

#[derive(Clone, Debug)]
pub enum Access {
    S3(S3Options),
    Gcs(GcsOptions),
    Azure(AzureOptions),
}

impl Access {
    /// From a connection's type and options. `None` for a type that is no object store.
    pub fn parse(kind: &str, options: &Options) -> Option<Result<Self>> {
        Some(match kind {
            "s3" => options::parse(options).map(Self::S3),
            "gcs" => options::parse(options).map(Self::Gcs),
            "azure" => options::parse(options).map(Self::Azure),
            _ => return None,
        })
    }

    /// Refuses what is wrong whatever the secrets turn out to be.
    pub fn check(&self) -> Result<()> {
        match self {
            Self::S3(it) => it.check(),
            Self::Gcs(it) => it.check(),
            Self::Azure(it) => it.check(),
        }
    }

    /// The location of its bucket.
    pub fn url(&self, secrets: &Secrets) -> Result<String> {
        secrets.expand(&match self {
            Self::S3(it) => format!("s3://{}", it.bucket),
            Self::Gcs(it) => format!("gs://{}", it.bucket),
            Self::Azure(it) => {
                format!("abfss://{}@{}.dfs.core.windows.net", it.container, it.account)
            }
        })
    }
}

/// The first of these environment variables that holds something.
pub(crate) fn variable(secrets: &Secrets, names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| secrets.get(name).filter(|value| !value.is_empty()))
}

pub(crate) fn client_options(has_endpoint: bool) -> ClientOptions {
    ClientOptions::new()
        .with_allow_http(has_endpoint)
        .with_connect_timeout(Duration::from_secs(2))
        .with_timeout(Duration::from_secs(60))
}

/// Callers have their own retries; these only smooth over a hiccup.
pub(crate) fn retries() -> RetryConfig {
    RetryConfig {
        backoff: BackoffConfig { max_backoff: Duration::from_secs(1), ..Default::default() },
        max_retries: 2,
        retry_timeout: Duration::from_secs(2),
    }
}

/// Checks an endpoint that names no secret.
pub(crate) fn check_literal(endpoint: Option<&str>, allow_http: bool) -> Result<()> {
    let literal = endpoint.filter(|it| !it.contains("${"));
    literal.map_or(Ok(()), |it| self::endpoint(it, allow_http).map(drop))
}

/// The URL of a service, without a final `/`.
pub fn endpoint(endpoint: &str, allow_http: bool) -> Result<String> {
    let url = Url::parse(endpoint)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .filter(|url| url.query().is_none() && url.fragment().is_none())
        .filter(|url| url.as_str().parse::<http::Uri>().is_ok())
        .ok_or_else(|| Error::invalid("the endpoint must be a URL like `https://host:9000`"))?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(Error::invalid("the endpoint must not hold credentials")
            .with_help("give them as options of their own"));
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
    Ok(url.as_str().trim_end_matches('/').into())
}

/// `object_store` panics on what a header can't hold.
pub(crate) fn fit_for_header(credential: String) -> Result<String> {
    match credential.contains(char::is_control) {
        true => Err(Error::invalid("a key id or a token holds a control character")
            .with_help("look for a line break at its end")),
        false => Ok(credential),
    }
}
