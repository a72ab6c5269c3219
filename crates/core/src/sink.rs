//! A sink takes rows in two phases. Writers, one for each worker, *prepare* work that readers can't
//! see yet. Once a checkpoint holds that work, the sink *commits* it, and does so again after a
//! crash. Each commit leaves a [`Stamp`] on the target, which is what makes repeating it harmless.
//!
//! A sink that delivers at least once may send as it goes, prepare nothing, and never be committed.
//! One that sends in the background tells of its [`Backlog`], by which the pipeline paces itself.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::source::BadRecord;
use crate::time::Micros;
use crate::{Error, Result};

#[async_trait]
pub trait Sink: Send + Sync {
    /// The columns that writers must be given: these types exactly, and no NULL where not nullable.
    fn schema(&self) -> SchemaRef;

    /// What is written and with what guarantee, in a line that holds no secret.
    fn describe(&self) -> String;

    /// Whether the target keeps the rows that it is given, as a table does.
    fn is_stored(&self) -> bool {
        false
    }

    /// Whether those rows are a state of the pipeline, even if they only come.
    fn is_in_checkpoints(&self) -> bool {
        false
    }

    /// Set if the target takes each checkpoint's changes as one transaction, from the first writer alone: to how often it
    /// wants one.
    fn transaction_interval(&self) -> Option<Duration> {
        None
    }

    /// Whether the order of the target's rows means something, so that a statement has one writer.
    fn is_ordered(&self) -> bool {
        !self.is_stored()
    }

    /// Set if a pipeline can write this place under only one name, since it has room for one stamp.
    fn place(&self) -> Option<String> {
        None
    }

    /// Set if it sends to another system, which keeps what it has been sent whatever becomes of the pipeline: where
    /// to. Each statement that writes there then has a sink of its own.
    fn destination(&self) -> Option<String> {
        None
    }

    /// Whether several processes can open it at once, for one of them to commit what all have prepared.
    fn is_divisible(&self) -> bool {
        false
    }

    /// Whether its writers can go on preparing work while earlier commits wait for an outage to end.
    fn can_be_owed(&self) -> bool {
        false
    }

    /// Whether its writers may give records as [`SinkWriter::refused`].
    fn may_refuse(&self) -> bool {
        false
    }

    /// Refuses changes that this sink can't apply. Asked while planning.
    fn accepts(&self, changes: &Changes) -> Result<()> {
        match changes {
            Changes::Appends => Ok(()),
            _ => {
                Err(Error::invalid("this target only takes new rows, but the query's rows change")
                    .with_help("select from `changes(…)` to write each change as a row"))
            }
        }
    }

    /// Gives it its name in a pipeline, and a shelf of its own, before anything else is asked of it.
    fn attach(&self, _name: &str, _shelf: Arc<dyn Shelf>) {}

    /// What the target knows of `pipeline`; `None` for a sink that keeps no stamps. Changes nothing.
    async fn inspect(&self, pipeline: &str) -> Result<Option<Target>>;

    /// Creates the target if it is ours to create and is missing, and gives a writer per worker.
    async fn open(&self, request: &WriteRequest) -> Result<Vec<Box<dyn SinkWriter>>>;

    /// Makes prepared work visible in one atomic step, as [`Commit::is_due`] decides.
    async fn commit(&self, commit: &Commit) -> Result<()>;

    /// Keeps the target's present rows within reach under `label`. Gives the work whose commit
    /// returns to them, or `None` if this sink can't go back. Without a label, that work returns to no
    /// rows at all.
    async fn pin(&self, _label: Option<&str>) -> Result<Option<Prepared>> {
        Ok(None)
    }

    /// Refuses to return to a pin if that can't be done, or would take away others' rows.
    async fn check_return(&self, _pipeline: &str, _pin: &Prepared) -> Result<()> {
        Err(Error::invalid("this target can't go back"))
    }

    /// How long a call that blocks may wait for the target from now on.
    fn set_patience(&self, _: Duration) {}

    /// Set while a pipeline has it open, if it sends in the background. An error is why it has given up.
    fn backlog(&self) -> Option<Result<Backlog>> {
        None
    }
}

/// What a sink has taken, and its target hasn't yet.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Backlog {
    pub bytes: u64,
    /// It has work left. A run doesn't end before that is done, unless it is stopped.
    pub is_busy: bool,
    /// The pipeline should read nothing for now.
    pub is_full: bool,
    /// Its last attempt failed.
    pub is_down: bool,
    /// A writer has records to give as [`SinkWriter::refused`].
    pub has_refused: bool,
}

impl Backlog {
    /// That of two sinks together.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            is_busy: self.is_busy || other.is_busy,
            is_full: self.is_full || other.is_full,
            is_down: self.is_down || other.is_down,
            has_refused: self.has_refused || other.has_refused,
        }
    }
}

/// Named objects that are as durable as a pipeline's checkpoints, and go with the pipeline. A sink keeps there what
/// its target has no room for, and a source what can't be read twice.
#[async_trait]
pub trait Shelf: Send + Sync {
    async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()>;

    async fn get(&self, name: &str) -> Result<Option<Vec<u8>>>;

    /// The names within a folder, in order.
    async fn list(&self, folder: &str) -> Result<Vec<String>>;

    async fn delete(&self, name: &str) -> Result<()>;
}

/// A sink's target, as one pipeline finds it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub exists: bool,
    /// A pipeline of this name created it.
    pub created_here: bool,
    pub has_rows: bool,
    pub stamp: Option<Stamp>,
}

