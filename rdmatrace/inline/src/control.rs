//! The wrappers that keep slots and pointers in step with the queues, in the very call that makes or changes one.
//!
//! So a new QP is counted from its first request, and a pointer that the provider replaces at RTS is wrapped again,
//! with no word from the tracer. The control calls themselves are counted by the probes.

use rdmatrace_common::calls::AFTER_WRAPPED_CALL;
use rdmatrace_common::count::lifecycle;
use rdmatrace_common::functions::{CQ_EX, Field, Function, Pointers, QP_EX, Role};
use rdmatrace_common::inline::{CqSlot, Entry, QpSlot, Site, is_thunk_of};
use rdmatrace_common::tables::Key;
use rdmatrace_common::verbs;

use crate::engine::Inside;
use crate::slots::{self, key};
use crate::{base, is_active, leave, read, repoint, table};

const PAGE_BYTES: u64 = 4096;

pub extern "C" fn call(first: u64, second: u64, third: u64, d: u64, e: u64, entry: &Entry) -> u64 {
    let Some(Function { role, detail }) = Site(entry.site.get()).function().filter(|_| is_active()) else {
        return leave(first, second, third, d, e, entry);
    };
    // Once a queue is destroyed its memory is gone, and another thread can make one with the same key.
    let qp = matches!(role, Role::ModifyQp | Role::DestroyQp).then(|| read::<verbs::Qp>(first));
    let qp_slot = table().find::<QpSlot>(qp.map_or(key(Key::SRQ, first), |qp| Key::of_qp(0, &qp)));
    let cq_slot = table().find::<CqSlot>(key(Key::CQ, first));
    let result = call_original([first, second, third, d, e], entry);
    if !is_active() || if role.creates() { result == 0 } else { result as i32 != 0 } {
        return result;
    }
    match (role, qp) {
        (Role::CreateCq, _) if detail == 1 => {
            wrap(result, CQ_EX, true);
            slots::take_cq(result, false, read::<u64>(result + Field::QpNum.offset()) == 0);
        }
        (Role::CreateCq, _) => _ = slots::take_cq(result, false, false),
        (Role::CreateSrq, _) => _ = slots::take_qp(key(Key::SRQ, result), false, [0; 2], false),
        (Role::CreateQp, _) => {
            if let Some(slot) = begin_qp(&read(result)) {
                let attr: verbs::QpInitAttr = read(second);
                lifecycle::qp_granted(&slot.qp, &attr);
                slot.qp.max_sges.set(attr.cap.max_send_sge.max(1).into());
            }
        }
        (Role::ModifyQp, Some(before)) => {
            // A vendor's own call creates a QP unseen, but none can be used before it leaves RESET.
            let slot = qp_slot.or_else(|| (before.state == verbs::QPS_RESET).then(|| begin_qp(&before))?);
            if let Some(slot) = slot.filter(|_| lifecycle::resets(&read(second), third)) {
                lifecycle::qp_reset(&slot.qp);
            }
            wrap(first, QP_EX, false);
            wrap(before.send_cq, CQ_EX, false);
            wrap(before.recv_cq, CQ_EX, false);
        }
        (Role::DestroyCq, _) => cq_slot.into_iter().for_each(|slot| table().release(slot)),
        (Role::DestroyQp | Role::DestroySrq, _) => {
            qp.iter().for_each(|qp| each_cq(qp, |slot| lifecycle::qp_left(Inside::<false>, &slot.cq, qp)));
            qp_slot.into_iter().for_each(|slot| table().release(slot));
        }
        _ => {}
    }
    result
}

/// The probes take the original's exit for that of the call which led here, and know it by what it returns to.
#[inline(always)]
fn call_original([a, b, c, d, e]: [u64; 5], entry: &Entry) -> u64 {
    let result;
    // SAFETY: it is the call that `original` makes, and then an instruction that does nothing.
    unsafe {
        core::arch::asm!(
            "call rax", ".quad {mark}", mark = const AFTER_WRAPPED_CALL,
            in("rdi") a, in("rsi") b, in("rdx") c, in("rcx") d, in("r8") e, in("r9") entry,
            inlateout("rax") entry.original.get() => result, clobber_abi("C"),
        );
    }
    result
}

fn each_cq(qp: &verbs::Qp, visit: impl Fn(&CqSlot)) {
    qp.each_cq(|address| table().find(key(Key::CQ, address)).into_iter().for_each(&visit));
}

fn begin_qp(qp: &verbs::Qp) -> Option<&'static QpSlot> {
    let slot = slots::take_qp(Key::of_qp(0, qp), false, [qp.send_cq, qp.recv_cq], qp.srq != 0)?;
    each_cq(qp, |cq| lifecycle::qp_joined(Inside::<false>, &cq.cq, &slot.qp, qp));
    Some(slot)
}

/// Wraps the `pointers` of the QP or CQ at `object`, if it is an extended one, as it may be known to be.
#[inline(always)]
fn wrap(object: u64, pointers: Pointers, is_extended: bool) {
    let end = object + pointers.start as u64 + 8 * pointers.words as u64;
    // A plain object can end before those pointers, and its mapping with it. Where a provider has extended
    // creation of QPs, which is then wrapped, its objects at least reach the first, at which a plain one is given up.
    let has_room =
        || is_thunk_of(base(), read(read::<u64>(object).wrapping_add_signed(verbs::CONTEXT_CREATE_QP_EX)));
    if object != 0 && (is_extended || object / PAGE_BYTES == (end - 1) / PAGE_BYTES || has_room()) {
        let at = |offset| object.wrapping_add_signed(offset);
        if !table().lasting.wrap(
            pointers,
            |offset| read(at(offset)),
            |site, old, new| _ = repoint(at(site.offset()), old, new),
        ) {
            table().shared.unlisted_calls.fetch_add(1);
        }
    }
}
