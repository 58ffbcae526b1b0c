//! Finds where to probe a function so as to see each of its returns, with the result, and leave its stack alone.
//!
//! A probe on a `ret` is single-stepped, at ten times the cost of one on a jump. So each `ret` is followed backwards,
//! through its epilogue, to the jumps that lead there. On the way we note which register will become the result, and
//! how far the stack pointer is from the return address.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use iced_x86::{Code, ConditionCode, FlowControl, Instruction, Mnemonic, OpKind, Register};
use rdmatrace_common::cookie::{self, ALWAYS, flag};

use super::entry::{is_emulated, writes, writes_memory};
use super::{Text, decode, instruction_at};

/// The most functions, and cold parts of them, that are followed from one entry.
const MAX_PARTS: usize = 32;
/// How far into a verbs object the fields lie that are read at an exit.
const PUBLIC_BYTES: i64 = 160;
/// The registers in the order of the kernel's `pt_regs`.
const PT_REGS: [Register; 15] = {
    use Register::*;
    [R15, R14, R13, R12, RBP, RBX, R11, R10, R9, R8, RAX, RCX, RDX, RSI, RDI]
};

/// One instruction to probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    pub address: u64,
    /// It lacks the function's code.
    pub cookie: cookie::Exit,
    /// The address of the `ret` that it leads to.
    pub ret: u64,
}

/// The ways out of a function.
#[derive(Debug, Default)]
pub struct Exits {
    pub sites: Vec<Exit>,
    /// Whether it jumps through a pointer, perhaps to a function whose exits are its own too.
    pub may_dispatch: bool,
}

/// A function, with its cold parts and all that it tail-calls.
#[derive(Default)]
struct Body {
    instructions: BTreeMap<u64, Instruction>,
    /// The direct jumps to each address.
    jumps_to: HashMap<u64, Vec<Instruction>>,
    /// The addresses that can be reached in another way too: by a call, or through a switch's table.
    landings: BTreeSet<u64>,
    /// The instructions that a probe on an entry may be on.
    prologues: BTreeSet<u64>,
    may_dispatch: bool,
}

/// The function that `address` leads to, if that is a stub of the PLT; else `address`.
fn past_stub(text: &impl Text, address: u64) -> Option<u64> {
    let mut first = instruction_at(text, address)?;
    if first.code() == Code::Endbr64 {
        first = instruction_at(text, first.next_ip())?;
    }
    let is_stub = first.code() == Code::Jmp_rm64 && first.is_ip_rel_memory_operand();
    if is_stub { text.import(first.ip_rel_memory_address()) } else { Some(address) }
}

impl Body {
    fn of(text: &impl Text, start: u64) -> Self {
        let (mut body, mut due, mut parts) = (Self::default(), vec![start], 0);
        while let Some(address) = due.pop()
            && parts < MAX_PARTS
        {
            if !body.instructions.contains_key(&address)
                && let Some(range) = past_stub(text, address).and_then(|to| text.function_around(to))
                && !body.instructions.contains_key(&range.start)
                && let Some(code) = text.code(range.clone())
            {
                parts += 1;
                due.extend(body.add(text, decode(&code, range.start).collect()));
            }
        }
        body
    }

