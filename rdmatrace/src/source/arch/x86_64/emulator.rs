//! Interprets a short function of a target, to learn what it would do. None of the target's code is run, and what the
//! function writes stays here. An instruction that is not known ends the attempt.

use foldhash::HashMap;
use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};
use rdmatrace_common::cookie::condition_holds;

use super::exits::condition;
use super::{Text, instruction_at};

/// The start of memory that only the emulator has. It is in the kernel's half, and reads as zeros until written.
pub const SCRATCH: u64 = 0xffff_8000_0000_0000;
/// The top of its stack there.
const STACK: u64 = SCRATCH + 0x10_0000;
const MAX_STEPS: usize = 500;

/// The state of one run.
pub struct Emulator<'a, T> {
    text: &'a T,
    registers: HashMap<Register, u64>,
    /// The two halves of each SSE register.
    vectors: HashMap<Register, [u64; 2]>,
    rflags: u64,
    rip: u64,
    written: HashMap<u64, u8>,
}

fn mask(bytes: usize) -> u64 {
    u64::MAX >> (64 - 8 * bytes)
}

fn sign_extended(value: u64, bytes: usize) -> u64 {
    ((value << (64 - 8 * bytes)) as i64 >> (64 - 8 * bytes)) as u64
}

/// The size of an operand that is a general register or in memory.
fn size(instruction: &Instruction, operand: u32) -> Option<usize> {
    let bytes = match instruction.op_kind(operand) {
        OpKind::Register => instruction.op_register(operand).size(),
        _ => instruction.memory_size().size(),
    };
    (1..=8).contains(&bytes).then_some(bytes)
}

impl<'a, T: Text> Emulator<'a, T> {
    /// About to call `function` with up to two `arguments`, and zeros in the other registers.
    pub fn new(text: &'a T, function: u64, arguments: &[u64]) -> Self {
        let given = [Register::RDI, Register::RSI].into_iter().zip(arguments.iter().copied());
        let registers = given.chain([(Register::RSP, STACK)]).collect();
        Self {
            text,
            registers,
            rflags: 0,
            rip: function,
            written: HashMap::default(),
            vectors: HashMap::default(),
        }
    }

    /// Writes the low `bytes` of `value` at `address`.
    pub fn store(&mut self, address: u64, value: u64, bytes: usize) {
        let places = (0..bytes as u64).map(|index| address.wrapping_add(index));
        self.written.extend(places.zip(value.to_le_bytes()));
    }

    /// The `bytes` at `address`, as the function would read them now.
    pub fn load(&self, address: u64, bytes: usize) -> Option<u64> {
        let mut value = [0; 8];
        if address < SCRATCH {
            self.text.data(address, &mut value[..bytes])?;
        }
        for (index, byte) in value[..bytes].iter_mut().enumerate() {
            *byte = self.written.get(&address.wrapping_add(index as u64)).copied().unwrap_or(*byte);
        }
        Some(u64::from_le_bytes(value))
    }

    fn register(&self, register: Register) -> Option<u64> {
        let whole = self.registers.get(&register.full_register()).copied().unwrap_or(0);
        match register {
            // Only the stack protector reads through it.
            Register::FS => Some(SCRATCH),
            Register::AH | Register::BH | Register::CH | Register::DH => Some(whole >> 8 & 0xff),
            _ if register.is_segment_register() => Some(0),
            _ => register.is_gpr().then(|| whole & mask(register.size())),
        }
    }

    fn address(&self, instruction: &Instruction, operand: u32) -> Option<u64> {
        instruction.virtual_address(operand, 0, |register, _, _| self.register(register))
    }

    fn get(&self, instruction: &Instruction, operand: u32) -> Option<u64> {
        match instruction.op_kind(operand) {
            OpKind::Register => self.register(instruction.op_register(operand)),
            OpKind::Memory => self.load(self.address(instruction, operand)?, size(instruction, operand)?),
            OpKind::NearBranch64 => Some(instruction.near_branch_target()),
            _ => instruction.try_immediate(operand).ok(),
        }
    }

