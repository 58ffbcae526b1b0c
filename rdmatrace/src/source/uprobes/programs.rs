//! The loaded programs and their maps.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use aya::maps::{Map, MapData, RingBuf};
use aya_log::EbpfLogger;
use aya_obj::generated::bpf_attach_type::{self, *};
use aya_obj::generated::bpf_prog_type::{self, *};
use memmap2::{MmapOptions, MmapRaw};
use procfs::KernelVersion;
use rdmatrace_common::calls::{Call, Frame, Globals, KernelOffsets, Point, Settings, Target, Thread};
use rdmatrace_common::tables::{Chunk, Cq, Key, Qp};
use tokio::io::unix::AsyncFd;
use zerocopy::{FromZeros, IntoBytes};

use super::requirements;
use crate::source::bpf::{Hash, Loaded, sys};
use crate::source::btf::Btf;
use crate::source::{descriptor, embedded};

/// The first kernel whose uprobe_multi sees every thread of a process.
pub(super) const GROUPED_PROBES: KernelVersion = KernelVersion { major: 6, minor: 10, patch: 0 };

/// The two forms of the gate: the program, its kind, and the kernel's function. Distributions offer one or both.
const GATES: [(&str, (bpf_prog_type, bpf_attach_type), &str); 2] = [
    ("gate_file_open", (BPF_PROG_TYPE_LSM, BPF_LSM_MAC), "bpf_lsm_file_open"),
    ("gate_openat", (BPF_PROG_TYPE_TRACING, BPF_TRACE_FENTRY), "__x64_sys_openat"),
];

fn kernel_offsets(btf: &Btf) -> KernelOffsets {
    let offset = |name: &str, path: &[&str]| btf.offset(name, path).map_or(0, u64::from);
    // From Linux 6.12 on, which has `cons_node`, a thread in a uprobe does not hold its lock.
    let blocks_attaches = btf.offset("uprobe_consumer", &["cons_node"]).is_none();
    let auprobe = offset("uprobe_task", &["auprobe"]);
    KernelOffsets {
        fs_base: offset("task_struct", &["thread", "fsbase"]),
        voluntary_switches: offset("task_struct", &["nvcsw"]),
        parent: offset("task_struct", &["real_parent"]),
        tgid: offset("task_struct", &["tgid"]),
        dentry: offset("file", &["f_path", "dentry"]),
        file_name: offset("dentry", &["d_name", "name"]),
        utask: if blocks_attaches && auprobe != 0 { offset("task_struct", &["utask"]) } else { 0 },
        auprobe,
        uprobe_lock: offset("uprobe", &["arch"]).wrapping_sub(offset("uprobe", &["register_rwsem"])),
    }
}

/// The programs' one mutable global.
#[derive(Clone)]
pub struct SharedGlobals(Arc<MmapRaw>);

impl std::ops::Deref for SharedGlobals {
    type Target = Globals;

