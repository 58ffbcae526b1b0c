//! The inline engine: puts counting wrappers in place of a target's function pointers.
//!
//! Nothing here ever has to be undone. Each step leaves the target working if we die right after it, and the wrappers
//! take themselves out once nobody holds the region's lock.

mod borrow;
mod inject;
mod region;
mod seccomp;
mod swaps;

use std::collections::HashMap;
use std::fs::File;

use anyhow::{Context, Result, bail, ensure};
use libc::user_regs_struct;
use procfs::process::MMPermissions;
use rdmatrace_common::calls::Call;
use rdmatrace_common::functions::{CONTEXT, Pointers};
use rdmatrace_common::inline::{BYTES, CQ_SLOTS, CqSlot, Entry, Lasting, Site, TABLE, Table};
use rdmatrace_common::tables::Key;
use zerocopy::FromZeros;

use self::borrow::Borrowed;
use self::region::Region;
use self::swaps::Swap;
use crate::model::{EpCounter, EvdCounter, World};
use crate::source::clock::monotonic_ns;
use crate::source::embedded;
use crate::source::process::image::Images;
use crate::source::process::memory::{Memory, proc_text};
use crate::source::process::seized::{DEBUGGED, stay_awake};
use crate::source::process::text::ProcessText;
use crate::source::slots::seed::seed;
use crate::source::uprobes::holds::Holds;
use crate::source::uprobes::status_field;

/// About what the wrappers add to a poll, and to a request or a completion, by `cargo xtask bench loops`.
const POLL_NS: u64 = 3;
const REQUEST_NS: u64 = 10;
/// The error when another tracer has the process. It is printed after "process N".
const TAKEN: &str = "has the wrappers of another rdmatrace, which is still running";

/// An estimate of the time that the wrappers have added to the calls that `world` counts.
pub fn cost_ns(world: &World) -> u64 {
    let eps = world
        .activity
        .values()
        .map(|activity| &activity.counters)
        .chain(world.ias.values().map(|ia| &ia.folded));
    let evds =
        world.evds.values().map(|evd| &evd.counters).chain(world.ias.values().map(|ia| &ia.folded_evds));
    let requests = eps.flat_map(|counters| {
        [counters.posts().best(), counters.get(EpCounter::PostRecv)].map(|count| (count, REQUEST_NS))
    });
    let polls = evds.flat_map(|counters| {
        [(counters.get(EvdCounter::Polls), POLL_NS), (counters.get(EvdCounter::Completions), REQUEST_NS)]
    });
    requests
        .chain(polls)
        .fold(0, |sum, (count, ns)| sum.saturating_add(count.unwrap_or(0).saturating_mul(ns)))
}

/// The inline engine's part in one address space.
///
/// A new context is wrapped while the thread that opened it still waits, and so before any other can use it. Objects
/// that are in use already are wrapped by the first thread to hit a tripwire on one of their functions.
#[derive(Default)]
pub struct Wrappers {
    region: Option<Region>,
    /// The process's folder in /proc, locked. It keeps another tracer away until there is a region to do that.
    reservation: Option<File>,
    /// The objects whose pointers are still to be wrapped.
    due: Vec<(u64, Pointers)>,
    /// The address, the context and the members of each CQ, until there is a table to put them in.
    pub seeds: Vec<(u64, u64, u64)>,
    /// Where the pointer to each function that has had a tripwire is kept.
    sites: HashMap<u64, Site>,
}

/// Fails, with the reason, if wrappers cannot be shown to be safe in `memory`. The error goes after "process N".
fn check_target(memory: &Memory) -> Result<()> {
    embedded::check(embedded::WRAPPERS).context("cannot be given the wrappers")?;
    let status = proc_text(memory.pid, "status")?;
    let offsets = proc_text(memory.pid, "timens_offsets").unwrap_or_default();
    if region::is_held(memory) {
        bail!(TAKEN);
    } else if status_field(&status, "x86_Thread_features:").contains("shstk") {
        bail!("uses a shadow stack, under which the inline engine is not known to be safe");
    } else if offsets.split_whitespace().any(|word| word.parse().is_ok_and(|offset: i64| offset != 0)) {
        bail!("has a clock of its own, in a time namespace");
    }
    Ok(())
}

