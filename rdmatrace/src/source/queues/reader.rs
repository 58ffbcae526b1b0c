//! Reads the queues of one process, at a pace that keeps it cheap.

use std::time::{Duration, Instant};

use super::facts::ProcessFacts;
use super::search::Search;
use super::set::QueueSet;
use crate::source::clock::monotonic_ns;
use crate::source::paced::{Rest, cpu_time};
use crate::source::process::memory::Memory;

/// The usual time between two readings of idle queues, of busy ones, and of busy ones that UCX drives, whose indexes
/// go round within milliseconds. Each comes with how many times its own cost a reading rests at least.
const IDLE: (Duration, u32) = (Duration::from_millis(100), 1000);
const BUSY: (Duration, u32) = (Duration::from_millis(25), 300);
const DIRECT: (Duration, u32) = (Duration::from_millis(1), 25);
/// The same for the looks at what the process has open.
const LOOKS: (Duration, u32) = (Duration::from_millis(100), 1000);
/// How long after its last move a queue of UCX's still counts as busy.
const DIRECT_NS: u64 = 200_000_000;
/// How long the first scan may have a core to itself. After that, and in every later one, a slice rests this many times its cost.
const HURRY: Duration = Duration::from_secs(10);
const REST_PER_SLICE: u32 = 20;

/// See the module.
pub struct Reader {
    pid: u32,
    /// An error says why it cannot be read, unless that is because it has gone.
    memory: Result<Memory, Option<String>>,
    search: Search,
    queues: QueueSet,
    /// Until when its first search is in a hurry; none once that is over.
    hurry: Option<Instant>,
    read_ns: u64,
    /// When the next reading, the next look and the next slice of a scan are due.
    due: [Instant; 3],
    look_rest: Rest,
}

fn open(pid: u32) -> Result<Memory, Option<String>> {
    let opened = Memory::open(pid).map(|mut memory| {
        memory.opens_by_name = true;
        memory
    });
    opened.map_err(|error| {
        (!matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH))).then(|| {
            format!("does not let us read its memory ({error}); run as root, or as its user where ptrace is allowed")
        })
    })
}

/// Runs `job`, and tells when the next is due at that pace. The rests are uneven, so as not to beat with a periodic program.
fn paced((period, rest_per_cost): (Duration, u32), job: impl FnOnce()) -> Instant {
    let before = cpu_time();
    job();
    Instant::now()
        + period.max(cpu_time().saturating_sub(before) * rest_per_cost).mul_f64(0.5 + fastrand::f64())
}

impl Reader {
    /// If the process `is_new`, its queues count from their creation. If `are_calls_seen`, those of the verbs are not sampled.
    pub fn new(pid: u32, is_new: bool, are_calls_seen: bool) -> Self {
        let (now, mut queues) = (Instant::now(), QueueSet::default());
        queues.are_calls_seen = are_calls_seen;
        Self {
            pid,
            memory: open(pid),
            search: Search::new(is_new),
            queues,
            hurry: Some(now + HURRY),
            read_ns: 0,
            due: [now; 3],
            look_rest: Rest::default(),
        }
    }

    /// Whether its first search is still going on.
    pub fn is_searching(&self) -> bool {
        self.memory.is_ok() && self.hurry.is_some()
    }

    /// Does what is due, and tells when more is.
    pub fn step(&mut self) -> Instant {
        if Instant::now() >= self.due[1] || (self.queues.has_met_stranger && self.search.may_scan()) {
            let before = cpu_time();
            self.look();
            self.look_rest.owe(cpu_time().saturating_sub(before) * LOOKS.1);
            self.due[1] = Instant::now() + self.look_rest.left().max(LOOKS.0);
        }
        if let (Ok(memory), true) = (&self.memory, self.search.is_scanning() && Instant::now() >= self.due[2])
        {
            let rest_per_cost =
                if self.hurry.is_some_and(|until| Instant::now() < until) { 0 } else { REST_PER_SLICE };
            self.due[2] =
                paced((Duration::ZERO, rest_per_cost), || self.search.scan_on(memory, &mut self.queues));
            if !self.search.is_scanning() {
                self.due[0] = Instant::now();
            }
        }
        if Instant::now() >= self.due[0] {
            self.read();
        }
        if !self.search.is_behind() {
            self.hurry = None;
        }
        let [reading, look, slice] = self.due;
        let others =
            [(!self.queues.is_empty()).then_some(reading), self.search.is_scanning().then_some(slice)];
        others.into_iter().flatten().fold(look, Instant::min)
    }

    fn look(&mut self) {
        // The pid may be running another program by now.
        if self.memory.as_ref().is_ok_and(Memory::is_gone) {
            self.queues.clear();
            (self.memory, self.search) = (open(self.pid), Search::new(true));
        }
        if let Ok(memory) = &mut self.memory {
            self.search.look(memory, &mut self.queues);
        }
    }

    fn read(&mut self) {
        let Ok(memory) = &self.memory else { return };
        if memory.is_gone() {
            return self.queues.clear();
        }
        let is_direct = monotonic_ns() < self.queues.direct_ns + DIRECT_NS;
        let pace = if is_direct {
            DIRECT
        } else if self.queues.is_busy() {
            BUSY
        } else {
            IDLE
        };
        self.read_ns = monotonic_ns();
        self.due[0] = paced(pace, || self.queues.advance(memory, self.read_ns));
        if self.queues.direct_ns == self.read_ns && !is_direct {
            self.due[0] = Instant::now();
        }
    }

    /// Counts from now on.
    pub fn start_counting(&mut self) {
        self.look();
        self.read();
        self.queues.start_counting();
    }

    /// Reads the queues now, and tells what has changed. If the process `is_over`, they have all gone.
    pub fn facts(&mut self, is_over: bool) -> ProcessFacts {
        if is_over {
            self.queues.clear()
        } else {
            self.read()
        }
        ProcessFacts {
            devices: self.search.devices(),
            is_searching: self.is_searching() && !is_over,
            failure: self
                .memory
                .as_ref()
                .err()
                .and_then(Option::as_ref)
                .or(self.search.failure.as_ref())
                .filter(|_| !is_over)
                .cloned(),
            idle_ns: self
                .queues
                .idle_ns
                .filter(|_| self.memory.is_ok() && self.search.has_all())
                .map(|since_ns| since_ns..self.read_ns),
            layout: self.search.layout,
            ..self.queues.take_facts()
        }
    }
}
