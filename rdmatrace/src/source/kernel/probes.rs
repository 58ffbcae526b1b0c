//! Loads the probes that this kernel can take, and tells which counters they give.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::CString;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use aya_obj::generated::bpf_prog_type::{BPF_PROG_TYPE_KPROBE, BPF_PROG_TYPE_RAW_TRACEPOINT};
use rdmatrace_common::kernel::{MEMBERS, Module, Offsets};
use zerocopy::IntoBytes;

use super::inbox::Logger;
use super::kprobe::Kprobes;
use crate::model::IaCounter::{self, *};
use crate::source::bpf::{Loaded, sys};
use crate::source::btf::Btf;
use crate::source::capabilities;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../objects/kernel.bpf.o");

const MODULES: [(Module, &str); 3] =
    [(Module::RdmaCm, "rdma_cm"), (Module::IbCm, "ib_cm"), (Module::IbUverbs, "ib_uverbs")];

/// One tracepoint or function.
struct Probe {
    name: &'static str,
    /// The name of its program; none for a kprobe, whose program has the function's name.
    tracepoint_program: Option<&'static str>,
    /// The module whose structs it reads. A kprobe's function is in it too.
    module: Module,
    /// The counters that are unknown without it.
    feeds: &'static [IaCounter],
}

const fn kprobe(name: &'static str, module: Module, feeds: &'static [IaCounter]) -> Probe {
    Probe { name, tracepoint_program: None, module, feeds }
}

const fn tracepoint(name: &'static str, feeds: &'static [IaCounter]) -> Probe {
    like(name, name, feeds)
}

/// A tracepoint that runs the program of another.
const fn like(program: &'static str, name: &'static str, feeds: &'static [IaCounter]) -> Probe {
    Probe { name, tracepoint_program: Some(program), module: Module::RdmaCm, feeds }
}

/// The kprobes come first. They are slow to place, and a connection that is made meanwhile should not be half seen.
#[rustfmt::skip]
const PROBES: &[Probe] = &[
    kprobe("ib_uverbs_qp_event_handler", Module::IbUverbs, &[AsyncQpErrors]),
    kprobe("ib_uverbs_cq_event_handler", Module::IbUverbs, &[AsyncCqErrors]),
    kprobe("ib_uverbs_srq_event_handler", Module::IbUverbs, &[AsyncErrors]),
    kprobe("ib_uverbs_event_handler", Module::IbUverbs, &[AsyncErrors]),
    kprobe("rdma_bind_addr", Module::RdmaCm, &[Listen, ListenAny]),
    kprobe("rdma_listen", Module::RdmaCm, &[Listen, ListenAny, CmListen]),
    kprobe("cm_recv_handler", Module::IbCm, &[CmRepRx, CmRtuRx, CmDreqRx, CmDrepRx, CmMraRx]),
    tracepoint("cm_id_destroy", &[ListenFree, ConnRejected, CmDreqTx, CmDrepTx, CmUserRejTx, CmErrRejTx]),
    tracepoint("cm_event_handler", &[
        ConnRequests, CmReqRx, CmRepRx, CmRtuRx, CmDreqRx, CmDrepRx, CmMraRx, CmUserRejRx, CmErrRejRx, CmActiveEst,
        CmPassiveEst, CmAhReqRx, CmAhResolved, CmErr, CmErrRefused, CmErrReset, CmErrTimeout,
    ]),
    tracepoint("cm_event_done", &[CmErrReqFullq]),
    tracepoint("cm_disconnect", &[]),
    tracepoint("icm_send_req", &[CmReqTx]),
    tracepoint("icm_send_rep", &[CmRepTx, ConnAccepted]),
    tracepoint("icm_send_rtu", &[CmRtuTx, CmActiveEst, CmPassiveEst]),
    tracepoint("icm_send_dreq", &[CmDreqTx]),
    tracepoint("icm_send_drep", &[CmDrepTx]),
    tracepoint("icm_issue_drep", &[CmDrepTx]),
    tracepoint("icm_send_rej", &[CmUserRejTx, CmErrRejTx, ConnRejected]),
    tracepoint("icm_send_sidr_req", &[CmAhReqTx]),
    tracepoint("icm_send_sidr_rep", &[CmAhResolved, ConnAccepted, ConnRejected]),
    tracepoint("icm_send_dup_req", &[CmMraTx, CmErrRejTx]),
    like("icm_send_dup_req", "icm_send_dup_rep", &[CmMraTx]),
    tracepoint("icm_rej_unknown_err", &[CmErrUnexpected]),
    like("icm_rej_unknown_err", "icm_dreq_unknown_err", &[CmErrUnexpected]),
    like("icm_rej_unknown_err", "icm_mra_unknown_err", &[CmErrUnexpected]),
];

