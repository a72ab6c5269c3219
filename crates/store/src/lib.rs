//! Folders and buckets behind one interface, in which a write that returned survives a power loss.
//!
//! [`Stores`] turns a location into a [`Store`]. This crate knows nothing of what is stored: no
//! format, no checkpoint and no table.

mod credentials;
mod disk;
mod error;
mod local;
mod location;
mod s3;
mod store;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use freshet_core::Result;
use freshet_core::connector::Surroundings;
use object_store::ObjectStore;
use parking_lot::Mutex;

pub use crate::disk::{Disk, SystemDisk, create_dir_all};
pub use crate::error::{classify, is_missing};
use crate::local::Local;
use crate::location::{Location, Place};
pub use crate::s3::S3Options;
pub use crate::store::Store;

type Layer = dyn Fn(Arc<dyn ObjectStore>) -> Arc<dyn ObjectStore> + Send + Sync;

/// Opens locations, with one client for each bucket.
#[derive(Clone)]
pub struct Stores {
    around: Surroundings,
    buckets: Arc<[S3Options]>,
    disk: Arc<dyn Disk>,
    layers: Vec<Arc<Layer>>,
    clients: Arc<Mutex<HashMap<Place, Arc<dyn ObjectStore>>>>,
}

impl Stores {
    /// A bucket that isn't listed is configured from the AWS environment variables.
    pub fn new(around: Surroundings, buckets: Vec<S3Options>) -> Self {
        let disk = Arc::new(SystemDisk);
        Self { around, buckets: buckets.into(), disk, layers: Vec::new(), clients: Arc::default() }
    }

    /// Makes every local change through `disk`.
    #[must_use]
    pub fn with_disk(self, disk: Arc<dyn Disk>) -> Self {
        Self { disk, clients: Arc::default(), ..self }
    }

    /// Wraps each client, outside the layers added before.
    #[must_use]
    pub fn with_layer(
        mut self,
        layer: impl Fn(Arc<dyn ObjectStore>) -> Arc<dyn ObjectStore> + Send + Sync + 'static,
    ) -> Self {
        self.layers.push(Arc::new(layer));
        Self { clients: Arc::default(), ..self }
    }

    /// Where I/O runs.
    pub fn runtime(&self) -> &tokio::runtime::Handle {
        &self.around.runtime
    }

    /// Opens a path, a `file://` URL or `s3://bucket/prefix`. It sends and creates nothing.
    pub fn open(&self, location: &str) -> Result<Store> {
        let Location { place, path } = Location::parse(location, &self.around.working_dir)?;
        let objects = self.client(&place)?;
        Ok(Store::new(place, objects, path))
    }

    fn client(&self, place: &Place) -> Result<Arc<dyn ObjectStore>> {
        let mut clients = self.clients.lock();
        if let Some(client) = clients.get(place) {
            return Ok(client.clone());
        }
        let client: Arc<dyn ObjectStore> = match place {
            Place::Disk => Arc::new(Local::new(self.disk.clone())),
            Place::Bucket(name) => s3::connect(name, &self.buckets, &self.around.secrets)
                .map_err(|error| error.context(format_args!("s3://{name}")))?,
        };
        let client = self.layers.iter().fold(client, |client, layer| layer(client));
        clients.insert(place.clone(), client.clone());
        Ok(client)
    }
}

impl fmt::Debug for Stores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stores").finish_non_exhaustive()
    }
}
