//! Puts the values of JSON objects into columns.
//!
//! The whole of a record is checked against the grammar, so what counts as a broken line doesn't
//! depend on the columns wanted. A value that doesn't fit its column is held against the record
//! only at the end of its object, since a later member of the same name replaces it.

use std::ops::Range;

use indexmap::IndexMap;

use super::keys::{Action, Members};
use super::scan::{Problem, Scanner, Syntax};
use crate::column::{Column, Kind};
use crate::debezium::Coding;
use crate::text::{BOM, Rows};
use crate::value::{Spelling, Unfit, excerpt};
use crate::vector::{Baseline, Vector};

pub enum Fault {
    Syntax(Syntax),
    Misfit(Box<Misfit>),
}

/// A well-formed value that its column can't take.
pub struct Misfit {
    /// The way to it from the outside in, like `.items[2].price`.
    path: String,
    why: String,
}

impl From<Syntax> for Fault {
    fn from(syntax: Syntax) -> Self {
        Self::Syntax(syntax)
    }
}

impl Fault {
    #[cold]
    fn misfit(why: impl Into<String>) -> Self {
        Self::Misfit(Box::new(Misfit { path: String::new(), why: why.into() }))
    }

    fn null() -> Self {
        Self::misfit("it is null, but declared NOT NULL")
    }

    #[cold]
    fn within(mut self, step: std::fmt::Arguments) -> Self {
        if let Self::Misfit(misfit) = &mut self {
            misfit.path = format!("{step}{}", misfit.path);
        }
        self
    }

    /// The message for a fault in `text`, to follow the name of the column that holds it.
    pub fn explain_value(self, text: &[u8]) -> String {
        match self {
            Self::Syntax(it) => it.explain(text, 0..text.len()),
            Self::Misfit(it) if it.path.is_empty() => it.why,
            Self::Misfit(it) => format!("at `{}`: {}", it.path, it.why),
        }
    }

    /// The message for a fault in the record that lies at `record` in `text`.
    #[cold]
    pub fn explain(self, text: &[u8], record: Range<usize>) -> String {
        match self {
            Self::Syntax(it) => it.explain(text, record),
            Self::Misfit(it) => format!("column `{}`: {}", &it.path[1..], it.why),
        }
    }
}

/// Decodes the records at `spans` or, without any, each line of `text`.
pub fn decode_rows(
    text: &[u8],
    spans: Option<&[Range<usize>]>,
    members: Members,
    spelling: &Spelling,
    rows: &mut Rows,
) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = crate::vector::Avx2::detect() {
        #[target_feature(enable = "avx2,bmi1,bmi2")]
        fn wide(
            avx2: crate::vector::Avx2,
            text: &[u8],
            spans: Option<&[Range<usize>]>,
            members: Members,
            spelling: &Spelling,
            rows: &mut Rows,
        ) {
            decode_with(avx2, text, spans, members, spelling, rows);
        }
        // SAFETY: `avx2` proves that this processor has the features that `wide` is compiled for.
        return unsafe { wide(avx2, text, spans, members, spelling, rows) };
    }
    decode_with(Baseline, text, spans, members, spelling, rows);
}

#[inline(always)]
fn decode_with(
    vector: impl Vector,
    text: &[u8],
    spans: Option<&[Range<usize>]>,
    mut members: Members,
    spelling: &Spelling,
    rows: &mut Rows,
) {
    let mut decoder = Decoder::new(spelling);
    if let Some(spans) = spans {
        let (mut line, mut counted) = (0, 0);
        for span in spans {
            line += memchr::memchr_iter(b'\n', &text[counted..span.start]).count();
            counted = span.start;
            // The grammar ends a sound record where framing did, and finds a fault by then.
            let scanner = &Scanner { text, multiline: true };
            match decoder.record(vector, scanner, span.start, &mut members, rows) {
                Ok(_) => rows.accept(span.clone(), line),
                Err(fault) => rows.reject(span.clone(), line, fault.explain(text, span.clone())),
            }
        }
        return;
    }
    let scanner = &Scanner { text, multiline: false };
    let (mut start, mut line) = (0, 0);
    while start < text.len() {
        let mut first = scanner.space(start);
        // Files that were joined end to end have a byte-order mark at each seam.
        if scanner.byte(first) != b'{' && text[first..].starts_with(BOM) {
            first = scanner.space(first + BOM.len());
        }
        let mut end = first;
        if text.get(first).is_some_and(|&byte| byte != b'\n') {
            match decoder.record(vector, scanner, first, &mut members, rows) {
                Ok(after) => {
                    end = after;
                    rows.accept(start..end, line);
                }
                Err(fault) => {
                    end = memchr::memchr(b'\n', &text[start..]).map_or(text.len(), |it| start + it);
                    let record = start..start + text[start..end].trim_ascii_end().len();
                    rows.reject(start..end, line, fault.explain(text, record));
                }
            }
        }
        (start, line) = (end + 1, line + 1);
    }
}

