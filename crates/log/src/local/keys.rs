//! The idempotency keys of the last day, as 128-bit hashes, in a file for each hour.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::files::{Files, named, unless_gone};

pub const KEYS_FOLDER: &str = "keys";
const HOUR: Micros = 3_600_000_000;
const HOURS_KEPT: i64 = 24;

/// By the hours since the epoch.
#[derive(Default, Serialize, Deserialize)]
pub struct Keys(BTreeMap<i64, Hour>);

#[derive(Default, Serialize, Deserialize)]
struct Hour {
    /// How many keys its file has, and their CRC-32.
    stored: usize,
    crc: u32,
    #[serde(skip)]
    unstored: Vec<[u8; 16]>,
    #[serde(skip)]
    all: HashSet<[u8; 16]>,
}

fn path(files: &Files, hour: i64) -> PathBuf {
    files.folder.join(KEYS_FOLDER).join(hour.to_string())
}

impl Keys {
    pub fn contains(&self, key: Uuid) -> bool {
        self.0.values().any(|it| it.all.contains(key.as_bytes()))
    }

    pub fn count(&self) -> usize {
        self.0.values().map(|it| it.all.len()).sum()
    }

    pub fn insert(&mut self, key: Uuid, at: Micros) {
        let hour = self.0.entry(at / HOUR).or_default();
        hour.all.insert(key.into_bytes());
        hour.unstored.push(key.into_bytes());
    }

    pub fn expire(&mut self, now: Micros) {
        self.0.retain(|hour, _| hour + HOURS_KEPT >= now / HOUR);
    }

    /// Without those that are stored.
    pub fn snapshot(&self) -> Self {
        let copy = |it: &Hour| Hour { unstored: it.unstored.clone(), all: HashSet::new(), ..*it };
        Self(self.0.iter().map(|(hour, it)| (*hour, copy(it))).collect())
    }

    /// Of a snapshot.
    pub fn store(&mut self, files: &Files) -> Result<()> {
        for (number, hour) in self.0.iter_mut().filter(|it| !it.1.unstored.is_empty()) {
            let (path, new) = (path(files, *number), std::mem::take(&mut hour.unstored));
            let written = files.disk.write(&path, hour.stored as u64 * 16, new.as_flattened());
            written.and_then(|()| files.disk.sync_file(&path)).map_err(named(&path))?;
            files.sync_folder(&files.folder.join(KEYS_FOLDER))?;
            let mut crc = crc32fast::Hasher::new_with_initial(hour.crc);
            crc.update(new.as_flattened());
            (hour.stored, hour.crc) = (hour.stored + new.len(), crc.finalize());
        }
        Ok(())
    }

    /// Takes note of what a snapshot has stored.
    pub fn flushed(&mut self, snapshot: &Self) {
        for (number, stored) in &snapshot.0 {
            if let Some(hour) = self.0.get_mut(number) {
                hour.unstored.drain(..stored.stored - hour.stored);
                (hour.stored, hour.crc) = (stored.stored, stored.crc);
            }
        }
    }

    /// Of the snapshot that was just stored.
    pub fn delete_others(&self, files: &Files) -> Result<()> {
        let folder = files.folder.join(KEYS_FOLDER);
        let names = std::fs::read_dir(&folder).map_err(named(&folder))?.flatten();
        let others = names
            .filter_map(|it| it.file_name().to_str()?.parse().ok())
            .filter(|it| !self.0.contains_key(it));
        { others }.try_for_each(|it| {
            files.disk.remove(&path(files, it)).or_else(unless_gone).map_err(named(&folder))
        })
    }

    pub fn read(&mut self, files: &Files) -> Result<()> {
        for (number, hour) in &mut self.0 {
            let path = path(files, *number);
            let bytes = std::fs::read(&path).map_err(named(&path))?;
            let keys = bytes.get(..hour.stored * 16).filter(|it| crc32fast::hash(it) == hour.crc);
            let damaged = || {
                Error::data("it is damaged")
                    .context(path.display())
                    .with_help("restore the data directory from a backup")
            };
            hour.all = keys.ok_or_else(damaged)?.as_chunks().0.iter().copied().collect();
        }
        Ok(())
    }
}
