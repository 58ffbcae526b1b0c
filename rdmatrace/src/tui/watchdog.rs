//! A tiny process that restores the terminal if the tracer is killed.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::termios::{self, LocalFlags, SetArg, Termios};
use nix::sys::{prctl, wait};
use nix::unistd::{self, ForkResult};

use super::terminal::LEAVE;

/// Our end of the pipe that the watchdog waits on. If it closes without a word, the watchdog acts.
pub struct Watchdog(Option<PipeWriter>);

impl Watchdog {
    /// Starts a watchdog for the terminal on standard output, which is still as the user had it.
    pub fn start() -> io::Result<Self> {
        // The first process of a container takes all others with it, and would inherit the watchdog as a child.
        if std::process::id() == 1 {
            return Ok(Self(None));
        }
        let terminal = io::stdout();
        let modes = termios::tcgetattr(&terminal)?;
        let (reader, writer) = io::pipe()?;
        // SAFETY: the child and the grandchild make only system calls, and leave by _exit.
        match unsafe { unistd::fork() }? {
            ForkResult::Parent { child } => {
                // This fails only where SIGCHLD is ignored, and then the kernel has reaped it.
                let _ = wait::waitpid(child, None);
                Ok(Self(Some(writer)))
            }
            ForkResult::Child => {
                drop(writer);
                // Outside our session, no signal to our group and no job control reaches it.
                let _ = unistd::setsid();
                // The sampler waits for all our children, so the watchdog is a grandchild that init adopts.
                // SAFETY: as above.
                if let Ok(ForkResult::Child) = unsafe { unistd::fork() } {
                    watch(reader, terminal.as_fd(), &modes);
                }
                // SAFETY: _exit takes any status, and runs none of the parent's clean-up.
                unsafe { libc::_exit(0) }
            }
        }
    }

    /// Tells the watchdog that the terminal is restored.
    pub fn dismiss(self) {
        if let Some(mut pipe) = self.0 {
            // A watchdog that has gone needs no telling.
            let _ = pipe.write_all(&[0]);
        }
    }
}

fn watch(mut pipe: PipeReader, terminal: BorrowedFd, modes: &Termios) {
    // Under another name it outlives `killall -9 rdmatrace`.
    let _ = prctl::set_name(c"tty-restorer");
    if pipe.read_exact(&mut [0]).is_err() {
        // Our raw mode has no signal keys. If they are back, a shell has set its own modes, which must stay.
        if termios::tcgetattr(terminal).is_ok_and(|now| !now.local_flags.contains(LocalFlags::ISIG)) {
            let _ = termios::tcsetattr(terminal, SetArg::TCSANOW, modes);
        }
        let _ = unistd::write(terminal, LEAVE);
    }
}
