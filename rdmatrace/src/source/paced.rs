//! Slow reads, on a thread and at a pace of their own, and rates that do not depend on that pace.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, iter, thread};

use nix::time::ClockId;

use super::clock::monotonic_ns;

/// A job rests this many times as long as it took, so that a card's firmware is ours about 3% of the time.
const REST_PER_BUSY: u32 = 32;
/// It rests this many times its processor time, which is 0.2% of a core, unless the user asks for more.
const REST_PER_CPU: u32 = 500;
/// The most readings that are taken in one interval.
const READINGS_PER_INTERVAL: u32 = 16;
/// How long the first and the last frame wait for a reading.
const PATIENCE: Duration = Duration::from_secs(10);
/// Readings that are older than this, and than two intervals, are worth a word.
const STALE: Duration = Duration::from_secs(5);

/// The processor time that this thread has taken.
pub fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

/// How long a recurring job must rest to stay cheap.
#[derive(Debug)]
pub struct Pace {
    shortest: Duration,
    /// The longest rest for the sake of processor time alone.
    patience: Duration,
    /// What the latest runs call for. The least counts, as a run may have waited for a core and not for the card.
    rests: [Option<Duration>; 3],
}

impl Pace {
    /// A pace that rests at least `shortest`, and beyond `patience` only to spare the card.
    pub fn new(shortest: Duration, patience: Duration) -> Self {
        Self { shortest, patience, rests: [None; 3] }
    }

    /// Runs the job once, and notes what it cost.
    pub fn run<T>(&mut self, job: impl FnOnce() -> T) -> T {
        let (begun, cpu_before) = (Instant::now(), cpu_time());
        let value = job();
        self.note(begun.elapsed(), cpu_time().saturating_sub(cpu_before));
        value
    }

    fn note(&mut self, busy: Duration, cpu: Duration) {
        self.rests.rotate_right(1);
        self.rests[0] = Some((busy * REST_PER_BUSY).max((cpu * REST_PER_CPU).min(self.patience)));
    }

    /// The time to leave before the next run.
    pub fn rest(&self) -> Duration {
        match self.rests {
            // One run, with cold caches, says little.
            [Some(only), None, _] => only.min(self.patience),
            rests => rests.into_iter().flatten().min().unwrap_or_default(),
        }
        .max(self.shortest)
    }
}

/// The rest that a job owes. What it did not need counts for later, as a program that is starting calls for a burst.
#[derive(Debug, Default)]
pub struct Rest {
    /// When all of it has been taken.
    over: Option<Instant>,
}

impl Rest {
    /// The most that is saved up.
    const SAVED: Duration = Duration::from_secs(50);

    /// Adds to it.
    pub fn owe(&mut self, rest: Duration) {
        self.over = self.over.max(Some(Instant::now())).map(|over| over + rest);
    }

    /// What must be taken before the job runs again.
    pub fn left(&self) -> Duration {
        self.over.map_or(Duration::ZERO, |over| over.saturating_duration_since(Instant::now() + Self::SAVED))
    }
}

/// A value, with the span of the monotonic clock in which it was read.
#[derive(Debug)]
pub struct Taken<T> {
    pub begun_ns: u64,
    pub ended_ns: u64,
    /// How long the thread rests before the next reading.
    pub rest: Duration,
    pub value: T,
}

/// What a [`Paced`] has read since it was last asked, oldest first.
pub struct Readings<T> {
    pub taken: Vec<Taken<T>>,
    /// Whether the latest reading is so old that the user should be told.
    pub is_stale: bool,
}

/// A thread that takes readings until it has taken the last or this is dropped.
pub struct Paced<T> {
    readings: Receiver<Taken<T>>,
    finish: Sender<()>,
    first: Option<Taken<T>>,
    latest_ns: u64,
    interval: Duration,
}

