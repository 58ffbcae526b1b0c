//! Lets an exception pass through a call that has a return probe.
//!
//! The probe has replaced the call's return address with one that no unwinder knows. Before the walk begins, the
//! thread waits here while the tracer puts that back. The helper that could do so makes the kernel warn of us.

use rdmatrace_common::calls::{Thread, UNWIND_PATIENCE_NS};
use rdmatrace_common::count::Engine;
use rdmatrace_common::functions::Role;

use crate::control;
use crate::engine::Probe;
use crate::maps::settings;
use crate::thread::{self, kernel_word, task_word};

/// The most return probes that the kernel lets a thread have pending.
const MAX_DEPTH: u64 = 64;
/// The most steps that the kernel lets one loop take. They are too few for the wait, so it has two.
const MAX_STEPS: u64 = 1 << 23;

/// The unwinder is entered, with the stack pointer `stack`.
#[inline(never)]
pub fn begin(thread: &mut Thread, stack: u64) {
    let returns = settings().returns;
    let first = task_word(returns.task).and_then(|task| kernel_word(task + returns.first)).unwrap_or(0);
    let thread = core::ptr::from_mut(thread);
    Probe::UNTIMED.repeat(MAX_DEPTH, [first], move |_, [pending]| {
        let field = |offset| kernel_word(*pending + offset).unwrap_or(0);
        let returns = settings().returns;
        let place = field(returns.place);
        // One below the stack pointer is of a call that was left by longjmp.
        if place > stack {
            // SAFETY: it is the reference above, which nothing else uses meanwhile.
            restore(unsafe { &mut *thread }, place, field(returns.address));
        }
        *pending = field(returns.next);
        *pending != 0
    });
}

#[inline(always)]
fn restore(thread: &mut Thread, place: u64, address: u64) {
    let Some(trampoline) = thread::trampoline_at(place) else { return };
    (thread.aside.arguments[0], thread.aside.arguments[1]) = (address, trampoline);
    control::tell(thread, Role::Unwind, place);
    let until_ns = thread.aside.returned_ns + UNWIND_PATIENCE_NS;
    let waits = move || Probe::UNTIMED.read(place) == Some(trampoline) && Probe::now().now_ns() < until_ns;
    Probe::UNTIMED.repeat(MAX_STEPS, [], move |_, []| {
        Probe::UNTIMED.repeat(MAX_STEPS, [], move |_, []| waits());
        waits()
    });
}
