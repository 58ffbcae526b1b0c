//! Predicts the `ibv_qp_ex.wr_*` pointers that a provider will set, from the code that stores their addresses.
//!
//! A process given by pid is never held, and can use a new QP sooner than a probe goes in. So those functions are
//! probed beforehand. This is only a guess: such a probe counts a call only if the QP does point to the function.

use std::collections::{BTreeSet, HashMap};

use iced_x86::FlowControl::{ConditionalBranch, IndirectBranch, Return, UnconditionalBranch};
use iced_x86::{
    Decoder, DecoderOptions, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};
use rdmatrace_common::functions::{Function, QP_EX};

/// The greatest offset of the `ibv_qp` in the provider's own QP struct that is tried.
const MAX_BIAS: i64 = 64;
/// A provider that sets fewer `wr_*` pointers than this gets no prediction.
const MIN_SLOTS: usize = 8;

/// The stores of function addresses in the function `code` at `address`: each one's offset from its base register.
///
/// It follows addresses through the moves that compilers use for that, and along forward branches.
/// `constant` reads a word of the library's data.
pub fn stores(code: &[u8], address: u64, constant: impl Fn(u64) -> Option<u64>) -> Vec<(i64, u64)> {
    let (mut held, mut found): (HashMap<Register, [u64; 2]>, _) = Default::default();
    // What is held where a branch lands. The cases of a switch, which are found by no branch, are under zero.
    let mut landings: HashMap<u64, HashMap<Register, [u64; 2]>> = HashMap::new();
    let (mut registers, mut after_jump) = (InstructionInfoFactory::new(), false);
    for instruction in Decoder::with_ip(64, code, address, DecoderOptions::NONE) {
        if after_jump && instruction.mnemonic() != Mnemonic::Nop {
            held = landings.get(&instruction.ip()).or(landings.get(&0)).cloned().unwrap_or_default();
            after_jump = false;
        }
        let value = |operand: u32| match instruction.op_kind(operand) {
            OpKind::Register => {
                held.get(&instruction.op_register(operand).full_register()).copied().unwrap_or_default()
            }
            OpKind::Memory if instruction.is_ip_rel_memory_operand() => {
                [0, 8].map(|half| constant(instruction.ip_rel_memory_address() + half).unwrap_or(0))
            }
            _ => [0; 2],
        };
        let result = moved(&instruction, value);
        if instruction.op0_kind() == OpKind::Memory
            && !matches!(instruction.memory_base(), Register::RSP | Register::RIP)
        {
            let offset = instruction.memory_displacement64() as i64;
            let halves = [offset, offset.wrapping_add(8)]
                .into_iter()
                .zip(result)
                .take(instruction.memory_size().size() / 8);
            Vec::extend(&mut found, halves.filter(|(_, function)| *function != 0));
        } else if result != [0; 2] && instruction.op0_kind() == OpKind::Register {
            held.insert(instruction.op0_register().full_register(), result);
        } else if !held.is_empty() {
            let written = registers
                .info(&instruction)
                .used_registers()
                .iter()
                .filter(|used| used.access() != OpAccess::Read);
            written.for_each(|used| _ = held.remove(&used.register().full_register()));
        }
        let flow = instruction.flow_control();
        if !held.is_empty() && matches!(flow, ConditionalBranch | UnconditionalBranch | IndirectBranch) {
            landings.entry(instruction.near_branch_target()).or_insert_with(|| held.clone());
        }
        after_jump |= matches!(flow, UnconditionalBranch | IndirectBranch | Return);
    }
    found
}

/// The two halves that `instruction` writes, given the `value` of each operand. Zero is unknown.
fn moved(instruction: &Instruction, value: impl Fn(u32) -> [u64; 2]) -> [u64; 2] {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Lea if instruction.is_ip_rel_memory_operand() => [instruction.ip_rel_memory_address(), 0],
        Mov if instruction.op1_kind() == OpKind::Register => [value(1)[0], 0],
        Movq | Vmovq => [value(1)[0], 0],
        Movups | Movaps | Movdqa | Movdqu | Vmovups | Vmovaps | Vmovdqa | Vmovdqu => value(1),
        Punpcklqdq | Pinsrq | Movhps if instruction.op0_kind() == OpKind::Register => {
            [value(0)[0], value(1)[0]]
        }
        Vpunpcklqdq | Vpinsrq => [value(1)[0], value(2)[0]],
        _ => [0; 2],
    }
}

