//! Gives each EP its own address, from the port and the GID index that its program chose.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::model::Id;
use crate::source::draft::{Draft, edit};
use crate::source::ports::gids::{Entry, Place, entry};

/// How long an entry of a GID table is taken to stay the same, which spares a read for each of many new QPs.
const ENTRY_LIFE_NS: u64 = 1_000_000_000;

/// Fills in `gid`, `gid_type` and `lid`.
#[derive(Debug)]
pub struct Gids {
    root: PathBuf,
    /// What each EP was filled in from, and whether that gave a GID.
    filled: HashMap<Id, (Place, bool)>,
    /// By IA.
    entries: HashMap<(Id, Place), Entry>,
    entries_ns: u64,
}

impl Gids {
    /// Reads from a target's own /sys, which alone shows the GIDs of its network namespace, or else from `root`.
    pub fn new(root: PathBuf) -> Self {
        Self { root, filled: HashMap::new(), entries: HashMap::new(), entries_ns: 0 }
    }

    /// Fills in the EP `id` if its port or GID index is new, or its GID was cleared.
    /// A namespace may not outlive its process, so a source that learns of those between two frames calls this at once.
    pub fn fill(&mut self, draft: &mut Draft, id: Id) -> Option<()> {
        let world = &draft.world;
        let ep = world.eps.get(&id)?;
        let place = (ep.settings.port?, ep.settings.gid_index);
        if self.filled.get(&id) == Some(&(place, ep.settings.gid.is_some())) {
            return None;
        }
        if draft.now() > self.entries_ns + ENTRY_LIFE_NS {
            self.entries.clear();
            self.entries_ns = draft.now();
        }
        let ia = world.ias.get(&ep.ia)?;
        let pid = world.processes.get(&ia.process).filter(|it| it.exited_ns.is_none()).and_then(|it| it.pid);
        let entry = self.entries.entry((ia.id, place)).or_insert_with(|| {
            let own = pid.map(|pid| PathBuf::from(format!("/proc/{pid}/root/sys")));
            own.iter().chain([&self.root]).find_map(|root| entry(root, &ia.device, place))
        });
        let port = world.ports.values().find(|port| port.device == ia.device && port.port == place.0);
        let lid = port.and_then(|port| port.lid);
        let settings = &mut edit(&mut draft.world.eps, id)?.settings;
        settings.lid = lid.or(settings.lid);
        if let Some((gid, gid_type)) = entry.clone() {
            (settings.gid, settings.gid_type) = (Some(gid), gid_type);
        }
        self.filled.insert(id, (place, settings.gid.is_some()));
        Some(())
    }

    /// Fills in every EP that needs it.
    pub fn frame(&mut self, draft: &mut Draft) {
        for id in draft.world.eps.keys().copied().collect::<Vec<_>>() {
            self.fill(draft, id);
        }
        if self.filled.len() > draft.world.eps.len() {
            self.filled.retain(|id, _| draft.world.eps.contains_key(id));
        }
    }
}
