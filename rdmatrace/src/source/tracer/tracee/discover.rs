//! Finds a process's libraries and objects, and hooks the functions that they have.

use std::fs;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use procfs::process::{MMapPath, MemoryMap};
use rdmatrace_common::functions::{CONTEXT, CQ_EX, Field, Function, Pointers, QP_EX, Role};
use rdmatrace_common::tables::Key;
use rdmatrace_common::verbs;

use super::Tracee;
use crate::model::GapKind;
use crate::source::arch::entry::{self, ErrnoOffset};
use crate::source::control;
use crate::source::draft::{Draft, edit};
use crate::source::process::image::Image;
use crate::source::process::memory::device_name;
use crate::source::process::memory::{file_name, garbles_opcodes};
use crate::source::process::scan::{self, Found, Scan};
use crate::source::process::text::ProcessText;
use crate::source::process::thunks::original_of;
use crate::source::slots::seed;
use crate::source::tracer::{Kit, SCAN_PAUSE, SCAN_SLICE};
use crate::source::uprobes::hooks::Place;

/// How long the scan of memory may delay the attach. The rest is read afterwards, a slice at a time.
const FIRST_SCAN: Duration = Duration::from_millis(100);
/// The files whose symbols we need, besides the executable, by the start of their name.
const LIBRARIES: [&str; 4] = ["libibverbs", "libc.so", "libc-2", "ld-musl"];

/// The executable and those libraries, each with the mapping of its code.
pub(super) fn watched_images<'a>(
    ProcessText { memory, images }: ProcessText<'a>,
) -> Result<Vec<(&'a MemoryMap, Rc<Image>)>> {
    let executable = fs::read_link(memory.proc("exe")).map(MMapPath::Path).ok();
    let is_library = |name: &str| LIBRARIES.iter().any(|start| name.starts_with(start));
    let is_watched = |map: &&MemoryMap| {
        Some(&map.pathname) == executable.as_ref() || file_name(map).is_some_and(is_library)
    };
    memory.code().filter(is_watched).map(|map| Ok((map, images.of(memory, map)?))).collect()
}

impl Tracee {
    /// Puts in the probes that were asked for, and tells whether there were any.
    pub(super) fn commit(&mut self, kit: &mut Kit) -> Result<bool> {
        let text = ProcessText { memory: &self.memory, images: &kit.images };
        // Last, because a function that an object is known to have needs no check at each call.
        for address in self.new_providers.drain(..) {
            self.hooks.want_predicted(text, address)?;
        }
        self.hooks.commit(&kit.programs, &mut kit.linker, text, kit.budget.is_some())
    }

    /// Probes libibverbs, wherever it is mapped now.
    pub(super) fn follow_libraries(&mut self, kit: &mut Kit, draft: &mut Draft) -> Result<()> {
        self.memory.refresh()?;
        self.pointers.clear();
        self.providers.clear();
        let (text, mut errno_offset) = (ProcessText { memory: &self.memory, images: &kit.images }, None);
        let mut has_libibverbs = false;
        for (map, image) in watched_images(text)? {
            has_libibverbs |= image.exports.iter().any(|(_, function)| function.role == Role::Open);
            log::debug!(
                "process {} has {}, with {} verbs functions",
                self.memory.pid,
                image.name,
                image.exports.len()
            );
            self.hooks.want_exports(text, &image)?;
            if kit.programs.gate.is_none() && !self.is_launched {
                self.hooks.want_gate(text, &image)?;
            }
            if image.hides_libibverbs {
                self.lacks_symbols(draft);
            }
            if let Some(function) = image.errno_location.as_ref().filter(|_| self.target.errno_offset == 0) {
                let address = map.address.0.wrapping_add(function.start).wrapping_sub(map.offset);
                errno_offset = match entry::errno_offset(&image.code(function)?) {
                    Some(ErrnoOffset::Constant(offset)) => Some(offset),
                    Some(ErrnoOffset::Stored(distance)) => self.memory.read(address.wrapping_add(distance)),
                    None => errno_offset,
                };
            }
        }
        let is_new = self.commit(kit)?;
        self.hooks
            .list_addresses(&kit.programs, ProcessText { memory: &self.memory, images: &kit.images })?;
        self.retarget(kit, |target| {
            target.errno_offset = errno_offset.unwrap_or(target.errno_offset);
            target.has_libibverbs = has_libibverbs.into();
        });
        // A device that is open by now was opened unseen. The control probes are in, so no object can slip past the scan.
        if self.counting_ns.is_none() || (is_new && self.objects.contexts.is_empty()) {
            self.begin_scan(kit, draft)
        } else {
            Ok(())
        }
    }

