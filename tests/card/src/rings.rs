//! The card: reads requests from the program's send rings, and writes completions to its CQ rings.

use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};

use crate::abi::*;

/// The most QPs, and the most CQs, that one process may have at a time.
pub const MAX_OBJECTS: u32 = 1 << 17;

/// A request is made of segments, and takes up whole blocks of four.
type Segment = [u32; 4];
const SEGMENTS_PER_BLOCK: u32 = 4;

/// A doorbell record: big-endian counters that the program advances.
pub struct Doorbell(pub *mut u32);

impl Doorbell {
    fn read(&self, counter: u32) -> u32 {
        // SAFETY: libmlx5 keeps the record until its queue is destroyed, which removes it from the card.
        u32::from_be(unsafe { AtomicU32::from_ptr(self.0.add(counter as usize)) }.load(Ordering::Acquire))
    }
}

/// A completion queue. Like a QP, it shares no cache line with the program's data, which a real card would not disturb.
#[repr(align(128))]
pub struct Cq {
    pub ring: *mut mlx5_cqe64,
    /// A power of two.
    pub entries: u32,
    pub doorbell: Doorbell,
    pub produced: u32,
}

/// A queue pair.
#[repr(align(128))]
pub struct Qp {
    pub send_ring: *const Segment,
    /// A power of two.
    pub send_blocks: u32,
    pub doorbell: Doorbell,
    pub send_cq: u32,
    pub recv_cq: u32,
    /// What libmlx5 finds the QP by, in a completion.
    pub user_index: u32,
    pub peer_qp_num: u32,
    pub state: ibv_qp_state,
    pub blocks_consumed: u16,
    pub receives_consumed: u16,
}

/// Objects by handle. Like a real card, it soon hands out a freed number again.
pub struct Table<T> {
    slots: Vec<Option<T>>,
    freed: Vec<u32>,
}

impl<T> Table<T> {
    const fn new() -> Self {
        Self { slots: Vec::new(), freed: Vec::new() }
    }

    /// The new object's handle, unless the table is full.
    pub fn insert(&mut self, object: T) -> Option<u32> {
        if self.freed.is_empty() && self.slots.len() < MAX_OBJECTS as usize {
            self.freed.push(self.slots.len() as u32);
            self.slots.push(None);
        }
        let handle = self.freed.pop()?;
        self.slots[handle as usize] = Some(object);
        Some(handle)
    }

    /// The object, if it exists.
    pub fn get(&mut self, handle: u32) -> Option<&mut T> {
        self.slots.get_mut(handle as usize)?.as_mut()
    }

    /// Destroys the object, if it exists.
    pub fn remove(&mut self, handle: u32) -> Option<T> {
        self.slots.get_mut(handle as usize)?.take().inspect(|_| self.freed.push(handle))
    }
}

/// Everything that one process has on the card.
pub struct Card {
    pub cqs: Table<Cq>,
    pub qps: Table<Qp>,
    /// The number of the QP with handle 0.
    pub first_qp_num: u32,
    pub last_key: u32,
}

#[derive(Clone, Copy)]
struct Request {
    opcode: u32,
    blocks: u16,
    bytes: u32,
    is_signaled: bool,
    immediate: u32,
}

impl Cq {
    /// Two entries, because a request may complete at both ends on one CQ.
    fn has_room(&self) -> bool {
        (self.produced.wrapping_sub(self.doorbell.read(0)) & 0xff_ffff) + 2 <= self.entries
    }

    fn complete(&mut self, kind: u32, qp: &Qp, qp_num: u32, position: u16, request: Request) {
        let lap = u8::from(self.produced & self.entries != 0);
        // SAFETY: the index is within the ring, and the program leaves an entry alone until its owner bit
        // flips, which is the last thing written.
        unsafe {
            let entry = self.ring.add((self.produced & (self.entries - 1)) as usize);
            (*entry).srqn_uidx = qp.user_index.to_be();
            (*entry).imm_inval_pkey = request.immediate.to_be();
            (*entry).byte_cnt = request.bytes.to_be();
            (*entry).sop_drop_qpn = (request.opcode << 24 | qp_num).to_be();
            (*entry).wqe_counter = position.to_be();
            AtomicU8::from_ptr(&raw mut (*entry).op_own).store((kind as u8) << 4 | lap, Ordering::Release);
        }
        self.produced = self.produced.wrapping_add(1);
    }
}

