//! What lies on a shelf ends in its CRC-32.

use bytes::Bytes;
use freshet_core::sink::Shelf;
use freshet_core::{Error, Result};

pub async fn seal(shelf: &dyn Shelf, name: &str, parts: &[&[u8]]) -> Result<()> {
    let mut crc = crc32fast::Hasher::new();
    parts.iter().for_each(|it| crc.update(it));
    let crc = crc.finalize().to_le_bytes();
    shelf.put(name, [parts, &[&crc]].concat().concat()).await
}

pub async fn unseal(shelf: &dyn Shelf, name: &str) -> Result<Bytes> {
    let checked = |mut bytes: Vec<u8>| {
        let crc = bytes.split_off(bytes.len().checked_sub(4)?);
        (crc == crc32fast::hash(&bytes).to_le_bytes()).then(|| bytes.into())
    };
    let damaged =
        || Error::data(format!("{name}, beside the pipeline's checkpoints, is missing or damaged"));
    shelf.get(name).await?.and_then(checked).ok_or_else(damaged)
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
