//! How far behind a source is.

use std::collections::VecDeque;

use freshet_core::time::Micros;

/// Arrivals this close together count as one.
const GRAIN: Micros = 100_000;
const MAX_ARRIVALS: usize = 4096;

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct SourceMetrics {
    pub name: String,
    /// In this run.
    pub records: u64,
    pub lag_bytes: u64,
    /// Estimated from the size of those that were read. Unknown until some have been.
    pub lag_records: Option<u64>,
    /// How long ago the oldest unread byte was first seen.
    pub lag: Micros,
    pub watermark: Option<Micros>,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct PartitionMetrics {
    pub key: String,
    /// `waiting`, `reading`, `silent` or `idle`.
    pub status: std::borrow::Cow<'static, str>,
    /// The greatest event time that it has given.
    pub latest: Option<Micros>,
    /// The source's watermark is this partition's.
    pub holds_watermark: bool,
    pub idle_at: Option<Micros>,
    pub lag_bytes: u64,
}

#[derive(Default)]
pub(super) struct Backlog {
    /// When the source was first seen to have so many bytes.
    arrivals: VecDeque<(Micros, u64)>,
    pub records: u64,
    /// The records of the blocks whose size is known, and their bytes.
    sample: (u64, u64),
}

impl Backlog {
    pub fn count(&mut self, records: u64, bytes: Option<u64>) {
        self.records += records;
        if let Some(bytes) = bytes {
            self.sample = (self.sample.0 + records, self.sample.1 + bytes);
        }
    }

    pub fn note(&mut self, now: Micros, (read, known): (u64, u64)) {
        self.arrivals.drain(..self.arrivals.partition_point(|it| it.1 <= read));
        let is_full = self.arrivals.len() >= MAX_ARRIVALS;
        match self.arrivals.back_mut() {
            _ if known <= read => self.arrivals.clear(),
            Some(last) if now - last.0 < GRAIN || is_full || known <= last.1 => {
                last.1 = last.1.max(known)
            }
            _ => self.arrivals.push_back((now, known)),
        }
    }

    pub fn metrics(&mut self, now: Micros, (read, known): (u64, u64)) -> SourceMetrics {
        self.note(now, (read, known));
        let lag_bytes = known.saturating_sub(read);
        let per_byte = (self.sample.1 > 0).then(|| self.sample.0 as f64 / self.sample.1 as f64);
        SourceMetrics {
            records: self.records,
            lag_bytes,
            lag_records: per_byte
                .or((lag_bytes == 0).then_some(0.0))
                .map(|it| (it * lag_bytes as f64).ceil() as u64),
            lag: self.arrivals.front().map_or(0, |it| now - it.0),
            ..SourceMetrics::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_is_the_age_of_the_oldest_unread_byte() {
        let mut backlog = Backlog::default();
        backlog.count(10, Some(100));
        backlog.note(1_000_000, (0, 200));
        backlog.note(5_000_000, (100, 500));
        let at = |backlog: &mut Backlog, read| backlog.metrics(9_000_000, (read, 500));
        assert_eq!(
            (at(&mut backlog, 100).lag, at(&mut backlog, 100).lag_records),
            (8_000_000, Some(40))
        );
        assert_eq!(at(&mut backlog, 200).lag, 4_000_000);
        assert_eq!(at(&mut backlog, 500).lag, 0);
    }
}
