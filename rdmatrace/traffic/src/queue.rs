//! A connection's send queue as we know it: how many requests may go next, and which are still outstanding.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::clock::{Pace, Stamper};
use crate::workload::{Op, Workload};

/// A request that has not been retired. Of constant requests, only the signaled ones are noted.
#[derive(Clone, Copy)]
pub struct Pending {
    pub op: Op,
    pub bytes: u32,
    /// The bytes of all requests up to and including this one.
    pub running_bytes: u64,
    /// 0 if it is not timed.
    pub posted_ns: u64,
}

/// Requests are numbered from 0.
pub struct Queue {
    /// Indexed by request number, modulo a power of two.
    pending: Box<[Pending]>,
    signal_every: u64,
    pub posted: u64,
    pub retired: u64,
    /// `posted`, as it was after the last signaled request.
    pub signaled: u64,
    /// Nothing is posted beyond this many, and the last of them is signaled.
    pub pause_at: u64,
}

impl Queue {
    /// An empty queue that is paused at its start.
    pub fn new(workload: &Workload) -> Self {
        let vacant = Pending { op: Op::Send, bytes: 0, running_bytes: 0, posted_ns: 0 };
        let pending = vec![vacant; workload.depth.next_power_of_two() as usize].into();
        Self {
            pending,
            signal_every: workload.signal_every.into(),
            posted: 0,
            retired: 0,
            signaled: 0,
            pause_at: 0,
        }
    }

    /// How many requests the next list would have; 0 if it must wait.
    #[inline]
    pub fn next_list(&self, workload: &Workload) -> u64 {
        let wanted = u64::from(workload.list).min(self.pause_at - self.posted);
        let room = u64::from(workload.depth) - (self.posted - self.retired);
        if wanted <= room {
            wanted
        } else if self.signaled > self.retired {
            0
        } else {
            // No completion is coming to make room. A shorter list reaches the next signaled request.
            room
        }
    }

    /// The numbers of the next list, which is taken to be posted, and the stamp for a signaled request in it.
    /// None if there is no room, or `pace` holds it back.
    #[inline(always)]
    pub fn admit(
        &mut self,
        workload: &Workload,
        stamper: &mut Stamper,
        pace: &mut Option<Pace>,
    ) -> Option<(Range<u64>, u64)> {
        let length = self.next_list(workload);
        if length == 0 || pace.as_mut().is_some_and(|pace| !pace.admit(length)) {
            return None;
        }
        let numbers = self.posted..self.posted + length;
        self.posted = numbers.end;
        Some((numbers, if self.posted >= self.due() { stamper.stamp_ns() } else { 0 }))
    }

    /// The number of the next request that is to be signaled, if that is before `end`. It is taken to be posted.
    #[inline]
    pub fn signal_before(&mut self, end: u64) -> Option<u64> {
        let due = self.due();
        (self.signaled < due && due <= end).then(|| {
            self.signaled = due;
            due - 1
        })
    }

    /// What `posted` will be after the next signaled request.
    #[inline]
    fn due(&self) -> u64 {
        self.pause_at.min(self.signaled + self.signal_every)
    }

    /// The number of the outstanding request whose `wr_id` is `id`, which ends in the low half of that, and the request.
    #[inline]
    pub fn find(&mut self, id: u64) -> Result<(u64, Pending)> {
        let number = self.retired + u64::from((id as u32).wrapping_sub(self.retired as u32));
        ensure!(number < self.posted, "a completion names wr_id {id:#x}, which is not outstanding");
        Ok((number, *self.pending(number)))
    }

    /// The place of request `number`.
    #[inline]
    pub fn pending(&mut self, number: u64) -> &mut Pending {
        &mut self.pending[number as usize & (self.pending.len() - 1)]
    }
}
