//! Makes one journal of several tables that each are a snapshot and then steps, as views and archives are.
//!
//! A task follows each table. It has the journal to itself from the first row of a snapshot or a step to the last, so a
//! checkpoint has whole ones only.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use freshet_core::database::{Fixed, Follow, Selection};
use freshet_core::journal::{
    self, Change, Currency, Edits, Event, Journal, Op, Passage, Place, Reaches,
};
use freshet_core::{Error, Result};
use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedMutexGuard, mpsc};
use tokio_util::task::AbortOnDropHandle;

use crate::{Layout, Position, View};

const FORMAT: u64 = 1;
/// Each has one batch at most.
const MAX_PASSAGES: usize = 16;

/// How far one table has been given.
#[derive(Clone)]
pub struct Stand {
    pub position: Position,
    pub reaches: Option<Arc<Reaches>>,
    /// Set if a crash of this view may yet undo the position.
    pub view: Option<Arc<View>>,
}

/// By the names of the selections.
#[derive(Clone)]
struct Stands(BTreeMap<String, Option<Stand>>);

#[derive(Serialize, Deserialize)]
struct Saved {
    format: u64,
    positions: BTreeMap<String, Position>,
}

struct Desk {
    stands: Stands,
    /// How many tables have yet to end.
    open: usize,
}

struct Shared {
    passages: mpsc::Sender<Result<Passage>>,
    wake: Box<dyn Fn() + Send + Sync>,
    currencies: parking_lot::Mutex<Vec<Currency>>,
}

/// One table's way into the journal.
pub struct Lane {
    pub selection: Selection,
    /// What the pipeline has of it.
    pub position: Option<Position>,
    nth: usize,
    desk: Arc<Mutex<Desk>>,
    shared: Arc<Shared>,
    /// While it has the journal to itself.
    turn: Option<OwnedMutexGuard<Desk>>,
    events: Vec<Event>,
}

struct Relay {
    shared: Arc<Shared>,
    passages: parking_lot::Mutex<mpsc::Receiver<Result<Passage>>>,
    has_place: bool,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

/// `run` follows one table, and returns once that has ended.
pub fn start<F>(
    follow: Follow,
    runtime: &Handle,
    run: impl Fn(Lane) -> F,
) -> Result<Box<dyn Journal>>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    if follow.saved["format"].as_u64().is_some_and(|it| it > FORMAT) {
        return Err(Error::failed("the checkpoint was written by a newer version of Freshet"));
    }
    let saved = Option::<Saved>::deserialize(&follow.saved)
        .map_err(|it| Error::data(format!("the checkpoint's journal is damaged: {it}")))?;
    let (selections, positions) =
        (follow.subscription.selections, saved.map(|it| it.positions).unwrap_or_default());
    let stand = |it: &Selection| {
        (
            it.name.clone(),
            positions.get(&it.name).map(|it| Stand { position: *it, reaches: None, view: None }),
        )
    };
    let stands = Stands(selections.iter().map(stand).collect());
    let (has_place, (sender, passages)) = (stands.place().is_some(), mpsc::channel(MAX_PASSAGES));
    let desk = Arc::new(Mutex::new(Desk { stands, open: selections.len() }));
    let shared = Arc::new(Shared {
        passages: sender,
        wake: follow.wake,
        currencies: vec![Currency::Behind; selections.len()].into(),
    });
    let spawn = |(nth, selection): (usize, Selection)| {
        let (position, shared, name) = (
            positions.get(&selection.name).copied(),
            shared.clone(),
            selection.table.clone().unwrap_or_default(),
        );
        let work = run(Lane {
            selection,
            position,
            nth,
            desk: desk.clone(),
            shared: shared.clone(),
            turn: None,
            events: Vec::new(),
        });
        AbortOnDropHandle::new(runtime.spawn(async move {
            if let Err(error) = AssertUnwindSafe(work)
                .catch_unwind()
                .await
                .unwrap_or_else(|it| Err(Error::panicked(&*it)))
            {
                shared.send(Err(error.context(name))).await;
            }
        }))
    };
    let _tasks = selections.into_iter().enumerate().map(spawn).collect();
    Ok(Box::new(Relay { shared, passages: passages.into(), has_place, _tasks }))
}

impl Shared {
    async fn send(&self, passage: Result<Passage>) {
        _ = self.passages.send(passage).await;
        (self.wake)();
    }
}

impl Lane {
    fn fixed(&self) -> Result<&Fixed> {
        self.selection
            .fixed
            .as_ref()
            .ok_or_else(|| Error::internal("a table is followed for no query"))
    }

    /// Where a layout has the columns that the query reads, unless they or the key have changed.
    pub fn columns(&self, layout: &Layout) -> Result<Vec<usize>> {
        let Fixed { columns, key } = self.fixed()?;
        let find = |field: &Arc<arrow::datatypes::Field>| {
            layout
                .schema
                .column_with_name(field.name())
                .filter(|it| it.1.data_type() == field.data_type())
                .map(|it| it.0)
        };
        let found = columns.fields().iter().map(find).collect::<Option<Vec<_>>>();
        let is_keyed_alike = |found: &Vec<usize>| {
            key.is_empty()
                || layout.key.as_ref().is_some_and(|own| {
                    own.iter().all(|it| key.iter().map(|it| found[*it]).contains(it))
                })
        };
        // Binding the query again says what is wrong, if anything then is.
        found
            .filter(is_keyed_alike)
            .ok_or_else(|| Error::unavailable("its columns or its key have changed"))
    }

