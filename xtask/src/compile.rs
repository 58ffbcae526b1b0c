//! Release builds of the workspace's programs.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::embedded;
use crate::setup::debian;

/// Packages that one run of cargo builds.
pub type Group = &'static [&'static str];

/// Always built alone. Named with others, its dependencies would get other features, and so share no work
/// with a developer's own `cargo build --release -p rdmatrace`.
pub const TRACER: Group = &["rdmatrace"];
/// The traffic generator.
pub const GENERATOR: Group = &["rdmatrace-gen"];
/// The generator, the stand-in card, the workloads, the end-to-end suite and the benchmarks.
pub const TEST_BED: Group = &["rdmatrace-gen", "rdmatrace-card", "rdmatrace-workloads", "rdmatrace-tests"];

/// Builds each group, and first the embedded objects if the tracer is among them.
pub fn groups(sh: &Shell, groups: &[Group]) -> Result<()> {
    debian::install(sh, &[debian::BUILD])?;
    if groups.contains(&TRACER) {
        embedded::rebuild_stale(sh)?;
    }
    for group in groups {
        let packages = group.iter().flat_map(|name| ["-p", name]);
        cmd!(sh, "cargo build --release {packages...}").run()?;
    }
    Ok(())
}
