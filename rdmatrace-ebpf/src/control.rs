//! Sends control calls to the tracer, and keeps the slots in step with the queues that they make and destroy.

use core::mem::offset_of;

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, pt_regs};
use aya_ebpf::helpers::bpf_ringbuf_output;
use aya_log_ebpf::debug;
use rdmatrace_common::calls::{CALL_RING_BYTES, Call, Point, Target, Thread};
use rdmatrace_common::count::{Engine, bounded_get, lifecycle};
use rdmatrace_common::functions::{Function, Registration, Role};
use rdmatrace_common::tables::{Cq, Key};
use rdmatrace_common::verbs::{self, DeviceAttr, MrInitAttr, QpAttr, QpInitAttr};

use crate::engine::{Probe, copy};
use crate::maps::{self, CALLS, CQS, GLOBALS, INDEX, KNOWN, QPS, TARGETS, settings};
use crate::{frames, hold, slots, thread};

/// The start of `words`, as the C struct that was copied there.
#[inline(always)]
fn view<T: zerocopy::FromBytes, const N: usize>(words: &[u64; N]) -> &T {
    const { assert!(size_of::<T>() <= 8 * N && align_of::<T>() <= 8) };
    // SAFETY: the size and the alignment fit, and any bytes are a `T`.
    unsafe { &*words.as_ptr().cast() }
}

/// Copies the start of the object at `address` into `call`.
#[inline(always)]
fn describe(call: &mut Call, role: Role, address: u64) {
    call.address = address;
    // Nothing is read past the end of a struct, where the mapping may end too.
    let bytes = match role {
        Role::CreateQp | Role::ModifyQp | Role::DestroyQp | Role::FirstUseQp => size_of::<verbs::Qp>(),
        Role::RegMr | Role::ReregMr | Role::DeregMr => size_of::<verbs::Mr>(),
        Role::CreateCq | Role::ResizeCq | Role::DestroyCq | Role::FirstUseCq => size_of::<verbs::Cq>(),
        _ => size_of::<u64>(),
    };
    copy(&raw mut call.object, bytes, address);
    call.context = call.object[0];
}

/// The key of the queue that `call` is about.
#[inline(always)]
fn key(call: &Call, role: Role) -> Key {
    match role {
        Role::CreateCq | Role::DestroyCq => {
            Key { address: call.address, number: Key::CQ, pid: call.header.pid }
        }
        Role::CreateSrq | Role::DestroySrq => {
            Key { address: call.address, number: Key::SRQ, pid: call.header.pid }
        }
        _ => Key::of_qp(call.header.pid, view(&call.object)),
    }
}

/// A control call begins.
#[inline(never)]
pub fn enter(thread: &mut Thread, function: Function) {
    let call = &mut thread.frame.call;
    call.entered_ns = Probe::now().now_ns();
    describe(call, function.role, call.arguments[0]);
    if function.takes_context() {
        call.context = call.address;
    }
    match function.role {
        Role::DestroyQp | Role::DestroyCq | Role::DestroySrq => {
            thread.frame.slot = maps::get(&INDEX, &key(call, function.role)).map_or(0, |id| (*id).into());
        }
        Role::ModifyQp if function.detail == 1 => call.arguments[2] = 0,
        Role::Devx => {
            call.errno = 0;
            send(call, &mut thread.ticket);
        }
        _ => {}
    }
}

