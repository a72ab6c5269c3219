//! Copies of folders that are being written to, made of hard links.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use freshet_core::Error;
use freshet_store::STAGED;
use itertools::Itertools;
use walkdir::WalkDir;

pub(super) fn unless_gone(error: io::Error) -> io::Result<()> {
    if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

fn is_unfinished(path: &Path) -> bool {
    path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(STAGED.as_bytes()))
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
    fs::hard_link(from, to).or_else(|error| copy_instead(from, to, error))
}

/// Linux lets nobody link another user's file that they can't write, and some file systems have no links.
fn copy_instead(from: &Path, to: &Path, refusal: io::Error) -> io::Result<()> {
    match refusal.kind() {
        ErrorKind::CrossesDevices => return fs::copy(from, to).map(drop),
        ErrorKind::PermissionDenied | ErrorKind::TooManyLinks | ErrorKind::Unsupported => {}
        _ => return Err(refusal),
    }
    let found = from.symlink_metadata()?;
    if found.is_symlink() {
        std::os::unix::fs::symlink(fs::read_link(from)?, to)
    } else if found.is_file() {
        fs::copy(from, to)?;
        fs::File::open(to)?.set_modified(found.modified()?)
    } else {
        // To open a pipe would be to wait for its writer.
        Err(refusal)
    }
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
    fn what_may_not_be_linked_is_copied_as_it_is() {
        let top = tempfile::tempdir().unwrap();
        let path = |name: &str| top.path().join(name);
        let copy = |from: &str, to: &str, refusal: ErrorKind| {
            copy_instead(&path(from), &path(to), refusal.into())
        };
        let long_ago = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1_000_000_000);
        fs::write(path("file"), "rows").unwrap();
        fs::File::open(path("file")).unwrap().set_modified(long_ago).unwrap();
        copy("file", "copy", ErrorKind::PermissionDenied).unwrap();
        assert_eq!(fs::read_to_string(path("copy")).unwrap(), "rows");
        assert_eq!(path("copy").metadata().unwrap().modified().unwrap(), long_ago);

        std::os::unix::fs::symlink("nowhere", path("link")).unwrap();
        copy("link", "other", ErrorKind::PermissionDenied).unwrap();
        assert_eq!(fs::read_link(path("other")).unwrap(), Path::new("nowhere"));
        assert!(copy("file", "third", ErrorKind::StorageFull).is_err());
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
