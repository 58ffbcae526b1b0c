//! What a uprobe knows of the x86-64 instruction that it is on. Each kind travels as one word, its BPF cookie.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The bits of a cookie's `flags`.
pub mod flag {
    /// The kernel must single-step the instruction.
    pub const STEPPED: u8 = 1 << 0;
    /// An entry only: the probe counts nothing, and holds the thread until the inline engine has wrapped the function.
    pub const TRIPWIRE: u8 = 1 << 1;
    /// An exit only: `depth` counts from rbp, and not from rsp.
    pub const FROM_RBP: u8 = 1 << 2;
    /// An exit only: `result` is the value itself, as a signed byte.
    pub const CONSTANT: u8 = 1 << 3;
    /// An exit only: the function has no entry probe, because its first argument is still intact here.
    pub const NO_ENTRY: u8 = 1 << 4;
    /// An exit only: there is a [`SECOND_HOLD`] further on, where a held thread can go on waiting.
    pub const HAS_SECOND_HOLD: u8 = 1 << 5;
    /// An exit only: the probe counts nothing, and is that second place to wait.
    pub const SECOND_HOLD: u8 = 1 << 6;
    /// An exit only: it is of a provider's function, to which one of libibverbs jumps.
    pub const DISPATCHED: u8 = 1 << 7;
}

/// A probe at or near the start of a function.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Entry {
    /// Of the [`crate::functions::Function`].
    pub code: u16,
    /// Unless zero: the call counts only if its first argument has a pointer to the function at this offset.
    pub slot: u16,
    /// Of the instruction, from the start of the function.
    pub offset: u16,
    /// The words that the function has pushed by then.
    pub depth: u8,
    pub flags: u8,
}

/// A probe from which, if its condition holds, straight code leads to a `ret`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Exit {
    /// Of the function for which it was placed. Tail calls let other functions return through it too.
    pub code: u16,
    /// The words from here up to the return address.
    pub depth: i16,
    /// The register that holds the result, as the index of its word in the kernel's `pt_regs`.
    pub result: u8,
    /// See [`condition_holds`].
    pub condition: u8,
    pub flags: u8,
    pub padding: u8,
}

/// The index of rax in `pt_regs`.
pub const RAX: u8 = 10;
/// The condition that always holds.
pub const ALWAYS: u8 = 16;

/// Whether `rflags` meets `condition`, which is the low four bits of a `jcc` opcode, or [`ALWAYS`].
#[inline(always)]
pub fn condition_holds(condition: u8, rflags: u64) -> bool {
    let [carry, parity, zero, sign, overflow] = [0, 2, 6, 7, 11].map(|bit| rflags >> bit & 1);
    let less = sign ^ overflow;
    // One bit for each even condition, in their order. An odd condition is the opposite of the one before it.
    let first_use =
        overflow | carry << 1 | zero << 2 | (carry | zero) << 3 | sign << 4 | parity << 5 | less << 6;
    let first_use = first_use | (less | zero) << 7 | 1 << (ALWAYS / 2);
    (first_use >> (condition / 2 % 16) ^ u64::from(condition)) & 1 == 1
}
