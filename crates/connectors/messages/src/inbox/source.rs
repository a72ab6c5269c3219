//! A feed as a source. A pipeline has one run of it at a time, and each reader of a query its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use freshet_core::connector::{Surroundings, TableRequest};
use freshet_core::options::part;
use freshet_core::retry::retry;
use freshet_core::sink::Shelf;
use freshet_core::source::{
    Appetite, Decoded, LogColumns, Partition, PartitionReader, Position, ReadRequest, Record,
    Source, Watcher,
};
use freshet_core::time::Clock;
use freshet_core::{Error, Result};
use freshet_streams::{Decoders, Origin};
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use uuid::Uuid;

use super::queue::{Content, Part, Place};
use super::reader::{Opened, Reader};
use super::task::{Ending, Run};
use super::{Feed, Keeping, Lane, MAX_SPOOL_SIZE, Resuming, Spooling};
use crate::{Payload, refuse};

pub struct Inbox {
    feed: Arc<dyn Feed>,
    decoders: Decoders,
    runtime: Handle,
    is_bounded: bool,
    spools: bool,
    max_spool_bytes: u64,
    attached: Mutex<Option<(Arc<dyn Shelf>, bool)>>,
    pipeline: Mutex<Option<Ending>>,
}

impl Inbox {
    /// The table's options may include those of [`Spooling`] and [`Resuming`].
    pub fn source(
        feed: impl Feed,
        table: &TableRequest,
        payload: &Payload,
        around: &Surroundings,
    ) -> Result<Arc<dyn Source>> {
        let (spooling, resuming): (Spooling, Resuming) =
            (part(&table.options)?, part(&table.options)?);
        let (replays, awaits) = (
            matches!(feed.keeping(), Keeping::Replays { .. }),
            feed.keeping() == Keeping::AwaitsAcknowledgement,
        );
        refuse([
            (
                spooling.max_spool_size.is_some()
                    && !spooling.spool.unwrap_or(awaits)
                    && !table.options.contains_key("when_down"),
                "option `max_spool_size` needs `spool = true`, or `when_down = 'spool'`",
            ),
            (
                replays && spooling.spool == Some(true),
                "option `spool`: the server keeps these records itself",
            ),
            (
                awaits && spooling.spool == Some(false),
                "option `spool`: messages are always spooled before they are acknowledged",
            ),
            (
                !replays && resuming != Resuming::default(),
                "the options `start`, `on_gap` and `follow` apply only to a `stream`",
            ),
        ])?;
        let origin = Origin {
            metadata: feed.metadata(),
            has_arrivals: feed.is_sharded(),
            has_facts: true,
            transcoder: None,
        };
        Ok(Arc::new(Self {
            decoders: payload.decoders(table, origin, None, around)?,
            feed: Arc::new(feed),
            runtime: around.runtime.clone(),
            is_bounded: resuming.follow == Some(false),
            spools: spooling.spool.unwrap_or(awaits),
            max_spool_bytes: spooling.max_spool_size.unwrap_or(MAX_SPOOL_SIZE).0.max(1),
            attached: Mutex::default(),
            pipeline: Mutex::default(),
        }))
    }

    fn new_run(&self, life: Option<Uuid>) -> Arc<Run> {
        let (shelf, follows) = life.and_then(|_| self.attached.lock().clone()).unzip();
        let (kept, lanes, watcher, has_lane_ended, stop, tasks) = Default::default();
        let (feed, runtime, follows) =
            (self.feed.clone(), self.runtime.clone(), follows.unwrap_or(false));
        let Self { spools, max_spool_bytes, .. } = *self;
        Arc::new(Run {
            feed,
            runtime,
            life,
            shelf,
            follows,
            kept,
            spools,
            max_spool_bytes,
            lanes,
            watcher,
            has_lane_ended,
            stop,
            tasks,
        })
    }

    fn run(&self) -> Option<Arc<Run>> {
        self.pipeline.lock().as_ref().map(|it| it.0.clone())
    }

    fn lanes(&self, is_first: bool) -> Result<Vec<Lane>> {
        let lanes = self.runtime.block_on(retry("reach a source", || self.feed.lanes(is_first)));
        lanes.map_err(|it| it.context(self.feed.describe()))
    }

    /// A lane that has gone from its server before it was read to its end.
    fn vanished(&self, run: &Arc<Run>, name: &str, place: Place) -> Result<()> {
        let what = format!("{name} has expired before it was read to its end");
        self.feed.keeping().check_gap(&what)?;
        let queue = self.runtime.block_on(run.add(name, Place::ended(place)))?;
        let content = Content { gaps: vec![what], is_last: true, ..Content::default() };
        queue.change(|it| it.push(Part { content: Some(content), spooled: None, bytes: 0 }));
        Ok(())
    }

    fn reader(&self, partition: &Partition, request: &ReadRequest) -> Result<Reader> {
        let (run, ending) = match self.run() {
            Some(run) => (run, None),
            None => {
                let (run, listed) = (
                    self.new_run(None),
                    Some(partition.version.to_string()).filter(|it| !it.is_empty()),
                );
                let place = request.from.as_ref().map_or(Ok(Place::at(listed)), Place::read)?;
                futures::executor::block_on(run.add(&partition.key, place))?;
                (run.clone(), Some(Ending(run)))
            }
        };
        let queue = run
            .lanes
            .lock()
            .get(&partition.key)
            .cloned()
            .ok_or_else(|| Error::internal("a partition is no lane"))?;
        Ok(Reader {
            run,
            queue,
            decoder: self.decoders.of(&request.columns)?,
            is_peek: request.appetite == Appetite::Peek,
            _ending: ending,
            gaps: Vec::new(),
        })
    }
}

