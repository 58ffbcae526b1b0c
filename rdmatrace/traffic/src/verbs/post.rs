//! Posting work requests through either API.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::{self, NonNull};

use anyhow::Result;
use rdma_sys::{self as sys, ibv_send_flags as flags, ibv_wr_opcode::*};
use serde::{Deserialize, Serialize};

use super::qp::QKEY;
use super::{Blank, Qp, Span, status};
use crate::ledger::QpEntry;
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
    /// How many of `requests` make up the list.
    linked: usize,
}

impl Staged {
    #[inline]
    fn of(&Request { op, local, signaled, inline, .. }: &Request) -> Self {
        Self { op, bytes: local.sge.length, signaled, inline }
    }

    /// Counts `times` such requests in `entry`, but not whether they are signaled.
    #[inline]
    fn count(self, entry: &mut QpEntry, times: u64) {
        entry.counters.posted(entry.transport, self.op, self.bytes, times);
        entry.counters.post_inline += u64::from(self.inline) * times;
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
    pub fn post<'a>(&mut self, numbers: Range<u64>, mut make: impl FnMut(u64) -> Request<'a>) -> Result<()> {
        let mut staged = std::mem::take(&mut self.staging.staged);
        staged.clear();
        let noted = |number| {
            let request = make(number);
            staged.push(Staged::of(&request));
            request
        };
        let (call, returned, accepted) = if self.extended.is_null() {
            self.link(numbers, noted);
            self.post_linked()
        } else {
            self.post_extended(numbers, self.destination, noted)
        };
        for request in &staged[..accepted as usize] {
            request.count(&mut self.entry, 1);
            self.entry.counters.post_signaled += u64::from(request.signaled);
        }
        self.staging.staged = staged;
        self.outcome(call, returned)
    }

    /// Like [`Self::post`], for requests that are all like `model` but for their `wr_id`. `next_signaled` gives the
    /// numbers of those that are signaled. The others may have the `wr_id` of an earlier one.
    ///
    /// A QP that is used so must have no other model, and post in no other way.
    #[inline(always)]
    pub fn post_alike(
        &mut self,
        numbers: Range<u64>,
        model: &Request,
        id: impl Fn(u64) -> u64,
        mut next_signaled: impl FnMut() -> Option<u64>,
    ) -> Result<()> {
        let (count, mut signals) = ((numbers.end - numbers.start) as usize, 0);
        let mut next_signaled = || next_signaled().inspect(|_| signals += 1);
        let (call, returned, accepted) = if !self.extended.is_null() {
            let mut due = next_signaled();
            let mut make = |number| {
                let signaled = due == Some(number);
                if signaled {
                    due = next_signaled();
                }
                Request { id: id(number), signaled, ..*model }
            };
            // The commonest loop is compiled for its case, without the choices that the others make for each request.
            match (model.op, model.pieces, model.inline, self.destination) {
                (op @ Op::Write, pieces @ 1, inline @ false, None) => {
                    self.post_extended(numbers, None, |number| Request { op, pieces, inline, ..make(number) })
                }
                _ => self.post_extended(numbers, self.destination, make),
            }
        } else {
            if self.staging.linked != count {
                self.link(numbers.clone(), |number| Request { id: id(number), ..*model });
            }
            // Each store would queue behind the provider's, which wait for the device to give up its cache lines.
            let requests = &mut self.staging.requests[..count];
            requests
                .iter_mut()
                .filter(|raw| raw.send_flags != model.flags())
                .for_each(|raw| raw.send_flags = model.flags());
            while let Some(number) = next_signaled() {
                let raw = &mut requests[(number - numbers.start) as usize];
                (raw.wr_id, raw.send_flags) = (id(number), model.flags() | flags::IBV_SEND_SIGNALED.0);
            }
            self.post_linked()
        };
        if returned != 0 {
            let is_signaled = |raw: &&sys::ibv_send_wr| raw.send_flags & flags::IBV_SEND_SIGNALED.0 != 0;
            signals = self.staging.requests.iter().take(accepted as usize).filter(is_signaled).count() as u64;
        }
        Staged::of(model).count(&mut self.entry, accepted);
        self.entry.counters.post_signaled += signals;
        self.outcome(call, returned)
    }

    #[inline]
    fn outcome(&mut self, call: &'static str, returned: c_int) -> Result<()> {
        if returned == 0 {
            return Ok(());
        }
        self.entry.counters.post_refused += 1;
        status(call, returned)
    }

    /// Makes the list that [`Self::post_linked`] posts.
    #[inline]
    fn link<'a>(&mut self, numbers: Range<u64>, mut make: impl FnMut(u64) -> Request<'a>) {
        let staging = &mut self.staging;
        staging.sges.clear();
        let count = (numbers.end - numbers.start) as usize;
        for (index, number) in numbers.enumerate() {
            let request = make(number);
            if index == staging.requests.len() {
                staging.requests.push(Blank::blank());
            }
            request.cut(&mut staging.sges);
            let raw = &mut staging.requests[index];
            (raw.wr_id, raw.send_flags) = (request.id, request.flags());
            raw.imm_data_invalidated_rkey_union.imm_data = (request.operand as u32).to_be();
            raw.num_sge = request.pieces as c_int;
            raw.opcode = opcode(request.op);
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
        let (first, mut sges) = (staging.requests.as_mut_ptr(), staging.sges.as_mut_ptr());
        for (index, raw) in (1..).zip(&mut staging.requests[..count]) {
            raw.next = if index < count { first.wrapping_add(index) } else { ptr::null_mut() };
            raw.sg_list = sges;
            sges = sges.wrapping_add(raw.num_sge as usize);
        }
        staging.linked = count;
    }

    /// Returns the call that was made, what that returned, and how many requests it accepted.
    #[inline]
    fn post_linked(&mut self) -> (&'static str, c_int, u64) {
        let (count, first, mut refused) =
            (self.staging.linked, self.staging.requests.as_mut_ptr(), ptr::null_mut());
        assert!(count > 0, "a list must not be empty");
        // SAFETY: that many requests and their SGEs were filled in and linked, and neither vector has moved since.
        // `refused` is then null or one of them.
        unsafe {
            let returned = sys::ibv_post_send(self.raw.as_ptr(), first, &mut refused);
            let accepted =
                if returned == 0 || refused.is_null() { count } else { refused.offset_from_unsigned(first) };
            ("ibv_post_send", returned, accepted as u64)
        }
    }

    #[inline(always)]
    fn post_extended<'a>(
        &mut self,
        numbers: Range<u64>,
        destination: Option<(NonNull<sys::ibv_ah>, u32)>,
        mut make: impl FnMut(u64) -> Request<'a>,
    ) -> (&'static str, c_int, u64) {
        let (qp, staging, count) = (self.extended, &mut self.staging, numbers.end - numbers.start);
        // SAFETY: the QP was created for these operations, each builder is followed by its setters, and a `Span`
        // borrows the memory that an inline request copies.
        unsafe {
            sys::ibv_wr_start(qp);
            for number in numbers {
                let request = make(number);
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
                if let Some((handle, peer_qp)) = destination {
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
            ("ibv_wr_complete", returned, if returned == 0 { count } else { 0 })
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
