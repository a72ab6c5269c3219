//! How many queries run at once. The others wait their turn, for a while.

use std::collections::HashMap;
use std::sync::Arc;

use freshet_config::QuerySettings;
use freshet_core::{Cause, Error, Result};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Each that waits holds a thread.
const MAX_QUEUED: usize = 1_000;

pub(super) struct Admission {
    limits: QuerySettings,
    all: Arc<Semaphore>,
    users: Mutex<HashMap<String, Arc<Semaphore>>>,
    queue: Semaphore,
}

/// The query may run while this is held.
pub(super) type Turn = [OwnedSemaphorePermit; 2];

impl Admission {
    pub fn new(limits: &QuerySettings) -> Self {
        let all = Arc::new(Semaphore::new(limits.max_concurrent));
        Self {
            limits: limits.clone(),
            all,
            users: Mutex::default(),
            queue: Semaphore::new(MAX_QUEUED),
        }
    }

    /// Those that run, and those that wait.
    pub fn counts(&self) -> (usize, usize) {
        (
            self.limits.max_concurrent - self.all.available_permits(),
            MAX_QUEUED - self.queue.available_permits(),
        )
    }

    /// One that `is_patient` waits for as long as it takes.
    pub async fn enter(&self, user: &str, is_patient: bool) -> Result<Turn> {
        let QuerySettings { max_concurrent, max_concurrent_per_user, queue_timeout, .. } =
            self.limits;
        let own = {
            let mut users = self.users.lock();
            users.retain(|_, it| Arc::strong_count(it) > 1);
            users
                .entry(user.into())
                .or_insert_with(|| Arc::new(Semaphore::new(max_concurrent_per_user)))
                .clone()
        };
        let _queued = self
            .queue
            .try_acquire()
            .map_err(|_| overloaded(format!("{MAX_QUEUED} are waiting already")))?;
        let deadline = (!is_patient).then(|| tokio::time::Instant::now() + queue_timeout.0);
        let take = async |turns: Arc<Semaphore>, who: &str, limit: usize, key: &str| {
            let taken = match deadline {
                Some(deadline) => {
                    tokio::time::timeout_at(deadline, turns.acquire_owned()).await.ok()
                }
                None => Some(turns.acquire_owned().await),
            };
            taken.and_then(Result::ok).ok_or_else(|| {
                overloaded(format!("{who} is at the limit of {limit} at once, and no turn came within {queue_timeout}"))
                    .with_help(format!("try again later, or raise `query.{key}`"))
            })
        };
        let own = take(
            own,
            &format!("the user {user}"),
            max_concurrent_per_user,
            "max-concurrent-per-user",
        )
        .await?;
        Ok([own, take(self.all.clone(), "the server", max_concurrent, "max-concurrent").await?])
    }
}

fn overloaded(why: String) -> Error {
    Error::unavailable(format!("too many queries: {why}")).because(Cause::Overloaded)
}
