//! What all live commands share: starting, stepping, signals, the final report and the exit status.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::cli::{LiveArgs, usage};
use crate::analysis::State;
use crate::model::{Engine, Frame, Report, Severity};
use crate::os::stream::{Stream, stderr};
use crate::os::{private_file, sudo_user};
use crate::source::launch;
use crate::source::sampler::{Plan, Sampler, Search, Target};

/// The share of a core that the probes may take from a process, unless the user says otherwise.
const BUDGET: f64 = 0.02;

/// The exit status for `--fail-on`.
const FOUND: u8 = 3;

/// What a run has to tell.
pub enum Step {
    /// A frame, which the run's state has taken in.
    Frame(Box<Frame>),
    /// SIGUSR1: the user asks for the report, and for a new window.
    WindowAsked,
}

/// A live run.
pub struct Run {
    pub state: State,
    sampler: Sampler,
    /// The path given to `--json`, and that file if it is a stream.
    json: Option<(PathBuf, Option<File>)>,
    fail_on: Option<Severity>,
    window: Signal,
    /// After SIGUSR1, the frames to go until the state holds all that happened before the signal.
    window_ends_in: Option<usize>,
}

/// The end of a run.
pub struct Ending {
    pub report: Report,
    /// The pid of a launched command that was left running.
    running: Option<u32>,
    pub status: ExitCode,
}

impl Ending {
    /// Says on standard error that a launched command was left running, if it was.
    pub fn mention_running_command(&self) {
        if let Some(pid) = self.running {
            let _ = stderr().write_all(
                format!("rdmatrace: the command is still running, untraced, as pid {pid}\n").as_bytes(),
            );
        }
    }
}

/// Whether `report` has a finding at least as grave as `fail_on`, as the exit status for that.
pub fn failure_status(report: &Report, fail_on: Option<Severity>) -> Option<u8> {
    report
        .findings
        .iter()
        .any(|finding| fail_on.is_some_and(|least| finding.severity >= least))
        .then_some(FOUND)
}

fn unwritable(path: &Path, option: &str) -> String {
    format!("cannot write {path:?}; give {option} a path that you may write")
}

/// Opens the `--json` file if it is a stream, and else makes sure that it can be replaced when the run ends.
fn claim_json(path: &Path) -> Result<(PathBuf, Option<File>)> {
    let claim = || match private_file::open_stream(path)? {
        None => private_file::create_beside(path).map(|_| None),
        stream => Ok(stream),
    };
    Ok((path.to_owned(), claim().with_context(|| unwritable(path, "--json"))?))
}

/// Refuses a ready file that cannot be made, before anything is launched or attached to.
fn check_ready_file(path: &Path) -> Result<()> {
    let folder = private_file::folder_of(path);
    let checked = match path.metadata() {
        Ok(file) if file.is_dir() => Err(Errno::EISDIR),
        found => faccessat(
            AT_FDCWD,
            if found.is_ok() { path } else { &folder },
            AccessFlags::W_OK,
            AtFlags::AT_EACCESS,
        ),
    };
    checked.map_err(io::Error::from).with_context(|| unwritable(path, "--ready-file"))
}

impl Run {
    /// Attaches or launches, and returns once counting has begun. A launched command writes to `output`.
    pub async fn start(args: &LiveArgs, output: launch::Output) -> Result<Self> {
        Self::start_with(args, output, Search::Meanwhile).await
    }

    /// The same, with a say in how long the queues are searched for first.
    pub async fn start_with(args: &LiveArgs, output: launch::Output, search: Search) -> Result<Self> {
        let target = match (&args.target.pids[..], &args.command[..]) {
            ([], []) => Target::Host,
            (pids, []) => Target::Pids(pids.to_vec()),
            (_, words) => Target::Command(launch::Command { words: words.to_vec(), output }),
        };
        let engine = match (&target, args.engine) {
            (Target::Host, None) => Engine::Passive,
            (Target::Host, Some(Engine::Auto)) => Engine::Queues,
            (Target::Host, Some(engine)) if engine.sees_calls() => {
                return Err(usage("this engine needs a target: add --pid N or -- COMMAND"));
            }
            (_, engine) => engine.unwrap_or(Engine::Auto),
        };
        if args.budget.is_some() && engine != Engine::Auto {
            return Err(usage(
                "--budget is for the auto engine with a target: leave it out, or leave out --engine",
            ));
        }
        let budget = (engine == Engine::Auto).then(|| args.budget.unwrap_or(BUDGET));
        args.target.ready_file.as_deref().map(check_ready_file).transpose()?;
        let json = args.target.json.as_deref().map(claim_json).transpose()?;
        let window = signal(SignalKind::user_defined1())?;
        // Past `ulimit -f`, a write then fails as on a full disk, where this signal would kill us.
        drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
        let (interval, duration, sysfs_root) = (args.interval, args.duration, args.target.sysfs_root.clone());
        let sampler =
            Sampler::start(Plan { target, engine, budget, search, interval, duration, sysfs_root }).await?;
        if let Some(path) = &args.target.ready_file
            && let Err(error) = sudo_user::create_new(path, &mut File::options())
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(error).with_context(|| unwritable(path, "--ready-file"));
        }
        let state = State::new(sampler.origin.clone());
        Ok(Self { state, sampler, json, fail_on: args.target.fail_on, window, window_ends_in: None })
    }

    /// The next step, or none after the last frame. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Step> {
        if self.window_ends_in.take_if(|frames| *frames == 0).is_some() {
            return Some(Step::WindowAsked);
        }
        loop {
            tokio::select! {
                frame = self.sampler.frames.recv() => {
                    self.window_ends_in = self.window_ends_in.map(|frames| frames - 1);
                    return frame.inspect(|frame| self.state.step(frame)).map(|frame| Step::Frame(Box::new(frame)));
                }
                _ = self.window.recv() => self.window_ends_in = Some(self.sampler.hurry()),
            }
        }
    }

    /// Stops, takes in the remaining frames, detaches, and writes the `--json` report. A launched command runs on.
    pub async fn finish(self) -> Result<Ending> {
        self.end(false).await
    }

    /// Likewise, when the output has failed. A launched command is waited for, or a job's launcher would take it for over.
    pub async fn abandon(self) -> Result<Ending> {
        self.end(true).await
    }

    async fn end(mut self, waits_for_command: bool) -> Result<Ending> {
        self.sampler.stop();
        while self.next().await.is_some() {}
        let (mut child, report) = (self.sampler.finish()?, self.state.report());
        let written = self.json.map(|(path, stream)| {
            let written = match stream {
                Some(stream) => write_json(Stream(stream), &report),
                None => private_file::replace(&path, |file| write_json(file, &report)),
            };
            written.with_context(|| format!("cannot write the report to {path:?}"))
        });
        if let Some(child) = child.as_mut().filter(|_| waits_for_command) {
            child.wait().await;
        }
        written.filter(|written| !written.as_ref().is_err_and(super::has_lost_its_reader)).transpose()?;
        let command_status = child.as_ref().and_then(|child| child.status);
        let status = failure_status(&report, self.fail_on).or(command_status).unwrap_or(0).into();
        Ok(Ending {
            report,
            running: child.filter(|_| command_status.is_none()).map(|child| child.pid),
            status,
        })
    }
}

/// Writes `report` to `out`, as JSON.
pub fn write_json(out: impl Write, report: &Report) -> io::Result<()> {
    let mut out = BufWriter::new(out);
    crate::output::json::write(&mut out, report)?;
    out.flush()
}
