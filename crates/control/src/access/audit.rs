//! What goes into the audit trail, and where it is kept: first in the database, and then in a lake table.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Int64Type, SchemaRef, TimestampMicrosecondType};
use freshet_access::{Actor, Audit, Event, Object, Privilege, random_secret};
use freshet_core::time::micros;
use freshet_core::{Cause, Error, Result};
use freshet_lake::TableName;
use freshet_meta::{AccessRecord, AuditEntry};
use freshet_sql::parse;
use itertools::Itertools;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::encryption::{master_key, master_key_to_seal};
use crate::rows::{At, Row, rows};
use crate::{Freshet, Principal, Reply, Request, Script, Session};

/// The kind and the name of the record that has its key.
pub(crate) const KEY: [&str; 2] = ["key", "audit"];
/// How that key begins in a cluster that has no master key.
pub(crate) const PLAIN: &str = "plain ";
const MAX_HOT_ENTRIES: u64 = 50_000;
const MAX_REPEATS: usize = 100_000;

pub(crate) struct Trail {
    audit: Audit,
    /// What has been noted this minute, of all that may happen thousands of times a second. A client chooses how long a
    /// name is, so these are hashes.
    repeats: Mutex<HashSet<u64>>,
}

/// What a request asks for.
pub(crate) enum Deed {
    /// Only a denial of it is noted.
    Plan(String),
    /// Of a script, the text tells whether it is a change.
    Work { text: String, is_change: Option<bool> },
}

rows! {
    pub struct AuditRow {
        sequence: u64,
        at: At,
        user_name: String,
        door: String,
        /// `sign-in`, `change` or `read`.
        kind: String,
        /// The statement, without its secrets; or else what was done.
        detail: String,
        /// Those that it used.
        rights: String,
        /// `done`, `denied` or `failed`.
        outcome: String,
        error: Option<String>,
        /// The hash of the entry before.
        previous: String,
        hash: String,
    }

    pub struct VerifiedAudit {
        entries: u64,
        first_sequence: u64,
        last_sequence: u64,
        /// Keep it elsewhere, to show later that no entry up to here has gone.
        last_hash: String,
    }
}

impl Trail {
    pub(super) fn open(freshet: &Freshet) -> Result<Self> {
        let (label, stored) =
            (KEY.join(" "), freshet.wait(freshet.meta.get::<AccessRecord>(&KEY.map(Into::into)))?);
        let plain = stored.as_ref().and_then(|it| it.body.strip_prefix(PLAIN));
        let key = match &stored {
            Some(it) if plain.is_none() => master_key(&freshet.config)?
                .open(&label, &it.body)
                .map_err(|it| it.context("the audit trail's key"))?,
            _ => {
                let (key, [kind, name]) =
                    (plain.map_or_else(random_secret, String::from), KEY.map(String::from));
                let body = if crate::encryption::is_keyless(&freshet.config) {
                    tracing::warn!(
                        "without `secrets.master-key`, whoever can write the database can forge the audit trail"
                    );
                    format!("{PLAIN}{key}")
                } else {
                    master_key_to_seal(&freshet.config)?.seal(&label, &key)?
                };
                freshet.put(&AccessRecord { kind, name, body })?;
                key
            }
        };
        let audit = Audit::open(
            freshet.meta.clone(),
            freshet.process.runtime.clone(),
            freshet.clock.clone(),
            &key,
        )?;
        Ok(Self { audit, repeats: Mutex::default() })
    }

    pub(super) fn forget_repeats(&self) {
        self.repeats.lock().clear();
    }
}

/// Those that the database has, in pages, since an entry takes several times its size on the way. The latest are read
/// first, so those that move to the lake meanwhile leave no gap.
pub(crate) fn hot_entries(freshet: &Freshet) -> Result<Vec<RecordBatch>> {
    freshet.store_audit()?;
    let row = |it: AuditEntry| {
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
            hash,
        } = it;
        AuditRow {
            sequence,
            at: At(at),
            user_name,
            door,
            kind,
            detail,
            rights,
            outcome,
            error,
            previous,
            hash,
        }
    };
    let (mut pages, mut end) = (Vec::new(), i64::MAX);
    loop {
        let page = freshet.wait(freshet.meta.audit_entries_before(end))?;
        let Some(oldest) = page.last() else { break };
        end = oldest.sequence as i64;
        pages.push(AuditRow::batch(page.into_iter().rev().map(row))?);
    }
    pages.reverse();
    Ok(pages)
}

