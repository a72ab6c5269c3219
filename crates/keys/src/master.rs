//! The master key. Each value is sealed under a key of its own, and that under the master key, both with AES-256-GCM.
//! A sealed value is bound to a label, so it can't be moved to another's place.
//!
//! The stored form is `v1.` and the base64 of: the sealed own key, then the sealed value. Each is a 12-byte nonce,
//! the ciphertext and a 16-byte tag.

use std::io::{ErrorKind, Write};
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use freshet_core::{Error, Result};
use ring::aead::{Aad, MAX_TAG_LEN, NONCE_LEN, Nonce};

use crate::{KEY_LEN, Key, failed, gcm, random};

const PREFIX: &str = "v1.";
const SEALED_KEY_LEN: usize = NONCE_LEN + KEY_LEN + MAX_TAG_LEN;

pub struct MasterKey {
    current: Key,
    /// These only open.
    former: Vec<Key>,
}

impl MasterKey {
    /// Keys in base64, the current one first, with commas or white space between them.
    pub fn parse(text: &str) -> Result<Self> {
        let words =
            text.split(|it: char| it == ',' || it.is_whitespace()).filter(|it| !it.is_empty());
        let keys: Option<Vec<Key>> =
            words.map(|it| BASE64_STANDARD.decode(it).ok()?.try_into().ok()).collect();
        match keys.as_deref() {
            Some([current, former @ ..]) => Ok(Self { current: *current, former: former.into() }),
            _ => Err(Error::invalid("the master key must be 32 bytes in base64")
                .with_help("`openssl rand -base64 32` makes one")),
        }
    }

    pub fn read(file: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(file).map_err(|error| {
            Error::failed(error).with_help("put the master key back, or set `secrets.master-key`")
        });
        text.and_then(|it| Self::parse(&it)).map_err(|it| it.context(file.display()))
    }

    /// Makes the file, unless it is there. Of two processes that do so at once, the first wins.
    pub fn generate(file: &Path) -> Result<()> {
        write(file, &[random()?], false)
    }

    /// Puts a new key before this one in its file. The former ones must no longer be needed.
    pub fn succeed(&self, file: &Path) -> Result<Self> {
        let next = Self { current: random()?, former: vec![self.current] };
        write(file, &[next.current, self.current], true).map(|()| next)
    }

    pub fn has_former(&self) -> bool {
        !self.former.is_empty()
    }

    pub fn seal(&self, label: &str, value: &str) -> Result<String> {
        let own = random()?;
        let sealed =
            [seal(&self.current, label, &own)?, seal(&own, label, value.as_bytes())?].concat();
        Ok(format!("{PREFIX}{}", BASE64_STANDARD.encode(sealed)))
    }

    pub fn open(&self, label: &str, sealed: &str) -> Result<String> {
        self.find(label, sealed).map(|it| it.1)
    }

    /// The same value under the current key; `None` if it is under that already.
    pub fn reseal(&self, label: &str, sealed: &str) -> Result<Option<String>> {
        let (nth, value) = self.find(label, sealed)?;
        (nth > 0).then(|| self.seal(label, &value)).transpose()
    }

    /// Which key opens it, and the value.
    fn find(&self, label: &str, sealed: &str) -> Result<(usize, String)> {
        let Some(encoded) = sealed.strip_prefix(PREFIX) else {
            return Err(Error::failed("it was encrypted by a newer version of Freshet"));
        };
        let bytes = BASE64_STANDARD.decode(encoded).unwrap_or_default();
        let opened = |(nth, master)| {
            let (own, value) = bytes.split_at_checked(SEALED_KEY_LEN)?;
            let own = open(master, label, own)?.try_into().ok()?;
            Some((nth, String::from_utf8(open(&own, label, value)?).ok()?))
        };
        [&self.current].into_iter().chain(&self.former).enumerate().find_map(opened).ok_or_else(
            || {
                Error::failed("it was encrypted under another master key, or is damaged")
                    .with_help("give `secrets.master-key` or `secrets.master-key-file` the key that was in use then")
            },
        )
    }
}

/// Only its owner can read the file.
fn write(file: &Path, keys: &[Key], replaces: bool) -> Result<()> {
    let write = || {
        let folder = file.parent().unwrap_or(file);
        let mut staged = tempfile::NamedTempFile::new_in(folder)?;
        keys.iter().try_for_each(|it| writeln!(staged, "{}", BASE64_STANDARD.encode(it)))?;
        staged.as_file().sync_all()?;
        match if replaces { staged.persist(file) } else { staged.persist_noclobber(file) } {
            Err(refusal) if refusal.error.kind() != ErrorKind::AlreadyExists => Err(refusal.error),
            _ => std::fs::File::open(folder)?.sync_all(),
        }
    };
    write().map_err(|it| Error::from(it).context(file.display()))
}

fn seal(key: &Key, label: &str, value: &[u8]) -> Result<Vec<u8>> {
    let (nonce, mut bytes) = (random()?, value.to_vec());
    let (once, label) = (Nonce::assume_unique_for_key(nonce), Aad::from(label));
    gcm(key)
        .and_then(|it| it.seal_in_place_append_tag(once, label, &mut bytes).ok())
        .ok_or_else(failed)?;
    Ok([&nonce[..], &bytes].concat())
}

fn open(key: &Key, label: &str, sealed: &[u8]) -> Option<Vec<u8>> {
    let (nonce, bytes) = sealed.split_first_chunk()?;
    let (nonce, mut bytes) = (Nonce::assume_unique_for_key(*nonce), bytes.to_vec());
    Some(gcm(key)?.open_in_place(nonce, Aad::from(label), &mut bytes).ok()?.to_vec())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_value_opens_only_under_its_key_and_its_label() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("master.key");
        let read = || MasterKey::read(&file).unwrap();
        MasterKey::generate(&file).unwrap();
        let sealed = read().seal("a", "hunter2").unwrap();
        MasterKey::generate(&file).unwrap();
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(read().open("a", &sealed).unwrap(), "hunter2");
        assert!(read().open("b", &sealed).is_err());

        let anew = read().succeed(&file).unwrap().reseal("a", &sealed).unwrap().unwrap();
        assert_eq!(read().reseal("a", &anew).unwrap(), None);
        read().succeed(&file).unwrap();
        assert_eq!(read().open("a", &anew).unwrap(), "hunter2");
        assert!(read().open("a", &sealed).unwrap_err().to_string().contains("another master key"));
    }
}
