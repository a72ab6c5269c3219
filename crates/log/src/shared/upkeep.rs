//! What only the process that looks after a stream does: retention, compaction, snapshots, purging, and taking in captured messages.

use std::sync::Weak;
use std::time::Duration;

use freshet_core::Result;
use freshet_core::time::{Micros, micros};

use super::draft::Work;
use super::entry::Change;
use super::replica::PURGE_DELAY;
use super::stream::SharedStream;
use crate::{Append, BatchBuilder, Stream};

/// Whoever opens the stream reads no more messages after its snapshot, unless that is larger than they are.
const SNAPSHOT_MESSAGES: u64 = 1_000;

/// A round of compaction that fails in one partition still copies the others, and nothing can be purged. So the next one waits.
#[derive(Clone, Copy)]
struct Respite {
    length: Duration,
    end: Micros,
}

impl Respite {
    const NONE: Self = Self { length: Duration::ZERO, end: Micros::MIN };

    /// The next one, from `now`. The first is twice the `pause` between rounds.
    fn doubled(self, now: Micros, pause: Duration, longest: Duration) -> Self {
        let length = self.length.max(pause).saturating_mul(2).min(longest);
        Self { length, end: now.saturating_add(micros(length)) }
    }

    fn is_over(self, now: Micros) -> bool {
        now >= self.end
    }
}

impl SharedStream {
    pub(super) async fn keep_tidy(own: Weak<Self>) {
        let mut respite = Respite::NONE;
        while let Some(it) = own.upgrade().filter(|it| it.partitions().is_ok()) {
            if let Err(error) = it.tidy().await {
                tracing::warn!(stream = it.name, %error, "could not apply its retention");
            }
            let pause = it.around.settings.cleaner_interval.0;
            if respite.is_over(it.replica.clock.now()) {
                respite = match it.compact().await {
                    Ok(()) => Respite::NONE,
                    Err(error) => {
                        tracing::warn!(stream = it.name, %error, "could not compact it");
                        respite.doubled(it.replica.clock.now(), pause, it.policy().segment_age)
                    }
                };
            }
            drop(it);
            tokio::time::sleep(pause).await;
        }
    }

    /// Whether another process may be looking after it by now.
    pub(super) fn may_be_replaced(&self) -> bool {
        self.around.is_in_doubt.get().is_some_and(|it| it())
    }

    async fn tidy(&self) -> Result<()> {
        let (replica, now) = (&self.replica, self.replica.clock.now());
        if self.may_be_replaced() {
            return Ok(());
        }
        if !self.with(|it| Ok(it.trims(&self.policy(), now)))?.is_empty() {
            self.transact(|draft, state| {
                draft.add(state, &Work::Changes(state.trims(&self.policy(), now)))
            })
            .await?;
        }
        let mut head = replica.head.lock().await;
        let ((snapshot, bytes, marked_at), next) = (head.snapshot.clone(), head.next);
        let (purged, needed) = self.with(|it| Ok((it.purged.max(1), it.first_needed())))?;
        let Some(marked_at) = marked_at else {
            replica.sequence.confirm_mark(snapshot.end - 1).await?;
            head.snapshot.2 = Some(replica.clock.now());
            return Ok(());
        };
        // What a snapshot names may have been trimmed or replaced since, but only in messages that are read after it.
        let (free, is_ripe) =
            (purged..needed.min(snapshot.start), now - marked_at >= micros(PURGE_DELAY));
        if !free.is_empty() && is_ripe {
            drop(head);
            replica.sequence.purge(free.clone()).await?;
            return self.change(vec![Change::Purged(free.end)]).await;
        }
        // One also frees the messages since the last, if their records are gone. Notes of purges alone aren't worth it.
        let frees = is_ripe && needed > snapshot.end + 1;
        if free.is_empty()
            && (frees || next - snapshot.end > SNAPSHOT_MESSAGES.max(bytes as u64 >> 10))
        {
            replica.prepare(&mut head, true).await?;
            let state = self.with(|it| Ok(it.clone()))?;
            replica.write_snapshot(&mut head, state).await?;
        }
        Ok(())
    }

    pub(super) async fn keep_capturing(own: Weak<Self>) {
        while let Some(it) = own.upgrade().filter(|it| it.partitions().is_ok()) {
            let (has_more, pause) = (it.capture().await, it.around.settings.poll_interval.0);
            let pause = has_more.map(|it| pause * u32::from(!it)).unwrap_or_else(|error| {
                tracing::warn!(stream = it.name, %error, "could not take in its subjects' messages");
                it.around.settings.cleaner_interval.0
            });
            drop(it);
            tokio::time::sleep(pause).await;
        }
    }

    /// Stores some messages together with how far it has come, so each is stored once. They go to the first partition.
    async fn capture(&self) -> Result<bool> {
        let (after, policy) = (self.with(|it| Ok(it.captured))?, self.policy());
        if policy.subjects.is_empty() || policy.read_only {
            return Ok(false);
        }
        let (all, mut builder) =
            (self.replica.sequence.captured(after).await?, BatchBuilder::default());
        let Some(last) = all.last().map(|it| it.number) else { return Ok(false) };
        for it in &all {
            let headers =
                Vec::from_iter(it.headers.iter().map(|it| (it.0.as_str(), Some(it.1.as_bytes()))));
            builder.push(it.time, None, Some(&it.value), &headers)?;
        }
        let batches = builder.finish().into_iter().map(|it| (0, it)).collect();
        let works = [
            Work::Append(Append { batches, ..Append::default() }),
            Work::Changes(vec![Change::Captured(last)]),
        ];
        self.transact(|draft, state| {
            works
                .iter()
                .filter(|_| state.captured == after)
                .try_for_each(|it| draft.add(state, it).map(drop))
        })
        .await?;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_that_fail_come_ever_more_seldom_up_to_a_limit() {
        let (pause, longest) = (Duration::from_secs(1), Duration::from_secs(10));
        let (mut respite, mut rounds) = (Respite::NONE, Vec::new());
        for second in 0..40 {
            let now = second * micros(pause);
            if respite.is_over(now) {
                rounds.push(second);
                respite = respite.doubled(now, pause, longest);
            }
        }
        assert_eq!(rounds, [0, 2, 6, 14, 24, 34]);
    }
}
