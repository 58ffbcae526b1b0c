//! Makes a target map the region, by sending a borrowed thread through a stub in the spare end of a page of its code.

use anyhow::{Context, Result, ensure};
use libc::user_regs_struct;

use super::borrow::Borrowed;
use super::region;
use crate::source::arch::PAGE_BYTES;
use crate::source::arch::stub::{self, STUB_BYTES};
use crate::source::process::memory::Memory;
use crate::source::process::text::ProcessText;

/// The address of unused zeros after the code of some library, in the rest of its last page.
pub fn find_room(ProcessText { memory, images }: ProcessText) -> Option<u64> {
    memory.code().collect::<Vec<_>>().into_iter().rev().find_map(|map| {
        let end =
            images.of(memory, map).ok()?.code_end.checked_sub(map.offset)?.checked_add(map.address.0)?;
        let is_free = |address: &u64| memory.read::<[u8; STUB_BYTES]>(*address) == Some([0; STUB_BYTES]);
        let last = map.address.1 - STUB_BYTES as u64;
        (end.next_multiple_of(16)..=last)
            .step_by(STUB_BYTES)
            .find(is_free)
            .filter(|_| map.address.1 - end < PAGE_BYTES)
    })
}

/// Has `thread` map a new region, through a stub at `room`, and returns the region's address.
///
/// The thread is left stopped at the end of the stub's system calls.
pub fn map_region(memory: &mut Memory, thread: &Borrowed, room: u64, seeded_bytes: u64) -> Result<u64> {
    let (code, start) = stub::assemble(room, &thread.saved, seeded_bytes)?;
    // A stub's room is never used again, because its thread may not have left it yet.
    ensure!(memory.read(room) == Some([0_u8; STUB_BYTES]), "is being attached to by another tracer");
    memory.writer()?.write_bytes(room, &code).context("has code that cannot be written to")?;
    let base = thread.run(user_regs_struct { rip: start, ..thread.saved.registers })?.r13;
    memory.refresh()?;
    ensure!(
        region::bases(memory).contains(&base),
        "could not map the wrappers, for a limit on its memory or descriptors, or a security policy"
    );
    Ok(base)
}
