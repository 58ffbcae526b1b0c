//! The programs that watch verbs calls: one for every entry, one for every exit, and those that follow processes.
//!
//! They are adapters. The counting is rdmatrace-common's, and control calls go to the tracer as they are.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![allow(internal_features, reason = "BPF has its atomic instructions only as intrinsics")]

mod control;
mod data;
mod engine;
mod frames;
mod hold;
mod list;
mod maps;
mod process;
mod slots;
mod thread;

use core::mem::offset_of;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::bpf_get_attach_cookie;
use aya_ebpf::macros::{fentry, lsm, raw_tracepoint, uprobe};
use aya_ebpf::programs::{FEntryContext, LsmContext, ProbeContext, RawTracePointContext};
use rdmatrace_common::calls::{Point, THUNK_START, Thread};
use rdmatrace_common::cookie::{self, flag};
use rdmatrace_common::count::Engine;
use rdmatrace_common::functions::{Function, Role};

use crate::engine::Probe;
use crate::maps::{POINTS, settings};
use crate::thread::kernel_word;

#[uprobe(sleepable)]
fn verbs_entry(context: ProbeContext) {
    // SAFETY: the kernel passes the thread's registers.
    let registers = unsafe { &*context.regs };
    let Some(thread) = thread::current() else { return };
    if let Some(function) = enter(thread, registers) {
        if function.role >= Role::Open {
            control::enter(thread, function);
        } else {
            data::enter(thread, function);
        }
    }
    wait_if_held(thread, false);
}

#[uprobe(sleepable)]
fn verbs_exit(context: ProbeContext) {
    // SAFETY: as above.
    let registers = unsafe { &*context.regs };
    let Some(thread) = thread::current() else { return };
    let exit: cookie::Exit = zerocopy::transmute!(cookie_of(thread, registers));
    if let Some(function) = leave(thread, registers, exit) {
        let result = result(registers, exit);
        if function.role >= Role::Open {
            control::leave(thread, function, result);
        } else {
            data::leave(thread, function, result as i32);
        }
    }
    wait_if_held(thread, exit.flags & flag::HAS_SECOND_HOLD != 0);
}

/// At each `ret` of `fork`.
#[uprobe(sleepable)]
fn fork_exit(context: ProbeContext) {
    // SAFETY: as above.
    if unsafe { (*context.regs).rax } as i32 == 0 {
        process::forked();
    }
}

/// The gate, where the kernel has BPF among its security modules. It allows everything.
#[lsm(hook = "file_open", sleepable)]
fn gate_file_open(context: LsmContext) -> i32 {
    process::file_opened(kernel_word(context.as_ptr() as u64).unwrap_or(0));
    0
}

/// The gate where a system call can be hooked instead.
#[fentry(function = "__x64_sys_openat", sleepable)]
fn gate_openat(context: FEntryContext) {
    let registers = kernel_word(context.as_ptr() as u64).unwrap_or(0);
    process::path_opened(kernel_word(registers + offset_of!(pt_regs, rsi) as u64).unwrap_or(0));
}

/// The gate where neither can, for a launched command.
#[uprobe(sleepable)]
fn gate_asprintf(context: ProbeContext) {
    // SAFETY: the kernel passes the thread's registers.
    process::formats(&frames::arguments(unsafe { &*context.regs }));
}

#[raw_tracepoint]
fn sched_process_exec(context: RawTracePointContext) -> u32 {
    process::executed(context.arg(1));
    0
}

#[inline(always)]
fn wait_if_held(thread: &mut Thread, has_second_hold: bool) {
    if thread.ticket != 0 {
        thread.ticket = hold::wait_for_tracer(thread.ticket, has_second_hold.into());
    }
}

/// The cookie of the probe that was hit. It is zero, and the tracer is told, if libraries have moved unnoticed.
#[inline(always)]
fn cookie_of(thread: &mut Thread, registers: &pt_regs) -> u64 {
    if settings().cookies != 0 {
        // SAFETY: the registers are the program's context.
        return unsafe { bpf_get_attach_cookie(core::ptr::from_ref(registers).cast_mut().cast()) };
    }
    let point = Point { pid: thread.frame.call.header.pid.into(), value: registers.rip };
    match maps::get(&POINTS, &point) {
        Some(cookie) => *cookie,
        None => {
            control::unlisted(thread, registers.rip);
            0
        }
    }
}

