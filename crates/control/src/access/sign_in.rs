//! How a door learns who its client is. All but [`Freshet::by_token`] block.

use freshet_access::{Event, Identity, Registry, Tokens};
use freshet_core::{Cause, Error, Result};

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
        let found = registry.by_password(user, password);
        // A name that is no user's may be a password in the wrong field.
        let user = if registry.directory().subjects.contains_key(user) { user } else { "" };
        let event = sign_in(user, door, "password", found.as_ref().err());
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
