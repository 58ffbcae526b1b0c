//! The inline engine: puts counting wrappers in place of a target's function pointers.
//!
//! Nothing here ever has to be undone. Each step leaves the target working if we die right after it, and the wrappers
//! take themselves out once nobody holds the region's lock.

mod freeze;
mod inject;
mod region;
mod seccomp;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use rdmatrace_common::functions::{CONTEXT, Pointers};
use rdmatrace_common::inline::{MARK, PRIVATE, Site, Table, is_thunk_of};
use rdmatrace_common::verbs::CONTEXT_PRIVATE;

use self::region::Region;
pub use self::region::original_of;
use super::process::image::Images;
use super::process::memory::{Memory, garbles_opcodes, proc_text};
use super::process::scan;
use crate::model::{EpCounter, EvdCounter, World};

/// How far into libibverbs' private table of functions a pointer is looked for.
const PRIVATE_WORDS: usize = 128;

/// About what the wrappers add to a poll, and to a request or a completion, by `cargo xtask bench loops`.
const POLL_NS: u64 = 3;
const REQUEST_NS: u64 = 10;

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
        [counters.posts(), counters.get(EpCounter::PostRecv)].map(|count| (count, REQUEST_NS))
    });
    let polls = evds.flat_map(|counters| {
        [(counters.get(EvdCounter::Polls), POLL_NS), (counters.get(EvdCounter::Completions), REQUEST_NS)]
    });
    requests
        .chain(polls)
        .fold(0, |sum, (count, ns)| sum.saturating_add(count.unwrap_or(0).saturating_mul(ns)))
}

/// The inline engine's part in one address space.
pub struct Wrappers {
    region: Option<Region>,
    /// The objects whose pointers are still to be wrapped.
    due: Vec<(u64, Pointers)>,
    /// Whether this thread is the process's ptracer already.
    is_seized: bool,
}

/// Fails, with the reason, if wrappers cannot be shown to be safe in process `pid`. It leaves the process as it was.
pub fn check_target(memory: &mut Memory, is_seized: bool) -> Result<()> {
    let pid = memory.pid;
    let status = proc_text(pid, "status")?;
    let field = |name| super::probes::status_field(&status, name);
    let offsets = proc_text(pid, "timens_offsets").unwrap_or_default();
    let refuse = |why: &str| bail!("process {pid} {why}; use `--engine probe`");
    if region::is_held(memory) {
        return refuse("has the wrappers of another rdmatrace, which is still running");
    } else if super::probes::has_shadow_stack(&status) {
        return refuse("uses a shadow stack, under which the inline engine is not known to be safe");
    } else if !is_seized && field("TracerPid:") != "0" {
        return refuse("is under a debugger or another tracer, and the inline engine needs ptrace");
    } else if offsets.split_whitespace().any(|word| word.parse().is_ok_and(|offset: i64| offset != 0)) {
        return refuse("has a clock of its own, in a time namespace");
    } else if field("Seccomp:") == "0" && field("Threads:") == "1" {
        return Ok(());
    }
    let filtered = seccomp::filtered_threads(pid)?;
    match filtered.is_empty() {
        true => Ok(()),
        false => freeze::with_all_stopped(memory, is_seized, |_, _| {
            filtered.iter().try_for_each(|tid| seccomp::check(*tid))
        })
        .or_else(|error| refuse(&format!("{error:#}"))),
    }
}

impl Wrappers {
    /// None so far.
    pub fn new(is_seized: bool) -> Self {
        Self { region: None, due: Vec::new(), is_seized }
    }

    /// The table that the wrappers count in, once they are in the target.
    pub fn table(&self) -> Option<&Table> {
        self.region.as_ref().map(Region::table)
    }

    /// Asks for the `pointers` of the object at `address` to be wrapped.
    pub fn want(&mut self, address: u64, pointers: Pointers) {
        self.due.push((address, pointers));
    }

