//! Folders and buckets behind one interface, in which a write that returned survives a power loss.
//!
//! [`Stores`] turns a location into a [`Store`]. This crate knows nothing of what is stored: no
//! format, no checkpoint and no table.

mod access;
mod azure;
mod credentials;
mod disk;
mod error;
mod gcs;
mod loan;
mod local;
mod location;
mod s3;
mod store;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use freshet_core::connector::Surroundings;
use freshet_core::{Confinement, Result, Secrets};
use freshet_keys::Cipher;
use object_store::ObjectStore;
use parking_lot::Mutex;

pub use crate::access::{Access, endpoint};
pub use crate::azure::AzureOptions;
pub use crate::disk::{Disk, SystemDisk, create_dir_all};
pub use crate::error::{classify, is_missing};
pub use crate::gcs::GcsOptions;
pub use crate::loan::{Lender, Lent, Loan};
use crate::local::Local;
pub use crate::local::STAGED;
use crate::location::{Location, Place};
pub use crate::s3::{S3Options, Signer};
pub use crate::store::Store;

type Layer = dyn Fn(Arc<dyn ObjectStore>) -> Arc<dyn ObjectStore> + Send + Sync;

/// Opens locations, with one client for each bucket.
#[derive(Clone)]
pub struct Stores {
    around: Surroundings,
    buckets: Arc<[Access]>,
    every_bucket: Option<Arc<(S3Options, Secrets)>>,
    lent: Option<Lent>,
    confinement: Confinement,
    cipher: Cipher,
    disk: Arc<dyn Disk>,
    layers: Vec<Arc<Layer>>,
    clients: Arc<Mutex<HashMap<Place, Arc<dyn ObjectStore>>>>,
}

impl Stores {
    /// A bucket that isn't listed is configured from its cloud's environment variables.
    pub fn new(around: Surroundings, buckets: Vec<Access>) -> Self {
        let (disk, buckets) = (Arc::new(SystemDisk), buckets.into());
        let (every_bucket, lent, confinement, cipher, layers, clients) = Default::default();
        Self { around, buckets, every_bucket, lent, confinement, cipher, disk, layers, clients }
    }

    /// Reaches all of S3 with these options, whatever bucket they name. If they have no endpoint, keys or
    /// role, a bucket's own come first.
    #[must_use]
    pub fn with_s3(self, options: S3Options, secrets: Secrets) -> Self {
        Self { every_bucket: Some(Arc::new((options, secrets))), clients: Arc::default(), ..self }
    }

    /// Uses no other credentials than these.
    #[must_use]
    pub fn with_lent(self, lent: Lent) -> Self {
        Self { lent: Some(lent), clients: Arc::default(), ..self }
    }

    /// Refuses to open other local files.
    #[must_use]
    pub fn confined(self, confinement: Confinement) -> Self {
        Self { confinement, ..self }
    }

    #[must_use]
    pub fn with_cipher(self, cipher: Cipher) -> Self {
        Self { cipher, ..self }
    }

    pub fn cipher(&self) -> &Cipher {
        &self.cipher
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

    pub fn disk(&self) -> &Arc<dyn Disk> {
        &self.disk
    }

    /// Where I/O runs.
    pub fn runtime(&self) -> &tokio::runtime::Handle {
        &self.around.runtime
    }

    /// Opens a path, a `file://` URL or a bucket's. It sends and creates nothing.
    pub fn open(&self, location: &str) -> Result<Store> {
        let Location { place, path } = Location::parse(location, &self.around.working_dir)?;
        if place == Place::Disk {
            self.confinement.check(format!("/{path}").as_ref())?;
        }
        let objects = self.client(&place)?;
        Ok(Store::new(place, objects, path))
    }

    /// The same for what only Freshet reads, and so may be encrypted.
    pub fn open_own(&self, location: &str) -> Result<Store> {
        Ok(self.open(location)?.under(self.cipher.clone()))
    }

    fn client(&self, place: &Place) -> Result<Arc<dyn ObjectStore>> {
        let mut clients = self.clients.lock();
        if let Some(client) = clients.get(place) {
            return Ok(client.clone());
        }
        let client: Arc<dyn ObjectStore> = match place {
            Place::Disk => Arc::new(Local::new(self.disk.clone())),
            Place::Bucket(scheme, name) => self
                .connect(scheme, name)
                .map_err(|error| error.context(format_args!("{scheme}://{name}")))?,
        };
        let client = self.layers.iter().fold(client, |client, layer| layer(client));
        clients.insert(place.clone(), client.clone());
        Ok(client)
    }

    fn connect(&self, scheme: &str, name: &str) -> Result<Arc<dyn ObjectStore>> {
        let (secrets, lent) = (&self.around.secrets, self.lent.as_ref());
        let own = self.every_bucket.as_deref().filter(|_| scheme == "s3");
        if let Some((options, secrets)) = own.filter(|it| it.0.stands_alone()) {
            return s3::connect(name, (options, true), secrets, lent);
        }
        match (self.listed(&format!("{scheme}://{name}"))?, own) {
            (Some(Access::S3(it)), _) => s3::connect(name, (it, true), secrets, lent),
            (Some(Access::Gcs(it)), _) => it.connect(name, secrets, lent),
            (Some(Access::Azure(it)), _) => it.connect(name, secrets, lent),
            (None, Some((options, secrets))) => s3::connect(name, (options, false), secrets, lent),
            _ if scheme == "s3" => s3::connect(name, (&S3Options::default(), false), secrets, lent),
            _ if scheme == "gs" => GcsOptions::default().connect(name, secrets, lent),
            _ => AzureOptions::default().connect(name, secrets, lent),
        }
    }

    /// A name that can't be expanded is an error only if it might be the one looked for.
    fn listed(&self, url: &str) -> Result<Option<&Access>> {
        let mut otherwise = Ok(None);
        for access in self.buckets.iter() {
            match access.url(&self.around.secrets) {
                Ok(own) if own == url => return Ok(Some(access)),
                Ok(_) => {}
                Err(error) => otherwise = Err(error),
            }
        }
        otherwise
    }
}

impl fmt::Debug for Stores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stores").finish_non_exhaustive()
    }
}
