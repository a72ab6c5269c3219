//! Values in the form of Postgres's `send` functions.

use super::{Kind, Unfit};

pub(super) const MALFORMED: Unfit = "the value is not of its column's type";
pub(super) const NOT_A_NUMBER: Unfit = "a DECIMAL can't be NaN or infinite";
pub(super) const TOO_LONG: Unfit = "the number has more digits than a DECIMAL(38, 12)";
pub(super) const INFINITE: Unfit = "a date or a timestamp can't be infinite";
pub(super) const TOO_LATE: Unfit = "the timestamp is past the year 294246";
pub(super) const MIDNIGHT: Unfit = "a TIME can't be 24:00:00";

const NEGATIVE: u16 = 0x4000;

pub(super) const MICROS_PER_DAY: i64 = 86_400_000_000;
/// Postgres counts from 2000.
const EPOCH_DAYS: i32 = 10_957;
pub(crate) const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * MICROS_PER_DAY;

#[inline]
pub(super) fn exactly<const N: usize>(value: &[u8]) -> Result<[u8; N], Unfit> {
    value.try_into().map_err(|_| MALFORMED)
}

#[inline]
pub(super) fn int(value: &[u8]) -> Result<i32, Unfit> {
    let small = |_| exactly(value).map(|it| i16::from_be_bytes(it).into());
    exactly(value).map(i32::from_be_bytes).or_else(small)
}

#[inline]
pub(super) fn bigint(value: &[u8]) -> Result<i64, Unfit> {
    let oid = |_| exactly(value).map(|it| u32::from_be_bytes(it).into());
    exactly(value).map(i64::from_be_bytes).or_else(oid)
}

#[inline]
pub(super) fn date(value: &[u8]) -> Result<i32, Unfit> {
    match i32::from_be_bytes(exactly(value)?) {
        i32::MIN | i32::MAX => Err(INFINITE),
        days => days.checked_add(EPOCH_DAYS).ok_or(MALFORMED),
    }
}

#[inline]
pub(super) fn time(value: &[u8]) -> Result<i64, Unfit> {
    Some(i64::from_be_bytes(exactly(value)?)).filter(|it| *it < MICROS_PER_DAY).ok_or(MIDNIGHT)
}

#[inline]
pub(super) fn timestamp(value: &[u8]) -> Result<i64, Unfit> {
    match i64::from_be_bytes(exactly(value)?) {
        i64::MIN | i64::MAX => Err(INFINITE),
        micros => micros.checked_add(EPOCH_MICROS).ok_or(TOO_LATE),
    }
}

/// A `numeric`: its sign, the weight of its first digit, and its digits in base 10,000.
#[inline]
fn numeric(value: &[u8]) -> Result<(u16, i32, impl Iterator<Item = u16>), Unfit> {
    let ([_, weight, sign, _], digits) =
        value.as_chunks().0.split_first_chunk().ok_or(MALFORMED)?;
    let digits = digits.iter().map(|it| u16::from_be_bytes(*it));
    Ok((u16::from_be_bytes(*sign), i16::from_be_bytes(*weight).into(), digits))
}

#[inline]
pub(super) fn decimal(value: &[u8], scale: u8) -> Result<i128, Unfit> {
    let (sign @ (0 | NEGATIVE), weight, digits) = numeric(value)? else { return Err(NOT_A_NUMBER) };
    // How many decimal places lie between the last digit so far and the unit of the result.
    let (mut places, mut number) = (4 * (weight + 1) + i32::from(scale), 0_u128);
    for digit in digits {
        let (taken, left) = [(1, 10_000), (10, 1000), (100, 100), (1000, 10), (10_000, 1)]
            [places.clamp(0, 4) as usize];
        if digit % left != 0 {
            return Err(TOO_LONG);
        }
        number = number.saturating_mul(taken).saturating_add((digit / left).into());
        places -= 4;
    }
    within_38_digits(number, places.max(0) as u32, sign == NEGATIVE)
}

/// `number` with so many more `zeros`.
#[inline]
pub(super) fn within_38_digits(number: u128, zeros: u32, is_negative: bool) -> Result<i128, Unfit> {
    let number =
        if zeros == 0 { number } else { number.saturating_mul(10_u128.saturating_pow(zeros)) };
    let number = Some(number).filter(|it| *it < 10_u128.pow(38)).ok_or(TOO_LONG)? as i128;
    Ok(if is_negative { -number } else { number })
}

/// The text of a value that doesn't fit, where its bytes aren't that already.
pub(super) fn spell(kind: &Kind, value: &[u8]) -> Option<String> {
    let sign = if value.first() == Some(&0x80) { "-" } else { "" };
    Some(match kind {
        Kind::Decimal(..) => match numeric(value).ok()? {
            (0xd000, ..) => "Infinity".into(),
            (0xf000, ..) => "-Infinity".into(),
            (sign @ (0 | NEGATIVE), weight, digits) => {
                let digits: String = digits.map(|it| format!("{it:04}")).collect();
                format!("{}0.{digits}e{}", if sign == 0 { "" } else { "-" }, 4 * (weight + 1))
            }
            _ => "NaN".into(),
        },
        Kind::Time => "24:00:00".into(),
        Kind::Timestamp | Kind::Timestamptz if timestamp(value) == Err(TOO_LATE) => {
            format!("{} microseconds after 2000", bigint(value).ok()?)
        }
        Kind::Date | Kind::Timestamp | Kind::Timestamptz => format!("{sign}infinity"),
        _ => return None,
    })
}
