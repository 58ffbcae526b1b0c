//! Reads requests from the send ring of one of this process's QPs.

use crate::abi::*;
use crate::memory::{Memory, Span};
use crate::queues::{Kind, Qp};

/// A request is made of segments, and takes up whole blocks of four.
pub const SEGMENT_BYTES: u32 = 16;
const SEGMENTS_PER_BLOCK: u32 = 4;
type Segment = [u8; SEGMENT_BYTES as usize];

/// Segments hold big-endian words. The headers' structures for them are packed and aligned, which bindgen
/// cannot express.
fn word(segment: &Segment, index: usize) -> u32 {
    u32::from_be_bytes(segment.as_chunks().0[index])
}

fn long_word(segment: &Segment, index: usize) -> u64 {
    u64::from_be_bytes(segment.as_chunks().0[index])
}

/// Memory as a request or a receive names it.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub key: u32,
    pub address: u64,
    pub bytes: u32,
}

impl Buffer {
    /// Reads an `mlx5_wqe_data_seg`.
    pub fn from_segment(segment: &Segment) -> Self {
        Self { bytes: word(segment, 0), key: word(segment, 1), address: long_word(segment, 1) }
    }
}

/// A part of a request's payload.
pub enum Piece {
    /// It is in a memory region.
    Registered(Buffer),
    /// It is in the ring itself.
    Inline(Span),
}

/// The oldest request of a QP.
#[derive(Clone, Copy)]
pub struct Request {
    pub opcode: u32,
    pub bytes: u32,
    pub is_signaled: bool,
    pub immediate: u32,
    pub peer_qp_num: u32,
    segments: u32,
    /// The first segment after the control segment and any address vector.
    body: u32,
    first_data: u32,
}

impl Request {
    /// How much of the ring it takes up.
    pub fn blocks(&self) -> u16 {
        self.segments.div_ceil(SEGMENTS_PER_BLOCK).max(1) as u16
    }

    /// Whether it stays within the card.
    pub fn is_local(&self) -> bool {
        matches!(self.opcode, MLX5_OPCODE_NOP | MLX5_OPCODE_UMR)
    }

    /// The kind of completion that it causes at the peer, if it consumes a receive.
    pub fn arrival(&self) -> Option<u32> {
        match self.opcode {
            MLX5_OPCODE_SEND => Some(MLX5_CQE_RESP_SEND),
            MLX5_OPCODE_SEND_IMM => Some(MLX5_CQE_RESP_SEND_IMM),
            MLX5_OPCODE_RDMA_WRITE_IMM => Some(MLX5_CQE_RESP_WR_IMM),
            _ => None,
        }
    }

    /// The peer's memory that a write, a read or an atomic names.
    pub fn remote(&self, qp: &Qp) -> Buffer {
        let segment = qp.segment(self.body);
        Buffer { address: long_word(&segment, 0), key: word(&segment, 2), bytes: self.bytes }
    }

    /// What an atomic swaps in or adds, and what it compares with.
    pub fn operands(&self, qp: &Qp) -> [u64; 2] {
        [0, 1].map(|index| long_word(&qp.segment(self.body + 1), index))
    }

    /// Shows `visit` each part of the payload.
    #[inline]
    pub fn each_piece(&self, qp: &Qp, mut visit: impl FnMut(Piece)) {
        let mut number = self.first_data;
        while number < self.segments {
            let buffer = Buffer::from_segment(&qp.segment(number));
            if buffer.bytes & MLX5_INLINE_SEG == 0 {
                visit(Piece::Registered(buffer));
                number += 1;
                continue;
            }
            // The data follows its length, and may wrap around the end of the ring.
            let (start, bytes) = (qp.segment_address(number) + 4, buffer.bytes & 0x3ff);
            let ring_end = qp.send_ring + u64::from(qp.send_blocks * SEGMENTS_PER_BLOCK * SEGMENT_BYTES);
            let before_end = bytes.min((ring_end - start) as u32);
            visit(Piece::Inline(Span { start, bytes: before_end }));
            visit(Piece::Inline(Span { start: qp.send_ring, bytes: bytes - before_end }));
            number += (4 + bytes).div_ceil(SEGMENT_BYTES);
        }
    }
}

impl Qp {
    fn segment_address(&self, number: u32) -> u64 {
        let position = u32::from(self.blocks_consumed) * SEGMENTS_PER_BLOCK + number;
        self.send_ring + u64::from((position & (self.send_blocks * SEGMENTS_PER_BLOCK - 1)) * SEGMENT_BYTES)
    }

    fn segment(&self, number: u32) -> Segment {
        // SAFETY: the address is within the ring, which the program keeps until the QP is destroyed.
        unsafe { *(self.segment_address(number) as *const Segment) }
    }

    /// Whether the program has posted something that the card has not executed.
    #[inline]
    pub fn has_request(&self) -> bool {
        self.send_blocks != 0
            && self.blocks_consumed
                != Memory::Ours.counter(self.doorbell + 4 * u64::from(MLX5_SND_DBR)) as u16
    }

    /// The next request to execute, if there is one.
    #[inline]
    pub fn oldest_request(&self) -> Option<Request> {
        if !self.has_request() {
            return None;
        }
        let control = self.segment(0);
        let mut request = Request {
            opcode: word(&control, 0) & 0xff,
            segments: word(&control, 1) & 0x3f,
            is_signaled: word(&control, 2) & MLX5_WQE_CTRL_CQ_UPDATE != 0,
            immediate: word(&control, 3),
            peer_qp_num: self.peer_qp_num,
            bytes: 0,
            body: 1,
            first_data: u32::MAX,
        };
        if request.is_local() {
            return Some(request);
        }
        if self.kind != Kind::Rc {
            let destination = word(&self.segment(1), 2);
            request.peer_qp_num = destination & 0xff_ffff;
            request.body += if destination & MLX5_EXTENDED_UD_AV == 0 { 1 } else { 3 };
        }
        request.first_data = request.body
            + match request.opcode {
                MLX5_OPCODE_SEND | MLX5_OPCODE_SEND_IMM | MLX5_OPCODE_SEND_INVAL => 0,
                MLX5_OPCODE_ATOMIC_CS | MLX5_OPCODE_ATOMIC_FA => 2,
                _ => 1,
            };
        let mut total = 0_u32;
        request.each_piece(
            self,
            |(Piece::Registered(Buffer { bytes, .. }) | Piece::Inline(Span { bytes, .. }))| {
                total = total.wrapping_add(bytes);
            },
        );
        Some(Request { bytes: total, ..request })
    }
}
