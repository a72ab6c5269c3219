//! What has been read of files that never change. Nothing here can be stale, so nothing expires.

mod disk;

use std::any::Any;
use std::path::PathBuf;
use std::sync::Arc;

use moka::policy::EvictionPolicy;

pub(crate) use self::disk::DiskCache;

#[derive(Clone, Debug)]
pub struct CacheSizes {
    /// For metadata, as it is parsed: tables, manifests, plans, deletes and footers.
    pub memory: u64,
    /// A folder for parts of the data files in buckets, and its size.
    pub disk: Option<(PathBuf, u64)>,
}

impl Default for CacheSizes {
    fn default() -> Self {
        Self { memory: 64 << 20, disk: None }
    }
}

/// With about how many bytes it takes.
type Entry = (Arc<dyn Any + Send + Sync>, usize);

#[derive(Clone)]
pub(crate) struct Cache {
    /// Keeps catalogs apart, so that none is given what only another's credentials could read.
    pub scope: Arc<str>,
    memory: moka::sync::Cache<(Arc<str>, String), Entry>,
    pub disk: Option<Arc<DiskCache>>,
}

impl Cache {
    pub fn new(sizes: &CacheSizes, cipher: &freshet_keys::Cipher) -> Self {
        let memory = moka::sync::Cache::builder()
            .max_capacity(sizes.memory)
            .eviction_policy(EvictionPolicy::lru())
            .weigher(|key: &(Arc<str>, String), it: &Entry| {
                (key.1.len() + it.1).try_into().unwrap_or(u32::MAX)
            });
        let disk = sizes
            .disk
            .clone()
            .map(|(folder, size)| Arc::new(DiskCache::new(folder, size, cipher.clone())));
        Self { scope: "".into(), memory: memory.build(), disk }
    }

    pub fn get<T: Any + Send + Sync>(&self, key: &str) -> Option<Arc<T>> {
        self.memory.get(&(self.scope.clone(), key.into()))?.0.downcast().ok()
    }

    pub fn put<T: Any + Send + Sync>(&self, key: &str, value: T, bytes: usize) -> Arc<T> {
        let value = Arc::new(value);
        self.memory.insert((self.scope.clone(), key.into()), (value.clone(), bytes));
        value
    }

    pub fn forget(&self, key: &str) {
        self.memory.invalidate(&(self.scope.clone(), key.into()));
    }
}

impl std::fmt::Debug for Cache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Cache")
    }
}
