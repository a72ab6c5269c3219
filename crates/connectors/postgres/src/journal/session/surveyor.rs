//! Looks at the catalog and at people's wishes from time to time, and tells the book.

use std::sync::Arc;
use std::time::{Duration, Instant};

use freshet_core::database::Owner;
use freshet_core::{Error, Result};

use crate::catalog::Partition;
use crate::client::Client;
use crate::journal::book::{Book, Lookout};
use crate::journal::facts::Facts;
use crate::journal::health;
use crate::journal::lsn::{Lsn, Moment};
use crate::journal::publication::Publication;
use crate::journal::survey::{self, Finding, Findings, Survey};
use crate::journal::wanted::Plan;

const WISH_INTERVAL: Duration = Duration::from_millis(500);
const HEALTH_INTERVAL: Duration = Duration::from_secs(300);
const PROMPT: Duration = Duration::from_secs(1);
const LOCK_TIMEOUT: &str = "55P03";

pub(super) struct Surveyor<'a> {
    client: Client,
    plan: &'a Plan,
    owner: &'a dyn Owner,
    next_survey: Instant,
    next_wishes: Instant,
    next_health: Instant,
    /// A survey that the stream has yet to come to, and the number of its look.
    ahead: Option<(Moment, Findings, u64)>,
    /// The last survey that was applied left every feed up to date.
    pub is_settled: bool,
    /// A lock kept the last survey from publishing a table.
    is_held_up: bool,
    /// When the survey that is ahead was taken.
    ahead_since: Instant,
    /// The stream came to the last survey soon after it was taken.
    was_prompt: bool,
}

/// A position past all that has committed, flushed or not. Writing to the log after it makes sure
/// that the stream gets there.
pub(super) fn goal(client: &mut Client) -> Result<Lsn> {
    let goal = Lsn::parse(client.value("SELECT pg_current_wal_insert_lsn()")?.as_deref())?;
    let mark =
        "SET LOCAL synchronous_commit = local; SELECT pg_logical_emit_message(true, 'freshet', '')";
    // Without the right to that, a bare commit does too, a little later.
    client.execute(mark).or_else(|_| client.execute("SELECT pg_current_xact_id()"))?;
    Ok(goal)
}

impl<'a> Surveyor<'a> {
    pub fn new(mut client: Client, plan: &'a Plan, owner: &'a dyn Owner) -> Result<Self> {
        // The stream waits meanwhile. An autovacuum gives way after one second.
        client.execute("SET lock_timeout = '2s'")?;
        let now = Instant::now();
        let (next_survey, next_wishes, next_health) = (now, now, now);
        Ok(Self {
            client,
            plan,
            owner,
            next_survey,
            next_wishes,
            next_health,
            ahead: None,
            is_settled: false,
            is_held_up: false,
            ahead_since: now,
            was_prompt: false,
        })
    }

    /// Whether the stream keeps up with the server, as far as surveys tell.
    pub fn is_current(&self) -> bool {
        self.was_prompt && self.ahead.is_none()
    }

    pub fn hasten(&mut self) {
        self.next_survey = self.next_survey.min(Instant::now());
    }

    /// Between transactions. A run that `is_to_end` doesn't wait for the next survey that it needs.
    pub fn watch(&mut self, book: &mut Book, is_to_end: bool) -> Result<()> {
        let now = Instant::now();
        let is_quiet =
            || !book.is_copying() && book.waiting().is_empty() && book.waits_for_stream().is_none();
        if now >= self.next_survey
            || (is_to_end && !self.is_settled && self.ahead.is_none() && is_quiet())
        {
            match self.survey(book) {
                Err(error) if self.client.code == LOCK_TIMEOUT => {
                    tracing::debug!(%error, "no survey")
                }
                other => other?,
            }
            // With very many tables, surveys must not take most of the time.
            self.next_survey =
                Instant::now() + self.plan.options.poll_interval().max(10 * now.elapsed());
        }
        if now >= self.next_wishes {
            book.grant(&self.owner.wishes()?)?;
            self.next_wishes = now + WISH_INTERVAL;
        }
        if now >= self.next_health {
            let health = health::of(&mut self.client, &book.state)?;
            health.warnings.iter().for_each(|it| tracing::warn!("{it}"));
            self.next_health = now + HEALTH_INTERVAL;
        }
        let has_come =
            |it: &mut (Moment, _, _)| book.is_streaming && book.state.position >= it.0.lsn;
        if let Some((moment, findings, look)) = self.ahead.take_if(has_come) {
            self.was_prompt = self.ahead_since.elapsed() < PROMPT;
            if !self.was_prompt {
                self.hasten();
            }
            self.is_settled = book.review(&findings, look, self)? && !self.is_held_up;
            if moment.time > book.state.as_of {
                (book.state.as_of, book.is_dirty) = (moment.time, true);
            }
        }
        Ok(())
    }

    fn survey(&mut self, book: &mut Book) -> Result<()> {
        let (plan, client) = (self.plan, &mut self.client);
        let known = survey::known(plan, &book.state.feeds);
        let mut survey = Survey::take(client, plan, &known, None)?;
        if book.state.anchor.as_ref().is_none_or(|it| {
            it.publication_id != (survey.publication.oid, survey.publication.version)
        }) {
            return Err(Error::unavailable(format!(
                "the publication {} was dropped or altered",
                plan.publication
            )));
        }
        let (mut clauses, mut is_confirmed) = (book.state.clauses.as_ref().clone(), false);
        let alter = |statements: &str| {
            if !std::mem::replace(&mut is_confirmed, true) {
                self.owner.confirm()?;
            }
            client.execute(statements)
        };
        let is_altered = survey.publish(&mut clauses, alter);
        book.state.clauses = Arc::new(clauses);
        if is_altered? {
            survey.publication = Publication::read(client, &plan.publication)?.unwrap_or_default();
        }
        let (findings, moment) = (survey.findings(), Moment::now(client)?);
        let look = book.notice(&findings, &self.owner.wishes()?)?;
        self.is_held_up = survey.is_held_up;
        if self.ahead.is_none() {
            (self.ahead, self.ahead_since) = (Some((moment, findings, look)), Instant::now());
        }
        Ok(())
    }

    /// The stream sends a commit before other sessions can see it, but an `ALTER TABLE` keeps its lock until they can.
    /// The lock may be a later transaction's, so this waits five seconds at most.
    fn wait_for_alteration(&mut self, oid: u32) -> Result<()> {
        let sql = format!(
            "SELECT count(*) = 0 FROM pg_locks WHERE relation = {oid} AND mode = 'AccessExclusiveLock' AND granted \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        );
        for _ in 0..500 {
            if self.client.is(&sql)? {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        Ok(())
    }
}

impl Lookout for Surveyor<'_> {
    fn find(&mut self, book: &Book, selection: usize, table: &str) -> Result<Option<Finding>> {
        let mut feeds = book.state.feeds.iter().filter(|it| &*it.table == table);
        if let Some(facts) = feeds.find_map(|it| it.facts.as_ref()) {
            self.wait_for_alteration(facts.oid)?;
        }
        let known = survey::known(self.plan, &book.state.feeds);
        let survey = Survey::take(&mut self.client, self.plan, &known, Some((selection, table)))?;
        Ok(survey.findings().remove(&(selection, table.into())))
    }

    fn is_empty(&mut self, facts: &Facts, partition: &Partition) -> bool {
        survey::is_empty(&mut self.client, facts, partition)
    }
}
