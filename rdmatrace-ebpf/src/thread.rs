//! The thread that hit a probe.

use aya_ebpf::bindings::{bpf_pidns_info, pt_regs};
use aya_ebpf::helpers::{
    bpf_get_current_pid_tgid, bpf_get_current_task, bpf_get_ns_current_pid_tgid, bpf_probe_read_kernel,
};
use rdmatrace_common::calls::Thread;
use rdmatrace_common::count::Engine;

use crate::engine::Probe;
use crate::maps::{self, GLOBALS, TARGETS, THREADS, settings};

/// The state of the running thread, if its process is a target. It is made if the thread has none.
#[inline(always)]
pub fn current() -> Option<&'static mut Thread> {
    let key = pid_and_tid();
    // SAFETY: here and below it is a value of the map, and no other thread has this key.
    THREADS.get_ptr_mut(key).or_else(|| make(key)).map(|thread| unsafe { &mut *thread })
}

#[inline(never)]
fn make(key: u64) -> Option<*mut Thread> {
    let (pid, tid) = ((key >> 32) as u32, key as u32);
    maps::get(&TARGETS, &pid)?;
    let made = maps::get_or_make(&THREADS, &key);
    Probe::UNTIMED.add(&GLOBALS.shared.unlisted_calls, made.is_none().into());
    // SAFETY: see above.
    let thread = unsafe { &mut *made? };
    (thread.frame.call.header.pid, thread.frame.call.header.tid) = (pid, tid);
    (thread.notice.header.pid, thread.notice.header.tid) = (pid, tid);
    Some(thread)
}

/// The pid, in the high half, and the thread's id, as the tracer knows them. Zero in a PID namespace that it cannot name.
#[inline(always)]
pub fn pid_and_tid() -> u64 {
    let settings = settings();
    if settings.pid_ns_device == 0 {
        return bpf_get_current_pid_tgid();
    }
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    // SAFETY: the size is that of `ids`.
    unsafe {
        bpf_get_ns_current_pid_tgid(
            settings.pid_ns_device,
            settings.pid_ns_inode,
            &mut ids,
            size_of_val(&ids) as u32,
        )
    };
    u64::from(ids.tgid) << 32 | u64::from(ids.pid)
}

/// The value of a register. Loaded like this, a choice between two is not compiled into one between their addresses.
#[inline(always)]
pub fn register(place: &u64) -> u64 {
    // SAFETY: it is a reference.
    unsafe { core::ptr::from_ref(place).read_volatile() }
}

/// The address of `registers` in the kernel, as a plain number.
#[inline(always)]
pub fn address_of(registers: &pt_regs) -> u64 {
    let pointer = core::ptr::from_ref(registers) as u64;
    kernel_word((&raw const pointer) as u64).unwrap_or(0)
}

/// The word at `address` in the kernel.
#[inline(always)]
pub fn kernel_word(address: u64) -> Option<u64> {
    // SAFETY: the helper checks the address.
    unsafe { bpf_probe_read_kernel(address as *const u64) }.ok()
}

/// The word at `offset` in the thread's `task_struct`, unless the offset is unknown.
#[inline(always)]
pub fn task_word(offset: u64) -> Option<u64> {
    // SAFETY: the helper takes no argument.
    (offset != 0).then(|| kernel_word(unsafe { bpf_get_current_task() } + offset))?
}

/// How often the thread has gone to sleep; zero if unknown.
#[inline(always)]
pub fn switches() -> u64 {
    task_word(settings().offsets.voluntary_switches).unwrap_or(0)
}

/// The errno of the thread, which is in process `pid`.
#[inline(always)]
pub fn errno(pid: u32) -> Option<i32> {
    let offset = maps::get(&TARGETS, &pid).map(|target| target.errno_offset).filter(|offset| *offset != 0)?;
    Probe::UNTIMED.read(task_word(settings().offsets.fs_base)?.wrapping_add_signed(offset))
}
