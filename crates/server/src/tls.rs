//! A listener's TLS. Its files are read again when they change, for the connections that come after.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use freshet_core::{Error, Result};
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection};
use tokio_rustls::TlsAcceptor;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;

pub struct Files {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// If set, clients need a certificate that it has signed.
    pub authority: Option<PathBuf>,
}

/// Of the certificate, the key and the authority.
type Contents = [Vec<u8>; 3];

pub struct Tls {
    files: Files,
    protocols: &'static [&'static str],
    /// What the files held when they were last tried, and the last that worked.
    loaded: Mutex<(Contents, Arc<ServerConfig>)>,
}

impl Tls {
    pub fn new(files: Files, protocols: &'static [&'static str]) -> Result<Self> {
        let contents = files.read()?;
        let config = files.configure(&contents, protocols)?;
        Ok(Self { files, protocols, loaded: Mutex::new((contents, config)) })
    }

    pub fn is_mutual(&self) -> bool {
        self.files.authority.is_some()
    }

    /// Files that are broken, as a pair is halfway through its renewal, leave the last good ones in use.
    pub fn acceptor(&self) -> TlsAcceptor {
        let (seen, config) = &mut *self.loaded.lock();
        if let Some(contents) = self.files.read().ok().filter(|it| it != seen) {
            match self.files.configure(&contents, self.protocols) {
                Ok(new) => {
                    tracing::info!(
                        "loaded the certificate {} anew",
                        self.files.certificate.display()
                    );
                    *config = new;
                }
                Err(error) => {
                    tracing::warn!(%error, "the certificate that was loaded before stays in use")
                }
            }
            *seen = contents;
        }
        config.clone().into()
    }
}

impl Files {
    fn read(&self) -> Result<Contents> {
        let read = |path: &Path| {
            std::fs::read(path).map_err(|it| Error::invalid(it).context(path.display()))
        };
        let authority = self.authority.as_deref().map(read).transpose()?;
        Ok([read(&self.certificate)?, read(&self.key)?, authority.unwrap_or_default()])
    }

    fn configure(
        &self,
        [certificate, key, authority]: &Contents,
        protocols: &[&str],
    ) -> Result<Arc<ServerConfig>> {
        let certificates = |pem: &[u8], path: &Path| {
            let all = CertificateDer::pem_slice_iter(pem)
                .collect::<Result<Vec<_>, _>>()
                .ok()
                .filter(|it| !it.is_empty());
            all.ok_or_else(|| {
                Error::invalid("it holds no certificate in PEM").context(path.display())
            })
        };
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| {
            Error::invalid("it holds no unencrypted private key in PEM").context(self.key.display())
        })?;
        #[expect(
            deprecated,
            reason = "the other provider would be a second, beside that of object stores"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions();
        let builder = builder.map_err(Error::internal)?;
        let builder = match &self.authority {
            None => builder.with_no_client_auth(),
            Some(path) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(certificates(authority, path)?);
                let verifier =
                    WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build();
                builder.with_client_cert_verifier(
                    verifier.map_err(|it| Error::invalid(it).context(path.display()))?,
                )
            }
        };
        let config = builder.with_single_cert(certificates(certificate, &self.certificate)?, key);
        let mut config =
            config.map_err(|it| Error::invalid(it).context(self.certificate.display()))?;
        config.alpn_protocols = protocols.iter().map(|it| it.as_bytes().into()).collect();
        Ok(config.into())
    }
}

/// The common name in the client's certificate, or else its whole subject.
pub fn client_name(connection: &ServerConnection) -> Option<String> {
    let subject = Certificate::from_der(connection.peer_certificates()?.first()?)
        .ok()?
        .tbs_certificate
        .subject;
    let common = subject.0.iter().flat_map(|it| it.0.iter()).find(|it| it.oid == COMMON_NAME);
    let common = common.and_then(|it| String::from_utf8(it.value.value().into()).ok());
    Some(common.unwrap_or_else(|| subject.to_string()))
}
