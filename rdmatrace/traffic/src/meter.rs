//! Bandwidth, message rate and latency, printed as the run goes.

use std::fmt;
use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Prints a line. A reader that has gone away is no reason to stop the traffic or lose the ledger.
pub fn say(line: impl fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// Completed work.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub messages: u64,
    bytes: u64,
    /// Unreliable messages that never arrived.
    pub lost: u64,
    timed: u64,
    total_ns: u128,
    max_ns: u64,
    /// When the meter was last given messages.
    latest: Option<Instant>,
}

impl Tally {
    /// Adds messages, and the bytes of them all.
    #[inline]
    pub fn add(&mut self, messages: u64, bytes: u64) {
        self.messages += messages;
        self.bytes += bytes;
    }

    /// Adds one request's time from post to poll.
    #[inline]
    pub fn time(&mut self, elapsed_ns: u64) {
        self.timed += 1;
        self.total_ns += u128::from(elapsed_ns);
        self.max_ns = self.max_ns.max(elapsed_ns);
    }

    fn merge(&mut self, other: &Self) {
        self.add(other.messages, other.bytes);
        self.lost += other.lost;
        self.latest = self.latest.max(other.latest);
        self.timed += other.timed;
        self.total_ns += other.total_ns;
        self.max_ns = self.max_ns.max(other.max_ns);
    }

    fn rates(&self, over: Duration) -> String {
        let seconds = over.as_secs_f64().max(1e-9);
        let bits_per_s = self.bytes as f64 * 8.0 / seconds;
        let (scale, unit) = if bits_per_s < 1e9 { (1e6, "Mb/s") } else { (1e9, "Gb/s") };
        let mut line =
            format!("{:8.2} {unit} {:10.0} msg/s", bits_per_s / scale, self.messages as f64 / seconds);
        if let Some(mean_ns) = self.total_ns.checked_div(self.timed.into()) {
            let [mean, max] = [mean_ns as u64, self.max_ns].map(Duration::from_nanos);
            line += &format!("   latency mean {mean:.1?}, max {max:.1?}");
        }
        line
    }
}

/// Where threads leave their tallies.
#[derive(Default)]
pub struct Meter(Mutex<Tally>);

impl Meter {
    /// Moves a thread's tally here.
    pub fn add(&self, tally: &mut Tally) {
        if tally.messages + tally.lost > 0 {
            tally.latest = (tally.messages > 0).then(Instant::now);
            self.lock().merge(&std::mem::take(tally));
        }
    }

    fn lock(&self) -> MutexGuard<'_, Tally> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Prints a meter's readings.
pub struct Display<'a> {
    meter: &'a Meter,
    interval: Duration,
    start: Instant,
    printed: Instant,
    total: Tally,
}

impl<'a> Display<'a> {
    /// Starts the clock.
    pub fn new(meter: &'a Meter, interval: Duration) -> Self {
        let start = Instant::now();
        Self { meter, interval, start, printed: start, total: Tally::default() }
    }

    /// Prints a line, if one is due.
    pub fn tick(&mut self) {
        let now = Instant::now();
        if now - self.printed >= self.interval {
            let rates = self.take().rates(now - self.printed);
            say(format_args!("{:7.1}s {rates}", (now - self.start).as_secs_f64()));
            self.printed = now;
        }
    }

    /// Prints the whole run's line.
    pub fn finish(mut self) {
        self.take();
        let elapsed = self.total.latest.unwrap_or_else(Instant::now) - self.start;
        let Tally { messages, bytes, lost, .. } = self.total;
        let lost = if lost > 0 { format!(", {lost} lost") } else { String::new() };
        say(format_args!(
            "   total {}   ({messages} messages, {bytes} bytes{lost} in {elapsed:.2?})",
            self.total.rates(elapsed)
        ));
    }

    fn take(&mut self) -> Tally {
        let tally = std::mem::take(&mut *self.meter.lock());
        self.total.merge(&tally);
        tally
    }
}
