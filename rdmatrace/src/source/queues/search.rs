//! Finds the queues of one process, and those that it makes later.
//!
//! Memory is searched only for what nothing leads to: a device's context, Soft-RoCE's QPs, and UCX's descriptions. A
//! context of libmlx5 leads to all its QPs.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use procfs::process::MMapPath;
use rdmatrace_common::count::align::QueueLayout;
use rdmatrace_common::functions::CONTEXT;
use rdmatrace_common::verbs;

use super::facts::Device;
use super::provider::mlx5::library::{self, Copy, Library};
use super::provider::mlx5::ucx::{Shapes, VerbsQp};
use super::provider::{Found, rxe};
use super::set::QueueSet;
use crate::source::clock::monotonic_ns;
use crate::source::paced::{Rest, cpu_time};
use crate::source::process::image::Images;
use crate::source::process::memory::{Memory, device_name, file_name};
use crate::source::process::scan::{self, Scan};
use crate::source::process::text::ProcessText;
use crate::source::process::thunks::original_of;

/// How long a scan runs before the queues get their turn.
const SLICE: Duration = Duration::from_millis(10);
/// After a scan, the next waits this many times as long as that one took.
const REST_PER_SCAN: u32 = 100;
/// Where nothing shows that a scan is needed, each waits twice as long as the one before, between these.
const RESCANS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(60)];

enum Provider {
    Mlx5(Library),
    Rxe,
    /// One whose queues we cannot read.
    Other,
}

/// An open device.
struct Context {
    fd: u32,
    device: Device,
    /// The path of its node.
    node: Option<PathBuf>,
    provider_file: String,
    provider: Provider,
    /// Under libmlx5: the number and the send ring of each QP that has been looked at, by its address.
    qps: HashMap<u64, (u32, u64)>,
}

/// A scan that is under way.
struct Pass {
    scan: Scan,
    shapes: Shapes,
    /// The processor time so far.
    took: Duration,
}

/// See the module.
pub struct Search {
    contexts: BTreeMap<u64, Context>,
    /// The live QPs of libmlx5, by the address of their send ring.
    verbs_qps: HashMap<u64, VerbsQp>,
    /// The ring of each CQ of the verbs, by its address.
    verbs_cqs: HashMap<u64, u64>,
    /// Of each descriptor of a device, whether its parent had it too when it was first seen.
    is_inherited: BTreeMap<u32, bool>,
    pass: Option<Pass>,
    /// The descriptors and the rings of Soft-RoCE that the latest scan began with.
    scanned: (BTreeSet<u32>, Vec<(u64, u64)>),
    /// Whether the process has other ones now, so that some queues are still to be found.
    is_behind: bool,
    rest: Rest,
    /// When a scan is due in any case.
    due: Instant,
    patience: Duration,
    /// Whether what is found now was made after counting began.
    pub finds_new: bool,
    /// Why some queues cannot be read. It goes after "process N".
    pub failure: Option<String>,
    pub layout: QueueLayout,
}

impl Search {
    /// Before the first look.
    pub fn new(finds_new: bool) -> Self {
        let (contexts, verbs_qps, verbs_cqs, scanned, layout) = Default::default();
        let (rest, due, patience) = (Rest::default(), Instant::now(), RESCANS[0]);
        Self {
            contexts,
            verbs_qps,
            verbs_cqs,
            is_inherited: BTreeMap::new(),
            pass: None,
            scanned,
            is_behind: true,
            rest,
            due,
            patience,
            finds_new,
            failure: None,
            layout,
        }
    }

    /// The devices that are open, each with the file name of its provider.
    pub fn devices(&self) -> Vec<(Device, String)> {
        self.contexts
            .values()
            .map(|context| (context.device.clone(), context.provider_file.clone()))
            .collect()
    }

    /// Whether a scan is under way.
    pub fn is_scanning(&self) -> bool {
        self.pass.is_some()
    }

    /// Whether a scan could begin now.
    pub fn may_scan(&self) -> bool {
        self.pass.is_none() && self.rest.left().is_zero()
    }

