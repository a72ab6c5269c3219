//! What inboxes and outboxes both keep on their shelves. An object that holds data ends in its CRC-32.

use std::sync::Arc;

use bytes::Bytes;
use freshet_core::sink::Shelf;
use freshet_core::time::Clock;
use freshet_core::{Cause, Error, Result, version};

pub fn with_crc(parts: &[&[u8]]) -> Vec<u8> {
    let mut crc = crc32fast::Hasher::new();
    parts.iter().for_each(|it| crc.update(it));
    let crc = crc.finalize().to_le_bytes();
    [parts, &[&crc]].concat().concat()
}

/// `None` if they are damaged.
pub fn without_crc(mut bytes: Vec<u8>) -> Option<Bytes> {
    let crc = bytes.split_off(bytes.len().checked_sub(4)?);
    (crc == crc32fast::hash(&bytes).to_le_bytes()).then(|| bytes.into())
}

pub async fn seal(shelf: &dyn Shelf, name: &str, parts: &[&[u8]]) -> Result<()> {
    shelf.put(name, with_crc(parts)).await
}

pub async fn unseal(shelf: &dyn Shelf, name: &str) -> Result<Bytes> {
    let damaged =
        || Error::data(format!("{name}, beside the pipeline's checkpoints, is missing or damaged"));
    shelf.get(name).await?.and_then(without_crc).ok_or_else(damaged)
}

/// The version of all that an inbox or an outbox stores.
pub const FORMAT: u32 = 1;

/// Reads JSON that has its `format`.
pub fn parse<T: serde::de::DeserializeOwned>(json: &[u8]) -> Result<T> {
    let value =
        serde_json::from_slice::<serde_json::Value>(json).ok().filter(|it| it["format"] == FORMAT);
    let read = value.and_then(|it| serde_json::from_value(it).ok());
    read.ok_or_else(|| {
        Error::failed("its messages or their position were saved by a newer version of Freshet")
    })
}

/// For a feed that can't make out its cursor. To go on from anywhere else would lose messages, or repeat them.
pub fn damaged_cursor() -> Error {
    Error::failed("its stored position is damaged")
        .with_help("restore the pipeline's checkpoints from a backup, or reset it")
}

/// A name by which a source or a sink is known to its server, for as long as the pipeline exists.
pub async fn identity(shelf: Option<&dyn Shelf>) -> Result<String> {
    const NAME: &str = "identity";
    // MQTT brokers need take no client id of more than 23 letters and digits.
    let new = format!("freshet{:016x}", uuid::Uuid::new_v4().as_u64_pair().1);
    let Some(shelf) = shelf else { return Ok(new) };
    match shelf.get(NAME).await? {
        Some(kept) => Ok(String::from_utf8_lossy(&kept).into()),
        None => shelf.put(NAME, new.clone().into()).await.map(|()| new),
    }
}

/// One run's hold on a shelf. A run that waits for a server takes no checkpoint, and so learns only from this that it
/// has been fenced.
#[derive(Clone)]
pub struct Tenure {
    shelf: Arc<dyn Shelf>,
    /// Greater than that of every run before it. The clock keeps it so even where a backup has been restored.
    pub epoch: i64,
}

impl Tenure {
    const RUNS: &str = "runs";

    pub async fn begin(shelf: Arc<dyn Shelf>) -> Result<Self> {
        version::mark_shelf(&*shelf).await?;
        let earlier = shelf.list(Self::RUNS).await?;
        let epoch = earlier
            .last()
            .and_then(|it| it.parse().ok())
            .map_or(0, |it: i64| it + 1)
            .max(Clock::system().now() / 1000);
        shelf.put(&format!("{}/{epoch:014}", Self::RUNS), Vec::new()).await?;
        for name in earlier {
            shelf.delete(&format!("{}/{name}", Self::RUNS)).await?;
        }
        Ok(Self { shelf, epoch })
    }

    /// The epoch of the run that has begun last.
    pub async fn latest(&self) -> Result<Option<i64>> {
        Ok(self.shelf.list(Self::RUNS).await?.last().and_then(|it| it.parse().ok()))
    }

    pub async fn check(&self) -> Result<()> {
        match self.latest().await? {
            Some(latest) if latest > self.epoch => Err(Error::failed(
                "another run of the pipeline has taken over, so this one is fenced",
            )
            .because(Cause::Fenced)),
            _ => Ok(()),
        }
    }
}
