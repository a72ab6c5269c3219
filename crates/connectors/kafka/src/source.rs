//! Topics as a source. A partition's `version` is its end, and its `bytes` count offsets.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use arrow::datatypes::SchemaRef;
use freshet_core::connector::TableRequest;
use freshet_core::source::{
    Appetite, Decoded, LogColumns, Partition, PartitionReader, Position, ReadRequest, Record,
    Source, Watcher,
};
use freshet_core::time::Clock;
use freshet_core::{Error, Result};
use freshet_log::Offset;
use freshet_streams::{Decoders, METADATA, OnGap, Origin, Start};
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::{Offset as Mark, TopicPartitionList};
use regex::Regex;
use uuid::Uuid;

use crate::client::Cluster;
use crate::feed::Feed;
use crate::options::TableOptions;
use crate::reader::{Opened, Reader, position_of, read_position};
use crate::survey::{Choice, Place, Surveyor};

const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// For offsets to reach the group. Nothing depends on them.
const COMMIT_PATIENCE: Duration = Duration::from_secs(2);
/// How soon a watch notices that it is over.
const STEP: Duration = Duration::from_millis(200);

const ORIGIN: Origin = Origin {
    metadata: METADATA.split_at(7).0,
    has_arrivals: false,
    has_facts: false,
    transcoder: None,
};

pub struct Topics(Arc<Shared>);

pub struct Shared {
    pub cluster: Cluster,
    pub choice: Choice,
    pub skips_gaps: bool,
    options: TableOptions,
    start: Start,
    decoders: Decoders,
    surveyor: Mutex<Option<Arc<Surveyor>>>,
    run: Mutex<Run>,
    committing: Arc<Mutex<Committing>>,
}

/// One thread at a time shows offsets in the group.
#[derive(Default)]
struct Committing {
    has_thread: bool,
    next: Option<TopicPartitionList>,
}

/// A query's reading, or one run of a pipeline.
#[derive(Default)]
struct Run {
    /// Only a pipeline has one.
    group: Option<String>,
    feed: Option<Arc<Feed>>,
    /// Where each known partition begins.
    starts: HashMap<Place, Offset>,
    /// So any other partition is new, and is read whole.
    has_begun: bool,
    saved: BTreeMap<Place, Offset>,
}

pub fn place_of(key: &str) -> Option<Place> {
    let (topic, number) = key.rsplit_once('/')?;
    Some((topic.into(), number.parse().ok()?))
}

fn offsets(positions: &mut dyn Iterator<Item = (&str, &Position)>) -> Vec<(Place, Offset)> {
    positions.filter_map(|(key, it)| place_of(key).zip(read_position(it).ok())).collect()
}

fn listed((topic, number): &Place, end: Offset) -> Partition {
    let (key, version) = (format!("{topic}/{number}").into(), end.to_string().into());
    Partition { key, version, bytes: end.unsigned_abs(), modified: Clock::system().now() }
}

impl Topics {
    pub fn new(cluster: Cluster, table: &TableRequest) -> Result<Self> {
        let options = TableOptions::read(&table.options)?;
        let choice = match &options.topic_pattern {
            Some(pattern) => Regex::new(&format!("^(?:{pattern})$"))
                .map(Choice::Matching)
                .map_err(|it| Error::invalid(it).context("option `topic_pattern`"))?,
            None => Choice::Named(options.topics().into()),
        };
        if !table.key.is_empty() && options.topics().len() != 1 {
            return Err(Error::invalid(
                "a table with a PRIMARY KEY reads one topic, since no order holds between several",
            ));
        }
        let (decoders, start) = (
            options.payload.decoders(table, ORIGIN, cluster.registry.as_ref(), &cluster.around)?,
            options.resuming.start()?,
        );
        let (skips_gaps, (surveyor, run, committing)) =
            (options.resuming.on_gap == Some(OnGap::Skip), Default::default());
        Ok(Self(
            Shared {
                cluster,
                choice,
                skips_gaps,
                options,
                start,
                decoders,
                surveyor,
                run,
                committing,
            }
            .into(),
        ))
    }
}

impl Shared {
    pub fn surveyor(&self) -> Result<Arc<Surveyor>> {
        match &mut *self.surveyor.lock() {
            Some(surveyor) => Ok(surveyor.clone()),
            none => Ok(none.insert(Surveyor::new(&self.cluster)?.into()).clone()),
        }
    }

    fn follows(&self, run: &Run) -> bool {
        run.group.is_some() && self.options.resuming.follow != Some(false)
    }

    fn feed(&self, run: &mut Run) -> Result<Arc<Feed>> {
        let group = run.group.as_deref().or(self.options.group.as_deref()).unwrap_or("freshet");
        match &mut run.feed {
            Some(feed) => Ok(feed.clone()),
            none => {
                Ok(none.insert(Feed::new(&self.cluster, group, run.starts.len())?.into()).clone())
            }
        }
    }

