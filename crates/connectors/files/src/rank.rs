//! A file's place among its table's files, as bytes that sort in the natural order of their names.
//!
//! A table with a key keeps a rank with each row, so it is made from no more of the name than
//! differs between files: what lies below the folder in which the table's `path` starts.

use std::path::Path;

use crate::names::{file_name, words};

/// Checkpoints hold these bytes, so they must never change for a name.
pub fn rank(root: &str, base: &str, key: &str) -> Box<[u8]> {
    let full = Path::new(root).join(key);
    let name = match full.strip_prefix(base).ok().and_then(Path::to_str) {
        Some("") => file_name(key),
        Some(below) => below,
        None => key,
    };
    let mut bytes = Vec::with_capacity(name.len() + 4);
    for (first, digits, word) in words(name.as_bytes()) {
        if first.is_ascii_digit() {
            bytes.push(first);
            bytes.extend(count(digits));
        }
        bytes.extend_from_slice(word);
    }
    // Of two names that differ only in leading zeros, that with more comes first.
    let numbers = name.split(|it: char| !it.is_ascii_digit()).filter(|it| !it.is_empty());
    let zeros = numbers.map(|it| it.len() - it.trim_start_matches('0').len());
    bytes.push(0);
    bytes.extend(zeros.flat_map(count).map(|it| !it));
    bytes.into()
}

/// A count that sorts by its value, in one byte unless it is absurd.
fn count(count: usize) -> impl Iterator<Item = u8> {
    std::iter::repeat_n(u8::MAX, count / 255).chain([(count % 255) as u8])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_sort_as_names_do() {
        let long = format!("a-1{}", "0".repeat(300));
        let sorted =
            ["a", "a-0", "a-02", "a-2", "a-2.gz", "a-9/z", "a-10", "a-100", &long, "a-b", "b"];
        assert!(sorted.map(|name| rank("", "", name)).is_sorted_by(|a, b| a < b));
    }

    #[test]
    fn a_rank_is_the_same_from_any_root() {
        let expected = b"p-0\x0212.json\0\xfd";
        assert_eq!(*rank("/a", "/a/in", "in/p-0012.json"), *expected);
        assert_eq!(*rank("/b", "/a/in", "/a/in/p-0012.json"), *expected);
        assert_eq!(*rank("/a", "/a/in/p-0012.json", "in/p-0012.json"), *expected);
        assert_eq!(*rank("", "in", "in/p-0012.json"), *expected);
    }
}
