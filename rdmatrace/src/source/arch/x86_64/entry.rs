//! Chooses the instruction that the probe on a function's entry goes on, and reads what else a function's code tells.
//!
//! The kernel emulates pushes, jumps and nops, and single-steps the rest at many times the cost. So a probe moves
//! forward to one that is emulated, as long as it is certain to see the same arguments there. The kernel emulates calls
//! too, but leaves a shadow stack out of step.

use iced_x86::{Code, FlowControl, Instruction, InstructionInfoFactory, OpAccess, Register};
use rdmatrace_common::cookie::{self, flag};

use super::decode;

const ARGUMENTS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

/// Whether the kernel does without single-stepping at a probe on `instruction`.
pub(super) fn is_emulated(instruction: &Instruction) -> bool {
    // The lengths rule out prefixes, which the kernel does not emulate past.
    match instruction.code() {
        Code::Push_r64 => instruction.len() == 1 + usize::from(instruction.op0_register() >= Register::R8),
        Code::Nopd => instruction.len() == 1,
        Code::Jmp_rel32_64 => instruction.len() == 5,
        _ if instruction.is_jmp_short() || instruction.is_jcc_short() => instruction.len() == 2,
        _ => instruction.is_jcc_near() && instruction.len() == 6,
    }
}

fn is_write(access: OpAccess) -> bool {
    !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
}

/// Whether `instruction` may change one of the 64-bit `registers`.
pub(super) fn writes(instruction: &Instruction, registers: &[Register]) -> bool {
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(instruction).used_registers();
    used.iter().any(|used| is_write(used.access()) && registers.contains(&used.register().full_register()))
}

/// Whether `instruction` may change memory.
pub(super) fn writes_memory(instruction: &Instruction) -> bool {
    InstructionInfoFactory::new().info(instruction).used_memory().iter().any(|used| is_write(used.access()))
}

/// Where to probe the function `code` so that its first `arguments` are intact. The cookie lacks the function's code.
///
/// Of several emulated instructions it takes the last. A debugger puts its breakpoint on the first, and would save our
/// `int3` as the original byte, to put it back after we have gone.
pub fn place(code: &[u8], arguments: usize) -> cookie::Entry {
    // A probe at or after a branch's target would fire again when the branch is taken.
    let targets = decode(code, 0).map(|instruction| instruction.near_branch_target());
    let limit = targets.filter(|target| *target > 0).min().unwrap_or(u64::MAX).min(u8::MAX.into());
    let (mut best, mut depth) = (cookie::Entry { flags: flag::STEPPED, ..Default::default() }, 0);
    for instruction in decode(code, 0).take_while(|instruction| instruction.ip() < limit) {
        if is_emulated(&instruction) {
            best = cookie::Entry { offset: instruction.ip() as u16, depth, ..Default::default() };
        }
        if instruction.code() == Code::Push_r64 {
            depth += 1;
        } else if instruction.flow_control() != FlowControl::Next
            || writes(&instruction, &[Register::RSP])
            || writes(&instruction, &ARGUMENTS[..arguments])
        {
            break;
        }
    }
    best
}

/// The cookie of a tripwire on the first instruction of `code`, unless a call could not begin again after that one.
pub fn tripwire(code: &[u8]) -> Option<cookie::Entry> {
    let first = decode(code, 0).next()?;
    let mut factory = InstructionInfoFactory::new();
    let memory = factory.info(&first).used_memory();
    let has_effect = memory.iter().any(|used| is_write(used.access()) && used.base() != Register::RSP);
    let flags = flag::TRIPWIRE | if is_emulated(&first) { 0 } else { flag::STEPPED };
    (!has_effect).then(|| cookie::Entry { flags, ..Default::default() })
}

/// Whether the function `code` runs straight to its `ret` and leaves its first argument alone, as a getter does.
pub fn keeps_first_argument(code: &[u8]) -> bool {
    let ends = |it: &Instruction| it.flow_control() != FlowControl::Next || writes(it, &[Register::RDI]);
    decode(code, 0).find(ends).is_some_and(|last| last.code() == Code::Retnq)
}

/// Whether `code` only returns a constant, as libibverbs' stand-ins for what a provider lacks do.
pub fn is_stub(code: &[u8]) -> bool {
    let codes = decode(code, 0).map(|instruction| instruction.code()).filter(|code| *code != Code::Endbr64);
    codes.take(2).eq([Code::Mov_r32_imm32, Code::Retnq])
}

