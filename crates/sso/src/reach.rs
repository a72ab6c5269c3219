//! How a provider is reached: under TLS, in bounded time, and for answers of bounded size.

use std::sync::Arc;
use std::time::Duration;

use freshet_core::options::Period;
use freshet_core::{Error, Result, Secrets};
use reqwest::{RequestBuilder, StatusCode};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use schemars::JsonSchema;
use serde::Deserialize;
use url::{Host, Url};

const MAX_ANSWER_BYTES: usize = 4 << 20;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct ReachOptions {
    /// The authorities that its TLS certificate may be from, in PEM. By default the system's.
    ca_cert: Option<String>,
    /// Lets it be reached without TLS beyond this machine.
    #[serde(default)]
    allow_plain: bool,
    /// How long it may take to answer. By default 10 seconds.
    timeout: Option<Period>,
}

pub(crate) struct Reach {
    pub tls: Arc<ClientConfig>,
    pub http: reqwest::Client,
    pub timeout: Duration,
    allows_plain: bool,
}

impl Reach {
    pub fn new(options: ReachOptions, secrets: &Secrets) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        match options.ca_cert.map(|it| secrets.expand(&it)).transpose()? {
            Some(pem)
                if roots
                    .add_parsable_certificates(
                        CertificateDer::pem_slice_iter(pem.as_bytes()).flatten(),
                    )
                    .0
                    == 0 =>
            {
                return Err(Error::invalid("option `ca_cert` has no certificate in PEM"));
            }
            Some(_) => {}
            None => {
                _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs)
            }
        }
        #[expect(
            deprecated,
            reason = "the other provider would be a second, beside that of object stores"
        )]
        let tls =
            ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let tls = tls.with_safe_default_protocol_versions().map_err(Error::internal)?;
        let (tls, timeout) = (
            tls.with_root_certificates(roots).with_no_client_auth(),
            options.timeout.map_or(Duration::from_secs(10), |it| it.0),
        );
        let http =
            reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).timeout(timeout);
        let http = http
            .tls_built_in_root_certs(false)
            .use_preconfigured_tls(tls.clone())
            .build()
            .map_err(Error::internal)?;
        Ok(Self { tls: tls.into(), http, timeout, allows_plain: options.allow_plain })
    }

    /// `schemes` are those without and with TLS.
    pub fn url(&self, what: &str, text: &str, schemes: [&str; 2]) -> Result<Url> {
        let url = Url::parse(text).ok().filter(|it| {
            schemes.contains(&it.scheme()) && it.has_host() && it.password().is_none()
        });
        let url = url.ok_or_else(|| {
            Error::invalid(format!(
                "{what} must be a URL of {} or {}, with no password",
                schemes[0], schemes[1]
            ))
        })?;
        let is_here = match url.host() {
            Some(Host::Domain(name)) => {
                name == "localhost"
                    || name.parse().is_ok_and(|it: std::net::IpAddr| it.is_loopback())
            }
            Some(Host::Ipv4(ip)) => ip.is_loopback(),
            Some(Host::Ipv6(ip)) => ip.is_loopback(),
            None => false,
        };
        match url.scheme() == schemes[1] || is_here || self.allows_plain {
            true => Ok(url),
            false => Err(Error::invalid(format!("{what} has no TLS"))
                .with_help(format!("use {}, or set `allow_plain = true`", schemes[1]))),
        }
    }

    pub fn web(&self, what: &str, text: &str) -> Result<Url> {
        self.url(what, text, ["http", "https"])
    }

    /// The address of a provider's routes, as browsers have it.
    pub fn home(&self, base_url: &str, path: &str) -> Result<String> {
        let base = self.web("option `base_url`", base_url)?;
        match base.query().is_some() || base.fragment().is_some() || base.path().contains(';') {
            true => Err(Error::invalid("option `base_url` has no query")),
            false => Ok(format!("{}{path}", base.as_str().trim_end_matches('/'))),
        }
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<(StatusCode, Vec<u8>)> {
        let (mut response, mut body) = (request.send().await.map_err(unreachable)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            body.extend(chunk);
            if body.len() > MAX_ANSWER_BYTES {
                return Err(Error::failed(format!(
                    "{} answers with more than 4 MiB",
                    response.url()
                )));
            }
        }
        Ok((response.status(), body))
    }

    pub async fn get(&self, url: &Url) -> Result<Vec<u8>> {
        match self.send(self.http.get(url.clone())).await? {
            (StatusCode::OK, body) => Ok(body),
            (status, _) => Err(Error::failed(format!("{url} answers {status}"))),
        }
    }
}

fn unreachable(error: reqwest::Error) -> Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    Error::unavailable(Vec::from_iter(causes.map(ToString::to_string)).join(": "))
}
