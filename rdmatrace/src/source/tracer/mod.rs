//! The source that watches verbs calls. It joins the uprobes, the control calls and each process's data path.

mod budget;
mod collect;
pub mod inspect;
mod losses;
mod shed;
mod tracee;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use procfs::process::Stat;
use rdmatrace_common::calls::Call;
use rdmatrace_common::functions::{Function, Role};

use self::budget::Budget;
use self::shed::CutCalls;
use self::tracee::Tracee;
use super::arch::entry;
use super::clock::monotonic_ns;
use super::control::connections::Connections;
use super::datapath::{DataPath, inline};
use super::draft::Draft;
use super::merge::gids::Gids;
use super::process::image::Images;
use super::process::memory::{Memory, proc_file};
use super::queues::Reading;
use super::queues::facts::ProcessFacts;
use super::targets::Targets;
use super::uprobes::cost::Cost;
use super::uprobes::holds::Holds;
use super::uprobes::hooks::Plan;
use super::uprobes::programs::Programs;
use super::uprobes::{self, Linker};
use super::{control, launch};
use crate::model::GapKind;
use crate::model::{Engine, EpValues, EvdCounter, EvdValues, Id, SrqCounter, SrqValues};

/// How long the queues must stand still once the hooks are in, so that no call which began before is still to move them.
const QUIET: Duration = Duration::from_millis(20);
/// Slots are collected early once this many queues were destroyed, so that the tables cannot fill with dead ones.
const DESTROYED_PER_COLLECTION: usize = 2048;
/// Calls that come this long after a drain began are left to the next, so that a flood holds up no frame and no signal.
const DRAIN_NS: u64 = 20_000_000;
/// How long an unfinished scan of memory runs at a time.
const SCAN_SLICE: Duration = Duration::from_millis(2);
/// The pause between slices, once every context is found.
const SCAN_PAUSE: Duration = Duration::from_millis(400);
/// How long a process that executes from a thread, or exits, may be without its main thread.
const EXEC_TIME: Duration = Duration::from_millis(500);
/// How long a child may take to return from `fork`, whose parent has exited meanwhile.
const FORK_TIME: Duration = Duration::from_secs(10);
/// How long an attach waits for a call of a process with a seccomp filter, so as to refuse it at once if need be.
const FILTER_TIME: Duration = Duration::from_millis(500);

fn came_late(draft: &mut Draft, pid: u32, what: &str, is_launched: bool) {
    log::debug!("process {pid} may have called {what} before that was hooked");
    let remedy = match is_launched {
        true => "it does not wait for a tracer that is stopped or very slow",
        false => "launch it with `--` to count from the first call",
    };
    draft.miss(
        GapKind::HookedLate,
        Some(pid),
        format!("process {pid} may have called {what} before we had hooked that; {remedy}"),
    );
}

fn abandoned(draft: &mut Draft, pid: Option<u32>) {
    draft.miss(
        GapKind::Unwound,
        pid,
        "a verbs call was left by an exception or by longjmp, and is not counted",
    );
}

/// How long the answer to `call` may be put off for the sake of others, if at all.
///
/// Answering it puts probes on functions in which other threads may be waiting. Before Linux 6.12 that drives them out
/// (see rdmatrace-ebpf's `hold`), so those that are further on in their set-up are answered first.
fn patience(call: &Call, role: Role) -> Option<u8> {
    let rank = [Role::Open, Role::Fork, Role::Gate].iter().position(|it| *it == role)?;
    (call.header.ticket != 0).then_some(rank as u8)
}

fn has_exited(pid: u32) -> bool {
    proc_file::<Stat>(pid, "stat").is_none_or(|stat| stat.state == 'Z' && stat.num_threads == 1)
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
    /// Only for making each process's [`DataPath`].
    engine: Engine,
    linker: Linker,
    programs: Programs,
    holds: Holds,
    images: Images,
    connections: Connections,
    cost: Cost,
    budget: Option<Budget>,
    cut_calls: CutCalls,
    gids: Gids,
}

