//! One traced process: keeps its probes in step with its libraries and its objects, and knows when they were not.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rdmatrace_common::calls::{Call, Point, Target};
use rdmatrace_common::functions::{CONTEXT, CQ_EX, Function, Pointers, QP_EX, Role};
use rdmatrace_common::tables::Key;
use rdmatrace_common::verbs;
use zerocopy::{FromBytes, IntoBytes};

use super::objects::Objects;
use super::probes::hooks::{Hooks, Place};
use super::process::memory::{Memory, file_name};
use super::process::placement::{self, ErrnoOffset};
use super::process::scan::{self, Found, Scan};
use super::{Kit, SCAN_PAUSE, SCAN_SLICE, collect, control};
use crate::model::{Counter, Engine, IaCounter, Id, QpState};
use crate::source::draft::{Draft, edit};
use crate::source::targets::Targets;

/// How long the scan of memory may delay the attach. The rest is read afterwards, a slice at a time.
const FIRST_SCAN: Duration = Duration::from_millis(100);
/// The files whose symbols we need, besides the executable, by the start of their name.
const LIBRARIES: [&str; 4] = ["libibverbs", "ld-", "libc.so", "libc-2"];

/// One process, across its execs.
pub struct Tracee {
    pub id: Id,
    pub memory: Memory,
    pub objects: Objects,
    pub scan: Option<Scan>,
    scan_due: Instant,
    hooks: Hooks,
    target: Target,
    /// What each function pointer that we have met points to, until libraries change.
    pointers: HashMap<u64, Place>,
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
            scan: None,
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
            self.memory.refresh()?;
            self.begin_scan(kit, draft)?;
        }
        Ok(false)
    }

    fn commit(&mut self, kit: &mut Kit) -> Result<bool> {
        self.hooks.commit(&kit.programs, &mut kit.linker, &mut kit.images, &self.memory)
    }

    /// Probes the loader and libibverbs, wherever they are mapped now.
    fn follow_libraries(&mut self, kit: &mut Kit, draft: &mut Draft) -> Result<()> {
        self.memory.refresh()?;
        self.pointers.clear();
        let executable = fs::read_link(self.memory.proc("exe")).map(procfs::process::MMapPath::Path).ok();
        let is_library = |name: &str| LIBRARIES.iter().any(|start| name.starts_with(start));
        let mut errno_offset = None;
        for map in self.memory.code().filter(|map| {
            Some(&map.pathname) == executable.as_ref() || file_name(map).is_some_and(is_library)
        }) {
            let image = kit.images.of(&self.memory, map)?;
            self.hooks.want_exports(&image)?;
            if let Some(function) = image.errno_location.as_ref().filter(|_| self.target.errno_offset == 0) {
                let address = map.address.0.wrapping_add(function.start).wrapping_sub(map.offset);
                errno_offset = match placement::errno_offset(&image.code(function)?) {
                    Some(ErrnoOffset::Constant(offset)) => Some(offset),
                    Some(ErrnoOffset::Stored(distance)) => self.memory.read(address.wrapping_add(distance)),
                    None => errno_offset,
                };
            }
        }
        let is_new = self.commit(kit)?;
        self.hooks.list_addresses(&kit.programs, &mut kit.images, &self.memory)?;
        if let Some(offset) = errno_offset {
            self.retarget(kit, |target| target.errno_offset = offset);
        }
        // A device that is open by now was opened unseen. The control probes are in, so no object can slip past the scan.
        if !self.counting || (is_new && self.objects.contexts.is_empty()) {
            self.begin_scan(kit, draft)
        } else {
            Ok(())
        }
    }

    fn begin_scan(&mut self, kit: &mut Kit, draft: &mut Draft) -> Result<()> {
        self.scan = Scan::begin(&self.memory);
        self.advance_scan(kit, draft, FIRST_SCAN, true)
    }

    /// Scans a little more of the memory, if that is due.
    pub fn scan_on(&mut self, kit: &mut Kit, draft: &mut Draft) -> Result<()> {
        if Instant::now() < self.scan_due { Ok(()) } else { self.advance_scan(kit, draft, SCAN_SLICE, false) }
    }

    fn advance_scan(&mut self, kit: &mut Kit, draft: &mut Draft, time: Duration, first: bool) -> Result<()> {
        let Some(scan) = &mut self.scan else { return Ok(()) };
        let Found { contexts, qps } = scan.advance(&self.memory, Instant::now() + time);
        let (is_finished, lacks_a_context) = (scan.is_finished(), scan.lacks_a_context());
        self.scan_due = Instant::now() + if lacks_a_context { Duration::ZERO } else { SCAN_PAUSE };
        self.scan.take_if(|_| is_finished);
        contexts.into_iter().try_for_each(|address| self.adopt_context(kit, draft, address).map(drop))?;
        let mut seen = HashSet::new();
        for (address, qp) in &qps {
            self.adopt_cqs(kit, draft, qp)?;
            self.objects.adopt_qp(draft, *address, qp, false);
            if let Some(words) =
                self.read_pointers(*address, QP_EX).filter(|words| seen.insert(words.clone()))
            {
                self.want(kit, QP_EX, &words)?;
            }
        }
        if first && is_finished && !self.counting && kit.engine == Engine::Probe {
            collect::seed_cqs(&kit.programs, self.memory.pid, &qps);
        }
        if self.commit(kit)? && self.counting {
            self.came_late(draft, "its provider");
        }
        Ok(())
    }

    fn read_pointers(&self, object: u64, pointers: Pointers) -> Option<Vec<u64>> {
        let (start, mut words) = (object.wrapping_add_signed(pointers.start), vec![0_u64; pointers.words]);
        self.memory.is_private(start).then(|| self.memory.read_into(start, &mut words[..]))??;
        Some(words)
    }

    /// Asks for probes on the functions that `words` of an object point to, and returns those.
    fn want(&mut self, kit: &mut Kit, pointers: Pointers, words: &[u64]) -> Result<Vec<(Function, Place)>> {
        let word = |offset: i64| words[(offset - pointers.start) as usize / 8];
        // Code that is mapped nowhere is private data that only lies where an extended object has its pointers.
        let is_code = |(offset, _): &&(i64, Function)| self.memory.is_executable(word(*offset));
        let mut wanted = Vec::new();
        if pointers.slots[..3].iter().all(|slot| is_code(&slot)) {
            let is_probed =
                |(_, function): &&(i64, Function)| kit.engine == Engine::Probe || function.role >= Role::Open;
            for &(offset, function) in pointers.slots.iter().filter(is_code).filter(is_probed) {
                let place = match self.pointers.get(&word(offset)) {
                    Some(place) => *place,
                    None => (self.hooks.want_pointer(&mut kit.images, &self.memory, word(offset), function))
                        .with_context(|| format!("cannot probe its {:?} function", function.role))?,
                };
                self.pointers.insert(word(offset), place);
                wanted.push((function, place));
            }
        }
        Ok(wanted)
    }

    /// Lists the context at `address`, which we did not see opened, unless it is listed. Tells whether it is one.
    fn adopt_context(&mut self, kit: &mut Kit, draft: &mut Draft, address: u64) -> Result<bool> {
        if self.objects.contexts.contains_key(&address) {
            return Ok(true);
        }
        if !self.memory.is_private(address) {
            self.memory.refresh()?;
        }
        let name = self
            .memory
            .read::<u64>(address)
            .and_then(|device| self.memory.read::<[u64; 8]>(device.wrapping_add(verbs::DEVICE_NAME)));
        let (Some(name), Some(words), Some(_)) =
            (name, self.read_pointers(address, CONTEXT), scan::context_fd(&self.memory, address))
        else {
            return Ok(false);
        };
        let ia = self.objects.open(draft, address, &control::device_name(&name), self.provider(&words), true);
        if let Some(ia) = edit(&mut draft.world.ias, ia).filter(|_| !self.hooks.has(Role::Open)) {
            IaCounter::ALL[..=IaCounter::MrLiveBytes as usize]
                .iter()
                .for_each(|counter| ia.counters.set(*counter, None));
            let detail = format!(
                "process {} has libibverbs built in without its symbols, so its control calls are not seen",
                self.memory.pid
            );
            draft.world.health.miss("no-symbols", detail);
        }
        self.want(kit, CONTEXT, &words)?;
        Ok(true)
    }

    fn provider(&self, context_words: &[u64]) -> Option<String> {
        let poll_cq = context_words[(CONTEXT.slots[0].0 - CONTEXT.start) as usize / 8];
        self.memory.code_at(poll_cq).and_then(file_name).map(str::to_owned)
    }

    /// Lists the CQs of `qp` that we did not see created.
    fn adopt_cqs(&mut self, kit: &mut Kit, draft: &mut Draft, qp: &verbs::Qp) -> Result<()> {
        for address in [qp.send_cq, qp.recv_cq] {
            if address != 0 && !self.objects.has_cq(address) {
                let size = self.memory.read(address).map(|cq: verbs::Cq| cq.cqe);
                self.objects.adopt_queue(draft, Key::CQ, qp.context, address, size);
                if let Some(words) = self.read_pointers(address, CQ_EX) {
                    self.want(kit, CQ_EX, &words)?;
                }
            }
        }
        Ok(())
    }

    /// Whether the thread of `call` runs no further until we let it. One that blocks SIGURG does not stop.
    fn is_waiting(&self, call: &Call) -> bool {
        let task =
            || procfs::process::Process::new(call.pid as i32)?.task_from_tid(call.tid as i32)?.status();
        call.held != 0 && task().is_ok_and(|status| status.sigblk >> (libc::SIGURG - 1) & 1 == 0)
    }

    /// Acts on one call: first the probes that it makes necessary, since the process may be about to need them.
    pub fn answer(
        &mut self,
        kit: &mut Kit,
        draft: &mut Draft,
        targets: &mut Targets,
        call: &Call,
    ) -> Result<()> {
        let Some(function) = Function::from_code(call.code) else { return Ok(()) };
        if function.role == Role::Loader {
            let had_library = self.hooks.has(Role::Open);
            let followed = self.follow_libraries(kit, draft);
            if self.hooks.has(Role::Open) != had_library {
                targets.survey(draft, self.id);
            }
            // Where probes carry no cookie, one at an address that we had not listed yet is taken for the loader's.
            let cookie = kit.programs.points.get(Point { pid: call.pid.into(), value: call.address });
            if cookie.is_some_and(|cookie| cookie as u16 != call.code) {
                self.came_late(draft, "libibverbs");
            }
            return followed;
        }
        let hooked = self.hook(kit, draft, call, function);
        if hooked.is_err() {
            self.came_late(draft, "its provider");
        }
        control::apply(&mut self.objects, &mut kit.connections, draft, &self.memory, call, function);
        if function.role == Role::Open || (call.errno != 0 && function.role.creates()) {
            targets.survey(draft, self.id);
        }
        hooked
    }

    fn hook(&mut self, kit: &mut Kit, draft: &mut Draft, call: &Call, function: Function) -> Result<()> {
        let (role, succeeded) = (function.role, call.errno == 0);
        let qp =
            verbs::Qp::read_from_prefix(call.object.as_bytes()).map(|(qp, _)| qp).ok().filter(|_| succeeded);
        if role == Role::Open && succeeded {
            self.objects.open(
                draft,
                call.address,
                &control::device_name(&call.object),
                self.provider(&call.pointers),
                false,
            );
        } else if role != Role::Open
            && role != Role::Close
            && !self.adopt_context(kit, draft, call.context)?
            && succeeded
        {
            self.came_late(draft, "libibverbs");
        }
        if let Some(qp) = qp.filter(|_| matches!(role, Role::CreateQp | Role::ModifyQp | Role::MetQp)) {
            self.adopt_cqs(kit, draft, &qp)?;
        }
        let was_unseen = self.hooks.has_pending();
        let wanted = match function.pointers().filter(|_| call.fingerprint != 0) {
            Some(pointers) => self.want(kit, pointers, &call.pointers)?,
            None => Vec::new(),
        };
        self.commit(kit)?;
        if call.fingerprint != 0 && role != Role::Open {
            let _ =
                kit.programs.known.insert(Point { pid: call.pid.into(), value: call.fingerprint }, 0, true);
        }

        // When the last of the functions with these roles was probed, if that was after they could have been called.
        let gap_until = |has_role: fn(Role) -> bool| {
            let since_ns = wanted
                .iter()
                .filter(|(function, _)| has_role(function.role))
                .map(|(_, place)| self.hooks.since_ns(*place))
                .max();
            since_ns.filter(|since_ns| *since_ns > call.returned_ns && !self.is_waiting(call))
        };
        let (any_gap, builder_gap) = (gap_until(|_| true), gap_until(|role| role != Role::WrComplete));
        let Some(context) = self.objects.contexts.get_mut(&call.context).filter(|_| succeeded) else {
            return Ok(());
        };
        let missed = match role {
            Role::Open => {
                context.hooked_ns = any_gap.unwrap_or(0);
                false
            }
            Role::MetQp | Role::MetCq | Role::MetSrq => {
                any_gap.is_some() || (!context.late && kit.engine == Engine::Probe)
            }
            Role::CreateCq | Role::CreateSrq => any_gap.is_some() || call.returned_ns < context.hooked_ns,
            Role::CreateQp => call.returned_ns < context.hooked_ns,
            // A provider may change wr_complete at RTS. That was missed only if a builder, which we do see, ran first.
            Role::ModifyQp if qp.is_some_and(|qp| QpState::from(qp.state) == QpState::Rts) => {
                self.objects
                    .unhooked
                    .extend(qp.zip(any_gap).map(|(qp, until_ns)| ((qp.context, qp.qp_num), until_ns)));
                builder_gap.is_some()
            }
            _ => false,
        };
        if missed || was_unseen {
            self.came_late(draft, "its provider");
        }
        Ok(())
    }

    /// Notes a miss if the QP `key` began a request at `first_build_ns`, before its wr_complete was probed.
    pub fn check_first_build(&mut self, draft: &mut Draft, key: (u64, u32), first_build_ns: u64) {
        if first_build_ns != 0
            && self.objects.unhooked.remove(&key).is_some_and(|until_ns| first_build_ns < until_ns)
        {
            self.came_late(draft, "ibv_wr_complete");
        }
    }
}