    /// Sets the first operand.
    fn set(&mut self, instruction: &Instruction, value: u64) -> Option<()> {
        let (register, bytes) = (instruction.op0_register(), size(instruction, 0)?);
        match register {
            Register::None => self.store(self.address(instruction, 0)?, value, bytes),
            Register::AH | Register::BH | Register::CH | Register::DH => return None,
            _ => {
                let whole = self.registers.entry(register.full_register()).or_default();
                *whole = if bytes < 4 { *whole & !mask(bytes) } else { 0 } | value & mask(bytes);
            }
        }
        Some(())
    }

    fn push(&mut self, value: u64) -> Option<()> {
        let top = self.register(Register::RSP)?.wrapping_sub(8);
        self.store(top, value, 8);
        self.registers.insert(Register::RSP, top).map(drop)
    }

    fn pop(&mut self) -> Option<u64> {
        let top = self.register(Register::RSP)?;
        self.registers.insert(Register::RSP, top.wrapping_add(8));
        self.load(top, 8)
    }

    /// Does an instruction with one or two operands that sets the flags.
    fn calculate(&mut self, instruction: &Instruction) -> Option<()> {
        use Mnemonic::*;
        let bytes = size(instruction, 0)?;
        let right = if instruction.op_count() == 1 { 1 } else { self.get(instruction, 1)? & mask(bytes) };
        let left = self.get(instruction, 0)?;
        let (value, carry, overflow) = match instruction.mnemonic() {
            Neg => (left.wrapping_neg(), left != 0, 0),
            Add | Inc => {
                let sum = left.wrapping_add(right) & mask(bytes);
                (sum, sum < left, !(left ^ right) & (left ^ sum))
            }
            Sub | Cmp | Dec => {
                (left.wrapping_sub(right), left < right, (left ^ right) & (left ^ left.wrapping_sub(right)))
            }
            And | Test => (left & right, false, 0),
            Or => (left | right, false, 0),
            Xor => (left ^ right, false, 0),
            Shl => (left << (right & 63), false, 0),
            Shr => (left >> (right & 63), false, 0),
            Sar => ((sign_extended(left, bytes) as i64 >> (right & 63)) as u64, false, 0),
            _ => return None,
        };
        let top_bit = |value: u64| value >> (8 * bytes - 1) & 1;
        let is_zero = value & mask(bytes) == 0;
        self.rflags =
            u64::from(carry) | u64::from(is_zero) << 6 | top_bit(value) << 7 | top_bit(overflow) << 11;
        if matches!(instruction.mnemonic(), Cmp | Test) { Some(()) } else { self.set(instruction, value) }
    }

    /// Does an SSE instruction that only moves words, as compilers use to copy two fields at once.
    fn shuffle(&mut self, instruction: &Instruction) -> Option<()> {
        use Mnemonic::*;
        let operand = |operand: u32| match instruction.op_kind(operand) {
            OpKind::Register if instruction.op_register(operand).is_xmm() => {
                Some(self.vectors.get(&instruction.op_register(operand)).copied().unwrap_or_default())
            }
            OpKind::Memory if instruction.memory_size().size() == 16 => {
                let address = self.address(instruction, operand)?;
                Some([self.load(address, 8)?, self.load(address.wrapping_add(8), 8)?])
            }
            _ => Some([self.get(instruction, operand)?, 0]),
        };
        let ([low, high], old) = (operand(1)?, || operand(0));
        let value = match instruction.mnemonic() {
            Movups | Movaps | Movdqu | Movdqa => [low, high],
            Movq => [low, 0],
            Movd => [low & mask(4), 0],
            Pxor | Xorps => old().map(|old| [old[0] ^ low, old[1] ^ high])?,
            Punpcklqdq | Movlhps => [old()?[0], low],
            Movhps if instruction.op0_register().is_xmm() => [old()?[0], low],
            Punpckldq => old().map(|[old, _]| [old & mask(4) | low << 32, old >> 32 | low & !mask(4)])?,
            _ => return None,
        };
        if instruction.op0_register().is_xmm() {
            self.vectors.insert(instruction.op0_register(), value);
        } else if instruction.memory_size().size() == 16 {
            let address = self.address(instruction, 0)?;
            self.store(address, value[0], 8);
            self.store(address.wrapping_add(8), value[1], 8);
        } else {
            self.set(instruction, value[0])?;
        }
        Some(())
    }

    /// Where a jump or a call leads.
    fn target(&self, instruction: &Instruction) -> Option<u64> {
        match instruction.is_ip_rel_memory_operand() {
            true => self.text.import(instruction.ip_rel_memory_address()),
            false => self.get(instruction, 0),
        }
    }

