//! A source is a set of partitions, each an ordered sequence of records. A file is one partition.
//!
//! Reading has two halves. [`PartitionReader::next`] cuts the next block of whole records, in
//! order, one caller at a time. [`Block::decode`] does the costly part, on any thread, so one
//! partition can keep every worker busy. Scheduling, event time, rejects and saving positions
//! belong to the caller. All calls may block, so none is made on an async task.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::future::BoxFuture;
use uuid::Uuid;

use crate::condition::Condition;
use crate::database::Followed;
use crate::journal::Reach;
use crate::sink::Shelf;
use crate::time::Micros;
use crate::{Error, Result};

pub trait Source: Send + Sync {
    /// The stored columns, followed by one column for each metadata key that was asked for, and
    /// then by the [`Self::log_columns`].
    fn schema(&self) -> SchemaRef;

    fn log_columns(&self) -> LogColumns {
        LogColumns::default()
    }

    /// Whether the image of a row that goes always follows that of its coming, and is equal to it.
    fn is_log_exact(&self) -> bool {
        false
    }

    /// Set if the partitions are only what a database's table holds now, which is what a batch
    /// reads. A pipeline then follows the database's journal instead.
    fn followed(&self) -> Option<Result<Followed>> {
        None
    }

    /// A source that has all the rows for which `condition` holds, if it can leave others out.
    fn filtered(&self, _condition: &Condition) -> Option<Arc<dyn Source>> {
        None
    }

    /// How one that is filtered finds its rows, for a plan: `by the index by_name`.
    fn access(&self) -> Option<String> {
        None
    }

    /// What is read, in a line that holds no secret: `json files at bids/*.json`.
    fn describe(&self) -> String;

    /// How often a record counts in a pipeline, whatever fails.
    fn guarantee(&self) -> &'static str {
        "exactly once"
    }

    /// Whether its readers may tell of [`PartitionReader::gaps`].
    fn may_have_gaps(&self) -> bool {
        false
    }

    /// Gives it a shelf of its own, before [`Self::subscribe`], and says if the run will [`Self::watch`] it.
    fn attach(&self, _shelf: Arc<dyn Shelf>, _follows: bool) {}

    /// Whether the input ends. If not, [`Self::watch`] tells of more.
    fn is_bounded(&self) -> bool;

    /// Tells it, before anything is listed, which pipeline reads it. A reset or a rollback gives that
    /// another `life`. `saved` are the positions that it goes on from, by partition, if it has run before.
    fn subscribe(
        &self,
        _pipeline: &str,
        _life: Uuid,
        _saved: Option<&mut dyn Iterator<Item = (&str, &Position)>>,
    ) -> Result<()> {
        Ok(())
    }

    /// Whether another process can [`Self::open`] a partition that this one has listed, once it has subscribed too.
    fn is_divisible(&self) -> bool {
        false
    }

    /// Refuses a partition that another process has listed, if this one can't reach it.
    fn check_reach(&self, _partition: &Partition) -> Result<()> {
        Ok(())
    }

    /// Whether it can be watched only after [`Self::subscribe`].
    fn needs_subscriber(&self) -> bool {
        false
    }

    /// Where a pipeline begins in a partition that it has listed, if that must be in its first checkpoint.
    fn start_of(&self, _key: &str) -> Option<Position> {
        None
    }

    /// What to await once a checkpoint holds these partitions' positions, if the source wants to know.
    fn acknowledge(
        &self,
        _positions: &mut dyn Iterator<Item = (&str, &Position)>,
    ) -> Option<BoxFuture<'static, Result<()>>> {
        None
    }

    /// How much of it these positions have, if people can name a place in it.
    fn reaches(
        &self,
        _positions: &mut dyn Iterator<Item = (&str, &Position)>,
    ) -> Vec<(Arc<str>, Reach)> {
        Vec::new()
    }

    /// Whether it may lack records even though its readers have caught up, as while it reconnects.
    fn is_behind(&self) -> bool {
        false
    }

    /// The partitions that exist now, in the order in which to read them.
    fn list(&self) -> Result<Vec<Partition>>;

    /// Tells `changed`, from another thread, of each partition that is new or differs from `known`,
    /// until the returned guard is dropped. An error ends the watch.
    fn watch(&self, known: &[Partition], changed: Watcher) -> Result<Box<dyn Send>>;

    /// A reader for what `partition` holds past `request.from`. This call is quick: it may start a
    /// fetch in the background, but all waiting and checking is left to the reader.
    fn open(&self, partition: &Partition, request: &ReadRequest) -> Box<dyn PartitionReader>;

    /// How many partitions are worth opening before their turn, to hide a store's latency.
    fn read_ahead(&self) -> usize {
        0
    }

    /// What partitions' keys are relative to, if that can differ from run to run.
    fn anchor(&self) -> String {
        String::new()
    }

    /// The key now of a partition that was saved as `key`, under another `anchor`.
    fn rekey(&self, key: Arc<str>, _anchor: &str) -> Arc<str> {
        key
    }

    /// Decodes a record that was rejected once, and perhaps mended since, into these columns.
    fn decode_again(&self, _record: &Record, _columns: &Arc<[usize]>) -> Result<Decoded> {
        Err(Error::invalid("this source's records can't be replayed"))
    }

    /// Whether a partition that was once read can still be read, whatever [`Self::list`] matches.
    fn still_has(&self, key: &str) -> Result<bool>;

    /// Whether a partition that is listed has lost records after a position, or after its beginning,
    /// that a reader wouldn't miss.
    fn has_lost(&self, _key: &str, _after: Option<&Position>) -> Result<bool> {
        Ok(false)
    }
}