    /// Takes in one function or cold part, and returns the addresses that it jumps to.
    fn add(&mut self, text: &impl Text, part: Vec<Instruction>) -> Vec<u64> {
        let straight = part.iter().take_while(|it| it.flow_control() == FlowControl::Next).count();
        self.prologues.extend(part.iter().take(straight + 1).map(Instruction::ip));
        self.landings.extend(part.first().map(Instruction::ip));
        self.instructions.extend(part.iter().map(|instruction| (instruction.ip(), *instruction)));
        let mut targets = Vec::new();
        for instruction in &part {
            match instruction.flow_control() {
                FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                    self.jumps_to.entry(instruction.near_branch_target()).or_default().push(*instruction);
                    targets.push(instruction.near_branch_target());
                }
                FlowControl::IndirectBranch if instruction.is_ip_rel_memory_operand() => {
                    targets.extend(text.import(instruction.ip_rel_memory_address()));
                }
                FlowControl::IndirectBranch => {
                    self.may_dispatch = true;
                    self.add_cases(text, &part);
                }
                _ => {}
            }
        }
        targets
    }

    /// Notes where the switches of `part` may land. A wrong guess costs a stepped probe, and loses nothing.
    fn add_cases(&mut self, text: &impl Text, part: &[Instruction]) {
        let (first, last) = (part[0].ip(), part[part.len() - 1].ip());
        for instruction in part {
            let is_absolute = instruction.code() == Code::Jmp_rm64 && instruction.memory_index_scale() == 8;
            let is_relative = instruction.code() == Code::Lea_r64_m && instruction.is_ip_rel_memory_operand();
            if !is_absolute && !is_relative {
                continue;
            }
            let (table, entry_bytes) = (instruction.memory_displacement64(), if is_absolute { 8 } else { 4 });
            let cases = (table..).step_by(entry_bytes).map_while(|place| {
                let mut entry = [0; 8];
                text.data(place, &mut entry[..entry_bytes])?;
                let entry = u64::from_le_bytes(entry);
                let case = if is_absolute { entry } else { table.wrapping_add_signed((entry as i32).into()) };
                // A case may lie in a cold part, so only what is no code at all ends the table.
                text.function_around(case).map(|_| case)
            });
            self.landings.extend(cases.filter(|case| (first..=last).contains(case)));
        }
    }

    /// The instruction that runs on into the one at `address`.
    fn before(&self, address: u64) -> Option<&Instruction> {
        use FlowControl::*;
        let (_, before) = self.instructions.range(..address).next_back()?;
        let runs_on = matches!(before.flow_control(), Next | ConditionalBranch | Call | IndirectCall);
        (runs_on && before.next_ip() == address).then_some(before)
    }

    /// Whether the instruction at `address` is only the padding before a jump's target.
    fn is_padding(&self, address: u64) -> bool {
        self.instructions[&address].mnemonic() == Mnemonic::Nop
            && !self.jumps_to.contains_key(&address)
            && !self.landings.contains(&address)
            && self.before(address).is_none_or(|before| self.is_padding(before.ip()))
    }
}

/// Whether `instruction` may store something that an exit's program reads, such as a field of the result or errno.
///
/// Clearing a flag in the provider's own part of an object does not, and libmlx5 unlocks a queue so.
fn may_store_a_result(instruction: &Instruction) -> bool {
    let is_unlock = instruction.code() == Code::Mov_rm32_imm32
        && instruction.immediate32() == 0
        && instruction.memory_displacement64() as i64 >= PUBLIC_BYTES;
    writes_memory(instruction) && !is_unlock
}

/// What holds before `instruction`, given what holds `after` it. None if that cannot be said.
fn step_back(instruction: &Instruction, mut after: cookie::Exit) -> Option<cookie::Exit> {
    let (to, from) = (instruction.op0_register(), instruction.op1_register().full_register());
    let result = (after.flags & flag::CONSTANT == 0).then(|| PT_REGS[usize::from(after.result)]);
    if writes(instruction, result.as_slice()) {
        let mut constant = |value: Option<u64>| {
            after.flags |= flag::CONSTANT;
            i8::try_from(value? as i32).ok().map(|byte| byte as u8)
        };
        after.result = match instruction.mnemonic() {
            _ if to.size() < 4 => None,
            Mnemonic::Mov if instruction.op1_kind() == OpKind::Register => {
                PT_REGS.iter().position(|register| *register == from).map(|index| index as u8)
            }
            Mnemonic::Mov => constant(instruction.try_immediate(1).ok()),
            Mnemonic::Xor if from == to.full_register() => constant(Some(0)),
            _ => None,
        }?;
    }
    let base = if after.flags & flag::FROM_RBP == 0 { Register::RSP } else { Register::RBP };
    if writes(instruction, &[base]) {
        let (bytes, new_base) = match instruction.code() {
            _ if base == Register::RBP => return None,
            Code::Pop_r64 => (8, 0),
            Code::Add_rm64_imm8 | Code::Add_rm64_imm32 => (instruction.immediate(1) as i64, 0),
            Code::Sub_rm64_imm8 => (-(instruction.immediate(1) as i64), 0),
            Code::Leaveq => (8, flag::FROM_RBP),
            Code::Lea_r64_m
                if instruction.memory_base() == Register::RBP
                    && instruction.memory_index() == Register::None =>
            {
                (instruction.memory_displacement64() as i64, flag::FROM_RBP)
            }
            _ => return None,
        };
        after.depth = after.depth.checked_add((bytes / 8).try_into().ok()?)?;
        after.flags |= new_base;
    }
    (instruction.flow_control() == FlowControl::Next && !may_store_a_result(instruction)).then_some(after)
}

/// The condition under which `jump` is taken.
pub(super) fn condition(jump: &Instruction) -> u8 {
    match jump.condition_code() {
        ConditionCode::None => ALWAYS,
        code => code as u8 - ConditionCode::o as u8,
    }
}

