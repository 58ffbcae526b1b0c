//! Counts polls and completions, and times the requests that they retire.

use core::hint::cold_path;

use super::ring::{Retired, Ring, signaled};
use super::{Engine, align, bounded_get, lifecycle};
use crate::buckets::LATENCY;
use crate::catalogue::{EpCounter, EvdCounter};
use crate::request::{WrBits, WrSlot};
use crate::tables::{Cq, Qp, cell, matching, signaling};
use crate::verbs::{self, Wc, opcode};

/// The most completions of one poll that are counted.
const MAX_POLL: u64 = 1 << 22;
/// The index of whole transfers in [`Qp::timings`].
const TRANSFER: usize = 4;

/// Adds to a counter of `cq`.
#[inline(always)]
pub fn count<E: Engine>(engine: E, cq: &Cq, counter: EvdCounter, amount: u64) {
    engine.add(&cq.cells[counter as usize], amount);
}

/// ibv_poll_cq has returned `result`, with its completions in the array at `array`.
#[inline(always)]
pub fn polled<E: Engine>(engine: E, cq: &Cq, array: u64, result: i32) {
    match result {
        0 => return count(engine, cq, EvdCounter::PollsEmpty, 1),
        ..0 => return count(engine, cq, EvdCounter::PollsFailed, 1),
        _ => count(engine, cq, EvdCounter::PollsFound, 1),
    }
    count(engine, cq, EvdCounter::Completions, result as u64);
    cq.claims_void.set(1);
    let [read] = engine.repeat((result as u64).min(MAX_POLL), [0], move |step, [read]| {
        let Some(wc) = engine.read::<Wc>(array.wrapping_add(step * verbs::WC_BYTES)) else { return false };
        *read += 1;
        count_status(engine, cq, wc.status);
        let Some(qp) = engine.qp_numbered(cq, wc.qp_num) else {
            lifecycle::met_stranger(cq);
            return true;
        };
        // A program that polls this way needs no claims.
        if wc.status != 0 {
            engine.sent_or_failed(cq, qp, wc.wr_id, wc.status, u64::from(wc.vendor_err) + 1);
        } else if verbs::is_receive(wc.opcode) {
            qp.recv_claims.clear();
            engine.add(qp.cell(EpCounter::RecvCompletions), 1);
            received(engine, qp, wc.opcode, wc.wc_flags, wc.byte_len);
        } else {
            qp.send_claims.clear();
            engine.sent_or_failed(cq, qp, wc.wr_id, 0, 0);
        }
        true
    });
    if read != result as u64 {
        cold_path();
        engine.add_shared(&engine.shared().unread_calls, 1);
    }
}

/// Counts a completion's status on its CQ.
#[inline(always)]
pub(super) fn count_status<E: Engine>(engine: E, cq: &Cq, status: u32) {
    match status {
        0 => {}
        verbs::WC_FLUSH => count(engine, cq, EvdCounter::Flushes, 1),
        _ => count(engine, cq, EvdCounter::CompletionErrors, 1),
    }
}

/// Counts a successful receive under its kind.
#[inline(always)]
pub(super) fn received<E: Engine>(engine: E, qp: &Qp, opcode: u32, flags: u32, bytes: u32) {
    let counter = match opcode {
        verbs::WC_RECV_RDMA_WITH_IMM => EpCounter::RecvRdmaImm,
        _ if flags & verbs::WC_WITH_IMM != 0 => EpCounter::RecvImm,
        _ => EpCounter::Recv,
    };
    // In the catalogue, the bytes of each of these follow it.
    if let (Some(count), Some(total)) =
        (bounded_get(&qp.cells, cell::of(counter)), bounded_get(&qp.cells, cell::of(counter) + 1))
    {
        engine.add(count, 1);
        engine.add(total, bytes.into());
    }
}

/// Counts a successful completion of the send queue, or a failed one of either queue.
///
/// `vendor_error` is the vendor's error plus one, or zero. Returns whether this is the QP's first error.
#[inline(always)]
pub fn sent_or_failed<E: Engine>(
    engine: E,
    cq: &Cq,
    qp: &Qp,
    wr_id: u64,
    status: u32,
    vendor_error: u64,
) -> bool {
    if status != 0 {
        return engine.cold(move || failed(engine, cq, qp, [wr_id, status.into(), vendor_error]));
    }
    match (qp.matching.get() == matching::SURE).then(|| Ring::of(engine, qp).retire_next(wr_id)).flatten() {
        Some(retired) => time(engine, qp, retired),
        None => engine.cold(move || sent_out_of_turn(engine, qp, wr_id)),
    }
    engine.add(qp.cell(EpCounter::SendCompletions), 1);
    false
}

