//! What a file's name says: whether it is data, of which format, and where it sorts.

use std::cmp::Ordering;

use freshet_formats::Format;

/// The marks of a file that is still being written, and will be renamed once it is whole.
const UNFINISHED: [&str; 6] = [".tmp", ".part", ".partial", ".crdownload", ".inprogress", "~"];
const COMPRESSED: [&str; 4] = [".gz", ".gzip", ".zst", ".zstd"];
const NOTES: [&str; 4] = ["readme", "license", "licence", "notice"];
const NEVER_READ: [&str; 29] = [
    "arrow", "bak", "crc", "db", "docx", "feather", "gif", "htm", "html", "ipynb", "jpeg", "jpg",
    "lock", "md", "md5", "orc", "orig", "pdf", "png", "py", "sh", "sha256", "sql", "toml", "xls",
    "xlsx", "xml", "yaml", "yml",
];

/// Whether folders and wildcards pass over this name. Hadoop's `_` marks bookkeeping, except in a
/// partition's folder such as `_day=1`.
pub fn is_hidden(name: &str) -> bool {
    name.starts_with('.')
        || (name.starts_with('_') && !name.contains('='))
        || name == "lost+found"
        || UNFINISHED.iter().any(|mark| name.ends_with(mark))
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The extension in lower case, under any compression; empty if there is none.
pub fn extension(path: &str) -> String {
    let name = file_name(path).to_lowercase();
    let plain = COMPRESSED.iter().find_map(|it| name.strip_suffix(it)).unwrap_or(&name);
    plain.rsplit_once('.').map_or("", |(_, extension)| extension).to_owned()
}

/// Decides which of the files that a path finds belong to its table.
#[derive(Clone)]
pub struct Admission {
    pub format: Format,
    /// The format was stated, by the option or by the path, rather than guessed from the files.
    pub stated: bool,
    /// The last name of the table's path.
    pub asked_for: String,
}

impl Admission {
    pub fn admits(&self, key: &str) -> bool {
        let format = Format::of_path(key);
        if format == Some(self.format.carrier()) || file_name(key) == self.asked_for {
            return true;
        }
        let own = extension(key);
        if !own.is_empty() && own == extension(&self.asked_for) {
            return true;
        }
        let name = file_name(key).to_lowercase();
        let is_note = name.split('.').next().is_some_and(|stem| NOTES.contains(&stem));
        self.stated && format.is_none() && !is_note && !NEVER_READ.contains(&own.as_str())
    }
}

/// Orders names as people do, with `part-2` before `part-10`.
pub fn natural_order(a: &str, b: &str) -> Ordering {
    let (a, b) = (a.as_bytes(), b.as_bytes());
    // Names in one table mostly share a long beginning. The number that straddles its end counts.
    let same = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let from = a[..same].iter().rposition(|it| !it.is_ascii_digit()).map_or(0, |at| at + 1);
    words(&a[from..]).cmp(words(&b[from..])).then_with(|| a.cmp(b))
}

/// Each number, or other byte, as something that sorts in its place.
pub fn words(name: &[u8]) -> impl Iterator<Item = (u8, usize, &[u8])> {
    name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()).map(|word| {
        let digits = &word[word.iter().take_while(|it| **it == b'0').count()..];
        if word[0].is_ascii_digit() { (b'0', digits.len(), digits) } else { (word[0], 0, word) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_sort_by_value() {
        let sorted = ["a-02", "a-2", "a-2.gz", "a-9/z", "a-10", "a-19", "a-100", "a-b", "b"];
        let mut names = sorted;
        names.reverse();
        names.sort_by(|a, b| natural_order(a, b));
        assert_eq!(names, sorted);
    }

    #[test]
    fn a_file_of_another_kind_is_read_only_when_asked_for() {
        let admits = |stated, asked_for: &str, key| {
            Admission { format: Format::Json, stated, asked_for: asked_for.into() }.admits(key)
        };
        for key in ["d/a.csv.gz", "d/README.txt", "d/a.json.crc", "d/a.md"] {
            assert!(!admits(true, "d", key), "{key}");
        }
        for key in ["d/part-0", "d/app.log"] {
            assert!(admits(true, "d", key) && !admits(false, "d", key), "{key}");
        }
        assert!(admits(false, "d", "d/a.jsonl.zst"));
        assert!(admits(true, "*.csv", "d/a.csv") && admits(true, "README", "README"));
    }
}
