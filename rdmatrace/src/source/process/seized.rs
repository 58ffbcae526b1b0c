//! A thread that is stopped with ptrace as it leaves one of our probes.
//!
//! Stopping it there cuts no system call short, and touches no other thread. It goes on as it was when we let go or die.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use nix::unistd::Pid;
use rdmatrace_common::hold::SILENCE_NS;

/// Why a thread cannot be seized. It goes after "process N".
pub const DEBUGGED: &str = "is under a debugger or another tracer, and the inline engine needs ptrace";

type Request = Box<dyn FnOnce() + Send>;

/// Continues the tracer if it is stopped while the result lives, because a thread that depends on it would stand still.
pub fn stay_awake() -> nix::Result<Timer> {
    let event = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGCONT, si_value: 0 });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event)?;
    timer
        .set(Expiration::Interval(Duration::from_nanos(SILENCE_NS / 2).into()), TimerSetTimeFlags::empty())?;
    Ok(timer)
}

/// See the module. Dropping it lets the thread go.
pub struct Seized {
    pub tid: Pid,
    /// To the thread of ours that is its ptracer. The end of that lets it go, whatever state it is in.
    requests: mpsc::Sender<Request>,
}

impl Seized {
    /// Has thread `tid` stop before it runs another instruction of its own, if it `is_still_in_probe` at the last moment.
    /// The error goes after "process N".
    pub fn new(tid: u32, is_still_in_probe: impl FnOnce() -> bool + Send + 'static) -> Result<Self> {
        let (tid, (requests, received)) = (Pid::from_raw(tid as i32), mpsc::channel::<Request>());
        thread::Builder::new().name("ptracer".to_owned()).spawn(move || {
            let _awake = stay_awake();
            received.into_iter().for_each(|request| request());
            let _ = ptrace::detach(tid, None);
        })?;
        let seized = Self { tid, requests };
        let stop = |tid: Pid| {
            ptrace::seize(tid, Options::PTRACE_O_TRACESYSGOOD)?;
            if is_still_in_probe() { ptrace::interrupt(tid) } else { Ok(()) }
        };
        match seized.ask(stop) {
            Err(Errno::EPERM) => {
                bail!(DEBUGGED)
            }
            result => Ok(result.map(|()| seized)?),
        }
    }

    /// Runs `request`, which may use ptrace on the thread.
    pub fn ask<T: Send + 'static>(&self, request: impl FnOnce(Pid) -> T + Send + 'static) -> T {
        let (tid, (answer, answered)) = (self.tid, mpsc::channel());
        let _ = self.requests.send(Box::new(move || _ = answer.send(request(tid))));
        answered.recv().expect("a request does not panic")
    }
}
