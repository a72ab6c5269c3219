//! TCP and TLS, and the rule that credentials go in the clear only where the user has written that down.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use freshet_core::connector::Surroundings;
use freshet_core::options::{self, Options, Period};
use freshet_core::{Error, Result};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::refuse;

const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Default, Deserialize, JsonSchema)]
pub struct NetOptions {
    /// For TLS: the authorities to trust, in PEM. By default, the system's.
    pub ca_cert_file: Option<String>,
    /// For TLS: this client's certificate, in PEM.
    pub cert_file: Option<String>,
    /// Its key, in PEM.
    pub key_file: Option<String>,
    /// How long the server may be silent before it counts as down: from 1 second to 5 minutes, and by default
    /// 20 seconds.
    pub timeout: Option<Period>,
}

/// How one connection reaches its servers.
#[derive(Clone)]
pub struct Net {
    pub around: Surroundings,
    pub timeout: Duration,
    options: NetOptions,
}

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Socket for T {}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost"
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|it| it.is_loopback())
}

/// Refuses credentials that are `exposed`, unless they stay on this machine.
pub fn guard_credentials(exposed: bool, host: &str, fix: &str) -> Result<()> {
    match exposed && !is_loopback(host) {
        true => {
            Err(Error::invalid("the credentials would go to the server in the clear")
                .with_help(fix))
        }
        false => Ok(()),
    }
}

/// The user and the password in a URL.
pub fn credentials_in(url: &reqwest::Url) -> (Option<String>, Option<String>) {
    let plain =
        |it: &str| percent_encoding::percent_decode_str(it).decode_utf8_lossy().into_owned();
    (Some(url.username()).filter(|it| !it.is_empty()).map(plain), url.password().map(plain))
}

/// Of a connection that failed. Only a refusal by TLS is there to stay.
pub fn broken(error: &(dyn std::error::Error + 'static)) -> Error {
    let causes =
        std::iter::successors(Some(error), |it| match it.downcast_ref::<std::io::Error>() {
            Some(io) if let Some(inner) = io.get_ref() => Some(inner as _),
            _ => it.source(),
        });
    match causes.last().unwrap_or(error) {
        cause if cause.is::<rustls::Error>() => Error::failed(format!("TLS failed: {cause}"))
            .with_help("check that the server speaks TLS there, and the options `ca_cert_file` and `cert_file`"),
        cause => Error::unavailable(cause),
    }
}

impl Net {
    pub fn new(written: &Options, around: &Surroundings) -> Result<Self> {
        Self::with(options::part(written)?, around)
    }

    pub fn with(options: NetOptions, around: &Surroundings) -> Result<Self> {
        let timeout = options.timeout.map_or(TIMEOUT, |it| it.0);
        refuse([
            (
                options.cert_file.is_some() != options.key_file.is_some(),
                "the options `cert_file` and `key_file` go together",
            ),
            (!(1..=300).contains(&timeout.as_secs()), "option `timeout`: it must be from 1s to 5m"),
        ])?;
        Ok(Self { around: around.clone(), timeout, options })
    }

    pub(crate) fn without_certificates(&self) -> Self {
        Self { options: NetOptions::default(), ..self.clone() }
    }

    pub fn has_certificates(&self) -> bool {
        self.options.ca_cert_file.is_some() || self.options.cert_file.is_some()
    }

    /// `None` unless it `is_wanted`.
    pub fn tls(&self, is_wanted: bool) -> Result<Option<ClientConfig>> {
        refuse([(
            !is_wanted && self.has_certificates(),
            "certificates are given, but the connection has no TLS",
        )])?;
        is_wanted.then(|| self.tls_config()).transpose()
    }

    fn tls_config(&self) -> Result<ClientConfig> {
        let NetOptions { ca_cert_file, cert_file, key_file, .. } = &self.options;
        let not_pem = |option| {
            Error::invalid(format!("option `{option}`: the file has nothing of that kind, in PEM"))
        };
        let certificates = |option, file| {
            let all: Result<Vec<_>, _> =
                CertificateDer::pem_slice_iter(&self.around.read(option, file)?).collect();
            all.ok().filter(|it| !it.is_empty()).ok_or_else(|| not_pem(option))
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match ca_cert_file {
            Some(file) => certificates("ca_cert_file", file)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        #[expect(
            deprecated,
            reason = "the other provider would be a second, beside that of object stores"
        )]
        let config =
            ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
                .with_safe_default_protocol_versions()
                .map_err(Error::internal)?
                .with_root_certificates(roots);
        let Some((cert, key)) = cert_file.as_ref().zip(key_file.as_ref()) else {
            return Ok(config.with_no_client_auth());
        };
        let key = PrivateKeyDer::from_pem_slice(&self.around.read("key_file", key)?)
            .map_err(|_| not_pem("key_file"))?;
        config
            .with_client_auth_cert(certificates("cert_file", cert)?, key)
            .map_err(|it| Error::invalid(it).context("option `key_file`"))
    }

    /// Gives up on a server that is silent.
    pub async fn within<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(self.timeout, work).await.unwrap_or_else(|_| Err(self.silence()))
    }

    pub fn silence(&self) -> Error {
        Error::unavailable(format!("the server has not answered for {}", Period(self.timeout)))
    }

    pub async fn dial(&self, host: &str, port: u16, has_tls: bool) -> Result<Box<dyn Socket>> {
        let (host, tls) = (host.trim_matches(['[', ']']), self.tls(has_tls)?);
        let name = ServerName::try_from(host.to_owned())
            .map_err(|_| Error::invalid("the host is no name or address"))?;
        let connect = async {
            let socket = TcpStream::connect((host, port)).await?;
            socket.set_nodelay(true)?;
            std::io::Result::<Box<dyn Socket>>::Ok(match tls {
                Some(tls) => Box::new(
                    tokio_rustls::TlsConnector::from(Arc::new(tls)).connect(name, socket).await?,
                ),
                None => Box::new(socket),
            })
        };
        self.within(async { connect.await.map_err(|it| broken(&it)) })
            .await
            .map_err(|it| it.context(format!("{host}:{port}")))
    }
}
