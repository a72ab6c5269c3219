//! The local file system as an object store that keeps what it acknowledges.
//!
//! `object_store` reads and lists, but it never syncs, so the writes are ours: write a staged file
//! beside the target, sync it, give it the target's name, and sync the folder. A staged file's name
//! ends in `#` and digits, which `object_store` leaves out of listings.

use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    CopyMode, CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
    UploadPart,
};

use crate::disk::{Disk, Folders};

/// How the name of an unfinished file begins. `object_store` neither lists nor opens such a one.
pub const STAGED: &str = ".staged#";
const WRITTEN: PutResult = PutResult { e_tag: None, version: None };

#[derive(Clone, Debug)]
pub(crate) struct Local {
    reader: LocalFileSystem,
    disk: Arc<dyn Disk>,
    folders: Arc<Folders>,
}

impl Local {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self { reader: LocalFileSystem::new(), disk, folders: Arc::default() }
    }

    fn stage(&self, location: &Path) -> Result<Staged> {
        let target = self.reader.path_to_filesystem(location)?;
        let path = target.with_file_name(format!("{STAGED}{}", rand::random::<u64>()));
        Ok(Staged { local: self.clone(), path, target })
    }

    async fn remove(self, location: Path) -> Result<Path> {
        let path = match location.filename().is_some_and(|it| it.starts_with(STAGED)) {
            true => PathBuf::from(format!("/{location}")),
            false => self.reader.path_to_filesystem(&location)?,
        };
        blocking(path.clone(), move || self.disk.remove(&path)).await?;
        Ok(location)
    }

    fn refuse(&self, operation: &str) -> Error {
        Error::NotImplemented { operation: operation.into(), implementer: self.to_string() }
    }
}

/// The files below `folder` that are being written, or whose writer was killed.
pub(crate) fn unfinished(folder: &str) -> Vec<ObjectMeta> {
    let describe = |entry: walkdir::DirEntry| {
        let file =
            entry.file_name().to_str()?.starts_with(STAGED).then(|| entry.metadata())?.ok()?;
        let (location, time) = (Path::parse(entry.path().to_str()?).ok()?, file.modified().ok()?);
        let (last_modified, size) = (time.into(), file.len());
        Some(ObjectMeta { location, last_modified, size, e_tag: None, version: None })
    };
    walkdir::WalkDir::new(folder).into_iter().flatten().filter_map(describe).collect()
}

/// Frees what the page cache has of a synced file. It is only advice, so it can't fail.
pub(crate) fn uncache(path: &str) {
    #[cfg(target_os = "linux")]
    if let Ok(file) = std::fs::File::open(path) {
        _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
    }
}

/// A file that readers can't see yet. Dropped, it is removed.
#[derive(Debug)]
struct Staged {
    local: Local,
    path: PathBuf,
    target: PathBuf,
}

impl Staged {
    fn folder(&self) -> &std::path::Path {
        self.target.parent().unwrap_or(&self.target)
    }

    fn make_folder(&self) -> io::Result<()> {
        self.local.folders.ensure(&*self.local.disk, self.folder())
    }

    fn write(&self, mut offset: u64, payload: &PutPayload) -> io::Result<()> {
        if payload.iter().next().is_none() {
            return self.local.disk.write(&self.path, offset, &[]);
        }
        for bytes in payload {
            self.local.disk.write(&self.path, offset, bytes)?;
            offset += bytes.len() as u64;
        }
        Ok(())
    }

    fn publish(&self, overwrite: bool) -> io::Result<()> {
        let disk = &self.local.disk;
        disk.sync_file(&self.path)?;
        let named = match overwrite {
            true => disk.rename(&self.path, &self.target),
            false => disk.link(&self.path, &self.target),
        };
        // The caller will rely on a file that is already there, whose maker may not have synced.
        if named.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::AlreadyExists) {
            disk.sync_dir(self.folder())?;
        }
        named
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if self.path.exists() {
            // A staged file that stays behind wastes space, and does no other harm.
            _ = self.local.disk.remove(&self.path);
        }
    }
}

