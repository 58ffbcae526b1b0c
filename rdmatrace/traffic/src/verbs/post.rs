//! Posting work requests through either API.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr;

use anyhow::Result;
use rdma_sys::{self as sys, ibv_send_flags as flags, ibv_wr_opcode::*};
use serde::{Deserialize, Serialize};

use super::qp::QKEY;
use super::{Blank, Qp, Span, status};
use crate::workload::Op;

/// The longest list of receives that is posted in one call.
const RECEIVE_LIST: usize = 8;

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

impl Remote {
    /// Bits that, flipped, turn a key into one that was never issued.
    pub const KEY_GARBLE: u32 = 0x0055_5500;

    /// The place `bytes` further on. The address is the peer's word, so it may wrap.
    #[inline]
    pub fn offset(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }
}

/// One send-queue request.
#[derive(Clone, Copy)]
pub struct Request<'region> {
    pub id: u64,
    pub op: Op,
    pub local: Span<'region>,
    /// How many SGEs `local` is cut into. It must divide the length.
    pub pieces: u32,
    pub remote: Remote,
    /// The immediate data, or the value that a compare-and-swap expects. Either atomic adds one.
    pub operand: u64,
    pub signaled: bool,
    pub inline: bool,
}

impl Request<'_> {
    #[inline]
    fn flags(&self) -> u32 {
        (u32::from(self.signaled) * flags::IBV_SEND_SIGNALED.0)
            | (u32::from(self.inline) * flags::IBV_SEND_INLINE.0)
    }

    #[inline]
    fn cut(&self, sges: &mut Vec<sys::ibv_sge>) {
        let whole = self.local.sge;
        if self.pieces == 1 {
            return sges.push(whole);
        }
        let length = whole.length / self.pieces;
        let piece = |index| sys::ibv_sge { addr: whole.addr + u64::from(index * length), length, ..whole };
        sges.extend((0..self.pieces).map(piece));
    }
}

/// What the ledger needs of a request, kept until the provider has accepted it.
#[derive(Clone, Copy)]
struct Staged {
    op: Op,
    bytes: u32,
    signaled: bool,
    inline: bool,
}

/// Room for one list, reused so that posting allocates nothing.
#[derive(Default)]
pub(super) struct Staging {
    staged: Vec<Staged>,
    requests: Vec<sys::ibv_send_wr>,
    sges: Vec<sys::ibv_sge>,
}

impl Staging {
    #[inline]
    fn note(&mut self, request: &Request) {
        let &Request { op, signaled, inline, .. } = request;
        self.staged.push(Staged { op, bytes: request.local.sge.length, signaled, inline });
    }
}

#[inline]
pub(super) fn opcode(op: Op) -> sys::ibv_wr_opcode::Type {
    match op {
        Op::Send => IBV_WR_SEND,
        Op::SendImm => IBV_WR_SEND_WITH_IMM,
        Op::Write => IBV_WR_RDMA_WRITE,
        Op::WriteImm => IBV_WR_RDMA_WRITE_WITH_IMM,
        Op::Read => IBV_WR_RDMA_READ,
        Op::CmpSwap => IBV_WR_ATOMIC_CMP_AND_SWP,
        Op::FetchAdd => IBV_WR_ATOMIC_FETCH_AND_ADD,
    }
}

