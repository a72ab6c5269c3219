//! A catalog whose every call is a step.

use std::convert::identity;
use std::sync::Arc;

use async_trait::async_trait;
use freshet_core::Result;
use freshet_lake::{Catalog, TableName};

use crate::Faults;

pub(crate) struct FaultyCatalog {
    pub faults: Faults,
    pub inner: Arc<dyn Catalog>,
}

#[async_trait]
impl Catalog for FaultyCatalog {
    async fn load(&self, name: &TableName) -> Result<Option<String>> {
        self.faults.around(identity, self.inner.load(name)).await
    }

    async fn create(&self, name: &TableName, metadata: &str) -> Result<bool> {
        self.faults.around(identity, self.inner.create(name, metadata)).await
    }

    async fn swap(&self, name: &TableName, expected: &str, new: &str) -> Result<bool> {
        self.faults.around(identity, self.inner.swap(name, expected, new)).await
    }

    async fn list(&self) -> Result<Vec<TableName>> {
        self.faults.around(identity, self.inner.list()).await
    }

    async fn remove(&self, name: &TableName, expected: &str) -> Result<bool> {
        self.faults.around(identity, self.inner.remove(name, expected)).await
    }
}
