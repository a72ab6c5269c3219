//! The audit trail. Each entry has a keyed hash of itself and the one before, so none can be changed, added or taken
//! out from among the others without the key.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use freshet_core::time::Clock;
use freshet_core::{Error, Result};
use freshet_meta::{AuditEntry, Meta};
use parking_lot::Mutex;
use ring::hmac;
use tokio::runtime::Handle;

/// While so many can't be stored, nothing more is let in.
const MAX_UNSTORED: usize = 100_000;
const MAX_TEXT_BYTES: usize = 4 << 10;
const STORED_AT_ONCE: usize = 500;

pub struct Event<'a> {
    pub user: &'a str,
    pub door: &'a str,
    /// `sign-in`, `change` or `read`.
    pub kind: &'a str,
    pub detail: &'a str,
    /// Those that were used.
    pub rights: &'a str,
    pub outcome: &'a str,
    pub error: Option<String>,
}

pub struct Audit {
    meta: Meta,
    runtime: Handle,
    clock: Clock,
    key: hmac::Key,
    tail: Mutex<Tail>,
    storing: Mutex<()>,
}

struct Tail {
    sequence: u64,
    hash: String,
    unstored: Vec<AuditEntry>,
}

fn short(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].replace('\0', " ")
}

impl Audit {
    pub fn open(meta: Meta, runtime: Handle, clock: Clock, key: &str) -> Result<Self> {
        let last = runtime.block_on(meta.last_audit_entry())?;
        let (sequence, hash) = last.map(|it| (it.sequence, it.hash)).unwrap_or_default();
        let (key, tail) = (
            hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()),
            Tail { sequence, hash, unstored: Vec::new() },
        );
        Ok(Self { meta, runtime, clock, key, tail: tail.into(), storing: Mutex::default() })
    }

    /// The hash that an entry must have.
    pub fn seal(&self, it: &AuditEntry) -> String {
        let AuditEntry {
            sequence,
            at,
            user_name,
            door,
            kind,
            detail,
            rights,
            outcome,
            error,
            previous,
            hash: _,
        } = it;
        let text = serde_json::json!([
            sequence, at, user_name, door, kind, detail, rights, outcome, error, previous
        ]);
        BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&self.key, text.to_string().as_bytes()))
    }

    pub fn check_has_room(&self) -> Result<()> {
        match self.tail.lock().unstored.len() < MAX_UNSTORED {
            true => Ok(()),
            false => Err(Error::unavailable(
                "the audit trail can't be written; the server's log says why",
            )),
        }
    }

    /// It doesn't block, and is durable only after [`Self::store`].
    pub fn note(&self, event: &Event) {
        let mut tail = self.tail.lock();
        let mut entry = AuditEntry {
            sequence: tail.sequence + 1,
            at: self.clock.now(),
            user_name: short(event.user),
            door: event.door.into(),
            kind: event.kind.into(),
            detail: short(event.detail),
            rights: short(event.rights),
            outcome: event.outcome.into(),
            error: event.error.as_deref().map(short),
            previous: tail.hash.clone(),
            hash: String::new(),
        };
        entry.hash = self.seal(&entry);
        (tail.sequence, tail.hash) = (entry.sequence, entry.hash.clone());
        tail.unstored.push(entry);
    }

    /// Makes all so far durable. Those who call it together share a write.
    pub fn store(&self) -> Result<()> {
        let goal = self.last();
        let _alone = self.storing.lock();
        loop {
            let tail = self.tail.lock();
            if tail.unstored.first().is_none_or(|it| it.sequence > goal) {
                return Ok(());
            }
            let some = Vec::from_iter(tail.unstored.iter().take(STORED_AT_ONCE).cloned());
            drop(tail);
            self.runtime.block_on(self.meta.put_all(&some))?;
            self.tail.lock().unstored.drain(..some.len());
        }
    }

    /// The sequence of the last entry.
    pub fn last(&self) -> u64 {
        self.tail.lock().sequence
    }
}
