//! The time of posts and polls. Reading it costs about as much as a post, so a burst of posts shares readings.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// Posts that may share a reading, as long as that many take less than `BURST_NS`.
const POSTS_PER_READING: u32 = 8;
const BURST_NS: u64 = 800;
/// How much lost time a paced thread makes up for at once.
const MAX_CATCH_UP_NS: f64 = 100e6;

/// Nanoseconds of the monotonic clock.
#[inline]
pub fn now_ns() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC)
        .map_or(0, |now| now.tv_sec() as u64 * 1_000_000_000 + now.tv_nsec() as u64)
}

/// Stamps the posts that follow each other without a poll in between. The first two always have their own reading.
#[derive(Default)]
pub struct Burst {
    reading_ns: u64,
    shares: u32,
}

impl Burst {
    /// The time of the next post.
    #[inline]
    pub fn stamp_ns(&mut self) -> u64 {
        if self.shares == 0 {
            let previous_ns = std::mem::replace(&mut self.reading_ns, now_ns());
            self.shares = if self.reading_ns - previous_ns < BURST_NS { POSTS_PER_READING } else { 1 };
        }
        self.shares -= 1;
        self.reading_ns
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