    fn deref(&self) -> &Globals {
        // SAFETY: it is all that the mapped section holds, and it is made of words, which others may change.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

/// Attaches the first form of the gate that this kernel runs.
fn attach_gate(loaded: &Loaded, globals: &Globals, functions: [Option<u32>; 2]) -> Option<OwnedFd> {
    GATES.into_iter().zip(functions).find_map(|((name, kind, function), id)| {
        let attach = || {
            let program =
                loaded.kernel_hook(name, kind, id.context("the kernel's BTF lacks that function")?)?;
            let link = sys::link_kernel_hook(program.as_fd(), None)?;
            // The kernel takes a program for a security module that it was booted without, and never runs it.
            File::open("/")?;
            ensure!(globals.tracer_tgid.is_set(), "the kernel never calls it");
            log::debug!("the gate is at {function}");
            Ok(link)
        };
        attach().inspect_err(|error| log::debug!("no gate at {function}: {error:#}")).ok()
    })
}

/// The programs for the entries and the exits of verbs functions.
pub struct Uprobes {
    pub entry: OwnedFd,
    pub exit: OwnedFd,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

/// See rdmatrace-ebpf for what each map holds.
pub struct Programs {
    pub settings: Settings,
    loaded: Loaded,
    /// None until [`Self::load_uprobes`].
    pub uprobes: Option<Uprobes>,
    /// Loaded only for a launched command.
    pub fork_exit: Option<OwnedFd>,
    /// The link of the gate, if the kernel allows a hook on the opening of files.
    pub gate: Option<OwnedFd>,
    /// The program that stands in for it in a launched command, if not.
    pub gate_asprintf: Option<OwnedFd>,
    _exec_link: OwnedFd,
    pub index: Hash<Key, u32>,
    pub qps: Hash<u32, Qp>,
    pub cqs: Hash<u32, Cq>,
    pub chunks: Hash<u64, Chunk>,
    pub threads: Hash<u64, Thread>,
    pub parked: Hash<Point, Frame>,
    pub targets: Hash<u32, Target>,
    pub points: Hash<Point, u64>,
    pub known: Hash<Point, u64>,
    pub globals: SharedGlobals,
    calls: RingBuf<MapData>,
    calls_ready: AsyncFd<OwnedFd>,
    _globals_map: MapData,
}

impl Programs {
    /// Loads all but the [`Uprobes`]. They count the data path only if `data_path` is set, and watch our descendants if it
    /// `launches` a command.
    pub fn load(data_path: bool, launches: bool) -> Result<Self> {
        let grouped = requirements::kernel()?.1 >= GROUPED_PROBES;
        let (pid_ns_device, pid_ns_inode) = requirements::pid_namespace()?.unwrap_or_default();
        let (offsets, gate_functions) = Btf::open()
            .map(|btf| (kernel_offsets(&btf), GATES.map(|(.., function)| btf.function(function))))
            .unwrap_or_default();
        let settings = Settings {
            pid_ns_device,
            pid_ns_inode,
            tracer_pid: std::process::id().into(),
            launches: launches.into(),
            offsets,
            cookies: grouped.into(),
            data_path: data_path.into(),
        };
        log::debug!(
            "probes go in through {}, with {offsets:?}",
            if grouped { "uprobe_multi" } else { "tracefs" }
        );
        let verbose = log::log_enabled!(log::Level::Debug);
        let log_level = [if verbose { aya_log::Level::Debug as u8 } else { 0 }];
        let mut loaded = Loaded::new(
            embedded::PROBES,
            &[("SETTINGS", settings.as_bytes()), (aya_log::LEVEL, &log_level)],
        )?;
        let globals_map = loaded.take(".data")?;
        let mapping =
            MmapOptions::new().len(size_of::<Globals>()).map_raw(globals_map.fd().as_fd().as_raw_fd())?;
        let globals = SharedGlobals(Arc::new(mapping));
        let gate = attach_gate(&loaded, &globals, gate_functions);
        let fork_exit = launches.then(|| loaded.uprobe("fork_exit", BPF_PERF_EVENT)).transpose()?;
        let gate_asprintf = launches && gate.is_none();
        let gate_asprintf =
            gate_asprintf.then(|| loaded.uprobe("gate_asprintf", BPF_PERF_EVENT)).transpose()?;
        let exec = loaded.kernel_probe("sched_process_exec", BPF_PROG_TYPE_RAW_TRACEPOINT)?;
        let _exec_link = sys::link_kernel_hook(exec.as_fd(), Some(c"sched_process_exec"))?;
        let calls = loaded.take("CALLS")?;
        Ok(Self {
            settings,
            index: loaded.hash("INDEX")?,
            qps: loaded.hash("QPS")?,
            cqs: loaded.hash("CQS")?,
            chunks: loaded.hash("CHUNKS")?,
            threads: loaded.hash("THREADS")?,
            parked: loaded.hash("PARKED")?,
            targets: loaded.hash("TARGETS")?,
            points: loaded.hash("POINTS")?,
            known: loaded.hash("KNOWN")?,
            globals,
            calls_ready: descriptor::watch(calls.fd().as_fd().try_clone_to_owned()?)?,
            calls: Map::RingBuf(calls).try_into()?,
            _globals_map: globals_map,
            loaded,
            uprobes: None,
            fork_exit,
            gate,
            gate_asprintf,
            _exec_link,
        })
    }

    /// Loads the uprobes' programs, unless that is done. Verifying them takes most of the time that attaching does, so
    /// it is left until a launched command turns out to use RDMA.
    pub fn load_uprobes(&mut self) -> Result<()> {
        if self.uprobes.is_some() {
            return Ok(());
        }
        let attach_type = if self.settings.cookies != 0 { BPF_TRACE_UPROBE_MULTI } else { BPF_PERF_EVENT };
        let loaded = &self.loaded;
        let (exit, entry) = std::thread::scope(|scope| {
            let entry = scope.spawn(|| loaded.uprobe("verbs_entry", attach_type));
            (loaded.uprobe("verbs_exit", attach_type), entry.join().expect("loading does not panic"))
        });
        let (entry, exit) = (entry?, exit?);
        // Finding a program by its id takes CAP_SYS_ADMIN, and tracing does not.
        let logger = log::log_enabled!(log::Level::Debug)
            .then(|| EbpfLogger::init_from_id(sys::program_id(entry.as_fd()).ok()?).ok())
            .flatten();
        self.uprobes = Some(Uprobes { entry, exit, logger });
        Ok(())
    }

    /// Waits until there may be a call to take.
    pub async fn called(&self) {
        if let Ok(mut ready) = self.calls_ready.readable().await {
            ready.clear_ready();
        }
    }

    /// The next call that the probes have sent.
    pub fn next_call(&mut self) -> Option<Call> {
        if let Some(Uprobes { logger: Some(logger), .. }) = &mut self.uprobes {
            logger.flush();
        }
        let (bytes, mut call) = (self.calls.next()?, Call::new_zeroed());
        call.as_mut_bytes().get_mut(..bytes.len())?.copy_from_slice(&bytes);
        Some(call)
    }
}