/// The last columns of a source whose records replace or delete earlier ones. Each of its rows is
/// then an *image* of a row of the table, and a record may give none, one or several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogColumns {
    /// The first is a boolean, set in the image of a row that goes. If the table has a key, such an
    /// image may be NULL in its other columns.
    pub has_deletes: bool,
    /// If the table has a key, so many follow by which a later image sorts after an earlier one.
    /// No two images are equal in all of them, and each has the same values at every reading.
    pub order: usize,
}

impl LogColumns {
    pub fn count(self) -> usize {
        usize::from(self.has_deletes) + self.order
    }
}

pub type Watcher = Box<dyn Fn(Result<Partition>) + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Partition {
    /// Its name in checkpoints and messages: a file's path.
    pub key: Arc<str>,
    /// Differs whenever the contents may differ.
    pub version: Arc<str>,
    pub bytes: u64,
    pub modified: Micros,
}

/// How far a partition has been read. Only its source knows what the bytes mean. Checkpoints store
/// them, so a source must go on reading every form that it has ever written.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Position(pub Box<[u8]>);

#[derive(Clone, Debug)]
pub struct ReadRequest {
    /// The wanted columns of [`Source::schema`], ascending. There may be none.
    pub columns: Arc<[usize]>,
    pub from: Option<Position>,
    pub appetite: Appetite,
}

/// How much a block should have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Appetite {
    /// Only the first few records are wanted, and their position won't be kept.
    Peek,
    Usual,
    /// Each block costs a call to another process, so large ones are better than those that fit the cache.
    Bulk,
}

pub trait PartitionReader: Send {
    /// The next block, or `None` once the reader has caught up. Errors name the partition.
    fn next(&mut self) -> Result<Option<Block>>;

    /// How many of [`Partition::bytes`] lie behind the reader, for showing progress.
    fn bytes_done(&self) -> u64;

    /// Whether another reader could go on from here at little cost.
    fn is_cheap_to_reopen(&self) -> bool {
        false
    }

    /// The losses that it has come upon since the last call.
    fn gaps(&mut self) -> Vec<Gap> {
        Vec::new()
    }

    /// Of the last block.
    fn order(&self) -> Order {
        Order::Kept
    }
}

/// Records that were, or may have been, lost before they were read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gap {
    pub partition: String,
    /// Which records, and why.
    pub what: String,
}

/// How a block's records stand to each other in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Each came after the one before it.
    Kept,
    /// They came at once, with those of the blocks up to the next that `is_last`, so none makes another
    /// late. Only for a source with one partition.
    AtOnce { is_last: bool },
}

/// Whole records, not yet decoded. There may be none, if only the position moved.
pub struct Block {
    /// Where to resume once these records count.
    pub end: Position,
    pub decode: Box<dyn FnOnce() -> Result<Decoded> + Send>,
}

pub struct Decoded {
    /// The good records, in order, with the wanted columns.
    pub rows: RecordBatch,
    /// The others, in order.
    pub bad: Vec<BadRecord>,
    pub records: Box<dyn Records>,
}

/// Leads from a decoded row back to its record, for the rare row that is rejected later.
pub trait Records: Send {
    fn record(&self, row: usize) -> Record;

    /// When each row's record reached its broker or stream. It moves the watermark no further than that.
    fn arrivals(&self) -> Option<&[Micros]> {
        None
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Where it is, as people would look for it: `bids/a.json:17`.
    pub position: String,
    /// The record as it was written.
    pub payload: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadRecord {
    pub record: Record,
    /// The column and the cause and, if there is one, the fix.
    pub error: String,
}