/// Watches the verbs calls of any number of processes.
pub struct Tracer {
    tracees: HashMap<u32, Tracee>,
    kit: Kit,
    /// The calls whose answer is put off, each with its [`patience`].
    postponed: Vec<(u8, Call, Function)>,
    /// What the launched process that exited last would have given a child.
    orphans_plan: Option<(Plan, i64)>,
    /// The links for the forks of processes that have exited, and since when.
    fork_links: VecDeque<(Instant, Vec<OwnedFd>)>,
    gate_link: Option<OwnedFd>,
    destroyed: usize,
    /// Whether the last drain left calls, of which the kernel does not tell again.
    has_backlog: bool,
}

impl Tracer {
    /// Loads the programs, and tells `draft` which counters they make known.
    pub fn load(engine: Engine, budget: Option<f64>, launches: bool, draft: &mut Draft) -> Result<Self> {
        uprobes::check_kernel()?;
        let is_probed = DataPath::new(engine).is_probed();
        let mut programs = Programs::load(is_probed, launches).map_err(uprobes::explain)?;
        if !launches {
            programs.load_uprobes().map_err(uprobes::explain)?;
        }
        let mut holds = Holds::new(programs.globals.clone());
        if launches || !is_probed {
            holds.start().context("cannot start a thread")?;
        }
        control::COUNTED.iter().for_each(|counter| draft.blank_ia.set(*counter, Some(0)));
        (draft.blank_ep, draft.blank_srq) = (EpValues::ZERO, SrqValues::ZERO);
        draft.blank_evd = EvdValues::ZERO;
        draft.blank_evd.set(EvdCounter::CmEvents, None);
        draft.blank_evd.set(EvdCounter::Unpolled, None);
        draft.blank_srq.set(SrqCounter::SrqDepth, None);
        if programs.settings.offsets.voluntary_switches == 0 {
            draft.blank_evd.set(EvdCounter::WaitsBlocked, None);
            let detail =
                "the kernel has no BTF, so waits_blocked and the errno of failed creations are unknown";
            draft.world.health.note(GapKind::NoBtf, detail);
        }
        let kit = Kit {
            engine,
            programs,
            holds,
            linker: Linker::default(),
            images: Images::default(),
            connections: Connections::default(),
            cost: Cost::default(),
            budget: budget.map(|share| Budget::new(share, Instant::now())),
            cut_calls: CutCalls::default(),
            gids: Gids::new("/sys".into()),
        };
        let (tracees, postponed, orphans_plan, fork_links) = Default::default();
        Ok(Self {
            kit,
            tracees,
            postponed,
            orphans_plan,
            fork_links,
            gate_link: None,
            destroyed: 0,
            has_backlog: false,
        })
    }

    /// Starts on the running processes `pids`, which are listed already, and returns once they are counted.
    pub async fn attach(&mut self, draft: &mut Draft, targets: &mut Targets, pids: &[u32]) -> Result<()> {
        // One that exits or executes meanwhile is no error: it gets its report like any other.
        for (pid, id) in pids.iter().filter_map(|pid| Some((*pid, draft.process(*pid)?))) {
            let began = Instant::now();
            while !self.tracees.contains_key(&pid) && !has_exited(pid) {
                let tracee = uprobes::check_target(pid).and_then(|()| Tracee::new(&self.kit, id, pid, false));
                match tracee {
                    Ok(tracee) => _ = self.tracees.insert(pid, tracee),
                    Err(error) if began.elapsed() > EXEC_TIME => return Err(uprobes::explain(error)),
                    Err(_) => std::thread::sleep(EXEC_TIME / 100),
                }
            }
        }
        for tracee in self.tracees.values_mut() {
            match tracee.attach(&mut self.kit, draft) {
                Err(error) if !is_soon_going(&tracee.memory) => return Err(uprobes::explain(error)),
                attached => tracee.report(draft, attached),
            }
        }
        self.tracees.values_mut().for_each(Tracee::begin_counting);
        self.await_quiet(draft, targets).await
    }

    /// When the first of the processes that it has attached to had its data path hooked.
    pub fn hooked_ns(&self) -> Option<u64> {
        self.tracees.values().map(Tracee::hooked_ns).filter(|ns| *ns != 0).min()
    }

    /// Tells the counting what the queues of each process show: where they are, and whether they are all idle.
    pub fn learn(&mut self, reading: &Reading) {
        let facts: HashMap<Id, &ProcessFacts> = reading.iter().map(|(id, facts)| (*id, facts)).collect();
        for tracee in self.tracees.values_mut() {
            if let Some(facts) = facts.get(&tracee.id) {
                tracee.learn(&self.kit, facts);
            }
        }
    }

