//! Which keys exist, how each may be spelled, and who may set it.

use std::sync::LazyLock;

use freshet_core::options::schema_of;
use freshet_core::{Error, Result, did_you_mean};
use schemars::Schema;
use schemars::transform::{RecursiveTransform, Transform};
use serde_json::Value;

use crate::settings::{Settings, fixed_defaults};

const CHECKPOINT_INTERVAL: &str = "default-checkpoint-interval";
/// A script's `SET` may change all other keys of their sections.
const SERVER_WIDE: [&str; 6] = [
    "pipeline.kept-versions",
    "query.history-size",
    "query.max-concurrent",
    "query.max-concurrent-per-user",
    "query.max-memory-per-query",
    "query.queue-timeout",
];

pub fn schema() -> &'static Schema {
    static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
        let mut schema = schema_of::<Settings>();
        RecursiveTransform(|it: &mut Schema| _ = it.remove("required")).transform(&mut schema);
        for (key, default) in fixed_defaults() {
            if let Some(leaf) = schema.pointer_mut(&pointer(key)) {
                leaf["default"] = default;
            }
        }
        schema
    });
    &SCHEMA
}

/// The part of the schema that describes a known key.
pub fn describe(key: &str) -> &'static Value {
    schema().pointer(&pointer(key)).unwrap_or(&Value::Null)
}

fn pointer(key: &str) -> String {
    format!("/properties/{}", key.replace('.', "/properties/"))
}

/// Every key but those of connections.
pub fn known() -> &'static [String] {
    fn leaves(prefix: &str, section: &Value) -> Vec<String> {
        let all = section["properties"].as_object().into_iter().flatten();
        all.flat_map(|(name, it)| match it["type"] == "object" {
            true => leaves(&format!("{prefix}{name}."), it),
            false => vec![format!("{prefix}{name}")],
        })
        .collect()
    }

    static KNOWN: LazyLock<Vec<String>> = LazyLock::new(|| leaves("", schema().as_value()));
    &KNOWN
}

/// Whether `key` names a table of settings rather than one setting.
pub fn is_section(key: &str) -> bool {
    describe(key)["type"] == "object"
}

/// Whether a known key holds a credential, which stays as it was written until it is used.
pub fn is_secret(key: &str) -> bool {
    describe(key)["writeOnly"] == true
}

/// Whether a known key holds local paths.
pub fn is_path(key: &str) -> bool {
    ["-file", "dir", ".roots"].iter().any(|it| key.ends_with(it))
}

/// The name and the option in `connections.<name>.<option>`.
pub fn connection_option(key: &str) -> Option<(&str, &str)> {
    let (name, option) = key.strip_prefix("connections.")?.split_once('.')?;
    (!name.is_empty() && !option.is_empty()).then_some((name, option))
}

/// The one spelling of a key, or why there is no such setting.
pub fn canonical(key: &str) -> Result<String> {
    if let Some((name, option)) = connection_option(key) {
        return Ok(format!("connections.{name}.{}", option.replace('-', "_")));
    }
    if known().iter().any(|it| it == key) {
        return Ok(key.to_owned());
    }
    let section = key.split('.').next().unwrap_or(key);
    if section == "connections" {
        return Err(Error::invalid(format!("`{key}` is not an option of a connection"))
            .with_help("write `connections.<name>.<option>`, like `connections.raw.type`"));
    }
    if is_section(key) {
        let inner = known().iter().filter(|it| it.starts_with(&format!("{key}.")));
        return Err(Error::invalid(format!("`{key}` is a section, not a setting"))
            .with_help(format!("it holds {}", inner.cloned().collect::<Vec<_>>().join(", "))));
    }
    Err(Error::invalid(format!("unknown setting `{key}`")).with_help(nearest(key)))
}

fn nearest(key: &str) -> String {
    let leaf = |key: &str| key.rsplit('.').next().unwrap_or(key).replace('_', "-");
    let in_another_section = known().iter().find(|it| it.ends_with(&leaf(key)) && key.len() > 4);
    did_you_mean(key, known().iter().filter(|it| leaf(it) == leaf(key)))
        .or_else(|| in_another_section.map(|it| format!("did you mean `{it}`?")))
        .or_else(|| did_you_mean(key, known()))
        .unwrap_or_else(|| "`freshet config show` lists the settings".into())
}

/// The keys that a script's `SET` means. Its section may be left out, so `max_memory` is both a
/// pipeline's and a query's.
pub fn in_script(typed: &str) -> Result<Vec<&'static str>> {
    let key = typed.to_lowercase().replace('_', "-");
    let short = |key: &'static str| match key.split_once('.') {
        _ if SERVER_WIDE.contains(&key) => None,
        Some(("pipeline" | "query", leaf)) => Some(leaf),
        _ => (key == CHECKPOINT_INTERVAL).then_some("checkpoint-interval"),
    };
    let settable = || known().iter().filter_map(|it| Some((it.as_str(), short(it)?)));
    let meant = settable().filter(|(full, short)| key == *full || key == *short);
    let meant: Vec<_> = meant.map(|(full, _)| full).collect();
    if !meant.is_empty() {
        return Ok(meant);
    }
    match canonical(&key) {
        Ok(key) => Err(Error::invalid(format!("`{key}` can't be set in a script")).with_help(
            format!("pass `--set {key}=…`, or put it in the file that `--config` names"),
        )),
        Err(error) if key.contains('.') => Err(error),
        Err(_) => {
            let mut names: Vec<_> = settable().map(|(_, short)| short.replace('-', "_")).collect();
            names.sort();
            names.dedup();
            let all = format!("a script may set {}", names.join(", "));
            Err(Error::invalid(format!("unknown setting `{typed}`"))
                .with_help(did_you_mean(typed, &names).unwrap_or(all)))
        }
    }
}
