//! When a pipeline that has a `max-parallelism` gets more workers, or fewer. It reads no clock.

use freshet_config::PipelineSettings;
use freshet_core::time::{Micros, micros};

/// One look at a pipeline that runs.
#[derive(Clone, Copy)]
pub(super) struct Look {
    pub at: Micros,
    pub workers: usize,
    pub lag: Micros,
    pub lag_bytes: u64,
    pub rows_read: u64,
}

#[derive(Default)]
pub(super) struct Scaling {
    /// The first of the looks in a row at which it lagged, or at which it hardly did.
    lagging: Option<Look>,
    resting: Option<Look>,
    /// The rows a second that it read when it last lagged, and with how many workers.
    limit: Option<(f64, usize)>,
}

impl Scaling {
    /// It doubles after it has lagged without gaining. It halves after a long calm, unless half have failed at such a rate.
    pub fn next(&mut self, now: Look, settings: &PipelineSettings) -> Option<usize> {
        let most = settings.max_parallelism?;
        let (target, patience) = (micros(settings.target_lag.0), micros(settings.rescale_after.0));
        let streak = |first: Option<Look>, holds: bool| {
            holds.then(|| first.filter(|it| it.workers == now.workers).unwrap_or(now))
        };
        (self.lagging, self.resting) =
            (streak(self.lagging, now.lag > target), streak(self.resting, now.lag <= target / 10));
        let rate = |since: Look| {
            now.rows_read.saturating_sub(since.rows_read) as f64 * 1e6 / (now.at - since.at) as f64
        };
        let mut wanted = now.workers;
        if let Some(since) = self.lagging.take_if(|it| now.at - it.at >= patience) {
            self.limit = Some((rate(since), now.workers));
            let has_gained = now.lag < since.lag || now.lag_bytes < since.lag_bytes / 2;
            wanted *= if has_gained { 1 } else { 2 };
        } else if let Some(since) = self.resting.take_if(|it| now.at - it.at >= patience * 10) {
            let half = now.workers.div_ceil(2);
            if self.limit.is_none_or(|(limit, workers)| {
                rate(since) < 0.7 * limit / workers as f64 * half as f64
            }) {
                wanted = half;
            }
        }
        Some(wanted.max(settings.min_parallelism).min(most)).filter(|it| *it != now.workers)
    }
}

#[cfg(test)]
mod tests {
    use freshet_config::{Config, Layers};

    use super::*;

    #[test]
    fn it_follows_the_lag_within_its_bounds() {
        let config = Config::load(&Layers {
            set: vec!["pipeline.max-parallelism=3".into()],
            ..Layers::default()
        })
        .unwrap();
        let mut scaling = Scaling::default();
        let mut look = |minute: i64, workers, lag: i64, rows_read| {
            let look = Look {
                at: minute * 60_000_000,
                workers,
                lag: lag * 1_000_000,
                lag_bytes: 0,
                rows_read,
            };
            scaling.next(look, &config.settings().pipeline)
        };
        assert_eq!([look(0, 1, 40, 0), look(1, 1, 50, 600)], [None, Some(2)]);
        assert_eq!([look(2, 2, 90, 600), look(3, 2, 60, 1_800)], [None, None], "it gains");
        assert_eq!([look(4, 2, 70, 3_000), look(5, 2, 80, 4_200)], [None, Some(3)]);
        assert_eq!(
            [look(6, 3, 0, 5_000), look(16, 3, 0, 17_000)],
            [None, None],
            "two couldn't keep up with that"
        );
        assert_eq!([look(17, 3, 0, 17_000), look(27, 3, 0, 18_000)], [None, Some(2)]);
    }
}
