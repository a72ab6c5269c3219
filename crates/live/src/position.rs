//! Where a view is: in its own history, and in those of its sources.

use std::fmt;
use std::str::FromStr;

use freshet_core::journal::{Reach, Reaches};
use freshet_core::{Error, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// Stands for one state of one view's rows. Each run has an epoch of its own, so a position that a crash has undone never
/// comes to mean other rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Position {
    pub step: u64,
    pub(crate) epoch: u64,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:016x}", self.step, self.epoch)
    }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text
            .split_once('-')
            .and_then(|(step, epoch)| step.parse().ok().zip(u64::from_str_radix(epoch, 16).ok()));
        parts
            .map(|(step, epoch)| Self { step, epoch })
            .ok_or_else(|| Error::invalid(format!("`{text:.100}` is no position of a view")))
    }
}

impl From<Position> for String {
    fn from(position: Position) -> Self {
        position.to_string()
    }
}

impl TryFrom<String> for Position {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// A place in a source that a reader wants to see: `0/16B3748`, `shop:0/16B3748` or `clicks/0:41`.
#[derive(Clone, Debug)]
pub struct Goal {
    source: Option<String>,
    reach: Reach,
}

/// After a record that fills its page, `pg_current_wal_insert_lsn()` lies past the next page's header, where no reader gets
/// until more is written.
fn record_end(lsn: u64) -> u64 {
    const PAGE: u64 = 8 << 10;
    const SEGMENT: u64 = 16 << 20;
    if lsn % PAGE == 24 || lsn % SEGMENT == 40 { lsn - lsn % PAGE } else { lsn }
}

impl FromStr for Goal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (source, place) =
            text.rsplit_once(':').map_or((None, text), |it| (Some(it.0.into()), it.1));
        let half = |it| u32::from_str_radix(it, 16).ok().map(u64::from);
        let reach = match place.split_once('/') {
            Some((high, low)) => half(high)
                .zip(half(low))
                .map(|(high, low)| Reach::Log(record_end(high << 32 | low))),
            None => place
                .parse()
                .ok()
                .and_then(|it: u64| it.checked_add(1))
                .filter(|_| source.is_some())
                .map(Reach::Offset),
        };
        reach.map(|reach| Self { source, reach }).ok_or_else(|| {
            Error::invalid(format!("`{text:.100}` is no position of a source"))
                .with_help("write an LSN like `0/16B3748` or `shop:0/16B3748`, or a stream's partition and offset like `clicks/0:41`")
        })
    }
}

impl Goal {
    pub(crate) fn is_met(&self, reaches: &Reaches) -> Result<bool> {
        let alike = || {
            reaches
                .iter()
                .filter(|it| std::mem::discriminant(it.1) == std::mem::discriminant(&self.reach))
        };
        let found = match self.source.as_deref() {
            // A partition of which nothing has been read is known by its stream.
            Some(source) => {
                let stream = source
                    .rsplit_once('/')
                    .filter(|it| it.1.parse::<u32>().is_ok())
                    .map(|it| format!("{}/", it.0));
                alike()
                    .find(|it| **it.0 == *source)
                    .or_else(|| alike().find(|it| Some(&**it.0) == stream.as_deref()))
            }
            None => alike().exactly_one().ok(),
        };
        found.map(|it| *it.1 >= self.reach).ok_or_else(|| {
            let names = alike()
                .map(|it| {
                    it.0.split_inclusive('/').next().unwrap_or_default().replace('/', "/PARTITION")
                })
                .dedup()
                .join(", ");
            match names.is_empty() {
                true => Error::invalid("the view has no source with such positions"),
                false => Error::invalid(format!(
                    "the position must follow one of these and a colon: {names}"
                )),
            }
        })
    }
}
