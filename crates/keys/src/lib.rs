//! Envelope encryption. Each value is sealed under a key of its own, and that under the master key,
//! both with AES-256-GCM. A sealed value is bound to a label, so it can't be moved to another's place.
//!
//! The stored form is `v1.` and the base64 of: the sealed data key, then the sealed value. Each is a
//! 12-byte nonce, the ciphertext and a 16-byte tag.
//!
//! This crate knows nothing of what is sealed, or where it is kept.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use freshet_core::{Error, Result};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, MAX_TAG_LEN, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};

const PREFIX: &str = "v1.";
const KEY_LEN: usize = 32;
const SEALED_KEY_LEN: usize = NONCE_LEN + KEY_LEN + MAX_TAG_LEN;

type Key = [u8; KEY_LEN];

#[derive(Clone)]
pub struct MasterKey {
    key: Arc<OnceLock<Key>>,
    /// Where a generated one is kept.
    file: PathBuf,
}

impl MasterKey {
    /// Without one that is `configured`, it is read from `file`, which the first sealing makes.
    pub fn new(configured: Option<&str>, file: PathBuf) -> Result<Self> {
        let key = configured.map(parse).transpose()?;
        Ok(Self { key: Arc::new(key.map_or_else(OnceLock::new, OnceLock::from)), file })
    }

    pub fn seal(&self, label: &str, value: &str) -> Result<String> {
        let (master, own) = (self.key(true)?, random()?);
        let sealed = [seal(master, label, &own)?, seal(&own, label, value.as_bytes())?].concat();
        Ok(format!("{PREFIX}{}", BASE64_STANDARD.encode(sealed)))
    }

    pub fn open(&self, label: &str, sealed: &str) -> Result<String> {
        let Some(encoded) = sealed.strip_prefix(PREFIX) else {
            return Err(Error::failed("it was encrypted by a newer version of Freshet"));
        };
        let master = self.key(false)?;
        let opened = || {
            let bytes = BASE64_STANDARD.decode(encoded).ok()?;
            let (own, value) = bytes.split_at_checked(SEALED_KEY_LEN)?;
            let own = open(master, label, own)?.try_into().ok()?;
            String::from_utf8(open(&own, label, value)?).ok()
        };
        opened().ok_or_else(|| {
            Error::failed("it was encrypted under another master key, or is damaged")
                .with_help("set `secrets.master-key` to the key that was in use then")
        })
    }

    fn key(&self, may_generate: bool) -> Result<&Key> {
        if let Some(key) = self.key.get() {
            return Ok(key);
        }
        let named = |error: Error| error.context(self.file.display());
        if may_generate && !self.file.exists() {
            generate(&self.file).map_err(named)?;
        }
        let text = std::fs::read_to_string(&self.file).map_err(|error| {
            named(error.into()).with_help("put the master key back, or set `secrets.master-key`")
        })?;
        let key = parse(&text).map_err(named)?;
        Ok(self.key.get_or_init(|| key))
    }
}

fn parse(text: &str) -> Result<Key> {
    let key = BASE64_STANDARD.decode(text.trim()).ok().and_then(|it| it.try_into().ok());
    key.ok_or_else(|| {
        Error::invalid("the master key must be 32 bytes in base64")
            .with_help("`openssl rand -base64 32` makes one")
    })
}

/// Only its owner can read the file. Of two processes that make one at once, the first wins.
fn generate(file: &Path) -> Result<()> {
    let folder = file.parent().unwrap_or(file);
    freshet_store::create_dir_all(folder)?;
    let mut staged = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(staged, "{}", BASE64_STANDARD.encode(random::<KEY_LEN>()?))?;
    staged.as_file().sync_all()?;
    match staged.persist_noclobber(file) {
        Err(refusal) if refusal.error.kind() != ErrorKind::AlreadyExists => {
            Err(refusal.error.into())
        }
        _ => Ok(std::fs::File::open(folder)?.sync_all()?),
    }
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new()
        .fill(&mut bytes)
        .map_err(|_| Error::failed("the system gives no randomness"))?;
    Ok(bytes)
}

fn cipher(key: &Key) -> Option<LessSafeKey> {
    UnboundKey::new(&AES_256_GCM, key).ok().map(LessSafeKey::new)
}

fn seal(key: &Key, label: &str, value: &[u8]) -> Result<Vec<u8>> {
    let (nonce, mut bytes) = (random()?, value.to_vec());
    let (once, label) = (Nonce::assume_unique_for_key(nonce), Aad::from(label));
    let sealed =
        cipher(key).and_then(|it| it.seal_in_place_append_tag(once, label, &mut bytes).ok());
    sealed.ok_or_else(|| Error::internal("encryption failed"))?;
    Ok([&nonce[..], &bytes].concat())
}

fn open(key: &Key, label: &str, sealed: &[u8]) -> Option<Vec<u8>> {
    let (nonce, bytes) = sealed.split_first_chunk()?;
    let (nonce, mut bytes) = (Nonce::assume_unique_for_key(*nonce), bytes.to_vec());
    Some(cipher(key)?.open_in_place(nonce, Aad::from(label), &mut bytes).ok()?.to_vec())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_value_opens_only_under_its_key_and_its_label() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("master.key");
        let generated = || MasterKey::new(None, file.clone()).unwrap();
        assert!(generated().open("a", "v1.").is_err() && !file.exists());
        let sealed = generated().seal("a", "hunter2").unwrap();
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(generated().open("a", &sealed).unwrap(), "hunter2");
        assert!(generated().open("b", &sealed).is_err());
        let other = MasterKey::new(Some(&BASE64_STANDARD.encode([7; 32])), file.clone()).unwrap();
        assert!(other.open("a", &sealed).unwrap_err().to_string().contains("another master key"));
    }
}