pub struct Decoder<'a> {
    spelling: &'a Spelling,
    scratch: Vec<u8>,
}

impl<'a> Decoder<'a> {
    pub fn new(spelling: &'a Spelling) -> Self {
        Self { spelling, scratch: Vec::new() }
    }

    /// Appends `text`, which is one JSON value, to `column`.
    pub fn whole(&mut self, text: &[u8], column: &mut Column) -> Result<(), Fault> {
        let scanner = &Scanner { text, multiline: true };
        let end = scanner.space(self.any(scanner, 0, column, 1)?);
        if end < text.len() { Ok(Problem::End.at(end)?) } else { Ok(()) }
    }

    /// Gives each of `columns`, which have `row` rows, one more from the object at `at`, which lies
    /// within a record.
    pub fn row(
        &mut self,
        scanner: &Scanner,
        at: usize,
        members: &mut Members,
        columns: &mut [Column],
        row: usize,
    ) -> Result<usize, Fault> {
        self.object(Baseline, scanner, at, members, columns, row, 3)
    }

    /// Reads a record and, if it is a line, the space up to the line's end.
    #[inline(always)]
    fn record(
        &mut self,
        vector: impl Vector,
        scanner: &Scanner,
        at: usize,
        members: &mut Members,
        rows: &mut Rows,
    ) -> Result<usize, Fault> {
        if scanner.byte(at) != b'{' {
            Problem::Object.at(at)?;
        }
        let row = rows.len();
        let end = self.object(vector, scanner, at, members, &mut rows.columns, row, 1)?;
        if scanner.byte(end) == b'\n' || scanner.multiline {
            return Ok(end);
        }
        let end = scanner.space(end);
        match scanner.text.get(end) {
            None | Some(b'\n') => Ok(end),
            Some(_) => Ok(Problem::End.at(end)?),
        }
    }

    /// Gives each of `columns`, which have `row` rows, one more.
    #[inline(always)]
    #[expect(clippy::too_many_arguments, reason = "separate arguments stay in registers")]
    fn object(
        &mut self,
        vector: impl Vector,
        scanner: &Scanner,
        mut at: usize,
        members: &mut Members,
        columns: &mut [Column],
        row: usize,
        depth: usize,
    ) -> Result<usize, Fault> {
        let mut trail = members.begin();
        let stamp = members.stamp;
        let mut misfits: Vec<(usize, Fault)> = Vec::new();
        let mut missing = members.keys.needed;
        let first = scanner.space(at + 1);
        let mut has_more = scanner.byte(first) != b'}';
        if !has_more {
            at = first;
        }
        while has_more {
            let (member, start) =
                members.read(vector, scanner, at + 1, &mut trail, &mut self.scratch)?;
            let (mut action, field) = (member.action, member.field as usize);
            if action != Action::Skip {
                let (seen, rank) = (&mut members.seen[field], stamp + u32::from(member.is_exact));
                if *seen < stamp {
                    missing -= 1;
                    *seen = rank;
                } else if *seen > rank {
                    action = Action::Skip;
                } else {
                    *seen = rank;
                    forget(field, action, columns, row, &mut misfits);
                }
            }
            at = match action {
                Action::Read(column) => {
                    match self.value(vector, scanner, start, &mut columns[column as usize], depth) {
                        Ok(end) => end,
                        Err(Fault::Syntax(syntax)) => return Err(syntax.into()),
                        Err(misfit) => {
                            misfits.push((field, misfit));
                            skip(scanner, start, depth)?
                        }
                    }
                }
                _ => {
                    if action == Action::Require && scanner.byte(scanner.space(start)) == b'n' {
                        misfits.push((field, Fault::null()));
                    }
                    match scanner.byte(start) {
                        b'"' => scanner.string(vector, start)?,
                        b'0'..=b'9' => scanner.number(start)?,
                        _ => skip(scanner, start, depth)?,
                    }
                }
            };
            if scanner.byte(at) != b',' {
                at = scanner.space(at);
                has_more = match scanner.byte(at) {
                    b',' => true,
                    b'}' => false,
                    _ => Problem::CommaOrBrace.at(at)?,
                };
            }
        }
        if missing > 0 || !misfits.is_empty() {
            settle(members, columns, misfits)?;
        }
        Ok(at + 1)
    }

    /// The two commonest values are read here, within the loop; [`Self::any`] reads all.
    #[inline(always)]
    fn value(
        &mut self,
        vector: impl Vector,
        scanner: &Scanner,
        at: usize,
        column: &mut Column,
        depth: usize,
    ) -> Result<usize, Fault> {
        match column.kind {
            Kind::Integer { bits, signed } => {
                if let Some((value, end)) = scanner.short_integer(at)
                    && (signed || value >= 0)
                    && value.unsigned_abs() >> (bits - 1) == 0
                {
                    column.words.push(value);
                    return Ok(end);
                }
            }
            Kind::Text if scanner.byte(at) == b'"' => {
                let stop = vector.find_string_stop::<true>(scanner.text, at + 1);
                if scanner.byte(stop) == b'"' {
                    column.bytes.extend_from_slice(&scanner.text[at + 1..stop]);
                    column.end_bytes();
                    return Ok(stop + 1);
                }
            }
            _ => {}
        }
        self.any(scanner, at, column, depth)
    }

