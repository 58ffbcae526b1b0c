//! One traced process: keeps its probes in step with its libraries and its objects, and knows when they were not.

mod control_events;
mod discover;
mod wrap;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Instant;

use anyhow::{Context, Result};
use rdmatrace_common::calls::Target;
use rdmatrace_common::functions::Role;
use rdmatrace_common::inline::Table;

use super::{Kit, QUIET};
use crate::model::GapKind;
use crate::model::Id;
use crate::source::arch::exits;
use crate::source::bpf::perf::{self, Lasts};
use crate::source::clock::monotonic_ns;
use crate::source::control::objects::Objects;
use crate::source::datapath::DataPath;
use crate::source::datapath::inline::Wrappers;
use crate::source::draft::Draft;
use crate::source::process::memory::{Memory, threads};
use crate::source::process::scan::Scan;
use crate::source::process::text::ProcessText;
use crate::source::queues::facts::ProcessFacts;
use crate::source::uprobes::hooks::{Hooks, Place, Plan};

/// One process, across its execs.
pub struct Tracee {
    pub id: Id,
    /// Whether it is a part of a launched tree.
    pub is_launched: bool,
    pub memory: Memory,
    pub objects: Objects,
    pub scan: Option<Scan>,
    pub data_path: DataPath,
    /// Why the inline engine has refused this process, if it has.
    pub refusal: Option<String>,
    /// The links through which its forked children report.
    pub fork_links: Vec<OwnedFd>,
    scan_due: Instant,
    hooks: Hooks,
    /// The inline engine's tripwires, and how many of the objects that are due they cover.
    tripwires: (Hooks, usize),
    target: Target,
    /// What each function pointer that we have met points to, until libraries change.
    pointers: HashMap<u64, Place>,
    /// The `poll_cq` of each provider whose control functions are probed, likewise.
    providers: HashSet<u64>,
    /// An address in each provider whose functions for QPs are still to be predicted.
    new_providers: Vec<u64>,
    /// Since when it is counted, so that a function which is only now probed may have been called unseen.
    counting_ns: Option<u64>,
}

/// Gives the wrappers that count in `table` what the probes have from `target`.
fn tell_wrappers(table: &Table, target: &Target) {
    table.idle_ns.set(target.idle_ns);
    let layout: [u64; 4] = zerocopy::transmute!(target.layout);
    table.layout.iter().zip(layout).rev().for_each(|(word, value)| word.set(value));
}

impl Tracee {
    /// A tracee without probes so far. If it `is_launched`, a thread that needs a new probe waits for that.
    pub fn new(kit: &Kit, id: Id, pid: u32, is_launched: bool) -> Result<Self> {
        let data_path = DataPath::new(kit.engine);
        let idle_ns = if is_launched { 0 } else { u64::MAX };
        let target = Target { is_launched: is_launched.into(), idle_ns, ..Target::default() };
        // First, so that an exec is reported if it makes the memory that we open the old one.
        kit.programs.targets.insert(pid, target, true)?;
        let memory = Memory::open(pid).inspect_err(|_| kit.programs.targets.remove(pid));
        Ok(Self {
            id,
            memory: memory.with_context(|| format!("cannot read the memory of process {pid}"))?,
            objects: Objects::new(id, pid),
            is_launched,
            new_providers: Vec::new(),
            scan: None,
            refusal: None,
            fork_links: Vec::new(),
            scan_due: Instant::now(),
            hooks: Hooks::new(is_launched || !data_path.is_probed()),
            data_path,
            tripwires: Default::default(),
            target,
            pointers: HashMap::new(),
            providers: HashSet::new(),
            counting_ns: is_launched.then_some(0),
        })
    }

    /// Changes what the probes know of this process.
    pub fn retarget(&mut self, kit: &Kit, change: impl FnOnce(&mut Target)) {
        change(&mut self.target);
        let _ = kit.programs.targets.insert(self.memory.pid, self.target, true);
        if let Some(table) = self.data_path.wrappers().and_then(Wrappers::table) {
            tell_wrappers(table, &self.target);
        }
    }

    /// From now on, a call that goes unseen makes the report incomplete.
    pub fn begin_counting(&mut self) {
        self.counting_ns = Some(monotonic_ns());
    }

    /// When its latest probe or tripwire went in.
    pub fn hooked_ns(&self) -> u64 {
        self.hooks.changed_ns.max(self.tripwires.0.changed_ns)
    }

    /// Tells the counting where the queues are, and when they were proven idle with every hook in place.
    pub fn learn(&mut self, kit: &Kit, facts: &ProcessFacts) {
        let hooked_ns =
            self.counting_ns.filter(|_| !self.objects.contexts.is_empty()).map(|ns| ns.max(self.hooked_ns()));
        let is_proof = |idle: &Range<u64>| {
            hooked_ns.is_some_and(|ns| idle.end >= idle.start.max(ns) + QUIET.as_nanos() as u64)
        };
        let idle_ns =
            facts.idle_ns.clone().filter(is_proof).map_or(u64::MAX, |idle| idle.end).min(self.target.idle_ns);
        // The wrappers may be reading it, so it is given only once.
        let layout = if self.target.layout.provider == 0 { facts.layout } else { self.target.layout };
        if (idle_ns, layout) != (self.target.idle_ns, self.target.layout) {
            log::debug!(
                "process {} has {layout:x?}, and is proven idle: {}",
                self.memory.pid,
                idle_ns != u64::MAX
            );
            self.retarget(kit, |target| (target.idle_ns, target.layout) = (idle_ns, layout));
        }
    }

