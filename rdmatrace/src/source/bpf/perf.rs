//! The perf events through which programs are attached to kprobes and to tracefs events.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::{io, mem};

use aya_obj::generated::{PERF_FLAG_FD_CLOEXEC, perf_event_attr, perf_type_id};
use nix::errno::Errno;

use crate::source::descriptor;

const PERF_EVENT_IOC_SET_BPF: libc::Ioctl = 0x4004_2408;
const ANY: i32 = -1;

fn open(kind: u32, config: u64, name: Option<&CStr>, pid: i32, cpu: i32) -> io::Result<OwnedFd> {
    // SAFETY: the attributes are integers, for which zero is the default. They and the name outlive the call,
    // which returns a new descriptor.
    unsafe {
        let mut attr: perf_event_attr = mem::zeroed();
        (attr.type_, attr.size, attr.config) = (kind, size_of_val(&attr) as u32, config);
        attr.__bindgen_anon_3.config1 = name.map_or(0, |name| name.as_ptr() as u64);
        let call = libc::SYS_perf_event_open;
        descriptor::returned(libc::syscall(call, &raw const attr, pid, cpu, ANY, PERF_FLAG_FD_CLOEXEC))
    }
}

/// Opens the tracefs event `id` for the process `pid`.
pub fn open_event(id: u64, pid: u32) -> io::Result<OwnedFd> {
    open(perf_type_id::PERF_TYPE_TRACEPOINT as u32, id, None, pid as i32, ANY)
}

/// Places a kprobe on `function`. `kind` is the kernel's number for such events. Its program runs on every CPU.
pub fn open_kprobe(kind: u32, function: &CStr) -> io::Result<OwnedFd> {
    open(kind, 0, Some(function), ANY, 0)
}

/// Has `event` run `program`.
pub fn set_program(event: &OwnedFd, program: BorrowedFd) -> io::Result<()> {
    // SAFETY: the request takes a descriptor by value.
    let result = unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_SET_BPF, program.as_raw_fd()) };
    Ok(Errno::result(result).map(drop)?)
}
