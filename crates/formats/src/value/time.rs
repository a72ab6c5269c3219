//! Dates and times in ISO 8601, and in the other spellings that can mean only one thing.
//!
//! A date whose year comes last needs its month in letters. `31/01/2024` is refused although it
//! has one reading, because `01/02/2024` in the same column would not.

use chrono::NaiveDate;

use super::number::{Digits, leading_digits};
use super::{TimeFormat, Unfit};

pub const SECOND: i64 = 1_000_000;
pub const DAY: i64 = 86_400 * SECOND;

/// A point in time, and how much of it was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    /// Since the epoch, in UTC.
    pub micros: i64,
    pub has_time: bool,
    pub has_offset: bool,
}

pub fn moment(text: &[u8], format: Option<&TimeFormat>) -> Result<Moment, Unfit> {
    match format {
        Some(format) => format.read(text),
        None => standard(text).map_err(|unfit| match Digits::parse(text, b'.') {
            Ok(_) => Unfit::Epoch,
            Err(_) => unfit,
        }),
    }
}

/// Days since the epoch. A time of day is accepted if it is midnight.
pub fn date(text: &[u8], format: Option<&TimeFormat>) -> Result<i64, Unfit> {
    if format.is_none()
        && let (digits, []) = leading_digits(text)
        && digits.len() == 8
    {
        return compact_date(digits).ok_or(Unfit::Epoch);
    }
    let micros = moment(text, format)?.micros;
    if micros % DAY == 0 { Ok(micros / DAY) } else { Err(Unfit::TooFine) }
}

/// Microseconds since midnight.
pub fn time_of_day(text: &[u8]) -> Result<i64, Unfit> {
    let mut rest = Rest(text);
    let micros = rest.clock().filter(|it| rest.0.is_empty() && *it < DAY);
    micros.filter(|_| text.contains(&b':')).ok_or(Unfit::Malformed)
}

/// Reads a moment that needs no format.
pub fn standard(text: &[u8]) -> Result<Moment, Unfit> {
    let mut rest = Rest(text);
    let days = rest.date().ok_or_else(|| match Rest(text).has_year_last() {
        Some(()) => Unfit::Ambiguous,
        None => Unfit::Malformed,
    })?;
    if rest.0.is_empty() {
        return Ok(Moment { micros: days * DAY, has_time: false, has_offset: false });
    }
    let mut finish = || {
        rest.one_of(b"Tt ,:")?;
        rest.skip(b" ");
        let time = rest.clock()?;
        rest.skip(b" ");
        let has_offset = !rest.0.is_empty();
        let offset = if has_offset { rest.offset()? } else { 0 };
        let micros = days * DAY + time - offset;
        rest.0.is_empty().then_some(Moment { micros, has_time: true, has_offset })
    };
    finish().ok_or(Unfit::Malformed)
}

fn days(year: i64, month: i64, day: i64) -> Option<i64> {
    let date = NaiveDate::from_ymd_opt(year as i32, month as u32, day as u32)?;
    Some(date.to_epoch_days().into())
}

fn value(digits: &[u8]) -> i64 {
    digits.iter().fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0'))
}

fn compact_date(digits: &[u8]) -> Option<i64> {
    days(value(&digits[..4]), value(&digits[4..6]), value(&digits[6..]))
}

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const WEEKDAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// The text that is still to be read.
struct Rest<'a>(&'a [u8]);

impl<'a> Rest<'a> {
    fn one_of(&mut self, marks: &[u8]) -> Option<u8> {
        let (first, rest) =
            self.0.split_first().filter(|(it, _)| marks.iter().any(|m| m == *it))?;
        self.0 = rest;
        Some(*first)
    }

    fn skip(&mut self, marks: &[u8]) {
        while self.one_of(marks).is_some() {}
    }