    /// Each partition with its end. A pipeline begins to fetch those that are new to it.
    fn survey(&self) -> Result<Vec<(Place, Offset)>> {
        let surveyor = self.surveyor()?;
        let places = surveyor.partitions(&self.choice)?;
        let (new, has_begun) = {
            let run = self.run.lock();
            (
                Vec::from_iter(
                    places
                        .iter()
                        .filter(|it| run.group.is_none() || !run.starts.contains_key(*it))
                        .cloned(),
                ),
                run.has_begun,
            )
        };
        let firsts = surveyor.bounds(&new, Mark::Beginning)?;
        let all = Vec::from_iter(places.iter().cloned().zip(surveyor.bounds(&places, Mark::End)?));
        let wanted = match if has_begun { Start::Earliest } else { self.start } {
            Start::Earliest => vec![Some(0); new.len()],
            Start::Latest => vec![None; new.len()],
            Start::Offset(offset) => vec![Some(offset); new.len()],
            Start::At(time) => surveyor.offsets(&new, Mark::Offset(time))?,
        };
        let (ends, mut run) = (HashMap::<_, _>::from_iter(all.iter().cloned()), self.run.lock());
        for ((place, first), wanted) in new.iter().zip(firsts).zip(wanted) {
            let start = run
                .saved
                .get(place)
                .copied()
                .unwrap_or(wanted.unwrap_or(Offset::MAX).min(ends[place]).max(first));
            run.starts.insert(place.clone(), start);
        }
        run.has_begun = run.group.is_some();
        if self.follows(&run) {
            let feed = self.feed(&mut run)?;
            for place in &new {
                feed.turn(place, &mut feed.slot(place)?.head.lock(), Some(run.starts[place]))?;
            }
        }
        Ok(all)
    }

    fn reader(self: &Arc<Self>, partition: &Partition, request: &ReadRequest) -> Result<Reader> {
        let unknown = || Error::internal("a partition is of no topic");
        let (place, end) =
            place_of(&partition.key).zip(partition.version.parse().ok()).ok_or_else(unknown)?;
        let mut run = self.run.lock();
        let (mut feed, follows, is_pipeline) =
            (self.feed(&mut run)?, self.follows(&run), run.group.is_some());
        let next = request
            .from
            .as_ref()
            .map_or_else(|| run.starts.get(&place).copied().ok_or_else(unknown), read_position)?;
        let is_unsaved = !run.saved.contains_key(&place);
        drop(run);
        // A query may read a table twice at once.
        if feed.slot(&place)?.has_reader.swap(true, SeqCst) && !is_pipeline {
            feed = Feed::new(&self.cluster, self.options.group.as_deref().unwrap_or("freshet"), 1)?
                .into();
        }
        let slot = feed.slot(&place)?;
        // A position past the end is left to the fetch to judge, since that end may be out of date.
        let is_first = !slot.was_read.swap(true, SeqCst);
        let (end, is_new) =
            (if next > end && is_first { next + 1 } else { end }, is_unsaved && is_first);
        Ok(Reader {
            decoder: self.decoders.of(&request.columns)?,
            wants_headers: self.decoders.wants_headers(&request.columns),
            shared: self.clone(),
            is_peek: request.appetite == Appetite::Peek,
            owes_position: is_pipeline && is_new && request.appetite != Appetite::Peek,
            blocks: 0,
            gaps: Vec::new(),
            heard_at: Instant::now(),
            feed,
            slot,
            next,
            end,
            follows,
        })
    }
}

impl Source for Topics {
    fn schema(&self) -> SchemaRef {
        self.0.decoders.schema()
    }

    fn log_columns(&self) -> LogColumns {
        self.0.decoders.log_columns()
    }

    fn describe(&self) -> String {
        let topics =
            self.0.options.topic_pattern.clone().unwrap_or(self.0.options.topics().join(", "));
        format!("Kafka's {topics}")
    }

    fn may_have_gaps(&self) -> bool {
        self.0.skips_gaps
    }

    fn is_bounded(&self) -> bool {
        self.0.options.resuming.follow == Some(false)
    }

    fn subscribe(
        &self,
        pipeline: &str,
        _: Uuid,
        saved: Option<&mut dyn Iterator<Item = (&str, &Position)>>,
    ) -> Result<()> {
        let (group, saved) = (
            self.0.options.group.clone().unwrap_or(format!("freshet-{pipeline}")),
            saved.map(offsets),
        );
        let run = Run {
            group: Some(group),
            has_begun: saved.is_some(),
            saved: saved.into_iter().flatten().collect(),
            ..Run::default()
        };
        let _last = std::mem::replace(&mut *self.0.run.lock(), run);
        Ok(())
    }

