//! What a shared stream is kept in: messages that are numbered from 1, where of two writers only one can take the next number.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use freshet_core::Result;
use freshet_store::Store;
use futures::{StreamExt, TryStreamExt, stream};
use uuid::Uuid;

use crate::{Millis, Policy};

#[async_trait]
pub trait Sequence: Send + Sync {
    /// Of one message.
    fn max_bytes(&self) -> usize;

    /// Makes it, or gives it another policy.
    async fn declare(&self, policy: &Policy) -> Result<()>;

    /// Durable on return. False if the number is another message's. It follows the number before it.
    async fn append(&self, number: u64, message: Bytes, is_mark: bool) -> Result<bool>;

    /// Makes sure that a message which was appended as a mark is one. Its writer may have died in between.
    async fn confirm_mark(&self, _number: u64) -> Result<()> {
        Ok(())
    }

    /// `None` if it has yet to come, or has been purged.
    async fn get(&self, number: u64) -> Result<Option<Bytes>>;

    /// The last message that is a mark.
    async fn marked(&self) -> Result<Option<u64>>;

    /// Deletes the messages in a range. Those before it are gone already, and a mark comes after it.
    async fn purge(&self, numbers: std::ops::Range<u64>) -> Result<()>;

    /// Deletes all. If that is cut short, either all messages are left, or neither a mark nor the first.
    async fn erase(&self) -> Result<()>;

    /// Resolves when there may be another message, if it can tell.
    async fn hint(&self) {
        std::future::pending().await
    }

    /// The next of what has been published to the policy's `subjects`, after a number. Those up to it may be deleted.
    async fn captured(&self, _after: u64) -> Result<Vec<Captured>> {
        Ok(Vec::new())
    }
}

pub struct Captured {
    pub number: u64,
    pub time: Millis,
    pub headers: Vec<(String, String)>,
    pub value: Bytes,
}

/// Where the streams are kept that have `replicas`.
#[async_trait]
pub trait Replicas: Send + Sync {
    /// That of a stream of one log.
    async fn sequence(&self, log: Uuid, stream: &str) -> Result<Arc<dyn Sequence>>;
}

/// An object for each message, written by conditional create.
pub(super) struct Folder(pub Store);

impl Folder {
    fn name(number: u64) -> String {
        format!("messages/{number:020}")
    }

    async fn delete(&self, names: impl Iterator<Item = String> + Send) -> Result<()> {
        stream::iter(names)
            .map(|it| async move { self.0.delete(&it).await })
            .buffer_unordered(16)
            .try_collect()
            .await
    }

    async fn marks(&self) -> Result<Vec<u64>> {
        Ok(self.0.child("marks").list().await?.iter().filter_map(|it| it.parse().ok()).collect())
    }

    async fn delete_marks(&self, below: u64) -> Result<()> {
        self.delete(
            self.marks()
                .await?
                .into_iter()
                .filter(|it| *it < below)
                .map(|it| format!("marks/{it:020}")),
        )
        .await
    }
}

#[async_trait]
impl Sequence for Folder {
    fn max_bytes(&self) -> usize {
        8 << 20
    }

    async fn declare(&self, _: &Policy) -> Result<()> {
        Ok(())
    }

    async fn append(&self, number: u64, message: Bytes, is_mark: bool) -> Result<bool> {
        let is_ours = self.0.create(&Self::name(number), message).await?;
        if is_ours && is_mark {
            self.confirm_mark(number).await?;
        }
        Ok(is_ours)
    }

    async fn confirm_mark(&self, number: u64) -> Result<()> {
        self.0.put(&format!("marks/{number:020}"), Bytes::new()).await
    }

    async fn get(&self, number: u64) -> Result<Option<Bytes>> {
        self.0.get(&Self::name(number)).await
    }

    async fn marked(&self) -> Result<Option<u64>> {
        Ok(self.marks().await?.pop())
    }

    async fn purge(&self, numbers: std::ops::Range<u64>) -> Result<()> {
        self.delete_marks(numbers.end).await?;
        self.delete(numbers.map(Self::name)).await
    }

    async fn erase(&self) -> Result<()> {
        self.delete_marks(u64::MAX).await?;
        self.0.delete(&Self::name(1)).await?;
        self.delete(self.0.list().await?.into_iter()).await
    }
}
