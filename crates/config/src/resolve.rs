//! From what was written to what is in force, and to what may be shown of it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use freshet_core::options::{Names, Period, Size, coerce};
use freshet_core::{Error, Result, Secret, Secrets};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::layers::{Assignment, DEFAULT};
use crate::{Entry, Settings, keys};

type Written = BTreeMap<String, Assignment>;

/// The locations that lie in the data directory unless they are set.
const IN_DATA_DIR: [(&str, &str); 3] =
    [("checkpoint-url", "checkpoints"), ("lake.warehouse", "lake"), ("logs.url", "logs")];
const MIN_MEMORY: Size = Size::mib(1);

pub fn settings(written: &Written, working_dir: &Path, environment: &Secrets) -> Result<Settings> {
    let mut tree = json!({ "connections": {} });
    for (section, _) in keys::known().iter().filter_map(|it| it.rsplit_once('.')) {
        *slot(&mut tree, section) =
            slot(&mut tree, section).as_object().cloned().unwrap_or_default().into();
    }
    for Assignment { key, value, origin, .. } in written.values() {
        if let Some((name, option)) = keys::connection_option(key) {
            if !written.contains_key(&format!("connections.{name}.type")) {
                return Err(Error::invalid(format!(
                    "{origin}: the connection `{name}` has no type"
                ))
                .with_help(format!("set `connections.{name}.type`")));
            }
            tree["connections"][name][option] = value.clone();
        } else {
            let resolved = resolve(key, value, working_dir, environment);
            *slot(&mut tree, key) =
                resolved.map_err(|it| it.context(format!("{origin}: `{key}`")))?;
        }
    }
    let data_dir = PathBuf::from(tree["data-dir"].as_str().unwrap_or_default());
    for (key, folder) in IN_DATA_DIR.iter().filter(|(key, _)| !written.contains_key(*key)) {
        *slot(&mut tree, key) = data_dir.join(folder).to_string_lossy().into();
    }
    serde_path_to_error::deserialize(tree).map_err(|error| {
        let key = error.path().to_string();
        let origin = written.get(&key).map_or(DEFAULT, |it| &it.origin);
        Error::invalid(format!("{origin}: `{key}`: the value is out of range"))
    })
}

fn slot<'a>(tree: &'a mut Value, key: &str) -> &'a mut Value {
    key.split('.').fold(tree, |node, name| &mut node[name])
}

fn resolve(key: &str, written: &Value, working_dir: &Path, environment: &Secrets) -> Result<Value> {
    let schema = keys::describe(key);
    if schema["x-structured"] == true {
        let value = written.as_str().map_or(Ok(written.clone()), serde_json::from_str).ok();
        let value = value.filter(|it| it.is_array() || it.is_object());
        return value.ok_or_else(|| Error::invalid("it is not a list or a table, or one in JSON"));
    } else if schema["items"].is_object() {
        let Names(items) = Names::deserialize(written)
            .map_err(|_| Error::invalid("it is not a list of texts, or a text with commas"))?;
        let item = |it: &String| match environment.expand(it)? {
            path if keys::is_path(key) => absolute(&path, working_dir, environment),
            text => Ok(text.into()),
        };
        return items.iter().map(item).collect();
    }
    let template = written.as_str().filter(|_| !keys::is_secret(key));
    let value = match template.map(|text| environment.expand(text)).transpose()? {
        Some(text) if schema["enum"].is_array() => text.to_lowercase().into(),
        Some(text) => text.into(),
        None => written.clone(),
    };
    let value = coerce(value, schema);
    if let Some(wanted) = wanted_instead(&value, schema) {
        return Err(Error::invalid(format!("`{}` is not {wanted}", show(key, written))));
    }
    let is_location = IN_DATA_DIR.iter().any(|(it, _)| *it == key);
    match value.as_str() {
        Some(url) if url.contains("://") && key == "data-dir" => {
            Err(Error::invalid("the data directory must be a local folder")
                .with_help("`checkpoint-url` and `lake.warehouse` may be URLs"))
        }
        Some(path) if keys::is_path(key) || (is_location && !path.contains("://")) => {
            absolute(path, working_dir, environment)
        }
        _ => Ok(value),
    }
}

