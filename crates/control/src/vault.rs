//! Where `${NAME}` comes from, and how what is stored keeps its secrets.
//!
//! A server looks in `FRESHET_SECRET_<NAME>`, in `secrets.dir` and among the stored secrets, and never
//! in the rest of its environment. A local command looks in its environment, and then among those stored.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::Arc;

use freshet_config::Config;
use freshet_core::{Cause, Error, Result, Secret, Secrets};
use freshet_meta::{Definition, Job, StoredSecret, Version};
use freshet_sql::parse::{IfExists, hide_secrets};
use parking_lot::RwLock;
use serde_json::json;

use crate::encryption::{master_key, master_key_to_seal};
use crate::rows::{At, rows};
use crate::{Freshet, Reply, usage};

/// How SQL begins that is stored encrypted, since it holds a literal credential.
const SEALED: &str = "sealed ";
const MAX_SECRET_BYTES: usize = 64 << 10;
const MAX_NAME_BYTES: usize = 128;

rows! {
    pub struct SecretRow {
        name: String,
        changed_at: At,
    }
}

#[derive(Clone)]
pub(crate) struct Vault {
    config: Config,
    /// A copy of the stored ones, since they are looked up where nothing may block.
    sealed: Arc<RwLock<HashMap<String, String>>>,
    /// Those that are about to be stored.
    assumed: HashMap<String, Secret>,
}

impl Vault {
    pub fn new(config: &Config) -> Self {
        Self { config: config.clone(), sealed: Arc::default(), assumed: HashMap::new() }
    }

    pub fn assuming(&self, assumed: HashMap<String, Secret>) -> Self {
        Self { assumed, ..self.clone() }
    }

    pub fn for_commands(&self, environment: &Secrets) -> Secrets {
        let (vault, own) = (self.clone(), environment.clone());
        environment.clone().with_vault(move |name| {
            own.value(name).or_else(|unset| vault.stored(name)?.ok_or(unset))
        })
    }

    pub fn for_server(&self, environment: &Secrets) -> Secrets {
        let (vault, own) = (self.clone(), environment.clone());
        environment.clone().with_vault(move |name| {
            let value = match vault.outside(&own, name)? {
                Some(value) => value,
                None => vault.stored(name)?.ok_or_else(|| {
                    Error::invalid(format!("the secret ${{{name}}} is not set")).with_help(format!(
                        "write `CREATE SECRET {name} AS '…'`, or give the server FRESHET_SECRET_{name}"
                    ))
                })?,
            };
            Secrets::guard(name, &value);
            Ok(value)
        })
    }

    /// What the operator has given a server.
    fn outside(&self, environment: &Secrets, name: &str) -> Result<Option<String>> {
        if let Some(value) = environment.get(&format!("FRESHET_SECRET_{name}")) {
            return Ok(Some(value));
        }
        let Some(file) = self.config.settings().secrets.dir.as_ref().map(|it| it.join(name)) else {
            return Ok(None);
        };
        match std::fs::read_to_string(&file) {
            Ok(text) => Ok(Some(text.trim_end_matches(['\r', '\n']).into())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::failed(error).context(file.display())),
        }
    }

    fn stored(&self, name: &str) -> Result<Option<String>> {
        if let Some(value) = self.assumed.get(name) {
            return Ok(Some(value.as_written().into()));
        }
        let sealed = self.sealed.read().get(name).cloned();
        let open = |it: String| master_key(&self.config)?.open(name, &it);
        sealed.map(open).transpose().map_err(|it| it.context(format!("the secret {name}")))
    }

    /// The form in which `sql` is stored, for the object of this name.
    pub fn protect(&self, name: &str, sql: &str) -> Result<String> {
        match hide_secrets(sql) == sql {
            true => Ok(sql.into()),
            false => Ok(format!(
                "{SEALED}{}",
                master_key_to_seal(&self.config)?.seal(&sql_label(name), sql)?
            )),
        }
    }

    pub fn unprotect(&self, name: &str, stored: &str) -> Result<String> {
        let Some(sealed) = stored.strip_prefix(SEALED) else { return Ok(stored.into()) };
        let opened = master_key(&self.config).and_then(|it| it.open(&sql_label(name), sealed));
        opened.map_err(|it| it.context(format!("the stored {name}")))
    }
}

impl Freshet {
    /// Reads the stored secrets anew, which another process may have changed.
    pub(crate) fn refresh_secrets(&self) -> Result<()> {
        let all = self.all::<StoredSecret>(&[])?;
        *self.vault.sealed.write() = all.into_iter().map(|it| (it.name, it.sealed)).collect();
        Ok(())
    }

