//! Files on this machine. Bytes go from the kernel straight into the buffer that is decoded.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use freshet_core::source::Partition;
use freshet_core::time::Micros;
use freshet_core::{Confinement, Error, Result};
use freshet_formats::Format;
use xxhash_rust::xxh3::xxh3_64;

use crate::selection::{Progress, Selection, split};
use crate::storage::{Content, Facts, MAX_NAMES, Storage, Version, Visitor, vanished};

/// Scanning is all processor time, so this keeps it to a fifth of a percent of a core.
const REST_PER_SCAN: u32 = 500;

pub struct Local {
    pub root: PathBuf,
    confinement: Confinement,
}

impl Local {
    pub fn new(root: &Path, confinement: Confinement) -> Self {
        Self { root: without_dots(root), confinement }
    }

    pub fn key(&self, path: &Path) -> Result<Arc<str>> {
        let key = path.strip_prefix(&self.root).unwrap_or(path);
        key.to_str().map(Arc::from).ok_or_else(|| {
            Error::data(format!("{}: the name is not UTF-8", key.display())).with_help("rename it")
        })
    }

    /// Spells `path` from the root, if it only gets there by way of a link. Keys then survive
    /// another spelling of the path, and a move of the root.
    fn through_root(&self, path: PathBuf) -> PathBuf {
        let Some(real_root) =
            self.root.canonicalize().ok().filter(|_| !path.starts_with(&self.root))
        else {
            return path;
        };
        let respelled = path.ancestors().filter_map(|above| {
            let real = above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?);
            Some(without_dots(&self.root.join(real.strip_prefix(&real_root).ok()?)))
        });
        respelled.last().unwrap_or(path)
    }

    /// Scans the file or folder at `path`, which is the base or lies below it, and says whether
    /// there is anything of that name.
    pub fn scan_at(
        &self,
        selection: &Selection,
        path: &Path,
        visitor: &mut dyn Visitor,
    ) -> Result<bool> {
        let Ok(relative) = path.strip_prefix(&selection.base) else { return Ok(false) };
        self.confinement.check(path)?;
        let at = selection.follow(&relative.to_string_lossy());
        let is_named = relative.as_os_str().is_empty() && !selection.is_glob;
        let Some(own) = unless_missing(fs::symlink_metadata(path), path)? else { return Ok(false) };
        if is_named && fs::metadata(path).is_ok_and(|it| !it.is_file() && !it.is_dir()) {
            return Err(Error::invalid(format!("{} is not a regular file", path.display()))
                .with_help(
                    "a pipe or device can't be read again after a crash; save it to a file",
                ));
        }
        let mut walk = Walk { local: self, selection, visitor, above: Vec::new() };
        if let Some(folder) = walk.visit(path, own, is_named || selection.takes(at))? {
            walk.enter(path, folder, at)?;
        }
        Ok(true)
    }
}

struct Walk<'a> {
    local: &'a Local,
    selection: &'a Selection,
    visitor: &'a mut dyn Visitor,
    /// The folders that we are in, since a link may lead back to one.
    above: Vec<u64>,
}

impl Walk<'_> {
    /// Reports a file that is `taken`. Of a folder, gives the identity.
    fn visit(&mut self, path: &Path, own: Metadata, taken: bool) -> Result<Option<u64>> {
        if own.is_symlink() {
            self.local.confinement.check(path)?;
        }
        let target = if own.is_symlink() { fs::metadata(path).ok() } else { None };
        let found = target.as_ref().unwrap_or(&own);
        // A broken link is listed too, so that it is missed when its turn comes.
        if taken && (found.is_file() || found.is_symlink()) {
            if target.is_some() {
                self.visitor.entering(path, identity(found));
            }
            let (key, version) = (self.local.key(path)?, version(found).into());
            let (bytes, modified) = (found.len(), modified(found));
            self.visitor.file(Partition { key, version, bytes, modified })?;
        }
        Ok(found.is_dir().then(|| identity(found)))
    }

    fn enter(&mut self, folder: &Path, identity: u64, at: Progress) -> Result<()> {
        if !self.selection.enters(at) || self.above.contains(&identity) {
            return Ok(());
        }
        self.visitor.entering(folder, identity);
        let mut inner = Vec::new();
        for entry in unless_missing(fs::read_dir(folder), folder)?.into_iter().flatten() {
            let Some(entry) = unless_missing(entry, folder)? else { break };
            let at = self.selection.step(at, &entry.file_name().to_string_lossy());
            let taken = self.selection.takes(at);
            let may_be_folder = || !entry.file_type().is_ok_and(|it| it.is_file());
            if taken || (self.selection.enters(at) && may_be_folder()) {
                let path = entry.path();
                if let Some(own) = unless_missing(entry.metadata(), &path)? {
                    inner.extend(self.visit(&path, own, taken)?.map(|it| (path, it, at)));
                }
            }
        }
        self.above.push(identity);
        inner.into_iter().try_for_each(|(path, identity, at)| self.enter(&path, identity, at))?;
        self.above.pop();
        Ok(())
    }
}

