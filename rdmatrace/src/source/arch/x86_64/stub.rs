//! The machine code through which a thread of the target maps the inline engine's region, and then goes on as it was.
//!
//! The thread's registers are constants in the stub, so the tracer makes one change to the thread and never has to undo
//! it. The stub has no branch and leaves the flags and the stack alone. If a call fails, the rest fail harmlessly too.

use std::ffi::CString;

use anyhow::{Result, ensure};
use libc::user_regs_struct;
use rdmatrace_common::inline::{BYTES, CQ_SLOTS, MARK, NAME, RESERVED, TABLE};

use super::PAGE_BYTES;

/// The most room that the stub needs.
pub const STUB_BYTES: usize = 640;

/// What a thread had when it stopped, just after the probed instruction.
#[derive(Clone, Copy)]
pub struct Saved {
    pub registers: user_regs_struct,
    pub signal_mask: u64,
}

/// An argument of one of the stub's system calls.
#[derive(Clone, Copy)]
pub enum Argument {
    Constant(u64),
    /// The region's address plus this.
    Region(u64),
    /// The memfd.
    Descriptor,
    /// The address of the memfd's name.
    Name,
    /// The address of the thread's own signal mask.
    SignalMask,
    /// The size of the CQ slots that the tracer is about to fill.
    SeededBytes,
}

/// The stub's system calls. The first gives the descriptor, and the second the region's address.
///
/// The file stays empty until we size it, because a limit on file sizes would kill the target for doing that.
pub const CALLS: [(i64, &[Argument]); 11] = {
    use Argument::{Constant as C, Descriptor, Name, Region, SeededBytes, SignalMask};
    use libc::*;
    const READ_WRITE: Argument = C((PROT_READ | PROT_WRITE) as u64);
    const PRIVATE: Argument = C((MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED) as u64);
    [
        (SYS_memfd_create, &[Name, C((MFD_CLOEXEC | MFD_ALLOW_SEALING) as u64)]),
        (SYS_mmap, &[C(0), C(BYTES), C(PROT_NONE as u64), C(MAP_SHARED as u64), Descriptor, C(0)]),
        (SYS_close, &[Descriptor]),
        // After mlockall(MCL_FUTURE), it would count against the limit on locked memory.
        (SYS_munlock, &[Region(0), C(BYTES)]),
        (SYS_madvise, &[Region(0), C(BYTES), C(MADV_DONTDUMP as u64)]),
        (SYS_mprotect, &[Region(TABLE), C(RESERVED - TABLE), READ_WRITE]),
        (SYS_mprotect, &[Region(CQ_SLOTS), SeededBytes, READ_WRITE]),
        (SYS_mmap, &[Region(MARK), C(PAGE_BYTES), READ_WRITE, PRIVATE, C(u64::MAX), C(0)]),
        (SYS_madvise, &[Region(MARK), C(PAGE_BYTES), C(MADV_WIPEONFORK as u64)]),
        (SYS_mprotect, &[Region(0), C(MARK), C((PROT_READ | PROT_EXEC) as u64)]),
        (SYS_rt_sigprocmask, &[C(SIG_SETMASK as u64), SignalMask, C(0), C(size_of::<u64>() as u64)]),
    ]
};

/// The numbers of the registers in an instruction.
mod register {
    pub const RAX: u8 = 0;
    pub const RCX: u8 = 1;
    /// Holds the descriptor.
    pub const RBX: u8 = 3;
    pub const R11: u8 = 11;
    /// Holds the region's address.
    pub const R13: u8 = 13;
    /// rdi, rsi, rdx, r10, r8 and r9.
    pub const ARGUMENTS: [u8; 6] = [7, 6, 2, 10, 8, 9];
}

/// x86-64 code, of the few instructions that the stub needs.
struct Code(Vec<u8>);

