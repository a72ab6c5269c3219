//! Asks what partitions there are, and about their offsets. Its client fetches nothing, so no call waits
//! behind a fetch.

use std::time::{Duration, Instant};

use freshet_core::{Cause, Error, ErrorKind, Result};
use freshet_log::Offset;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::Metadata;
use rdkafka::{Offset as Mark, TopicPartitionList};
use regex::Regex;

use crate::client::{Client, Cluster};

const MAX_PARTITIONS: usize = 10_000;
/// The first attempt is short, so that a wrong password is soon told.
const FIRST_ATTEMPT: Duration = Duration::from_millis(300);

/// A topic, and the number of one of its partitions.
pub type Place = (std::sync::Arc<str>, i32);

pub enum Choice {
    Named(Vec<String>),
    Matching(Regex),
}

pub struct Surveyor {
    client: Client,
    timeout: Duration,
}

impl Surveyor {
    pub fn new(cluster: &Cluster) -> Result<Self> {
        Ok(Self {
            client: cluster.client(&[("isolation.level", "read_committed")])?,
            timeout: cluster.timeout,
        })
    }

    fn ask<T>(&self, call: impl Fn(Duration) -> KafkaResult<T>) -> Result<T> {
        let (deadline, mut limit) = (Instant::now() + self.timeout, FIRST_ATTEMPT);
        loop {
            let outcome = call(limit.min(deadline.saturating_duration_since(Instant::now())));
            // One event is taken at a time, and a log's gives nothing.
            (0..64).for_each(|_| _ = self.client.poll(Duration::ZERO));
            match outcome.map_err(|it| self.client.context().explain(&it)) {
                Err(error)
                    if error.kind() == ErrorKind::Unavailable
                        && Instant::now() + FIRST_ATTEMPT < deadline =>
                {
                    std::thread::sleep(FIRST_ATTEMPT / 3);
                    limit *= 2;
                }
                outcome => return outcome,
            }
            limit = limit.min(self.timeout);
        }
    }

    pub fn metadata(&self, topic: Option<&str>) -> Result<Metadata> {
        self.ask(|limit| self.client.fetch_metadata(topic, limit))
    }

    pub fn partitions(&self, choice: &Choice) -> Result<Vec<Place>> {
        let (answers, pattern) = match choice {
            Choice::Named(names) => {
                (names.iter().map(|it| self.metadata(Some(it))).collect::<Result<_>>()?, None)
            }
            Choice::Matching(pattern) => (vec![self.metadata(None)?], Some(pattern)),
        };
        let mut all = Vec::new();
        for topic in answers.iter().flat_map(Metadata::topics) {
            let name = topic.name();
            match topic.error().map(Code::from) {
                // Those are the cluster's own.
                _ if pattern.is_some_and(|it| !it.is_match(name) || name.starts_with("__")) => {}
                Some(Code::UnknownTopicOrPartition | Code::UnknownTopic) => {
                    return Err(
                        Error::failed(format!("Kafka has no topic {name}")).because(Cause::Missing)
                    );
                }
                Some(code) => {
                    return Err(self
                        .client
                        .context()
                        .explain(&KafkaError::MetadataFetch(code))
                        .context(name));
                }
                None => all.extend(topic.partitions().iter().map(|it| (name.into(), it.id()))),
            }
        }
        if all.len() > MAX_PARTITIONS {
            return Err(Error::failed(format!(
                "a table may have {MAX_PARTITIONS} partitions, and this has {}",
                all.len()
            )));
        }
        all.sort();
        all.dedup();
        Ok(all)
    }

    /// Of the beginning, of the end of what is committed, or of the first record from a time on, if there is one.
    pub fn offsets(&self, places: &[Place], of: Mark) -> Result<Vec<Option<Offset>>> {
        if places.is_empty() {
            return Ok(Vec::new());
        }
        self.ask(|limit| {
            let mut asked = TopicPartitionList::with_capacity(places.len());
            places.iter().try_for_each(|it| asked.add_partition_offset(&it.0, it.1, of))?;
            // The answer is the same list.
            let found = self.client.offsets_for_times(asked, limit)?;
            found
                .elements()
                .iter()
                .map(|it| it.error().map(|()| it.offset().to_raw().filter(|it| *it >= 0)))
                .collect()
        })
    }

    pub fn bounds(&self, places: &[Place], of: Mark) -> Result<Vec<Offset>> {
        let all: Option<_> = self.offsets(places, of)?.into_iter().collect();
        all.ok_or_else(|| Error::unavailable("Kafka didn't tell a partition's offsets"))
    }
}