    fn start_of(&self, key: &str) -> Option<Position> {
        self.0.run.lock().starts.get(&place_of(key)?).copied().map(position_of)
    }

    fn acknowledge(
        &self,
        positions: &mut dyn Iterator<Item = (&str, &Position)>,
    ) -> Option<BoxFuture<'static, Result<()>>> {
        let (changed, mut run, mut list) =
            (offsets(positions), self.0.run.lock(), TopicPartitionList::new());
        let feed = run.feed.clone().filter(|_| !changed.is_empty())?;
        run.saved.extend(changed);
        for (place, offset) in run.saved.iter().filter(|it| run.starts.contains_key(it.0)) {
            list.add_partition_offset(&place.0, place.1, Mark::Offset(*offset)).ok()?;
        }
        let committing = self.0.committing.clone();
        Some(
            async move {
                let (done, outcome) = tokio::sync::oneshot::channel::<()>();
                let shared = committing.clone();
                let next = move || {
                    let mut own = shared.lock();
                    own.has_thread = own.next.is_some();
                    own.next.take()
                };
                // It can't be cancelled, and waits long for a coordinator.
                let commit = move || {
                    let _done = done;
                    while let Some(list) = next() {
                        if let Err(error) = feed.client.commit(&list, CommitMode::Sync) {
                            tracing::warn!(%error, "could not show the offsets in Kafka's group");
                        }
                    }
                };
                {
                    let mut own = committing.lock();
                    own.next = Some(list);
                    if own.has_thread {
                        return Ok(());
                    }
                    std::thread::Builder::new().name("kafka commit".into()).spawn(commit)?;
                    own.has_thread = true;
                }
                _ = tokio::time::timeout(COMMIT_PATIENCE, outcome).await;
                Ok(())
            }
            .boxed(),
        )
    }

    fn list(&self) -> Result<Vec<Partition>> {
        Ok(self.0.survey()?.iter().map(|(place, end)| listed(place, *end)).collect())
    }

    fn watch(&self, known: &[Partition], changed: Watcher) -> Result<Box<dyn Send>> {
        let (shared, feed, changed) =
            (self.0.clone(), self.0.feed(&mut self.0.run.lock())?, Arc::new(changed));
        for (place, it) in known.iter().filter_map(|it| Some((place_of(&it.key)?, it))) {
            feed.slot(&place)?.end.store(it.bytes.cast_signed(), SeqCst);
        }
        let ((guard, ended), own) =
            (mpsc::channel::<()>(), (Arc::downgrade(&changed), feed.clone()));
        std::thread::Builder::new().name("kafka wakes".into()).spawn(move || {
            let woken = own.1.woken.lock();
            while let (wake, Some(changed)) = (woken.recv_timeout(STEP), own.0.upgrade()) {
                wake.ok()
                    .and_then(|it| own.1.find(&it))
                    .inspect(|it| changed(Ok(listed(&it.place, it.end.load(SeqCst)))));
            }
        })?;
        let interval = shared.options.poll_interval.map_or(POLL_INTERVAL, |it| it.0);
        // Its failure is also how an outage is told from silence, which would make the partitions idle.
        let survey = move || {
            while ended.recv_timeout(interval) == Err(mpsc::RecvTimeoutError::Timeout) {
                feed.look_after();
                let ends = match shared.survey() {
                    Ok(ends) => ends,
                    Err(error) => return changed(Err(error)),
                };
                for (slot, end) in
                    ends.iter().filter_map(|(place, end)| feed.find(place).zip(Some(*end)))
                {
                    (slot.end.swap(end, SeqCst) != end)
                        .then(|| changed(Ok(listed(&slot.place, end))));
                }
            }
        };
        std::thread::Builder::new().name("kafka survey".into()).spawn(survey)?;
        Ok(Box::new(guard))
    }

    fn open(&self, partition: &Partition, request: &ReadRequest) -> Box<dyn PartitionReader> {
        let (shared, partition, request) = (self.0.clone(), partition.clone(), request.clone());
        Box::new(Opened::Later(Box::new(move || shared.reader(&partition, &request))))
    }

    fn decode_again(&self, record: &Record, columns: &Arc<[usize]>) -> Result<Decoded> {
        self.0.decoders.again(record, columns, Clock::system().now())
    }

    fn still_has(&self, _: &str) -> Result<bool> {
        Ok(false)
    }

    fn has_lost(&self, key: &str, after: Option<&Position>) -> Result<bool> {
        let Some(place) = place_of(key) else { return Ok(false) };
        Ok(self.0.surveyor()?.bounds(&[place], Mark::Beginning)?[0]
            > after.map_or(Ok(0), read_position)?)
    }
}
