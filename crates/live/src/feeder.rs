//! The sink through which one run of a pipeline writes a view.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use freshet_core::journal::{Currency, Reaches};
use freshet_core::sink::{Changes, Commit, Sink, SinkWriter, Target, WriteRequest};
use freshet_core::time::{Micros, micros};
use freshet_core::{Error, Result};
use parking_lot::Mutex;

use crate::{Layout, Saving, View};

pub struct Feeder {
    name: String,
    schema: SchemaRef,
    /// Set for a run. Until then it is only planned with, and touches nothing.
    fed: Mutex<Option<Writer>>,
}

/// Where a pipeline is, between two ticks and two transactions.
pub struct Standing {
    /// `None` until each source has been heard from.
    pub reaches: Option<Reaches>,
    /// It has read all that its sources had when it began.
    pub has_all: bool,
    pub currency: Currency,
}

#[derive(Clone)]
struct Writer {
    view: Arc<View>,
    layout: Arc<Layout>,
}

/// A run writes the view for as long as this lives.
pub struct Feeding(Arc<View>);

impl Feeder {
    pub fn new(name: &str, schema: SchemaRef) -> Arc<Self> {
        Arc::new(Self { name: name.into(), schema, fed: Mutex::default() })
    }

    pub fn layout(&self, changes: &Changes) -> Result<Arc<Layout>> {
        Layout::new(
            &self.schema,
            if let Changes::Keyed(key) = changes { Some(key.clone()) } else { None },
        )
    }

    /// The view must have been restored with this layout.
    pub fn attach_to(&self, view: Arc<View>, layout: Arc<Layout>) {
        *self.fed.lock() = Some(Writer { view, layout });
    }

    /// `hasten` asks the run for a checkpoint.
    pub fn begin(&self, hasten: Box<dyn Fn() + Send>) -> Result<Feeding> {
        let view = self.writer()?.view;
        let epoch = view.head.lock().epoch;
        view.history.lock().run = Some((epoch, hasten));
        Ok(Feeding(view))
    }

    fn writer(&self) -> Result<Writer> {
        self.fed
            .lock()
            .clone()
            .ok_or_else(|| Error::internal("a view is written outside its pipeline"))
    }
}

impl Feeding {
    /// Shows the rows so far. True if they are the view's first result.
    pub fn arrive(&self, Standing { reaches, has_all, currency }: Standing) -> Result<bool> {
        let (view, mut head) = (&self.0, self.0.head.lock());
        if !has_all && !head.is_loaded {
            return Ok(false);
        }
        view.apply(&mut head)?;
        let is_first = !std::mem::replace(&mut head.is_loaded, true);
        if !std::mem::replace(&mut head.is_whole, true)
            || head.has_changed
            || head.reaches.as_deref() != reaches.as_ref()
        {
            head.reaches = reaches.map(Arc::new);
            head.is_current = currency == Currency::Current;
            view.show(&mut head);
        }
        Ok(is_first)
    }

    pub fn note(&self, currency: Currency) {
        let (view, before) = (&self.0, self.0.stale_at.load(SeqCst));
        let stale_at = match currency {
            Currency::Current if before == Micros::MAX || view.head.lock().is_loaded => Micros::MAX,
            Currency::Behind if before == Micros::MAX => view
                .clock
                .now()
                .saturating_add(micros(view.limits.load().stale_after))
                .min(Micros::MAX - 1),
            Currency::Behind => before,
            Currency::Current | Currency::CutOff => Micros::MIN,
        };
        if stale_at != before {
            let was_stale = view.is_stale();
            view.stale_at.store(stale_at, SeqCst);
            if view.is_stale() != was_stale {
                view.announce();
            }
        }
    }

    /// Its part of a checkpoint. It `is_final` if the sources have ended.
    pub fn save(&self, is_final: bool) -> Result<Saving> {
        let mut head = self.0.head.lock();
        self.0.apply(&mut head)?;
        Saving::new(&self.0, &mut head, is_final)
    }
}

impl Drop for Feeding {
    fn drop(&mut self) {
        self.0.history.lock().run = None;
        self.0.stale_at.store(Micros::MIN, SeqCst);
        self.0.announce();
    }
}

#[async_trait]
impl Sink for Feeder {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn describe(&self) -> String {
        format!("the materialized view {}, in memory and in the checkpoints", self.name)
    }

    fn is_stored(&self) -> bool {
        true
    }

    fn is_in_checkpoints(&self) -> bool {
        true
    }

    fn accepts(&self, changes: &Changes) -> Result<()> {
        self.layout(changes).map(drop)
    }

    async fn inspect(&self, _: &str) -> Result<Option<Target>> {
        Ok(None)
    }

    async fn open(&self, request: &WriteRequest) -> Result<Vec<Box<dyn SinkWriter>>> {
        (0..request.writers).map(|_| Ok(Box::new(self.writer()?) as _)).collect()
    }

    async fn commit(&self, _: &Commit) -> Result<()> {
        Err(Error::internal("a view prepares no commit"))
    }
}

impl SinkWriter for Writer {
    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.view.gather(self.layout.encode(rows)?.iter().map(|it| (it, 1)))
    }

    fn change(&mut self, rows: &RecordBatch, weights: &[i64]) -> Result<()> {
        self.view.gather(self.layout.encode(rows)?.iter().zip(weights.iter().copied()))
    }
}
