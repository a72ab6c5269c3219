//! A pipeline's last half hour, in memory.

use std::collections::VecDeque;

use freshet_core::time::Micros;

use super::Observed;
use crate::rows::{At, rows};

const KEPT: usize = 360;

rows! {
    /// One for every five seconds in which it ran.
    pub struct TrendRow {
        pipeline: String,
        at: At,
        rows_read: u64,
        rows_written: u64,
        lag_seconds: f64,
        lag_bytes: u64,
    }
}

/// Its rows have no name.
#[derive(Default)]
pub(super) struct Trend(VecDeque<TrendRow>);

impl Trend {
    pub fn add(&mut self, seen: &Observed, now: Micros) {
        let Some(metrics) = &seen.metrics else { return };
        let (lag_seconds, lag_bytes) = seen.lag();
        let (rows_read, rows_written) = (metrics.totals.read, metrics.totals.written);
        self.0.drain(..self.0.len().saturating_sub(KEPT - 1));
        self.0.push_back(TrendRow {
            pipeline: String::new(),
            at: At(now),
            rows_read,
            rows_written,
            lag_seconds,
            lag_bytes,
        });
    }

    pub fn rows(&self, pipeline: &str) -> Vec<TrendRow> {
        self.0.iter().map(|it| TrendRow { pipeline: pipeline.into(), ..it.clone() }).collect()
    }
}
