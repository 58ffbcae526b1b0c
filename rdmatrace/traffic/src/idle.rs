//! What a thread does when a turn of its loop found nothing to do.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::Result;

use crate::verbs::{self, Cq};

/// The longest sleep, which bounds how late a thread sees that it should stop.
pub const MAX_SLEEP: Duration = Duration::from_millis(20);
/// Empty turns after which a thread that polls flat out lets others run, a software device among them.
const TURNS_PER_YIELD: u32 = 1024;
/// Empty turns after which a frugal thread starts to nap between polls.
const TURNS_BEFORE_NAPS: u32 = 256;
/// Each nap is this much longer than the last, so that it adds a small part to the wait so far.
const NAP_STEP: Duration = Duration::from_micros(10);
const MAX_NAP: Duration = Duration::from_millis(2);

/// Spins, naps or sleeps on completion events.
pub struct Idler {
    events: bool,
    is_frugal: bool,
    empty_turns: u32,
}

impl Idler {
    /// With `events` it never spins. If `is_frugal` it spins briefly; otherwise for as long as it takes.
    pub fn new(events: bool, is_frugal: bool) -> Self {
        Self { events, is_frugal, empty_turns: 0 }
    }

    /// The last turn did something.
    #[inline]
    pub fn reset(&mut self) {
        self.empty_turns = 0;
    }

    /// Passes at most `limit`. `expecting` says whether a completion is due. True if it gave up the processor, so
    /// that time may have passed.
    #[inline]
    pub fn rest(
        &mut self,
        cqs: [Option<&Cq>; 2],
        socket: Option<BorrowedFd>,
        expecting: bool,
        limit: Duration,
    ) -> Result<bool> {
        self.empty_turns = self.empty_turns.wrapping_add(1);
        let sleep = if self.events {
            let mut newly_armed = false;
            for cq in cqs.into_iter().flatten() {
                newly_armed |= cq.arm()?;
            }
            if newly_armed {
                return Ok(false);
            }
            MAX_SLEEP
        } else if !expecting {
            MAX_SLEEP
        } else if self.is_frugal && self.empty_turns > TURNS_BEFORE_NAPS {
            MAX_NAP.min(NAP_STEP * (self.empty_turns - TURNS_BEFORE_NAPS))
        } else {
            let yields = self.empty_turns.is_multiple_of(TURNS_PER_YIELD);
            if yields {
                std::thread::yield_now();
            }
            return Ok(yields);
        };
        verbs::wait(cqs, socket, sleep.min(limit)).map(|()| true)
    }
}
