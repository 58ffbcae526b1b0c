//! What messages hold, where they land, and how `--check` tells that they arrived whole.
//!
//! Every payload is a window on one seeded pattern, so nothing is filled in per message. The pattern has no zero byte
//! and its first bytes count up from 1: a payload's first byte says where its window starts, and in cleared memory
//! its first zero says where it ends.

use anyhow::{Result, bail};

use crate::workload::{Op, Workload};

/// The number of windows. It is prime, so that it falls in step with no queue depth.
pub const WINDOWS: u64 = 251;
const CACHE_LINE_BYTES: usize = 64;

/// The bytes that payloads are cut from.
pub struct Pattern(Vec<u8>);

impl Pattern {
    /// Long enough for each window to hold the workload's longest message.
    pub fn new(workload: &Workload) -> Self {
        let mut bytes = vec![0; Layout::new(workload).pattern_bytes];
        fastrand::Rng::with_seed(workload.seed).fill(&mut bytes);
        bytes.iter_mut().for_each(|byte| *byte = (*byte).max(1));
        bytes.iter_mut().zip(1..=WINDOWS as u8).for_each(|(byte, start)| *byte = start);
        Self(bytes)
    }

    /// All of it.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Checks `payload` against `window`, or the window that it claims to be, and clears it so that it cannot pass again.
    pub fn check(&self, payload: &mut [u8], window: Option<usize>) -> Result<()> {
        let claimed =
            payload.first().map_or(0, |first| usize::from(first.saturating_sub(1)) % WINDOWS as usize);
        let sent = &self.0[window.unwrap_or(claimed)..];
        if !sent.starts_with(payload) {
            let at = payload.iter().zip(sent).take_while(|(found, sent)| found == sent).count();
            bail!("corrupt payload: byte {at} of {} is not what was sent", payload.len());
        }
        payload.fill(0);
        Ok(())
    }

    /// Checks whatever was written to a cleared slot, clears it again, and returns the length.
    pub fn check_slot(&self, slot: &mut [u8]) -> Result<usize> {
        let length = slot.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        self.check(&mut slot[..length], None).map(|()| length)
    }
}

/// Sizes and offsets in a connection's memory. A responder's region is the word that atomics add to, the pattern for
/// reads, and the slots for writes. A requester's has only slots, for what it fetches.
#[derive(Clone, Copy)]
pub struct Layout {
    pub pattern_bytes: usize,
    pub slot_bytes: usize,
    /// Under `--check` each request in flight has a slot of its own. Otherwise they share one.
    pub slots: usize,
    pub writes_at: usize,
    pub responder_bytes: usize,
}

impl Layout {
    pub const ATOMIC_AT: usize = 0;
    pub const READS_AT: usize = CACHE_LINE_BYTES;

    /// That of a workload.
    pub fn new(workload: &Workload) -> Self {
        let slot_bytes = (workload.max_bytes() as usize).next_multiple_of(CACHE_LINE_BYTES);
        let pattern_bytes = slot_bytes + (WINDOWS as usize).next_multiple_of(CACHE_LINE_BYTES);
        let slots = if workload.check { workload.depth as usize } else { 1 };
        let writes_at = Self::READS_AT + if workload.uses(|op| op == Op::Read) { pattern_bytes } else { 0 };
        let responder_bytes = writes_at + if workload.uses(Op::is_write) { slots * slot_bytes } else { 0 };
        Self { pattern_bytes, slot_bytes, slots, writes_at, responder_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::Api;

    #[test]
    fn any_changed_byte_is_caught_and_nothing_passes_twice() {
        let pattern = Pattern::new(&Workload::plain(Op::Send, 1000, Api::Classic));
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..2000 {
            let (window, length) = (rng.usize(..WINDOWS as usize), rng.usize(2..=1000));
            let mut slot = pattern.bytes()[window..][..length].to_vec();
            let mut damaged = slot.clone();
            damaged[rng.usize(..length)] ^= rng.u8(1..);
            assert!(pattern.check(&mut damaged.clone(), Some(window)).is_err());
            assert!(pattern.check(&mut slot.clone(), Some((window + 1) % WINDOWS as usize)).is_err());
            assert_ne!(pattern.check_slot(&mut damaged).ok(), Some(length));

            slot.resize(1024, 0);
            assert_eq!(pattern.check_slot(&mut slot).unwrap(), length);
            assert!(pattern.check(&mut slot[..length], None).is_err());
        }
    }
}
