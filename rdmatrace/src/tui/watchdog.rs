//! A tiny process that restores the terminal if the tracer is killed.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::termios::{self, LocalFlags, SetArg, Termios};
use nix::unistd;

use super::terminal::LEAVE;
use crate::os::helper;

/// Our end of the pipe that the watchdog waits on. If it closes without a word, the watchdog acts.
pub struct Watchdog(PipeWriter);

impl Watchdog {
    /// Starts a watchdog for the terminal on standard output, which is still as the user had it.
    pub fn start() -> io::Result<Self> {
        let terminal = io::stdout();
        let modes = termios::tcgetattr(&terminal)?;
        let (reader, writer) = io::pipe()?;
        let work = || {
            let _ = unistd::close(writer.as_raw_fd());
            // Outside our session, no signal to our group and no job control reaches it.
            let _ = unistd::setsid();
            watch(reader, terminal.as_fd(), &modes);
        };
        // SAFETY: it makes only system calls.
        unsafe { helper::spawn(c"tty-restorer", work) }?;
        Ok(Self(writer))
    }

    /// Tells the watchdog that the terminal is restored.
    pub fn dismiss(mut self) {
        // A watchdog that has gone needs no telling.
        let _ = self.0.write_all(&[0]);
    }
}

fn watch(mut pipe: PipeReader, terminal: BorrowedFd, modes: &Termios) {
    if pipe.read_exact(&mut [0]).is_err() {
        // Our raw mode has no signal keys. If they are back, a shell has set its own modes, which must stay.
        if termios::tcgetattr(terminal).is_ok_and(|now| !now.local_flags.contains(LocalFlags::ISIG)) {
            let _ = termios::tcsetattr(terminal, SetArg::TCSANOW, modes);
        }
        let _ = unistd::write(terminal, LEAVE);
    }
}
