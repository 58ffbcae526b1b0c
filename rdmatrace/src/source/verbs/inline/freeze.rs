//! Stops every thread of a process for a moment, in a way that the kernel undoes if we die.

use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

use crate::source::tree;
use crate::source::verbs::process::memory::Memory;

/// How long a thread may take to stop.
const PATIENCE: Duration = Duration::from_secs(5);
/// How often threads that have died are looked for meanwhile.
const REAP_PERIOD: Duration = Duration::from_millis(5);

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

/// Runs `work` with the ids of the threads that share `memory`, while all are stopped.
///
/// If the process `is_seized` by this thread, they stay stopped until the launched tree is next looked after. If not,
/// another thread of ours seizes them, and its end lets them go, with any signal that they were about to get.
pub fn with_all_stopped<T: Send>(
    memory: &mut Memory,
    is_seized: bool,
    work: impl FnOnce(&mut Memory, &[u32]) -> Result<T> + Send,
) -> Result<T> {
    let (pid, (stopping, stopped)) = (memory.pid, mpsc::channel::<()>());
    let run = move || {
        let tids = stop_all(memory, is_seized)?;
        drop(stopping);
        work(memory, &tids)
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, move || reap_threads(pid, &stopped))?;
        if is_seized {
            return run();
        }
        let seizer = thread::Builder::new().spawn_scoped(scope, run)?;
        seizer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Releases the seized threads of `pid` that die, until `stop` is closed.
///
/// An exec waits for that, and holds a lock meanwhile for which PTRACE_SEIZE waits. So it takes a thread of its own.
fn reap_threads(pid: u32, stop: &mpsc::Receiver<()>) {
    while stop.recv_timeout(REAP_PERIOD) == Err(mpsc::RecvTimeoutError::Timeout) {
        let others = threads(pid).into_iter().flatten().filter(|tid| *tid != pid);
        others.filter(|tid| has_exited(pid, *tid)).for_each(|tid| _ = tree::take(tid));
    }
}

fn has_exited(pid: u32, tid: u32) -> bool {
    let stat = procfs::process::Process::new(pid as i32)
        .and_then(|process| process.task_from_tid(tid as i32)?.stat());
    stat.map_or(true, |stat| matches!(stat.state, 'Z' | 'X'))
}

fn stop_all(memory: &Memory, is_seized: bool) -> Result<Vec<u32>> {
    let (pid, mut seen, mut stopped) = (memory.pid, Vec::new(), Vec::new());
    // After an exec, the process's id is that of a thread which we may never have asked to stop.
    // One that we did seize must still be waited for, or its interrupted call would fail.
    let is_ours = |tid: &u32| ptrace::interrupt(Pid::from_raw(*tid as i32)).is_ok();
    let is_over = |tid: &u32| has_exited(pid, *tid) || (memory.is_gone() && !is_ours(tid));
    loop {
        // A thread that was still running may have started another.
        let new: Vec<u32> = threads(pid)?.into_iter().filter(|tid| !seen.contains(tid)).collect();
        if new.is_empty() {
            ensure!(!memory.is_gone(), "has exited or executed another program");
            return Ok(stopped);
        }
        let thread = |tid: &u32| Pid::from_raw(*tid as i32);
        // Our thread of a moment ago may not have let go of it yet.
        let seize = |tid| {
            ptrace::seize(thread(tid), Options::PTRACE_O_TRACESYSGOOD) != Err(Errno::EPERM) || is_over(tid)
        };
        if !is_seized && !new.iter().all(|tid| wait_until(|| seize(tid))) {
            bail!("cannot be stopped with ptrace, as under a debugger");
        }
        new.iter()
            .filter(|tid| ptrace::getregs(thread(tid)).is_err())
            .for_each(|tid| _ = ptrace::interrupt(thread(tid)));
        // Each is seen to as soon as it stops, so that a slow one leaves no other with an interrupted call.
        let mut running = new.clone();
        let all_stopped = wait_until(|| {
            running.retain(|tid| {
                let is_stopped = ptrace::getregs(thread(tid)).is_ok();
                if is_stopped {
                    tree::undo_interruption(*tid);
                    stopped.push(*tid);
                }
                !is_stopped && !is_over(tid)
            });
            running.is_empty()
        });
        ensure!(all_stopped, "has a thread, {}, that is stuck in the kernel", running[0]);
        seen.extend(new);
    }
}
