//! The task that keeps a copy current. Rows are converted before readers are locked out, and a snapshot is gathered apart.

use std::convert::Infallible;
use std::sync::Arc;

use backon::BackoffBuilder;
use parking_lot::RwLock;
use reqwest::Method;
use tokio::sync::watch;

use crate::client::backoff;
use crate::events::{Data, Events};
use crate::view::Status;
use crate::{Change, Client, Error, Result, Rows, ViewBuilder, archive};

pub(crate) struct Follower<T> {
    pub wanted: ViewBuilder<T>,
    pub rows: Arc<RwLock<Rows<T>>>,
    pub status: watch::Sender<Status>,
}

impl<T: Send + Sync + 'static> Follower<T> {
    pub async fn run(self: Arc<Self>) {
        let own = self.clone();
        if let Err(error) = tokio::task::spawn_blocking(move || own.begin())
            .await
            .unwrap_or_else(|it| Err(Error::new(it)))
        {
            return self.status.send_modify(|it| it.error = Some(error));
        }
        let mut failures = 0;
        loop {
            let Err(error) = self.listen().await;
            let may_pass = error.may_pass();
            self.status.send_modify(|it| {
                failures = if it.error.replace(error).is_none() { 0 } else { failures + 1 };
                it.is_current = false;
            });
            let Some(delay) =
                backoff().without_max_times().build().nth(failures.min(8)).filter(|_| may_pass)
            else {
                return;
            };
            tokio::time::sleep(delay).await;
        }
    }

    fn begin(&self) -> Result<()> {
        let Some(fetch) = &self.wanted.archive else { return Ok(()) };
        if !self.wanted.conditions.is_empty() {
            return Err(Error::new("a copy that has a filter can't begin with an archive"));
        }
        let rows =
            archive::load((fetch, &self.wanted.name), &self.rows.read(), &self.wanted.convert)?;
        self.replace(rows);
        self.status.send_modify(|it| it.is_ready = true);
        Ok(())
    }

    fn tell(&self, changes: &[Change<T>]) {
        self.wanted.callbacks.iter().filter(|_| !changes.is_empty()).for_each(|it| it(changes));
    }

    fn replace(&self, new: Rows<T>) {
        let changes = if self.wanted.callbacks.is_empty() {
            Vec::new()
        } else {
            new.since(&self.rows.read())
        };
        let old = std::mem::replace(&mut *self.rows.write(), new);
        drop(old);
        self.tell(&changes);
    }

    async fn listen(&self) -> Result<Infallible> {
        let ViewBuilder { client, name, conditions, silence_timeout, .. } = &self.wanted;
        let request = client.request(Method::GET, &["views", name, "changes"]).query(conditions);
        let request =
            self.rows.read().position.iter().fold(request, |it, id| it.header("last-event-id", id));
        let response = tokio::time::timeout(*silence_timeout, Client::send(request))
            .await
            .map_err(|_| Error::of_the_network("the server doesn't answer"))??;
        let (mut events, mut next) = (Events::new(response, *silence_timeout), None);
        loop {
            match events.next().await? {
                ("error", problem) => return Err(serde_json::from_str(problem)?),
                (name @ ("snapshot" | "ready" | "changes" | "heartbeat"), data) => {
                    self.take(name, serde_json::from_str(data)?, &mut next)?
                }
                _ => {}
            }
        }
    }

    /// `next` is the snapshot that is coming.
    fn take(&self, name: &str, data: Data, next: &mut Option<Rows<T>>) -> Result<()> {
        let (convert, texts) = (&*self.wanted.convert, data.rows.iter().map(|it| it.get()));
        if data.first {
            *next = Some(self.rows.read().emptied(data.columns, data.key));
        }
        match (name, next.take()) {
            ("snapshot", Some(mut rows)) => {
                let edits = rows.edits(texts, convert, Some(&self.rows.read()))?;
                rows.apply(edits, false)?;
                *next = Some(rows);
            }
            ("ready", Some(mut rows)) => {
                rows.position = data.position;
                self.replace(rows);
            }
            _ if data.position.is_some() => {
                let edits = self.rows.read().edits(texts, convert, None)?;
                let mut rows = self.rows.write();
                rows.position = data.position;
                let changes = rows.apply(edits, !self.wanted.callbacks.is_empty())?;
                drop(rows);
                self.tell(&changes);
            }
            _ => {}
        }
        if let Some(is_stale) = data.stale {
            self.status.send_modify(|it| {
                *it = Status {
                    is_ready: it.is_ready || name == "ready",
                    is_current: !is_stale,
                    error: None,
                }
            });
        }
        Ok(())
    }
}
