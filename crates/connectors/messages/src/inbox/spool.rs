//! A lane's messages on the shelf: an object for each part, with a line of JSON and then the packed records.
//!
//! Each run numbers its own parts, and a place has a mark for each run. So whatever a run that has been fenced
//! still spools, and acknowledges, is read too.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use freshet_core::sink::Shelf;
use freshet_core::{Error, Result};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::queue::{Content, Place};
use crate::shelved::{self, Tenure, seal, unseal};

const PARTS: &str = "parts";
const CURSOR: &str = "cursor";
/// The least that an object takes on a disk.
const BLOCK_BYTES: u64 = 4 << 10;
const MAX_PARTS: usize = 500_000;

#[derive(Clone)]
pub struct Spooled {
    pub run: String,
    pub number: u64,
    pub bytes: u64,
}

impl Spooled {
    pub fn name(&self) -> String {
        format!("{PARTS}/{}-{:012}-{}", self.run, self.number, self.bytes)
    }

    pub fn parse(name: &str) -> Option<Self> {
        let [run, number, bytes] = Vec::from_iter(name.split('-'))[..] else { return None };
        Some(Self { run: run.into(), number: number.parse().ok()?, bytes: bytes.parse().ok()? })
    }

    pub fn is_before(&self, place: &Place) -> bool {
        place.spooled.get(&self.run).is_some_and(|it| self.number <= *it)
    }
}

pub fn content_of(mut part: Bytes) -> Result<Content> {
    let head = part.split_to(part.iter().position(|it| *it == b'\n').map_or(0, |it| it + 1));
    Ok(Content { records: part, ..shelved::parse(&head)? })
}

pub struct Spool {
    shelf: Arc<dyn Shelf>,
    pub tenure: Tenure,
    run: String,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    /// In the order in which they are read.
    parts: VecDeque<Spooled>,
    bytes: u64,
    written: u64,
}

impl Spool {
    /// Also gives the parts that lie after `place`, and has that forget the runs of which nothing is left.
    pub async fn open(shelf: Arc<dyn Shelf>, place: &mut Place) -> Result<(Self, Vec<Spooled>)> {
        let tenure = Tenure::begin(shelf.clone()).await?;
        let mut parts =
            Vec::from_iter(shelf.list(PARTS).await?.iter().filter_map(|it| Spooled::parse(it)));
        place.spooled.retain(|run, _| parts.iter().any(|it| it.run == *run));
        parts.sort_by_key(|it| !it.is_before(place));
        let unread = parts.iter().filter(|it| !it.is_before(place)).cloned().collect();
        let kept =
            Kept { bytes: parts.iter().map(|it| it.bytes).sum(), parts: parts.into(), written: 0 };
        Ok((
            Self {
                shelf,
                tenure,
                run: uuid::Uuid::now_v7().simple().to_string(),
                kept: kept.into(),
            },
            unread,
        ))
    }

    pub fn has_room(&self, limit: u64) -> bool {
        let kept = self.kept.lock();
        kept.bytes < limit && kept.parts.len() < MAX_PARTS
    }

    /// The parts that an earlier run has spooled since this one began. `place` gives how far this one has read.
    pub async fn adopt(&self, place: impl FnOnce() -> Place) -> Result<Vec<Spooled>> {
        let (names, mut kept) = (self.shelf.list(PARTS).await?, self.kept.lock());
        let (place, known) =
            (place(), HashSet::<_>::from_iter(kept.parts.iter().map(|it| (&it.run, it.number))));
        let is_new = |it: &Spooled| {
            it.run != self.run && !it.is_before(&place) && !known.contains(&(&it.run, it.number))
        };
        let new = Vec::from_iter(names.iter().filter_map(|it| Spooled::parse(it)).filter(is_new));
        kept.bytes += new.iter().map(|it| it.bytes).sum::<u64>();
        kept.parts.extend(new.iter().cloned());
        Ok(new)
    }

    /// What a feed that acknowledges remembers of its session. That outlasts a reset, as the session does.
    pub async fn cursor(&self) -> Result<Option<Arc<str>>> {
        // What is no text is given as an empty one, which its feed finds damaged.
        let stored = self.shelf.get(CURSOR).await?;
        Ok(stored.map(|it| String::from_utf8(it).unwrap_or_default().into()))
    }

    pub async fn put(&self, content: &Content, cursor: Option<&str>) -> Result<Spooled> {
        let (head, number) =
            (serde_json::to_vec(content).map_err(Error::internal)?, self.kept.lock().written);
        let part = Spooled {
            run: self.run.clone(),
            number,
            bytes: ((head.len() + content.records.len()) as u64).next_multiple_of(BLOCK_BYTES),
        };
        seal(&*self.shelf, &part.name(), &[&head, b"\n", &content.records]).await?;
        if let Some(cursor) = cursor {
            self.shelf.put(CURSOR, cursor.as_bytes().into()).await?;
        }
        let mut kept = self.kept.lock();
        (kept.bytes, kept.written) = (kept.bytes + part.bytes, number + 1);
        kept.parts.push_back(part.clone());
        Ok(part)
    }

    pub async fn get(&self, part: &Spooled) -> Result<Content> {
        content_of(unseal(&*self.shelf, &part.name()).await?)
    }

    /// Deletes what a checkpoint is past.
    pub async fn release(&self, place: &Place) -> Result<()> {
        let done = {
            let mut kept = self.kept.lock();
            let done = Vec::from_iter(std::iter::from_fn(|| {
                kept.parts.pop_front_if(|it| it.is_before(place))
            }));
            kept.bytes -= done.iter().map(|it| it.bytes).sum::<u64>();
            done
        };
        let deletes =
            stream::iter(done).map(|it| async move { self.shelf.delete(&it.name()).await });
        deletes.buffer_unordered(16).try_collect().await
    }
}
