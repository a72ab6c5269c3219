//! A connection that has tables of its own, and a [`Journal`] of their changes.
//!
//! A pipeline subscribes once to each such connection, for all the tables that it mirrors or reads.
//! All calls may block, so none is made on an async task.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::journal::{Change, Journal, Layout};
use crate::options::Options;
use crate::sink::Sink;
use crate::{Error, Result};

/// The defaults are those of one that can only be queried, and keeps nothing for its subscribers.
pub trait Database: Send + Sync {
    /// Its tables and views.
    fn tables(&self) -> Result<Vec<TableId>> {
        Ok(Vec::new())
    }

    /// An existing table as something to write: the `named` columns, or without any all of them.
    fn insert_sink(&self, table: &TableId, _named: &[String]) -> Result<Arc<dyn Sink>> {
        Err(Error::invalid(format!("{table} can only be read")))
    }

    /// Refuses a selection whose options are wrong. It reaches no system.
    fn accepts(&self, selection: &Selection) -> Result<()> {
        selection.fixed.as_ref().map(drop).ok_or_else(no_mirrors)
    }

    /// Refuses a new subscription for which something is missing, naming all of it. Otherwise it
    /// gives what to warn of, and the tables of each selection. It changes nothing.
    fn check(&self, _: &Subscription) -> Result<Outlook> {
        Ok(Outlook::default())
    }

    /// Starts to follow. Whatever takes long, or has to wait for the server, is left to the journal.
    fn follow(&self, follow: Follow) -> Result<Box<dyn Journal>>;

    /// Whether no place ever falls within a copy, which then only has rows that come.
    fn has_whole_copies(&self) -> bool {
        false
    }

    /// Whether the journal of these tables ends by itself.
    fn is_bounded(&self, _: &[Selection]) -> bool {
        false
    }

    /// Where each table stood when a journal saved this.
    fn standings(&self, _saved: &Value) -> Result<Vec<Standing>> {
        Ok(Vec::new())
    }

    /// How far behind the server a journal that saved this is now.
    fn health(&self, _saved: &Value) -> Result<Health> {
        Ok(Health::default())
    }

    /// Drops what was created for a subscriber. Doing it twice is harmless.
    fn release(&self, _: &Subscriber, _saved: &Value) -> Result<()> {
        Ok(())
    }

    /// Starts to compare the tables of a journal that saved this with their mirrors.
    fn audit<'a>(
        &self,
        _: &Subscription,
        _saved: &Value,
        _: GoesOn<'a>,
    ) -> Result<Box<dyn Audit + 'a>> {
        Err(no_mirrors())
    }
}

fn no_mirrors() -> Error {
    Error::invalid("a MIRROR of this connection is not built")
        .with_help("write `CREATE TABLE … AS SELECT * FROM` for each table")
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableId {
    pub schema: String,
    pub name: String,
}

impl TableId {
    /// As the option `table` writes it.
    pub fn quoted(&self) -> String {
        [&self.schema, &self.name].map(|it| format!("\"{}\"", it.replace('"', "\"\""))).join(".")
    }
}

impl fmt::Display for TableId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

/// One life of a pipeline, on one of its connections.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscriber {
    pub pipeline: String,
    pub uuid: Uuid,
    pub connection: String,
}

#[derive(Clone, Debug)]
pub struct Subscription {
    pub subscriber: Subscriber,
    pub selections: Vec<Selection>,
}

/// The tables that one mirror or source wants.
#[derive(Clone, Debug)]
pub struct Selection {
    /// What checkpoints know it by.
    pub name: String,
    pub schema: String,
    /// Without one, the schema's tables as they come and go.
    pub table: Option<String>,
    /// The options that are the connector's own.
    pub options: Options,
    /// Set for a query, which can't follow a change to its columns or do without its table.
    pub fixed: Option<Fixed>,
}

#[derive(Clone, Debug)]
pub struct Fixed {
    pub columns: SchemaRef,
    pub key: Vec<usize>,
}

/// What makes a source a table of a database, whose changes a pipeline follows.
#[derive(Clone)]
pub struct Followed {
    pub connection: String,
    pub database: Arc<dyn Database>,
    pub table: TableId,
    pub options: Options,
    /// Columns of the source's schema.
    pub key: Vec<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Outlook {
    pub warnings: Vec<String>,
    /// For each selection.
    pub tables: Vec<Vec<String>>,
}

pub struct Follow {
    pub subscription: Subscription,
    /// What the last checkpoint has of the journal; null at first.
    pub saved: Value,
    /// Tables, each with its selection, that must be copied anew whatever was saved.
    pub lost: Vec<(usize, String)>,
    /// End once all that is there at the start has been given.
    pub until_caught_up: bool,
    /// How long a change may be kept waiting. If that is zero, each is given at once, even if a crash may undo it.
    pub patience: Duration,
    pub owner: Arc<dyn Owner>,
    /// Called from another thread when the journal has more to give.
    pub wake: Box<dyn Fn() + Send + Sync>,
}

/// What a journal asks of the run that it serves.
pub trait Owner: Send + Sync {
    /// Fails if another run has taken the pipeline over.
    fn confirm(&self) -> Result<()>;

    fn wishes(&self) -> Result<Wishes>;
}

/// By the name of a selection, and of its table.
pub type Wishes = BTreeMap<(String, String), Wish>;

/// What people have asked for one mirrored table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wish {
    pub is_paused: bool,
    /// Goes up each time that a new copy is asked for.
    pub copies: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Standing {
    pub selection: String,
    pub table: String,
    pub stage: Stage,
    /// How far a copy has come, or why the table is where it is.
    pub detail: Option<String>,
    /// How many copies have been completed.
    pub copies: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Copying,
    Following,
    Paused,
    SetAside,
    Dropped,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Copying => "copying",
            Self::Following => "following",
            Self::Paused => "paused",
            Self::SetAside => "set aside",
            Self::Dropped => "dropped",
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Health {
    /// What holds the pipeline's place on the server.
    pub slot: String,
    pub lag_bytes: Option<u64>,
    pub lag_seconds: Option<f64>,
    pub retained_bytes: Option<u64>,
    pub warnings: Vec<String>,
}

/// An audit asks this often, also while it waits for its server, and ends with its error.
pub type GoesOn<'a> = &'a dyn Fn() -> Result<()>;

/// The database at one position, and the changes that lead there from wherever the mirrors are.
///
/// It holds the journal's place from when it is made. So a mirror that is read after that, and
/// before [`Self::catch_up`], has every change that isn't given here.
pub trait Audit {
    /// Fixes the position, and gives the changes to these tables, each by its index. Each comes
    /// with its selection, and the position that its mirror has.
    fn catch_up(
        &mut self,
        tables: &[(usize, String, u64)],
        visit: &mut dyn FnMut(usize, &Layout, Change) -> Result<()>,
    ) -> Result<()>;

    /// The position, as the server writes it.
    fn position(&self) -> String;

    /// The columns of one of those tables, or why it can't be compared just now.
    fn layout(&self, table: usize) -> Result<Layout, String>;

    /// Gives all its rows. It may be called again.
    fn scan(
        &mut self,
        table: usize,
        visit: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()>;
}
