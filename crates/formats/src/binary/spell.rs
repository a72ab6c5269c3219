//! Single values as JSON, in the spellings that the decoder reads.

use std::io::Write;

use freshet_core::{Error, Result};

use crate::encode::scalar;

fn quoted(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.push(b'"');
    write(out);
    out.push(b'"');
}

pub fn string(text: &str, out: &mut Vec<u8>) {
    out.push(b'"');
    let start = out.len();
    out.extend_from_slice(text.as_bytes());
    scalar::close_string(start, out);
}

pub fn text(bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    str::from_utf8(bytes).map(|it| string(it, out)).map_err(|_| Error::data("a text is not UTF-8"))
}

/// A comma, unless a list or an object has just begun.
pub fn next(out: &mut Vec<u8>) {
    out.extend((!matches!(out.last(), Some(b'[' | b'{'))).then_some(b','));
}

/// Begins a member of an object.
pub fn name(name: &str, out: &mut Vec<u8>) {
    next(out);
    string(name, out);
    out.push(b':');
}

/// An integer, a boolean or `null`.
pub fn plain(value: impl std::fmt::Display, out: &mut Vec<u8>) {
    _ = write!(out, "{value}");
}

pub fn float<F: Into<f64> + std::fmt::Debug + Copy>(value: F, out: &mut Vec<u8>) {
    _ = if value.into().is_finite() {
        write!(out, "{value:?}")
    } else {
        write!(out, "\"{value:?}\"")
    };
}

pub fn bytes(bytes: &[u8], out: &mut Vec<u8>) {
    quoted(out, |out| scalar::hex(bytes, out));
}

pub fn date(days: i64, out: &mut Vec<u8>) {
    quoted(out, |out| scalar::date(days, out));
}

pub fn time(ticks: i64, ticks_a_second: i64, out: &mut Vec<u8>) {
    quoted(out, |out| scalar::time(ticks, ticks_a_second, out));
}

/// In UTC.
pub fn timestamp(ticks: i64, ticks_a_second: i64, out: &mut Vec<u8>) {
    quoted(out, |out| {
        scalar::timestamp(ticks, ticks_a_second, out);
        out.push(b'Z');
    });
}
