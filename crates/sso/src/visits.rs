//! A browser's visit to a provider. It can return once, within ten minutes, and only to the provider that it left for.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use freshet_core::{Cause, Error, Result};
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};

use crate::{CLOCK_SKEW, Client, Vouched, refused};

const LIFETIME: Duration = Duration::from_secs(600);
const MAX_EACH: usize = 100_000;

pub struct Visits {
    /// By their states.
    open: moka::sync::Cache<String, Visit>,
    /// The hashes of the tokens that have been exchanged, each with when it was issued.
    spent: Mutex<HashMap<String, u64>>,
    /// Those of before are forgotten.
    since: u64,
}

#[derive(Clone)]
pub(crate) struct Visit {
    provider: String,
    pub state: String,
    /// What the provider's answer must repeat.
    pub nonce: String,
    /// PKCE's.
    pub verifier: String,
    /// What the browser's cookie has.
    cookie: Option<String>,
}

pub struct Departure {
    pub url: String,
    /// As `Set-Cookie` has it.
    pub cookie: Option<String>,
}

pub struct Return {
    /// Of the query, or of the form.
    pub fields: HashMap<String, String>,
    /// As `Cookie` has them.
    pub cookies: String,
}

fn random() -> String {
    BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>())
}

pub(crate) fn hash(text: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, text.as_bytes()))
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn not_for_browsers() -> Error {
    Error::invalid("a directory's users sign in with their passwords")
        .with_help("use `POST /api/v1/auth/login`")
}

impl Return {
    /// What its visit says that it was begun with.
    pub fn mark(&self) -> Option<&str> {
        let state = self.fields.get("state").or(self.fields.get("RelayState"))?;
        state.split_once('.').map(|it| it.1)
    }
}

impl Default for Visits {
    fn default() -> Self {
        let open =
            moka::sync::Cache::builder().eviction_policy(moka::policy::EvictionPolicy::lru());
        Self {
            open: open.max_capacity(MAX_EACH as u64).time_to_live(LIFETIME).build(),
            spent: Mutex::default(),
            since: now(),
        }
    }
}

impl Visits {
    /// The state ends in a dot and the `mark`, if there is one.
    pub async fn begin(
        &self,
        provider: &str,
        client: &Client,
        mark: Option<&str>,
    ) -> Result<Departure> {
        // An XML id begins with no digit.
        let mut visit = Visit {
            provider: provider.into(),
            state: mark.into_iter().fold(random(), |it, mark| format!("{it}.{mark}")),
            nonce: format!("_{}", random()),
            verifier: random(),
            cookie: None,
        };
        let (url, flags) = match client {
            Client::Oidc(it) if it.callback.starts_with("https:") => {
                (it.begin(&visit).await?, Some("SameSite=Lax; Secure"))
            }
            Client::Oidc(it) => (it.begin(&visit).await?, Some("SameSite=Lax")),
            // A browser sends a cookie with another site's form only under TLS.
            Client::Saml(it) => (
                it.begin(&visit).await?,
                it.callback.starts_with("https:").then_some("SameSite=None; Secure"),
            ),
            Client::Ldap(_) => return Err(not_for_browsers()),
        };
        visit.cookie = flags.map(|_| format!("freshet-{}={}", &visit.state[..8], random()));
        let cookie = visit.cookie.as_ref().zip(flags).map(|(own, flags)| {
            format!("{own}; Max-Age={}; HttpOnly; {flags}", LIFETIME.as_secs())
        });
        self.open.insert(visit.state.clone(), visit);
        Ok(Departure { url, cookie })
    }

    pub async fn end(&self, provider: &str, client: &Client, back: &Return) -> Result<Vouched> {
        let visit = |field: &str| {
            let state = back.fields.get(field).ok_or_else(|| {
                refused("it didn't begin at this server; open the provider's `login` route")
            })?;
            // Removing ignores the time to live.
            let visit = self.open.contains_key(state).then(|| self.open.remove(state)).flatten();
            let visit = visit
                .filter(|it| it.provider == provider)
                .ok_or_else(|| refused("it is unknown, too old or used up; begin again"))?;
            match visit
                .cookie
                .as_ref()
                .is_none_or(|own| back.cookies.split(';').any(|it| it.trim() == own))
            {
                true => Ok(visit),
                false => Err(refused(
                    "it began in another browser, or at another address than `base_url`",
                )),
            }
        };
        match client {
            Client::Oidc(it) => it.end(&visit("state")?, &back.fields).await,
            Client::Saml(it) => it.end(&visit("RelayState")?, &back.fields).await,
            Client::Ldap(_) => Err(not_for_browsers()),
        }
    }

    /// Takes a fresh token of a provider's, once.
    pub async fn exchange(&self, client: &Client, token: &str) -> Result<Vouched> {
        let Client::Oidc(oidc) = client else {
            return Err(Error::invalid("only OpenID Connect has tokens"));
        };
        let (vouched, issued_at) = oidc.take(token).await?;
        let (mut spent, oldest) =
            (self.spent.lock(), self.since.max(now().saturating_sub(LIFETIME.as_secs())));
        if spent.len() >= MAX_EACH {
            spent.retain(|_, it| *it >= oldest);
        }
        // One text may have several signatures.
        let signed = hash(token.rsplit_once('.').map_or(token, |it| it.0));
        if !(oldest..=now() + CLOCK_SKEW).contains(&issued_at) {
            Err(refused(
                "the token must be of the last ten minutes, and of after this server's start",
            ))
        } else if spent.len() >= MAX_EACH {
            Err(Error::unavailable("too many are signing in at once").because(Cause::Overloaded))
        } else {
            spent
                .insert(signed, issued_at)
                .map_or(Ok(vouched), |_| Err(refused("the token has been used")))
        }
    }
}
