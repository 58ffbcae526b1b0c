//! Keeps a run's threads in step: all set up, all run, all tear down.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::idle::MAX_SLEEP;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Makes the first SIGINT or SIGTERM end the run in good order. A second one kills.
pub fn catch_signals() -> Result<()> {
    extern "C" fn note(_: i32) {
        INTERRUPTED.store(true, Relaxed);
    }
    let action = SigAction::new(
        SigHandler::Handler(note),
        SaFlags::SA_RESETHAND | SaFlags::SA_RESTART,
        SigSet::empty(),
    );
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}

/// Whether a signal has asked the run to end.
pub fn is_interrupted() -> bool {
    INTERRUPTED.load(Relaxed)
}

/// How far a run, or one of its threads, has come.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Phase {
    #[default]
    Setup,
    Traffic,
    Teardown,
}

#[derive(Default)]
struct State {
    phase: Phase,
    seats: usize,
    /// How many threads wait for, or are past, the start of traffic and of teardown.
    ready: usize,
    done: usize,
}

/// The conductor's side.
#[derive(Default)]
pub struct Barrier {
    state: Mutex<State>,
    changed: Condvar,
    stopping: AtomicBool,
    failed: AtomicBool,
}

impl Barrier {
    /// A place for one more thread.
    pub fn participant(&self) -> Participant<'_> {
        self.change(|state| state.seats += 1);
        Participant { barrier: self, reached: Phase::Setup }
    }

    /// Waits until every thread is ready for `phase`, calling `meanwhile` now and then.
    pub fn gather(&self, phase: Phase, mut meanwhile: impl FnMut()) {
        while !self
            .nap_unless(|state| state.seats == if phase == Phase::Traffic { state.ready } else { state.done })
        {
            meanwhile();
        }
    }

    /// Lets the threads into `phase`.
    pub fn begin(&self, phase: Phase) {
        self.change(|state| state.phase = phase);
    }

    /// Waits until `file` exists, or the run is aborted.
    pub fn hold(&self, file: Option<&Path>) {
        while file.is_some_and(|file| !file.exists()) && !self.is_aborted() {
            std::thread::sleep(MAX_SLEEP);
        }
    }

    /// Asks the traffic to wind down.
    pub fn stop(&self) {
        self.stopping.store(true, Relaxed);
    }

    /// Gives up the run.
    pub fn abort(&self) {
        self.failed.store(true, Relaxed);
    }

    /// Whether a signal or a failure has cut the run short.
    pub fn is_aborted(&self) -> bool {
        is_interrupted() || self.failed.load(Relaxed)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    /// True if `condition` holds, or comes to within a short sleep.
    fn nap_unless(&self, condition: impl Fn(&State) -> bool) -> bool {
        let waited = self.changed.wait_timeout_while(self.lock(), MAX_SLEEP, |state| !condition(state));
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }
}

/// One thread's side. Dropped before its work is done, it aborts the run.
pub struct Participant<'a> {
    barrier: &'a Barrier,
    reached: Phase,
}

impl Participant<'_> {
    /// Set-up is over: waits for the start of traffic, calling `meanwhile` now and then.
    pub fn ready(&mut self, meanwhile: impl FnMut() -> Result<()>) -> Result<()> {
        self.enter(Phase::Traffic, meanwhile)
    }

    /// The work is done: waits for the start of teardown, calling `meanwhile` now and then.
    pub fn done(&mut self, meanwhile: impl FnMut() -> Result<()>) -> Result<()> {
        self.enter(Phase::Teardown, meanwhile)
    }

    /// Whether the traffic should wind down.
    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.barrier.stopping.load(Relaxed) || self.is_aborted()
    }

    /// Whether a signal or a failure has cut the run short.
    #[inline]
    pub fn is_aborted(&self) -> bool {
        self.barrier.is_aborted()
    }

    /// Whether all other threads have done their work.
    pub fn is_last(&self) -> bool {
        let state = self.barrier.lock();
        state.done + 1 >= state.seats
    }

    fn enter(&mut self, phase: Phase, mut meanwhile: impl FnMut() -> Result<()>) -> Result<()> {
        self.reach(phase);
        while !self.barrier.nap_unless(|state| state.phase >= phase) {
            meanwhile().inspect_err(|_| self.barrier.abort())?;
        }
        Ok(())
    }

    fn reach(&mut self, phase: Phase) {
        let before = std::mem::replace(&mut self.reached, phase);
        self.barrier.change(|state| {
            state.ready += usize::from(before < Phase::Traffic);
            state.done += usize::from(before < Phase::Teardown && phase == Phase::Teardown);
        });
    }
}

impl Drop for Participant<'_> {
    fn drop(&mut self) {
        if self.reached < Phase::Teardown {
            self.barrier.abort();
            self.reach(Phase::Teardown);
        }
    }
}
