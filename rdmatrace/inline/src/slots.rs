//! Finds the slot of a queue, and gives one to a queue that is first seen in use.

use rdmatrace_common::count::lifecycle;
use rdmatrace_common::inline::{CqSlot, QpSlot, syscall};
use rdmatrace_common::tables::{Cq, Key};
use rdmatrace_common::verbs;

use crate::engine::now_ns;
use crate::{read, table};

/// The most SGEs that are read of a request to a QP whose own limit is unknown. No provider takes more.
const USUAL_MAX_SGES: u64 = 64;

/// The key of the CQ or SRQ at `address`, by `kind`.
#[inline(always)]
pub fn key(kind: u32, address: u64) -> Key {
    Key { address, number: kind, pid: 0 }
}

/// Gives a slot to a QP or SRQ, with the CQs at `cqs` if those are known.
pub fn take_qp(key: Key, late: bool, cqs: [u64; 2], has_srq: bool) -> Option<&'static QpSlot> {
    let now_ns = now_ns();
    table().take(key, late, now_ns, |slot: &QpSlot| {
        lifecycle::qp_began(&slot.qp, cqs, late || has_srq, late && now_ns < table().idle_ns.get());
        slot.qp.max_sges.set(USUAL_MAX_SGES);
    })
}

#[cold]
#[inline(never)]
fn adopt_qp(address: u64, number: u32, send_cq: u64, recv_cq: u64) -> Option<&'static QpSlot> {
    take_qp(key(number, address), true, [send_cq, recv_cq], false)
}

/// The slot of the `ibv_qp` at `address`.
#[inline(always)]
pub fn qp_at(address: u64) -> Option<&'static QpSlot> {
    let object: verbs::Qp = read(address);
    let key = Key::of_qp(0, &object);
    table().find(key).or_else(|| adopt_qp(key.address, key.number, object.send_cq, object.recv_cq))
}

/// The slot of the `ibv_srq` at `address`.
#[inline(always)]
pub fn srq_at(address: u64) -> Option<&'static QpSlot> {
    table().find(key(Key::SRQ, address)).or_else(|| adopt_qp(address, Key::SRQ, 0, 0))
}

/// The slot of the QP that a completion on `cq` names.
#[inline(always)]
pub fn qp_numbered(cq: &Cq, qp_num: u32) -> Option<&'static QpSlot> {
    let context = cq.context.get();
    table()
        .find(key(qp_num, context))
        .or_else(|| lifecycle::may_adopt(cq, qp_num).then(|| adopt_qp(context, qp_num, 0, 0))?)
}

/// Gives a slot to the `ibv_cq` at `address`.
#[cold]
#[inline(never)]
pub fn take_cq(address: u64, late: bool, needs_claims: bool) -> Option<&'static CqSlot> {
    let needs_claims = needs_claims && syscall::make_writable(&table().claims.0);
    table().take(key(Key::CQ, address), late, now_ns(), |slot: &CqSlot| {
        lifecycle::cq_began(&slot.cq, read(address), needs_claims)
    })
}

/// The slot of the `ibv_cq` at `address`.
#[inline(always)]
pub fn cq_at(address: u64) -> Option<&'static CqSlot> {
    table().find(key(Key::CQ, address)).or_else(|| take_cq(address, true, false))
}
