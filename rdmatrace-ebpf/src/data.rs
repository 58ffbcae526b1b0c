//! Hands the calls of the data path to the counting.
//!
//! Each kind of call has a function that is not inlined, because all the frames of one path share 512 bytes of stack.

use rdmatrace_common::calls::Thread;
use rdmatrace_common::catalogue::EvdCounter;
use rdmatrace_common::count::{Engine, align, extended, poll, post};
use rdmatrace_common::functions::{Function, Role};
use rdmatrace_common::tables::Qp;

use crate::engine::Probe;
use crate::maps::{self, QPS, TARGETS, settings};
use crate::{list, slots, thread};

/// A call begins.
#[inline(always)]
pub fn enter(thread: &mut Thread, Function { role, detail }: Function) {
    match role {
        Role::Wait => thread.frame.slot = thread::switches(),
        Role::Arm => notify(thread, false),
        _ if settings().data_path == 0 => {}
        Role::PollCq
        | Role::StartPoll
        | Role::NextPoll
        | Role::ReadField
        | Role::PostRecv
        | Role::PostSrqRecv => {}
        _ => {
            thread.frame.slot = 0;
            let Some(qp) = slots::qp_at(thread, false) else { return };
            thread.frame.slot = qp.identity.id.get();
            if matches!(role, Role::PostSend | Role::WrBuild) && align::is_due(qp) {
                align_ring(
                    thread.frame.slot as u32,
                    thread.frame.call.header.pid,
                    thread.frame.call.arguments[0],
                );
            }
            match role {
                Role::WrBuild => build(thread, qp, detail),
                Role::WrSetSge | Role::WrSetInline | Role::WrSetList => set_data(thread, qp, role, detail),
                Role::PostSend => offer_list(thread, qp),
                _ => offer_batch(thread, qp, role),
            }
        }
    }
}

/// A call has returned `result`.
#[inline(always)]
pub fn leave(thread: &mut Thread, Function { role, detail }: Function, result: i32) {
    match role {
        Role::Wait if result == 0 => notify(thread, true),
        Role::Wait => {}
        _ if settings().data_path == 0 => {}
        Role::PollCq => polled(thread, result),
        Role::StartPoll | Role::NextPoll | Role::ReadField => polled_one(thread, role, detail, result),
        Role::PostRecv | Role::PostSrqRecv => posted_receives(thread, role == Role::PostSrqRecv, result),
        _ => posted(thread, role == Role::PostSend, result),
    }
}

/// A post begins on the QP at `address`, whose slot is `id`. It is exported so that it is verified only once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn align_ring(id: u32, pid: u32, address: u64) -> u32 {
    if let (Some(qp), Some(target)) = (maps::get(&QPS, &id), maps::get(&TARGETS, &pid)) {
        align::align(Probe::UNTIMED, qp, align::open_requests(Probe::UNTIMED, &target.layout, address));
    }
    0
}

#[inline(always)]
fn clock(needed: bool) -> Probe {
    if needed { Probe::now() } else { Probe::UNTIMED }
}

/// The request that a call to post names as refused.
#[inline(always)]
fn bad_request(thread: &Thread, result: i32) -> u64 {
    if result == 0 { 0 } else { Probe::UNTIMED.read(thread.frame.call.arguments[2]).unwrap_or(0) }
}

#[inline(never)]
fn notify(thread: &mut Thread, woken: bool) {
    let (probe, [cq, place_for_cq, ..]) = (Probe::UNTIMED, thread.frame.call.arguments);
    let slept = woken && thread::switches() != thread.frame.slot;
    let address = if woken { probe.read(place_for_cq).unwrap_or(0) } else { cq };
    if address != 0
        && let Some(cq) = slots::cq_at(thread, address)
    {
        poll::count(probe, cq, if woken { EvdCounter::Waits } else { EvdCounter::Arms }, 1);
        poll::count(probe, cq, EvdCounter::WaitsBlocked, slept.into());
    }
}

#[inline(never)]
fn build(thread: &Thread, qp: &Qp, opcode: u8) {
    // The clock is for the request that this one closes, and for the QP's first.
    let probe = clock(qp.open.shape.is_set() || !qp.first_build_ns.is_set());
    if !qp.first_build_ns.is_set() {
        qp.first_build_ns.set(probe.now_ns());
    }
    let [address, rkey, remote_address, ..] = thread.frame.call.arguments;
    post::build(probe, qp, address, opcode, rkey as u32, remote_address);
}

#[inline(never)]
fn set_data(thread: &Thread, qp: &Qp, role: Role, detail: u8) {
    let [_, second, third, fourth, ..] = thread.frame.call.arguments;
    post::set_data(Probe::UNTIMED, qp, (role as u8, detail), [second, third, fourth]);
}

#[inline(never)]
fn offer_list(thread: &Thread, qp: &Qp) {
    let address = thread.frame.call.arguments[1];
    list::begin(&thread.list, address);
    post::offer_list(Probe::now(), qp, &thread.frame.batch, address, |position, at| {
        list::read(&thread.list, position, at)
    });
}

#[inline(never)]
fn offer_batch(thread: &Thread, qp: &Qp, role: Role) {
    let (probe, batch) = (Probe::now(), &thread.frame.batch);
    if role == Role::BindMw {
        return post::offer_bind(probe, qp, batch, thread.frame.call.arguments[2]);
    }
    post::seal(probe, qp, batch);
    if role == Role::WrAbort {
        post::abort(probe, qp, batch);
    }
}

#[inline(never)]
fn posted(thread: &Thread, is_list: bool, result: i32) {
    let (probe, batch) = (clock(result != 0), &thread.frame.batch);
    match probe.qp(thread.frame.slot) {
        Some(qp) if result == 0 => post::accept(probe, qp, batch),
        Some(qp) if is_list => post::refuse_list(
            probe,
            qp,
            batch,
            thread.frame.call.arguments[1],
            bad_request(thread, result),
            result,
        ),
        Some(qp) => post::refuse_batch(probe, qp, batch, result),
        None => {}
    }
}

#[inline(never)]
fn posted_receives(thread: &mut Thread, srq: bool, result: i32) {
    if let Some(qp) = slots::qp_at(thread, srq) {
        post::receives(
            clock(result != 0),
            qp,
            thread.frame.call.arguments[1],
            bad_request(thread, result),
            result,
        );
    }
}

#[inline(never)]
fn polled(thread: &mut Thread, result: i32) {
    if let Some(cq) = slots::cq_at(thread, thread.frame.call.arguments[0]) {
        poll::polled(clock(result > 0), cq, thread.frame.call.arguments[2], result);
    }
}

#[inline(never)]
fn polled_one(thread: &mut Thread, role: Role, field: u8, result: i32) {
    let Some(cq) = slots::cq_at(thread, thread.frame.call.arguments[0]) else { return };
    if role == Role::ReadField {
        extended::learn(cq, field.into(), result as u32);
    } else if !extended::polled(
        Probe::UNTIMED,
        cq,
        thread.frame.call.arguments[0],
        role == Role::StartPoll,
        result,
    ) {
        return;
    }
    extended::count_cqe(Probe::now(), cq);
}
