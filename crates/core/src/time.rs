//! Time is microseconds since the epoch, in UTC, and comes from a [`Clock`] that tests can replace.

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{DataType, TimeUnit};

pub type Micros = i64;

/// The zone of every `TIMESTAMPTZ`, spelled as Iceberg's Arrow mapping spells it.
pub const UTC: &str = "+00:00";

/// SQL's `TIMESTAMP`.
pub const TIMESTAMP: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);

/// SQL's `TIMESTAMPTZ`.
pub fn timestamptz() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into()))
}

pub fn micros(duration: Duration) -> Micros {
    duration.as_micros().try_into().unwrap_or(Micros::MAX)
}

/// A time as messages show it.
pub fn display(time: Micros) -> String {
    chrono::DateTime::from_timestamp_micros(time).map_or_else(
        || format!("{time} µs after 1970"),
        |time| time.format("%Y-%m-%dT%H:%M:%S%.f").to_string(),
    )
}

#[derive(Clone)]
pub struct Clock(Arc<dyn Fn() -> Micros + Send + Sync>);

impl Clock {
    pub fn new(now: impl Fn() -> Micros + Send + Sync + 'static) -> Self {
        Self(Arc::new(now))
    }

    pub fn system() -> Self {
        Self::new(|| chrono::Utc::now().timestamp_micros())
    }

    pub fn now(&self) -> Micros {
        (self.0)()
    }
}

impl std::fmt::Debug for Clock {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Clock")
    }
}
