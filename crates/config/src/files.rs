//! Reads settings files. A parser's own message may quote the line that it stumbled on, secrets and
//! all, so errors here give the position and the cause only.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use figment::providers::{Format as _, Toml, Yaml};
use freshet_core::options::{Options, Size};
use freshet_core::{Error, Result};
use serde_json::Value;

const MAX_FILE: Size = Size::mib(1);

#[derive(Clone, Copy)]
enum Syntax {
    Toml,
    Yaml,
    Json,
}

impl Syntax {
    fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_lowercase().as_str() {
            "toml" => Some(Self::Toml),
            "yaml" | "yml" => Some(Self::Yaml),
            "json" => Some(Self::Json),
            _ => None,
        }
    }

    fn parse(self, text: &str) -> Result<Value, String> {
        match self {
            Self::Toml => Toml::from_str(text).map_err(|error| {
                let before = error.span().and_then(|at| text.get(..at.start)).unwrap_or_default();
                let line = before.matches('\n').count() + 1;
                format!("not valid TOML at line {line}: {}", error.message().replace('\n', "; "))
            }),
            Self::Yaml => Yaml::from_str(text).map_err(|error| {
                let line = error.location().map_or(1, |at| at.line());
                let message = error.to_string();
                let cause = message.split(['"', '`']).next().unwrap_or_default();
                let cause = cause.split(" at line ").next().unwrap_or_default();
                format!("not valid YAML at line {line}: {}", cause.trim_end())
            }),
            Self::Json => serde_json::from_str(text).map_err(|it| format!("not valid JSON: {it}")),
        }
    }
}

/// The settings files in `dir`, in alphabetical order. Hidden files, backups and notes are passed
/// over.
pub fn list(working_dir: &Path, dir: &Path) -> Result<Vec<PathBuf>> {
    let unreadable = |error| Error::invalid(error).context(dir.display());
    let mut files = Vec::new();
    for entry in fs::read_dir(working_dir.join(dir)).map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        if !hidden && Syntax::of(&entry.path()).is_some() {
            files.push(dir.join(entry.file_name()));
        }
    }
    files.sort();
    Ok(files)
}

pub fn read(path: &Path) -> Result<Options> {
    let file = File::open(path).map_err(Error::invalid)?;
    let syntax = Syntax::of(path).ok_or_else(|| {
        Error::invalid("the name doesn't say what kind of settings file this is")
            .with_help("end it in .toml, .yaml or .json")
    })?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE.0 + 1).read_to_end(&mut bytes).map_err(Error::invalid)?;
    if bytes.len() > MAX_FILE.bytes() {
        return Err(Error::invalid(format!("a settings file may hold at most {MAX_FILE}")));
    }
    let text = str::from_utf8(&bytes).map_err(Error::invalid)?.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Ok(Options::new());
    }
    match syntax.parse(text).map_err(Error::invalid)? {
        Value::Object(table) => Ok(table),
        Value::Null => Ok(Options::new()),
        _ => Err(Error::invalid("a settings file must hold keys and their values")),
    }
}
