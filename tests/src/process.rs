//! Running programs, with their output in files.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{Cmd, Test};

/// The files that take a program's output.
#[derive(Clone)]
pub struct Streams {
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Streams {
    /// Names the files, and has them printed should the test fail.
    pub(crate) fn new(t: &Test, command: &Cmd) -> Self {
        let stem = t.fresh_path(&command.name);
        let streams = Self { stdout: format!("{stem}.stdout"), stderr: format!("{stem}.stderr") };
        t.started.borrow_mut().push((command.to_string(), streams.clone()));
        streams
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        text_of(&self.stdout)
    }

    /// Standard error so far.
    pub fn stderr(&self) -> String {
        text_of(&self.stderr)
    }

    /// Whether either holds `text`.
    pub fn contain(&self, text: &str) -> bool {
        self.stdout().contains(text) || self.stderr().contains(text)
    }

    pub(crate) fn print_ending(&self, command: &str) {
        println!("  $ {command:.300}");
        for (mark, text) in [('|', self.stdout()), ('!', self.stderr())] {
            let lines: Vec<&str> = text.lines().collect();
            for line in &lines[lines.len().saturating_sub(25)..] {
                println!("  {mark} {:.300}", line.replace('\x1b', "^["));
            }
        }
    }
}

/// Empty until the file exists.
pub(crate) fn text_of(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// A running program. Its standard input is a pipe from the test.
pub struct Process<'t> {
    pub(crate) t: &'t Test,
    name: String,
    child: Child,
    pub output: Streams,
}

/// A program that has ended.
pub struct Ended {
    name: String,
    /// As a shell gives it: the exit status, or 128 plus the signal.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    /// Fails the test unless the status is 0.
    #[track_caller]
    pub fn success(self) -> Self {
        assert_eq!(self.status, 0, "{} failed", self.name);
        self
    }
}

impl Test {
    /// Starts `command`, with the workspace's release binaries on PATH.
    #[track_caller]
    pub fn spawn(&self, command: &Cmd) -> Process<'_> {
        self.spawn_with(command, |_| ())
    }

    /// Starts `command`, after `adjust` has had its way with the streams or anything else.
    #[track_caller]
    pub fn spawn_with(&self, command: &Cmd, adjust: impl FnOnce(&mut Command)) -> Process<'_> {
        let output = Streams::new(self, command);
        let file = |path: &str| File::create(path).expect("the test's folder is writable");
        let mut native = Command::new(&command.words[0]);
        native.args(&command.words[1..]).current_dir(self.path(""));
        native.stdin(Stdio::piped()).stdout(file(&output.stdout)).stderr(file(&output.stderr));
        // Or the tracer would launch its commands as whoever ran the tests.
        native.env_remove("SUDO_UID").env_remove("SUDO_GID").env_remove("SUDO_USER");
        adjust(&mut native);
        match native.spawn() {
            Ok(child) => Process { t: self, name: command.name.clone(), child, output },
            Err(error) => panic!("cannot run {command}: {error}"),
        }
    }

    /// Runs `command` to its end, with nothing on standard input.
    #[track_caller]
    pub fn run(&self, command: &Cmd) -> Ended {
        self.spawn(command).wait()
    }
}

impl Process<'_> {
    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Whether it has yet to exit.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("it is our child").is_none()
    }

    /// Sends it a signal. It must still be running.
    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "{} ended before it could be sent {signal}", self.name);
        kill(Pid::from_raw(self.pid() as i32), signal).expect("it is our child");
    }

    /// Writes a line to its standard input.
    #[track_caller]
    pub fn tell(&mut self, line: &str) {
        let input = self.child.stdin.as_mut().expect("its input is a pipe");
        writeln!(input, "{line}").expect("it is reading its input");
    }

    /// Waits until `condition` holds. Fails at once if the program ends first.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut condition: impl FnMut(&Streams) -> bool) {
        let (t, name) = (self.t, self.name.clone());
        let held = t.wait_for_value(format_args!("{what} of {name}"), || {
            let has_ended = !self.is_running();
            let holds = condition(&self.output);
            (holds || has_ended).then_some(holds)
        });
        assert!(held, "{name} ended while we waited for {what}");
    }

    /// Waits until it has printed `text`, on either stream.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        self.wait_until(&format!("the output {text:?}"), |output| output.contain(text));
    }

    /// Closes its standard input, and waits for its end.
    #[track_caller]
    pub fn wait(self) -> Ended {
        let Self { t, name, mut child, output } = self;
        drop(child.stdin.take());
        let status = t.wait_for_value(format_args!("{name} to end"), || child.try_wait().expect("our child"));
        let status = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0));
        Ended { name, status, stdout: output.stdout(), stderr: output.stderr() }
    }
}
