//! Single sign-on: the clients of OpenID Connect, LDAP and SAML.
//!
//! Each ends in a [`Vouched`]: who the provider says someone is. An error with `Cause::Unknown` says what is wrong with
//! what the person brought, and may be shown to them. Any other is the provider's trouble, or the settings'.
//!
//! This crate knows no users, groups or rights of Freshet's own, and serves nothing.

mod ldap;
mod oidc;
mod reach;
mod saml;
mod visits;

use freshet_core::options::{self, Options, schema_of};
use freshet_core::time::Micros;
use freshet_core::{Cause, Error, Result, Secret, Secrets, did_you_mean};
use schemars::Schema;

pub use self::ldap::Ldap;
pub use self::oidc::Oidc;
pub use self::saml::Saml;
pub use self::visits::{Departure, Return, Visits};

pub const KINDS: [&str; 3] = ["oidc", "ldap", "saml"];
/// How far a provider's clock may be off, in seconds.
const CLOCK_SKEW: u64 = 60;

pub struct Vouched {
    /// It stays with the person, whatever their name is.
    pub id: String,
    pub name: String,
    pub groups: Vec<String>,
    /// When the provider wants the session to end.
    pub until: Option<Micros>,
}

pub enum Client {
    Oidc(Box<Oidc>),
    Ldap(Box<Ldap>),
    Saml(Box<Saml>),
}

impl Client {
    pub fn options(kind: &str) -> Result<Schema> {
        let own = match kind {
            "oidc" => schema_of::<oidc::OidcOptions>(),
            "ldap" => schema_of::<ldap::LdapOptions>(),
            "saml" => schema_of::<saml::SamlOptions>(),
            _ => {
                let error = Error::invalid(format!(
                    "an identity provider's type is oidc, ldap or saml, and not `{kind}`"
                ));
                return Err(error.or_help(did_you_mean(kind, KINDS)));
            }
        };
        Ok(options::joined([own, schema_of::<reach::ReachOptions>()]))
    }

    /// `path` is that of the provider's routes on this server. It reaches nothing yet.
    pub fn new(kind: &str, given: &Options, secrets: &Secrets, path: &str) -> Result<Self> {
        let reach = reach::Reach::new(options::part(given)?, secrets)?;
        match kind {
            "oidc" => Oidc::new(options::part(given)?, reach, secrets, path)
                .map(|it| Self::Oidc(it.into())),
            "ldap" => {
                Ldap::new(options::part(given)?, reach, secrets).map(|it| Self::Ldap(it.into()))
            }
            _ => Saml::new(options::part(given)?, reach, secrets, path)
                .map(|it| Self::Saml(it.into())),
        }
    }

    /// Asks the provider for what any sign-in needs.
    pub async fn check(&self) -> Result<()> {
        match self {
            Self::Oidc(it) => it.check().await,
            Self::Ldap(it) => it.check().await,
            Self::Saml(it) => it.check().await,
        }
    }
}

fn refused(why: impl std::fmt::Display) -> Error {
    Error::failed(format!("the sign-in is refused: {:.500}", why.to_string()))
        .because(Cause::Unknown)
}

/// Providers are stored as they are written, and shown so.
fn named_secret(
    option: &str,
    secret: Option<&Secret>,
    secrets: &Secrets,
) -> Result<Option<String>> {
    if secret.is_some_and(|it| it.to_string() == Secret::HIDDEN) {
        return Err(Error::invalid(format!(
            "option `{option}` must name a secret, like '${{NAME}}'"
        ))
        .with_help("store it with `CREATE SECRET NAME AS '…'`"));
    }
    secret.map(|it| it.reveal(secrets)).transpose()
}
