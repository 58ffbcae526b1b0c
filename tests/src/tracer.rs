//! Running rdmatrace.

use std::fmt::{self, Display};
use std::path::Path;

use crate::{Cmd, Ended, Process, Report, Signal, Test, cmd};

/// A value of `--engine`.
#[derive(Clone, Copy, PartialEq)]
pub struct Engine(pub &'static str);

/// The engines that count every call. Each exactness test and benchmark runs under all of them.
pub const ENGINES: &[Engine] = &[Engine("probe"), Engine("inline")];
/// The engine that only reads the target's queues.
pub const QUEUES: Engine = Engine("queues");

impl Engine {
    /// `rdmatrace stat` with this engine: the usual first argument of `launch` and `attach`.
    pub fn stat(self) -> Cmd {
        cmd!("rdmatrace stat --engine {self}")
    }
}

impl Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}

/// A live command that has begun counting. A command that it launched shares its input and output.
pub struct Tracer<'t> {
    pub process: Process<'t>,
    report_path: String,
}

impl Test {
    /// Starts `tracer` on a command of its own.
    #[track_caller]
    pub fn launch(&self, tracer: Cmd, command: &Cmd) -> Tracer<'_> {
        self.start_tracer(tracer, |tracer| tracer.arg("--").wrapping(command))
    }

    /// Starts `tracer` on running processes; with none, on the whole host.
    #[track_caller]
    pub fn attach(&self, tracer: Cmd, pids: &[u32]) -> Tracer<'_> {
        self.start_tracer(tracer, |tracer| {
            pids.iter().fold(tracer, |tracer, pid| tracer.arg("--pid").arg(pid))
        })
    }

    #[track_caller]
    fn start_tracer(&self, tracer: Cmd, with_target: impl FnOnce(Cmd) -> Cmd) -> Tracer<'_> {
        let (report_path, ready_path) = (self.fresh_path("report.json"), self.fresh_path("ready"));
        let tracer = tracer.arg("--json").arg(&report_path).arg("--ready-file").arg(&ready_path);
        let mut process = self.spawn(&with_target(tracer));
        process.wait_until("the ready file", |_| Path::new(&ready_path).exists());
        Tracer { process, report_path }
    }
}

impl Tracer<'_> {
    /// Waits for two more lines that name `device`. They have a whole interval between them, in which to hook it.
    pub fn wait_for_hooks(&mut self, device: &str) {
        let seen = self.process.output.stdout().matches(device).count();
        self.process.wait_until("the device", |output| output.stdout().matches(device).count() >= seen + 2);
    }

    /// Waits for it to end by itself, with whatever status.
    #[track_caller]
    pub fn wait(self) -> (Ended, Report) {
        (self.process.wait(), Report::read(&self.report_path))
    }

    /// Waits for it to end by itself, with status 0.
    #[track_caller]
    pub fn finish(self) -> Report {
        self.process.wait().success();
        Report::read(&self.report_path)
    }

    /// Ends it as Ctrl-C would.
    #[track_caller]
    pub fn interrupt(mut self) -> Report {
        self.process.signal(Signal::SIGINT);
        self.finish()
    }
}
