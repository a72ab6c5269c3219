//! Commits that wait for an outage of their catalog to end. Each checkpoint lists those that are still owed, so they land in
//! order, in the background or after a crash.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use freshet_core::options::Period;
use freshet_core::sink::{Commit, Sink};
use freshet_core::{ErrorKind, Result};
use freshet_state::Totals;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

/// Past so many checkpoints, the next one waits too.
const MAX_OWED: usize = 1_000;
const RETRY: Duration = Duration::from_secs(1);

/// One checkpoint's commits, each after its sink.
type Commits = Vec<(String, Arc<dyn Sink>, Commit)>;
/// Hears of the rows that the targets have, or of a commit that can never land.
type Tell = dyn Fn(Result<Totals>) + Send + Sync;

pub(crate) struct Debts {
    owed: watch::Sender<VecDeque<(Commits, Totals)>>,
    timeout: Option<Period>,
    tell: Arc<Tell>,
    _paying: AbortOnDropHandle<()>,
}

async fn land(commits: &Commits, timeout: Option<Period>) -> Result<()> {
    for (name, sink, it) in commits {
        super::commit(name, &**sink, it, timeout).await?;
    }
    Ok(())
}

impl Debts {
    pub fn new(timeout: Option<Period>, runtime: &tokio::runtime::Handle, tell: Arc<Tell>) -> Self {
        let owed = watch::Sender::new(VecDeque::<(Commits, Totals)>::new());
        let (own, teller) = (owed.clone(), tell.clone());
        let pay = async move {
            let mut changes = own.subscribe();
            while let Some((commits, totals)) =
                changes.wait_for(|it| !it.is_empty()).await.ok().map(|it| it[0].clone())
            {
                match land(&commits, timeout).await {
                    Err(error) if error.kind() == ErrorKind::Unavailable => {
                        tokio::time::sleep(RETRY).await
                    }
                    Err(error) => return teller(Err(error)),
                    Ok(()) => {
                        teller(Ok(totals));
                        own.send_modify(|it| _ = it.pop_front());
                        own.borrow()
                            .is_empty()
                            .then(|| tracing::info!("its commits have caught up"));
                    }
                }
            }
        };
        Self {
            owed,
            timeout,
            tell,
            _paying: AbortOnDropHandle::new(runtime.spawn(pay.in_current_span())),
        }
    }

    pub fn has_any(&self) -> bool {
        !self.owed.borrow().is_empty()
    }

    pub fn to(&self, sink: &str) -> Vec<Commit> {
        self.owed
            .borrow()
            .iter()
            .flat_map(|it| &it.0)
            .filter(|it| it.0 == sink)
            .map(|it| it.2.clone())
            .collect()
    }

    /// Makes a checkpoint's commits now, or else after those before them.
    pub async fn pay(&self, commits: Commits, totals: Totals) -> Result<()> {
        if !self.has_any() {
            match land(&commits, self.timeout).await {
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    tracing::warn!(%error, "its commits wait, and its checkpoints go on")
                }
                landed => return landed.map(|()| (self.tell)(Ok(totals))),
            }
        }
        self.owed.send_modify(|it| it.push_back((commits, totals)));
        _ = self.owed.subscribe().wait_for(|it| it.len() < MAX_OWED).await;
        Ok(())
    }
}
