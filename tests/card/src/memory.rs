//! The memory of this process, or of another on the fabric.

use std::ptr;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use nix::errno::Errno;

/// A stretch of some process's memory.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: u64,
    pub bytes: u32,
}

impl Span {
    /// Where `buffer` is, for the kernel to read or write.
    pub fn of(buffer: &mut [u8]) -> Self {
        Self { start: buffer.as_mut_ptr() as u64, bytes: buffer.len() as u32 }
    }
}

/// Which way a copy goes.
#[derive(Clone, Copy)]
pub enum Direction {
    /// To the other process.
    Out,
    /// From it.
    In,
}

/// Copies between our memory and that of `pid`, which may be us. A bad address is an error and not a crash.
pub fn copy(direction: Direction, ours: &[Span], pid: i32, theirs: &[Span]) -> Result<(), Errno> {
    let bytes: isize = ours.iter().map(|span| span.bytes as isize).sum();
    let as_vector = |span: &Span| libc::iovec { iov_base: span.start as _, iov_len: span.bytes as usize };
    let [ours, theirs] = [ours, theirs].map(|spans| spans.iter().map(as_vector).collect::<Vec<_>>());
    let call = match direction {
        Direction::Out => libc::process_vm_writev,
        Direction::In => libc::process_vm_readv,
    };
    // SAFETY: the kernel checks the addresses, which the programs have lent to the card.
    let copied = unsafe { call(pid, ours.as_ptr(), ours.len() as _, theirs.as_ptr(), theirs.len() as _, 0) };
    if Errno::result(copied)? == bytes { Ok(()) } else { Err(Errno::EFAULT) }
}

/// Where a queue's ring and doorbell record are. A queue leaves the card before its program frees them.
#[derive(Clone, Copy)]
pub enum Memory {
    /// In this process, where reaching them takes no system call.
    Ours,
    /// In the process with this pid. Should it die, reads give zeroes and writes are lost.
    Of(i32),
}

impl Memory {
    /// Fills `buffer` from a ring.
    pub fn read(self, start: u64, buffer: &mut [u8]) {
        match self {
            // SAFETY: the ring outlives its queue.
            Self::Ours => unsafe { ptr::copy(start as *const u8, buffer.as_mut_ptr(), buffer.len()) },
            Self::Of(pid) => {
                let ours = Span::of(buffer);
                if copy(Direction::In, &[ours], pid, &[Span { start, ..ours }]).is_err() {
                    buffer.fill(0);
                }
            }
        }
    }

    /// A big-endian counter of a doorbell record, which the program advances.
    #[inline]
    pub fn counter(self, address: u64) -> u32 {
        if let Self::Ours = self {
            // SAFETY: the record outlives its queue.
            return u32::from_be(unsafe { AtomicU32::from_ptr(address as _) }.load(Ordering::Acquire));
        }
        let mut bytes = [0; 4];
        self.read(address, &mut bytes);
        u32::from_be_bytes(bytes)
    }

    /// Writes an entry of a CQ. Its last byte hands it to the program, and so is written last.
    #[inline]
    pub fn publish(self, start: u64, entry: [u64; 8]) {
        let [body @ .., last] = entry;
        match self {
            // SAFETY: the ring outlives its queue, and the program leaves the entry alone until it is handed over.
            Self::Ours => unsafe {
                (start as *mut [u64; 7]).write(body);
                AtomicU64::from_ptr((start + 56) as _).store(last, Ordering::Release);
            },
            Self::Of(pid) => publish_to(pid, start, entry),
        }
    }
}

/// The kernel copies in no promised order, so the last byte has a call of its own.
#[inline(never)]
fn publish_to(pid: i32, start: u64, entry: [u64; 8]) {
    let mut entry = entry.map(u64::to_ne_bytes);
    for (offset, bytes) in [(0, 63), (63, 1)] {
        let ours = Span::of(&mut entry.as_flattened_mut()[offset..][..bytes]);
        _ = copy(Direction::Out, &[ours], pid, &[Span { start: start + offset as u64, ..ours }]);
    }
}
