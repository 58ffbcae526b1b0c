//! Sends control calls to the tracer, and keeps the slots in step with the queues that they make and destroy.

use core::mem::offset_of;

use aya_ebpf::bindings::BPF_RB_AVAIL_DATA;
use aya_ebpf::helpers::{bpf_ringbuf_output, bpf_send_signal_thread};
use aya_log_ebpf::debug;
use rdmatrace_common::calls::{CALL_RING_BYTES, Call, Point, Thread};
use rdmatrace_common::count::{Engine, life, within};
use rdmatrace_common::functions::{Function, Registration, Role};
use rdmatrace_common::tables::{Cq, Key};
use rdmatrace_common::verbs::{self, DeviceAttr, MrInitAttr, QpAttr, QpInitAttr};

use crate::engine::{Probe, copy};
use crate::maps::{self, CALLS, CQS, GLOBALS, INDEX, KNOWN, QPS, TARGETS, settings};
use crate::{slots, thread};

const SIGURG: u32 = 23;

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
        Role::CreateQp | Role::ModifyQp | Role::DestroyQp | Role::MetQp => size_of::<verbs::Qp>(),
        Role::RegMr | Role::ReregMr | Role::DeregMr => size_of::<verbs::Mr>(),
        Role::CreateCq | Role::ResizeCq | Role::DestroyCq | Role::MetCq => size_of::<verbs::Cq>(),
        _ => size_of::<u64>(),
    };
    copy(&raw mut call.object, bytes, address);
    call.context = call.object[0];
}

/// The key of the queue that `call` is about.
#[inline(always)]
fn key(call: &Call, role: Role) -> Key {
    match role {
        Role::CreateCq | Role::DestroyCq => Key { address: call.address, number: Key::CQ, pid: call.pid },
        Role::CreateSrq | Role::DestroySrq => Key { address: call.address, number: Key::SRQ, pid: call.pid },
        _ => Key::of_qp(call.pid, view(&call.object)),
    }
}

/// A control call begins.
#[inline(never)]
pub fn enter(thread: &mut Thread, function: Function) {
    let call = &mut thread.call;
    call.entered_ns = Probe::now().now_ns();
    describe(call, function.role, call.arguments[0]);
    if function.takes_context() {
        call.context = call.address;
    }
    match function.role {
        Role::DestroyQp | Role::DestroyCq | Role::DestroySrq => {
            thread.slot = maps::get(&INDEX, &key(call, function.role)).map_or(0, |id| (*id).into());
        }
        Role::ModifyQp if function.detail == 1 => call.arguments[2] = 0,
        Role::Devx => {
            call.errno = 0;
            send(call);
        }
        _ => {}
    }
}

/// A control call has returned `result`.
#[inline(never)]
pub fn leave(thread: &mut Thread, Function { role, detail }: Function, result: u64) {
    let call = &mut thread.call;
    call.errno = match (role.creates(), result as i32) {
        (true, _) if result != 0 => 0,
        (false, code @ 0..) => code,
        (false, code @ ..0) if code != -1 && role != Role::ReregMr => code.wrapping_neg(),
        _ => thread::errno(call.pid).filter(|errno| *errno > 0).unwrap_or(-1),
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
        // Its first argument is the device, except for an import.
        let device = if succeeded { Probe::UNTIMED.read(result).unwrap_or(0) } else { call.address };
        (call.address, call.context) = (result, result);
        copy(&raw mut call.object, size_of_val(&call.object), device.wrapping_add(verbs::DEVICE_NAME));
    } else if succeeded && (role.creates() || matches!(role, Role::ModifyQp | Role::ReregMr | Role::ResizeCq))
    {
        describe(call, role, if role.creates() { result } else { call.address });
    }
    // The tracer must hear of a queue before it can find its slot.
    send(call);
    if succeeded {
        update_slots(call, role, detail, thread.slot as u32);
    }
}

