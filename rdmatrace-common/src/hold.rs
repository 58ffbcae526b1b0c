//! How a thread of a target waits for the tracer, inside a sleepable BPF program and for a limited time.
//!
//! The thread draws a ticket, writes it in a place of [`Holds`], sends it with its record, and waits for as long as
//! the place keeps it. Whoever takes the ticket out ends the hold: the tracer when it has answered, or the thread when
//! it gives up. So the tracer learns from that same step whether the thread waited all along.

use zerocopy::{FromBytes, KnownLayout};

use crate::count::bounded_get;
use crate::word::Word;

/// How often the tracer shows that it runs.
pub const HEARTBEAT_NS: u64 = 50_000_000;
/// A thread gives up after this long without a heartbeat, and none waits again until the next one.
pub const SILENCE_NS: u64 = 500_000_000;
/// It gives up after this long in any case.
pub const LIMIT_NS: u64 = 5_000_000_000;
/// Set in a waiting ticket while the tracer relies on the thread staying where it is.
pub const CLAIMED: u64 = 1 << 63;

/// The bits of a waiting thread's word, besides its id and the low bits of its ticket.
pub mod waiter {
    /// It must not go on spinning, and asks to be put to sleep.
    pub const IN_THE_WAY: u64 = 1 << 63;
    /// It is in a system call that a stop might cut short, and goes on where others are put to sleep.
    pub const MUST_NOT_STOP: u64 = 1 << 62;

    /// The word of thread `tid`, which waits with `ticket`.
    #[inline(always)]
    pub fn new(ticket: u64, tid: u32) -> u64 {
        (ticket << 32 | tid as u64) & !(IN_THE_WAY | MUST_NOT_STOP)
    }
}

const PLACES: usize = 1024;

/// The threads that wait.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Holds {
    /// The time of the latest heartbeat; zero if no thread is to wait.
    pub heartbeat_ns: Word,
    /// The heartbeat after which a thread last found the tracer silent.
    pub silent_after_ns: Word,
    pub last_ticket: Word,
    pub places: [Word; PLACES],
    threads: [Word; PLACES],
}

impl Holds {
    /// The place of `ticket`.
    #[inline(always)]
    pub fn place(&self, ticket: u64) -> Option<&Word> {
        bounded_get(&self.places, ticket as usize % PLACES)
    }

    /// The [`waiter`] word of the thread that drew `ticket`. For a moment it is still that of an earlier ticket.
    #[inline(always)]
    pub fn thread(&self, ticket: u64) -> Option<&Word> {
        bounded_get(&self.threads, ticket as usize % PLACES)
    }
}
