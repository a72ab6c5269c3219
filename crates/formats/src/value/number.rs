//! Numbers. Integers and decimals are worked out from their digits, never through a float.

use super::Unfit;

/// A number as it is written: `-12.50e3`.
pub struct Digits<'a> {
    pub negative: bool,
    pub whole: &'a [u8],
    pub fraction: &'a [u8],
    exponent: i64,
}

impl<'a> Digits<'a> {
    pub fn parse(text: &'a [u8], point: u8) -> Result<Self, Unfit> {
        let (negative, rest) = sign(text);
        let (whole, rest) = leading_digits(rest);
        let (fraction, rest) = rest.strip_prefix(&[point]).map_or((&[][..], rest), leading_digits);
        let exponent = match rest {
            [] => 0,
            [b'e' | b'E', rest @ ..] => {
                let (negative, rest) = sign(rest);
                let (digits @ [_, ..], []) = leading_digits(rest) else {
                    return Err(Unfit::Malformed);
                };
                // No record is long enough for its digits to make up for a larger exponent.
                let step = |sum: i64, digit: &u8| (sum * 10 + i64::from(digit - b'0')).min(1 << 40);
                digits.iter().fold(0, step) * if negative { -1 } else { 1 }
            }
            _ => return Err(Unfit::Malformed),
        };
        if whole.is_empty() && fraction.is_empty() {
            return Err(Unfit::Malformed);
        }
        Ok(Self { negative, whole, fraction, exponent })
    }

    /// The number times 10^`scale`, rounded down, and whether nothing was lost by that.
    pub fn floor(&self, scale: i8) -> Result<(i128, bool), Unfit> {
        let kept = self.whole.len() as i64 + self.exponent + i64::from(scale);
        let (mut value, mut is_exact, mut seen) = (0_i128, true, 0);
        for digit in self.whole.iter().chain(self.fraction).map(|digit| digit - b'0') {
            if seen >= kept {
                is_exact &= digit == 0;
            } else if value < i128::MAX / 10 {
                value = value * 10 + i128::from(digit);
                seen += 1;
            } else {
                return Err(Unfit::OutOfRange);
            }
        }
        if value != 0 && kept > seen {
            let factor = u32::try_from(kept - seen).ok().and_then(|it| 10_i128.checked_pow(it));
            value = factor.and_then(|it| value.checked_mul(it)).ok_or(Unfit::OutOfRange)?;
        }
        Ok((if self.negative { -value - i128::from(!is_exact) } else { value }, is_exact))
    }
}

fn sign(text: &[u8]) -> (bool, &[u8]) {
    match text {
        [b'-', rest @ ..] => (true, rest),
        [b'+', rest @ ..] => (false, rest),
        _ => (false, text),
    }
}

pub fn leading_digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count())
}

/// The number times 10^`scale`, which must be whole.
#[inline]
pub fn scaled(text: &[u8], point: u8, scale: i8) -> Result<i128, Unfit> {
    if scale == 0
        && let Some(value) = short_integer(text)
    {
        return Ok(value.into());
    }
    match Digits::parse(text, point)?.floor(scale)? {
        (value, true) => Ok(value),
        (_, false) => Err(Unfit::TooFine),
    }
}

/// An integer of up to 18 digits, which can't overflow.
#[inline]
fn short_integer(text: &[u8]) -> Option<i64> {
    let (negative, digits) = sign(text);
    if !(1..=18).contains(&digits.len()) {
        return None;
    }
    let step = |sum: i64, it: &u8| it.is_ascii_digit().then(|| sum * 10 + i64::from(it - b'0'));
    digits.iter().try_fold(0, step).map(|value| if negative { -value } else { value })
}

/// The nearest float. `NaN` and `Infinity` are read where they are spelled out.
pub fn float<F>(text: &[u8], point: u8) -> Result<F, Unfit>
where
    F: fast_float2::FastFloat + Into<f64>,
{
    let value: F = if point == b'.' {
        fast_float2::parse(text).map_err(|_| Unfit::Malformed)?
    } else if text.contains(&b'.') {
        return Err(Unfit::Malformed);
    } else {
        let text: Vec<_> = text.iter().map(|&it| if it == point { b'.' } else { it }).collect();
        fast_float2::parse(text).map_err(|_| Unfit::Malformed)?
    };
    if value.into().is_infinite() && text.iter().any(u8::is_ascii_digit) {
        return Err(Unfit::OutOfRange);
    }
    Ok(value)
}

/// How many of the eight bytes in a little-endian `word` are digits, counting from the first.
#[inline(always)]
pub fn count_digits(word: u64) -> usize {
    const EACH: u64 = 0x0101_0101_0101_0101;
    // Digits become 0..=9, the only values that stay below 128 when 118 is added. A carry can only
    // come from a byte that is no digit, and so can only disturb those after the first such byte.
    let values = word ^ (EACH * 0x30);
    let others = (values.wrapping_add(EACH * 118) | values) & (EACH * 0x80);
    others.trailing_zeros() as usize / 8
}

/// The value of the first `count` bytes of `word`, which are digits. `count` is 1 to 8.
#[inline(always)]
pub fn digits_value(word: u64, count: usize) -> u64 {
    // Neighbours are joined three times: into pairs, into fours, and into all eight.
    let ones = (word << (64 - 8 * count)) & 0x0f0f_0f0f_0f0f_0f0f;
    let pairs = (ones.wrapping_mul(1 + (10 << 8)) >> 8) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul(1 + (100 << 16)) >> 16) & 0x0000_ffff_0000_ffff;
    fours.wrapping_mul(1 + (10_000 << 32)) >> 32
}
