//! Release builds of the workspace's programs.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::embedded;
use crate::setup::debian;

/// The packages that users get.
pub const PRODUCT: &[&str] = &["rdmatrace", "rdmatrace-gen"];

/// Builds each package as `cargo build --release -p` alone would. Named together they would get other
/// features in their dependencies, and so share no work with a developer's own builds.
pub fn packages(sh: &Shell, names: &[&str]) -> Result<()> {
    debian::install(sh, &[debian::BUILD])?;
    embedded::rebuild_stale(sh)?;
    for name in names {
        cmd!(sh, "cargo build --release -p {name}").run()?;
    }
    Ok(())
}