/// Where `__errno_location`, given as `code`, finds the distance from the FS base to errno.
#[derive(Debug, PartialEq, Eq)]
pub enum ErrnoOffset {
    Constant(i64),
    /// In the word this far from the start of the function.
    Stored(u64),
}

/// See [`ErrnoOffset`].
pub fn errno_offset(code: &[u8]) -> Option<ErrnoOffset> {
    decode(code, 0).find_map(|instruction| match instruction.code() {
        Code::Mov_rm64_imm32 => Some(ErrnoOffset::Constant(instruction.immediate32to64())),
        _ => instruction
            .is_ip_rel_memory_operand()
            .then(|| ErrnoOffset::Stored(instruction.ip_rel_memory_address())),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const PUSH_R15: &[u8] = &[0x41, 0x57];
    const LOAD_RAX: &[u8] = &[0x48, 0x8b, 0x07];
    const LOAD_RDI: &[u8] = &[0x48, 0x8b, 0x3f];
    const STORE_RAX: &[u8] = &[0x48, 0x89, 0x07];
    const CLEAR_ECX: &[u8] = &[0x31, 0xc9];
    const SUB_RSP: &[u8] = &[0x48, 0x83, 0xec, 0x08];
    const JE_NEXT: &[u8] = &[0x74, 0x00];
    const RET: &[u8] = &[0xc3];

    /// The offset and the depth, unless it is stepped.
    fn placed(parts: &[&[u8]], arguments: usize) -> Option<(u16, u8)> {
        let entry = place(&parts.concat(), arguments);
        assert!(entry.flags == 0 || (entry.offset, entry.depth) == (0, 0));
        (entry.flags == 0).then_some((entry.offset, entry.depth))
    }

    #[test]
    fn a_probe_moves_to_the_last_emulated_instruction_of_the_prologue() {
        assert_eq!(placed(&[PUSH_R15, RET], 6), Some((0, 0)));
        assert_eq!(placed(&[ENDBR64, PUSH_R15, PUSH_R15, PUSH_R15, SUB_RSP, JE_NEXT], 6), Some((8, 2)));
        assert_eq!(placed(&[ENDBR64, LOAD_RAX, JE_NEXT, RET], 6), Some((7, 0)));
        assert_eq!(placed(&[CLEAR_ECX, PUSH_R15, RET], 3), Some((2, 0)));
        assert_eq!(placed(&[PUSH_R15, LOAD_RDI, PUSH_R15, RET], 1), Some((0, 0)));
    }

    #[test]
    fn a_probe_stays_where_moving_would_change_what_it_sees() {
        assert_eq!(placed(&[LOAD_RDI, PUSH_R15, RET], 1), None);
        assert_eq!(placed(&[CLEAR_ECX, PUSH_R15, RET], 4), None);
        assert_eq!(placed(&[SUB_RSP, JE_NEXT, RET], 1), None);
        assert_eq!(placed(&[LOAD_RAX, RET, PUSH_R15], 1), None);
        assert_eq!(placed(&[ENDBR64, &[0xe8, 0, 0, 1, 0], RET], 1), None, "a call");
        let loop_to_the_load: &[u8] = &[0x75, 0xfb];
        assert_eq!(placed(&[ENDBR64, LOAD_RAX, loop_to_the_load, RET], 1), None);
    }

    #[test]
    fn stubs_getters_and_instructions_that_cannot_be_repeated_are_recognised() {
        let not_supported: &[u8] = &[0xb8, 95, 0, 0, 0];
        assert!(is_stub(&[ENDBR64, not_supported, RET].concat()));
        assert!(!is_stub(&[LOAD_RAX, RET].concat()));
        assert!(keeps_first_argument(&[ENDBR64, LOAD_RAX, RET].concat()));
        assert!(
            !keeps_first_argument(&[LOAD_RDI, RET].concat())
                && !keeps_first_argument(&[JE_NEXT, RET].concat())
        );
        assert!(
            tripwire(PUSH_R15).is_some() && tripwire(LOAD_RDI).is_some() && tripwire(STORE_RAX).is_none()
        );
    }
}
