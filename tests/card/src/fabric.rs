//! The file through which processes share one card.
//!
//! Record locks do the rest, because the kernel lifts them when a process dies. The one on byte 0 guards
//! the tables, and each member holds the one on the byte with its number for as long as it lives.

use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::path::Path;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use std::{io, mem, ptr};

use nix::errno::Errno;

use crate::queues::{Cq, Qp, Region, Rq};
use crate::table::SharedSlots;

/// What is in the file. Zeroes make an empty fabric.
#[repr(C)]
struct Layout {
    /// The card does nothing while this is the digit 1.
    pause: AtomicU8,
    members: AtomicU32,
    tables: Tables,
}

/// Every member's objects. An address in one is in the process that owns it.
#[repr(C)]
pub struct Tables {
    pub cqs: SharedSlots<Cq>,
    pub rqs: SharedSlots<Rq>,
    pub qps: SharedSlots<Qp>,
    pub regions: SharedSlots<Region>,
}

/// A process on the fabric.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Member {
    pub pid: i32,
    /// Unlike a pid, it is never used again.
    number: u32,
}

/// This process's hold on the file, which lasts until it ends.
#[derive(Clone, Copy)]
pub struct Fabric {
    fd: RawFd,
    pause: &'static AtomicU8,
}

impl Fabric {
    /// Becomes a member, and makes the file if it is the first.
    pub fn join(path: &Path) -> io::Result<(Self, Member, &'static mut Tables)> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.set_len(size_of::<Layout>() as u64)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the mapping is new, of the layout's size, and never unmapped.
        let (pause, members, tables) = unsafe {
            let start = libc::mmap(
                ptr::null_mut(),
                size_of::<Layout>(),
                access,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            );
            let layout = Errno::result(start)?.cast::<Layout>();
            (&(*layout).pause, &(*layout).members, &mut (*layout).tables)
        };
        let member =
            Member { pid: std::process::id() as i32, number: members.fetch_add(1, Ordering::Relaxed) + 1 };
        let fabric = Self { fd: file.into_raw_fd(), pause };
        fabric.record_lock(libc::F_SETLK, libc::F_WRLCK, member.number)?;
        Ok((fabric, member, tables))
    }

    /// Gives the kind of lock that `fcntl` leaves in the request.
    fn record_lock(self, command: i32, kind: i32, byte: u32) -> Result<i32, Errno> {
        // SAFETY: zeroes are a valid `flock`.
        let mut lock =
            libc::flock { l_type: kind as _, l_start: byte.into(), l_len: 1, ..unsafe { mem::zeroed() } };
        loop {
            // SAFETY: each command that is used here takes a `flock`.
            match Errno::result(unsafe { libc::fcntl(self.fd, command, &mut lock) }) {
                Err(Errno::EINTR) => (),
                outcome => return outcome.map(|_| lock.l_type.into()),
            }
        }
    }

    /// Runs `action` while no other member uses the tables.
    pub fn exclusively<T>(self, action: impl FnOnce() -> T) -> T {
        self.record_lock(libc::F_SETLKW, libc::F_WRLCK, 0).expect("the fabric file is open");
        let result = action();
        self.record_lock(libc::F_SETLK, libc::F_UNLCK, 0).expect("the fabric file is open");
        result
    }

    /// Whether another member still runs.
    pub fn is_alive(self, other: Member) -> bool {
        self.record_lock(libc::F_GETLK, libc::F_WRLCK, other.number) == Ok(libc::F_WRLCK)
    }

    /// Whether the card is to leave every request where it is.
    pub fn is_paused(self) -> bool {
        self.pause.load(Ordering::Relaxed) == b'1'
    }
}
