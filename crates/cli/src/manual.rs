//! The command line's description of itself, for shells and for `man`.

use std::io::Write;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use freshet_core::{Error, Result};

use crate::args::Cli;

pub fn completions(shell: Shell) -> Result<()> {
    // The generator panics if it can't write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "freshet", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

pub fn pages(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
        .map_err(|it| Error::from(it).context(folder.display()))
}