    /// Whether there is a sign of queues that are still to be found.
    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Whether the queues of every QP of the verbs are being read.
    pub fn has_all(&self) -> bool {
        !self.is_behind && self.failure.is_none()
    }

    /// Looks at what the process has open now, and begins a scan if one is needed and may be afforded.
    pub fn look(&mut self, memory: &mut Memory, queues: &mut QueueSet) {
        let mut fds = memory.device_fds();
        self.is_inherited.retain(|fd, _| fds.contains(fd));
        // A forked child has a copy of its parent's queues, which stands still and is not its own.
        fds.retain(|fd| !*self.is_inherited.entry(*fd).or_insert_with(|| memory.has_inherited(*fd)));
        if fds.is_empty() && self.contexts.is_empty() {
            (self.is_behind, self.finds_new, queues.has_met_stranger) = (false, true, false);
            return;
        }
        let _ = memory.refresh();
        self.contexts.retain(|address, context| {
            fds.contains(&context.fd) && scan::context_fd(memory, *address) == Some(context.fd)
        });
        let known_qps = self.verbs_qps.len();
        self.read_tables(memory, queues);
        // UCX makes a QP of the verbs for each interface, and its own queues around the same time.
        queues.has_met_stranger |= self.verbs_qps.len() > known_qps && self.has_ucx(memory);
        if self.pass.is_some() {
            return;
        }
        let has_rxe = self.contexts.values().any(|context| matches!(context.provider, Provider::Rxe));
        let rings = memory.maps.iter().filter(|map| has_rxe && rxe::is_ring_mapping(&map.pathname));
        let open = (fds, rings.map(|map| (map.address.0, map.offset)).collect::<Vec<_>>());
        let lacks_context = open.0.iter().any(|fd| self.contexts.values().all(|context| context.fd != *fd));
        let has_new_ring = open.1.iter().any(|ring| self.scanned.1.binary_search(ring).is_err());
        self.is_behind = (lacks_context && open.0 != self.scanned.0) || has_new_ring;
        let has_sign = self.is_behind || queues.has_met_stranger;
        // An object that was only half made when a scan passed it is found by the next.
        let may_hide_more = lacks_context || has_rxe || self.has_ucx(memory);
        let now = Instant::now();
        if self.may_scan() && (has_sign || (may_hide_more && now >= self.due)) {
            self.patience = if has_sign { RESCANS[0] } else { (2 * self.patience).min(RESCANS[1]) };
            (self.scanned, queues.has_met_stranger) = (open, false);
            self.pass = Scan::begin(memory).map(|scan| Pass {
                scan,
                shapes: Shapes::default(),
                took: Duration::ZERO,
            });
        }
        self.finds_new |= !self.is_behind;
    }

    /// Whether UCX may drive some mlx5 queues itself.
    fn has_ucx(&self, memory: &Memory) -> bool {
        self.contexts.values().any(|context| matches!(context.provider, Provider::Mlx5(_)))
            && memory.code().filter_map(file_name).any(|name| name.starts_with("libuct"))
    }

