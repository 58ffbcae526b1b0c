//! The source that watches verbs calls: the probe and inline engines.

mod activity;
mod arguments;
mod collect;
mod connections;
mod control;
mod inline;
pub mod inspect;
mod objects;
mod probes;
mod process;
mod tracee;

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use rdmatrace_common::calls::Target;

use self::connections::Connections;
use self::probes::Linker;
use self::probes::cost::Cost;
use self::probes::programs::Programs;
use self::process::image::Images;
use self::process::memory::Memory;
use self::tracee::Tracee;
use super::draft::{Draft, monotonic_ns};
use super::ports::gids::Gids;
use super::targets::Targets;
use crate::model::{Engine, EpValues, EvdCounter, EvdValues, Id, SrqValues};

/// A QP that makes no call for this long after the attach is taken to have had nothing outstanding.
const QUIET: Duration = Duration::from_millis(20);
/// Slots are collected early once this many queues were destroyed, so that the tables cannot fill with dead ones.
const DESTROYED_PER_COLLECTION: usize = 2048;
/// The most calls that are taken in one go, so that a flood of them cannot hold up a frame or the end.
const CALLS_PER_DRAIN: usize = 50_000;
/// How long an unfinished scan of memory runs at a time.
const SCAN_SLICE: Duration = Duration::from_millis(2);
/// The pause between slices, once every context is found.
const SCAN_PAUSE: Duration = Duration::from_millis(400);
/// How long a process that executes from a thread, or exits, may be without its main thread.
const EXEC_TIME: Duration = Duration::from_millis(500);

fn has_exited(pid: u32) -> bool {
    let stat = procfs::process::Process::new(pid as i32).and_then(|process| process.stat());
    stat.map_or(true, |stat| stat.state == 'Z' && stat.num_threads == 1)
}

/// An exec makes our calls fail a little before it shows in any other way.
fn is_soon_going(memory: &Memory) -> bool {
    (0..100).any(|_| {
        std::thread::sleep(EXEC_TIME / 100);
        memory.is_going()
    })
}

/// What all tracees share.
struct Kit {
    engine: Engine,
    linker: Linker,
    programs: Programs,
    images: Images,
    connections: Connections,
    cost: Cost,
    gids: Gids,
}

/// Watches the verbs calls of any number of processes.
pub struct Tracer {
    tracees: HashMap<u32, Tracee>,
    kit: Kit,
    /// The threads that the probes have sent SIGURG.
    held: HashSet<u32>,
    destroyed: usize,
    quiet_at: Option<Instant>,
}

impl Tracer {
    /// Loads the programs, and tells `draft` which counters they make known.
    pub fn load(engine: Engine, draft: &mut Draft) -> Result<Self> {
        probes::check_kernel()?;
        let programs = Programs::load(engine == Engine::Probe).map_err(probes::explain)?;
        control::COUNTED.iter().for_each(|counter| draft.blank_ia.set(*counter, Some(0)));
        (draft.blank_ep, draft.blank_srq) = (EpValues::ZERO, SrqValues::ZERO);
        draft.blank_evd = EvdValues::ZERO;
        draft.blank_evd.set(EvdCounter::CmEvents, None);
        if programs.settings.switches_offset == 0 {
            draft.blank_evd.set(EvdCounter::WaitsBlocked, None);
            draft.world.health.note(
                "no-btf",
                "the kernel has no BTF, so waits_blocked and the errno of failed creations are unknown, and an \
                 exception that is thrown through a verbs call ends the target",
            );
        }
        let kit = Kit {
            engine,
            programs,
            linker: Linker::default(),
            images: Images::default(),
            connections: Connections::default(),
            cost: Cost::default(),
            gids: Gids::new("/sys".into()),
        };
        Ok(Self { kit, tracees: HashMap::new(), held: HashSet::new(), destroyed: 0, quiet_at: None })
    }

