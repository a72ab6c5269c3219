//! A destination as a sink.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use freshet_core::options::{Options, part};
use freshet_core::sink::{
    Backlog, Changes, Commit, Prepared, Shelf, Sink, SinkWriter, Stamp, Target, WriteRequest,
};
use freshet_core::{Error, ErrorKind, Result, version};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::courier::Courier;
use super::delivery::Sender;
use super::ledger::{COMMITS, Found, Ledger, Work};
use super::writer::{Packer, PipelineWriter, StatementWriter};
use super::{Destination, Repeats, Sending, WhenDown};
use crate::inbox::MAX_SPOOL_SIZE;
use crate::refuse;
use crate::shelved::{self, Tenure};

pub struct Outbox {
    to: Arc<dyn Destination>,
    columns: SchemaRef,
    sending: Sending,
    /// With its name in the pipeline.
    shelf: Mutex<Option<(String, Arc<dyn Shelf>)>>,
    courier: Mutex<Weak<Courier>>,
}

impl Outbox {
    /// The table's options may include those of [`Sending`].
    pub fn sink(
        to: impl Destination,
        columns: SchemaRef,
        options: &Options,
    ) -> Result<Arc<dyn Sink>> {
        let sending: Sending = part(options)?;
        let is_beyond_it = sending.insists() && matches!(to.repeats(), Repeats::Count);
        let is_unused = sending.max_spool_size.is_some()
            && sending.when_down != Some(WhenDown::Spool)
            && !options.contains_key("spool");
        refuse([
            (is_unused, "option `max_spool_size` needs `when_down = 'spool'`"),
            (
                sending.insists() && sending.max_retries.is_some(),
                "option `max_retries` may repeat rows, so `delivery` can't be 'exactly_once'",
            ),
            (
                is_beyond_it,
                "option `delivery`: this server can't tell a repeat, so it is written at least once",
            ),
        ])?;
        Ok(Arc::new(Self {
            to: Arc::new(to),
            columns,
            sending,
            shelf: Mutex::default(),
            courier: Mutex::default(),
        }))
    }

    fn shelf(&self) -> Result<(String, Arc<dyn Shelf>)> {
        self.shelf.lock().clone().ok_or_else(|| Error::internal("a sink has no shelf"))
    }

    fn sender(&self, identity: String, changes: Changes) -> Sender {
        Sender::new(self.to.clone(), identity, changes, self.sending.max_retries.map(usize::from))
    }

    async fn open_for_pipeline(&self, request: &WriteRequest) -> Result<Vec<Box<dyn SinkWriter>>> {
        let ((target, shelf), limits) = (self.shelf()?, self.to.limits());
        let tenure = Tenure::begin(shelf.clone()).await?;
        let (ledger, Found { unsent, refused }) = Ledger::open(shelf.clone()).await?;
        let mut sender =
            self.sender(shelved::identity(Some(&*shelf)).await?, request.changes.clone());
        let spools = self.sending.when_down == Some(WhenDown::Spool);
        match sender.connect().await.map(drop) {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                tracing::warn!(%error, "could not reach {}", self.to.describe())
            }
            connected => connected.map_err(|it| it.context(self.to.describe()))?,
        }

        let courier = Arc::new(Courier::new(
            shelf,
            tenure.clone(),
            unsent,
            spools.then_some(self.sending.max_spool_size.unwrap_or(MAX_SPOOL_SIZE).0),
        ));
        *self.courier.lock() = Arc::downgrade(&courier);
        let (observer, own) = (courier.clone(), courier.clone());
        (sender.patience, sender.observe) =
            (usize::MAX, Box::new(move |is_down| observer.note_down(is_down)));
        sender.tenure = Some(tenure);
        let work = async move {
            let ended =
                AssertUnwindSafe(own.work(ledger, refused, sender, limits)).catch_unwind().await;
            ended.unwrap_or_else(|it| Err(Error::panicked(&*it))).unwrap_or_else(|it| own.fail(it));
        };
        let task = Arc::new(AbortOnDropHandle::new(tokio::spawn(work.in_current_span())));
        // A change that was sent before its checkpoint may never be taken back after a crash.
        let at_once = self.sending.allows_repeats()
            || (matches!(self.to.repeats(), Repeats::Count) && request.changes == Changes::Appends);
        let writer = |nth| {
            let (mut packer, courier, target) = (
                Packer::new(self.to.composer(&request.changes)?, limits),
                courier.clone(),
                target.clone(),
            );
            if nth == 0 && request.is_first {
                packer.add(|it, push| it.begin(push))?;
            }
            let (runtime, since) = (Handle::current(), Default::default());
            Ok(Box::new(PipelineWriter {
                packer,
                courier,
                _task: task.clone(),
                runtime,
                target,
                at_once,
                limits,
                since,
            }) as _)
        };
        (0..request.writers).map(writer).collect()
    }
}

