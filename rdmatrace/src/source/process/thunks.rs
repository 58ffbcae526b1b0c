//! Recognises the thunks that an inline tracer, this one or another, has put in place of a process's function pointers.

use procfs::process::{MMPermissions, MemoryMap};
use rdmatrace_common::calls::THUNK_START;
use rdmatrace_common::inline::{NAME, THUNK_BYTES};

use super::memory::{Memory, file_name};

/// A thunk begins with `endbr64; lea r9, [rip + DISTANCE]`, which leads to its entry in the table. The distance is
/// counted from this offset.
pub const AFTER_DISTANCE: u64 = 11;

/// Whether `map` is the code at the start of an inline tracer's region.
pub fn is_region(map: &MemoryMap) -> bool {
    map.offset == 0
        && map.perms.contains(MMPermissions::EXECUTE)
        && file_name(map).and_then(|name| name.strip_prefix("memfd:")) == Some(NAME)
}

/// The function that `pointer` stands for: its own, unless it is some tracer's thunk.
pub fn original_of(memory: &Memory, pointer: u64) -> u64 {
    let entry = || {
        let mut thunk = [0_u8; THUNK_BYTES as usize];
        memory
            .mapping(pointer)
            .filter(|map| is_region(map))
            .and_then(|_| memory.read_into(pointer, &mut thunk))?;
        let distance = u32::from_le_bytes(*thunk.strip_prefix(&THUNK_START)?.first_chunk()?);
        Some(pointer + AFTER_DISTANCE + u64::from(distance))
    };
    // The table is shared memory, which `Memory::read` keeps away from.
    let mut original = pointer;
    entry().and_then(|entry| memory.read_into(entry, &mut original));
    original
}