#[inline(always)]
fn sent_out_of_turn<E: Engine>(engine: E, qp: &Qp, wr_id: u64) {
    let is_sure = qp.matching.get() == matching::SURE;
    if !is_sure {
        qp.sampled.set(1);
        if !qp.agreements.is_set() {
            return;
        }
    }
    let may_learn = qp.signaling.get() == signaling::UNKNOWN;
    match Ring::of(engine, qp).retire(wr_id, false, may_learn, |_, _| {}) {
        Some(retired) if is_sure => time(engine, qp, retired),
        Some(_) => {}
        None if !is_sure => align::start_over(engine, qp),
        None => qp.matching.set(matching::LOST),
    }
}

#[inline(always)]
fn time<E: Engine>(engine: E, qp: &Qp, Retired { stamp_ns, shape, run_ns }: Retired) {
    match stamp_ns & 1 {
        0 => engine.cold(move || record_all(engine, qp, shape, stamp_ns, run_ns)),
        _ => qp.sampled.set(1),
    }
}

#[inline(always)]
fn record_all<E: Engine>(engine: E, qp: &Qp, shape: WrBits, posted_ns: u64, run_ns: u64) {
    let kind = match shape.opcode() {
        opcode::SEND | opcode::SEND_IMM | opcode::SEND_INV => 0,
        opcode::WRITE | opcode::WRITE_IMM => 1,
        opcode::READ => 2,
        opcode::CMP_SWAP | opcode::FETCH_ADD => 3,
        _ => return,
    };
    let now_ns = engine.now_ns();
    record(engine, qp, kind, posted_ns, now_ns);
    if run_ns != 0 && run_ns & 1 == 0 {
        record(engine, qp, TRANSFER, run_ns, now_ns);
    }
}

#[inline(always)]
fn record<E: Engine>(engine: E, qp: &Qp, kind: usize, start_ns: u64, now_ns: u64) {
    let Some(timing) = bounded_get(&qp.timings, kind) else { return };
    let took_ns = now_ns.saturating_sub(start_ns);
    engine.add(&timing.total_ns, took_ns);
    engine.raise(&timing.least_ns, !took_ns);
    engine.raise(&timing.greatest_ns, took_ns);
    if !timing.first_ns.is_set() {
        timing.first_ns.set(start_ns);
    }
    timing.last_ns.set(now_ns);
    let bucket = LATENCY.index(took_ns);
    if let Some(pair) = bounded_get(&timing.buckets, bucket / 2) {
        engine.add(pair, 1 << (bucket % 2 * 32));
    }
}

#[inline(always)]
fn failed<E: Engine>(engine: E, cq: &Cq, qp: &Qp, [wr_id, status, vendor_error]: [u64; 3]) -> bool {
    let flush = status == u64::from(verbs::WC_FLUSH);
    let (counter, failure) = match flush {
        true => (qp.cell(EpCounter::Flushes), &qp.failures[1]),
        false => (qp.cell(EpCounter::CompletionErrors), &qp.failures[0]),
    };
    engine.add_shared(counter, 1);
    if let Some(pair) = bounded_get(&qp.statuses, status as usize / 2) {
        engine.add_shared(pair, 1 << (status % 2 * 32));
    }
    let (is_first, ring) = (engine.replace_shared(&failure.status, 0, status), Ring::of(engine, qp));
    let describe = |request: &WrSlot, seq: u64| {
        if is_first {
            failure.request.set(&request.get());
            // An unsignaled request may have succeeded in silence, and the next with its wr_id have failed.
            let twin = seq + 1 < qp.head.get()
                && ring.written(seq + 1).is_some_and(|(next, _)| next.wr_id.get() == wr_id);
            let silent = !WrBits(request.shape.get()).has(signaled(qp));
            failure.ambiguous.set(((twin && silent) || qp.matching.get() != matching::SURE).into());
        }
    };
    // An error completion's opcode is invalid, so only the CQ and the wr_id tell which queue it is from.
    let may_be_sent = qp.cqs[0].get() == 0 || qp.cqs[0].get() == cq.identity.address.get();
    if !(may_be_sent && ring.retire(wr_id, true, false, describe).is_some()) && qp.recv_depth() > 0 {
        engine.add_shared(&qp.recv_dropped, 1);
    }
    if is_first {
        let successes =
            qp.cell(EpCounter::SendCompletions).get().wrapping_add(qp.cell(EpCounter::RecvCompletions).get());
        failure.successes.set(successes);
        failure.vendor_error.set(vendor_error);
        failure.request.wr_id.set(wr_id);
        failure.time_ns.set(engine.now_ns());
    }
    is_first && !flush
}
