//! A pseudo-terminal, to see what a program does to one.

use std::fmt;
use std::fs::File;
use std::io::{Read, Write};
use std::num::NonZero;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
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
    emulator: Arc<Mutex<vt100::Parser>>,
}

fn cells(count: u16) -> NonZero<u16> {
    NonZero::new(count).expect("a terminal has a size")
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
        let emulator = Arc::new(Mutex::new(vt100::Parser::new(cells(ws_row), cells(ws_col), 0)));
        let fed = Arc::clone(&emulator);
        thread::spawn(move || {
            let mut bytes = vec![0; 1 << 16];
            // This ends in an error, when the terminal is closed.
            while let Ok(length @ 1..) = screen.read(&mut bytes) {
                transcript.write_all(&bytes[..length]).expect("the test's folder has room");
                fed.lock().expect("the emulator does not panic").process(&bytes[..length]);
            }
        });
        Terminal { t: self, keyboard, device: ends.slave, transcript_path, emulator }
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

    fn emulator(&self) -> MutexGuard<'_, vt100::Parser> {
        self.emulator.lock().expect("the emulator does not panic")
    }

    /// The text that a user would see now, a line per row.
    pub fn screen(&self) -> String {
        self.emulator().screen().rows(0, u16::MAX).map(|row| row + "\n").collect()
    }

    /// Waits until the screen shows `text`, and gives the screen.
    #[track_caller]
    pub fn wait_to_show(&self, text: &str) -> String {
        self.t.wait_for_value(format_args!("{text:?} on this screen:\n{self}"), || {
            Some(self.screen()).filter(|screen| screen.contains(text))
        })
    }

    /// Changes its size, as dragging a window does.
    pub fn resize(&self, columns: u16, rows: u16) {
        self.emulator().screen_mut().set_size(cells(rows), cells(columns));
        let device = self.device.try_clone().expect("there is a free descriptor");
        let stty = cmd!("stty cols {columns} rows {rows}");
        self.t.spawn_with(&stty, |native| _ = native.stdin(device)).wait().success();
    }

    /// Its line settings, as `stty` would show them.
    pub fn settings(&self) -> Termios {
        tcgetattr(&self.device).expect("it is a terminal")
    }
}

impl fmt::Display for Terminal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.screen())
    }
}