/// Adds the sites through which every path to the `ret` at `ret` passes once.
fn cover(body: &Body, ret: u64, sites: &mut BTreeMap<u64, Exit>) {
    let at_ret = cookie::Exit { result: cookie::RAX, condition: ALWAYS, ..Default::default() };
    let (mut address, mut state) = (ret, at_ret);
    loop {
        let before = body.before(address).filter(|before| !body.is_padding(before.ip()));
        let untaken = before.filter(|before| before.flow_control() == FlowControl::ConditionalBranch);
        let taken = body.jumps_to.get(&address).into_iter().flatten().map(|jump| (jump, condition(jump)));
        let jumps: Vec<(&Instruction, u8)> =
            taken.chain(untaken.map(|jump| (jump, condition(jump) ^ 1))).collect();
        let is_free = |(jump, _): &(&Instruction, u8)| {
            let is_taken = body.prologues.contains(&jump.ip()) || sites.contains_key(&jump.ip());
            is_emulated(jump) && !is_taken && jump.near_branch_target() != jump.next_ip()
        };
        let earlier = before.filter(|_| untaken.is_none()).map(|before| step_back(before, state));
        let is_known = !body.landings.contains(&address) && (before.is_some() || !jumps.is_empty());
        if !is_known || earlier == Some(None) || !jumps.iter().all(is_free) {
            let (address, mut cookie) =
                if body.prologues.contains(&address) { (ret, at_ret) } else { (address, state) };
            cookie.flags |= if is_emulated(&body.instructions[&address]) { 0 } else { flag::STEPPED };
            sites.insert(address, Exit { address, cookie, ret });
            return;
        }
        for (jump, condition) in jumps {
            sites.insert(
                jump.ip(),
                Exit { address: jump.ip(), cookie: cookie::Exit { condition, ..state }, ret },
            );
        }
        let Some((before, earlier)) = before.zip(earlier.flatten()) else { return };
        (address, state) = (before.ip(), earlier);
    }
}

/// The ways out of the function that starts at `start`, and out of those that it tail-calls.
pub fn find(text: &impl Text, start: u64) -> Exits {
    let (body, mut sites) = (Body::of(text, start), BTreeMap::new());
    for instruction in body.instructions.values() {
        if instruction.flow_control() == FlowControl::Return {
            cover(&body, instruction.ip(), &mut sites);
        }
    }
    Exits { sites: sites.into_values().collect(), may_dispatch: body.may_dispatch }
}

/// The addresses of the `ret` instructions in `code`, which is at `address`.
pub fn rets(code: &[u8], address: u64) -> Vec<u64> {
    decode(code, address).filter(|it| it.flow_control() == FlowControl::Return).map(|it| it.ip()).collect()
}

#[cfg(test)]
mod tests {
    use super::super::Fixture;
    use super::*;

    const EQUAL: u8 = 4;
    const NOT_EQUAL: u8 = 5;
    const RBX: u8 = 5;
    const RAX: u8 = cookie::RAX;

    /// Each site's address, condition, result, depth and flags.
    fn sites(text: &Fixture) -> Vec<(u64, u8, u8, i16, u8)> {
        let brief = |Exit { address, cookie: it, .. }| (address, it.condition, it.result, it.depth, it.flags);
        find(text, 0x100).sites.into_iter().map(brief).collect()
    }

    #[test]
    fn the_check_of_the_stack_protector_is_probed_in_place_of_the_ret() {
        // push rbx; sub rsp, 16; call; jne fail; add rsp, 16; mov eax, ebx; pop rbx; ret; fail: ud2
        let code = "53  48 83 ec 10  e8 00 10 00 00  75 08  48 83 c4 10  89 d8  5b  c3  0f 0b";
        assert_eq!(sites(&Fixture::of(&[(0x100, code)])), [(0x10a, EQUAL, RBX, 3, 0)]);
    }

    #[test]
    fn a_frame_pointer_and_a_constant_result_are_followed() {
        // push rbp; call; jne fail; mov eax, 22; lea rsp, [rbp - 8]; pop rbx; pop rbp; ret; fail: ud2
        let code = "55  e8 00 10 00 00  75 0c  b8 16 00 00 00  48 8d 65 f8  5b  5d  c3  0f 0b";
        assert_eq!(
            sites(&Fixture::of(&[(0x100, code)])),
            [(0x106, EQUAL, 22, 1, flag::FROM_RBP | flag::CONSTANT)]
        );
    }

