//! Splits CSV into records and fields.
//!
//! A quote means something only at the start of a field, and must then be closed at the end of one.
//! If it isn't, it is a stray: its record is broken and ends with the quote's own line, so that the
//! rows after it are read as usual. That recovery is why this isn't left to the `csv` crate.

use crate::text::Ending;
use crate::vector::{Baseline, Vector};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialect {
    pub delimiter: u8,
    pub quote: Option<u8>,
    /// `\n`, which may follow a `\r`; or `\r` alone.
    pub newline: u8,
    /// Whether spaces after a delimiter are layout, and no part of the field.
    pub is_padded: bool,
}

#[derive(Clone, Copy)]
pub struct Field {
    pub start: usize,
    pub end: usize,
    pub is_quoted: bool,
    has_quotes: bool,
}

/// One record, split. It is filled again for each.
#[derive(Default)]
pub struct Row {
    /// The first few fields, as many as were asked for.
    pub fields: Vec<Field>,
    /// How many fields there are.
    pub count: usize,
    /// How many there are up to the last that isn't blank.
    pub reach: usize,
    /// Where its line break is, or the text's end.
    pub end: usize,
    /// Line breaks within quotes.
    pub breaks: usize,
    pub has_stray_quote: bool,
}

enum Quoted {
    /// The closing quote, and the delimiter or line break after it.
    Closed {
        quote: usize,
        after: usize,
        has_quotes: bool,
        breaks: usize,
    },
    Stray,
    /// The text ends before it can be told.
    Unfinished,
}

impl Dialect {
    /// The length of up to `most` whole records at the start of `text`.
    pub fn cut(self, text: &[u8], ending: Ending, most: usize) -> usize {
        let has_quotes = || self.quote.is_some_and(|quote| memchr::memchr(quote, text).is_some());
        if most > 1 && !has_quotes() && memchr::memchr_iter(self.newline, text).count() <= most {
            let lines = memchr::memrchr(self.newline, text).map_or(0, |at| at + 1);
            return if ending == Ending::Final { text.len() } else { lines };
        }
        let (mut at, mut whole, mut records) = (0, 0, 0);
        while records < most {
            at = Baseline.find_either(text, at, self.quote.unwrap_or(self.newline), self.newline);
            if at == text.len() {
                return if ending == Ending::Final { at } else { whole };
            } else if text[at] == self.newline {
                (at, whole, records) = (at + 1, at + 1, records + 1);
            } else if !self.starts_field(&text[whole..at]) {
                at += 1;
            } else {
                at = match self.quoted(text, at, ending == Ending::Final) {
                    Quoted::Closed { after, .. } => after,
                    Quoted::Stray => self.line_end(text, at),
                    // Alone in its chunk, the decoder too will find it never closed.
                    Quoted::Unfinished if ending == Ending::Limit && whole == 0 => {
                        return Some(self.line_end(text, at) + 1)
                            .filter(|&it| it <= text.len())
                            .unwrap_or(0);
                    }
                    Quoted::Unfinished => break,
                };
            }
        }
        whole
    }

    fn starts_field(self, before: &[u8]) -> bool {
        let last = before.iter().rfind(|&&byte| !(self.is_padded && byte == b' '));
        last.is_none_or(|&last| last == self.delimiter)
    }

    fn line_end(self, text: &[u8], at: usize) -> usize {
        memchr::memchr(self.newline, &text[at..]).map_or(text.len(), |length| at + length)
    }

    #[inline]
    fn quoted(self, text: &[u8], open: usize, is_final: bool) -> Quoted {
        let (mark, mut at, mut has_quotes, mut breaks) = (text[open], open + 1, false, 0);
        loop {
            at = Baseline.find_either(text, at, mark, self.newline);
            match text.get(at) {
                None if is_final => return Quoted::Stray,
                None => return Quoted::Unfinished,
                Some(&byte) if byte != mark => (at, breaks) = (at + 1, breaks + 1),
                Some(_) if text.get(at + 1) == Some(&mark) => (at, has_quotes) = (at + 2, true),
                Some(_) => break,
            }
        }
        let mut after = at + 1;
        loop {
            match text.get(after) {
                None if !is_final => return Quoted::Unfinished,
                Some(&byte) if byte != self.delimiter && byte != self.newline => match byte {
                    b' ' | b'\r' => after += 1,
                    _ => return Quoted::Stray,
                },
                _ => return Quoted::Closed { quote: at, after, has_quotes, breaks },
            }
        }
    }

    /// Splits the record at `at`, keeping up to `keep` fields. `text` ends where a record does.
    #[inline]
    pub fn split(self, text: &[u8], mut at: usize, keep: usize, row: &mut Row) {
        row.fields.clear();
        (row.count, row.reach, row.breaks, row.has_stray_quote) = (0, 0, 0, false);
        loop {
            while self.is_padded && text.get(at) == Some(&b' ') {
                at += 1;
            }
            let mut field = Field { start: at, end: at, is_quoted: false, has_quotes: false };
            if self.quote.is_some() && text.get(at).copied() == self.quote {
                let Quoted::Closed { quote, after, has_quotes, breaks } =
                    self.quoted(text, at, true)
                else {
                    (row.end, row.has_stray_quote) = (self.line_end(text, at), true);
                    return;
                };
                field = Field { start: at + 1, end: quote, is_quoted: true, has_quotes };
                row.breaks += breaks;
                at = after;
            } else {
                at = Baseline.find_either(text, at, self.delimiter, self.newline);
                field.end = at;
            }
            let is_last = text.get(at) != Some(&self.delimiter);
            while is_last && !field.is_quoted && text[field.start..field.end].ends_with(b"\r") {
                field.end -= 1;
            }
            row.count += 1;
            if !text[field.start..field.end].trim_ascii_start().is_empty() {
                row.reach = row.count;
            }
            if row.count <= keep {
                row.fields.push(field);
            }
            if is_last {
                row.end = at;
                return;
            }
            at += 1;
        }
    }
}

impl Row {
    /// Whether it is a blank line, or nothing but delimiters.
    pub fn is_empty(&self) -> bool {
        self.reach == 0 && !self.has_stray_quote && !self.fields.iter().any(|it| it.is_quoted)
    }
}

impl Field {
    /// What the field holds: a piece of `text` or, if it has doubled quotes, of `scratch`.
    #[inline]
    pub fn contents<'a>(self, text: &'a [u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let mut rest = &text[self.start..self.end];
        if !self.has_quotes {
            return rest;
        }
        scratch.clear();
        while let Some(at) = memchr::memchr(text[self.end], rest) {
            scratch.extend_from_slice(&rest[..=at]);
            rest = &rest[at + 2..];
        }
        scratch.extend_from_slice(rest);
        scratch
    }
}
