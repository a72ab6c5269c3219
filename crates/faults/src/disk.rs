//! A disk that keeps only what it promised to.
//!
//! Changes go to the real file system at once, with a note of what was durable before. A sync
//! merely drops notes, and a power loss puts back what the remaining ones say. As on Linux, what a
//! failed sync should have stored is forgotten: it can still be read, but no later sync stores it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use freshet_store::{Disk, SystemDisk};
use rand::Rng;
use rand::rngs::StdRng;

use crate::Faults;

type Inode = (u64, u64);

const SECTOR: usize = 512;

fn inode(path: &Path) -> io::Result<Inode> {
    fs::metadata(path).map(|file| (file.dev(), file.ino()))
}

#[derive(Debug, Default)]
pub(crate) struct Unsynced {
    /// Each file written since its last sync, under whatever name.
    contents: HashMap<Inode, Contents>,
    /// Each name changed since its folder's last sync, and the contents it stood for then.
    names: HashMap<PathBuf, Option<Vec<u8>>>,
    /// Decides what a power loss keeps. Without it, that is nothing.
    pub chance: Option<StdRng>,
    pub is_full: bool,
}

#[derive(Debug)]
struct Contents {
    file: File,
    durable: Vec<u8>,
    /// What the next sync will store, each at its offset.
    writes: Vec<(usize, Vec<u8>)>,
    has_lost_writes: bool,
}

impl Contents {
    fn store(&mut self, mut is_kept: impl FnMut() -> bool) {
        for (offset, bytes) in self.writes.drain(..) {
            let (head, rest) = bytes.split_at(bytes.len().min(SECTOR - offset % SECTOR));
            let mut at = offset;
            for sector in std::iter::once(head).chain(rest.chunks(SECTOR)) {
                if is_kept() {
                    self.durable.resize(self.durable.len().max(at + sector.len()), 0);
                    self.durable[at..at + sector.len()].copy_from_slice(sector);
                }
                at += sector.len();
            }
        }
    }
}

impl Unsynced {
    /// Runs `change`, which gives `paths` another meaning if it succeeds.
    fn rebind(
        &mut self,
        paths: &[&Path],
        change: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let durable = |path: &Path| match self.contents.get(&inode(path).ok()?) {
            Some(contents) => Some(contents.durable.clone()),
            None => fs::read(path).ok(),
        };
        let fresh = paths.iter().filter(|path| !self.names.contains_key(**path));
        let before: Vec<_> = fresh.map(|path| (path.to_path_buf(), durable(path))).collect();
        change()?;
        self.names.extend(before);
        self.contents.retain(|_, it| it.file.metadata().is_ok_and(|it| it.nlink() > 0));
        Ok(())
    }

    fn write(&mut self, path: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if !path.exists() {
            self.rebind(&[path], || SystemDisk.write(path, 0, &[]))?;
        }
        if let Entry::Vacant(note) = self.contents.entry(inode(path)?) {
            let (file, durable) = (File::options().write(true).open(path)?, fs::read(path)?);
            note.insert(Contents { file, durable, writes: Vec::new(), has_lost_writes: false });
        }
        let taken = &bytes[..if self.is_full { bytes.len() / 2 } else { bytes.len() }];
        self.contents
            .entry(inode(path)?)
            .and_modify(|it| it.writes.push((offset as usize, taken.into())));
        SystemDisk.write(path, offset, taken)?;
        if taken.len() < bytes.len() { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn sync(&mut self, path: &Path) -> io::Result<()> {
        if let Entry::Occupied(mut note) = self.contents.entry(inode(path)?) {
            if note.get().has_lost_writes {
                note.get_mut().store(|| true)
            } else {
                drop(note.remove())
            }
        }
        Ok(())
    }

    pub fn undo(mut self) -> io::Result<()> {
        let mut is_kept = |share| self.chance.as_mut().is_some_and(|it| it.random_bool(share));
        for mut contents in self.contents.into_values() {
            contents.store(|| is_kept(0.8));
            contents.file.set_len(contents.durable.len() as u64)?;
            contents.file.write_all_at(&contents.durable, 0)?;
        }
        if is_kept(0.5) {
            return Ok(());
        }
        // What is missing has gone with a folder above it.
        let unless_missing = |result: io::Result<()>| match result {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        };
        for (path, before) in self.names {
            unless_missing(if path.is_dir() {
                fs::remove_dir_all(&path)
            } else {
                fs::remove_file(&path)
            })?;
            before.map_or(Ok(()), |bytes| unless_missing(fs::write(&path, bytes)))?;
        }
        Ok(())
    }
}

impl Faults {
    /// Holds the lock throughout, so that no change slips in after a power loss.
    fn change(&self, change: impl FnOnce(&mut Unsynced) -> io::Result<()>) -> io::Result<()> {
        let mut state = self.0.lock();
        let step = state.step()?;
        step.reply(change(&mut state.unsynced), io::Error::from)
    }
}

impl Disk for Faults {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.change(|disk| disk.rebind(&[path], || SystemDisk.create_dir(path)))
    }

    fn write(&self, path: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.change(|disk| disk.write(path, offset, bytes))
    }

    fn sync_file(&self, path: &Path) -> io::Result<()> {
        let synced = self.change(|disk| disk.sync(path));
        if synced.is_err()
            && let Ok(file) = inode(path)
        {
            let forget = |it: &mut Contents| (it.writes, it.has_lost_writes) = (Vec::new(), true);
            self.0.lock().unsynced.contents.entry(file).and_modify(forget);
        }
        synced
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        self.change(|disk| {
            inode(path).map(|_| disk.names.retain(|name, _| name.parent() != Some(path)))
        })
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.change(|disk| disk.rebind(&[from, to], || SystemDisk.rename(from, to)))
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.change(|disk| disk.rebind(&[to], || SystemDisk.link(from, to)))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.change(|disk| disk.rebind(&[path], || SystemDisk.remove(path)))
    }
}