    #[test]
    fn a_cold_part_that_jumps_into_the_epilogue_has_a_site_and_a_path_without_a_jump_is_stepped() {
        // push rbx; call; jne cold; call; mov eax, ebx; back: pop rbx; ret. The cold part: jne back; jmp back.
        let hot = "53  e8 00 10 00 00  0f 85 f4 00 00 00  e8 00 10 00 00  89 d8  5b  c3";
        let cold = "e8 00 10 00 00  0f 85 08 ff ff ff  e9 03 ff ff ff";
        assert_eq!(
            sites(&Fixture::of(&[(0x100, hot), (0x200, cold)])),
            [
                (0x111, ALWAYS, RBX, 1, flag::STEPPED),
                (0x205, NOT_EQUAL, RAX, 1, 0),
                (0x20b, ALWAYS, RAX, 1, 0)
            ]
        );
    }

    #[test]
    fn no_site_comes_before_a_store_that_matters() {
        // push rbx; call; jne fail; STORE; pop rbx; ret; fail: ud2
        let with = |store: &str| {
            sites(&Fixture::of(&[(0x100, &format!("53  e8 00 10 00 00  75 0c  {store}  5b  c3  0f 0b"))]))
        };
        assert_eq!(with("c7 83 d4 02 00 00 00 00 00 00"), [(0x106, EQUAL, RAX, 1, 0)], "mov [rbx + 724], 0");
        assert_eq!(
            with("c7 83 18 00 00 00 00 00 00 00"),
            [(0x112, ALWAYS, RAX, 1, flag::STEPPED)],
            "mov [rbx + 24], 0"
        );
    }

    #[test]
    fn a_tail_call_is_followed_through_the_plt() {
        // jmp stub. The stub: jmp [0x1000]. The callee: mov eax, [rdi]; ret.
        let mut text =
            Fixture::of(&[(0x100, "e9 fb 00 00 00"), (0x200, "ff 25 fa 0d 00 00"), (0x300, "8b 07 c3")]);
        text.data.push((0x1000, 0x300_u64.to_le_bytes().into()));
        assert_eq!(sites(&text), [(0x302, ALWAYS, RAX, 0, flag::STEPPED)]);
    }

    #[test]
    fn an_epilogue_that_a_switch_can_land_in_is_stepped() {
        // push rbx; lea rdx, [0x1000]; jmp rax; call; jne fail; case: pop rbx; ret; fail: ud2
        let code = "53  48 8d 15 f8 0e 00 00  ff e0  e8 00 10 00 00  75 02  5b  c3  0f 0b";
        let mut text = Fixture::of(&[(0x100, code)]);
        assert_eq!(sites(&text), [(0x10f, EQUAL, RAX, 1, 0)]);
        text.data.push((0x1000, (0x111 - 0x1000_i32).to_le_bytes().into()));
        assert_eq!(sites(&text), [(0x111, ALWAYS, RAX, 1, flag::STEPPED)]);
        assert!(find(&text, 0x100).may_dispatch);
    }

    #[test]
    fn conditions_are_judged_as_this_processor_does() {
        for (left, right) in [(0, 0), (1, 2), (2, 1), (i64::MIN, 1), (1, i64::MIN), (-1, 1), (7, 0)] {
            let (mut met, mut rflags) = ([0_u8; 16], 0_u64);
            // SAFETY: it writes the 16 bytes of `met`, and pops what it pushes.
            unsafe {
                std::arch::asm!(
                    "cmp {left}, {right}",
                    "seto [{m}]", "setno [{m}+1]", "setb [{m}+2]", "setae [{m}+3]", "sete [{m}+4]", "setne [{m}+5]",
                    "setbe [{m}+6]", "seta [{m}+7]", "sets [{m}+8]", "setns [{m}+9]", "setp [{m}+10]",
                    "setnp [{m}+11]", "setl [{m}+12]", "setge [{m}+13]", "setle [{m}+14]", "setg [{m}+15]",
                    "pushfq", "pop {rflags}",
                    left = in(reg) left, right = in(reg) right, m = in(reg) met.as_mut_ptr(), rflags = inout(reg) rflags,
                );
            }
            for (opcode, met) in (0x70..).zip(met) {
                let jump = decode(&[opcode, 0], 0).next().unwrap();
                assert_eq!(cookie::condition_holds(condition(&jump), rflags), met == 1, "{:?}", jump.code());
            }
            assert!(cookie::condition_holds(ALWAYS, rflags));
        }
    }
}