fn entries(rows: &RecordBatch) -> impl Iterator<Item = AuditEntry> {
    (0..rows.num_rows()).map(|row| {
        let text = |column: usize| rows.column(column).as_string::<i32>().value(row).to_owned();
        AuditEntry {
            sequence: rows.column(0).as_primitive::<Int64Type>().value(row) as u64,
            at: rows.column(1).as_primitive::<TimestampMicrosecondType>().value(row),
            user_name: text(2),
            door: text(3),
            kind: text(4),
            detail: text(5),
            rights: text(6),
            outcome: text(7),
            error: rows.column(8).is_valid(row).then(|| text(8)),
            previous: text(9),
            hash: text(10),
        }
    })
}

struct Each<F>(F);

impl<F: FnMut(RecordBatch) -> Result<()>> Reply for Each<F> {
    fn rows(
        &mut self,
        _: SchemaRef,
        batches: &mut dyn Iterator<Item = Result<RecordBatch>>,
    ) -> Result<()> {
        for batch in batches {
            self.0(batch?)?;
        }
        Ok(())
    }
}

impl Freshet {
    fn trail(&self) -> Option<&Trail> {
        self.governance.trail.get()
    }

    pub(crate) fn check_audit_has_room(&self) -> Result<()> {
        self.trail().map_or(Ok(()), |it| it.audit.check_has_room())
    }

    /// It blocks.
    pub fn store_audit(&self) -> Result<()> {
        self.trail()
            .map_or(Ok(()), |it| it.audit.store().map_err(|it| it.context("the audit trail")))
    }

    pub(crate) fn note_durably(&self, event: &Event) -> Result<()> {
        self.trail().inspect(|it| it.audit.note(event));
        self.store_audit()
    }

    /// Once a minute, and without blocking.
    pub(crate) fn note_seldom(&self, event: &Event) {
        let Some(trail) = self.trail().filter(|it| it.audit.check_has_room().is_ok()) else {
            return;
        };
        let mut repeats = trail.repeats.lock();
        let key = repeats.hasher().hash_one([event.user, event.door, event.detail, event.outcome]);
        if repeats.len() >= MAX_REPEATS || repeats.insert(key) {
            trail.audit.note(event);
        }
    }

    fn is_read_sampled(&self) -> bool {
        rand::random_range(0..100) < self.config.settings().audit.read_percent
    }

    fn for_audit(
        self: &Arc<Self>,
        sql: String,
        each: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let (script, cancel) = (&Script::new(sql, None), CancellationToken::new());
        Session::new(self.clone(), Principal::Local, "audit")
            .execute(Request::Sql { script, parameters: &[], cancel }, &mut Each(each))
    }

    /// Each step can be repeated. The last entry stays in the database, for the next to follow.
    pub(super) fn tier_audit(self: &Arc<Self>) -> Result<()> {
        let (Some(trail), Some(first)) = (self.trail(), self.wait(self.meta.first_audit_entry())?)
        else {
            return Ok(());
        };
        let (settings, now, last) =
            (&self.config.settings().audit, self.clock.now(), trail.audit.last());
        let is_old = now - first.at >= micros(settings.tier_after.0.min(settings.retention.0));
        if last == first.sequence
            || !(is_old || last - first.sequence + 1 >= MAX_HOT_ENTRIES)
            || self.allow_writes(true).is_err()
        {
            return Ok(());
        }
        let (table, oldest) =
            (TableName::audit(), now.saturating_sub(micros(settings.retention.0)).max(0));
        let sql = format!(
            "CREATE TABLE IF NOT EXISTS {table} PARTITIONED BY (day(at)) AS SELECT * FROM system.audit WHERE false;
            INSERT INTO {table} SELECT * FROM system.audit
                WHERE sequence < {last} AND sequence > (SELECT coalesce(max(sequence), 0) FROM {table});
            DELETE FROM {table} WHERE sequence <= (SELECT max(sequence) FROM {table} WHERE at < to_timestamp_micros({oldest}))"
        );
        self.for_audit(sql, |_| Ok(()))?;
        self.wait(self.meta.forget_audit_before(last))
    }

