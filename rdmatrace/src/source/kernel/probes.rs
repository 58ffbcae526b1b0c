//! Loads the probes that this kernel can take, and tells which counters they give.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use aya_obj::generated::bpf_prog_type::BPF_PROG_TYPE_KPROBE;
use rdmatrace_common::kernel::Module::{self, *};
use rdmatrace_common::kernel::{MEMBERS, Offsets};
use zerocopy::IntoBytes;

use super::kprobe::Kprobes;
use super::ringbuf::Logger;
use crate::model::IaCounter::{self, *};
use crate::source::bpf::{Loaded, sys};
use crate::source::btf::Btf;
use crate::source::{capabilities, embedded};

const MODULES: [(Module, &str); 5] = [
    (IbCore, "ib_core"),
    (RdmaCm, "rdma_cm"),
    (IbCm, "ib_cm"),
    (IbUverbs, "ib_uverbs"),
    (IbCoreQuery, "ib_core"),
];

/// One function of the kernel, whose program has the same name. One that ends in `_return` is on its return.
struct Probe {
    name: &'static str,
    /// The module that it is in, and any other whose structs the program reads.
    modules: &'static [Module],
    /// The counters that are unknown without it.
    feeds: &'static [IaCounter],
}

const fn probe(name: &'static str, modules: &'static [Module], feeds: &'static [IaCounter]) -> Probe {
    Probe { name, modules, feeds }
}

#[rustfmt::skip]
const PROBES: &[Probe] = &[
    probe("ib_uverbs_qp_event_handler", &[IbUverbs], &[AsyncQpErrors]),
    probe("ib_uverbs_cq_event_handler", &[IbUverbs], &[AsyncCqErrors]),
    probe("ib_uverbs_srq_event_handler", &[IbUverbs], &[AsyncErrors]),
    probe("ib_uverbs_event_handler", &[IbUverbs], &[AsyncErrors]),
    probe("rdma_bind_addr", &[RdmaCm], &[Listen, ListenAny]),
    probe("rdma_listen", &[RdmaCm], &[Listen, ListenAny, CmListen]),
    probe("rdma_disconnect", &[RdmaCm], &[CmDreqTx, CmDrepTx]),
    probe("_destroy_id", &[RdmaCm], &[
        ListenFree, ConnRejected, CmDreqTx, CmDrepTx, CmUserRejTx, CmErrRejTx, CmErrReqFullq,
    ]),
    probe("cma_cm_event_handler", &[RdmaCm], &[
        ConnRequests, CmReqRx, CmRepRx, CmRtuRx, CmDreqRx, CmDrepRx, CmMraRx, CmUserRejRx, CmErrRejRx, CmActiveEst,
        CmPassiveEst, CmAhReqRx, CmAhResolved, CmErr, CmErrRefused, CmErrReset, CmErrTimeout, CmErrReqFullq, CmMraTx,
    ]),
    probe("cm_recv_handler", &[IbCm, RdmaCm], &[CmRepRx, CmRtuRx, CmDreqRx, CmDrepRx, CmMraRx, CmErrUnexpected]),
    probe("cm_send_rej_locked", &[IbCm, RdmaCm], &[CmUserRejTx, CmErrRejTx, ConnRejected]),
    probe("cm_send_sidr_rep_locked", &[IbCm, RdmaCm], &[CmAhResolved, ConnAccepted, ConnRejected]),
    probe("ib_post_send_mad", &[IbCore, RdmaCm], &[
        CmReqTx, CmRepTx, CmRtuTx, CmDreqTx, CmDrepTx, CmMraTx, CmErrRejTx, CmAhReqTx, ConnAccepted, CmActiveEst,
        CmPassiveEst,
    ]),
];

/// The probes that learn the settings of QPs. They feed no counter, so nothing is said if they are missing.
const ON_QUERIES: [Probe; 2] =
    [probe("ib_query_qp_return", &[IbCoreQuery], &[]), probe("ib_query_qp", &[IbCoreQuery], &[])];

/// The probes that a QP's own connection counters need.
const FOR_EPS: [&str; 3] = ["ib_post_send_mad", "rdma_disconnect", "cma_cm_event_handler"];

