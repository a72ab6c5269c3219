//! The database at one position, and the changes that the mirrors have yet to take on the way
//! there. Those are read from a copy of the pipeline's slot, so the pipeline is not disturbed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use freshet_core::database::{Audit, GoesOn, Subscription};
use freshet_core::journal::{Change, Layout};
use freshet_core::{Error, ErrorKind, Result};
use itertools::Itertools;
use serde_json::Value;

use super::decode::{Decoder, fits};
use super::facts::Facts;
use super::lsn::Lsn;
use super::pgoutput::Message;
use super::slot::{self, Slot};
use super::snapshot::{self, Snapshot};
use super::state::{Anchor, Phase, State};
use super::stream::Stream;
use super::survey::{self, Survey};
use super::wanted::Plan;
use crate::client::{Client, GLANCE, Purpose, Stop, malformed};
use crate::connector::Postgres;
use crate::sql::literal;

/// For the server to be told that an audit was given up.
const FAREWELL: Duration = Duration::from_secs(3);

type Visit<'a> = &'a mut dyn FnMut(usize, &Layout, Change) -> Result<()>;

struct Auditor<'a> {
    plan: Plan,
    state: State,
    anchor: Anchor,
    /// The application name of the connections that may wait for a lock. No other audit has it.
    name: String,
    goes_on: GoesOn<'a>,
    stop: Stop,
    /// For each selection, its name if a query reads it.
    queried: Vec<Option<String>>,
    /// The connection that holds the copy of the slot, the copy's name, and its position.
    held: Option<(Client, String, Lsn)>,
    snapshot: Option<Snapshot>,
    tables: Vec<Result<Arc<Facts>, String>>,
}

pub(crate) fn audit<'a>(
    postgres: &Postgres,
    subscription: &Subscription,
    saved: &Value,
    goes_on: GoesOn<'a>,
) -> Result<Box<dyn Audit + 'a>> {
    let (plan, state) = (Plan::new(postgres, subscription)?, State::load(saved)?);
    let anchor =
        state.anchor.clone().ok_or_else(|| Error::failed("the pipeline has no slot yet"))?;
    let mut sender =
        Client::connect(&plan.address, Purpose::Replication("freshet verify"), &Stop::default())?;
    let mut client = postgres.connect()?;
    if let Some(gap) =
        Slot::gap(Slot::read(&mut client, &anchor.slot)?.as_ref(), &anchor.slot, Lsn(u64::MAX))
    {
        return Err(Error::failed(format!("{gap}, so the mirror is at no known position"))
            .with_help("run the pipeline, which copies its tables anew"));
    }
    let copy = slot::copy_of(&mut sender, &anchor.slot)?;
    let from = Slot::read(&mut client, &copy)?.and_then(|it| it.confirmed).ok_or_else(malformed)?;
    let held = Some((sender, copy, from));
    let queried =
        subscription.selections.iter().map(|it| it.fixed.as_ref().map(|_| it.name.clone()));
    let queried = queried.collect();
    let (name, stop) = (format!("freshet verify {}", slot::spare_name("of")), Stop::default());
    let (snapshot, tables) = (None, Vec::new());
    Ok(Box::new(Auditor {
        plan,
        state,
        anchor,
        name,
        goes_on,
        stop,
        queried,
        held,
        snapshot,
        tables,
    }))
}

/// Does `work` on another thread, and sets `stop` as soon as `goes_on` fails.
fn watch<T: Send>(
    stop: &Stop,
    work: impl FnOnce() -> Result<T> + Send,
    goes_on: GoesOn,
) -> Result<T> {
    std::thread::scope(|scope| {
        let (tell, told) = mpsc::channel();
        scope.spawn(move || tell.send(work()).is_ok());
        loop {
            match told.recv_timeout(GLANCE) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) => goes_on().inspect_err(|_| stop.set())?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::internal("an audit's thread has gone"));
                }
            }
        }
    })
}

/// Until the next [`snapshot::unlock`].
fn rename(client: &mut Client, name: &str) -> Result<()> {
    client.execute(&format!("SET application_name = {}", literal(name)))
}

impl Drop for Auditor<'_> {
    /// A backend that waits for a lock doesn't notice that its client has gone, and keeps its slot.
    fn drop(&mut self) {
        if self.stop.check().is_ok() {
            return;
        }
        let (address, stop, began) = (&self.plan.address, Stop::default(), Instant::now());
        let end = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
             WHERE application_name = {} AND usename = current_user",
            literal(&self.name)
        );
        let work = || Client::connect(address, Purpose::Queries, &stop)?.execute(&end);
        let goes_on = || match began.elapsed() > FAREWELL {
            true => Err(Error::unavailable("the server didn't answer in time")),
            false => Ok(()),
        };
        if let Err(error) = watch(&stop, work, &goes_on) {
            tracing::warn!(%error, "could not end the connections of a comparison");
        }
    }
}