    pub(super) fn verify_audit(self: &Arc<Self>, actor: &Actor) -> Result<VerifiedAudit> {
        actor.check(Privilege::Monitor, &Object::SYSTEM)?;
        let trail = self
            .service()
            .and_then(|_| self.users())
            .and_then(|_| self.trail().ok_or_else(|| Error::internal("there is no trail")))?;
        let (mut found, last) = (VerifiedAudit::default(), trail.audit.last());
        let altered =
            |what: String| Error::data(format!("the audit trail has been altered: {what}"));
        self.for_audit("SELECT * FROM system.audit ORDER BY sequence".into(), |rows| {
            for entry in entries(&rows) {
                if entry.hash != trail.audit.seal(&entry) {
                    return Err(altered(format!("entry {} doesn't fit its hash", entry.sequence)));
                } else if found.entries == 0 {
                    found.first_sequence = entry.sequence;
                } else if entry.previous != found.last_hash {
                    return Err(altered(format!(
                        "entry {} doesn't follow {}",
                        entry.sequence, found.last_sequence
                    )));
                }
                (found.entries, found.last_sequence, found.last_hash) =
                    (found.entries + 1, entry.sequence, entry.hash);
            }
            Ok(())
        })?;
        match found.last_sequence < last {
            true => Err(altered(format!("the entries after {} have gone", found.last_sequence))),
            false => Ok(found),
        }
    }
}

fn outcome<T>(done: &Result<T>) -> (&'static str, Option<String>) {
    match done {
        Ok(_) => ("done", None),
        Err(it) if matches!(it.cause(), Some(Cause::Denied | Cause::Unknown)) => {
            ("denied", Some(it.to_string()))
        }
        // What else goes wrong may quote a record.
        Err(_) => ("failed", None),
    }
}

impl Session {
    /// A change and a denial are durable when this returns.
    pub(crate) fn audit(&self, actor: &Actor, deed: &Deed, done: &Result<()>) -> Result<()> {
        let (freshet, (outcome, error), rights) = (self.freshet(), outcome(done), actor.used());
        let changes = |text: &str| {
            let has_written = rights.iter().any(|it| {
                ![
                    Privilege::Select,
                    Privilege::Usage,
                    Privilege::Monitor,
                    Privilege::Execute,
                    Privilege::Call,
                ]
                .contains(&it.privilege)
            });
            // A lone query, the usual case, needn't be parsed again.
            let is_query = !text.contains(';')
                && text.trim_start().get(..6).is_some_and(|it| it.eq_ignore_ascii_case("select"));
            has_written
                || (!is_query
                    && parse::script(text)
                        .is_ok_and(|all| all.iter().any(|it| !it.statement.only_reads())))
        };
        let (text, is_change) = match deed {
            Deed::Plan(_) if error.is_none() => return Ok(()),
            Deed::Plan(text) => (text, false),
            Deed::Work { text, is_change } => (text, is_change.unwrap_or_else(|| changes(text))),
        };
        let is_due = is_change || error.is_some();
        let Some(trail) = freshet.trail().filter(|_| is_due || freshet.is_read_sampled()) else {
            return Ok(());
        };
        let (kind, detail, rights) = (
            if is_change { "change" } else { "read" },
            &parse::hide_secrets(text),
            &rights.iter().join(", "),
        );
        trail.audit.note(&Event {
            user: self.user(),
            door: self.door(),
            kind,
            detail,
            rights,
            outcome,
            error,
        });
        if is_due { freshet.store_audit() } else { Ok(()) }
    }

    /// For what is asked again and again.
    pub(crate) fn audit_look<T>(&self, detail: &str, done: &Result<T>) {
        let (outcome, error) = outcome(done);
        if self.is_member() && (error.is_some() || self.freshet().is_read_sampled()) {
            self.freshet().note_seldom(&Event {
                user: self.user(),
                door: self.door(),
                kind: "read",
                detail,
                rights: "",
                outcome,
                error,
            });
        }
    }

    /// The check for a door that hands out or takes records as they are. It doesn't block.
    pub(crate) fn check_directly(&self, privilege: Privilege, name: &str) -> Result<()> {
        let (freshet, is_change) = (self.freshet(), privilege != Privilege::Select);
        if !self.is_member() {
            return self.actor().map(drop);
        }
        freshet.check_audit_has_room()?;
        let object = crate::scope::declared_object(name);
        let checked = self.actor().and_then(|it| it.check(privilege, &object));
        let ((outcome, error), detail) = (outcome(&checked), &format!("{privilege} ON {object}"));
        if is_change || error.is_some() || freshet.is_read_sampled() {
            let (kind, rights) = (
                if is_change { "change" } else { "read" },
                if error.is_none() { detail } else { "" },
            );
            freshet.note_seldom(&Event {
                user: self.user(),
                door: self.door(),
                kind,
                detail,
                rights,
                outcome,
                error,
            });
        }
        checked
    }
}
