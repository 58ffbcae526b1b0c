//! The tracer's side of a hold. rdmatrace-common's `hold` has the protocol.
//!
//! A thread spins while it waits. In a kernel without preemption it also keeps its address space locked while it is off
//! its core, and each probe that we place waits for that lock. So threads that wait in a crowd are put to sleep.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{io, thread};

use anyhow::Result;
use rdmatrace_common::hold::{CLAIMED, HEARTBEAT_NS, IN_THE_WAY, LIMIT_NS};
use rdmatrace_common::word::Word;

use super::programs::SharedGlobals;
use crate::source::draft::monotonic_ns;
use crate::source::process::seized::Seized;

/// How often the waiting threads are looked at, while there are any.
const LOOK_NS: u64 = 1_000_000;
/// A thread that was kept off its core for this long is in a crowd.
const STARVED_NS: u64 = 10_000_000;
/// The longest that a thread spins while nobody is answered. It delays the removal of any probe on the host, and that can delay the placing of ours.
const SPIN_NS: u64 = 500_000_000;

/// A sleeping thread waits beyond [`LIMIT_NS`] while others are being answered, as when many ranks start, up to this.
const QUEUE_NS: u64 = 20_000_000_000;

/// Lets threads wait for us, for as long as it lives and we are not stopped.
pub struct Holds {
    waiting: Waiting,
    /// Closing it ends the heartbeat.
    heartbeat: Option<mpsc::Sender<()>>,
}

/// The threads that spin, and those that sleep.
#[derive(Clone)]
struct Waiting {
    globals: SharedGlobals,
    /// By ticket, each with when it began to wait. The tracer changes no place without this lock.
    sleepers: Arc<Mutex<HashMap<u64, (Seized, u64)>>>,
    /// When the tracer last let a thread go, or until when it is excused from that.
    answered_ns: Arc<AtomicU64>,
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

    fn tid(&self, ticket: u64) -> u32 {
        self.globals.holds.thread(ticket).map_or(0, |tid| tid.get() as u32)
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
        let seized = self.claim(ticket).then(|| Seized::new(self.tid(ticket))).transpose()?;
        Ok(seized.filter(|_| self.release(ticket)))
    }

    /// Puts a thread to sleep that has spun for long or asks for it; and all, if several were starved since `earlier` or sleep already.
    fn thin_out(&self, earlier: &Spinners) -> Spinners {
        let (now_ns, mut sleepers) = (monotonic_ns(), self.sleepers());
        let answered_ns = self.answered_ns.load(Ordering::Relaxed);
        sleepers.retain(|_, (_, since_ns)| {
            now_ns < (answered_ns.max(*since_ns) + LIMIT_NS).min(*since_ns + QUEUE_NS)
        });
        let (mut spinners, mut crowd) = (Spinners::new(), sleepers.len());
        let tickets = self.globals.holds.places.iter().map(|place| place.get() & !CLAIMED);
        for ticket in tickets.filter(|ticket| *ticket != 0) {
            let on_core_ns = time_on_core_ns(self.tid(ticket)).unwrap_or(0);
            let (since_ns, before_ns) = earlier.get(&ticket).copied().unwrap_or((now_ns, on_core_ns));
            spinners.insert(ticket, (since_ns, before_ns));
            crowd += usize::from(now_ns - since_ns > on_core_ns.saturating_sub(before_ns) + STARVED_NS);
        }
        let is_in_the_way =
            |ticket: u64| self.globals.holds.thread(ticket).is_some_and(|it| it.get() & IN_THE_WAY != 0);
        let due = (spinners.iter()).filter(|(ticket, (since_ns, _))| {
            crowd > 1 || now_ns > answered_ns.max(*since_ns) + SPIN_NS || is_in_the_way(**ticket)
        });
        // All at once, because each has to wait for a core among those that still spin.
        thread::scope(|scope| {
            let seize = |(&ticket, &(since_ns, _)): (&u64, &(u64, u64))| {
                log::debug!("thread {} is put to sleep while it waits", self.tid(ticket));
                let work = move || {
                    // One that a debugger has cannot sleep, and would keep everyone waiting.
                    let seized =
                        self.seize(ticket).inspect_err(|_| _ = is_in_the_way(ticket) && self.release(ticket));
                    Some((ticket, (seized.ok()??, since_ns)))
                };
                thread::Builder::new().spawn_scoped(scope, work).ok()
            };
            let seizing: Vec<_> = due.filter_map(seize).collect();
            sleepers.extend(seizing.into_iter().filter_map(|seizing| seizing.join().ok()?));
        });
        spinners
    }
}

impl Holds {
    /// No thread waits yet.
    pub fn new(globals: SharedGlobals) -> Self {
        Self {
            waiting: Waiting { globals, sleepers: Arc::default(), answered_ns: Arc::default() },
            heartbeat: None,
        }
    }

    /// From now on threads wait.
    pub fn start(&mut self) -> io::Result<()> {
        let (waiting, (heartbeat, stopped)) = (self.waiting.clone(), mpsc::channel());
        waiting.globals.holds.heartbeat_ns.set(monotonic_ns());
        thread::Builder::new().name("heartbeat".to_owned()).spawn(move || {
            let mut spinners = Spinners::new();
            loop {
                let is_calm = spinners.is_empty() && waiting.sleepers().is_empty();
                let pause = Duration::from_nanos(if is_calm { HEARTBEAT_NS } else { LOOK_NS });
                if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
                waiting.globals.holds.heartbeat_ns.set(monotonic_ns());
                spinners = waiting.thin_out(&spinners);
            }
            waiting.globals.holds.heartbeat_ns.set(0);
            waiting.sleepers().clear();
        })?;
        self.heartbeat = Some(heartbeat);
        Ok(())
    }

    /// Lets all go, and holds no more.
    pub fn stop(&mut self) {
        self.heartbeat = None;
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
        let mut sleepers = self.waiting.sleepers();
        if sleepers.remove(&ticket).is_some() || self.waiting.release(ticket) {
            self.waiting.answered_ns.store(monotonic_ns(), Ordering::Relaxed);
        }
    }
}
