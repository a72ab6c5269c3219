//! Hashes passwords with Argon2id, and slows down whoever guesses them.

use std::time::Duration;

use argon2::password_hash::SaltString;
use argon2::{Algorithm, Argon2, Params, PasswordHash, PasswordHasher, PasswordVerifier, Version};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use freshet_config::IamSettings;
use freshet_core::time::{Micros, micros};
use freshet_core::{Cause, Error, Result};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use unicode_normalization::UnicodeNormalization;

const MAX_BYTES: usize = 1024;
/// So many wrong attempts in a row cost no wait. After that it doubles, from a second.
const FREE_ATTEMPTS: u32 = 5;
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(900);
const MAX_WAITING: usize = 256;
const MAX_REMEMBERED: u64 = 100_000;

/// 256 random bits, as text.
pub fn random_secret() -> String {
    BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>())
}

fn crowded() -> Error {
    Error::unavailable("too many are signing in at once").because(Cause::Overloaded)
}

pub(crate) struct Passwords {
    cost: Params,
    /// For each name, its wrong attempts in a row, and the time of the last.
    failures: moka::sync::Cache<String, (u32, Micros)>,
    /// One hash at a time bounds their memory, and keeps guesses from overtaking their count.
    turn: Mutex<()>,
    /// Each who waits for that holds a thread.
    queue: Semaphore,
    /// The same two for those that a directory checks, so that a slow one holds up no other. Each name has its turn.
    turns_elsewhere: [Mutex<()>; 32],
    queue_elsewhere: Semaphore,
}

impl Passwords {
    pub fn new(settings: &IamSettings) -> Result<Self> {
        let memory = u32::try_from(settings.password_memory.0 >> 10).unwrap_or(0);
        let cost = Params::new(memory, settings.password_iterations, 1, None).map_err(|it| {
            Error::invalid(format!("`iam.password-memory` and `iam.password-iterations`: {it}"))
        })?;
        let failures =
            moka::sync::Cache::builder().max_capacity(MAX_REMEMBERED).time_to_live(FORGOTTEN_AFTER);
        Ok(Self {
            cost,
            failures: failures.build(),
            turn: Mutex::default(),
            queue: Semaphore::new(MAX_WAITING),
            turns_elsewhere: Default::default(),
            queue_elsewhere: Semaphore::new(MAX_WAITING / 2),
        })
    }

    pub fn hash(&self, password: &str) -> Result<String> {
        if !(1..=MAX_BYTES).contains(&password.len()) {
            return Err(Error::invalid(format!("a password has 1 to {MAX_BYTES} bytes")));
        }
        let _turn = self.turn.lock();
        self.hash_now(password)
    }

    fn hash_now(&self, password: &str) -> Result<String> {
        let salt = SaltString::encode_b64(&rand::random::<[u8; 16]>()).map_err(Error::internal)?;
        let hasher = Argon2::new(Algorithm::Argon2id, Version::V0x13, self.cost.clone());
        Ok(hasher.hash_password(password.as_bytes(), &salt).map_err(Error::internal)?.to_string())
    }

    pub fn is_outdated(&self, hash: &str) -> bool {
        let cost = PasswordHash::new(hash).and_then(|it| Params::try_from(&it));
        cost.is_ok_and(|it| (it.m_cost(), it.t_cost()) != (self.cost.m_cost(), self.cost.t_cost()))
    }

    /// It takes as long without a `hash`, so that its time doesn't tell who exists.
    pub fn verify(
        &self,
        user: &str,
        password: &str,
        hash: Option<&str>,
        now: Micros,
    ) -> Result<bool> {
        let user = &user[..user.floor_char_boundary(MAX_BYTES)];
        self.check_pace(user, now)?;
        let _place = self.queue.try_acquire().map_err(|_| crowded())?;
        let _turn = self.turn.lock();
        let failures = self.check_pace(user, now)?;
        let is_right = match hash.and_then(|it| PasswordHash::new(it).ok()) {
            _ if password.len() > MAX_BYTES => false,
            Some(hash) => Argon2::default().verify_password(password.as_bytes(), &hash).is_ok(),
            None => self.hash_now(password).map(|_| false)?,
        };
        match is_right {
            true => self.forgive(user),
            false => self.failures.insert(user.into(), (failures + 1, now)),
        }
        Ok(is_right)
    }

    /// `check` gives `None` for a wrong one.
    pub fn elsewhere<T>(
        &self,
        user: &str,
        now: Micros,
        check: impl FnOnce() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        // A directory takes many spellings for one name.
        let folded = user.nfkd().filter(|it| it.is_alphanumeric()).flat_map(char::to_lowercase);
        let user = &format!(":{}", String::from_iter(folded.take(MAX_BYTES)));
        self.check_pace(user, now)?;
        let _place = self.queue_elsewhere.try_acquire().map_err(|_| crowded())?;
        let _turn = self.turns_elsewhere
            [xxhash_rust::xxh3::xxh3_64(user.as_bytes()) as usize % self.turns_elsewhere.len()]
        .lock();
        let failures = self.check_pace(user, now)?;
        let found = check();
        // One directory's error may hide another's no. A success forgives nothing, since it may be of another who shares the count.
        if !matches!(found, Ok(Some(_))) {
            self.failures.insert(user.into(), (failures + 1, now));
        }
        found
    }

    pub fn forgive(&self, user: &str) {
        self.failures.invalidate(user);
    }

    fn check_pace(&self, user: &str, now: Micros) -> Result<u32> {
        let (failures, last) = self.failures.get(user).unwrap_or_default();
        let wait = failures
            .checked_sub(FREE_ATTEMPTS)
            .map(|it| LONGEST_WAIT.min(Duration::from_secs(1 << it.min(10))));
        match wait.filter(|it| now < last + micros(*it)) {
            Some(wait) => {
                Err(Error::unavailable(format!("too many wrong passwords; try again in {wait:?}"))
                    .because(Cause::Overloaded))
            }
            None => Ok(failures),
        }
    }
}