    /// Scans a little more.
    pub fn scan_on(&mut self, memory: &Memory, queues: &mut QueueSet) {
        let Some(mut pass) = self.pass.take() else { return };
        let (cpu_before, may_have_ucx) =
            (cpu_time(), memory.code().filter_map(file_name).any(|name| name.starts_with("libuct")));
        queues.sought_ns = monotonic_ns();
        let scan::Found { contexts, qps } =
            pass.scan.advance(memory, Instant::now() + SLICE, |start, words| {
                if may_have_ucx {
                    pass.shapes.search(memory, start, words);
                }
            });
        for address in contexts {
            self.open(memory, address);
        }
        self.add_rxe(memory, queues, &qps);
        pass.took += cpu_time().saturating_sub(cpu_before);
        let has_rxe = self.contexts.values().any(|context| matches!(context.provider, Provider::Rxe));
        if !pass.scan.is_finished() && (pass.scan.lacks_a_context() || has_rxe || self.has_ucx(memory)) {
            self.pass = Some(pass);
            return;
        }
        self.read_tables(memory, queues);
        let of_page = |address: u64| {
            let MMapPath::Path(path) = &memory.mapping(address)?.pathname else { return None };
            let by_node = self.contexts.iter().find(|(_, context)| context.node.as_ref() == Some(path));
            // A node may have another name in the map than it was opened by. With one device there is no doubt.
            let only = self.contexts.first_key_value().filter(|(_, first)| {
                path.starts_with("/dev") && self.contexts.values().all(|other| other.device == first.device)
            });
            by_node.or(only).map(|(address, _)| *address)
        };
        let found = pass.shapes.queues(
            memory,
            of_page,
            |address| self.contexts.contains_key(&address),
            &self.verbs_qps,
        );
        log::debug!(
            "the search of process {} took {:.1?}: {} contexts, {} QPs of libmlx5 and {} of UCX",
            memory.pid,
            pass.took,
            self.contexts.len(),
            self.verbs_qps.len(),
            found.qps.len()
        );
        self.add(queues, found);
        if has_rxe && self.scanned.1.is_empty() {
            self.scanned.1 = memory
                .maps
                .iter()
                .filter(|map| rxe::is_ring_mapping(&map.pathname))
                .map(|map| (map.address.0, map.offset))
                .collect();
        }
        (self.is_behind, self.finds_new) = (false, true);
        self.rest.owe((pass.took * REST_PER_SCAN).min(RESCANS[1]));
        self.due = Instant::now() + self.patience;
    }

    fn add(&self, queues: &mut QueueSet, found: Found) {
        queues.add(
            found,
            |context| self.contexts.get(&context).map(|context| context.device.clone()),
            self.finds_new,
        );
    }

    /// Lists the context at `address`, unless it is listed or is still being opened.
    fn open(&mut self, memory: &Memory, address: u64) {
        let poll_cq = memory
            .read(address.wrapping_add_signed(CONTEXT.slots[0].0))
            .map(|pointer| original_of(memory, pointer));
        let file = poll_cq
            .and_then(|code| file_name(memory.code_at(code)?))
            .filter(|file| !file.starts_with("libibverbs"));
        let (Some(poll_cq), Some(file), Some(fd), Some(name), false) = (
            poll_cq,
            file,
            scan::context_fd(memory, address).filter(|fd| self.is_inherited.get(fd) != Some(&true)),
            memory.device_name(address),
            self.contexts.contains_key(&address),
        ) else {
            return;
        };
        let text = ProcessText { memory, images: &Images::default() };
        let init_obj =
            text.locate(poll_cq).map(|(image, _)| text.address_of(&image, image.symbol(library::INIT_OBJ)?));
        let provider = match init_obj {
            _ if file.starts_with("librxe") => Provider::Rxe,
            Ok(Some(function)) => Provider::Mlx5(Library::new(function)),
            Ok(None) => {
                self.failure = Some(format!("has the provider {file}, whose queues we cannot read"));
                Provider::Other
            }
            Err(error) => {
                self.failure = Some(format!("has the provider {file}, which cannot be opened: {error:#}"));
                Provider::Other
            }
        };
        let (device, node) =
            (device_name(&name).into(), fs::read_link(memory.proc(&format!("fd/{fd}"))).ok());
        log::debug!("process {} has {device} open at {address:#x}, through {file}", memory.pid);
        self.contexts.insert(
            address,
            Context { fd, device, node, provider_file: file.to_owned(), provider, qps: HashMap::new() },
        );
    }

