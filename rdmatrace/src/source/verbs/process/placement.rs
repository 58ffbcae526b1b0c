//! Chooses the instruction that a probe goes on.
//!
//! The kernel emulates pushes, jumps and nops, and single-steps the rest at many times the cost. So a probe moves
//! forward to the first that is emulated, as long as it is certain to see there what it would at the entry. It emulates
//! calls too, but leaves a shadow stack out of step.

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, OpAccess, Register,
};

const ARGUMENTS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

/// An instruction to probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placed {
    /// From the start of the function.
    pub offset: u64,
    pub emulated: bool,
}

fn decode(code: &[u8]) -> impl Iterator<Item = Instruction> {
    Decoder::new(64, code, DecoderOptions::NONE).into_iter()
}

fn is_emulated(instruction: &Instruction) -> bool {
    // The lengths rule out prefixes, which the kernel does not emulate past.
    match instruction.code() {
        Code::Push_r64 => instruction.len() == 1 + usize::from(instruction.op0_register() >= Register::R8),
        Code::Nopd => instruction.len() == 1,
        Code::Jmp_rel32_64 => instruction.len() == 5,
        _ if instruction.is_jmp_short() || instruction.is_jcc_short() => instruction.len() == 2,
        _ => instruction.is_jcc_near() && instruction.len() == 6,
    }
}

/// Where to probe the entry of the function `code`, so that the stack pointer and its first `arguments` are intact.
pub fn entry(code: &[u8], arguments: usize) -> Placed {
    let mut registers = InstructionInfoFactory::new();
    let needed = |register: Register| register == Register::RSP || ARGUMENTS[..arguments].contains(&register);
    // A probe at or after a branch's target would fire again when the branch is taken.
    let landing =
        decode(code).map(|instruction| instruction.near_branch_target()).filter(|target| *target > 0).min();
    for instruction in
        decode(code).take_while(|instruction| landing.is_none_or(|target| instruction.ip() < target))
    {
        if is_emulated(&instruction) {
            return Placed { offset: instruction.ip(), emulated: true };
        }
        let clobbers = registers.info(&instruction).used_registers().iter().any(|used| {
            needed(used.register().full_register())
                && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
        });
        if clobbers || instruction.flow_control() != FlowControl::Next {
            break;
        }
    }
    Placed { offset: 0, emulated: false }
}

/// The `ret` instructions of the function `code`. Probes on them see its result and leave its stack alone.
pub fn exits(code: &[u8]) -> Vec<Placed> {
    let returns = decode(code).filter(|instruction| instruction.flow_control() == FlowControl::Return);
    returns.map(|instruction| Placed { offset: instruction.ip(), emulated: false }).collect()
}

/// Whether `code` only returns a constant, as libibverbs' stand-ins for what a provider lacks do.
pub fn is_stub(code: &[u8]) -> bool {
    let codes = decode(code).map(|instruction| instruction.code()).filter(|code| *code != Code::Endbr64);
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
    decode(code).find_map(|instruction| match instruction.code() {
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
    const CLEAR_ECX: &[u8] = &[0x31, 0xc9];
    const SUB_RSP: &[u8] = &[0x48, 0x83, 0xec, 0x08];
    const JE_NEXT: &[u8] = &[0x74, 0x00];
    const RET: &[u8] = &[0xc3];

    fn placed(parts: &[&[u8]], arguments: usize) -> Option<u64> {
        Some(entry(&parts.concat(), arguments))
            .filter(|placed| placed.emulated || placed.offset != 0)
            .map(|placed| placed.offset)
    }

    #[test]
    fn a_probe_moves_to_the_first_emulated_instruction() {
        assert_eq!(placed(&[PUSH_R15, RET], 6), Some(0));
        assert_eq!(placed(&[ENDBR64, PUSH_R15, RET], 6), Some(4));
        assert_eq!(placed(&[ENDBR64, LOAD_RAX, JE_NEXT, RET], 6), Some(7));
        assert_eq!(placed(&[CLEAR_ECX, PUSH_R15, RET], 3), Some(2));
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
    fn stubs_and_exits_are_recognised() {
        let not_supported: &[u8] = &[0xb8, 95, 0, 0, 0];
        assert!(is_stub(&[ENDBR64, not_supported, RET].concat()));
        assert!(!is_stub(&[LOAD_RAX, RET].concat()));
        assert_eq!(
            exits(&[LOAD_RAX, RET, RET].concat()).iter().map(|exit| exit.offset).collect::<Vec<_>>(),
            [3, 4]
        );
    }
}
