//! A database's tables as one sequence of changes: a copy of each, and then its transactions.
//!
//! The sequence comes in *passages*. A large transaction takes many, so only some end at a place
//! where a checkpoint may be taken.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::future::BoxFuture;
use serde_json::Value;

use crate::Result;
use crate::source::BadRecord;

/// Dropping it tells the server what has been acknowledged, and disconnects.
pub trait Journal: Send + Sync {
    /// The next passage, if one is ready. It doesn't wait.
    fn next(&self) -> Result<Option<Passage>>;

    /// Whether [`Self::next`] has a passage or an error.
    fn is_ready(&self) -> bool;

    /// Whether a checkpoint may be taken before its first passage.
    fn begins_at_place(&self) -> bool {
        true
    }

    /// How the passages that it has given, or has ready, stand to the database. It wakes the pipeline when that changes.
    fn currency(&self) -> Currency;

    /// A checkpoint holds this, and all its commits are done.
    fn acknowledge(&self, saved: &Value) -> Result<()>;
}

pub struct Passage {
    pub events: Vec<Event>,
    /// Where to resume after it. `None` within a transaction, and while tables that queries read
    /// together are at different positions.
    pub place: Option<Arc<dyn Place>>,
    /// The next checkpoint should not wait for its interval.
    pub is_urgent: bool,
    /// It was to catch up, and has.
    pub is_last: bool,
}

pub trait Place: Send + Sync {
    /// Checkpoints store this, so a journal must go on reading every form that it has ever written.
    fn save(&self) -> Result<Value>;

    /// False while the tables that queries read have yet to be copied whole.
    fn is_complete(&self) -> bool {
        true
    }

    /// How much the tables that queries read have of each source that people can name a place in, if that is known yet.
    fn reaches(&self, connection: &str) -> Option<Vec<(Arc<str>, Reach)>>;

    /// What a checkpoint must wait for, if a crash may yet undo this place.
    fn settle(&self) -> Option<BoxFuture<'static, Result<()>>> {
        None
    }
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Currency {
    Current,
    /// It is known to lack something, which is on its way.
    Behind,
    CutOff,
}

/// All of a source that comes before this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// In a database's log.
    Log(u64),
    /// In a stream's partition.
    Offset(u64),
}

/// By connection, or like `clicks/0`. A stream also has one like `clicks/`, for its partitions that are unread.
pub type Reaches = BTreeMap<Arc<str>, Reach>;

pub struct Event {
    /// An index into the subscription's selections.
    pub selection: usize,
    pub table: Arc<str>,
    pub change: Change,
    /// Values that have no form in their column's type. The rows have NULL in their place.
    pub unfit: Vec<BadRecord>,
}

pub enum Change {
    /// The edits from here to [`Self::CopyEnds`] make the table anew, from nothing. Another
    /// beginning may come first.
    CopyBegins(Layout),
    /// The copy has all transactions before this position.
    CopyEnds(u64),
    /// The rows are as they were, but further ones have these columns.
    Reshaped(Layout),
    Edits(Edits),
    /// All rows go, in the transaction just before this position.
    Truncated(u64),
    /// The edits so far end within a transaction, whose rest won't come. No more do before a copy.
    BrokenOff,
    /// The database no longer has the table.
    Dropped,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub columns: SchemaRef,
    /// For each column, a number that stays with it through a rename.
    pub ids: Vec<u64>,
    /// Without one, a row is known by all its values, and may be there more than once.
    pub key: Vec<usize>,
}

#[derive(Clone, Debug)]
pub struct Edits {
    pub rows: RecordBatch,
    /// For each row.
    pub ops: Vec<Op>,
    /// The row and column of each value that wasn't sent, because it is that of the row which this
    /// one replaces. In order.
    pub kept: Vec<(u32, u32)>,
    /// These end with the transaction just before this position.
    pub position: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// A row comes whose key no other has.
    Insert,
    /// A row takes the place of any that has its key.
    Replace,
    /// A row goes, if it is there. With a key, its other values may be anything.
    Delete,
    /// As `Delete`, for the row that the next one is an update of. That is in the same batch.
    Move,
}

impl Edits {
    pub fn all(op: Op, rows: RecordBatch, position: u64) -> Self {
        Self { ops: vec![op; rows.num_rows()], rows, kept: Vec::new(), position }
    }

    /// The columns that `row` keeps.
    pub fn kept_in(&self, row: usize) -> impl Iterator<Item = usize> {
        let first = self.kept.partition_point(|it| (it.0 as usize) < row);
        let own = self.kept[first..].iter().take_while(move |it| it.0 as usize == row);
        own.map(|it| it.1 as usize)
    }
}
