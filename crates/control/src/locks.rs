//! Locks on files in the data directory. The system frees them however a process ends.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::Path;

use freshet_core::{Error, Result};

/// No pipeline's name begins with a dot.
const SERVER: &str = ".server";
/// Shared by all who change which pipelines there are and what they go on from, or the streams' files. A
/// backup takes it whole.
pub(crate) const CHANGES: &str = ".changes";
/// Held by the one process that has the streams' log.
pub(crate) const STREAMS: &str = ".streams";
pub(crate) const FOLDER: &str = "locks";

/// Every run on this machine holds its pipeline's, shared. That only tells whether one is going:
/// fencing is what keeps two runs apart.
pub(crate) struct Lock(File);

impl Lock {
    pub fn shared(data_dir: &Path, name: &str) -> Result<Self> {
        let file = open(data_dir, name)?;
        Ok(file.lock_shared().map(|()| Self(file))?)
    }

    pub fn whole(data_dir: &Path, name: &str) -> Result<Self> {
        let file = open(data_dir, name)?;
        Ok(file.lock().map(|()| Self(file))?)
    }

    /// `None` while another holds it.
    pub fn exclusive(data_dir: &Path, name: &str) -> Result<Option<Self>> {
        let file = open(data_dir, name)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    /// `None` if a server has the data directory. One that was just killed may take a moment to go.
    pub fn of_server(data_dir: &Path) -> Result<Option<Self>> {
        for _ in 0..50 {
            if let Some(lock) = Self::exclusive(data_dir, SERVER)? {
                return lock.announce("").map(|()| Some(lock));
            }
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        Ok(None)
    }

    /// Leaves a server's URL for [`server_of`].
    pub fn announce(&self, url: &str) -> Result<()> {
        self.0.set_len(0)?;
        Ok((&self.0).write_all(url.as_bytes())?)
    }
}

fn open(data_dir: &Path, name: &str) -> Result<File> {
    let path = data_dir.join(FOLDER).join(name);
    if !path.exists() {
        freshet_store::create_dir_all(&data_dir.join(FOLDER))?;
    }
    File::options()
        .append(true)
        .create(true)
        .open(&path)
        .map_err(|it| Error::failed(it).context(path.display()))
}

/// The URL of the server that is running on a data directory.
pub fn server_of(data_dir: &Path) -> Option<String> {
    let file = File::open(data_dir.join(FOLDER).join(SERVER)).ok()?;
    let is_held = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
    std::io::read_to_string(file).ok().filter(|it| is_held && !it.is_empty())
}

pub(crate) fn has_served(data_dir: &Path) -> bool {
    data_dir.join(FOLDER).join(SERVER).exists()
}
