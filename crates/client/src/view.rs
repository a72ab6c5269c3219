//! A local copy of a view.

use std::hash::Hash;
use std::marker::PhantomData;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::archive::Fetch;
use crate::copy::Convert;
use crate::follow::Follower;
use crate::index::{Entries, Hashed, Ordered};
use crate::{Change, Client, Error, Index, Result, Rows, Sorted};

pub(crate) type Callback<T> = dyn Fn(&[Change<T>]) + Send + Sync;

/// Says what a copy has, before it starts.
pub struct ViewBuilder<T> {
    pub(crate) client: Client,
    pub(crate) name: String,
    pub(crate) convert: Box<Convert<T>>,
    pub(crate) conditions: Vec<(String, String)>,
    pub(crate) callbacks: Vec<Box<Callback<T>>>,
    pub(crate) archive: Option<Box<Fetch>>,
    pub(crate) silence_timeout: Duration,
    indexes: Vec<Box<dyn Entries<T>>>,
}

#[derive(Clone, Default)]
pub(crate) struct Status {
    pub is_ready: bool,
    pub is_current: bool,
    pub error: Option<Error>,
}

/// It follows the view until it is dropped, and connects again whenever it must.
pub struct View<T> {
    rows: Arc<RwLock<Rows<T>>>,
    status: watch::Receiver<Status>,
    task: JoinHandle<()>,
}

impl<T: Send + Sync + 'static> ViewBuilder<T> {
    pub(crate) fn new(client: Client, name: &str, convert: Box<Convert<T>>) -> Self {
        let (conditions, callbacks, archive, indexes) = Default::default();
        Self {
            client,
            name: name.into(),
            convert,
            conditions,
            callbacks,
            archive,
            silence_timeout: Duration::from_secs(30),
            indexes,
        }
    }

    /// Only rows that meet a condition, like `("region", "eu")` or `("total.gte", 10)`.
    pub fn filter(&mut self, key: &str, value: impl ToString) -> &mut Self {
        self.conditions.push((key.into(), value.to_string()));
        self
    }

    /// For [`View::get`] and [`Rows::find`]. `key` must give the same for the same row.
    pub fn index<K: Hash + Eq + Send + Sync + 'static>(
        &mut self,
        key: impl Fn(&T) -> K + Send + Sync + 'static,
    ) -> Index<K> {
        self.indexes.push(Box::new(Hashed { key: Arc::new(key), map: Default::default() }));
        Index(self.indexes.len() - 1, PhantomData)
    }

    /// For [`Rows::range`].
    pub fn sorted<K: Ord + Send + Sync + 'static>(
        &mut self,
        key: impl Fn(&T) -> K + Send + Sync + 'static,
    ) -> Sorted<K> {
        self.indexes.push(Box::new(Ordered { key: Arc::new(key), map: Default::default() }));
        Sorted(self.indexes.len() - 1, PhantomData)
    }

    /// Is called with the changes of whole transactions, once the copy has them. The first rows are inserts, and a later
    /// snapshot gives only what differs. The copy waits while it runs.
    pub fn on_change(
        &mut self,
        callback: impl Fn(&[Change<T>]) + Send + Sync + 'static,
    ) -> &mut Self {
        self.callbacks.push(Box::new(callback));
        self
    }

    /// Begins with the archive in a folder, like `archives/public.spend`, and so is ready without the server.
    pub fn archive(&mut self, folder: impl Into<PathBuf>) -> &mut Self {
        let folder = folder.into();
        self.archive_with(move |name| std::fs::read(folder.join(name)))
    }

    /// The same, with a function that gives each file by its name. It may block.
    pub fn archive_with(
        &mut self,
        fetch: impl Fn(&str) -> std::io::Result<Vec<u8>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.archive = Some(Box::new(fetch));
        self
    }

    /// It connects again after hearing nothing for so long; by default, 30 seconds. The view's heartbeats must come sooner.
    pub fn silence_timeout(&mut self, timeout: Duration) -> &mut Self {
        self.silence_timeout = timeout;
        self
    }

    /// Needs a Tokio runtime.
    pub fn start(mut self) -> View<T> {
        let (rows, (sender, status)) = (
            Arc::new(RwLock::new(Rows::new(std::mem::take(&mut self.indexes)))),
            watch::channel(Status::default()),
        );
        let task = tokio::spawn(
            Arc::new(Follower { wanted: self, rows: rows.clone(), status: sender }).run(),
        );
        View { rows, status, task }
    }
}

impl<T> View<T> {
    /// The rows, between two transactions. Changes wait while this is held, so hold it briefly, and only once in a thread.
    #[inline]
    pub fn read(&self) -> impl Deref<Target = Rows<T>> + '_ {
        self.rows.read()
    }

    /// Waits until it has its first rows. It fails if it never will, and waits on while the server can't be reached.
    pub async fn ready(&self) -> Result<()> {
        let is_ready = self.status.clone().wait_for(|it| it.is_ready).await.is_ok();
        if is_ready { Ok(()) } else { Err(self.cause()) }
    }

    /// Waits until it has stopped for good, as when the view is dropped, and says why.
    pub async fn failed(&self) -> Error {
        _ = self.status.clone().wait_for(|_| false).await;
        self.cause()
    }

    fn cause(&self) -> Error {
        self.error().unwrap_or_else(|| Error::new("a callback or a conversion has panicked"))
    }

    /// True unless it is connected to a view that is current.
    pub fn is_stale(&self) -> bool {
        !self.status.borrow().is_current || self.task.is_finished()
    }

    /// Why it isn't connected.
    pub fn error(&self) -> Option<Error> {
        self.status.borrow().error.clone()
    }
}

impl<T> Drop for View<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}
