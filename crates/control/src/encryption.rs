//! Where the master key and the data keys come from, and how they rotate.
//!
//! The database has the data keys, each sealed under the master key. Encryption is on while one of them isn't retired.

use std::path::PathBuf;

use freshet_config::Config;
use freshet_core::time::Clock;
use freshet_core::{Error, Result};
use freshet_keys::{Cipher, DataKey, MasterKey, Ring};
use freshet_meta::{AccessRecord, Definition, Job, Meta, StoredKey, StoredSecret, Version};
use freshet_query::Spill;
use tokio::runtime::Handle;

use crate::Freshet;
use crate::access::AUDIT_KEY;
use crate::locks::{CHANGES, Lock};
use crate::rows::{At, rows};
use crate::vault::reseal_sql;

const GENERATED: &str = "master.key";
const ROTATION: &str = ".rotation";
const MAX_DATA_KEYS: usize = 10_000;

rows! {
    pub struct DataKeyRow {
        id: String,
        created_at: At,
        /// Since then it only decrypts.
        retired_at: Option<At>,
    }
}

/// Its file, if Freshet looks after the master key itself.
fn generated(config: &Config) -> Option<PathBuf> {
    let (settings, own) = (config.settings(), &config.settings().secrets);
    (own.master_key.is_none() && own.master_key_file.is_none() && !config.is_cluster())
        .then(|| settings.data_dir.join(GENERATED))
}

/// Whether it is a cluster's, and has no master key.
pub(crate) fn is_keyless(config: &Config) -> bool {
    let own = &config.settings().secrets;
    config.is_cluster() && own.master_key.is_none() && own.master_key_file.is_none()
}

pub(crate) fn master_key(config: &Config) -> Result<MasterKey> {
    let settings = config.settings();
    match (&settings.secrets.master_key, &settings.secrets.master_key_file) {
        (Some(_), Some(_)) => {
            Err(Error::invalid("set `secrets.master-key` or `secrets.master-key-file`, not both"))
        }
        (Some(key), None) => MasterKey::parse(&config.reveal("secrets.master-key", key)?),
        (None, Some(file)) => MasterKey::read(file),
        (None, None) if config.is_cluster() => Err(Error::invalid("a cluster stores secrets only under a master key that all its members have")
            .with_help("make one with `openssl rand -base64 32`, and set `secrets.master-key`; or write `${NAME}`, and give each member FRESHET_SECRET_NAME")),
        (None, None) => MasterKey::read(&settings.data_dir.join(GENERATED)),
    }
}

/// The same, but that one is generated if there is none.
pub(crate) fn master_key_to_seal(config: &Config) -> Result<MasterKey> {
    if let Some(file) = generated(config).filter(|it| !it.exists()) {
        freshet_store::create_dir_all(&config.settings().data_dir)?;
        MasterKey::generate(&file)?;
    }
    master_key(config)
}

struct DataKeys {
    config: Config,
    meta: Meta,
    runtime: Handle,
    clock: Clock,
}

/// It reaches the database when it is first used, and then also turns encryption on or off, as the settings say.
pub(crate) fn cipher(config: &Config, meta: &Meta, runtime: &Handle, clock: &Clock) -> Cipher {
    let mut wanted = config.settings().encryption.enabled;
    let keys = DataKeys {
        config: config.clone(),
        meta: meta.clone(),
        runtime: runtime.clone(),
        clock: clock.clone(),
    };
    Cipher::new(move || {
        let ring = keys.load()?;
        let ring = match wanted.filter(|it| *it != ring.current.is_some()) {
            Some(is_on) => keys.turn(is_on).and_then(|()| keys.load())?,
            None => ring,
        };
        wanted = None;
        Ok(ring)
    })
}

impl DataKeys {
    fn stored(&self) -> Result<Vec<StoredKey>> {
        self.runtime.block_on(self.meta.list(&[]))
    }

    fn load(&self) -> Result<Ring> {
        let all = self.stored()?;
        if all.is_empty() {
            return Ok(Ring::default());
        }
        let master = master_key(&self.config).map_err(|it| it.context("the data is encrypted"))?;
        let keys = all.iter().map(|it| Ok((it.id, DataKey::open(&master, it.id, &it.sealed)?)));
        let current = all.iter().rfind(|it| it.retired_at.is_none()).map(|it| it.id);
        Ok(Ring { current, keys: keys.collect::<Result<_>>()? })
    }

    /// Retires those in use; with `is_on`, only once a new one is stored.
    fn turn(&self, is_on: bool) -> Result<()> {
        let (old, now) = (self.stored()?, self.clock.now());
        let settings = self.config.settings();
        let is_within = |file: &PathBuf| {
            file.canonicalize()
                .ok()
                .zip(settings.data_dir.canonicalize().ok())
                .is_some_and(|it| it.0.starts_with(it.1))
        };
        if is_on
            && (generated(&self.config).is_some()
                || settings.secrets.master_key_file.as_ref().is_some_and(is_within))
        {
            return Err(Error::invalid("encryption needs a master key from outside the data directory").with_help(format!(
                "move {GENERATED} out of it if that exists, or else make one with `openssl rand -base64 32`; then set `secrets.master-key-file`"
            )));
        } else if is_on && old.len() >= MAX_DATA_KEYS {
            return Err(Error::invalid(format!("there are {MAX_DATA_KEYS} data keys at most")));
        } else if is_on {
            let master = master_key(&self.config)?;
            // Under a wrong master key, the new one would be lost to the right one.
            self.runtime.block_on(each_sealed(&self.meta, &master, false))?;
            let (id, sealed) = DataKey::generate(&master)?;
            self.runtime.block_on(self.meta.put(&StoredKey {
                id,
                sealed,
                created_at: now,
                retired_at: None,
            }))?;
        }
        let mut in_use = old.iter().filter(|it| it.retired_at.is_none());
        in_use.try_for_each(|it| self.runtime.block_on(self.meta.retire_key(it.id, now)))
    }
}

