//! The time of posts and polls. Reading it costs as much as several posts, so at high rates only a sample is timed.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// While a thread's signaled posts are this far apart on average, all are timed.
const TIMED_EVERY_NS: u64 = 10_000;
/// A burst may run this far ahead of that rate and still be timed whole.
const BURST_NS: u64 = 4096 * TIMED_EVERY_NS;
/// Beyond that, up to this many go untimed between two that are timed.
const MAX_SKIPPED: u64 = 500;
/// How much lost time a paced thread makes up for at once.
const MAX_CATCH_UP_NS: f64 = 100e6;

/// Nanoseconds of the monotonic clock.
#[inline]
pub fn now_ns() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC)
        .map_or(0, |now| now.tv_sec() as u64 * 1_000_000_000 + now.tv_nsec() as u64)
}

/// Chooses the posts that are timed.
#[derive(Default)]
pub struct Stamper {
    /// When the posts so far would have ended, at the rate that is timed whole.
    paid_ns: u64,
    /// The posts that are to go untimed after the last timed one, and those that have.
    to_skip: u64,
    skipped: u64,
}

impl Stamper {
    /// The time of the next post; 0 if it is not timed.
    #[inline]
    pub fn stamp_ns(&mut self) -> u64 {
        if self.skipped < self.to_skip {
            self.skipped += 1;
            return 0;
        }
        let (now_ns, posts) = (now_ns(), std::mem::take(&mut self.skipped) + 1);
        self.paid_ns = (self.paid_ns.max(now_ns) + posts * TIMED_EVERY_NS).min(now_ns + 2 * BURST_NS);
        // A fixed stride could fall in step with the depth, and always time the same place in the queue.
        self.to_skip = if self.paid_ns > now_ns + BURST_NS { fastrand::u64(..MAX_SKIPPED) } else { 0 };
        now_ns
    }

    /// Has the next post timed, in case the rate has fallen.
    pub fn remind(&mut self) {
        self.to_skip = 0;
    }
}

/// Holds requests to a rate.
pub struct Pace {
    start_ns: u64,
    interval_ns: f64,
    /// When the next request may go, from the start.
    due_ns: f64,
}

impl Pace {
    /// The first request is due now.
    pub fn new(requests_per_second: f64) -> Self {
        Self { start_ns: now_ns(), interval_ns: 1e9 / requests_per_second, due_ns: 0.0 }
    }

    /// Whether a list of `requests` may go now. If so, it is taken to have gone.
    pub fn admit(&mut self, requests: u64) -> bool {
        let elapsed_ns = (now_ns() - self.start_ns) as f64;
        let is_due = self.due_ns <= elapsed_ns;
        if is_due {
            self.due_ns = self.due_ns.max(elapsed_ns - MAX_CATCH_UP_NS) + self.interval_ns * requests as f64;
        }
        is_due
    }

    /// The time until the next request may go.
    pub fn until_due(&self) -> Duration {
        Duration::from_nanos((self.due_ns as u64).saturating_sub(now_ns() - self.start_ns))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_timed_whole_and_a_flood_by_sample() {
        let mut stamper = Stamper::default();
        assert!((0..4000).all(|_| stamper.stamp_ns() != 0));
        stamper.paid_ns = u64::MAX / 2;
        fastrand::seed(1);
        assert!((0..100).any(|_| stamper.stamp_ns() == 0));
        stamper.remind();
        assert_ne!(stamper.stamp_ns(), 0);
    }
}
