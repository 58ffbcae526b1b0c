//! Reads the *slots*, in which the probes or the wrappers count each QP, SRQ and CQ, into the listed objects.

mod activity;
pub mod read;
pub mod seed;
#[cfg(test)]
mod tests;
pub mod unknowns;

use crate::model::{Counter, EvdCounter};

/// A CQ's counters of polls, which its data path counts.
pub const POLL_COUNTERS: &[EvdCounter] = EvdCounter::ALL.split_at(EvdCounter::Waits as usize).0;
/// Its counters of waits for an event, which the probes count whatever its data path is.
pub const WAIT_COUNTERS: &[EvdCounter] =
    EvdCounter::ALL.split_at(EvdCounter::Unpolled as usize).0.split_at(EvdCounter::Waits as usize).1;
/// Both of those.
pub const CALL_COUNTERS: &[EvdCounter] = EvdCounter::ALL.split_at(EvdCounter::Unpolled as usize).0;
