//! One traced process: keeps its probes in step with its libraries and its objects, and knows when they were not.

mod answer;
mod discover;
mod unwind;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::time::Instant;

use anyhow::{Context, Result};
use rdmatrace_common::calls::{Call, Target};
use rdmatrace_common::functions::Role;

use super::Kit;
use super::inline::{self, Wrappers};
use super::objects::Objects;
use super::probes::hooks::{Hooks, Place};
use super::process::memory::Memory;
use super::process::scan::Scan;
use crate::model::{Engine, Id};
use crate::source::draft::Draft;

/// One process, across its execs.
pub struct Tracee {
    pub id: Id,
    /// Whether it is a part of a launched tree.
    pub is_launched: bool,
    pub memory: Memory,
    pub objects: Objects,
    pub scan: Option<Scan>,
    /// Under the inline engine, unless that has refused this process.
    pub wrappers: Option<Wrappers>,
    scan_due: Instant,
    hooks: Hooks,
    target: Target,
    /// What each function pointer that we have met points to, until libraries change.
    pointers: HashMap<u64, Place>,
    /// An address in each provider whose functions for QPs are still to be foreseen.
    new_providers: Vec<u64>,
    /// Whether counting has begun, so that a function which is only now probed may have been called unseen.
    counting: bool,
}

impl Tracee {
    /// A tracee without probes so far. If it is `held`, a thread that needs a new probe waits for that.
    pub fn new(kit: &Kit, id: Id, pid: u32, held: bool) -> Result<Self> {
        let memory = Memory::open(pid).with_context(|| format!("cannot read the memory of process {pid}"))?;
        let target = Target { hold: held.into(), quiet_ns: if held { 0 } else { u64::MAX }, errno_offset: 0 };
        kit.programs.targets.insert(pid, target, true)?;
        let (objects, hooks, pointers) = (Objects::new(id, pid), Hooks::default(), HashMap::new());
        Ok(Self {
            id,
            memory,
            objects,
            is_launched: held,
            new_providers: Vec::new(),
            scan: None,
            wrappers: (kit.engine == Engine::Inline).then(|| Wrappers::new(held)),
            scan_due: Instant::now(),
            hooks,
            target,
            pointers,
            counting: held,
        })
    }

    /// Changes what the probes know of this process.
    pub fn retarget(&mut self, kit: &Kit, change: impl FnOnce(&mut Target)) {
        change(&mut self.target);
        let _ = kit.programs.targets.insert(self.memory.pid, self.target, true);
        if let Some(table) = self.wrappers.as_ref().and_then(Wrappers::table) {
            table.quiet_ns.set(self.target.quiet_ns);
        }
    }

    /// Its links, whose closing removes its probes.
    pub fn into_links(self) -> Vec<OwnedFd> {
        self.hooks.links
    }

    /// Puts a failure in `health`, unless it came from the process being gone.
    pub fn report<T>(&self, draft: &mut Draft, result: Result<T>) {
        if let Err(error) = result
            && !self.memory.is_gone()
        {
            draft.world.health.miss("probe-failed", format!("in process {}: {error:#}", self.memory.pid));
        }
    }

    fn came_late(&self, draft: &mut Draft, what: &str) {
        let pid = self.memory.pid;
        let detail = format!(
            "process {pid} may have called {what} before we had hooked that; launch it with `--` to count from the first call"
        );
        draft.world.health.miss("hooked-late", detail);
    }

    /// Probes a process that is already running.
    pub fn attach(&mut self, kit: &mut Kit, draft: &mut Draft) -> Result<()> {
        if self.wrappers.is_some() {
            self.memory.refresh()?;
            inline::check_target(&mut self.memory, false)?;
        }
        let attached = self.follow_libraries(kit, draft);
        self.counting = true;
        attached
    }

    /// Gives a child that was just forked the probes of its `parent`.
    pub fn inherit(&mut self, kit: &mut Kit, parent: &Self) -> Result<()> {
        self.hooks = parent.hooks.for_child(&kit.programs, &mut kit.linker, self.memory.pid)?;
        self.retarget(kit, |target| target.errno_offset = parent.target.errno_offset);
        self.memory.maps.clone_from(&parent.memory.maps);
        self.hooks.list_addresses(&kit.programs, &mut kit.images, &self.memory)
    }

    /// Whether `call` comes from a program that this process has executed since we last looked.
    pub fn has_executed(&self, call: &Call) -> bool {
        call.code == Role::Loader.with(0).code() && self.has_new_memory()
    }

    fn has_new_memory(&self) -> bool {
        self.memory.is_gone() && Memory::open(self.memory.pid).is_ok_and(|memory| !memory.is_gone())
    }

    /// Starts over after an exec. Unless it must `probe_anew`, the probes that it had carry on.
    pub fn restart(&mut self, kit: &mut Kit, draft: &mut Draft, probe_anew: bool) -> Result<()> {
        if probe_anew {
            // Two probes on one function would count twice.
            kit.linker.close(std::mem::take(&mut self.hooks).links);
            kit.linker.settle();
        }
        (self.objects, self.scan) = (Objects::new(self.id, self.memory.pid), None);
        self.wrappers = (kit.engine == Engine::Inline).then(|| Wrappers::new(self.is_launched));
        self.memory = Memory::open(self.memory.pid)?;
        self.retarget(kit, |target| target.errno_offset = 0);
        self.follow_libraries(kit, draft)
    }

    /// Catches what no probe reports: a device in use without the control probes. Tells whether the process has executed.
    pub fn audit(&mut self, kit: &mut Kit, draft: &mut Draft) -> Result<bool> {
        if self.has_new_memory() {
            return Ok(true);
        }
        if !self.hooks.has(Role::Open)
            && self.scan.is_none()
            && self.memory.device_fds().len() > self.objects.contexts.len()
        {
            self.begin_scan(kit, draft)?;
        }
        Ok(false)
    }
}
