//! Tiny processes that work beside the tracer.

use std::ffi::CStr;
use std::io;

use nix::sys::{prctl, wait};
use nix::unistd::{self, ForkResult};

/// Runs `work` in a process called `name`, which so outlives `killall rdmatrace`.
///
/// It is a grandchild that init adopts, so that it is not taken for a part of a launched command.
///
/// # Safety
///
/// `work` runs after a fork, and must make only system calls.
pub unsafe fn spawn(name: &CStr, work: impl FnOnce()) -> io::Result<()> {
    // SAFETY: the child and the grandchild make only system calls, and leave by _exit.
    unsafe {
        if let ForkResult::Parent { child } = unistd::fork()? {
            // This fails only where SIGCHLD is ignored, and then the kernel has reaped it.
            let _ = wait::waitpid(child, None);
            return Ok(());
        }
        if let Ok(ForkResult::Child) = unistd::fork() {
            let _ = prctl::set_name(name);
            work();
        }
        libc::_exit(0)
    }
}