    #[inline(never)]
    fn any(
        &mut self,
        scanner: &Scanner,
        at: usize,
        column: &mut Column,
        depth: usize,
    ) -> Result<usize, Fault> {
        let at = scanner.space(at);
        let (text, end) = match (scanner.byte(at), column.kind) {
            (b'"', _) => scanner.contents(at, &mut self.scratch)?,
            (b'n', _) => {
                let end = scanner.value(at, depth)?;
                if !column.plan.field.is_nullable() {
                    return Err(Fault::null());
                }
                column.push_null();
                return Ok(end);
            }
            (b'{', Kind::Struct) | (b'{', Kind::Map) | (b'[', Kind::List) => {
                let end = self.nested(scanner, at, column, depth + 1)?;
                column.end_nested();
                return Ok(end);
            }
            _ => {
                let end = scanner.value(at, depth)?;
                (&scanner.text[at..end], end)
            }
        };
        let pushed = match column.coding {
            Coding::Plain => column.push_text(text, self.spelling),
            coding => coding.push(scanner.byte(at), text, column, self.spelling),
        };
        match pushed {
            Ok(()) => Ok(end),
            Err(Unfit::NotUtf8) if str::from_utf8(&scanner.text[at..end]).is_ok() => {
                let shown = excerpt(&scanner.text[at..end]);
                Err(Fault::misfit(format!("{shown} has half of a surrogate pair")))
            }
            Err(unfit) => Err(Fault::misfit(column.plan.explain(unfit, &scanner.text[at..end]))),
        }
    }

    #[inline(never)]
    fn nested(
        &mut self,
        scanner: &Scanner,
        at: usize,
        column: &mut Column,
        depth: usize,
    ) -> Result<usize, Fault> {
        let row = column.len();
        match (column.kind, &mut column.children[..]) {
            (Kind::List, [items]) => {
                let before = items.len();
                scanner.items(at, |at| {
                    let index = items.len() - before + 1;
                    let end = self.value(Baseline, scanner, at, items, depth);
                    end.map_err(|fault| fault.within(format_args!("[{index}]")))
                })
            }
            (Kind::Map, [keys, values]) => {
                // Keys must be unique, so no value is read until it is known to be its key's last.
                let mut entries = IndexMap::new();
                let end = scanner.items(at, |at| {
                    let (key, value) = scanner.name(at, &mut self.scratch)?;
                    entries.insert(key.to_vec(), value);
                    scanner.value(value, depth)
                })?;
                for (key, at) in entries {
                    let taken = keys.push_text(&key, self.spelling);
                    taken
                        .map_err(|unfit| Fault::misfit(keys.plan.explain(unfit, &key)))
                        .and_then(|()| self.value(Baseline, scanner, at, values, depth))
                        .map_err(|it| {
                            it.within(format_args!("[{}]", excerpt(&key).replace('`', "'")))
                        })?;
                }
                Ok(end)
            }
            (_, fields) => {
                self.object(Baseline, scanner, at, &mut column.members, fields, row, depth)
            }
        }
    }
}

#[inline(never)]
fn skip(scanner: &Scanner, at: usize, depth: usize) -> Result<usize, Syntax> {
    scanner.value(scanner.space(at), depth)
}

/// Undoes an earlier member of the same name.
#[cold]
fn forget(
    field: usize,
    action: Action,
    columns: &mut [Column],
    row: usize,
    misfits: &mut Vec<(usize, Fault)>,
) {
    misfits.retain(|(other, _)| *other != field);
    if let Action::Read(column) = action {
        columns[column as usize].truncate(row);
    }
}

/// Ends an object that had a misfit or lacked a field.
#[inline(never)]
fn settle(
    members: &Members,
    columns: &mut [Column],
    misfits: Vec<(usize, Fault)>,
) -> Result<(), Fault> {
    let fields = &members.keys.fields;
    if let Some((at, fault)) = misfits.into_iter().next() {
        return Err(fault.within(format_args!(".{}", fields[at].field.name())));
    }
    for (key, _) in fields.iter().zip(&members.seen).filter(|(_, seen)| **seen < members.stamp) {
        if !key.field.is_nullable() {
            let fault = Fault::misfit("it is missing, but declared NOT NULL");
            return Err(fault.within(format_args!(".{}", key.field.name())));
        }
        if let Action::Read(column) = key.action {
            columns[column as usize].push_null();
        }
    }
    Ok(())
}