#[inline(always)]
fn update_slots(call: &Call, role: Role, detail: u8, destroyed: u32) -> Option<()> {
    let (key, object) = (key(call, role), view::<verbs::Qp, _>(&call.object));
    let each_cq = |visit: &dyn Fn(&Cq)| {
        object.each_cq(|address| {
            slots::find(&CQS, &Key { address, number: Key::CQ, pid: call.pid }).into_iter().for_each(visit)
        });
    };
    match role {
        Role::CreateCq => {
            _ = slots::take(&CQS, &key, false, |cq| life::cq_began(cq, call.context, detail == 1))
        }
        Role::DestroyCq | Role::DestroySrq => slots::release(&key, destroyed),
        _ if settings().data_path == 0 => {}
        Role::CreateQp | Role::CreateSrq => {
            let qp = slots::take(&QPS, &key, false, |_| {})?;
            if role == Role::CreateQp {
                life::qp_began(qp, [object.send_cq, object.recv_cq], object.srq != 0, false);
                life::qp_granted(qp, view(&call.attributes));
                each_cq(&|cq| life::qp_joined(Probe::UNTIMED, cq, qp, object));
            }
        }
        Role::DestroyQp => {
            each_cq(&|cq| life::qp_left(Probe::UNTIMED, cq, object));
            slots::release(&key, destroyed);
        }
        Role::ModifyQp => {
            let qp = slots::find(&QPS, &key)?;
            qp.first_build_ns.set(0);
            if life::resets(view(&call.attributes), call.arguments[2]) {
                life::qp_reset(qp);
            }
        }
        _ => {}
    }
    None
}

/// Tells the tracer of a queue that we did not see created. `role` says which kind it is.
#[inline(never)]
pub fn met(thread: &mut Thread, role: u8, address: u64) {
    let Some(function) = Function::from_code(role.into()) else { return };
    let call = &mut thread.aside;
    (call.code, call.pid, call.tid) = (function.code(), thread.call.pid, thread.call.tid);
    describe(call, function.role, address);
    debug!((), "process {} uses a queue at {:x} that we did not see created", call.pid, address);
    send(call);
}

/// Tells the tracer of what the loader or the unwinder, by `role`, has done at `address`.
#[inline(always)]
pub fn tell(thread: &mut Thread, role: Role, address: u64) {
    let call = &mut thread.aside;
    (call.code, call.pid, call.tid) = (role.with(0).code(), thread.call.pid, thread.call.tid);
    call.address = address;
    send(call);
}

/// Adds the object's function pointers if the tracer does not know them, sends `call`, and holds the thread if need be.
#[inline(never)]
fn send(call: &mut Call) {
    let Some(function) = Function::from_code(call.code) else { return };
    call.returned_ns = Probe::now().now_ns();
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
            *hash = (hash.rotate_left(29) ^ within(pointers, index as usize).unwrap_or(&0))
                .wrapping_mul(0x9e37_79b9_7f4a_7c15);
            true
        });
        // A context's words include some that are its own, and it is rare, so it is never known.
        let known = maps::get(&KNOWN, &Point { pid: call.pid.into(), value: hash | 1 }).is_some();
        call.fingerprint = if known && function.role != Role::Open { 0 } else { hash | 1 };
    }
    let crowded = CALLS.query(BPF_RB_AVAIL_DATA.into()) > u64::from(CALL_RING_BYTES / 2);
    let urgent = function.role == Role::Loader || call.fingerprint != 0 || call.errno != 0 || crowded;
    call.held = (urgent && maps::get(&TARGETS, &call.pid).is_some_and(|target| target.hold != 0)).into();
    let bytes = if call.fingerprint == 0 { offset_of!(Call, pointers) } else { size_of::<Call>() };
    let ring = core::ptr::from_ref(&CALLS).cast_mut().cast();
    // SAFETY: a `RingBuf` is its map definition, and `bytes` is at most the size of `call`.
    if unsafe { bpf_ringbuf_output(ring, core::ptr::from_mut(call).cast(), bytes as u64, 0) } != 0 {
        Probe::UNTIMED.add(&GLOBALS.lost_calls, 1);
    } else if call.held != 0 {
        // SAFETY: the helper takes an integer.
        unsafe { bpf_send_signal_thread(SIGURG) };
    }
}
