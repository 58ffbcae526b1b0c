//! Simulated ports, in a folder that any command reads through `--sysfs-root`.

mod fields;
pub mod script;
mod tree;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use rdmatrace_common::catalogue::PortMetric;

use self::fields::Field;
use self::script::{Assignment, Place};
use self::tree::Tree;

/// A counter that rises by itself.
struct Flow {
    field: Field,
    per_s: u64,
    begun: Instant,
    /// What it has come to so far, counting the time that its link was down.
    flowed: u128,
}

/// The simulated ports. Each change gives its answer; a change to a port that is not there changes nothing.
pub struct Simulator {
    tree: Tree,
    /// By port folder and file.
    flows: BTreeMap<(PathBuf, String), Flow>,
}

impl Simulator {
    /// Keeps at least `nodes` nodes of `ports` ports under `root`.
    pub fn open(root: &Path, nodes: u8, ports: u8) -> Result<Self> {
        Ok(Self { tree: Tree::open(root, nodes, ports)?, flows: BTreeMap::new() })
    }

    /// Sets a counter, or saturates it.
    pub fn set(&self, Assignment { place, name, field, value }: Assignment) -> Result<String> {
        let value = value.min(field.greatest);
        self.tree.set(&self.tree.port(&place)?.join(field.file), value)?;
        Ok(format!("{place} {name} has been set to {value}"))
    }

    /// Has a counter rise by so much a second.
    pub fn rate(&mut self, Assignment { place, name, field, value: per_s }: Assignment) -> Result<String> {
        let key = (self.tree.port(&place)?, field.file.clone());
        match per_s {
            0 => self.flows.remove(&key),
            _ => self.flows.insert(key, Flow { field, per_s, begun: Instant::now(), flowed: 0 }),
        };
        Ok(format!("{place} {name} rises by {per_s} a second"))
    }

    /// Takes a link down or brings it up.
    pub fn link(&self, place: &Place, up: bool) -> Result<String> {
        let folder = self.tree.port(place)?;
        if !up && tree::is_up(&folder) {
            self.tree.raise(&folder, &Field::of(PortMetric::LinkDowned, None), 1)?;
        }
        for (file, text) in tree::link_files(up) {
            self.tree.set(&folder.join(file), text)?;
        }
        Ok(format!("{place} link is {}", if up { "up" } else { "down" }))
    }

    /// Whether any counter rises by itself.
    pub fn has_rates(&self) -> bool {
        !self.flows.is_empty()
    }

    /// Brings the counters that have a rate up to the present.
    pub fn advance(&mut self) -> Result<()> {
        for ((folder, _), flow) in &mut self.flows {
            let due = u128::from(flow.per_s) * flow.begun.elapsed().as_micros() / 1_000_000;
            let amount = due - std::mem::replace(&mut flow.flowed, due);
            if amount > 0 && tree::is_up(folder) {
                self.tree.raise(folder, &flow.field, amount.try_into().unwrap_or(u64::MAX))?;
            }
        }
        Ok(())
    }
}
