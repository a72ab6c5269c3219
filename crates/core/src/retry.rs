//! The one retry policy: only [`ErrorKind::Unavailable`] is tried again.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};

use crate::options::Period;
use crate::{Error, ErrorKind, Result};

/// Delays that double from 50 ms up to 10 s, with jitter, for `attempts` further attempts.
pub fn backoff(attempts: usize) -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(Duration::from_secs(10))
        .with_max_times(attempts)
        .with_jitter()
}

/// Repeats `attempt` while it is unavailable. A failed attempt may have taken effect, so each one
/// must be idempotent or look before it acts.
pub async fn retry<T, F>(what: &str, attempt: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    attempt
        .retry(backoff(4))
        .when(|error: &Error| error.kind() == ErrorKind::Unavailable)
        .notify(|error, delay| tracing::warn!(%error, ?delay, "could not {what}; trying again"))
        .await
}

/// Gives up on work that hangs. It may still take effect, as any that is unavailable may.
pub async fn within<T>(limit: Option<Period>, work: impl Future<Output = Result<T>>) -> Result<T> {
    let Some(limit) = limit else { return work.await };
    tokio::time::timeout(limit.0, work).await.unwrap_or_else(|_| {
        Err(Error::unavailable(format!("it timed out after {limit}"))
            .with_help("if it only needs longer, raise `pipeline.checkpoint-timeout`"))
    })
}
