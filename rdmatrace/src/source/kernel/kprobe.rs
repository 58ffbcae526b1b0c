//! Kprobes that cost no time to remove.
//!
//! Closing a kprobe waits for several RCU grace periods, and the kernel does one at a time. So each is handed
//! to a perf event array, which then holds its only reference. When the array's descriptor closes, however the
//! tracer ends, the kernel removes them all from a worker of its own.

use std::ffi::CString;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::{fs, io};

use anyhow::{Context, Result};
use nix::errno::Errno;

use crate::source::descriptor;

const BPF_MAP_CREATE: libc::c_int = 0;
const BPF_MAP_UPDATE_ELEM: libc::c_int = 2;
const BPF_MAP_TYPE_PERF_EVENT_ARRAY: u32 = 4;
const PERF_FLAG_FD_CLOEXEC: libc::c_ulong = 8;
const PERF_EVENT_IOC_SET_BPF: libc::Ioctl = 0x4004_2408;

/// A `perf_event_attr`, up to `config2`.
#[derive(Default)]
#[repr(C)]
struct Attributes {
    kind: u32,
    size: u32,
    unused: [u64; 6],
    function: u64,
    offset: u64,
}

/// The kprobes that are in place.
pub struct Kprobes {
    /// aya can put only its own buffers in a perf event array, and only one for each CPU.
    owner: OwnedFd,
    count: u32,
}

impl Kprobes {
    /// None yet, and room for `most`.
    pub fn new(most: u32) -> io::Result<Self> {
        let (key_bytes, value_bytes) = (4, 4);
        let map = [BPF_MAP_TYPE_PERF_EVENT_ARRAY, key_bytes, value_bytes, most];
        // SAFETY: the call reads the array, and returns a new descriptor.
        let owner = unsafe {
            descriptor::returned(libc::syscall(libc::SYS_bpf, BPF_MAP_CREATE, &map, size_of_val(&map)))
        }?;
        Ok(Self { owner, count: 0 })
    }

    /// Runs `program` at the start of `function`, which may be written `module:function`.
    pub fn attach(&mut self, function: &str, program: BorrowedFd) -> Result<()> {
        let kind = fs::read_to_string("/sys/bus/event_source/devices/kprobe/type")
            .ok()
            .context("this kernel has no kprobes")?;
        let function = CString::new(function)?;
        let attributes = Attributes {
            kind: kind.trim().parse()?,
            size: size_of::<Attributes>() as u32,
            function: function.as_ptr() as u64,
            ..Attributes::default()
        };
        let (any_process, cpu, no_group) = (-1, 0, -1);
        // SAFETY: the attributes and the name outlive the call, which returns a new descriptor.
        let event = unsafe {
            let call = libc::SYS_perf_event_open;
            descriptor::returned(libc::syscall(
                call,
                &attributes,
                any_process,
                cpu,
                no_group,
                PERF_FLAG_FD_CLOEXEC,
            ))
        }?;
        // SAFETY: the request takes a descriptor as an integer.
        let result = unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_SET_BPF, program.as_raw_fd()) };
        Errno::result(result)?;
        let fd = event.as_raw_fd();
        let update = [self.owner.as_raw_fd() as u64, &raw const self.count as u64, &raw const fd as u64];
        // SAFETY: the call reads the array, and the key and the value that it points at.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_bpf, BPF_MAP_UPDATE_ELEM, &update, size_of_val(&update))
        })?;
        self.count += 1;
        Ok(())
    }
}