    /// For a server that starts. It refuses a master key that is wrong, since anything sealed under
    /// that would be lost to the right one. It encrypts credentials that an older version stored plainly.
    pub(crate) fn open_vault(&self) -> Result<()> {
        self.open_keys()?;
        self.lineage_sender()?;
        self.refresh_secrets()?;
        let names = Vec::from_iter(self.vault.sealed.read().keys().cloned());
        names.iter().try_for_each(|it| self.vault.stored(it).map(drop))?;
        let versions = self.all::<Version>(&[])?.into_iter().map(|it| (it.pipeline, it.sql));
        let jobs = self.all::<Job>(&[])?.into_iter().map(|it| (it.name, it.sql));
        versions
            .chain(jobs)
            .try_for_each(|(name, sql)| self.vault.unprotect(&name, &sql).map(drop))?;
        for stored in self.all::<Definition>(&[])? {
            let sql = self.vault.unprotect(&stored.name, &stored.sql)?;
            if sql == stored.sql && hide_secrets(&sql) != sql {
                self.put(&Definition { sql: self.vault.protect(&stored.name, &sql)?, ..stored })?;
            }
        }
        Ok(())
    }

    pub(crate) fn secrets(&self) -> Result<Vec<SecretRow>> {
        let all = self.all::<StoredSecret>(&[])?.into_iter();
        Ok(all.map(|it| SecretRow { name: it.name, changed_at: At(it.changed_at) }).collect())
    }

    /// Whether storing `value` would change anything, and if the secret is there already.
    pub(crate) fn compare_secret(&self, name: &str, value: &Secret) -> Result<(bool, bool)> {
        if !Secret::is_name(name) || name.len() > MAX_NAME_BYTES {
            let message =
                format!("a secret's name has up to {MAX_NAME_BYTES} letters, digits and `_`");
            return Err(Error::invalid(message));
        }
        if value.as_written().len() > MAX_SECRET_BYTES {
            return Err(Error::invalid("a secret is limited to 64 KiB"));
        }
        self.refresh_secrets()?;
        let exists = self.vault.sealed.read().contains_key(name);
        Ok((self.vault.stored(name).ok().flatten().as_deref() != Some(value.as_written()), exists))
    }

    pub(crate) fn set_secret(
        &self,
        name: &str,
        if_exists: Option<IfExists>,
        value: &Secret,
        reply: &mut dyn Reply,
    ) -> Result<()> {
        // A refusal doesn't depend on the value, or it would confirm a guess.
        let (differs, exists) = self.compare_secret(name, value)?;
        // Where the master key is missing, none must be generated.
        self.is_encrypted()?;
        match (exists, if_exists) {
            (false, None) => return Err(missing(name)),
            (true, Some(IfExists::Keep)) => return Ok(()),
            (true, Some(IfExists::Refuse)) => {
                return Err(Error::invalid(format!("the secret {name} exists"))
                    .with_help("change it with `ALTER SECRET`")
                    .because(Cause::Conflict));
            }
            _ => {}
        }
        if differs {
            let sealed = master_key_to_seal(&self.config)?.seal(name, value.as_written())?;
            self.put(&StoredSecret { name: name.into(), sealed, changed_at: self.clock.now() })?;
            self.refresh_secrets()?;
            self.forget_provider_clients();
        }
        if self.service.is_some() && self.vault.outside(&self.around.secrets, name)?.is_some() {
            reply.notice(&format!(
                "the server's own {name}, from its environment or `secrets.dir`, comes first"
            ));
        }
        usage::tell_of_restarts(&usage::of_secret(self, name)?, reply);
        Ok(())
    }

    pub(crate) fn drop_secret(&self, name: &str, if_exists: bool) -> Result<()> {
        if self.one::<StoredSecret>(name)?.is_none() {
            return if if_exists { Ok(()) } else { Err(missing(name)) };
        }
        usage::refuse(&usage::of_secret(self, name)?, "secret")?;
        self.wait(self.meta.delete::<StoredSecret>(&[json!(name)]))?;
        self.refresh_secrets()
    }
}

fn sql_label(name: &str) -> String {
    format!("sql of {name}")
}

/// Stored SQL under the current master key, if it was under another.
pub(crate) fn reseal_sql(
    key: &freshet_keys::MasterKey,
    name: &str,
    stored: &str,
) -> Result<Option<String>> {
    let Some(sealed) = stored.strip_prefix(SEALED) else { return Ok(None) };
    Ok(key.reseal(&sql_label(name), sealed)?.map(|it| format!("{SEALED}{it}")))
}

fn missing(name: &str) -> Error {
    Error::invalid(format!("no secret is stored as `{name}`")).because(Cause::Missing)
}
