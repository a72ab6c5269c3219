//! The values that Debezium spells unlike other JSON: times as counts of some unit, and bytes and
//! decimals in base64.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::column::{Column, Kind};
use crate::encode::decimal_text;
use crate::json::Scanner;
use crate::options::DecimalFormat;
use crate::value::number::{self, Digits};
use crate::value::time::DAY;
use crate::value::{Spelling, Unfit};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Coding {
    /// As in any JSON.
    #[default]
    Plain,
    /// A number counts days since 1970.
    Days,
    /// A number counts microseconds, once multiplied by 10^`scale`.
    Ticks { scale: i8 },
    /// A number counts some unit that nothing names.
    UnknownTicks,
    /// A string holds bytes.
    Bytes,
    /// A string holds a big-endian integer, of which `scale` digits lie after the point.
    Unscaled { scale: i8 },
    /// A string is that, or the number's digits.
    UnscaledOrText { scale: i8 },
    /// A string is the number's digits, and an object holds `scale` and the integer's `value`.
    Number,
}

impl Coding {
    /// What can be told of a column without a schema.
    pub fn assumed(kind: Kind, spelling: &Spelling, decimals: Option<DecimalFormat>) -> Self {
        match (kind, decimals) {
            (Kind::Date, _) if spelling.dates.is_none() => Self::Days,
            (Kind::Time, _) => Self::UnknownTicks,
            (Kind::Binary, _) => Self::Bytes,
            (Kind::Decimal { scale, .. }, Some(DecimalFormat::Base64)) => Self::Unscaled { scale },
            (Kind::Decimal { scale, .. }, None) => Self::UnscaledOrText { scale },
            _ if kind.is_numeric() => Self::Number,
            _ => Self::Plain,
        }
    }

    /// Appends a value. `first` is its first byte in the JSON, and `text` has lost its quotes.
    pub fn push(
        self,
        first: u8,
        text: &[u8],
        column: &mut Column,
        spelling: &Spelling,
    ) -> Result<(), Unfit> {
        let is_number = matches!(first, b'-' | b'0'..=b'9');
        let (unscaled, scale) = match (self, first) {
            (Self::Days, _) if is_number => {
                let days = i32::try_from(number::scaled(text, b'.', 0)?);
                column.words.push(days.or(Err(Unfit::OutOfRange))?.into());
                return Ok(());
            }
            (Self::Ticks { scale }, _) if is_number => {
                column.words.push(ticks(text, scale, column.kind)?);
                return Ok(());
            }
            (Self::UnknownTicks, _) if is_number => return Err(Unfit::Epoch),
            (Self::Bytes, b'"') => {
                BASE64_STANDARD.decode_vec(text, &mut column.bytes).or(Err(Unfit::NotBase64))?;
                column.end_bytes();
                return Ok(());
            }
            (Self::Bytes, _) => return Err(Unfit::NotBase64),
            (Self::Unscaled { scale }, b'"') => (integer(text)?, scale),
            (Self::UnscaledOrText { scale }, b'"') => {
                match (integer(text), Digits::parse(text, b'.')) {
                    (Ok(_), Ok(_)) => return Err(Unfit::Base64OrText),
                    (Ok(unscaled), Err(_)) => (unscaled, scale),
                    (Err(_), _) => return column.push_text(text, spelling),
                }
            }
            (Self::Unscaled { .. } | Self::UnscaledOrText { .. } | Self::Number, b'{') => {
                variable(text)?
            }
            _ => return column.push_text(text, spelling),
        };
        match column.kind {
            Kind::Decimal { precision, scale: own } if own == scale => {
                column.push_decimal(unscaled, precision)
            }
            _ => column.push_text(&decimal_text(unscaled, scale), spelling),
        }
    }
}

fn ticks(text: &[u8], scale: i8, kind: Kind) -> Result<i64, Unfit> {
    /// Postgres's infinite times arrive as numbers just short of the greatest.
    const FINITE: i64 = 106_751_990 * DAY;
    let micros = Digits::parse(text, b'.')?.floor(scale)?.0;
    let range = if kind == Kind::Time { 0..DAY } else { -FINITE..FINITE };
    i64::try_from(micros).ok().filter(|it| range.contains(it)).ok_or(Unfit::OutOfRange)
}

/// An integer in two's complement, the greatest byte first.
fn integer(base64: &[u8]) -> Result<i128, Unfit> {
    let mut buffer = [0; 48];
    let length =
        BASE64_STANDARD.decode_slice(base64, &mut buffer).map_err(|error| match error {
            base64::DecodeSliceError::OutputSliceTooSmall => Unfit::OutOfRange,
            base64::DecodeSliceError::DecodeError(_) => Unfit::NotBase64,
        })?;
    let (first, rest) = buffer[..length].split_first().ok_or(Unfit::Malformed)?;
    let step = |sum: i128, byte: &u8| Some(sum.checked_mul(256)? + i128::from(*byte));
    rest.iter().try_fold(first.cast_signed().into(), step).ok_or(Unfit::OutOfRange)
}

/// A decimal that brings its own scale, from an object that has been checked to be JSON.
fn variable(text: &[u8]) -> Result<(i128, i8), Unfit> {
    let scanner = &Scanner { text, multiline: true };
    let (mut unscaled, mut scale) = (Err(Unfit::Malformed), Err(Unfit::Malformed));
    let mut scratch = Vec::new();
    let read = scanner.items(0, |at| {
        let (name, start) = scanner.name(at, &mut scratch)?;
        let end = scanner.value(start, 1)?;
        if name == b"scale" {
            scale = number::scaled(&text[start..end], b'.', 0);
        } else if name == b"value" && scanner.byte(start) == b'"' {
            unscaled = integer(scanner.contents(start, &mut scratch)?.0);
        }
        Ok(end)
    });
    read.map_err(|_: crate::json::Syntax| Unfit::Malformed)?;
    Ok((unscaled?, scale?.try_into().or(Err(Unfit::OutOfRange))?))
}