    fn schema(&self) -> Result<SchemaRef> {
        self.fixed().map(|it| it.columns.clone())
    }

    async fn tell(&mut self, change: Change) {
        if self.turn.is_none() {
            self.turn = Some(self.desk.clone().lock_owned().await);
        }
        // The last rows wait for their place, so that a small step is one passage.
        if matches!(change, Change::Edits(_)) && !self.events.is_empty() {
            let events = std::mem::take(&mut self.events);
            self.shared
                .send(Ok(Passage { events, place: None, is_urgent: false, is_last: false }))
                .await;
        }
        let table = self.selection.table.as_deref().unwrap_or_default().into();
        self.events.push(Event { selection: self.nth, table, change, unfit: Vec::new() });
    }

    /// The rows from here to [`Self::end_copy`] are all that the table has.
    pub async fn begin_copy(&mut self) -> Result<()> {
        let (columns, key) = (self.schema()?, self.fixed()?.key.clone());
        self.tell(Change::CopyBegins(journal::Layout {
            ids: (0..columns.fields().len() as u64).collect(),
            columns,
            key,
        }))
        .await;
        Ok(())
    }

    pub async fn end_copy(&mut self) {
        self.tell(Change::CopyEnds(0)).await;
    }

    /// Rows of [`Self::columns`], each of which comes or goes.
    pub async fn give(&mut self, rows: RecordBatch, comes: impl IntoIterator<Item = bool>) {
        let ops = Vec::from_iter(
            comes
                .into_iter()
                .take(rows.num_rows())
                .map(|it| if it { Op::Insert } else { Op::Delete }),
        );
        if !ops.is_empty() {
            self.tell(Change::Edits(Edits { rows, ops, kept: Vec::new(), position: 0 })).await;
        }
    }

    /// What has been given leads here. If it `has_ended`, nothing follows.
    pub async fn arrive(&mut self, stand: Stand, has_ended: bool) {
        let mut desk = match self.turn.take() {
            Some(turn) => turn,
            None => self.desk.clone().lock_owned().await,
        };
        (self.position, desk.open) = (Some(stand.position), desk.open - usize::from(has_ended));
        desk.stands.0.insert(self.selection.name.clone(), Some(stand));
        let events = std::mem::take(&mut self.events);
        let is_urgent = events.iter().any(|it| matches!(it.change, Change::CopyEnds(_)));
        self.shared
            .send(Ok(Passage {
                events,
                place: desk.stands.place(),
                is_urgent,
                is_last: desk.open == 0,
            }))
            .await;
    }

    pub fn note(&self, currency: Currency) {
        if std::mem::replace(&mut self.shared.currencies.lock()[self.nth], currency) != currency {
            (self.shared.wake)();
        }
    }
}

impl Drop for Lane {
    /// No other table may give a place after half of this one's step.
    fn drop(&mut self) {
        self.turn
            .iter_mut()
            .for_each(|it| _ = it.stands.0.insert(self.selection.name.clone(), None));
    }
}

impl Stands {
    fn place(&self) -> Option<Arc<dyn Place>> {
        self.0.values().all(Option::is_some).then(|| Arc::new(self.clone()) as _)
    }

    fn all(&self) -> impl Iterator<Item = (&String, &Stand)> {
        self.0.iter().filter_map(|(name, it)| Some((name, it.as_ref()?)))
    }
}

impl Place for Stands {
    fn save(&self) -> Result<Value> {
        let positions = self.all().map(|(name, it)| (name.clone(), it.position)).collect();
        serde_json::to_value(Saved { format: FORMAT, positions }).map_err(Error::internal)
    }

    fn reaches(&self, _: &str) -> Option<Vec<(Arc<str>, journal::Reach)>> {
        let all = self.all().map(|it| it.1.reaches.as_deref()).collect::<Option<Vec<_>>>()?;
        Some(all.into_iter().flatten().map(|(name, it)| (name.clone(), *it)).collect())
    }

    fn settle(&self) -> Option<BoxFuture<'static, Result<()>>> {
        async fn settle((view, position): (Arc<View>, Position)) -> Result<()> {
            match view.settle(position, Duration::ZERO).await? {
                true => Ok(()),
                false => Err(Error::unavailable(format!(
                    "the view {} has gone back to its last checkpoint",
                    view.name
                ))),
            }
        }
        let all =
            Vec::from_iter(self.all().filter_map(|(_, it)| Some((it.view.clone()?, it.position))));
        Some(try_join_all(all.into_iter().map(settle)).map(|it| it.map(drop)).boxed())
    }
}

impl Journal for Relay {
    fn next(&self) -> Result<Option<Passage>> {
        self.passages.lock().try_recv().ok().transpose()
    }

    fn is_ready(&self) -> bool {
        !self.passages.lock().is_empty()
    }

    fn begins_at_place(&self) -> bool {
        self.has_place
    }

    fn currency(&self) -> Currency {
        self.shared.currencies.lock().iter().copied().max().unwrap_or(Currency::Current)
    }

    fn acknowledge(&self, _: &Value) -> Result<()> {
        Ok(())
    }
}
