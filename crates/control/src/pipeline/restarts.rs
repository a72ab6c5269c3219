//! Whether a pipeline that has failed starts again, and when.

use std::time::{Duration, Instant};

use backon::BackoffBuilder;
use freshet_config::PipelineSettings;
use freshet_core::retry::backoff;
use freshet_core::{Cause, Error, ErrorKind};
use freshet_engine::Monitor;

/// By then, delays no longer grow.
const MAX_STEP: usize = 16;

/// A command restarts only after an outage, and ends when its budget is spent. A server waits out any
/// outage, and spends its budget on the other failures, which someone may mend meanwhile.
#[derive(Default)]
pub(crate) struct Restarts {
    is_on_server: bool,
    spent: usize,
    in_a_row: usize,
}

impl Restarts {
    pub fn on_server() -> Self {
        Self { is_on_server: true, ..Self::default() }
    }

    /// How long to wait after a run that failed so, having lasted so long. `None` to give up.
    pub fn after(
        &mut self,
        error: &Error,
        lasted: Duration,
        settings: &PipelineSettings,
    ) -> Option<Duration> {
        if lasted >= settings.healthy_duration.0 {
            (self.spent, self.in_a_row) = (0, 0);
        }
        match (error.kind() == ErrorKind::Unavailable, self.is_on_server) {
            (false, _) if error.cause() == Some(Cause::Fenced) => return None,
            (false, false) => return None,
            (true, true) => {}
            _ => self.spent += 1,
        }
        let step = self.in_a_row.min(MAX_STEP);
        self.in_a_row += 1;
        let is_spent = usize::try_from(settings.allowed_restarts).is_ok_and(|it| self.spent > it);
        backoff(usize::MAX).build().nth(step).filter(|_| !is_spent)
    }

    /// Logs the restart and waits for it. False if the pipeline is told to stop meanwhile.
    pub fn wait(pipeline: &str, error: &Error, delay: Duration, monitor: &Monitor) -> bool {
        let help = error.help();
        tracing::warn!(pipeline, %error, help, ?delay, "restarting from the last checkpoint");
        let resume = Instant::now() + delay;
        while Instant::now() < resume && !monitor.is_stopping() {
            std::thread::sleep(Duration::from_millis(25));
        }
        !monitor.is_stopping()
    }
}

#[cfg(test)]
mod tests {
    use freshet_config::{Config, Layers};

    use super::*;

    #[test]
    fn only_a_server_waits_out_an_outage_and_a_healthy_spell_refills_the_budget() {
        let layers =
            Layers { set: vec!["pipeline.allowed-restarts=2".into()], ..Layers::default() };
        let config = Config::load(&layers).unwrap();
        let (outage, fault) = (Error::unavailable("down"), Error::data("bad"));
        let count = |restarts: &mut Restarts, error, seconds| {
            let lasted = Duration::from_secs(seconds);
            (0..100)
                .map_while(|_| restarts.after(error, lasted, &config.settings().pipeline))
                .count()
        };
        assert_eq!(count(&mut Restarts::default(), &outage, 1), 2);
        assert_eq!(count(&mut Restarts::default(), &fault, 1), 0);
        let mut restarts = Restarts::on_server();
        assert_eq!(count(&mut restarts, &outage, 1), 100);
        assert_eq!(count(&mut restarts, &fault, 1), 2);
        assert_eq!(count(&mut restarts, &fault, 120), 100);
        assert_eq!(count(&mut restarts, &freshet_engine::fenced("p"), 120), 0);
    }
}