/// Whether process `pid` has a seccomp filter, which can be judged only once a thread has hit a tripwire.
pub fn has_filter(pid: u32) -> bool {
    seccomp::filter_counts(pid).is_ok_and(|counts| !counts.is_empty())
}

impl Wrappers {
    /// Fails, with the reason, if a running process cannot have our wrappers. The error goes after "process N".
    pub fn reserve(&mut self, memory: &Memory) -> Result<()> {
        check_target(memory)?;
        ensure!(status_field(&proc_text(memory.pid, "status")?, "TracerPid:") == "0", DEBUGGED);
        ensure!(self.reservation.insert(File::open(memory.proc(""))?).try_lock().is_ok(), TAKEN);
        Ok(())
    }

    /// The table that the wrappers count in, once they are in the target.
    pub fn table(&self) -> Option<&Table> {
        self.region.as_ref().map(Region::table)
    }

    /// The address of the region in the target, once it is there.
    pub fn base(&self) -> Option<u64> {
        self.region.as_ref().map(|region| region.base)
    }

    /// Asks for the `pointers` of the object at `address` to be wrapped.
    pub fn want(&mut self, address: u64, pointers: Pointers) {
        self.due.push((address, pointers));
    }

    /// How many objects were asked for that are not wrapped yet.
    pub fn due(&self) -> usize {
        self.due.len()
    }

    /// Starts to count in the region at `base`.
    fn open(&mut self, memory: &Memory, base: u64) -> Result<()> {
        log::debug!("process {} has the wrappers' region at {base:#x}", memory.pid);
        let table = self.region.insert(Region::open(memory, base)?).table();
        // A region that an earlier tracer left may give the target access to fewer slots than there are CQs now.
        let slots = base + CQ_SLOTS..base + CQ_SLOTS + seeded_bytes(&self.seeds);
        let open = memory.mapping(slots.start).filter(|map| map.perms.contains(MMPermissions::WRITE));
        if open.is_some_and(|map| map.address.1 >= slots.end) {
            for (address, context, members) in self.seeds.drain(..) {
                let key = Key { address, number: Key::CQ, pid: 0 };
                table.take(key, true, monotonic_ns(), |slot: &CqSlot| seed(&slot.cq, context, members));
            }
        }
        Ok(())
    }

    /// Takes over a region that an earlier tracer left, if we have none.
    fn reuse_region(&mut self, memory: &mut Memory) -> Result<()> {
        // A new context may lie in a mapping of its own.
        memory.refresh()?;
        if self.region.is_some() {
            return Ok(());
        }
        check_target(memory)?;
        region::reusable(memory).map_or(Ok(()), |base| self.open(memory, base))
    }

    /// Room for the stub that maps a region, unless we have one.
    fn room(&mut self, memory: &mut Memory, images: &Images) -> Result<Option<u64>> {
        self.reuse_region(memory)?;
        let room = || {
            inject::find_room(ProcessText { memory, images }).context("has no library with room for the stub")
        };
        self.region.is_none().then(room).transpose()
    }

    /// Has `thread` map a region through a stub at `room`, if that is given.
    fn region(&mut self, memory: &mut Memory, thread: &Borrowed, room: Option<u64>) -> Result<&Region> {
        seccomp::check(memory.pid, thread)?;
        if let Some(room) = room {
            let base = inject::map_region(memory, thread, room, seeded_bytes(&self.seeds))?;
            self.open(memory, base)?;
        }
        self.region.as_ref().context("has no wrappers")
    }

    /// Wraps the context that `call` has opened. False if its thread has not waited.
    pub fn wrap_new_context(
        &mut self,
        memory: &mut Memory,
        images: &Images,
        holds: &Holds,
        call: &Call,
    ) -> Result<bool> {
        let (room, _awake) = (self.room(memory, images)?, stay_awake()?);
        let write = |memory: &Memory, region: &Region| {
            let writer = memory.writer()?;
            let swaps = swaps::of_object(memory, &region.table().lasting, call.address, CONTEXT)?;
            anyhow::Ok(swaps.iter().try_for_each(|swap| writer.write(swap.place, swap.thunk))?)
        };
        match &self.region {
            Some(region) if holds.claim(call.header.ticket) => write(memory, region)?,
            _ => {
                let Some(thread) = Borrowed::take(holds, call.header.ticket)? else { return Ok(false) };
                let region = self.region(memory, &thread, room)?;
                write(memory, region)?;
            }
        }
        self.due.retain(|(address, _)| *address != call.address);
        Ok(true)
    }

