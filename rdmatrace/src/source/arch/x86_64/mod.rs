//! x86-64.

pub mod emulator;
pub mod entry;
pub mod exits;
pub mod stub;

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction};

/// The size of a page of memory.
pub const PAGE_BYTES: u64 = 4096;

/// The size of the longest instruction.
const MAX_INSTRUCTION_BYTES: u64 = 15;

/// The code of a process, by its addresses there. It is read from the files, and so has nobody's breakpoints.
pub trait Text {
    /// The bytes of code in `range`.
    fn code(&self, range: Range<u64>) -> Option<Vec<u8>>;

    /// The function that `address` is in, if its code may be probed.
    fn function_around(&self, address: u64) -> Option<Range<u64>>;

    /// Fills `bytes` from the process's data at `address`.
    fn data(&self, address: u64, bytes: &mut [u8]) -> Option<()>;

    /// The function that a jump through the word at `slot` leads to, even if the loader has yet to bind that word.
    fn import(&self, slot: u64) -> Option<u64>;
}

fn decode(code: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter()
}

fn instruction_at(text: &impl Text, address: u64) -> Option<Instruction> {
    decode(&text.code(address..address.checked_add(MAX_INSTRUCTION_BYTES)?)?, address).next()
}

/// Code and data at made-up addresses. Each piece of code is a function.
#[cfg(test)]
#[derive(Default)]
struct Fixture {
    functions: Vec<(u64, Vec<u8>)>,
    data: Vec<(u64, Vec<u8>)>,
}

#[cfg(test)]
impl Fixture {
    /// `functions` gives each one's address, and its bytes in hexadecimal.
    fn of(functions: &[(u64, &str)]) -> Self {
        let bytes =
            |hex: &str| hex.split_whitespace().map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
        Self { functions: functions.iter().map(|(at, hex)| (*at, bytes(hex))).collect(), data: Vec::new() }
    }

    fn rest(pieces: &[(u64, Vec<u8>)], address: u64) -> Option<&[u8]> {
        let rests = pieces.iter().filter_map(|(at, bytes)| bytes.get(address.checked_sub(*at)? as usize..));
        rests.into_iter().find(|rest| !rest.is_empty())
    }
}

#[cfg(test)]
impl Text for Fixture {
    fn code(&self, range: Range<u64>) -> Option<Vec<u8>> {
        Some(Self::rest(&self.functions, range.start)?.iter().take(range.count()).copied().collect())
    }

    fn function_around(&self, address: u64) -> Option<Range<u64>> {
        self.functions.iter().map(|(at, code)| *at..at + code.len() as u64).find(|it| it.contains(&address))
    }

    fn data(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        Self::rest(&self.data, address)?.get(..bytes.len()).map(|found| bytes.copy_from_slice(found))
    }

    fn import(&self, slot: u64) -> Option<u64> {
        Some(u64::from_le_bytes(*Self::rest(&self.data, slot)?.first_chunk()?))
    }
}
