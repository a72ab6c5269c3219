//! The parcels of one run, and the task that sends them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use bytes::Bytes;
use freshet_core::sink::{Backlog, Changes, Shelf, Stamp};
use freshet_core::{Error, Result};
use freshet_log::Records;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Limits;
use super::delivery::{Refusal, Sender, batch_length};
use super::ledger::{END, Ledger, PARCELS, Work, mark};
use crate::shelved::{Tenure, seal, unseal};

/// Parcels past this are only on the shelf.
const MEMORY: u64 = 32 << 20;
/// What may be unsent before a pipeline that doesn't spool waits for a slow target.
pub const MAX_BEHIND: u64 = 128 << 20;
const MAX_PARCELS: usize = 200_000;
/// How much of a slow target's work a crash may repeat.
const MARK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Parcel {
    pub name: String,
    pub bytes: u64,
    /// `None` if they are only on the shelf.
    letters: Mutex<Option<Bytes>>,
    pub is_sent: AtomicBool,
}

pub struct Courier {
    shelf: Arc<dyn Shelf>,
    /// What its parcels' names end in.
    run: String,
    tenure: Tenure,
    /// Set if the pipeline goes on while the target is down.
    max_spool_bytes: Option<u64>,
    state: Mutex<State>,
    has_work: Notify,
}

#[derive(Default)]
struct State {
    packed: u64,
    /// Those that wait for their commit.
    staged: BTreeMap<String, Arc<Parcel>>,
    /// Those that are released and unsent, the first being under way.
    queue: VecDeque<Arc<Parcel>>,
    bytes: Amounts,
    /// Commits that the task has yet to hear of.
    commits: Vec<(Stamp, Work)>,
    /// That of this run's last commit.
    stamp: Option<Stamp>,
    refused: Vec<(String, Vec<Refusal>)>,
    is_idle: bool,
    is_down: bool,
    failure: Option<Error>,
}

#[derive(Default)]
struct Amounts {
    held: u64,
    staged: u64,
    queued: u64,
}

impl State {
    fn release(&mut self, parcel: Arc<Parcel>) {
        (self.bytes.queued, self.is_idle) = (self.bytes.queued + parcel.bytes, false);
        self.queue.push_back(parcel);
    }
}

impl Courier {
    pub fn new(
        shelf: Arc<dyn Shelf>,
        tenure: Tenure,
        unsent: Vec<(String, u64)>,
        max_spool_bytes: Option<u64>,
    ) -> Self {
        let mut state = State::default();
        for (name, bytes) in unsent {
            state.release(Arc::new(Parcel {
                name,
                bytes,
                letters: None.into(),
                is_sent: false.into(),
            }));
        }
        let run = format!("{:016x}", uuid::Uuid::new_v4().as_u64_pair().1);
        Self { shelf, run, tenure, max_spool_bytes, state: state.into(), has_work: Notify::new() }
    }

    /// Takes packed letters, to be sent `at_once` or after their commit. True if memory has no room for them.
    pub fn take(&self, letters: Bytes, at_once: bool) -> (Arc<Parcel>, bool) {
        let (mut state, (epoch, run), bytes) =
            (self.state.lock(), (self.tenure.epoch, &self.run), letters.len() as u64);
        (state.packed, state.bytes.held) = (state.packed + 1, state.bytes.held + bytes);
        let name = format!("{epoch:014}-{:012}-{run}", state.packed);
        let parcel =
            Arc::new(Parcel { name, bytes, letters: Some(letters).into(), is_sent: false.into() });
        if at_once {
            state.release(parcel.clone());
            self.has_work.notify_one();
        } else {
            state.bytes.staged += bytes;
            state.staged.insert(parcel.name.clone(), parcel.clone());
        }
        (parcel, state.bytes.held > MEMORY)
    }

    /// Puts a parcel on the shelf, unless it has been sent.
    pub async fn store(&self, parcel: &Parcel) -> Result<bool> {
        let Some(letters) = parcel.letters.lock().clone() else { return Ok(false) };
        seal(&*self.shelf, &format!("{PARCELS}/{}", parcel.name), &[&letters]).await.map(|()| true)
    }

    /// Frees its memory.
    pub fn forget(&self, parcel: &Parcel) {
        if parcel.letters.lock().take().is_some() {
            self.state.lock().bytes.held -= parcel.bytes;
        }
    }

    pub fn committed(&self, stamp: Stamp, work: Work) {
        let mut state = self.state.lock();
        for (name, _) in &work.parcels {
            if let Some(parcel) = state.staged.remove(name) {
                state.bytes.staged -= parcel.bytes;
                state.release(parcel);
            }
        }
        state.commits.push((stamp, work));
        (state.stamp, state.is_idle) = (Some(stamp), false);
        self.has_work.notify_one();
    }

    /// Whether this run's last commit had that stamp, and no other run has begun since.
    pub async fn is_at(&self, stamp: Option<Stamp>) -> Result<bool> {
        let is_own = stamp.is_some() && self.state.lock().stamp == stamp;
        Ok(is_own && self.tenure.latest().await? == Some(self.tenure.epoch))
    }

