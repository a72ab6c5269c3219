//! Copies of folders that are being written to, made of hard links.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use freshet_core::Error;
use itertools::Itertools;
use walkdir::WalkDir;

pub(super) fn unless_gone(error: io::Error) -> io::Result<()> {
    if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

fn is_unfinished(path: &Path) -> bool {
    path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b".staged#"))
}

/// Gives whether all that it found was still there to be linked. At the top, a link to a folder stands
/// for that folder, which may be on another volume.
pub(super) fn link(from: &Path, to: &Path, except: &[PathBuf], is_top: bool) -> io::Result<bool> {
    fs::create_dir_all(to)?;
    let mut has_all = true;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (path, own) = (entry.path(), to.join(entry.file_name()));
        let linked = match entry.file_type()?.is_dir() || (is_top && path.is_dir()) {
            _ if except.contains(&path) || is_unfinished(&path) => continue,
            true => link(&path, &own, except, false),
            false => link_file(&path, &own).map(|()| true),
        };
        has_all &= linked
            .or_else(|it| unless_gone(it).map(|()| false))
            .map_err(|it| Error::failed(it).context(path.display()))?;
    }
    Ok(has_all)
}

fn link_file(from: &Path, to: &Path) -> io::Result<()> {
    fs::hard_link(from, to).or_else(|error| match error.kind() {
        ErrorKind::CrossesDevices => fs::copy(from, to).map(drop),
        _ => Err(error),
    })
}

/// Replaces `to`, and gives whether no file went meanwhile. If one did, the file that stands for it may
/// have come to a folder that was linked already, and the copy has neither.
pub(super) fn link_whole(from: &Path, to: &Path) -> io::Result<bool> {
    fs::remove_dir_all(to).or_else(unless_gone)?;
    let mut before = match files_in(from) {
        Ok(files) => files,
        Err(error) => return unless_gone(error).map(|()| false),
    };
    before.retain(|it| !is_unfinished(it));
    let is_linked = |file: &PathBuf| file.strip_prefix(from).is_ok_and(|it| to.join(it).exists());
    Ok(link(from, to, &[], false)? && before.iter().all(is_linked))
}

/// All that isn't a folder, at any depth.
pub(super) fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let all = WalkDir::new(folder).min_depth(1).into_iter();
    let files = all.filter_ok(|it| !it.file_type().is_dir());
    files.map(|it| Ok(it?.into_path())).collect()
}

/// Each folder after what it holds.
pub(super) fn sync_all(folder: &Path) -> io::Result<()> {
    let all = WalkDir::new(folder).contents_first(true).into_iter();
    all.filter_ok(|it| !it.path_is_symlink())
        .try_for_each(|it| fs::File::open(it?.path())?.sync_all())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARCELS: usize = 200;

    fn numbers(folder: &Path) -> Vec<usize> {
        let names = fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name());
        names.map(|it| it.to_str().unwrap().parse().unwrap()).collect()
    }

    #[test]
    fn a_whole_copy_has_each_parcel_or_a_mark_past_it() {
        let top = tempfile::tempdir().unwrap();
        let (from, to) = (top.path().join("from"), top.path().join("to"));
        let file = |folder: &str, number: usize| from.join(folder).join(number.to_string());
        for folder in ["parcels", "sent"] {
            fs::create_dir_all(from.join(folder)).unwrap();
        }
        (0..PARCELS).for_each(|it| fs::write(file("parcels", it), "").unwrap());
        fs::write(from.join("sent/.staged#1"), "").unwrap();
        let is_whole = || {
            let is_whole = link_whole(&from, &to).unwrap();
            let sent = numbers(&to.join("sent")).into_iter().max().unwrap_or(0);
            let kept = numbers(&to.join("parcels"));
            assert!(!is_whole || (sent..PARCELS).all(|it| kept.contains(&it)), "{sent}: {kept:?}");
            is_whole
        };
        assert!(is_whole());
        std::thread::scope(|scope| {
            let courier = scope.spawn(|| {
                for parcel in 0..PARCELS {
                    fs::write(file("sent", parcel + 1), "").unwrap();
                    fs::remove_file(file("sent", parcel)).or_else(unless_gone).unwrap();
                    fs::remove_file(file("parcels", parcel)).unwrap();
                }
            });
            while !courier.is_finished() {
                is_whole();
            }
        });
        assert!(is_whole());
        assert_eq!(numbers(&to.join("sent")), [PARCELS]);
    }
}