/// The probes that a QP's own connection counters need.
const FOR_EPS: [&str; 4] = ["icm_send_req", "icm_send_dreq", "cm_disconnect", "cm_event_handler"];

/// The probes in place. Dropping this removes them.
pub struct Probes {
    pub object: Loaded,
    /// The tracepoints' programs, by name.
    programs: HashMap<&'static str, OwnedFd>,
    tracepoints: Vec<OwnedFd>,
    kprobes: Kprobes,
    /// Those that could not be placed, each with the reason.
    missing: Vec<(&'static Probe, String)>,
}

/// Whether `name` is a module that is loaded, rather than built in or absent.
fn is_loaded(name: &str) -> bool {
    Path::new("/sys/module").join(name).join("initstate").exists()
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
        let (object, kprobes) = (Loaded::new(OBJECT, &globals)?, Kprobes::new(PROBES.len() as u32)?);
        let (programs, tracepoints, missing) = Default::default();
        let mut probes = Self { object, programs, tracepoints, kprobes, missing };
        for probe in PROBES {
            let reason = match (&located[probe.module as usize], probes.kprobes.supported()) {
                (Err(error), _) => Some(error.to_string()),
                (_, Err(error)) if probe.tracepoint_program.is_none() => Some(error.to_string()),
                _ => probes.place(probe).err().map(|error| {
                    log::debug!("cannot probe {}: {error:#}", probe.name);
                    format!("{} cannot be probed", probe.name)
                }),
            };
            probes.missing.extend(reason.map(|reason| (probe, reason)));
        }
        Ok(probes)
    }

    fn place(&mut self, probe: &Probe) -> Result<()> {
        let Some(name) = probe.tracepoint_program else {
            // With its module, a name is unambiguous, and the kernel need not search all its symbols.
            let (_, module) = MODULES[probe.module as usize];
            let prefix = if is_loaded(module) { format!("{module}:") } else { String::new() };
            let program = self.object.kernel_probe(probe.name, BPF_PROG_TYPE_KPROBE)?;
            return self.kprobes.attach(&(prefix + probe.name), program.as_fd());
        };
        let program: &OwnedFd = match self.programs.entry(name) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(place) => {
                place.insert(self.object.kernel_probe(name, BPF_PROG_TYPE_RAW_TRACEPOINT)?)
            }
        };
        self.tracepoints.push(sys::link_tracepoint(program.as_fd(), &CString::new(probe.name)?)?);
        Ok(())
    }

    /// The reader of the programs' log lines, under `--verbose`.
    pub fn logger(&self) -> Option<Logger> {
        let program = self.programs.values().next().filter(|_| log::log_enabled!(log::Level::Debug))?;
        Logger::init_from_id(sys::program_id(program.as_fd()).ok()?).ok()
    }

    /// The counters for which every probe is in place.
    pub fn counters(&self) -> impl Iterator<Item = IaCounter> {
        let is_fed =
            |counter: &IaCounter| self.missing.iter().all(|(probe, _)| !probe.feeds.contains(counter));
        PROBES.iter().flat_map(|probe| probe.feeds).copied().filter(is_fed)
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