/// Opens the secrets and the keys that are under the master key. If it `reseals`, it puts them under the current one.
/// True if there are some, and all were under that already.
async fn each_sealed(meta: &Meta, master: &MasterKey, reseals: bool) -> Result<bool> {
    let is_current = std::cell::Cell::new(None);
    let anew = |label: &str, sealed: &str| {
        let new = master.reseal(label, sealed)?;
        is_current.set(Some(new.is_none() && is_current.get() != Some(false)));
        Ok(new.filter(|_| reseals))
    };
    meta.rewrite::<StoredKey>(["id", "sealed"], |id, sealed| anew(&DataKey::label(id), sealed))
        .await?;
    let secret = |name: &str, sealed: &str| {
        anew(name, sealed).map_err(|it: Error| it.context(format!("the secret {name}")))
    };
    meta.rewrite::<StoredSecret>(["name", "sealed"], secret).await?;
    let audit = |kind: &str, body: &str| {
        if kind == AUDIT_KEY[0] && !body.starts_with(crate::access::PLAIN) {
            anew(&AUDIT_KEY.join(" "), body)
        } else {
            Ok(None)
        }
    };
    meta.rewrite::<AccessRecord>(["kind", "body"], audit).await?;
    Ok(is_current.get() == Some(true))
}

impl Freshet {
    pub fn is_encrypted(&self) -> Result<bool> {
        Ok(self.stores.cipher().current()?.is_some())
    }

    /// DataFusion writes its spill itself, and can't encrypt it.
    pub(crate) fn spill(&self) -> Spill {
        match (self.is_encrypted(), &self.config.settings().encryption.query_spill_dir) {
            (Ok(false), _) => Spill::Anywhere,
            (_, Some(folder)) => Spill::In(folder.clone()),
            (_, None) => Spill::Nowhere,
        }
    }

    /// For a server that starts. It refuses a key that is missing or wrong, and ends a rotation that has begun.
    pub(crate) fn open_keys(&self) -> Result<()> {
        if self.is_encrypted()? {
            self.wait(self.meta.seal_the_rest())?;
        }
        match generated(&self.config) {
            Some(file) if !file.exists() => Ok(()),
            None if is_keyless(&self.config) => Ok(()),
            _ => Some(master_key(&self.config)?)
                .filter(MasterKey::has_former)
                .map_or(Ok(()), |it| self.reseal(&it).map(drop)),
        }
    }

    /// Each value is replaced by itself, and opens all the while. It gives what [`each_sealed`] does.
    fn reseal(&self, master: &MasterKey) -> Result<bool> {
        let sql = |name: &str, stored: &str| {
            reseal_sql(master, name, stored).map_err(|it| it.context(format!("the stored {name}")))
        };
        self.wait(async {
            let was_current = each_sealed(&self.meta, master, true).await?;
            self.meta.rewrite::<Definition>(["name", "sql"], sql).await?;
            self.meta.rewrite::<Version>(["pipeline", "sql"], sql).await?;
            self.meta.rewrite::<Job>(["name", "sql"], sql).await.map(|()| was_current)
        })
    }

    /// A backup has the keys and what is under them of one moment.
    fn hold_keys(&self) -> Result<[Lock; 2]> {
        let data_dir = &self.config.settings().data_dir;
        Ok([Lock::whole(data_dir, ROTATION)?, Lock::shared(data_dir, CHANGES)?])
    }

    pub(crate) fn rotate_master_key(&self) -> Result<()> {
        self.is_encrypted()?;
        let (_held, master) = (self.hold_keys()?, master_key_to_seal(&self.config)?);
        let file = generated(&self.config);
        if file.is_none() && !master.has_former() {
            return Err(Error::invalid("the settings have only one master key").with_help(
                "put a new one before it: on the first line of `secrets.master-key-file`, or before a comma in `secrets.master-key`",
            ));
        }
        match (self.reseal(&master)?, file) {
            (_, Some(file)) => _ = self.reseal(&master.succeed(&file)?)?,
            (true, None) => {
                return Err(Error::invalid(
                    "all is under the first master key already, so keep that one",
                )
                .with_help("a new key goes before the old one"));
            }
            (false, None) => {}
        }
        self.refresh_secrets()
    }

    pub(crate) fn rotate_data_key(&self) -> Result<()> {
        if !self.is_encrypted()? {
            return Err(
                Error::invalid("encryption is off").with_help("set `encryption.enabled = true`")
            );
        }
        let (_held, runtime) = (self.hold_keys()?, self.process.runtime.clone());
        DataKeys {
            config: self.config.clone(),
            meta: self.meta.clone(),
            runtime,
            clock: self.clock.clone(),
        }
        .turn(true)?;
        self.stores.cipher().reload().and_then(|_| self.wait(self.meta.seal_the_rest()))
    }

    pub(crate) fn data_keys(&self) -> Result<Vec<DataKeyRow>> {
        let row = |it: StoredKey| DataKeyRow {
            id: it.id.to_string(),
            created_at: At(it.created_at),
            retired_at: it.retired_at.map(At),
        };
        self.is_encrypted()?;
        Ok(self.all(&[])?.into_iter().map(row).collect())
    }
}
