//! Starts a command as the caller, and keeps it from running until we are ready.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Stdio};
use std::thread;

use anyhow::{Context, Result};
use nix::unistd;

use super::caller::Caller;

/// A command to launch.
#[derive(Debug)]
pub struct Command {
    /// The program, then its arguments.
    pub words: Vec<OsString>,
    /// Where its output goes, when the terminal is taken. It then has no input and no terminal.
    pub output: Option<File>,
}

/// The exit status that a shell gives for a command that could not be started.
#[derive(Debug)]
pub struct NotStarted(pub u8);

impl std::fmt::Display for NotStarted {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("the command did not start")
    }
}

/// Forks, calls `prepare` with the child's pid, and then lets the child execute the command.
pub fn start(command: Command, prepare: impl FnOnce(u32) -> Result<()>) -> Result<u32> {
    let (program, arguments) = command.words.split_first().context("there is no command after --")?;
    let mut child = process::Command::new(program);
    child.args(arguments);
    if let Some(output) = command.output {
        child.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        // In a session of its own it cannot write on our screen, and is not hung up on when we leave the terminal.
        // SAFETY: setsid is one system call, and allocates nothing.
        unsafe { child.pre_exec(|| Ok(unistd::setsid().map(drop)?)) };
    }
    let (mut pid_reader, mut pid_writer) = io::pipe()?;
    let (mut gate_reader, mut gate_writer) = io::pipe()?;
    let gate_writer_fd = gate_writer.as_raw_fd();
    let wait_at_gate = move || {
        // With its own copy closed, the child sees the end of the pipe if we die, and gives up.
        unistd::close(gate_writer_fd)?;
        pid_writer.write_all(&process::id().to_ne_bytes())?;
        gate_reader.read_exact(&mut [0])
    };
    // SAFETY: between fork and exec the closure makes only system calls, and allocates nothing.
    unsafe { child.pre_exec(wait_at_gate) };
    if let Some(caller) = Caller::behind_sudo() {
        run_as(&mut child, caller)?;
    }

    // Orphans become ours, so that a command's whole tree can be waited for.
    nix::sys::prctl::set_child_subreaper(true)?;
    // `spawn` returns only after the exec, which waits for `prepare`.
    let spawner = thread::spawn(move || child.spawn().map(|child| child.id()));
    let mut pid = [0; 4];
    let prepared = match pid_reader.read_exact(&mut pid) {
        Ok(()) => prepare(u32::from_ne_bytes(pid)).and_then(|()| Ok(gate_writer.write_all(&[0])?)),
        Err(_) => Ok(()),
    };
    drop(gate_writer);
    let spawned = spawner.join().expect("spawning does not panic");
    prepared?;
    spawned.map_err(|error| {
        let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        anyhow::anyhow!("cannot run {program:?}: {error}; check its name, or give its full path")
            .context(NotStarted(status))
    })
}

fn run_as(child: &mut process::Command, caller: Caller) -> Result<()> {
    let Caller { uid, gid } = caller;
    let mut groups = vec![gid];
    if let Some(account) = caller.account()? {
        groups.extend(account.groups.into_iter().filter(|group| *group != gid));
        child.env("HOME", &account.home).env("USER", &account.name).env("LOGNAME", &account.name);
    }
    let become_caller = move || {
        unistd::setgroups(&groups)?;
        unistd::setgid(gid)?;
        Ok(unistd::setuid(uid)?)
    };
    // SAFETY: as above.
    unsafe { child.pre_exec(become_caller) };
    Ok(())
}
