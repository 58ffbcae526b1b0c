//! The waiting thread's side of a hold. rdmatrace-common's `hold` has the protocol.

use core::ffi::c_void;

use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::generated::{bpf_copy_from_user_task, bpf_get_current_task_btf, bpf_task_pt_regs};
use rdmatrace_common::count::Engine;
use rdmatrace_common::hold::{CLAIMED, LIMIT_NS, SILENCE_NS, waiter};

use crate::engine::Probe;
use crate::maps::{GLOBALS, settings};
use crate::thread::{kernel_word, pid_and_tid, task_word};

/// The most steps that the kernel lets one loop take. They are too few for the wait, so it nests two.
const MAX_STEPS: u64 = 1 << 23;
/// The steps between two yields. A yield locks the address space, and a thread should seldom be preempted with that lock.
const STEPS_PER_YIELD: u64 = 64;
/// In the count of a kernel `rw_semaphore`.
const RWSEM_HAS_WAITERS: u64 = 1 << 1;

/// Draws a ticket for a [`waiter`] with `flags`.
///
/// It is zero if the thread cannot wait, because the tracer is silent or its place is taken.
#[inline(always)]
pub fn begin(flags: u64) -> u64 {
    let holds = &GLOBALS.holds;
    let heartbeat_ns = holds.heartbeat_ns.get();
    if heartbeat_ns == 0 || heartbeat_ns == holds.silent_after_ns.get() {
        return 0;
    }
    let ticket = Probe::UNTIMED.add(&holds.last_ticket, 1) + 1;
    match holds.place(ticket).zip(holds.thread(ticket)) {
        Some((place, thread)) if Probe::UNTIMED.replace(place, 0, ticket) => {
            thread.set(waiter::new(ticket, pid_and_tid() as u32) | flags);
            ticket
        }
        _ => 0,
    }
}

/// Ends the hold with `ticket`, unless the tracer has.
#[inline(always)]
pub fn give_up(ticket: u64) {
    if let Some(place) = GLOBALS.holds.place(ticket) {
        let _ =
            Probe::UNTIMED.replace(place, ticket, 0) || Probe::UNTIMED.replace(place, ticket | CLAIMED, 0);
    }
}

/// Whether somebody is attaching another process to the uprobe that this thread is in.
///
/// Before Linux 6.12 that waits until the thread has left the uprobe, and keeps all other attaching waiting meanwhile,
/// the tracer's for this thread too.
#[inline(always)]
fn blocks_an_attach() -> bool {
    let offsets = settings().offsets;
    let Some(utask) = task_word(offsets.utask) else { return false };
    let uprobe = kernel_word(utask + offsets.auprobe).unwrap_or(0);
    kernel_word(uprobe.wrapping_sub(offsets.uprobe_lock)).unwrap_or(0) & RWSEM_HAS_WAITERS != 0
}

/// Lets others have the core, and tells whether the thread is to live on.
///
/// No helper sleeps for a time. But this one reschedules even in a kernel without preemption, and fails after SIGKILL.
#[inline(always)]
fn yield_core() -> bool {
    let mut byte = 0_u8;
    // SAFETY: the helpers get the current task, whose registers those are, and room for the one byte.
    unsafe {
        let task = bpf_get_current_task_btf();
        let stack = (*(bpf_task_pt_regs(task) as *const pt_regs)).rsp;
        bpf_copy_from_user_task((&raw mut byte).cast(), 1, stack as *const c_void, task, 0) == 0
    }
}

/// Waits until the tracer has answered `ticket`, or for too long. It is exported so that it is verified only once.
///
/// A thread that blocks an attach goes on to its second hold, if it `has_second_hold`, with the ticket that is
/// returned. Otherwise it asks to be put to sleep.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn wait_for_tracer(ticket: u64, has_second_hold: u64) -> u64 {
    let (holds, began_ns) = (&GLOBALS.holds, Probe::now().now_ns());
    let is_due = move |step: u64| {
        let held = holds.place(ticket).map_or(0, |place| place.get());
        let (heartbeat_ns, now_ns) = (holds.heartbeat_ns.get(), Probe::now().now_ns());
        if now_ns > heartbeat_ns.max(began_ns) + SILENCE_NS {
            holds.silent_after_ns.set(heartbeat_ns);
            return false;
        }
        if held == ticket && blocks_an_attach() {
            match holds.thread(ticket) {
                Some(thread) if has_second_hold == 0 => thread.set(thread.get() | waiter::IN_THE_WAY),
                _ => return false,
            }
        }
        held & !CLAIMED == ticket
            && heartbeat_ns != 0
            && now_ns < began_ns + LIMIT_NS
            && (!step.is_multiple_of(STEPS_PER_YIELD) || yield_core())
    };
    Probe::UNTIMED.repeat(MAX_STEPS, [], move |_, []| {
        Probe::UNTIMED.repeat(MAX_STEPS, [], move |step, []| is_due(step));
        is_due(0)
    });
    if has_second_hold != 0 && blocks_an_attach() {
        return ticket;
    }
    give_up(ticket);
    0
}
