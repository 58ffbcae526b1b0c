//! Asynchronous events. The only one is "last WQE reached", without which UCX never destroys a QP on an SRQ.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

use crate::abi::*;

/// Where a QP's events go.
#[derive(Clone, Copy)]
pub struct Subscription {
    /// The program's descriptor of the device, or of a DEVX event channel.
    pub channel: RawFd,
    /// What the program knows the QP by. Without DEVX, that is the address of its `ibv_qp`.
    pub cookie: u64,
    pub is_devx: bool,
    pub was_sent: bool,
}

impl Subscription {
    /// libibverbs destroys a QP once the program has acknowledged exactly as many events as the driver
    /// reports. The card cannot tell how many were read, so it reports those that were acknowledged.
    pub fn acknowledged(&self) -> u32 {
        if self.was_sent && !self.is_devx {
            // SAFETY: libibverbs frees the `ibv_qp` only after the command that asks this.
            unsafe { (*(self.cookie as *const ibv_qp)).events_completed }
        } else {
            0
        }
    }
}

/// The card's end of each channel. One is closed when the program's descriptor comes to name another.
pub struct Channels(BTreeMap<RawFd, OwnedFd>);

impl Channels {
    /// No channel at all.
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Gives the program's end of a new channel, which is that of `device` if there is one.
    pub fn open(&mut self, device: Option<RawFd>) -> Result<RawFd, Errno> {
        let (mut ends, room) = ([0; 2], 1_i32 << 24);
        // SAFETY: each call gets a value of the size that it expects, and the descriptors are new.
        let ours = unsafe {
            Errno::result(libc::socketpair(
                libc::AF_UNIX,
                libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC,
                0,
                ends.as_mut_ptr(),
            ))?;
            // The usual room holds only a few hundred events, which must do for a program that is not root.
            libc::setsockopt(ends[1], libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, (&raw const room).cast(), 4);
            OwnedFd::from_raw_fd(ends[1])
        };
        self.0.insert(device.unwrap_or(ends[0]), ours);
        Ok(ends[0])
    }

    /// Says, once, that a QP has let go of its SRQ.
    pub fn last_wqe_reached(&self, to: &mut Subscription) {
        let Some(end) = self.0.get(&to.channel).filter(|_| !to.was_sent) else { return };
        let event = ib_uverbs_async_event_desc {
            element: to.cookie,
            event_type: IBV_EVENT_QP_LAST_WQE_REACHED,
            reserved: 0,
        };
        // A DEVX channel gets the cookie alone.
        let bytes = if to.is_devx { size_of::<u64>() } else { size_of_val(&event) };
        // SAFETY: the event is at least that long.
        unsafe {
            libc::send(
                end.as_raw_fd(),
                (&raw const event).cast(),
                bytes,
                libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL,
            )
        };
        to.was_sent = true;
    }
}
