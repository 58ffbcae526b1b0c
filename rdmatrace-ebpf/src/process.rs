//! Tells the tracer when a process is about to use RDMA, executes a program, or is forked.
//!
//! The gate is a hook on every opening of a file. It looks at the name alone, so that other processes pay next to
//! nothing, and they never wait. Where the kernel allows no such hook, the gate is a uprobe on the C library's
//! `asprintf`, with which every libibverbs makes those names and which few other programs call.

use aya_ebpf::helpers::generated::bpf_probe_read_kernel_str;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_current_task};
use rdmatrace_common::calls::Header;
use rdmatrace_common::count::{Engine, bounded_get};
use rdmatrace_common::functions::{Function, Role};
use rdmatrace_common::hold::waiter;

use crate::engine::{Probe, copy};
use crate::hold;
use crate::maps::{self, CALLS, GLOBALS, TARGETS, THREADS, settings};
use crate::thread::{kernel_word, pid_and_tid};

/// How many generations may lie between the tracer and a process of its command.
const GENERATIONS: u64 = 1024;
/// How the names of libibverbs and of its folder of providers begin.
const LIBRARY: u64 = u64::from_le_bytes(*b"libibver");
/// How the name of a verbs device begins.
const DEVICE: u64 = u64::from_le_bytes(*b"uverbs\0\0");
/// How libibverbs' format for the path of a device begins, and that for a file in a folder.
const DEVICE_FORMAT: u64 = u64::from_le_bytes(*b"/dev/inf");
const FOLDER_FORMAT: u64 = u64::from_le_bytes(*b"%s/%s\0\0\0");
/// The longest path that is looked through for its last name.
const PATH_BYTES: usize = 192;

/// Sends a notice about the running thread, and returns its ticket if it `is_to_wait`.
#[inline(always)]
fn notify(function: Function, is_to_wait: bool) -> u64 {
    // A library may be on a file system that gives up an open for a signal. The device holds the process again later.
    let flags = if function == Role::Gate.with(0) { waiter::MUST_NOT_STOP } else { 0 };
    let (ids, ticket) = (pid_and_tid(), if is_to_wait { hold::begin(flags) } else { 0 });
    let (pid, tid, time_ns) = ((ids >> 32) as u32, ids as u32, Probe::now().now_ns());
    let header = Header { code: function.code().into(), pid, tid, ticket, time_ns };
    if CALLS.output::<Header>(header, 0).is_ok() {
        return ticket;
    }
    Probe::UNTIMED.add(&GLOBALS.lost_calls, 1);
    hold::give_up(ticket);
    0
}

/// Whether the running process descends from the tracer, which adopts the orphans of its command.
#[inline(always)]
fn is_descendant() -> bool {
    // SAFETY: the helper takes no argument.
    let task = unsafe { bpf_get_current_task() };
    let [_, tgid] = Probe::UNTIMED.repeat(GENERATIONS, [task, 0], |_, [task, tgid]| {
        let offsets = settings().offsets;
        *task = kernel_word(*task + offsets.parent).unwrap_or(0);
        *tgid = kernel_word(*task + offsets.tgid).unwrap_or(0) & u64::from(u32::MAX);
        *tgid != 0 && *tgid != GLOBALS.tracer_tgid.get()
    });
    tgid != 0 && tgid == GLOBALS.tracer_tgid.get()
}

/// The running thread opens a file whose name begins with the bytes of `name`.
#[inline(always)]
fn gate(name: u64, is_descendant: impl Fn() -> bool) {
    let is_device = name << 16 == DEVICE << 16;
    if !is_device && name != LIBRARY {
        return;
    }
    let target = maps::get(&TARGETS, &((pid_and_tid() >> 32) as u32));
    if !is_device && target.is_some_and(|target| target.has_libibverbs != 0) {
        return;
    }
    let is_launched = settings().launches != 0 && is_descendant();
    if is_launched || target.is_some() {
        let ticket = notify(Role::Gate.with(is_device.into()), is_launched);
        if ticket != 0 {
            hold::wait_for_tracer(ticket, 0);
        }
    }
}

