//! Objects in a bucket. A folder is a prefix, and an object's version is its ETag.

mod download;

use std::sync::Arc;
use std::time::Duration;

use freshet_core::retry::retry;
use freshet_core::source::Partition;
use freshet_core::{Error, Result};
use freshet_formats::Format;
use freshet_store::{Store, classify};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ListResult, ObjectMeta, ObjectStore, ObjectStoreExt};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use self::download::{AHEAD_BYTES, Download};
use crate::local::Local;
use crate::names::extension;
use crate::selection::{Selection, split};
use crate::storage::{Content, MAX_NAMES, Storage, Visitor};

/// Begins the version of an object whose store gives no ETag.
const NO_ETAG: &str = " ";
/// Parsing a listing takes some microseconds for each object.
const REST_PER_OBJECT: Duration = Duration::from_millis(3);
const REST_PER_SCAN: u32 = 5;

#[derive(Clone)]
pub struct Bucket {
    /// `s3://name/`
    url: String,
    objects: Arc<dyn ObjectStore>,
    runtime: Handle,
    /// The bytes that all readers together may still fetch ahead of their need.
    ahead: Arc<Semaphore>,
}

impl Bucket {
    pub fn open(root: &Store, runtime: &Handle) -> Self {
        Self::new(format!("{}/", root.location()), root.objects().clone(), runtime.clone())
    }

    pub fn new(url: String, objects: Arc<dyn ObjectStore>, runtime: Handle) -> Self {
        Self { url, objects, runtime, ahead: Arc::new(Semaphore::new(AHEAD_BYTES)) }
    }

    fn head(&self, key: &str) -> Result<Option<ObjectMeta>> {
        let path = parse(key)?;
        let found = self.runtime.block_on(retry("look for a file", || async {
            match self.objects.head(&path).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                found => found.map(Some).map_err(classify),
            }
        }));
        found.map_err(|error| error.context(format!("{}{key}", self.url)))
    }

    fn children(&self, folder: &str) -> Result<ListResult> {
        let path = parse(folder)?;
        let list = || self.objects.list_with_delimiter(Some(&path)).map_err(classify);
        let listed = self.runtime.block_on(retry("list files", list));
        listed.map_err(|error| error.context(format!("{}{folder}", self.url)))
    }

    fn scan_file(&self, selection: &Selection, visitor: &mut dyn Visitor) -> Result<bool> {
        if selection.is_glob || selection.base.is_empty() {
            return Ok(false);
        }
        let found = self.head(&selection.base)?.map(|it| visitor.file(partition(it)));
        Ok(found.transpose()?.is_some())
    }

    fn scan_folder(&self, selection: &Selection, visitor: &mut dyn Visitor) -> Result<bool> {
        let base = &selection.base;
        let mut exists = base.is_empty();
        let mut visit = |object: ObjectMeta| {
            let key = object.location.as_ref();
            let relative = key.strip_prefix(base).unwrap_or(key);
            // Consoles make a folder by writing an empty object of its name.
            let is_folder = object.size == 0 && extension(key).is_empty();
            if !is_folder && selection.takes(selection.follow(relative)) {
                visitor.file(partition(object))?;
            }
            Ok::<_, Error>(())
        };
        if selection.is_flat() {
            let ListResult { common_prefixes, objects, .. } = self.children(base)?;
            exists |= !(common_prefixes.is_empty() && objects.is_empty());
            return objects.into_iter().try_for_each(visit).map(|()| exists);
        }
        let mut pages = self.objects.list(Some(&parse(base)?)).ready_chunks(1000);
        while let Some(page) = self.runtime.block_on(pages.next()) {
            for object in page {
                exists = true;
                visit(object.map_err(|it| classify(it).context(format!("{}{base}", self.url)))?)?;
            }
        }
        Ok(exists)
    }
}

impl Storage for Bucket {
    fn select(&self, path: &str) -> Result<Selection> {
        let path = path.strip_prefix(&self.url).unwrap_or(path);
        if path.contains("://") {
            return Err(Error::invalid(format!("the path lies outside {}", self.url))
                .with_help("give the path from the connection's bucket, like `events/*.json`"));
        }
        // `*` is hardly ever part of a key, and asking would cost every glob two requests.
        let exists = |key: &str| {
            let key = tidy(key);
            if key.contains('*') {
                return Ok(false);
            }
            let mut inside = self.objects.list(Some(&parse(&key)?));
            Ok(self.head(&key)?.is_some()
                || self.runtime.block_on(inside.try_next()).map_err(classify)?.is_some())
        };
        let (base, pattern) = split(path, exists)?;
        Selection::new(parse(&tidy(base))?.into(), pattern)
    }

    /// Asks first for the likelier of a file and a folder, so that a key that may only read objects
    /// can still read one by name.
    fn scan(&self, selection: &Selection, visitor: &mut dyn Visitor) -> Result<bool> {
        let mut ways = [Self::scan_file, Self::scan_folder];
        if extension(&selection.base).is_empty() {
            ways.reverse();
        }
        Ok(ways[0](self, selection, visitor)? || ways[1](self, selection, visitor)?)
    }

    fn rest_after(&self, took: Duration, files: usize) -> Duration {
        (took * REST_PER_SCAN).max(REST_PER_OBJECT.mul_f64(files as f64))
    }

    fn names_in(&self, folder: &str) -> Vec<String> {
        let Ok(listed) = self.children(folder) else { return Vec::new() };
        let paths =
            listed.common_prefixes.iter().chain(listed.objects.iter().map(|it| &it.location));
        paths.filter_map(Path::filename).map(String::from).take(MAX_NAMES).collect()
    }

    fn test(&self) -> Result<String> {
        let first = self.runtime.block_on(self.objects.list(None).next());
        first.transpose().map_err(|it| classify(it).context(&self.url))?;
        Ok("the bucket can be listed".into())
    }

    fn has(&self, key: &str) -> Result<bool> {
        Ok(self.head(key)?.is_some())
    }

    fn open(&self, file: &Partition, format: Format) -> Arc<dyn Content> {
        Arc::new(Download::begin(self.clone(), file.clone(), format))
    }

    fn read_ahead(&self) -> usize {
        16
    }

    fn as_local(&self) -> Option<&Local> {
        None
    }
}

fn tidy(path: &str) -> String {
    path.split('/').filter(|name| !matches!(*name, "" | ".")).collect::<Vec<_>>().join("/")
}

fn parse(key: &str) -> Result<Path> {
    Path::parse(key).map_err(Error::invalid)
}

fn partition(object: ObjectMeta) -> Partition {
    let modified = object.last_modified.timestamp_micros();
    // A listing gives milliseconds, and other replies only seconds.
    let unmarked = || format!("{NO_ETAG}{}-{}", object.size, object.last_modified.timestamp());
    let version = object.e_tag.clone().unwrap_or_else(unmarked).into();
    Partition { key: object.location.as_ref().into(), version, bytes: object.size, modified }
}