    fn due_swaps(&self, memory: &Memory, lasting: &Lasting) -> Result<Vec<Swap>> {
        let swaps =
            self.due.iter().map(|&(address, pointers)| swaps::of_object(memory, lasting, address, pointers));
        Ok(swaps.collect::<Result<Vec<_>>>()?.concat())
    }

    /// The functions that the objects which are due point to, and which so need a tripwire.
    pub fn functions_due(&mut self, memory: &mut Memory) -> Result<Vec<u64>> {
        self.reuse_region(memory)?;
        // Without a region, a table of our own serves to find the same pointers.
        let lasting = Lasting::new_zeroed();
        let swaps = self.due_swaps(memory, self.table().map_or(&lasting, |table| &table.lasting))?;
        if swaps.is_empty() {
            self.due.clear();
        }
        let sites: HashMap<u64, Site> = swaps.iter().map(|swap| (swap.original, swap.site)).collect();
        self.sites.extend(&sites);
        Ok(sites.into_keys().collect())
    }

    /// Has the thread of `call`, which has hit a tripwire, wrap all that is due and begin its call again. False if it
    /// has not waited, so that the call goes uncounted. `prepare` gets the region first.
    pub fn answer_tripwire(
        &mut self,
        memory: &mut Memory,
        images: &Images,
        holds: &Holds,
        call: &Call,
        prepare: impl FnOnce(u64, &Table),
    ) -> Result<bool> {
        let [rdi, rsi, rdx, rcx, r8, r9] = call.arguments;
        let is_from_a_wrapper = self.base().is_some_and(|base| r9.wrapping_sub(base) < BYTES);
        if is_from_a_wrapper && self.due.is_empty() {
            return Ok(true);
        }
        let site = *self.sites.get(&call.address).context("has hit a tripwire that is not ours")?;
        let room = self.room(memory, images)?;
        let Some(thread) = Borrowed::take(holds, call.header.ticket)? else { return Ok(is_from_a_wrapper) };
        self.region(memory, &thread, room)?;
        let region = self.region.as_ref().context("has no wrappers")?;
        let (table, base) = (region.table(), region.base);
        prepare(base, table);
        let swaps = self.due_swaps(memory, &table.lasting)?;
        log::debug!("thread {} wraps {} pointers", call.header.tid, swaps.len());
        let thunk = table.lasting.thunk(call.address, site).context(swaps::TOO_MANY)?;
        // Its first instruction has done nothing that the same registers would not do again.
        let entry =
            user_regs_struct { rdi, rsi, rdx, rcx, r8, r9, rsp: call.stack, ..thread.saved.registers };
        table.lasting.signal_mask.set(thread.saved.signal_mask);
        for swaps in swaps.chunks(table.swaps.list.len()) {
            for (place, swap) in table.swaps.list.iter().zip(swaps) {
                place
                    .iter()
                    .zip([swap.place, swap.old, swap.thunk])
                    .for_each(|(word, value)| word.set(value));
            }
            table.swaps.next.set(0);
            table.swaps.len.set(swaps.len() as u64);
            thread.run(user_regs_struct { rip: region.installer(), r9: entry_of(base, thunk), ..entry })?;
        }
        let rip = if is_from_a_wrapper { call.address } else { thunk };
        thread.resume(user_regs_struct { rip, ..entry })?;
        self.due.clear();
        Ok(true)
    }
}

fn seeded_bytes(seeds: &[(u64, u64, u64)]) -> u64 {
    (seeds.len().min(rdmatrace_common::inline::QUEUES_MAX) * size_of::<CqSlot>()) as u64
}

/// The address of the entry of `thunk`, in the region at `base`.
fn entry_of(base: u64, thunk: u64) -> u64 {
    use rdmatrace_common::inline::{THUNK_BYTES, THUNKS};
    let index = (thunk - base - THUNKS) / THUNK_BYTES;
    base + TABLE + std::mem::offset_of!(Table, lasting.entries) as u64 + index * size_of::<Entry>() as u64
}
