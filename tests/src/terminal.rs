//! A pseudo-terminal, to see what a program does to one.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::thread;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::pty::{Winsize, openpty};
use nix::sys::termios::{Termios, tcgetattr};

use crate::process::text_of;
use crate::{Cmd, Process, Test, cmd};

/// A terminal that outlives the programs run on it.
pub struct Terminal<'t> {
    t: &'t Test,
    keyboard: File,
    device: OwnedFd,
    transcript_path: String,
}

impl Test {
    /// A new terminal.
    pub fn terminal(&self, ws_col: u16, ws_row: u16) -> Terminal<'_> {
        let ends =
            openpty(&Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }, None).expect("a free pty");
        for end in [&ends.master, &ends.slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).expect("it is open");
        }
        let (keyboard, transcript_path) = (File::from(ends.master), self.fresh_path("terminal"));
        let mut screen = keyboard.try_clone().expect("there is a free descriptor");
        let mut transcript = File::create(&transcript_path).expect("the test's folder is writable");
        // This ends in an error, when the terminal is closed.
        thread::spawn(move || io::copy(&mut screen, &mut transcript));
        Terminal { t: self, keyboard, device: ends.slave, transcript_path }
    }
}

impl<'t> Terminal<'t> {
    /// Starts `command` in the foreground of the terminal, with all three streams on it.
    pub fn spawn(&self, command: &Cmd) -> Process<'t> {
        let device = || self.device.try_clone().expect("there is a free descriptor");
        let mut process = self.t.spawn_with(&cmd!("setsid --ctty").wrapping(command), |native| {
            native.stdin(device()).stdout(device()).stderr(device()).env("TERM", "xterm-256color");
        });
        process.output.stdout.clone_from(&self.transcript_path);
        process
    }

    /// Types `keys`.
    pub fn press(&self, keys: &str) {
        (&self.keyboard).write_all(keys.as_bytes()).expect("the terminal is open");
    }

    /// All that was written to it, escape sequences included.
    pub fn transcript(&self) -> String {
        text_of(&self.transcript_path)
    }

    /// Its line settings, as `stty` would show them.
    pub fn settings(&self) -> Termios {
        tcgetattr(&self.device).expect("it is a terminal")
    }
}
