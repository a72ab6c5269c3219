//! Mutual TLS between members. The files are read for each connection, so a renewed certificate needs no restart.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use freshet_config::{Settings, TlsSettings};
use freshet_core::{Cause, Error, Result};
use freshet_meta::Role;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

#[derive(Clone)]
pub struct Tls {
    certificate: PathBuf,
    key: PathBuf,
    authority: PathBuf,
    name: ServerName<'static>,
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let all = all.map_err(|it| Error::invalid(it).context(file.display()))?;
    Some(all)
        .filter(|it| !it.is_empty())
        .ok_or_else(|| Error::invalid("it holds no certificate in PEM").context(file.display()))
}

#[expect(deprecated, reason = "the other provider would be a second, beside that of object stores")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

impl Tls {
    /// What a worker's section leaves out comes from the controller's, and then from `tls`.
    pub fn of(settings: &Settings, role: Role) -> Result<Option<Self>> {
        let sections = [&settings.worker.tls, &settings.controller.tls, &settings.tls];
        let sections = &sections[usize::from(role == Role::Server)..];
        let file = |get: fn(&TlsSettings) -> &Option<PathBuf>| {
            sections.iter().find_map(|it| get(it).clone())
        };
        let own = &sections[..sections.len() - 1];
        let (authority, is_asked) =
            (file(|it| &it.mtls_ca_file), own.iter().find_map(|it| it.enabled));
        // TLS that is only meant for clients has no authority. Whoever names a file here doesn't expect plain text.
        let is_meant = own.iter().any(|it| it.cert_file.is_some())
            || (settings.tls.enabled == Some(true) && authority.is_some());
        if !is_asked.unwrap_or(is_meant) {
            return Ok(None);
        }
        let (Some(certificate), Some(key), Some(authority)) =
            (file(|it| &it.cert_file), file(|it| &it.key_file), authority)
        else {
            return Err(Error::invalid(
                "TLS between members needs `cert-file`, `key-file` and `mtls-ca-file`, under `controller.tls`",
            ));
        };
        let name = settings.cluster.certificate_name.clone().try_into();
        let own = Self {
            certificate,
            key,
            authority,
            name: name.map_err(|it| Error::invalid(it).context("`cluster.certificate-name`"))?,
        };
        own.acceptor()?;
        own.check_own().map(|()| Some(own))
    }

    /// Judges its own certificate as the others will.
    fn check_own(&self) -> Result<()> {
        let ((roots, chain, _), provider) = (self.read()?, Arc::new(provider()));
        let (own, rest, now) = (&chain[0], &chain[1..], UnixTime::now());
        let as_server =
            WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone());
        let as_client = WebPkiClientVerifier::builder_with_provider(roots, provider);
        let (as_server, as_client) = (
            as_server.build().map_err(Error::invalid)?,
            as_client.build().map_err(Error::invalid)?,
        );
        let verdict = as_server.verify_server_cert(own, rest, &self.name, &[], now);
        verdict.and_then(|_| as_client.verify_client_cert(own, rest, now)).map(drop).map_err(|it| {
            Error::invalid(format!("no member would accept it: {it}"))
                .context(self.certificate.display())
                .with_help(format!(
                    "it must come from `mtls-ca-file`, bear the DNS name `{}`, and be fit for servers and clients",
                    self.name.to_str()
                ))
        })
    }

    fn read(
        &self,
    ) -> Result<(Arc<RootCertStore>, Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let key = std::fs::read(&self.key)
            .map_err(|it| Error::invalid(it).context(self.key.display()))?;
        let key = PrivateKeyDer::from_pem_slice(&key).map_err(|_| {
            Error::invalid("it holds no unencrypted private key in PEM").context(self.key.display())
        })?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(&self.authority)?);
        Ok((roots.into(), certificates(&self.certificate)?, key))
    }

    fn acceptor(&self) -> Result<TlsAcceptor> {
        let ((roots, chain, key), provider) = (self.read()?, Arc::new(provider()));
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build();
        let verifier =
            verifier.map_err(|it| Error::invalid(it).context(self.authority.display()))?;
        let builder =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = builder
            .and_then(|it| it.with_client_cert_verifier(verifier).with_single_cert(chain, key));
        let files = format!("{} and {}", self.certificate.display(), self.key.display());
        Ok(Arc::new(config.map_err(|it| Error::invalid(it).context(files))?).into())
    }

    pub async fn accept(&self, socket: TcpStream) -> Result<TlsStream<TcpStream>> {
        Ok(self.acceptor()?.accept(socket).await.map_err(Error::unavailable)?.into())
    }

    pub async fn connect(&self, socket: TcpStream) -> Result<TlsStream<TcpStream>> {
        let (roots, chain, key) = self.read()?;
        let builder = ClientConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions();
        let config = builder
            .and_then(|it| it.with_root_certificates(roots).with_client_auth_cert(chain, key));
        let connector = TlsConnector::from(Arc::new(
            config.map_err(|it| Error::invalid(it).context(self.certificate.display()))?,
        ));
        let secure = connector.connect(self.name.clone(), socket).await;
        secure.map(Into::into).map_err(|error| match error.kind() {
            std::io::ErrorKind::InvalidData => Error::unavailable(error).because(Cause::Conflict),
            _ => Error::unavailable(error),
        })
    }
}
