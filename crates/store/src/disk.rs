//! The few ways in which Freshet changes a local disk.
//!
//! A power loss keeps a file's contents only if the file was synced, and its name only if the
//! folder was synced. The same holds for the name of each folder above it.

use std::collections::HashSet;
use std::fmt::Debug;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use freshet_core::{Error, Result};
use parking_lot::Mutex;

/// Files are named rather than held open, so any number of uploads take no file descriptors. This
/// relies on Linux 4.17 or later, where a sync reports a failed write also to a later opener of the file.
pub trait Disk: Debug + Send + Sync {
    fn create_dir(&self, path: &Path) -> io::Result<()>;

    /// Writes at `offset`, creating the file if it is missing.
    fn write(&self, path: &Path, offset: u64, bytes: &[u8]) -> io::Result<()>;

    fn sync_file(&self, path: &Path) -> io::Result<()>;

    fn sync_dir(&self, path: &Path) -> io::Result<()>;

    /// Replaces `to`, if it exists.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// Gives a file a second name, and fails if `to` exists.
    fn link(&self, from: &Path, to: &Path) -> io::Result<()>;

    fn remove(&self, path: &Path) -> io::Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub struct SystemDisk;

impl Disk for SystemDisk {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn write(&self, path: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        file.write_all_at(bytes, offset)
    }

    fn sync_file(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::hard_link(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }
}

/// Creates a folder and its parents, so that they survive a power loss.
pub fn create_dir_all(path: &Path) -> Result<()> {
    std::path::absolute(path)
        .and_then(|path| Folders::default().ensure(&SystemDisk, &path))
        .map_err(|error| Error::from(error).context(format_args!("creating {}", path.display())))
}

/// The folders known to be durable. That one exists isn't enough: another thread, or a process
/// that was killed, may have made it without getting to sync its parent.
#[derive(Debug, Default)]
pub(crate) struct Folders(Mutex<HashSet<PathBuf>>);

impl Folders {
    const MAX_REMEMBERED: usize = 16_384;

    pub fn ensure(&self, disk: &dyn Disk, folder: &Path) -> io::Result<()> {
        let Some(parent) = folder.parent() else { return Ok(()) };
        let existed = folder.is_dir();
        if existed && self.0.lock().contains(folder) {
            return Ok(());
        }
        self.ensure(disk, parent)?;
        if !existed {
            disk.create_dir(folder).or_else(|error| match error.kind() {
                ErrorKind::AlreadyExists if folder.is_dir() => Ok(()),
                ErrorKind::AlreadyExists => Err(ErrorKind::NotADirectory.into()),
                _ => Err(error),
            })?;
        }
        match disk.sync_dir(parent) {
            Err(error) if !(existed && is_out_of_reach(&error)) => return Err(error),
            _ => {}
        }
        let mut known = self.0.lock();
        if known.len() >= Self::MAX_REMEMBERED {
            known.clear();
        }
        known.insert(folder.to_owned());
        Ok(())
    }
}

/// Folders near the root may be unreadable or on a read-only mount; we made nothing in those.
fn is_out_of_reach(error: &io::Error) -> bool {
    use ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem, Unsupported};
    matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem | InvalidInput | Unsupported)
}
