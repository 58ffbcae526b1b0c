//! Many programs under one tracer, launched or attached alike. Starting a tracer takes seconds in the
//! emulated machine, so tests there share one.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::Write;

use nix::sys::stat::Mode;

use crate::process::text_of;
use crate::{Cmd, Report, Streams, Test, Tracer};

/// How the tracer comes by its targets.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    /// `-- COMMAND`
    Launched,
    /// `--pid`
    Attached,
}

impl Start {
    /// Both ways.
    pub const BOTH: [Self; 2] = [Self::Launched, Self::Attached];
}

impl Display for Start {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Launched { "launched" } else { "attached" })
    }
}

/// One program of a crowd. It is a shell's child, not the test's.
pub struct Member<'t> {
    t: &'t Test,
    name: String,
    pub pid: u32,
    pub output: Streams,
    input: File,
    status_path: String,
}

/// Programs that are running, and traced.
pub struct Crowd<'t> {
    /// In the order of their commands.
    pub members: Vec<Member<'t>>,
    pub tracer: Tracer<'t>,
}

impl<'t> Crowd<'t> {
    /// Starts `commands`, and `tracer` on them. `wait_until_parked` must return once they have all set up
    /// and are waiting for the test: an attach comes after it.
    pub fn start(
        t: &'t Test,
        tracer: Cmd,
        start: Start,
        commands: &[Cmd],
        wait_until_parked: impl FnOnce(&[Member<'t>]),
    ) -> Self {
        let (mut members, lines): (Vec<Member<'t>>, Vec<String>) =
            commands.iter().map(|command| Member::prepare(t, command)).unzip();
        let shell = Cmd::shell(&format!("{}\nwait", lines.join("\n")));
        let launched = (start == Start::Launched).then(|| t.launch(tracer.clone(), &shell));
        if launched.is_none() {
            t.spawn(&shell);
        }
        for member in &mut members {
            let pid = || text_of(&format!("{}.pid", member.status_path)).strip_suffix('\n')?.parse().ok();
            member.pid = t.wait_for_value(format_args!("{} to start", member.name), pid);
        }
        wait_until_parked(&members);
        let pids: Vec<u32> = members.iter().map(|member| member.pid).collect();
        let tracer = launched.unwrap_or_else(|| t.attach(tracer, &pids));
        Self { members, tracer }
    }

    /// Waits for every member to succeed, and for the tracer to end by itself.
    #[track_caller]
    pub fn finish(self) -> Report {
        self.members.iter().for_each(Member::wait_for_success);
        self.tracer.finish()
    }
}

impl<'t> Member<'t> {
    /// The member, whose pid is not yet known, and the line of shell that starts it.
    fn prepare(t: &'t Test, command: &Cmd) -> (Self, String) {
        let (output, fifo, status_path) =
            (Streams::new(t, command), t.fresh_path("stdin"), t.fresh_path("status"));
        nix::unistd::mkfifo(fifo.as_str(), Mode::S_IRWXU).expect("the test's folder is writable");
        // Opened for both, or this would wait for a reader.
        let input = File::options().read(true).write(true).open(&fifo).expect("the pipe exists");
        let Streams { stdout, stderr } = &output;
        let run = format!("{command} <{fifo} >{stdout} 2>{stderr}");
        let line = format!("({run} & echo $! >{status_path}.pid; wait $!; echo $? >{status_path}) &");
        (Self { t, name: command.to_string(), pid: 0, output, input, status_path }, line)
    }

    fn status(&self) -> Option<i32> {
        text_of(&self.status_path).strip_suffix('\n')?.parse().ok()
    }

    /// Writes a line to its standard input.
    pub fn tell(&self, line: &str) {
        writeln!(&self.input, "{line}").expect("the pipe has room");
    }

    /// Waits until it has printed `text`. Fails at once if it ends first.
    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        let name = &self.name;
        self.t.wait_for(format_args!("{text:?} from {name}"), || {
            self.output.contain(text) || self.status().is_some()
        });
        assert!(self.output.contain(text), "{name} ended without printing {text:?}");
    }

    /// Waits for it to end, with status 0.
    #[track_caller]
    pub fn wait_for_success(&self) {
        let status = self.t.wait_for_value(format_args!("{} to end", self.name), || self.status());
        assert_eq!(status, 0, "{} failed", self.name);
    }
}