    /// Does the next instruction, and returns it.
    fn step(&mut self) -> Option<Instruction> {
        use Mnemonic::*;
        let instruction = instruction_at(self.text, self.rip)?;
        let is_met = condition_holds(condition(&instruction), self.rflags);
        self.rip = instruction.next_ip();
        match instruction.mnemonic() {
            Nop | Endbr64 => {}
            Mov | Movzx => self.set(&instruction, self.get(&instruction, 1)?)?,
            Movsx | Movsxd => {
                self.set(&instruction, sign_extended(self.get(&instruction, 1)?, size(&instruction, 1)?))?
            }
            Lea => self.set(&instruction, self.address(&instruction, 1)?)?,
            Push => self.push(self.get(&instruction, 0)?)?,
            Pop => self.pop().and_then(|value| self.set(&instruction, value))?,
            Leave => {
                self.registers.insert(Register::RSP, self.register(Register::RBP)?);
                self.pop().map(|value| self.registers.insert(Register::RBP, value))?;
            }
            Call => {
                let target = self.target(&instruction)?;
                self.push(self.rip)?;
                self.rip = target;
            }
            Ret => self.rip = self.pop()?,
            Jmp => self.rip = self.target(&instruction)?,
            _ if instruction.is_jcc_short_or_near() && is_met => self.rip = instruction.near_branch_target(),
            _ if instruction.is_jcc_short_or_near() => {}
            _ if (Code::Seto_rm8..=Code::Setg_rm8).contains(&instruction.code()) => {
                self.set(&instruction, is_met.into())?
            }
            _ if (Code::Cmovo_r16_rm16..=Code::Cmovg_r64_rm64).contains(&instruction.code()) => {
                self.set(&instruction, self.get(&instruction, is_met.into())?)?
            }
            Not => self.set(&instruction, !self.get(&instruction, 0)?)?,
            Cdqe => _ = self.registers.insert(Register::RAX, sign_extended(self.register(Register::EAX)?, 4)),
            _ if instruction.op0_register().is_xmm() || instruction.op1_register().is_xmm() => {
                self.shuffle(&instruction)?
            }
            _ => self.calculate(&instruction)?,
        }
        Some(instruction)
    }

    /// Runs until the function returns, and gives its result.
    pub fn result(&mut self) -> Option<u64> {
        for _ in 0..MAX_STEPS {
            let rip = self.rip;
            if self.step().is_none() {
                log::debug!(
                    "cannot follow the instruction at {rip:#x}: {:?}",
                    instruction_at(self.text, rip).map(|it| it.code())
                );
                return None;
            }
            if self.register(Register::RSP)? > STACK {
                return self.register(Register::RAX);
            }
        }
        None
    }

    /// Runs until the function leaves by a jump through a pointer in some object, and returns where that leads.
    pub fn tail_call(mut self) -> Option<u64> {
        for _ in 0..MAX_STEPS {
            let instruction = self.step()?;
            if instruction.flow_control() == FlowControl::IndirectBranch
                && !instruction.is_ip_rel_memory_operand()
                && self.register(Register::RSP)? == STACK
                && self.text.function_around(self.rip).is_none_or(|function| function.start == self.rip)
            {
                return Some(self.rip);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::super::Fixture;
    use super::*;

    #[test]
    fn a_dispatcher_leads_to_the_function_in_its_table_or_to_nothing() {
        // push rbx; call table; test rax, rax; je out; mov rax, [rax + 8]; pop rbx; jmp rax; out: pop rbx; ret
        let dispatcher = "53  e8 fa 00 00 00  48 85 c0  74 07  48 8b 40 08  5b  ff e0  5b  c3";
        // mov rax, [rdi]; ret
        let mut text = Fixture::of(&[(0x100, dispatcher), (0x200, "48 8b 07 c3"), (0x300, "c3")]);
        text.data.push((0x1008, 0x300_u64.to_le_bytes().into()));
        let with_table = |table| {
            let mut emulator = Emulator::new(&text, 0x100, &[SCRATCH]);
            emulator.store(SCRATCH, table, 8);
            emulator.tail_call()
        };
        assert_eq!([0x1000, 0, 0x5000].map(with_table), [Some(0x300), None, None]);
    }
}
