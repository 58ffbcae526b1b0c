//! Counts the completions of ibv_start_poll and ibv_next_poll, of which only the wr_id and the status are public.
//!
//! A completion goes to a QP as soon as that is certain: by a claim on its wr_id, because the CQ has one QP, or from
//! the fields that are read. The provider's lock on the CQ guards [`Cq::current_cqe`].

use super::ring::Ring;
use super::wr_id_index::Claim;
use super::{Engine, bounded_get, lifecycle, poll, wr_id_index};
use crate::catalogue::{EpCounter, EvdCounter};
use crate::functions::Field;
use crate::tables::{Cq, Qp, matching, stage};
use crate::verbs::{self, CqExCompletion};

const ENOENT: i32 = 2;

/// ibv_start_poll, if `first`, or else ibv_next_poll has returned `result` for the CQ at `address`.
///
/// Tells whether there is a completion.
#[inline(always)]
pub fn polled<E: Engine>(engine: E, cq: &Cq, address: u64, first: bool, result: i32) -> bool {
    match result {
        _ if !first => {}
        0 => poll::count(engine, cq, EvdCounter::PollsFound, 1),
        ENOENT => poll::count(engine, cq, EvdCounter::PollsEmpty, 1),
        _ => poll::count(engine, cq, EvdCounter::PollsFailed, 1),
    }
    if result != 0 {
        return false;
    }
    poll::count(engine, cq, EvdCounter::Completions, 1);
    give_up(engine, cq);
    let Some(completion) = engine.read::<CqExCompletion>(address + verbs::CQ_EX_COMPLETION) else {
        engine.add_shared(&engine.shared().unread_calls, 1);
        return false;
    };
    poll::count_status(engine, cq, completion.status);
    let current_cqe = &cq.current_cqe;
    current_cqe.wr_id.set(completion.wr_id);
    current_cqe.status.set(completion.status.into());
    current_cqe.fields.iter().for_each(|field| field.set(0));
    let owner = if cq.claims_void.is_set() {
        None
    } else {
        let claim = wr_id_index::take(engine, cq.identity.id.get(), completion.wr_id);
        if claim == Claim::NONE {
            // Something other than its QPs feeds it, such as a work queue or an XRC receive queue.
            cq.counted.clear();
        }
        claim.owner()
    };
    current_cqe.qp.set(owner.map_or(0, |owner| owner.qp));
    current_cqe.receive.set(owner.map_or(0, |owner| u64::from(owner.receive) + 1));
    current_cqe.stage.set(stage::STRAY);
    true
}

/// Records what is still unknown of the present completion as lost.
#[inline(always)]
fn give_up<E: Engine>(engine: E, cq: &Cq) {
    match cq.current_cqe.stage.get() {
        stage::STRAY => cq.strays.set(cq.strays.get() + 1),
        stage::UNREAD => engine.qp(cq.current_cqe.qp.get()).into_iter().for_each(|qp| qp.recv_unread.set(1)),
        _ => {}
    }
    cq.current_cqe.stage.set(stage::DONE);
}

/// The field with index `field` of the present completion was read, and is `value`.
#[inline(always)]
pub fn learn(cq: &Cq, field: usize, value: u32) {
    if let Some(known) = bounded_get(&cq.current_cqe.fields, field) {
        known.set(u64::from(value) + 1);
    }
}

#[inline(always)]
fn is_known(cq: &Cq, field: Field) -> bool {
    cq.current_cqe.fields[field as usize].is_set()
}

#[inline(always)]
fn value(cq: &Cq, field: Field) -> u32 {
    cq.current_cqe.fields[field as usize].get().wrapping_sub(1) as u32
}

/// Whether the present completion, which is for `qp`, is a receive.
#[inline(always)]
fn is_receive<E: Engine>(engine: E, cq: &Cq, qp: &Qp) -> Option<bool> {
    let address = cq.identity.address.get();
    let (sends, receives) = (qp.cqs[0].get() == address, qp.cqs[1].get() == address);
    if sends != receives {
        Some(receives)
    } else if is_known(cq, Field::Opcode) {
        Some(verbs::is_receive(value(cq, Field::Opcode)))
    } else if cq.current_cqe.receive.is_set() {
        Some(cq.current_cqe.receive.get() == 2)
    } else {
        // A receive from before we watched that has the wr_id of a send trades places with it, and the counts hold.
        let may_be_sent = Ring::of(engine, qp).holds(cq.current_cqe.wr_id.get());
        let may_be_received = qp.recv_depth() > 0 || (qp.recv_unseen.is_set() && !may_be_sent);
        let all_sends_seen =
            qp.matching.get() == matching::SURE && (qp.tail.is_set() || !qp.identity.late.is_set());
        let is_certain = !may_be_received || (!may_be_sent && all_sends_seen);
        is_certain.then_some(may_be_received)
    }
}

/// Counts as much of the present completion as is known by now.
#[inline(always)]
pub fn count_cqe<E: Engine>(engine: E, cq: &Cq) {
    let current_cqe = &cq.current_cqe;
    if current_cqe.stage.get() == stage::DONE {
        return;
    }
    let (id, named, qps) =
        (current_cqe.qp.get(), current_cqe.fields[Field::QpNum as usize].get(), cq.qps.get());
    if id == 0 && named == 0 && !(cq.counted.is_set() && qps >> 32 == 1) {
        return;
    }
    let qp = if id != 0 {
        engine.qp(id)
    } else {
        engine.qp_numbered(cq, if named != 0 { named - 1 } else { qps } as u32)
    };
    let Some(qp) = qp else {
        lifecycle::met_stranger(cq);
        return current_cqe.stage.set(stage::DONE);
    };
    current_cqe.qp.set(qp.identity.id.get());
    if current_cqe.stage.get() == stage::STRAY {
        let status = current_cqe.status.get() as u32;
        let Some(receive) = (if status == 0 { is_receive(engine, cq, qp) } else { Some(false) }) else {
            return;
        };
        current_cqe.stage.set(if receive {
            engine.add(qp.cell(EpCounter::RecvCompletions), 1);
            stage::UNREAD
        } else if engine.sent_or_failed(cq, qp, current_cqe.wr_id.get(), status, 0) {
            stage::FAILED
        } else {
            stage::DONE
        });
    }
    if current_cqe.stage.get() == stage::FAILED {
        qp.failures[0].vendor_error.set(current_cqe.fields[Field::VendorError as usize].get());
    } else if current_cqe.stage.get() == stage::UNREAD
        && is_known(cq, Field::Opcode)
        && is_known(cq, Field::ByteLen)
        && (is_known(cq, Field::Flags) || value(cq, Field::Opcode) == verbs::WC_RECV_RDMA_WITH_IMM)
    {
        poll::received(
            engine,
            qp,
            value(cq, Field::Opcode),
            value(cq, Field::Flags),
            value(cq, Field::ByteLen),
        );
        current_cqe.stage.set(stage::DONE);
    }
}