#[inline(always)]
fn count_trap(thread: &mut Thread, flags: u8) {
    let stepped = u64::from(flags & flag::STEPPED);
    thread.stepped_traps += stepped;
    thread.emulated_traps += 1 - stepped;
}

/// Opens the thread's frame, if the call is one to count. This function's own frame is gone before the counting's begin.
#[inline(never)]
fn enter(thread: &mut Thread, registers: &pt_regs) -> Option<Function> {
    let entry: cookie::Entry = zerocopy::transmute!(cookie_of(thread, registers));
    let function = Function::from_code(entry.code).filter(|function| function.role != Role::Unlisted)?;
    count_trap(thread, entry.flags);
    if entry.flags & flag::TRIPWIRE != 0 {
        control::tripped(thread, registers);
        return None;
    } else if function.role == Role::Gate {
        process::formats(&frames::arguments(registers));
        return None;
    }
    let stack = registers.rsp + 8 * u64::from(entry.depth);
    let is_watched = entry.slot == 0 || is_as_predicted(registers, entry);
    (is_watched && frames::open(thread, function, registers, stack)).then_some(function)
}

/// Whether the first argument points to the function that was hit, or to another tracer's wrapper in its place.
#[inline(always)]
fn is_as_predicted(registers: &pt_regs, entry: cookie::Entry) -> bool {
    const THUNK: u32 = u32::from_le_bytes([THUNK_START[3], THUNK_START[4], THUNK_START[5], THUNK_START[6]]);
    let pointer = Probe::UNTIMED.read::<u64>(registers.rdi + u64::from(entry.slot)).unwrap_or(0);
    pointer + u64::from(entry.offset) == registers.rip || Probe::UNTIMED.read(pointer + 3) == Some(THUNK)
}

/// Closes the frame of the call that is about to return, if there is one, and tells its function.
#[inline(never)]
fn leave(thread: &mut Thread, registers: &pt_regs, exit: cookie::Exit) -> Option<Function> {
    let function = Function::from_code(exit.code).filter(|function| function.role != Role::Unlisted)?;
    count_trap(thread, exit.flags);
    if exit.flags & flag::SECOND_HOLD != 0 || !cookie::condition_holds(exit.condition, registers.eflags) {
        return None;
    }
    let [rsp, rbp] = [&registers.rsp, &registers.rbp].map(thread::register);
    let base = if exit.flags & flag::FROM_RBP == 0 { rsp } else { rbp };
    let stack = base.wrapping_add_signed(8 * i64::from(exit.depth));
    let stack = if exit.flags & flag::DISPATCHED == 0 {
        stack
    } else {
        frames::through_wrapper(thread, function, stack)
    };
    // The gate holds a launched process inside ibv_open_device, so that call's entry comes before any probe.
    let has_entry = exit.flags & flag::NO_ENTRY == 0;
    let is_closed = has_entry && frames::close(thread, stack);
    if !is_closed {
        let may_lack_entry = !has_entry || function.role == Role::Open;
        if !may_lack_entry || !frames::open(thread, function, registers, stack) {
            return None;
        }
        (thread.frame.probe, thread.frame.call.entered_ns) = (0, 0);
    }
    Function::from_code(thread.frame.call.header.code as u16)
}

/// What the function is about to return.
#[inline(always)]
fn result(registers: &pt_regs, exit: cookie::Exit) -> u64 {
    match exit.result {
        constant if exit.flags & flag::CONSTANT != 0 => constant as i8 as u64,
        cookie::RAX => registers.rax,
        // The verifier allows no variable offset into a program's context.
        index => kernel_word(thread::address_of(registers) + 8 * u64::from(index)).unwrap_or(0),
    }
}

#[unsafe(link_section = "fingerprint")]
#[unsafe(no_mangle)]
static FINGERPRINT: [u8; 16] = rdmatrace_common::FINGERPRINT;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}
