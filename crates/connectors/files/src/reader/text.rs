//! JSON and CSV files, which may grow but not otherwise change.

use std::sync::Arc;

use freshet_core::source::Appetite;
use freshet_core::{Error, Result};
use freshet_formats::{Format, TextDecoder, TextPosition, TextReader};

use super::{Cursor, OpenFile, Step, other_format};
use crate::position::{Bookmark, Mark, Reach};
use crate::seen::{Check, SMALL, Seen, Witness};
use crate::storage::altered;

/// Small enough to be decoded from the processor's cache.
const BLOCK_BYTES: usize = 512 << 10;
const BULK_BYTES: usize = 2 << 20;
const PEEK_BYTES: usize = 16 << 10;

struct TextCursor {
    reader: TextReader,
    witness: Witness,
    ahead: Option<Result<Step>>,
}

pub(super) fn open(
    file: &OpenFile,
    decoder: Arc<TextDecoder>,
    from: Option<Bookmark>,
) -> Result<Box<dyn Cursor>> {
    let OpenFile { table, key, content, facts, .. } = file;
    let (seen, at) = match from.map(|it| it.mark) {
        None => (Seen::default(), None),
        Some(Mark::Text { seen, at }) => (seen, Some(at)),
        Some(Mark::Parquet { .. }) => return Err(other_format()),
    };
    let unchanged = from.is_none_or(|it| it.version == facts.version);
    let has_grown =
        || seen.count > SMALL && table.verified.lock().get(key) == Some(&facts.identity);
    let check = if unchanged || has_grown() { Check::Tail } else { Check::Whole };
    let witness = Witness::open(content.clone(), *facts, seen, check)?;
    if facts.size > SMALL && (from.is_some() || file.appetite != Appetite::Peek) {
        table.verified.lock().insert(key.clone(), facts.identity);
    }
    if let Some(at) = at.filter(|_| from.is_some_and(|it| it.reach == Reach::Finished)) {
        check_last_line(file, seen, at)?;
    }

    let input = Box::new(witness.clone());
    let reader = TextReader::open(key.clone(), input, decoder, at, table.follow)?;
    Ok(Box::new(TextCursor { reader, witness, ahead: None }))
}

/// A bounded read takes a last line as it stands. If that line has since gone on, as from `1,2` to
/// `1,23`, then a wrong row was read. (Half of a JSON record is a reject, and so was noticed.)
fn check_last_line(file: &OpenFile, seen: Seen, at: TextPosition) -> Result<()> {
    let is_plain_csv = file.table.format == Format::Csv && at.offset == seen.count;
    if is_plain_csv && (1..file.facts.size).contains(&seen.count) {
        let seam = file.content.range(seen.count - 1..seen.count + 1)?;
        if !seam.iter().any(|byte| b"\r\n\0".contains(byte)) {
            return Err(altered(
                "its last line was read without a line end, and has since gone on",
            ));
        }
    }
    Ok(())
}

impl TextCursor {
    fn cut(&mut self, file: &OpenFile) -> Result<Step> {
        let chunk = self.reader.next(match file.appetite {
            Appetite::Peek => PEEK_BYTES,
            Appetite::Usual => BLOCK_BYTES,
            Appetite::Bulk => BULK_BYTES,
        })?;
        let reach = match (&chunk, file.table.follow) {
            (Some(_), _) => Reach::Partway,
            (None, false) => Reach::Finished,
            (None, true) if self.reader.is_cut_short() => {
                file.wait_for_more(Error::data("the compressed data ends in the middle"))?;
                Reach::Partway
            }
            (None, true) => {
                if self.reader.can_seek() && self.reader.position().offset < file.facts.size {
                    file.tell_of_open_line();
                }
                Reach::CaughtUp
            }
        };
        let seen = self.witness.seen();
        let mark = Mark::Text { seen, at: self.reader.position() };
        Ok(Step {
            is_last: chunk.is_none(),
            records: chunk.map(|chunk| Box::new(move || chunk.decode()) as _),
            end: Bookmark { version: file.facts.version, reach, mark },
            bytes_done: seen.count,
        })
    }
}

impl Cursor for TextCursor {
    fn can_seek(&self) -> bool {
        self.reader.can_seek()
    }

    fn step(&mut self, file: &OpenFile) -> Result<Option<Step>> {
        let step = self.ahead.take().unwrap_or_else(|| self.cut(file))?;
        // Finding the end now saves each small file, and each appended line, a second block.
        if !step.is_last && self.witness.is_drained() {
            match self.cut(file) {
                Ok(end) if end.is_last => return Ok(Some(Step { records: step.records, ..end })),
                more => self.ahead = Some(more),
            }
        }
        Ok(Some(step))
    }
}
