//! The spelling of single values.

use chrono::{Datelike, NaiveDate};

use crate::vector::{Baseline, Vector};

const SECONDS_A_DAY: i64 = 86_400;

/// At least `width` digits.
pub fn digits(mut value: u64, width: usize, out: &mut Vec<u8>) {
    let (mut buffer, mut at) = ([b'0'; 20], 20);
    while value > 0 {
        at -= 1;
        buffer[at] += (value % 10) as u8;
        value /= 10;
    }
    out.extend_from_slice(&buffer[at.min(20 - width)..]);
}

/// A decimal, given its unscaled integer as text.
pub fn decimal(unscaled: &str, scale: i8, out: &mut Vec<u8>) {
    let digits = unscaled.trim_start_matches('-').as_bytes();
    let zeros = |count| std::iter::repeat_n(b'0', count);
    out.extend(unscaled.starts_with('-').then_some(b'-'));
    if scale <= 0 {
        out.extend_from_slice(digits);
        out.extend(zeros(if digits == b"0" { 0 } else { scale.unsigned_abs().into() }));
        return;
    }
    let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale as usize));
    out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
    out.push(b'.');
    out.extend(zeros(scale as usize - fraction.len()));
    out.extend_from_slice(fraction);
}

pub fn date(days: i64, out: &mut Vec<u8>) {
    // The calendar repeats every 400 years, which brings any day within chrono's range.
    const CYCLE: i64 = 146_097;
    let date = NaiveDate::from_epoch_days(days.rem_euclid(CYCLE) as i32).unwrap_or_default();
    let year = i64::from(date.year()) + 400 * days.div_euclid(CYCLE);
    match year {
        ..0 => out.push(b'-'),
        10_000.. => out.push(b'+'),
        _ => {}
    }
    digits(year.unsigned_abs(), 4, out);
    for part in [date.month(), date.day()] {
        out.push(b'-');
        digits(part.into(), 2, out);
    }
}

/// A time of day, with a fraction of three, six or nine digits if it needs one.
pub fn time(ticks: i64, ticks_a_second: i64, out: &mut Vec<u8>) {
    out.extend((ticks < 0).then_some(b'-'));
    let (ticks, ticks_a_second) = (ticks.unsigned_abs(), ticks_a_second.unsigned_abs());
    let seconds = ticks / ticks_a_second;
    digits(seconds / 3600, 2, out);
    for part in [seconds / 60 % 60, seconds % 60] {
        out.push(b':');
        digits(part, 2, out);
    }
    let (mut fraction, mut width) = (ticks % ticks_a_second * (1_000_000_000 / ticks_a_second), 9);
    if fraction > 0 {
        while fraction % 1000 == 0 {
            (fraction, width) = (fraction / 1000, width - 3);
        }
        out.push(b'.');
        digits(fraction, width, out);
    }
}

pub fn timestamp(ticks: i64, ticks_a_second: i64, out: &mut Vec<u8>) {
    let day = SECONDS_A_DAY * ticks_a_second;
    date(ticks.div_euclid(day), out);
    out.push(b'T');
    time(ticks.rem_euclid(day), ticks_a_second, out);
}

pub fn hex(bytes: &[u8], out: &mut Vec<u8>) {
    let digit = |value: u8| b"0123456789abcdef"[usize::from(value)];
    out.extend(bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 0xf)]));
}

/// Makes a JSON string of what `out` holds from `start` on, just after an opening quote.
pub fn close_string(start: usize, out: &mut Vec<u8>) {
    let stop = Baseline.find_string_stop::<false>(out, start);
    if stop < out.len() {
        for byte in out.split_off(stop) {
            match byte {
                b'"' | b'\\' => out.extend([b'\\', byte]),
                b'\n' => out.extend(b"\\n"),
                b'\r' => out.extend(b"\\r"),
                b'\t' => out.extend(b"\\t"),
                ..0x20 => {
                    out.extend(b"\\u00");
                    hex(&[byte], out);
                }
                _ => out.push(byte),
            }
        }
    }
    out.push(b'"');
}