    /// So much is staged that the target should begin on it, rather than wait for the interval.
    pub fn wants_commit(&self) -> bool {
        let state = self.state.lock();
        state.bytes.staged > MEMORY && state.bytes.queued < MEMORY
    }

    pub fn take_refused(&self) -> Vec<(String, Vec<Refusal>)> {
        std::mem::take(&mut self.state.lock().refused)
    }

    pub fn note_down(&self, is_down: bool) {
        self.state.lock().is_down = is_down;
    }

    pub fn fail(&self, error: Error) {
        self.state.lock().failure = Some(error);
    }

    pub fn backlog(&self) -> Result<Backlog> {
        let state = self.state.lock();
        let State { is_down, is_idle, bytes: Amounts { queued: bytes, .. }, .. } = *state;
        let is_full = self.max_spool_bytes.map_or(is_down || bytes > MAX_BEHIND, |it| bytes > it)
            || state.queue.len() > MAX_PARCELS;
        let has_refused = !state.refused.is_empty();
        state.failure.clone().map_or(
            Ok(Backlog { bytes, is_busy: !is_idle || has_refused, is_full, is_down, has_refused }),
            Err,
        )
    }

    /// Gives the target another try at what it refused in an earlier run, which may have failed for that. A row that
    /// changes could overtake a later one.
    async fn take_up(
        &self,
        refused: Vec<(String, Vec<Refusal>)>,
        ledger: &Ledger,
        sender: &mut Sender,
    ) -> Result<()> {
        for (name, mut refusals) in refused {
            if sender.changes == Changes::Appends {
                for refusal in std::mem::take(&mut refusals) {
                    let packed = refusal.letter();
                    refusals.extend(
                        sender
                            .send(
                                &format!("{name}-again"),
                                &Vec::from_iter(packed.iter().flatten()),
                            )
                            .await?,
                    );
                }
                ledger.keep_refusals(&name, &refusals).await?;
            }
            self.state.lock().refused.extend((!refusals.is_empty()).then_some((name, refusals)));
        }
        Ok(())
    }

    /// Ends only by a failure that won't pass.
    pub async fn work(
        &self,
        mut ledger: Ledger,
        refused: Vec<(String, Vec<Refusal>)>,
        mut sender: Sender,
        limits: Limits,
    ) -> Result<()> {
        self.take_up(refused, &ledger, &mut sender).await?;
        let (mut reached, mut checked_at) = (ledger.mark.clone(), Instant::now());
        loop {
            self.record(&mut ledger, &reached).await?;
            let next = {
                let mut state = self.state.lock();
                state.is_idle = state.queue.is_empty() && state.commits.is_empty();
                state.queue.front().cloned()
            };
            let Some(parcel) = next else {
                self.has_work.notified().await;
                continue;
            };
            if checked_at.elapsed() > MARK_INTERVAL {
                self.tenure.check().await?;
                checked_at = Instant::now();
            }
            self.deliver(&parcel, &mut ledger, &mut sender, limits).await?;
            reached = mark(&parcel.name, END);
            self.forget(&parcel);
            parcel.is_sent.store(true, SeqCst);
            let mut state = self.state.lock();
            state.queue.pop_front();
            state.bytes.queued -= parcel.bytes;
        }
    }

    async fn record(&self, ledger: &mut Ledger, reached: &str) -> Result<()> {
        let commits = std::mem::take(&mut self.state.lock().commits);
        commits.iter().for_each(|(stamp, work)| ledger.note(stamp.name(), work));
        ledger.advance(reached).await
    }

    async fn deliver(
        &self,
        parcel: &Parcel,
        ledger: &mut Ledger,
        sender: &mut Sender,
        limits: Limits,
    ) -> Result<()> {
        let (name, held) = (&parcel.name, parcel.letters.lock().clone());
        let records = Records::packed(match held {
            Some(letters) => letters,
            None => match unseal(&*self.shelf, &format!("{PARCELS}/{name}")).await {
                Err(_) if ledger.is_sent_elsewhere(name).await? => return Ok(()),
                letters => letters?,
            },
        });
        let letters = records.iter().collect::<Result<Vec<_>, _>>()?;
        let resumed =
            ledger.mark.strip_prefix(name).and_then(|it| it.strip_prefix('-')?.parse().ok());
        let (mut next, mut marked_at) = (resumed.unwrap_or(0), Instant::now());
        while next < letters.len() {
            let (first, length) = (mark(name, next), batch_length(&letters[next..], limits));
            let refusals = sender.send(name, &letters[next..next + length]).await?;
            next += length;
            if !refusals.is_empty() {
                ledger.keep_refusals(&first, &refusals).await?;
            }
            if !refusals.is_empty() || marked_at.elapsed() > MARK_INTERVAL {
                self.record(ledger, &mark(name, next)).await?;
                self.tenure.check().await?;
                marked_at = Instant::now();
            }
            self.state.lock().refused.extend((!refusals.is_empty()).then_some((first, refusals)));
        }
        Ok(())
    }
}
