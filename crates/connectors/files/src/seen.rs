//! The proof that a text file is still the one that was being read: a count and a checksum of the
//! raw bytes seen so far, and a digest of the last few of them. A file may grow past those bytes,
//! but they may not change.

use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use crc32fast::Hasher;
use freshet_core::{Error, Result};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::storage::{Content, Facts, Version, replaced, truncated};

const TAIL: usize = 256;
/// Up to this many bytes, checking all that was seen costs too little to be worth avoiding.
pub const SMALL: u64 = 1 << 20;

/// The default is that of no bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Seen {
    pub count: u64,
    pub crc: u32,
    pub tail: u32,
}

/// How much of what was seen is compared with the file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    Tail,
    Whole,
}

impl Seen {
    /// Fails unless `content` begins with these bytes. Gives the last of them.
    fn verify(self, content: &dyn Content, size: u64, check: Check) -> Result<Vec<u8>> {
        if size < self.count {
            return Err(truncated());
        }
        if check == Check::Whole {
            let (mut crc, mut offset) = (Hasher::new(), 0);
            while offset < self.count {
                let end = self.count.min(offset + SMALL);
                crc.update(&content.range(offset..end)?);
                offset = end;
            }
            if crc.finalize() != self.crc {
                return Err(replaced());
            }
        }
        let tail = content.range(self.count.saturating_sub(TAIL as u64)..self.count)?;
        if digest(&tail) == self.tail { Ok(tail.into()) } else { Err(replaced()) }
    }
}

fn digest(tail: &[u8]) -> u32 {
    if tail.is_empty() { 0 } else { xxh3_64(tail) as u32 }
}

/// A file that takes note of what is read from it, and ends at the size that it had on opening.
/// Clones share everything, so that one can be handed to a decoder and another asked about it.
#[derive(Clone)]
pub struct Witness(Arc<Mutex<Reading>>);

struct Reading {
    content: Arc<dyn Content>,
    size: u64,
    /// The last version that was found to begin with what was seen.
    version: Version,
    offset: u64,
    seen: Seen,
    tail: Vec<u8>,
}

impl Witness {
    /// Goes on from what an earlier reader has `seen`.
    pub fn open(content: Arc<dyn Content>, facts: Facts, seen: Seen, check: Check) -> Result<Self> {
        let Facts { size, version, .. } = facts;
        let tail = seen.verify(&*content, size, check)?;
        Ok(Self(Arc::new(Mutex::new(Reading { content, size, version, offset: 0, seen, tail }))))
    }

    pub fn seen(&self) -> Seen {
        self.0.lock().seen
    }

    /// Whether every byte has been handed out, and the last read was at the end.
    pub fn is_drained(&self) -> bool {
        let reading = self.0.lock();
        reading.offset >= reading.size
    }
}

impl Reading {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let wanted = self.size.saturating_sub(self.offset).min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        let Some(known) = self.seen.count.checked_sub(self.offset) else {
            return Err(Error::internal("a read skipped bytes that were never seen"));
        };
        let count = self.content.read_at(self.offset, &mut buffer[..wanted])?;
        // Looking after the read covers it too: these bytes are of the file that we then saw.
        let now = self.content.facts()?;
        if count == 0 || now.size < self.size {
            return Err(truncated());
        }
        if now.version != self.version {
            let check = if self.seen.count <= SMALL { Check::Whole } else { Check::Tail };
            self.seen.verify(&*self.content, now.size, check)?;
            self.version = now.version;
        }
        if known < count as u64 {
            self.note(&buffer[known as usize..count]);
        }
        self.offset += count as u64;
        Ok(count)
    }

    fn note(&mut self, new: &[u8]) {
        let mut crc = Hasher::new_with_initial(self.seen.crc);
        crc.update(new);
        self.tail.extend_from_slice(&new[new.len().saturating_sub(TAIL)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL));
        let count = self.seen.count + new.len() as u64;
        self.seen = Seen { count, crc: crc.finalize(), tail: digest(&self.tail) };
    }
}

impl Read for Witness {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.0.lock().read(buffer)?)
    }
}

impl Seek for Witness {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let mut reading = self.0.lock();
        let offset = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(step) => reading.offset.checked_add_signed(step),
            SeekFrom::End(step) => reading.size.checked_add_signed(step),
        };
        reading.offset = offset.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(reading.offset)
    }
}
