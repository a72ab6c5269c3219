//! What a feed hands its messages to.

use std::sync::Arc;
use std::time::Duration;

use freshet_core::retry::retry;
use freshet_core::time::{self, Clock, Micros};
use freshet_core::{Error, ErrorKind, Result};
use freshet_log::{MAX_BATCH_BYTES, RecordsBuilder};
use freshet_streams::fact;
use futures::{FutureExt, Stream, StreamExt};
use tokio::time::{Instant, timeout, timeout_at};

use super::queue::{Content, Part, Queue};
use super::task::Run;
use super::{Keeping, Message};
use crate::shelved::{self, FORMAT};

const PART_BYTES: usize = 512 << 10;
/// How long a feed waits for a message before it gets to look after its connection.
const LULL: Duration = Duration::from_secs(1);
/// How long messages wait for more to share their write to the spool. Once there are a few, they wait only while
/// more keep coming, since the server may be holding the rest back until those are acknowledged.
const LINGER: Duration = Duration::from_millis(20);
const A_FEW: i64 = 8;
/// What a part takes beside its records.
const PART_OVERHEAD: u64 = 128;

pub struct Intake {
    pub(super) run: Arc<Run>,
    pub(super) queue: Arc<Queue>,
    records: RecordsBuilder,
    content: Content,
    cursor: Option<Arc<str>>,
    heard_at: Option<Micros>,
    pub(super) is_connected: bool,
    /// Why it could not spool. Its cursor is then ahead of its messages, so only a new run can go on.
    failure: Option<Error>,
    /// The feed has got somewhere since this was last cleared.
    pub(super) has_got_on: bool,
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the run has ended")
}

impl Intake {
    pub(super) fn new(run: Arc<Run>, queue: Arc<Queue>, cursor: Option<Arc<str>>) -> Self {
        let heard_at = queue.state.lock().place.heard_at;
        Self {
            run,
            queue,
            records: Default::default(),
            content: Default::default(),
            cursor,
            heard_at,
            is_connected: false,
            failure: None,
            has_got_on: false,
        }
    }

    pub fn lane(&self) -> Arc<str> {
        self.queue.name.clone()
    }

    /// Set if a pipeline reads, and not a query: its identity, which a reset renews.
    pub fn life(&self) -> Option<uuid::Uuid> {
        self.run.life
    }

    /// Whether it reads on after it has caught up.
    pub fn follows(&self) -> bool {
        self.run.follows
    }

    /// A name for the server to know this reader by. A pipeline's stays the same.
    pub async fn identity(&self) -> Result<String> {
        shelved::identity(self.run.shelf.as_deref()).await
    }

    /// Where to go on from.
    pub fn cursor(&self) -> Option<Arc<str>> {
        self.cursor.clone()
    }

    /// The cursor of a session, as `read` makes it out. That outlasts a reset, unless it is damaged.
    pub fn session<T>(&self, read: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        match self.cursor.as_deref().map(read).transpose() {
            // The pipeline has yet to hear its server since the reset.
            Err(error) if self.heard_at.is_none() => {
                tracing::warn!(%error, "forgetting the session of {}", self.run.feed.describe());
                Ok(None)
            }
            other => other,
        }
    }

    /// After the messages that have been pushed.
    pub fn move_to(&mut self, cursor: &str) {
        if self.cursor.as_deref() != Some(cursor) {
            self.cursor = Some(cursor.into());
            self.content.cursor = self.cursor.clone();
        }
    }

    /// It is subscribed. Unless it `has_resumed` where it was, that leaves a gap.
    pub async fn connected(&mut self, has_resumed: bool) -> Result<()> {
        if !has_resumed {
            self.missed().await?;
        }
        (self.heard_at, self.is_connected) = (Some(Clock::system().now()), true);
        self.queue.change(|it| {
            (it.has_connected, it.place.heard_at) = (true, it.place.heard_at.or(self.heard_at))
        });
        Ok(())
    }

    /// Leaves the server alone for as long as it has asked. It has been reached, so a pipeline that is starting goes
    /// on, and can be stopped meanwhile.
    pub async fn pause(&self, error: &Error, delay: Duration) {
        self.queue.change(|it| (it.has_connected, it.is_caught_up) = (true, false));
        let what = self.run.feed.describe();
        tracing::warn!(%error, ?delay, "could not read {what}; the server asks for a pause");
        tokio::time::sleep(delay).await;
    }

    /// The server has kept nothing since it was last heard.
    pub async fn missed(&mut self) -> Result<()> {
        if let Some(since) = self.heard_at {
            let (since, now) = (time::display(since), time::display(Clock::system().now()));
            self.content.gaps.push(format!("what was sent between {since}Z and {now}Z may be lost, since the server didn't keep it"));
        }
        self.flush().await
    }

    /// Messages have been lost. Where the server should have kept them, that follows `on_gap`.
    pub fn gap(&mut self, what: String) -> Result<()> {
        self.run.feed.keeping().check_gap(&what)?;
        self.content.gaps.push(what);
        Ok(())
    }