async fn blocking(
    path: PathBuf,
    work: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> Result<()> {
    tokio::task::spawn_blocking(work).await?.map_err(|error| {
        let path = path.display().to_string();
        match error.kind() {
            ErrorKind::NotFound => Error::NotFound { path, source: error.into() },
            ErrorKind::AlreadyExists => Error::AlreadyExists { path, source: error.into() },
            _ => {
                let error = freshet_core::Error::from(error).context(path);
                Error::Generic { store: "local", source: error.into() }
            }
        }
    })
}

#[derive(Debug)]
struct Upload {
    /// Gone once the upload is completed or aborted.
    staged: Option<Arc<Staged>>,
    length: u64,
}

fn ended() -> Error {
    Error::Generic { store: "local", source: "the upload has already ended".into() }
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, part: PutPayload) -> UploadPart {
        let (staged, offset) = (self.staged.clone(), self.length);
        self.length += part.content_length() as u64;
        async move {
            let staged = staged.ok_or_else(ended)?;
            blocking(staged.target.clone(), move || staged.write(offset, &part)).await
        }
        .boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        if self.length == 0 {
            self.put_part(PutPayload::new()).await?;
        }
        let staged = self.staged.take().ok_or_else(ended)?;
        blocking(staged.target.clone(), move || staged.publish(true)).await?;
        Ok(WRITTEN)
    }

    async fn abort(&mut self) -> Result<()> {
        self.staged = None;
        Ok(())
    }
}

#[async_trait]
impl ObjectStore for Local {
    async fn put_opts(&self, to: &Path, bytes: PutPayload, how: PutOptions) -> Result<PutResult> {
        if matches!(how.mode, PutMode::Update(_)) || !how.attributes.is_empty() {
            return Err(self.refuse("a conditional update, or a write with attributes"));
        }
        let staged = self.stage(to)?;
        blocking(staged.target.clone(), move || {
            staged.make_folder()?;
            staged.write(0, &bytes)?;
            staged.publish(how.mode == PutMode::Overwrite)
        })
        .await?;
        Ok(WRITTEN)
    }

    async fn put_multipart_opts(
        &self,
        to: &Path,
        how: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        if !how.attributes.is_empty() {
            return Err(self.refuse("a write with attributes"));
        }
        let staged = Arc::new(self.stage(to)?);
        let upload = Upload { staged: Some(staged.clone()), length: 0 };
        blocking(staged.target.clone(), move || staged.make_folder()).await?;
        Ok(Box::new(upload))
    }

    async fn copy_opts(&self, from: &Path, to: &Path, how: CopyOptions) -> Result<()> {
        let (from, staged) = (self.reader.path_to_filesystem(from)?, self.stage(to)?);
        blocking(staged.target.clone(), move || {
            staged.make_folder()?;
            staged.local.disk.link(&from, &staged.path).or_else(|error| match error.kind() {
                // It is on another volume, or another user's.
                ErrorKind::CrossesDevices | ErrorKind::PermissionDenied => {
                    std::fs::copy(&from, &staged.path).map(drop)
                }
                _ => Err(error),
            })?;
            staged.publish(how.mode == CopyMode::Overwrite)
        })
        .await
    }

    /// Not synced: after a power loss, a deleted file may be back.
    fn delete_stream(
        &self,
        locations: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let local = self.clone();
        let removed = locations.then(move |location| {
            let local = local.clone();
            async move { local.remove(location?).await }
        });
        removed.boxed()
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.reader.get_opts(location, options).await
    }

    async fn get_ranges(&self, location: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.reader.get_ranges(location, ranges).await
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.reader.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.reader.list_with_delimiter(prefix).await
    }
}

impl fmt::Display for Local {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the local file system")
    }
}