#[async_trait]
impl Sink for Outbox {
    fn schema(&self) -> SchemaRef {
        self.columns.clone()
    }

    fn describe(&self) -> String {
        let guarantee = match self.to.repeats() {
            Repeats::AreDropped(condition)
                if !self.sending.allows_repeats() && self.sending.max_retries.is_none() =>
            {
                format!("exactly once {condition}")
            }
            _ => "at least once".into(),
        };
        let spooled = if self.sending.when_down == Some(WhenDown::Spool) {
            ", spooled while it is down"
        } else {
            ""
        };
        format!("{}, {}{spooled}", self.to.describe(), guarantee.trim_end())
    }

    fn destination(&self) -> Option<String> {
        Some(self.to.describe())
    }

    fn transaction_interval(&self) -> Option<Duration> {
        self.to.transaction_interval()
    }

    /// Only so that going back is refused: the target would keep what it has had since.
    async fn pin(&self, _: Option<&str>) -> Result<Option<Prepared>> {
        Ok(self.transaction_interval().map(|_| Prepared(serde_json::json!({}))))
    }

    async fn check_return(&self, _: &str, _: &Prepared) -> Result<()> {
        Err(Error::invalid("a copy that is kept in sync can't go back")
            .with_help("deploy the earlier SQL with RESET, which sends a new baseline"))
    }

    fn accepts(&self, changes: &Changes) -> Result<()> {
        self.to.composer(changes).map(drop)
    }

    fn may_refuse(&self) -> bool {
        true
    }

    fn attach(&self, name: &str, shelf: Arc<dyn Shelf>) {
        *self.shelf.lock() = Some((name.into(), shelf));
    }

    async fn inspect(&self, _: &str) -> Result<Option<Target>> {
        let Ok((_, shelf)) = self.shelf() else { return Ok(None) };
        version::check_shelf(&*shelf).await?;
        Ok(Some(Target {
            exists: true,
            stamp: Stamp::last_on(&*shelf, COMMITS).await?,
            ..Target::default()
        }))
    }

    async fn open(&self, request: &WriteRequest) -> Result<Vec<Box<dyn SinkWriter>>> {
        if request.pipeline.is_some() {
            return self.open_for_pipeline(request).await;
        }
        let mut writers = Vec::new();
        for _ in 0..request.writers {
            let mut sender = self.sender(shelved::identity(None).await?, Changes::Appends);
            sender.connect().await.map_err(|it| it.context(self.to.describe()))?;
            let packer = Packer::new(self.to.composer(&Changes::Appends)?, self.to.limits());
            writers.push(Box::new(StatementWriter {
                packer,
                sender,
                runtime: Handle::current(),
                limits: self.to.limits(),
                parcels: 0,
                cancelled: std::future::pending().boxed(),
            }) as _);
        }
        Ok(writers)
    }

    async fn commit(&self, commit: &Commit) -> Result<()> {
        let ((_, shelf), work) = (self.shelf()?, Work::of(commit)?);
        let courier = self.courier.lock().upgrade();
        // While the target is down, the list of commits grows with each.
        let found = match &courier {
            Some(it) if it.is_at(commit.previous).await? => commit.previous,
            _ => Stamp::last_on(&*shelf, COMMITS).await?,
        };
        let is_due = commit.is_due(found)?;
        work.commit(&*shelf, commit.stamp, is_due).await?;
        courier.filter(|_| is_due).inspect(|it| it.committed(commit.stamp, work));
        Ok(())
    }

    fn backlog(&self) -> Option<Result<Backlog>> {
        Some(self.courier.lock().upgrade()?.backlog())
    }
}
