//! Ports, from sysfs: their state, their rate and every counter that they have.

mod counter;
pub mod gids;
#[cfg(test)]
pub mod tests;
mod tree;

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub use self::tree::PortReading;
use self::tree::Tree;
use super::paced::Paced;
use super::sysfs::DEVICES;
use crate::model::Port;

/// The time between two rounds, where they are cheap.
const PERIOD: Duration = Duration::from_millis(500);

/// Refuses what is plainly no sysfs. An empty folder passes, as `sim` may be about to fill it.
fn check_root(root: &Path) -> Result<()> {
    if root == Path::new("/sys") {
        return Ok(());
    }
    let remedy = format!(
        "give --sysfs-root the folder that holds {DEVICES}: /sys, a copy of it, or the DIR of `rdmatrace sim`"
    );
    let mut entries = fs::read_dir(root).with_context(|| format!("{remedy}; {root:?} cannot be read"))?;
    ensure!(entries.next().is_none() || root.join("class").is_dir(), "{root:?} has no {DEVICES}; {remedy}");
    Ok(())
}

/// Every port under `root`, read once.
pub fn snapshot(root: &Path) -> Result<Vec<Port>> {
    check_root(root)?;
    Ok(Tree::new(root.to_owned(), PERIOD).read(false).into_iter().map(|reading| reading.port).collect())
}

/// Reads the baseline of every port under `root`, and goes on reading on a thread of its own.
pub fn open(root: &Path, interval: Duration) -> Result<Paced<Vec<PortReading>>> {
    check_root(root)?;
    let mut tree = Tree::new(root.to_owned(), interval);
    Paced::start("ports", interval, PERIOD, move |last| tree.read(last))
        .context("cannot start the thread that reads ports")
}
