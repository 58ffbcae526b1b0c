//! The perf events through which programs are attached to kprobes and to tracefs events.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::{io, mem};

use aya_obj::generated::perf_event_sample_format::{PERF_SAMPLE_READ, PERF_SAMPLE_TID};
use aya_obj::generated::{PERF_FLAG_FD_CLOEXEC, perf_event_attr, perf_type_id};
use nix::errno::Errno;

use crate::source::descriptor;

const PERF_EVENT_IOC_SET_BPF: libc::Ioctl = 0x4004_2408;
const ANY: i32 = -1;

fn open(
    kind: u32,
    config: u64,
    pid: i32,
    cpu: i32,
    fill: impl FnOnce(&mut perf_event_attr),
) -> io::Result<OwnedFd> {
    // SAFETY: the attributes are integers, for which zero is the default. They outlive the call, which checks any
    // address in them, and returns a new descriptor.
    unsafe {
        let mut attr: perf_event_attr = mem::zeroed();
        (attr.type_, attr.size, attr.config) = (kind, size_of_val(&attr) as u32, config);
        fill(&mut attr);
        let call = libc::SYS_perf_event_open;
        descriptor::returned(libc::syscall(call, &raw const attr, pid, cpu, ANY, PERF_FLAG_FD_CLOEXEC))
    }
}

/// Opens the tracefs event `id` for the process `pid`.
pub fn open_event(id: u64, pid: u32) -> io::Result<OwnedFd> {
    open(perf_type_id::PERF_TYPE_TRACEPOINT as u32, id, pid as i32, ANY, |_| ())
}

/// How long an inherited event stays with a process.
#[derive(Clone, Copy, PartialEq)]
pub enum Lasts {
    UntilExec,
    ForGood,
}

/// Opens it for the thread `tid`, and for every thread and process that descends from that.
///
/// When it switches between two such, the kernel may swap their events, and the one that exits first then takes the
/// other's probes with it. Linux 6.12 has a kind of sample, which we never take, that rules this out.
pub fn open_inherited_event(id: u64, tid: u32, lasts: Lasts) -> io::Result<OwnedFd> {
    let open = |sample_type: u64| {
        open(perf_type_id::PERF_TYPE_TRACEPOINT as u32, id, tid as i32, ANY, |attr| {
            attr.set_inherit(1);
            attr.set_remove_on_exec((lasts == Lasts::UntilExec).into());
            attr.sample_type = sample_type;
        })
    };
    open(PERF_SAMPLE_READ as u64 | PERF_SAMPLE_TID as u64).or_else(|_| open(0))
}

/// Places a kprobe on `function`, or on its return. `kind` is the kernel's number for such events. Its program runs on
/// every CPU.
pub fn open_kprobe(kind: u32, function: &CStr, is_on_return: bool) -> io::Result<OwnedFd> {
    open(kind, is_on_return.into(), ANY, 0, |attr| attr.__bindgen_anon_3.config1 = function.as_ptr() as u64)
}

/// Has `event` run `program`.
pub fn set_program(event: &OwnedFd, program: BorrowedFd) -> io::Result<()> {
    // SAFETY: the request takes a descriptor by value.
    let result = unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_SET_BPF, program.as_raw_fd()) };
    Ok(Errno::result(result).map(drop)?)
}