/// From the `stores` of each of a provider's functions: the functions for its QPs, each with the offset of its pointer.
pub fn qp_functions(stores: impl Iterator<Item = Vec<(i64, u64)>>) -> BTreeSet<(u64, i64, Function)> {
    // A function that stores a code pointer below the first `wr_*` offset is filling some other ops table.
    let stores: Vec<(i64, u64)> =
        stores.filter(|of_one| of_one.iter().all(|(offset, _)| *offset >= QP_EX.start)).flatten().collect();
    let fitting = |bias: i64| -> BTreeSet<(u64, i64, Function)> {
        let slot = |stored: i64| QP_EX.slots.iter().find(|(offset, _)| offset + bias == stored);
        stores
            .iter()
            .filter_map(|&(stored, address)| {
                slot(stored).map(|&(offset, function)| (address, offset, function))
            })
            .collect()
    };
    let slots = |guess: &BTreeSet<(u64, i64, Function)>| {
        guess.iter().map(|(_, offset, _)| *offset).collect::<BTreeSet<i64>>().len()
    };
    // Every extended QP has these, so the table ends where they are.
    let is_whole = |guess: &BTreeSet<(u64, i64, Function)>| {
        QP_EX.has_required(|needed| guess.iter().any(|(_, offset, _)| *offset == needed))
    };
    // Of two that fit alike, the later wins: old libraries lack the last slots.
    let guesses =
        (0..=MAX_BIAS).step_by(8).map(fitting).filter(|guess| is_whole(guess) && slots(guess) >= MIN_SLOTS);
    guesses.max_by_key(slots).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_followed_through_vector_registers() {
        let code: [&[u8]; 8] = [
            &[0x48, 0x8d, 0x05, 0xf9, 0x0f, 0, 0],       // lea rax, [0x2000]
            &[0x66, 0x48, 0x0f, 0x6e, 0xc8],             // movq xmm1, rax
            &[0xf3, 0x0f, 0x7e, 0x05, 0xec, 0x2f, 0, 0], // movq xmm0, [0x4000]
            &[0x66, 0x0f, 0x6c, 0xc1],                   // punpcklqdq xmm0, xmm1
            &[0x0f, 0x11, 0x87, 0x48, 0x01, 0, 0],       // movups [rdi + 328], xmm0
            &[0x48, 0x89, 0x47, 0x08],                   // mov [rdi + 8], rax
            &[0x31, 0xc0],                               // xor eax, eax
            &[0x48, 0x89, 0x47, 0x10],                   // mov [rdi + 16], rax
        ];
        let found = stores(&code.concat(), 0x1000, |address| (address == 0x4000).then_some(0x3000));
        assert_eq!(found, [(328, 0x3000), (336, 0x2000), (8, 0x2000)]);
    }

    #[test]
    fn a_case_of_a_switch_does_not_see_what_an_earlier_case_loaded() {
        let code: [&[u8]; 6] = [
            &[0x48, 0x8d, 0x05, 0xf9, 0x0f, 0, 0], // lea rax, [0x2000]
            &[0xff, 0xe2],                         // jmp rdx
            &[0x48, 0x8d, 0x05, 0xf0, 0x1f, 0, 0], // lea rax, [0x3000]
            &[0x48, 0x89, 0x47, 0x08],             // mov [rdi + 8], rax
            &[0xc3, 0x90],                         // ret; nop
            &[0x48, 0x89, 0x47, 0x10],             // mov [rdi + 16], rax
        ];
        assert_eq!(stores(&code.concat(), 0x1000, |_| None), [(8, 0x3000), (16, 0x2000)]);
    }
}
