//! The sysfs-shaped folder. Its files are the only state, so one run can take up where another left off.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::fields::Field;
use super::script::Place;
use crate::source::sysfs::{self, DEVICES};

/// Marks a tree as simulated, and holds each file until it is whole.
const WORKSHOP: &str = ".rdmatrace-sim";

/// The files that say whether a link is up, with their text.
pub fn link_files(up: bool) -> [(&'static str, &'static str); 2] {
    match up {
        true => [("phys_state", "5: LinkUp"), ("state", "4: ACTIVE")],
        false => [("phys_state", "2: Polling"), ("state", "1: DOWN")],
    }
}

/// A simulated tree. Whatever changes in it does so by a rename, so a reader sees the old or the new.
pub struct Tree {
    devices: PathBuf,
    /// Where this process makes the next file or folder.
    draft: PathBuf,
}

fn write(folder: &Path, file: &str, text: &str) -> std::io::Result<()> {
    let path = folder.join(file);
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, format!("{text}\n"))
}

fn write_port(folder: &Path, node: u8, port: u8) -> std::io::Result<()> {
    let lid = format!("{:#x}", u16::from(node) << 8 | u16::from(port));
    let gid = format!("fe80:0000:0000:0000:0200:0000:0000:{node:02x}{port:02x}");
    let facts =
        [("rate", "100 Gb/sec (4X EDR)"), ("link_layer", "InfiniBand"), ("lid", &lid), ("gids/0", &gid)];
    facts.into_iter().chain(link_files(true)).try_for_each(|(file, text)| write(folder, file, text))?;
    Field::all().try_for_each(|field| write(folder, &field.file, "0"))
}

impl Tree {
    /// Opens or makes the tree under `root`, and adds the nodes and ports that it lacks.
    pub fn open(root: &Path, nodes: u8, ports: u8) -> Result<Self> {
        let (devices, workshop) = (root.join(DEVICES), root.join(WORKSHOP));
        ensure!(
            workshop.is_dir() || sysfs::entries(&devices).is_empty(),
            "{root:?} holds devices that `sim` did not make; give it a new folder"
        );
        let tree = Self { draft: workshop.join(std::process::id().to_string()), devices };
        let make = || -> std::io::Result<()> {
            fs::create_dir_all(&tree.devices)?;
            fs::create_dir_all(&workshop)?;
            // A run that was killed, and had the same pid, may have left its draft.
            let _ = fs::remove_dir_all(&tree.draft).or_else(|_| fs::remove_file(&tree.draft));
            (0..nodes).try_for_each(|node| tree.add_node(node, ports))
        };
        make().with_context(|| {
            format!("cannot make the ports in {root:?}; give a folder that you may write")
        })?;
        Ok(tree)
    }

    fn add_node(&self, node: u8, ports: u8) -> std::io::Result<()> {
        let device = self.devices.join(format!("sim{node}"));
        let port_in = |device: &Path, port| device.join(format!("ports/{port}"));
        if !device.exists() {
            write(&self.draft, "node_type", "1: CA")?;
            write(&self.draft, "fw_ver", "simulated")?;
            (1..=ports).try_for_each(|port| write_port(&port_in(&self.draft, port), node, port))?;
            fs::rename(&self.draft, &device)?;
        }
        for port in (1..=ports).filter(|port| !port_in(&device, *port).exists()) {
            write_port(&self.draft, node, port)?;
            fs::rename(&self.draft, port_in(&device, port))?;
        }
        Ok(())
    }

    /// The folder of the port at `place`.
    pub fn port(&self, Place { node, port }: &Place) -> Result<PathBuf> {
        let Some((_, device)) = sysfs::entries(&self.devices).into_iter().find(|(name, _)| name == node)
        else {
            bail!("node \"{node}\" not found; the nodes are sim0, sim1 and so on, and --nodes gives more");
        };
        let folder = device.join(format!("ports/{port}"));
        ensure!(
            folder.is_dir(),
            "bad port number {port} at node \"{node}\"; they start at 1, and --ports gives more"
        );
        Ok(folder)
    }

    /// Replaces the text of a file.
    pub fn set(&self, path: &Path, text: impl std::fmt::Display) -> Result<()> {
        fs::write(&self.draft, format!("{text}\n"))
            .and_then(|()| fs::rename(&self.draft, path))
            .with_context(|| format!("cannot write {path:?}"))
    }

    /// Raises a counter of the port in `folder`, up to where it saturates.
    pub fn raise(&self, folder: &Path, field: &Field, amount: u64) -> Result<()> {
        let value: u64 = sysfs::text(folder, &field.file).and_then(|text| text.parse().ok()).unwrap_or(0);
        self.set(&folder.join(&field.file), value.saturating_add(amount).min(field.greatest).max(value))
    }
}

/// Whether the link of the port in `folder` is up.
pub fn is_up(folder: &Path) -> bool {
    sysfs::state(folder, "state").as_deref() == Some("ACTIVE")
}
