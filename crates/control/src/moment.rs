//! A time, as people give one to a command.

use arrow::compute::kernels::cast_utils::string_to_datetime;
use freshet_core::options::Period;
use freshet_core::time::{Clock, Micros, micros};
use freshet_core::{Error, Result};

/// ISO 8601, in UTC unless it has an offset; or a duration, which means so long ago.
pub(crate) fn parse(text: &str, clock: &Clock) -> Result<Micros> {
    let ago = |it: Period| clock.now().saturating_sub(micros(it.0));
    let exact = string_to_datetime(&chrono::Utc, text).ok().map(|it| it.timestamp_micros());
    exact.or_else(|| text.parse().ok().map(ago)).ok_or_else(|| {
        Error::invalid(format!("`{text}` is not a time"))
            .with_help("write one like '2026-03-01T12:00:00Z', or like '15m' for so long ago")
    })
}