    /// Answers calls until QPs that were idle at the attach can be told from busy ones, and a busy process is rid of
    /// its tripwires. Fails if the inline engine refuses a process meanwhile.
    async fn await_quiet(&mut self, draft: &mut Draft, targets: &mut Targets) -> Result<()> {
        let began = Instant::now();
        loop {
            let _ = tokio::time::timeout(QUIET / 4, self.kit.programs.called()).await;
            self.drain(draft, targets);
            self.catch_up(draft);
            let refusal =
                |tracee: &mut Tracee| tracee.refusal.take().filter(|_| !is_soon_going(&tracee.memory));
            if let Some(refusal) = self.tracees.values_mut().find_map(refusal) {
                bail!(refusal);
            }
            let is_unjudged =
                |(pid, tracee): (&u32, &Tracee)| tracee.has_tripwires() && inline::has_filter(*pid);
            let is_busy = (self.kit.linker.is_closing() && self.kit.budget.is_none())
                || self.tracees.iter().any(is_unjudged);
            if began.elapsed() >= if is_busy { FILTER_TIME } else { QUIET } {
                return Ok(());
            }
        }
    }

    /// The tracefs event that a launched command is to inherit as its gate, where the kernel has no better.
    pub fn gate_event(&mut self, draft: &mut Draft) -> Option<u64> {
        let Kit { programs, images, linker, .. } = &mut self.kit;
        let program = programs.gate_asprintf.as_ref()?;
        let event = images.host_libc().and_then(|libc| {
            let site =
                |range: &Range<u64>| Ok(range.start + u64::from(entry::place(&libc.code(range)?, 4).offset));
            linker.inheritable(program, &libc, &libc.asprintf.iter().map(site).collect::<Result<Vec<u64>>>()?)
        });
        let cause = "this kernel gives BPF no hook on the opening of files";
        match &event {
            Ok(_) => draft.world.health.note(
                GapKind::NoGate,
                format!("{cause}, so a process with a C library of its own, as in a container, is found only at the next sample"),
            ),
            Err(error) => draft.miss(
                GapKind::NoGate, None,
                format!("{cause}, and {error:#}, so the command's processes are found only at the next sample"),
            ),
        }
        event.ok()
    }

    /// Keeps the link of that event until the detach.
    pub fn keep(&mut self, link: OwnedFd) {
        self.gate_link = Some(link);
    }

    /// Starts on the process `pid` of the launched tree, unless we have.
    fn adopt(&mut self, draft: &mut Draft, targets: &mut Targets, pid: u32) -> Result<()> {
        // Its pid may be that of a process whose exit we have yet to hear of.
        if let Some(id) = draft.process(pid).filter(|id| targets.has_exited(*id)) {
            self.leave(draft, pid);
            targets.retire(draft, id);
        }
        if self.kit.programs.uprobes.is_none() {
            self.kit.holds.expect_delay();
            self.kit.programs.load_uprobes().map_err(uprobes::explain)?;
        }
        if !self.tracees.contains_key(&pid) {
            let id =
                targets.admit(draft, pid).context("it has exited, or is in a PID namespace below ours")?;
            self.tracees.insert(pid, Tracee::new(&self.kit, id, pid, true).map_err(uprobes::explain)?);
        }
        Ok(())
    }

    /// Gives the child `pid`, which has just returned from `fork`, the probes of its parent.
    fn inherit(&mut self, pid: u32) -> Result<()> {
        let parent = proc_file::<Stat>(pid, "stat").context("it has exited")?.ppid as u32;
        let plan = self.tracees.get(&parent).map(Tracee::plan).or_else(|| self.orphans_plan.clone());
        let (plan, child) = plan.zip(self.tracees.get_mut(&pid)).context("its parent is not known")?;
        child.inherit(&mut self.kit, plan)
    }

