//! Installs what a fresh machine lacks. Each piece is asked for by the command that needs it.

pub mod conda;
pub mod debian;
pub mod pypi;
pub mod toolchain;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::paths;

/// The folder `name` of the cache. Unless it holds `proof`, says so and lets `fill` make it.
///
/// A lock keeps two checkouts from filling one folder, and a mark tells an interrupted attempt from a
/// finished one.
pub fn cached(
    sh: &Shell,
    name: &str,
    proof: &str,
    what: &str,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let dir = paths::cache().join(name);
    sh.create_dir(paths::cache())?;
    let lock = File::create(dir.with_added_extension("lock"))?;
    lock.lock()?;
    let unfinished = dir.with_added_extension("unfinished");
    if unfinished.exists() || !dir.join(proof).exists() {
        eprintln!("xtask: installing {what} in {}", dir.display());
        sh.write_file(&unfinished, "")?;
        sh.remove_path(&dir)?;
        fill(&dir).with_context(|| format!("cannot install {what}"))?;
        sh.remove_path(unfinished)?;
    }
    Ok(dir)
}

/// `program`, through sudo unless we are root.
pub fn as_root<'a>(sh: &'a Shell, program: impl AsRef<Path>) -> Result<Cmd<'a>> {
    let is_root = cmd!(sh, "id -u").read()? == "0";
    Ok(if is_root { sh.cmd(program) } else { sh.cmd("sudo").arg(program.as_ref()) })
}

/// Whether `program` is on PATH.
fn has_program(sh: &Shell, program: &str) -> bool {
    std::env::split_paths(&sh.var_os("PATH").unwrap_or_default()).any(|dir| dir.join(program).exists())
}
