//! AES-256 in counter mode, for files that are written and read in parts. It keeps their lengths, and so finds no damage.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use aes::Aes256Enc;
use aes::cipher::{InnerIvInit, KeyInit, StreamCipher, StreamCipherSeek};
use ctr::{Ctr64BE, CtrCore};

use crate::{Key, random};

/// It stays in the processor's cache between its encryption and its write.
const STEP_BYTES: usize = 128 << 10;

/// One file's key.
pub struct Pad(Aes256Enc);

impl Pad {
    pub(crate) fn new(key: &Key) -> Self {
        Self(Aes256Enc::new(key.into()))
    }

    /// Encrypts or decrypts the file's bytes from `offset` on.
    pub fn apply(&self, offset: u64, bytes: &mut [u8]) {
        let mut stream = Ctr64BE::from_core(CtrCore::inner_iv_init(&self.0, &Default::default()));
        stream.seek(offset);
        stream.apply_keystream(bytes);
    }
}

/// A file with no name, under a key that only this has.
pub struct TempFile {
    file: File,
    pad: Pad,
}

impl TempFile {
    pub fn new_in(folder: &Path) -> io::Result<Self> {
        Ok(Self {
            file: tempfile::tempfile_in(folder)?,
            pad: Pad::new(&random().map_err(io::Error::other)?),
        })
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut step = Vec::new();
        bytes.chunks(STEP_BYTES).zip((offset..).step_by(STEP_BYTES)).try_for_each(
            |(plain, offset)| {
                plain.clone_into(&mut step);
                self.pad.apply(offset, &mut step);
                self.file.write_all_at(&step, offset)
            },
        )
    }

    pub fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(bytes, offset).map(|()| self.pad.apply(offset, bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_part_reads_back_and_none_is_plain_on_the_disk() {
        let (file, plain) =
            (TempFile::new_in(&std::env::temp_dir()).unwrap(), b"hunter2".repeat(STEP_BYTES));
        file.write_at(&plain[..5], 0).and_then(|()| file.write_at(&plain[5..], 5)).unwrap();
        let mut part = [0; 100];
        for at in [0, 3, 16, STEP_BYTES - 1, plain.len() - 100] {
            file.read_at(&mut part, at as u64).unwrap();
            assert_eq!(part, plain[at..at + 100]);
            file.file.read_exact_at(&mut part, at as u64).unwrap();
            assert!(!part.windows(7).any(|it| it == b"hunter2"));
        }
    }
}
