//! Reads a stream's records as JSON, from a place that a client names.

use std::collections::{BTreeMap, VecDeque};

use freshet_core::{Cause, Error, Result};
use freshet_log::{Offset, Read};
use freshet_streams::{Rendered, render};
use tokio::sync::watch;

use super::Opened;
use crate::moment;

const PAGE_BYTES: usize = 1 << 20;

/// Where to begin in each partition. One at most may be given, and with none it is the earliest record.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    /// If it is negative, so far before the end.
    pub offset: Option<Offset>,
    /// ISO 8601, milliseconds since 1970, a duration ago, `earliest` or `latest`.
    pub time: Option<String>,
    pub cursor: Option<String>,
}

/// Some records of one partition.
pub struct Event {
    pub partition: u32,
    pub records: Vec<(Offset, Vec<u8>)>,
}

/// Reads partitions in turn.
pub struct Tail {
    opened: Opened,
    /// By partition, the next to be read.
    offsets: BTreeMap<u32, Offset>,
    /// It also reads partitions that are added.
    is_whole: bool,
    /// Those that had more when they were last looked at, and their ends then.
    due: VecDeque<(u32, Offset)>,
    /// Only if it follows.
    changes: Option<watch::Receiver<()>>,
}

impl Opened {
    pub async fn locate(&self, partition: u32, place: &Place) -> Result<Offset> {
        let extent = self.stream.extent(partition)?;
        Ok(match (place.offset, place.time.as_deref(), &place.cursor) {
            (None, None | Some("earliest"), None) => extent.start,
            (None, Some("latest"), None) => extent.end,
            (Some(back @ ..0), None, None) => (extent.end + back).max(extent.start),
            (Some(offset), None, None) if offset > extent.end => {
                let past =
                    format!("partition {partition} ends at offset {}, before {offset}", extent.end);
                return Err(Error::invalid(past).because(Cause::Conflict));
            }
            (Some(offset), None, None) => offset,
            (None, None, Some(name)) => self
                .stream
                .cursor(name)?
                .and_then(|it| it.offset(partition))
                .unwrap_or(extent.start),
            (None, Some(time), None) => {
                let millis = time.parse().or_else(|_| {
                    moment::parse(time, &self.clock).map(|it| (it + 999).div_euclid(1000))
                })?;
                self.stream.offset_at(partition, millis).await?.map_or(extent.end, |it| it.0)
            }
            _ => return Err(Error::invalid("give one of `offset`, `time` and `cursor`")),
        })
    }

    /// Up to `limit` records, or about `max_bytes` of them. It gives none only at the end.
    pub async fn read(
        &self,
        partition: u32,
        from: Offset,
        limit: usize,
        max_bytes: usize,
    ) -> Result<Rendered> {
        let (mut all, mut bytes, end) =
            (Rendered { records: Vec::new(), next: from }, 0, self.stream.extent(partition)?.end);
        while all.next < end && all.records.len() < limit && bytes < max_bytes {
            let page = match self
                .stream
                .read(Read { from: Some(all.next), ..Read::new(partition, PAGE_BYTES) })
                .await
            {
                // The next read tells of it.
                Err(_) if !all.records.is_empty() => break,
                page => page?,
            };
            let (format, limit) = (self.layout.format, limit - all.records.len());
            let Rendered { records, next } =
                tokio::task::spawn_blocking(move || render(&page, partition, format, limit))
                    .await??;
            (all.next, bytes) = (next, bytes + records.iter().map(|it| it.1.len()).sum::<usize>());
            all.records.extend(records);
        }
        Ok(all)
    }

    /// Of one partition, or all. A partition that `resumed` has begins there.
    pub async fn tail(
        self,
        only: Option<u32>,
        place: &Place,
        resumed: Option<BTreeMap<u32, Offset>>,
        follows: bool,
    ) -> Result<Tail> {
        let (changes, mut offsets, mut due) =
            (follows.then(|| self.stream.changes()), BTreeMap::new(), VecDeque::new());
        // A cursor is as large as the stream has partitions, so it is fetched once.
        let by_cursor = Place { cursor: place.cursor.clone(), ..Place::default() };
        let cursor = place.cursor.as_ref().filter(|_| *place == by_cursor);
        let cursor =
            cursor.map(|it| self.stream.cursor(it).map(Option::unwrap_or_default)).transpose()?;
        for partition in only.map_or(Ok(0..self.stream.partitions()?), |it| {
            self.stream.extent(it).map(|_| it..it + 1)
        })? {
            let offset = match (&resumed, &cursor) {
                (Some(resumed), _) => resumed.get(&partition).copied().unwrap_or(0),
                (_, Some(cursor)) => {
                    cursor.offset(partition).unwrap_or(self.stream.extent(partition)?.start)
                }
                _ => self.locate(partition, place).await?,
            };
            let extent = self.stream.extent(partition)?;
            if offset < extent.start {
                let gap = format!(
                    "partition {partition} begins at offset {}, so what was from {offset} on is gone",
                    extent.start
                );
                return Err(Error::failed(gap).because(Cause::Conflict));
            }
            offsets.insert(partition, offset);
            due.push_back((partition, extent.end));
        }
        Ok(Tail { opened: self, offsets, is_whole: only.is_none(), due, changes })
    }
}

impl Tail {
    pub fn offsets(&self) -> &BTreeMap<u32, Offset> {
        &self.offsets
    }

    /// Whether it has given all that there was when it last looked.
    pub fn is_caught_up(&mut self) -> bool {
        let is_done =
            |it: &mut (u32, Offset)| self.offsets.get(&it.0).is_some_and(|next| *next >= it.1);
        while self.due.pop_front_if(is_done).is_some() {}
        self.due.is_empty()
    }

    /// `None` at the end, unless it follows. Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        loop {
            while let Some(&(partition, end)) = self.due.front() {
                let from = *self.offsets.entry(partition).or_default();
                let limit = end.saturating_sub(from).max(0) as usize;
                let Rendered { records, next } =
                    self.opened.read(partition, from, limit, 1).await?;
                self.offsets.insert(partition, next);
                self.due.pop_front();
                self.due.extend((next < end).then_some((partition, end)));
                if !records.is_empty() {
                    return Ok(Some(Event { partition, records }));
                }
            }
            let Some(changes) = &mut self.changes else { return Ok(None) };
            _ = changes.changed().await;
            let is_behind = |(partition, end): &(u32, Offset)| {
                self.offsets.get(partition).map_or(self.is_whole, |it| it < end)
            };
            self.due = (0..)
                .zip(self.opened.stream.extents()?)
                .map(|it| (it.0, it.1.end))
                .filter(is_behind)
                .collect();
        }
    }
}
