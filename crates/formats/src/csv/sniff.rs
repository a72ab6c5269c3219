//! Chooses a delimiter and a header when no declared columns say which they are.

use super::header::Candidate;
use crate::value::number::Digits;

/// Of the first rows under each delimiter, the header that most rows after it agree with.
pub fn header(tables: Vec<Vec<Candidate>>, has_header: bool) -> Option<Candidate> {
    let scored = tables.into_iter().filter(|rows| !rows.is_empty()).map(|mut rows| {
        let at = if has_header { title_rows(&rows) } else { 0 };
        let (header, body) = (&rows[at], &rows[at..]);
        let agreeing = body.iter().filter(|row| {
            (header.reach..=header.cells.len() + 1).contains(&row.cells.len())
                && row.reach <= header.cells.len()
        });
        let quarters = (agreeing.count() * 4).div_ceil(body.len());
        ((header.cells.len() > 1, quarters, header.reach), rows.swap_remove(at))
    });
    // The last of equals wins, and the delimiters are in order of preference.
    scored.rev().max_by_key(|(score, _)| *score).map(|(_, header)| header)
}

/// How many rows stand above the header. Dropping a row is worse than keeping a title, so there are
/// none without a sign of them: a `#`, a blank line, or numbers right under a row without any.
fn title_rows(rows: &[Candidate]) -> usize {
    let is_comment = |row: &Candidate| row.cells.first().is_some_and(|it| it.starts_with('#'));
    let mut reaches: Vec<_> = rows.iter().filter(|it| !is_comment(it)).map(|it| it.reach).collect();
    reaches.sort_unstable();
    let typical = reaches.get(reaches.len() / 2).copied().unwrap_or(0);
    let Some(at) = rows.iter().position(|row| row.reach >= typical) else { return 0 };
    let (titles, header) = (&rows[..at], &rows[at]);
    let is_title = |row: &Candidate| row.reach <= 2 || row.cells.len() == header.cells.len();
    let has_numbers = |row: &Candidate| row.cells.iter().any(|it| is_number(it));
    let is_set_apart =
        header.follows_blank && !header.cells.first().is_some_and(|it| is_number(it));
    let heads_numbers = !has_numbers(header) && rows.get(at + 1).is_some_and(has_numbers);
    let is_marked = titles.iter().all(is_comment);
    if is_marked || (titles.iter().all(is_title) && (is_set_apart || heads_numbers)) {
        at
    } else {
        0
    }
}

fn is_number(cell: &str) -> bool {
    b".,".iter().any(|&point| Digits::parse(cell.as_bytes(), point).is_ok())
}
