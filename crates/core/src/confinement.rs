//! Which of this machine's files a statement may reach.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::{Cause, Error, Result};

/// By default, all of them.
#[derive(Clone, Debug, Default)]
pub struct Confinement(Option<Arc<[PathBuf]>>);

impl Confinement {
    /// Only what lies below these absolute paths.
    pub fn to(roots: impl IntoIterator<Item = PathBuf>) -> Self {
        Self(Some(roots.into_iter().collect()))
    }

    /// Refuses an absolute path that leads elsewhere, once its links are followed. The answer is the
    /// same whether or not anything is there.
    pub fn check(&self, path: &Path) -> Result<()> {
        let Some(roots) = &self.0 else { return Ok(()) };
        let is_inside =
            |path: PathBuf| roots.iter().filter_map(|it| real(it)).any(|it| path.starts_with(it));
        if real(path).is_some_and(is_inside) {
            return Ok(());
        }
        Err(Error::invalid(format!("{} leads outside the server's files", path.display()))
            .with_help(
                "put it in the data directory's `files`, or list its folder in `files.roots`",
            )
            .because(Cause::Denied))
    }
}

/// `None` if the part that doesn't exist yet climbs, and so might end anywhere.
fn real(path: &Path) -> Option<PathBuf> {
    let (found, rest) = path
        .ancestors()
        .find_map(|above| Some((above.canonicalize().ok()?, path.strip_prefix(above).ok()?)))?;
    let is_broken_link = rest.iter().next().is_some_and(|it| found.join(it).is_symlink());
    let climbs = rest.components().any(|it| it == Component::ParentDir);
    (!is_broken_link && !climbs).then(|| found.join(rest))
}