/// The same in a hook that every process on the host runs.
#[inline(always)]
fn host_wide_gate(name: u64) {
    if !GLOBALS.tracer_tgid.is_set() && pid_and_tid() >> 32 == settings().tracer_pid {
        GLOBALS.tracer_tgid.set(bpf_get_current_pid_tgid() >> 32);
    }
    gate(name, is_descendant);
}

/// The gate, for the kernel's `struct file` at `file`.
#[inline(always)]
pub fn file_opened(file: u64) {
    let offsets = settings().offsets;
    let dentry = kernel_word(file + offsets.dentry).unwrap_or(0);
    let (name, mut start) = (kernel_word(dentry + offsets.file_name).unwrap_or(0), [0_u64; 2]);
    // SAFETY: the helper checks the source, and writes at most the size of `start`.
    unsafe { bpf_probe_read_kernel_str(start.as_mut_ptr().cast(), 9, name as _) };
    host_wide_gate(start[0]);
}

/// The gate, for the path at `path` in the process.
#[inline(always)]
pub fn path_opened(path: u64) {
    host_wide_gate(last_name(path));
}

/// The gate, at the entry of `asprintf` or `__asprintf_chk` with these `arguments`. Only targets have that probe.
#[inline(never)]
pub fn formats(arguments: &[u64; 6]) {
    // The second argument of `__asprintf_chk` is a small flag.
    let [format, first] = match *arguments {
        [_, ..4096, format, first, ..] | [_, format, first, ..] => [format, first],
    };
    // Until the format says that it is a string, the next argument may be the address of a device's register.
    let start = Probe::UNTIMED.read::<u64>(format).unwrap_or(0);
    if start == DEVICE_FORMAT || start << 16 == FOLDER_FORMAT << 16 {
        gate(last_name(first), || true);
    }
}

/// The first bytes of the last name in the path at `path` in the process.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn last_name(path: u64) -> u64 {
    let mut bytes = [0_u8; PATH_BYTES];
    // The path may end just before its mapping does.
    let to_page_end = (4096 - path as usize % 4096).min(PATH_BYTES);
    let _ = copy(&raw mut bytes, PATH_BYTES, path) || copy(&raw mut bytes, to_page_end, path);
    let bytes = &bytes;
    let [name, _] = Probe::UNTIMED.repeat(PATH_BYTES as u64, [0, 0], move |index, [name, len]| {
        match bounded_get(bytes, index as usize).copied().unwrap_or(0) {
            0 => return false,
            b'/' => (*name, *len) = (0, 0),
            byte if *len < 8 => (*name, *len) = (*name | u64::from(byte) << (8 * *len), *len + 1),
            _ => {}
        }
        true
    });
    name
}

/// The running thread, whose id in the host's namespace was `old_tid`, has executed a program.
#[inline(always)]
pub fn executed(old_tid: u32) {
    let ids = pid_and_tid();
    let Some(target) = TARGETS.get_ptr_mut((ids >> 32) as u32) else { return };
    // SAFETY: both are values of their maps, and the process has no other thread now.
    unsafe {
        ((*target).errno_offset, (*target).region_bytes, (*target).has_libibverbs) = (0, 0, 0);
        if let Some(thread) = THREADS.get_ptr_mut(ids) {
            ((*thread).frame.probe, (*thread).ticket) = (0, 0);
        }
    }
    notify(Role::Exec.with((old_tid != bpf_get_current_pid_tgid() as u32).into()), false);
}

/// `fork` returns in a child of a launched process, which may go on to use its parent's queues.
#[inline(always)]
pub fn forked() {
    let ticket = notify(Role::Fork.with(0), true);
    if ticket != 0 {
        hold::wait_for_tracer(ticket, 0);
    }
}
