//! Lets the `iceberg` crate read and write through [`Stores`], whose writes are durable.
//!
//! Iceberg's locations look like URLs, but nothing in them is decoded: `a%2Fb` names a folder of
//! those five characters.

use std::error::Error as _;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use freshet_core::retry::retry;
use freshet_core::{Error, Result};
use freshet_store::{Store, Stores, is_missing};
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt};
use iceberg::io::{
    FileIO, FileIOBuilder, FileMetadata, FileRead, FileWrite, InputFile, OutputFile, Storage,
    StorageConfig, StorageFactory,
};
use object_store::ObjectStoreExt;
use serde::{Deserialize, Serialize};

use crate::cache::Cache;

/// How many small files are read or deleted at once.
pub(crate) const CONCURRENCY: usize = 16;

#[derive(Clone, Debug)]
pub(crate) struct Files {
    stores: Stores,
    io: FileIO,
    pub cache: Cache,
}

impl Files {
    pub fn new(stores: Stores, cache: Cache) -> Self {
        let io = FileIOBuilder::new(Arc::new(Bridge { stores: Some(stores.clone()) })).build();
        Self { stores, io, cache }
    }

    pub fn with_stores(&self, stores: Stores) -> Self {
        Self::new(stores, self.cache.clone())
    }

    /// For another catalog, which `scope` tells from all others.
    pub fn apart(&self, stores: Stores, scope: String) -> Self {
        let mut files = self.with_stores(stores);
        files.cache.scope = scope.into();
        files
    }

    /// Parts of a data file of so many bytes.
    pub async fn read(&self, file: &Store, size: u64, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let fetch = async |ranges: Vec<Range<u64>>| {
            let once = || {
                file.objects().get_ranges(file.root(), &ranges).map_err(|it| file.explain("", it))
            };
            retry("read", once).await
        };
        match self.cache.disk.as_ref().filter(|_| file.bucket().is_some()) {
            Some(disk) => {
                disk.read(
                    (&format!("{}{}", self.cache.scope, file.location()), size),
                    ranges,
                    fetch,
                )
                .await
            }
            None => fetch(ranges.to_vec()).await,
        }
    }

    pub fn stores(&self) -> &Stores {
        &self.stores
    }

    pub fn io(&self) -> &FileIO {
        &self.io
    }

    pub fn open(&self, location: &str) -> Result<Store> {
        open(&self.stores, location)
    }

    /// Deletes files that nothing refers to. One that stays behind only wastes space.
    pub async fn discard(&self, locations: impl IntoIterator<Item = String>) {
        let delete = |location: String| async move {
            self.cache.forget(&location);
            if let Err(error) = self.io.delete(&location).await {
                tracing::debug!(%error, location, "could not delete an unused file");
            }
        };
        let locations = Vec::from_iter(locations);
        futures::stream::iter(locations).for_each_concurrent(CONCURRENCY, delete).await;
    }
}

fn open(stores: &Stores, location: &str) -> Result<Store> {
    let path = location.strip_prefix("file://").or_else(|| location.strip_prefix("file:"));
    stores.open(path.unwrap_or(location))
}

/// A URL if that needs no encoding. Otherwise a bare path, in which no reader takes `#` for the
/// start of a fragment.
pub(crate) fn location_of(store: &Store) -> String {
    let (url, location) = (store.url(), store.location());
    if url.ends_with(&location) { url } else { location }
}

/// One of our own errors that passed through the `iceberg` crate comes back as it was.
pub(crate) fn explain(error: iceberg::Error) -> Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.find_map(|cause| cause.downcast_ref().cloned()).unwrap_or_else(|| Error::failed(&error))
}

fn carry(error: Error) -> iceberg::Error {
    iceberg::Error::new(iceberg::ErrorKind::Unexpected, "storage failed").with_source(error)
}

/// The traits ask to be serializable, for engines that send them to other processes. Credentials
/// must not travel that way, so a deserialized bridge leads nowhere.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Bridge {
    #[serde(skip)]
    stores: Option<Stores>,
}

