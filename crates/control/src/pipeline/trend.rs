//! A pipeline's last half hour, in memory.

use std::collections::VecDeque;

use freshet_core::time::Micros;

use super::Observed;
use crate::rows::{At, rows};

const SPAN: Micros = 1_800_000_000;
/// As many as that has, in case the clock goes back.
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
        self.0.retain(|it| now - it.at.0 < SPAN);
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

#[cfg(test)]
mod tests {
    use freshet_engine::Metrics;

    use super::*;

    const SECOND: Micros = 1_000_000;

    fn look(trend: &mut Trend, metrics: Option<Metrics>, second: i64) -> Vec<i64> {
        let seen = Observed {
            name: "p".into(),
            state: Default::default(),
            error: None,
            restarts: 0,
            metrics,
            checkpoints: Vec::new(),
            checkpoint_sums: (0, 0),
            health: Vec::new(),
        };
        trend.add(&seen, second * SECOND);
        trend.rows("p").iter().map(|it| it.at.0 / SECOND).collect()
    }

    #[test]
    fn half_an_hour_is_kept_whether_it_runs_or_not() {
        let (mut trend, runs) = (Trend::default(), || Some(Metrics::default()));
        for nth in 0..3600_i64 {
            let wanted = Vec::from_iter(((nth - 359).max(0)..=nth).map(|it| it * 5));
            assert_eq!(look(&mut trend, runs(), nth * 5), wanted);
        }
        assert_eq!(look(&mut trend, runs(), 0).len(), 360);
        assert_eq!(look(&mut trend, None, 17_995 + 1_799), [17_995]);
        assert_eq!(look(&mut trend, runs(), 17_995 + 1_800), [17_995 + 1_800]);
    }
}
