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
use super::process::memory::Memory;

/// How far into libibverbs' private table of functions a pointer is looked for.
const PRIVATE_WORDS: usize = 128;

/// The inline engine's part in one address space.
pub struct Wrappers {
    region: Option<Region>,
    /// The objects whose pointers are still to be wrapped.
    due: Vec<(u64, Pointers)>,
    /// Whether this thread is the process's ptracer already.
    is_seized: bool,
}

/// Fails, with the reason, if wrappers cannot be shown to be safe in process `pid`. It leaves the process as it was.
pub fn check_target(memory: &Memory, is_seized: bool) -> Result<()> {
    let pid = memory.pid;
    let status = std::fs::read_to_string(memory.proc("status"))?;
    let field = |name| super::probes::status_field(&status, name);
    let offsets = std::fs::read_to_string(memory.proc("timens_offsets")).unwrap_or_default();
    let refuse = |why: &str| bail!("process {pid} {why}; use `--engine probe`");
    if region::is_held(memory) {
        return refuse("has the wrappers of another rdmatrace, which is still running");
    } else if field("x86_Thread_features:").contains("shstk") {
        return refuse("uses a shadow stack, under which the inline engine is not known to be safe");
    } else if field("State:").starts_with('T') {
        return refuse("is stopped, and the inline engine needs one of its threads to run");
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
        false => freeze::with_all_stopped(pid, is_seized, |_| {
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

    /// Wraps what was asked for. `prepare` gets the table before any wrapper counts in it, and `waiting` is a thread
    /// that must not go on before then.
    pub fn commit(
        &mut self,
        memory: &mut Memory,
        images: &mut Images,
        waiting: Option<u32>,
        prepare: impl FnOnce(&Table),
    ) -> Result<()> {
        let due = std::mem::take(&mut self.due);
        let region = match &mut self.region {
            Some(region) => region,
            none => {
                memory.refresh()?;
                check_target(memory, self.is_seized)?;
                let base = match region::reusable(memory) {
                    Some(base) => base,
                    None => inject::map_region(memory, images, self.is_seized, waiting)?,
                };
                none.insert(Region::open(memory, base)?)
            }
        };
        prepare(region.table());
        let (memory, table, base) = (&*memory, region.table(), region.base);
        let writer = memory.writer()?;
        // A word that holds a provider's function can take its thunk whatever it is a part of, even of an object that
        // was just freed. But nobody may free and reuse it between our look and our write.
        freeze::with_all_stopped(memory.pid, self.is_seized, |_| {
            writer.write(base + MARK, 1)?;
            due.iter().try_for_each(|(address, pointers)| {
                let Some(words) =
                    memory.read_words(address.wrapping_add_signed(pointers.start), pointers.words)
                else {
                    return Ok(());
                };
                let word = |offset: i64| words[(offset - pointers.start) as usize / 8];
                let mut changes = BTreeSet::new();
                let is_context = pointers.start == CONTEXT.start;
                if is_context {
                    // The provider's own functions tell which code is its.
                    let original = original_of(memory, word(CONTEXT.slots[0].0));
                    region::add_provider(
                        table,
                        memory.code_at(original).context("a context has no provider")?.address,
                    )?;
                    changes.extend(wrap_private(memory, table, base, word)?);
                }
                // A child inherits its parent's thunks, which would count nothing.
                let unwrapped = |offset| {
                    if is_thunk_of(base, word(offset)) {
                        word(offset)
                    } else {
                        original_of(memory, word(offset))
                    }
                };
                let replace =
                    |offset, _, thunk| _ = changes.insert((address.wrapping_add_signed(offset), thunk));
                ensure!(
                    table.lasting.wrap(*pointers, unwrapped, replace),
                    "it has too many different functions to wrap"
                );
                // From the top down, wr_complete and the setters are wrapped before the builders.
                changes.iter().rev().try_for_each(|(place, thunk)| Ok(writer.write(*place, *thunk)?))
            })
        })
    }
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
        let index = (private.iter().position(|pointer| original_of(memory, *pointer) == word(copy)))
            .with_context(|| {
                format!("this libibverbs keeps its {:?} function where we cannot find it", function.role)
            })?;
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
