//! What lies between a lane's task and its reader.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use freshet_core::source::{Partition, Position};
use freshet_core::time::{Clock, Micros};
use freshet_core::{Error, Result};
use freshet_log::Offset;
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::spool::Spooled;
use crate::shelved::{self, FORMAT};

/// How far a lane has been read. Checkpoints store it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Place {
    format: u32,
    /// How many messages came before it.
    pub offset: Offset,
    pub cursor: Option<Arc<str>>,
    /// That of the feed whose cursor it is.
    pub origin: String,
    /// When the server was last known to be heard.
    pub heard_at: Option<Micros>,
    pub has_ended: bool,
    /// For each run that has spooled, the last of its parts that has been read.
    pub spooled: BTreeMap<String, u64>,
}

impl Place {
    pub fn at(cursor: Option<String>) -> Self {
        Self {
            format: FORMAT,
            offset: 0,
            cursor: cursor.map(Into::into),
            origin: String::new(),
            heard_at: None,
            has_ended: false,
            spooled: BTreeMap::new(),
        }
    }

    pub fn ended(self) -> Self {
        Self { has_ended: true, ..self }
    }

    pub fn read(position: &Position) -> Result<Self> {
        shelved::parse(&position.0)
    }

    pub fn position(&self) -> Position {
        Position(serde_json::to_vec(self).unwrap_or_default().into())
    }
}

/// Messages that came together.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Content {
    pub format: u32,
    pub count: Offset,
    pub gaps: Vec<String>,
    pub heard_at: Micros,
    /// Packed, and numbered from 0.
    #[serde(skip)]
    pub records: Bytes,
    /// Set if it has moved, or is spooled.
    pub cursor: Option<Arc<str>>,
    #[serde(skip)]
    pub is_last: bool,
}

#[derive(Clone)]
pub struct Part {
    /// `None` if it is only on the shelf.
    pub content: Option<Content>,
    pub spooled: Option<Spooled>,
    pub bytes: u64,
}

impl From<Spooled> for Part {
    fn from(spooled: Spooled) -> Self {
        Self { content: None, bytes: spooled.bytes, spooled: Some(spooled) }
    }
}

pub struct Queue {
    pub name: Arc<str>,
    pub state: Mutex<State>,
    /// For a reader that waits.
    pub changed: Condvar,
    /// For a task that waits.
    pub has_room: Notify,
}

pub struct State {
    pub parts: VecDeque<Part>,
    /// Before the first of those.
    pub place: Place,
    /// Of the parts that are in memory.
    pub held_bytes: u64,
    /// All that have ever come, and gone.
    pub bytes: (u64, u64),
    /// Messages for which there was no room, that no reader has told of.
    pub dropped: u64,
    pub has_connected: bool,
    /// It is connected, and the server has no more for now.
    pub is_caught_up: bool,
    /// Its task has ended, and how.
    pub outcome: Option<Result<(), Error>>,
}

impl Queue {
    pub fn new(name: &str, place: Place) -> Self {
        let state = State {
            parts: VecDeque::new(),
            place,
            held_bytes: 0,
            bytes: (0, 0),
            dropped: 0,
            has_connected: false,
            is_caught_up: false,
            outcome: None,
        };
        Self {
            name: name.into(),
            state: state.into(),
            changed: Condvar::new(),
            has_room: Notify::new(),
        }
    }

    pub fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }

    /// A lane that had ended before is idle from the start.
    pub fn partition(&self) -> Partition {
        let state = self.state.lock();
        let modified = if state.place.has_ended { 0 } else { Clock::system().now() };
        Partition {
            key: self.name.clone(),
            version: Arc::default(),
            bytes: state.bytes.0,
            modified,
        }
    }
}

impl State {
    pub fn push(&mut self, part: Part) {
        self.held_bytes += if part.content.is_some() { part.bytes } else { 0 };
        self.bytes.0 += part.bytes;
        self.parts.push_back(part);
    }

    pub fn pop(&mut self) {
        if let Some(part) = self.parts.pop_front() {
            self.held_bytes -= if part.content.is_some() { part.bytes } else { 0 };
            self.bytes.1 += part.bytes;
        }
    }
}
