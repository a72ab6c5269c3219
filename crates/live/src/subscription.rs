//! One client's events: a snapshot unless it can resume, and then each change.
//!
//! A subscriber has no queue. It reads the view's journal from its own position, so a slow one holds up nobody, and one that
//! is behind gets many steps at once.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use arrow::array::RecordBatch;
use freshet_core::options::{Period, Size};
use freshet_core::{Cause, Error, Result};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{Filter, Layout, News, Position, Scan, Snapshot, Step, View};

/// How much of the journal one write has.
const WRITE_BYTES: usize = 128 << 10;
/// A larger step is sent in parts, as a snapshot is, so that no client holds a copy of it.
const WHOLE_BYTES: usize = 256 << 10;
/// A client that takes nothing for so long is dropped.
const MAX_STALL: Duration = Duration::from_secs(60);
const STALL_CHECK: Duration = Duration::from_millis(250);
/// The pause after a write, for each of the view's clients, so that all together can't take the writer's processor.
const PACE: Duration = Duration::from_micros(40);
/// A view that has just been restored is given so long to catch up, before a client's copy would go back in time.
const CATCH_UP: Duration = Duration::from_secs(2);

pub enum Event<'a> {
    /// The first comes also if there are no rows.
    Snapshot {
        layout: &'a Layout,
        rows: RecordBatch,
        is_first: bool,
    },
    /// The client's copy is now that of this position.
    Ready {
        layout: &'a Layout,
        position: Position,
        is_stale: bool,
    },
    Changes(Vec<Arc<Step>>),
    /// Some changes of a large step, with the column `_op`. No other event comes until its last.
    Part {
        to: Position,
        rows: RecordBatch,
        is_first: bool,
        is_last: bool,
    },
    /// Without a position while the view loads.
    Heartbeat {
        position: Option<Position>,
        is_stale: bool,
    },
}

pub struct Subscription {
    view: Arc<View>,
    conditions: Vec<(String, String)>,
    position: Option<Position>,
    /// The end of the journal, as far as the client has it.
    end: usize,
    /// One that resumes is behind from the start, which is no sign that it is slow.
    began_at: usize,
}

impl View {
    pub fn subscribe(
        self: &Arc<Self>,
        conditions: Vec<(String, String)>,
        position: Option<Position>,
    ) -> Result<Subscription> {
        let layout = self.snapshot().map(|it| it.layout().clone()).or(self.layout());
        layout.map_or(Ok(()), |it| Filter::parse(&it, &conditions).map(drop))?;
        let (others, limit) = (self.clients.fetch_add(1, SeqCst), self.limits.load().max_clients);
        let end = self.history.lock().journal.end;
        let own = Subscription { view: self.clone(), conditions, position, end, began_at: end };
        match others < limit {
            true => Ok(own),
            false => Err(Error::unavailable(format!(
                "the view {} has its `max_clients` of {limit}",
                self.name
            ))
            .because(Cause::Overloaded)),
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.view.clients.fetch_sub(1, SeqCst);
    }
}

impl Subscription {
    /// Sends events until the receiver has gone. If it is dropped for being slow, the cause is `TimedOut`.
    pub async fn pump<T>(
        mut self,
        mut encode: impl FnMut(Event) -> Result<T>,
        out: &mpsc::Sender<T>,
    ) -> Result<()> {
        tokio::select! {
            ended = self.run(&mut encode, out) => ended,
            () = out.closed() => Ok(()),
        }
    }

