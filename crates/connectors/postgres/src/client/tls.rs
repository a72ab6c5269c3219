//! TLS, with the checks of the server's certificate that libpq makes for each `sslmode`.

use std::path::Path;
use std::sync::Arc;

use freshet_core::{Error, Result};
use ring::digest;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore,
    SignatureScheme,
};
use socket2::Socket;
use x509_cert::Certificate;
use x509_cert::der::oid::db::{rfc4519, rfc5280, rfc5912};
use x509_cert::der::{Decode, Encode};

use crate::address::{Address, Host, Roots};
use crate::options::SslMode;

pub(super) fn shake_hands(
    address: &Address,
    host: &Host,
    socket: &mut Socket,
) -> Result<ClientConnection> {
    #[expect(
        deprecated,
        reason = "the other provider would be a second, beside that of object stores"
    )]
    let provider = Arc::new(crypto::ring::default_provider());
    let trusted = match &address.roots {
        Some(Roots::File(path)) => Some(certificates(path)?),
        Some(Roots::System) => Some(rustls_native_certs::load_native_certs().certs),
        None => None,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().flatten().cloned());
    let verifier = Verifier {
        trusted,
        roots,
        checks_name: address.sslmode == SslMode::VerifyFull,
        algorithms: provider.signature_verification_algorithms,
    };
    let config =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.map_err(Error::internal)?.dangerous();
    let config = config.with_custom_certificate_verifier(Arc::new(verifier));
    let config = match &address.identity {
        Some((certificate, path)) => {
            let key = PrivateKeyDer::from_pem_file(path).map_err(|it| unreadable(path, it))?;
            let config = config.with_client_auth_cert(certificates(certificate)?, key);
            config.map_err(|it| unreadable(path, it))?
        }
        None => config.with_no_client_auth(),
    };
    let name = ServerName::try_from(host.name.clone()).map_err(Error::invalid)?;
    let mut tls = ClientConnection::new(Arc::new(config), name).map_err(Error::internal)?;
    while tls.is_handshaking() {
        tls.complete_io(socket).map_err(|error| match error.downcast::<rustls::Error>() {
            Ok(error) => Error::failed(format!("TLS failed: {error}")).with_help(
                "`sslrootcert` must hold the server's authority, and for 'verify-full' the \
                 certificate must name the host",
            ),
            Err(error) => super::wire::cut(error),
        })?;
    }
    Ok(tls)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    match all.map_err(|it| unreadable(path, it))? {
        none if none.is_empty() => Err(unreadable(path, "it holds no certificate in PEM")),
        all => Ok(all),
    }
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::invalid(cause).context(path.display())
}

/// The `tls-server-end-point` of RFC 5929, for a certificate whose signature names a hash.
pub(super) fn end_point(certificate: &[u8]) -> Option<Vec<u8>> {
    use rfc5912::*;
    let hash = match Certificate::from_der(certificate).ok()?.signature_algorithm.oid {
        MD_5_WITH_RSA_ENCRYPTION
        | SHA_1_WITH_RSA_ENCRYPTION
        | SHA_256_WITH_RSA_ENCRYPTION
        | ECDSA_WITH_SHA_256 => &digest::SHA256,
        SHA_384_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_384 => &digest::SHA384,
        SHA_512_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_512 => &digest::SHA512,
        _ => return None,
    };
    Some(digest::digest(hash, certificate).as_ref().to_vec())
}

#[derive(Debug)]
struct Verifier {
    /// Without any, the connection is encrypted, and the server is taken at its word.
    trusted: Option<Vec<CertificateDer<'static>>>,
    roots: RootCertStore,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

fn parse(certificate: &[u8]) -> Result<Certificate, rustls::Error> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding.into())
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        let fields = parse(own)?.tbs_certificate;
        // A server's self-signed certificate is commonly its own authority.
        if trusted.iter().any(|it| it == own) {
            let seconds = |time: x509_cert::time::Time| time.to_unix_duration().as_secs();
            let valid = seconds(fields.validity.not_before)..=seconds(fields.validity.not_after);
            if !valid.contains(&now.as_secs()) {
                return Err(CertificateError::Expired.into());
            }
        } else {
            let (own, all) = (ParsedCertificate::try_from(own)?, self.algorithms.all);
            let verify = rustls::client::verify_server_cert_signed_by_trust_anchor;
            verify(&own, &self.roots, intermediates, now, all)?;
        }
        // As in libpq, the common name counts where there are no alternative names.
        let mut extensions = fields.extensions.iter().flatten();
        let has_names = extensions.any(|it| it.extn_id == rfc5280::ID_CE_SUBJECT_ALT_NAME);
        let mut subject = fields.subject.0.iter().flat_map(|it| it.0.iter());
        let common = subject.find(|it| it.oid == rfc4519::COMMON_NAME).map(|it| it.value.value());
        let host = name.to_str();
        let is_host = |common: &[u8]| match (common.strip_prefix(b"*."), host.split_once('.')) {
            (Some(domain), Some((_, rest))) => domain.eq_ignore_ascii_case(rest.as_bytes()),
            _ => common.eq_ignore_ascii_case(host.as_bytes()),
        };
        if self.checks_name && has_names {
            rustls::client::verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
        } else if self.checks_name && !common.is_some_and(is_host) {
            return Err(CertificateError::NotValidForName.into());
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    /// By the bare key, since rustls parses no certificate of version 1, which many servers have.
    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = parse(certificate)?.tbs_certificate.subject_public_key_info.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
