//! The files of a table as they are now, and what to say when there are none.

use std::collections::HashSet;
use std::sync::Arc;

use freshet_core::source::Partition;
use freshet_core::{Error, Result, did_you_mean};
use freshet_formats::Format;
use parking_lot::Mutex;

use crate::names::{Admission, extension, natural_order};
use crate::selection::Selection;
use crate::storage::Storage;

const MAX_FILES: usize = 2_000_000;
const MAX_WARNINGS: usize = 16;

/// A table's `path`, in its storage.
pub struct Place {
    pub path: String,
    pub storage: Arc<dyn Storage>,
    pub selection: Selection,
    /// The extensions of the files that were left out.
    warned: Mutex<HashSet<String>>,
}

impl Place {
    pub fn new(storage: Arc<dyn Storage>, path: &str) -> Result<Self> {
        let selection = storage.select(path)?;
        Ok(Self { path: path.into(), storage, selection, warned: Mutex::default() })
    }

    /// Every file that the path finds, in order. Unless more `may_come`, finding nothing is an
    /// error, except in a folder that exists.
    pub fn find(&self, may_come: bool) -> Result<Vec<Partition>> {
        let mut files = Vec::new();
        let exists = self.storage.scan(&self.selection, &mut |file| {
            files.push(file);
            self.check_count(files.len())
        })?;
        if files.is_empty() && !may_come && (!exists || self.selection.is_glob) {
            let is_relative = !self.path.trim_start_matches("file://").starts_with('/');
            let local = self.storage.as_local().filter(|_| is_relative);
            let within = local.map(|it| format!(" in {}", it.root.display())).unwrap_or_default();
            let error = Error::invalid(format!("no file matches `{}`{within}", self.path));
            let start = "a relative path starts in the working directory or, on a server, in `files` of its data directory";
            return Err(error.or_help(self.near_miss(exists).or(local.map(|_| start.into()))));
        }
        files.sort_unstable_by(|a, b| natural_order(&a.key, &b.key));
        Ok(files)
    }

    pub fn check_count(&self, files: usize) -> Result<()> {
        if files <= MAX_FILES {
            return Ok(());
        }
        Err(Error::failed(format!("`{}` holds more than {MAX_FILES} files", self.path))
            .with_help("narrow the path, or move away the files that have been read"))
    }

    /// Those of the `found` files that belong to the table.
    pub fn admitted(
        &self,
        mut found: Vec<Partition>,
        admission: &Admission,
        may_come: bool,
    ) -> Result<Vec<Partition>> {
        let other_data = |it: &&Partition| Format::of_path(&it.key).is_some();
        if !may_come
            && !found.iter().any(|it| admission.admits(&it.key))
            && let Some(other) = found.iter().find(other_data)
        {
            let (path, format) = (&self.path, admission.format);
            return Err(Error::invalid(format!("`{path}` holds no {format} file"))
                .with_help(format!("it holds `{}`; is the table's `format` right?", other.key)));
        }
        found.retain(|file| self.admits(admission, &file.key));
        Ok(found)
    }

    /// Warns of the first file of each kind that is left out.
    pub fn admits(&self, admission: &Admission, key: &str) -> bool {
        let admitted = admission.admits(key);
        if !admitted {
            let mut warned = self.warned.lock();
            if warned.len() < MAX_WARNINGS && warned.insert(extension(key)) {
                let format = admission.format;
                tracing::warn!(
                    "leaving out {key} and files like it, whose names don't say {format}"
                );
            }
        }
        admitted
    }

    fn near_miss(&self, base_exists: bool) -> Option<String> {
        let base = self.selection.base.as_str();
        if base_exists {
            let mut names = self.storage.names_in(base);
            names.sort_by(|a, b| natural_order(a, b));
            let more = if names.len() > 5 { " and more" } else { "" };
            names.truncate(5);
            return (!names.is_empty()).then(|| {
                let names = names.join(", ");
                format!("the folder holds {names}{more}; only `**` reaches into subfolders")
            });
        }
        let mut missing = base;
        while !missing.is_empty() {
            let (folder, name) = missing.rsplit_once('/').unwrap_or(("", missing));
            let names = self.storage.names_in(folder);
            if !names.is_empty() {
                return did_you_mean(name, names.iter().filter(|it| *it != name));
            }
            missing = folder;
        }
        None
    }
}

/// The one format that the names of `files` speak of.
pub fn format_of(path: &str, files: &[Partition]) -> Result<Format> {
    let mut named = files.iter().filter_map(|it| Some((Format::of_path(&it.key)?, &it.key)));
    let help = "declare the table with `format = 'json'`, `'csv'` or `'parquet'`";
    let Some((format, first)) = named.next() else {
        let why = match files.first() {
            Some(file) => format!("the name `{}` doesn't say", file.key),
            None => "it holds no file".to_owned(),
        };
        let error = Error::invalid(format!("the format of `{path}` is unknown, since {why}"));
        return Err(error.with_help(help));
    };
    match named.find(|(other, _)| *other != format) {
        None => Ok(format),
        Some((_, second)) => Err(Error::invalid(format!(
            "`{path}` holds files of several formats, such as `{first}` and `{second}`"
        ))
        .with_help(format!("narrow the path with a glob, or {help}"))),
    }
}