    /// Process `pid` has executed another program. If a thread did that, it lost the probes that it had at `lost_ns`.
    fn restart(&mut self, draft: &mut Draft, targets: &mut Targets, pid: u32, lost_ns: Option<u64>) {
        self.wind_up(draft, pid, true);
        if let Some(tracee) = self.tracees.get_mut(&pid) {
            self.fork_links.push_back((Instant::now(), std::mem::take(&mut tracee.fork_links)));
            let restarted = tracee.restart(&mut self.kit, draft, lost_ns);
            tracee.report(draft, restarted);
            targets.survey(draft, tracee.id);
        }
    }

    /// Takes the last counts of process `pid`, which has exited.
    pub fn exited(&mut self, draft: &mut Draft, targets: &mut Targets, id: Id, pid: u32) {
        self.drain(draft, targets);
        if self.tracees.get(&pid).is_some_and(|tracee| tracee.id == id) {
            self.leave(draft, pid);
        }
    }

    fn leave(&mut self, draft: &mut Draft, pid: u32) {
        self.wind_up(draft, pid, false);
        if let Some(mut tracee) = self.tracees.remove(&pid) {
            if !tracee.fork_links.is_empty() {
                self.orphans_plan = Some(tracee.plan());
                self.fork_links.push_back((Instant::now(), std::mem::take(&mut tracee.fork_links)));
            }
            self.kit.programs.targets.remove(pid);
            self.kit.linker.close(tracee.into_links());
            self.kit.images.trim();
        }
    }

    /// Reads and frees all that the kernel keeps for the address space that `pid` had.
    fn wind_up(&mut self, draft: &mut Draft, pid: u32, destroyed: bool) {
        let Some(tracee) = self.tracees.get_mut(&pid) else { return };
        tracee.judge_openings(draft);
        let had_objects = tracee.objects.finish(draft, destroyed);
        let is_shed = tracee.is_shed();
        if had_objects {
            collect::all(&self.kit, &mut self.tracees, draft, Some(pid));
        }
        if collect::forget_process(&mut self.kit, pid, had_objects) && !is_shed {
            abandoned(draft, Some(pid));
        }
    }

    /// Waits until there may be work for [`Self::drain`].
    pub async fn woken(&self) {
        if self.has_backlog {
            return tokio::task::yield_now().await;
        }
        let scans = self.tracees.values().filter_map(|tracee| tracee.scan.as_ref());
        let pauses = scans.map(|scan| if scan.lacks_a_context() { SCAN_SLICE } else { SCAN_PAUSE });
        match pauses.chain(self.budget_due().map(|due| due.saturating_duration_since(Instant::now()))).min() {
            Some(pause) => drop(tokio::time::timeout(pause, self.kit.programs.called()).await),
            None => self.kit.programs.called().await,
        }
    }

    /// Does what can wait until the calls are answered: keeps to the budget, wraps what is left, and scans a little more.
    pub fn catch_up(&mut self, draft: &mut Draft) {
        self.keep_to_budget(draft);
        for tracee in self.tracees.values_mut() {
            let scanned =
                tracee.lay_tripwires(&mut self.kit).and_then(|_| tracee.scan_on(&mut self.kit, draft));
            tracee.report(draft, scanned);
        }
    }

    /// Acts on the calls that the probes have sent.
    pub fn drain(&mut self, draft: &mut Draft, targets: &mut Targets) {
        let began_ns = monotonic_ns();
        self.has_backlog = false;
        while !self.has_backlog {
            let Some(call) = self.kit.programs.next_call() else {
                if self.answer_postponed(draft, targets, None) {
                    continue;
                }
                return self.tracees.values_mut().for_each(|tracee| tracee.objects.answered_ns = began_ns);
            };
            self.has_backlog = call.header.time_ns > began_ns + DRAIN_NS;
            let Some(function) = Function::from_code(call.header.code as u16) else { continue };
            while self.answer_postponed(draft, targets, Some(call.header.pid)) {}
            match patience(&call, function.role) {
                Some(patience) => self.postponed.push((patience, call, function)),
                None => self.answer(draft, targets, &call, function),
            }
        }
        while self.answer_postponed(draft, targets, None) {}
    }

    /// Answers the most urgent of the calls that were put off, of process `pid` if given. False if there is none.
    fn answer_postponed(&mut self, draft: &mut Draft, targets: &mut Targets, pid: Option<u32>) -> bool {
        let waiting = self.postponed.iter().enumerate();
        let waiting = waiting.filter(|(_, (_, call, _))| pid.is_none_or(|pid| pid == call.header.pid));
        let Some((index, _)) = waiting.min_by_key(|(_, (patience, ..))| *patience) else { return false };
        let (_, call, function) = self.postponed.remove(index);
        self.answer(draft, targets, &call, function);
        true
    }

