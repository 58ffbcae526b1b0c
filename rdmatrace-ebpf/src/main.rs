//! The uprobes on verbs functions: one program for every entry and one for every return.
//!
//! They are adapters. The counting is rdmatrace-common's, and control calls go to the tracer as they are.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![allow(internal_features, reason = "BPF has its atomic instructions only as intrinsics")]

mod control;
mod data;
mod engine;
mod list;
mod maps;
mod slots;
mod thread;
mod unwind;

use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::bpf_get_attach_cookie;
use aya_ebpf::macros::{uprobe, uretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use rdmatrace_common::calls::{Cookie, Point, THUNK_START, Thread};
use rdmatrace_common::count::Engine;
use rdmatrace_common::functions::{Function, Role};

use crate::engine::Probe;
use crate::maps::{POINTS, settings};
use crate::thread::Current;

#[uprobe(sleepable)]
fn verbs_entry(context: ProbeContext) {
    // SAFETY: the kernel passes the thread's registers.
    enter(unsafe { &*context.regs });
}

#[uretprobe(sleepable)]
fn verbs_return(context: RetProbeContext) {
    // SAFETY: as above.
    leave(unsafe { &*context.regs });
}

#[inline(always)]
fn enter(registers: &pt_regs) -> Option<()> {
    let thread = admit(registers)?;
    let function = Function::from_code(thread.call.code)?;
    if function.role >= Role::Open {
        control::enter(thread, function);
    } else {
        data::enter(thread, function, registers.rax as i32);
    }
    None
}

/// The running thread, with its call filled in, if that is one to count. Its frame is gone before the counting's begin.
#[inline(never)]
fn admit(registers: &pt_regs) -> Option<&'static mut Thread> {
    let Current { pid, thread } = Current::get(true)?;
    let cookie = if settings().cookies != 0 {
        // SAFETY: the registers are the program's context.
        unsafe { bpf_get_attach_cookie(core::ptr::from_ref(registers).cast_mut().cast()) }
    } else {
        // An address that is not listed means that libraries have moved, which is what the loader's probe reports.
        maps::get(&POINTS, &Point { pid: pid.into(), value: registers.rip }).map_or(0, |cookie| *cookie)
    };
    let cookie = Cookie::from(cookie);
    let function = Function::from_code(cookie.code)?;
    *if cookie.stepped == 0 { &mut thread.traps[0] } else { &mut thread.traps[1] } += 1;
    if function.role == Role::Loader {
        control::tell(thread, Role::Loader, registers.rip);
        return None;
    } else if function.role == Role::Unwind {
        unwind::begin(thread, registers.rsp);
        return None;
    }
    // No function of the data path calls itself, so the last call was left by longjmp, whatever the stack still holds.
    let is_again = function.role < Role::Open && thread.call.code == function.code();
    if (!is_again && thread::is_nested(thread, registers.rsp))
        || (cookie.slot != 0 && !is_as_foreseen(registers, cookie))
    {
        return None;
    }
    if thread.stack != 0 {
        Probe::UNTIMED.add(&maps::GLOBALS.shared.unread_calls, 1);
        thread.stack = 0;
    }
    let call = &mut thread.call;
    call.code = function.code();
    call.arguments = [registers.rdi, registers.rsi, registers.rdx, registers.rcx, registers.r8, registers.r9];
    if function.role.needs_return() {
        thread.stack = registers.rsp;
    }
    Some(thread)
}

/// Whether the first argument points to the function that was hit, or to another tracer's wrapper in its place.
#[inline(always)]
fn is_as_foreseen(registers: &pt_regs, cookie: Cookie) -> bool {
    const THUNK: u32 = u32::from_le_bytes([THUNK_START[3], THUNK_START[4], THUNK_START[5], THUNK_START[6]]);
    let pointer = Probe::UNTIMED.read::<u64>(registers.rdi + u64::from(cookie.slot)).unwrap_or(0);
    pointer + u64::from(cookie.offset) == registers.rip || Probe::UNTIMED.read(pointer + 3) == Some(THUNK)
}

#[inline(always)]
fn leave(registers: &pt_regs) -> Option<()> {
    let thread = Current::get(false)?.thread;
    thread.traps[2] += 1;
    // The `ret` has popped the return address. Any other depth is the return of a nested call.
    if thread.stack.wrapping_add(8) != registers.rsp {
        return None;
    }
    thread.stack = 0;
    let function = Function::from_code(thread.call.code)?;
    if function.role >= Role::Open {
        control::leave(thread, function, registers.rax);
    } else {
        data::leave(thread, function, registers.rax as i32);
    }
    None
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}
