//! Stops every thread of a process for a moment, in a way that the kernel undoes if we die.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, bail};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

use crate::source::tree;

/// How long a thread may take to stop.
const PATIENCE: Duration = Duration::from_secs(5);

/// The ids of the threads of process `pid`.
pub fn threads(pid: u32) -> Result<Vec<u32>> {
    let entries = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

/// Calls `is_done` until it is true, for a limited time. Tells whether it came true.
pub fn wait_until(mut is_done: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !is_done() {
        if began.elapsed() > PATIENCE {
            return false;
        }
        thread::sleep((began.elapsed() / 4).max(Duration::from_micros(10)));
    }
    true
}

/// Runs `work` with the ids of the threads of `pid`, while all are stopped.
///
/// If the process `is_seized` by this thread, they stay stopped until the launched tree is next looked after. If not,
/// another thread of ours seizes them, and its end lets them go, with any signal that they were about to get.
pub fn with_all_stopped<T: Send>(
    pid: u32,
    is_seized: bool,
    work: impl FnOnce(&[u32]) -> Result<T> + Send,
) -> Result<T> {
    let run = || work(&stop_all(pid, is_seized)?);
    if is_seized {
        return run();
    }
    thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn has_exited(pid: u32, tid: u32) -> bool {
    let stat = procfs::process::Process::new(pid as i32)
        .and_then(|process| process.task_from_tid(tid as i32)?.stat());
    stat.map_or(true, |stat| matches!(stat.state, 'Z' | 'X'))
}

fn stop_all(pid: u32, is_seized: bool) -> Result<Vec<u32>> {
    let (mut seen, mut stopped) = (Vec::new(), Vec::new());
    loop {
        // A thread that was still running may have started another.
        let new: Vec<u32> = threads(pid)?.into_iter().filter(|tid| !seen.contains(tid)).collect();
        if new.is_empty() {
            return Ok(stopped);
        }
        let thread = |tid: &u32| Pid::from_raw(*tid as i32);
        // Our thread of a moment ago may not have let go of it yet.
        let seize = |tid| {
            ptrace::seize(thread(tid), Options::PTRACE_O_TRACESYSGOOD) != Err(Errno::EPERM)
                || has_exited(pid, *tid)
        };
        if !is_seized && !new.iter().all(|tid| wait_until(|| seize(tid))) {
            bail!("cannot be stopped with ptrace, as under a debugger");
        }
        new.iter()
            .filter(|tid| ptrace::getregs(thread(tid)).is_err())
            .for_each(|tid| _ = ptrace::interrupt(thread(tid)));
        for tid in &new {
            if !wait_until(|| ptrace::getregs(thread(tid)).is_ok() || has_exited(pid, *tid)) {
                bail!("has a thread, {tid}, that is stuck in the kernel");
            }
            tree::undo_interruption(*tid);
            stopped.extend(ptrace::getregs(thread(tid)).is_ok().then_some(*tid));
        }
        seen.extend(new);
    }
}