    fn add_rxe(&mut self, memory: &Memory, queues: &mut QueueSet, candidates: &[(u64, verbs::Qp)]) {
        let mut found = Found::default();
        for &(object, public) in candidates {
            let context = self
                .contexts
                .get(&public.context)
                .filter(|context| matches!(context.provider, Provider::Rxe));
            let is_unknown = context.is_some_and(|context| !queues.has_qp(&context.device, public.qp_num));
            let Some((mut qp, send_ring)) = is_unknown.then(|| rxe::qp(memory, object, public)).flatten()
            else {
                continue;
            };
            for (buffer, address) in qp.cqs.iter_mut().zip([public.send_cq, public.recv_cq]) {
                let Some((cq, ring)) = rxe::cq(memory, address) else { continue };
                *buffer = Some(cq.buffer);
                found.cqs.push(cq);
                self.layout = QueueLayout {
                    provider: provider_of(memory, public.context),
                    counters: 0,
                    send_ring: send_ring.offset,
                    cq_ring: ring.offset,
                };
            }
            found.srqs.extend(qp.srq.and_then(|address| rxe::srq(memory, address)));
            found.qps.push(qp);
        }
        self.add(queues, found);
    }

    /// Brings the QPs of libmlx5 up to date.
    fn read_tables(&mut self, memory: &Memory, queues: &mut QueueSet) {
        queues.sought_ns = monotonic_ns();
        let (copy, mut found) = (Copy::of(memory), Found::default());
        self.verbs_cqs.retain(|_, buffer| queues.has_cq(*buffer));
        for (address, Context { device, provider, qps, .. }) in &mut self.contexts {
            let Provider::Mlx5(library) = provider else { continue };
            let live: HashSet<u64> = library::live_qps(memory, *address).into_iter().collect();
            qps.retain(|object, (qp_num, buffer)| {
                if !live.contains(object) {
                    queues.remove_qp(device, *qp_num);
                }
                let is_kept = live.contains(object) && (*buffer == 0 || queues.has_qp(device, *qp_num));
                if !is_kept {
                    self.verbs_qps.remove(buffer);
                }
                is_kept
            });
            for object in live {
                let public = (!qps.contains_key(&object)).then(|| memory.read::<verbs::Qp>(object)).flatten();
                let Some(public) =
                    public.filter(|public| public.context == *address && scan::is_qp(memory, public))
                else {
                    continue;
                };
                let mut describe = || -> Result<u64> {
                    let Some((mut qp, buffer)) = library.qp(&copy, object, public)? else { return Ok(0) };
                    for (ring, cq) in
                        qp.cqs.iter_mut().zip([public.send_cq, public.recv_cq]).filter(|(_, cq)| *cq != 0)
                    {
                        if let Entry::Vacant(unknown) = self.verbs_cqs.entry(cq) {
                            let described = library.cq(&copy, cq)?;
                            unknown.insert(described.buffer);
                            found.cqs.push(described);
                        }
                        *ring = Some(self.verbs_cqs[&cq]);
                    }
                    self.verbs_qps.insert(
                        buffer,
                        VerbsQp { object, context: *address, qp_num: qp.qp_num, kind: qp.kind, cqs: qp.cqs },
                    );
                    found.qps.push(qp);
                    Ok(buffer)
                };
                let described = describe();
                // It may have been destroyed while we looked.
                let is_alive = || {
                    memory
                        .read(object)
                        .is_some_and(|now: verbs::Qp| now.context == *address && now.qp_num == public.qp_num)
                };
                if let Err(error) = &described
                    && is_alive()
                {
                    self.failure = Some(format!("has a libmlx5 whose queues we cannot read: {error:#}"));
                }
                qps.insert(object, (public.qp_num, described.unwrap_or(0)));
            }
            if library.offsets.send != 0 {
                self.layout = QueueLayout {
                    provider: provider_of(memory, *address),
                    counters: library.offsets.send,
                    ..QueueLayout::default()
                };
            }
        }
        self.add(queues, found);
    }
}

/// The word by which the counting knows the provider of `context`; zero if it cannot be read.
fn provider_of(memory: &Memory, context: u64) -> u64 {
    memory
        .read::<u64>(context)
        .and_then(|device| memory.read(device.wrapping_add(verbs::DEVICE_OPS)))
        .unwrap_or(0)
}