impl Code {
    fn mov(&mut self, to: u8, value: u64) {
        match u32::try_from(value) {
            Ok(short) => {
                self.0.extend([0x40 | to >> 3, 0xb8 | to & 7].into_iter().chain(short.to_le_bytes()))
            }
            Err(_) => self.0.extend([0x48 | to >> 3, 0xb8 | to & 7].into_iter().chain(value.to_le_bytes())),
        }
    }

    /// `lea to, [base + offset]`, where `base` is neither rsp nor r12.
    fn lea(&mut self, to: u8, base: u8, offset: u32) {
        self.0.extend([0x48 | to >> 3 << 2 | base >> 3, 0x8d, 0x80 | (to & 7) << 3 | base & 7]);
        self.0.extend(offset.to_le_bytes());
    }
}

/// The stub for `address`, and the address of its first instruction. It ends by letting `thread` go on as it was.
pub fn assemble(address: u64, thread: &Saved, seeded_bytes: u64) -> Result<(Vec<u8>, u64)> {
    use register::*;
    let mut code = Code(thread.signal_mask.to_le_bytes().into());
    let name = address + code.0.len() as u64;
    code.0.extend(CString::new(NAME)?.into_bytes_with_nul());
    let start = address + code.0.len() as u64;
    for (index, (number, arguments)) in CALLS.into_iter().enumerate() {
        for (argument, to) in arguments.iter().zip(ARGUMENTS) {
            match *argument {
                Argument::Constant(value) => code.mov(to, value),
                Argument::Region(offset) => code.lea(to, R13, offset as u32),
                Argument::Descriptor => code.lea(to, RBX, 0),
                Argument::Name => code.mov(to, name),
                Argument::SignalMask => code.mov(to, address),
                Argument::SeededBytes => code.mov(to, seeded_bytes),
            }
        }
        code.mov(RAX, number as u64);
        code.0.extend([0x0f, 0x05]);
        [RBX, R13].get(index).into_iter().for_each(|kept| code.lea(*kept, RAX, 0));
    }
    let r = &thread.registers;
    let saved = [r.rax, r.rcx, r.rbx, r.r11, r.r13, r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9];
    [RAX, RCX, RBX, R11, R13]
        .into_iter()
        .chain(ARGUMENTS)
        .zip(saved)
        .for_each(|(to, value)| code.mov(to, value));
    // jmp [rip], followed by the address.
    code.0.extend([0xff, 0x25, 0, 0, 0, 0].into_iter().chain(r.rip.to_le_bytes()));
    ensure!(code.0.len() <= STUB_BYTES, "the stub has outgrown its room");
    Ok((code.0, start))
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, InstructionInfoFactory, OpAccess, Register};

    use super::*;

    #[test]
    fn the_stub_restores_each_register_that_it_changes_and_touches_no_flag() {
        // SAFETY: the registers are integers.
        let mut registers: user_regs_struct = unsafe { std::mem::transmute([u64::MAX - 1; 27]) };
        registers.rip = 0x7f12_3456_789a;
        let address = 0x7f00_0000_0000;
        let thread = Saved { registers, signal_mask: 0 };
        let (code, start) = assemble(address, &thread, 1 << 20).unwrap();
        let (instructions, target) = code[(start - address) as usize..].split_last_chunk().unwrap();
        assert_eq!(u64::from_le_bytes(*target), registers.rip);
        let mut changed = std::collections::BTreeSet::new();
        for instruction in Decoder::new(64, instructions, 0) {
            assert!(!instruction.is_invalid());
            if instruction.code() == iced_x86::Code::Syscall {
                changed.extend([Register::RAX, Register::RCX, Register::R11]);
                continue;
            }
            assert_eq!((instruction.rflags_modified(), instruction.stack_pointer_increment()), (0, 0));
            for used in InstructionInfoFactory::new().info(&instruction).used_registers() {
                if instruction.try_immediate(1).ok() == Some(u64::MAX - 1) {
                    changed.remove(&used.register());
                } else if used.access() != OpAccess::Read {
                    changed.insert(used.register().full_register());
                }
            }
        }
        assert_eq!(changed, [].into());
    }
}
