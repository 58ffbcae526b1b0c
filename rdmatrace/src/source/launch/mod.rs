//! Starts a command as its caller would have, and stands between the two as little as `time` does.

mod child;
mod inherited;
mod sudo;

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Stdio};
use std::sync::mpsc;
use std::{io, thread};

use anyhow::{Context, Result};
use nix::unistd;
use procfs::process::Process;

pub use self::child::{Child, Signals};
use self::inherited::Inherited;
pub use self::inherited::was_ignored;
use super::process::memory::Memory;
use crate::os::sudo_user::SudoUser;
use crate::source::bpf::perf::{self, Lasts};

/// Where a launched command writes.
#[derive(Debug, Default)]
pub enum Output {
    /// Where we do.
    #[default]
    Shared,
    /// Its standard output goes to standard error, because ours is taken.
    ToStandardError,
    /// To this file, because the terminal is taken. It then has no input and no terminal.
    Detached(File),
}

/// A command to launch.
#[derive(Debug)]
pub struct Command {
    /// The program, then its arguments.
    pub words: Vec<OsString>,
    pub output: Output,
}

/// The exit status that a shell gives for a command that could not be started.
#[derive(Debug)]
pub struct NotStarted(pub u8);

impl std::fmt::Display for NotStarted {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("the command did not start")
    }
}

/// The children of process `pid`.
fn children(pid: u32) -> Vec<u32> {
    let tasks = Process::new(pid as i32).and_then(|process| process.tasks()).into_iter().flatten().flatten();
    tasks.flat_map(|task| task.children().unwrap_or_default()).collect()
}

/// The descendants of process `pid` that have a verbs device open.
pub fn rdma_descendants(pid: u32) -> Vec<u32> {
    let (mut found, mut next) = (children(pid), 0);
    while let Some(&pid) = found.get(next) {
        found.extend(children(pid));
        next += 1;
    }
    found.retain(|pid| !Memory::device_fds_of(*pid).is_empty());
    found
}

/// Starts `command`, to which `signals` are passed on. Its whole tree inherits the tracefs event `gate`, if given,
/// for as long as the descriptor is open.
pub fn start(command: Command, signals: Signals, gate: Option<u64>) -> Result<(Child, Option<OwnedFd>)> {
    let (program, arguments) = command.words.split_first().context("there is no command after --")?;
    let mut child = process::Command::new(program);
    child.args(arguments);
    let mut inherited = Inherited::at_start();
    match command.output {
        Output::Shared => {}
        Output::ToStandardError => _ = child.stdout(io::stderr()),
        Output::Detached(output) => {
            inherited.closed_streams = [false; 3];
            child.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
            // In a session of its own it cannot write on our screen, and is not hung up on when we leave the terminal.
            // SAFETY: setsid is one system call, and allocates nothing.
            unsafe { child.pre_exec(|| Ok(unistd::setsid().map(drop)?)) };
        }
    }
    if let Some(caller) = SudoUser::behind_sudo() {
        sudo::undo(caller, &mut child, &mut inherited)?;
    }
    // SAFETY: it makes only system calls, and allocates nothing.
    unsafe { child.pre_exec(move || inherited.restore()) };

    // Orphans become ours, so that the gate knows them for the command's, and its whole tree can be waited for.
    nix::sys::prctl::set_child_subreaper(true)?;
    let strangers = children(process::id());
    let (sender, started) = mpsc::channel();
    thread::Builder::new().name("parent".to_owned()).spawn(move || {
        let gate = gate
            .map(|event| perf::open_inherited_event(event, unistd::gettid().as_raw() as u32, Lasts::ForGood));
        let _ = sender.send(gate.transpose().map(|gate| (gate, child.spawn())));
        // A command can ask to be killed when the thread that started it ends.
        loop {
            thread::park();
        }
    })?;
    let (gate, spawned) = started.recv()?.context("cannot hand a probe down to the command")?;
    let spawned = spawned.map_err(|error| {
        let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        anyhow::anyhow!("cannot run {program:?}: {error}; check its name, or give its full path")
            .context(NotStarted(status))
    });
    Ok((Child::new(spawned?.id(), signals, strangers), gate))
}
