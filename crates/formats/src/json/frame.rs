//! Finds the records of a JSON file, without checking them.

use std::ops::Range;

use super::scan::Scanner;
use crate::text::Ending;
use crate::vector::{Baseline, Vector};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Each line is a record, so a broken one can't harm the next.
    Lines,
    /// Objects laid out in any way, one after another or within top-level arrays.
    Values,
}

impl Layout {
    /// Tells the layout from how a file starts, or gives `None` if that takes more of it. More
    /// text never changes an answer.
    pub fn detect(head: &[u8], is_whole: bool) -> Option<Self> {
        let scanner = &Scanner { text: head, multiline: true };
        let mut start = scanner.space(0);
        // A note above the JSON is a reject in either layout, and says nothing of which it is.
        while matches!(head.get(start), Some(b'/' | b'#' | b'`')) {
            start = scanner
                .space(memchr::memchr(b'\n', &head[start..]).map_or(head.len(), |it| start + it));
        }
        let second = scanner.space(start + 1);
        let is_open_line = || head[start..second].contains(&b'\n');
        let layout = match (head.get(start), head.get(second)) {
            (Some(b'['), Some(b'{' | b']' | b'n')) => Some(Self::Values),
            (Some(b'['), None) if is_whole => Some(Self::Values),
            (Some(b'['), Some(_)) | (Some(b'{'), Some(b'"')) if is_open_line() => {
                Some(Self::Values)
            }
            (Some(b'{'), _) => match scanner.value(start, 0) {
                Ok(end) if head[start..end].contains(&b'\n') => Some(Self::Values),
                Ok(end) => {
                    let next = head.get(Scanner { multiline: false, ..*scanner }.space(end));
                    next.map(|&next| if next == b'{' { Self::Values } else { Self::Lines })
                }
                // Unless its line has ended, the fault may be no more than the end of `head`.
                Err(syntax) => {
                    head[syntax.at.min(head.len())..].contains(&b'\n').then_some(Self::Lines)
                }
            },
            (Some(b'['), None) | (None, _) => None,
            (Some(_), _) => Some(Self::Lines),
        };
        layout.or(is_whole.then_some(Self::Lines))
    }
}

/// Up to `most` whole records at the start of `text` in the [`Layout::Values`] layout, and where
/// the next one can be looked for. `in_array` follows the top-level brackets.
pub fn cut_values(
    text: &[u8],
    ending: Ending,
    most: usize,
    in_array: &mut bool,
) -> (Vec<Range<usize>>, usize) {
    let scanner = &Scanner { text, multiline: true };
    let (mut spans, mut at) = (Vec::new(), 0);
    while spans.len() < most {
        at = scanner.space(at);
        let end = match (text.get(at), *in_array) {
            (None, _) => break,
            (Some(mark @ b'['), false) | (Some(mark @ b']'), true) => {
                (*in_array, at) = (*mark == b'[', at + 1);
                continue;
            }
            (Some(b','), _) => {
                at += 1;
                continue;
            }
            (Some(b'{' | b'['), _) => container_end(scanner, at),
            (Some(_), true) => item_end(scanner, at),
            (Some(_), false) => memchr::memchr(b'\n', &text[at..]).map(|length| at + length),
        };
        let is_last = ending == Ending::Final && !*in_array;
        let Some(end) = end.or(is_last.then_some(text.len())) else { break };
        spans.push(at..at + text[at..end].trim_ascii_end().len());
        at = end;
    }
    (spans, at)
}

/// Follows the brackets, and so that one left open doesn't swallow the file, also ends the record
/// before a `{` that starts a line where no value can stand.
fn container_end(scanner: &Scanner, mut at: usize) -> Option<usize> {
    let text = scanner.text;
    // One bit for each of the innermost open containers: set for an array.
    let (mut arrays, mut open) = (0_u128, 0_usize);
    loop {
        match *text.get(at)? {
            b'"' => at = string_end(text, at)?,
            b'{' if open > 0 && is_misplaced(&text[..at], arrays & 1 == 1) => return Some(at),
            mark @ (b'{' | b'[') => {
                (arrays, open) = (arrays << 1 | u128::from(mark == b'['), open + 1)
            }
            b'}' | b']' if open == 1 => return Some(at + 1),
            b'}' | b']' => (arrays, open) = (arrays >> 1, open - 1),
            _ => {}
        }
        at += 1;
    }
}

fn is_misplaced(before: &[u8], in_array: bool) -> bool {
    let solid = before.trim_ascii_end();
    let is_expected =
        matches!((solid.last(), in_array), (Some(b':'), false) | (Some(b'[' | b','), true));
    !is_expected && before[solid.len()..].contains(&b'\n')
}

/// The end of an array's item that is no container.
fn item_end(scanner: &Scanner, mut at: usize) -> Option<usize> {
    loop {
        match scanner.text.get(at)? {
            b',' | b']' | b'\n' => return Some(at),
            b'"' => at = string_end(scanner.text, at)? + 1,
            _ => at += 1,
        }
    }
}

/// The last byte of the string at `at`. One without its closing quote ends with its line.
#[inline]
fn string_end(text: &[u8], mut at: usize) -> Option<usize> {
    loop {
        at = Baseline.find_string_stop::<false>(text, at + 1);
        match text.get(at)? {
            b'"' | b'\n' => return Some(at),
            b'\\' if *text.get(at + 1)? != b'\n' => at += 1,
            _ => {}
        }
    }
}
