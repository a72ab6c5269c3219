//! Turns each layer into assignments to known keys, lowest layer first.

use std::path::PathBuf;

use freshet_core::{Error, Result};
use serde_json::Value;

use crate::settings::{fixed_defaults, machine_defaults};
use crate::{files, keys};

pub const DEFAULT: &str = "default";
const ENVIRONMENT_PREFIX: &str = "FRESHET__";

/// What the command line and the environment say, from the lowest layer to the highest.
#[derive(Clone, Default)]
pub struct Layers {
    pub config_dir: Option<PathBuf>,
    pub config: Option<PathBuf>,
    /// All the variables: those named `FRESHET__…` are settings, and any may be a `${NAME}`.
    pub environment: Vec<(String, String)>,
    /// Each `--set key=value`.
    pub set: Vec<String>,
    /// Flags that stand for a setting: the flag's name, the key and the value.
    pub flags: Vec<(String, String, String)>,
    /// What relative paths start from.
    pub working_dir: PathBuf,
}

/// A value as it was written, with its `${NAME}`s in place.
#[derive(Clone)]
pub struct Assignment {
    pub key: String,
    pub value: Value,
    pub origin: String,
    pub by_flag: bool,
}

impl Assignment {
    pub fn new(key: &str, value: impl Into<Value>, origin: &str) -> Self {
        Self { key: key.into(), value: value.into(), origin: origin.into(), by_flag: false }
    }

    fn checked(key: &str, value: impl Into<Value>, origin: &str) -> Result<Self> {
        let key = keys::canonical(key).map_err(|error| error.context(origin))?;
        Ok(Self::new(&key, value, origin))
    }
}

impl Layers {
    pub(crate) fn assignments(&self) -> Result<Vec<Assignment>> {
        let defaults = fixed_defaults().into_iter().chain(machine_defaults());
        let mut all: Vec<_> = defaults.map(|(key, it)| Assignment::new(key, it, DEFAULT)).collect();

        let listed = self.config_dir.as_ref().map(|dir| files::list(&self.working_dir, dir));
        for path in listed.transpose()?.iter().flatten().chain(&self.config) {
            let origin = path.display().to_string();
            let table = files::read(&self.working_dir.join(path));
            for (key, value) in table.map_err(|error| error.context(&origin))? {
                flatten(&key, value, &origin, &mut all)?;
            }
        }
        for (name, value) in &self.environment {
            if let Some(key) = key_of_variable(name) {
                all.push(Assignment::checked(&key, value.as_str(), &format!("${name}"))?);
            }
        }
        for pair in &self.set {
            let (key, value) = pair.split_once('=').ok_or_else(|| not_a_pair(pair))?;
            all.push(Assignment::checked(key.trim(), value, "--set")?);
        }
        for (flag, key, value) in &self.flags {
            let origin = format!("--{}", flag.trim_start_matches('-'));
            all.push(Assignment {
                by_flag: true,
                ..Assignment::checked(key, value.as_str(), &origin)?
            });
        }
        Ok(all)
    }
}

fn flatten(key: &str, value: Value, origin: &str, all: &mut Vec<Assignment>) -> Result<()> {
    let is_setting = keys::canonical(key).is_ok();
    match value {
        // YAML's way of leaving a key or a section empty.
        Value::Null if is_setting || keys::is_section(key) => {}
        Value::Object(table) if !is_setting && (keys::is_section(key) || !table.is_empty()) => {
            for (inner, value) in table {
                flatten(&format!("{key}.{inner}"), value, origin, all)?;
            }
        }
        value => all.push(Assignment::checked(key, value, origin)?),
    }
    Ok(())
}

/// `FRESHET__PIPELINE__MAX_MEMORY` is `pipeline.max-memory`. A connection's name is a SQL name, and
/// keeps its underscores.
fn key_of_variable(name: &str) -> Option<String> {
    let key = name.strip_prefix(ENVIRONMENT_PREFIX)?.to_lowercase().replace("__", ".");
    Some(if key.starts_with("connections.") { key } else { key.replace('_', "-") })
}

/// Shows only what could be the key, since the rest may be a secret.
fn not_a_pair(text: &str) -> Error {
    let in_key = |it: char| it.is_ascii_alphanumeric() || "._-".contains(it);
    let key = text.split(|it| !in_key(it)).next().unwrap_or_default();
    Error::invalid(format!("--set: `{key}` is not followed by `=` and a value"))
        .with_help("write `--set key=value`")
}
