//! Text to values, for every format alike. A value is taken only if it fits exactly.

pub mod number;
mod pattern;
pub mod time;

pub use pattern::TimeFormat;

/// How a table's files spell what has more than one spelling.
#[derive(Clone, Debug)]
pub struct Spelling {
    /// The decimal separator.
    pub point: u8,
    pub thousands: Option<char>,
    pub timestamps: Option<TimeFormat>,
    pub dates: Option<TimeFormat>,
}

impl Spelling {
    pub const STANDARD: Self = Self { point: b'.', thousands: None, timestamps: None, dates: None };

    /// A number as a spreadsheet shows it, made plain: without thousands separators, which must stand
    /// after every third digit, and with an ASCII minus sign. `None` if that changes nothing.
    #[cold]
    pub fn plain_number(&self, text: &[u8]) -> Option<Vec<u8>> {
        let mut plain = str::from_utf8(text).ok()?.replace('\u{2212}', "-");
        if let Some(mark) = self.thousands {
            let is_mark = |it| it == mark || (mark == ' ' && matches!(it, '\u{a0}' | '\u{202f}'));
            let (whole, fraction) =
                plain.split_at(plain.find(char::from(self.point)).unwrap_or(plain.len()));
            let mut groups = whole.trim_start_matches(['-', '+']).split(is_mark);
            if groups.next().is_some_and(|it| (1..=3).contains(&it.len()) && !it.starts_with('0'))
                && groups.all(|it| it.len() == 3)
            {
                plain = whole.replace(is_mark, "") + fraction;
            }
        }
        Some(plain.into_bytes()).filter(|plain| plain != text)
    }
}

/// Why a value can't be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfit {
    /// It is some other kind of thing.
    Malformed,
    OutOfRange,
    /// It has more digits after the point, or more of a time of day, than the type holds.
    TooFine,
    /// Converting it would change it.
    Inexact,
    /// Day and month could be either way round.
    Ambiguous,
    /// A number stands for a time, in an unknown unit.
    Epoch,
    /// It doesn't follow the format that was given.
    OffFormat,
    NotUtf8,
    NotBase64,
    /// A decimal could be read either way.
    Base64OrText,
}

pub fn boolean(text: &[u8]) -> Result<bool, Unfit> {
    let is_in = |words: [&str; 5]| words.iter().any(|it| text.eq_ignore_ascii_case(it.as_bytes()));
    if is_in(["true", "t", "yes", "y", "1"]) {
        Ok(true)
    } else if is_in(["false", "f", "no", "n", "0"]) {
        Ok(false)
    } else {
        Err(Unfit::Malformed)
    }
}

/// Appends the bytes that `text` spells in hexadecimal, with or without a leading `\x` or `0x`.
pub fn hex(text: &[u8], out: &mut Vec<u8>) -> Result<(), Unfit> {
    let digits = text.strip_prefix(b"\\x").or(text.strip_prefix(b"0x")).unwrap_or(text);
    let (pairs, odd) = digits.as_chunks::<2>();
    if !odd.is_empty() || !digits.iter().all(u8::is_ascii_hexdigit) {
        return Err(Unfit::Malformed);
    }
    let value = |digit: u8| (digit & 0xf) + 9 * (digit >> 6);
    out.extend(pairs.iter().map(|&[high, low]| value(high) << 4 | value(low)));
    Ok(())
}

/// Whether `text` is one of the words that programs commonly write for a missing value.
pub fn is_common_null(text: &[u8]) -> bool {
    ["NA", "N/A", "#N/A", "NULL", "None", "\\N"]
        .iter()
        .any(|it| text.eq_ignore_ascii_case(it.as_bytes()))
}

/// The start of a value, fit to stand in a message.
pub fn excerpt(text: &[u8]) -> String {
    const SHOWN: usize = 60;
    let start = String::from_utf8_lossy(&text[..text.len().min(SHOWN)]);
    let mut shown = String::new();
    for letter in start.chars() {
        match letter.is_control() {
            true => shown.extend(letter.escape_default()),
            false => shown.push(letter),
        }
    }
    format!("`{shown}{}`", if text.len() > SHOWN { "…" } else { "" })
}
