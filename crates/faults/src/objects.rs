//! An object store whose every call is a step.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, UploadPart,
};

use crate::Faults;

fn carry(error: freshet_core::Error) -> object_store::Error {
    object_store::Error::Generic { store: "faults", source: error.into() }
}

#[derive(Clone, Debug)]
pub(crate) struct FaultyObjects {
    pub faults: Faults,
    pub inner: Arc<dyn ObjectStore>,
}

impl fmt::Display for FaultyObjects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, with faults", self.inner)
    }
}

#[async_trait]
impl ObjectStore for FaultyObjects {
    async fn put_opts(&self, to: &Path, bytes: PutPayload, how: PutOptions) -> Result<PutResult> {
        self.faults.around(carry, self.inner.put_opts(to, bytes, how)).await
    }

    async fn put_multipart_opts(
        &self,
        to: &Path,
        how: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        let inner = self.faults.around(carry, self.inner.put_multipart_opts(to, how)).await?;
        Ok(Box::new(FaultyUpload { faults: self.faults.clone(), inner }))
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.faults.around(carry, self.inner.get_opts(location, options)).await
    }

    fn delete_stream(
        &self,
        locations: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |location: Path| {
            let Self { faults, inner } = store.clone();
            async move { faults.around(carry, inner.delete(&location)).await.map(|()| location) }
        };
        locations.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (Self { faults, inner }, prefix) = (self.clone(), prefix.cloned());
        let all = async move {
            faults.around(carry, inner.list(prefix.as_ref()).try_collect::<Vec<_>>()).await
        };
        all.map_ok(|all| stream::iter(all).map(Ok)).try_flatten_stream().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.faults.around(carry, self.inner.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, how: CopyOptions) -> Result<()> {
        self.faults.around(carry, self.inner.copy_opts(from, to, how)).await
    }
}

#[derive(Debug)]
struct FaultyUpload {
    faults: Faults,
    inner: Box<dyn MultipartUpload>,
}

#[async_trait]
impl MultipartUpload for FaultyUpload {
    fn put_part(&mut self, part: PutPayload) -> UploadPart {
        let (faults, sent) = (self.faults.clone(), self.inner.put_part(part));
        async move { faults.around(carry, sent).await }.boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        self.faults.around(carry, self.inner.complete()).await
    }

    async fn abort(&mut self) -> Result<()> {
        self.faults.around(carry, self.inner.abort()).await
    }
}
