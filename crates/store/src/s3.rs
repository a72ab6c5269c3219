//! The client for one S3 bucket.

use std::sync::Arc;

use async_trait::async_trait;
use freshet_core::{Error, Result, Secret, Secrets};
use object_store::aws::{AmazonS3Builder, AwsAuthorizer};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{ClientOptions, CredentialProvider, ObjectStore};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::access::{check_literal, client_options, endpoint, fit_for_header, retries, variable};
use crate::credentials::Credentials;
use crate::loan::Lent;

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
    /// For a server that wants the bucket in its host name. The `endpoint` then names it, as in
    /// `https://bucket.s3.example.com`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub virtual_hosted: bool,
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
        check_literal(self.endpoint.as_deref(), self.allow_http)
    }

    fn region(&self, secrets: &Secrets) -> Result<String> {
        let region = (self.region.as_deref().map(|it| secrets.expand(it)).transpose()?)
            .or_else(|| variable(secrets, &["AWS_REGION", "AWS_DEFAULT_REGION"]))
            .unwrap_or_else(|| "us-east-1".into());
        let is_legal = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        match !region.is_empty() && region.chars().all(is_legal) {
            true => Ok(region),
            false => Err(Error::invalid("the region must be a name like `eu-west-1`")),
        }
    }
}

impl S3Options {
    /// Whether it says where to go or who to be, and not just the region.
    pub(crate) fn stands_alone(&self) -> bool {
        self.endpoint.is_some() || self.access_key_id.is_some() || self.role_arn.is_some()
    }
}

/// The environment has a say only for a bucket that is not `is_declared`.
pub(crate) fn connect(
    bucket: &str,
    (options, is_declared): (&S3Options, bool),
    secrets: &Secrets,
    lent: Option<&Lent>,
) -> Result<Arc<dyn ObjectStore>> {
    let variable = |names| variable(secrets, names).filter(|_| !is_declared);
    let url = (options.endpoint.as_deref().map(|it| secrets.expand(it)).transpose()?)
        .or_else(|| lent?.endpoint.clone())
        .or_else(|| variable(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]));
    let allow_http = options.allow_http
        || variable(&["AWS_ALLOW_HTTP"])
            .is_some_and(|it| it == "1" || it.eq_ignore_ascii_case("true"));
    let mut options = options.clone();
    options.check()?;
    options.region = options.region.or_else(|| lent?.region.clone().filter(|it| !it.contains('$')));
    let region = options.region(secrets)?;
    let credentials = match lent {
        Some(lent) => lent.aws(),
        None => Arc::new(Credentials::new(&options, &region, secrets)?),
    };
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_virtual_hosted_style_request(options.virtual_hosted)
        .with_credentials(credentials)
        .with_region(region)
        .with_client_options(client_options(url.is_some()))
        .with_retry(retries())
        .with_http_connector(Discreet(ReqwestConnector::default()));
    if let Some(url) = url {
        builder = builder.with_endpoint(endpoint(&url, allow_http)?);
    }
    Ok(Arc::new(builder.build().map_err(Error::invalid)?))
}

/// Signs requests to another service of AWS, with a bucket's kind of credentials.
pub struct Signer {
    credentials: Credentials,
    region: String,
    service: String,
}

impl Signer {
    pub fn new(options: &S3Options, service: &str, secrets: &Secrets) -> Result<Self> {
        let (region, service) = (options.region(secrets)?, fit_for_header(service.into())?);
        Ok(Self { credentials: Credentials::new(options, &region, secrets)?, region, service })
    }

    pub fn region(&self) -> &str {
        &self.region
    }

    pub async fn sign(&self, request: &mut HttpRequest) -> Result<()> {
        let credential = self.credentials.get_credential().await.map_err(crate::classify)?;
        AwsAuthorizer::new(&credential, &self.service, &self.region).authorize(request, None);
        Ok(())
    }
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
