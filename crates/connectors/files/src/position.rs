//! How far a file has been read, as checkpoints store it. A checkpoint may hold millions of these,
//! so the form is binary, in little-endian order:
//!
//! | Bytes | Text (form 1) | Parquet (form 2) |
//! |---|---|---|
//! | 1 | form | form |
//! | 1 | [`Reach`] | [`Reach`] |
//! | 8 | the file's version | the file's version |
//! | 8 | bytes seen | size |
//! | 4 | their checksum | the footer's fingerprint |
//! | the rest | 4 for the digest of their tail, then the decoder's position as JSON | 8 for rows read |
//!
//! In a table with a key, that follows form 3 and a 4-byte digest of the file's rank.

use bytes::{Buf, BufMut};
use freshet_core::source::Position;
use freshet_core::{Error, Result};
use freshet_formats::TextPosition;
use xxhash_rust::xxh3::xxh3_64;

use crate::seen::Seen;
use crate::storage::Version;

const TEXT: u8 = 1;
const PARQUET: u8 = 2;
const RANKED: u8 = 3;

#[derive(Clone, Copy)]
pub struct Bookmark {
    pub version: Version,
    pub reach: Reach,
    pub mark: Mark,
}

/// How much of its version of the file lies behind a bookmark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Partway = 0,
    /// All, but for a last record that may be unfinished.
    CaughtUp = 1,
    Finished = 2,
}

#[derive(Clone, Copy)]
pub enum Mark {
    Text { seen: Seen, at: TextPosition },
    Parquet { size: u64, fingerprint: u32, rows: u64 },
}

fn digest(rank: &[u8]) -> [u8; 4] {
    (xxh3_64(rank) as u32).to_le_bytes()
}

impl Bookmark {
    /// Whether this `version` of the file has nothing more to give.
    pub fn is_at_end_of(&self, version: Version, following: bool) -> bool {
        self.version == version
            && (self.reach == Reach::Finished || (self.reach == Reach::CaughtUp && following))
    }

    pub fn encode(&self, rank: Option<&[u8]>) -> Result<Position> {
        let form = if matches!(self.mark, Mark::Text { .. }) { TEXT } else { PARQUET };
        let mut bytes = Vec::new();
        if let Some(rank) = rank {
            bytes.put_u8(RANKED);
            bytes.put_slice(&digest(rank));
        }
        bytes.put_slice(&[form, self.reach as u8]);
        bytes.put_u64_le(self.version.0);
        match self.mark {
            Mark::Text { seen, at } => {
                bytes.put_u64_le(seen.count);
                bytes.put_u32_le(seen.crc);
                bytes.put_u32_le(seen.tail);
                serde_json::to_writer(&mut bytes, &at).map_err(Error::internal)?;
            }
            Mark::Parquet { size, fingerprint, rows } => {
                bytes.put_u64_le(size);
                bytes.put_u32_le(fingerprint);
                bytes.put_u64_le(rows);
            }
        }
        Ok(Position(bytes.into()))
    }

    pub fn decode(position: &Position, rank: Option<&[u8]>) -> Result<Self> {
        let (was, bytes) = match *position.0 {
            [RANKED, a, b, c, d, ref rest @ ..] => (Some([a, b, c, d]), rest),
            ref all => (None, all),
        };
        if was.zip(rank).is_some_and(|(was, rank)| was != digest(rank)) {
            return Err(Error::invalid(
                "the table's `path` now starts in another folder, so the records that have been \
                 read can't be ordered against the new ones",
            )
            .with_help("put the `path` back, or start over with `freshet run --reset`"));
        }
        Self::read(bytes).ok_or_else(|| {
            Error::failed(
                "its saved position is in a form that this version of Freshet doesn't know",
            )
            .with_help("use the version that wrote the checkpoint, or a later one")
        })
    }

    fn read(mut bytes: &[u8]) -> Option<Self> {
        let form = bytes.try_get_u8().ok()?;
        let reach = bytes.try_get_u8().ok()?;
        let reach = *[Reach::Partway, Reach::CaughtUp, Reach::Finished].get(usize::from(reach))?;
        let version = Version(bytes.try_get_u64_le().ok()?);
        let (count, sum) = (bytes.try_get_u64_le().ok()?, bytes.try_get_u32_le().ok()?);
        let mark = match form {
            TEXT => Mark::Text {
                seen: Seen { count, crc: sum, tail: bytes.try_get_u32_le().ok()? },
                at: serde_json::from_slice(bytes).ok()?,
            },
            PARQUET => {
                Mark::Parquet { size: count, fingerprint: sum, rows: bytes.try_get_u64_le().ok()? }
            }
            _ => return None,
        };
        Some(Self { version, reach, mark })
    }
}
