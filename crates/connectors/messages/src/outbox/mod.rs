//! A sink of messages. Writers pack rows into *parcels*, and one *courier* sends these in order, through a
//! [`Link`] that it makes anew whenever one fails.
//!
//! A parcel is released to the courier by its commit or, at least once, as soon as it is packed. A checkpoint puts
//! those that are unsent on the shelf. So no commit waits for the target, and a parcel has the same name and the
//! same batches at every attempt, by which a target can tell a repeat.

mod courier;
pub(crate) mod delivery;
mod ledger;
mod sink;
mod writer;

use std::time::Duration;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use freshet_core::options::Size;
use freshet_core::sink::Changes;
use freshet_core::{Error, Result};
use freshet_streams::{Delivery, Encoder, Push};
use schemars::JsonSchema;
use serde::Deserialize;

pub use self::sink::Outbox;
use crate::Letter;

#[async_trait]
pub trait Destination: Send + Sync + 'static {
    /// What is written, in a line that holds no secret.
    fn describe(&self) -> String;

    fn repeats(&self) -> Repeats;

    fn limits(&self) -> Limits;

    /// As [`freshet_core::sink::Sink::transaction_interval`].
    fn transaction_interval(&self) -> Option<Duration> {
        None
    }

    /// How much longer the target is to be left alone.
    fn pause(&self) -> Duration {
        Duration::ZERO
    }

    /// Refuses changes that the target can't follow.
    fn composer(&self, changes: &Changes) -> Result<Box<dyn Composer>>;

    /// `identity` names the sender for as long as its pipeline exists.
    async fn connect(&self, identity: &str, changes: &Changes) -> Result<Box<dyn Link>>;
}

/// What a target does with a batch that it is sent again.
#[derive(Clone, Copy)]
pub enum Repeats {
    Count,
    /// With the condition for that, if there is one.
    AreDropped(&'static str),
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// Of a batch. A letter that is larger goes alone.
    pub letters: usize,
    pub bytes: usize,
    /// How long rows that are sent at once wait for others.
    pub linger: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { letters: 1000, bytes: 4 << 20, linger: Duration::ZERO }
    }
}

/// Makes letters of rows, on a worker. Their keys and values mean whatever its destination's links take them to.
pub trait Composer: Send {
    fn compose(&mut self, rows: &RecordBatch, weights: &[i64], push: Push) -> Result<()>;

    /// Gives what it has held back.
    fn finish(&mut self, _push: Push) -> Result<()> {
        Ok(())
    }

    /// Comes first, on one worker, if the pipeline has sent nothing since it began or started over.
    fn begin(&mut self, _push: Push) -> Result<()> {
        Ok(())
    }

    /// The rows so far are those of a checkpoint.
    fn commit(&mut self, _push: Push) -> Result<()> {
        Ok(())
    }
}

impl Composer for Encoder {
    fn compose(&mut self, rows: &RecordBatch, weights: &[i64], push: Push) -> Result<()> {
        self.change(rows, weights, push)
    }

    fn finish(&mut self, push: Push) -> Result<()> {
        self.bury(push)
    }
}

impl dyn Composer {
    /// An encoder, unless its records can't tell of such changes.
    pub fn of(encoder: Encoder, changes: &Changes, fix: &str) -> Result<Box<Self>> {
        let hint = match changes {
            Changes::Keyed(key) if key.is_empty() => {
                "; a constant column can stand for the key of a single row"
            }
            Changes::Keyed(_) => {
                "; the key is that of the query's GROUP BY, as it is written there"
            }
            _ => "",
        };
        match encoder.takes(changes) {
            true => Ok(Box::new(encoder)),
            false => Err(Error::invalid(
                "the query's rows change, and the target can't tell which one a change is of",
            )
            .with_help(format!(
                "{fix}select from `changes(…)` to write each change as a row{hint}"
            ))),
        }
    }
}

#[async_trait]
pub trait Link: Send {
    /// Returns once the target has the batch, but for the letters, by their places in it, that it names. An error
    /// of the kind `Data` means that it took none because of some, which are then found by halving.
    async fn send(&mut self, batch: &Batch<'_>) -> Result<Vec<(usize, Verdict)>>;
}

pub enum Verdict {
    /// For good.
    Refused(String),
    Later(String),
}

pub struct Batch<'a> {
    parcel: &'a str,
    pub letters: &'a [Letter<'a>],
}

impl Batch<'_> {
    /// The same at every attempt. Of one sender's letters, a later one's sorts after an earlier one's.
    pub fn id_of(&self, letter: &Letter) -> String {
        format!("{}-{:010}", self.parcel, letter.offset)
    }

    /// The same for the same letters.
    pub fn id(&self) -> String {
        format!(
            "{}-{}",
            self.letters.first().map_or(String::new(), |it| self.id_of(it)),
            self.letters.len()
        )
    }
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
pub struct Sending {
    /// With `at_least_once`, rows are sent at once, and not after their checkpoint. That is the default for new rows
    /// where the server can't tell a repeat.
    pub delivery: Option<Delivery>,
    /// While the server is down, the pipeline reads nothing, with `wait`, which is the default. With `spool` it goes
    /// on, and this sink catches up later.
    pub when_down: Option<WhenDown>,
    /// A batch that fails again after so many retries counts as refused. By default, a pipeline tries for ever.
    pub max_retries: Option<u16>,
    /// The most that waits on disk, for the pipeline or for a sink that is down. By default, `10GiB`.
    pub max_spool_size: Option<Size>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WhenDown {
    Wait,
    Spool,
}

impl Sending {
    /// The user has asked for no less.
    pub fn insists(&self) -> bool {
        self.delivery == Some(Delivery::ExactlyOnce)
    }

    pub fn allows_repeats(&self) -> bool {
        self.delivery == Some(Delivery::AtLeastOnce)
    }
}
