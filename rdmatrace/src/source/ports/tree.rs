//! Finds the ports in a sysfs tree, and reads them in rounds.
//!
//! On mlx5 each file is a firmware command. So a round reads only the state, the bytes, the packets and what has moved
//! of late; a full round, which also looks for new files, comes as often as its cost allows.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::counter::CounterFile;
use crate::model::{PORT_MOVED, PORT_REMOVED, Port, PortGroup, PortMetric};
use crate::source::clock::monotonic_ns;
use crate::source::paced::Pace;
use crate::source::sysfs::{self, DEVICES};

/// A port's folders of counters. Where two hold the same name, the first keeps it.
const FOLDERS: [(&str, PortGroup); 8] = [
    ("counters", PortGroup::Link),
    ("counters_ext", PortGroup::Link),
    ("hw_counters", PortGroup::Diag),
    ("diag_counters", PortGroup::Diag),
    ("cm_tx_msgs", PortGroup::Cm),
    ("cm_tx_retries", PortGroup::Cm),
    ("cm_rx_msgs", PortGroup::Cm),
    ("cm_rx_duplicates", PortGroup::Cm),
];
/// How the names start of the settings that lie among the counters, and of bnxt_re's levels, which fall.
const NOT_COUNTERS: [&str; 4] = ["lifespan", "clear_diag", "active_", "watermark_"];
/// What every round reads.
const TRAFFIC: [PortMetric; 6] = {
    use PortMetric::*;
    [XmitData, RcvData, TxBytes, RxBytes, XmitPackets, RcvPackets]
};
/// To save processor time, a full round may wait for this many intervals.
const INTERVALS_PER_FULL_ROUND: u32 = 5;

/// One port as a round found it.
#[derive(Debug)]
pub struct PortReading {
    /// Without an id or rates.
    pub port: Port,
    /// When its traffic was read, on the monotonic clock.
    pub read_ns: u64,
    /// The names of its counters of traffic.
    pub traffic: Vec<String>,
    /// Whether something else has set one of its counters back.
    pub was_reset: bool,
}

#[derive(Debug, Default)]
struct PortFiles {
    /// Without its counters.
    port: Port,
    /// Its folder; none while its device is gone.
    folder: Option<PathBuf>,
    counters: BTreeMap<String, CounterFile>,
    /// The counters that every round reads.
    traffic: Vec<String>,
}

impl PortFiles {
    /// Takes in the files of `folder` that are new. A name that is taken gets `place` before it.
    fn find(&mut self, folder: &Path, place: &str, group: PortGroup) {
        for (file, path) in sysfs::entries(folder) {
            let placed = || format!("{place}/{file}");
            let name = match self.counters.get(&file) {
                _ if group == PortGroup::Cm => placed(),
                Some(known) if known.path.as_os_str() != path.as_os_str() => placed(),
                _ => file.clone(),
            };
            if self.counters.contains_key(&name)
                || NOT_COUNTERS.iter().any(|start| file.starts_with(start))
                || path.is_dir()
            {
                continue;
            }
            let listed_as = if group == PortGroup::Cm { &name } else { &file };
            if PortMetric::of_file(&name).is_some_and(|metric| TRAFFIC.contains(&metric)) {
                self.traffic.push(name.clone());
            }
            let counter = CounterFile::new(path, listed_as, group);
            self.counters.insert(name, counter);
        }
    }