    pub(super) fn begin_scan(&mut self, kit: &mut Kit, draft: &mut Draft) -> Result<()> {
        // The process has run on while the probes went in.
        self.memory.refresh()?;
        self.scan = Scan::begin(&self.memory);
        log::debug!("process {} has verbs devices open as {:?}", self.memory.pid, self.memory.device_fds());
        self.advance_scan(kit, draft, FIRST_SCAN, true)
    }

    /// Scans a little more of the memory, if that is due.
    pub fn scan_on(&mut self, kit: &mut Kit, draft: &mut Draft) -> Result<()> {
        if Instant::now() < self.scan_due { Ok(()) } else { self.advance_scan(kit, draft, SCAN_SLICE, false) }
    }

    fn advance_scan(&mut self, kit: &mut Kit, draft: &mut Draft, time: Duration, first: bool) -> Result<()> {
        let Some(scan) = &mut self.scan else { return Ok(()) };
        let Found { contexts, qps } = scan.advance(&self.memory, Instant::now() + time, |_, _| ());
        let (is_finished, lacks_a_context) = (scan.is_finished(), scan.lacks_a_context());
        self.scan_due = Instant::now() + if lacks_a_context { Duration::ZERO } else { SCAN_PAUSE };
        self.scan.take_if(|_| is_finished);
        if is_finished || first || !contexts.is_empty() || !qps.is_empty() {
            let progress = if is_finished { "is finished" } else { "goes on" };
            let (pid, qps) = (self.memory.pid, qps.len());
            log::debug!(
                "the search of process {pid} has found the contexts {contexts:x?} and {qps} QPs, and {progress}"
            );
        }
        // The remains of closed contexts and destroyed QPs may hold anything, which is no reason to give up on the rest.
        let has_remains = contexts.len() > 1 && contexts.len() > self.memory.device_fds().len();
        for address in contexts {
            match self.adopt_context(kit, draft, address) {
                Err(error) if !has_remains => return Err(error),
                adopted => self.report(draft, adopted),
            }
        }
        // Some control calls return from the provider's own code. Until that is probed, a QP could slip past the scan.
        if self.hooks.has_pending_control() {
            self.commit(kit)?;
            self.came_late(draft, "its provider");
            self.memory.refresh()?;
            self.scan = Scan::begin(&self.memory);
            return self.advance_scan(kit, draft, time, first);
        }
        for (address, qp) in &qps {
            let cqs = self.adopt_cqs(kit, draft, qp);
            self.objects.adopt_qp(draft, *address, qp, false);
            let words = self.read_pointers(*address, QP_EX);
            let own = words.map(|words| self.want(kit, *address, QP_EX, &words)).transpose();
            self.report(draft, cqs.and(own));
        }
        if first && is_finished && self.counting_ns.is_none() {
            match self.data_path.wrappers_mut() {
                Some(wrappers) => wrappers.seeds = seed::cq_members(&qps).collect(),
                None => seed::seed_cqs(&kit.programs, self.memory.pid, &qps),
            }
        }
        if self.commit(kit)? | self.lay_tripwires(kit)? {
            self.came_late(draft, "its provider");
        }
        Ok(())
    }

    fn read_pointers(&self, object: u64, pointers: Pointers) -> Option<Vec<u64>> {
        self.memory.read_words(object.wrapping_add_signed(pointers.start), pointers.words)
    }

