//! `cargo xtask`: everything that building, testing and measuring rdmatrace takes.

mod compile;
mod e2e;
mod embedded;
mod paths;
mod setup;
mod tally;
mod vm;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

use crate::compile::{GENERATOR, TEST_BED, TRACER};
use crate::tally::Tally;

/// Builds, tests and measures rdmatrace. Each command first installs what it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build target/release/rdmatrace and rdmatrace-gen
    Build,
    /// Rebuild the committed objects that the tracer embeds
    Ebpf,
    /// Run a command as root in an emulated machine that has Soft-RoCE and sees this one's files
    Vm(vm::Job),
    /// Run a command as root where libmlx5 finds a device: the stand-in card
    Card {
        /// The program and its arguments; target/release is on PATH
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    /// Run end-to-end tests alone
    E2e {
        #[command(flatten)]
        selection: e2e::Selection,
        /// Use the tracer that is in target/release as it is
        #[arg(long)]
        keep_tracer: bool,
    },
}

fn run(task: Task) -> Result<ExitCode> {
    let sh = &Shell::new()?;
    sh.change_dir(paths::workspace());
    // Debian keeps modprobe and depmod off an ordinary user's PATH.
    sh.set_var("PATH", format!("{}:/usr/sbin:/sbin", sh.var("PATH")?));
    match task {
        Task::Build => compile::groups(sh, &[TRACER, GENERATOR])?,
        Task::Ebpf => embedded::rebuild_all(sh)?,
        Task::Vm(job) => return job.run(sh),
        Task::Card { command } => {
            compile::groups(sh, &[TEST_BED])?;
            let mut command = Command::from(e2e::on_card(sh)?.args(command));
            return Err(command.current_dir(std::env::current_dir()?).exec().into());
        }
        Task::E2e { selection, keep_tracer } => {
            compile::groups(sh, if keep_tracer { &[TEST_BED] } else { &[TRACER, TEST_BED] })?;
            let mut tally = Tally::default();
            selection.run(sh, &mut tally)?;
            if !selection.list {
                return Ok(tally.close());
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::FAILURE
    })
}
