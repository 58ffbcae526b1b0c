//! Loads the probes that this kernel can take, and tells which counters they give.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::programs::Program;
use rdmatrace_common::kernel::{MEMBERS, Module, Offsets};

use super::kprobe::Kprobes;
use crate::model::IaCounter::{self, *};
use crate::source::btf::Btf;
use crate::source::loader::loader;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../objects/kernel.bpf.o");

const MODULES: [(Module, &str); 3] =
    [(Module::RdmaCm, "rdma_cm"), (Module::IbCm, "ib_cm"), (Module::IbUverbs, "ib_uverbs")];

/// One tracepoint or function.
struct Probe {
    name: &'static str,
    program: &'static str,
    /// The module whose structs it reads. A kprobe's function is in it too.
    module: Module,
    /// The counters that are unknown without it.
    feeds: &'static [IaCounter],
}

const fn probe(name: &'static str, module: Module, feeds: &'static [IaCounter]) -> Probe {
    Probe { name, program: name, module, feeds }
}

/// A tracepoint that runs the program of another.
const fn like(program: &'static str, name: &'static str, feeds: &'static [IaCounter]) -> Probe {
    Probe { name, program, module: Module::RdmaCm, feeds }
}

/// The kprobes come first. They are slow to place, and a connection that is made meanwhile should not be half seen.
#[rustfmt::skip]
const PROBES: &[Probe] = &[
    probe("ib_uverbs_qp_event_handler", Module::IbUverbs, &[AsyncQpErrors]),
    probe("ib_uverbs_cq_event_handler", Module::IbUverbs, &[AsyncCqErrors]),
    probe("ib_uverbs_srq_event_handler", Module::IbUverbs, &[AsyncErrors]),
    probe("ib_uverbs_event_handler", Module::IbUverbs, &[AsyncErrors]),
    probe("rdma_bind_addr", Module::RdmaCm, &[Listen, ListenAny]),
    probe("rdma_listen", Module::RdmaCm, &[Listen, ListenAny, CmListen]),
    probe("cm_recv_handler", Module::IbCm, &[CmRepRx, CmRtuRx, CmDreqRx, CmDrepRx, CmMraRx]),
    probe("cm_id_destroy", Module::RdmaCm, &[ListenFree, ConnRejected, CmDreqTx, CmDrepTx, CmUserRejTx, CmErrRejTx]),
    probe("cm_event_handler", Module::RdmaCm, &[
        ConnRequests, CmReqRx, CmRepRx, CmRtuRx, CmDreqRx, CmDrepRx, CmMraRx, CmUserRejRx, CmErrRejRx, CmActiveEst,
        CmPassiveEst, CmAhReqRx, CmAhResolved, CmErr, CmErrRefused, CmErrReset, CmErrTimeout,
    ]),
    probe("cm_event_done", Module::RdmaCm, &[CmErrReqFullq]),
    probe("cm_disconnect", Module::RdmaCm, &[]),
    probe("icm_send_req", Module::RdmaCm, &[CmReqTx]),
    probe("icm_send_rep", Module::RdmaCm, &[CmRepTx, ConnAccepted]),
    probe("icm_send_rtu", Module::RdmaCm, &[CmRtuTx, CmActiveEst, CmPassiveEst]),
    probe("icm_send_dreq", Module::RdmaCm, &[CmDreqTx]),
    probe("icm_send_drep", Module::RdmaCm, &[CmDrepTx]),
    probe("icm_issue_drep", Module::RdmaCm, &[CmDrepTx]),
    probe("icm_send_rej", Module::RdmaCm, &[CmUserRejTx, CmErrRejTx, ConnRejected]),
    probe("icm_send_sidr_req", Module::RdmaCm, &[CmAhReqTx]),
    probe("icm_send_sidr_rep", Module::RdmaCm, &[CmAhResolved, ConnAccepted, ConnRejected]),
    probe("icm_send_dup_req", Module::RdmaCm, &[CmMraTx, CmErrRejTx]),
    like("icm_send_dup_req", "icm_send_dup_rep", &[CmMraTx]),
    probe("icm_rej_unknown_err", Module::RdmaCm, &[CmErrUnexpected]),
    like("icm_rej_unknown_err", "icm_dreq_unknown_err", &[CmErrUnexpected]),
    like("icm_rej_unknown_err", "icm_mra_unknown_err", &[CmErrUnexpected]),
];

/// The probes that a QP's own connection counters need.
const FOR_EPS: [&str; 4] = ["icm_send_req", "icm_send_dreq", "cm_disconnect", "cm_event_handler"];

/// The probes in place. Dropping this removes them.
pub struct Probes {
    pub object: Ebpf,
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
    pub fn attach() -> Result<Self> {
        ensure!(nix::unistd::geteuid().is_root(), "that needs root");
        ensure!(Path::new("/sys/module/ib_core").exists(), "the kernel's RDMA modules are not loaded");
        let mut offsets: Offsets = [0; MEMBERS.len()];
        let mut btf = Btf::open(None).ok().context("this kernel has no BTF")?;
        let located = MODULES.map(|module| locate(&mut btf, module, &mut offsets));
        drop(btf);

        let (pid, namespace) = (std::process::id(), fs::metadata("/proc/self/ns/pid")?.ino() as u32);
        let object = loader()
            .override_global("OFFSETS", &offsets, true)
            .override_global("TRACER_PID", &pid, true)
            .override_global("TRACER_NAMESPACE", &namespace, true)
            .load(OBJECT)?;
        let kprobes = Kprobes::new(PROBES.len() as u32)?;
        let mut probes = Self { object, kprobes, missing: Vec::new() };
        for probe in PROBES {
            let outcome = match &located[probe.module as usize] {
                Ok(()) => probes.place(probe).map_err(|error| {
                    log::debug!("cannot probe {}: {error:#}", probe.name);
                    let is_ours = error.is::<&str>();
                    if is_ours { error.to_string() } else { format!("{} cannot be probed", probe.name) }
                }),
                Err(error) => Err(error.to_string()),
            };
            probes.missing.extend(outcome.err().map(|reason| (probe, reason)));
        }
        Ok(probes)
    }

    fn place(&mut self, probe: &Probe) -> Result<()> {
        match self.object.program_mut(probe.program) {
            Some(Program::RawTracePoint(program)) => {
                if program.fd().is_err() {
                    program.load()?;
                }
                program.attach(probe.name)?;
                Ok(())
            }
            Some(Program::KProbe(program)) => {
                program.load()?;
                // With its module, a name is unambiguous, and the kernel need not search all its symbols.
                let (_, module) = MODULES[probe.module as usize];
                let prefix = if is_loaded(module) { format!("{module}:") } else { String::new() };
                self.kprobes.attach(&(prefix + probe.name), program.fd()?.as_fd())
            }
            _ => unreachable!("the object has the program {}", probe.program),
        }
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
