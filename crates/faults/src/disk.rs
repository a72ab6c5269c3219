//! A disk that keeps only what it promised to.
//!
//! Changes go to the real file system at once, with a note of what was durable before. A sync
//! merely drops notes, and a power loss puts back what the remaining ones say.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use freshet_store::{Disk, SystemDisk};

use crate::Faults;

type Inode = (u64, u64);

fn inode(path: &Path) -> io::Result<Inode> {
    fs::metadata(path).map(|file| (file.dev(), file.ino()))
}

#[derive(Debug, Default)]
pub(crate) struct Unsynced {
    /// Each file written since its last sync, under whatever name, and what it held then.
    contents: HashMap<Inode, (File, Vec<u8>)>,
    /// Each name changed since its folder's last sync, and the contents it stood for then.
    names: HashMap<PathBuf, Option<Vec<u8>>>,
}

impl Unsynced {
    /// Runs `change`, which gives `paths` another meaning if it succeeds.
    fn rebind(
        &mut self,
        paths: &[&Path],
        change: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let durable = |path: &Path| match self.contents.get(&inode(path).ok()?) {
            Some((_, synced)) => Some(synced.clone()),
            None => fs::read(path).ok(),
        };
        let fresh = paths.iter().filter(|path| !self.names.contains_key(**path));
        let before: Vec<_> = fresh.map(|path| (path.to_path_buf(), durable(path))).collect();
        change()?;
        self.names.extend(before);
        self.contents.retain(|_, (file, _)| file.metadata().is_ok_and(|it| it.nlink() > 0));
        Ok(())
    }

    fn write(&mut self, path: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if !path.exists() {
            self.rebind(&[path], || SystemDisk.write(path, 0, &[]))?;
        }
        if let Entry::Vacant(note) = self.contents.entry(inode(path)?) {
            note.insert((File::options().write(true).open(path)?, fs::read(path)?));
        }
        SystemDisk.write(path, offset, bytes)
    }

    pub fn undo(self) -> io::Result<()> {
        for (file, synced) in self.contents.into_values() {
            file.set_len(synced.len() as u64)?;
            file.write_all_at(&synced, 0)?;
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
        self.change(|disk| inode(path).map(|file| _ = disk.contents.remove(&file)))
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