impl<T: Send + 'static> Paced<T> {
    /// Starts to call `read` about every `period`, and waits for its first value. Its argument is true the last time.
    pub fn start(
        name: &str,
        interval: Duration,
        period: Duration,
        mut read: impl FnMut(bool) -> T + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, readings) = mpsc::sync_channel(2 * READINGS_PER_INTERVAL as usize);
        let (finish, finished) = mpsc::channel();
        let mut pace = Pace::new(period.clamp(interval / READINGS_PER_INTERVAL, interval / 2), interval);
        thread::Builder::new().name(name.to_owned()).spawn(move || {
            let mut last = false;
            loop {
                let begun_ns = monotonic_ns();
                let value = pace.run(|| read(last));
                if sender
                    .send(Taken { begun_ns, ended_ns: monotonic_ns(), rest: pace.rest(), value })
                    .is_err()
                    || last
                {
                    return;
                }
                last = match finished.recv_timeout(pace.rest()) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    answer => answer.is_ok(),
                };
            }
        })?;
        let first = readings.recv_timeout(PATIENCE).ok();
        Ok(Self { readings, finish, first, latest_ns: monotonic_ns(), interval })
    }

    /// The readings since the call before, oldest first. If `last`, they end with one that is taken now.
    pub fn take(&mut self, last: bool) -> Readings<T> {
        let mut taken: Vec<_> = self.first.take().into_iter().chain(self.readings.try_iter()).collect();
        if last && self.finish.send(()).is_ok() {
            taken.extend(iter::from_fn(|| self.readings.recv_timeout(PATIENCE).ok()));
        }
        self.latest_ns = taken.last().map_or(self.latest_ns, |latest| latest.ended_ns);
        let age = Duration::from_nanos(monotonic_ns().saturating_sub(self.latest_ns));
        Readings { taken, is_stale: age > STALE.max(2 * self.interval) }
    }
}

/// The rate of a total, over the time between its own readings rather than between frames.
#[derive(Clone, Copy, Debug, Default)]
pub struct Meter {
    /// The total, and when it was read, where the present span began.
    mark: Option<(u64, u64)>,
    per_s: Option<u64>,
}

impl Meter {
    /// Takes in the latest reading. Over a small part of `interval` a rate would be mostly noise, so it waits for more.
    pub fn rate(&mut self, total: u64, read_ns: u64, interval: Duration) -> Option<u64> {
        let (before, before_ns) = *self.mark.get_or_insert((total, read_ns));
        let span = Duration::from_nanos(read_ns.saturating_sub(before_ns));
        if span >= interval / 4 {
            self.per_s = Some((total.saturating_sub(before) as f64 / span.as_secs_f64()).round() as u64);
            self.mark = Some((total, read_ns));
        }
        self.per_s
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_slow_card_is_left_alone_but_one_slow_run_is_forgiven() {
        let mut pace = Pace::new(SECOND / 4, SECOND);
        let mut rest_after = |busy_ms, cpu_us| {
            pace.note(Duration::from_millis(busy_ms), Duration::from_micros(cpu_us));
            pace.rest().as_millis()
        };
        assert_eq!([rest_after(1, 100), rest_after(500, 100), rest_after(500, 100)], [250; 3]);
        assert_eq!(rest_after(500, 100), 16_000);
        assert_eq!(rest_after(1, 1000), 500);
    }

    #[test]
    fn a_steady_total_has_a_steady_rate_however_its_readings_fall() {
        let mut meter = Meter::default();
        let mut rate_at = |ms: u64| meter.rate(ms * 7, ms * 1_000_000, SECOND);
        assert_eq!(rate_at(0), None);
        assert_eq!([520, 2080, 2080, 2080, 9000, 9001].map(rate_at), [Some(7000); 6]);
    }

    #[test]
    fn a_read_that_hangs_holds_up_no_frame_and_the_last_is_fresh() {
        let (release, released) = mpsc::channel();
        let mut count = 0;
        let read = move |last| {
            count += 1;
            if count == 2 {
                released.recv().unwrap()
            }
            last
        };
        let mut paced = Paced::start("test", SECOND / 100, Duration::ZERO, read).unwrap();
        assert_eq!(paced.take(false).taken.len(), 1);
        assert!(paced.take(false).taken.is_empty());
        release.send(()).unwrap();
        let asked_ns = monotonic_ns();
        let last = paced.take(true).taken.pop().unwrap();
        assert!(last.value && last.begun_ns >= asked_ns);
    }
}