    /// Starts on the running processes `pids`, which are listed already, and never holds them.
    pub fn attach(&mut self, draft: &mut Draft, pids: &[u32]) -> Result<()> {
        // One that exits or executes meanwhile is no error: it gets its report like any other.
        for (pid, id) in pids.iter().filter_map(|pid| Some((*pid, draft.process(*pid)?))) {
            let began = Instant::now();
            while !self.tracees.contains_key(&pid) && !has_exited(pid) {
                let tracee = probes::check_target(pid).and_then(|()| Tracee::new(&self.kit, id, pid, false));
                match tracee {
                    Ok(tracee) => _ = self.tracees.insert(pid, tracee),
                    Err(error) if began.elapsed() > EXEC_TIME => return Err(probes::explain(error)),
                    Err(_) => std::thread::sleep(EXEC_TIME / 100),
                }
            }
        }
        for tracee in self.tracees.values_mut() {
            match tracee.attach(&mut self.kit, draft) {
                Err(error) if !is_soon_going(&tracee.memory) => return Err(probes::explain(error)),
                attached => tracee.report(draft, attached),
            }
        }
        for tracee in self.tracees.values_mut() {
            tracee.retarget(&self.kit, |target| target.quiet_ns = monotonic_ns() + QUIET.as_nanos() as u64);
        }
        self.quiet_at = Some(Instant::now() + QUIET);
        Ok(())
    }

    /// Waits until QPs that were idle at the attach can be told from busy ones, and answers calls meanwhile.
    pub async fn settle(&mut self, draft: &mut Draft, targets: &mut Targets) {
        while let Some(at) = self.quiet_at.filter(|at| Instant::now() < *at) {
            let _ = tokio::time::timeout_at(at.into(), self.kit.programs.called()).await;
            self.drain(draft, targets);
            self.catch_up(draft);
        }
    }

    /// Starts on a held process of a launched tree, which has not run yet: the command itself, or a child of `parent`.
    pub fn adopt(&mut self, id: Id, pid: u32, parent: Option<u32>) -> Result<()> {
        if parent.is_none() {
            probes::check_target(pid)?;
        }
        let mut tracee = Tracee::new(&self.kit, id, pid, true).map_err(probes::explain)?;
        if let Some(parent) = parent.and_then(|parent| self.tracees.get(&parent)) {
            tracee.inherit(&mut self.kit, parent)?;
        }
        self.tracees.insert(pid, tracee);
        Ok(())
    }

    /// Process `pid` has executed another program. Its probes are lost if it did that `from_a_thread`.
    pub fn executed(&mut self, draft: &mut Draft, targets: &mut Targets, pid: u32, from_a_thread: bool) {
        self.drain(draft, targets);
        self.restart(draft, targets, pid, from_a_thread);
    }

    fn restart(&mut self, draft: &mut Draft, targets: &mut Targets, pid: u32, probe_anew: bool) {
        self.wind_up(draft, pid, true);
        self.leave_if_unsafe(draft, pid);
        if let Some(tracee) = self.tracees.get_mut(&pid) {
            let restarted = tracee.restart(&mut self.kit, draft, probe_anew);
            tracee.report(draft, restarted);
            targets.survey(draft, tracee.id);
        }
    }

    /// Takes the last counts of process `pid`, which has exited.
    pub fn exited(&mut self, draft: &mut Draft, targets: &mut Targets, pid: u32) {
        self.drain(draft, targets);
        self.leave(draft, pid);
    }

    /// Takes the probes out of process `pid` if it has become one that they could harm.
    fn leave_if_unsafe(&mut self, draft: &mut Draft, pid: u32) {
        if let Some(Err(error)) = self.tracees.contains_key(&pid).then(|| probes::check_returns(pid)) {
            draft.world.health.miss("probe-failed", format!("{error:#}"));
            self.leave(draft, pid);
            self.kit.linker.settle();
        }
    }

    fn leave(&mut self, draft: &mut Draft, pid: u32) {
        self.wind_up(draft, pid, false);
        if let Some(tracee) = self.tracees.remove(&pid) {
            self.kit.programs.targets.remove(pid);
            self.kit.linker.close(tracee.into_links());
            self.kit.images.trim();
        }
    }