impl Qp {
    fn segment(&self, number: u32) -> Segment {
        let position = u32::from(self.blocks_consumed) * SEGMENTS_PER_BLOCK + number;
        // SAFETY: the index is within the ring, which libmlx5 keeps until the QP is destroyed.
        unsafe { *self.send_ring.add((position & (self.send_blocks * SEGMENTS_PER_BLOCK - 1)) as usize) }
    }

    fn oldest_request(&self) -> Option<Request> {
        if self.state != IBV_QPS_RTS || self.blocks_consumed == self.doorbell.read(MLX5_SND_DBR) as u16 {
            return None;
        }
        // The words of mlx5_wqe_ctrl_seg, a packed and aligned structure that bindgen cannot express.
        let [opcode, size, flags, immediate] = self.segment(0).map(u32::from_be);
        let (opcode, segments) = (opcode & 0xff, size & 0x3f);
        let first_data_segment = match opcode {
            MLX5_OPCODE_SEND | MLX5_OPCODE_SEND_IMM => 1,
            MLX5_OPCODE_ATOMIC_CS | MLX5_OPCODE_ATOMIC_FA => 3,
            _ => 2,
        };
        let mut bytes = 0;
        for length in (first_data_segment..segments).map(|number| u32::from_be(self.segment(number)[0])) {
            bytes += length & !MLX5_INLINE_SEG;
            if length & MLX5_INLINE_SEG != 0 {
                break;
            }
        }
        Some(Request {
            opcode,
            blocks: segments.div_ceil(SEGMENTS_PER_BLOCK) as u16,
            bytes,
            is_signaled: flags & MLX5_WQE_CTRL_CQ_UPDATE != 0,
            immediate,
        })
    }
}

impl Card {
    /// A card with nothing on it.
    pub const fn new() -> Self {
        Self { cqs: Table::new(), qps: Table::new(), first_qp_num: 0, last_key: 0 }
    }

    /// Executes what it can on every QP. Whether that was anything.
    pub fn drain_all(&mut self) -> bool {
        (0..self.qps.slots.len() as u32).fold(false, |worked, handle| self.drain(handle) | worked)
    }

    /// Executes what it can on one QP.
    pub fn drain_numbered(&mut self, qp_num: u32) {
        self.drain(qp_num - self.first_qp_num);
    }

    fn drain(&mut self, handle: u32) -> bool {
        let mut worked = false;
        while self.execute_oldest(handle).is_some() {
            worked = true;
        }
        worked
    }

    /// `None` when there is no request, or it must wait for a receive or for room in a CQ.
    fn execute_oldest(&mut self, handle: u32) -> Option<()> {
        let mut qp = self.qps.get(handle)?;
        let request = qp.oldest_request()?;
        if request.is_signaled && !self.cqs.get(qp.send_cq)?.has_room() {
            return None;
        }
        let arrival = match request.opcode {
            MLX5_OPCODE_SEND => Some(MLX5_CQE_RESP_SEND),
            MLX5_OPCODE_SEND_IMM => Some(MLX5_CQE_RESP_SEND_IMM),
            MLX5_OPCODE_RDMA_WRITE_IMM => Some(MLX5_CQE_RESP_WR_IMM),
            _ => None,
        };
        if let Some(kind) = arrival {
            let peer_qp_num = qp.peer_qp_num;
            self.deliver(peer_qp_num, kind, request)?;
            qp = self.qps.get(handle)?;
        }
        if request.is_signaled {
            let qp_num = self.first_qp_num + handle;
            self.cqs.get(qp.send_cq)?.complete(MLX5_CQE_REQ, qp, qp_num, qp.blocks_consumed, request);
        }
        qp.blocks_consumed = qp.blocks_consumed.wrapping_add(request.blocks);
        Some(())
    }

    /// Consumes a receive. A peer in another process is taken to have had one.
    fn deliver(&mut self, qp_num: u32, kind: u32, request: Request) -> Option<()> {
        let Some(peer) = self.qps.get(qp_num.wrapping_sub(self.first_qp_num)) else { return Some(()) };
        let cq = self.cqs.get(peer.recv_cq)?;
        if peer.receives_consumed == peer.doorbell.read(MLX5_RCV_DBR) as u16 || !cq.has_room() {
            return None;
        }
        cq.complete(kind, peer, qp_num, peer.receives_consumed, Request { opcode: 0, ..request });
        peer.receives_consumed = peer.receives_consumed.wrapping_add(1);
        Some(())
    }
}
