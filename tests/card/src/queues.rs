//! What the card knows of each queue and memory region, and how it uses CQs and receive queues.
//!
//! The queues share no cache line with the program's data, which a real card would not disturb.

use std::time::Instant;

use crate::abi::*;
use crate::events::Subscription;
use crate::fabric::Member;
use crate::memory::Memory;
use crate::request::{Buffer, SEGMENT_BYTES};

/// A completion queue.
#[repr(align(128))]
pub struct Cq {
    pub ring: u64,
    /// A power of two.
    pub entries: u32,
    /// 64 or 128.
    pub entry_bytes: u32,
    pub doorbell: u64,
    /// The program does not say how far it has read.
    pub may_overrun: bool,
    pub produced: u32,
}

/// A QP's own receive queue, or a shared one.
#[repr(align(128))]
#[derive(Default)]
pub struct Rq {
    pub ring: u64,
    /// A power of two.
    pub entries: u32,
    pub entry_bytes: u32,
    pub doorbell: u64,
    /// Each entry begins with a segment that names the next entry.
    pub is_shared: bool,
    /// The entries are taken in the order that they name, and not in that of the ring.
    pub is_linked: bool,
    pub consumed: u16,
    /// The entry to be taken next.
    pub next: u16,
}

/// The transport of a QP.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Kind {
    #[default]
    Rc,
    Ud,
    /// The sending end of DC.
    DcInitiator,
    /// The receiving end of DC.
    DcTarget,
}

/// A queue pair.
#[repr(align(128))]
#[derive(Clone, Copy, Default)]
pub struct Qp {
    pub owner: Member,
    pub kind: Kind,
    pub number: u32,
    pub send_ring: u64,
    /// A power of two, or zero if it cannot send.
    pub send_blocks: u32,
    pub doorbell: u64,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub rq: Option<u32>,
    /// What the program finds the QP by, in a completion.
    pub user_index: u32,
    pub peer_qp_num: u32,
    pub state: ibv_qp_state,
    pub blocks_consumed: u16,
    /// When its oldest request first found the peer not yet connected.
    pub unanswered_since: Option<Instant>,
    pub events: Option<Subscription>,
}

/// A memory region.
pub struct Region {
    pub owner: Member,
    pub start: u64,
    /// What requests call its first byte.
    pub io_address: u64,
    pub bytes: u64,
    pub access: ibv_access_flags,
}

/// What a completion says, besides whose it is.
#[derive(Clone, Copy, Default)]
pub struct Completion {
    /// One of `MLX5_CQE_REQ` and its like.
    pub kind: u32,
    pub opcode: u32,
    pub position: u16,
    pub bytes: u32,
    pub immediate: u32,
    pub source_qp_num: u32,
    /// Zero, or why it failed.
    pub syndrome: u32,
}

/// The codes that real cards are reported to give.
fn vendor_syndrome(syndrome: u32) -> u32 {
    match syndrome {
        0 => 0,
        MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR => 0x88,
        MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR => 0x81,
        MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR => 0x8a,
        _ => 0xf9,
    }
}

impl Cq {
    /// Two entries, because a request may complete at both ends on one CQ.
    #[inline]
    pub fn has_room(&self, memory: Memory) -> bool {
        self.may_overrun
            || (self.produced.wrapping_sub(memory.counter(self.doorbell)) & 0xff_ffff) + 2 <= self.entries
    }

    /// Adds an entry, which is laid out as `mlx5_cqe64` and `mlx5_err_cqe` are.
    #[inline(always)]
    pub fn complete(&mut self, memory: Memory, qp: &Qp, completion: Completion) {
        const LID: u32 = 1;
        let Completion { kind, opcode, position, bytes, immediate, source_qp_num, syndrome } = completion;
        let lap = u32::from(self.produced & self.entries != 0);
        let pair = |first: u32, second: u32| (u64::from(first) << 32 | u64::from(second)).to_be();
        let entry = [
            0,
            0,
            pair(0, LID),
            pair(source_qp_num, 0),
            pair(qp.user_index, immediate),
            pair(0, bytes),
            pair(0, vendor_syndrome(syndrome) << 8 | syndrome),
            pair(opcode << 24 | qp.number, u32::from(position) << 16 | kind << 4 | lap),
        ];
        // These 64 bytes are the second half of a longer entry.
        let end = u64::from((self.produced & (self.entries - 1)) + 1) * u64::from(self.entry_bytes);
        memory.publish(self.ring + end - 64, entry);
        self.produced = self.produced.wrapping_add(1);
    }
}

impl Rq {
    /// Whether a receive is posted.
    pub fn has_receive(&self, memory: Memory) -> bool {
        self.consumed != memory.counter(self.doorbell) as u16
    }

    fn oldest_entry(&self) -> u64 {
        self.ring + u64::from((u32::from(self.next) & (self.entries - 1)) * self.entry_bytes)
    }

    /// The buffers of the oldest receive.
    pub fn buffers(&self, memory: Memory) -> Vec<Buffer> {
        let mut entry = vec![0; self.entry_bytes as usize];
        memory.read(self.oldest_entry(), &mut entry);
        let segments = entry.as_chunks::<{ SEGMENT_BYTES as usize }>().0.iter().skip(self.is_shared.into());
        segments.map(Buffer::from_segment).take_while(|buffer| buffer.key != MLX5_INVALID_LKEY).collect()
    }

    /// Consumes the oldest receive, and gives its position.
    pub fn take(&mut self, memory: Memory) -> u16 {
        let (position, mut link) = (self.next, self.next.wrapping_add(1).to_be_bytes());
        if self.is_linked {
            memory.read(self.oldest_entry() + 2, &mut link);
        }
        (self.consumed, self.next) = (self.consumed.wrapping_add(1), u16::from_be_bytes(link));
        position
    }
}
