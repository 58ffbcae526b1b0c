//! The tracer's side of a hold. rdmatrace-common's `hold` has the protocol.
//!
//! A thread spins while it waits. In a kernel without preemption it also keeps its address space locked while it is off
//! its core, and each probe that we place waits for that lock. So threads that wait in a crowd are put to sleep.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{io, thread};

use anyhow::Result;
use rdmatrace_common::hold::{CLAIMED, HEARTBEAT_NS, LIMIT_NS, SILENCE_NS, waiter};
use rdmatrace_common::word::Word;

use super::programs::SharedGlobals;
use crate::source::clock::monotonic_ns;
use crate::source::process::seized::Seized;

/// How often the waiting threads are looked at, while there are any.
const LOOK_NS: u64 = 1_000_000;
/// A thread that was kept off its core for this long is in a crowd.
const STARVED_NS: u64 = 10_000_000;
/// The longest that a thread spins while nobody is answered.
///
/// It delays the removal of any probe on the host, and that can delay the placing of ours.
const SPIN_NS: u64 = 500_000_000;

/// A sleeping thread waits beyond [`LIMIT_NS`] while others are being answered, as when many ranks start, up to this.
const QUEUE_NS: u64 = 20_000_000_000;

/// Lets threads wait for us, for as long as it lives and we are not stopped.
pub struct Holds {
    waiting: Waiting,
    /// Closing them ends its two threads.
    threads: Vec<mpsc::Sender<()>>,
}

/// The threads that spin, and those that sleep.
#[derive(Clone)]
struct Waiting {
    globals: SharedGlobals,
    /// By ticket, each with when it began to wait. The tracer changes no place without this lock.
    sleepers: Arc<Mutex<HashMap<u64, (Seized, u64)>>>,
    /// When the tracer last let a thread go, or until when it is excused from that.
    answered_ns: Arc<AtomicU64>,
    /// Whether the tracer runs but answers nobody. No thread waits then, or each call would cost the limit again.
    is_stuck: Arc<AtomicBool>,
}

/// When each spinning thread was first seen, and its time on a core until then, by ticket.
type Spinners = HashMap<u64, (u64, u64)>;

fn time_on_core_ns(tid: u32) -> Option<u64> {
    Some(procfs::process::Process::new(tid as i32).ok()?.schedstat().ok()?.sum_exec_runtime)
}

impl Waiting {
    fn sleepers(&self) -> MutexGuard<'_, HashMap<u64, (Seized, u64)>> {
        self.sleepers.lock().expect("nothing here panics")
    }

    /// The place of `ticket`, while its thread spins.
    fn place(&self, ticket: u64) -> Option<&Word> {
        self.globals.holds.place(ticket).filter(|place| ticket != 0 && place.get() & !CLAIMED == ticket)
    }

    /// The id of the thread with `ticket`, and its [`waiter`] flags.
    fn waiter(&self, ticket: u64) -> Option<(u32, u64)> {
        let word = self.globals.holds.thread(ticket)?.get();
        let flags = word & (waiter::IN_THE_WAY | waiter::MUST_NOT_STOP);
        (word == waiter::new(ticket, word as u32) | flags).then_some((word as u32, flags))
    }

    fn claim(&self, ticket: u64) -> bool {
        self.place(ticket).is_some_and(|place| {
            place.compare_and_set(ticket, ticket | CLAIMED) || place.get() == ticket | CLAIMED
        })
    }

    /// Ends the spinning, and tells whether that went on until now.
    fn release(&self, ticket: u64) -> bool {
        self.place(ticket).is_some_and(|place| {
            place.compare_and_set(ticket, 0) || place.compare_and_set(ticket | CLAIMED, 0)
        })
    }

    /// Has the thread stop in place of spinning. None if it has given up.
    fn seize(&self, ticket: u64) -> Result<Option<Seized>> {
        let Some((tid, _)) = self.waiter(ticket).filter(|_| self.claim(ticket)) else { return Ok(None) };
        let waiting = self.clone();
        let seized = Seized::new(tid, move || waiting.place(ticket).is_some())?;
        Ok(self.release(ticket).then_some(seized))
    }

    /// Ends the spinning of the thread with `ticket`, by putting it to sleep where that can be done.
    fn put_to_sleep(&self, ticket: u64) -> Option<Seized> {
        let (tid, flags) = self.waiter(ticket)?;
        log::debug!("thread {tid} must stop spinning");
        let seized =
            if flags & waiter::MUST_NOT_STOP == 0 { self.seize(ticket).ok().flatten() } else { None };
        // One that may not sleep, or that a debugger has, must not keep everyone waiting.
        if flags != 0 {
            self.release(ticket);
        }
        seized
    }

    /// The threads that spin now, and how many of them have been kept off their cores since `earlier`.
    fn spinners(&self, earlier: &Spinners, now_ns: u64) -> (Spinners, usize) {
        let (mut spinners, mut starved) = (Spinners::new(), 0);
        let tickets = self.globals.holds.places.iter().map(|place| place.get() & !CLAIMED);
        for ticket in tickets.filter(|ticket| *ticket != 0) {
            let on_core_ns = self.waiter(ticket).and_then(|(tid, _)| time_on_core_ns(tid)).unwrap_or(0);
            let (since_ns, before_ns) = earlier.get(&ticket).copied().unwrap_or((now_ns, on_core_ns));
            spinners.insert(ticket, (since_ns, before_ns));
            starved += usize::from(now_ns - since_ns > on_core_ns.saturating_sub(before_ns) + STARVED_NS);
        }
        (spinners, starved)
    }

    /// Puts a thread to sleep that has spun for long or asks for it; and all, if several are starved or sleep already.
    fn thin_out(&self, earlier: &Spinners) -> Spinners {
        let (now_ns, mut sleepers) = (monotonic_ns(), self.sleepers());
        sleepers.retain(|_, (_, since_ns)| now_ns < *since_ns + QUEUE_NS);
        let (spinners, starved) = self.spinners(earlier, now_ns);
        let (is_crowded, answered_ns) =
            (starved + sleepers.len() > 1, self.answered_ns.load(Ordering::Relaxed));
        let is_due = |ticket: u64, since_ns: u64| {
            let is_in_the_way = self.waiter(ticket).is_some_and(|(_, flags)| flags & waiter::IN_THE_WAY != 0);
            is_crowded || is_in_the_way || now_ns > answered_ns.max(since_ns) + SPIN_NS
        };
        // All at once, because each has to wait for a core among those that still spin.
        thread::scope(|scope| {
            let mut stopping = Vec::new();
            for (&ticket, &(since_ns, _)) in spinners.iter().filter(|(ticket, it)| is_due(**ticket, it.0)) {
                let stop = move || Some((ticket, (self.put_to_sleep(ticket)?, since_ns)));
                stopping.extend(thread::Builder::new().spawn_scoped(scope, stop));
            }
            sleepers.extend(stopping.into_iter().filter_map(|stopped| stopped.join().ok()?));
        });
        spinners
    }

    /// Shows that we run, until `stopped` is closed. It does nothing else, so that nothing can make it late.
    fn beat(&self, stopped: &mpsc::Receiver<()>) {
        while stopped.recv_timeout(Duration::from_nanos(HEARTBEAT_NS)) == Err(RecvTimeoutError::Timeout) {
            let is_stuck = self.is_stuck.load(Ordering::Relaxed);
            self.globals.holds.heartbeat_ns.set(if is_stuck { 0 } else { monotonic_ns() });
        }
        self.globals.holds.heartbeat_ns.set(0);
    }

    /// Looks after the waiting threads, until `stopped` is closed.
    fn watch(&self, stopped: &mpsc::Receiver<()>) {
        let (mut spinners, mut pause_ns) = (Spinners::new(), HEARTBEAT_NS);
        while stopped.recv_timeout(Duration::from_nanos(pause_ns)) == Err(RecvTimeoutError::Timeout) {
            spinners = self.thin_out(&spinners);
            let mut sleepers = self.sleepers();
            let waiting = spinners.values().map(|it| it.0).chain(sleepers.values().map(|it| it.1));
            let (oldest_ns, answered_ns) = (waiting.min(), self.answered_ns.load(Ordering::Relaxed));
            pause_ns = if oldest_ns.is_some() { LOOK_NS } else { HEARTBEAT_NS };
            if oldest_ns.is_some_and(|ns| monotonic_ns() > ns.max(answered_ns) + LIMIT_NS - SILENCE_NS) {
                self.is_stuck.store(true, Ordering::Relaxed);
                sleepers.clear();
            }
        }
        self.sleepers().clear();
    }
}