impl Bridge {
    fn file(&self, location: &str) -> iceberg::Result<File> {
        let stores = self.stores.as_ref().ok_or_else(|| Error::internal("storage was serialized"));
        stores.and_then(|stores| open(stores, location)).map(File).map_err(carry)
    }
}

#[typetag::serde(name = "freshet")]
impl StorageFactory for Bridge {
    fn build(&self, _: &StorageConfig) -> iceberg::Result<Arc<dyn Storage>> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
#[typetag::serde(name = "freshet")]
impl Storage for Bridge {
    async fn exists(&self, path: &str) -> iceberg::Result<bool> {
        Ok(self.file(path)?.size().await?.is_some())
    }

    async fn metadata(&self, path: &str) -> iceberg::Result<FileMetadata> {
        Ok(FileMetadata { size: self.file(path)?.size().await?.ok_or_else(|| missing(path))? })
    }

    async fn read(&self, path: &str) -> iceberg::Result<Bytes> {
        self.file(path)?.0.get("").await.map_err(carry)?.ok_or_else(|| missing(path))
    }

    async fn reader(&self, path: &str) -> iceberg::Result<Box<dyn FileRead>> {
        Ok(Box::new(self.file(path)?))
    }

    async fn write(&self, path: &str, bytes: Bytes) -> iceberg::Result<()> {
        self.file(path)?.0.put("", bytes).await.map_err(carry)
    }

    async fn writer(&self, path: &str) -> iceberg::Result<Box<dyn FileWrite>> {
        Ok(Box::new(Draft { file: self.file(path)?, bytes: Vec::new() }))
    }

    async fn delete(&self, path: &str) -> iceberg::Result<()> {
        self.file(path)?.0.delete("").await.map_err(carry)
    }

    async fn delete_prefix(&self, path: &str) -> iceberg::Result<()> {
        let File(folder) = self.file(path)?;
        for name in folder.list().await.map_err(carry)? {
            folder.delete(&name).await.map_err(carry)?;
        }
        Ok(())
    }

    async fn delete_stream(&self, mut paths: BoxStream<'static, String>) -> iceberg::Result<()> {
        while let Some(path) = paths.next().await {
            self.delete(&path).await?;
        }
        Ok(())
    }

    fn new_input(&self, path: &str) -> iceberg::Result<InputFile> {
        Ok(InputFile::new(Arc::new(self.clone()), path.into()))
    }

    fn new_output(&self, path: &str) -> iceberg::Result<OutputFile> {
        Ok(OutputFile::new(Arc::new(self.clone()), path.into()))
    }
}

fn missing(location: &str) -> iceberg::Error {
    carry(Error::failed(format!("{location} is missing")))
}

struct File(Store);

impl File {
    async fn size(&self) -> iceberg::Result<Option<u64>> {
        let size = retry("read", || async {
            match self.0.objects().head(self.0.root()).await {
                Ok(object) => Ok(Some(object.size)),
                Err(error) if is_missing(&error) => Ok(None),
                Err(error) => Err(self.0.explain("", error)),
            }
        });
        size.await.map_err(carry)
    }
}

#[async_trait]
impl FileRead for File {
    async fn read(&self, range: Range<u64>) -> iceberg::Result<Bytes> {
        let bytes = retry("read", || async {
            let bytes = self.0.objects().get_range(self.0.root(), range.clone()).await;
            bytes.map_err(|error| self.0.explain("", error))
        });
        bytes.await.map_err(carry)
    }
}

/// Only metadata is written this way, and the crate holds that in memory anyway.
struct Draft {
    file: File,
    bytes: Vec<u8>,
}

#[async_trait]
impl FileWrite for Draft {
    async fn write(&mut self, bytes: Bytes) -> iceberg::Result<()> {
        self.bytes.extend_from_slice(&bytes);
        Ok(())
    }

    async fn close(&mut self) -> iceberg::Result<FileMetadata> {
        let size = self.bytes.len() as u64;
        self.file.0.put("", std::mem::take(&mut self.bytes).into()).await.map_err(carry)?;
        Ok(FileMetadata { size })
    }
}