/// A control call has returned `result`.
#[inline(never)]
pub fn leave(thread: &mut Thread, Function { role, detail }: Function, result: u64) {
    let call = &mut thread.frame.call;
    call.errno = match (role.creates(), result as i32) {
        (true, _) if result != 0 => 0,
        (false, code @ 0..) => code,
        (false, code @ ..0) if code != -1 && role != Role::ReregMr => code.wrapping_neg(),
        _ => thread::errno(call.header.pid).filter(|errno| *errno > 0).unwrap_or(-1),
    };
    let bytes = match role {
        Role::CreateQp => size_of::<QpInitAttr>(),
        Role::ModifyQp => size_of::<QpAttr>(),
        Role::QueryDevice => size_of::<DeviceAttr>(),
        Role::RegMr if detail == Registration::Attributes as u8 => size_of::<MrInitAttr>(),
        Role::CreateCq if detail == 1 => size_of::<u32>(),
        _ => 0,
    };
    copy(&raw mut call.attributes, bytes, call.arguments[1]);
    let succeeded = call.errno == 0;
    if role == Role::Open {
        // Its first argument is the device, except for an import, and where the entry was not seen.
        call.address = if call.entered_ns == 0 { 0 } else { call.address };
        let device = if succeeded { Probe::UNTIMED.read(result).unwrap_or(0) } else { call.address };
        (call.address, call.context) = (result, result);
        copy(&raw mut call.object, size_of_val(&call.object), device.wrapping_add(verbs::DEVICE_NAME));
    } else if succeeded && (role.creates() || matches!(role, Role::ModifyQp | Role::ReregMr | Role::ResizeCq))
    {
        describe(call, role, if role.creates() { result } else { call.address });
    }
    // The tracer must hear of a queue before it can find its slot.
    send(call, &mut thread.ticket);
    if succeeded {
        update_slots(call, role, detail, thread.frame.slot as u32);
    }
}

#[inline(always)]
fn update_slots(call: &Call, role: Role, detail: u8, destroyed: u32) -> Option<()> {
    let (key, object) = (key(call, role), view::<verbs::Qp, _>(&call.object));
    let each_cq = |visit: &dyn Fn(&Cq)| {
        object.each_cq(|address| {
            slots::find(&CQS, &Key { address, number: Key::CQ, pid: call.header.pid })
                .into_iter()
                .for_each(visit)
        });
    };
    match role {
        Role::CreateCq => {
            _ = slots::take(&CQS, &key, false, |cq| lifecycle::cq_began(cq, call.context, detail == 1))
        }
        Role::DestroyCq | Role::DestroySrq => slots::release(&key, destroyed),
        _ if settings().data_path == 0 => {}
        Role::CreateQp | Role::CreateSrq => {
            let qp = slots::take(&QPS, &key, false, |_| {})?;
            if role == Role::CreateQp {
                lifecycle::qp_began(qp, [object.send_cq, object.recv_cq], object.srq != 0, false);
                lifecycle::qp_granted(qp, view(&call.attributes));
                each_cq(&|cq| lifecycle::qp_joined(Probe::UNTIMED, cq, qp, object));
            }
        }
        Role::DestroyQp => {
            each_cq(&|cq| lifecycle::qp_left(Probe::UNTIMED, cq, object));
            slots::release(&key, destroyed);
        }
        Role::ModifyQp => {
            let qp = slots::find(&QPS, &key)?;
            qp.first_build_ns.set(0);
            if lifecycle::resets(view(&call.attributes), call.arguments[2]) {
                lifecycle::qp_reset(qp);
            }
        }
        _ => {}
    }
    None
}

/// Tells the tracer of a queue that we did not see created. `role` says which kind it is.
#[inline(never)]
pub fn first_use(thread: &mut Thread, role: u8, address: u64) {
    let Some(function) = Function::from_code(role.into()) else { return };
    let call = &mut thread.notice;
    call.header.code = function.code().into();
    describe(call, function.role, address);
    debug!((), "process {} uses a queue at {:x} that we did not see created", call.header.pid, address);
    send(call, &mut thread.ticket);
}

/// Tells the tracer that a probe was hit at `address`, which it has not listed.
#[inline(always)]
pub fn unlisted(thread: &mut Thread, address: u64) {
    (thread.notice.header.code, thread.notice.address) = (Role::Unlisted.with(0).code().into(), address);
    send(&mut thread.notice, &mut thread.ticket);
}

