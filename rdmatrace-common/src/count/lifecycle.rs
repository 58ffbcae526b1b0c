//! What the counting must know of a queue's creation, reset and destruction.

use super::Engine;
use crate::catalogue::EpCounter;
use crate::tables::{Cq, Key, Qp, matching, signaling};
use crate::verbs::{self, QpInitAttr};

/// A CQ of `context` was created, or first seen in use if its identity says that it is late.
///
/// It `needs_claims` if it can be polled with ibv_start_poll, and nothing else will tell a completion's QP.
#[inline(always)]
pub fn cq_began(cq: &Cq, context: u64, needs_claims: bool) {
    let late = cq.identity.late.is_set();
    cq.context.set(context);
    cq.counted.set((!late).into());
    cq.claims_void.set((late || !needs_claims).into());
}

/// `qp` has the CQs at the addresses `cqs`, and may complete receives that are `unseen`.
///
/// Unless it is proven idle at the attach it is `busy`: requests that we did not see may be outstanding.
#[inline(always)]
pub fn qp_began(qp: &Qp, cqs: [u64; 2], unseen: bool, busy: bool) {
    qp.cqs[0].set(cqs[0]);
    qp.cqs[1].set(cqs[1]);
    qp.recv_unseen.set(unseen.into());
    if busy {
        qp.matching.set(matching::UNSURE);
    }
}

/// Whether an unknown QP that a completion on `cq` names is one from before we watched.
///
/// On a CQ that we saw created, it is a destroyed one that left completions behind.
#[inline(always)]
pub fn may_adopt(cq: &Cq, qp_num: u32) -> bool {
    cq.identity.late.is_set() && qp_num < Key::CQ
}

/// `qp` was created with `attr`, as the provider left it.
#[inline(always)]
pub fn qp_granted(qp: &Qp, attr: &QpInitAttr) {
    qp.max_send_wr.set(attr.cap.max_send_wr.into());
    qp.signaling.set(if attr.sq_sig_all != 0 { signaling::ALL } else { signaling::FLAGGED });
}

/// What the QP `object` adds to [`Cq::qps`].
#[inline(always)]
pub fn membership(object: &verbs::Qp) -> u64 {
    1 << 32 | u64::from(object.qp_num)
}

/// The new QP `object` uses `cq`.
#[inline(always)]
pub fn qp_joined<E: Engine>(engine: E, cq: &Cq, qp: &Qp, object: &verbs::Qp) {
    engine.add_shared(&cq.qps, membership(object));
    let (address, id) = (cq.identity.address.get(), cq.identity.id.get());
    // Nobody claims the receives of an SRQ.
    if object.recv_cq == address && object.srq != 0 {
        cq.claims_void.set(1);
    }
    if object.send_cq == address && !cq.claims_void.is_set() {
        qp.send_claims.set(id);
    }
    if object.recv_cq == address && !cq.claims_void.is_set() {
        qp.recv_claims.set(id);
    }
}

/// The QP `object`, which used `cq`, was destroyed.
#[inline(always)]
pub fn qp_left<E: Engine>(engine: E, cq: &Cq, object: &verbs::Qp) {
    cq.has_departed.set(1);
    engine.add_shared(&cq.qps, membership(object).wrapping_neg());
}

/// A completion on `cq` names a QP that we do not know. What a destroyed one left behind counts on the CQ alone.
///
/// Any other is of a QP that its provider knows by a second number, as mlx5 does a DC target.
#[inline(always)]
pub(super) fn met_stranger(cq: &Cq) {
    if !cq.has_departed.is_set() && !cq.identity.late.is_set() {
        cq.strays.set(1);
    }
}

/// Whether ibv_modify_qp with `attr` and `mask` moves a QP to RESET.
#[inline(always)]
pub fn resets(attr: &verbs::QpAttr, mask: u64) -> bool {
    mask & verbs::attr::STATE != 0 && attr.qp_state == verbs::QPS_RESET
}

/// `qp` was moved to RESET, which drops what its queues held without a completion.
#[inline(always)]
pub fn qp_reset(qp: &Qp) {
    qp.tail.set(qp.head.get());
    qp.recv_dropped
        .set(qp.cell(EpCounter::PostRecv).get().wrapping_sub(qp.cell(EpCounter::RecvCompletions).get()));
    if qp.matching.get() == matching::UNSURE {
        qp.matching.set(matching::SURE);
    }
}