/// How a result changes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Changes {
    /// Rows only come.
    #[default]
    Appends,
    /// Rows come and go, and no two at a time are equal in these columns, NULL being equal to NULL.
    /// With no columns, there is one row at most.
    Keyed(Vec<usize>),
    /// Rows come and go, and may be there more than once.
    Unkeyed,
}

#[derive(Clone, Debug, Default)]
pub struct WriteRequest {
    /// Who writes. A batch statement has no name, and leaves no lasting mark as a creator.
    pub pipeline: Option<String>,
    /// The first commit will replace what this pipeline wrote before, so the shape may change.
    pub replace: bool,
    /// The pipeline has taken no checkpoint since it began, or started over.
    pub is_first: bool,
    pub changes: Changes,
    pub writers: usize,
    /// What all the writers together may hold in memory.
    pub memory: usize,
}

/// Called on a worker's own thread, where it does its encoding. It blocks only to hold back a
/// worker that is outrunning the target.
pub trait SinkWriter: Send {
    fn write(&mut self, rows: &RecordBatch) -> Result<()>;

    /// Takes the place of [`Self::write`] where rows come and go. Each weight says how many copies
    /// of its row come or, if negative, go; none is 0. A row that goes is whole, and was there.
    ///
    /// Within a run, all changes of one key, or without a key of one row, reach one writer, in
    /// order. A key's old row goes before its new one comes.
    fn change(&mut self, _rows: &RecordBatch, _weights: &[i64]) -> Result<()> {
        Err(Error::internal("a sink was given changes that it hadn't accepted"))
    }

    /// No more rows are ready for now. A sink that sends at once must have sent them on return, or have
    /// them in its backlog.
    fn end_tick(&mut self) -> Result<()> {
        Ok(())
    }

    /// The records since the last call that the target will never take. A pipeline asks after each tick.
    fn refused(&mut self) -> Vec<BadRecord> {
        Vec::new()
    }

    /// Tells a pipeline's writer the time, at the end of each tick, and whether the run ends with it. It gives
    /// the time at which it wants a checkpoint, even if no more rows come.
    fn keep_time(&mut self, _now: Micros, _is_last: bool) -> Option<Micros> {
        None
    }

    /// Gives a statement's writer what resolves if that is cancelled. One that may wait long must then fail with it.
    fn give_up_at(&mut self, _cancelled: BoxFuture<'static, Error>) {}

    /// Hands over all rows written since the last call, if any. The future resolves once they are
    /// durable, and the writer goes on meanwhile.
    fn prepare(&mut self) -> Result<Option<BoxFuture<'static, Result<Prepared>>>> {
        Ok(None)
    }
}

/// One writer's durable, uncommitted work, in its sink's own words. Checkpoints store it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Prepared(pub serde_json::Value);

/// The last checkpoint of a pipeline that a target has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// The pipeline's identity, renewed by a reset.
    pub uuid: Uuid,
    pub checkpoint: u64,
}

impl Stamp {
    /// Its name on a shelf. A later one sorts after it.
    pub fn name(self) -> String {
        format!("{:020}_{}", self.checkpoint, self.uuid)
    }

    /// The latest among the names in a folder.
    pub async fn last_on(shelf: &dyn Shelf, folder: &str) -> Result<Option<Self>> {
        let stamp = |name: &String| {
            let (checkpoint, uuid) = name.split_once('_')?;
            Some(Self { uuid: uuid.parse().ok()?, checkpoint: checkpoint.parse().ok()? })
        };
        Ok(shelf.list(folder).await?.iter().rev().find_map(stamp))
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "checkpoint {} of {}", self.checkpoint, self.uuid)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    /// As in [`WriteRequest`]. Without a name, the stamp is left on the commit alone.
    pub pipeline: Option<String>,
    pub stamp: Stamp,
    /// The stamp that the target must bear. Commits thus form a chain, with no gap and no repeat.
    pub previous: Option<Stamp>,
    /// Remove what this pipeline wrote before, in the same step. There may then be no work.
    pub replace: bool,
    pub work: Vec<Prepared>,
}

impl Commit {
    /// Whether a target that bears `found` has yet to take this commit.
    pub fn is_due(&self, found: Option<Stamp>) -> Result<bool> {
        let taken = found.is_some_and(|found| {
            found.uuid == self.stamp.uuid && found.checkpoint >= self.stamp.checkpoint
        });
        if taken || found == self.previous {
            return Ok(!taken);
        }
        let name = |stamp: Option<Stamp>| stamp.map_or("no checkpoint".into(), |it| it.to_string());
        Err(Error::failed(format!(
            "the target is at {}, but this commit follows {}",
            name(found),
            name(self.previous)
        ))
        .with_help("the pipeline was reset elsewhere, or the target was dropped or restored"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_lands_once_and_only_after_its_predecessor() {
        let stamp = |uuid, checkpoint| Stamp { uuid: Uuid::from_u128(uuid), checkpoint };
        let commit = Commit {
            pipeline: None,
            stamp: stamp(1, 7),
            previous: Some(stamp(1, 4)),
            replace: false,
            work: vec![],
        };
        assert!(commit.is_due(Some(stamp(1, 4))).unwrap());
        assert!(!commit.is_due(Some(stamp(1, 7))).unwrap());
        assert!(!commit.is_due(Some(stamp(1, 9))).unwrap());
        for found in [None, Some(stamp(1, 2)), Some(stamp(2, 9))] {
            assert!(commit.is_due(found).is_err());
        }
    }
}