/// Tells the tracer that the control call which was entered at `entered_ns` never returned.
#[inline(always)]
pub fn abandoned(thread: &mut Thread, entered_ns: u64) {
    (thread.notice.header.code, thread.notice.entered_ns) =
        (Role::Abandoned.with(0).code().into(), entered_ns);
    send(&mut thread.notice, &mut thread.ticket);
}

/// A tripwire is hit, at the first instruction of a function. Unless a wrapper made the call, the tracer is told.
#[inline(always)]
pub fn tripped(thread: &mut Thread, registers: &pt_regs) {
    let call = &mut thread.notice;
    // A wrapper passes its own entry in the region's table as a sixth argument.
    let is_from_a_wrapper = |target: &Target| registers.r9.wrapping_sub(target.region) < target.region_bytes;
    if !maps::get(&TARGETS, &call.header.pid).is_some_and(is_from_a_wrapper) {
        call.header.code = Role::Tripwire.with(0).code().into();
        (call.address, call.stack, call.arguments) =
            (registers.rip, registers.rsp, frames::arguments(registers));
        send(call, &mut thread.ticket);
    }
}

/// Sends `call`, with its object's function pointers if the tracer does not know them. If the thread is to wait for
/// the answer, it gets a `ticket`.
#[inline(never)]
fn send(call: &mut Call, ticket: &mut u64) {
    let Some(function) = Function::from_code(call.header.code as u16) else { return };
    call.header.time_ns = Probe::now().now_ns();
    call.fingerprint = 0;
    if let Some((start, words)) = function.pointers().map(|pointers| (pointers.start, pointers.words))
        && call.errno == 0
        && copy(
            &raw mut call.pointers,
            8 * words.min(call.pointers.len()),
            call.address.wrapping_add_signed(start),
        )
    {
        let pointers = &call.pointers;
        let [hash] = Probe::UNTIMED.repeat(words as u64, [start as u64], |index, [hash]| {
            *hash = (hash.rotate_left(29) ^ bounded_get(pointers, index as usize).unwrap_or(&0))
                .wrapping_mul(0x9e37_79b9_7f4a_7c15);
            true
        });
        // A context's words include some that are its own, and it is rare, so it is never known.
        let known = maps::get(&KNOWN, &Point { pid: call.header.pid.into(), value: hash | 1 }).is_some();
        call.fingerprint = if known && function.role != Role::Open { 0 } else { hash | 1 };
    }
    let crowded = CALLS.query(BPF_RB_AVAIL_DATA.into()) > u64::from(CALL_RING_BYTES / 2);
    let is_urgent = function.role == Role::Unlisted || call.fingerprint != 0 || call.errno != 0 || crowded;
    let is_for_wrapping = settings().data_path == 0 && matches!(function.role, Role::Open | Role::Tripwire);
    let is_launched = || maps::get(&TARGETS, &call.header.pid).is_some_and(|target| target.is_launched != 0);
    let is_to_wait = *ticket == 0 && (is_for_wrapping || (is_urgent && is_launched()));
    call.header.ticket = if is_to_wait { hold::begin(0) } else { 0 };
    let words = function.pointers().filter(|_| call.fingerprint != 0).map_or(0, |pointers| pointers.words);
    let bytes = offset_of!(Call, pointers) + 8 * words.min(call.pointers.len());
    let ring = core::ptr::from_ref(&CALLS).cast_mut().cast();
    // SAFETY: a `RingBuf` is its map definition, and `bytes` is at most the size of `call`.
    if unsafe { bpf_ringbuf_output(ring, core::ptr::from_mut(call).cast(), bytes as u64, 0) } == 0 {
        *ticket |= call.header.ticket;
    } else {
        Probe::UNTIMED.add(&GLOBALS.lost_calls, 1);
        hold::give_up(call.header.ticket);
    }
}
