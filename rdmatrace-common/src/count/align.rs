//! Finds which requests are open on a QP that had some in flight at the attach.
//!
//! A completion names its request only by a wr_id, which may repeat. So nothing is timed on such a QP until the provider's
//! own queue has said how many requests are open. Another thread may be half way through a poll just then, so the ring
//! must go on agreeing with the queue over several completions before it is believed.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Engine;
use super::ring::{Ring, signaled};
use crate::catalogue::EpCounter;
use crate::request::WrBits;
use crate::tables::{Qp, matching, signaling};
use crate::verbs::{self, rxe};

/// In place of a number of open requests that the queue does not tell now.
pub const UNTOLD: u64 = u64::MAX;
/// How often the ring must agree with the queue, with a completion between each two.
const AGREEMENTS: u64 = 4;

/// Where one provider keeps the state of a send queue. The tracer learns it from the process; zero stands for nowhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct QueueLayout {
    /// The address of the provider's table of device functions, by which its QPs are known.
    pub provider: u64,
    /// For libmlx5: the offset in a QP of its two counts of requests, posted and retired.
    pub counters: u64,
    /// For Soft-RoCE: the offsets of the pointers to a QP's send ring and to a CQ's ring.
    pub send_ring: u64,
    pub cq_ring: u64,
}

/// The entries in the Soft-RoCE ring whose address is kept at `pointer`.
#[inline(always)]
fn rxe_depth<E: Engine>(engine: E, pointer: u64) -> u64 {
    let Some(ring) = engine.read::<u64>(pointer) else { return UNTOLD };
    let Some(mask) = engine.read::<u32>(ring + rxe::INDEX_MASK) else { return UNTOLD };
    let Some(producer) = engine.read::<u32>(ring + rxe::PRODUCER) else { return UNTOLD };
    let Some(consumer) = engine.read::<u32>(ring + rxe::CONSUMER) else { return UNTOLD };
    (producer.wrapping_sub(consumer) & mask).into()
}

/// How many of the latest requests to the `ibv_qp` at `address` may still give the program a completion, or [`UNTOLD`].
#[inline(always)]
pub fn open_requests<E: Engine>(engine: E, layout: &QueueLayout, address: u64) -> u64 {
    let word = |address: u64| engine.read::<u64>(address).unwrap_or(0);
    if layout.provider == 0 || word(word(word(address)) + verbs::DEVICE_OPS) != layout.provider {
        return UNTOLD;
    }
    if layout.counters != 0 {
        let Some([posted, retired]) = engine.read::<[u32; 2]>(address + layout.counters) else {
            return UNTOLD;
        };
        return posted.wrapping_sub(retired).into();
    }
    // The kernel retires a request when it writes the completion, so the ring tells all only while the CQ is empty.
    let open = rxe_depth(engine, address + layout.send_ring);
    let send_cq = word(address + core::mem::offset_of!(verbs::Qp, send_cq) as u64);
    if rxe_depth(engine, send_cq + layout.cq_ring) == 0 { open } else { UNTOLD }
}

/// Whether a post that begins now on `qp` should call [`align`].
#[inline(always)]
pub fn is_due(qp: &Qp) -> bool {
    let has_doubt = qp.matching.get() == matching::UNSURE || qp.signaling.get() == signaling::GUESSED;
    has_doubt && qp.staged.len.get() == 0 && !qp.open.shape.is_set()
}

/// The ring of `qp` no longer fits its queue. Whatever was learnt from it may be wrong.
#[inline(always)]
pub(super) fn start_over<E: Engine>(engine: E, qp: &Qp) {
    qp.agreements.set(0);
    qp.disordered.set(0);
    qp.signaling.set(signaling::UNKNOWN);
    engine.raise(&qp.tail, qp.head.get());
}

/// A post begins on `qp`, whose queue has its latest `open` requests open.
#[inline(always)]
pub fn align<E: Engine>(engine: E, qp: &Qp, open: u64) {
    let (head, tail, ring) = (qp.head.get(), qp.tail.get(), Ring::of(engine, qp));
    let (kept, completions) = (head.wrapping_sub(tail), qp.cell(EpCounter::SendCompletions).get());
    // A wrong guess has retired too many requests, or has retired them out of order.
    if qp.signaling.get() == signaling::GUESSED && open != UNTOLD {
        let is_unsure = qp.matching.get() == matching::UNSURE;
        if open > kept || (is_unsure && qp.disordered.is_set()) {
            engine.replace(&qp.matching, matching::SURE, matching::LOST);
            return start_over(engine, qp);
        } else if !qp.disordered.is_set() {
            qp.signaling.set(signaling::FLAGGED);
        }
    }
    if qp.matching.get() != matching::UNSURE {
        return;
    }
    if open > kept {
        if (open != UNTOLD && qp.agreements.is_set()) || kept > qp.ring_len.get() / 2 {
            start_over(engine, qp);
        }
        return;
    }
    if qp.agreements.is_set() {
        let is_awaited = move |shape: WrBits| shape.has(signaled(qp)) && !shape.has(WrBits::DONE);
        let [awaits_more] = engine.repeat(kept - open, [0], move |step, [awaits]| {
            *awaits = ring.written(tail + step).is_none_or(|(_, shape)| is_awaited(shape)).into();
            *awaits == 0
        });
        if awaits_more != 0 {
            return start_over(engine, qp);
        } else if completions == qp.agreed_completions.get() {
            return;
        }
    } else {
        ring.drop_before(head - open);
    }
    qp.agreed_completions.set(completions);
    qp.agreements.set(qp.agreements.get() + 1);
    if qp.agreements.get() == AGREEMENTS {
        qp.window_max.set(open);
        qp.matching.set(matching::SURE);
    }
}