    fn answer(&mut self, draft: &mut Draft, targets: &mut Targets, call: &Call, function: Function) {
        let (pid, ticket) = (call.header.pid, call.header.ticket);
        let is_arrival =
            self.kit.programs.settings.launches != 0 && matches!(function.role, Role::Gate | Role::Fork);
        let may_use_queues = is_arrival && function != Role::Gate.with(0);
        if is_arrival && let Err(error) = self.adopt(draft, targets, pid) {
            log::debug!("cannot trace process {pid}: {error:#}");
            if may_use_queues {
                draft.miss(GapKind::ProbeFailed, Some(pid), format!("in process {pid}: {error:#}"));
            }
        }
        let answered = match function.role {
            Role::Exec => {
                self.restart(draft, targets, pid, (function.detail == 1).then_some(call.header.time_ns));
                Ok(())
            }
            Role::Fork => self.inherit(pid),
            _ => match self.tracees.get_mut(&pid) {
                Some(tracee) => tracee.answer(&mut self.kit, draft, targets, call, function),
                None => Ok(()),
            },
        };
        self.charge(pid, function.role);
        let has_waited = self.kit.holds.is_waiting(ticket);
        self.kit.holds.release(ticket);
        if ticket != 0 {
            let waited = Duration::from_nanos(monotonic_ns() - call.header.time_ns);
            log::debug!("process {pid} is answered after {waited:.1?} at {function:?}");
        }
        let Some(tracee) = self.tracees.get_mut(&pid) else { return };
        tracee.report(draft, answered);
        if function.role == Role::Fork && !has_waited {
            tracee.came_late(draft, "its provider");
        }
        if may_use_queues
            && tracee.data_path.is_probed()
            && let Err(error) = tracee.follow_forks(&mut self.kit)
            && !tracee.memory.is_gone()
        {
            draft.world.health.note_of(
                GapKind::ForksUnseen,
                Some(pid),
                format!("in process {pid}: {error:#}"),
            );
        }
        self.destroyed += tracee.objects.take_destroyed();
        if self.destroyed >= DESTROYED_PER_COLLECTION {
            self.destroyed = 0;
            collect::all(&self.kit, &mut self.tracees, draft, None);
        }
    }

    /// Holds no more threads.
    pub fn stop_holding(&mut self) {
        self.kit.holds.stop();
    }

    /// Brings the counters in `draft` up to date.
    pub fn sample(&mut self, draft: &mut Draft, targets: &mut Targets, last: bool) {
        self.drain(draft, targets);
        if self.kit.programs.gate.is_none() && self.kit.programs.settings.launches != 0 {
            for pid in launch::rdma_descendants(std::process::id()) {
                let _ = self.adopt(draft, targets, pid);
            }
        }
        for tracee in self.tracees.values_mut() {
            let audited = tracee.audit(&mut self.kit, draft);
            tracee.report(draft, audited);
        }
        while let Some((_, links)) = self.fork_links.pop_front_if(|(since, _)| since.elapsed() > FORK_TIME) {
            self.kit.linker.close(links);
        }
        self.destroyed = 0;
        if collect::all(&self.kit, &mut self.tracees, draft, None) && last {
            std::thread::sleep(QUIET);
            collect::all(&self.kit, &mut self.tracees, draft, None);
        }
        losses::in_kernel(&mut self.kit, draft);
    }

    /// Counts the connections that were made without the connection manager, which has had its say by now.
    pub fn count_connections(&mut self, draft: &mut Draft, last: bool) {
        self.kit.connections.count(draft, last);
    }

    /// Begins to remove every probe. Dropping the result waits until they are gone.
    pub fn detach(mut self) -> impl Send {
        self.tracees.drain().for_each(|(_, tracee)| self.kit.linker.close(tracee.into_links()));
        self.fork_links.drain(..).for_each(|(_, links)| self.kit.linker.close(links));
        self.kit.linker.close(self.kit.programs.gate.take().into_iter().chain(self.gate_link).collect());
        self.kit.linker
    }
}