    /// Asks for hooks on the functions that `words` of `object` point to, and returns those that get a probe.
    pub(super) fn want(
        &mut self,
        kit: &mut Kit,
        object: u64,
        pointers: Pointers,
        words: &[u64],
    ) -> Result<Vec<(Function, Place)>> {
        let word = |offset: i64| pointers.at(words, offset);
        // What points to no code is private data, which lies where an extended object has its pointers.
        let is_code = |offset| self.memory.is_executable(word(offset));
        let mut wanted = Vec::new();
        if !pointers.has_required(is_code) {
            return Ok(wanted);
        }
        if let Some(wrappers) = self.data_path.wrappers_mut() {
            wrappers.want(object, pointers);
        }
        let is_garbled = |slot: &(i64, Function)| {
            *slot == Field::Opcode.slot() && self.memory.code_at(word(slot.0)).is_some_and(garbles_opcodes)
        };
        let text = ProcessText { memory: &self.memory, images: &kit.images };
        let is_probed = self.data_path.is_probed();
        for &(offset, function) in pointers
            .slots
            .iter()
            .filter(|slot| (is_probed || slot.1.role >= Role::Open) && is_code(slot.0) && !is_garbled(slot))
        {
            let place = match self.pointers.get(&word(offset)) {
                Some(place) => *place,
                None => {
                    let address = original_of(&self.memory, word(offset));
                    let place = (self.hooks.want_pointer(text, address, function))
                        .with_context(|| format!("cannot probe its {:?} function", function.role))?;
                    if function.role == Role::PostSend && !self.is_launched {
                        self.new_providers.push(address);
                    }
                    *self.pointers.entry(word(offset)).or_insert(place)
                }
            };
            wanted.push((function, place));
        }
        if pointers.start == CONTEXT.start && self.providers.insert(word(CONTEXT.slots[0].0)) {
            self.hooks.want_dispatched(text, object)?;
        }
        Ok(wanted)
    }

    /// Lists the context at `address`, which we did not see opened, unless it is listed. Tells whether it is one.
    pub(super) fn adopt_context(&mut self, kit: &mut Kit, draft: &mut Draft, address: u64) -> Result<bool> {
        if self.objects.contexts.contains_key(&address) {
            return Ok(true);
        }
        if scan::context_fd(&self.memory, address).is_none() {
            self.memory.refresh()?;
        }
        let name = self.memory.device_name(address);
        let (Some(name), Some(words), Some(_)) =
            (name, self.read_pointers(address, CONTEXT), scan::context_fd(&self.memory, address))
        else {
            log::debug!("process {} has no open context at {address:#x}", self.memory.pid);
            return Ok(false);
        };
        let provider = self.provider(&words);
        log::debug!(
            "process {} has a context at {address:#x}, of the provider {provider:?}",
            self.memory.pid
        );
        // One that is still being opened has libibverbs' stubs. Its first control call brings us back here.
        if provider.as_ref().is_some_and(|name| name.starts_with("libibverbs")) {
            return Ok(false);
        }
        let ia = self.objects.open(draft, address, &device_name(&name), provider, true);
        if let Some(ia) = edit(&mut draft.world.ias, ia).filter(|_| !self.hooks.has(Role::Open)) {
            control::COUNTED.iter().for_each(|counter| ia.counters.set(*counter, None));
            self.lacks_symbols(draft);
        }
        self.want(kit, address, CONTEXT, &words)?;
        Ok(true)
    }

    fn lacks_symbols(&self, draft: &mut Draft) {
        let detail = format!(
            "process {} has libibverbs built in without its symbols, so its control calls are not seen",
            self.memory.pid
        );
        draft.miss(GapKind::NoSymbols, Some(self.memory.pid), detail);
    }

    pub(super) fn provider(&self, context_words: &[u64]) -> Option<String> {
        let poll_cq = CONTEXT.at(context_words, CONTEXT.slots[0].0);
        self.memory.code_at(original_of(&self.memory, poll_cq)).and_then(file_name).map(str::to_owned)
    }

    /// Lists the CQs of `qp` that we did not see created.
    pub(super) fn adopt_cqs(&mut self, kit: &mut Kit, draft: &mut Draft, qp: &verbs::Qp) -> Result<()> {
        for address in [qp.send_cq, qp.recv_cq] {
            if address != 0 && !self.objects.has_cq(address) {
                let size = self.memory.read(address).map(|cq: verbs::Cq| cq.cqe);
                self.objects.adopt_queue(draft, Key::CQ, qp.context, address, size);
                if let Some(words) = self.read_pointers(address, CQ_EX) {
                    self.want(kit, address, CQ_EX, &words)?;
                }
            }
        }
        Ok(())
    }
}
