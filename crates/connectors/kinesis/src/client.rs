//! Kinesis's JSON API, of 2013-12-02.

use std::sync::Arc;

use freshet_core::connector::Surroundings;
use freshet_core::options::{Options, part};
use freshet_core::{Cause, Error, ErrorKind, Result, Secret};
use freshet_messages::net::Net;
use freshet_messages::web::{Login, Method, Web};
use freshet_store::{Access, S3Options, Signer, Store, Stores};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::options::ConnectionOptions;

#[derive(Clone)]
pub struct Account {
    options: Arc<ConnectionOptions>,
    pub net: Net,
}

pub struct Client {
    web: Web,
    signer: Signer,
    has_fixed_token: bool,
    stream: String,
}

impl Account {
    pub fn new(written: &Options, around: &Surroundings) -> Result<Self> {
        let account = Self { options: Arc::new(part(written)?), net: Net::new(written, around)? };
        account.access(&account.options.endpoint).check().map(|()| account)
    }

    fn access(&self, endpoint: &Option<String>) -> S3Options {
        let own = &self.options;
        S3Options {
            region: own.region.clone(),
            endpoint: endpoint.clone(),
            allow_http: own.allow_http,
            access_key_id: own.access_key_id.clone(),
            secret_access_key: own.secret_access_key.clone(),
            session_token: own.session_token.clone(),
            role_arn: own.role_arn.clone(),
            ..S3Options::default()
        }
    }

    pub fn client(&self, stream: &str) -> Result<Client> {
        let own = &self.options;
        let signer = Signer::new(&self.access(&own.endpoint), "kinesis", &self.net.around.secrets)?;
        let suffix = if signer.region().starts_with("cn-") { ".cn" } else { "" };
        let url = own
            .endpoint
            .clone()
            .unwrap_or(format!("https://kinesis.{}.amazonaws.com{suffix}", signer.region()));
        let web = Web::new(
            &self.net,
            &Secret::new(url),
            Login { signs: true, allow_http: own.allow_http, ..Login::default() },
        )?;
        Ok(Client {
            web,
            signer,
            has_fixed_token: own.session_token.is_some(),
            stream: stream.into(),
        })
    }

    pub fn folder(&self, url: &str) -> Result<Store> {
        let bucket = url.trim_start_matches("s3://").split('/').next().unwrap_or_default().into();
        Stores::new(
            self.net.around.clone(),
            vec![Access::S3(S3Options { bucket, ..self.access(&self.options.s3_endpoint) })],
        )
        .open(url)
    }
}

impl Client {
    /// A request about its stream.
    pub async fn of_stream<T: DeserializeOwned>(&self, action: &str, mut body: Value) -> Result<T> {
        body[if self.stream.starts_with("arn:") { "StreamARN" } else { "StreamName" }] =
            self.stream.as_str().into();
        self.ask(action, body).await
    }

    /// A request that names its stream by a token, and needs no more unless that is another account's.
    pub async fn by_token<T: DeserializeOwned>(&self, action: &str, body: Value) -> Result<T> {
        if self.stream.starts_with("arn:") {
            self.of_stream(action, body).await
        } else {
            self.ask(action, body).await
        }
    }

    pub async fn ask<T: DeserializeOwned>(&self, action: &str, body: Value) -> Result<T> {
        let body = bytes::Bytes::from(body.to_string());
        let request = http::Request::post(self.web.url.as_str())
            .header("content-type", "application/x-amz-json-1.1");
        let mut signed = request
            .header("x-amz-target", format!("Kinesis_20131202.{action}"))
            .body(body.clone().into())
            .map_err(Error::internal)?;
        self.signer.sign(&mut signed).await?;
        let request =
            self.web.request(Method::POST, self.web.url.clone()).headers(signed.headers().clone());
        let reply = self.web.ask(request.body(body)).await?;
        if reply.status.is_success() {
            return reply.json();
        }
        let said: Value = reply.json().unwrap_or_default();
        let Some(code) = said["__type"].as_str().and_then(|it| it.rsplit('#').next()) else {
            return Err(self.web.error(&reply));
        };
        // What AWS says of a signature repeats the request, with its token.
        let is_of_credentials = ["Signature", "Token", "Client"].iter().any(|it| code.contains(it));
        let message = said["message"]
            .as_str()
            .or(said["Message"].as_str())
            .filter(|_| !is_of_credentials)
            .unwrap_or("check the connection's credentials");
        let error = Error::failed(format!("{code}: {}", self.web.shown(message)));
        Err(match code.trim_end_matches("Exception") {
            "ProvisionedThroughputExceeded" | "LimitExceeded" | "Throttling" | "KMSThrottling" => {
                error.with_kind(ErrorKind::Unavailable).because(Cause::Overloaded)
            }
            "ExpiredToken" if self.has_fixed_token => error,
            "ExpiredIterator" | "ExpiredNextToken" | "ExpiredToken" | "ResourceInUse" => {
                error.with_kind(ErrorKind::Unavailable)
            }
            _ if reply.status.is_server_error() => error.with_kind(ErrorKind::Unavailable),
            _ => error,
        })
    }
}
