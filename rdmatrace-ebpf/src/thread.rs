//! The thread that hit a probe.

use aya_ebpf::bindings::bpf_pidns_info;
use aya_ebpf::helpers::{
    bpf_get_current_pid_tgid, bpf_get_current_task, bpf_get_ns_current_pid_tgid, bpf_probe_read_kernel,
};
use rdmatrace_common::calls::Thread;
use rdmatrace_common::count::Engine;

use crate::engine::Probe;
use crate::maps::{self, GLOBALS, TARGETS, THREADS, settings};

const PAGE_BYTES: u64 = 4096;

/// The running thread.
pub struct Current {
    /// Its process, as the tracer knows it.
    pub pid: u32,
    pub thread: &'static mut Thread,
}

impl Current {
    /// The running thread, whose state is made if it has none and `make` is set.
    #[inline(always)]
    pub fn get(make: bool) -> Option<Self> {
        let key = pid_and_tid();
        let pid = (key >> 32) as u32;
        let thread = match THREADS.get_ptr_mut(key) {
            None if make && maps::get(&TARGETS, &pid).is_some() => {
                let made = maps::get_or_make(&THREADS, &key);
                Probe::UNTIMED.add(&GLOBALS.shared.unlisted_calls, made.is_none().into());
                made?
            }
            thread => thread?,
        };
        // SAFETY: it is a value of the map, and no other thread has this key.
        let thread = unsafe { &mut *thread };
        if make {
            (thread.call.pid, thread.call.tid) = (pid, key as u32);
        }
        Some(Self { pid, thread })
    }
}

#[inline(always)]
fn pid_and_tid() -> u64 {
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

/// Whether a call at `stack` is inside the watched call that `thread` is in, which may have been left by longjmp.
#[inline(always)]
pub fn is_nested(thread: &Thread, stack: u64) -> bool {
    stack <= thread.stack && trampoline_at(thread.stack).is_some()
}

/// The return address at `place`, if it is the kernel's trampoline, which starts a page.
#[inline(always)]
pub fn trampoline_at(place: u64) -> Option<u64> {
    Probe::UNTIMED.read::<u64>(place).filter(|to| *to != 0 && to % PAGE_BYTES == 0)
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
    task_word(settings().switches_offset).unwrap_or(0)
}

/// The errno of the thread, which is in process `pid`.
#[inline(always)]
pub fn errno(pid: u32) -> Option<i32> {
    let offset = maps::get(&TARGETS, &pid).map(|target| target.errno_offset).filter(|offset| *offset != 0)?;
    Probe::UNTIMED.read(task_word(settings().fs_base_offset)?.wrapping_add_signed(offset))
}