    pub fn push(&mut self, message: Message) {
        let Message { address, id, key, mut value, time, headers, mut flaw } = message;
        if let Some(whole) = value.filter(|it| it.len() > MAX_BATCH_BYTES) {
            (value, flaw) = (Some(&whole[..PART_BYTES]), Some("the message is larger than 16MiB"));
        }
        let facts = [(fact::ADDRESS, Some(address)), (fact::ID, id), (fact::FLAW, flaw)];
        let facts = facts.into_iter().filter_map(|(name, it)| Some((name, Some(it?.as_bytes()))));
        let time = time.unwrap_or_else(|| Clock::system().now() / 1000);
        self.records.push(
            self.content.count,
            time,
            key,
            value,
            &Vec::from_iter(facts.chain(headers.iter().copied())),
        );
        self.content.count += 1;
    }

    /// Does as [`Self::collect`], and then flushes.
    pub async fn gather<T>(
        &mut self,
        items: &mut (impl Stream<Item = T> + Unpin + Send),
        take: impl FnMut(&mut Self, T) -> Result<()> + Send,
    ) -> Result<usize> {
        let count = self.collect(items, take).await;
        self.flush().await.and(count)
    }

    /// Waits a moment for items, and has `take` make messages of them and of those right behind. Gives how many
    /// items came. Even after an error, those messages are yet to be flushed.
    pub async fn collect<T>(
        &mut self,
        items: &mut (impl Stream<Item = T> + Unpin + Send),
        mut take: impl FnMut(&mut Self, T) -> Result<()> + Send,
    ) -> Result<usize> {
        let first = self
            .run
            .stop
            .run_until_cancelled(timeout(LULL, items.next()))
            .await
            .ok_or_else(closed)?;
        let (mut next, mut count, deadline) = (first.ok(), 0, Instant::now() + LINGER);
        while let Some(item) = next {
            take(self, item.ok_or_else(|| Error::unavailable("the connection has ended"))?)?;
            count += 1;
            next = match self.content.count {
                _ if self.records.size() >= PART_BYTES || Instant::now() > deadline => None,
                held if held == 0 || self.run.spool().is_none() => {
                    tokio::task::unconstrained(items.next()).now_or_never()
                }
                ..A_FEW => timeout_at(deadline, items.next()).await.ok(),
                _ => timeout(Duration::from_millis(1), items.next()).await.ok(),
            };
        }
        Ok(count)
    }

    /// Gives the pipeline what has been pushed, once it is spooled. Without room, that waits or leaves a gap.
    pub async fn flush(&mut self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let Content { count, gaps, cursor, .. } = &self.content;
        if *count > 0 || !gaps.is_empty() || cursor.is_some() {
            self.hand_over().await
        } else {
            Ok(())
        }
    }

    /// The server has no more for now. This ends a read that doesn't follow.
    pub async fn caught_up(&mut self) -> Result<()> {
        self.flush().await?;
        (self.has_got_on, self.heard_at) = (true, Some(Clock::system().now()));
        self.queue.change(|it| it.is_caught_up = true);
        if self.run.follows { Ok(()) } else { Err(closed()) }
    }

    pub(super) async fn end(&mut self) -> Result<()> {
        self.content.is_last = true;
        self.hand_over().await
    }

    fn has_room(&self) -> bool {
        match self.run.spool() {
            Some(spool) => spool.has_room(self.run.max_spool_bytes),
            None => self.queue.state.lock().held_bytes < self.run.lane_memory(),
        }
    }

    /// For a feed that forgets, but can wait before it asks for more.
    pub async fn wait_for_room(&mut self) -> Result<()> {
        while !self.has_room() {
            self.run
                .stop
                .run_until_cancelled(self.queue.has_room.notified())
                .await
                .ok_or_else(closed)?;
        }
        Ok(())
    }

    async fn hand_over(&mut self) -> Result<()> {
        let (run, records) = (self.run.clone(), std::mem::take(&mut self.records).finish());
        let mut content = Content {
            format: FORMAT,
            records: records.into(),
            heard_at: Clock::system().now(),
            ..std::mem::take(&mut self.content)
        };
        let awaits = run.feed.keeping() == Keeping::AwaitsAcknowledgement;
        // Until it is connected the pipeline hasn't started, and so makes no room.
        if content.count > 0 && self.is_connected && !self.has_room() {
            if run.feed.keeping() == Keeping::Forgets {
                self.queue.change(|it| it.dropped += content.count.unsigned_abs());
                self.content =
                    Content { gaps: content.gaps, cursor: content.cursor, ..Content::default() };
                return Ok(());
            }
            self.wait_for_room().await?;
        }
        self.has_got_on |= if awaits { content.count > 0 } else { content.cursor.is_some() };
        let mut spooled = None;
        if let Some(spool) = run.spool() {
            let session =
                std::mem::replace(&mut content.cursor, self.cursor.clone().filter(|_| !awaits))
                    .filter(|_| awaits);
            let put = retry("spool messages", || spool.put(&content, session.as_deref())).await;
            spooled = Some(put.inspect_err(|it| self.failure = Some(it.clone()))?);
        }
        self.heard_at = self.heard_at.max(self.is_connected.then_some(content.heard_at));

        let bytes = content.records.len() as u64 + PART_OVERHEAD;
        self.queue.change(|state| {
            let is_held = spooled.is_none() || state.held_bytes < run.lane_memory();
            state.push(Part { content: is_held.then_some(content), spooled, bytes });
        });
        run.tell(Ok(self.queue.partition()));
        Ok(())
    }
}
