//! Kprobes that cost no time to remove.
//!
//! Closing a kprobe waits for several RCU grace periods, and the kernel does one at a time. So each is handed
//! to a perf event array, which then holds its only reference. When the array's descriptor closes, however the
//! tracer ends, the kernel removes them all from a worker of its own.

use std::ffi::CString;
use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use zerocopy::IntoBytes;

use crate::source::bpf::{perf, sys};

/// The kprobes that are in place.
pub struct Kprobes {
    owner: OwnedFd,
    count: u32,
    /// The kernel's number for kprobe events.
    kind: u32,
}

impl Kprobes {
    /// None yet, and room for `most`.
    pub fn new(most: u32) -> Result<Self> {
        let kind = fs::read_to_string("/sys/bus/event_source/devices/kprobe/type").ok();
        let kind = kind.and_then(|kind| kind.trim().parse().ok()).context("this kernel has no kprobes")?;
        Ok(Self { owner: sys::create_perf_event_array(most)?, count: 0, kind })
    }

    /// Runs `program` at the start or the return of `function`, which may be written `module:function`.
    pub fn attach(&mut self, function: &str, is_on_return: bool, program: BorrowedFd) -> Result<()> {
        let event = perf::open_kprobe(self.kind, &CString::new(function)?, is_on_return)?;
        perf::set_program(&event, program)?;
        sys::update(self.owner.as_fd(), self.count.as_bytes(), event.as_raw_fd().as_bytes(), true)?;
        self.count += 1;
        Ok(())
    }
}
