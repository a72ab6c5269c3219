//! Reads one file from a bookmark to the end that it had on opening. What is the same for every
//! format is here: skipping an unchanged file, moving the position, and naming the file in errors.

mod parquet;
mod text;

use std::sync::Arc;
use std::time::{Duration, Instant};

use freshet_core::source::{
    Appetite, Block, Decoded, Partition, PartitionReader, Position, ReadRequest,
};
use freshet_core::time::Clock;
use freshet_core::{Error, Result};
use freshet_formats::Places;

pub use self::parquet::{Pinned, is_whole};
use crate::follow::PATIENCE;
use crate::position::Bookmark;
use crate::source::{Decoding, Table};
use crate::storage::{Content, Facts, Storage, Version};

type Decode = Box<dyn FnOnce() -> Result<(Decoded, Option<Places>)> + Send>;

/// What a format's reader gives next.
struct Step {
    records: Option<Decode>,
    end: Bookmark,
    bytes_done: u64,
    is_last: bool,
}

trait Cursor: Send {
    /// Isn't called again after the last step. `None` if there is nothing yet to note.
    fn step(&mut self, file: &OpenFile) -> Result<Option<Step>>;

    fn can_seek(&self) -> bool {
        false
    }
}

/// What a cursor needs to know.
struct OpenFile {
    table: Arc<Table>,
    decoding: Arc<Decoding>,
    key: Arc<str>,
    content: Arc<dyn Content>,
    facts: Facts,
    appetite: Appetite,
}

impl OpenFile {
    /// A writer may be amid that line, and so this is said seldom.
    fn tell_of_open_line(&self) {
        let mut told = self.table.told_of_open_line.lock();
        if told.is_none_or(|it| it.elapsed() > 10 * PATIENCE) {
            *told = Some(Instant::now());
            tracing::info!("{}: its last line is read once it has a line end", self.key);
        }
    }

    /// Notes that a followed file ends in the middle of something, which is `error` if it lasts.
    fn wait_for_more(&self, error: Error) -> Result<()> {
        let error = named(&self.key, error).with_help(
            "it has been like this for a minute, so it is damaged; restore it or remove it",
        );
        let age = Clock::system().now().saturating_sub(self.facts.modified);
        let Some(left) = PATIENCE.checked_sub(Duration::from_micros(age.try_into().unwrap_or(0)))
        else {
            return Err(error);
        };
        let entry = (self.facts.version, Instant::now() + left, error);
        self.table.unfinished.lock().insert(self.key.clone(), entry);
        Ok(())
    }
}

enum State {
    Waiting { decoding: Arc<Decoding>, from: Option<Bookmark>, appetite: Appetite },
    Reading(OpenFile, Box<dyn Cursor>),
    Failed(Error),
    Done,
}

pub struct FileReader {
    table: Arc<Table>,
    listed: Partition,
    /// Its place among the files, if the table has a key.
    rank: Option<Arc<[u8]>>,
    content: Option<Arc<dyn Content>>,
    state: State,
    position: Option<Position>,
    bytes_done: u64,
    is_local: bool,
}

impl FileReader {
    pub fn new(
        table: Arc<Table>,
        storage: Result<Arc<dyn Storage>>,
        listed: &Partition,
        rank: Option<Arc<[u8]>>,
        request: &ReadRequest,
    ) -> Self {
        let (listed, position) = (listed.clone(), request.from.clone());
        let is_local = storage.as_ref().is_ok_and(|it| it.as_local().is_some());
        let mut reader = Self {
            table,
            listed,
            rank,
            content: None,
            state: State::Done,
            position,
            bytes_done: 0,
            is_local,
        };
        reader.state = reader.prepare(storage, request).unwrap_or_else(State::Failed);
        reader
    }

    fn prepare(
        &mut self,
        storage: Result<Arc<dyn Storage>>,
        request: &ReadRequest,
    ) -> Result<State> {
        let storage = storage?;
        let from = request.from.as_ref().map(|it| Bookmark::decode(it, self.rank.as_deref()));
        let (from, version) = (from.transpose()?, Version::of(&self.listed.version));
        if from.is_some_and(|it| it.is_at_end_of(version, self.table.follow)) {
            return Ok(State::Done);
        }
        let decoding = self.table.decoding(&request.columns)?;
        self.content = Some(storage.open(&self.listed, self.table.format));
        Ok(State::Waiting { decoding, from, appetite: request.appetite })
    }

    fn advance(&mut self) -> Result<Option<Block>> {
        let (file, mut cursor) =
            match (std::mem::replace(&mut self.state, State::Done), &self.content) {
                (State::Failed(error), _) => return Err(error),
                (State::Done, _) | (_, None) => return Ok(None),
                (State::Reading(file, cursor), _) => (file, cursor),
                (State::Waiting { decoding, from, appetite }, Some(content)) => {
                    let (table, key) = (self.table.clone(), self.listed.key.clone());
                    let (facts, content) = (content.facts()?, content.clone());
                    if from.is_some_and(|it| it.is_at_end_of(facts.version, table.follow)) {
                        return Ok(None);
                    }
                    let file = OpenFile { table, decoding, key, content, facts, appetite };
                    let cursor = match &file.decoding.text {
                        Some(decoder) => text::open(&file, decoder.clone(), from)?,
                        None => parquet::open(&file, from)?,
                    };
                    (file, cursor)
                }
            };
        let Some(Step { records, end, bytes_done, is_last }) = cursor.step(&file)? else {
            return Ok(None);
        };
        self.bytes_done = bytes_done;
        let end = end.encode(self.rank.as_deref())?;
        if records.is_none() && self.position.as_ref() == Some(&end) {
            return Ok(None);
        }
        self.position = Some(end.clone());

        let (decoding, key, modified) =
            (file.decoding.clone(), file.key.clone(), file.facts.modified);
        let rank = self.rank.clone().unwrap_or_default();
        let decode = Box::new(move || {
            let Some(records) = records else { return Ok(decoding.columns.no_rows(key)) };
            let (decoded, places) = records().map_err(|error| named(&key, error))?;
            decoding.columns.complete(decoded, places, &key, &rank, modified)
        });
        if !is_last {
            self.state = State::Reading(file, cursor);
        }
        Ok(Some(Block { end, decode }))
    }
}

impl PartitionReader for FileReader {
    fn next(&mut self) -> Result<Option<Block>> {
        let result = match self.advance().map_err(|error| named(&self.listed.key, error)) {
            // If another file has taken its name, the watch will tell of that one.
            Err(error)
                if self.table.follow && self.content.as_ref().is_some_and(|it| it.is_gone()) =>
            {
                tracing::warn!("{error}");
                Ok(None)
            }
            Err(error) => {
                self.state = State::Failed(error.clone());
                Err(error)
            }
            block => block,
        };
        if !matches!(self.state, State::Reading(..)) {
            self.content = None;
        }
        result
    }

    fn is_cheap_to_reopen(&self) -> bool {
        self.is_local && matches!(&self.state, State::Reading(_, cursor) if cursor.can_seek())
    }

    fn bytes_done(&self) -> u64 {
        match self.state {
            State::Done => self.listed.bytes,
            _ => self.bytes_done.min(self.listed.bytes),
        }
    }
}

/// Puts the file's name in front, unless a decoder has.
pub fn named(key: &str, error: Error) -> Error {
    let is_named = error.to_string().strip_prefix(key).is_some_and(|rest| rest.starts_with(':'));
    if is_named { error } else { error.context(key) }
}

fn other_format() -> Error {
    Error::invalid("its saved position is that of a file of another format")
        .with_help("put the table's `format` back, or start over with `freshet run --reset`")
}