impl Holds {
    /// No thread waits yet.
    pub fn new(globals: SharedGlobals) -> Self {
        let (sleepers, answered_ns, is_stuck) = Default::default();
        Self { waiting: Waiting { globals, sleepers, answered_ns, is_stuck }, threads: Vec::new() }
    }

    /// From now on threads wait.
    pub fn start(&mut self) -> io::Result<()> {
        self.waiting.globals.holds.heartbeat_ns.set(monotonic_ns());
        for (name, work) in [("heartbeat", Waiting::beat as fn(&_, &_)), ("holds", Waiting::watch)] {
            let (waiting, (stop, stopped)) = (self.waiting.clone(), mpsc::channel());
            thread::Builder::new().name(name.to_owned()).spawn(move || work(&waiting, &stopped))?;
            self.threads.push(stop);
        }
        Ok(())
    }

    /// Lets all go, and holds no more.
    pub fn stop(&mut self) {
        self.threads.clear();
    }

    /// The next answer is going to take a while, which is no sign of trouble.
    pub fn expect_delay(&self) {
        self.waiting.answered_ns.store(monotonic_ns() + LIMIT_NS / 2, Ordering::Relaxed);
    }

    /// Whether the thread with `ticket` has waited until now.
    pub fn is_waiting(&self, ticket: u64) -> bool {
        let sleepers = self.waiting.sleepers();
        sleepers.contains_key(&ticket) || self.waiting.place(ticket).is_some()
    }

    /// Has the thread stay even if it is in somebody's way, and tells whether it still waits.
    pub fn claim(&self, ticket: u64) -> bool {
        let sleepers = self.waiting.sleepers();
        sleepers.contains_key(&ticket) || self.waiting.claim(ticket)
    }

    /// Takes the thread over, stopped. None if it has given up waiting.
    pub fn seize(&self, ticket: u64) -> Result<Option<Seized>> {
        let mut sleepers = self.waiting.sleepers();
        sleepers.remove(&ticket).map_or_else(|| self.waiting.seize(ticket), |(seized, _)| Ok(Some(seized)))
    }

    /// Lets the thread go on.
    pub fn release(&self, ticket: u64) {
        if ticket != 0 {
            let mut sleepers = self.waiting.sleepers();
            sleepers.remove(&ticket);
            self.waiting.release(ticket);
            self.waiting.answered_ns.store(monotonic_ns(), Ordering::Relaxed);
            self.waiting.is_stuck.store(false, Ordering::Relaxed);
        }
    }
}
