//! Learns a CSV file's dialect and columns from its head.
//!
//! With declared columns there is nothing to guess: the header is the first row that names them all,
//! under any of the usual delimiters. Whatever stands above it is a title.

use arrow::datatypes::Schema;
use freshet_core::{Error, Result, did_you_mean};
use hashbrown::HashSet;

use super::sniff;
use super::split::{Dialect, Row};
use crate::names::{fold, locate};
use crate::options::Settings;
use crate::text::Ending;
use crate::value::excerpt;

/// How many rows that aren't blank are searched for the header.
const MAX_TITLE_ROWS: usize = 100;
/// How many of a header's fields are looked at.
const MAX_FIELDS: usize = 16_384;

pub struct Header {
    pub dialect: Dialect,
    /// The name of each field, for inference.
    pub names: Vec<String>,
    /// How many fields a row may fill.
    pub width: usize,
    /// The field of each declared column.
    pub places: Vec<Option<usize>>,
}

/// A row of the head, as one delimiter would split it.
pub struct Candidate {
    pub dialect: Dialect,
    /// Without the space around them.
    pub cells: Vec<String>,
    pub reach: usize,
    pub follows_blank: bool,
    start: usize,
    end: usize,
}

impl Header {
    /// The header, and where the rows start; or `None` if `head` is too short to hold it.
    /// `has_ended` says that the file has no more for now.
    pub fn find(
        head: &[u8],
        ending: Ending,
        has_ended: bool,
        settings: &Settings,
        columns: Option<&Schema>,
    ) -> Result<Option<(Self, usize)>> {
        let Some(newline) = newline(head, ending) else { return Self::absent(ending) };
        let (hinted, start) = match head {
            [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', mark, b'\r' | b'\n', ..]
                if *mark != newline =>
            {
                (Some(*mark), 5)
            }
            _ => (None, 0),
        };
        let delimiters = match settings.delimiter.or(hinted) {
            Some(delimiter) => vec![delimiter],
            None if settings.spelling.point == b',' => b";\t|,".to_vec(),
            None => b",;\t|".to_vec(),
        };
        let tables =
            delimiters.into_iter().filter(|&it| Some(it) != settings.quote).map(|delimiter| {
                let dialect =
                    Dialect { delimiter, quote: settings.quote, newline, is_padded: false };
                candidates(head, start, dialect, ending)
            });
        let chosen = match columns {
            None => sniff::header(tables.map(Iterator::collect).collect(), settings.header),
            Some(columns) if settings.header => {
                let is_settled = ending != Ending::Open;
                named(tables.collect(), columns, settings, is_settled, has_ended)?
            }
            Some(columns) => {
                let firsts = tables.filter_map(|mut rows| rows.next());
                let distance = |it: &Candidate| it.cells.len().abs_diff(columns.fields().len());
                firsts.min_by_key(|it| (it.cells.len() == 1 && distance(it) > 0, distance(it)))
            }
        };
        let Some(row) = chosen else { return Self::absent(ending) };
        if !settings.header {
            let width = columns.map_or(row.cells.len(), |it| it.fields().len());
            let (names, places) =
                (unique(&vec![String::new(); width]), (0..width).map(Some).collect());
            return Ok(Some((Self { dialect: row.dialect, names, width, places }, row.start)));
        }
        if columns.is_none() && row.cells.iter().any(|it| is_garbled(it)) {
            return Err(
                Error::data("the header is not UTF-8").with_help("set `encoding` to the file's")
            );
        }
        let places = columns.map_or(Vec::new(), |columns| places(&row, columns));
        let width = places.iter().flatten().map(|at| at + 1).fold(row.reach, usize::max);
        Ok(Some((Self { dialect: row.dialect, names: unique(&row.cells), width, places }, row.end)))
    }

    fn absent<T>(ending: Ending) -> Result<Option<T>> {
        match ending {
            Ending::Limit => Err(Error::data(
                "line 1: no row ends within the first 1MiB, where the header must be",
            )),
            _ => Ok(None),
        }
    }
}

/// The line break of a file is that of its first line.
fn newline(head: &[u8], ending: Ending) -> Option<u8> {
    let first = memchr::memchr2(b'\r', b'\n', head).unwrap_or(head.len());
    match head[first..].iter().find(|&&byte| byte != b'\r') {
        Some(b'\n') => Some(b'\n'),
        Some(_) => Some(b'\r'),
        None => (ending == Ending::Final).then_some(b'\n'),
    }
}

/// The first whole rows of `head` that aren't blank.
fn candidates(
    head: &[u8],
    mut at: usize,
    dialect: Dialect,
    ending: Ending,
) -> impl Iterator<Item = Candidate> {
    let padded = Dialect { is_padded: dialect.delimiter != b' ', ..dialect };
    let (mut row, mut scratch) = (Row::default(), Vec::new());
    let rows = std::iter::from_fn(move || {
        let mut follows_blank = false;
        loop {
            let (start, end) = (at, at + padded.cut(&head[at..], ending, 1));
            if start == end {
                return None;
            }
            padded.split(&head[..end], start, MAX_FIELDS, &mut row);
            at = (row.end + 1).min(end);
            if row.reach == 0 && !row.has_stray_quote {
                follows_blank = true;
                continue;
            }
            let mut later = row.fields.iter().skip(1).filter(|it| it.start < it.end).peekable();
            let is_padded = padded.is_padded
                && later.peek().is_some()
                && later.all(|it| head[it.start - usize::from(it.is_quoted) - 1] == b' ');
            let cells = row.fields.iter().map(|it| {
                String::from_utf8_lossy(it.contents(head, &mut scratch)).trim().to_owned()
            });
            let (dialect, reach) = (Dialect { is_padded, ..dialect }, row.reach.min(MAX_FIELDS));
            return Some(Candidate {
                dialect,
                cells: cells.collect(),
                reach,
                follows_blank,
                start,
                end: at,
            });
        }
    });
    rows.take(MAX_TITLE_ROWS)
}

/// Gives a name to each field that has none, or has that of an earlier one.
fn unique(cells: &[String]) -> Vec<String> {
    let written: HashSet<_> = cells.iter().map(|it| fold(it)).collect();
    let mut seen = HashSet::new();
    let name = |(cell, number): (&String, usize)| {
        if !cell.is_empty() && seen.insert(fold(cell)) {
            return cell.clone();
        }
        let mut name = format!("{}_{number}", if cell.is_empty() { "column" } else { cell });
        while written.contains(&fold(&name)) {
            name.push('_');
        }
        name
    };
    cells.iter().zip(1..).map(name).collect()
}

fn places(row: &Candidate, columns: &Schema) -> Vec<Option<usize>> {
    let wanted = columns.fields().iter().map(|it| it.name().trim());
    let mut places = locate(wanted.clone(), &row.cells);
    if places.contains(&None) {
        let given = locate(wanted, &unique(&row.cells));
        places.iter_mut().zip(given).for_each(|(place, given)| *place = place.or(given));
    }
    places
}

fn is_garbled(cell: &str) -> bool {
    cell.contains(['\0', char::REPLACEMENT_CHARACTER])
}

/// The first row that names all of `columns`. Failing that, the best is blamed for those it lacks.
fn named(
    mut tables: Vec<impl Iterator<Item = Candidate>>,
    columns: &Schema,
    settings: &Settings,
    is_settled: bool,
    has_ended: bool,
) -> Result<Option<Candidate>> {
    let mut best: Option<((usize, usize), Candidate)> = None;
    let mut searched = 0;
    for depth in 1..=MAX_TITLE_ROWS {
        for row in tables.iter_mut().filter_map(Iterator::next) {
            let found = places(&row, columns).iter().flatten().count();
            if found == columns.fields().len() {
                return Ok(Some(row));
            }
            let score = (found, row.reach);
            if best.as_ref().is_none_or(|(best, _)| score > *best) {
                best = Some((score, row));
            }
            searched = depth;
        }
    }
    let Some(((found, reach), row)) = best else { return Ok(None) };
    // A growing file may have only its title so far.
    let may_come = !has_ended || (found == 0 && reach < 2);
    if !is_settled && searched < MAX_TITLE_ROWS && may_come {
        return Ok(None);
    }
    let places = places(&row, columns);
    let is_excused = |field: &arrow::datatypes::Field| {
        settings.allow_missing_columns && found > 0 && field.is_nullable()
    };
    let mut lacking =
        columns.fields().iter().zip(&places).filter(|(it, at)| at.is_none() && !is_excused(it));
    let Some((field, _)) = lacking.next() else { return Ok(Some(row)) };
    let spare = row.cells.iter().enumerate().filter(|(at, _)| !places.contains(&Some(*at)));
    let spare = spare.map(|(_, cell)| cell).filter(|cell| cell.len() < 200);
    let help = match did_you_mean(field.name(), spare) {
        _ if row.cells.iter().any(|it| is_garbled(it)) => {
            "the file is not UTF-8; set `encoding`".into()
        }
        Some(near) => near,
        None if found == 0 => {
            "set `delimiter`, or `header = false` if the file has no header".into()
        }
        None => "remove the column, or set `allow_missing_columns = true`".into(),
    };
    let mut shown: Vec<_> = row.cells.iter().take(30).map(|it| excerpt(it.as_bytes())).collect();
    shown.extend((row.cells.len() > 30).then(|| "…".to_owned()));
    let message = format!("the header has no column `{}`, only {}", field.name(), shown.join(", "));
    Err(Error::data(message).with_help(help))
}
