//! Packages from conda-forge.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use super::has_program;

/// Creates an environment at `prefix`. `arguments` are packages and micromamba's options.
pub fn create(sh: &Shell, prefix: &Path, arguments: &[&str]) -> Result<()> {
    ensure!(
        has_program(sh, "micromamba"),
        "it comes from conda-forge, and micromamba is not on PATH. That is a single file: see \
         https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
    );
    Ok(cmd!(sh, "micromamba create --yes --prefix {prefix} --channel conda-forge {arguments...}").run()?)
}
