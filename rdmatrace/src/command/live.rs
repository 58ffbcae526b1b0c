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

use crate::analysis::State;
use crate::cli::{LiveArgs, usage};
use crate::model::{Engine, Frame, Report, Severity};
use crate::source::sampler::{Launched, Plan, Sampler, Target};
use crate::source::{caller, launch};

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
    json: Option<(PathBuf, File)>,
    fail_on: Option<Severity>,
    interrupt: Signal,
    terminate: Signal,
    /// None under nohup.
    hangup: Option<Signal>,
    window: Signal,
    /// After SIGUSR1, the frames to go until the state holds all that happened before the signal.
    window_ends_in: Option<usize>,
}

/// The end of a run.
pub struct Ending {
    pub report: Report,
    pub launched: Option<Launched>,
    pub status: ExitCode,
}

impl Ending {
    /// Says on standard error that a launched command was left running, if it was.
    pub fn mention_running_command(&self) {
        if let Some(Launched::Running { pid }) = self.launched {
            let _ = writeln!(io::stderr(), "rdmatrace: the command is still running, untraced, as pid {pid}");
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

fn open(path: &Path, option: &str) -> Result<File> {
    caller::open_or_create(path).with_context(|| unwritable(path, option))
}

/// Refuses a ready file that cannot be made, before anything is launched or attached to.
fn check_ready_file(path: &Path) -> Result<()> {
    let folder = Path::new(".").join(path).with_file_name("");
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

/// SIGHUP, unless whoever started us has it ignored.
fn hangups() -> Result<Option<Signal>> {
    let ignored = procfs::process::Process::myself()?.status()?.sigign;
    Ok((ignored >> (libc::SIGHUP - 1) & 1 == 0).then(|| signal(SignalKind::hangup())).transpose()?)
}

impl Run {
    /// Attaches or launches, and returns once counting has begun. A launched command writes to `output`, if given.
    pub async fn start(args: &LiveArgs, output: Option<File>) -> Result<Self> {
        let target = match (&args.pids[..], &args.command[..]) {
            ([], []) => Target::Host,
            (pids, []) => Target::Pids(pids.to_vec()),
            (_, words) => Target::Command(launch::Command { words: words.to_vec(), output }),
        };
        let engine = match (&target, args.engine) {
            (Target::Host, None | Some(Engine::Passive)) => Engine::Passive,
            (Target::Host, Some(_)) => {
                return Err(usage("this engine needs a target: add --pid N or -- COMMAND"));
            }
            (_, engine) => engine.unwrap_or_default(),
        };
        args.ready_file.as_deref().map(check_ready_file).transpose()?;
        let json = args
            .json
            .as_ref()
            .map(|path| open(path, "--json").map(|file| (path.clone(), file)))
            .transpose()?;
        let [interrupt, terminate, window] =
            [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::user_defined1()].map(signal);
        let (interrupt, terminate, hangup, window) = (interrupt?, terminate?, hangups()?, window?);
        let (interval, duration, sysfs_root) = (args.interval, args.duration, args.sysfs_root.clone());
        let sampler = Sampler::start(Plan { target, engine, interval, duration, sysfs_root }).await?;
        if let Some(path) = &args.ready_file {
            open(path, "--ready-file")?;
        }
        let state = State::new(sampler.origin.clone());
        Ok(Self {
            state,
            sampler,
            json,
            fail_on: args.fail_on,
            interrupt,
            terminate,
            hangup,
            window,
            window_ends_in: None,
        })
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
                _ = self.interrupt.recv() => self.stop(),
                _ = self.terminate.recv() => self.stop(),
                Some(()) = async { self.hangup.as_mut()?.recv().await } => self.stop(),
            }
        }
    }

    /// Asks for the last frame now.
    pub fn stop(&self) {
        self.sampler.stop();
    }

    /// Stops, takes in the remaining frames, detaches, and writes the `--json` report.
    pub async fn finish(mut self) -> Result<Ending> {
        self.stop();
        while self.next().await.is_some() {}
        let launched = self.sampler.finish()?;
        let report = self.state.report();
        if let Some((path, file)) = self.json {
            write_json(file, &report).with_context(|| format!("cannot write the report to {path:?}"))?;
        }
        let command_status = match launched {
            Some(Launched::Exited { status }) => status,
            _ => 0,
        };
        let status = failure_status(&report, self.fail_on).unwrap_or(command_status).into();
        Ok(Ending { report, launched, status })
    }
}

/// Replaces the file's content only now, so that a run that fails to start loses no earlier report.
pub fn write_json(file: File, report: &Report) -> Result<()> {
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    let mut out = BufWriter::new(file);
    crate::output::json::write(&mut out, report)?;
    Ok(out.flush()?)
}
