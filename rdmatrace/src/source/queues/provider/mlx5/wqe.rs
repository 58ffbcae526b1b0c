//! Decodes an mlx5 send ring. All of it is big-endian, and a request may wrap round the ring's end.

use zerocopy::big_endian::{U32, U64};

use crate::model::{Opcode, Request};
use crate::source::process::memory::Peek;
use crate::source::queues::ring::{Wqe, field, read_entries};

/// The unit of a send ring.
pub const BLOCK_BYTES: u64 = 64;
/// The most blocks in a ring, which a 16-bit index must be able to go round twice.
pub const MAX_BLOCKS: u64 = 1 << 15;
const SEGMENT_BYTES: u64 = 16;
/// In a control segment's last flags.
const SIGNALED: u8 = 8;
/// In a data segment's length, and in an address vector's QP number.
const INLINE: u32 = 1 << 31;
const EXTENDED_ADDRESS: u32 = 1 << 31;

/// What comes between a request's control segment and its remote address. Nothing in the request itself says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Addressing {
    /// Nothing: RC and UC.
    Connected,
    /// An address vector: UD and DC.
    Addressed,
}

/// A send ring.
#[derive(Clone, Copy, Debug)]
pub struct SendRing {
    pub qp_num: u32,
    pub buffer: u64,
    /// A power of two.
    pub blocks: u64,
    /// The address of the doorbell record's count of blocks.
    pub doorbell: u64,
    pub addressing: Addressing,
}

/// What the card calls `opcode`.
pub fn opcode_of(code: u8) -> Opcode {
    match code {
        0x01 => Opcode::SendInv,
        0x08 => Opcode::Write,
        0x09 => Opcode::WriteImm,
        0x0a => Opcode::Send,
        0x0b => Opcode::SendImm,
        0x10 => Opcode::Read,
        0x11 | 0x14 => Opcode::CmpSwap,
        0x12 | 0x15 => Opcode::FetchAdd,
        _ => Opcode::Driver,
    }
}

impl SendRing {
    /// The index up to which the card has been told of requests.
    pub fn rung(&self, memory: &dyn Peek) -> Option<u16> {
        memory.get::<U32>(self.doorbell).map(|count| count.get() as u16)
    }

    /// The request at the start of `bytes`, if that has `index`. Inline data is measured, and never copied.
    fn decode(&self, bytes: &[u8], index: u16) -> Option<Wqe> {
        let [first, second] = field::<[U32; 2]>(bytes, 0).map(U32::get);
        let segments = u64::from(second & 0x3f);
        let bytes = bytes.get(..(segments * SEGMENT_BYTES) as usize)?;
        if (first >> 8) as u16 != index || second >> 8 != self.qp_num || segments == 0 {
            return None;
        }
        let segment =
            |number: u64| bytes.get((number * SEGMENT_BYTES) as usize..).filter(|rest| !rest.is_empty());
        let opcode = opcode_of(first as u8);
        let mut request =
            Request { opcode, found: true, signaled: bytes[11] & SIGNALED != 0, ..Request::default() };
        let mut next = if opcode == Opcode::Driver { segments } else { 1 };
        if self.addressing == Addressing::Addressed && opcode != Opcode::Driver {
            next += if field::<U32>(segment(1)?, 8).get() & EXTENDED_ADDRESS != 0 { 3 } else { 1 };
        }
        if opcode.is_remote() {
            let remote = segment(next)?;
            (request.remote_address, request.rkey) =
                (field::<U64>(remote, 0).get(), field::<U32>(remote, 8).get());
            next += 1;
        }
        // The operands of an atomic have a size of their own, and its one data segment comes last.
        if matches!(opcode, Opcode::CmpSwap | Opcode::FetchAdd) {
            next = next.max(segments - 1);
        }
        while let Some(data) = segment(next) {
            let [length, lkey] = field::<[U32; 2]>(data, 0).map(U32::get);
            if length & INLINE != 0 {
                (request.inline, request.length) = (true, request.length.saturating_add(length & 0x3ff));
                next += u64::from(4 + (length & 0x3ff)).div_ceil(SEGMENT_BYTES);
            } else {
                if request.sges == 0 {
                    (request.lkey, request.address) = (lkey, field::<U64>(data, 8).get());
                }
                request.length = request.length.saturating_add(length);
                next += 1;
            }
            request.sges += 1;
        }
        Some(Wqe {
            index: index.into(),
            blocks: segments.div_ceil(BLOCK_BYTES / SEGMENT_BYTES) as u32,
            request,
        })
    }

    /// The unbroken chain of requests that ends exactly at index `end`, as far as it lies in the `len` blocks before.
    pub fn chain(&self, memory: &dyn Peek, end: u16, len: u64) -> Vec<Wqe> {
        let len = len.min(self.blocks);
        let start = end.wrapping_sub(len as u16);
        let bytes = read_entries(memory, self.buffer, [self.blocks, BLOCK_BYTES], start.into(), len)
            .unwrap_or_default();
        let (mut chain, mut block) = (Vec::new(), 0);
        while let Some(rest @ [_, ..]) = bytes.get((block * BLOCK_BYTES) as usize..) {
            match self.decode(rest, start.wrapping_add(block as u16)) {
                Some(wqe) => {
                    block += u64::from(wqe.blocks);
                    chain.push(wqe);
                }
                None => {
                    block += 1;
                    chain.clear();
                }
            }
        }
        chain
    }
}
