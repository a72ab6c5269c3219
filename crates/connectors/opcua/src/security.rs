//! Which of a server's endpoints is used, and whether its certificate is trusted.
//!
//! The trust list pins certificates. So the names in them needn't match the address that is dialled, as they seldom
//! do behind NAT.

use std::path::Path;

use freshet_core::connector::Surroundings;
use freshet_core::{Error, Result};
use opcua::client::ClientBuilder;
use opcua::crypto::{CertificateStore, PrivateKey, SecurityPolicy, X509};
use opcua::types::{EndpointDescription, MessageSecurityMode};

use crate::options::{ConnectionOptions, Mode, Policy, all};

pub struct Security {
    policy: SecurityPolicy,
    pub mode: MessageSecurityMode,
}

fn certificate(path: &Path) -> Result<X509> {
    let bytes = std::fs::read(path).map_err(|it| Error::invalid(it).context(path.display()))?;
    X509::from_der(&bytes)
        .or_else(|_| X509::from_pem(&bytes))
        .map_err(|_| Error::invalid("it is no certificate, in DER or PEM").context(path.display()))
}

fn der(certificate: &X509) -> Vec<u8> {
    certificate.as_byte_string().value.map_or(Vec::new(), Into::into)
}

impl Security {
    pub fn new(own: &ConnectionOptions) -> Result<Self> {
        let policy = match own.security_policy.unwrap_or(if own.cert_file.is_some() {
            Policy::Basic256Sha256
        } else {
            Policy::None
        }) {
            Policy::None => SecurityPolicy::None,
            Policy::Basic256Sha256 => SecurityPolicy::Basic256Sha256,
            Policy::Aes128Sha256RsaOaep => SecurityPolicy::Aes128Sha256RsaOaep,
            Policy::Aes256Sha256RsaPss => SecurityPolicy::Aes256Sha256RsaPss,
        };
        let (is_secure, files) = (
            policy != SecurityPolicy::None,
            [own.cert_file.is_some(), own.key_file.is_some(), own.trusted_certs.is_some()],
        );
        freshet_messages::refuse([
            (
                files != [is_secure; 3],
                "a `security_policy` goes together with `cert_file`, `key_file` and `trusted_certs`",
            ),
            (
                !is_secure && own.security_mode.is_some(),
                "option `security_mode` needs a `security_policy`",
            ),
        ])?;
        let mode = match own.security_mode {
            _ if !is_secure => MessageSecurityMode::None,
            Some(Mode::Sign) => MessageSecurityMode::Sign,
            _ => MessageSecurityMode::SignAndEncrypt,
        };
        Ok(Self { policy, mode })
    }

    /// The library reads its own certificate from a `folder`, in DER.
    pub fn identify(
        client: ClientBuilder,
        own: &ConnectionOptions,
        folder: &Path,
        around: &Surroundings,
    ) -> Result<ClientBuilder> {
        let client = client.pki_dir(folder).verify_server_certs(false).trust_server_certs(false);
        let Some((cert, key)) = own.cert_file.as_ref().zip(own.key_file.as_ref()) else {
            return Ok(client.application_uri("urn:freshet"));
        };
        let (cert, key, copy) =
            (certificate(&around.path(cert)?)?, around.path(key)?, folder.join("own.der"));
        PrivateKey::read_pem_file(&key)
            .map_err(|_| Error::invalid("option `key_file`: it is no RSA key in PEM"))?;
        std::fs::write(&copy, der(&cert))?;
        let uri = application_uri(&der(&cert)).ok_or_else(|| {
            Error::invalid("option `cert_file`: it has no URI among its alternative names")
        })?;
        Ok(client.application_uri(uri).certificate_path(copy).private_key_path(key))
    }

    /// Also enters its certificate among those that the library trusts, in `folder`.
    pub fn choose(
        &self,
        offered: Vec<EndpointDescription>,
        own: &ConnectionOptions,
        folder: &Path,
        around: &Surroundings,
    ) -> Result<EndpointDescription> {
        let terms = |it: &EndpointDescription| {
            (SecurityPolicy::from_uri(it.security_policy_uri.as_ref()), it.security_mode)
        };
        let Some(endpoint) =
            offered.iter().find(|it| terms(it) == (self.policy, self.mode)).cloned()
        else {
            let offered = Vec::from_iter(
                offered.iter().map(terms).map(|it| format!("{} with {}", it.0, it.1)),
            );
            return Err(Error::failed(format!(
                "the server doesn't offer the policy {} with the mode {}",
                self.policy, self.mode
            ))
            .with_help(format!("it offers {}", offered.join(", "))));
        };
        if self.mode == MessageSecurityMode::None {
            return Ok(endpoint);
        }
        let theirs = X509::from_byte_string(&endpoint.server_certificate)
            .map_err(|_| Error::failed("the server's certificate can't be read"))?;
        let mut trusted = Vec::new();
        for path in all(&own.trusted_certs).iter().map(|it| around.path(it)) {
            match path? {
                path if path.is_dir() => trusted.extend(
                    std::fs::read_dir(path)?
                        .flatten()
                        .filter_map(|it| certificate(&it.path()).ok()),
                ),
                path => trusted.push(certificate(&path)?),
            }
        }
        if !trusted.iter().any(|it| der(it) == der(&theirs)) {
            let help = format!(
                "its SHA-1 thumbprint is {}; get it from the server's owner",
                theirs.thumbprint().as_hex_string()
            );
            return Err(Error::failed("the server's certificate is not among the `trusted_certs`")
                .with_help(help));
        }
        theirs.is_time_valid(&chrono::Utc::now()).map_err(|_| {
            Error::failed("the server's certificate has expired, or is not valid yet")
        })?;
        std::fs::write(
            folder.join("trusted").join(CertificateStore::cert_file_name(&theirs)),
            der(&theirs),
        )?;
        Ok(endpoint)
    }
}

fn application_uri(der: &[u8]) -> Option<String> {
    use x509_cert::der::Decode;
    use x509_cert::ext::pkix::{SubjectAltName, name::GeneralName};
    let (_, SubjectAltName(names)) =
        x509_cert::Certificate::from_der(der).ok()?.tbs_certificate.get().ok()??;
    names.into_iter().find_map(|it| {
        if let GeneralName::UniformResourceIdentifier(uri) = it {
            Some(uri.to_string())
        } else {
            None
        }
    })
}