/// The probes in place. Dropping this removes them.
pub struct Probes {
    pub object: Loaded,
    /// The programs of those that were placed.
    programs: Vec<OwnedFd>,
    kprobes: Kprobes,
    /// Those that could not be placed, each with the reason.
    missing: Vec<(&'static Probe, String)>,
}

/// Tells one loading of each probed module from another. None for one that is built in, absent, or on its way.
pub type Loadings = [Option<u64>; MODULES.len()];

/// The file that a loaded module has, and a built-in one does not.
fn state_file(module: &str) -> PathBuf {
    Path::new("/sys/module").join(module).join("initstate")
}

/// The modules as they are loaded now.
pub fn loadings() -> Loadings {
    MODULES.map(|(_, name)| {
        let state = state_file(name);
        (fs::read(&state).ok()? == b"live\n").then_some(state.metadata().ok()?.ino())
    })
}

/// Every counter that the probes can give.
pub fn all_counters() -> impl Iterator<Item = IaCounter> {
    PROBES.iter().flat_map(|probe| probe.feeds).copied()
}

/// Whether `name` is a module that is loaded, rather than built in or absent.
fn is_loaded(name: &str) -> bool {
    state_file(name).exists()
}

/// Fills in the offsets that the probes of one module need.
fn locate(btf: &mut Btf, (module, name): (Module, &str), offsets: &mut Offsets) -> Result<()> {
    // A vendor's module may have other layouts than vmlinux, so one without BTF cannot be probed.
    let loaded = is_loaded(name);
    btf.set_module(loaded.then_some(name)).ok().with_context(|| format!("{name} has no BTF"))?;
    let mut found = *offsets;
    for (offset, (_, parent, path)) in
        found.iter_mut().zip(MEMBERS).filter(|(_, row)| row.0.contains(&module))
    {
        *offset = btf.offset(parent, &path.split('.').collect::<Vec<_>>()).with_context(|| match loaded {
            true => format!("{name} has no {parent}.{path}"),
            false => format!("{name} is not loaded"),
        })?;
    }
    *offsets = found;
    Ok(())
}

impl Probes {
    /// Places every probe that can be placed. It fails only if none can.
    /// They look for the tracer among an owner's ancestors only if `has_descendants`.
    pub fn attach(has_descendants: bool) -> Result<Self> {
        let lacking = capabilities::lacking(&[capabilities::BPF, capabilities::PERFMON]);
        ensure!(lacking.is_empty(), "that needs root, or {}", lacking.join(" and "));
        ensure!(Path::new("/sys/module/ib_core").exists(), "the kernel's RDMA modules are not loaded");
        let kprobes = Kprobes::new((PROBES.len() + ON_QUERIES.len()) as u32)?;
        let mut offsets: Offsets = [0; MEMBERS.len()];
        let mut btf = Btf::open().ok().context("this kernel has no BTF")?;
        let located = MODULES.map(|module| locate(&mut btf, module, &mut offsets));
        drop(btf);

        let namespace = fs::metadata("/proc/self/ns/pid")?.ino() as u32;
        let ancestor = if has_descendants { std::process::id() } else { 0 };
        let log_level = [if log::log_enabled!(log::Level::Debug) { aya_log::Level::Debug as u8 } else { 0 }];
        let globals = [
            ("OFFSETS", offsets.as_bytes()),
            ("ANCESTOR", ancestor.as_bytes()),
            ("TRACER_NAMESPACE", namespace.as_bytes()),
            (aya_log::LEVEL, &log_level),
        ];
        let object = Loaded::new(embedded::KERNEL, &globals)?;
        let mut probes = Self { object, kprobes, programs: Vec::new(), missing: Vec::new() };
        for probe in PROBES.iter().chain(&ON_QUERIES) {
            let unlocated = probe.modules.iter().find_map(|module| located[*module as usize].as_ref().err());
            let reason = unlocated.map(ToString::to_string).or_else(|| {
                let error = probes.place(probe).err()?;
                log::debug!("cannot probe {}: {error:#}", probe.name);
                Some(format!("{} cannot be probed", probe.name))
            });
            probes.missing.extend(reason.filter(|_| !probe.feeds.is_empty()).map(|reason| (probe, reason)));
        }
        Ok(probes)
    }

    fn place(&mut self, probe: &Probe) -> Result<()> {
        // With its module, a name is unambiguous, and the kernel need not search all its symbols.
        let (_, module) = MODULES[probe.modules[0] as usize];
        let prefix = if is_loaded(module) { format!("{module}:") } else { String::new() };
        let program = self.object.kernel_probe(probe.name, BPF_PROG_TYPE_KPROBE)?;
        let function = probe.name.trim_end_matches("_return");
        self.kprobes.attach(&(prefix + function), function != probe.name, program.as_fd())?;
        self.programs.push(program);
        Ok(())
    }

    /// The reader of the programs' log lines, under `--verbose`.
    pub fn logger(&self) -> Option<Logger> {
        let program = self.programs.first().filter(|_| log::log_enabled!(log::Level::Debug))?;
        Logger::init_from_id(sys::program_id(program.as_fd()).ok()?).ok()
    }

    /// The counters for which every probe is in place.
    pub fn counters(&self) -> impl Iterator<Item = IaCounter> {
        let is_fed =
            |counter: &IaCounter| self.missing.iter().all(|(probe, _)| !probe.feeds.contains(counter));
        all_counters().filter(is_fed)
    }

    /// Whether each QP's connects, disconnects and connection events are seen.
    pub fn see_eps(&self) -> bool {
        self.missing.iter().all(|(probe, _)| !FOR_EPS.contains(&probe.name))
    }

    /// Why some probes are missing, each reason once.
    pub fn shortfalls(&self) -> Vec<&str> {
        let mut reasons: Vec<&str> = self.missing.iter().map(|(_, reason)| reason.as_str()).collect();
        reasons.sort_unstable();
        reasons.dedup();
        reasons
    }
}
