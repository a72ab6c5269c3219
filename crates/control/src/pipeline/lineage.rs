//! A run's lineage: that of its queries from its start, and that of its mirrors as their tables come and change.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use freshet_core::{ErrorKind, Result};
use freshet_engine::Ending;

use super::Pipeline;
use super::start::Claim;
use crate::lineage::{Outcome, of_mirrors};

/// The mirrors are looked at after the first of these, and then ever more seldom.
const LOOKS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(300));

impl Pipeline<'_> {
    pub(super) fn traced(
        &self,
        claim: &Claim,
        work: impl FnOnce() -> Result<Ending>,
    ) -> Result<Ending> {
        let writes =
            self.targets.iter().zip(&self.queries).filter(|it| it.0.name != crate::scope::STDOUT);
        let flows =
            Vec::from_iter(writes.map(|(target, query)| {
                self.scope.flow(target.dataset(), target.sink.schema(), query)
            }));
        let (freshet, name, mirrors, checkpoints) =
            (self.freshet, claim.name, &self.mirrors, &claim.checkpoints);
        let (fixed, actor) = (flows.len(), self.actor());
        let mut run = freshet.begin_pipeline(name, actor.user().unwrap_or("local"), flows);
        let ending = std::thread::scope(|scope| {
            let ((_running, ended), run) = (mpsc::channel::<()>(), &mut run);
            let follow = move || {
                for wait in std::iter::successors(Some(LOOKS.0), |it| Some(LOOKS.1.min(*it * 2))) {
                    let goes_on = ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
                    match of_mirrors(freshet, name, mirrors, checkpoints) {
                        Ok(flows) => run.update(fixed, flows),
                        Err(error) => {
                            tracing::debug!(%error, "could not look at the mirrors' lineage")
                        }
                    }
                    if !goes_on {
                        break;
                    }
                }
            };
            if !mirrors.is_empty() {
                scope.spawn(follow);
            }
            work()
        });
        run.end(match &ending {
            Ok(Ending::Finished | Ending::CaughtUp) => Outcome::Complete,
            Err(error) if error.kind() != ErrorKind::Closed => Outcome::Failed,
            _ => Outcome::Stopped,
        });
        ending
    }
}
