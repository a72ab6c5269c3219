//! Which files a `path` means: a base, which is the part before the first wildcard, and a pattern
//! for what lies below it. The pattern is matched a name at a time, so that a scan enters only the
//! folders that could hold a match.

use freshet_core::{Error, Result};
use globset::{GlobBuilder, GlobMatcher};

use crate::names::is_hidden;

const MAX_SEGMENTS: usize = 60;

pub struct Selection {
    /// A file or a folder, as its storage names it in full.
    pub base: String,
    /// Whether there is a pattern. Without one, all that is below the base is meant.
    pub is_glob: bool,
    segments: Vec<Segment>,
}

enum Segment {
    /// `**`: any number of folders.
    Folders,
    Name {
        text: String,
        glob: Option<GlobMatcher>,
    },
}

/// The segments that the next name may match, as a set of bits. The bit past the last segment says
/// that the names so far are a whole match.
#[derive(Clone, Copy)]
pub struct Progress(u64);

/// Splits `path` before its first wildcard. A name that `exists` as it is spelled is no wildcard.
pub fn split(path: &str, exists: impl Fn(&str) -> Result<bool>) -> Result<(&str, &str)> {
    let mut start = 0;
    for name in path.split('/') {
        let end = start + name.len();
        if glob(name).is_some() && !exists(&path[..end])? {
            return Ok(path.split_at(start));
        }
        start = end + 1;
    }
    Ok((path, ""))
}

fn glob(name: &str) -> Option<GlobMatcher> {
    let wild = name.contains(['*', '?', '[', '{']);
    let built = wild.then(|| GlobBuilder::new(name).empty_alternates(true).build().ok())??;
    // Unlike `compile_matcher`, a set reports a pattern that is too large instead of panicking.
    globset::GlobSet::builder().add(built.clone()).build().ok()?;
    Some(built.compile_matcher())
}

impl Selection {
    pub fn new(base: String, pattern: &str) -> Result<Self> {
        let mut names: Vec<_> = pattern.split('/').filter(|it| !matches!(*it, "" | ".")).collect();
        if names.len() > MAX_SEGMENTS {
            return Err(Error::invalid(format!("a glob may be at most {MAX_SEGMENTS} names deep")));
        }
        if names.contains(&"..") {
            return Err(Error::invalid("`..` can't follow a wildcard"));
        }
        let is_glob = !names.is_empty();
        if !is_glob || pattern.ends_with('/') {
            names.push("**");
        }
        if names.last() == Some(&"**") {
            names.push("*");
        }
        let segments = names.into_iter().map(|name| match name {
            "**" => Segment::Folders,
            _ => Segment::Name { text: name.into(), glob: glob(name) },
        });
        Ok(Self { base, is_glob, segments: segments.collect() })
    }

    /// Whether only the base's own files can match.
    pub fn is_flat(&self) -> bool {
        self.segments.len() == 1
    }

    /// The progress at `relative`, a path below the base.
    pub fn follow(&self, relative: &str) -> Progress {
        let names = relative.split('/').filter(|name| !name.is_empty());
        names.fold(self.skip_folders(1), |progress, name| self.step(progress, name))
    }

    pub fn step(&self, from: Progress, name: &str) -> Progress {
        let mut next = 0;
        for (at, segment) in self.segments.iter().enumerate().filter(|it| from.0 >> it.0 & 1 == 1) {
            next |= match segment {
                Segment::Folders => u64::from(!is_hidden(name)) << at,
                Segment::Name { text, glob } => {
                    // A wildcard finds a hidden name only if it is itself spelled like one.
                    let visible = !is_hidden(name) || is_hidden(text);
                    let wild = visible && glob.as_ref().is_some_and(|it| it.is_match(name));
                    u64::from(wild || text == name) << (at + 1)
                }
            };
        }
        self.skip_folders(next)
    }

    fn skip_folders(&self, mut bits: u64) -> Progress {
        for (at, segment) in self.segments.iter().enumerate() {
            if matches!(segment, Segment::Folders) {
                bits |= (bits >> at & 1) << (at + 1);
            }
        }
        Progress(bits)
    }

    /// Whether a file at this place is selected.
    pub fn takes(&self, at: Progress) -> bool {
        at.0 >> self.segments.len() != 0
    }

    /// Whether a folder at this place could hold a selected file.
    pub fn enters(&self, at: Progress) -> bool {
        at.0 & ((1 << self.segments.len()) - 1) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_a_name_at_a_time() {
        for (pattern, path, expected) in [
            ("", "a/b/c.json", true),
            ("", "a/.cache/c.json", false),
            ("", "_SUCCESS", false),
            ("", "_day=1/c.json", true),
            ("*.json", "a.json", true),
            ("*.json", "a/b.json", false),
            ("*", "a.json.tmp", false),
            ("*.tmp", "a.tmp", true),
            (".*", ".a", true),
            ("**/*.json", "a.json", true),
            ("**/x/**/*.{csv,tsv}", "a/x/b/c/d.tsv", true),
            ("**/x/**", "a/y/d.csv", false),
            ("2024-*/", "2024-01/a/b.csv", true),
            ("a[1].json", "a[1].json", true),
            ("*/a[.json", "x/a[.json", true),
        ] {
            let selection = Selection::new(String::new(), pattern).unwrap();
            assert_eq!(selection.takes(selection.follow(path)), expected, "{pattern} {path}");
        }
    }

    #[test]
    fn a_scan_enters_only_folders_that_could_match() {
        let selection = Selection::new(String::new(), "a*/*.json").unwrap();
        let entered = ["", "ab", "b", "ab/c"].map(|it| selection.enters(selection.follow(it)));
        assert_eq!(entered, [true, true, false, false]);
    }

    #[test]
    fn an_existing_name_is_not_a_wildcard() {
        assert_eq!(split("d[1]/*.csv", |it| Ok(it == "d[1]")).unwrap(), ("d[1]/", "*.csv"));
        assert_eq!(split("d[1]/*.csv", |_| Ok(false)).unwrap(), ("", "d[1]/*.csv"));
    }
}
