//! How a door learns who its client is. All but [`Freshet::by_token`] block.

use std::sync::Arc;

use freshet_access::{Event, External, Identity, Registry, Tokens};
use freshet_core::{Cause, Error, ErrorKind, Result};
use freshet_sso::{Client, Departure, Return, Visits, Vouched};

use crate::{Freshet, Principal, Session};

impl Freshet {
    pub fn by_token(&self, secret: &str, door: &str) -> Result<Principal> {
        let found = self.users()?.by_token(secret).map(Principal::Member);
        found.inspect_err(|it| self.note_seldom(&sign_in("", door, "token", Some(it))))
    }

    /// `secret` is the user's password, or any key or token.
    pub fn by_password(&self, user: &str, secret: &str, door: &str) -> Result<Principal> {
        match Registry::is_token(secret) {
            true => self.by_token(secret, door),
            false => self.check_password(user, secret, door).map(Principal::Member),
        }
    }

    fn check_password(&self, user: &str, password: &str, door: &str) -> Result<Identity> {
        let registry = self.users()?;
        self.check_audit_has_room()?;
        let (all, found) = (registry.directory(), registry.directory().subjects.get(user).cloned());
        let is_asked = |name: &String| {
            found
                .as_ref()
                .is_none_or(|it| it.external.as_ref().is_some_and(|it| it.provider == *name))
        };
        let directories = Vec::from_iter(
            all.providers
                .iter()
                .filter(|it| it.1.kind == "ldap" && is_asked(it.0))
                .map(|it| it.0.as_str()),
        );
        // A name that is no user's may be a password in the wrong field.
        let known = if found.is_some() { user } else { "" };
        if directories.is_empty() {
            return self.noted(known, door, "password", registry.by_password(user, password));
        }
        match registry.paced(user, || self.ask_directories(&directories, user, password)) {
            Ok((provider, vouched)) => self.admit(provider, Ok(vouched), door),
            Err(error) => self.noted(known, door, "password", Err(error)),
        }
    }

    /// The first that takes the password. One that is down keeps out none of another's users.
    fn ask_directories<'a>(
        &self,
        names: &[&'a str],
        user: &str,
        password: &str,
    ) -> Result<Option<(&'a str, Vouched)>> {
        let mut outcome = Ok(None);
        for name in names {
            let ask = |client: Arc<Client>| match &*client {
                Client::Ldap(it) => self.wait(it.sign_in(user, password)),
                _ => Ok(None),
            };
            match self.provider_client(name).and_then(ask) {
                Ok(Some(vouched)) => return Ok(Some((name, vouched))),
                Ok(None) => {}
                Err(error) => outcome = Err(discreet(name, error)),
            }
        }
        outcome
    }

    fn admit(&self, provider: &str, vouched: Result<Vouched>, door: &str) -> Result<Identity> {
        let detail = &format!("provider {provider}");
        let Vouched { id, name, groups, until } =
            vouched.inspect_err(|it| self.note_seldom(&sign_in("", door, detail, Some(it))))?;
        let external =
            External { provider: provider.into(), id, groups: groups.into_iter().collect() };
        self.check_audit_has_room()?;
        self.noted(&name, door, detail, self.users()?.admit(&name, external, until))
    }

    /// The providers that browsers go to, each with its type.
    pub fn sign_in_providers(&self) -> Result<Vec<(String, String)>> {
        let all = self.users()?.directory();
        Ok(all
            .providers
            .iter()
            .filter(|it| it.1.kind != "ldap")
            .map(|it| (it.0.clone(), it.1.kind.clone()))
            .collect())
    }

    fn with_provider<T>(
        &self,
        name: &str,
        work: impl AsyncFnOnce(&Visits, &Client) -> Result<T>,
    ) -> Result<T> {
        self.users()?;
        let done =
            self.provider_client(name).and_then(|it| self.wait(work(&self.governance.visits, &it)));
        done.map_err(|it| discreet(name, it))
    }

    pub fn begin_sign_in(&self, provider: &str, mark: Option<&str>) -> Result<Departure> {
        self.with_provider(provider, async |visits, client| {
            visits.begin(provider, client, mark).await
        })
    }

    pub fn end_sign_in(&self, provider: &str, back: &Return, door: &str) -> Result<Tokens> {
        self.log_in_with(provider, door, async |visits, client| {
            visits.end(provider, client, back).await
        })
    }

    pub fn exchange_token(&self, provider: &str, token: &str, door: &str) -> Result<Tokens> {
        self.log_in_with(provider, door, async |visits, client| {
            visits.exchange(client, token).await
        })
    }

    fn log_in_with(
        &self,
        provider: &str,
        door: &str,
        ask: impl AsyncFnOnce(&Visits, &Client) -> Result<Vouched>,
    ) -> Result<Tokens> {
        match self.with_provider(provider, ask) {
            Err(error) if error.cause() == Some(Cause::Missing) => Err(error),
            vouched => self.users()?.begin_session(&self.admit(provider, vouched, door)?),
        }
    }

    pub fn saml_metadata(&self, provider: &str) -> Result<String> {
        self.with_provider(provider, async |_, client| match client {
            Client::Saml(it) => Ok(it.metadata()),
            _ => Err(Error::invalid("only SAML has metadata")),
        })
    }

    fn noted(
        &self,
        user: &str,
        door: &str,
        detail: &str,
        found: Result<Identity>,
    ) -> Result<Identity> {
        let event = sign_in(user, door, detail, found.as_ref().err());
        match found.as_ref().map_err(Error::cause) {
            Err(Some(Cause::Overloaded)) => self.note_seldom(&event),
            _ => self.note_durably(&event)?,
        }
        found
    }

    pub fn log_in(&self, user: &str, password: &str, door: &str) -> Result<Tokens> {
        self.users()?.begin_session(&self.check_password(user, password, door)?)
    }

    /// A token for a client that signs in once, and can't refresh it.
    pub fn token_for(&self, user: &str, secret: &str, door: &str) -> Result<String> {
        match Registry::is_token(secret) {
            true => Ok(secret.into()),
            false => self.users()?.begin_connection(&self.check_password(user, secret, door)?),
        }
    }

    pub fn renew_session(&self, refresh: &str, door: &str) -> Result<Tokens> {
        let renewed = self.users()?.renew_session(refresh);
        let (user, tokens) =
            renewed.inspect_err(|it| self.note_seldom(&sign_in("", door, "refresh", Some(it))))?;
        self.note_durably(&sign_in(&user, door, "refresh", None)).map(|()| tokens)
    }
}

impl Session {
    pub fn log_out(&self) -> Result<()> {
        let (freshet, actor) = (self.freshet(), self.actor()?);
        let registry = freshet.users()?;
        actor.identity().map_or(Ok(()), |it| registry.end_session(it))?;
        freshet.note_durably(&sign_in(self.user(), self.door(), "sign-out", None))
    }
}

/// What goes wrong with a provider is not for strangers.
fn discreet(provider: &str, error: Error) -> Error {
    if error.cause().is_some() || error.kind() == ErrorKind::Invalid {
        return error;
    }
    tracing::warn!(provider, %error, "an identity provider has failed");
    Error::unavailable(format!(
        "the identity provider {provider} can't be used for now; the server's log says why"
    ))
}

fn sign_in<'a>(user: &'a str, door: &'a str, detail: &'a str, error: Option<&Error>) -> Event<'a> {
    let outcome = if error.is_some() { "denied" } else { "done" };
    Event {
        user,
        door,
        kind: "sign-in",
        detail,
        rights: "",
        outcome,
        error: error.map(Error::to_string),
    }
}