    /// Whether it has probes that [`Self::shed`] would remove.
    pub fn may_shed(&self) -> bool {
        !self.hooks.data_links.is_empty()
    }

    /// Removes the probes on its data path, for good.
    pub fn shed(&mut self, kit: &mut Kit) {
        kit.linker.close(self.hooks.shed());
    }

    /// Whether its data path is no longer probed.
    pub fn is_shed(&self) -> bool {
        self.hooks.is_shed()
    }

    /// The probes that a child of it needs.
    pub fn plan(&self) -> (Plan, i64) {
        (self.hooks.plan.clone(), self.target.errno_offset)
    }

    /// Its links, whose closing removes its probes.
    pub fn into_links(self) -> Vec<OwnedFd> {
        self.hooks.into_links().into_iter().chain(self.tripwires.0.links).chain(self.fork_links).collect()
    }

    /// Puts a failure in `health`, unless it came from the process being gone.
    pub fn report<T>(&self, draft: &mut Draft, result: Result<T>) {
        if let Err(error) = result
            && !self.memory.is_gone()
        {
            draft.miss(
                GapKind::ProbeFailed,
                Some(self.memory.pid),
                format!("in process {}: {error:#}", self.memory.pid),
            );
        }
    }

    /// Notes that it may have called `what` unseen.
    pub fn came_late(&self, draft: &mut Draft, what: &str) {
        if self.counting_ns.is_some() {
            super::came_late(draft, self.memory.pid, what, self.is_launched);
        }
    }

    /// Probes a process that is already running.
    pub fn attach(&mut self, kit: &mut Kit, draft: &mut Draft) -> Result<()> {
        if let Some(wrappers) = self.data_path.wrappers_mut() {
            self.memory.refresh()?;
            let checked = wrappers.reserve(&self.memory);
            self.unless_refused(kit, checked)?;
        }
        self.follow_libraries(kit, draft)
    }

    /// Gives a child that was just forked the probes of its parent.
    pub fn inherit(&mut self, kit: &mut Kit, (plan, errno_offset): (Plan, i64)) -> Result<()> {
        self.hooks = Hooks::from_plan(plan);
        self.retarget(kit, |target| target.errno_offset = errno_offset);
        self.memory.refresh()?;
        self.commit(kit).map(drop)
    }

    /// Has its forked children report, as they may use its queues, unless that is seen to already.
    pub fn follow_forks(&mut self, kit: &mut Kit) -> Result<()> {
        let text = ProcessText { memory: &self.memory, images: &kit.images };
        if !self.fork_links.is_empty() {
            return Ok(());
        }
        let images = discover::watched_images(text)?;
        let (libc, fork) = (images.iter().find_map(|(_, image)| Some((image, image.fork.as_ref()?))))
            .context("cannot follow its forks, as its C library has no symbols")?;
        let rets = exits::rets(&libc.code(fork)?, fork.start);
        let program = kit.programs.fork_exit.as_ref().context("no command was launched")?;
        let event = kit.linker.inheritable(program, libc, &rets).context("cannot follow its forks")?;
        for tid in threads(self.memory.pid)? {
            match perf::open_inherited_event(event, tid, Lasts::UntilExec) {
                // It has exited meanwhile.
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                link => self.fork_links.push(link.context("cannot follow its forks")?),
            }
        }
        Ok(())
    }

    /// Starts over after an exec. Its probes carry on, unless they are older than `lost_ns`.
    pub fn restart(&mut self, kit: &mut Kit, draft: &mut Draft, lost_ns: Option<u64>) -> Result<()> {
        kit.linker.close(std::mem::take(&mut self.tripwires).0.links);
        if lost_ns > Some(self.hooks.began_ns) {
            let fresh = Hooks::new(self.is_launched || !self.data_path.is_probed());
            kit.linker.close(std::mem::replace(&mut self.hooks, fresh).into_links());
            // They may have gone in just after the exec, and two probes on one function would count twice.
            if !self.is_launched {
                kit.linker.await_closed();
            }
            self.hooks.began_ns = monotonic_ns();
        }
        (self.objects, self.scan) = (Objects::new(self.id, self.memory.pid), None);
        self.data_path = DataPath::new(kit.engine);
        self.memory = Memory::open(self.memory.pid)?;
        self.retarget(kit, |target| {
            (target.errno_offset, target.region_bytes, target.layout) = Default::default()
        });
        self.follow_libraries(kit, draft)
    }

    /// Owns up to each device that was opened before libibverbs was probed.
    pub fn judge_openings(&mut self, draft: &mut Draft) {
        if self.objects.coverage.take_missed_open() {
            self.came_late(draft, "libibverbs");
        }
    }

    /// Catches what no probe reports: a device in use without the control probes.
    pub fn audit(&mut self, kit: &mut Kit, draft: &mut Draft) -> Result<()> {
        self.judge_openings(draft);
        if self.hooks.has(Role::Open) || self.scan.is_some() {
            Ok(())
        } else if self.memory.device_fds().len() > self.objects.contexts.len() {
            self.follow_libraries(kit, draft)?;
            self.begin_scan(kit, draft)
        } else {
            Ok(())
        }
    }
}