/// What `schema` asks for, if `value` isn't that.
fn wanted_instead(value: &Value, schema: &Value) -> Option<String> {
    let text = value.as_str().unwrap_or_default();
    let is = |name: &str| schema["type"] == name || schema["type"][0] == name;
    let (fits, wanted) = if let Some(choices) = schema["enum"].as_array() {
        let names: Vec<_> = choices.iter().filter_map(Value::as_str).collect();
        (names.contains(&text), format!("one of {}", names.join(", ")))
    } else if schema["x-unit"] == "duration" {
        let fits = text
            .parse::<Period>()
            .is_ok_and(|it| !it.0.is_zero() || schema["x-may-be-zero"] == true);
        (fits, "a duration above zero, like 10s".into())
    } else if schema["x-unit"] == "size" {
        let fits = text
            .parse::<Size>()
            .is_ok_and(|it| it >= MIN_MEMORY || (it.0 == 0 && schema["x-may-be-zero"] == true));
        (fits, format!("a size of at least {MIN_MEMORY}, like 512MiB"))
    } else if is("integer") {
        let least = schema["minimum"].as_i64().unwrap_or_default();
        let most = schema["maximum"].as_i64().unwrap_or(i32::MAX.into());
        let fits = value.as_i64().is_some_and(|it| (least..=most).contains(&it));
        (fits, format!("a whole number from {least} to {most}"))
    } else if is("boolean") {
        (value.is_boolean(), "true or false".into())
    } else if schema["format"] == "ip" {
        (text.parse::<IpAddr>().is_ok(), "an IP address, like 127.0.0.1".into())
    } else {
        (!text.is_empty(), "a path, a URL or a name".into())
    };
    (!fits).then_some(wanted)
}

fn absolute(path: &str, working_dir: &Path, environment: &Secrets) -> Result<Value> {
    let path = match (Path::new(path).strip_prefix("~"), environment.get("HOME")) {
        (Ok(rest), Some(home)) => working_dir.join(home).join(rest),
        _ => working_dir.join(path),
    };
    let path: PathBuf = path.components().collect();
    let text = path.to_str().map(Value::from);
    text.ok_or_else(|| Error::invalid(format!("the path {} is not UTF-8", path.display())))
}

pub fn entries(written: &Written, settings: &Settings) -> Vec<Entry> {
    let data_dir = settings.data_dir.to_string_lossy();
    let entry = |key: &String| {
        let resolved = match key.as_str() {
            "data-dir" => Some(&*data_dir),
            "checkpoint-url" => Some(settings.checkpoint_url.as_str()),
            "lake.warehouse" => Some(settings.lake.warehouse.as_str()),
            "logs.url" => Some(settings.logs.url.as_str()),
            "streams.tier-url" => settings.streams.tier_url.as_deref(),
            _ => None,
        };
        let assignment = written.get(key);
        let value = match (assignment.map(|it| show(key, &it.value)), resolved) {
            (Some(template), _) if template.contains("${") => template,
            (_, Some(location)) => without_credentials(location),
            (shown, None) => shown.unwrap_or_default(),
        };
        Entry {
            key: key.clone(),
            value,
            origin: assignment.map_or(DEFAULT, |it| &it.origin).into(),
        }
    };
    let connections = written.keys().filter(|key| keys::connection_option(key).is_some());
    keys::known().iter().chain(connections).map(entry).collect()
}

/// A value as it was written, less its literal secrets.
fn show(key: &str, value: &Value) -> String {
    let option = keys::connection_option(key).map(|(_, option)| option);
    let is_secret = option.map_or(keys::is_secret(key), Secret::is_named_by);
    match value {
        Value::String(text) if is_secret => Secret::new(text).to_string(),
        _ if is_secret => Secret::HIDDEN.into(),
        // A pod's variables may hold credentials.
        _ if key.ends_with(".env") && option.is_none() => "[…]".into(),
        Value::Array(_) | Value::Object(_) if keys::describe(key)["x-structured"] == true => {
            value.to_string()
        }
        Value::Array(items) if option.is_none() => {
            Vec::from_iter(items.iter().map(|it| show(key, it))).join(", ")
        }
        Value::String(text) => without_credentials(text),
        Value::Array(_) => "[…]".into(),
        Value::Object(_) => "{…}".into(),
        scalar => scalar.to_string(),
    }
}

/// Hides what a URL holds before its host and after its path.
fn without_credentials(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://") else {
        return text.to_owned();
    };
    let (user, rest) = match rest.rsplit_once('@') {
        Some((user, rest)) if scheme != "file" => (format!("{}@", Secret::new(user)), rest),
        _ => (String::new(), rest),
    };
    match rest.split_once('?') {
        Some((place, query)) => format!("{scheme}://{user}{place}?{}", Secret::new(query)),
        None => format!("{scheme}://{user}{rest}"),
    }
}
