//! The loaded programs and their maps.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::Result;
use aya::maps::{Map, MapData, RingBuf};
use aya_log::EbpfLogger;
use aya_obj::generated::bpf_attach_type::{BPF_PERF_EVENT, BPF_TRACE_UPROBE_MULTI};
use memmap2::{MmapOptions, MmapRaw};
use procfs::KernelVersion;
use rdmatrace_common::calls::{Call, Globals, Point, Returns, Settings, Target, Thread};
use rdmatrace_common::tables::{Chunk, Cq, Key, Qp};
use tokio::io::unix::AsyncFd;
use zerocopy::{FromZeros, IntoBytes};

use super::requirements;
use crate::source::bpf::{Hash, Loaded};
use crate::source::btf::Btf;
use crate::source::descriptor;

/// The first kernel whose uprobe_multi sees every thread of a process.
pub(super) const GROUPED_PROBES: KernelVersion = KernelVersion { major: 6, minor: 10, patch: 0 };

fn returns(btf: &Btf) -> Option<Returns> {
    let offset = |name, member| btf.offset(name, &[member]).map(u64::from);
    Some(Returns {
        task: offset("task_struct", "utask")?,
        first: offset("uprobe_task", "return_instances")?,
        next: offset("return_instance", "next")?,
        place: offset("return_instance", "stack")?,
        address: offset("return_instance", "orig_ret_vaddr")?,
    })
}

/// See rdmatrace-ebpf for what each map holds.
pub struct Programs {
    pub settings: Settings,
    /// The program for entries, and the one for returns.
    pub programs: [OwnedFd; 2],
    pub index: Hash<Key, u32>,
    pub qps: Hash<u32, Qp>,
    pub cqs: Hash<u32, Cq>,
    pub chunks: Hash<u64, Chunk>,
    pub threads: Hash<u64, Thread>,
    pub targets: Hash<u32, Target>,
    pub points: Hash<Point, u64>,
    pub known: Hash<Point, u64>,
    globals: MmapRaw,
    calls: RingBuf<MapData>,
    calls_ready: AsyncFd<OwnedFd>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Programs {
    /// Loads the programs. They count the data path only if `data_path` is set.
    pub fn load(data_path: bool) -> Result<Self> {
        let grouped = requirements::kernel()?.1 >= GROUPED_PROBES;
        let (pid_ns_device, pid_ns_inode) = requirements::pid_namespace()?.unwrap_or_default();
        let (fs_base_offset, switches_offset, returns) = Btf::open().map_or(Default::default(), |btf| {
            let offset = |path: &[&str]| btf.offset("task_struct", path).unwrap_or(0).into();
            (offset(&["thread", "fsbase"]), offset(&["nvcsw"]), returns(&btf).unwrap_or_default())
        });
        let (cookies, data_path) = (grouped.into(), data_path.into());
        let settings = Settings {
            pid_ns_device,
            pid_ns_inode,
            fs_base_offset,
            switches_offset,
            returns,
            cookies,
            data_path,
        };
        let verbose = log::log_enabled!(log::Level::Debug);
        let log_level = [if verbose { aya_log::Level::Debug as u8 } else { 0 }];
        let object =
            aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/objects/probes.bpf.o"));
        let mut loaded =
            Loaded::new(object, &[("SETTINGS", settings.as_bytes()), (aya_log::LEVEL, &log_level)])?;
        let attach_type = if grouped { BPF_TRACE_UPROBE_MULTI } else { BPF_PERF_EVENT };
        // The verifier takes most of the time that attaching does.
        let load = |name| loaded.uprobe(name, attach_type);
        let (returns, entries) = std::thread::scope(|scope| {
            let entries = scope.spawn(|| load("verbs_entry"));
            (load("verbs_return"), entries.join().expect("loading does not panic"))
        });
        let programs = [entries?, returns?];
        let calls = loaded.take("CALLS")?;
        let globals = loaded.take(".data")?;
        Ok(Self {
            settings,
            index: loaded.hash("INDEX")?,
            qps: loaded.hash("QPS")?,
            cqs: loaded.hash("CQS")?,
            chunks: loaded.hash("CHUNKS")?,
            threads: loaded.hash("THREADS")?,
            targets: loaded.hash("TARGETS")?,
            points: loaded.hash("POINTS")?,
            known: loaded.hash("KNOWN")?,
            globals: MmapOptions::new()
                .len(size_of::<Globals>())
                .map_raw(globals.fd().as_fd().as_raw_fd())?,
            calls_ready: descriptor::watch(calls.fd().as_fd().try_clone_to_owned()?)?,
            calls: Map::RingBuf(calls).try_into()?,
            // Finding a program by its id takes CAP_SYS_ADMIN, and tracing does not.
            logger: verbose
                .then(|| {
                    EbpfLogger::init_from_id(crate::source::bpf::sys::program_id(programs[0].as_fd()).ok()?)
                        .ok()
                })
                .flatten(),
            programs,
        })
    }

    /// The programs' one mutable global.
    pub fn globals(&self) -> &Globals {
        // SAFETY: it is all that the mapped section holds, and it is made of words, which others may change.
        unsafe { &*self.globals.as_ptr().cast() }
    }

    /// Waits until there may be a call to take.
    pub async fn called(&self) {
        if let Ok(mut ready) = self.calls_ready.readable().await {
            ready.clear_ready();
        }
    }

    /// The next call that the probes have sent.
    pub fn next_call(&mut self) -> Option<Call> {
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
        let (bytes, mut call) = (self.calls.next()?, Call::new_zeroed());
        call.as_mut_bytes().get_mut(..bytes.len())?.copy_from_slice(&bytes);
        Some(call)
    }
}
