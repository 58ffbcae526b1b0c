//! Matches each exit with its entry by the stack pointer.
//!
//! A thread keeps the call that it entered last. If it enters another before that has returned, as a signal handler
//! or another fiber does, the first is parked in a map until an exit comes with its stack pointer.

use aya_ebpf::bindings::{BPF_ANY, pt_regs};
use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use rdmatrace_common::calls::{AFTER_WRAPPED_CALL, Frame, Point, Thread};
use rdmatrace_common::count::Engine;
use rdmatrace_common::functions::{Function, Role};

use crate::control;
use crate::engine::Probe;
use crate::maps::{self, GLOBALS, PARKED};

/// The most stack that libibverbs and a provider are taken to use between two of their own watched calls.
const NESTING_BYTES: u64 = 16 << 10;
/// The most that one of the inline engine's wrappers uses.
const WRAPPER_BYTES: u64 = 1 << 10;

/// One role for all that work on the same side of a queue. A provider may build one of those from another.
#[inline(always)]
fn family(role: Role) -> Role {
    if role <= Role::ReadField {
        Role::PollCq
    } else if role <= Role::BindMw {
        Role::PostSend
    } else {
        role
    }
}

/// Whether a call to `function` is only a part of the open call `outer`, as ibv_reg_mr_iova2 is of ibv_reg_mr.
#[inline(always)]
fn is_nested(outer: &Frame, function: Function, registers: &pt_regs, stack: u64) -> bool {
    let Some(Function { role, .. }) = Function::from_code(outer.call.header.code as u16) else {
        return false;
    };
    let is_alike = family(role) == family(function.role);
    let is_part = matches!(role, Role::Open | Role::Close) && function.role >= Role::Open;
    outer.probe != registers.rip
        && outer.call.stack.wrapping_sub(stack) < NESTING_BYTES
        && (is_part || (is_alike && outer.call.arguments[0] == registers.rdi))
}

/// Whether an inline tracer has sent the open call `outer` from its first instruction to a wrapper, which makes it now.
#[inline(always)]
fn is_begun_again(outer: &Frame, registers: &pt_regs, stack: u64) -> bool {
    // A wrapper's sixth argument points to the address of the function that it wraps.
    outer.probe == registers.rip
        && outer.call.stack.wrapping_sub(stack) < WRAPPER_BYTES
        && outer.call.arguments[0] == registers.rdi
        && Probe::UNTIMED.read(registers.r9) == Some(registers.rip)
}

/// The call of `frame` will never return: an exception or longjmp has left it, or it has an exit that we did not find.
#[inline(always)]
fn abandon(thread: &mut Thread, code: u64, entered_ns: u64) {
    match Function::from_code(code as u16) {
        Some(function) if function.role >= Role::Open => control::abandoned(thread, entered_ns),
        // Threads are often cancelled while they wait for an event, and nothing is lost then.
        Some(function) if function.role != Role::Wait => _ = Probe::UNTIMED.add(&GLOBALS.abandoned_calls, 1),
        _ => {}
    }
}

/// Makes room for another call in `thread`, whose frame is open.
#[inline(always)]
fn park(thread: &mut Thread, new_stack: u64) {
    let key = Point { pid: thread.frame.call.header.pid.into(), value: thread.frame.call.stack };
    if let Some(stale) = maps::get(&PARKED, &key) {
        abandon(thread, stale.call.header.code, stale.call.entered_ns);
    }
    if key.value == new_stack || PARKED.insert(key, &thread.frame, BPF_ANY.into()).is_err() {
        abandon(thread, thread.frame.call.header.code, thread.frame.call.entered_ns);
    }
    thread.frame.probe = 0;
}

/// Begins a call to `function`, which was entered with the stack pointer `stack`. Tells whether it is one to count.
#[inline(always)]
pub fn open(thread: &mut Thread, function: Function, registers: &pt_regs, stack: u64) -> bool {
    if thread.frame.probe != 0 {
        if is_nested(&thread.frame, function, registers, stack) {
            return false;
        } else if is_begun_again(&thread.frame, registers, stack) {
            thread.frame.call.stack = stack;
            return false;
        }
        park(thread, stack);
    }
    let frame = &mut thread.frame;
    (frame.call.header.code, frame.call.stack) = (function.code().into(), stack);
    frame.call.arguments = arguments(registers);
    frame.probe = if function.role.needs_exit() { registers.rip } else { 0 };
    true
}

/// The six arguments that are passed in registers.
#[inline(always)]
pub fn arguments(registers: &pt_regs) -> [u64; 6] {
    [registers.rdi, registers.rsi, registers.rdx, registers.rcx, registers.r8, registers.r9]
}

/// The stack pointer with which the call was entered that a control function leaves with `stack`.
///
/// They differ if libibverbs has jumped to one of the inline engine's wrappers, which has called the function.
#[inline(always)]
pub fn through_wrapper(thread: &Thread, function: Function, stack: u64) -> u64 {
    let Frame { probe, call, .. } = &thread.frame;
    let returns_to = || Probe::UNTIMED.read::<u64>(Probe::UNTIMED.read(stack)?);
    let is_inside = *probe != 0 && (1..WRAPPER_BYTES).contains(&call.stack.wrapping_sub(stack));
    let is_same = call.header.code == u64::from(function.code());
    if is_inside && is_same && returns_to() == Some(AFTER_WRAPPED_CALL) { call.stack } else { stack }
}

/// Ends the call that was entered with the stack pointer `stack`, and leaves it as the thread's frame. False if
/// there is none: it began before we watched, or the exit is of a nested call.
#[inline(always)]
pub fn close(thread: &mut Thread, stack: u64) -> bool {
    if thread.frame.probe == 0 || thread.frame.call.stack != stack {
        let header = thread.frame.call.header;
        let key = Point { pid: header.pid.into(), value: stack };
        let Some(parked) = PARKED.get_ptr(key) else { return false };
        if thread.frame.probe != 0 {
            park(thread, stack);
        }
        // SAFETY: both are frames, which take any bytes. The helper copies what is too large for the compiler to.
        unsafe {
            bpf_probe_read_kernel((&raw mut thread.frame).cast(), size_of::<Frame>() as u32, parked.cast())
        };
        let _ = PARKED.remove(key);
        // A fiber may have moved to another thread meanwhile.
        thread.frame.call.header.tid = header.tid;
    }
    thread.frame.probe = 0;
    true
}