impl Storage for Local {
    fn select(&self, path: &str) -> Result<Selection> {
        let path = path.strip_prefix("file://").unwrap_or(path);
        if let Some((scheme, _)) = path.split_once("://") {
            return Err(Error::invalid(format!("a local path can't begin with `{scheme}://`"))
                .with_help(
                    "for a bucket, declare `CREATE CONNECTION name TYPE s3 WITH (bucket = '…')`, \
                     and give the table that connection",
                ));
        }
        let (base, pattern) = split(path, |it| {
            let path = self.root.join(it);
            Ok(self.confinement.check(&path).is_ok() && path.exists())
        })?;
        self.confinement.check(&self.root.join(base))?;
        let base = self.through_root(without_dots(&self.root.join(base))).into_os_string();
        let base = base
            .into_string()
            .map_err(|it| Error::invalid(format!("the path {} is not UTF-8", it.display())))?;
        Selection::new(base, pattern)
    }

    fn scan(&self, selection: &Selection, visitor: &mut dyn Visitor) -> Result<bool> {
        self.scan_at(selection, Path::new(&selection.base), visitor)
    }

    fn rest_after(&self, took: Duration, _: usize) -> Duration {
        took * REST_PER_SCAN
    }

    fn names_in(&self, folder: &str) -> Vec<String> {
        let folder =
            Some(Path::new("/").join(folder)).filter(|it| self.confinement.check(it).is_ok());
        let entries = folder.into_iter().flat_map(fs::read_dir).flatten().flatten();
        let names = entries.filter_map(|it| it.file_name().into_string().ok());
        names.filter(|name| !name.starts_with('.')).take(MAX_NAMES).collect()
    }

    fn has(&self, key: &str) -> Result<bool> {
        let path = self.root.join(key);
        Ok(unless_missing(fs::metadata(&path), &path)?.is_some_and(|it| it.is_file()))
    }

    fn test(&self) -> Result<String> {
        fs::read_dir(&self.root).map_err(|it| Error::failed(it).context(self.root.display()))?;
        Ok("the folder can be listed".into())
    }

    fn open(&self, file: &Partition, _: Format) -> Arc<dyn Content> {
        let (path, confinement) = (self.root.join(&*file.key), self.confinement.clone());
        Arc::new(LocalFile { path, confinement, file: OnceLock::new() })
    }

    fn read_ahead(&self) -> usize {
        0
    }

    fn as_local(&self) -> Option<&Local> {
        Some(self)
    }
}

struct LocalFile {
    path: PathBuf,
    confinement: Confinement,
    file: OnceLock<io::Result<File>>,
}

impl LocalFile {
    fn file(&self) -> Result<&File> {
        // A link may have taken its place since it was listed.
        let open = || File::open(self.confinement.check(&self.path).map(|()| &self.path)?);
        let opened = self.file.get_or_init(open).as_ref();
        opened.map_err(|error| if is_missing(error) { vanished() } else { Error::failed(error) })
    }
}

impl Content for LocalFile {
    fn facts(&self) -> Result<Facts> {
        let found = self.file()?.metadata()?;
        Ok(Facts {
            size: found.len(),
            modified: modified(&found),
            version: Version::of(&version(&found)),
            identity: identity(&found),
        })
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        loop {
            match self.file()?.read_at(buffer, offset) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                read => return Ok(read?),
            }
        }
    }

    fn is_gone(&self) -> bool {
        self.file.get().is_some_and(|opened| opened.as_ref().is_err_and(is_missing))
    }
}

/// Takes in the time of the last change of status, which, unlike the other, no program can set back.
fn version(file: &Metadata) -> String {
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    let [a, b, c, d] = times.map(i64::cast_unsigned);
    format!("{:x}", digest([file.len(), file.ino(), a, b, c, d]))
}

/// An inode's number is reused as soon as it is free, so its time of birth is part of it.
fn identity(file: &Metadata) -> u64 {
    let born = file.created().ok().and_then(|it| it.duration_since(UNIX_EPOCH).ok());
    digest([file.dev(), file.ino(), born.unwrap_or_default().as_nanos() as u64])
}

fn digest<const N: usize>(numbers: [u64; N]) -> u64 {
    xxh3_64(numbers.map(u64::to_le_bytes).as_flattened())
}

fn modified(file: &Metadata) -> Micros {
    file.mtime().saturating_mul(1_000_000).saturating_add(file.mtime_nsec() / 1000)
}

fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

fn unless_missing<T>(result: io::Result<T>, path: &Path) -> Result<Option<T>> {
    match result {
        Err(error) if is_missing(&error) => Ok(None),
        result => result.map(Some).map_err(|error| Error::failed(error).context(path.display())),
    }
}

/// Resolves `.` and `..` as the system would, but leaves other links as they are spelled.
fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            if plain.is_symlink() {
                plain = plain.canonicalize().unwrap_or(plain);
            }
            plain.pop();
        } else {
            plain.push(component);
        }
    }
    plain
}