    /// Whether something was asked for that is not wrapped yet.
    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Wraps what was asked for. `prepare` gets the table before any wrapper counts in it.
    pub fn commit(
        &mut self,
        memory: &mut Memory,
        images: &mut Images,
        prepare: impl FnOnce(&Table) + Send,
    ) -> Result<()> {
        let (mut due, region) = (std::mem::take(&mut self.due), &mut self.region);
        let mut room = None;
        // A new context may lie in a mapping of its own.
        memory.refresh()?;
        if let Some(region) = region {
            // A program can open devices faster than it can be stopped. We catch up on those that need nothing by now.
            let is_needed = |&(address, pointers): &(u64, Pointers)| {
                !changes(memory, region, address, pointers).is_ok_and(|changes| changes.is_empty())
            };
            due.retain(is_needed);
            if due.is_empty() {
                return Ok(());
            }
        } else {
            check_target(memory, self.is_seized)?;
            match region::reusable(memory) {
                Some(base) => *region = Some(Region::open(memory, base)?),
                None => room = inject::find_room(memory, images),
            }
        }
        // A word that holds a provider's function can take its thunk whatever it is a part of, even of an object that
        // was just freed. But nobody may free and reuse it between our look and our write.
        freeze::with_all_stopped(memory, self.is_seized, |memory, tids| {
            let region = match region {
                Some(region) => region,
                none => {
                    let base = inject::map_region(
                        memory,
                        tids,
                        room.context("none of its libraries has room for the stub")?,
                    )?;
                    none.insert(Region::open(memory, base)?)
                }
            };
            prepare(region.table());
            let writer = memory.writer()?;
            writer.write(region.base + MARK, 1)?;
            for (address, pointers) in due {
                // From the top down, wr_complete and the setters are wrapped before the builders.
                changes(memory, region, address, pointers)?
                    .into_iter()
                    .rev()
                    .try_for_each(|(place, thunk)| writer.write(place, thunk))?;
            }
            Ok(())
        })
    }
}

/// The places and thunks for the `pointers` of the object at `address`.
fn changes(
    memory: &Memory,
    region: &Region,
    address: u64,
    pointers: Pointers,
) -> Result<BTreeSet<(u64, u64)>> {
    let (mut changes, table, base) = (BTreeSet::new(), region.table(), region.base);
    let Some(words) = memory.read_words(address.wrapping_add_signed(pointers.start), pointers.words) else {
        return Ok(changes);
    };
    let word = |offset: i64| pointers.at(&words, offset);
    if pointers.start == CONTEXT.start {
        // It may have been closed since. Its own functions tell which code is the provider's.
        let provider = memory.code_at(original_of(memory, word(CONTEXT.slots[0].0)));
        let Some(provider) = provider.filter(|_| scan::context_fd(memory, address).is_some()) else {
            return Ok(changes);
        };
        region::add_provider(table, provider.address)?;
        if garbles_opcodes(provider) {
            table.garbled_opcodes.set(1);
        }
        changes.extend(wrap_private(memory, table, base, word)?);
    }
    // A child inherits its parent's thunks, which would count nothing.
    let unwrapped = |offset| {
        if is_thunk_of(base, word(offset)) { word(offset) } else { original_of(memory, word(offset)) }
    };
    let replace = |offset, _, thunk| _ = changes.insert((address.wrapping_add_signed(offset), thunk));
    ensure!(table.lasting.wrap(pointers, unwrapped, replace), "it has too many different functions to wrap");
    Ok(changes)
}

/// The places and thunks for the control functions in the private table of the context that `word` reads.
fn wrap_private(
    memory: &Memory,
    table: &Table,
    base: u64,
    word: impl Fn(i64) -> u64,
) -> Result<Vec<(u64, u64)>> {
    let start = word(CONTEXT_PRIVATE);
    let private: Vec<u64> =
        (0..PRIVATE_WORDS as u64).map_while(|index| memory.read(start.wrapping_add(8 * index))).collect();
    let mut changes = Vec::new();
    for (copy, function) in PRIVATE.into_iter().filter(|(copy, _)| table.lasting.is_provider(word(*copy))) {
        // The table of a context that is being closed is gone already.
        let Some(index) = private.iter().position(|pointer| original_of(memory, *pointer) == word(copy))
        else {
            ensure!(
                changes.is_empty(),
                "this libibverbs keeps its {:?} function where we cannot find it",
                function.role
            );
            continue;
        };
        if !is_thunk_of(base, private[index]) {
            let thunk = table.lasting.thunk(word(copy), Site::new(8 * index as i64, function));
            changes.push((
                start + 8 * index as u64,
                thunk.context("it has too many different functions to wrap")?,
            ));
        }
    }
    Ok(changes)
}
