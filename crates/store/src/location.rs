//! Reads what a user writes as a location. Only a `file:` URL is percent-encoded: in a path and
//! in an object's key, every character stands for itself.

use std::path::{Component, PathBuf};
use std::sync::Arc;

use freshet_core::{Error, Result};
use object_store::path::Path;
use url::Url;

const CONTAINER: &str = "container@account.dfs.core.windows.net";

/// What one client reaches.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Disk,
    /// Its scheme, in the usual spelling, and its name.
    Bucket(&'static str, Arc<str>),
}

#[derive(Debug)]
pub(crate) struct Location {
    pub place: Place,
    pub path: Path,
}

impl Location {
    pub fn parse(text: &str, working_dir: &std::path::Path) -> Result<Self> {
        let is_scheme = |scheme: &str| {
            !scheme.is_empty() && scheme.chars().all(|c| c.is_ascii_alphanumeric() || c == '+')
        };
        let Some((scheme, rest)) = text.split_once("://").filter(|it| is_scheme(it.0)) else {
            return Self::on_disk(working_dir.join(text));
        };
        match scheme.to_ascii_lowercase().as_str() {
            "file" => Self::on_disk(path_of_url(text)?),
            "s3" | "s3a" => Self::in_bucket("s3", rest),
            "gs" | "gcs" => Self::in_bucket("gs", rest),
            "abfs" | "abfss" | "wasb" | "wasbs" => Self::in_bucket("abfss", rest),
            other => Err(Error::invalid(format!("{other}:// locations are not supported"))
                .with_help(format!(
                    "use a path, or file:///…, s3://…, gs://… or abfss://{CONTAINER}/…"
                ))),
        }
    }

    fn in_bucket(scheme: &'static str, text: &str) -> Result<Self> {
        let (bucket, prefix) = text.split_once('/').unwrap_or((text, ""));
        let is_legal = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let is_name = |it: &str| it.starts_with(char::is_alphanumeric) && it.chars().all(is_legal);
        let (fits, wanted) = match (scheme, bucket.split_once('@')) {
            ("abfss", parts) => (parts.is_some_and(|it| is_name(it.0) && is_name(it.1)), CONTAINER),
            _ => (is_name(bucket), "the name of a bucket"),
        };
        if !fits {
            // The text isn't shown, since it may be `key:secret@bucket`.
            return Err(Error::invalid(format!("{scheme}:// must be followed by {wanted}"))
                .with_help("a bucket's name has only letters, digits, `-`, `.` and `_`"));
        }
        let bucket = bucket.replace(".blob.core.windows.net", ".dfs.core.windows.net");
        let path = Path::parse(prefix).map_err(Error::invalid)?;
        Ok(Self { place: Place::Bucket(scheme, bucket.into()), path })
    }

    fn on_disk(path: PathBuf) -> Result<Self> {
        let mut plain = PathBuf::new();
        for component in std::path::absolute(path)?.components() {
            if component == Component::ParentDir {
                // The parent of a link is that of its target.
                if plain.is_symlink() {
                    plain = plain.canonicalize()?;
                }
                plain.pop();
            } else {
                plain.push(component);
            }
        }
        let text = plain
            .to_str()
            .ok_or_else(|| Error::invalid(format!("{} is not valid UTF-8", plain.display())))?;
        Ok(Self { place: Place::Disk, path: Path::parse(text).map_err(Error::invalid)? })
    }
}

fn path_of_url(text: &str) -> Result<PathBuf> {
    // A file has no query and no fragment, so these marks can only be part of its name.
    let escaped = text.replace('#', "%23").replace('?', "%3F");
    Url::parse(&escaped).ok().and_then(|url| url.to_file_path().ok()).ok_or_else(|| {
        Error::invalid(format!("{text} is not a file on this machine"))
            .with_help("write file:///absolute/path, with three slashes, or a plain path")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Location> {
        Location::parse(text, "/home/me".as_ref())
    }

    #[test]
    fn only_file_urls_are_decoded() {
        for (text, path) in [
            ("a b/./c%20#é/", "home/me/a b/c%20#é"),
            ("../x//y", "home/x/y"),
            ("file:///a%20b/c#d?e", "a b/c#d?e"),
            ("s3://bucket/a%20b/c#d/", "a%20b/c#d"),
            ("s3://bucket", ""),
            ("wasbs://c@a.blob.core.windows.net/x", "x"),
        ] {
            assert_eq!(parse(text).unwrap().path.as_ref(), path);
        }
    }

    #[test]
    fn what_cannot_be_opened_is_refused_without_an_echo_of_secrets() {
        let refusal = |text| parse(text).unwrap_err().to_string();
        assert_eq!(refusal("hdfs://host"), "hdfs:// locations are not supported");
        assert!(refusal("file://host/x").contains("not a file on this machine"));
        assert!(refusal("s3://bucket/a/../b").contains(".."));
        assert!(!refusal("s3://key:hunter2@bucket/x").contains("hunter2"));
    }
}
