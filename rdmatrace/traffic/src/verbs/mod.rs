//! Owning wrappers over rdma-sys, and the only `unsafe` that touches it.
//!
//! Each object keeps alive what it was made from, so teardown runs in a valid order, and each counts its own calls
//! into the ledger.

mod cm;
mod cq;
mod device;
mod port;
mod post;
mod qp;
mod region;
mod srq;
mod status;

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use rdma_sys as sys;

pub use cm::{CmChannel, CmId};
pub use cq::{Completion, Completions, Cq, Direction, wait};
pub use device::{Device, Selector, promise_one_thread};
pub use port::Address;
pub use post::{Remote, Request};
pub use qp::{Qp, QpShape, Retries};
pub use region::{Region, Rights, Span};
pub use srq::Srq;
pub use status::Status;

/// A C structure of which all zeroes is a value.
///
/// # Safety
/// The type must hold only integers, raw pointers and enumerations that have a zero.
unsafe trait Blank: Sized {
    fn blank() -> Self {
        // SAFETY: the implementor vouches for it.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! blank {
    ($($name:ident),*) => {
        // SAFETY: C programs clear each of these with memset before use.
        $(unsafe impl Blank for sys::$name {})*
    };
}

blank!(ibv_ah_attr, ibv_async_event, ibv_cq_init_attr_ex, ibv_device_attr, ibv_gid_entry, ibv_port_attr);
blank!(ibv_qp_attr, ibv_qp_init_attr_ex, ibv_send_wr, ibv_srq_init_attr, ibv_wc, rdma_conn_param);

/// The outcome of a call that returns 0, an errno, or a negative number with `errno` set.
fn status(call: &'static str, returned: c_int) -> Result<()> {
    match returned {
        0 => Ok(()),
        ..0 => Err(io::Error::last_os_error()).context(call),
        errno => Err(io::Error::from_raw_os_error(errno)).context(call),
    }
}

/// The outcome of a call that returns an object, or null with `errno` set.
fn created<T>(call: &'static str, object: *mut T) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error).context(call)
}

/// Whether an event comes within `timeout`. A signal does not cut the wait short: teardown needs its events.
fn is_readable(fd: BorrowedFd, timeout: Duration) -> Result<bool> {
    loop {
        match ppoll(&mut [PollFd::new(fd, PollFlags::POLLIN)], Some(timeout.into()), None) {
            Err(Errno::EINTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

/// Copies a string of the library's.
///
/// # Safety
/// `string` must point at a live, terminated string.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}
