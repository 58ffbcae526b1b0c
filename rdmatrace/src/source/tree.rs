//! Follows the processes of a launched command, and holds a thread of theirs while a probe goes in.
//!
//! A traced thread waits in a ptrace stop, which the kernel ends if we die. SIGSTOP would leave the job stopped.

use std::io;

use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use procfs::process::Process;

/// What a system call returns inside the kernel to be restarted unless a signal handler runs.
const RESTART_UNLESS_HANDLED: i64 = -514;
/// How a stop at a system call shows. Unlike a plain SIGTRAP, it is no signal that our death could deliver.
const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;
const IGNORED_BY_DEFAULT: [i32; 4] = [libc::SIGCHLD, libc::SIGURG, libc::SIGWINCH, libc::SIGCONT];

/// Something that happened to a thread of the tree. Unless it has exited, it waits for [`resume`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// With the status that a shell would give.
    Exited(u8),
    /// This thread has made the given thread or process, or is itself new, or has stopped because we asked.
    Born(u32),
    /// `from_a_thread` if it was not the process's main thread that did.
    Executed { from_a_thread: bool },
    /// It is about to get this signal.
    Signal(i32),
    /// Job control has stopped it.
    Stopped,
}

/// Traces the process `pid`, and all that it starts.
pub fn seize(pid: u32) -> nix::Result<()> {
    let births = Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK | Options::PTRACE_O_TRACECLONE;
    ptrace::seize(
        Pid::from_raw(pid as i32),
        births | Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD,
    )
}

/// The thread that has the next change, which stays to be taken. It fails when we have no child left.
///
/// nix's wrappers are of no use here, because they fail on real-time signals.
pub fn peek() -> io::Result<Option<u32>> {
    // SAFETY: a `siginfo_t` is integers, and its pid stays zero if nothing is waiting.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        Errno::result(libc::waitid(
            libc::P_ALL,
            0,
            &mut info,
            libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL,
        ))?;
        Ok(Some(info.si_pid() as u32).filter(|tid| *tid != 0))
    }
}

/// Takes the change of thread `tid`, if it has one.
pub fn take(tid: u32) -> Option<Change> {
    let mut status = 0;
    // SAFETY: the pointer is to an integer.
    if unsafe { libc::waitpid(tid as i32, &mut status, libc::WNOHANG | libc::__WALL) } <= 0 {
        return None;
    }
    let message = || ptrace::getevent(Pid::from_raw(tid as i32)).map_or(tid, |message| message as u32);
    let change = match (status >> 16, libc::WSTOPSIG(status)) {
        _ if libc::WIFEXITED(status) => Change::Exited(libc::WEXITSTATUS(status) as u8),
        _ if libc::WIFSIGNALED(status) => Change::Exited(128 + libc::WTERMSIG(status) as u8),
        (0, SYSCALL_STOP) => Change::Born(tid),
        (0, signal) => Change::Signal(signal),
        (libc::PTRACE_EVENT_EXEC, _) => Change::Executed { from_a_thread: message() != tid },
        (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Change::Born(tid),
        (libc::PTRACE_EVENT_STOP, _) => Change::Stopped,
        _ => Change::Born(message()),
    };
    Some(change)
}

/// The signal that the stopped thread `tid` is about to get, and its code; for any other stop, SIGTRAP.
fn stop_reason(tid: u32) -> Option<(i32, i32)> {
    ptrace::getsiginfo(Pid::from_raw(tid as i32)).ok().map(|info| (info.si_signo, info.si_code))
}

/// Whether thread `tid` has stopped for a SIGURG from the kernel, as the probes' is, rather than from a program.
pub fn has_kernels_sigurg(tid: u32) -> bool {
    stop_reason(tid) == Some((libc::SIGURG, libc::SI_KERNEL))
}

/// Whether thread `tid` has stopped only because someone asked, so that its registers are those that it goes on with.
pub fn is_borrowable(tid: u32) -> bool {
    stop_reason(tid).is_some_and(|(_, code)| code >> 8 == libc::PTRACE_EVENT_STOP) || has_kernels_sigurg(tid)
}

/// Lets the borrowed thread `tid` run to the start or the end of a system call, with any signal that is not ours.
pub fn run_to_next_call(tid: u32) {
    let is_signal =
        |(_, code): &(i32, i32)| *code != SYSCALL_STOP && code >> 8 <= 0 && !has_kernels_sigurg(tid);
    let signal = stop_reason(tid).filter(is_signal).map_or(0, |(signal, _)| signal);
    // SAFETY: the request takes no pointer.
    unsafe { libc::ptrace(libc::PTRACE_SYSCALL, tid, 0_usize, signal as usize) };
}

/// The parent of `tid`, if that is a process rather than a thread of one.
pub fn parent_of_process(tid: u32) -> Option<u32> {
    let status = Process::new(tid as i32).ok()?.status().ok()?;
    (status.tgid == status.pid && !status.state.starts_with('Z')).then_some(status.ppid as u32)
}

/// Lets thread `tid` carry on from `change` as it would have untraced. A signal that was `ours` is dropped.
pub fn resume(tid: u32, change: Change, ours: bool) {
    let (request, signal) = match change {
        Change::Exited(_) => return,
        Change::Stopped => (libc::PTRACE_LISTEN, 0),
        Change::Signal(signal) => {
            if ours || is_ignored(tid, signal) {
                undo_interruption(tid);
            }
            (libc::PTRACE_CONT, if ours { 0 } else { signal })
        }
        Change::Born(_) | Change::Executed { .. } => (libc::PTRACE_CONT, 0),
    };
    // SAFETY: neither request takes a pointer. It fails only if the thread was killed meanwhile.
    unsafe { libc::ptrace(request, tid, 0_usize, signal as usize) };
}

/// Whether the kernel would have dropped `signal` without waking the thread, were it not traced.
fn is_ignored(tid: u32, signal: i32) -> bool {
    let has = |mask: u64| mask >> (signal - 1) & 1 == 1;
    let status = Process::new(tid as i32).and_then(|thread| thread.status());
    status.is_ok_and(|status| {
        has(status.sigign) || (IGNORED_BY_DEFAULT.contains(&signal) && !has(status.sigcgt))
    })
}

/// Makes a call such as epoll_wait, which a stop of ours has interrupted, start again rather than fail with EINTR.
pub fn undo_interruption(tid: u32) {
    let tid = Pid::from_raw(tid as i32);
    if let Ok(mut registers) = ptrace::getregs(tid)
        && registers.rax as i64 == -i64::from(libc::EINTR)
        // These have taken effect although they were interrupted, and so cannot be made again.
        && ![-1, libc::SYS_close, libc::SYS_connect].contains(&(registers.orig_rax as i64))
    {
        registers.rax = RESTART_UNLESS_HANDLED as u64;
        let _ = ptrace::setregs(tid, registers);
    }
}