    /// Reads and frees all that the kernel keeps for the address space that `pid` had.
    fn wind_up(&mut self, draft: &mut Draft, pid: u32, destroyed: bool) {
        let Some(tracee) = self.tracees.get_mut(&pid) else { return };
        let had_objects = tracee.objects.finish(draft, destroyed);
        if had_objects {
            collect::all(&self.kit, &mut self.tracees, draft, Some(pid));
        }
        collect::forget_process(&mut self.kit, pid, had_objects);
    }

    /// Waits until there may be work for [`Self::drain`].
    pub async fn woken(&self) {
        let scans = self.tracees.values().filter_map(|tracee| tracee.scan.as_ref());
        match scans.map(|scan| if scan.lacks_a_context() { SCAN_SLICE } else { SCAN_PAUSE }).min() {
            Some(pause) => drop(tokio::time::timeout(pause, self.kit.programs.called()).await),
            None => self.kit.programs.called().await,
        }
    }

    /// Does what can wait until the calls are answered: wraps what is left, and scans a little more memory.
    pub fn catch_up(&mut self, draft: &mut Draft) {
        for tracee in self.tracees.values_mut() {
            let scanned = tracee.wrap(&mut self.kit, &[]).and_then(|_| tracee.scan_on(&mut self.kit, draft));
            tracee.report(draft, scanned);
        }
    }

    /// Acts on the calls that the probes have sent.
    pub fn drain(&mut self, draft: &mut Draft, targets: &mut Targets) {
        let began_ns = monotonic_ns();
        for _ in 0..CALLS_PER_DRAIN {
            let Some(call) = self.kit.programs.next_call() else {
                return self.tracees.values_mut().for_each(|tracee| tracee.objects.answered_ns = began_ns);
            };
            if call.held != 0 {
                self.held.insert(call.tid);
            }
            let Some(tracee) = self.tracees.get_mut(&call.pid) else { continue };
            if tracee.has_executed(&call) {
                self.restart(draft, targets, call.pid, false);
                continue;
            }
            let answered = tracee.answer(&mut self.kit, draft, targets, &call);
            tracee.report(draft, answered);
            self.destroyed += tracee.objects.take_destroyed();
            if self.destroyed >= DESTROYED_PER_COLLECTION {
                self.destroyed = 0;
                collect::all(&self.kit, &mut self.tracees, draft, None);
            }
        }
    }

    /// Whether thread `tid`, which has stopped for SIGURG, was sent that by a probe whose call is answered.
    pub fn has_held(&mut self, tid: u32) -> bool {
        self.held.remove(&tid)
    }

    /// Holds no more threads.
    pub fn stop_holding(&mut self) {
        self.tracees
            .values_mut()
            .for_each(|tracee| tracee.retarget(&self.kit, |target: &mut Target| target.hold = 0));
    }

    /// Brings the counters in `draft` up to date.
    pub fn sample(&mut self, draft: &mut Draft, targets: &mut Targets, last: bool) {
        self.drain(draft, targets);
        self.tracees
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|pid| self.leave_if_unsafe(draft, pid));
        let mut executed = Vec::new();
        for (pid, tracee) in &mut self.tracees {
            let audited = tracee.audit(&mut self.kit, draft);
            executed.extend(audited.as_ref().is_ok_and(|has_executed| *has_executed).then_some(*pid));
            tracee.report(draft, audited);
        }
        executed.into_iter().for_each(|pid| self.restart(draft, targets, pid, true));
        self.destroyed = 0;
        if collect::all(&self.kit, &mut self.tracees, draft, None) && last {
            std::thread::sleep(QUIET);
            collect::all(&self.kit, &mut self.tracees, draft, None);
        }
        collect::losses(&mut self.kit, draft);
    }

    /// Counts the connections that were made without the connection manager, which has had its say by now.
    pub fn count_connections(&mut self, draft: &mut Draft, last: bool) {
        self.kit.connections.count(draft, last);
    }

    /// Begins to remove every probe. Dropping the result waits until they are gone.
    pub fn detach(mut self) -> impl Send {
        self.tracees.drain().for_each(|(_, tracee)| self.kit.linker.close(tracee.into_links()));
        self.kit.linker
    }
}
