//! Borrows a thread that waits in one of our probes, to have it run a little code of ours.
//!
//! Whatever it is sent through ends by putting back its signal mask and going on by itself, so nothing has to be undone
//! if we die.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use libc::user_regs_struct;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::source::arch::stub::Saved;
use crate::source::process::seized::Seized;
use crate::source::uprobes::holds::Holds;

/// How long a thread may take to get to its next stop.
const PATIENCE: Duration = Duration::from_secs(5);
const PTRACE_GETSIGMASK: libc::c_uint = 0x420a;
const PTRACE_SETSIGMASK: libc::c_uint = 0x420b;
/// How a stop at a system call shows. Unlike a plain SIGTRAP, it is no signal that our death could deliver.
const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;

/// A stopped thread. Dropping it lets that go on.
pub struct Borrowed {
    pub seized: Seized,
    pub saved: Saved,
}

/// Waits for thread `tid` to stop, and returns its registers. `waitpid` could take a launched command's exit status.
fn next_stop(tid: Pid) -> Result<user_regs_struct> {
    let began = Instant::now();
    loop {
        if let Ok(registers) = ptrace::getregs(tid) {
            return Ok(registers);
        }
        let is_alive = std::fs::read_link(format!("/proc/{tid}/exe")).is_ok();
        ensure!(is_alive && began.elapsed() < PATIENCE, "has a thread, {tid}, that does not stop");
        thread::sleep((began.elapsed() / 4).max(Duration::from_micros(10)));
    }
}

impl Borrowed {
    /// Takes the thread that waits with `ticket`. None if it has given up waiting.
    pub fn take(holds: &Holds, ticket: u64) -> Result<Option<Self>> {
        let Some(seized) = holds.seize(ticket)? else { return Ok(None) };
        let saved = seized.ask(|tid| {
            let mut saved = Saved { registers: next_stop(tid)?, signal_mask: 0 };
            // SAFETY: the size is that of the mask.
            Errno::result(unsafe {
                libc::ptrace(PTRACE_GETSIGMASK, tid, size_of::<u64>(), &raw mut saved.signal_mask)
            })?;
            anyhow::Ok(saved)
        })?;
        Ok(Some(Self { seized, saved }))
    }

    /// Lets the thread go on with `registers`.
    pub fn resume(self, registers: user_regs_struct) -> Result<()> {
        Ok(self.seized.ask(move |tid| ptrace::setregs(tid, registers))?)
    }

    /// Has the thread go on with `registers`, and all signals blocked, until it has set its signal mask again. Returns
    /// its registers then. After a fault it starts again, so the code must skip what it has tried.
    pub fn run(&self, registers: user_regs_struct) -> Result<user_regs_struct> {
        self.seized.ask(move |tid| run(tid, registers))
    }
}

fn run(tid: Pid, registers: user_regs_struct) -> Result<user_regs_struct> {
    let registers = user_regs_struct { orig_rax: u64::MAX, ..registers };
    ptrace::setregs(tid, registers)?;
    // The kernel would reset the program's handler of a fault that is blocked.
    let mask = !(1_u64 << (libc::SIGSEGV - 1));
    // SAFETY: the size is that of the mask.
    Errno::result(unsafe { libc::ptrace(PTRACE_SETSIGMASK, tid, size_of_val(&mask), &raw const mask) })?;
    let mut signal = None;
    loop {
        ptrace::syscall(tid, signal.take())?;
        let now = next_stop(tid)?;
        let stop = ptrace::getsiginfo(tid).context("has gone")?;
        // On the way into a call, rax holds -ENOSYS.
        let is_done = now.orig_rax == libc::SYS_rt_sigprocmask as u64 && now.rax == 0;
        match stop.si_code {
            SYSCALL_STOP if is_done => return Ok(now),
            code if code == SYSCALL_STOP || code >> 8 == libc::PTRACE_EVENT_STOP => {}
            1.. if stop.si_signo == libc::SIGSEGV && now.rip != registers.rip => {
                ptrace::setregs(tid, registers)?
            }
            _ => signal = Signal::try_from(stop.si_signo).ok(),
        }
    }
}
