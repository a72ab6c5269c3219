//! What root makes in another user's data directory, that user can't write.
//!
//! Root is only warned: in a container, it may well be the only one to use a volume that another id owns.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use freshet_core::Error;
use nix::unistd::User;

pub(crate) const ROOT: u32 = 0;

pub fn owner_of(data_dir: &Path) -> Option<u32> {
    fs::metadata(data_dir).ok().map(|it| it.uid())
}

/// For `user`, who works on a data directory of `owner`.
pub fn ownership_warning(data_dir: &Path, user: u32, owner: Option<u32>) -> Option<String> {
    let owner = owner.filter(|it| user == ROOT && *it != ROOT)?;
    let name = User::from_uid(owner.into()).ok().flatten().map(|it| it.name);
    Some(warning(data_dir, owner, name.as_deref()))
}

fn warning(data_dir: &Path, owner: u32, name: Option<&str>) -> String {
    let (data_dir, id) = (data_dir.display(), owner.to_string());
    let (name, switch) = match name {
        Some(name) => (name, format!("sudo -u {name}")),
        None => (id.as_str(), format!("setpriv --reuid={id} --regid={id} --clear-groups")),
    };
    format!(
        "{data_dir} is the data directory of the user {name}, who can't write what root makes in it; \
         use `{switch} freshet …` instead, and mend this run's files with `chown -R {name} {data_dir}`"
    )
}

/// Names the likely cause of a denial in the data directory. Only the text of an error still tells of one.
pub fn explain_denial(error: Error, data_dir: &Path) -> Error {
    let (text, data_dir) = (error.to_string(), data_dir.display());
    let is_denied = text.contains("Permission denied") && text.contains(&format!("{data_dir}/"));
    error.or_help(is_denied.then(|| {
        format!(
            "if root has run a command on the data directory, give its files back to the \
             server's user: `sudo chown -R USER {data_dir}`"
        )
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_root_is_warned_and_only_of_another_user() {
        let is_warned = |user, owner| ownership_warning(Path::new("/d"), user, owner).is_some();
        assert!(is_warned(ROOT, Some(998)));
        assert!(!is_warned(ROOT, Some(ROOT)) && !is_warned(ROOT, None));
        assert!(!is_warned(998, Some(998)) && !is_warned(1000, Some(998)));
    }

    #[test]
    fn the_warning_names_the_commands() {
        let named = warning(Path::new("/d"), 998, Some("freshet"));
        assert!(named.contains("`sudo -u freshet freshet …`"), "{named}");
        assert!(named.contains("`chown -R freshet /d`"), "{named}");
        let nameless = warning(Path::new("/d"), 997, None);
        assert!(nameless.contains("--reuid=997") && nameless.contains("`chown -R 997 /d`"));
    }

    #[test]
    fn only_a_denial_in_the_data_directory_is_explained() {
        let explained = |text: &str| explain_denial(Error::failed(text), Path::new("/d"));
        let inside = explained("/d/locks/.backup: Permission denied (os error 13)");
        assert!(inside.help().unwrap().contains("chown -R USER /d"));
        assert!(explained("/data/a.csv: Permission denied (os error 13)").help().is_none());
        assert!(explained("/d/a.csv: Is a directory (os error 21)").help().is_none());
    }
}