    async fn run<T>(
        &mut self,
        encode: &mut impl FnMut(Event) -> Result<T>,
        out: &mpsc::Sender<T>,
    ) -> Result<()> {
        let view = self.view.clone();
        let (mut changed, interval) =
            (view.changed.subscribe(), || view.limits.load().heartbeat_interval);
        let (mut filter, mut was_stale, mut beat_at) = (None, true, Instant::now() + interval());
        loop {
            let news = view.since(self.position, WRITE_BYTES)?;
            let layout = match &news {
                News::Loading => None,
                News::Nothing(shown) | News::Snapshot(shown) => Some(shown.layout()),
                News::Steps(steps) => steps.first().map(|it| &it.layout),
            };
            if let Some(mut layout) =
                layout.filter(|_| filter.is_none() || matches!(news, News::Snapshot(_))).cloned()
            {
                let (began, mut is_behind) = (Instant::now(), matches!(news, News::Steps(_)));
                if let News::Snapshot(_) = news {
                    drop(news);
                    let Some(shown) = self.fresh_snapshot().await? else { continue };
                    layout = shown.layout().clone();
                    self.send_snapshot(shown, encode, out).await?;
                    is_behind = self.lag() > 0 && began.elapsed() > view.limits.load().stale_after;
                }
                (filter, was_stale) =
                    (Some(Filter::parse(&layout, &self.conditions)?), is_behind || view.is_stale());
                let position = self.position.unwrap_or_default();
                self.send(
                    encode(Event::Ready { layout: &layout, position, is_stale: was_stale })?,
                    out,
                )
                .await?;
                continue;
            }
            let mut is_idle = true;
            if let (News::Steps(mut steps), Some(filter)) = (news, &filter) {
                (self.position, self.end) =
                    steps.last().map_or((self.position, self.end), |it| (Some(it.to), it.end));
                let large = steps.pop_if(|it| it.size > WHOLE_BYTES);
                let own = Vec::from_iter(steps.iter().filter_map(|it| it.filtered(filter)));
                drop(steps);
                if !own.is_empty() {
                    self.send(encode(Event::Changes(own))?, out).await?;
                }
                if let Some(step) = large {
                    self.send_parts((&step, filter), encode, out).await?;
                }
                is_idle = self.lag() == 0;
                match PACE * view.clients.load(SeqCst) as u32 {
                    pause if is_idle && pause >= Duration::from_millis(1) => sleep(pause).await,
                    _ => tokio::task::coop::consume_budget().await,
                }
            }
            // A client hears that the view is current only once its own copy is.
            let is_stale = view.is_stale() || (was_stale && (filter.is_none() || !is_idle));
            if Instant::now() >= beat_at || is_stale != was_stale {
                (was_stale, beat_at) = (is_stale, Instant::now() + interval());
                self.send(
                    encode(Event::Heartbeat {
                        position: self.position.filter(|_| filter.is_some()),
                        is_stale,
                    })?,
                    out,
                )
                .await?;
            }
            if is_idle {
                _ = timeout_at(beat_at, changed.changed()).await;
            }
        }
    }

    async fn fresh_snapshot(&self) -> Result<Option<Arc<Snapshot>>> {
        let view = &self.view;
        let is_catching_up = || view.is_stale() && view.history.lock().run.is_some();
        if self.position.is_some() {
            _ = timeout(CATCH_UP, view.until(|| Ok((!is_catching_up()).then_some(())))).await;
        }
        Ok(view.snapshot())
    }

    async fn send_snapshot<T>(
        &mut self,
        shown: Arc<Snapshot>,
        encode: &mut impl FnMut(Event) -> Result<T>,
        out: &mpsc::Sender<T>,
    ) -> Result<()> {
        let (layout, mut is_first) = (shown.layout().clone(), true);
        (self.position, self.end) = (Some(shown.position), self.view.history.lock().journal.end);
        let mut scan = Scan::new(shown, Filter::parse(&layout, &self.conditions)?);
        while is_first || !scan.is_done() {
            let rows = scan.rows(usize::MAX);
            if is_first || !rows.is_empty() {
                let event = Event::Snapshot {
                    layout: &layout,
                    rows: layout.decode(rows.iter())?,
                    is_first: std::mem::take(&mut is_first),
                };
                self.send(encode(event)?, out).await?;
            }
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn send_parts<T>(
        &mut self,
        (step, filter): (&Step, &Filter),
        encode: &mut impl FnMut(Event) -> Result<T>,
        out: &mpsc::Sender<T>,
    ) -> Result<()> {
        let (layout, mut held, mut is_first) = (&step.layout, None, true);
        let mut part = |rows, is_last| {
            encode(Event::Part {
                to: step.to,
                rows,
                is_first: std::mem::take(&mut is_first),
                is_last,
            })
        };
        for rows in layout.changes_among(&step.delta, filter) {
            if let Some(rows) =
                Some(rows?).filter(|it| it.num_rows() > 0).and_then(|it| held.replace(it))
            {
                self.send(part(rows, false)?, out).await?;
            }
            tokio::task::yield_now().await;
        }
        let Some(rows) = held else { return Ok(()) };
        self.send(part(rows, true)?, out).await
    }

    fn lag(&self) -> usize {
        self.view.history.lock().journal.end.wrapping_sub(self.end)
    }

    async fn send<T>(&mut self, item: T, out: &mpsc::Sender<T>) -> Result<()> {
        let began = Instant::now();
        loop {
            if let Ok(room) = timeout(STALL_CHECK, out.reserve()).await {
                room.into_iter().zip([item]).for_each(|(room, item)| room.send(item));
                return Ok(());
            }
            let (lag, limit) = (
                self.lag().saturating_sub(self.began_at.saturating_sub(self.end)),
                self.view.limits.load().client_buffer,
            );
            let why = match () {
                () if lag > limit => {
                    format!("has fallen behind by its `client_buffer` of {}", Size(limit as u64))
                }
                () if began.elapsed() > MAX_STALL => {
                    format!("has taken nothing for {}", Period(MAX_STALL))
                }
                () => continue,
            };
            self.view.dropped_clients.fetch_add(1, SeqCst);
            return Err(Error::unavailable(format!(
                "a subscriber of {} {why}, and is dropped",
                self.view.name
            ))
            .because(Cause::TimedOut));
        }
    }
}