impl Auditor<'_> {
    /// Refuses a query's rows that the slot's changes don't lead on from, as after a rewrite that has yet to be noticed.
    fn check_leads_on(
        &self,
        selection: &str,
        facts: &Facts,
        position: Lsn,
        confirmed: Lsn,
    ) -> Result<(), String> {
        let feed = self.state.feeds.iter().find(|it| *it.selection == *selection);
        match feed.filter(|it| it.phase == Phase::Following && it.facts.as_deref() == Some(facts)) {
            None => Err("its table was altered since its last checkpoint".into()),
            Some(it) if position < it.from.max(confirmed) => Err("it is behind its slot".into()),
            Some(_) => Ok(()),
        }
    }

    fn replay(&mut self, mut stream: Stream, until: Lsn, from: &[Lsn], visit: Visit) -> Result<()> {
        let oids =
            self.tables.iter().enumerate().filter_map(|(at, it)| Some((it.as_ref().ok()?.oid, at)));
        let (readers, mut described) = (oids.into_group_map(), HashMap::new());
        let mut decoders: HashMap<usize, (Decoder, Layout)> = HashMap::new();
        let flush = |visit: Visit,
                     table: usize,
                     (decoder, layout): &mut (Decoder, Layout),
                     then: Option<Change>| {
            let edits = decoder.take()?.map(|it| Change::Edits(it.0));
            edits.into_iter().chain(then).try_for_each(|it| visit(table, layout, it))
        };
        let mut commit = None;
        loop {
            (self.goes_on)()?;
            let (oids, change) = match stream.next()? {
                None => {
                    stream.report(Lsn::default()).and_then(|()| stream.fill(GLANCE))?;
                    continue;
                }
                Some(Message::Keepalive(at)) if commit.is_none() && at >= until => break,
                Some(Message::Begin(at)) if at >= until => break,
                Some(Message::Change(kind, oid, body)) => (vec![oid], Some((kind, body))),
                Some(Message::Truncate(oids)) => (oids, None),
                Some(other) => {
                    match other {
                        Message::Begin(at) => commit = Some(at),
                        Message::Commit(..) => commit = None,
                        Message::Relation(oid, columns) => drop(described.insert(oid, columns)),
                        _ => {}
                    }
                    continue;
                }
            };
            let commit = commit.ok_or_else(malformed)?;
            let tables = oids.iter().filter_map(|it| readers.get(it)).flatten().copied();
            for table in tables.filter(|it| commit >= from[*it]) {
                let Ok(facts) = &self.tables[table] else { continue };
                let own = decoders
                    .entry(table)
                    .or_insert_with(|| (Decoder::new(facts.clone()), facts.layout()));
                let Some((kind, body)) = change else {
                    flush(&mut *visit, table, own, Some(Change::Truncated(commit.after())))?;
                    continue;
                };
                if !described.get(&facts.oid).is_some_and(|it| fits(facts, it))
                    || !own.0.push(kind, body, commit)?
                {
                    self.tables[table] = Err("it was altered since its last commit".into());
                } else if own.0.is_full() {
                    flush(&mut *visit, table, own, None)?;
                }
            }
        }
        decoders.iter_mut().try_for_each(|(table, own)| flush(&mut *visit, *table, own, None))
    }
}

impl Audit for Auditor<'_> {
    fn catch_up(&mut self, tables: &[(usize, String, u64)], visit: Visit) -> Result<()> {
        let (sender, slot, confirmed) =
            self.held.take().ok_or_else(|| Error::internal("an audit is over"))?;
        let (plan, who, stop) = (&self.plan, &self.name, &self.stop);
        let known = survey::known(&self.plan, &self.state.feeds);
        let take = move || {
            let mut snapshot = Snapshot::take(plan, who, 1, stop)?;
            rename(&mut snapshot.clients[0], who)?;
            let findings = Survey::take(&mut snapshot.clients[0], plan, &known, None)?.findings();
            Ok((snapshot, findings))
        };
        let (snapshot, findings) = watch(stop, take, self.goes_on)?;
        let facts =
            |(selection, name, position): &(usize, String, u64)| -> Result<Arc<Facts>, String> {
                let finding = findings.get(&(*selection, name.as_str().into()));
                let facts = finding
                    .ok_or("Postgres no longer has it")?
                    .clone()
                    .map_err(|it| it.to_string())?;
                if let Some(own) = &self.queried[*selection] {
                    self.check_leads_on(own, &facts, Lsn(*position), confirmed)?;
                }
                Ok(facts)
            };
        self.tables = tables.iter().map(facts).collect();
        let from = tables.iter().map(|it| Lsn(it.2)).collect_vec();
        let start = from.iter().copied().min().unwrap_or(snapshot.at).max(confirmed);
        let (publication, silence) =
            (&self.anchor.publication, self.plan.options.silence_timeout());
        let stream = Stream::start(sender, &slot, publication, start, silence)?;
        let until = self.snapshot.insert(snapshot).at;
        self.replay(stream, until, &from, visit)
    }

    fn position(&self) -> String {
        self.snapshot.as_ref().map(|it| it.at.to_string()).unwrap_or_default()
    }

    fn layout(&self, table: usize) -> Result<Layout, String> {
        self.tables[table].clone().map(|it| it.layout())
    }

    fn scan(
        &mut self,
        table: usize,
        visit: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let (Ok(facts), Some(snapshot)) = (&self.tables[table], &mut self.snapshot) else {
            return Err(Error::internal("a table that can't be compared was scanned"));
        };
        let (client, who, goes_on) = (&mut snapshot.clients[0], &self.name, self.goes_on);
        let lock = || rename(client, who).and_then(|()| snapshot::lock(client, facts));
        let is_whole = match watch(&self.stop, lock, goes_on) {
            Ok(true) => snapshot::copy(client, facts, "true", |rows, _| {
                goes_on().and_then(|()| visit(rows)).map(|()| true)
            }),
            other => other,
        };
        // To unlock, the rest of the table would have to be read.
        if is_whole.as_ref().is_err_and(|it| it.kind() == ErrorKind::Closed) {
            return is_whole.map(drop);
        }
        match snapshot::unlock(client).and(is_whole)? {
            true => Ok(()),
            false => Err(Error::failed("it was altered while it was being compared")),
        }
    }
}