impl Qp {
    /// Posts a list in one call, and counts what the provider accepted. `make` gives the request for each of
    /// `numbers`, which must not be empty.
    #[inline]
    pub fn post<'a>(&mut self, numbers: Range<u64>, make: impl FnMut(u64) -> Request<'a>) -> Result<()> {
        self.staging.staged.clear();
        let (call, returned, accepted) = if self.extended.is_null() {
            self.post_classic(numbers, make)
        } else {
            self.post_extended(numbers, make)
        };
        let counters = &mut self.entry.counters;
        for request in &self.staging.staged[..accepted] {
            counters.posted(self.entry.transport, request.op, request.bytes);
            counters.post_signaled += u64::from(request.signaled);
            counters.post_inline += u64::from(request.inline);
        }
        if returned == 0 {
            return Ok(());
        }
        counters.post_refused += 1;
        status(call, returned)
    }

    #[inline]
    fn post_classic<'a>(
        &mut self,
        numbers: Range<u64>,
        mut make: impl FnMut(u64) -> Request<'a>,
    ) -> (&'static str, c_int, usize) {
        let staging = &mut self.staging;
        staging.sges.clear();
        for number in numbers {
            let request = make(number);
            let index = staging.staged.len();
            if index == staging.requests.len() {
                staging.requests.push(Blank::blank());
            }
            staging.note(&request);
            request.cut(&mut staging.sges);
            let raw = &mut staging.requests[index];
            raw.wr_id = request.id;
            raw.num_sge = request.pieces as c_int;
            raw.opcode = opcode(request.op);
            raw.send_flags = request.flags();
            raw.imm_data_invalidated_rkey_union.imm_data = (request.operand as u32).to_be();
            let Remote { address: remote_addr, key: rkey } = request.remote;
            match (self.destination, request.op) {
                (Some((ah, remote_qpn)), _) => {
                    raw.wr.ud = sys::ud_t { ah: ah.as_ptr(), remote_qpn, remote_qkey: QKEY }
                }
                (None, Op::CmpSwap) => {
                    let (compare_add, swap) = (request.operand, request.operand + 1);
                    raw.wr.atomic = sys::atomic_t { remote_addr, rkey, compare_add, swap };
                }
                (None, Op::FetchAdd) => {
                    raw.wr.atomic = sys::atomic_t { remote_addr, rkey, compare_add: 1, swap: 0 }
                }
                (None, _) => raw.wr.rdma = sys::rdma_t { remote_addr, rkey },
            }
        }
        let (count, first) = (staging.staged.len(), staging.requests.as_mut_ptr());
        assert!(count > 0, "a list must not be empty");
        let (mut sges, mut refused) = (staging.sges.as_mut_ptr(), ptr::null_mut());
        // SAFETY: `count` requests and their SGEs were filled in above, and neither vector moves until the call
        // returns. `refused` is then null or one of them.
        unsafe {
            for index in 0..count {
                let raw = first.add(index);
                (*raw).next = if index + 1 < count { raw.add(1) } else { ptr::null_mut() };
                (*raw).sg_list = sges;
                sges = sges.add((*raw).num_sge as usize);
            }
            let returned = sys::ibv_post_send(self.raw.as_ptr(), first, &mut refused);
            let accepted =
                if returned == 0 || refused.is_null() { count } else { refused.offset_from_unsigned(first) };
            ("ibv_post_send", returned, accepted)
        }
    }

    #[inline]
    fn post_extended<'a>(
        &mut self,
        numbers: Range<u64>,
        mut make: impl FnMut(u64) -> Request<'a>,
    ) -> (&'static str, c_int, usize) {
        let (qp, staging) = (self.extended, &mut self.staging);
        // SAFETY: the QP was created for these operations, each builder is followed by its setters, and a `Span`
        // borrows the memory that an inline request copies.
        unsafe {
            sys::ibv_wr_start(qp);
            for number in numbers {
                let request = make(number);
                staging.note(&request);
                (*qp).wr_id = request.id;
                (*qp).wr_flags = request.flags();
                let (Remote { address, key }, operand) = (request.remote, request.operand);
                match request.op {
                    Op::Send => sys::ibv_wr_send(qp),
                    Op::SendImm => sys::ibv_wr_send_imm(qp, (operand as u32).to_be()),
                    Op::Write => sys::ibv_wr_rdma_write(qp, key, address),
                    Op::WriteImm => sys::ibv_wr_rdma_write_imm(qp, key, address, (operand as u32).to_be()),
                    Op::Read => sys::ibv_wr_rdma_read(qp, key, address),
                    Op::CmpSwap => sys::ibv_wr_atomic_cmp_swp(qp, key, address, operand, operand + 1),
                    Op::FetchAdd => sys::ibv_wr_atomic_fetch_add(qp, key, address, 1),
                }
                if let Some((handle, peer_qp)) = self.destination {
                    sys::ibv_wr_set_ud_addr(qp, handle.as_ptr(), peer_qp, QKEY);
                }
                let whole = request.local.sge;
                if request.inline {
                    sys::ibv_wr_set_inline_data(qp, whole.addr as *mut _, whole.length as usize);
                } else if request.pieces == 1 {
                    sys::ibv_wr_set_sge(qp, whole.lkey, whole.addr, whole.length);
                } else {
                    staging.sges.clear();
                    request.cut(&mut staging.sges);
                    sys::ibv_wr_set_sge_list(qp, staging.sges.len(), staging.sges.as_ptr());
                }
            }
            let returned = sys::ibv_wr_complete(qp);
            ("ibv_wr_complete", returned, if returned == 0 { staging.staged.len() } else { 0 })
        }
    }

    /// Posts buffers, each with its `wr_id`.
    pub fn post_recv<'a>(&mut self, buffers: impl Iterator<Item = (u64, Span<'a>)>) -> Result<()> {
        let counters = &mut self.entry.counters;
        post_receives(
            "ibv_post_recv",
            buffers,
            (&mut counters.post_recv, &mut counters.post_recv_bytes),
            |list, refused| {
                // SAFETY: the QP is alive, and the list is for the length of the call.
                unsafe { sys::ibv_post_recv(self.raw.as_ptr(), list, refused) }
            },
        )
    }
}

/// Hands `buffers` to `post` in linked lists, and adds those that it accepts to a count and a sum of bytes.
pub(super) fn post_receives<'a>(
    call: &'static str,
    buffers: impl Iterator<Item = (u64, Span<'a>)>,
    (count, bytes): (&mut u64, &mut u64),
    post: impl Fn(*mut sys::ibv_recv_wr, *mut *mut sys::ibv_recv_wr) -> c_int,
) -> Result<()> {
    let mut buffers = buffers.peekable();
    while buffers.peek().is_some() {
        let mut sges = [sys::ibv_sge { addr: 0, length: 0, lkey: 0 }; RECEIVE_LIST];
        let mut list =
            [sys::ibv_recv_wr { wr_id: 0, next: ptr::null_mut(), sg_list: ptr::null_mut(), num_sge: 1 };
                RECEIVE_LIST];
        let (mut first, mut length) = (ptr::null_mut::<sys::ibv_recv_wr>(), 0);
        let mut link = &mut first;
        for ((raw, sge), (id, span)) in list.iter_mut().zip(&mut sges).zip(&mut buffers) {
            *sge = span.sge;
            (raw.wr_id, raw.sg_list) = (id, sge);
            *link = raw;
            link = &mut raw.next;
            length += 1;
        }
        let mut refused = ptr::null_mut();
        let returned = post(first, &mut refused);
        for (_, sge) in
            list[..length].iter().zip(&sges).take_while(|(raw, _)| returned == 0 || !ptr::eq(*raw, refused))
        {
            *count += 1;
            *bytes += u64::from(sge.length);
        }
        status(call, returned)?;
    }
    Ok(())
}