    fn read(&mut self, root: &Path, mut full: bool) -> PortReading {
        let Some(folder) = &self.folder else {
            // The device's node for the verbs belongs to no namespace.
            let nodes = sysfs::entries(&root.join("class/infiniband_verbs"));
            let exists =
                nodes.iter().any(|(_, node)| sysfs::text(node, "ibdev").as_ref() == Some(&self.port.device));
            self.port.state = Some(if exists { PORT_MOVED } else { PORT_REMOVED }.to_owned());
            self.port.physical_state = None;
            self.counters.values_mut().for_each(CounterFile::freeze);
            return self.reading(monotonic_ns());
        };
        let state = sysfs::state(folder, "state");
        if state != self.port.state {
            self.port.state = state;
            self.counters.values_mut().for_each(CounterFile::forgive);
            full = true;
        }
        if full {
            self.port.physical_state = sysfs::state(folder, "phys_state");
            self.port.link_layer = sysfs::text(folder, "link_layer");
            self.port.rate_bits_per_s = sysfs::rate_bits_per_s(folder);
            self.port.lid = sysfs::lid(folder);
            self.port.mtu_bytes = sysfs::mtu_bytes(root, folder);
        }
        for name in &self.traffic {
            self.counters.get_mut(name).into_iter().for_each(CounterFile::read);
        }
        let read_ns = monotonic_ns();
        for (name, counter) in &mut self.counters {
            if (full || counter.is_lively()) && !self.traffic.contains(name) {
                counter.read();
            }
        }
        self.reading(read_ns)
    }

    fn reading(&self, read_ns: u64) -> PortReading {
        let counters = self.counters.iter().map(|(name, file)| (name.clone(), file.counter())).collect();
        let mut port = Port { counters, ..self.port.clone() };
        port.total_bytes();
        let was_reset = self.counters.values().any(|file| file.was_reset);
        let traffic = self
            .counters
            .iter()
            .filter(|(name, file)| file.is_traffic && (file.is_lively() || self.traffic.contains(name)));
        PortReading { port, read_ns, traffic: traffic.map(|(name, _)| name.clone()).collect(), was_reset }
    }
}

/// The ports under one root.
#[derive(Debug)]
pub struct Tree {
    root: PathBuf,
    devices: Vec<(String, PathBuf)>,
    ports: BTreeMap<(String, u8), PortFiles>,
    full_pace: Pace,
    full_due: Instant,
}

impl Tree {
    /// The tree under `root`, not yet read.
    pub fn new(root: PathBuf, interval: Duration) -> Self {
        let full_pace = Pace::new(interval / 2, interval * INTERVALS_PER_FULL_ROUND);
        Self { root, devices: Vec::new(), ports: BTreeMap::new(), full_pace, full_due: Instant::now() }
    }

    /// Reads a round. The `last` is a full one.
    pub fn read(&mut self, last: bool) -> Vec<PortReading> {
        let Self { root, ports, .. } = self;
        let devices = sysfs::entries(&root.join(DEVICES));
        if last {
            let counters = ports.values_mut().flat_map(|port| port.counters.values_mut());
            counters.filter(|counter| counter.has_worked()).for_each(CounterFile::forgive);
        } else if devices == self.devices && Instant::now() < self.full_due {
            return ports.values_mut().map(|port| port.read(root, false)).collect();
        }
        let readings = self.full_pace.run(|| {
            ports.values_mut().for_each(|port| port.folder = None);
            devices.iter().for_each(|(name, folder)| find_ports(ports, name, folder));
            ports.values_mut().map(|port| port.read(root, true)).collect()
        });
        self.devices = devices;
        self.full_due = Instant::now() + self.full_pace.rest();
        readings
    }
}

fn find_ports(ports: &mut BTreeMap<(String, u8), PortFiles>, device: &str, device_folder: &Path) {
    let numbered = |(name, folder): (String, PathBuf)| Some((name.parse().ok()?, folder));
    let found: BTreeMap<u8, PathBuf> =
        sysfs::entries(&device_folder.join("ports")).into_iter().filter_map(numbered).collect();
    for (index, (number, folder)) in found.into_iter().enumerate() {
        let files = ports.entry((device.to_owned(), number)).or_insert_with(|| {
            let firmware = sysfs::text(device_folder, "fw_ver");
            let port = Port { device: device.to_owned(), port: number, firmware, ..Port::default() };
            PortFiles { port, ..PortFiles::default() }
        });
        for (name, group) in FOLDERS {
            files.find(&folder.join(name), name, group);
        }
        // Counters of the whole device go to its first port alone, so that a sum over ports has them once.
        for (name, group) in FOLDERS.into_iter().filter(|(_, group)| index == 0 && *group == PortGroup::Diag)
        {
            files.find(&device_folder.join(name), &format!("device/{name}"), group);
        }
        files.folder = Some(folder);
    }
}