    fn digits(&mut self) -> &'a [u8] {
        let digits;
        (digits, self.0) = leading_digits(self.0);
        digits
    }

    fn number(&mut self, shortest: usize, longest: usize) -> Option<i64> {
        let digits = self.digits();
        (shortest..=longest).contains(&digits.len()).then(|| value(digits))
    }

    /// The place among `names`, from 1, of the next word, which may be cut to three letters.
    fn name(&mut self, names: &[&str]) -> Option<i64> {
        let length = self.0.iter().take_while(|it| it.is_ascii_alphabetic()).count();
        let (word, rest) = self.0.split_at(length);
        let begins = |name: &&str| {
            let start = name.as_bytes().get(..length.max(3).min(name.len()));
            start.is_some_and(|start| start.eq_ignore_ascii_case(word))
        };
        let place = names.iter().position(begins)?;
        self.0 = rest;
        Some(place as i64 + 1)
    }

    fn date(&mut self) -> Option<i64> {
        if let Some(sign) = self.one_of(b"+-") {
            let year = self.number(4, 6)?;
            return self.month_and_day(if sign == b'-' { -year } else { year });
        }
        if !self.0.first()?.is_ascii_digit() && self.name(&WEEKDAYS).is_some() {
            self.skip(b", ");
        }
        let first = self.digits();
        let (month, day) = match first.len() {
            4 => return self.month_and_day(value(first)),
            8 if self.0.starts_with(b"T") => return compact_date(first),
            1 | 2 => {
                self.skip(b" -/.");
                (self.name(&MONTHS)?, value(first))
            }
            0 => {
                let month = self.name(&MONTHS)?;
                self.skip(b" -/.");
                (month, self.number(1, 2)?)
            }
            _ => return None,
        };
        self.skip(b" -/.,");
        days(self.number(4, 4)?, month, day)
    }

    fn month_and_day(&mut self, year: i64) -> Option<i64> {
        let mark = self.one_of(b"-/.")?;
        let month = match self.0.first()?.is_ascii_digit() {
            true => self.number(1, 2)?,
            false => self.name(&MONTHS)?,
        };
        self.one_of(&[mark])?;
        days(year, month, self.number(1, 2)?)
    }

    fn has_year_last(&mut self) -> Option<()> {
        self.number(1, 2)?;
        self.one_of(b"-/.")?;
        self.name(&MONTHS).or_else(|| self.number(1, 2))?;
        self.one_of(b"-/.")?;
        self.number(2, 4).map(drop)
    }

    /// Microseconds since midnight. A leap second and `24:00` run into what follows them.
    fn clock(&mut self) -> Option<i64> {
        let first = self.digits();
        let (mut hour, minute, second) = match first.len() {
            1 | 2 => {
                self.one_of(b":")?;
                let minute = self.number(2, 2)?;
                let second = self.one_of(b":").map(|_| self.number(2, 2));
                (value(first), minute, second.map_or(Some(None), |it| it.map(Some))?)
            }
            4 => (value(&first[..2]), value(&first[2..]), None),
            6 => (value(&first[..2]), value(&first[2..4]), Some(value(&first[4..]))),
            _ => return None,
        };
        let mut micros = 0;
        if second.is_some() && self.one_of(b".,").is_some() {
            let digits = Some(self.digits()).filter(|it| !it.is_empty())?;
            let kept = digits.len().min(6);
            micros = value(&digits[..kept]) * 10_i64.pow(6 - kept as u32);
        }
        if let [half @ (b'a' | b'A' | b'p' | b'P'), b'm' | b'M', rest @ ..] =
            self.0.trim_ascii_start()
        {
            (1..=12).contains(&hour).then_some(())?;
            hour = hour % 12 + if half.eq_ignore_ascii_case(&b'p') { 12 } else { 0 };
            self.0 = rest;
        }
        let second = second.unwrap_or(0);
        let time = (hour * 3600 + minute * 60 + second) * SECOND + micros;
        (minute < 60 && second <= 60 && (hour < 24 || time == DAY)).then_some(time)
    }

    /// Microseconds ahead of UTC. Of the zones' abbreviations only UTC's mean just one thing.
    fn offset(&mut self) -> Option<i64> {
        if self.one_of(b"Zz").is_some() || self.name(&["utc", "gmt"]).is_some() {
            return Some(0);
        }
        let sign = if self.one_of(b"+-")? == b'-' { -1 } else { 1 };
        let first = self.digits();
        let (hours, minutes) = match first.len() {
            2 if self.one_of(b":").is_some() => (value(first), self.number(2, 2)?),
            2 => (value(first), 0),
            4 => (value(&first[..2]), value(&first[2..])),
            _ => return None,
        };
        // Go prints the zone's name after its offset.
        if self.0 == b" UTC" && hours + minutes == 0 {
            self.0 = &[];
        }
        (hours < 24 && minutes < 60).then_some(sign * (hours * 60 + minutes) * 60 * SECOND)
    }
}