impl Source for Inbox {
    fn schema(&self) -> SchemaRef {
        self.decoders.schema()
    }

    fn log_columns(&self) -> LogColumns {
        self.decoders.log_columns()
    }

    fn describe(&self) -> String {
        self.feed.describe()
    }

    fn guarantee(&self) -> &'static str {
        match self.feed.keeping() {
            Keeping::Replays { .. } => "exactly once",
            Keeping::AwaitsAcknowledgement => "at least once, through a spool",
            Keeping::Forgets if self.spools => "at most once, through a spool",
            Keeping::Forgets => "at most once",
        }
    }

    fn may_have_gaps(&self) -> bool {
        self.feed.keeping().allows_gaps()
    }

    fn is_bounded(&self) -> bool {
        self.is_bounded
    }

    fn needs_subscriber(&self) -> bool {
        true
    }

    fn attach(&self, shelf: Arc<dyn Shelf>, follows: bool) {
        *self.attached.lock() = Some((shelf, follows));
    }

    fn subscribe(
        &self,
        _: &str,
        life: Uuid,
        saved: Option<&mut dyn Iterator<Item = (&str, &Position)>>,
    ) -> Result<()> {
        let (run, last) = (self.new_run(Some(life)), self.pipeline.lock().take());
        drop(last);
        let (ending, saved) = (Ending(run.clone()), saved.into_iter().flatten());
        let mut saved = saved
            .map(|(key, it)| Ok((key, Place::read(it)?)))
            .collect::<Result<BTreeMap<_, _>>>()?;
        let is_own = |place: &Place| place.origin == self.feed.origin();
        for Lane { name, cursor } in self.lanes(!saved.values().any(is_own))? {
            let mut place = saved.remove(name.as_str()).unwrap_or(Place::at(None));
            if !is_own(&place) {
                (place.cursor, place.has_ended) = (cursor.map(Into::into), false);
            }
            self.runtime.block_on(run.add(&name, place))?;
        }
        saved
            .into_iter()
            .filter(|it| !it.1.has_ended && is_own(&it.1))
            .try_for_each(|(name, place)| self.vanished(&run, name, place))?;
        // A run has started only once it is subscribed.
        for queue in run.queues() {
            let mut state = queue.state.lock();
            queue.changed.wait_while(&mut state, |it| !it.has_connected && it.outcome.is_none());
            state.outcome.clone().filter(|_| !state.has_connected).unwrap_or(Ok(()))?;
        }
        *self.pipeline.lock() = Some(ending);
        Ok(())
    }

    fn start_of(&self, key: &str) -> Option<Position> {
        let queue = self.run()?.lanes.lock().get(key)?.clone();
        Some(queue.state.lock().place.position())
    }

    fn acknowledge(
        &self,
        positions: &mut dyn Iterator<Item = (&str, &Position)>,
    ) -> Option<BoxFuture<'static, Result<()>>> {
        let run = self.run().filter(|it| it.kept.get().is_some())?;
        let queue = run.queues().pop()?;
        let place = Place::read(positions.filter(|it| *it.0 == *queue.name).last()?.1);
        Some(
            async move {
                let Some(spool) = run.kept.get() else { return Ok(()) };
                spool.release(&place?).await.map(|()| queue.has_room.notify_one())
            }
            .boxed(),
        )
    }

    fn is_behind(&self) -> bool {
        let mut queues = self.run().into_iter().flat_map(|it| it.queues());
        queues.any(|queue| {
            let state = queue.state.lock();
            !state.parts.is_empty() || (!state.is_caught_up && state.outcome.is_none())
        })
    }

    fn list(&self) -> Result<Vec<Partition>> {
        let listed = |Lane { name, cursor }| Partition {
            key: name.into(),
            version: cursor.unwrap_or_default().into(),
            bytes: 0,
            modified: Clock::system().now(),
        };
        match self.run() {
            Some(run) => Ok(run.queues().iter().map(|it| it.partition()).collect()),
            None => Ok(self.lanes(true)?.into_iter().map(listed).collect()),
        }
    }

    fn watch(&self, _: &[Partition], changed: Watcher) -> Result<Box<dyn Send>> {
        let run = self.run().ok_or_else(|| Error::internal("only a pipeline watches a feed"))?;
        *run.watcher.lock() = Some(changed);
        self.runtime.spawn(run.clone().look_after());
        Ok(Box::new(Ending(run)))
    }

    fn open(&self, partition: &Partition, request: &ReadRequest) -> Box<dyn PartitionReader> {
        Box::new(Opened(self.reader(partition, request)))
    }

    fn decode_again(&self, record: &Record, columns: &Arc<[usize]>) -> Result<Decoded> {
        self.decoders.again(record, columns, Clock::system().now())
    }

    fn still_has(&self, _: &str) -> Result<bool> {
        Ok(false)
    }

    fn has_lost(&self, _: &str, after: Option<&Position>) -> Result<bool> {
        let cursor = after.map(Place::read).transpose()?.and_then(|it| it.cursor);
        self.runtime.block_on(self.feed.has_lost(cursor.as_deref()))
    }
}
